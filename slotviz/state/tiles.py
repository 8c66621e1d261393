"""Pooling a picture by extremes, so that no single element can hide in a cell."""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass

import numpy as np

from slotviz.state.layout import Array, Layout, Tensor, Window

NAN, POSITIVE_INFINITY, NEGATIVE_INFINITY = 1, 2, 4
# About as many cells as a small plot has pixels.
MAX_SIDE = 128
# A band stays in the processor's cache while every statistic is taken from it.
BAND_ELEMENTS = 1 << 16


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
    visit: Callable[[Array, bool], None] | None = None,
) -> Tile:
    """Pools a window band by band. `visit` gets each band, and whether it is all finite."""
    height, width = window.bottom - window.top, window.right - window.left
    cell, dtype = cell_size(height, width, cells), exact_dtype(tensor.dtype)
    if cell == (1, 1):
        return _unpooled(np.array(layout.crop(tensor, window), dtype), window, visit)

    shape = (-(-height // cell[0]), -(-width // cell[1]))
    low, high, flags = np.full(shape, np.nan, dtype), np.full(shape, np.nan, dtype), None
    for part in _bands(window, cell):
        band = layout.crop(tensor, part).astype(dtype, copy=False)
        band_low, band_high = _reduce(np.minimum, band, cell), _reduce(np.maximum, band, cell)
        row, column = (part.top - window.top) // cell[0], (part.left - window.left) // cell[1]
        at = np.s_[row : row + band_low.shape[0], column : column + band_low.shape[1]]
        finite = math.isfinite(band_low.min()) and math.isfinite(band_high.max())
        if not finite:
            band_flags = _flags(band)
            flags = np.zeros(shape, np.uint8) if flags is None else flags
            flags[at] |= _reduce(np.bitwise_or, band_flags, cell)
            masked = np.where(band_flags, np.nan, band)
            band_low, band_high = _reduce(np.fmin, masked, cell), _reduce(np.fmax, masked, cell)
        np.fmin(low[at], band_low, out=low[at])
        np.fmax(high[at], band_high, out=high[at])
        if visit:
            visit(band, finite)
    return Tile(window, cell, low, high, flags)


def row_bands(matrix: Tensor) -> Iterator[tuple[int, Array]]:
    """A matrix in slices of whole rows, each with the number of its first row."""
    height, width = matrix.shape
    rows = max(1, 16 * BAND_ELEMENTS // max(1, width))
    for top in range(0, height, rows):
        yield top, np.asarray(matrix[top : min(top + rows, height), 0:width])


def _unpooled(values: Array, window: Window, visit: Callable[[Array, bool], None] | None) -> Tile:
    flags = None if np.isfinite(values).all() else _flags(values)
    if visit:
        visit(values, flags is None)
    if flags is not None:
        values[flags != 0] = np.nan
    return Tile(window, (1, 1), values, values, flags)


def _flags(values: Array) -> Array:
    flags = np.isnan(values).astype(np.uint8) * np.uint8(NAN)
    flags[values == np.inf] = POSITIVE_INFINITY
    flags[values == -np.inf] = NEGATIVE_INFINITY
    return flags


def _bands(window: Window, cell: tuple[int, int]) -> Iterator[Window]:
    """Covers a window with bands that are whole rows of cells, or lie within one such row."""
    span = min(window.right - window.left, max(1, BAND_ELEMENTS // cell[1]) * cell[1])
    rows = max(1, BAND_ELEMENTS // span)
    top = window.top
    while top < window.bottom:
        whole_cells = min(rows, window.bottom - top) // cell[0] * cell[0]
        left_in_cell = cell[0] - (top - window.top) % cell[0]
        bottom = min(window.bottom, top + (whole_cells or min(rows, left_in_cell)))
        for left in range(window.left, window.right, span):
            yield Window(top, bottom, left, min(left + span, window.right))
        top = bottom


def _reduce(operation: np.ufunc, band: Array, cell: tuple[int, int]) -> Array:
    height, width = band.shape
    if cell[0] > 1:
        band = operation.reduce(band.reshape(-1, min(cell[0], height), width), axis=1)
    return operation.reduceat(band, np.arange(0, width, cell[1]), axis=1)
