import { describe, expect, test } from "vitest";
import { leadsClearly } from "../../src/clear-lead";
import { frameFrom, playStride } from "../../src/frame-steps";

describe("a compared run is marked", () => {
  const run = (last, lastNoise, hasDiverged = false) => ({
    loss: { last, lastNoise },
    hasDiverged,
  });
  const marked = (...runs) => runs.map((each) => leadsClearly(runs, each, "loss", "last"));

  test("only if its lead is clearly beyond the noise", () => {
    expect(marked(run(0.141, 0.02), run(0.156, 0.02))).toEqual([false, false]);
    expect(marked(run(0.141, 0.02), run(0.5, 0.02))).toEqual([true, false]);
    expect(marked(run(0.141, 0), run(0.142, 0))).toEqual([false, false]);
  });

  test("never where the noise is unknown, or no other run has a value", () => {
    expect(marked(run(0.1, undefined), run(9, 0.1))).toEqual([false, false]);
    expect(marked(run(0.1, 0.01), run(NaN, null))).toEqual([false, false]);
  });

  test("also beside a run that has diverged", () => {
    expect(marked(run(0.1, 0.01), run(1, 0.01), run(1e9, 1e9, true))).toEqual([true, false, false]);
  });
});

test.each([1, 200, 201, 1999])("Play crosses %i frames evenly in at most 200 moves", (count) => {
  const frames = Float64Array.from({ length: count }, (_, index) => index ** 2);
  const shown = [];
  for (let now = 0; now !== null; now = frameFrom(frames, now, playStride(count)))
    shown.push(Math.sqrt(now));
  expect(shown.length).toBeLessThanOrEqual(200);
  expect(shown.length).toBeGreaterThanOrEqual(count <= 200 ? count : 100);
  expect(shown).toEqual(shown.map((_, index) => index * (shown[1] ?? 0)));
});

test("the arrows stop at the first frame, and leave the last for Live", () => {
  const frames = Float64Array.of(0, 10, 40);
  expect([0, 10, 45].map((now) => frameFrom(frames, now, -1))).toEqual([0, 0, 40]);
  expect([0, 15, 40].map((now) => frameFrom(frames, now, 1))).toEqual([10, 40, null]);
});
