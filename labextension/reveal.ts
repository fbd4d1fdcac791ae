import type { NotebookPanel } from "@jupyterlab/notebook";
import type { Source } from "./protocol";

/** Selects a source line in its cell. A cell that has run again is recognised by the line's text. */
export async function reveal(panel: NotebookPanel, source: Source): Promise<boolean> {
  const notebook = panel.content;
  const cells = notebook.widgets
    .filter((cell) => cell.model.type === "code")
    .map((cell) => {
      const shared = cell.model.sharedModel;
      const lines = shared.getSource().split("\n");
      const fits = (line?: string) => line?.trim() === source.text.trim();
      return {
        cell,
        lines,
        counted: "execution_count" in shared && shared.execution_count === source.cell,
        line: fits(lines[source.line - 1]) ? source.line - 1 : lines.findIndex(fits),
      };
    });
  const found =
    cells.find(({ counted, line }) => counted && line >= 0) ??
    cells.find(({ line }) => line >= 0) ??
    cells.find(({ counted }) => counted);
  if (!found) return false;

  const { cell, lines } = found;
  const line = found.line >= 0 ? found.line : Math.min(source.line, lines.length) - 1;
  notebook.deselectAll();
  notebook.activeCellIndex = notebook.widgets.indexOf(cell);
  cell.inputHidden = false;
  await notebook.scrollToCell(cell);
  await cell.ready;
  notebook.mode = "edit";
  const text = lines[line] ?? "";
  const start = { line, column: text.length - text.trimStart().length };
  cell.editor?.focus();
  cell.editor?.setSelection({ start, end: { line, column: text.length } });
  cell.editor?.revealPosition(start);
  return true;
}
