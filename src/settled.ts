/** Keeping other work out of the way of a click's first heatmaps. */

import { type ReadonlySignal, signal } from "@preact/signals-core";
import type { Scope } from "./scope";

// Milliseconds. A slow or lost answer must not hold up the other requests.
const PATIENCE = 250;

/** Follows `chosen`, but only once the answer about that is on screen. */
export function settled<T>(
  scope: Scope,
  chosen: ReadonlySignal<T>,
  answered: () => T | undefined,
): ReadonlySignal<T> {
  const result = signal(chosen.peek());
  scope.effect(() => {
    const wanted = chosen.value;
    if (wanted === result.peek()) return;
    const settle = () => {
      if (wanted === chosen.peek()) result.value = wanted;
    };
    if (answered() === wanted) scope.afterPaint(settle);
    scope.timeout(PATIENCE, settle);
  });
  return result;
}
