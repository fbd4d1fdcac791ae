import { useEffect, useRef, useState } from "preact/hooks";
import { asError } from "../client";
import type { RestoreTarget } from "../protocol";
import { useInspection } from "./inspection";
import { Failure, Waiting } from "./status";

/** The Restore button. It asks first if the model has trained since. */
export function Restore({ target: { step, number, model, done } }: { target: RestoreTarget }) {
  const inspection = useInspection();
  const [state, setState] = useState<"waiting" | "asking" | Error>();
  const keep = useRef<HTMLButtonElement>(null);
  useEffect(() => keep.current?.focus(), [state]);

  const restore = async (confirmed: boolean) => {
    if (state === "waiting") return;
    setState("waiting");
    try {
      const { run, host } = inspection;
      const answer = await host.client.request("restore", { run, step, confirmed });
      setState(answer === "confirm" ? "asking" : undefined);
    } catch (error) {
      setState(asError(error));
    }
    inspection.refresh();
  };

  if (state === "asking") {
    return (
      <div class="tfi-question" role="alertdialog" aria-label="Lose the later training?">
        <span>
          "{model}" has trained since. Going back to before step {number} loses that training.
        </span>
        <button class="tfi-button" onClick={() => void restore(true)}>
          Restore anyway
        </button>
        <button ref={keep} class="tfi-button" onClick={() => setState(undefined)}>
          Cancel
        </button>
      </div>
    );
  }
  return (
    <>
      <button class="tfi-button" onClick={() => void restore(false)}>
        Restore weights from before step {number} into "{model}"
      </button>
      <span class="tfi-muted" role="status">
        {done && `✓ Restored "${model}"`}
      </span>
      {state === "waiting" && <Waiting />}
      {state instanceof Error && <Failure error={state} />}
    </>
  );
}
