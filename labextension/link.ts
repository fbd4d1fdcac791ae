import { signalToPromise } from "@jupyterlab/coreutils";
import { type Kernel, KernelMessage } from "@jupyterlab/services";
import { Client, GONE } from "./client";
import type { Request } from "./protocol";
import { openSubshell } from "./subshell";

const TARGET = "tfinspect";
const OFFLINE = "The connection to the kernel is lost.";

export class NotLoadedError extends Error {}

const links = new WeakMap<Kernel.IKernelConnection, Link>();

/**
 * The extension's end of `tfinspect/inspector/link.py`. It runs no code in the kernel, and sends
 * plain comm messages because JupyterLab's comm objects close the kernel's end with the page.
 */
export class Link extends Client {
  private subshell?: Promise<string | null>;
  private loaded?: boolean;

  static to(kernel: Kernel.IKernelConnection): Link {
    const link = links.get(kernel) ?? new Link(kernel);
    links.set(kernel, link);
    return link;
  }

  private constructor(private readonly kernel: Kernel.IKernelConnection) {
    super();
    kernel.iopubMessage.connect((_, message) => {
      if (KernelMessage.isCommMsgMsg(message) && message.content.comm_id.startsWith(`${TARGET}.`)) {
        this.loaded = true;
        this.receive(message.content.data, message.buffers);
      }
    });
    kernel.statusChanged.connect((_, status) => {
      if (status === "restarting" || status === "autorestarting" || status === "dead") this.reset();
    });
    kernel.connectionStatusChanged.connect((_, status) => {
      if (status === "connected") this.changed();
      else this.drop(OFFLINE);
    });
    kernel.disposed.connect(() => this.reset());
  }

  protected async send(request: Request): Promise<void> {
    const { kernel } = this;
    if (kernel.isDisposed || this.loaded === false) throw new NotLoadedError(GONE);
    if (kernel.connectionStatus === "disconnected") throw new Error(OFFLINE);
    await this.connected();
    const subshell = await (this.subshell ??= openSubshell(kernel).catch((error: unknown) => {
      this.subshell = undefined;
      throw error;
    }));
    this.loaded ??= (await this.probe(subshell)) || this.loaded === true;
    if (!this.loaded) throw new NotLoadedError(GONE);
    // A replay takes its turn among the cells: it never slows one, and it can be interrupted.
    const inTurn = request.method === "replay" || request.method === "recompute";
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

  /** Whether tfinspect was loaded before this page was. From then on, its events tell. */
  private async probe(subshellId: string | null): Promise<boolean> {
    const message = KernelMessage.createMessage<KernelMessage.ICommInfoRequestMsg>({
      msgType: "comm_info_request",
      channel: "shell",
      session: this.kernel.clientId,
      subshellId,
      content: { target_name: TARGET },
    });
    const reply = await this.kernel.sendShellMessage(message, true).done;
    const { content } = reply as KernelMessage.ICommInfoReplyMsg;
    return content.status === "ok" && Object.keys(content.comms).length > 0;
  }

  private reset(): void {
    this.loaded = false;
    this.drop(GONE);
  }

  private drop(reason: string): void {
    this.subshell = undefined;
    this.abandon(reason);
  }
}
