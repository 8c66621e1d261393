/** One quantity of the selected variable: its heatmap, statistics and meaning. */

import { batch, computed, type ReadonlySignal } from "@preact/signals-core";
import { boxAround, cellAt, describe, extremes, wholeBox } from "../cells";
import { type Range, verticalLine } from "../figures/common";
import { distributionFigure, distributionRows } from "../figures/distribution";
import { heatmapFigure, heatmapRows } from "../figures/heatmap";
import { at, exact, locate, number, stepLabel, whole } from "../format";
import type { Box, Distribution, Inspection, Panel } from "../protocol";
import { palette, type Scale, scaleOf } from "../scales";
import type { Scope } from "../scope";
import { type Model, withEntry, zoomKey } from "../state";
import { drawColourBar } from "./colour-bar";
import { describeFrame } from "./distribution";
import { el, setText } from "./dom";
import type { Exportable } from "./exports";
import { markedLines } from "./findings";
import { heatmapKeys } from "./heatmap-keys";
import { Plot } from "./plot";

export interface Shown {
  inspection: Inspection;
  panel: Panel;
}

const AROUND_MARK = 32;
const SAMPLED =
  "Each cell covers several elements, and shows one fixed sample of them. The statistics use only these samples.";
const POOLED =
  "Each cell shows the value farthest from zero among its elements. At the live step, and at one that can be replayed, zooming goes down to single elements.";

const reduction = ({ sampled, tile }: Panel) =>
  sampled ? "sampled" : tile.high ? `extremes of ${tile.cell.join("×")}` : "";

/** `shared` gives the scale that it has in common with other cards, if there is one. */
export function card(
  scope: Scope,
  model: Model,
  shown: ReadonlySignal<Shown>,
  shared: () => Scale | null,
) {
  const { choices, segments } = model;
  const panel = computed(() => shown.value.panel);
  const key = computed(() => zoomKey(shown.value.inspection.variable, panel.value.layout.shape));
  const box = computed(() => choices.zooms.value.get(key.value) ?? wholeBox(panel.value.layout));
  const ownScale = computed(
    () => shared() ?? scaleOf(extremes(panel.value.tile), panel.value.signed),
  );
  const scale = computed(() => {
    if (!choices.locked.value) return ownScale.value;
    const name = JSON.stringify([shown.value.inspection.variable, panel.value.name]);
    const locked = choices.lockedScales.get(name) ?? ownScale.value;
    choices.lockedScales.set(name, locked);
    return locked;
  });
  const zoomTo = (to: Box | null) => {
    const isWhole = to?.join() === wholeBox(panel.value.layout).join();
    choices.zooms.value = withEntry(choices.zooms.value, key.value, isWhole ? null : to);
  };

  const isBeyond = () =>
    ownScale.value.peak > scale.value.peak || ownScale.value.signed !== scale.value.signed;

  const marked = computed(() =>
    choices.mark.value?.variable === shown.value.inspection.variable &&
    panel.value.name === model.ownQuantity.value
      ? choices.mark.value
      : null,
  );
  const lines = markedLines(model);
  const evidence = () => {
    const [weight] = shown.value.inspection.panels;
    const fits = weight?.layout.shape.join() === panel.value.layout.shape.join();
    return { ...(fits ? lines.value : null), element: marked.value?.element };
  };
  const courseAxis = ({ positions }: Distribution) => {
    const [first, last] = [at(positions, 0), at(positions, positions.length - 1)];
    const range: Range = first < last ? [first, last] : [first - 0.5, last + 0.5];
    return { segments: segments.value, range, left: 56 };
  };

  const plot = new Plot(scope, model.dark, {
    label: "Heatmap. Arrow keys read elements; plus and minus zoom.",
    subject: () => shown.peek().inspection.variable,
    figure: (look) => {
      const { course, layout } = panel.value;
      if (layout.shape.includes(0)) return "This tensor has no elements.";
      if (!course?.positions.length)
        return heatmapFigure(look, panel.value, box.value, scale.value, evidence());
      const figure = distributionFigure(look, course, courseAxis(course));
      Object.assign(figure.layout.xaxis ?? {}, { fixedrange: true });
      const position = choices.position.value;
      if (position !== null) figure.layout.shapes?.push(verticalLine(position, look.colours.text));
      return figure;
    },
    describe: ({ x, y }) => {
      const { course, layout, tile } = panel.value;
      if (course?.positions.length) return describeFrame(course, segments.value, x, true);
      const cell = cellAt(layout, tile, Math.round(y), Math.round(x));
      return cell && describe(cell) + (panel.value.sampled ? "\none sampled element" : "");
    },
    isChosen: () => choices.plot.value === null && panel.value.name === model.ownQuantity.value,
    choose: () =>
      batch(() => {
        choices.plot.value = null;
        if (panel.value.name !== model.ownQuantity.value) model.choose(panel.value.name);
      }),
    onZoom: (x, y) => {
      const [top, bottom, left, right] = box.value;
      const snap = ([from, to]: Range): Range => [Math.round(from), Math.round(to) + 1];
      const [[y0, y1], [x0, x1]] = [y ? snap(y) : [top, bottom], x ? snap(x) : [left, right]];
      zoomTo(
        boxAround(wholeBox(panel.value.layout), [(y0 + y1) / 2, (x0 + x1) / 2], y1 - y0, x1 - x0),
      );
    },
    onReset: () => zoomTo(null),
  });
  heatmapKeys(plot, panel, box, zoomTo);
  scope.watch(
    () => [marked.value, shown.value],
    () => {
      const mark = marked.value;
      if (!mark?.element || mark.shown) return;
      const [row, column] = mark.element;
      const all = wholeBox(panel.value.layout);
      const canZoom = shown.value.inspection.live;
      // A frame stands in until the live values come, and only those can be zoomed into.
      if (canZoom || choices.position.value !== null) mark.shown = true;
      if (canZoom) zoomTo(boxAround(all, [row + 0.5, column + 0.5], AROUND_MARK, AROUND_MARK));
      plot.pointAt(column, row);
    },
  );

  const [name, tag, bar] = [
    el("strong", "sv-name"),
    el("span", "sv-muted sv-tag"),
    el("div", "sv-bar"),
  ];
  const [meaning, formula] = [el("span", "sv-muted"), el("span", "sv-formula")];
  const words = el("p", "sv-meaning sv-name", {}, formula, meaning);
  const stats = el("div", "sv-stats");
  const element = el(
    "div",
    "sv-card",
    {},
    el("div", "sv-card-head", {}, name, tag),
    plot.element,
    bar,
    stats,
    words,
  );
  scope.effect(() => {
    const { tile, layout } = panel.value;
    element.dataset.quantity = panel.value.name;
    element.classList.toggle("sv-current", panel.value.name === model.ownQuantity.value);
    setText(name, panel.value.name);
    const clipped = isBeyond();
    const { position, sampled } = panel.value;
    const earlier = position != null && position !== shown.value.inspection.position;
    const notes = [earlier ? stepLabel(segments.value, position) : "", reduction(panel.value)];
    setText(tag, clipped ? "beyond the scale" : notes.filter(Boolean).join(", "));
    tag.title = sampled ? SAMPLED : tile.high ? POOLED : "";
    tag.classList.toggle("sv-bad", clipped);
    setText(meaning, panel.value.meaning);
    setText(formula, panel.value.formula);
    words.title = `${panel.value.formula}\n${panel.value.meaning}`.trim();
    // With no finite value, the bar's numbers would be made up.
    const hasScale = layout.kind !== "scalar" && !Number.isNaN(panel.value.stats.max);
    drawColourBar(bar, hasScale ? scale.value : null, palette(model.dark.value));
    drawStats(stats, panel.value);
  });

  const exportable = (): Exportable => {
    const { inspection, panel: drawn } = shown.value;
    const course = drawn.course?.positions.length ? drawn.course : null;
    const reach = `beyond the scale: values run from ${number(drawn.stats.min)} to ${number(drawn.stats.max)}`;
    const caveats = [reduction(drawn), isBeyond() && !course ? reach : ""].filter(Boolean);
    const pooled = caveats.length ? ` (${caveats.join("; ")})` : "";
    const position = drawn.position ?? inspection.position;
    const { step } = locate(segments.value, position);
    return {
      title: `${drawn.source?.variable ?? inspection.variable} · ${drawn.name}${pooled} · ${stepLabel(segments.value, position)}`,
      height: course ? 360 : drawn.layout.rowName ? 560 : 200,
      figure: (look) =>
        course
          ? distributionFigure(look, course, courseAxis(course))
          : heatmapFigure(look, drawn, box.value, scale.value, evidence()),
      rows: () =>
        course
          ? distributionRows(course, segments.value)
          : heatmapRows(drawn, box.value, drawn.source?.variable ?? inspection.variable, step),
    };
  };
  return { element, exportable };
}

function drawStats(list: HTMLElement, { stats, layout }: Panel): void {
  const finite = (value: number) => (Number.isNaN(value) ? "–" : number(value));
  const entries =
    layout.kind === "scalar"
      ? [["value", stats.nonfinite ? "not finite" : exact(stats.max)]]
      : [
          ["min", finite(stats.min)],
          ["max", finite(stats.max)],
          ["mean", finite(stats.mean)],
          ["rms", finite(stats.rms)],
          ["zeros", whole(stats.zeros)],
          ["NaN, ∞", whole(stats.nonfinite)],
        ];
  if (list.dataset.text === entries.join()) return;
  list.dataset.text = entries.join();
  const pairs = entries.map(([term = "", value = ""]) =>
    el("div", "", {}, el("span", "sv-muted", {}, term), el("span", "", {}, value)),
  );
  if (stats.nonfinite) pairs.at(-1)?.classList.add("sv-bad");
  list.replaceChildren(...pairs);
}
