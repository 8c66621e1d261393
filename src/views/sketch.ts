/** After a click, a heatmap's cells are put on screen at once. Plotly then takes over. */

import type { Figure } from "../figures/common";
import { putPixels } from "../figures/pixels";
import { el } from "./dom";

// A few frames, in milliseconds. While an arrow key is held, plotly draws nothing.
const HANDOVER = 60;

export class Sketch {
  readonly element = el("canvas", "sv-sketch", { hidden: "" });
  private subject: string | undefined;
  private frame = 0;
  private timer: ReturnType<typeof setTimeout> | undefined;

  constructor(
    private readonly behind: HTMLElement,
    private readonly handOver: () => void,
  ) {}

  /** Whether it has drawn the figure for now. */
  standsIn(figure: Figure | null, subject: string): boolean {
    const isNew = subject !== (this.subject ?? subject);
    this.subject = subject;
    if (!figure?.sketch || (!isNew && this.element.hidden)) {
      this.remove();
      return false;
    }
    const { l, r, t, b } = figure.layout.margin;
    const size = `width: calc(100% - ${l + r}px); height: calc(100% - ${t + b}px)`;
    this.element.style.cssText = `left: ${l}px; top: ${t}px; ${size}`;
    putPixels(this.element, figure.sketch());
    this.show(true);
    if (isNew) {
      clearTimeout(this.timer);
      cancelAnimationFrame(this.frame);
      // Counted from now, plotly could start before a busy page has shown the sketch.
      this.frame = requestAnimationFrame(() => {
        this.timer = setTimeout(() => this.finish(), HANDOVER);
      });
    }
    return true;
  }

  finish(): void {
    if (this.element.hidden) return;
    this.remove();
    this.handOver();
  }

  remove(): void {
    clearTimeout(this.timer);
    cancelAnimationFrame(this.frame);
    this.show(false);
  }

  private show(yes: boolean): void {
    this.element.hidden = !yes;
    this.behind.classList.toggle("sv-behind", yes);
  }
}
