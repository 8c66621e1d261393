import type { Shape } from "plotly.js";
import { edges } from "../cells";
import type { Rows } from "../csv";
import { at, locate, nearest, plain } from "../format";
import { distinctLabels, LETTER_WIDTH } from "../labels";
import type { Grid, Overview, Segment } from "../protocol";
import { scaleOf } from "../scales";
import {
  axis,
  base,
  cells,
  type Figure,
  type Look,
  RIGHT,
  type StepAxis,
  segmentBreaks,
  stepAxis,
} from "./common";

const BIN_WIDTH = 3;

export function overviewScale({ values, stat }: Overview) {
  return scaleOf(
    values,
    stat === "min" || stat === "mean" || values.some((row) => row.some((v) => v < 0)),
  );
}

/** The row that holds a variable, or -1. */
export function rowOf({ paths, rowStarts }: Overview, variable = ""): number {
  const index = paths.indexOf(variable);
  return rowStarts.findLastIndex((start) => start <= index);
}

/**
 * Frames are unevenly spaced, and a column thinner than a pixel would vanish. So the step axis is
 * cut into bins. Each shows the extreme of the cells within it, or else the nearest of its segment.
 * `columns` has that cell's column for each row and bin, or -1.
 */
export function binned(overview: Overview, { segments, range, left }: StepAxis, width: number) {
  const count = Math.max(1, Math.floor((width - left - RIGHT) / BIN_WIDTH));
  const size = (range[1] - range[0]) / count;
  const binAt = (x: number) => (x === range[1] ? count - 1 : Math.floor((x - range[0]) / size));
  const segmentAt = (x: number) => locate(segments, x).segment;
  const owns: Grid = [];
  const columns = overview.values.map((values, row) => {
    const positions = overview.positions[row] ?? new Float64Array();
    const [first, last] = [at(positions, 0), at(positions, positions.length - 1)];
    const reach = (first === last ? 4 : 1) * size;
    const chosen = Float64Array.from({ length: count }, (_, bin) => {
      const x = range[0] + (bin + 0.5) * size;
      const near = nearest(positions, x);
      const options = [near, near + (at(positions, near) < x ? 1 : -1)];
      const isInSegment = (each: number) => segmentAt(at(positions, each)) === segmentAt(x + 0.5);
      const column = options.find((each) => each in positions && isInSegment(each));
      if (column === undefined || x < first - reach || x > last + reach) return -1;
      // Painted ahead of their frame, NaNs would seem to have begun earlier than they did.
      const isEarly = overview.nonfinite[row]?.[column] && at(positions, column) > x;
      return isEarly && column > 0 && isInSegment(column - 1) ? column - 1 : column;
    });
    const rank = (column: number) => {
      const value = at(values, column);
      if (overview.nonfinite[row]?.[column]) return Infinity;
      return Number.isNaN(value) ? -Infinity : overview.stat === "min" ? -value : Math.abs(value);
    };
    const own = new Uint8Array(count);
    positions.forEach((position, column) => {
      const bin = binAt(position);
      if (bin < 0 || bin >= count || (own[bin] && rank(at(chosen, bin)) >= rank(column))) return;
      [chosen[bin], own[bin]] = [column, 1];
    });
    owns.push(own);
    return chosen;
  });
  const x = Array.from({ length: count + 1 }, (_, bin) => range[0] + bin * size);
  return { columns, owns, x, binAt };
}

export function overviewFigure(
  look: Look,
  overview: Overview,
  steps: StepAxis,
  { columns, owns, x }: ReturnType<typeof binned>,
  selected?: string,
): Figure {
  const { paths, rowStarts } = overview;
  const rows = rowStarts.length;
  const picked = (grid: Grid) =>
    columns.map((chosen, row) => chosen.map((column) => at(grid[row], column)));
  const flags = picked(overview.nonfinite);
  const marked = flags.map((row, r) => row.map((flag, bin) => flag && at(owns[r], bin)));
  const letters = look.forFile ? 60 : Math.floor((steps.left - 8) / LETTER_WIDTH);
  const labelled = edges(0, rows, Math.ceil((rows * 12) / (look.height - 6)) || 1).slice(0, -1);
  const names = distinctLabels(paths, letters);

  const shapes: Partial<Shape>[] = segmentBreaks(look, steps.segments);
  const row = rowOf(overview, selected);
  const last = columns[row]?.findLastIndex((column) => column >= 0) ?? -1;
  if (last >= 0) {
    const line = { color: look.colours.text, width: 1.5 };
    const [x0, x1] = [at(x, 0), at(x, last + 1)];
    shapes.push({ type: "rect", line, x0, x1, y0: row - 0.5, y1: row + 0.5 });
  }
  const y = edges(0, rows, 1).map((edge) => edge - 0.5);
  const scale = overviewScale(overview);
  return {
    data: cells(look, picked(overview.values), flags, x, y, scale, overview.stat, marked),
    layout: {
      ...base(look),
      height: look.height,
      shapes,
      margin: { l: steps.left, r: RIGHT, t: 5, b: 5 },
      xaxis: stepAxis(look, steps, false),
      yaxis: axis(look, look.forFile ? "variable" : "", {
        range: [rows - 0.5, -0.5],
        tickvals: labelled,
        ticklabeloverflow: "allow",
        ticktext: labelled.map((each) => {
          const name = plain(names[at(rowStarts, each)] ?? "");
          // The outline is faint on bright cells in the dark theme.
          return each === row ? `<span style="color:${look.colours.text}">${name}</span>` : name;
        }),
        showgrid: false,
        fixedrange: true,
      }),
    },
  };
}

export function overviewRows(overview: Overview, segments: Segment[]): Rows {
  const body = overview.values.flatMap((row, r) =>
    Array.from(row, (value, c) => {
      const { step, segment } = locate(segments, at(overview.positions[r], c));
      const path = overview.paths[at(overview.variables[r], c)] ?? "";
      return [path, overview.quantity, step, segment, value, overview.pooled];
    }),
  );
  return [["variable", "quantity", "step", "segment", overview.stat, "pooled"], ...body];
}
