"""The inline widget where there is no sidebar."""

import pytest
from playwright.sync_api import expect

from tests.browser import cells
from tests.browser.lab import bars, origin, switch, visit


@pytest.mark.parametrize("extension", ["with the extension", "over the widget's own comm"])
def test_notebook_7(browser, server, extension):
    with visit(browser, server) as lab:
        if extension != "with the extension":
            lab.page.route("**/extensions/tfinspect/**", lambda route: route.abort())
        lab.start(f"classic-{len(extension)}.ipynb", app="notebook")
        for cell in (cells.SETUP, cells.MODEL, cells.FIT):
            lab.run(cell)
        expect(origin(lab.inline)).to_contain_text("Select")
        switch(lab.inline, "hide_padding").click()
        expect(origin(lab.inline)).to_contain_text("Softmax")
        expect(bars(lab.inline).first).to_be_attached()
        expect(lab.page.get_by_title("Tensor Inspector")).to_have_count(0)

        lab.evaluate("setattr(tfinspect.last(), 'ignored', [])")
        expect(origin(lab.inline)).to_contain_text("Select")
        lab.page.evaluate("jupyterapp.shell.currentWidget.sessionContext.restartKernel()")
        expect(lab.inline.get_by_role("alert")).to_contain_text("stopped or restarted")
