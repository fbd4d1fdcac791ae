import type { NotebookPanel } from "@jupyterlab/notebook";
import type { Applied } from "./host";
import type { Edit } from "./protocol";
import { only, select } from "./reveal";

/**
 * Writes an edit into its cell as one step of the editor's history, and selects it there. It runs
 * nothing. The edit was tried on the cell as it ran, so a cell with any other text is left alone.
 */
export async function apply(panel: NotebookPanel, edit: Edit): Promise<Applied> {
  if (!edit.cell) return "missing";
  const { id, count, source, first } = edit.cell;
  const lines = source.split("\n");
  const start = lines.slice(0, first).reduce((sum, line) => sum + line.length + 1, 0);
  const end = start + edit.before.length;
  const edited = source.slice(0, start) + edit.after + source.slice(end);

  const cells = panel.content.widgets
    .filter((cell) => cell.model.type === "code")
    .map((cell) => {
      const shared = cell.model.sharedModel;
      const ran = "execution_count" in shared && shared.execution_count === count;
      // IPython's history drops the line ends that follow a cell's code.
      return { cell, shared, ran, text: shared.getSource().replace(/\n+$/, "") };
    });
  // A cell that ran before tfinspect was loaded has no id, and counts outlast a restart.
  const own = cells.filter(({ cell, ran }) => (id ? cell.model.id === id : ran));
  const known = (each: { text: string }) => each.text === source || each.text === edited;
  const found = only(own) ?? (id ? undefined : only((own.length ? own : cells).filter(known)));
  if (!found) return "missing";
  const { cell, shared, text } = found;
  if (text === edited) return "already";
  if (text !== source) return "changed";
  if (cell.readOnly || panel.model?.readOnly) return "locked";

  // The history would otherwise join the edit with typing just before or after it.
  const { undoManager } = shared as { undoManager?: { stopCapturing(): void } | null };
  undoManager?.stopCapturing();
  shared.updateSource(start, end, edit.after);
  undoManager?.stopCapturing();
  await select(panel.content, cell, first, edit.after.split("\n"));
  return "applied";
}
