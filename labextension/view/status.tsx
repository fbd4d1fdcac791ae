import { useElapsed } from "./hooks";

/** Nothing for a quick answer, then progress, and in the end words that do not spin. */
export function Waiting({ label }: { label?: string }) {
  const slow = useElapsed(400);
  const stuck = useElapsed(15_000) && !label;
  if (!slow) return null;
  return (
    <div class="tfi-waiting" role="status">
      {!stuck && <div class="tfi-progress" />}
      {stuck
        ? "The kernel has not answered. It may be busy, or it may have stopped."
        : (label ?? "Waiting for the kernel…")}
    </div>
  );
}

export function Failure({ error, retry }: { error: Error | string; retry?: () => void }) {
  return (
    <div class="tfi-failure" role="alert">
      {error instanceof Error ? error.message : error}{" "}
      {retry && !(error instanceof Error && "final" in error) && (
        <button class="tfi-link" onClick={retry}>
          Try again
        </button>
      )}
    </div>
  );
}

export function Badges({ badges, ignored }: { badges: string[]; ignored: boolean }) {
  return (
    <>
      {badges.map((badge) => (
        <span
          key={badge}
          class={`tfi-badge ${ignored && !badge.startsWith("NaN") ? "tfi-quiet" : ""}`}
        >
          {badge}
        </span>
      ))}
    </>
  );
}
