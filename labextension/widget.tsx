import type { AnyModel, RenderProps } from "@anywidget/types";
import { render } from "preact";
import { Client, FinalError, GONE } from "./client";
import { borrowHost } from "./host";
import type { Message, Request, Verdict } from "./protocol";
import { Inspector } from "./view/view";

/** The traits of `InspectorWidget` in `tfinspect/inspector/widget.py`. */
interface Traits {
  run: string;
  verdict: Verdict;
  comm_id: string;
}

/** How long a kernel that seems gone has to prove otherwise. */
const GRACE = 2000;

/** Talks over the widget's own comm, where the extension is not there to lend its link. */
class WidgetClient extends Client {
  /** Hosts differ in whether and when they send `comm_live_update`, so it only raises a doubt. */
  private doubted = false;

  constructor(private readonly model: AnyModel<Traits>) {
    super();
    model.on("msg:custom", (message: Message, buffers) => {
      this.doubted = false;
      this.receive(message, buffers);
    });
    model.on("comm_live_update", () => {
      this.doubted = true;
      this.giveUpSoon();
      this.changed();
    });
  }

  protected send(request: Request): Promise<void> {
    if (this.doubted) this.giveUpSoon();
    try {
      this.model.send(request);
      return Promise.resolve();
    } catch {
      return Promise.reject(new FinalError(GONE));
    }
  }

  private giveUpSoon(): void {
    setTimeout(() => this.doubted && this.failPending(new FinalError(GONE)), GRACE);
  }
}

/**
 * The notebook's shortcuts are off in the view, where "b" finds a row and must not add a cell. Those
 * of the whole application, such as Ctrl+S, are handed on from outside it.
 */
function passOn(event: KeyboardEvent): void {
  if (!(event.ctrlKey || event.metaKey) || event.defaultPrevented) return;
  if (!document.body.dispatchEvent(new KeyboardEvent(event.type, event))) event.preventDefault();
}

export default {
  render({ model, el }: RenderProps<Traits>) {
    const name = model.get("comm_id");
    const host = borrowHost(name) ?? { client: new WidgetClient(model) };
    // The same verdict follows as plain HTML, for when this widget is gone. In JupyterLab, which
    // may show a copy of the notebook too, the style sheet hides it by its place instead.
    const saved = `.${CSS.escape(name)}:not(.jp-OutputArea-child *)`;
    render(
      <div class="tfinspect tfi-inline" data-lm-suppress-shortcuts="true" onKeyDown={passOn}>
        <style>{`${saved} { display: none !important; }`}</style>
        <Inspector host={host} run={model.get("run")} verdict={model.get("verdict")} />
      </div>,
      el,
    );
    return () => render(null, el);
  },
};
