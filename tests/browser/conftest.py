from pathlib import Path

import pytest

from tests.browser.lab import chromium, jupyter_server, visit


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    """One worker takes them all, so that they share a server and a browser."""
    for item in items:
        if item.path.parent == Path(__file__).parent:
            item.add_marker(pytest.mark.xdist_group("browser"))


@pytest.fixture(scope="session")
def server(tmp_path_factory):
    with jupyter_server(tmp_path_factory.mktemp("jupyter")) as started:
        yield started


@pytest.fixture(scope="module")
def browser():
    # Playwright holds an event loop while it runs, which tests in other modules must not meet.
    with chromium() as launched:
        yield launched


@pytest.fixture(scope="module")
def lab(browser, server):
    with visit(browser, server) as visiting:
        yield visiting
        assert [
            error for error in visiting.errors if "tfinspect" in error or "blob:" in error
        ] == []
