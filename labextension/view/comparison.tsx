import type { Data } from "plotly.js";
import { useCallback, useState } from "preact/hooks";
import type { Differences, Layers } from "../protocol";
import { axis, BLUE, Chart, type Figure, layerAxis, ORANGE, plain, RED } from "./chart";
import { Choice, useChosenLayer } from "./choice";
import { Heatmap } from "./heatmap";
import { Histogram } from "./histogram";
import { useAnswer, useSize } from "./hooks";
import { useInspection } from "./inspection";
import { Failure, Waiting } from "./status";
import { Statistics } from "./tensor";
import { brief } from "./timeline";
import type { Slice } from "./values";

const MARGIN = { l: 48, r: 12, t: 6, b: 18 };
const GREY = "#8c96a0";

/** A run of `tfinspect.compare`: the difference by layer, and the chosen layer on both sides. */
export function Comparison({ layers }: { layers: Layers | null }) {
  const { run, host } = useInspection();
  const { value, error, retry } = useAnswer(run, () => host.client.request("differences", { run }));
  if (error) return <Failure error={error} retry={retry} />;
  if (!value) return <Waiting />;
  if (!value.layers.length) return <p class="tfi-note">No layer has a counterpart.</p>;
  return <ByLayer differences={value} chosen={layers?.layer ?? null} />;
}

function ByLayer({ differences, chosen }: { differences: Differences; chosen: string | null }) {
  const { layers, first, blamed } = differences;
  const paths = layers.map(({ path }) => path);
  const { row, lacking, choose } = useChosenLayer(paths, chosen, first);
  const figure = useCallback((width: number) => draw(differences, width), [differences]);
  const onKeyDown = (event: KeyboardEvent) => {
    const moves = { ArrowLeft: row - 1, ArrowRight: row + 1, Home: 0, End: layers.length - 1 };
    if (!(event.key in moves) || event.ctrlKey || event.metaKey || event.altKey) return;
    event.preventDefault();
    choose(moves[event.key as keyof typeof moves]);
  };
  const layer = layers[row];
  if (!layer) return null;
  const isInfinite = layers.some(({ whole, own }) => whole.size === null || own.size === null);
  return (
    <div class="tfi-layers">
      <div class="tfi-controls">
        <span class="tfi-muted">Difference by layer, relative to its output</span>
        <span class="tfi-keys">
          <span style={{ "--mark": BLUE }}>passed on</span>
          <span class="tfi-striped" style={{ "--mark": ORANGE }}>
            the layer's own
          </span>
          {isInfinite && <span class="tfi-cross">infinite</span>}
          <span class="tfi-dashed" style={{ "--mark": GREY }}>
            allowed in the results
          </span>
        </span>
      </div>
      <div
        class="tfi-plot"
        role="application"
        aria-label="Difference by layer. The arrow keys move through the layers."
        tabIndex={0}
        onKeyDown={onKeyDown}
        onPointerDown={(event) => event.currentTarget.focus({ preventScroll: true })}
      >
        <Chart
          label="Each layer's own difference, and what it passes on"
          height={140}
          figure={figure}
          onPick={({ x }) => choose(Number(x))}
        />
        <div
          class="tfi-over"
          style={{ inset: `${MARGIN.t}px ${MARGIN.r}px ${MARGIN.b}px ${MARGIN.l}px` }}
        >
          <div
            class="tfi-column"
            style={{ left: `${(100 * row) / layers.length}%`, width: `${100 / layers.length}%` }}
          />
        </div>
      </div>
      <section role="region" aria-label="Layer">
        {lacking && <p class="tfi-muted">"{lacking}" has no counterpart on the other side.</p>}
        <div class="tfi-controls">
          <Choice
            label="Layer shown"
            value={`${row}`}
            options={layers.map(({ name }, n) => [`${n}`, name])}
            onChange={(to) => choose(+to)}
          />
          {layer.path === blamed && <span class="tfi-badge">◉ makes the difference</span>}
        </div>
        <div role="status" aria-label={`Difference of ${layer.path}`}>
          <Statistics
            statistics={[
              { name: "difference", value: layer.whole.text, bad: false },
              { name: "own difference", value: layer.own.text, bad: layer.path === blamed },
              { name: "counterpart", value: layer.partner, bad: false },
            ]}
          />
        </div>
        <BothSides layer={layer.path} names={[differences.ours, differences.theirs]} />
      </section>
    </div>
  );
}

/** One layer's outputs: both histograms in one plot, and the heatmap of their difference. */
function BothSides({ layer, names }: { layer: string; names: [string, string] }) {
  const { run, host } = useInspection();
  const [ref, { width }] = useSize<HTMLDivElement>();
  const [chosen, setChosen] = useState<{ layer: string; slice: Slice; count: number }>();
  if (chosen && chosen.layer !== layer) setChosen(undefined);
  const slice = chosen?.layer === layer ? chosen.slice : {};
  const window = { columns: Math.floor((width - 30) / 60), ...slice };
  const question = width ? JSON.stringify([layer, window, chosen?.count]) : null;
  const { value, error, pending, retry } = useAnswer(question, () =>
    host.client.request("outputs", { run, layer, window }),
  );
  const onSlice = (to: Slice) => setChosen({ layer, slice: to, count: (chosen?.count ?? 0) + 1 });
  const [ours, theirs] = names;
  return (
    <div
      ref={ref}
      class={`tfi-values ${value && value.path !== layer ? "tfi-stale" : ""}`}
      aria-busy={pending}
    >
      {pending && (
        <div class="tfi-corner">
          <Waiting label="Fetching the outputs…" />
        </div>
      )}
      {error && <Failure error={error} retry={retry} />}
      {value === null && (
        <p class="tfi-muted">
          Its outputs were not kept: they have other shapes, hold no numbers, or do not fit into{" "}
          <code>memory</code>.
        </p>
      )}
      {value && (
        <>
          <p class="tfi-keys">
            <span style={{ "--mark": BLUE }}>{ours}</span>
            <span class="tfi-outline" style={{ "--mark": ORANGE }}>
              {theirs}
            </span>
          </p>
          <Histogram histogram={value.histograms[0]} other={value.histograms[1]} />
          <p class="tfi-muted">
            {ours} minus {theirs}, {value.type}
            {value.row !== null && `, in row ${value.row} of the batch, which differs most`}. This
            element is {value.values[0]} against {value.values[1]}.
          </p>
          <Heatmap heatmap={value.heatmap} tensor={value} pending={pending} onSlice={onSlice} />
          {chosen && (
            <button class="tfi-link" onClick={() => setChosen(undefined)}>
              Back to the largest
            </button>
          )}
        </>
      )}
    </div>
  );
}

function draw({ layers, tolerance }: Differences, width: number): Figure {
  const sizes = layers.flatMap(({ whole, own }) => [whole.size ?? 0, own.size ?? 0]);
  const powers = [...sizes, tolerance].filter((size) => size > 0).map(Math.log10);
  if (!powers.length) powers.push(0);
  const [low, high] = [Math.floor(Math.min(...powers) - 0.3), Math.ceil(Math.max(...powers) + 0.1)];
  const isInfinite = layers.map(({ whole, own }) => whole.size === null || own.size === null);
  // What is infinite has no height, so it reaches a line of its own above the scale.
  const top = isInfinite.includes(true) ? high + (high - low) / 4 : high;
  const x = [...layers.keys()];
  // The own part stands in front, so what shows above it was passed on.
  const bars = (part: "whole" | "own", marker: object): Data => ({
    type: "bar",
    x,
    y: layers.map((layer) => layer[part].size ?? 10 ** top),
    width: layers.length > 60 ? 1 : Math.min(0.8, (60 * layers.length) / width),
    marker,
    hoverinfo: "skip",
  });
  const stripes = { shape: "/", fillmode: "overlay", fgcolor: "#fff", size: 6, solidity: 0.2 };
  // It also takes the pointer, for the layers that have no bar too.
  const crosses: Data = {
    type: "scatter",
    mode: "markers",
    x,
    y: x.map(() => 10 ** top),
    cliponaxis: false,
    marker: {
      symbol: "x-thin",
      size: 7,
      opacity: isInfinite.map(Number),
      line: { color: RED, width: 2 },
    },
    hovertext: layers.map((l) => plain(`${l.name}: ${l.whole.text}, its own ${l.own.text}`)),
    hoverinfo: "text",
  };
  const every = Math.ceil((high - low) / 5);
  const tickvals = top > high ? [10 ** top] : [];
  for (let power = high; power >= low; power -= every) tickvals.push(10 ** power);
  const line = { color: GREY, width: 1.5, dash: "dot" as const };
  return {
    data: [
      bars("whole", { color: BLUE }),
      bars("own", { color: ORANGE, pattern: stripes }),
      crosses,
    ],
    layout: {
      margin: MARGIN,
      barmode: "overlay",
      hovermode: "x",
      hoverdistance: -1,
      xaxis: layerAxis(
        layers.map(({ name }) => name),
        width,
      ),
      yaxis: axis({
        type: "log",
        range: [low, top + (top - low) / 20],
        tickvals,
        ticktext: tickvals.map((value, n) => (top > high && !n ? "∞" : brief(value))),
        ticklabelstandoff: 3,
      }),
      shapes: [{ type: "line", xref: "paper", x0: 0, x1: 1, y0: tolerance, y1: tolerance, line }],
    },
  };
}
