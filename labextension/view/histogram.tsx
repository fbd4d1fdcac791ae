import type { Data, PlotMarker } from "plotly.js";
import { useCallback, useState } from "preact/hooks";
import type { Histogram as HistogramData } from "../protocol";
import { axis, BLUE, Chart, type Figure, ORANGE, plain, RED } from "./chart";
import { brief } from "./timeline";

interface Props {
  histogram: HistogramData;
  /** A second one with the same bins, which is drawn as an outline over the first. */
  other?: HistogramData;
}

export function Histogram({ histogram, other }: Props) {
  const [log, setLog] = useState(false);
  const figure = useCallback(
    (width: number) => draw(histogram, other, log, width),
    [histogram, other, log],
  );
  const special = histogram.special.map(({ label, count }) => `, ${count} ${label}`).join("");
  return (
    <div class="tfi-histogram">
      <button class="tfi-chip" aria-pressed={log} onClick={() => setLog(!log)}>
        Log scale
      </button>
      <Chart
        label={other ? "Histograms of both sides" : `Histogram of the values${special}`}
        height={128}
        figure={figure}
      />
    </div>
  );
}

function draw(
  { counts, labels, ticks, special }: HistogramData,
  other: HistogramData | undefined,
  log: boolean,
  width: number,
): Figure {
  const others = [...(other?.counts ?? []), ...(other?.special.map(({ count }) => count) ?? [])];
  const most = Math.max(1, ...counts, ...special.map(({ count }) => count), ...others);
  // The values that have no place on the number line get a small chart of their own beside it.
  const share = counts.length ? (special.length * 34) / (width - 50) : 1;
  const spare = Math.max(0, width / 64 - counts.length) / 2;
  const room = Math.max(4, Math.floor((width * (1 - share)) / Math.max(ticks.length, 1) / 7));
  const short = (text: string) => (text.length > room ? `${text.slice(0, room)}…` : text);
  const hover = (label: string, count = 0) => plain(`${label}: ${count.toLocaleString("en")}`);
  const side = counts.length ? 0 : Math.max(0, width / 50 - special.length) / 2;
  const bars = (of: HistogramData, outline?: Partial<PlotMarker>): Data[] => [
    {
      type: "bar",
      x: counts.map((_, n) => n),
      y: of.counts,
      marker: outline ?? { color: BLUE },
      hovertext: labels.map((label, n) => hover(label, of.counts[n])),
      hoverinfo: "text",
    },
    {
      type: "bar",
      xaxis: "x2",
      x: special.map((_, n) => n),
      y: of.special.map(({ count }) => count || null),
      width: 0.66,
      // The outline keeps one NaN among millions in sight.
      marker: outline ?? { color: RED, line: { color: RED, width: 2 } },
      hovertext: of.special.map(({ label, count }) => hover(label, count)),
      hoverinfo: "text",
    },
  ];
  const outline = { color: "transparent", line: { color: ORANGE, width: 1.5 } };
  const sides = [bars({ counts, labels, ticks, special }), other ? bars(other, outline) : []];
  return {
    data: sides.flatMap((both) => both.slice(0, special.length ? 2 : 1)),
    layout: {
      margin: { l: 36, r: special.length ? 4 : 22, t: 14, b: 18 },
      bargap: 0.1,
      barmode: "overlay",
      hovermode: "x",
      xaxis: axis({
        domain: [0, special.length ? Math.max(0.01, 1 - share - 24 / width) : 1],
        range: [-0.5 - spare, counts.length - 0.5 + spare],
        tickvals: ticks.map(({ at }) => at),
        ticktext: ticks.map(({ text }) => plain(short(text))),
        tickangle: 0,
      }),
      xaxis2: axis({
        domain: [special.length ? 1 - share : 0.999, 1],
        range: [-0.5 - side, special.length - 0.5 + side],
        tickvals: special.map((_, n) => n),
        ticktext: special.map(({ label }) => label),
      }),
      yaxis: axis({
        type: log ? "log" : "linear",
        range: log ? [-0.3, Math.log10(most) + 0.02] : [0, most * 1.02],
        tickvals: log ? [1, most] : [most],
        ticktext: log ? ["1", brief(most)] : [brief(most)],
        ticklabelstandoff: 3,
      }),
    },
  };
}
