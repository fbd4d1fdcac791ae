import { type Kernel, KernelMessage } from "@jupyterlab/services";

/**
 * A thread of the kernel that answers while a cell runs, or null if the kernel has none to give.
 * It is remembered, so that reloading the page does not leave one behind each time.
 */
export async function openSubshell(kernel: Kernel.IKernelConnection): Promise<string | null> {
  // `kernel.info` has no answer yet if the page was loaded while a cell runs.
  const info: { supported_features?: string[] } =
    (await Promise.race([kernel.info, Promise.resolve(null)])) ??
    (await control(kernel, "kernel_info_request"));
  if (!info.supported_features?.includes("kernel subshells")) return null;
  const slot = `tfinspect-subshell-${kernel.id}`;
  const known = sessionStorage.getItem(slot);
  const open = await control<{ subshell_id?: string[] }>(kernel, "list_subshell_request");
  if (known && open.subshell_id?.includes(known)) return known;
  const made = await control<{ subshell_id?: string }>(kernel, "create_subshell_request");
  if (made.subshell_id) sessionStorage.setItem(slot, made.subshell_id);
  return made.subshell_id ?? null;
}

async function control<Reply>(kernel: Kernel.IKernelConnection, type: string): Promise<Reply> {
  // The three requests are alike, but JupyterLab's types know `kernel_info` on the shell only.
  const message = KernelMessage.createMessage<KernelMessage.IListSubshellRequestMsg>({
    msgType: type as "list_subshell_request",
    channel: "control",
    session: kernel.clientId,
    content: {},
  });
  const reply = await kernel.sendControlMessage(message, true).done;
  return reply.content as Reply;
}
