import { describe, expect, test } from "vitest";
import { cellAt, describe as describeCell, fitted, indexAt } from "../../src/cells";
import { toCsv } from "../../src/csv";
import { valueAxis } from "../../src/figures/value-axis";
import { exact, nearest, number, stepTicks } from "../../src/format";
import { decode, type Layout, type Output, savedCopy, type Tile } from "../../src/protocol";
import { palette, scaleOf, traceColours } from "../../src/scales";
import { indent, treeRows } from "../../src/tree-rows";
import stored from "../fixtures/output-v1.json";

const copy = savedCopy(stored as Output);

describe("a format 1 output, written by Python", () => {
  test("holds the run", () => {
    expect([copy.state.name, copy.state.position]).toEqual(["tiny", 3]);
    expect([...copy.timeline.lines[0].values]).toEqual([0, 0, 0.125]);
    expect([...copy.timeline.frames]).toEqual([0, 2, 3]);
  });

  test("gives each element of a kernel its own index", () => {
    // The kernel was filled with an eighth of each element's flat index, and has not moved.
    const { layout, tile } = copy.inspections[0].panels[0];
    expect(layout.shape).toEqual([2, 2, 2, 3]);
    tile.low.forEach((row, r) => {
      row.forEach((value, c) => {
        const [y, x, channel, filter] = indexAt(layout, r, c);
        expect(value * 8).toBe(y * 12 + x * 6 + channel * 3 + filter);
      });
    });
  });
});

test("decoding respects a view's offset, and numbers that JSON lacks", () => {
  const bytes = new Uint8Array(19);
  bytes.set(new Uint8Array(Float64Array.of(1.5, -2).buffer), 3);
  const body = { a: { $array: ["float64", 0, [2, 1]] }, b: [{ $number: "-Infinity" }] };
  expect(decode(body, new DataView(bytes.buffer, 3))).toEqual({
    a: [Float64Array.of(1.5), Float64Array.of(-2)],
    b: [-Infinity],
  });
});

test("a tile with more cells than pixels keeps its extremes and its flags", () => {
  const low = Array.from({ length: 9 }, () => new Float32Array(9).fill(1));
  const flags = Array.from({ length: 9 }, () => new Uint8Array(9));
  [low[8][4], low[0][0], flags[0][0]] = [-50, NaN, 1];
  const tile: Tile = fitted({ window: [0, 9, 0, 9], cell: [1, 1], low, high: null, flags }, 4, 5);
  const layout = { shape: [9, 9], rows: [[9, 9]], columns: [[9, 1]] } as Layout;
  expect([tile.low.length, tile.low[0].length]).toEqual([3, 5]);
  expect(describeCell(cellAt(layout, tile, 8, 4))).toBe("[6, 4] … [8, 5]\n6 elements: -50 to 1");
  expect(describeCell(cellAt(layout, tile, 1, 1))).toContain("1 to 1, NaN");
});

test("a log scale spaces decades evenly and sets zero apart", () => {
  const colours = palette(false);
  const scale = scaleOf([Float64Array.of(0, 1e-6, 1e-2, NaN, Infinity)], false);
  const { zmin, zmax, colorscale } = traceColours(scale, colours);
  expect([zmin, zmax, colorscale[0]]).toEqual([0, 1e-2, [0, colours.zero]]);
  const middle = colorscale.find(([, colour]) => colour === "rgb(33,145,140)");
  expect(middle[0] * zmax).toBeCloseTo(1e-4, 12);
});

test("a value is shown with the digits that identify it", () => {
  expect([Math.fround(0.1), Math.fround(1 / 3), 0.1 + 0.2].map(exact)).toEqual([
    "0.1",
    "0.33333334",
    "0.30000000000000004",
  ]);
});

test("ticks count each segment's own steps", () => {
  const segments = [
    { start: 0, firstStep: 0, reason: "" },
    { start: 151, firstStep: 0, reason: "" },
  ];
  expect(stepTicks(segments, [0, 301], 4)).toEqual({
    tickvals: [0, 100, 151, 251],
    ticktext: ["0", "100", "0", "100"],
  });
});

test("the nearest frame", () => {
  const frames = Float64Array.of(0, 10, 40);
  expect([-Infinity, 4, 6, 26, Infinity].map((x) => nearest(frames, x))).toEqual([0, 0, 1, 2, 2]);
});

test("CSV keeps text as text and numbers as numbers", () => {
  expect(toCsv([["=1", " @x", 'a,"b"', -1]])).toBe(`'=1,' @x,"a,""b""",-1\r\n`);
});

test("the tree folds, and a filter unfolds what matches", () => {
  const keys = (filter: string) =>
    treeRows(copy.catalog.variables, filter, new Map([["conv/", false]]), null).map(
      (row) => row.key,
    );
  expect(keys("")).toEqual(["conv/", "head/", "head/kernel"]);
  expect(keys("BIAS")).toEqual(["conv/", "conv/bias"]);
});

test("an axis of counts has no fractions", () => {
  expect(valueAxis([0, 1], false, 2, true).ticktext).toEqual(["0", "1"]);
});

test("an axis over a range has two labels at least, so that it gives a scale", () => {
  for (const log of [false, true]) {
    for (let low = 0.013; low < 30; low *= 1.07) {
      for (let ratio = 1.01; ratio < 1e9; ratio **= 1.1) {
        const labels = valueAxis([low, low * ratio], log, 2).ticktext;
        expect(new Set(labels).size, `${low} times ${ratio}`).toBeGreaterThanOrEqual(2);
      }
    }
  }
});

test("a constant's axis names that value and no other", () => {
  expect(valueAxis([32768, 32768], true, 2).ticktext).toEqual(["32,768"]);
  expect(valueAxis([0, 0], false, 2).ticktext).toEqual(["0"]);
  expect(valueAxis([1 / 300, 1 / 300], false, 2).ticktext).toEqual(["0.00333"]);
  expect(valueAxis([-1.2345e-10, -1.2345e-10], false, 2).ticktext).toEqual(["-1.2e-10"]);
});

test("thousands are grouped, and an exponent starts at a million", () => {
  const values = [3234.5, -999.6, 123456, 1234567, 0.5];
  expect(values.map((value) => number(value))).toEqual([
    "3,230",
    "-1,000",
    "123,000",
    "1.23e+6",
    "0.5",
  ]);
  expect(exact(1234.5625)).toBe("1,234.5625");
});

test("each level of the tree is indented further", () => {
  for (let depth = 1; depth < 12; depth++) expect(indent(depth)).toBeGreaterThan(indent(depth - 1));
});

test("a large tree starts with its backbone unfolded, and the blocks folded", () => {
  const variables = Array.from({ length: 20 }, (_, index) => {
    const layers = index < 18 ? ["body", `block_${index % 2}`] : ["head"];
    return { path: [...layers, `w${index}`].join("/"), name: `w${index}`, layers };
  });
  const keys = treeRows(variables, "", new Map(), null).map(({ key }) => key);
  expect(keys).toEqual(["body/", "body/block_0/", "body/block_1/", "head/"]);
});
