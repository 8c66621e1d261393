/** The table: a row for every variable, sorted by any column. */

import { batch, computed } from "@preact/signals-core";
import { feed } from "../feed";
import { finiteRange } from "../figures/common";
import { locate, whole } from "../format";
import { distinctLabels } from "../labels";
import type { Scope } from "../scope";
import type { Model } from "../state";
import { steady } from "../steady";
import { type Column, sortedRows, tableColumns } from "../table-columns";
import { el, region, setText } from "./dom";
import type { Exportable } from "./exports";
import { frameWords, partOfCopy } from "./frame-words";
import { Scroller } from "./scroller";

const [ROW_HEIGHT, HEAD_HEIGHT, LETTER] = [22, 26, 6.9];
const WIDTHS = { count: 104, size: 100, text: 130 };
// Below this width the shapes give way to the sizes, which the table is for.
const NARROW = 600;

export function table(scope: Scope, model: Model) {
  const { choices, segments } = model;
  const data = feed(
    scope,
    model.client,
    "table",
    () => (choices.tab.value === "Table" ? { position: choices.position.value } : null),
    () => [model.state.value.revisions.frames, model.findings.value.length],
  );
  const allColumns = computed(() => (data.value ? tableColumns(data.value, segments.value) : []));
  const rows = computed(() =>
    data.value
      ? sortedRows(data.value, allColumns.value, choices.filter.value, choices.order.value)
      : [],
  );
  const header = el("div", "sv-table-row sv-table-head", { role: "row" });
  const content = el("div", "sv-table-body", { role: "rowgroup" });
  const frame = el(
    "div",
    "sv-scroller",
    { role: "table", "aria-label": "Variables" },
    header,
    content,
  );
  const scroller = new Scroller(scope, frame, content, (index) => {
    const name = el("button", "sv-link sv-name", { type: "button" });
    const attributes = { role: "row", "aria-rowindex": `${index + 2}` };
    const element = el(
      "div",
      "sv-table-row",
      attributes,
      el("div", "", { role: "rowheader" }, name),
    );
    element.style.top = `${index * ROW_HEIGHT}px`;
    element.addEventListener("click", () =>
      batch(() => {
        choices.variable.value = name.title;
        model.show("Layer");
      }),
    );
    return { element, name };
  });

  const isNarrow = computed(() => scroller.width.value < NARROW);
  const columns = computed(() =>
    allColumns.value.filter(({ kind }) => kind !== "count" || !isNarrow.value),
  );
  const heads = steady(() => columns.value.map(({ name, hint, kind }) => ({ name, hint, kind })));
  const others = computed(() => heads.value.reduce((sum, { kind }) => sum + WIDTHS[kind], 0));
  const paths = steady(() => data.value?.paths ?? []);
  // Long names take room from the other columns, which can be scrolled to.
  const nameWidth = computed(() => {
    const longest = paths.value.reduce((most, { length }) => Math.max(most, length), 10);
    const least = Math.min(16 + Math.ceil(LETTER * longest), 260, 0.4 * scroller.width.value);
    return Math.max(least, Math.min(420, scroller.width.value - others.value));
  });
  scope.effect(() => {
    const rest = heads.value.map(({ kind }) => `minmax(${WIDTHS[kind]}px, 1fr)`);
    frame.style.setProperty("--sv-columns", [`${nameWidth.value}px`, ...rest].join(" "));
    frame.style.setProperty("--sv-width", `${nameWidth.value + others.value}px`);
  });
  scope.effect(() => {
    if (!heads.value.length) return;
    const all = [{ name: "variable", hint: "", kind: "text" as const }, ...heads.value];
    header.replaceChildren(...all.map((each) => columnHead(model, each)));
  });
  scope.watch(
    () => [choices.order.value, heads.value],
    () => {
      const [name, direction] = choices.order.value ?? [];
      for (const head of header.children) {
        const way = direction === 1 ? "ascending" : "descending";
        head.setAttribute("aria-sort", head.textContent === name ? way : "none");
      }
    },
  );

  const labels = computed(() =>
    distinctLabels(paths.value, Math.floor((nameWidth.value - 16) / LETTER)),
  );
  const bars = computed(() => columns.value.map(barLengths));
  scope.effect(() => {
    if (!data.value) return;
    content.style.height = `${rows.value.length * ROW_HEIGHT}px`;
    frame.setAttribute("aria-rowcount", String(rows.value.length + 1));
    scroller.show(
      ...scroller.rowsInView(ROW_HEIGHT, rows.value.length, 6),
      ({ element, name }, index) => {
        const row = rows.value[index] as number;
        name.title = paths.value[row] ?? "";
        setText(name, labels.value[row] ?? "");
        element.setAttribute("aria-current", String(name.title === model.variable.value?.path));
        while (element.children.length > columns.value.length + 1) element.lastChild?.remove();
        columns.value.forEach(({ entries, kind }, place) => {
          const cell = (element.children[place + 1] ??
            element.appendChild(el("div", "", { role: "cell" }))) as HTMLElement;
          const { text = "", hint = "", isBad, rank = null, severity = "" } = entries[row] ?? {};
          setText(cell, text);
          Object.assign(cell, {
            title: hint,
            className: `sv-name sv-${kind}${isBad ? " sv-bad" : ""}`,
          });
          cell.dataset.severity = severity;
          cell.style.setProperty("--sv-bar", `${isBad ? 0 : bars.value[place]?.(rank)}%`);
        });
      },
    );
  });
  const selected = computed(() => model.variable.value?.path ?? "");
  scope.watch(
    () => [selected.value, paths.value],
    () => {
      const index = rows.value.indexOf(paths.value.indexOf(selected.value));
      if (index >= 0 && !choices.order.value)
        scroller.reveal(index * ROW_HEIGHT, ROW_HEIGHT, HEAD_HEIGHT);
    },
  );

  const [heading, facts] = [el("h4"), el("span", "sv-muted sv-grow sv-name")];
  const when = (position: number) => frameWords(model, position);
  scope.effect(() => {
    if (!data.value) return;
    const count = rows.value.length;
    const isEarlier = columns.value.some(({ entries }) =>
      entries.some(({ text }) => text.endsWith("*")),
    );
    const isCopy = model.client.usesCopy.value && model.state.peek().kind === "run";
    const notes = [
      ...when(data.value.position),
      ...partOfCopy(model, data.value.position),
      "sizes are root mean squares, with bars on a log scale",
      ...(isEarlier ? ["* from an earlier update"] : []),
      ...(isCopy ? ["gradient norms and update ratios need the kernel"] : []),
    ];
    setText(heading, `${whole(count)} variable${count === 1 ? "" : "s"}`);
    setText(facts, notes.join(" · "));
    facts.title = notes.join(" · ");
  });

  const exportable = (): Exportable | null => {
    const found = data.value;
    if (!found) return null;
    const { step } = locate(segments.value, found.position);
    return {
      title: ["table", ...when(found.position)].join(" · "),
      rows: () => [
        ["variable", "step", ...allColumns.value.map(({ name }) => name)],
        ...rows.value.map((row) => [
          found.paths[row] ?? "",
          step,
          ...allColumns.value.map(({ entries }) => entries[row]?.value ?? ""),
        ]),
      ],
    };
  };
  const head = el("div", "sv-head", {}, heading, facts);
  return { element: region("Table", "sv-table", head, frame), plots: { table: exportable } };
}

/** A click sorts by it, a second one the other way, and a third as in the model. */
function columnHead({ choices }: Model, { name, hint, kind }: Omit<Column, "entries">) {
  const sort = el("button", "sv-link sv-name", { type: "button", title: hint }, name);
  const first = name === "variable" ? 1 : -1;
  sort.addEventListener("click", () => {
    const [sorted, direction] = choices.order.value ?? [];
    choices.order.value =
      sorted !== name ? [name, first] : direction === first ? [name, -first] : null;
    sort.closest(".sv-scroller")?.scrollTo({ top: 0 });
  });
  return el("div", `sv-${kind}`, { role: "columnheader" }, sort);
}

/** From a value to its bar's length in per cent, on a log scale over the column. */
function barLengths({ entries, kind }: Column): (rank: number | null) => number {
  const ranks = entries.map(({ rank, isBad }) => (isBad ? NaN : (rank ?? NaN)));
  const [low, high] = finiteRange([ranks], true) ?? [1, 1];
  const decades = Math.max(1, Math.log10(high / low));
  return (rank) => (kind === "size" && rank ? 100 - (92 * Math.log10(high / rank)) / decades : 0);
}
