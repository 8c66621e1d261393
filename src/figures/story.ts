/** What the timeline says beside its lines: findings, changes that had no effect, and the plan. */

import type { Annotations, Data } from "plotly.js";
import { at, locate, nearest, number, stepLabel, stepTicks, whole } from "../format";
import type { Finding, Line, Plan, Segment, Timeline } from "../protocol";
import { lineColour, theme } from "../scales";
import { axis, base, type Figure, finiteRange, type Look, verticalLine } from "./common";
import { valueAxis } from "./value-axis";

export interface Moment {
  position: number;
  kind: string;
  severity: Finding["severity"];
}

export const moments = (findings: Finding[]): Moment[] =>
  findings.flatMap(({ evidence, kind, severity }) =>
    evidence && severity !== "info" ? [{ position: evidence.position, kind, severity }] : [],
  );

/** A line through every row, and a flag above. The worst is drawn last, over the others. */
export function drawMoments(figure: Figure, found: Moment[], [from, to]: [number, number]): void {
  const shown = found.filter(({ position }) => position >= from && position <= to).reverse();
  const flags = shown.map(
    ({ position, severity }): Partial<Annotations> => ({
      text: "▲",
      x: position,
      y: 0,
      yref: "paper",
      yanchor: "middle",
      showarrow: false,
      font: { color: theme.severities[severity], size: 11 },
    }),
  );
  const lines = shown.map((each) => verticalLine(each.position, theme.severities[each.severity]));
  figure.layout.shapes = [...(figure.layout.shapes ?? []), ...lines];
  figure.layout.annotations = [...(figure.layout.annotations ?? []), ...flags];
}

export function lostMarks({ lost = [] }: Timeline, yaxis: string): Data[] {
  const color = theme.severities.warning;
  const marker = { symbol: "circle-open", size: 9, color, line: { width: 2 } };
  const points = { x: lost.map(({ position }) => position), y: lost.map(({ value }) => value) };
  const trace = { type: "scatter", mode: "markers", name: "no effect", cliponaxis: false } as const;
  return lost.length ? [{ ...trace, ...points, yaxis, marker }] : [];
}

/** All who have changed these lines, by a jump or by gliding. */
export function authorsOf({ causes = [] }: Timeline, lines: Line[]): string[] {
  const named = lines.flatMap(({ name, changes, values }) => {
    const varies = values.some((value) => value !== values[0]);
    const own = causes.filter(({ line }) => varies && line === name);
    const writers = own.filter(({ start, end, by }) =>
      end === null ? by === "schedule" : end > start,
    );
    return [...writers.map(({ by }) => by), ...(changes?.authors ?? [])];
  });
  return [...new Set(named)].filter(Boolean);
}

export const PLAN_HEIGHT = 84;

export function planFigure(
  look: Look,
  plan: Plan,
  segments: Segment[],
  now: number,
  found: Moment[],
  log: boolean,
): Figure {
  const { positions, values, epochs } = plan;
  const range: [number, number] = [at(positions, 0), at(positions, positions.length - 1) + 1];
  const positive = log ? finiteRange([values], true) : null;
  const extent = positive ?? finiteRange([values]) ?? [0, 1];
  const every = Math.ceil(epochs.length / (look.width / 12));
  const ticks = epochs
    .filter((_, index) => index % every === 0)
    .map((epoch) => verticalLine(at(epoch, 0), look.colours.grid));
  const title = `<span style="color:${look.colours.text}"><b>planned learning rate</b></span>`;
  const last = `this fit, to ${stepLabel(segments, range[1])}`;
  const figure: Figure = {
    data: [
      {
        type: "scatter",
        mode: "lines",
        name: "planned",
        x: [...positions, range[1]],
        y: [...values, at(values, values.length - 1)],
        line: { color: lineColour(0, look.colours), width: 1.5, dash: "dot", shape: "hv" },
      },
    ],
    layout: {
      ...base(look),
      height: look.forFile ? 360 : PLAN_HEIGHT,
      margin: { l: 56, r: 16, t: 18, b: 22 },
      xaxis: axis(look, look.forFile ? "step" : "", {
        range,
        fixedrange: true,
        showgrid: false,
        ...stepTicks(segments, range, look.width / 90),
      }),
      yaxis: axis(look, "", { fixedrange: true, ...valueAxis(extent, positive !== null, 2) }),
      shapes: [
        ...ticks.map((tick) => ({ ...tick, layer: "below" as const })),
        verticalLine(Math.min(now, range[1]), look.colours.text),
      ],
      annotations: [
        {
          text: [title, last, "lines mark epochs and the present"].join(" · "),
          ...{ xref: "paper", yref: "paper", x: 0, y: 1, xanchor: "left", yanchor: "bottom" },
          showarrow: false,
        },
      ],
    },
  };
  drawMoments(figure, found, range);
  return figure;
}

export function describePlan(plan: Plan, segments: Segment[], x: number): string {
  const index = nearest(plan.positions, x);
  const position = at(plan.positions, index);
  const epoch = plan.epochs.findLastIndex((each) => at(each, 0) <= position);
  const [current, next] = [at(plan.epochs[epoch], 1), at(plan.epochs[epoch + 1], 1)];
  const known = next === current + 1 ? `, epoch ${whole(current + 1)}` : "";
  return `${stepLabel(segments, position)}${known}\nplanned: ${number(at(plan.values, index), 6)}`;
}

export const planRows = (plan: Plan, segments: Segment[]) => [
  ["series", "step", "planned"],
  ...Array.from(plan.positions, (position, index) => [
    plan.line,
    locate(segments, position).step,
    at(plan.values, index),
  ]),
];
