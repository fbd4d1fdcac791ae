import type { ILabShell } from "@jupyterlab/application";
import type { WidgetTracker } from "@jupyterlab/apputils";
import type { DocumentWidget } from "@jupyterlab/docregistry";
import type { INotebookTracker, NotebookPanel } from "@jupyterlab/notebook";
import { Widget } from "@lumino/widgets";
import { render } from "preact";
import { apply } from "./apply";
import type { Host } from "./host";
import { ICON } from "./icon";
import { Link } from "./link";
import { reveal } from "./reveal";
import { NoRun, Runs } from "./runs";

export function hostOf(panel: NotebookPanel): Host | undefined {
  const kernel = panel.sessionContext.session?.kernel;
  if (!kernel) return undefined;
  return {
    client: Link.to(kernel),
    reveal: (line) => reveal(panel, line),
    apply: (edit) => apply(panel, edit),
  };
}

/** Follows the notebook or the saved run that is in front. While hidden it asks nothing. */
export class Sidebar extends Widget {
  private file: DocumentWidget | null = null;
  private followed: DocumentWidget | NotebookPanel | null = null;

  constructor(
    private readonly shell: ILabShell,
    private readonly notebooks: INotebookTracker,
    private readonly files: WidgetTracker<DocumentWidget>,
  ) {
    super();
    this.id = "tfinspect-sidebar";
    this.title.caption = "Tensor Inspector";
    this.title.icon = ICON;

    this.addClass("tfi-panel");
    this.addClass("tfi-sidebar");
    notebooks.currentChanged.connect(this.follow);
    shell.currentChanged.connect(this.follow);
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
    const notebook = this.notebooks.currentWidget;
    const tab = this.followed?.isDisposed ? null : this.followed;
    const kernel = tab?.context.sessionContext.session?.kernel;
    const host =
      notebook && tab === notebook ? hostOf(notebook) : kernel && { client: Link.to(kernel) };
    const lack = `This ${this.file ? "saved run" : "notebook"} has no kernel.`;
    render(
      tab && host ? (
        <Runs key={`${tab.id} ${kernel?.id}`} host={host} />
      ) : (
        <NoRun reason={tab ? lack : "No notebook is open."} />
      ),
      this.node,
    );
  }

  private readonly follow = (): void => {
    this.followed?.context.sessionContext.kernelChanged.disconnect(this.follow);
    this.file = this.files.find((tab) => tab === this.shell.currentWidget) ?? null;
    this.followed = this.file ?? this.notebooks.currentWidget;
    this.followed?.context.sessionContext.kernelChanged.connect(this.follow);
    this.update();
  };
}
