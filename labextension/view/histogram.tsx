import type { Data } from "plotly.js";
import { useCallback, useState } from "preact/hooks";
import type { Histogram as HistogramData } from "../protocol";
import { axis, BLUE, Chart, type Figure, plain, RED } from "./chart";
import { brief } from "./timeline";

export function Histogram({ histogram }: { histogram: HistogramData }) {
  const [log, setLog] = useState(false);
  const figure = useCallback((width: number) => draw(histogram, log, width), [histogram, log]);
  const special = histogram.special.map(({ label, count }) => `, ${count} ${label}`).join("");
  return (
    <div class="tfi-histogram">
      <button class="tfi-chip" aria-pressed={log} onClick={() => setLog(!log)}>
        Log scale
      </button>
      <Chart label={`Histogram of the values${special}`} height={128} figure={figure} />
    </div>
  );
}

function draw(
  { counts, labels, ticks, special }: HistogramData,
  log: boolean,
  width: number,
): Figure {
  const most = Math.max(1, ...counts, ...special.map(({ count }) => count));
  // The values that have no place on the number line get a small chart of their own beside it.
  const share = counts.length ? (special.length * 34) / (width - 50) : 1;
  const spare = Math.max(0, width / 64 - counts.length) / 2;
  const room = Math.max(4, Math.floor((width * (1 - share)) / Math.max(ticks.length, 1) / 7));
  const short = (text: string) => (text.length > room ? `${text.slice(0, room)}…` : text);
  const hover = (label: string, count = 0) => plain(`${label}: ${count.toLocaleString("en")}`);
  const side = counts.length ? 0 : Math.max(0, width / 50 - special.length) / 2;
  const data: Data[] = [
    {
      type: "bar",
      x: counts.map((_, n) => n),
      y: counts,
      marker: { color: BLUE },
      hovertext: labels.map((label, n) => hover(label, counts[n])),
      hoverinfo: "text",
    },
    {
      type: "bar",
      xaxis: "x2",
      x: special.map((_, n) => n),
      y: special.map(({ count }) => count),
      width: 0.66,
      // The outline keeps one NaN among millions in sight.
      marker: { color: RED, line: { color: RED, width: 2 } },
      hovertext: special.map(({ label, count }) => hover(label, count)),
      hoverinfo: "text",
    },
  ];
  return {
    data: special.length ? data : data.slice(0, 1),
    layout: {
      margin: { l: 36, r: special.length ? 4 : 22, t: 14, b: 18 },
      bargap: 0.1,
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
