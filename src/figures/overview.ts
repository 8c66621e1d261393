import type { Shape } from "plotly.js";
import { edges } from "../cells";
import type { Rows } from "../csv";
import { at, locate, nearest, plain, roundTicks, whole } from "../format";
import type { Overview, Segment } from "../protocol";
import { scaleOf } from "../scales";
import { axis, base, cells, type Figure, type Look } from "./common";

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

export function overviewFigure(
  look: Look,
  overview: Overview,
  segments: Segment[],
  height: number,
  selected?: { variable: string | undefined; position: number | null },
): Figure {
  const { paths, rowStarts, columnPositions } = overview;
  const [rows, columns] = [rowStarts.length, columnPositions.length];
  const around = (count: number) => edges(0, count, 1).map((edge) => edge - 0.5);
  const letters = look.forFile ? 80 : Math.floor(Math.min(160, look.width / 4) / 5.6);
  const labelled = edges(0, rows, Math.ceil((rows * 11) / (height - 24)) || 1).slice(0, -1);
  const names = labelled.map((row) => shortened(paths[at(rowStarts, row)] ?? "", letters));
  const ticks = roundTicks(0, columns - 1, look.width / 90);
  const steps = ticks.map((column) => whole(locate(segments, at(columnPositions, column)).step));

  const shapes: Partial<Shape>[] = [];
  const outline = { type: "rect", line: { color: look.colours.text, width: 1.5 } } as const;
  const row = rowOf(overview, selected?.variable);
  if (row >= 0) {
    shapes.push({ ...outline, xref: "paper", x0: 0, x1: 1, y0: row - 0.5, y1: row + 0.5 });
  }
  if (selected && selected.position !== null) {
    const column = nearest(columnPositions, selected.position);
    shapes.push({ ...outline, yref: "paper", y0: 0, y1: 1, x0: column - 0.5, x1: column + 0.5 });
  }
  const scale = overviewScale(overview);
  return {
    data: cells(
      look,
      overview.values,
      overview.nonfinite,
      around(columns),
      around(rows),
      scale,
      overview.stat,
    ),
    layout: {
      ...base(look),
      height,
      shapes,
      margin: {
        l: 12 + 5.6 * Math.max(4, ...names.map((name) => name.length)),
        r: 10,
        t: 3,
        b: 19,
      },
      xaxis: axis(look, look.forFile ? "step" : "", {
        range: [-0.5, columns - 0.5],
        tickvals: ticks,
        ticktext: steps.map((step, tick) => (tick || look.forFile ? step : `step ${step}`)),
        showgrid: false,
        fixedrange: true,
      }),
      yaxis: axis(look, look.forFile ? "variable" : "", {
        range: [rows - 0.5, -0.5],
        tickvals: labelled,
        ticktext: names.map(plain),
        showgrid: false,
        fixedrange: true,
      }),
    },
  };
}

/** The end of a path says more than its start. */
const shortened = (path: string, most: number) =>
  path.length > most ? `…${path.slice(1 - most)}` : path;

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
