import type { INotebookTracker, NotebookPanel } from "@jupyterlab/notebook";
import { Widget } from "@lumino/widgets";
import { render } from "preact";
import type { Host } from "./host";
import { ICON } from "./icon";
import { Link } from "./link";
import { reveal } from "./reveal";
import { NoRun, Runs } from "./runs";

export function hostOf(panel: NotebookPanel): Host | undefined {
  const kernel = panel.sessionContext.session?.kernel;
  return kernel ? { client: Link.to(kernel), reveal: (line) => reveal(panel, line) } : undefined;
}

/** Follows the active notebook. While it is hidden it asks the kernel nothing. */
export class Sidebar extends Widget {
  private panel: NotebookPanel | null = null;

  constructor(private readonly notebooks: INotebookTracker) {
    super();
    this.id = "tfinspect-sidebar";
    this.title.caption = "Tensor Inspector";
    this.title.icon = ICON;

    this.addClass("tfi-panel");
    this.addClass("tfi-sidebar");
    notebooks.currentChanged.connect(this.follow);
    this.follow();
  }

  protected override onAfterShow(): void {
    this.update();
  }

  protected override onAfterHide(): void {
    render(null, this.node);
  }

  protected override onUpdateRequest(): void {
    if (!this.isVisible) return;
    const panel = this.panel?.isDisposed ? null : this.panel;
    const host = panel && hostOf(panel);
    render(
      host ? (
        <Runs key={`${panel.id} ${panel.sessionContext.session?.kernel?.id}`} host={host} />
      ) : (
        <NoRun reason={panel ? "This notebook has no kernel." : "No notebook is open."} />
      ),
      this.node,
    );
  }

  private readonly follow = (): void => {
    this.panel?.sessionContext.kernelChanged.disconnect(this.follow);
    this.panel = this.notebooks.currentWidget;
    this.panel?.sessionContext.kernelChanged.connect(this.follow);
    this.update();
  };
}
