import type * as PlotlyModule from "plotly.js";
import type { Data, Layout, LayoutAxis, PlotDatum } from "plotly.js";
import { useEffect, useRef } from "preact/hooks";
import type { Client } from "../client";
import { useAnswer, useSize } from "./hooks";
import { useInspection } from "./inspection";
import { Failure } from "./status";

type Plotly = typeof PlotlyModule;

// These read well on light and dark. Text and grid lines take their colours from the style sheet.
export const BLUE = "#5b9bd9";
export const RED = "#d32f2f";
export const ORANGE = "#e08a1e";

export interface Figure {
  data: Data[];
  layout: Partial<Layout>;
}

interface Props {
  label: string;
  height: number;
  /** Keep it the same function between renders: each new one is a redraw. */
  figure: (width: number) => Figure;
  onPick?: (point: PlotDatum) => void;
}

export function Chart({ label, height, figure, onPick }: Props) {
  const { client } = useInspection().host;
  const [frame, { width }] = useSize<HTMLDivElement>();
  const canvas = useRef<HTMLDivElement>(null);
  const pick = useRef(onPick);
  const { value: plotly, error, retry } = useAnswer("plotly", () => loadPlotly(client));

  useEffect(() => {
    pick.current = onPick;
  });
  useEffect(() => {
    const element = canvas.current;
    if (!plotly || !element || !width) return;
    const { data, layout } = figure(width);
    const config = { displayModeBar: false, doubleClick: false as const, typesetMath: false };
    void plotly.react(element, data, { ...BASE, ...layout, width, height }, config).then((plot) => {
      plot.removeAllListeners("plotly_click");
      plot.on("plotly_click", ({ points: [point] }) => point && pick.current?.(point));
    });
  }, [plotly, figure, width, height]);
  useEffect(() => {
    const element = canvas.current;
    return () => void (element && plotly?.purge(element));
  }, [plotly]);

  return (
    <div ref={frame} class="tfi-chart" style={{ height: `${height}px` }}>
      {error && <Failure error={error} retry={retry} />}
      <div ref={canvas} role="img" aria-label={label} class={onPick ? "tfi-pickable" : ""} />
    </div>
  );
}

export function axis(
  settings: Partial<LayoutAxis & { ticklabelstandoff: number }>,
): Partial<LayoutAxis> {
  return { fixedrange: true, showgrid: false, zeroline: false, ...settings };
}

/** An axis with a place for each layer, and as many of their names as fit into `width`. */
export function layerAxis(names: string[], width: number): Partial<LayoutAxis> {
  const every = Math.ceil(names.length / Math.max(1, Math.floor((width - 60) / 56)));
  const room = Math.floor(((width - 60) * every) / names.length / 5.6);
  const tickvals = [...names.keys()].filter((n) => n % every === 0);
  return axis({
    range: [-0.5, names.length - 0.5],
    tickvals,
    ticktext: tickvals.map((n) => plain(shorten(names[n] ?? "", room))),
    tickangle: 0,
    ticklabelstandoff: 3,
  });
}

export function shorten(text: string, room: number): string {
  return text.length > room ? `${text.slice(0, room - 1)}…` : text;
}

/** Plotly reads a few HTML tags in its labels. A user's names and strings must stay text. */
export function plain(text: string): string {
  return text.replaceAll("&", "&amp;").replaceAll("<", "&lt;").replaceAll(">", "&gt;");
}

const BASE: Partial<Layout> = {
  paper_bgcolor: "transparent",
  plot_bgcolor: "transparent",
  showlegend: false,
  dragmode: false,
  font: { size: 10, family: "inherit" },
  hoverlabel: { bgcolor: "#333", bordercolor: "#333", font: { color: "#fff", size: 11 } },
};

// It is a megabyte, so the kernel sends it once for the whole page and no notebook stores it.
const PLOTLY = Symbol.for("tfinspect.plotly");
const page = globalThis as { [PLOTLY]?: Promise<Plotly> };

export function loadPlotly(client: Client): Promise<Plotly> {
  return (page[PLOTLY] ??= client
    .request("plotly", {})
    .then(async (code) => {
      const stream = new Blob([code as BlobPart])
        .stream()
        .pipeThrough(new DecompressionStream("gzip"));
      const headers = { "Content-Type": "text/javascript" };
      const url = URL.createObjectURL(await new Response(stream, { headers }).blob());
      const module = (await import(/* webpackIgnore: true */ url)) as { default: Plotly };
      URL.revokeObjectURL(url);
      return module.default;
    })
    .catch((error: unknown) => {
      page[PLOTLY] = undefined;
      throw error;
    }));
}
