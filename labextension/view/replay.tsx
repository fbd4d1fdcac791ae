import { useState } from "preact/hooks";
import type { View } from "../protocol";
import { useAnswer } from "./hooks";
import { useInspection } from "./inspection";
import { Failure, Waiting } from "./status";

/** Up to this many dumps a replay takes about a second, so nobody has to ask for it. */
const SMALL_STEP = 4000;

interface Props {
  view: View;
  inSight: boolean;
}

/** Stands in for the tree of a step that has not been replayed, and has it replayed. */
export function Replay({ view, inSight }: Props) {
  // Whoever has just interrupted one replay does not want another to begin by itself.
  const wanted = inSight && !view.active && !view.interrupted && view.step !== null;
  const answer = useReplay(wanted ? `${view.step}` : null, false);
  if (view.interrupted) {
    return <p class="tfi-note">The step opens here once its origin is found.</p>;
  }
  if (view.active || view.step === null) {
    return (
      <p class="tfi-note">
        {view.active
          ? "A step with an error opens here as soon as it happens. Healthy steps open when the call ends."
          : "No step was recorded."}
      </p>
    );
  }
  if (answer.error && !answer.pending) {
    return <Failure error={answer.error} retry={answer.retry} />;
  }
  const label = view.busy
    ? "This step is replayed when the running cells are done."
    : "Replaying the step… Interrupt the kernel to stop.";
  return <div class="tfi-placeholder">{answer.pending && <Waiting label={label} />}</div>;
}

/** Warnings and notices come from replays, so the other recorded steps are checked too. */
export function OtherSteps({ view, inSight }: Props) {
  const [asked, setAsked] = useState(false);
  const { tree, unreplayed } = view;
  const possible = tree !== null && unreplayed > 0 && !view.active;
  const small =
    possible && inSight && !view.interrupted && tree.size * unreplayed <= 2 * SMALL_STEP;
  const answer = useReplay(possible && (asked || small) ? `${unreplayed}` : null, true);
  const steps = `${unreplayed} more recorded step${unreplayed === 1 ? "" : "s"}`;
  if (!possible) return null;
  if (answer.pending) return <Waiting label={`Checking ${steps}…`} />;
  if (answer.error) return <span class="tfi-muted">Not checked: {answer.error.message}</span>;
  return (
    <button class="tfi-link" onClick={() => setAsked(true)}>
      Check {steps} for warnings
    </button>
  );
}

/** The button that takes up an interrupted search for the faulty step. */
export function FindOrigin() {
  const inspection = useInspection();
  const [clicks, setClicks] = useState(0);
  const { pending, error } = useAnswer(clicks ? `${clicks}` : null, async () => {
    await inspection.host.client.request("resume", { run: inspection.run });
    inspection.refresh();
  });
  if (pending) return <Waiting label="Replaying the step… Interrupt the kernel to stop." />;
  return (
    <>
      <button class="tfi-button" onClick={() => setClicks(clicks + 1)}>
        Find the origin
      </button>
      {error && <Failure error={error} />}
    </>
  );
}

function useReplay(question: string | null, everything: boolean) {
  const inspection = useInspection();
  return useAnswer(question, async () => {
    await inspection.host.client.request("replay", { run: inspection.run, everything });
    inspection.refresh();
  });
}
