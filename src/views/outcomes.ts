/** What came of each compared run, and the hyperparameters that differ between them. */

import { leadsClearly } from "../clear-lead";
import { number, whole } from "../format";
import type { ComparedRun, Finding } from "../protocol";
import { lineColour, palette } from "../scales";
import type { Scope } from "../scope";
import type { Model } from "../state";
import { steady } from "../steady";
import { el, region, setText, sign } from "./dom";

export function runName(model: Model, run: number, label: string): HTMLElement {
  const swatch = el("i", "sv-swatch");
  swatch.style.background = lineColour(run, palette(model.dark.value));
  return el("span", "sv-run sv-name", { title: label }, swatch, label);
}

const runsOf = (model: Model) => model.state.value.comparison?.runs ?? [];

export const divergedRuns = (model: Model) =>
  steady(() => runsOf(model).flatMap(({ hasDiverged }, run) => (hasDiverged ? run : [])));

export function outcomes(scope: Scope, model: Model): HTMLElement {
  return el("div", "sv-summary", {}, results(scope, model), hyperparameters(scope, model));
}

// A run that stands like this has not come to its planned end.
const UNFINISHED = ["training", "silent", "unfollowed", "failed", "interrupted", "cut off"];
const MEASURES = [
  ["final loss", "loss", "last"],
  ["best loss", "loss", "best"],
  ["final validation", "validation", "last"],
  ["best validation", "validation", "best"],
] as const;

function results(scope: Scope, model: Model): HTMLElement {
  const [table, list] = [el("table"), el("ul", "sv-run-findings")];
  scope.effect(() => {
    const runs = runsOf(model);
    const measures = MEASURES.filter(([, series]) => runs.some((run) => run[series]));
    const heads = ["step", ...measures.map(([name]) => name)];
    const rows = runs.map((run, index) =>
      el(
        "tr",
        "",
        {},
        el("th", "", { scope: "row" }, runName(model, index, run.label)),
        el(
          "td",
          "",
          {},
          whole(run.step) + (UNFINISHED.includes(run.status) ? `, ${run.status}` : ""),
        ),
        ...measures.map(([, series, which]) => measure(runs, run, series, which)),
      ),
    );
    const names = heads.map((name) => el("th", "", { scope: "col" }, name));
    const text = rows.map((row) => row.outerHTML).join();
    // A new table would end a selection in it.
    if (table.dataset.text === text) return;
    table.dataset.text = text;
    table.replaceChildren(
      el("tr", "", {}, el("th", "", { scope: "col" }, "Outcome"), ...names),
      ...rows,
    );
  });
  const found = steady(() =>
    runsOf(model).map(({ label, findings = [] }) => ({ label, findings })),
  );
  const unfolded = new Set<number>();
  scope.effect(() => {
    const items = found.value.flatMap(({ label, findings }, run) => {
      const details = findings.length ? findingsOf(runName(model, run, label), findings) : null;
      if (!details) return [];
      details.open = unfolded.has(run);
      details.addEventListener("toggle", () => unfolded[details.open ? "add" : "delete"](run));
      return el("li", "", {}, details);
    });
    list.replaceChildren(...items);
  });
  return region("Outcome", "sv-differences sv-outcome", table, list);
}

/** The lowest of its column is set off, if noise cannot explain its lead. */
function measure(
  runs: ComparedRun[],
  run: ComparedRun,
  series: "loss" | "validation",
  which: "last" | "best",
): HTMLElement {
  const course = run[series];
  const value = course?.[which];
  if (!course || value == null) return el("td", "sv-muted", {}, "–");
  const isLowest = leadsClearly(runs, run, series, which);
  const hint: Record<string, string> = isLowest
    ? { title: "The lowest, by clearly more than the noise within these runs" }
    : {};
  const style = Number.isFinite(value) ? (isLowest ? "sv-lowest" : "") : "sv-bad";
  const when =
    which === "best" ? [el("small", "sv-muted", {}, ` at ${whole(course.bestStep ?? 0)}`)] : [];
  return el("td", "", {}, el("span", style, hint, number(value)), ...when);
}

function findingsOf(name: HTMLElement, findings: Finding[]): HTMLDetailsElement {
  const kinds = new Map(findings.toReversed().map(({ kind, severity }) => [kind, severity]));
  const chips = [...kinds]
    .reverse()
    .map(([kind, severity]) => el("span", "sv-chip", {}, sign(severity), kind));
  const told = findings.map(({ kind, message, advice }) =>
    el("p", "", {}, el("strong", "", {}, kind), ` ${message} `, el("span", "sv-muted", {}, advice)),
  );
  return el("details", "", {}, el("summary", "", {}, name, ...chips), ...told);
}

/** A schedule may break after its bracket, so that it need not break inside a number. */
const breakable = (text: string) => text.split(/(?<=\()/).flatMap((part) => [part, el("wbr")]);

function hyperparameters(scope: Scope, model: Model): HTMLElement {
  const [table, note] = [el("table"), el("p", "sv-muted")];
  const content = steady(() => {
    const { runs = [], differences = [] } = model.state.value.comparison ?? {};
    return { labels: runs.map(({ label }) => label), differences };
  });
  scope.effect(() => {
    const { labels, differences } = content.value;
    const heads = labels.map((label, run) =>
      el("th", "", { scope: "col" }, runName(model, run, label)),
    );
    const rows = differences.map(([name, values]) => {
      const cells = values.map((value) => el("td", "", {}, ...breakable(value)));
      return el("tr", "", {}, el("th", "sv-muted", { scope: "row" }, name), ...cells);
    });
    const corner = el("th", "", { scope: "col" }, "What differs");
    table.replaceChildren(...(rows.length ? [el("tr", "", {}, corner, ...heads), ...rows] : []));
    setText(note, differences.length ? "" : "No hyperparameter differs.");
  });
  return region("Hyperparameters", "sv-differences", table, note);
}
