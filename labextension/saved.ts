import { type ICodeCellModel, isCodeCellModel } from "@jupyterlab/cells";
import type { NotebookPanel } from "@jupyterlab/notebook";
import { KernelMessage } from "@jupyterlab/services";

/**
 * Keeps a notebook's saved verdicts current. JupyterLab applies an output's updates only in the page
 * that ran its cell, so after a reload they would be lost.
 */
export function keepVerdictsCurrent(panel: NotebookPanel): void {
  panel.sessionContext.iopubMessage.connect((_, message) => {
    if (!KernelMessage.isUpdateDisplayDataMsg(message)) return;
    const { data, metadata } = message.content;
    if (typeof metadata.tfinspect !== "string") return;
    const cells: ICodeCellModel[] = [...(panel.model?.cells ?? [])].filter(isCodeCellModel);
    for (const { outputs } of cells) {
      for (let n = 0; n < outputs.length; n++) {
        const output = outputs.get(n);
        const stale = output.data["text/html"] !== data["text/html"];
        if (output.metadata.tfinspect === metadata.tfinspect && stale) {
          outputs.set(n, { output_type: "display_data", data, metadata });
        }
      }
    }
  });
}
