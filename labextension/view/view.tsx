import { useErrorBoundary, useLayoutEffect, useMemo, useState } from "preact/hooks";
import { asError } from "../client";
import type { Host } from "../host";
import type { Verdict as VerdictData, View } from "../protocol";
import { Depth } from "./depth";
import { Filter } from "./filter";
import { useInSight, useKeptFocus, useSingleClicks } from "./hooks";
import { Inspection, InspectionContext } from "./inspection";
import { OtherSteps, Replay } from "./replay";
import { Failure, Waiting } from "./status";
import { Tensor } from "./tensor";
import { StepPicker, Timeline } from "./timeline";
import { Tree } from "./tree";
import { Verdict } from "./verdict";

interface Props {
  host: Host;
  run: string;
  /** Shown until the kernel answers. */
  verdict?: VerdictData;
}

/** The one view, inline and in the sidebar. Its layout follows its width. */
export function Inspector({ host, run, verdict: first }: Props) {
  const [, setPaints] = useState(0);
  const inspection = useMemo(
    () => new Inspection(host, run, () => setPaints((n) => n + 1)),
    // eslint-disable-next-line react-hooks/exhaustive-deps -- the rest of a host follows its client
    [host.client, run],
  );
  const [ref, inSight] = useInSight<HTMLDivElement>();
  useKeptFocus(ref);
  useSingleClicks(ref, ".tfi-button, .tfi-switch, .tfi-undo");
  useLayoutEffect(() => {
    inspection.refresh();
    return inspection.host.client.onChange(() => inspection.refresh());
  }, [inspection]);
  const [crash, recover] = useErrorBoundary() as [unknown, () => void];

  const { view, error, refusal } = inspection;
  const verdict = view?.verdict ?? first;
  return (
    <InspectionContext.Provider value={inspection}>
      <div ref={ref} class="tfi-view tex2jax_ignore mathjax_ignore" tabIndex={-1}>
        {crash ? (
          <Failure error={asError(crash)} retry={recover} />
        ) : (
          <>
            {verdict && (
              <Verdict verdict={verdict} view={error ? undefined : view}>
                {view && !error && <OtherSteps view={view} inSight={inSight} />}
              </Verdict>
            )}
            {error && <Failure error={error} retry={() => inspection.refresh()} />}
            {refusal && !error && <Failure error={refusal} />}
            {view && !error && <Step view={view} inSight={inSight} />}
            {inspection.waiting && (
              <div class={view && !error ? "tfi-corner" : ""}>
                <Waiting />
              </div>
            )}
          </>
        )}
      </div>
    </InspectionContext.Provider>
  );
}

function Step({ view, inSight }: { view: View; inSight: boolean }) {
  const [tab, setTab] = useState<"loss" | "layers">("loss");
  const { timeline, step, tree, tensor } = view;
  if (!timeline || (step === null && !timeline.length)) return null;
  return (
    <>
      <div class={`tfi-overview tfi-tab-${tree ? tab : "loss"}`}>
        <div class="tfi-overview-bar">
          <StepPicker timeline={timeline} step={step} />
          {tree && (
            <button
              class="tfi-link tfi-tabs"
              onClick={() => setTab(tab === "loss" ? "layers" : "loss")}
            >
              {tab === "loss" ? "By layer" : "Loss"}
            </button>
          )}
        </div>
        <Timeline timeline={timeline} step={step} />
        {tree && step !== null && <Depth key={step} step={step} ignored={view.ignored} />}
      </div>
      {tree && step !== null ? (
        <>
          <Filter filter={view.filter} tree={tree} />
          {tree.notes.map((note) => (
            <p key={note} class="tfi-note">
              {note}
            </p>
          ))}
          <div class="tfi-body">
            <Tree tree={tree} jumps={view.jumps} filter={view.filter} />
            <Tensor tensor={tensor} step={step} active={view.active} busy={view.busy} />
          </div>
        </>
      ) : (
        <Replay key={view.active} view={view} inSight={inSight} />
      )}
    </>
  );
}
