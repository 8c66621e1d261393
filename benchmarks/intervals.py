"""Ratios of the times of two arms that took turns, with 95 % bootstrap intervals."""

import numpy as np

BLOCKS = 20  # Neighbouring turns are alike, so it is blocks of them that are drawn.
Turns = tuple[np.ndarray, np.ndarray]  # An arm's times, NaN where it sat out, and the plain arm's.


def ratio(turns: Turns, baseline: Turns | None = None) -> str:
    """An arm's time over the plain one's. It is divided by the same ratio of `baseline`, which is
    from when both arms were plain."""
    draws = np.random.default_rng(0)
    divisors = 1.0 if baseline is None else _resampled(*baseline, draws)
    found, *drawn = _resampled(*turns, draws) / divisors
    low, high = np.percentile(drawn, [2.5, 97.5])
    digits = 3 if high - low < 0.1 else 2
    return f"{found:.{digits}f} ({low:.{digits}f}–{high:.{digits}f})"


def _resampled(times: np.ndarray, plain: np.ndarray, draws: np.random.Generator) -> np.ndarray:
    """The ratio of all blocks, and then that of each draw."""
    took_part = ~np.isnan(times)
    ours, theirs = (
        np.array([block.sum() for block in np.array_split(each[took_part], BLOCKS)])
        for each in (times, plain)
    )
    picks = np.r_[[np.arange(BLOCKS)], draws.integers(BLOCKS, size=(2000, BLOCKS))]
    return ours[picks].sum(1) / theirs[picks].sum(1)
