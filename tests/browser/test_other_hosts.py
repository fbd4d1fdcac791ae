"""The inline widget where there is no sidebar."""

import pytest
from playwright.sync_api import expect

from tests.browser import cells
from tests.browser.lab import bars, origin, switch, visit
from tests.live_kernel import colab_environment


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


def test_colabs_releases_with_no_extension_and_no_theme(browser, server, tmp_path):
    server.add_kernel("colab", colab_environment(tmp_path))
    with visit(browser, server) as lab:
        lab.page.route("**/extensions/tfinspect/**", lambda route: route.abort())
        lab.start("colab.ipynb", app="notebook", kernel="colab")
        assert lab.evaluate("__import__('ipywidgets').__version__") == "'7.7.1'"
        for cell in (cells.SETUP, cells.MODEL, cells.FIT):
            lab.run(cell)
        expect(origin(lab.inline)).to_contain_text("Select")
        switch(lab.inline, "hide_padding").click()
        expect(origin(lab.inline)).to_contain_text("Softmax")
        expect(bars(lab.inline).first).to_be_attached()
        expect(lab.notebook.locator(".tfinspect-saved")).to_be_hidden()

        # Another host may have some of JupyterLab's variables, with values for another page.
        lab.page.evaluate("delete document.body.dataset.jpThemeLight")
        lab.page.add_style_tag(content=".tfinspect { --jp-ui-font-color1: white }")
        for theme, paper in [("light", "rgb(255, 255, 255)"), ("dark", "rgb(33, 33, 33)")]:
            lab.page.evaluate("t => document.documentElement.setAttribute('theme', t)", theme)
            expect(lab.inline).to_have_css("background-color", paper)
            assert lab.serious_violations() == []
