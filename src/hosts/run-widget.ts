/** The view inside a Lumino widget: what the output renderer and the panel share. */

import type { ISessionContext } from "@jupyterlab/apputils";
import { Widget } from "@lumino/widgets";
import type { Output } from "../protocol";
import type { View } from "../view";
import { kernelTransport } from "./kernel";

export class RunWidget extends Widget {
  /** Least recently made or used first. */
  private static readonly all = new Set<RunWidget>();
  view: View | null = null;
  protected output: Output | null = null;

  constructor() {
    super();
    RunWidget.all.add(this);
    this.node.addEventListener(
      "focusin",
      () => RunWidget.all.delete(this) && RunWidget.all.add(this),
    );
  }

  /** The one that a command should act on, within a notebook or panel. */
  static latestIn(parent: Widget | null): RunWidget | undefined {
    return [...RunWidget.all].findLast((each) => parent?.node.contains(each.node));
  }

  /** Shows a run. A newer copy of the run on show leaves the user's selection as it is. */
  async showRun(output: Output, session: ISessionContext): Promise<void> {
    // plotly.js is a megabyte, which JupyterLab need not load until a run is shown.
    const { mount } = await import("../view");
    if (this.isDisposed) return;
    try {
      if (this.view && this.output?.run === output.run) {
        this.view.update(output);
      } else {
        this.showText("");
        this.view = mount(
          this.node,
          output,
          output.comm ? kernelTransport(session, output.comm) : null,
        );
      }
      this.output = output;
    } catch (error) {
      this.showText((error as Error).message);
    }
  }

  showText(text: string): void {
    this.view?.dispose();
    [this.view, this.output] = [null, null];
    const paragraph = Object.assign(document.createElement("p"), { textContent: text });
    paragraph.style.cssText = "margin: 1em; color: var(--jp-ui-font-color2)";
    this.node.replaceChildren(...(text ? [paragraph] : []));
  }

  override dispose(): void {
    RunWidget.all.delete(this);
    this.view?.dispose();
    super.dispose();
  }
}
