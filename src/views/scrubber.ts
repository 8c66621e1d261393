import { batch, signal } from "@preact/signals-core";
import { at, clamp, nearest, stepLabel } from "../format";
import { frameFrom, playStride } from "../frame-steps";
import type { Scope } from "../scope";
import type { Model } from "../state";
import { button, el, onKeys, setText } from "./dom";

/** Stepping past the latest frame goes back to following training. */
function stepFrames(model: Model, by: number): void {
  const frames = model.timeline.value?.frames;
  if (!frames?.length) return;
  model.goTo(frameFrom(frames, model.shownPosition.value, by));
}

export const frameKeys = (model: Model) => ({
  ArrowLeft: () => stepFrames(model, -1),
  ArrowRight: () => stepFrames(model, 1),
  Home: () => model.goTo(-Infinity),
  End: () => model.goTo(null),
});

// How long Play shows a frame, in milliseconds, and how long it waits for one to be drawn.
const [FRAME_TIME, PATIENCE] = [110, 2000];

/** Play goes from the selected frame, or from the first, until it is back at the present. */
function player(scope: Scope, model: Model): HTMLButtonElement {
  const { position } = model.choices;
  const playing = signal(false);
  let [cancel, expected] = [() => {}, position.peek()];
  let before = model.inspection.peek();
  const forward = () => stepFrames(model, playStride(model.timeline.value?.frames.length ?? 1));
  const advance = (move: () => void) => {
    before = model.inspection.value;
    batch(() => {
      move();
      expected = position.value;
      playing.value = expected !== null;
    });
    if (playing.value) wait(FRAME_TIME);
  };
  const wait = (left: number, patience = PATIENCE) => {
    cancel = scope.timeout(left, () => {
      // A derived quantity may be answered from a neighbouring frame.
      const shown = model.inspection.value;
      const hasCome = shown !== before || shown?.position === expected || patience <= 0;
      if (hasCome) advance(forward);
      else wait(20, patience - 20);
    });
  };
  const stop = () => {
    cancel();
    playing.value = false;
  };
  const element = button("Play", () => {
    if (playing.value) stop();
    else advance(() => (position.value === null ? model.goTo(-Infinity) : forward()));
  });
  element.classList.add("sv-play");
  scope.effect(() => element.setAttribute("aria-pressed", String(playing.value)));
  // Any other choice of a frame ends it.
  scope.watch(
    () => position.value,
    () => position.value !== expected && stop(),
  );
  return element;
}

/** The frames on the step axis. A pointer moves along the steps, and the keyboard by frames. */
function rail(scope: Scope, model: Model, slider: HTMLInputElement): HTMLElement {
  const [ticks, thumb] = [el("div", "sv-frames"), el("div", "sv-thumb")];
  const element = el("div", "sv-rail", {}, slider, ticks, thumb);
  const seek = (event: PointerEvent) => {
    const [{ left, width }, [from, to]] = [element.getBoundingClientRect(), model.range.value];
    model.goTo(from + ((to - from) * (event.clientX - left)) / width);
  };
  element.addEventListener("pointerdown", (event) => {
    if (slider.disabled || event.button !== 0) return;
    event.preventDefault();
    element.setPointerCapture(event.pointerId);
    slider.focus({ preventScroll: true });
    seek(event);
  });
  element.addEventListener("pointermove", (event) => {
    if (element.hasPointerCapture(event.pointerId)) seek(event);
  });
  const percent = (position: number) => {
    const [from, to] = model.range.value;
    return clamp((100 * (position - from)) / (to - from), 0, 100);
  };
  scope.effect(() => {
    element.style.setProperty("--sv-at", `${percent(model.shownPosition.value)}%`);
  });
  scope.effect(() => {
    const places = Array.from(model.timeline.value?.frames ?? [], (each) =>
      percent(each).toFixed(1),
    );
    const path = [...new Set(places)].map((x) => `M${x} 0v1`).join("");
    const svg = `<svg xmlns='http://www.w3.org/2000/svg' viewBox='0 0 100 1' preserveAspectRatio='none'><path d='${path}' stroke='black' vector-effect='non-scaling-stroke'/></svg>`;
    ticks.style.maskImage = `url("data:image/svg+xml,${svg}")`;
  });
  return element;
}

export function scrubber(scope: Scope, model: Model): HTMLElement {
  const slider = el("input", "sv-slider", { type: "range", "aria-label": "Frame" });
  const back = button("◀", () => stepFrames(model, -1), { title: "Previous frame" });
  const forward = button("▶", () => stepFrames(model, 1), { title: "Next frame" });
  const live = button("Live", () => model.goTo(null), { title: "Follow training" });
  const [play, place] = [player(scope, model), el("span", "sv-name")];
  slider.addEventListener("input", () =>
    model.goTo(at(model.timeline.value?.frames, slider.valueAsNumber)),
  );
  onKeys(slider, frameKeys(model));
  scope.effect(() => {
    const frames = model.timeline.value?.frames ?? new Float64Array();
    const position = model.choices.position.value;
    const shown = model.shownPosition.value;
    slider.max = String(Math.max(0, frames.length - 1));
    slider.value = String(nearest(frames, shown));
    slider.setAttribute("aria-valuetext", stepLabel(model.segments.value, shown));
    const isSaved = model.client.usesCopy.value;
    slider.title = isSaved ? "A saved copy holds the latest frame and those of findings." : "";
    for (const control of [slider, play, back, forward])
      control.disabled = frames.length <= Number(isSaved);
    live.setAttribute("aria-pressed", String(position === null));
    setText(place, position === null ? "" : stepLabel(model.segments.value, shown));
  });
  const buttons = el("div", "sv-transport", {}, play, back, forward, live, place);
  return el("div", "sv-scrubber", {}, buttons, rail(scope, model, slider));
}
