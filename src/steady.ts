import { computed, type ReadonlySignal } from "@preact/signals-core";

/** Changes only with the content. Each message brings new objects, which would redraw everything. */
export function steady<T>(read: () => T): ReadonlySignal<T> {
  const text = computed(() => JSON.stringify(read()));
  return computed(() => JSON.parse(text.value) as T);
}
