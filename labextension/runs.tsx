import type { ComponentChildren } from "preact";
import { useEffect, useState } from "preact/hooks";
import type { Client } from "./client";
import type { Host } from "./host";
import { NotLoadedError } from "./link";
import type { RunEntry } from "./protocol";
import { useAnswer, useElapsed } from "./view/hooks";
import { Failure, Waiting } from "./view/status";
import { Inspector } from "./view/view";

/** A pick holds until a newer run begins, and outlasts a visit to another notebook. */
const picks = new WeakMap<Client, { key: string; newest: string }>();

/** The sidebar's content: a list of the kernel's runs, and the view of one of them. */
export function Runs({ host }: { host: Host }) {
  const { client } = host;
  const [changes, setChanges] = useState(0);
  const [pick, setPick] = useState(picks.get(client));
  useEffect(() => client.onChange(() => setChanges((n) => n + 1)), [client]);
  const answer = useAnswer(`${changes}`, () =>
    client.request("runs", {}).catch((error: unknown) => {
      if (error instanceof NotLoadedError) return [];
      throw error;
    }),
  );

  const silent = useElapsed(3000);

  const runs = answer.value;
  if (answer.error) {
    return (
      <Frame>
        <Failure error={answer.error} retry={answer.retry} />
      </Frame>
    );
  }
  if (!runs && silent)
    return <NoRun reason="The kernel has told of no runs yet. It may be busy." />;
  if (!runs)
    return (
      <Frame>
        <Waiting />
      </Frame>
    );
  const newest = runs.at(-1);
  if (!newest) return <NoRun reason="This notebook has no runs yet." />;
  const { key } = runs.find((run) => run.key === pick?.key && pick.newest === newest.key) ?? newest;
  const picker = (
    <select
      aria-label="Run"
      value={key}
      onChange={(event) => {
        picks.set(client, { key: event.currentTarget.value, newest: newest.key });
        setPick(picks.get(client));
      }}
    >
      {[...runs].reverse().map((run) => (
        <option key={run.key} value={run.key}>
          {label(run)}
        </option>
      ))}
    </select>
  );
  return (
    <Frame picker={picker}>
      <Inspector key={key} host={host} run={key} />
    </Frame>
  );
}

export function NoRun({ reason }: { reason: string }) {
  return (
    <Frame>
      <div class="tfi-empty">
        <p>{reason}</p>
        <p>To make a run, load the extension:</p>
        <pre class="tfi-code">%load_ext tfinspect</pre>
        <p>Then put the magic on top of a cell that trains:</p>
        <pre class="tfi-code">{"%%tfinspect\nmodel.fit(x, y)"}</pre>
      </div>
    </Frame>
  );
}

function Frame({ picker, children }: { picker?: ComponentChildren; children: ComponentChildren }) {
  return (
    <div class="tfinspect">
      <div class="tfi-header">
        <h2>Tensor Inspector</h2>
        {picker}
      </div>
      {children}
    </div>
  );
}

/** Such as `Run 3 ✕ · fit · Cell [12] · 14:05:31 · net`. */
function label({ number, call, active, error }: RunEntry): string {
  const mark = error ? " ✕" : active ? " …" : "";
  const cell = call?.cell && `Cell [${call.cell}]`;
  const time = call?.began && new Date(call.began * 1000).toTimeString().slice(0, 8);
  return [`Run ${number}${mark}`, call?.kind, cell, time, call?.model].filter(Boolean).join(" · ");
}
