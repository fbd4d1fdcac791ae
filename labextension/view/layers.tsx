import type { Data } from "plotly.js";
import { useCallback, useMemo, useState } from "preact/hooks";
import type { LayerGrid, LayerHistory, Layers as LayersData, Span, View } from "../protocol";
import { axis, Chart, type Figure, plain, RED, shorten } from "./chart";
import { Choice, useChosenLayer } from "./choice";
import { useAnswer, useSize } from "./hooks";
import { useInspection } from "./inspection";
import { Failure, Waiting } from "./status";
import { Statistics } from "./tensor";

const STATISTICS = {
  std: "Output: std",
  mean: "Output: mean",
  min: "Output: min",
  max: "Output: max",
  zero: "Output: zeros",
  non_finite: "Output: NaN and ∞",
  weight_norm: "Weight norm",
  gradient_norm: "Gradient norm",
  update_ratio: "Update ratio",
};
const MARGIN = { t: 7, r: 12, b: 18 };
// Plotly would measure each label to see whether it overflows, which takes half of a redraw.
const TICKS = { ticks: "", ticklabelstandoff: 3, ticklabeloverflow: "allow" } as const;
// Translucent, so that what is usual fades into the theme's own background.
const LOW = "rgb(230, 130, 10)";
const USUAL = "rgba(140, 150, 160, 0.22)";
const HIGH = "rgb(40, 130, 235)";

/** One statistic for all layers over the steps, and below it the chosen layer's histograms. */
export function Layers({ layers, view }: { layers: LayersData; view: View }) {
  const inspection = useInspection();
  const { run, host } = inspection;
  const chosen = inspection.unconfirmed("layers");
  const statistic = chosen.findLast((each) => each.statistic)?.statistic ?? layers.statistic;
  const { call, calls, revision, unmeasured } = layers;
  // Whoever has just interrupted one replay does not want another to begin by itself.
  const measures = unmeasured > 0 && !view.active && !view.interrupted;
  const measuring = useAnswer(measures ? `${call} ${unmeasured}` : null, async () => {
    await host.client.request("measure", { run });
    inspection.refresh();
  });
  const grid = useAnswer(JSON.stringify([call, statistic, revision]), async () => ({
    call,
    grid: await host.client.request("layer_grid", { run, call, statistic }),
  }));
  const shown = grid.value?.grid;
  const waiting = view.busy
    ? "The recorded steps are measured when the running cells are done."
    : "Measuring the recorded steps… Interrupt the kernel to stop.";
  return (
    <div class="tfi-layers" aria-busy={grid.pending}>
      <div class="tfi-controls">
        <Choice
          label="Statistic"
          value={statistic}
          options={Object.entries(STATISTICS)}
          onChange={(to) => inspection.act({ type: "layers", statistic: to })}
        />
        {calls.length > 1 && (
          <Choice
            label="Call"
            value={`${chosen.findLast((each) => "call" in each)?.call ?? call}`}
            options={calls.map((each) => [`${each.call}`, each.label])}
            onChange={(to) => inspection.act({ type: "layers", call: +to })}
          />
        )}
        {shown && <Scale grid={shown} />}
      </div>
      {measuring.pending && <Waiting label={waiting} />}
      {measuring.error && <Failure error={measuring.error} retry={measuring.retry} />}
      {grid.error && <Failure error={grid.error} retry={grid.retry} />}
      {!grid.value && !grid.error && <Waiting />}
      {grid.value && shown && <Charts grid={shown} call={grid.value.call} layers={layers} />}
      {grid.value && !measuring.pending && !view.compared && (shown?.spans.length ?? 0) < 5 && (
        <p class="tfi-muted">
          {shown ? "Only a few steps have been measured." : "No layer has been measured."} With{" "}
          <code>every=10</code> or <code>%%tfinspect --every 10</code>, every tenth training step
          is.
        </p>
      )}
    </div>
  );
}

function Scale({ grid: { scale, values } }: { grid: LayerGrid }) {
  const hasBad = useMemo(() => unpack(values).some(isBad), [values]);
  const keys = [LOW, USUAL, HIGH].map((colour, n) => ({ colour, text: scale[n] }));
  return (
    <span class="tfi-keys">
      {[...keys, { colour: RED, text: hasBad ? "NaN, ∞" : null }].map(
        ({ colour, text }) =>
          text && (
            <span key={colour} style={{ "--mark": colour }}>
              {text}
            </span>
          ),
      )}
    </span>
  );
}

function Charts({ grid, call, layers }: { grid: LayerGrid; call: number; layers: LayersData }) {
  const { run, host } = useInspection();
  const { paths, names, spans, statistic } = grid;
  const [ref, { width }] = useSize<HTMLDivElement>();
  const { row, lacking, choose } = useChosenLayer(paths, layers.layer, paths[0]);
  const layer = paths[row] ?? "";
  // A step and not a column, since columns merge as training goes on. With none, it is the latest.
  const [picked, setPicked] = useState<{ visit: number; step: number | null }>();
  const step = picked?.visit === layers.visit ? picked.step : layers.step;
  const column = columnOf(spans, step);
  const goTo = (toRow: number, toColumn: number) => {
    choose(toRow);
    const isLast = toColumn >= spans.length - 1;
    setPicked({ visit: layers.visit, step: isLast ? null : (spans[toColumn]?.[0] ?? 0) });
  };
  const onKeyDown = (event: KeyboardEvent) => {
    const moves: Record<string, [number, number]> = {
      ArrowUp: [row - 1, column],
      ArrowDown: [row + 1, column],
      PageUp: [row - 10, column],
      PageDown: [row + 10, column],
      ArrowLeft: [row, column - 1],
      ArrowRight: [row, column + 1],
      Home: [row, 0],
      End: [row, spans.length - 1],
    };
    const move = moves[event.key];
    if (!move || event.ctrlKey || event.metaKey || event.altKey) return;
    event.preventDefault();
    goTo(...move);
  };

  const question = JSON.stringify([call, layer, statistic, spans.length, spans.at(-1)]);
  const history = useAnswer(question, () =>
    host.client.request("layer_history", { run, call, layer, statistic }),
  );
  const { value } = history;
  const cell = value?.cells[columnOf(value.spans, step)];
  const options = useMemo(() => names.map((name, n): [string, string] => [`${n}`, name]), [names]);
  const left = width < 420 ? 72 : 120;
  const rowHeight = Math.max(1, Math.min(20, Math.floor(420 / paths.length)));
  const gridFigure = useCallback(
    (full: number) => drawGrid(grid, rowHeight, left, full),
    [grid, rowHeight, left],
  );
  const historyFigure = useCallback(
    (full: number) => drawHistory(value, left, full),
    [value, left],
  );
  // The cursor lies over the chart, so that moving it redraws nothing.
  const plot = { inset: `${MARGIN.t}px ${MARGIN.r}px ${MARGIN.b}px ${left}px` };
  const across = { left: `${(100 * column) / spans.length}%`, width: `${100 / spans.length}%` };
  return (
    <>
      <div
        ref={ref}
        class="tfi-plot"
        role="application"
        aria-label="Layers by steps. The arrow keys move through them."
        tabIndex={0}
        onKeyDown={onKeyDown}
        onPointerDown={(event) => event.currentTarget.focus({ preventScroll: true })}
      >
        <Chart
          label={`Heatmap of ${statistic.replace("_", " ")} in ${paths.length} layers`}
          height={paths.length * rowHeight + MARGIN.t + MARGIN.b}
          figure={gridFigure}
          onPick={({ x, y }) => goTo(Number(y), Number(x))}
        />
        <div class="tfi-over" style={plot}>
          <div class="tfi-band" style={{ top: `${row * rowHeight}px`, height: `${rowHeight}px` }}>
            <div class="tfi-spot" style={across} />
          </div>
        </div>
      </div>
      <section role="region" aria-label="Layer" aria-busy={history.pending}>
        {lacking && <p class="tfi-muted">"{lacking}" has no statistics in this call.</p>}
        <div class="tfi-controls">
          <Choice
            label="Layer shown"
            value={`${row}`}
            options={options}
            onChange={(to) => choose(+to)}
          />
        </div>
        {history.error && <Failure error={history.error} retry={history.retry} />}
        {value && cell && (
          <div class={value.path === layer ? "" : "tfi-stale"}>
            <div role="status" aria-label={`Statistics of ${value.path}`}>
              <Statistics
                statistics={[
                  { name: "step", value: `${cell.step}`, bad: false },
                  ...cell.statistics,
                ]}
              />
            </div>
            <p class="tfi-muted">
              {value.histograms
                ? `Histogram of its output over time${value.histograms.log ? ", on a log scale" : ""}`
                : "It has no finite output to draw."}
            </p>
            {value.histograms && (
              <div class="tfi-plot">
                <Chart
                  label="Histogram of the layer's output over time"
                  height={140}
                  figure={historyFigure}
                  onPick={({ x }) => goTo(row, Number(x))}
                />
                <div class="tfi-over" style={plot}>
                  <div class="tfi-column" style={across} />
                </div>
              </div>
            )}
          </div>
        )}
      </section>
    </>
  );
}

function columnOf(spans: Span[], step: number | null): number {
  const column = spans.findLastIndex(([first]) => step === null || first <= step);
  return Math.max(0, column);
}

function unpack(packed: string): Float32Array {
  const text = atob(packed);
  const bytes = new Uint8Array(text.length);
  for (let n = 0; n < text.length; n++) bytes[n] = text.charCodeAt(n);
  return new Float32Array(bytes.buffer);
}

function isBad(value: number): boolean {
  return Math.abs(value) === Infinity;
}

function spanText([first, last]: Span): string {
  return first === last ? `step ${first}` : `steps ${first} to ${last}`;
}

function stepAxis(spans: Span[], room: number) {
  const every = Math.ceil(spans.length / Math.max(1, Math.floor(room / 56)));
  const tickvals = [...spans.keys()].filter((n) => n % every === 0);
  return axis({
    range: [-0.5, spans.length - 0.5],
    tickvals,
    ticktext: tickvals.map((n) => `${n ? "" : "step "}${spans[n]?.[0]}`),
    tickangle: 0,
    ...TICKS,
  });
}

function drawGrid(grid: LayerGrid, rowHeight: number, left: number, width: number): Figure {
  const { names, spans } = grid;
  const [values, shades] = [unpack(grid.values), unpack(grid.shades)];
  const cells = <T,>(of: (value: number, shade: number) => T) =>
    names.map((_, r) =>
      spans.map((_, c) => {
        const at = r * spans.length + c;
        return of(values[at] ?? NaN, shades[at] ?? NaN);
      }),
    );
  const steps = spans.map(spanText);
  const gap = rowHeight >= 8 ? 1 : 0;
  const shared = {
    type: "heatmap",
    text: names.map(plain).map((name) => steps.map((span) => `${name}, ${span}`)),
    hoverongaps: false,
    zmin: -1,
    zmax: 1,
    showscale: false,
    xgap: spans.length < 20 ? gap : 0,
    ygap: gap,
  };
  const isFraction = grid.statistic === "zero" || grid.statistic === "non_finite";
  const finite = {
    ...shared,
    z: cells((value, shade) => (Number.isFinite(value) ? shade : null)),
    customdata: cells((value) => value),
    hovertemplate: `%{text}: %{customdata:.3~${isFraction ? "p" : "g"}}<extra></extra>`,
    colorscale: [LOW, USUAL, HIGH].map((colour, n) => [n / 2, colour]),
  };
  const bad = values.some(isBad) && {
    ...shared,
    z: cells((value) => (isBad(value) ? 1 : null)),
    hovertemplate: "%{text}: NaN or ∞<extra></extra>",
    colorscale: [0, 1].map((end) => [end, RED]),
  };
  const every = Math.ceil(13 / rowHeight);
  const tickvals = [...names.keys()].filter((n) => n % every === 0);
  return {
    data: (bad ? [finite, bad] : [finite]) as unknown as Data[], // Plotly's types lack 2-D text.
    layout: {
      margin: { ...MARGIN, l: left },
      xaxis: stepAxis(spans, width - left),
      yaxis: axis({
        range: [names.length - 0.5, -0.5],
        tickvals,
        ticktext: tickvals.map((n) => plain(shorten(names[n] ?? "", Math.floor(left / 6.2)))),
        ...TICKS,
      }),
    },
  };
}

function drawHistory(history: LayerHistory | undefined, left: number, width: number): Figure {
  if (!history?.histograms) return { data: [], layout: {} };
  const { spans, histograms } = history;
  const { edges, fractions } = histograms;
  // The second fullest bin sets a column's scale, so that a ReLU's zeros do not drown the rest.
  const fullest = spans.map((_, c) => {
    const [most = 0, second = 0] = fractions.map((row) => row[c] ?? 0).sort((a, b) => b - a);
    return Math.max(second, most / 20, Number.MIN_VALUE);
  });
  const marked = [0, 1, 2, 3, 4].map((quarter) => (quarter * fractions.length) / 4);
  const trace = {
    type: "heatmap",
    // By the root, so that thin tails show.
    z: fractions.map((row) => row.map((part, c) => Math.sqrt(part / (fullest[c] ?? 1)))),
    customdata: fractions,
    text: fractions.map((_, r) =>
      spans.map((s) => `${edges[r]} to ${edges[r + 1]}, ${spanText(s)}`),
    ),
    hovertemplate: "%{text}: %{customdata:.3~p}<extra></extra>",
    colorscale: ["rgba(40, 130, 235, 0.03)", HIGH].map((colour, end) => [end, colour]),
    zmin: 0,
    zmax: 1,
    showscale: false,
  };
  return {
    data: [trace as unknown as Data],
    layout: {
      margin: { ...MARGIN, l: left },
      xaxis: stepAxis(spans, width - left),
      yaxis: axis({
        range: [-0.5, fractions.length - 0.5],
        tickvals: marked.map((edge) => edge - 0.5),
        ticktext: marked.map((edge) => edges[edge] ?? ""),
        ...TICKS,
      }),
    },
  };
}
