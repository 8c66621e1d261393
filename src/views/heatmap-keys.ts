import type { ReadonlySignal } from "@preact/signals-core";
import { boxAround, wholeBox } from "../cells";
import { clamp } from "../format";
import type { Box, Panel } from "../protocol";
import { onKeys } from "./dom";
import type { Plot } from "./plot";

/** Arrows read a heatmap cell by cell, and the zoom follows the cell that is read. */
export function heatmapKeys(
  plot: Plot,
  panel: ReadonlySignal<Panel>,
  box: ReadonlySignal<Box>,
  zoomTo: (box: Box | null) => void,
) {
  let [row, column] = [0, 0];
  const reframe = (factor: number) => {
    const [top, bottom, left, right] = box.value;
    zoomTo(
      boxAround(
        wholeBox(panel.value.layout),
        [row + 0.5, column + 0.5],
        (bottom - top) * factor,
        (right - left) * factor,
      ),
    );
  };
  const press =
    (down: number, across: number, factor = 1) =>
    () => {
      const [top, bottom, left, right] = box.value;
      const [, height, , width] = wholeBox(panel.value.layout);
      const [cellHeight, cellWidth] = panel.value.tile.cell;
      row = clamp(clamp(row, top, bottom - 1) + down * cellHeight, 0, height - 1);
      column = clamp(clamp(column, left, right - 1) + across * cellWidth, 0, width - 1);
      if (factor !== 1 || row < top || row >= bottom || column < left || column >= right)
        reframe(factor);
      plot.pointAt(column, row);
    };
  onKeys(plot.element, {
    ArrowUp: press(-1, 0),
    ArrowDown: press(1, 0),
    ArrowLeft: press(0, -1),
    ArrowRight: press(0, 1),
    "+": press(0, 0, 0.5),
    "=": press(0, 0, 0.5),
    "-": press(0, 0, 2),
    "0": () => zoomTo(null),
  });
}
