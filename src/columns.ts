/** How the view's width is divided. Plots over time start where the tree and a gutter end. */

import { clamp } from "./format";

// Below this width the tree stands above the tabs. widths.css has it too.
const NARROW = 620;

export function columnsAt(width: number, kind: string, tab: string) {
  if (width < NARROW)
    return {
      tree: 0,
      gutter: tab === "Over time" ? Math.round(clamp(0.25 * width, 100, 150)) : 56,
    };
  const tree = kind === "diff" ? clamp(0.22 * width, 180, 300) : Math.min(76 + 0.12 * width, 250);
  return { tree: Math.round(tree), gutter: Math.round(clamp(0.115 * width, 104, 160)) };
}
