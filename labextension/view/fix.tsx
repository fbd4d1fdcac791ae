import { useState } from "preact/hooks";
import { asError } from "../client";
import type { Applied } from "../host";
import type { Edit, Fix as FixData } from "../protocol";
import { Copy } from "./copy";
import { useInspection } from "./inspection";
import { Failure, Waiting } from "./status";

const OUTCOMES: Record<Applied, string> = {
  applied: "✓ Applied, and not yet run. Run that cell, then build and train the model again.",
  already: "The cell has this edit already.",
  changed: "Not applied: the cell has changed since it ran. Run it again, and find a fix anew.",
  missing: "Not applied: the cell is no longer in this notebook.",
  locked: "Not applied: the cell is read-only.",
};
const LINES = { "-": "del", "+": "ins", " ": "span" } as const;

/** The button that searches for an edit, and the search's progress. */
export function FindFix({ fix, busy }: { fix: FixData; busy: boolean }) {
  const inspection = useInspection();
  const [state, setState] = useState<"asked" | Error>();
  const search = async () => {
    setState("asked");
    try {
      await inspection.host.client.request("find_fix", { run: inspection.run });
      setState(undefined);
    } catch (error) {
      setState(asError(error));
    }
    inspection.refresh();
  };
  if (fix.progress) return <Progress doing={fix.progress} />;
  if (state === "asked") {
    // A kernel with no subshell tells nothing more, and takes no click, until the search ends.
    const label = busy
      ? "The search starts when the running cells are done."
      : "Looking for a fix… Interrupt the kernel to stop.";
    return <Waiting label={label} />;
  }
  return (
    <>
      {!fix.edit && (
        <button
          class="tfi-button"
          title="Try edits to your code on the step that failed. Nothing is changed."
          onClick={() => void search()}
        >
          Find a fix
        </button>
      )}
      {state && <Failure error={state} />}
    </>
  );
}

function Progress({ doing }: { doing: string }) {
  const inspection = useInspection();
  const [cancelled, setCancelled] = useState(false);
  const cancel = () => {
    setCancelled(true);
    inspection.act({ type: "cancel_fix" });
  };
  return (
    <div class="tfi-scanning">
      <progress aria-label="Search for a fix" />
      <span class="tfi-muted">
        {doing.charAt(0).toUpperCase()}
        {doing.slice(1)}…
      </span>
      <button class="tfi-button" aria-disabled={cancelled} onClick={cancel}>
        {cancelled ? "Cancelling…" : "Cancel"}
      </button>
    </div>
  );
}

/** What the latest search came to. */
export function FoundFix({ fix: { edit, reason } }: { fix: FixData }) {
  return (
    <div class="tfi-edit" aria-live="polite">
      {edit && <Diff key={edit.after} edit={edit} />}
      {reason && (
        <p class="tfi-reason">
          <b>No fix found.</b> {reason}
        </p>
      )}
    </div>
  );
}

function Diff({ edit }: { edit: Edit }) {
  const { apply } = useInspection().host;
  const [outcome, setOutcome] = useState<Applied | Error>();
  const isRefusal = outcome !== "applied" && outcome !== "already";
  return (
    <>
      <p>
        <b>A fix that was tried,</b> for {edit.place}
      </p>
      <pre class="tfi-code tfi-diff" role="group" aria-label="Diff">
        {edit.diff.map(({ sign, text }, position) => {
          const Line = LINES[sign];
          return (
            <Line key={position} data-sign={sign === "-" ? "−" : sign}>
              {text}
            </Line>
          );
        })}
      </pre>
      <p>{edit.checked}</p>
      <div class="tfi-actions">
        {apply && edit.cell && (
          <button
            class="tfi-button"
            title="Change the cell, and run nothing. Undo in the cell takes it back."
            onClick={() => void apply(edit).then(setOutcome, (e) => setOutcome(asError(e)))}
          >
            Apply
          </button>
        )}
        <Copy code={edit.after} label="Copy" />
        {outcome &&
          (isRefusal ? (
            <Failure error={outcome instanceof Error ? outcome : OUTCOMES[outcome]} />
          ) : (
            <span class="tfi-muted">{OUTCOMES[outcome]}</span>
          ))}
      </div>
    </>
  );
}
