/** One row of the layer tree. */

import type { Finding, Values } from "../protocol";
import { isAmiss } from "../state";
import { indent, type Row } from "../tree-rows";
import { el, setText, sign } from "./dom";

export interface Item {
  element: HTMLElement;
  name: HTMLElement;
  alert: HTMLElement;
  badge: HTMLElement;
  spark: HTMLElement;
}

export function createItem(row: Row): Item {
  const [alert, badge, spark] = [
    el("span", "sv-alert"),
    el("span", "sv-badge"),
    el("span", "sv-spark"),
  ];
  const name = el("span", "sv-name");
  const attributes = {
    role: "treeitem",
    "aria-label": row.name,
    "aria-level": `${row.depth + 1}`,
    title: row.key,
    "data-key": row.key,
  };
  const element = el(
    "div",
    "sv-item",
    attributes,
    el("span", "sv-caret"),
    name,
    alert,
    badge,
    spark,
  );
  element.style.paddingLeft = `${indent(row.depth)}px`;
  return { element, name, alert, badge, spark };
}

export function flag({ element, alert }: Item, finding: Finding | undefined): void {
  const text = finding ? `${finding.severity}: ${finding.kind}` : "";
  if (text === (element.getAttribute("aria-description") ?? "")) return;
  element.setAttribute("aria-description", text);
  alert.replaceChildren(...(finding ? [sign(finding.severity, text)] : []));
}

export function updateItem(
  { element, badge, spark }: Item,
  row: Row,
  selected: boolean,
  bars: Values | undefined,
  bad: boolean,
) {
  element.setAttribute("aria-selected", String(selected));
  if (row.open !== null) element.setAttribute("aria-expanded", String(row.open));
  const frozen = row.open !== null && row.variables.every((variable) => variable.frozen);
  const amiss = row.variables.find(isAmiss);
  const status = row.open ? "" : (amiss ?? row.variables[0])?.status;
  setText(badge, status || (bad && !row.open ? "not finite" : frozen ? "frozen" : ""));
  badge.classList.toggle("sv-bad", status ? Boolean(amiss) : bad && !row.open);
  const levels =
    row.open || badge.textContent ? [] : Array.from(bars && bars.length > 1 ? bars : []);
  if (spark.dataset.levels === levels.join()) return;
  spark.dataset.levels = levels.join();
  spark.replaceChildren(
    ...levels.map((level) => el("i", "", { style: `height:${level && 1 + (level / 255) * 10}px` })),
  );
}
