import type { Row as RowData } from "../protocol";
import { useInspection } from "./inspection";
import { activate, flip } from "./keys";
import { Badges } from "./status";

export const ROW_HEIGHT = 25;

export function Row({ row, index, current }: { row: RowData; index: number; current: boolean }) {
  const inspection = useInspection();
  const ignored = inspection.isIgnored(row);
  const marks = [
    row.origin && "tfi-origin",
    row.carrier && "tfi-carrier",
    row.trail && "tfi-trail",
    ignored && "tfi-ignored",
  ];
  const { key, open } = row;
  return (
    <div
      role="treeitem"
      class={`tfi-row tfi-${row.kind} ${marks.filter(Boolean).join(" ")}`}
      style={{
        top: `${index * ROW_HEIGHT}px`,
        height: `${ROW_HEIGHT}px`,
        "--level": row.level - 1,
      }}
      tabIndex={current ? 0 : -1}
      title={[row.name, row.detail].filter(Boolean).join("\n")}
      aria-level={row.level}
      aria-posinset={row.position}
      aria-setsize={row.siblings}
      aria-expanded={open ?? undefined}
      aria-selected={current}
      aria-current={row.origin && row.kind === "op" ? "true" : undefined}
      // A click on a folded loop selects it. Its caret unfolds it.
      onClick={() => inspection.act(row.kind === "op" ? { type: "row", key } : activate(row))}
    >
      <span
        class={open === null ? "tfi-leaf" : "tfi-caret"}
        aria-hidden="true"
        onClick={(event) => {
          if (open === null) return;
          event.stopPropagation();
          inspection.act({ type: "row", key, open: !open, choose: false });
        }}
      />
      <span class="tfi-label">{row.label}</span> <span class="tfi-detail">{row.detail}</span>{" "}
      {row.origin && (
        <span class="tfi-badge tfi-origin-badge">
          <span aria-hidden="true">◉ </span>origin
        </span>
      )}
      {row.trail && !row.origin && !open && (
        <span class="tfi-badge tfi-trail-badge" title="The unfit value came this way to the origin">
          <span aria-hidden="true">{row.trail === "source" ? "◆" : "◇"} </span>
          {row.trail}
        </span>
      )}
      {row.carrier && !row.origin && <span class="tfi-unseen">on the way to the harm</span>}
      <Badges badges={row.badges} ignored={ignored} />
      {row.kind === "layer" ? (
        <button
          role="switch"
          class="tfi-switch"
          tabIndex={-1}
          aria-checked={ignored}
          aria-label={`Ignore ${row.label}`}
          title={`Treat the infinities of ${row.name} as intended (Space)`}
          onClick={(event) => {
            event.stopPropagation();
            inspection.act(flip({ ...row, ignored }, false));
          }}
        />
      ) : (
        <span class="tfi-no-switch" />
      )}
    </div>
  );
}
