/** The rows of the layer tree that are in view, given what is folded and filtered. */

import { distinctLabels } from "./labels";
import type { Variable } from "./protocol";

export interface Row {
  /** A layer's key ends in a slash, so it never equals a variable's path. */
  key: string;
  name: string;
  depth: number;
  parent: string | null;
  /** The variable itself, or all those inside the layer. */
  variables: Variable[];
  /** Null for a variable. */
  open: boolean | null;
}

// A tree with more variables than this starts folded.
const SMALL = 16;

/** In pixels. Deep levels take less, to leave room for the names. */
export const indent = (depth: number) => 5 * (depth + Math.min(depth, 4));

export function treeRows(
  variables: Variable[],
  filter: string,
  expanded: ReadonlyMap<string, boolean>,
  selected: Variable | null,
): Row[] {
  const text = filter.trim().toLowerCase();
  const children = new Map<string | null, Row[]>([[null, []]]);
  const layers = new Map<string, Row>();
  for (const variable of variables) {
    if (!variable.path.toLowerCase().includes(text)) continue;
    let parent: string | null = null;
    for (const [depth, name] of variable.layers.entries()) {
      const key: string = `${parent ?? ""}${name}/`;
      if (!layers.has(key)) {
        const row = { key, name, depth, parent, variables: [], open: false };
        layers.set(key, row);
        children.set(key, []).get(parent)?.push(row);
      }
      layers.get(key)?.variables.push(variable);
      parent = key;
    }
    const { path: key, name } = variable;
    children.get(parent)?.push({
      key,
      name,
      depth: variable.layers.length,
      parent,
      variables: [variable],
      open: null,
    });
  }
  for (const row of layers.values()) {
    // A folded backbone would leave the tree all but empty.
    const isBulk = 2 * row.variables.length > variables.length;
    const byDefault = variables.length <= SMALL || isBulk || selected?.path.startsWith(row.key);
    row.open = text !== "" || (expanded.get(row.key) ?? Boolean(byDefault));
  }
  const visible = (key: string | null): Row[] =>
    (children.get(key) ?? []).flatMap((row) => (row.open ? [row, ...visible(row.key)] : [row]));
  return visible(null);
}

/** By key, where cutting off the ends would make siblings' names alike. `most` is for the top level. */
export function shortNames(rows: Row[], most: number): Map<string, string> {
  const families = new Map<string | null, Row[]>();
  for (const row of rows) families.get(row.parent)?.push(row) ?? families.set(row.parent, [row]);
  const entries = [...families.values()].flatMap((siblings) => {
    const room = most - 0.15 * indent(siblings[0]?.depth ?? 0);
    const names = siblings.map(({ name }) => name);
    if (new Set(names.map((name) => name.slice(0, room - 1))).size === names.length) return [];
    const labels = distinctLabels(names, room);
    return siblings.map(({ key }, index) => [key, labels[index] as string] as const);
  });
  return new Map(entries);
}
