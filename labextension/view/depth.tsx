import type { Data } from "plotly.js";
import { useCallback } from "preact/hooks";
import type { Depth as DepthData, DepthPoint } from "../protocol";
import { axis, BLUE, Chart, type Figure, ORANGE, plain, RED } from "./chart";
import { useAnswer } from "./hooks";
import { useInspection } from "./inspection";
import { Failure } from "./status";
import { magnitudes, OVERVIEW_HEIGHT } from "./timeline";

/** Each layer's largest activation and gradient, on a log scale. A click selects the tensor. */
export function Depth({ step, ignored }: { step: number; ignored: string[] }) {
  const inspection = useInspection();
  const { value, error, retry } = useAnswer(JSON.stringify([step, ignored]), () =>
    inspection.host.client.request("depth", { run: inspection.run }),
  );
  const figure = useCallback((width: number) => draw(value ?? NOTHING, width), [value]);
  if (value?.layers.length === 0) return null;
  return (
    <div class="tfi-depth">
      <div class="tfi-legend">
        <span class="tfi-legend-title">largest by layer:</span>
        <span style={{ "--mark": BLUE }}>activation</span>
        {value?.gradients.some(Boolean) && (
          <span class="tfi-dashed" style={{ "--mark": ORANGE }}>
            gradient
          </span>
        )}
      </div>
      {error ? (
        <Failure message={error} retry={retry} />
      ) : (
        <Chart
          label="The largest activation and gradient of each layer"
          height={OVERVIEW_HEIGHT}
          figure={figure}
          onPick={({ customdata }) =>
            inspection.act({ type: "select", step, dump: Number(customdata) })
          }
        />
      )}
    </div>
  );
}

const NOTHING: DepthData = { layers: [], activations: [], gradients: [] };

function draw({ layers, activations, gradients }: DepthData, width: number): Figure {
  const height = (point: DepthPoint | null) => (point?.peak && !point.bad ? point.peak : null);
  const series = (
    name: string,
    points: (DepthPoint | null)[],
    color: string,
    row: number,
  ): Data[] => {
    const shared = {
      type: "scatter" as const,
      x: layers.map((_, n) => n),
      customdata: points.map((point) => point?.dump ?? -1),
      hovertext: points.map((point, n) => plain(`${layers[n]}, ${name}: ${point?.label}`)),
      hoverinfo: "text" as const,
      cliponaxis: false,
    };
    const crowded = layers.length > 40;
    const size = crowded ? 3 : 6;
    return [
      {
        ...shared,
        mode: crowded ? "lines" : "lines+markers",
        y: points.map(height),
        line: { color, width: 1.5, dash: row ? "solid" : "dot" },
        marker: { size },
      },
      // What is not finite has no height, so it is crossed out in a band above the rest.
      {
        ...shared,
        mode: "markers",
        yaxis: "y2",
        y: points.map((point) => (point?.bad ? row : null)),
        marker: { symbol: "x-thin", size, line: { color: row ? RED : color, width: 1.8 } },
      },
    ];
  };
  const all = [...activations, ...gradients];
  const anyBad = all.some((point) => point?.bad);
  const every = Math.ceil(layers.length / Math.max(1, Math.floor((width - 60) / 56)));
  const room = Math.floor(((width - 60) * every) / layers.length / 5.6);
  const tickvals = layers.map((_, n) => n).filter((n) => n % every === 0);
  const short = (name = "") => (name.length > room ? `${name.slice(0, room - 1)}…` : name);
  return {
    data: [
      ...series("activation", activations, BLUE, 1),
      ...series("gradient", gradients, ORANGE, 0),
    ],
    layout: {
      margin: { l: 48, r: 12, t: 4, b: 18 },
      hovermode: "closest",
      xaxis: axis({
        range: [-0.5, layers.length - 0.5],
        tickvals,
        ticktext: tickvals.map((n) => plain(short(layers[n]))),
        tickangle: 0,
        ticklabelstandoff: 3,
      }),
      yaxis: axis({ ...magnitudes(all.map(height), true), domain: [0, anyBad ? 0.62 : 1] }),
      yaxis2: axis({
        domain: [0.7, 1],
        range: [-0.5, 1.5],
        tickvals: [0.5],
        ticktext: ["NaN, ∞"],
        visible: anyBad,
      }),
    },
  };
}
