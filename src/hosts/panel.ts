import type { INotebookTracker, NotebookPanel } from "@jupyterlab/notebook";
import type { KernelMessage } from "@jupyterlab/services";
import { MIME_TYPE, type Output } from "../protocol";
import { bundleIn } from "./kernel";
import { RunWidget } from "./run-widget";

/** A dockable view of the newest run in the active notebook. */
export class Panel extends RunWidget {
  private notebook: NotebookPanel | null = null;

  constructor(tracker: INotebookTracker) {
    super();
    this.id = "slotviz-panel";
    this.title.label = "slotviz";
    this.title.closable = true;
    this.node.tabIndex = -1;
    this.node.style.cssText = "overflow: auto; background: var(--jp-layout-color0)";
    tracker.currentChanged.connect((_, notebook) => void this.follow(notebook), this);
    void this.follow(tracker.currentWidget);
  }

  protected override onActivateRequest(): void {
    this.node.focus();
  }

  protected override onCloseRequest(): void {
    this.dispose();
  }

  private async follow(notebook: NotebookPanel | null): Promise<void> {
    this.notebook?.sessionContext.iopubMessage.disconnect(this.onMessage, this);
    this.notebook = notebook;
    notebook?.sessionContext.iopubMessage.connect(this.onMessage, this);
    await notebook?.context.ready;
    if (this.notebook !== notebook || this.isDisposed) return;
    const name = notebook?.context.path.split("/").pop();
    this.title.label = name ? `slotviz: ${name}` : "slotviz";
    const output = notebook && newestOutput(notebook);
    if (output) await this.showRun(output, notebook.sessionContext);
    else if (name)
      this.showText(`${name} shows no run yet. Run %load_ext slotviz and %slotviz in it.`);
    else this.showText("Open a notebook to see its run here.");
  }

  private onMessage(_: unknown, message: KernelMessage.IMessage): void {
    const output = bundleIn(message)?.output;
    if (output && this.notebook && output.created >= (this.output?.created ?? 0)) {
      void this.showRun(output, this.notebook.sessionContext);
    }
  }
}

function newestOutput(notebook: NotebookPanel): Output | undefined {
  const stored = notebook.content.widgets.flatMap((cell) => {
    const model = cell.model as {
      outputs?: { length: number; get(index: number): { data: object } };
    };
    const bundles = Array.from(
      { length: model.outputs?.length ?? 0 },
      (_, index) => model.outputs?.get(index).data,
    );
    return bundles.flatMap((data) =>
      data && MIME_TYPE in data ? [data[MIME_TYPE] as Output] : [],
    );
  });
  return stored.sort((a, b) => a.created - b.created).at(-1);
}
