/** The Export menu, and what each plot gives it. */

import { signal } from "@preact/signals-core";
import { type Rows, toCsv } from "../csv";
import type { Figure, Look } from "../figures/common";
import { plain } from "../format";
import Plotly from "../plotly";
import { palette } from "../scales";
import type { Scope } from "../scope";
import type { Model } from "../state";
import { button, dropdown, el, setText } from "./dom";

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
  offer(content, title, format);
}

function offer(content: Blob, title: string, extension: string): void {
  const name = title
    .replaceAll(",", "")
    .replace(/[^\p{L}\p{N}_]+/gu, "-")
    .replace(/^-|-$/g, "");
  const link = el("a", "", {
    href: URL.createObjectURL(content),
    download: `${name.slice(-120)}.${extension}`,
  });
  link.click();
  setTimeout(() => URL.revokeObjectURL(link.href), 60_000);
}

/** The kernel writes the report, since the browser holds only what is on show. */
function wholeView(scope: Scope, { client, state }: Model, close: () => void): HTMLElement {
  const busy = signal(false);
  const html = button("HTML", async () => {
    close();
    busy.value = true;
    const { result } = await client.request("report", {});
    busy.value = false;
    if (result) offer(new Blob([result], { type: "text/html" }), state.value.name, "html");
    else
      client.refusal.value ||= 'The kernel sent no report. Use .export("report.html") in a cell.';
  });
  const note = el("p", "sv-muted");
  const element = el("div", "sv-row", {}, html, note);
  scope.effect(() => {
    const alone = client.usesCopy.value;
    element.hidden = state.value.status === "report";
    html.disabled = alone || busy.value;
    const why = alone ? "This needs the kernel." : "The whole view, offline.";
    setText(note, busy.value ? "Being written…" : why);
  });
  return element;
}

export function exportMenu(scope: Scope, model: Model, selected: () => Exportable | null) {
  const save = (format: Format) => {
    const plot = selected();
    if (!plot) return;
    download(plot, model.state.value.name, format).catch((error: Error) => {
      model.client.error.value = `The export failed: ${error.message}`;
    });
  };
  const what = el("p", "");
  const formats = (["png", "svg", "csv"] as const).map((format) =>
    button(format.toUpperCase(), () => {
      save(format);
      close();
    }),
  );
  const whole = wholeView(scope, model, () => close());
  const hint = el("p", "sv-muted", {}, "To choose another plot, click it, or press E on it.");
  const row = el("div", "sv-row", {}, ...formats);
  const { element, enter, close } = dropdown(scope, "Export", what, row, hint, whole);
  scope.effect(() => {
    setText(what, selected()?.title ?? "There is no plot yet.");
    for (const each of formats) each.disabled = !selected();
  });
  return { element, save, open: enter };
}
