/** One row of the timeline: its lines, its axis and its heading. */

import type { Data } from "plotly.js";
import { at, nearest, number, plain, stepLabel, stretches, whole } from "../format";
import type { Line, Segment, Timeline, Values } from "../protocol";
import { lineColour, theme } from "../scales";
import { planEnd } from "../step-range";
import {
  finiteRange,
  type Look,
  nonFiniteMarks,
  type Range,
  type StepAxis,
  type Track,
} from "./common";
import { changesOf, largestFirst } from "./flags";
import { authorsOf, lostMarks, plannedRates } from "./story";
import type { TimelineChoices } from "./timeline";
import { COUNTS, keyText, sourceNotes } from "./track-words";

const [MOST_MARKED, MARK_WIDTH, LONGEST_KEY] = [200, 16, 16];
const OWN_COLOURS = ["learning_rate", "loss", "grad_norm", "step_size"];

export function track(
  look: Look,
  timeline: Timeline,
  steps: StepAxis,
  chosen: TimelineChoices,
  row: string,
  yaxis: string,
) {
  const isRate = row === "learning_rate";
  const isOther = ({ variable }: Line) => variable !== null && variable !== chosen.variable;
  const lines = timeline.lines.filter(
    (line) => line.row === row && !(row === "grad_norm" && isOther(line)),
  );
  const named = lines.filter((line) => look.forFile || !isOther(line));
  // Each of several optimizers has one colour in all rows.
  const isOwn = named[0]?.name === row;
  const colourOf = (line: Line) => {
    if (!named.includes(line)) return look.colours.zero;
    // It runs close under the whole model's, where another bright colour would merge with that.
    if (row === "grad_norm" && line.variable !== null && line.run === undefined)
      return look.colours.muted;
    return lineColour(
      line.run ?? colourIndex(isOwn ? row : null, named.indexOf(line)),
      look.colours,
    );
  };

  const plan = isRate ? plannedRates(timeline, Math.min(steps.range[1], planEnd(timeline))) : null;
  const lost = isRate ? (timeline.lost ?? []).map(({ value }) => value) : [];
  const clip = row === "grad_norm" ? chosen.clip : null;
  const sound = lines.filter(({ run }) => !chosen.diverged.includes(run ?? -1));
  const scaled = isRate || chosen.axes !== "auto scale" || !sound.length ? lines : sound;
  const values = [...scaled.map((line) => line.values), lost, plan?.y ?? [], clip ? [clip] : []];
  const wantsLog =
    chosen.axes === "auto scale" ? spansDecades(row, scaled, values) : chosen.axes === "log scale";
  const positive = wantsLog ? finiteRange(values, true) : null;
  const extent = positive ?? finiteRange(values) ?? [0, 1];

  const data: Data[] = [];
  const keys: Track["keys"] = [];
  const notes = sourceNotes(row, lines);
  for (const line of lines) {
    const colour = colourOf(line);
    const drawn = [
      ...traces(line, steps.segments, chosen.smooth, colour, yaxis),
      ...badMarks(
        line,
        colour,
        yaxis,
        extent[1],
        (MARK_WIDTH * (steps.range[1] - steps.range[0])) / look.width,
      ),
    ];
    // One variable's gradient norm must not cover the whole model's.
    const isBehind = !named.includes(line) || (row === "grad_norm" && line.variable !== null);
    data[isBehind ? "unshift" : "push"](...drawn);
    // A long path would push the clip level and the notes out of the heading.
    const isLong =
      !look.forFile && row === "grad_norm" && (line.variable ?? "").length > LONGEST_KEY;
    const text = isLong ? "this variable" : keyText(line, lines);
    const isShared = line.run !== undefined && line.second;
    const needsKey = named.includes(line) && (lines.length > 1 || line.label || line.variable);
    if (needsKey && !keys.some((key) => key.text === text))
      keys.push({ text, colour: isShared ? look.colours.muted : colour, dashed: isDotted(line) });
  }
  // A key that serves all compared runs stands after them.
  keys.sort((a, b) => Number(a.dashed) - Number(b.dashed));
  const beyond = lines.filter(({ values }) => (finiteRange([values])?.[1] ?? NaN) > extent[1]);
  for (const line of beyond) data.push(offScaleMark(line, colourOf(line), yaxis, extent[1]));
  const peak = finiteRange(beyond.map((line) => line.values))?.[1];
  if (peak !== undefined) notes.unshift(`▲ off the scale, up to ${number(peak)}`);
  if (positive) notes.unshift("log axis");

  const level = (name: string, text: string, colour: string, x: number[], y: number[]) => {
    const line = { color: colour, width: 1.3, dash: "4px,3px" as "dash", shape: "hv" as const };
    data.push({ type: "scatter", mode: "lines", name, x, y, yaxis, line });
    keys.push({ text, colour, dashed: true });
  };
  if (plan) {
    const applied = lines.find(({ name }) => name === timeline.plan?.line);
    const text = `planned to ${stepLabel(steps.segments, planEnd(timeline))}`;
    level(
      "planned",
      text,
      applied ? colourOf(applied) : lineColour(0, look.colours),
      plan.x,
      plan.y,
    );
  }
  if (clip) {
    const x = [steps.segments.at(-1)?.start ?? 0, timeline.end];
    level("clip level", `clip level ${number(clip)}`, look.colours.text, x, [clip, clip]);
  }
  const [window] = lines.flatMap(({ smoothed }) => smoothed?.window ?? []);
  if (chosen.smooth && window) notes.unshift(`mean of ${whole(window)} values`);
  if (timeline.omitted > 0 && lines.some(isOther)) notes.push("not every variable");
  if (isRate) {
    data.push(...lostMarks(timeline, yaxis));
    notes.push(...rateNotes(timeline, lines));
  }
  return { data, keys, notes, extent, log: positive !== null, lines, colourOf };
}

/** A row's first line keeps its colour when others join it. */
function colourIndex(row: string | null, turn: number): number {
  if (row === null) return turn;
  const own = OWN_COLOURS.includes(row) ? OWN_COLOURS.indexOf(row) : OWN_COLOURS.length;
  return turn === 0 ? own : turn <= own ? turn - 1 : turn;
}

/** Whether a linear axis would flatten most of it. */
export function spansDecades(row: string, lines: Line[], values: Iterable<number>[]): boolean {
  const [least, most] = finiteRange(values) ?? [0, 0];
  const isLow = (value: number) => value > 0 && value < most / 99;
  if (row === "loss_scale") return true;
  // A log axis would hide a gradient of exactly zero.
  if (row === "grad_norm" || row === "step_size") return least > 0 && isLow(least);
  const lowShare = ({ positions, values: own }: Line) => {
    const [first, last] = [at(positions, 0), at(positions, positions.length - 1)];
    const samples = Array.from({ length: 50 }, (_, index) =>
      at(own, nearest(positions, first + ((last - first) * (index + 0.5)) / 50)),
    );
    return samples.filter(isLow).length / samples.length;
  };
  if (row === "loss")
    return least > 0 && lines.some((line) => isLow(at(line.values, 0)) || lowShare(line) > 0.5);
  // The ends of a warm-up and of a cosine are low too, but only briefly.
  const staysLow = (line: Line) => {
    const { changes } = line;
    const drops = changes?.after.some((after, i) => isLow(after) && after < at(changes.before, i));
    return drops || lowShare(line) >= 0.1;
  };
  return row === "learning_rate" && lines.some(staysLow);
}

function rateNotes(timeline: Timeline, lines: Line[]): string[] {
  const authors = authorsOf(timeline, lines);
  const total = Math.max(0, ...lines.map(({ changes }) => changes?.total ?? 0));
  return [
    authors.length ? `changed by ${authors.join(", ")}` : "",
    timeline.lost?.length ? "○ set, with no effect" : "",
    total > MOST_MARKED ? `largest ${MOST_MARKED} of ${whole(total)} changes marked` : "",
  ].filter(Boolean);
}

const isDotted = (line: Line) => Boolean(line.second) || line.name.endsWith("(reported)");

/** With a gap at each segment's break, since joining them would draw a path that nothing took. */
export function broken(segments: Segment[], positions: Values, values: Values) {
  const parts = stretches(segments, positions);
  if (parts.length < 2) return { x: positions, y: values };
  const joined = (from: Values) =>
    Float64Array.from(parts.flatMap((part) => [NaN, ...from.subarray(...part)]).slice(1));
  return { x: joined(positions), y: joined(values) };
}

function traces(
  line: Line,
  segments: Segment[],
  smooth: boolean,
  color: string,
  yaxis: string,
): Data[] {
  const { positions, values, changes } = line;
  const isSparse = line.row === "step_size" || line.sources.includes("epoch");
  const hasLonePoint = stretches(segments, positions).some(([from, to]) => to - from === 1);
  const shape = changes || COUNTS.has(line.row) ? "hv" : "linear";
  const dash = isDotted(line) ? "dot" : "solid";
  const name = plain(line.label ? line.name : (line.variable ?? line.name));
  const smoothed = smooth ? line.smoothed : null;
  const data: Data[] = [
    {
      type: "scatter",
      mode: hasLonePoint || (isSparse && positions.length <= 80) ? "lines+markers" : "lines",
      name,
      ...broken(segments, positions, values),
      yaxis,
      line: { color, shape, dash, width: changes ? 2 : isSparse ? 1.6 : 1.1 },
      marker: { size: 4 },
      opacity: smoothed ? 0.25 : 1,
    },
  ];
  if (smoothed) {
    const points = broken(segments, smoothed.positions, smoothed.values);
    const style = { color, dash, width: 1.8 } as const;
    data.push({
      type: "scatter",
      mode: "lines",
      name: `${name}, smoothed`,
      ...points,
      yaxis,
      line: style,
    });
  }
  const marked = largestFirst(changesOf([line])).slice(0, MOST_MARKED);
  if (marked.length) {
    data.push({
      type: "scatter",
      mode: "markers",
      name: "changes",
      x: marked.map(({ position }) => position),
      y: marked.map(({ after }) => after),
      yaxis,
      marker: { symbol: "diamond", size: marked.length > 20 ? 5 : 8, color },
    });
  }
  return data;
}

/** Crosses at least `gap` apart, since more would merge into a bar. A compared run's have its colour. */
function badMarks(
  { positions, values, run }: Line,
  colour: string,
  yaxis: string,
  top: number,
  gap: number,
) {
  const x: number[] = [];
  positions.forEach((position, index) => {
    if (!Number.isFinite(values[index]) && position - (x.at(-1) ?? -Infinity) >= gap)
      x.push(position);
  });
  return nonFiniteMarks(x, top, yaxis, run === undefined ? undefined : colour);
}

/** At the top of the axis, wherever the line leaves it. */
function offScaleMark(
  { positions, values }: Line,
  color: string,
  yaxis: string,
  top: Range[1],
): Data {
  const leaves = (_: number, i: number) => at(values, i) > top && !(at(values, i - 1) > top);
  const x = Array.from(positions).filter(leaves);
  const marker = {
    symbol: "triangle-up",
    size: 9,
    color,
    line: { color: theme.light.paper, width: 0.5 },
  };
  return {
    type: "scatter",
    mode: "markers",
    name: "off the scale",
    x,
    y: x.map(() => top),
    yaxis,
    marker,
    cliponaxis: false,
  };
}
