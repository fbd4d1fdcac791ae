import type { ComponentChildren } from "preact";
import { useState } from "preact/hooks";
import type { Finding, Verdict as VerdictData, View } from "../protocol";
import { FindFix, FoundFix } from "./fix";
import { Given } from "./given";
import { useInspection } from "./inspection";
import { FindOrigin } from "./replay";
import { Restore } from "./restore";
import { BadSamples, FindSamples } from "./search";
import { SourceLink } from "./source";
import { Failure } from "./status";

const MARKS = {
  error: "✕",
  healthy: "✓",
  running: "◌",
  unknown: "?",
  warning: "▲",
  notice: "●",
};

interface Props {
  verdict: VerdictData;
  /** Missing unless the kernel is there to take a click. */
  view?: View;
  children: ComponentChildren;
}

export function Verdict({ verdict, view, children }: Props) {
  const live = view !== undefined;
  const inspection = useInspection();
  const [chosen, setChosen] = useState<boolean>();
  const [full, setFull] = useState(false);
  const { lead, others } = verdict;
  // It comes first only while the weights are ruined. Otherwise it can only take training away.
  const restore = view?.restore;
  const restoreButton = restore && <Restore key={`restore ${restore.step}`} target={restore} />;
  const layer = lead?.ignorable ? lead.path : null;
  // With no error to read first, a warning is the news.
  const unfolded = chosen ?? (verdict.warned && !lead);
  return (
    <section
      class={`tfi-verdict tfi-${verdict.status} ${lead && !full ? "tfi-brief" : ""}`}
      role="region"
      aria-label="Findings"
      tabIndex={-1}
    >
      <div class="tfi-title" aria-live="polite">
        <span aria-hidden="true">{MARKS[verdict.status]} </span>
        {verdict.title}
        {lead && <Repeats finding={lead} />}
      </div>
      {lead ? <Details finding={lead} live={live} /> : <p>{verdict.watched}</p>}
      {view && lead?.faulty_row && <Given key={lead.key} active={view.active} />}
      <p class="tfi-gaps">{verdict.unwatched}</p>
      <p class={outcomeClass(verdict)} role="status">
        {verdict.outcome_warns && <span aria-hidden="true">{MARKS.warning} </span>}
        {verdict.outcome}
      </p>
      {restore?.needed && <p class="tfi-caution">The model's weights are NaN or infinite now.</p>}
      <div class={`tfi-actions ${restore?.needed ? "tfi-urgent" : ""}`}>
        {restore?.needed && restoreButton}
        {view?.interrupted && <FindOrigin key="origin" />}
        {view?.undo_ignore && (
          <span key="undo">
            <span class="tfi-muted">Ignoring {view.undo_ignore}.</span>{" "}
            <button
              class="tfi-link tfi-undo"
              onClick={() => inspection.act({ type: "undo_ignore" })}
            >
              Undo
            </button>
          </span>
        )}
        {live && layer !== null && (
          <button
            key="ignore"
            class="tfi-button"
            title="Treat this layer's infinities as intended"
            onClick={() => inspection.act({ type: "ignore", layer, ignored: true })}
          >
            Ignore layer {lead?.layer}
          </button>
        )}
        {view && <FindSamples key="find" view={view} />}
        {view?.fix && <FindFix key="fix" fix={view.fix} busy={view.busy} />}
        {!restore?.needed && restoreButton}
        {view?.restore_refusal && <Failure error={view.restore_refusal} />}
        {others.length > 0 && (
          <button class="tfi-fold" aria-expanded={unfolded} onClick={() => setChosen(!unfolded)}>
            <span class="tfi-caret" aria-hidden="true" />
            {verdict.counts}
          </button>
        )}
        {children}
      </div>
      {view?.fix && <FoundFix fix={view.fix} />}
      {view && <BadSamples view={view} />}
      {unfolded && others.length > 0 && (
        <ul class="tfi-others" tabIndex={0} aria-label="Further findings">
          {others.map((finding) => (
            <li key={finding.key} class={`tfi-${finding.severity}`}>
              <div class="tfi-subtitle">
                <span class="tfi-severity">
                  <span aria-hidden="true">{MARKS[finding.severity]} </span>
                  {finding.severity}
                </span>{" "}
                {finding.title}
                <Repeats finding={finding} />
              </div>
              <Details finding={finding} live={live} />
            </li>
          ))}
        </ul>
      )}
      {lead && (
        <button class="tfi-link tfi-more" aria-expanded={full} onClick={() => setFull(!full)}>
          {full ? "Less" : `The fix${others.length ? `, ${verdict.counts}` : ""}…`}
        </button>
      )}
    </section>
  );
}

/** A short verdict leaves out what is muted, and skips must not go unnoticed. */
function outcomeClass({ outcome_warns, skipped }: VerdictData): string {
  if (outcome_warns) return "tfi-caution";
  return skipped ? "" : "tfi-muted";
}

function Repeats({ finding }: { finding: Finding }) {
  return finding.count > 1 ? <span class="tfi-muted"> ({finding.count} times)</span> : null;
}

function Details({ finding, live }: { finding: Finding; live: boolean }) {
  const inspection = useInspection();
  const { key, op, layer, source } = finding;
  const link = (content: ComponentChildren) =>
    live && finding.node ? (
      <button
        class="tfi-link"
        title={`Show in the tree${finding.path ? `: ${finding.path}` : ""}`}
        onClick={() => inspection.act({ type: "finding", key })}
      >
        {content}
      </button>
    ) : (
      content
    );
  return (
    <>
      {(op ?? layer ?? source) && (
        <p>
          {op && (layer ? <b>{op}</b> : link(<b>{op}</b>))}
          {layer && (op ? " in layer " : "Layer ")}
          {layer
            ? link(layer)
            : op && finding.node && <span class="tfi-muted"> ({finding.node})</span>}
          {source && (op ?? layer) && ", "}
          {source && <SourceLink source={source} />}
          {live && finding.in_layers && (
            <>
              {" · "}
              <button
                class="tfi-link"
                onClick={() => inspection.act({ type: "finding_layer", key })}
              >
                Show the layer
              </button>
            </>
          )}
        </p>
      )}
      {source?.text && <pre class="tfi-code">{source.text}</pre>}
      <p class="tfi-message">{finding.message}</p>
      {finding.why && (
        <p class="tfi-why">
          <b>Why:</b> {finding.why}
        </p>
      )}
      {live && finding.trail.length > 0 && <Trail finding={finding} />}
      {finding.fix && (
        <p class="tfi-fix">
          <b>Fix:</b> {finding.fix}
        </p>
      )}
    </>
  );
}

/** The dumps that the unfit value passed through, from its source to the origin. */
function Trail({ finding: { key, trail } }: { finding: Finding }) {
  const inspection = useInspection();
  return (
    <p class="tfi-hops" role="group" aria-label="Trail">
      <span class="tfi-muted">Trail</span>
      {trail.map(({ hop, label, name }, position) => {
        const leftOut = hop - (trail[position - 1]?.hop ?? -1) - 1;
        return (
          <span key={hop}>
            {position > 0 && (
              <span class="tfi-muted">{leftOut ? `→ ${leftOut} more → ` : "→ "}</span>
            )}
            <button
              class="tfi-link"
              title={name}
              onClick={() => inspection.act({ type: "finding", key, hop })}
            >
              {label}
            </button>
          </span>
        );
      })}
    </p>
  );
}
