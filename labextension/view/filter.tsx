import type { Filter as FilterData, Tree } from "../protocol";
import { useInspection } from "./inspection";
import { Failure } from "./status";

export function Filter({ filter: confirmed, tree }: { filter: FilterData; tree: Tree }) {
  const inspection = useInspection();
  const filter = inspection.unconfirmed("filter").at(-1) ?? confirmed;
  const change = (part: Partial<FilterData>) =>
    inspection.act({ ...filter, ...part, type: "filter" });
  const chip = (label: string, pressed: boolean, part: Partial<FilterData>, title?: string) => (
    <button
      key={label}
      class="tfi-chip"
      aria-pressed={pressed}
      title={title}
      onClick={() => change(part)}
    >
      {label}
    </button>
  );
  const { phases } = filter;
  return (
    <div class="tfi-filter">
      <input
        type="search"
        role="searchbox"
        aria-label="Filter nodes"
        aria-invalid={tree.error !== null}
        placeholder="Filter nodes: text or /regex/"
        spellcheck={false}
        value={filter.text}
        onInput={(event) => change({ text: event.currentTarget.value })}
      />
      <div class="tfi-chips">
        {chip("Non-finite only", filter.non_finite, { non_finite: !filter.non_finite })}
        {tree.phases.map(({ phase, label }) =>
          chip(label, phases.includes(phase), {
            phases: phases.includes(phase) ? phases.filter((p) => p !== phase) : [...phases, phase],
          }),
        )}
        {chip(
          "Bookkeeping",
          filter.bookkeeping,
          { bookkeeping: !filter.bookkeeping },
          "Also show constants, shapes and counters",
        )}
      </div>
      {tree.error && <Failure error={tree.error} />}
    </div>
  );
}
