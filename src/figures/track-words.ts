/** What a row of the timeline is called, and what must be known to read it. */

import type { Line } from "../protocol";
import { theme } from "../scales";

const TITLES = new Map(Object.entries(theme.rowTitles));
export const rowTitle = (row: string) => TITLES.get(row) ?? row;

/** The rows that count, and so are drawn as steps. */
export const COUNTS = new Map([
  ["loss_scale", "after each update"],
  ["skipped", "batches in a row that loss scaling dropped before each update"],
  ["batches", "seen by each update, since watching began"],
  ["clipped", "1 where clipping changed the gradient"],
]);
const SOURCES = new Map([
  ["loss applied", "each update's own"],
  ["loss mean", "running mean over the epoch"],
  ["grad_norm applied", "before clipping"],
  ["epoch", "at each epoch's end"],
  ["sampled", "at some updates"],
]);

export function sourceNotes(row: string, lines: Line[]): string[] {
  // Validation's key says what it is.
  const main = lines.filter(({ name }) => !name.startsWith("val_"));
  const sources = new Set((main.length ? main : lines).flatMap((line) => line.sources));
  const pooled = lines.some((line) => line.pooled) ? ["pooled by extremes"] : [];
  if (row === "step_size")
    return [
      `measured rms of ${sources.has("mean") ? "the mean" : "one"} update, sampled`,
      ...pooled,
    ];
  if (COUNTS.has(row) && sources.has("applied")) return [COUNTS.get(row) ?? "", ...pooled];
  const told = [...sources].map(
    (each) => SOURCES.get(`${row} ${each}`) ?? SOURCES.get(each) ?? each,
  );
  return [...told, ...pooled];
}

// The rate of one of PyTorch's parameter groups.
const GROUP = /^(learning_rate(?:\/.+)?)\/(\d+)$/;

/** A line's name beside others of its row. */
export function keyText({ row, name, variable, label, run, second }: Line, all: Line[]): string {
  // In a comparison the colour names the run, so one key serves all runs' second lines.
  if (run !== undefined && second)
    return (
      variable ??
      (name.startsWith(`val_${row} `) ? "validation" : (name.split(" of ")[0] as string))
    );
  if (label ?? variable) return (label ?? variable) as string;
  if (name === `val_${row}`) return "validation";
  const hasGroups = all.some(
    (line) => line.name.replace(GROUP, "$1") === name && line.name !== name,
  );
  if (name === "learning_rate") return hasGroups ? "group 0" : "rate";
  if (name === row) return row === "grad_norm" ? "all" : "training";
  return name.replace(GROUP, "$1/group $2").replace(`${row}/`, "");
}
