import type { ILayoutRestorer, JupyterFrontEnd } from "@jupyterlab/application";
import { type ISessionContextDialogs, Toolbar, WidgetTracker } from "@jupyterlab/apputils";
import { PathExt } from "@jupyterlab/coreutils";
import {
  ABCWidgetFactory,
  type DocumentRegistry,
  DocumentWidget,
  TextModelFactory,
} from "@jupyterlab/docregistry";
import type { Contents, Kernel } from "@jupyterlab/services";
import { Toolbar as UiToolbar } from "@jupyterlab/ui-components";
import { Widget } from "@lumino/widgets";
import { render } from "preact";
import { ICON } from "./icon";
import { Link } from "./link";
import { useAnswer } from "./view/hooks";
import { Failure, Waiting } from "./view/status";
import { Inspector } from "./view/view";

const NAME = "tfinspect";

/** Makes a double click on a `.tfinspect` file open it in a tab, with a kernel of its own. */
export function addFileViewer(
  { docRegistry }: JupyterFrontEnd,
  restorer: ILayoutRestorer | null,
  dialogs: ISessionContextDialogs | null,
): WidgetTracker<DocumentWidget> {
  docRegistry.addFileType({
    name: NAME,
    displayName: "tfinspect run",
    extensions: [".tfinspect"],
    mimeTypes: ["application/octet-stream"],
    fileFormat: "base64",
    icon: ICON,
  });
  docRegistry.addModelFactory(new EmptyModelFactory());
  const factory = new ViewerFactory({
    name: "Tensor Inspector",
    modelName: NAME,
    fileTypes: [NAME],
    defaultFor: [NAME],
    readOnly: true,
    preferKernel: true,
    canStartKernel: true,
    autoStartDefault: true,
    shutdownOnClose: true,
  });
  // A reloaded page opens the tab again, so that its kernel is not left behind.
  const tracker = new WidgetTracker<DocumentWidget>({ namespace: NAME });
  void restorer?.restore(tracker, {
    command: "docmanager:open",
    args: ({ context }) => ({ path: context.path, factory: factory.name }),
    name: ({ context }) => context.path,
  });
  factory.widgetCreated.connect((_, widget) => {
    const { toolbar, context } = widget;
    void tracker.add(widget);
    toolbar.addItem("spacer", UiToolbar.createSpacerItem());
    toolbar.addItem(
      "kernel",
      Toolbar.createKernelNameItem(context.sessionContext, dialogs ?? undefined),
    );
  });
  docRegistry.addWidgetFactory(factory);
  return tracker;
}

/** The kernel reads the file, so the browser neither fetches it nor may save over it. */
class EmptyModelFactory extends TextModelFactory {
  override get name(): string {
    return NAME;
  }

  override get fileFormat(): Contents.FileFormat {
    return null;
  }

  override preferredLanguage(): string {
    return "python";
  }

  override createNew(options?: DocumentRegistry.IModelOptions<never>): DocumentRegistry.ICodeModel {
    const model = super.createNew(options);
    model.readOnly = true;
    return model;
  }
}

class ViewerFactory extends ABCWidgetFactory<DocumentWidget<Viewer>> {
  protected createNewWidget(context: DocumentRegistry.Context): DocumentWidget<Viewer> {
    const widget = new DocumentWidget({ content: new Viewer(context), context });
    widget.title.icon = ICON;
    // Save and Save All do not ask whether a model is read-only, and would end in an error.
    context.save = () => Promise.resolve();
    return widget;
  }
}

class Viewer extends Widget {
  /** Counts the kernels, and their restarts: each has to load the file. */
  private starts = 0;

  constructor(private readonly context: DocumentRegistry.Context) {
    super();
    this.addClass("tfi-panel");
    const restart = () => {
      this.starts++;
      this.update();
    };
    context.sessionContext.kernelChanged.connect(restart, this);
    context.sessionContext.statusChanged.connect((_, status) => {
      if (status === "autorestarting" || status === "restarting") restart();
    }, this);
    context.fileChanged.connect(() => this.update(), this);
    this.update();
  }

  override dispose(): void {
    render(null, this.node);
    super.dispose();
  }

  protected override onUpdateRequest(): void {
    const { sessionContext, contentsModel: file, path } = this.context;
    const kernel = sessionContext.session?.kernel;
    // Reload from Disk gives the file's new time, and then the kernel loads it again.
    const version = `${this.starts} ${file?.last_modified} ${file?.size}`;
    render(
      <div class="tfinspect">
        {kernel ? (
          file && <SavedRun key={version} kernel={kernel} name={PathExt.basename(path)} />
        ) : (
          <p class="tfi-note">
            A Python kernel with tfinspect opens this file. None is running yet.
          </p>
        )}
      </div>,
      this.node,
    );
  }
}

function SavedRun({ kernel, name }: { kernel: Kernel.IKernelConnection; name: string }) {
  const client = Link.to(kernel);
  const { value, error, retry } = useAnswer(name, async () => {
    // The kernel starts in the file's folder. A JSON string is a Python string too.
    const code = `from tfinspect.inspector import open_file\nopen_file(${JSON.stringify(name)})`;
    const { content } = await kernel.requestExecute({ code, store_history: false }).done;
    if (content.status === "error") {
      const lacking = content.ename === "ModuleNotFoundError";
      throw new Error(
        content.evalue + (lacking ? ". Choose a kernel that has tfinspect, above." : ""),
      );
    }
    return (await client.request("runs", {})).at(-1)?.key;
  });
  if (error) return <Failure error={error} retry={retry} />;
  return value ? (
    <Inspector host={{ client }} run={value} />
  ) : (
    <Waiting label="Opening the file…" />
  );
}
