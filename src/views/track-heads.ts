/** The heading of each row of the timeline, with its value at the selected step. */

import { signal } from "@preact/signals-core";
import type { Figure, Track } from "../figures/common";
import { isStacked } from "../figures/timeline";
import { rowTitle } from "../figures/track-words";
import { at, nearest, number } from "../format";
import type { Scope } from "../scope";
import type { Model } from "../state";
import { steady } from "../steady";
import { el, setText } from "./dom";

export function trackHeads(scope: Scope, model: Model) {
  const element = el("div", "sv-tracks");
  const drawn = signal<Track[]>([]);
  const tracks = steady(() => drawn.value);
  scope.effect(() => {
    const { tree, gutter } = model.columns.value;
    element.classList.toggle("sv-stacked", isStacked(tree + gutter));
  });
  scope.effect(() => element.replaceChildren(...tracks.value.map(head)));
  scope.effect(() => {
    const values = element.querySelectorAll<HTMLElement>(".sv-value");
    tracks.value.forEach(({ row }, index) => {
      setText(values[index] as HTMLElement, valueNow(model, row));
    });
  });
  const draw = (figure: Figure | null) => {
    drawn.value = figure?.tracks ?? [];
  };
  return { element, draw };
}

function head({ row, top, height, keys, notes }: Track): HTMLElement {
  const told = keys.map(({ text, colour, dashed }) => {
    const style = `border-top: 2px ${dashed ? "dotted" : "solid"} ${colour}`;
    return el("span", "sv-key", {}, el("i", "", { style }), `${text} `);
  });
  const title = [rowTitle(row), ...keys.map(({ text }) => text), ...notes].join(" · ");
  const lines = Math.max(1, Math.floor((height - 19) / 13));
  return el(
    "div",
    "sv-track",
    { style: `top: ${top}px; --sv-lines: ${lines}`, title },
    el("div", "sv-row", {}, el("strong", "sv-name", {}, rowTitle(row)), el("span", "sv-value")),
    el("p", "sv-muted", {}, ...told, notes.join(" · ")),
  );
}

/** Empty where several lines have a claim to it, or where that step's value is not at hand. */
function valueNow({ timeline, choices, state }: Model, row: string): string {
  // The header's loss is newer than the line, which is fetched less often.
  const { loss } = state.value;
  if (row === "loss" && loss != null && choices.position.value === null && !choices.span.value)
    return number(loss);
  const line = timeline.value?.lines.find((each) => each.name === row && each.variable === null);
  if (!line?.positions.length) return "";
  const position = choices.position.value;
  const index = nearest(line.positions, position ?? Infinity);
  const isThere = position === null ? !choices.span.value : at(line.positions, index) === position;
  return isThere ? number(at(line.values, index)) : "";
}
