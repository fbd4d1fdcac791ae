import { useLayoutEffect, useRef, useState } from "preact/hooks";
import type { Filter, Row as RowData, Tree as TreeData } from "../protocol";
import { useSize } from "./hooks";
import { useInspection } from "./inspection";
import { actionOf, TypeAhead } from "./keys";
import { Row, ROW_HEIGHT } from "./row";

/** Rows drawn beyond each edge, and rows that should be at hand beyond those. */
const OVERSCAN = 6;
const RESERVE = 14;

/** Only the rows in sight are in the page, and only those near them are in the browser. */
export function Tree({ tree, jumps, filter }: { tree: TreeData; jumps: number; filter: Filter }) {
  const inspection = useInspection();
  const [scroller, size] = useSize<HTMLDivElement>();
  const [scrollTop, setScrollTop] = useState(0);
  const [typeAhead] = useState(() => new TypeAhead());
  const focused = useRef(false);
  /** Whether a key, and not the pointer, last moved the cursor. */
  const typed = useRef(false);
  const { total, start } = tree;

  const rowAt = (index: number): RowData | undefined =>
    tree.rows[index - start] ??
    (index === tree.cursor ? (tree.cursor_row ?? undefined) : undefined);
  const page = Math.ceil(size.height / ROW_HEIGHT);
  const first = Math.max(0, Math.min(Math.floor(scrollTop / ROW_HEIGHT), total - page));
  const moving = inspection.unconfirmed("move").at(-1)?.to;
  const clicked = inspection.unconfirmed("row").findLast(({ choose }) => choose !== false)?.key;
  const clickedAt = tree.rows.findIndex(({ key }) => key === clicked);
  const wanted =
    typeof moving === "number" ? moving : clickedAt >= 0 ? start + clickedAt : tree.cursor;
  const cursor = wanted !== null && rowAt(wanted) ? wanted : (tree.cursor ?? first);

  useLayoutEffect(() => {
    const element = scroller.current;
    if (!element || !size.height) return;
    const top = (tree.cursor === null ? 0 : cursor) * ROW_HEIGHT;
    const above = scrollTop - top;
    // After a jump, what follows the row matters too.
    const below = top + ROW_HEIGHT * (focused.current ? 1 : 3) - scrollTop - size.height;
    const near = focused.current && Math.max(above, below) <= 2 * ROW_HEIGHT;
    const middle = Math.round((top - size.height / 2) / ROW_HEIGHT) * ROW_HEIGHT;
    if (above > 0) element.scrollTop = near ? top : middle;
    else if (below > 0) element.scrollTop = near ? scrollTop + below : middle;
    setScrollTop(element.scrollTop);
    // eslint-disable-next-line react-hooks/exhaustive-deps -- the user may scroll away in between
  }, [jumps, moving, size.height > 0]);

  useLayoutEffect(() => {
    // A notebook that takes the output out of the page and back loses the scroll position.
    if (scroller.current?.scrollTop === 0) scroller.current.scrollTop = scrollTop;
    // eslint-disable-next-line react-hooks/exhaustive-deps -- only when it is measured anew
  }, [size]);

  useLayoutEffect(() => {
    const top = Math.floor((scroller.current?.scrollTop ?? 0) / ROW_HEIGHT);
    const from = Math.max(0, top - RESERVE);
    const to = Math.min(total, top + page + RESERVE);
    const lacking = from < start || to > start + tree.rows.length;
    if (size.height && lacking && to - from <= tree.rows.length) {
      inspection.scrollTo(top + Math.floor(page / 2));
    }
  }, [inspection, scroller, first, page, size.height, start, total, tree.rows.length]);

  useLayoutEffect(() => {
    const row = scroller.current?.querySelector<HTMLElement>('[tabindex="0"]');
    if (focused.current && document.activeElement?.role !== "switch") {
      row?.focus({ preventScroll: true });
    }
  });

  useLayoutEffect(() => {
    // The tree itself may reach beyond the window.
    if (focused.current && typed.current) {
      scroller.current?.querySelector('[tabindex="0"]')?.scrollIntoView({ block: "nearest" });
    }
  }, [scroller, cursor]);

  const onKeyDown = (event: KeyboardEvent) => {
    const onSwitch =
      (event.target as Element).role === "switch" && [" ", "Enter"].includes(event.key);
    if (event.ctrlKey || event.metaKey || event.altKey || onSwitch) return;
    const index = wanted ?? cursor;
    const known = rowAt(index);
    const row = known && { ...known, ignored: inspection.isIgnored(known) };
    const action = actionOf(event.key, { index, row, total, page }) ?? typeAhead.add(event);
    if (!action) return;
    event.preventDefault();
    event.stopPropagation();
    (event.target as HTMLElement).closest<HTMLElement>('[role="treeitem"]')?.focus();
    typed.current = true;
    inspection.act(action);
  };

  const shown = new Set([cursor]);
  for (let index = first - OVERSCAN; index < first + page + OVERSCAN; index++) shown.add(index);
  const searching = filter.text.trim() !== "" || filter.non_finite;
  return (
    <div class="tfi-nodes">
      <div class="tfi-columns">
        <span role="status">{searching ? matchCount(tree) : "Node"}</span>
        <span>Ignore</span>
      </div>
      <div
        ref={scroller}
        class="tfi-scroller"
        onScroll={(e) => setScrollTop(e.currentTarget.scrollTop)}
      >
        <div
          role="tree"
          aria-label="Nodes"
          style={{ height: `${Math.max(1, total * ROW_HEIGHT)}px` }}
          onKeyDown={onKeyDown}
          onPointerDown={() => (typed.current = false)}
          onFocusIn={() => (focused.current = true)}
          // A row that leaves the page takes the focus with it, and that does not count as leaving.
          onFocusOut={({ target }) =>
            queueMicrotask(() => {
              if ((target as Element).isConnected) {
                focused.current = !!scroller.current?.contains(document.activeElement);
              }
            })
          }
        >
          {[...shown]
            .sort((a, b) => a - b)
            .map((index) => {
              const row = rowAt(index);
              return (
                row && <Row key={row.key} row={row} index={index} current={index === cursor} />
              );
            })}
        </div>
        {total === 0 && <p class="tfi-note">No node matches the filter.</p>}
      </div>
    </div>
  );
}

function matchCount({ matches, hidden }: TreeData): string {
  const count = `${matches.toLocaleString("en")} match${matches === 1 ? "" : "es"}`;
  return hidden ? `${count}, and ${hidden.toLocaleString("en")} in bookkeeping` : count;
}
