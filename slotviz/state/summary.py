"""One pass over a tensor: exact statistics, a pooled tile and its distribution."""

import math
from dataclasses import dataclass
from functools import lru_cache

import numpy as np

from slotviz.state.layout import Array, Layout, Reducing, Tensor
from slotviz.state.tiles import Tile, pool

STATS = ("min", "max", "mean", "rms", "zeros", "nonfinite")
MIN, MAX, MEAN, RMS, ZEROS, NONFINITE = range(len(STATS))
QUANTILES = (0.05, 0.25, 0.5, 0.75, 0.95)
# Quantiles and histograms are exact up to this many elements, and sampled beyond.
SAMPLE_SIZE = 4096
BINS = 40
_DOT_LENGTH = 8192


@dataclass(frozen=True, slots=True)
class Summary:
    """`counts` has `BINS` bins from min to max, or log bins from `log_floor` if that is set."""

    stats: Array
    quantiles: Array
    counts: Array
    log_floor: float
    tile: Tile

    @property
    def edges(self) -> Array:
        return _edges(self.stats[MIN], self.stats[MAX], self.log_floor)


def summarize(tensor: Tensor, layout: Layout, cells: int) -> Summary:
    moments = _Moments(math.prod(layout.shape), wide=tensor.dtype.itemsize > 4)
    with np.errstate(all="ignore"):  # The user's NumPy may be set to raise.
        tile = pool(tensor, layout, layout.whole, cells, moments.add)
        if tile.pooled and isinstance(tensor, Reducing):
            moments.take(tensor, tile)
        if not moments.finite:
            stats = np.array([np.nan] * 4 + [0, moments.size])
            return Summary(stats, np.full(len(QUANTILES), np.nan), np.zeros(BINS, "u2"), 0, tile)
        low = float(np.fmin.reduce(tile.low, axis=None))
        high = float(np.fmax.reduce(tile.high, axis=None))
        nonfinite = moments.size - moments.finite
        stats = np.array([low, high, moments.mean(), moments.rms(), moments.zeros, nonfinite])
        return Summary(stats, *_distribution(moments, low, high), tile)


@lru_cache(maxsize=256)
def sample_indices(size: int, count: int) -> Array:
    """A fixed sample of a flat tensor. A plain stride could land in one column every time."""
    starts = np.arange(count + 1, dtype=np.int64) * size // count
    jitter = np.random.default_rng(size).random(count)
    return starts[:-1] + (jitter * np.diff(starts)).astype(np.int64)


def sum_of_squares(flat: Array) -> float:
    """In pieces, since BLAS would wake its threads for a long one, and they slow training."""
    cut = len(flat) // _DOT_LENGTH * _DOT_LENGTH
    total = float(flat[cut:] @ flat[cut:])
    if cut:
        pieces = flat[:cut].reshape(-1, 1, _DOT_LENGTH)
        total += float((pieces @ pieces.transpose(0, 2, 1)).sum())
    return total


class _Moments:
    """Sums over the finite elements of successive bands, in float64."""

    def __init__(self, size: int, wide: bool) -> None:
        self.size, self.finite, self.zeros = size, 0, 0
        self.samples: list[Array] = []
        self._wide = wide
        self._seen, self._buffer = 0, np.empty(0)
        self._parts: list[tuple[float, float, float]] = []

    def add(self, band: Array, least: float, most: float) -> None:
        share = (self._seen + band.size) * SAMPLE_SIZE // max(1, self.size)
        share -= self._seen * SAMPLE_SIZE // max(1, self.size)
        self._seen += band.size
        finite = band if math.isfinite(least) and math.isfinite(most) else band[np.isfinite(band)]
        if not finite.size:
            return
        if len(self._buffer) < finite.size:  # Allocating for each band costs more than the sums.
            self._buffer = np.empty(finite.size)
        values = self._buffer[: finite.size]
        np.copyto(values.reshape(finite.shape), finite)
        self.finite += values.size
        if not (least > 0 or most < 0):
            self.zeros += int(np.count_nonzero(finite == 0))
        share = max(1, share * values.size // band.size)
        self.samples.append(
            values.copy() if share >= values.size else values[sample_indices(values.size, share)]
        )
        scale = 1.0
        if self._wide:  # Squares of float64 values can overflow or underflow float64.
            scale = float(np.abs(values).max()) or 5e-324
            values /= scale
        self._parts.append((scale, float(np.einsum("i->", values)), sum_of_squares(values)))

    def take(self, tensor: Reducing, tile: Tile) -> None:
        peak = float(np.fmax.reduce(np.abs(tile.extremes()), axis=None, initial=0)) or 1.0
        self.finite, self.zeros, total, squares = tensor.sums(peak)
        self._parts = [(peak, total, squares)]
        drawn = tensor.sample(SAMPLE_SIZE).astype(np.float64)
        self.samples = [drawn[np.isfinite(drawn)] if np.isfinite(drawn).any() else np.zeros(2)]

    def mean(self) -> float:
        return sum(scale * (total / self.finite) for scale, total, _ in self._parts)

    def rms(self) -> float:
        shares = (scale * math.sqrt(squares / self.finite) for scale, _, squares in self._parts)
        return math.hypot(*shares)


def _distribution(moments: _Moments, low: float, high: float) -> tuple[Array, Array, float]:
    sample = np.concatenate(moments.samples)
    sample.sort()
    # A sample would miss a lone outlier: its ends are replaced by the true extremes.
    sample[0], sample[-1] = low, high
    quantiles = sample[[round(share * (sample.size - 1)) for share in QUANTILES]]
    log_floor = 0.0
    if low >= 0 and high > 0:
        positive = sample[sample.searchsorted(0, "right") :]
        if high > 100 * positive[0]:
            sample, log_floor = positive, float(positive[0])
    ends = sample.searchsorted(_edges(low, high, log_floor))
    ends[0], ends[-1] = 0, sample.size
    return quantiles, (ends[1:] - ends[:-1]).astype("u2"), log_floor


_FRACTIONS = np.linspace(0, 1, BINS + 1)


def _edges(low: float, high: float, log_floor: float) -> Array:
    if log_floor:
        return np.exp(math.log(log_floor) * (1 - _FRACTIONS) + math.log(high) * _FRACTIONS)
    return np.maximum.accumulate(low * (1 - _FRACTIONS) + high * _FRACTIONS)
