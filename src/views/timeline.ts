import { computed } from "@preact/signals-core";
import type { Look } from "../figures/common";
import { describePlan, moments, PLAN_HEIGHT, planFigure, planRows } from "../figures/story";
import { describeMoment, rowTitle, timelineFigure, timelineRows } from "../figures/timeline";
import { at, stepLabel } from "../format";
import type { Plan } from "../protocol";
import type { Scope } from "../scope";
import { type Model, withEntry } from "../state";
import { button, checkbox, el, onKeys, region } from "./dom";
import type { Exportable } from "./exports";
import { Plot, type Range } from "./plot";
import { frameKeys, scrubber } from "./scrubber";

export function timeline(scope: Scope, model: Model) {
  const { choices, segments } = model;
  const data = model.timeline;
  const listed = computed(() =>
    JSON.stringify([...new Set(data.value?.lines.map((line) => line.row))]),
  );
  const allRows = computed(() => JSON.parse(listed.value) as string[]);
  const isShown = (row: string) => choices.rows.value.get(row) ?? !row.startsWith("optimizer/");
  const markers = computed(() => JSON.stringify(model.state.value.markers));
  const chosen = computed(() => ({
    rows: allRows.value.filter(isShown),
    span: choices.span.value,
    markers: JSON.parse(markers.value) as [number, string][],
    moments: moments(model.findings.value),
    log: choices.logTimeline.value,
    position: choices.position.value,
    variable: model.variable.value?.path ?? null,
  }));
  const zoomTo = (span: Range | null) => {
    const { start = 0, end = 0 } = data.value ?? {};
    const [from, to] = span
      ? [Math.max(start, Math.floor(span[0])), Math.min(end, Math.ceil(span[1]))]
      : [start, end];
    choices.span.value = to > from && to - from < end - start ? [from, to] : null;
  };
  const zoomBy = (factor: number) => () => {
    const [from, to] = choices.span.value ?? [data.value?.start ?? 0, data.value?.end ?? 0];
    const centre = choices.position.value ?? to;
    zoomTo([centre - (centre - from + 1) * factor, centre + (to - centre + 1) * factor]);
  };

  const plot = new Plot(scope, model.dark, {
    label:
      "Learning rate, loss and other series. Arrow keys change the frame; plus and minus zoom.",
    figure: (look) => {
      if (!data.value?.lines.length)
        return "The learning rate and the loss appear here at the first update.";
      if (!chosen.value.rows.length) return "Tick a series above to show it.";
      return timelineFigure(look, data.value, segments.value, chosen.value);
    },
    describe: ({ x, pixel }) =>
      data.value && describeMoment(data.value, segments.value, chosen.value, x, 5 * pixel),
    onClick: ({ x }) => model.goTo(x),
    onSelect: () => {
      choices.plot.value = "timeline";
    },
    onZoom: (x) => x && zoomTo(x),
    onReset: () => zoomTo(null),
  });
  onKeys(plot.element, {
    ...frameKeys(model),
    "+": zoomBy(0.5),
    "=": zoomBy(0.5),
    "-": zoomBy(2),
    "0": () => zoomTo(null),
  });

  const toggles = el("div", "sv-toggles sv-grow");
  scope.watch(
    () => allRows.value,
    () => toggles.replaceChildren(...allRows.value.map((row) => toggle(model, row, isShown(row)))),
  );
  const reset = button("Whole run", () => zoomTo(null));
  scope.effect(() => {
    reset.hidden = choices.span.value === null;
    plot.element.classList.toggle("sv-chosen", choices.plot.value === "timeline");
  });

  const exportable = (): Exportable | null => {
    const found = data.value;
    if (!found || !chosen.value.rows.length) return null;
    return {
      title: `timeline · up to ${stepLabel(segments.value, choices.span.value?.[1] ?? found.end)}`,
      figure: (look) =>
        timelineFigure(look, found, segments.value, { ...chosen.value, position: null }),
      rows: async () => {
        const whole = await model.client.request("timeline", {
          span: choices.span.value,
          variable: null,
          whole: true,
        });
        return timelineRows(whole.result ?? found, segments.value);
      },
    };
  };
  const log = checkbox(
    scope,
    "Log scale",
    choices.logTimeline,
    "A log axis leaves out values of zero and below.",
  );
  const plan = planPlot(scope, model);
  const head = el("div", "sv-head", {}, el("h4", "", {}, "Timeline"), toggles, reset, log);
  return {
    element: region(
      "Timeline",
      "sv-timeline",
      head,
      plot.element,
      scrubber(scope, model),
      plan.element,
    ),
    exportable,
    plan: plan.exportable,
  };
}

/** On an axis of its own: a long plan would squeeze what has been trained into a few pixels. */
function planPlot(scope: Scope, model: Model) {
  const { choices, segments } = model;
  const ahead = computed(() => {
    const { plan, end = 0 } = model.timeline.value ?? {};
    return plan && at(plan.positions, plan.positions.length - 1) >= end ? { plan, end } : null;
  });
  const figure = (look: Look, { plan, end }: { plan: Plan; end: number }) => {
    const found = moments(model.findings.value).filter(({ kind }) => kind === "schedule");
    return planFigure(look, plan, segments.value, end, found, choices.logTimeline.value);
  };
  const plot = new Plot(scope, model.dark, {
    label: "Planned learning rate",
    figure: (look) => (ahead.value ? figure(look, ahead.value) : ""),
    describe: ({ x }) => ahead.value && describePlan(ahead.value.plan, segments.value, x),
    onSelect: () => {
      choices.plot.value = "plan";
    },
  });
  plot.element.style.minHeight = `${PLAN_HEIGHT}px`;
  scope.effect(() => {
    plot.element.hidden = ahead.value === null;
    if (plot.element.hidden && choices.plot.value === "plan") choices.plot.value = "timeline";
    plot.element.classList.toggle("sv-chosen", choices.plot.value === "plan");
  });
  const exportable = (): Exportable | null => {
    const found = ahead.value;
    return (
      found && {
        title: "planned learning rate",
        figure: (look) => figure(look, found),
        rows: () => planRows(found.plan, segments.value),
      }
    );
  };
  return { element: plot.element, exportable };
}

function toggle({ choices }: Model, row: string, checked: boolean): HTMLElement {
  const input = el("input", "", { type: "checkbox" });
  input.checked = checked;
  input.addEventListener("change", () => {
    choices.rows.value = withEntry(choices.rows.value, row, input.checked);
  });
  return el("label", "sv-check", {}, input, rowTitle(row));
}
