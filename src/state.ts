/** What the user has chosen, and the data that follows from it. New data never writes a choice. */

import { batch, computed, signal } from "@preact/signals-core";
import type { Client } from "./client";
import { columnsAt } from "./columns";
import { feed } from "./feed";
import { at, nearest } from "./format";
import type { Box, Inspection, Stat, Variable } from "./protocol";
import { createReplays } from "./replays";
import type { Scale } from "./scales";
import type { Scope } from "./scope";
import { settled } from "./settled";
import { steady } from "./steady";
import { stepRange } from "./step-range";

export type Tab = "Layer" | "All layers" | "Over time" | "Table";
export const AXES = ["auto scale", "log scale", "linear scale"] as const;

export class Choices {
  readonly tab = signal<Tab>("Layer");
  readonly variable = signal<string | null>(null);
  /** Null follows training. */
  readonly position = signal<number | null>(null);
  readonly quantity = signal<string | null>(null);
  /** The one derived quantity that stands beside the slots. */
  readonly derived = signal<string | null>(null);
  /** The finding whose evidence is marked. */
  readonly mark = signal<Mark | null>(null);
  readonly stat = signal<Stat>("rms");
  readonly filter = signal("");
  readonly expanded = signal<ReadonlyMap<string, boolean>>(new Map());
  /** By `zoomKey`: heatmaps of one shape zoom together. */
  readonly zooms = signal<ReadonlyMap<string, Box>>(new Map());
  readonly span = signal<[number, number] | null>(null);
  readonly locked = signal(false);
  readonly lockedScales = new Map<string, Scale>();
  readonly rows = signal<ReadonlyMap<string, boolean>>(new Map());
  readonly axes = signal<(typeof AXES)[number]>("auto scale");
  readonly smooth = signal(false);
  readonly sharedScale = signal(true);
  /** The table's column, and 1 or -1. */
  readonly order = signal<[string, number] | null>(null);
  readonly allFindings = signal<boolean | null>(null);
  readonly dismissed = signal<readonly string[]>([]);
  /** The plot that Export acts on. Null means the tab's first. */
  readonly plot = signal<PlotName | null>(null);
}

export interface Mark {
  variable: string;
  kind: string;
  segment: number;
  element: [number, number] | null;
  /** Whether the heatmap has zoomed to the element. */
  shown?: true;
}

export type PlotName = "distribution" | "timeline";

/** How a plot of that name becomes the one that Export acts on. */
export const choosing = ({ plot }: Choices, name: PlotName | null) => ({
  isChosen: () => plot.value === name,
  choose: () => {
    plot.value = name;
  },
});

export const zoomKey = (variable: string, shape: number[]) => JSON.stringify([variable, shape]);

export function withEntry<V>(map: ReadonlyMap<string, V>, key: string, value: V | null) {
  const changed = new Map(map);
  if (value === null) changed.delete(key);
  else changed.set(key, value);
  return changed;
}

export const isDerived = (quantity: string) => quantity.startsWith("derived/");

export const isAmiss = ({ status }: Variable) =>
  ["different", "missing", "extra", "shape"].includes(status);

export type Model = ReturnType<typeof createModel>;

export function createModel(scope: Scope, client: Client, choices: Choices) {
  const state = client.state;
  const revisions = () => state.value.revisions;
  const fetched = feed(
    scope,
    client,
    "catalog",
    () => ({}),
    () => revisions().catalog,
  );
  const catalog = computed(() => fetched.value ?? client.copy.value.catalog);

  const variable = computed(() => {
    const all = catalog.value.variables;
    const chosen = all.find((each) => each.path === choices.variable.value);
    return (
      chosen ??
      all.find(isAmiss) ??
      all.find((each) => each.quantities.length > 1) ??
      all[0] ??
      null
    );
  });
  const path = computed(() => variable.value?.path ?? null);
  const quantity = computed(() => {
    const chosen = choices.quantity.value;
    return chosen && catalog.value.quantities.includes(chosen)
      ? chosen
      : catalog.value.defaultQuantity;
  });
  /** The chosen quantity, or the weight where this variable lacks it. */
  const ownQuantity = computed((): string | null => {
    const then = inspection.value?.past ? inspection.value.panels.map(({ name }) => name) : null;
    const own = [...(then ?? variable.value?.quantities ?? []), ...(variable.value?.derived ?? [])];
    return own.includes(quantity.value) ? quantity.value : (own[0] ?? null);
  });

  const isLive = computed(
    () =>
      choices.position.value === null &&
      !client.usesCopy.value &&
      state.value.status !== "detached",
  );
  const replays = createReplays(scope, client);
  const replayed = computed(() => replays.state.value?.snapshot ?? null);
  const windows = signal<[string, Box][]>([]);
  const held = feed(
    scope,
    client,
    "inspection",
    () =>
      path.value === null
        ? null
        : {
            variable: path.value,
            position: choices.position.value,
            windows: replayed.value === null || isLive.value ? [] : windows.value,
            derived: choices.derived.value,
          },
    () => (isLive.value ? null : [revisions().frames, replayed.value]),
  );
  // Other answers would take the kernel's and the page's time while a click's frame is drawn.
  const opened = settled(scope, path, () => held.value?.variable);
  const live = feed(
    scope,
    client,
    "inspection",
    () =>
      isLive.value &&
      path.value !== null &&
      path.value === opened.value &&
      choices.tab.value === "Layer"
        ? {
            variable: path.value,
            live: true,
            windows: windows.value,
            derived: choices.derived.value,
          }
        : null,
    () => [state.value.position, revisions()],
    true,
  );
  // A frame is answered at once, and the live values only between two steps.
  let last: Inspection | null = null;
  const inspection = computed(() => {
    const found = live.value?.variable === path.value ? live.value : held.value;
    // An older answer about the previous variable is not worth a redraw.
    if (!found || !last || found.variable === path.value) last = found;
    return last;
  });
  scope.effect(() => {
    const shown = inspection.value;
    const zoomed = (shown?.panels ?? []).flatMap(({ name, layout }): [string, Box][] => {
      const box = shown && choices.zooms.value.get(zoomKey(shown.variable, layout.shape));
      return box ? [[name, box]] : [];
    });
    if (JSON.stringify(zoomed) !== JSON.stringify(windows.peek())) windows.value = zoomed;
  });

  const timeline = feed(
    scope,
    client,
    "timeline",
    () => ({ span: choices.span.value, variable: opened.value }),
    () => [revisions().series, revisions().frames, replays.revision.value],
  );
  // A step that the saved copy lacks must not stay selected above another step's heatmaps.
  scope.effect(() => {
    const position = choices.position.value;
    if (position !== null && !client.holds(position)) choices.position.value = null;
  });
  const width = signal(0);
  return {
    /** Selects the frame nearest to a position, or with null follows training. */
    goTo(position: number | null) {
      const frames = timeline.value?.frames;
      const fixed = position === null || !frames?.length;
      choices.position.value = fixed ? null : at(frames, nearest(frames, position));
    },
    choose(name: string) {
      batch(() => {
        choices.quantity.value = name;
        if (isDerived(name)) choices.derived.value = name;
      });
    },
    show(tab: Tab) {
      batch(() => {
        choices.tab.value = tab;
        choices.plot.value = null;
      });
    },
    /** The width of the whole view. */
    width,
    columns: steady(() => columnsAt(width.value, state.value.kind, choices.tab.value)),
    /** The step axis that all plots over time share, and where the pointer is on it. */
    range: steady(() => choices.span.value ?? stepRange(timeline.value, state.value)),
    hover: signal<number | null>(null),
    shownPosition: computed(() => choices.position.value ?? client.latest.value),
    findings: steady(() => state.value.findings),
    segments: steady(() => state.value.segments),
    timeline,
    replays,
    isLive,
    client,
    choices,
    state,
    catalog,
    variable,
    quantity,
    ownQuantity,
    inspection,
    dark: signal(false),
    overview: feed(
      scope,
      client,
      "overview",
      () => ({
        quantity: quantity.value,
        stat: choices.stat.value,
        filter: choices.filter.value.trim(),
      }),
      () => [revisions().frames, revisions().catalog],
    ),
    distribution: feed(
      scope,
      client,
      "distribution",
      () =>
        path.value === null || ownQuantity.value === null || choices.tab.value !== "Over time"
          ? null
          : { variable: path.value, quantity: ownQuantity.value },
      () => revisions().frames,
    ),
  };
}
