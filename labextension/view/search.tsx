import { useState } from "preact/hooks";
import { asError } from "../client";
import type { SampleTable, ScanProgress, View } from "../protocol";
import { Copy } from "./copy";
import { useAnswer } from "./hooks";
import { useInspection } from "./inspection";
import { Failure, Waiting } from "./status";

const COLUMNS = ["sample", "source", "column", "value", "error"] as const;

/** The button that scans the data, and the scan's progress. */
export function FindSamples({ view: { search, busy } }: { view: View }) {
  const inspection = useInspection();
  const [state, setState] = useState<"asked" | Error>();
  const scan = async () => {
    setState("asked");
    try {
      await inspection.host.client.request("scan", { run: inspection.run });
      setState(undefined);
    } catch (error) {
      setState(asError(error));
    }
    inspection.refresh();
  };
  if (search.progress) return <Progress progress={search.progress} />;
  if (state === "asked") {
    // A kernel with no subshell tells nothing more, and takes no click, until the scan ends.
    const label = busy
      ? "The scan starts when the running cells are done."
      : "Scanning… Interrupt the kernel to stop.";
    return <Waiting label={label} />;
  }
  return (
    <>
      {search.possible && (
        <button
          class="tfi-button"
          title="Try all of this call's data on the last good weights. Nothing is changed."
          onClick={() => void scan()}
        >
          Find all bad samples
        </button>
      )}
      {state && <Failure error={state} />}
    </>
  );
}

function Progress({ progress: { batches, total, bad } }: { progress: ScanProgress }) {
  const inspection = useInspection();
  const [cancelled, setCancelled] = useState(false);
  const cancel = () => {
    setCancelled(true);
    inspection.act({ type: "cancel_scan" });
  };
  const of = total === null ? "" : ` of ${total.toLocaleString("en")}`;
  return (
    <div class="tfi-scanning">
      <progress aria-label="Scan" {...(total ? { value: batches, max: total } : {})} />
      <span class="tfi-muted">
        {batches
          ? `Batch ${batches.toLocaleString("en")}${of}, bad samples so far: ${bad.toLocaleString("en")}`
          : "Starting the scan…"}
      </span>
      <button class="tfi-button" aria-disabled={cancelled} onClick={cancel}>
        {cancelled ? "Cancelling…" : "Cancel"}
      </button>
    </div>
  );
}

/** What the latest scan found. */
export function BadSamples({ view: { search } }: { view: View }) {
  const { host, run } = useInspection();
  const question = search.table ? `${search.table}` : null;
  const { value, error, retry } = useAnswer(question, () =>
    host.client.request("samples", { run }),
  );
  if (error) return <Failure error={error} retry={retry} />;
  if (!value || search.progress) return null;
  return (
    <div class="tfi-samples">
      <p role="status">
        {value.summary} <span class="tfi-caution">{value.unwatched}</span>{" "}
        {value.python && value.rows.length > 0 && <Copy code={value.python} />}
      </p>
      {value.rows.length > 0 && <Table rows={value.rows} />}
      {value.more > 0 && (
        <p class="tfi-muted">
          And {value.more.toLocaleString("en")} more. <code>bad_samples()</code> has them all.
        </p>
      )}
    </div>
  );
}

function Table({ rows }: { rows: SampleTable["rows"] }) {
  const columns = COLUMNS.filter((column) => rows.some((row) => row[column] !== null));
  return (
    <div class="tfi-table" tabIndex={0}>
      <table aria-label="Bad samples">
        <thead>
          <tr>
            {columns.map((column) => (
              <th key={column} scope="col">
                {column}
              </th>
            ))}
          </tr>
        </thead>
        <tbody>
          {rows.map((row, position) => (
            <tr key={position}>
              {columns.map((column) => (
                <td key={column}>{row[column]}</td>
              ))}
            </tr>
          ))}
        </tbody>
      </table>
    </div>
  );
}
