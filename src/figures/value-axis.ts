import type { LayoutAxis } from "plotly.js";
import { number } from "../format";

/** A padded range with a few short labels. Plotly's own crowd a plot this low. */
export function valueAxis(
  [low, high]: [number, number],
  log: boolean,
  most: number,
  counts = false,
): Partial<LayoutAxis> {
  const [from, to] = log ? [Math.log10(low), Math.log10(high)] : [low, high];
  const pad = (to - from) * 0.08 || Math.abs(to) * 0.1 || 1;
  const [start, end] = [from - pad, to + pad];
  const inDecades = log && end - start >= 2;
  const [first, last] = log && !inDecades ? [10 ** start, 10 ** end] : [start, end];
  const gaps = inDecades ? [1, 2, 3, 4, 5, 10] : [1, 2, 4, 5, 10];
  const ticksFor = (wanted: number) => {
    const rough = Math.max((last - first) / wanted, inDecades || counts ? 1 : 0);
    const power = 10 ** Math.floor(Math.log10(rough));
    const gap = power * (gaps.find((factor) => power * factor >= rough) ?? 10);
    const ticks = Array.from({ length: 20 }, (_, index) => (Math.ceil(first / gap) + index) * gap);
    return ticks.filter((tick) => tick <= last).map((tick) => (inDecades ? 10 ** tick : tick));
  };
  // A single label gives no scale. Rounding at most doubles a gap, so asking for five leaves two.
  const few = ticksFor(Math.max(3, most));
  const round = few.length > 1 ? few : ticksFor(5);
  // Round numbers beside a constant would hide its value, and suggest a range.
  const tickvals = low === high ? [low] : round;
  return {
    type: log ? "log" : "linear",
    range: [start, end],
    fixedrange: true,
    tickvals,
    ticktext: tickvals.map(low === high ? brief : (tick) => number(tick, 6)),
  };
}

/** As many digits as the margin has room for. A label that is cut off would be another number. */
const brief = (value: number) =>
  [6, 5, 4, 3].map((digits) => number(value, digits)).find((text) => text.length <= 7) ??
  number(value, 2);
