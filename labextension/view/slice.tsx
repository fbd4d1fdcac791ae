import { useState } from "preact/hooks";
import type { Heatmap, Tensor } from "../protocol";
import type { Slice } from "./values";

interface Props {
  heatmap: Heatmap;
  tensor: Pick<Tensor, "shape" | "non_finite">;
  pending: boolean;
  onSlice: (slice: Slice) => void;
  goTo: (cell: number[]) => void;
}

/** The element that the heatmap is at, and the ways to move it. */
export function SliceControls({ heatmap, tensor, pending, onSlice, goTo }: Props) {
  const { at, axes, cell, rows, columns, whole, partial } = heatmap;
  const [height = 1, width = 1] = [1, 1, ...axes.map((n) => tensor.shape[n])].slice(-2);
  const pan = (label: string, sign: string, down: number, right: number, possible: boolean) => (
    <button
      class="tfi-step"
      aria-label={label}
      title={label}
      aria-disabled={!possible}
      onClick={() =>
        possible && goTo([cell[0] + down * rows.length, cell[1] + right * columns.length])
      }
    >
      {sign}
    </button>
  );
  const pairs = at.flatMap((_, a) => at.map((_, b) => [a, b]).slice(a + 1));
  return (
    <div class="tfi-controls">
      <span class="tfi-element">
        <span class="tfi-muted">{at.length ? "At [" : "Value"}</span>
        {at.map((index, n) => (
          <Index
            key={n}
            axis={n}
            index={index}
            pending={pending}
            length={tensor.shape[n] ?? 1}
            onChange={(to) =>
              onSlice({ axes, whole, at: at.map((old, m) => (m === n ? to : old)) })
            }
          />
        ))}
        {at.length > 0 && <span class="tfi-muted">] =</span>}
        <output aria-label="Value of the element">{heatmap.value}</output>
      </span>
      {tensor.non_finite && at.length > 0 && (
        <button class="tfi-link" onClick={() => onSlice({ axes, at, next_bad: true })}>
          Next bad element
        </button>
      )}
      <span class="tfi-pan">
        {at.length > 2 && (
          <select
            aria-label="Axes shown"
            value={axes.join()}
            onChange={(e) =>
              onSlice({ at, whole, axes: e.currentTarget.value.split(",").map(Number) })
            }
          >
            {pairs.map((pair) => (
              <option key={pair.join()} value={pair.join()}>
                [{at.map((index, n) => (pair.includes(n) ? ":" : index)).join(", ")}]
              </option>
            ))}
          </select>
        )}
        {!whole && rows.length < height && pan("Rows above", "↑", -1, 0, rows[0] !== 0)}
        {!whole && rows.length < height && pan("Rows below", "↓", 1, 0, rows.at(-1) !== height - 1)}
        {!whole &&
          columns.length < width &&
          pan("Columns to the left", "←", 0, -1, columns[0] !== 0)}
        {!whole &&
          columns.length < width &&
          pan("Columns to the right", "→", 0, 1, columns.at(-1) !== width - 1)}
        {partial && heatmap.numeric && (
          <button
            class="tfi-chip"
            aria-pressed={whole}
            onClick={() => onSlice({ axes, at, whole: !whole })}
          >
            Whole slice
          </button>
        )}
      </span>
    </div>
  );
}

interface IndexProps {
  axis: number;
  index: number;
  length: number;
  pending: boolean;
  onChange: (index: number) => void;
}

/**
 * Moves the heatmap at each keystroke, and then shows the index that it really went to. As in
 * Python, -1 is the last. While the text is no index, the style sheet hides the value.
 */
function Index({ axis, index, length, pending, onChange }: IndexProps) {
  const [draft, setDraft] = useState<{ text: string; typed: number }>();
  const valid = draft && Number.isInteger(draft.typed);
  // "-1" may be the start of "-12", so it stays while a further digit could give an index.
  const unfinished =
    draft?.text.startsWith("-") && -10 * draft.typed <= length && index === placeOf(draft.typed);
  if (valid && !pending && !unfinished) setDraft(undefined);

  function placeOf(typed: number) {
    return typed < 0 ? length + typed : typed;
  }
  return (
    <input
      type="number"
      aria-label={`Index on axis ${axis}`}
      aria-invalid={valid === false}
      min={0}
      max={length - 1}
      style={{ "--digits": Math.max(`${length}`.length, draft?.text.length ?? 0) }}
      value={draft?.text ?? index}
      onInput={({ currentTarget: { value, valueAsNumber: typed } }) => {
        setDraft({ text: value, typed });
        if (Number.isInteger(typed)) onChange(placeOf(typed));
      }}
      onKeyDown={({ key }) => key === "Enter" && setDraft(undefined)}
      onBlur={() => setDraft(undefined)}
    />
  );
}
