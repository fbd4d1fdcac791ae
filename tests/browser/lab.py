"""A real Jupyter server, a real Chromium, and the few moves that a test makes in them."""

import json
import os
import secrets
import shutil
import subprocess
import sys
import time
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

import nbformat
from playwright.sync_api import expect, sync_playwright

from tests.browser import cells

ROOT = Path(__file__).parents[2]
PATIENCE = 90_000
BROWSER_FLAGS = [
    "--disable-gpu",
    "--disable-quic",
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-sync",
]
SERVER_FLAGS = [
    "--no-browser",
    "--ServerApp.allow_root=True",
    "--ServerApp.ip=127.0.0.1",
    "--ServerApp.port=0",
    "--LabApp.expose_app_in_browser=True",
    "--JupyterNotebookApp.expose_app_in_browser=True",
    "--LabApp.news_url=None",
    "--LabApp.extension_manager=readonly",
    "--LabApp.check_for_updates_class=jupyterlab.NeverCheckForUpdate",
]
BUSY = "jupyterapp.shell.currentWidget.sessionContext.session.kernel.status === 'busy'"

expect.set_options(timeout=PATIENCE / 3)


@dataclass
class Server:
    url: str
    token: str
    folder: Path

    def add_kernel(self, name, environment):
        """Offer a further kernel: this Python, with other environment variables."""
        place = self.folder.parent / "jupyter_data_dir/kernels" / name
        place.mkdir(parents=True)
        command = [sys.executable, "-m", "ipykernel_launcher", "-f", "{connection_file}"]
        spec = {"argv": command, "display_name": name, "language": "python", "env": environment}
        (place / "kernel.json").write_text(json.dumps(spec))


@contextmanager
def jupyter_server(home, python=sys.executable):
    """JupyterLab and Notebook 7 on a free port, with none of the user's own settings."""
    folder, token = home / "notebooks", secrets.token_hex()
    folder.mkdir()
    places = ["JUPYTER_CONFIG_DIR", "JUPYTER_DATA_DIR", "JUPYTER_RUNTIME_DIR", "IPYTHONDIR"]
    environment = {
        **os.environ,
        **{name: str(home / name.lower()) for name in places},
        "JUPYTER_TOKEN": token,
        "TF_CPP_MIN_LOG_LEVEL": "3",
    }
    settings = home / "jupyter_config_dir/lab/user-settings/@jupyterlab/apputils-extension"
    settings.mkdir(parents=True)
    (settings / "notification.jupyterlab-settings").write_text('{"fetchNews": "false"}')
    log = home / "server.log"
    with log.open("w") as output:
        command = [python, "-m", "jupyterlab", *SERVER_FLAGS]
        process = subprocess.Popen(command, cwd=folder, env=environment, stderr=output)
    try:
        deadline = time.monotonic() + PATIENCE / 1000
        while not list(home.glob("jupyter_runtime_dir/jpserver-*.html")):
            assert process.poll() is None, log.read_text()
            assert time.monotonic() < deadline, log.read_text()
            time.sleep(0.1)
        (info,) = home.glob("jupyter_runtime_dir/jpserver-*.json")
        yield Server(json.loads(info.read_text())["url"], token, folder)
    finally:
        process.terminate()
        process.wait()


@contextmanager
def chromium():
    path = os.environ.get("TFINSPECT_CHROMIUM") or shutil.which("chromium")
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=path, args=BROWSER_FLAGS)
        yield browser
        browser.close()


@contextmanager
def visit(browser, server, **options):
    """A page of its own. Its kernels end with it."""
    context = browser.new_context(**{"viewport": {"width": 1400, "height": 1100}, **options})
    context.grant_permissions(["clipboard-read", "clipboard-write"])
    context.set_default_timeout(PATIENCE)
    try:
        with own_kernels(context, server):
            yield Lab(context.new_page(), server)
    finally:
        context.close()


@contextmanager
def own_kernels(context, server):
    """Ends the kernels that are started within the block."""
    url, query = f"{server.url}api/sessions", {"token": server.token}

    def sessions():
        return {session["id"] for session in context.request.get(url, params=query).json()}

    earlier = sessions()
    try:
        yield
    finally:
        for session in sessions() - earlier:
            context.request.delete(f"{url}/{session}", params=query)


class Lab:
    def __init__(self, page, server):
        self.page, self.server = page, server
        self.sidebar = page.locator("#tfinspect-sidebar")
        self.notebook = page.locator(".jp-NotebookPanel:not(.lm-mod-hidden)")
        self.inline = self.notebook.locator(".tfinspect").last
        self.requests, self.errors, self._has_fitted = [], [], False
        page.on("request", lambda request: self.requests.append(request.url))
        page.on("pageerror", lambda error: self.errors.append(error.stack))
        page.on("dialog", lambda dialog: dialog.accept())

    def start(self, name, app="lab", kernel="python3"):
        """Load the page with a new notebook."""
        self._write(name, kernel)
        route = f"lab/workspaces/{secrets.token_hex(4)}/tree" if app == "lab" else "notebooks"
        self.page.goto(f"{self.server.url}{route}/{name}?token={self.server.token}")
        self.wait_for_notebook(name)
        if app == "lab":
            self.page.evaluate("jupyterapp.shell.collapseLeft()")

    def open(self, name):
        self._write(name)
        self.command("docmanager:open", path=name)
        self.wait_for_notebook(name)

    def wait_for_notebook(self, name):
        self.page.wait_for_function(
            """name => {
                const panel = window.jupyterapp?.shell.currentWidget;
                return panel?.context?.path === name && panel.context.isReady
                    && panel.sessionContext.session?.kernel?.connectionStatus === "connected";
            }""",
            arg=name,
        )
        expect(self.page.locator("#jupyterlab-splash")).to_have_count(0)

    def command(self, name, **arguments):
        self.page.evaluate(
            "async ([name, args]) => { await jupyterapp.commands.execute(name, args); }",
            [name, arguments],
        )

    def run(self, source, wait=True, strip=True):
        """Add a cell at the end and run it. Gives its text, and fails if it raises."""
        outputs = self.page.evaluate(
            """async ([source, wait]) => {
                const notebook = jupyterapp.shell.currentWidget.content;
                const metadata = { trusted: true };
                notebook.model.sharedModel.addCell({ cell_type: "code", source, metadata });
                notebook.activeCellIndex = notebook.widgets.length - 1;
                const cell = notebook.activeCell;
                const running = jupyterapp.commands.execute("notebook:run-cell");
                if (!wait) return [];
                await running;
                return cell.model.outputs.toJSON();
            }""",
            [source.strip() if strip else source, wait],
        )
        raised = [line for output in outputs for line in output.get("traceback", [])]
        assert not raised, "\n".join(raised)
        texts = (o.get("text") or o.get("data", {}).get("text/plain", "") for o in outputs)
        return "".join("".join(text) for text in texts).strip()

    def show(self, source):
        """Run a cell that fails, and give its inspector once that has opened at the origin."""
        self.run(source)
        expect(origin(self.inline)).to_be_visible()
        self.inline.scroll_into_view_if_needed()
        return self.inline

    def show_failed_fit(self):
        """The inspector of `cells.FIT`. That runs once, and later tests get the same run."""
        if not self._has_fitted:
            self._has_fitted = True
            return self.show(f"{cells.FIT}failed_fit = tfinspect.last()")
        return self.show("afresh(failed_fit)")

    def evaluate(self, expression):
        """An expression's `repr`, with no cell to scroll the notebook."""
        result = self.page.evaluate(
            """async value => {
                const { kernel } = jupyterapp.shell.currentWidget.sessionContext.session;
                const request = { code: "", silent: true, user_expressions: { value } };
                for (;;) {  // What waits behind a cell that raises is aborted.
                    const { content } = await kernel.requestExecute(request).done;
                    if (content.status !== "aborted") return content.user_expressions.value;
                }
            }""",
            expression,
        )
        assert result["status"] == "ok", result
        return result["data"]["text/plain"]

    def edit_cell(self, index, source, run=False, strip=True):
        self.page.evaluate(
            """([index, source]) => {
                const notebook = jupyterapp.shell.currentWidget.content;
                notebook.activeCellIndex = index;
                notebook.activeCell.model.sharedModel.setSource(source);
            }""",
            [index, source.strip() if strip else source],
        )
        if run:
            self.command("notebook:run-cell")

    def source_of(self, index):
        return self.page.evaluate(
            "n => jupyterapp.shell.currentWidget.model.sharedModel.cells[n].getSource()", index
        )

    def reload(self, name):
        """Other tabs are closed, since the layout that comes back may be an older one."""
        self.save()
        self.page.reload()
        self.page.wait_for_function("!!window.jupyterapp")
        self.page.evaluate("async () => { await jupyterapp.restored; }")
        self.close_all_but(name)

    def delete_cells_after(self, count):
        self.page.evaluate(
            """count => {
                const { sharedModel } = jupyterapp.shell.currentWidget.model;
                sharedModel.deleteCellRange(count, sharedModel.cells.length);
            }""",
            count,
        )

    def close_all_but(self, name):
        self.page.evaluate(
            """name => {
                for (const tab of [...jupyterapp.shell.widgets("main")]) {
                    if (tab.context?.path !== name) tab.dispose();
                }
                jupyterapp.shell.collapseLeft();
            }""",
            name,
        )
        self.open(name)

    def show_sidebar(self):
        self.command("tfinspect:open")
        expect(self.sidebar).to_be_visible()

    def set_theme(self, theme):
        self.command("apputils:change-theme", theme=f"JupyterLab {theme}")
        expect(self.page.locator(f'body[data-jp-theme-name="JupyterLab {theme}"]')).to_be_attached()
        expect(self.page.locator("#jupyterlab-splash")).to_have_count(0)

    def save(self):
        self.page.evaluate("jupyterapp.shell.currentWidget.context.save()")

    def serious_violations(self):
        """What axe finds in the inspectors on the page."""
        self.page.add_script_tag(path=ROOT / "node_modules/axe-core/axe.min.js")
        found = self.page.evaluate("axe.run('.tfinspect')")["violations"]
        return [
            (violation["id"], node["html"], node["failureSummary"])
            for violation in found
            for node in violation["nodes"]
            if violation["impact"] in ("serious", "critical")
        ]

    def picture(self, target, name, width=None):
        if folder := os.environ.get("TFINSPECT_PICTURES"):
            if width:
                self.inline.evaluate("(view, width) => view.style.width = `${width}px`", width)
            self.page.mouse.move(0, 0)
            self.page.evaluate("document.activeElement.blur()")
            self.page.wait_for_timeout(1500)
            target.screenshot(path=Path(folder) / f"{name}.png")

    def _write(self, name, kernel="python3"):
        path = self.server.folder / name
        if not path.exists():
            cells = [nbformat.v4.new_markdown_cell(f"# {path.stem}")]
            metadata = {
                "kernelspec": {"name": kernel, "display_name": kernel, "language": "python"}
            }
            nbformat.write(nbformat.v4.new_notebook(metadata=metadata, cells=cells), path)


def findings(view):
    return view.get_by_role("region", name="Findings")


def tensor(view):
    return view.get_by_role("region", name="Tensor", exact=True)


def origin(view):
    return view.locator('[role="treeitem"][aria-current="true"]')


def selected(view):
    return view.locator('[role="treeitem"][aria-selected="true"]')


def row(view, label):
    named = view.page.locator(".tfi-label").get_by_text(label, exact=True)
    return view.get_by_role("treeitem").filter(has=named).first


def switch(view, layer):
    return view.get_by_role("switch", name=f"Ignore {layer}", exact=True).first


def search(view):
    return view.get_by_role("searchbox", name="Filter nodes")


def bars(view):
    return tensor(view).locator(".tfi-histogram .bars .point")


def button(view, name):
    return findings(view).get_by_role("button", name=name)
