/** The order in which plots are redrawn. Plotly takes milliseconds for each, on the page's thread. */

export interface Paintable {
  /** Whether the user is waiting for this one. */
  isUrgent(): boolean;
  paint(): void;
}

// Long enough for the answer to a click, whose heatmaps should not queue behind other plots.
const DELAY = 120;
const dirtySince = new Map<Paintable, number>();
let isScheduled = false;

export function repaint(plot: Paintable): void {
  if (!dirtySince.has(plot)) dirtySince.set(plot, performance.now());
  if (!isScheduled) requestAnimationFrame(paintSome);
  isScheduled = true;
}

export function forget(plot: Paintable): void {
  dirtySince.delete(plot);
}

/** All that are urgent, or else one of the rest. */
function paintSome(): void {
  const urgent = [...dirtySince.keys()].filter((plot) => plot.isUrgent());
  const overdue = [...dirtySince].filter(([, since]) => performance.now() - since >= DELAY);
  // Heatmaps that change at every frame must not starve the others.
  const starved = overdue.filter(([, since]) => performance.now() - since >= 4 * DELAY);
  const others = (urgent.length ? starved : overdue).slice(0, 1).map(([plot]) => plot);
  const chosen = new Set([...urgent, ...others]);
  for (const plot of chosen) dirtySince.delete(plot);
  isScheduled = dirtySince.size > 0;
  if (isScheduled) requestAnimationFrame(paintSome);
  for (const plot of chosen) plot.paint();
}
