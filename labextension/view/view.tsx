import { useErrorBoundary, useLayoutEffect, useMemo, useState } from "preact/hooks";
import { asError } from "../client";
import type { Host } from "../host";
import type { Timeline as TimelineData, Verdict as VerdictData, View } from "../protocol";
import { Comparison } from "./comparison";
import { Depth } from "./depth";
import { Filter } from "./filter";
import { useInSight, useKeptFocus, useSingleClicks } from "./hooks";
import { Inspection, InspectionContext, useInspection } from "./inspection";
import { Layers } from "./layers";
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
            {view && !error && <Parts view={view} inSight={inSight} />}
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

interface PartProps {
  view: View;
  inSight: boolean;
}

/** All that stands under the verdict: the charts of a call, and then two tabs. */
function Parts({ view, inSight }: PartProps) {
  const inspection = useInspection();
  const { timeline, step, layers, compared } = view;
  if (!timeline || (step === null && !timeline.length)) return null;
  const asked = inspection.unconfirmed("layers").findLast((action) => "open" in action);
  const open = layers !== null && (asked?.open ?? layers.open);
  const tabs = [compared ? "Difference" : "Ops", "Layers"];
  const onKeyDown = (event: KeyboardEvent) => {
    if (event.key !== "ArrowLeft" && event.key !== "ArrowRight") return;
    event.preventDefault();
    inspection.act({ type: "layers", open: !open });
    (event.currentTarget as HTMLElement).querySelectorAll("button")[open ? 0 : 1]?.focus();
  };
  return (
    <>
      {!compared && <Overview view={view} timeline={timeline} />}
      {layers && (
        <div class="tfi-tablist" role="tablist" onKeyDown={onKeyDown}>
          {tabs.map((name, n) => (
            <button
              key={n}
              role="tab"
              aria-selected={n === +open}
              tabIndex={n === +open ? 0 : -1}
              onClick={() => inspection.act({ type: "layers", open: n === 1 })}
            >
              {name}
            </button>
          ))}
        </div>
      )}
      <div class="tfi-tabpanel" role="tabpanel" aria-label={tabs[+open]}>
        {layers && open && <Layers layers={layers} view={view} />}
        {!open &&
          (compared ? <Comparison layers={layers} /> : <Ops view={view} inSight={inSight} />)}
      </div>
    </>
  );
}

/** The two charts. A narrow view has room for one of them. */
function Overview({ view, timeline }: { view: View; timeline: TimelineData }) {
  const [tab, setTab] = useState<"loss" | "layers">("loss");
  const { step, tree } = view;
  return (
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
  );
}

function Ops({ view, inSight }: PartProps) {
  const { step, tree, tensor } = view;
  if (!tree || step === null) return <Replay key={view.active} view={view} inSight={inSight} />;
  return (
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
  );
}
