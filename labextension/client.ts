import type { Message, Request, Requests } from "./protocol";

export const GONE = "The kernel has stopped or restarted. Run the cell again to inspect it.";

/** A failure that asking again would not mend. */
export class FinalError extends Error {
  /** Test for this, not for the class: the widget and the extension each bundle their own. */
  readonly final = true;
}

type Buffer = ArrayBuffer | ArrayBufferView;

/** Matches replies to requests. The widget and the extension each add a way to send. */
export abstract class Client {
  // Every page on the kernel sees every reply, and `crypto.randomUUID` is missing on plain http.
  private readonly prefix = Math.random().toString(36).slice(2);
  private count = 0;
  private readonly pending = new Map<
    string,
    { resolve: (result: unknown) => void; reject: (error: unknown) => void }
  >();
  private readonly listeners = new Set<() => void>();

  request<M extends keyof Requests>(
    method: M,
    params: Requests[M]["params"],
  ): Promise<Requests[M]["result"]> {
    const ticket = `${this.prefix}-${this.count++}`;
    const reply = new Promise((resolve, reject) => {
      this.pending.set(ticket, { resolve, reject });
      this.send({ ticket, method, params }).catch(reject);
    });
    return reply.finally(() => this.pending.delete(ticket)) as Promise<Requests[M]["result"]>;
  }

  /** Calls `listener` whenever the answers may have changed. Returns the way to stop. */
  onChange(listener: () => void): () => void {
    this.listeners.add(listener);
    return () => this.listeners.delete(listener);
  }

  protected abstract send(request: Request): Promise<void>;

  protected receive(message: Message, buffers: Buffer[] = []): void {
    const waiting = this.pending.get(message.ticket ?? "");
    if (message.event) {
      this.changed();
    } else if (message.error !== undefined) {
      waiting?.reject(message.final ? new FinalError(message.error) : new Error(message.error));
    } else {
      waiting?.resolve(buffers[0] ?? message.result);
    }
  }

  /** Fails the open requests, whose replies will never come. */
  protected failPending(reason: Error): void {
    for (const { reject } of this.pending.values()) reject(reason);
  }

  protected changed(): void {
    for (const listener of this.listeners) listener();
  }
}

export function asError(thrown: unknown): Error {
  return thrown instanceof Error ? thrown : new Error(String(thrown));
}
