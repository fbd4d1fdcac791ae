import { useEffect, useState } from "preact/hooks";

/** A link that copies some Python. */
export function Copy({ code, label = "Copy as Python" }: { code: string; label?: string }) {
  const [state, setState] = useState<"copied" | "refused">();
  useEffect(() => {
    const timer = setTimeout(() => setState((now) => (now === "copied" ? undefined : now)), 2000);
    return () => clearTimeout(timer);
  }, [state]);
  const copy = async () => {
    try {
      await navigator.clipboard.writeText(code);
      setState("copied");
    } catch {
      setState("refused"); // Pages on plain http have no clipboard.
    }
  };
  return (
    <>
      <button class="tfi-link" title={code} onClick={() => void copy()}>
        {label}
      </button>{" "}
      <span class="tfi-muted" role="status">
        {state === "copied" && "Copied"}
      </span>
      {state === "refused" && <pre class="tfi-code tfi-copy">{code}</pre>}
    </>
  );
}
