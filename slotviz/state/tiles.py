"""Pooling a picture by extremes, so that no single element can hide in a cell."""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass

import numpy as np

from slotviz.state.layout import Array, Layout, Reducing, Tensor, Window

NAN, POSITIVE_INFINITY, NEGATIVE_INFINITY = 1, 2, 4
# About as many cells as a small plot has pixels.
MAX_SIDE = 128
# A band stays in the processor's cache while every statistic is taken from it.
BAND_ELEMENTS = 1 << 17
_NARROW = 4
# Gets a band with its least and greatest value, of which one is not finite if any element is not.
Visit = Callable[[Array, float, float], None]


@dataclass(frozen=True, slots=True)
class Tile:
    """The finite range of each cell (NaN if it has none), and flags for what is not finite."""

    window: Window
    cell: tuple[int, int]
    low: Array
    high: Array
    flags: Array | None

    @property
    def pooled(self) -> bool:
        return self.cell != (1, 1)

    @property
    def nbytes(self) -> int:
        return self.low.nbytes * (1 + self.pooled) + (0 if self.flags is None else self.flags.size)

    def extremes(self) -> Array:
        """What each cell is drawn as: its value farthest from zero."""
        return np.where(np.abs(self.low) > np.abs(self.high), self.low, self.high)

    def edges(self) -> tuple[Array, Array]:
        """The first row, and first column, of every cell, followed by the window's end."""
        top, bottom, left, right = self.window
        return (
            np.append(np.arange(top, bottom, self.cell[0]), bottom),
            np.append(np.arange(left, right, self.cell[1]), right),
        )

    def coarsened(self, cells: int) -> "Tile":
        down, across = cell_size(self.low.shape[0], self.low.shape[1], cells)
        if (down, across) == (1, 1):
            return self

        def merge(operation: np.ufunc, values: Array) -> Array:
            rows = operation.reduceat(values, np.arange(0, values.shape[0], down), axis=0)
            return operation.reduceat(rows, np.arange(0, values.shape[1], across), axis=1)

        flags = None if self.flags is None else merge(np.bitwise_or, self.flags)
        cell = (self.cell[0] * down, self.cell[1] * across)
        return Tile(self.window, cell, merge(np.fmin, self.low), merge(np.fmax, self.high), flags)


def cell_size(height: int, width: int, cells: int) -> tuple[int, int]:
    """The smallest cell that gives at most `cells` cells, and `MAX_SIDE` along each side."""
    rows = min(height, MAX_SIDE, max(math.isqrt(cells), cells // max(1, min(width, MAX_SIDE))))
    columns = min(width, MAX_SIDE, max(1, cells // max(1, rows)))
    return (-(-height // rows), -(-width // columns)) if rows and columns else (1, 1)


def exact_dtype(dtype: np.dtype) -> type[np.floating]:
    """The smallest float type that browsers have and that holds every value of `dtype`."""
    return np.float32 if dtype.itemsize <= 2 or dtype == np.float32 else np.float64


def pool(
    tensor: Tensor,
    layout: Layout,
    window: Window,
    cells: int,
    visit: Visit | None = None,
) -> Tile:
    """Pools a window band by band. `visit` is not called for a tensor that reduces itself."""
    height, width = window.bottom - window.top, window.right - window.left
    cell, dtype = cell_size(height, width, cells), exact_dtype(tensor.dtype)
    if cell == (1, 1):
        return _unpooled(np.array(layout.crop(tensor, window), dtype), window, visit)

    if isinstance(tensor, Reducing):
        return Tile(window, cell, *tensor.extremes(layout, window, cell))

    # Cells of whole filters can be pooled as they lie in memory, with no transposed copy.
    block = layout.block if layout.kind == "filters" and window == layout.whole else (1, 1)
    block = (
        block if height * width > BAND_ELEMENTS and min(np.subtract(cell, block)) >= 0 else (1, 1)
    )
    inner = (-(-cell[0] // block[0]), -(-cell[1] // block[1]))
    cell = (inner[0] * block[0], inner[1] * block[1])
    size = (height // block[0], width // block[1])
    shape = (-(-size[0] // inner[0]), -(-size[1] // inner[1]))
    low, high, flags = np.full(shape, np.nan, dtype), np.full(shape, np.nan, dtype), None
    copies = 1 + (tensor.dtype != dtype)  # A band that must be cast takes twice the room.
    elements = BAND_ELEMENTS // (math.prod(block) * copies)
    for top, bottom, left, right in _bands(size, inner, elements):
        part = Window(
            *(window.top + row * block[0] for row in (top, bottom)),
            *(window.left + column * block[1] for column in (left, right)),
        )
        band = layout.crop(tensor, part)[None] if block == (1, 1) else layout.taps(tensor, part)
        band = band.astype(dtype, copy=False)
        band_low, band_high = _reduce(np.minimum, band, inner), _reduce(np.maximum, band, inner)
        row, column = top // inner[0], left // inner[1]
        at = np.s_[row : row + band_low.shape[0], column : column + band_low.shape[1]]
        least, most = float(band_low.min()), float(band_high.max())
        if not (math.isfinite(least) and math.isfinite(most)):
            band_flags = _flags(band)
            flags = np.zeros(shape, np.uint8) if flags is None else flags
            flags[at] |= _reduce(np.bitwise_or, band_flags, inner)
            masked = np.where(band_flags, np.nan, band)
            band_low, band_high = _reduce(np.fmin, masked, inner), _reduce(np.fmax, masked, inner)
        np.fmin(low[at], band_low, out=low[at])
        np.fmax(high[at], band_high, out=high[at])
        if visit:
            visit(band, least, most)
    return Tile(window, cell, low, high, flags)


def row_bands(matrix: Tensor) -> Iterator[tuple[int, Array]]:
    """A matrix in slices of whole rows, each with the number of its first row."""
    height, width = matrix.shape
    rows = max(1, 16 * BAND_ELEMENTS // max(1, width))
    for top in range(0, height, rows):
        yield top, np.asarray(matrix[top : min(top + rows, height), 0:width])


def _unpooled(values: Array, window: Window, visit: Visit | None) -> Tile:
    least, most = (float(values.min()), float(values.max())) if values.size else (0.0, 0.0)
    flags = None if math.isfinite(least) and math.isfinite(most) else _flags(values)
    if visit:
        visit(values, least, most)
    if flags is not None:
        values[flags != 0] = np.nan
    return Tile(window, (1, 1), values, values, flags)


def _flags(values: Array) -> Array:
    flags = np.isnan(values).astype(np.uint8) * np.uint8(NAN)
    flags[values == np.inf] = POSITIVE_INFINITY
    flags[values == -np.inf] = NEGATIVE_INFINITY
    return flags


def _bands(size: tuple[int, int], cell: tuple[int, int], elements: int) -> Iterator[Window]:
    """Covers a matrix with bands that are whole rows of cells, or lie within one such row."""
    height, width = size
    span = min(width, max(1, elements // cell[1]) * cell[1])
    rows, top = max(1, elements // span), 0
    while top < height:
        whole_cells = min(rows, height - top) // cell[0] * cell[0]
        bottom = min(height, top + (whole_cells or min(rows, cell[0] - top % cell[0])))
        for left in range(0, width, span):
            yield Window(top, bottom, left, min(left + span, width))
        top = bottom


def _reduce(operation: np.ufunc, stack: Array, cell: tuple[int, int]) -> Array:
    band = operation.reduce(stack) if len(stack) > 1 else stack[0]
    height, width = band.shape
    if cell[0] > 1:
        band = operation.reduce(band.reshape(-1, min(cell[0], height), width), axis=1)
    if cell[1] > _NARROW:
        return operation.reduceat(band, np.arange(0, width, cell[1]), axis=1)
    # `reduceat` has a cost for each cell, which a few strided passes avoid.
    cells = band[:, :: cell[1]].copy()
    for offset in range(1, cell[1]):
        others = band[:, offset :: cell[1]]
        part = cells[:, : others.shape[1]]
        operation(part, others, out=part)
    return cells
