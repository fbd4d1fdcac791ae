"""A real Jupyter kernel that runs cells one at a time."""

import ast
import os
import subprocess
import sys
from contextlib import contextmanager
from dataclasses import dataclass

import nbformat
from nbclient import NotebookClient

WIDGET = "application/vnd.jupyter.widget-view+json"
COLAB_PACKAGES = [
    "ipykernel==6.17.1",
    "ipython==7.34.0",
    "ipywidgets==7.7.1",
    "jupyter-client==7.4.9",
    "traitlets==5.7.1",
    # What those need, and today's releases do not.
    "backcall==0.2.0",
    "decorator==4.4.2",
    "entrypoints==0.4",
    "ipython-genutils==0.2.0",
    "nest-asyncio==1.6.0",
    "pickleshare==0.7.5",
]


def colab_environment(folder):
    """Variables that make a kernel run on Colab's old releases, which are installed in `folder`."""
    options = ["--quiet", "--no-deps", "--python", sys.executable, "--target", folder]
    uv = os.environ.get("UV", "uv")
    subprocess.run([uv, "pip", "install", *options, *COLAB_PACKAGES], check=True)
    path = filter(None, [str(folder), os.environ.get("PYTHONPATH")])
    return {"PYTHONPATH": os.pathsep.join(path)}


@dataclass
class Shown:
    """What one cell showed when it had just run."""

    count: int
    outputs: list

    def of_type(self, mime):
        return [output.data[mime] for output in self.outputs if mime in output.get("data", {})]

    @property
    def inspectors(self):
        return len(self.of_type(WIDGET))

    @property
    def text(self):
        printed = [output.text for output in self.outputs if output.output_type == "stream"]
        return "\n".join(printed + self.of_type("text/plain"))

    @property
    def value(self):
        results = [output for output in self.outputs if output.output_type == "execute_result"]
        return results[0].data["text/plain"] if results else None

    @property
    def error(self):
        return next((output for output in self.outputs if output.output_type == "error"), None)


class Kernel:
    def __init__(self, client):
        self._client = client

    def attempt(self, source):
        cells = self._client.nb.cells
        cells.append(nbformat.v4.new_code_cell(source))
        cell = self._client.execute_cell(cells[-1], len(cells) - 1, execution_count=len(cells))
        return Shown(len(cells), [nbformat.from_dict(output) for output in cell.outputs])

    def run(self, source):
        shown = self.attempt(source)
        assert shown.error is None, "\n".join(shown.error.traceback)
        assert "UsageError" not in shown.text
        return shown

    def evaluate(self, expression):
        return ast.literal_eval(self.run(f"print(repr(({expression})))").text)


@contextmanager
def live_kernel(folder, **environment):
    client = NotebookClient(
        nbformat.v4.new_notebook(),
        kernel_name="python3",
        timeout=300,
        allow_errors=True,
        resources={"metadata": {"path": str(folder)}},
    )
    client.reset_execution_trackers()
    with client.setup_kernel(env=os.environ | environment):
        yield Kernel(client)
