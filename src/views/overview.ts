import { batch, computed } from "@preact/signals-core";
import { overviewFigure, overviewRows, overviewScale, rowOf } from "../figures/overview";
import { at, clamp, nearest, number, stepLabel } from "../format";
import { type Overview, STATS, type Stat } from "../protocol";
import { palette } from "../scales";
import type { Scope } from "../scope";
import { choosing, type Model } from "../state";
import { drawColourBar } from "./colour-bar";
import { el, region, select, setText } from "./dom";
import type { Exportable } from "./exports";
import { Plot, type Point } from "./plot";
import { frameKeys } from "./scrubber";

const caveats = ({ pooled, sampled }: Overview) => [
  ...(pooled ? ["pooled by extremes"] : []),
  ...(sampled ? ["sampled"] : []),
];

export function overview(scope: Scope, model: Model) {
  const { choices, segments } = model;
  const data = computed(() =>
    model.overview.value?.columnPositions.length ? model.overview.value : null,
  );
  // From the model's size rather than the rows in view, so that filtering moves nothing.
  const height = computed(() => {
    const weights = model.catalog.value.variables.filter(
      ({ quantities, frozen }) => quantities[0] !== "value" && !frozen,
    );
    return 22 + clamp(weights.length * 12, 60, 264);
  });
  const cellAt = ({ x, y }: Point) => {
    const [row, column] = [Math.round(y), Math.round(x)];
    const found = data.value;
    const variable = found?.paths[at(found.variables[row], column)];
    if (!found || variable === undefined) return null;
    const [position, value] = [at(found.positions[row], column), at(found.values[row], column)];
    return { variable, position, value, bad: found.nonfinite[row]?.[column], stat: found.stat };
  };

  const plot = new Plot(scope, model.dark, {
    label: "Every variable at every frame",
    figure: (look) => {
      if (!data.value)
        return choices.filter.value
          ? "No variable matches the filter."
          : "No frame holds this yet.";
      const selected = { variable: model.variable.value?.path, position: choices.position.value };
      return overviewFigure(look, data.value, segments.value, height.value, selected);
    },
    describe: (point) => {
      const cell = cellAt(point);
      if (!cell) return null;
      const value = Number.isNaN(cell.value) ? "no value" : `${cell.stat} ${number(cell.value, 4)}`;
      return `${cell.variable}\n${stepLabel(segments.value, cell.position)}: ${value}${cell.bad ? "\nsome elements are not finite" : ""}`;
    },
    ...choosing(choices, "overview"),
    onClick: (point) => {
      const cell = cellAt(point);
      if (!cell) return;
      batch(() => {
        choices.variable.value = cell.variable;
        model.goTo(cell.position);
      });
    },
  });
  const moveRow = (by: number) => () => {
    const paths = data.value?.paths ?? [];
    const next = paths[paths.indexOf(model.variable.value?.path ?? "") + by];
    if (next !== undefined) choices.variable.value = next;
  };
  plot.onKeys({ ...frameKeys(model), ArrowUp: moveRow(-1), ArrowDown: moveRow(1) }, () => {
    const found = data.value;
    if (!found) return [0, 0];
    const row = Math.max(0, rowOf(found, model.variable.value?.path));
    return [nearest(found.columnPositions, model.shownPosition.value), row];
  });

  const quantity = select(
    scope,
    "Quantity",
    () => model.catalog.value.quantities,
    () => model.quantity.value,
    model.choose,
  );
  const stat = select(
    scope,
    "Statistic",
    () => STATS,
    () => choices.stat.value,
    (value) => {
      choices.stat.value = value as Stat;
    },
  );
  const [note, bar] = [el("span", "sv-muted sv-grow sv-name"), el("div", "sv-bar")];
  scope.effect(() => {
    plot.element.style.height = `${height.value}px`;
    setText(note, data.value ? caveats(data.value).join(", ") : "");
    drawColourBar(bar, data.value && overviewScale(data.value), palette(model.dark.value));
  });

  const exportable = (): Exportable | null => {
    const found = data.value;
    if (!found) return null;
    const until = stepLabel(segments.value, model.state.value.position);
    return {
      title: `${[`${found.stat} of ${found.quantity}`, ...caveats(found)].join(", ")} · up to ${until}`,
      figure: (look) =>
        overviewFigure(look, found, segments.value, 60 + 18 * Math.max(10, found.rowStarts.length)),
      rows: () => overviewRows(found, segments.value),
    };
  };
  const head = el("div", "sv-head", {}, el("h4", "", {}, "Overview"), quantity, stat, note, bar);
  return { element: region("Overview", "sv-overview", head, plot.element), exportable };
}
