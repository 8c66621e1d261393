/** The JupyterLab extension: output renderer, file viewer, panel and commands. */

import {
  ILayoutRestorer,
  type JupyterFrontEnd,
  type JupyterFrontEndPlugin,
} from "@jupyterlab/application";
import { ICommandPalette, WidgetTracker } from "@jupyterlab/apputils";
import { INotebookTracker, NotebookActions, type NotebookPanel } from "@jupyterlab/notebook";
import { registerFiles } from "./files";
import { Panel } from "./panel";
import { rendererFactory } from "./renderer";
import { RunWidget } from "./run-widget";

// Ahead of the widget renderer, which the same output also suits.
const RANK = -20;

function activate(
  app: JupyterFrontEnd,
  notebooks: INotebookTracker,
  palette: ICommandPalette | null,
  restorer: ILayoutRestorer | null,
) {
  const addRenderer = (notebook: NotebookPanel) =>
    notebook.content.rendermime.addFactory(rendererFactory(notebook.sessionContext), RANK);
  notebooks.forEach(addRenderer);
  notebooks.widgetAdded.connect((_, notebook) => addRenderer(notebook));

  registerFiles(app, restorer);

  const panels = new WidgetTracker<Panel>({ namespace: "slotviz" });
  const currentView = () => RunWidget.latestIn(app.shell.currentWidget)?.view;
  const commands = {
    "open-panel": {
      label: "Open slotviz Panel",
      execute: async () => {
        let panel = panels.find(() => true);
        if (!panel) {
          panel = new Panel(notebooks);
          app.shell.add(panel, "main", { mode: "split-right" });
          await panels.add(panel);
        }
        app.shell.activateById(panel.id);
      },
    },
    "insert-cell": {
      label: "Insert slotviz Cell",
      isEnabled: () => notebooks.currentWidget !== null,
      execute: () => {
        const notebook = notebooks.currentWidget?.content;
        if (!notebook) return;
        NotebookActions.insertBelow(notebook);
        notebook.activeCell?.model.sharedModel.setSource("%load_ext slotviz\n%slotviz");
      },
    },
    "go-live": {
      label: "Follow Training in slotviz",
      isEnabled: () => Boolean(currentView()),
      execute: () => currentView()?.goLive(),
    },
    "export-png": {
      label: "Export slotviz Plot as PNG",
      isEnabled: () => Boolean(currentView()),
      execute: () => currentView()?.save("png"),
    },
  };
  for (const [name, options] of Object.entries(commands)) {
    app.commands.addCommand(`slotviz:${name}`, { ...options, describedBy: { args: {} } });
    palette?.addItem({ command: `slotviz:${name}`, category: "slotviz" });
  }
  void restorer?.restore(panels, { command: "slotviz:open-panel", name: () => "panel" });
}

const plugin: JupyterFrontEndPlugin<void> = {
  id: "slotviz:plugin",
  description: "Shows an optimizer's slots and learning rate, live.",
  autoStart: true,
  requires: [INotebookTracker],
  optional: [ICommandPalette, ILayoutRestorer],
  activate,
};

export default plugin;
