/** Whether a compared run has done better than the others by more than chance. */

import type { ComparedRun } from "./protocol";

// A lead must be so many standard errors, and this share of the value. The best of many levels is
// partly luck, and the errors are themselves estimates, so the usual two would be too few.
const [ERRORS, LEAST_SHARE] = [4, 0.05];

export function leadsClearly(
  runs: ComparedRun[],
  run: ComparedRun,
  series: "loss" | "validation",
  which: "last" | "best",
): boolean {
  const valueIn = (each: ComparedRun) => each[series]?.[which] ?? NaN;
  const noiseIn = (each: ComparedRun) => each[series]?.[`${which}Noise`] ?? NaN;
  const rivals = runs.filter((each) => each !== run && Number.isFinite(valueIn(each)));
  const beats = (rival: ComparedRun) => {
    // A diverged run's scatter is as wild as its loss, and would hide any lead.
    const noise = Math.hypot(noiseIn(run), rival.hasDiverged ? 0 : noiseIn(rival));
    const gap = valueIn(rival) - valueIn(run);
    return gap > ERRORS * noise && gap > LEAST_SHARE * Math.abs(valueIn(rival));
  };
  return rivals.length > 0 && rivals.every(beats);
}
