"""A real Jupyter kernel that runs cells one at a time."""

import ast
from contextlib import contextmanager
from dataclasses import dataclass

import nbformat
from nbclient import NotebookClient

WIDGET = "application/vnd.jupyter.widget-view+json"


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
def live_kernel(folder):
    client = NotebookClient(
        nbformat.v4.new_notebook(),
        kernel_name="python3",
        timeout=300,
        allow_errors=True,
        resources={"metadata": {"path": str(folder)}},
    )
    client.reset_execution_trackers()
    with client.setup_kernel():
        yield Kernel(client)
