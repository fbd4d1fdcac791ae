import { useState } from "preact/hooks";
import type { Source } from "../protocol";
import { useInspection } from "./inspection";

/** "Cell [4] line 9", as a link where the page can go there. */
export function SourceLink({ source }: { source: Source }) {
  const { reveal } = useInspection().host;
  const [missing, setMissing] = useState<string>();
  if (!reveal || source.cell === null) return <span>{source.label}</span>;
  const jump = async () => setMissing((await reveal(source)) ? undefined : source.label);
  return (
    <>
      <button class="tfi-link" onClick={() => void jump()}>
        {source.label}
      </button>
      {missing === source.label && <span class="tfi-muted"> (no longer in this notebook)</span>}
    </>
  );
}
