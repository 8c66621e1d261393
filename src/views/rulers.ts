/** A heatmap's axes as plain text. Plotly measures each label, which is half of a redraw's time. */

import type { Figure, Ruler } from "../figures/common";
import { el } from "./dom";

export function drawRulers(element: HTMLElement, figure: Figure | null, width: number): void {
  if (!figure?.rulers) {
    element.replaceChildren();
    return;
  }
  const { margin, height = 0 } = figure.layout;
  const [across, down] = [width - margin.l - margin.r, height - margin.t - margin.b];
  const place = (kind: string, text: string, x: number, y: number) =>
    el("span", kind, { style: `left: ${x}px; top: ${y}px` }, text);
  const ticks = ({ ticks }: Ruler, kind: string, at: (share: number) => [number, number]) =>
    ticks.map(([share, text]) => place(kind, text, ...at(share)));
  const { x, y } = figure.rulers;
  const bottom = margin.t + down;
  element.replaceChildren(
    ...ticks(x, "sv-x-tick", (share) => [margin.l + share * across, bottom]),
    ...ticks(y, "sv-y-tick", (share) => [margin.l, margin.t + share * down]),
    place("sv-x-name", x.name, margin.l + across / 2, bottom + 16),
    place("sv-y-name", y.name, 8, margin.t + down / 2),
  );
}
