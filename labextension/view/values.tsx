import { useEffect, useRef, useState } from "preact/hooks";
import type { HeatmapWindow, Histogram as HistogramData, Tensor } from "../protocol";
import { Heatmap } from "./heatmap";
import { Histogram } from "./histogram";
import { useAnswer, useSize } from "./hooks";
import { useInspection } from "./inspection";
import { Failure, Waiting } from "./status";

export type Slice = Omit<HeatmapWindow, "columns">;

interface Props {
  tensor: Tensor;
  step: number;
  /** A value that cannot be recomputed during a call is asked for again after it. */
  active: boolean;
  busy: boolean;
}

/** The parts of the tensor pane that need the value itself, which may have to be recomputed. */
export function Values({ tensor, step, active, busy }: Props) {
  const { host, run } = useInspection();
  const [ref, { width }] = useSize<HTMLDivElement>();
  const [chosen, setChosen] = useState<{ visit: string; slice: Slice; count: number }>();
  const binned = useRef<{ of: string; histogram: HistogramData | null }>(undefined);

  const of = `${step} ${tensor.dump}`;
  // A tensor that is selected again, or whose link is clicked again, opens as it did at first.
  const visit = `${of} ${tensor.visit}`;
  useEffect(() => setChosen((last) => (last?.visit === visit ? last : undefined)), [visit]);
  const cell = /complex|string/.test(tensor.type) ? 110 : 56;
  const window = {
    columns: Math.floor((width - 30) / cell),
    ...(chosen?.visit === visit ? chosen.slice : { at: tensor.element ?? undefined }),
  };
  const question = JSON.stringify([of, window, chosen?.visit === visit && chosen.count, active]);
  const ask = async (method: "values" | "recompute") => {
    const bins = binned.current?.of !== of;
    const values = await host.client.request(method, {
      run,
      step,
      dump: tensor.dump,
      bins,
      window,
    });
    if (!values) return null;
    if (bins) binned.current = { of, histogram: values.histogram };
    return { of, tensor, histogram: binned.current?.histogram, heatmap: values.heatmap };
  };
  const kept = useAnswer(width ? question : null, () => ask("values"));
  // A question of its own: it waits for running cells, and kept values must not wait with it.
  const lacking = kept.value === null && !kept.pending;
  const recomputed = useAnswer(lacking ? question : null, () => ask("recompute"));

  const answer = lacking ? recomputed : kept;
  const value = kept.value === null ? recomputed.value : kept.value;
  const recomputing = busy
    ? "This value is recomputed when the running cells are done."
    : "Recomputing the value… Interrupt the kernel to stop.";
  const onSlice = (slice: Slice) => setChosen({ visit, slice, count: (chosen?.count ?? 0) + 1 });
  return (
    <div
      ref={ref}
      class={`tfi-values ${value && value.of !== of ? "tfi-stale" : ""}`}
      aria-busy={answer.pending}
    >
      {answer.pending && (
        <div class="tfi-corner">
          <Waiting label={lacking ? recomputing : "Fetching the value…"} />
        </div>
      )}
      {answer.error && !answer.pending && <Failure error={answer.error} retry={answer.retry} />}
      {value?.heatmap === null && <p class="tfi-muted">This tensor is empty.</p>}
      {value?.heatmap && (
        <>
          {value.histogram && <Histogram histogram={value.histogram} />}
          <Heatmap
            heatmap={value.heatmap}
            tensor={value.tensor}
            pending={answer.pending}
            onSlice={onSlice}
          />
        </>
      )}
    </div>
  );
}
