import { createContext } from "preact";
import { useContext } from "preact/hooks";
import { asError } from "../client";
import type { Host } from "../host";
import type { Action, Row, View } from "../protocol";

const WINDOW = 120;

/** This view's copy of the kernel's `Inspection`, and the actions on their way there. */
export class Inspection {
  view?: View;
  /** Why the view cannot be brought up to date. */
  error?: Error;
  /** Why the latest action failed. */
  refusal?: Error;
  waiting = false;
  private sent: Action[] = [];
  private queued: Action[] = [];
  private stale = false;
  private start = 0;

  constructor(
    readonly host: Host,
    readonly run: string,
    private readonly repaint: () => void,
  ) {}

  /** The actions of a type that the kernel has yet to confirm, to show their effect at once. */
  unconfirmed<T extends Action["type"]>(type: T): Extract<Action, { type: T }>[] {
    return [...this.sent, ...this.queued].filter(
      (action): action is Extract<Action, { type: T }> => action.type === type,
    );
  }

  /** Where a layer's switch stands, counting the flips that are on their way. */
  isIgnored(row: Row): boolean {
    const flips = this.unconfirmed("ignore").filter(({ layer }) => layer === row.name);
    return flips.at(-1)?.ignored ?? row.ignored;
  }

  act(action: Action): void {
    const last = this.queued.at(-1);
    if (last && overrides(action) && overrides(last) && last.type === action.type)
      this.queued.pop();
    this.queued.push(action);
    this.refusal = undefined;
    this.refresh();
    this.repaint();
  }

  /** Fetches the rows around this one. */
  scrollTo(row: number): void {
    const start = Math.max(0, row - WINDOW / 2);
    if (start === this.start && this.waiting) return;
    this.start = start;
    this.refresh();
  }

  refresh(): void {
    this.stale = true;
    if (!this.waiting) void this.fetch();
  }

  private async fetch(): Promise<void> {
    this.waiting = true;
    this.repaint();
    while (this.stale) {
      this.stale = false;
      this.sent = this.queued.splice(0);
      const { run, start, sent: todo } = this;
      try {
        const params = { run, todo, start, count: WINDOW, jumps: this.view?.jumps ?? null };
        this.view = await this.host.client.request("view", params);
        if (this.start === start) this.start = this.view.tree?.start ?? 0;
        this.error = undefined;
      } catch (error) {
        if (todo.length) {
          this.refusal = asError(error);
          this.stale = true;
        } else {
          this.error = asError(error);
        }
      }
      this.sent = [];
      this.repaint();
    }
    this.waiting = false;
  }
}

/** Of several such actions in a row, only the last one matters. */
function overrides(action: Action): boolean {
  if (action.type === "layers") return action.layer !== undefined;
  return action.type === "filter" || (action.type === "move" && typeof action.to === "number");
}

export const InspectionContext = createContext<Inspection | null>(null);

export function useInspection(): Inspection {
  const inspection = useContext(InspectionContext);
  if (!inspection) throw new Error("This component belongs inside an Inspector.");
  return inspection;
}
