import { describe, expect, test } from "vitest";
import { type Change, largestFirst, placed, segmentFlags } from "../../src/figures/flags";
import { binned, overviewFigure } from "../../src/figures/overview";
import { plannedRates } from "../../src/figures/story";
import { broken, spansDecades } from "../../src/figures/track";
import { keyText } from "../../src/figures/track-words";
import { wallGrid } from "../../src/figures/wall";
import { distinctLabels } from "../../src/labels";
import type { Line, Timeline } from "../../src/protocol";
import { palette } from "../../src/scales";

const SEGMENTS = [
  { start: 0, firstStep: 0, reason: "" },
  { start: 151, firstStep: 40, reason: "rewound" },
];

describe("labels", () => {
  const paths = [0, 1, 10, 11].flatMap((block) =>
    ["self_attention_layer", "cross_attention_layer"].flatMap((layer) =>
      ["query", "key", "value"].flatMap((part) =>
        ["a", "b"].map((side) => `backbone/block_${block}/${layer}/${part}/lora_kernel_${side}`),
      ),
    ),
  );

  test.each([24, 32, 48])("of %i letters still tell the rows apart", (most) => {
    const labels = distinctLabels(paths, most);
    expect(new Set(labels).size).toBe(paths.length);
    expect(Math.max(...labels.map(({ length }) => length))).toBeLessThanOrEqual(most);
    expect(labels.at(-1)).toMatch(/11.*b$/);
  });

  test("show where a word is cut", () => {
    const [label] = distinctLabels(
      ["feedforward_in/kernel", "norm/gamma", "feedforward_out/bias"],
      18,
    );
    expect(label).toBe("feedfor…_in/kernel");
  });

  test("leave out the name of a backbone that holds nearly all", () => {
    const labels = distinctLabels(["embedding/table", ...paths, "head/kernel"], 32);
    expect([labels[0], labels[1]]).toEqual(["embedding/table", "…_0/self…/query/lora_kernel_a"]);
    expect(new Set(labels).size).toBe(paths.length + 2);
  });

  test("that fit are left whole", () => {
    expect(distinctLabels(paths, 80)).toEqual(paths);
  });
});

describe("the timeline", () => {
  test("labels a late tenfold drop before an early halving", () => {
    const changes = [
      { position: 10, before: 1, after: 0.5 },
      { position: 90, before: 1e-4, after: 1e-5 },
    ] as Change[];
    expect(largestFirst(changes).map(({ position }) => position)).toEqual([90, 10]);
  });

  test.each([3, 37, 90, 170])("keeps labels clear of each other and of marks %i apart", (gap) => {
    const marks = Array.from({ length: Math.floor(800 / gap) }, (_, index) => 5 + index * gap);
    const flags = marks.map((position) => ({ position, texts: ["step 10: 0.1 → 0.01", "→ 0.01"] }));
    const labels = placed(flags, [0, 1000], 1000).sort((a, b) => a.left - b.left);
    expect(labels.length).toBeGreaterThan(0);
    labels.forEach(({ position, left, right }, index) => {
      expect(left).toBeGreaterThan(labels[index - 1]?.right ?? -1);
      expect(right).toBeLessThanOrEqual(1000);
      const loose = left === position ? right : left;
      expect([left, right]).toContain(position);
      expect(marks.filter((mark) => Math.abs(mark - loose) < 10)).toEqual([]);
    });
  });

  test("leaves a gap at a segment's break, and says from which step to which", () => {
    const { x, y } = broken(SEGMENTS, Float64Array.of(148, 149, 151), Float64Array.of(1, 2, 3));
    expect([[...x], [...y]]).toEqual([
      [148, 149, NaN, 151],
      [1, 2, NaN, 3],
    ]);
    expect(segmentFlags(SEGMENTS)[0].texts[0]).toBe("step 150 → 40: rewound");
  });

  test("continues the applied rate with the plan", () => {
    const plan = { positions: Float64Array.of(0, 10, 20), values: Float64Array.of(3, 2, 1) };
    expect(plannedRates({ plan, end: 14 } as Timeline, 21)).toEqual({
      x: [14, 20, 21],
      y: [2, 1, 1],
    });
  });

  test("takes a log axis for a rate that spans decades, and not for a cosine's tail", () => {
    const spans = (rate: (share: number) => number) => {
      const positions = Float64Array.from({ length: 1000 }, (_, step) => step);
      const values = positions.map((step) => rate(step / 1000));
      return spansDecades("learning_rate", [{ positions, values } as Line], [values]);
    };
    expect(spans((share) => 10 ** (-4 * share))).toBe(true);
    expect(spans((share) => 1 + Math.cos(Math.PI * share))).toBe(false);
  });
});

test("the wall fits a small model whole, and scrolls for a large one", () => {
  const small = wallGrid(8, 1000, 400);
  expect(Math.ceil(8 / small.columns) * small.height).toBeLessThanOrEqual(400);
  expect(wallGrid(2000, 1000, 400).height).toBeGreaterThan(80);
});

describe("the overview", () => {
  const overview = {
    stat: "rms",
    paths: ["w"],
    rowStarts: Float64Array.of(0),
    positions: [Float64Array.of(0, 10, 50)],
    values: [Float64Array.of(1, 2, NaN)],
    nonfinite: [Uint8Array.of(0, 0, 1)],
  };
  const steps = { segments: SEGMENTS.slice(0, 1), range: [0, 100], left: 100 };
  const bins = binned(overview, steps, 1000);

  test("paints no NaN before the frame that has it", () => {
    expect([35, 49, 50].map((step) => bins.columns[0][bins.binAt(step)])).toEqual([1, 1, 2]);
  });

  test("ends the selected row's outline where the frames end", () => {
    const look = { colours: palette(false), width: 1000, height: 200, forFile: false };
    const { shapes } = overviewFigure(look, overview, steps, bins, "w").layout;
    expect(Math.abs(shapes.find(({ type }) => type === "rect").x1 - 50)).toBeLessThan(1);
  });
});

test("a parameter group's rate is named as one", () => {
  const keys = (...names: string[]) => {
    const lines = names.map((name) => ({ row: "learning_rate", name, variable: null }) as Line);
    return lines.map((line) => keyText(line, lines));
  };
  expect(keys("learning_rate", "learning_rate/1")).toEqual(["group 0", "group 1"]);
  expect(keys("learning_rate/sgd_1", "learning_rate/sgd_1/2")).toEqual(["sgd_1", "sgd_1/group 2"]);
  expect(keys("learning_rate")).toEqual(["rate"]);
});

test("a loss gets a log axis once a linear one would flatten most of it", () => {
  const spans = (decades: number) => {
    const positions = Float64Array.from({ length: 100 }, (_, step) => step);
    const values = positions.map((step) => 10 ** ((-decades * step) / 100));
    return spansDecades("loss", [{ positions, values } as Line], [values]);
  };
  expect([spans(2.5), spans(6)]).toEqual([false, true]);
});
