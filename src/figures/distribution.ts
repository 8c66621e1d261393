import type { Data } from "plotly.js";
import type { Rows } from "../csv";
import { at, locate, plain, stepTicks } from "../format";
import type { Distribution, Segment, Values } from "../protocol";
import { lineColour } from "../scales";
import {
  axis,
  base,
  type Figure,
  finiteRange,
  type Look,
  nonFiniteMarks,
  verticalLine,
} from "./common";
import { valueAxis } from "./value-axis";

/** Bands for the whole range, 5 to 95 % and 25 to 75 %, around the median. */
export function distributionFigure(
  look: Look,
  data: Distribution,
  segments: Segment[],
  height: number,
  position: number | null,
): Figure {
  const start = at(data.positions, 0);
  // A lone frame is drawn as a band of some width.
  const lone = data.positions.length === 1;
  const x = lone ? Float64Array.of(start, start + 1) : data.positions;
  const range: [number, number] = [start, at(x, x.length - 1)];
  const [low, high] = finiteRange([data.min, data.max]) ?? [0, 0];
  const [least] = finiteRange([data.min, ...data.quantiles], true) ?? [high];
  const log = low >= 0 && high > 100 * least;
  const floor = Math.max(least, high / 1e12);
  // A log axis has no zero: what lies below its floor is drawn on it.
  const shown = (values: Values | undefined) =>
    Array.from(x, (_, index) => Math.max(at(values, lone ? 0 : index), log ? floor : -Infinity));
  const color = lineColour(0, look.colours);
  const band = (from?: Values, to?: Values): Data[] => [
    { type: "scatter", mode: "lines", x, y: shown(from), line: { width: 0 } },
    {
      type: "scatter",
      mode: "lines",
      x,
      y: shown(to),
      line: { width: 0 },
      fill: "tonexty",
      fillcolor: look.colours.band,
    },
  ];
  const [q5, q25, median, q75, q95] = data.quantiles;
  return {
    data: [
      ...band(data.min, data.max),
      ...band(q5, q95),
      ...band(q25, q75),
      {
        type: "scatter",
        mode: "lines",
        name: "median",
        x,
        y: shown(median),
        line: { color, width: 1.5 },
      },
      ...nonFiniteMarks(
        Array.from(x).filter((_, index) => at(data.nonfinite, index) > 0),
        high,
      ),
    ],
    layout: {
      ...base(look),
      height,
      margin: { l: 48, r: 18, t: 6, b: 18 },
      xaxis: axis(look, look.forFile ? "step" : "", {
        range,
        fixedrange: true,
        showgrid: false,
        ...stepTicks(segments, lone ? [start, start + 0.5] : range, look.width / 90),
      }),
      yaxis: axis(
        look,
        look.forFile ? plain(data.quantity) : "",
        valueAxis([log ? floor : low, high], log, height / 28),
      ),
      shapes: position === null ? [] : [verticalLine(position, look.colours.text)],
    },
  };
}

export function distributionRows(data: Distribution, segments: Segment[]): Rows {
  const head = [
    "variable",
    "quantity",
    "step",
    "segment",
    "min",
    "p5",
    "p25",
    "p50",
    "p75",
    "p95",
    "max",
    "nonfinite",
    "sampled",
  ];
  const body = Array.from(data.positions, (position, index) => {
    const { step, segment } = locate(segments, position);
    const values = [data.min, ...data.quantiles, data.max, data.nonfinite].map((row) =>
      at(row, index),
    );
    return [data.variable, data.quantity, step, segment, ...values, data.sampled];
  });
  return [head, ...body];
}
