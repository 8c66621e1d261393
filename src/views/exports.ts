/** The Export menu, and what each plot gives it. */

import { type Rows, toCsv } from "../csv";
import type { Figure, Look } from "../figures/common";
import { plain } from "../format";
import Plotly from "../plotly";
import { palette } from "../scales";
import type { Scope } from "../scope";
import type { Model } from "../state";
import { button, el, onKeys, setText } from "./dom";

export interface Exportable {
  /** What the plot shows, and at which step. */
  title: string;
  figure(look: Look): Figure;
  rows(): Rows | Promise<Rows>;
}
export type Format = "png" | "svg" | "csv";

export async function download(plot: Exportable, runName: string, format: Format): Promise<void> {
  const title = `${runName} · ${plot.title}`;
  let content: Blob;
  if (format === "csv") {
    content = new Blob([toCsv(await plot.rows())], { type: "text/csv" });
  } else {
    const look = { colours: palette(false), width: 900, forFile: true };
    const { data, layout } = plot.figure(look);
    const heading = { text: plain(title), font: { size: 15, color: look.colours.text } };
    const framed = { ...layout, title: heading, margin: { l: 80, r: 40, t: 60, b: 60 } };
    const size = { width: look.width, height: (layout.height ?? 400) + 100 };
    const figure = { data, layout: framed, config: { typesetMath: false } };
    const url = await Plotly.toImage(figure, { format, ...size, scale: format === "png" ? 2 : 1 });
    const encoded = url.slice(url.indexOf(",") + 1);
    const bytes =
      format === "png"
        ? Uint8Array.from(atob(encoded), (c) => c.charCodeAt(0))
        : decodeURIComponent(encoded);
    content = new Blob([bytes], { type: format === "png" ? "image/png" : "image/svg+xml" });
  }
  const name = title
    .replaceAll(",", "")
    .replace(/[^\p{L}\p{N}_]+/gu, "-")
    .replace(/^-|-$/g, "");
  const link = el("a", "", {
    href: URL.createObjectURL(content),
    download: `${name.slice(-120)}.${format}`,
  });
  link.click();
  setTimeout(() => URL.revokeObjectURL(link.href), 60_000);
}

export function exportMenu(scope: Scope, model: Model, selected: () => Exportable | null) {
  const save = (format: Format) => {
    const plot = selected();
    if (!plot) return;
    download(plot, model.state.value.name, format).catch((error: Error) => {
      model.client.error.value = `The export failed: ${error.message}`;
    });
  };
  const what = el("p", "sv-menu-what");
  const formats = (["png", "svg", "csv"] as const).map((format) =>
    button(format.toUpperCase(), () => {
      save(format);
      close();
    }),
  );
  const hint = el("p", "sv-muted", {}, "Click another plot to choose it.");
  const menu = el(
    "div",
    "sv-menu",
    { hidden: "" },
    what,
    el("div", "sv-row", {}, ...formats),
    hint,
  );
  const open = (yes: boolean) => {
    menu.hidden = !yes;
    opener.setAttribute("aria-expanded", String(yes));
  };
  const close = () => {
    open(false);
    opener.focus();
  };
  const opener = button("Export", () => open(Boolean(menu.hidden)), { "aria-expanded": "false" });
  opener.classList.add("sv-dropdown");
  const element = el("div", "sv-export", {}, opener, menu);
  onKeys(element, { Escape: close });
  for (const type of ["pointerdown", "focusin"]) {
    scope.listen(window, type, ({ target }) => element.contains(target as Node) || open(false));
  }
  scope.effect(() => {
    setText(what, selected()?.title ?? "There is no plot yet.");
    for (const each of formats) each.disabled = !selected();
  });
  return { element, save };
}
