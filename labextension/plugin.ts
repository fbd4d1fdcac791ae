import { ILabShell, ILayoutRestorer, type JupyterFrontEndPlugin } from "@jupyterlab/application";
import { ICommandPalette } from "@jupyterlab/apputils";
import { INotebookTracker } from "@jupyterlab/notebook";
import { lendHosts } from "./host";
import { hostOf, Sidebar } from "./sidebar";

const OPEN = "tfinspect:open";

const plugin: JupyterFrontEndPlugin<void> = {
  id: "tfinspect:plugin",
  description: "Shows where a Keras model's NaN was born.",
  autoStart: true,
  requires: [INotebookTracker],
  optional: [ILabShell, ILayoutRestorer, ICommandPalette],
  activate(
    app,
    notebooks: INotebookTracker,
    shell: ILabShell | null,
    restorer: ILayoutRestorer | null,
    palette: ICommandPalette | null,
  ) {
    lendHosts((commId) => {
      const panel = notebooks.find(
        (each) => !!each.sessionContext.session?.kernel?.hasComm(commId),
      );
      return panel && hostOf(panel);
    });
    if (!shell) return; // Notebook 7 has the inline widget only.

    const sidebar = new Sidebar(notebooks);
    shell.add(sidebar, "right", { rank: 1100 });
    restorer?.add(sidebar, sidebar.id);
    app.commands.addCommand(OPEN, {
      label: "Show Tensor Inspector",
      describedBy: { args: { type: "object", properties: {} } },
      execute: () => shell.activateById(sidebar.id),
    });
    palette?.addItem({ command: OPEN, category: "Tensor Inspector" });
  },
};

export default plugin;
