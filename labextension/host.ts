import type { Client } from "./client";
import type { Edit, Source } from "./protocol";

/** What the view needs from the page around it. */
export interface Host {
  client: Client;
  /** Puts the cursor on a line of a cell, and says whether the cell was found. */
  reveal?: (source: Source) => Promise<boolean>;
  /** Writes an edit into its cell. */
  apply?: (edit: Edit) => Promise<Applied>;
}

/** What became of an edit: it is in the cell now, it was before, or why it was refused. */
export type Applied = "applied" | "already" | "changed" | "missing" | "locked";

// The widget and the extension are separate bundles, so they meet at a global.
const LENDER = Symbol.for("tfinspect.lender");
type Lender = (commId: string) => Host | undefined;
const page = globalThis as { [LENDER]?: Lender };

/** Offers the extension's links to the inline widgets. Unlike theirs, these answer during a cell. */
export function lendHosts(lender: Lender): void {
  page[LENDER] = lender;
}

export function borrowHost(commId: string): Host | undefined {
  return page[LENDER]?.(commId);
}
