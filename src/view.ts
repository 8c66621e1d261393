/** The whole view. Every host mounts this, and nothing below it knows about Jupyter. */

import { Client, type Transport } from "./client";
import { RIGHT } from "./figures/common";
import { locate } from "./format";
import type { Output } from "./protocol";
import { Scope } from "./scope";
import { Choices, createModel, type Model } from "./state";
import { styles } from "./styles";
import { sideBySide } from "./views/comparison";
import { controls, haltBanner } from "./views/controls";
import { el } from "./views/dom";
import { exportMenu, type Format, type Plots } from "./views/exports";
import { findings } from "./views/findings";
import { inspector } from "./views/inspector";
import { followKeyboard } from "./views/keyboard";
import { notices } from "./views/notices";
import { outcomes } from "./views/outcomes";
import { overview } from "./views/overview";
import { replayPanel } from "./views/replay";
import { table } from "./views/table";
import { tabs } from "./views/tabs";
import { timeline } from "./views/timeline";
import { toolbar } from "./views/toolbar";
import { tree } from "./views/tree";
import { wall } from "./views/wall";

export interface View {
  /** Takes a newer saved copy of the same run. */
  update(output: Output): void;
  save(format: Format): void;
  goLive(): void;
  dispose(): void;
}

export { Choices };

/** `choices` lets a host that must mount anew keep the user's selection. */
export function mount(
  host: HTMLElement,
  output: Output,
  transport: Transport | null,
  choices = new Choices(),
): View {
  const client = new Client(output, transport);
  const scope = new Scope();
  const model = createModel(scope, client, choices);
  const compares = Boolean(model.state.value.comparison);
  const course = timeline(scope, model);
  const main = compares ? severalRuns(scope, model) : oneRun(scope, model);
  const overTime: Plots = model.state.value.kind === "run" ? { timeline: course.exportable } : {};
  const menu = exportMenu(scope, model, () => ({ ...main.plots(), ...overTime }));
  const root = el(
    "div",
    "slotviz",
    {},
    el("style", "", {}, ...styles),
    toolbar(scope, model, controls(scope, model), menu.element),
    haltBanner(scope, model),
    notices(scope, model),
    compares ? outcomes(scope, model) : findings(scope, model),
    replayPanel(scope, model),
    el("div", "sv-body", {}, tree(scope, model), el("div", "sv-main", {}, ...main.elements)),
    course.element,
  );
  scope.effect(() => {
    root.dataset.step = String(locate(model.segments.value, model.shownPosition.value).step);
  });
  root.dataset.kind = model.state.value.kind;
  root.classList.toggle("sv-compares", compares);
  followPage(scope, model, root);
  followAttention(scope, root);
  scope.effect(() =>
    client.attend(scope.visible.value ? (scope.attended.value ? "used" : "seen") : "hidden"),
  );
  followKeyboard(scope, root, menu.open);
  followWidth(scope, model, root);
  host.append(root);
  model.width.value = root.clientWidth;
  return {
    update: (newer) => client.update(newer),
    save: menu.save,
    goLive: () => model.goTo(null),
    dispose() {
      scope.dispose();
      client.dispose();
      root.remove();
    },
  };
}

function oneRun(scope: Scope, model: Model): { elements: HTMLElement[]; plots: () => Plots } {
  // One moment has no course over time.
  const overTime = model.state.value.kind === "run" ? { "Over time": overview } : {};
  return tabs(scope, model, { Layer: inspector, "All layers": wall, ...overTime, Table: table });
}

function severalRuns(scope: Scope, model: Model): ReturnType<typeof oneRun> {
  const { element, plots } = sideBySide(scope, model);
  return { elements: [element], plots: () => plots };
}

function followWidth(scope: Scope, model: Model, root: HTMLElement): void {
  const observer = new ResizeObserver(() => {
    model.width.value = root.clientWidth || model.width.value;
  });
  observer.observe(root);
  scope.onDispose(() => observer.disconnect());
  scope.effect(() => {
    const { tree: left, gutter } = model.columns.value;
    root.style.setProperty("--sv-tree", `${left}px`);
    root.style.setProperty("--sv-left", `${left + gutter}px`);
    root.style.setProperty("--sv-right", `${RIGHT}px`);
  });
}

/** The page's theme, and whether the view can be seen. */
function followPage(scope: Scope, model: Model, root: HTMLElement): void {
  const readTheme = () => {
    const { dataset, classList } = document.body;
    model.dark.value = dataset.jpThemeLight === "false" || classList.contains("vscode-dark");
    root.classList.toggle("sv-dark", model.dark.value);
  };
  const themes = new MutationObserver(readTheme);
  themes.observe(document.body, { attributes: true });
  readTheme();

  let onScreen = true;
  const readVisibility = () => {
    scope.visible.value = onScreen && !document.hidden;
  };
  const screen = new IntersectionObserver((entries) => {
    onScreen = entries.at(-1)?.isIntersecting ?? true;
    readVisibility();
  });
  screen.observe(root);
  scope.listen(document, "visibilitychange", readVisibility);
  scope.onDispose(() => {
    themes.disconnect();
    screen.disconnect();
  });
}

const ATTENTION_SPAN = 30_000;

function followAttention(scope: Scope, root: HTMLElement): void {
  let cancel = () => {};
  const attend = () => {
    cancel();
    scope.attended.value = true;
    cancel = scope.timeout(ATTENTION_SPAN, () => {
      scope.attended.value = false;
    });
  };
  for (const type of ["pointermove", "click", "keydown"]) scope.listen(root, type, attend);
  attend();
}
