/** The timeline in words: its readout, the places worth reading, and its table. */

import type { Rows } from "../csv";
import { at, locate, nearest, number, stepLabel } from "../format";
import type { Line, Segment, Timeline } from "../protocol";
import { rowTitle, type TimelineChoices } from "./timeline";

/** The positions, in order, of everything that is marked on the timeline. */
export function landmarks(timeline: Timeline, segments: Segment[], chosen: TimelineChoices) {
  const all = [
    ...timeline.lines.flatMap(({ changes }) => [...(changes?.positions ?? [])]),
    ...[...(timeline.lost ?? []), ...chosen.moments].map(({ position }) => position),
    ...chosen.markers.map(([position]) => position),
    ...segments.slice(1).map(({ start }) => start),
  ];
  return all.filter((position) => position <= timeline.end).sort((a, b) => a - b);
}

/** `reach` is how far from the pointer, in steps, a change is still the thing pointed at. */
export function describeMoment(
  timeline: Timeline,
  segments: Segment[],
  chosen: TimelineChoices,
  x: number,
  reach: number,
): string {
  const lines = timeline.lines.filter(
    (line) =>
      chosen.rows.includes(line.row) && (line.variable ?? chosen.variable) === chosen.variable,
  );
  const near = (positions: Line["positions"], to: number) => {
    const index = nearest(positions, to);
    return Math.abs(at(positions, index) - to) <= Math.max(reach, 0.5) ? index : -1;
  };
  const marks = lines.flatMap(({ changes }) =>
    changes && near(changes.positions, x) >= 0
      ? [at(changes.positions, near(changes.positions, x))]
      : [],
  );
  // Compared runs differ in length, so the first line may not reach the pointer.
  const grid = (lines.find((line) => near(line.positions, x) >= 0) ?? lines[0])?.positions;
  const position = marks[0] ?? (grid?.length ? at(grid, nearest(grid, x)) : Math.round(x));
  const epoch = timeline.epochPositions.findLastIndex((start) => start <= position);
  const words = [
    stepLabel(segments, position) +
      (epoch < 0 || timeline.epochsThinned
        ? ""
        : `, epoch ${at(timeline.epochNumbers, epoch) + 1}`),
  ];
  for (const line of lines) {
    const change = line.changes?.positions.indexOf(position) ?? -1;
    const index = near(line.positions, position);
    const label = rowTitle(line.name);
    if (change >= 0) {
      const by = line.changes?.authors?.[change];
      words.push(
        `${label}: ${number(at(line.changes?.before, change), 6)} → ${number(at(line.changes?.after, change), 6)}${by ? `, by ${by}` : ""}`,
      );
    } else if (index >= 0) {
      const place = at(line.positions, index);
      words.push(
        `${label}: ${number(at(line.values, index), 6)}${place === position ? "" : ` (${stepLabel(segments, place)})`}`,
      );
    }
  }
  for (const [at, text] of chosen.markers) if (Math.abs(at - x) <= reach + 1) words.push(text);
  const isNear = (each: { position: number }) => Math.abs(each.position - x) <= reach + 0.5;
  for (const { by, value } of (timeline.lost ?? []).filter(isNear))
    words.push(`${by} set ${number(value, 6)}, with no effect`);
  for (const { severity, kind } of chosen.moments.filter(isNear))
    words.push(`${severity}: ${kind}`);
  const segment = segments.slice(1).find(({ start }) => Math.abs(start - x) <= reach + 1);
  return [...words, ...(segment ? [`New segment: ${segment.reason}`] : [])].join("\n");
}

export function timelineRows(timeline: Timeline, segments: Segment[]): Rows {
  const body = timeline.lines.flatMap((line) =>
    Array.from(line.positions, (position, index) => {
      const { step, segment } = locate(segments, position);
      return [
        line.name,
        line.variable ?? "",
        line.sources.join(" and "),
        line.pooled,
        line.segment ?? segment,
        step,
        at(line.values, index),
      ];
    }),
  );
  return [["series", "variable", "source", "pooled", "segment", "step", "value"], ...body];
}
