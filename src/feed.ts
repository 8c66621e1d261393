/** Keeping one plot's data current, at a pace that both browser and kernel can bear. */

import { computed, type ReadonlySignal, signal } from "@preact/signals-core";
import { type Client, fromCopy } from "./client";
import type { Kind, Requests, Results } from "./protocol";
import type { Scope } from "./scope";

const MOST_IN_FLIGHT = 3;
// How long a click may go unanswered before the saved copy stands in.
const PATIENCE = 400;
// The kernel's rest suits a view left open. One that is in use may cost this many times more.
const HURRY = 10;

/**
 * A changed request, which is the user's doing, is sent at once. A changed `revision`, which is
 * training's, waits for the last answer and for the rest that the kernel asked for. So a slow or
 * hidden browser asks less often, and nothing queues up.
 */
export function feed<K extends Kind>(
  scope: Scope,
  client: Client,
  kind: K,
  request: () => Requests[K] | null,
  revision: () => unknown,
  hurries = false,
): ReadonlySignal<Results[K] | null> {
  const result = signal<Results[K] | null>(null);
  const wanted = computed(() => JSON.stringify([request(), client.usesCopy.value]));
  const version = computed(() =>
    client.usesCopy.value ? client.copy.value : JSON.stringify(revision()),
  );
  let asked: { wanted?: string; version?: unknown } = {};
  let inFlight = 0;
  let sent = 0;
  let shown = 0;
  let rest = { from: 0, length: 0 };
  let cancelWait = () => {};

  const consider = () => {
    cancelWait();
    if (asked.wanted !== wanted.peek()) {
      if (inFlight < MOST_IN_FLIGHT) void ask(true);
    } else if (asked.version !== version.peek() && scope.visible.peek() && !inFlight) {
      const hurry = hurries && scope.attended.peek() ? HURRY : 1;
      const left = rest.from + rest.length / hurry - performance.now();
      if (left > 0) cancelWait = scope.timeout(Math.ceil(left), consider);
      else void ask(false);
    }
  };

  const ask = async (changed: boolean) => {
    asked = { wanted: wanted.peek(), version: version.peek() };
    const [question] = JSON.parse(wanted.peek()) as [Requests[K] | null];
    const turn = ++sent;
    if (question === null) {
      shown = turn;
      result.value = null;
      return;
    }
    const standIn = scope.timeout(PATIENCE, () => {
      const copy = client.copy.peek();
      const current = copy.state.revisions.frames === client.state.peek().revisions.frames;
      if (changed && current && turn === sent) result.value = fromCopy(copy, kind, question);
    });
    inFlight++;
    const answer = await client.request(kind, question);
    inFlight--;
    standIn();
    if (turn > shown && (answer.result || client.usesCopy.peek())) {
      shown = turn;
      result.value = answer.result;
    }
    const { status, controls } = client.state.peek();
    const trains = status === "training" && !controls?.halt;
    rest = { from: performance.now(), length: trains ? answer.rest : 0 };
    consider();
  };

  scope.watch(
    () => [wanted.value, version.value, scope.visible.value, scope.attended.value],
    consider,
  );
  return result;
}
