/** Building elements. Text goes in as text nodes only, never as markup. */

import type { Signal } from "@preact/signals-core";
import type { Scope } from "../scope";
import { steady } from "../steady";

export function el<K extends keyof HTMLElementTagNameMap>(
  tag: K,
  className = "",
  attributes: Record<string, string> = {},
  ...children: (Node | string)[]
): HTMLElementTagNameMap[K] {
  const element = document.createElement(tag);
  if (className) element.className = className;
  for (const [name, value] of Object.entries(attributes)) element.setAttribute(name, value);
  element.append(...children);
  return element;
}

/** Leaves an unchanged text alone, so that a selection in it survives. */
export function setText(element: HTMLElement, text: string): void {
  if (element.textContent !== text) element.textContent = text;
}

export function button(text: string, onClick: () => void, attributes: Record<string, string> = {}) {
  const element = el("button", "sv-button", { type: "button", ...attributes }, text);
  element.addEventListener("click", onClick);
  return element;
}

export function checkbox(scope: Scope, text: string, checked: Signal<boolean>, title: string) {
  const input = el("input", "", { type: "checkbox" });
  input.addEventListener("change", () => {
    checked.value = input.checked;
  });
  scope.effect(() => {
    input.checked = checked.value;
  });
  return el("label", "sv-check", { title }, input, text);
}

export function select(
  scope: Scope,
  label: string,
  options: () => readonly string[],
  value: () => string,
  onChange: (value: string) => void,
) {
  const element = el("select", "sv-select", { "aria-label": label });
  element.addEventListener("change", () => onChange(element.value));
  // Rebuilding the options would close the list under the user's hand.
  const listed = steady(options);
  scope.effect(() =>
    element.replaceChildren(...listed.value.map((each) => el("option", "", { value: each }, each))),
  );
  scope.effect(() => {
    if (listed.value.length && element.value !== value()) element.value = value();
  });
  return element;
}

/** By a key's name. One such as "Shift+ArrowLeft" goes before the key alone. */
export type KeyHandlers = Record<string, () => void>;

/** Runs the handler for a key press, and keeps that press from the page. */
export function onKeys(element: HTMLElement, handlers: KeyHandlers): void {
  element.addEventListener("keydown", (event) => {
    const handler = (event.shiftKey && handlers[`Shift+${event.key}`]) || handlers[event.key];
    if (!handler || event.ctrlKey || event.metaKey || event.altKey) return;
    event.preventDefault();
    event.stopPropagation();
    handler();
  });
}

/** A button with a menu beneath it, which Escape or a click elsewhere closes. */
export function dropdown(scope: Scope, text: string, ...content: Node[]) {
  const menu = el("div", "sv-menu", { hidden: "" }, ...content);
  let caller: HTMLElement | null = null;
  const open = (yes: boolean) => {
    menu.hidden = !yes;
    opener.setAttribute("aria-expanded", String(yes));
    caller = null;
  };
  const close = () => {
    (caller ?? opener).focus();
    open(false);
  };
  /** For a shortcut: the focus goes into the menu, and later back to where it was. */
  const enter = () => {
    open(true);
    caller = document.activeElement as HTMLElement;
    (menu.querySelector<HTMLElement>("button:enabled") ?? opener).focus();
  };
  const opener = button(text, () => open(Boolean(menu.hidden)), { "aria-expanded": "false" });
  opener.classList.add("sv-dropdown");
  const element = el("div", "sv-menu-holder", {}, opener, menu);
  element.addEventListener("keydown", (event) => {
    if (event.key !== "Escape" || menu.hidden) return;
    event.stopPropagation();
    close();
  });
  for (const type of ["pointerdown", "focusin"]) {
    scope.listen(window, type, ({ target }) => element.contains(target as Node) || open(false));
  }
  return { element, opener, enter, close };
}

const SIGNS = { error: "✕", warning: "!", info: "i" };

export const sign = (severity: keyof typeof SIGNS, title: string = severity) =>
  el("span", "sv-sign", { title, "data-severity": severity }, SIGNS[severity]);

export const region = (label: string, className: string, ...children: Node[]) =>
  el("section", className, { role: "region", "aria-label": label }, ...children);
