"""The inline widget where there is no sidebar."""

import json
from base64 import b64encode

import pytest
from playwright.sync_api import expect

from tests import models
from tests.browser import cells
from tests.browser.lab import bars, origin, switch, visit
from tests.live_kernel import colab_environment
from tfinspect.inspector import protocol, registry


@pytest.mark.parametrize("extension", ["with the extension", "over the widget's own comm"])
def test_notebook_7(browser, server, saved, extension):
    with visit(browser, server) as lab:
        if extension != "with the extension":
            lab.page.route("**/extensions/tfinspect/**", lambda route: route.abort())
        lab.start(f"classic-{len(extension)}.ipynb", app="notebook")
        switch(lab.show(cells.LOAD), "log").click()
        expect(origin(lab.inline)).to_contain_text("Sub")
        expect(bars(lab.inline).first).to_be_attached()
        expect(lab.page.get_by_title("Tensor Inspector")).to_have_count(0)

        lab.evaluate("setattr(tfinspect.last(), 'ignored', [])")
        expect(origin(lab.inline)).to_contain_text("Log")
        lab.page.evaluate("jupyterapp.shell.currentWidget.sessionContext.restartKernel()")
        expect(lab.inline.get_by_role("alert")).to_contain_text("stopped or restarted")


def test_colabs_releases_without_the_extension(browser, server, tmp_path):
    server.add_kernel("colab", colab_environment(tmp_path))
    with visit(browser, server) as lab:
        lab.page.route("**/extensions/tfinspect/**", lambda route: route.abort())
        lab.start("colab.ipynb", app="notebook", kernel="colab")
        assert lab.evaluate("__import__('ipywidgets').__version__") == "'7.7.1'"
        lab.run(cells.SETUP + cells.MODEL)
        switch(lab.show(cells.FIT), "hide_padding").click()
        expect(origin(lab.inline)).to_contain_text("Softmax")
        expect(bars(lab.inline).first).to_be_attached()
        expect(lab.notebook.locator(".tfinspect-saved")).to_be_hidden()
        lab.inline.get_by_role("button", name="Find all bad samples").click()
        expect(lab.inline.get_by_role("table", name="Bad samples")).to_contain_text("6789")


# A widget host that has none of Jupyter's page. The test's own process answers, as its kernel.
BARE_HOST = """async ([code, traits]) => {
    const url = URL.createObjectURL(new Blob([code], { type: "text/javascript" }));
    const handlers = (window.handlers = {});
    const model = {
        get: (name) => traits[name],
        on: (event, handler) => (handlers[event] = handler),
        send: async (request) => {
            const [reply, buffers] = await answer(request);
            const decode = (text) => Uint8Array.from(atob(text), (c) => c.charCodeAt(0));
            handlers["msg:custom"](reply, buffers.map(decode));
        },
    };
    (await import(url)).default.render({ model, el: document.querySelector("main") });
}"""


def test_a_host_with_no_theme_whose_comm_live_update_means_nothing(browser, server):
    def answer(request):
        reply, buffers = protocol.answer(request)
        return json.loads(json.dumps([reply, [b64encode(data).decode() for data in buffers]]))

    run = models.watched_predict(models.log_net(), 0 * models.data()[0])
    traits = {"run": registry.inspection_of(run).key, "comm_id": "bare"}
    with visit(browser, server) as lab:
        page, view = lab.page, lab.page.locator(".tfinspect")
        page.set_content('<main style="--jp-ui-font-color1: white"></main>')
        page.add_style_tag(path=protocol.STATIC / "widget.css")
        page.expose_function("answer", answer)
        page.evaluate(BARE_HOST, [(protocol.STATIC / "widget.js").read_text("utf-8"), traits])
        expect(origin(view)).to_contain_text("Log")
        page.evaluate("handlers.comm_live_update()")
        switch(view, "log").click()
        expect(origin(view)).not_to_contain_text("Log")
        expect(bars(view).first).to_be_attached()
        for theme, paper in [("light", "rgb(255, 255, 255)"), ("dark", "rgb(33, 33, 33)")]:
            page.evaluate("theme => document.documentElement.setAttribute('theme', theme)", theme)
            expect(view).to_have_css("background-color", paper)
            assert lab.serious_violations() == []
