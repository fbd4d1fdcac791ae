import type { Data } from "plotly.js";
import { useCallback } from "preact/hooks";
import type { Depth as DepthData, DepthPoint } from "../protocol";
import { axis, BLUE, Chart, type Figure, layerAxis, ORANGE, plain, RED } from "./chart";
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
        <Failure error={error} retry={retry} />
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

type Points = (DepthPoint | null)[];

const NOTHING: DepthData = { layers: [], unique: [], activations: [], gradients: [], ruined: [] };

function draw(
  { layers, unique, activations, gradients, ruined }: DepthData,
  width: number,
): Figure {
  const height = (point: DepthPoint | null) => (point?.peak && !point.bad ? point.peak : null);
  const crowded = layers.length > 40;
  const size = crowded ? 3 : 6;
  const labelled = (name: string, points: Points) => ({
    type: "scatter" as const,
    x: layers.map((_, n) => n),
    customdata: points.map((point) => point?.dump ?? -1),
    hovertext: points.map((point, n) => plain(`${unique[n]}, ${name}: ${point?.label}`)),
    hoverinfo: "text" as const,
    cliponaxis: false,
  });
  const line = (name: string, points: Points, color: string, dash: "solid" | "dot"): Data => ({
    ...labelled(name, points),
    mode: crowded ? "lines" : "lines+markers",
    y: points.map(height),
    line: { color, width: 1.5, dash },
    marker: { size },
  });
  // What is not finite has no height, so it is crossed out in a band above the rest.
  const crosses = (name: string, points: Points, color: string, row: number): Data => ({
    ...labelled(name, points),
    mode: "markers",
    yaxis: "y2",
    y: points.map((point) => (point?.bad ? row : null)),
    marker: { symbol: "x-thin", size, line: { color, width: 1.8 } },
  });
  // A ruined weight is drawn where no cross of its layer tells of the harm already.
  const weights = ruined.map((point, n) =>
    activations[n]?.bad || gradients[n]?.bad ? null : point,
  );
  const all = [...activations, ...gradients, ...weights];
  const anyBad = all.some((point) => point?.bad);
  const band = [
    crosses("activation", activations, RED, 1),
    crosses("gradient", gradients, ORANGE, 0),
    crosses("weight after the update", weights, RED, 0.5),
  ];
  return {
    data: [
      line("activation", activations, BLUE, "solid"),
      line("gradient", gradients, ORANGE, "dot"),
      // Even when hidden, the band's axis would take the pointer from the points beneath it.
      ...(anyBad ? band : []),
    ],
    layout: {
      margin: { l: 48, r: 12, t: 4, b: 18 },
      hovermode: "closest",
      xaxis: layerAxis(layers, width),
      yaxis: axis({ ...magnitudes(all.map(height), true), domain: [0, anyBad ? 0.62 : 1] }),
      yaxis2: axis({
        domain: [0.7, 1],
        range: [-0.5, 1.5],
        tickvals: [0.5],
        ticktext: ["NaN, ∞"],
      }),
    },
  };
}
