import { ILabShell, ILayoutRestorer, type JupyterFrontEndPlugin } from "@jupyterlab/application";
import { ICommandPalette, ISessionContextDialogs } from "@jupyterlab/apputils";
import { INotebookTracker } from "@jupyterlab/notebook";
import { addFileViewer } from "./file";
import { lendHosts } from "./host";
import { reviveWidgets } from "./revive";
import { keepVerdictsCurrent } from "./saved";
import { hostOf, Sidebar } from "./sidebar";

const OPEN = "tfinspect:open";

const plugin: JupyterFrontEndPlugin<void> = {
  id: "tfinspect:plugin",
  description: "Shows where a Keras model's NaN was born.",
  autoStart: true,
  requires: [INotebookTracker],
  optional: [ILabShell, ILayoutRestorer, ICommandPalette, ISessionContextDialogs],
  activate(
    app,
    notebooks: INotebookTracker,
    shell: ILabShell | null,
    restorer: ILayoutRestorer | null,
    palette: ICommandPalette | null,
    dialogs: ISessionContextDialogs | null,
  ) {
    lendHosts((commId) => {
      const panel = notebooks.find(
        (each) => !!each.sessionContext.session?.kernel?.hasComm(commId),
      );
      return panel && hostOf(panel);
    });
    for (const attend of [keepVerdictsCurrent, reviveWidgets]) {
      notebooks.forEach(attend);
      notebooks.widgetAdded.connect((_, panel) => attend(panel));
    }
    if (!shell) return; // Notebook 7 has the inline widget only.

    const sidebar = new Sidebar(shell, notebooks, addFileViewer(app, restorer, dialogs));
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
