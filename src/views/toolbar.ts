import { locate, number, whole } from "../format";
import type { RunState } from "../protocol";
import type { Scope } from "../scope";
import type { Model } from "../state";
import { statusOf } from "../status";
import { el, setText } from "./dom";

export function toolbar(scope: Scope, model: Model, ...actions: HTMLElement[]): HTMLElement {
  const name = el("strong", "sv-name");
  const optimizer = el("span", "sv-fact sv-name");
  const step = el("span", "sv-fact");
  const status = el("span", "sv-fact sv-status");
  const losses = el("span", "sv-fact sv-name");
  const cost = el("span", "sv-fact sv-cost");
  scope.effect(() => {
    const state = model.state.value;
    const { word, detail, why } = statusOf(model.client);
    setText(name, state.name);
    name.title = state.name;
    setText(optimizer, state.title);
    optimizer.title = state.title;
    const isRun = state.kind === "run";
    const counted = state.hasStep && state.kind !== "diff";
    setText(step, counted ? progress(state) : "");
    const latest = Object.entries({ loss: state.loss, validation: state.validation });
    const told = latest.flatMap(([what, value]) =>
      value == null ? [] : `${what} ${number(value)}`,
    );
    // The timeline then gives the loss of the selected step.
    const isPast = told.length > 0 && model.choices.position.value !== null;
    setText(losses, `${isPast ? "latest " : ""}${told.join(", ")}`);
    losses.title = "The latest of each. The timeline gives the loss at the selected step.";
    setText(status, detail ? `${word} · ${detail}` : word);
    status.title = why;
    status.dataset.status = word;
    const share = state.cost === null ? "" : `cost ${(state.cost * 100).toFixed(1)} % · `;
    setText(cost, isRun ? `${share}${megabytes(state.bytes)}` : "");
    cost.title =
      `An estimate of the share of training time that slotviz takes, and its memory out of ${megabytes(state.memory)}.` +
      (state.thinned ? ` ${whole(state.thinned)} old frames have been thinned out.` : "");
  });
  return el(
    "header",
    "sv-toolbar",
    {},
    el("div", "sv-facts", {}, name, optimizer, step, status, losses, cost),
    ...actions,
  );
}

/** A new optimizer counts from 0 again, which alone would read as if nothing had been trained. */
function progress({ segments, position, batches }: RunState): string {
  const updates = position - (segments[0]?.start ?? 0) - (segments.length - 1);
  const more = [
    segments.length > 1 ? `${whole(updates)} updates in all` : "",
    batches ? `${whole(batches)} batches` : "",
  ].filter(Boolean);
  const step = `step ${whole(locate(segments, position).step)}`;
  return more.length ? `${step} (${more.join(", ")})` : step;
}

const megabytes = (bytes: number) =>
  `${number(Math.max(0.1, bytes / 1e6), bytes < 1e6 ? 1 : bytes < 1e8 ? 2 : 3)} MB`;
