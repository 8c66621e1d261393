/** Numbers, steps and users' text, as they are shown. */

import type { Segment, Values } from "./protocol";

// `toLocaleString` would make a formatter at every call.
export const whole = new Intl.NumberFormat("en-US").format;

const grouped = new Intl.NumberFormat("en-US", { maximumSignificantDigits: 21 }).format;

export function number(value: number, digits = 3): string {
  if (Number.isNaN(value)) return "NaN";
  if (!Number.isFinite(value)) return value > 0 ? "+∞" : "-∞";
  const rounded = Number(value.toPrecision(digits));
  const size = Math.abs(rounded);
  if (size !== 0 && (size < 1e-3 || size >= 1e6)) return rounded.toExponential();
  return size < 1000 ? String(rounded) : grouped(rounded);
}

/** The shortest text that names the stored value and no other. */
export function exact(value: number): string {
  for (let digits = 1; digits <= 9 && Math.fround(value) === value; digits++) {
    if (Math.fround(Number(value.toPrecision(digits))) === value) return number(value, digits);
  }
  return number(value, 17);
}

export const shape = (sizes: number[]) => `(${sizes.join(", ")}${sizes.length === 1 ? "," : ""})`;

/** Users' text, safe from plotly's markup. */
export const plain = (text: string) =>
  text.replaceAll("&", "&amp;").replaceAll("<", "&lt;").replaceAll(">", "&gt;");

/** In lines of at most so many letters. They break at a space, or else after a slash. */
export function wrapped(text: string, most: number): string[] {
  const line = new RegExp(`.{1,${most}}$|.{1,${most}}(?= )|.{1,${most - 1}}/|.{${most}}`, "gsu");
  return (text.match(line) ?? []).map((each) => each.trim()).filter(Boolean);
}

export function locate(segments: Segment[], position: number): { step: number; segment: number } {
  const segment = Math.max(
    0,
    segments.findLastIndex((each) => each.start <= position),
  );
  const { start = 0, firstStep = 0 } = segments[segment] ?? {};
  return { step: position - start + firstStep, segment };
}

export function stepLabel(segments: Segment[], position: number): string {
  const { step, segment } = locate(segments, position);
  return `step ${whole(step)}${segment < segments.length - 1 ? ` of segment ${segment}` : ""}`;
}

/** For each segment that has some of these ascending positions, the first index and the end. */
export function stretches(segments: Segment[], positions: Values): [number, number][] {
  const starts = segments.slice(1).map(({ start }) => positions.findIndex((each) => each >= start));
  const cuts = [...new Set([0, ...starts.filter((index) => index >= 0), positions.length])];
  return cuts.slice(1).map((end, index) => [at(cuts, index), end]);
}

/** Whole numbers at 1, 2 or 5 times a power of ten. */
export function roundTicks(first: number, last: number, most: number): number[] {
  const rough = Math.max(1, (last - first) / Math.max(1, most));
  const power = 10 ** Math.floor(Math.log10(rough));
  const gap = power * ([1, 2, 5].find((factor) => power * factor >= rough) ?? 10);
  const ticks = [];
  for (let tick = Math.ceil(first / gap) * gap + 0; tick <= last; tick += gap) ticks.push(tick);
  return ticks;
}

/** Each segment is labelled with its own steps. */
export function stepTicks(segments: Segment[], [from, to]: [number, number], most: number) {
  const tickvals: number[] = [];
  const ticktext: string[] = [];
  segments.forEach(({ start, firstStep }, index) => {
    const first = Math.max(from, start);
    const last = Math.min(to, (segments[index + 1]?.start ?? Infinity) - 1);
    const offset = start - firstStep;
    const share = Math.round((most * (last - first)) / (to - from));
    for (const step of roundTicks(first - offset, last - offset, share)) {
      if (step + offset - (tickvals.at(-1) ?? -Infinity) < (to - from) / most / 2) continue;
      tickvals.push(step + offset);
      ticktext.push(whole(step));
    }
  });
  return { tickvals, ticktext };
}

/** The index of the value closest to `target`, in an ascending array. -1 if it is empty. */
export function nearest(sorted: Values, target: number): number {
  let [low, high] = [0, sorted.length - 1];
  while (high - low > 1) {
    const middle = (low + high) >> 1;
    if (at(sorted, middle) <= target) low = middle;
    else high = middle;
  }
  return high < 0 || at(sorted, high) - target < target - at(sorted, low) ? high : low;
}

export const at = (values: ArrayLike<number> | undefined, index: number) => values?.[index] ?? NaN;

export const clamp = (value: number, low: number, high: number) =>
  Math.min(Math.max(value, low), high);
