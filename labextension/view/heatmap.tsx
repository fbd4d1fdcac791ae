import type { Data } from "plotly.js";
import { useCallback } from "preact/hooks";
import type { Heatmap as HeatmapData, Tensor } from "../protocol";
import { axis, Chart, type Figure, plain, RED, shorten } from "./chart";
import { SliceControls } from "./slice";
import type { Slice } from "./values";

const CELL_HEIGHT = 19;
const MARGIN = { r: 2, t: 16, b: 2 };

interface Props {
  heatmap: HeatmapData;
  tensor: Pick<Tensor, "shape" | "non_finite">;
  /** Whether another window is on its way. */
  pending: boolean;
  onSlice: (slice: Slice) => void;
}

export function Heatmap({ heatmap, tensor, pending, onSlice }: Props) {
  const figure = useCallback((width: number) => draw(heatmap, width), [heatmap]);
  const { at, axes, rows, columns, whole } = heatmap;
  const goTo = (cell: (number | undefined)[]) => {
    const indexes = cell.slice(2 - axes.length);
    onSlice({ axes, at: at.map((index, n) => indexes[axes.indexOf(n)] ?? index) });
  };
  const height = (whole ? Math.min(rows.length, 8) : rows.length) * CELL_HEIGHT;
  return (
    <div class="tfi-heatmap">
      <SliceControls
        heatmap={heatmap}
        tensor={tensor}
        pending={pending}
        onSlice={onSlice}
        goTo={goTo}
      />
      {at.length > 0 && (
        <Chart
          label={`Heatmap of ${whole ? "the whole slice" : `rows from ${rows[0]} and columns from ${columns[0]}`}`}
          height={height + MARGIN.t + MARGIN.b}
          figure={figure}
          onPick={({ x, y }) => goTo([rows[Number(y)], columns[Number(x)]])}
        />
      )}
    </div>
  );
}

// Translucent, so that the theme's own background is the colour of zero and its text stays legible.
const SHADES: [number, string][] = [
  [0, "rgba(224, 138, 30, 0.7)"],
  [0.5, "rgba(140, 150, 160, 0.1)"],
  [1, "rgba(60, 140, 220, 0.7)"],
];

function draw(
  { rows, columns, shades, texts, cell, whole, axes }: HeatmapData,
  width: number,
): Figure {
  const left = axes.length > 1 ? 10 + 6 * `${rows.at(-1)}`.length : 2;
  // A few columns are not stretched over the whole width.
  const right = Math.max(MARGIN.r, width - left - columns.length * 150);
  const room = Math.floor((width - left - right) / columns.length / 5.8);
  const layer = (bad: boolean): Data => {
    const grid = <T,>(mine: (r: number, c: number) => T, other: T) =>
      shades.map((row, r) =>
        row.map((shade, c) => ((shade === null) === bad ? mine(r, c) : other)),
      );
    const place = (r: number, c: number) =>
      `${whole ? "block at " : ""}[${axes.length > 1 ? `${rows[r]}, ` : ""}${columns[c]}]`;
    return {
      type: "heatmap",
      z: grid<number | null>((r, c) => shades[r]?.[c] ?? 0, null),
      text: grid((r, c) => plain(shorten(texts[r]?.[c] ?? "", room)), ""),
      texttemplate: whole ? "" : "%{text}",
      textfont: { size: 10, color: bad ? "#fff" : "#000" },
      hovertext: grid((r, c) => plain(`${place(r, c)} ${texts[r]?.[c]}`), ""),
      hoverinfo: "text",
      hoverongaps: false,
      colorscale: bad
        ? [
            [0, RED],
            [1, RED],
          ]
        : SHADES,
      zmin: -1,
      zmax: 1,
      showscale: false,
      xgap: whole ? 0 : 2,
      ygap: whole ? 0 : 2,
    } as unknown as Data; // Plotly's types lack two-dimensional text.
  };
  const ticks = (indexes: number[], most: number) => {
    const every = whole ? Math.ceil(indexes.length / most) : 1;
    const tickvals = indexes.map((_, n) => n).filter((n) => n % every === 0);
    return { tickvals, ticktext: tickvals.map((n) => `${indexes[n]}`), ticks: "" as const };
  };
  const y = rows.findLastIndex((row) => row <= cell[0]);
  const x = columns.findLastIndex((column) => column <= cell[1]);
  return {
    data: [false, true]
      .filter((bad) => shades.flat().some((shade) => (shade === null) === bad))
      .map(layer),
    layout: {
      margin: { ...MARGIN, l: left, r: right },
      xaxis: axis({
        ...ticks(columns, 5),
        range: [-0.5, columns.length - 0.5],
        side: "top",
        tickangle: 0,
      }),
      yaxis: axis({
        ...ticks(rows, 5),
        range: [rows.length - 0.5, -0.5],
        visible: axes.length > 1,
        ticklabelstandoff: 3,
      }),
      shapes: [
        {
          type: "rect",
          x0: x - 0.49,
          x1: x + 0.49,
          y0: y - 0.46,
          y1: y + 0.46,
          line: { width: whole ? 1 : 1.5 },
        },
      ],
    },
  };
}
