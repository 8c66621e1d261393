import { computed } from "@preact/signals-core";
import type { Look } from "../figures/common";
import { describePlan, moments, PLAN_HEIGHT, planFigure, planRows } from "../figures/story";
import { at, clamp } from "../format";
import type { Plan } from "../protocol";
import type { Scope } from "../scope";
import { choosing, type Model } from "../state";
import type { Exportable } from "./exports";
import { Plot } from "./plot";

// How many presses of an arrow key cross the plan.
const STRIDES = 20;

/** On an axis of its own: a long plan would squeeze what has been trained into a few pixels. */
export function planPlot(scope: Scope, model: Model) {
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
    ...choosing(choices, "plan"),
  });
  let stride = 0;
  const moveBy = (strides: number) => () => {
    stride = clamp(stride + strides, 0, STRIDES);
  };
  plot.onKeys(
    { ArrowLeft: moveBy(-1), ArrowRight: moveBy(1), Home: moveBy(-STRIDES), End: moveBy(STRIDES) },
    () => {
      const positions = ahead.value?.plan.positions ?? [];
      const [first, last] = [at(positions, 0), at(positions, positions.length - 1)];
      return [first + ((last - first) * stride) / STRIDES];
    },
  );
  plot.element.style.minHeight = `${PLAN_HEIGHT}px`;
  scope.effect(() => {
    plot.element.hidden = ahead.value === null;
    if (plot.element.hidden && choices.plot.value === "plan") choices.plot.value = "timeline";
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
