from pathlib import Path

import keras
import pytest
from playwright.sync_api import expect

from tests import models
from tests.browser import cells
from tests.browser.lab import chromium, jupyter_server, visit


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    """One worker takes them all, so that they share a server and a browser.

    JupyterLab has races of its own on a busy machine, so a test gets a second try. The summary
    lists each one that needed it.
    """
    for item in items:
        if item.path.parent == Path(__file__).parent:
            item.add_marker(pytest.mark.xdist_group("browser"))
            item.add_marker(pytest.mark.flaky(reruns=1))


@pytest.fixture(scope="package")
def server(tmp_path_factory):
    with jupyter_server(tmp_path_factory.mktemp("jupyter")) as started:
        yield started


@pytest.fixture(scope="package")
def browser():
    # Playwright holds an event loop while it runs, which tests in other folders must not meet.
    with chromium() as launched:
        yield launched


@pytest.fixture(scope="package")
def shared_lab(browser, server):
    with visit(browser, server) as lab:
        lab.start("shared.ipynb")
        lab.page.get_by_title("Tensor Inspector").click()
        expect(lab.sidebar).to_contain_text("%%tfinspect")
        for cell in (cells.SETUP, cells.MODEL, cells.HOUSES + cells.HELPERS):
            lab.run(cell)
        lab.save()  # Some tests reload the page.
        yield lab
        assert [error for error in lab.errors if "tfinspect" in error or "blob:" in error] == []


@pytest.fixture
def lab(shared_lab):
    """One notebook for most tests, with TensorFlow loaded, the sidebar shut and no outputs."""
    for path in shared_lab.server.folder.iterdir():
        if path.is_file() and not path.suffix:  # A cell of a second try must wait for it again.
            path.unlink()
    shared_lab.delete_cells_after(4)
    shared_lab.page.evaluate("jupyterapp.shell.collapseRight()")
    return shared_lab


@pytest.fixture(scope="package")
def saved(server):
    """A saved run, for the tests whose kernels can do without TensorFlow."""
    x, y = models.data()
    x[9, 0] = 0
    twice = models.Apply(lambda x: x - x, name="twice")
    model = models.net(models.Apply(keras.ops.log, name="log"), twice)
    models.watched_fit(model, x, y).save(server.folder / "nan.tfinspect")
    return server.folder / "nan.tfinspect"
