/** The view's part in the page's keyboard handling. Each plot has keys of its own. */

import type { Scope } from "../scope";

export function followKeyboard(scope: Scope, root: HTMLElement, openExport: () => void): void {
  keepPlainKeys(scope, root);
  keepFocus(scope, root);
  root.addEventListener("keydown", (event) => {
    if (event.ctrlKey || event.metaKey || event.altKey) return;
    const target = event.target as HTMLElement;
    const clearsText = target.matches("[type=search]:not(:placeholder-shown)");
    if (event.key.toLowerCase() === "e" && target.matches(".sv-plot")) {
      event.preventDefault();
      openExport();
    } else if (event.key === "Escape" && !clearsText) {
      // In a notebook, that is the cell.
      root.parentElement?.closest<HTMLElement>("[tabindex='0']")?.focus({ preventScroll: true });
    }
  });
}

/** Keeps the notebook's one-letter shortcuts, such as "d d" to delete a cell, out of the view. */
function keepPlainKeys(scope: Scope, root: HTMLElement): void {
  scope.listen<KeyboardEvent>(window, "keydown", (event) => {
    const target = event.target as HTMLElement;
    if (!(target instanceof Node) || !root.contains(target)) return;
    const chord = event.ctrlKey || event.metaKey || event.altKey;
    const runsCell = event.shiftKey && event.key === "Enter";
    // JupyterLab looks for this on the focused element itself.
    target.toggleAttribute("data-lm-suppress-shortcuts", !chord && !runsCell);
  });
}

/** A control that is disabled or hidden while it has the focus would drop it to the page's top. */
function keepFocus(scope: Scope, root: HTMLElement): void {
  const rescue = (focused: Element | null) => {
    const gone = root.contains(focused) ? focused?.closest(":disabled, [hidden]") : null;
    const heir = gone?.parentElement?.closest<HTMLElement>("section, header, .slotviz");
    if (!heir) return;
    heir.tabIndex = -1;
    heir.addEventListener("blur", () => heir.removeAttribute("tabindex"), { once: true });
    heir.focus({ preventScroll: true });
  };
  const observer = new MutationObserver(() => rescue(document.activeElement));
  observer.observe(root, { subtree: true, attributeFilter: ["disabled", "hidden"] });
  scope.onDispose(() => observer.disconnect());
  // The browser may let go of it before the observer is told.
  root.addEventListener("focusout", ({ target, relatedTarget }) => {
    if (!relatedTarget) rescue(target as Element);
  });
}
