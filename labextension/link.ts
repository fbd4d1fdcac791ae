import { signalToPromise } from "@jupyterlab/coreutils";
import { type Kernel, KernelMessage } from "@jupyterlab/services";
import { PromiseDelegate } from "@lumino/coreutils";
import { Client, FinalError, GONE } from "./client";
import type { Message, Request } from "./protocol";
import { openSubshell } from "./subshell";

const TARGET = "tfinspect";
const OFFLINE = "The connection to the kernel is lost.";
/** These take their turn among the cells: they never slow one, and they can be interrupted. */
const IN_TURN: Request["method"][] = [
  "replay",
  "resume",
  "recompute",
  "recompute_given",
  "scan",
  "find_fix",
  "measure",
];

export class NotLoadedError extends FinalError {}

const links = new WeakMap<Kernel.IKernelConnection, Link>();

/**
 * The extension's end of `tfinspect/inspector/link.py`. It runs no code in the kernel, and sends
 * plain comm messages because JupyterLab's comm objects close the kernel's end with the page.
 */
export class Link extends Client {
  private subshell?: Promise<string | null>;
  /** Whether tfinspect is loaded in the kernel. Unknown until it is heard from or asked for. */
  private loaded?: boolean;
  private finding?: PromiseDelegate<void>;
  /** The id of the kernel's process, which a restart changes. */
  private process?: string;

  static to(kernel: Kernel.IKernelConnection): Link {
    const link = links.get(kernel) ?? new Link(kernel);
    links.set(kernel, link);
    return link;
  }

  private constructor(private readonly kernel: Kernel.IKernelConnection) {
    super();
    kernel.iopubMessage.connect((_, message) => this.hear(message));
    kernel.statusChanged.connect((_, status) => {
      if (status === "restarting" || status === "autorestarting" || status === "dead") this.reset();
    });
    kernel.connectionStatusChanged.connect((_, status) => {
      if (status === "connected") this.changed();
      else this.drop(new Error(OFFLINE));
    });
    kernel.disposed.connect(() => this.reset());
  }

  protected async send(request: Request): Promise<void> {
    const { kernel } = this;
    if (kernel.isDisposed) throw new NotLoadedError(GONE);
    if (kernel.connectionStatus === "disconnected") throw new Error(OFFLINE);
    await this.connected();
    if (this.loaded === undefined) await this.findOut();
    if (!this.loaded) throw new NotLoadedError(GONE);
    const subshell = await (this.subshell ??= openSubshell(kernel).catch((error: unknown) => {
      this.subshell = undefined;
      throw error;
    }));
    const inTurn = IN_TURN.includes(request.method);
    const message = KernelMessage.createMessage<KernelMessage.ICommMsgMsg<"shell">>({
      msgType: "comm_msg",
      channel: "shell",
      session: kernel.clientId,
      subshellId: inTurn ? null : subshell,
      content: { comm_id: `${TARGET}.${inTurn ? "shell" : "subshell"}`, data: request as never },
    });
    kernel.sendShellMessage(message, false).done.catch(() => undefined);
  }

  private async connected(): Promise<void> {
    while (this.kernel.connectionStatus === "connecting") {
      await signalToPromise(this.kernel.connectionStatusChanged);
    }
  }

  private hear(message: KernelMessage.IIOPubMessage): void {
    const ours =
      KernelMessage.isCommMsgMsg(message) && message.content.comm_id.startsWith(`${TARGET}.`);
    // Only the page that asks for a restart is told of it. The others see another process answer.
    if (
      ours ||
      (KernelMessage.isStatusMsg(message) && message.content.execution_state === "busy")
    ) {
      const before = this.process;
      this.process = message.header.session;
      if (before !== undefined && before !== this.process) {
        this.reset();
        this.loaded = undefined; // This page may have been offline while it was loaded.
      }
    }
    if (!ours) return;
    const data: Message = message.content.data;
    const known = this.loaded;
    this.settle(true);
    if (!known || data.event !== "connected") this.receive(data, message.buffers);
  }

  /**
   * Asks whether tfinspect was loaded before this page was. The question waits its turn, since any
   * other way makes a busy kernel look idle. Amid a long cell, tfinspect speaks up by itself.
   */
  private findOut(): Promise<void> {
    if (this.finding) return this.finding.promise;
    const finding = (this.finding = new PromiseDelegate<void>());
    this.kernel.requestCommInfo({ target_name: TARGET }).then(
      ({ content }) => {
        const found = content.status === "ok" && Object.keys(content.comms).length > 0;
        if (this.finding === finding) this.settle(found);
      },
      () => this.finding === finding && this.drop(new Error(OFFLINE)),
    );
    return finding.promise;
  }

  private settle(loaded: boolean): void {
    this.loaded = loaded;
    this.finding?.resolve();
    this.finding = undefined;
  }

  private reset(): void {
    this.settle(false);
    this.drop(new NotLoadedError(GONE));
  }

  private drop(reason: Error): void {
    this.subshell = this.finding = undefined;
    this.failPending(reason);
    this.changed();
  }
}
