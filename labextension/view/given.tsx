import { useLayoutEffect, useRef, useState } from "preact/hooks";
import type { Cell, Picture as PictureData } from "../protocol";
import { useAnswer } from "./hooks";
import { useInspection } from "./inspection";
import { Failure, Waiting } from "./status";

const FIRST_CELLS = 12;

/** The first faulty row of the leading error, as the user gave it. */
export function Given({ active }: { active: boolean }) {
  const { host, run } = useInspection();
  const [asked, setAsked] = useState(false);
  const kept = useAnswer(`${active}`, () => host.client.request("given", { run }));
  const recomputed = useAnswer(asked ? "row" : null, () =>
    host.client.request("recompute_given", { run }),
  );
  const { value: row, error, pending, retry } = asked ? recomputed : kept;
  if (error) return <Failure error={error} retry={retry} />;
  if (asked && pending)
    return <Waiting label="Recomputing the row… Interrupt the kernel to stop." />;
  if (row === "not kept") {
    return (
      <button class="tfi-link tfi-given" onClick={() => setAsked(true)}>
        Show the faulty row
      </button>
    );
  }
  if (!row) return null;
  return (
    <div class="tfi-given" role="group" aria-label="The faulty row">
      <span class="tfi-muted">
        {row.title}
        {row.source !== null && ` (${row.source})`}
      </span>
      {row.image && <Picture picture={row.image} />}
      {row.text !== null && (
        <pre class="tfi-code" tabIndex={0}>
          {row.text}
        </pre>
      )}
      <Cells cells={row.cells} />
    </div>
  );
}

/** Those at fault come first. Of a long row a few others follow, until the rest is asked for. */
function Cells({ cells }: { cells: Cell[] }) {
  const [all, setAll] = useState(false);
  const faulty = cells.filter((cell) => cell.bad).length;
  const shown = all ? cells : cells.slice(0, faulty + FIRST_CELLS);
  return (
    <>
      {shown.map(({ name, value, bad }, position) => (
        <span key={position} class={`tfi-cell ${bad ? "tfi-cell-bad" : ""}`}>
          <span class="tfi-muted">{name}</span> {value}
          {bad && <span class="tfi-unseen"> at fault</span>}
        </span>
      ))}
      {(all || shown.length < cells.length) && (
        <button class="tfi-link" onClick={() => setAll(!all)}>
          {all ? "Fewer" : `${cells.length - shown.length} more`}
        </button>
      )}
    </>
  );
}

function Picture({ picture: { width, height, rgb, caption } }: { picture: PictureData }) {
  const canvas = useRef<HTMLCanvasElement>(null);
  useLayoutEffect(() => {
    const bytes = atob(rgb);
    const image = new ImageData(width, height);
    image.data.fill(255);
    for (let n = 0; n < bytes.length; n++) image.data[n + Math.floor(n / 3)] = bytes.charCodeAt(n);
    canvas.current?.getContext("2d")?.putImageData(image, 0, 0);
  }, [width, height, rgb]);
  return (
    <figure>
      <canvas ref={canvas} width={width} height={height} role="img" aria-label="The image" />
      <figcaption class="tfi-muted">{caption}</figcaption>
    </figure>
  );
}
