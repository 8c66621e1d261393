import { legend, type Palette, type Scale } from "../scales";
import { el } from "./dom";

export function drawColourBar(element: HTMLElement, scale: Scale | null, colours: Palette): void {
  if (!scale) {
    element.replaceChildren();
    return;
  }
  const { stops, labels } = legend(scale, colours);
  const ramp = el("div", "sv-ramp");
  ramp.style.background = `linear-gradient(to right, ${stops.map(([at, colour]) => `${colour} ${at * 100}%`)})`;
  const texts = labels.map(([at, text]) => {
    const label = el("span", "", {}, text);
    label.style.left = `${at * 100}%`;
    label.style.translate = at === 1 ? "-100%" : at < 0.5 ? "0" : "-50%";
    return label;
  });
  element.replaceChildren(ramp, ...texts);
}
