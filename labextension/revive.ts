import { CodeCell } from "@jupyterlab/cells";
import type { NotebookPanel } from "@jupyterlab/notebook";
import { KernelMessage } from "@jupyterlab/services";
import type { Panel, Widget } from "@lumino/widgets";

const WIDGET = "application/vnd.jupyter.widget-view+json";
/** The widget manager gives an output this class when it shows an error in the widget's place. */
const GAVE_UP = "jupyter-widgets";
const SETTLED = 1000;

type Renderer = Widget & { renderModel(output: unknown): Promise<void> };

/**
 * Shows the inline widgets that a reloaded page gave up on. The widget manager waits two seconds
 * for a widget's state, and if that comes at the very end, it says "model not found" for good.
 */
export function reviveWidgets(panel: NotebookPanel): void {
  let timer: number | undefined;
  panel.sessionContext.iopubMessage.connect((_, message) => {
    if (!KernelMessage.isCommMsgMsg(message)) return;
    const { method } = message.content.data;
    if (method !== "update_states" && method !== "update") return;
    timer ??= window.setTimeout(() => {
      timer = undefined;
      if (!panel.isDisposed) renderAgain(panel);
    }, SETTLED);
  });
}

function renderAgain(panel: NotebookPanel): void {
  const kernel = panel.sessionContext.session?.kernel;
  for (const cell of panel.content.widgets) {
    if (!(cell instanceof CodeCell) || cell.isPlaceholder()) continue;
    cell.outputArea.widgets.forEach((row, n) => {
      const renderer = (row as unknown as Partial<Panel>).widgets?.at(-1) as Renderer | undefined;
      if (!renderer?.hasClass(GAVE_UP)) return;
      const output = cell.model.outputs.get(n);
      const id = (output.data[WIDGET] as { model_id?: string } | undefined)?.model_id;
      if (!id?.startsWith("tfinspect-") || !kernel?.hasComm(id)) return;
      renderer.removeClass(GAVE_UP);
      void renderer.renderModel(output);
    });
  }
}
