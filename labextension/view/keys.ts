import type { Action, Row } from "../protocol";

const TYPING_PAUSE = 700;

export interface Place {
  index: number;
  /** Missing while the rows there are on their way. */
  row?: Row;
  total: number;
  page: number;
}

/** The keys of the ARIA tree pattern, and Space for a layer's switch. */
export function actionOf(key: string, { index, row, total, page }: Place): Action | undefined {
  const move = (to: number): Action => ({ type: "move", to: Math.max(0, Math.min(to, total - 1)) });
  const moves: Record<string, number | undefined> = {
    ArrowDown: index + 1,
    ArrowUp: index - 1,
    PageDown: index + page,
    PageUp: index - page,
    Home: 0,
    End: total - 1,
  };
  const target = moves[key];
  if (target !== undefined) return move(target);
  if (!row) return undefined;
  switch (key) {
    case "ArrowRight":
      return row.open === false
        ? { type: "row", key: row.key, open: true }
        : move(index + +!!row.open);
    case "ArrowLeft":
      return row.open
        ? { type: "row", key: row.key, open: false }
        : { type: "parent", key: row.key };
    case " ":
      return row.kind === "layer" ? flip(row, true) : activate(row);
    case "Enter":
      return activate(row);
  }
  return undefined;
}

export function activate(row: Row): Action {
  return { type: "row", key: row.key, open: row.open === null ? undefined : !row.open };
}

/** With `stay`, the cursor stays on the row even if the origin moves. */
export function flip(row: Row, stay: boolean): Action {
  return { type: "ignore", layer: row.name ?? "", ignored: !row.ignored, stay };
}

/** Collects letters typed in quick succession, to go to the row that starts with them. */
export class TypeAhead {
  private text = "";
  private time = 0;

  add({ key, timeStamp }: KeyboardEvent): Action | undefined {
    if (key.length !== 1) return undefined;
    this.text = timeStamp - this.time < TYPING_PAUSE && this.text !== key ? this.text + key : key;
    this.time = timeStamp;
    return { type: "move", to: this.text };
  }
}
