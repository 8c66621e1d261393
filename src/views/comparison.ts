/** What several runs need in place of the overview and the inspector. */

import { computed, type ReadonlySignal } from "@preact/signals-core";
import { extremes } from "../cells";
import { shape, whole } from "../format";
import type { Panel } from "../protocol";
import { lineColour, palette, type Scale, scaleOf } from "../scales";
import type { Scope } from "../scope";
import { type Model, zoomKey } from "../state";
import { steady } from "../steady";
import { card, type Shown } from "./card";
import { button, el, region, select, setText } from "./dom";
import type { Exportable } from "./exports";

function runName(model: Model, run: number, label: string): HTMLElement {
  const swatch = el("i", "sv-swatch");
  swatch.style.background = lineColour(run, palette(model.dark.value));
  return el("span", "sv-run sv-name", { title: label }, swatch, label);
}

export function hyperparameters(scope: Scope, model: Model): HTMLElement {
  const [table, note] = [el("table"), el("p", "sv-muted")];
  // A new table would end a selection in it.
  const content = steady(() => {
    const { runs = [], differences = [] } = model.state.value.comparison ?? {};
    return { labels: runs.map(({ label }) => label), differences };
  });
  const steps = el("tr");
  const cells = (name: string, values: string[]) => [
    el("th", "", { scope: "row" }, name),
    ...values.map((value) => el("td", "", {}, value)),
  ];
  scope.effect(() => {
    const { labels, differences } = content.value;
    const heads = labels.map((label, run) =>
      el("th", "", { scope: "col" }, runName(model, run, label)),
    );
    table.replaceChildren(
      el("tr", "", {}, el("td"), ...heads),
      steps,
      ...differences.map((row) => el("tr", "", {}, ...cells(...row))),
    );
    setText(note, differences.length ? "" : "No hyperparameter differs.");
  });
  scope.effect(() => {
    const reached = (model.state.value.comparison?.runs ?? []).map(
      ({ step, status }) => whole(step) + (status === "training" ? ", training" : ""),
    );
    steps.replaceChildren(...cells("step", reached));
  });
  const head = el("div", "sv-head", {}, el("h4", "", {}, "Hyperparameters that differ"));
  return region("Hyperparameters", "sv-differences", head, table, note);
}

export function sideBySide(scope: Scope, model: Model) {
  const { choices, inspection } = model;
  const ofVariable = computed(() =>
    (inspection.value?.panels ?? []).filter(({ name }) => name === model.ownQuantity.value),
  );
  const scale = computed(() =>
    scaleOf(
      ofVariable.value.flatMap(({ tile }) => extremes(tile)),
      ofVariable.value.some(({ signed }) => signed),
    ),
  );
  const runs = model.state.peek().comparison?.runs ?? [];
  const columns = runs.map(({ label }, run) => {
    const panel = computed(() => ofVariable.value.find(({ source }) => source?.run === run));
    return column(scope, model, run, label, panel, scale);
  });
  let chosen = columns[0];
  for (const each of columns) each.element.addEventListener("focusin", () => choose(each));
  const choose = (one: typeof chosen) => {
    chosen = one;
    for (const each of columns) each.element.classList.toggle("sv-picked", each === chosen);
  };
  choose(chosen);

  const path = el("h4", "sv-name");
  const quantity = select(
    scope,
    "Quantity",
    () => [...(model.variable.value?.quantities ?? []), ...(model.variable.value?.derived ?? [])],
    () => model.ownQuantity.value ?? "",
    model.choose,
  );
  const reset = button("Reset zoom", () => {
    choices.zooms.value = new Map();
  });
  scope.effect(() => {
    const variable = inspection.value?.variable;
    setText(path, variable ?? "No variable");
    const keys = ofVariable.value.map(({ layout }) => zoomKey(variable ?? "", layout.shape));
    reset.hidden = !keys.some((key) => choices.zooms.value.has(key));
  });
  const note = el("span", "sv-muted sv-grow sv-name", {}, "one colour scale for all runs");
  const head = el("div", "sv-head", {}, path, quantity, note, reset);
  const grid = el("div", "sv-cards", {}, ...columns.map(({ element }) => element));
  return {
    element: region("Inspector", "sv-inspector", head, grid),
    exportable: () => chosen?.exportable() ?? null,
  };
}

function column(
  scope: Scope,
  model: Model,
  run: number,
  label: string,
  panel: ReadonlySignal<Panel | undefined>,
  scale: ReadonlySignal<Scale>,
) {
  const [heading, facts, absent] = [el("strong"), el("p", "sv-source"), el("p", "sv-note")];
  const element = el("div", "sv-column", { role: "group", "aria-label": label });
  element.append(heading, facts, absent);
  scope.effect(() => heading.replaceChildren(runName(model, run, label)));

  // While the run lacks the quantity, its card is hidden and keeps what it last showed.
  let last: Shown | undefined;
  const shown = computed(() => {
    const [own, all] = [panel.value, model.inspection.value];
    if (own?.source && all)
      last = { inspection: { ...all, position: own.source.step }, panel: own };
    return last as Shown;
  });
  let made: ReturnType<typeof card> | undefined;
  scope.watch(
    () => [
      panel.value,
      model.inspection.value,
      model.ownQuantity.value,
      model.choices.position.value,
    ],
    () => {
      const source = panel.value?.source;
      if (source && !made) {
        made = card(scope, model, shown, scale);
        element.append(made.element);
      }
      if (made) made.element.hidden = !source;
      const holder = model.client.usesCopy.value ? "The saved copy" : "This run's frame";
      const all = model.inspection.value;
      const hasVariable = all?.panels.some((each) => each.source?.run === run);
      const lacking = hasVariable ? `${model.ownQuantity.value} here` : all?.variable;
      setText(absent, source || !all ? "" : `${holder} has no ${lacking}.`);
      const wanted = model.choices.position.value;
      const elsewhere = Boolean(source) && wanted !== null && wanted !== source?.step;
      const words = source && [
        `${elsewhere ? "nearest frame: " : ""}step ${whole(source.step)}`,
        source.variable,
        shape(panel.value?.layout.shape ?? []),
      ];
      setText(facts, words?.join(" · ") ?? "");
      facts.title = facts.textContent ?? "";
      facts.classList.toggle("sv-elsewhere", elsewhere);
    },
  );
  const exportable = (): Exportable | null => {
    const plot = panel.value && made?.exportable();
    return plot ? { ...plot, title: `${label} · ${plot.title}` } : null;
  };
  return { element, exportable };
}
