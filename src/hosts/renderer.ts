import type { ISessionContext } from "@jupyterlab/apputils";
import type { IRenderMime } from "@jupyterlab/rendermime";
import { MIME_TYPE, type Output } from "../protocol";
import { bundleIn } from "./kernel";
import { RunWidget } from "./run-widget";

class Renderer extends RunWidget implements IRenderMime.IRenderer {
  private model: IRenderMime.IMimeModel | null = null;

  constructor(private readonly session: ISessionContext) {
    super();
    this.addClass("jp-slotviz-output");
    // After a page reload JupyterLab no longer knows which output a display update is for.
    session.iopubMessage.connect((_, message) => {
      const bundle = bundleIn(message);
      if (!bundle || bundle.output.run !== this.output?.run) return;
      setTimeout(() => {
        const stored = this.model?.data[MIME_TYPE] as unknown as Output | undefined;
        const isBehind = stored && stored.updated < bundle.output.updated;
        if (isBehind && !this.isDisposed) this.model?.setData({ data: bundle.data });
      });
    }, this);
  }

  renderModel(model: IRenderMime.IMimeModel): Promise<void> {
    this.model = model;
    return this.showRun(model.data[MIME_TYPE] as unknown as Output, this.session);
  }
}

export function rendererFactory(session: ISessionContext): IRenderMime.IRendererFactory {
  // Safe for untrusted notebooks: an output holds only numbers, and text that stays text.
  return { safe: true, mimeTypes: [MIME_TYPE], createRenderer: () => new Renderer(session) };
}
