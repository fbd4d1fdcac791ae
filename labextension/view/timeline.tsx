import { useMemo } from "preact/hooks";
import type { Timeline as TimelineData } from "../protocol";
import { axis, BLUE, Chart, type Figure, ORANGE } from "./chart";
import { useInspection } from "./inspection";

export const OVERVIEW_HEIGHT = 78;
const MARGIN = { l: 48, r: 18, t: 6, b: 24 };

interface Props {
  timeline: TimelineData;
  step: number | null;
}

export function StepPicker({ timeline, step }: Props) {
  const inspection = useInspection();
  if (step === null) return null;
  return (
    <select
      aria-label="Recorded step"
      value={inspection.unconfirmed("step").at(-1)?.step ?? step}
      onChange={(event) => inspection.act({ type: "step", step: +event.currentTarget.value })}
    >
      {timeline.steps.map((each) => (
        <option key={each.step} value={each.step}>
          {each.label}
          {each.error ? " ✕" : ""}
          {each.skipped ? " skipped" : ""}
        </option>
      ))}
    </select>
  );
}

/** The loss by step. The recorded steps lie over it as buttons, so the keyboard reaches them. */
export function Timeline({ timeline, step }: Props) {
  const inspection = useInspection();
  const marks = timeline.steps.filter(({ plotted }) => plotted);
  const last = Math.max(1, timeline.length - 1, ...marks.map(({ number }) => number));
  const skips = timeline.skipped.reduce((sum, { count }) => sum + count, 0);
  const { validation, spikes } = timeline;
  const figure = useMemo(
    () => () => draw(timeline, last),
    // eslint-disable-next-line react-hooks/exhaustive-deps -- a curve changes only at its end, or by a skip
    [last, timeline.x.length, timeline.y.at(-1), timeline.call, skips, validation.x.at(-1)],
  );
  const pickNearest = (x: number) => {
    const [nearest] = [...marks].sort((a, b) => Math.abs(a.number - x) - Math.abs(b.number - x));
    if (nearest) inspection.act({ type: "step", step: nearest.step });
  };
  return (
    <div class="tfi-timeline">
      <Chart
        label={`Loss over ${timeline.length} steps${skips ? `, ${skips} of them skipped` : ""}`}
        height={OVERVIEW_HEIGHT}
        figure={figure}
        onPick={({ x }) => pickNearest(Number(x))}
      />
      <div class="tfi-marks" style={{ left: `${MARGIN.l}px`, right: `${MARGIN.r}px` }}>
        <span class="tfi-caption">
          <span>
            {timeline.x.length ? "loss by step" : "steps"}
            {timeline.call && ` of ${timeline.call}`}
          </span>
          {validation.x.length > 0 && (
            <span class="tfi-validation-key" style={{ "--mark": ORANGE }}>
              validation
            </span>
          )}
          {spikes.length > 0 && <span class="tfi-spike-key">spike</span>}
          {skips > 0 && <span class="tfi-skip-key">{skips.toLocaleString("en")} skipped</span>}
        </span>
        {timeline.skipped.map(({ first, last: end, count }) => (
          <span
            key={first}
            class="tfi-skip"
            style={{ left: `${(100 * first) / last}%` }}
            title={
              count > 1 ? `Skipped ${count} of steps ${first} to ${end}` : `Skipped step ${first}`
            }
          />
        ))}
        {spikes.map((number) => (
          <span
            key={number}
            class="tfi-spike"
            role="img"
            style={{ left: `${(100 * number) / last}%` }}
            title={`The loss spiked at step ${number}`}
          />
        ))}
        {marks.map((mark) => (
          <button
            key={mark.step}
            class={`tfi-mark ${mark.error ? "tfi-mark-error" : ""}`}
            style={{ left: `${(100 * mark.number) / last}%` }}
            title={mark.label}
            aria-label={`Show ${mark.label}${mark.error ? ", which has an error" : ""}${mark.skipped ? " and was skipped" : ""}`}
            aria-pressed={mark.step === step}
            onClick={() => inspection.act({ type: "step", step: mark.step })}
          />
        ))}
      </div>
    </div>
  );
}

function draw({ x, y, log, validation }: TimelineData, last: number): Figure {
  return {
    data: [
      {
        type: "scatter",
        mode: x.length < 40 ? "lines+markers" : "lines",
        x,
        y,
        cliponaxis: false,
        marker: { size: 3 },
        line: { color: BLUE, width: 1.5 },
        hovertemplate: "step %{x}: loss %{y:.4~g}<extra></extra>",
      },
      {
        type: "scatter",
        mode: validation.x.length < 40 ? "lines+markers" : "lines",
        ...validation,
        cliponaxis: false,
        marker: { size: 5, symbol: "square" },
        line: { color: ORANGE, width: 1.5, dash: "dot" },
        hovertemplate: "after step %{x}: validation loss %{y:.4~g}<extra></extra>",
      },
    ],
    layout: {
      margin: MARGIN,
      hovermode: "closest",
      hoverdistance: -1,
      xaxis: axis({ range: [0, last], tickvals: [0, last], tickformat: "d", ticklabelstandoff: 9 }),
      yaxis: axis({
        ...magnitudes([...y, ...validation.y], log),
        visible: y.some((value) => value !== null),
        ticklabelstandoff: 7,
      }),
    },
  };
}

/** An axis with two labels, the least and the greatest value: there is no room for more. */
export function magnitudes(values: (number | null)[], log: boolean) {
  const shown = values.filter((value): value is number => value !== null && (!log || value > 0));
  const tickvals = shown.length ? [...new Set([Math.min(...shown), Math.max(...shown)])] : [];
  const apart = (digits: number) =>
    new Set(tickvals.map((v) => brief(v, digits))).size === tickvals.length;
  const digits = [2, 3, 4].find(apart) ?? 5;
  return {
    type: log ? ("log" as const) : ("linear" as const),
    tickvals,
    ticktext: tickvals.map((value) => brief(value, digits)),
  };
}

export function brief(value: number, digits = 2): string {
  const size = Math.abs(value);
  const text =
    size && (size >= 1e5 || size < 1e-3)
      ? value.toExponential(digits - 2).replace("+", "")
      : `${size >= 10 ** digits ? Math.round(value) : +value.toPrecision(digits)}`;
  return text.replaceAll("-", "−");
}
