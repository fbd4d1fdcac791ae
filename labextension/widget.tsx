import type { AnyModel, RenderProps } from "@anywidget/types";
import { render } from "preact";
import { Client, GONE } from "./client";
import { borrowHost } from "./host";
import type { Message, Request, Verdict } from "./protocol";
import { Inspector } from "./view/view";

/** The traits of `InspectorWidget` in `tfinspect/inspector/widget.py`. */
interface Traits {
  run: string;
  verdict: Verdict;
  comm_id: string;
}

/** Talks over the widget's own comm, where the extension is not there to lend its link. */
class WidgetClient extends Client {
  private live = true;

  constructor(private readonly model: AnyModel<Traits>) {
    super();
    model.on("msg:custom", (message: Message, buffers) => this.receive(message, buffers));
    model.on("comm_live_update", () => {
      this.live = false;
      this.abandon(GONE);
    });
  }

  protected send(request: Request): Promise<void> {
    if (!this.live) return Promise.reject(new Error(GONE));
    this.model.send(request);
    return Promise.resolve();
  }
}

export default {
  render({ model, el }: RenderProps<Traits>) {
    const name = model.get("comm_id");
    const host = borrowHost(name) ?? { client: new WidgetClient(model) };
    // The same verdict follows as plain HTML, for when this widget is gone.
    const saved = `.${CSS.escape(name)}`;
    render(
      <div class="tfinspect tfi-inline" data-lm-suppress-shortcuts="true">
        <style>{`${saved}, .jp-OutputArea-child:has(${saved}) { display: none !important; }`}</style>
        <Inspector host={host} run={model.get("run")} verdict={model.get("verdict")} />
      </div>,
      el,
    );
    return () => render(null, el);
  },
};
