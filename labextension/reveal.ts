import type { Cell } from "@jupyterlab/cells";
import type { Notebook, NotebookPanel } from "@jupyterlab/notebook";
import type { Source } from "./protocol";

/** Selects a source line in its cell. False if it is not certain which line that is now. */
export async function reveal(panel: NotebookPanel, source: Source): Promise<boolean> {
  const notebook = panel.content;
  const found = find(notebook, source);
  if (!found) return false;

  const { cell, lines, line } = found;
  await select(notebook, cell, line, lines.slice(line, line + 1));
  return true;
}

/** Goes to a cell, and selects these lines of it, of which the first has the index `line`. */
export async function select(notebook: Notebook, cell: Cell, line: number, lines: string[]) {
  notebook.deselectAll();
  notebook.activeCellIndex = notebook.widgets.indexOf(cell);
  cell.inputHidden = false;
  await notebook.scrollToCell(cell);
  await cell.ready;
  notebook.mode = "edit";
  const text = lines[0] ?? "";
  const start = { line, column: text.length - text.trimStart().length };
  const end = { line: line + lines.length - 1, column: lines.at(-1)?.length ?? 0 };
  cell.editor?.focus();
  cell.editor?.setSelection({ start, end });
  cell.editor?.revealPosition(start);
}

function find(notebook: Notebook, source: Source) {
  const cells = notebook.widgets
    .filter((cell) => cell.model.type === "code")
    .map((cell) => {
      const shared = cell.model.sharedModel;
      const lines = shared.getSource().split("\n");
      const fitting = [...lines.keys()].filter((n) => lines[n]?.trim() === source.text.trim());
      const unmoved = fitting.includes(source.line - 1);
      const count = "execution_count" in shared ? shared.execution_count : null;
      const line = unmoved ? source.line - 1 : (only(fitting) ?? -1);
      return { cell, lines, line, unmoved, count };
    });
  const unmoved = cells.filter((each) => each.unmoved);
  if (!source.ran_here) return only(unmoved);

  // Cells keep their counts from before a restart, so a count can be in two places.
  const own = cells.filter(({ cell, count }) =>
    source.cell_id ? cell.model.id === source.cell_id : count === source.cell,
  );
  if (!own.length && !source.cell_id) return only(unmoved);
  return only(own.filter(({ line }) => line >= 0));
}

export function only<T>(items: T[]): T | undefined {
  return items.length === 1 ? items[0] : undefined;
}
