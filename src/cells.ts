/** From a place in a tensor's picture to its cell, its elements and their values. */

import { at, clamp, exact, number } from "./format";
import type { Box, Grid, Layout, Tile } from "./protocol";
import { theme } from "./scales";

type Digits = Layout["rows"];

const span = (digits: Digits) => digits.reduce((product, [size]) => product * size, 1);
export const wholeBox = (layout: Layout): Box => [0, span(layout.rows), 0, span(layout.columns)];
/** The size of one filter or facet along these axes. */
export const blockSize = (digits: Digits) => Math.max(1, span(digits.slice(1)));

function offset(digits: Digits, place: number): number {
  let [total, rest] = [0, place];
  for (const [size, stride] of digits.toReversed()) {
    total += (rest % size) * stride;
    rest = Math.floor(rest / size);
  }
  return total;
}

/** The tensor's own index of the element at a row and column of its picture. */
export function indexAt(layout: Layout, row: number, column: number): number[] {
  let flat = offset(layout.rows, row) + offset(layout.columns, column);
  const reversed = layout.shape.toReversed().map((size) => {
    const digit = flat % size;
    flat = Math.floor(flat / size);
    return digit;
  });
  return reversed.reverse();
}

/** The first row or column of every cell, followed by the window's end. */
export function edges(start: number, end: number, cell: number): number[] {
  const count = Math.ceil((end - start) / cell);
  return Array.from({ length: count + 1 }, (_, index) => Math.min(end, start + index * cell));
}

/** What each cell is drawn as: its value farthest from zero. */
export function extremes({ low, high }: Tile): Grid {
  if (!high) return low;
  return high.map((row, r) =>
    row.map((value, c) => (Math.abs(at(low[r], c)) > Math.abs(value) ? at(low[r], c) : value)),
  );
}

/** Pools a tile further until each cell gets a pixel: a browser that shrinks a picture drops cells. */
export function fitted(tile: Tile, height: number, width: number): Tile {
  const [rows, columns] = [tile.low.length, tile.low[0]?.length ?? 0];
  const per = (cells: number, pixels: number) => Math.ceil(cells / Math.max(1, Math.floor(pixels)));
  const [down, across] = [per(rows, height), per(columns, width)];
  if (down * across <= 1) return tile;
  const merge = (grid: Grid, pick: (a: number, b: number) => number) =>
    Array.from({ length: Math.ceil(rows / down) }, (_, r) => {
      const merged = new Float64Array(Math.ceil(columns / across)).fill(NaN);
      for (const row of grid.slice(r * down, (r + 1) * down)) {
        row.forEach((value, column) => {
          const c = Math.floor(column / across);
          if (!Number.isNaN(value))
            merged[c] = Number.isNaN(merged[c]) ? value : pick(at(merged, c), value);
        });
      }
      return merged;
    });
  return {
    window: tile.window,
    cell: [tile.cell[0] * down, tile.cell[1] * across],
    low: merge(tile.low, Math.min),
    high: merge(tile.high ?? tile.low, Math.max),
    flags: tile.flags && merge(tile.flags, (a, b) => a | b),
  };
}

export interface Cell {
  first: number[];
  last: number[];
  count: number;
  low: number;
  high: number;
  flags: number;
}

export function cellAt(layout: Layout, tile: Tile, row: number, column: number): Cell | null {
  const [top, bottom, left, right] = tile.window;
  if (row < top || row >= bottom || column < left || column >= right) return null;
  const [height, width] = tile.cell;
  const [r, c] = [Math.floor((row - top) / height), Math.floor((column - left) / width)];
  const [y, x] = [top + r * height, left + c * width];
  const [yEnd, xEnd] = [Math.min(bottom, y + height), Math.min(right, x + width)];
  return {
    first: indexAt(layout, y, x),
    last: indexAt(layout, yEnd - 1, xEnd - 1),
    count: (yEnd - y) * (xEnd - x),
    low: at(tile.low[r], c),
    high: at((tile.high ?? tile.low)[r], c),
    flags: tile.flags?.[r]?.[c] ?? 0,
  };
}

export function describe({ first, last, count, low, high, flags }: Cell): string {
  const marks = theme.marks.filter((mark) => flags & mark.flag).map((mark) => mark.label);
  if (count === 1) return `[${first.join(", ")}] = ${marks[0] ?? exact(low)}`;
  const range = Number.isNaN(low) ? [] : [`${number(low, 4)} to ${number(high, 4)}`];
  return `[${first.join(", ")}] … [${last.join(", ")}]\n${count} elements: ${[...range, ...marks].join(", ")}`;
}

/** A box of about `height` by `width` around a centre, moved and cut to fit inside `whole`. */
export function boxAround(
  whole: Box,
  [y, x]: [number, number],
  height: number,
  width: number,
): Box {
  const fit = (centre: number, size: number, limit: number) => {
    const length = clamp(Math.round(size), 1, limit);
    const start = clamp(Math.round(centre - length / 2), 0, limit - length);
    return [start, start + length] as const;
  };
  return [...fit(y, height, whole[1]), ...fit(x, width, whole[3])];
}
