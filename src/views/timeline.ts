import { computed } from "@preact/signals-core";
import { clipLevel, moments } from "../figures/story";
import { type TimelineChoices, timelineFigure, timelineHeight } from "../figures/timeline";
import { describeMoment, timelineRows } from "../figures/timeline-text";
import { rowTitle } from "../figures/track-words";
import { stepLabel } from "../format";
import type { Line } from "../protocol";
import type { Scope } from "../scope";
import { AXES, choosing, type Model, withEntry } from "../state";
import { steady } from "../steady";
import { planEnd } from "../step-range";
import { changeList } from "./change-list";
import { button, checkbox, el, region, select } from "./dom";
import type { Exportable } from "./exports";
import { divergedRuns } from "./outcomes";
import { Plot } from "./plot";
import { tryHere } from "./replay";
import { scrubber } from "./scrubber";
import { followCursor, onStepAxis, stepsInFile, stepsOf, zoomSteps } from "./step-axis";
import { timelineKeys } from "./timeline-keys";
import { trackHeads } from "./track-heads";

// Further metrics start unticked, and so does the step size as a further row, to fit a screen.
const [MOST_METRICS, MOST_ROWS, MOST_COMPARED_ROWS] = [2, 5, 3];

/** Each row, and whether it is shown until the user says otherwise. */
function rowsOf(lines: Line[], mostRows: number): [string, boolean][] {
  const rows = [...new Set(lines.map(({ row }) => row))];
  const metrics = rows.filter((row) =>
    lines.every((line) => line.row !== row || line.sources.includes("epoch")),
  );
  const isMinor = (row: string) =>
    row.startsWith("optimizer/") || row === "clipped" || metrics.indexOf(row) >= MOST_METRICS;
  const isCrowded = rows.filter((row) => !isMinor(row)).length > mostRows;
  return rows.map((row) => [row, !isMinor(row) && !(isCrowded && row === "step_size")]);
}

export function timeline(scope: Scope, model: Model) {
  const { choices, segments, timeline: data } = model;
  const mostRows = model.state.peek().comparison ? MOST_COMPARED_ROWS : MOST_ROWS;
  const allRows = steady(() => rowsOf(data.value?.lines ?? [], mostRows));
  const isShown = ([row, byDefault]: [string, boolean]) => choices.rows.value.get(row) ?? byDefault;
  const diverged = divergedRuns(model);
  const inspected = computed(() => model.inspection.value?.variable ?? null);
  const chosen = steady(
    (): TimelineChoices => ({
      rows: allRows.value.filter(isShown).map(([row]) => row),
      markers: model.state.value.markers,
      moments: moments(model.findings.value),
      axes: choices.axes.value,
      smooth: choices.smooth.value,
      variable: inspected.value,
      clip: clipLevel(model.state.value.optimizers),
      diverged: diverged.value,
    }),
  );

  const heads = trackHeads(scope, model);
  const plot = new Plot(scope, model.dark, {
    label:
      "Learning rate, loss and other series. Left and right change the frame, up and down read the marks, plus and minus zoom.",
    figure: (look) => {
      if (!data.value?.lines.length)
        return "The learning rate and the loss appear here at the first update.";
      if (!chosen.value.rows.length) return "Tick a series above to show it.";
      return timelineFigure(look, data.value, stepsOf(model, true), chosen.value);
    },
    describe: ({ x, pixel }) =>
      data.value && describeMoment(data.value, segments.value, chosen.value, x, 5 * pixel),
    onDraw: heads.draw,
    ...choosing(choices, "timeline"),
    ...onStepAxis(model),
  });
  plot.element.prepend(heads.element);
  timelineKeys(model, plot, chosen);
  followCursor(scope, model);
  scope.effect(() => {
    const { tree, gutter } = model.columns.value;
    const least = timelineHeight(chosen.value.rows, tree + gutter);
    plot.element.style.minHeight = `${Math.max(least, 120)}px`;
  });

  const toggles = el("div", "sv-toggles sv-grow");
  scope.watch(
    () => allRows.value,
    () =>
      toggles.replaceChildren(
        ...allRows.value.map((each) => toggle(model, each[0], isShown(each))),
      ),
  );
  const reset = button("Whole run", () => zoomSteps(model, null));
  const ahead = button("Whole plan", () => zoomSteps(model, [-Infinity, Infinity]));
  const smooth = checkbox(scope, "Smooth", choices.smooth, "Draw a moving average over the loss.");
  scope.effect(() => {
    const found = data.value;
    reset.hidden = choices.span.value === null;
    ahead.hidden = !found || planEnd(found) <= Math.max(found.end, model.range.value[1]);
    smooth.hidden = !choices.smooth.value && !found?.lines.some(({ smoothed }) => smoothed);
  });
  const axes = select(
    scope,
    "Value axes",
    () => AXES,
    () => choices.axes.value,
    (value) => {
      choices.axes.value = value as TimelineChoices["axes"];
    },
  );
  axes.title = "A log axis leaves out values of zero and below.";

  const exportable = (): Exportable | null => {
    const [found, { rows }] = [data.value, chosen.value];
    if (!found || !rows.length) return null;
    const until = Math.min(found.end, model.range.value[1]);
    return {
      title: `timeline · up to ${stepLabel(segments.value, until)}`,
      height: 60 + 140 * rows.length,
      figure: (look) => timelineFigure(look, found, stepsInFile(model), chosen.value),
      rows: async () => {
        const request = { span: choices.span.value, variable: null, whole: true };
        const whole = await model.client.request("timeline", request);
        return timelineRows(whole.result ?? found, segments.value, rows);
      },
    };
  };
  const tools = [reset, ahead, smooth, axes, changeList(scope, model), tryHere(scope, model)];
  const head = el("div", "sv-head", {}, toggles, el("div", "sv-row sv-wraps", {}, ...tools));
  const parts = [head, plot.element, scrubber(scope, model)];
  return { element: region("Timeline", "sv-timeline", ...parts), exportable };
}

function toggle({ choices }: Model, row: string, checked: boolean): HTMLElement {
  const input = el("input", "", { type: "checkbox" });
  input.checked = checked;
  input.addEventListener("change", () => {
    choices.rows.value = withEntry(choices.rows.value, row, input.checked);
  });
  return el("label", "sv-check", {}, input, rowTitle(row));
}
