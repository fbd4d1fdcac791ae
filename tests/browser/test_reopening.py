"""Notebooks and runs that are reloaded, copied, restarted or opened from a file.

The run is a saved one, so these kernels start without TensorFlow.
"""

import shutil

import nbformat
import pytest
from playwright.sync_api import expect

from tests import models
from tests.browser.cells import LOAD
from tests.browser.lab import BUSY, bars, findings, origin, own_kernels, switch, tensor

WAIT = "import pathlib, time\nwhile not pathlib.Path('{0}').exists(): time.sleep(0.05)"


@pytest.fixture
def lab(lab, saved):
    """Loading a page takes longer than any of these tests, so they open tabs in the shared one."""
    with own_kernels(lab.page.context, lab.server):
        yield lab
        lab.close_all_but("shared.ipynb")


def test_a_switch_after_a_reload_reaches_the_saved_verdict_and_copies_show_it_alone(lab):
    lab.open("original.ipynb")
    lab.run(LOAD)
    expect(origin(lab.inline)).to_contain_text("Log")
    lab.reload("original.ipynb")
    lab.show_sidebar()
    switch(lab.sidebar, "log").click()
    expect(lab.notebook.locator(".tfinspect-saved")).to_contain_text('Sub in layer "twice"')
    lab.save()
    path = lab.server.folder / "original.ipynb"
    verdict = nbformat.read(path, 4).cells[-1].outputs[-1].data
    assert 'Sub in layer "twice"' in verdict["text/plain"]

    lab.run(LOAD)
    expect(origin(lab.inline)).to_be_visible()
    lab.save()
    shutil.copy(path, path.with_name("copy.ipynb"))
    lab.command("docmanager:open", path="copy.ipynb", options={"mode": "split-right"})
    lab.wait_for_notebook("copy.ipynb")
    original, copy = lab.notebook.first, lab.notebook.last
    expect(copy.locator(".tfinspect-saved").last).to_be_visible()
    expect(original.locator(".tfinspect-saved").last).to_be_hidden()

    shutil.copy(path, path.with_name("unrun.ipynb"))
    no_kernel = {"shouldStart": False, "shouldReuse": False}
    lab.command("docmanager:open", path="unrun.ipynb", kernelPreference=no_kernel)
    loading = lab.notebook.last.get_by_text("Loading widget").last
    expect(loading).to_be_attached()
    expect(loading).to_be_hidden()
    expect(lab.notebook.last.locator(".tfinspect-saved").last).to_be_visible()


def test_a_widget_that_jupyterlab_gave_up_on_comes_back_with_its_state(lab):
    lab.open("late.ipynb")
    lab.run(LOAD)
    expect(origin(lab.inline)).to_be_visible()
    lab.page.evaluate(
        """() => {  // What the widget manager leaves behind when a state comes a moment too late.
            const { outputArea } = jupyterapp.shell.currentWidget.content.activeCell;
            const renderer = outputArea.widgets.at(-2).widgets.at(-1);
            renderer.widgets[0].parent = null;
            renderer.node.textContent = "Error displaying widget: model not found";
            renderer.addClass("jupyter-widgets");
        }"""
    )
    expect(lab.notebook.locator(".tfinspect-saved")).to_be_visible()
    lab.evaluate("tfinspect.inspector.widget._outputs[-1].widget.send_state()")
    expect(origin(lab.inline)).to_be_visible()


def test_the_sidebar_leaves_a_busy_kernel_busy_and_finds_its_runs_after_a_reload(lab):
    lab.open("busy.ipynb")
    lab.run(WAIT.format("first"), wait=False)
    lab.page.wait_for_function(BUSY)
    lab.show_sidebar()
    expect(lab.sidebar).to_contain_text("no runs yet")
    assert lab.page.evaluate(BUSY)
    (lab.server.folder / "first").touch()

    lab.run(LOAD)
    lab.run(WAIT.format("second"), wait=False)
    lab.page.wait_for_function(BUSY)
    lab.reload("busy.ipynb")
    lab.show_sidebar()
    expect(origin(lab.sidebar)).to_contain_text("Log")
    lab.page.wait_for_function(BUSY)
    expect(findings(lab.notebook).last).to_be_visible()
    expect(lab.notebook.get_by_text("Loading widget")).to_be_hidden()
    (lab.server.folder / "second").touch()


def test_a_restart_from_elsewhere_leaves_the_view_working(lab):
    lab.open("restarted.ipynb")
    lab.show_sidebar()
    lab.run(LOAD)
    switch(lab.sidebar, "log").click()
    expect(origin(lab.inline)).to_contain_text("Sub")
    kernel = lab.page.evaluate("jupyterapp.shell.currentWidget.sessionContext.session.kernel.id")
    url = f"{lab.server.url}api/kernels/{kernel}/restart"
    assert lab.page.request.post(url, params={"token": lab.server.token}).ok
    lab.run("pass")
    expect(lab.inline.get_by_role("alert")).to_contain_text("stopped or restarted")
    expect(lab.inline.get_by_role("button", name="Try again")).to_have_count(0)
    lab.run(LOAD)
    expect(origin(lab.sidebar)).to_contain_text("Log")
    expect(origin(lab.inline)).to_contain_text("Log")


def test_a_double_click_opens_a_saved_run_which_can_be_reloaded_but_never_written(lab, saved):
    before = saved.read_bytes()
    (saved.parent / "broken.tfinspect").write_bytes(before[:100])
    lab.open("beside.ipynb")
    lab.page.evaluate("jupyterapp.shell.expandLeft()")
    tab = lab.page.locator(".jp-Document:not(.lm-mod-hidden) .tfinspect")
    lab.page.locator(".jp-DirListing-item", has_text="broken.tfinspect").dblclick()
    expect(tab.get_by_role("alert")).to_contain_text("broken.tfinspect")

    lab.page.locator(".jp-DirListing-item", has_text="nan.tfinspect").dblclick()
    switch(tab, "log").click()
    expect(origin(tab)).to_contain_text("Sub")
    expect(bars(tab).first).to_be_attached()
    copy = tensor(tab).get_by_role("button", name="Copy as Python")
    assert eval(copy.get_attribute("title"), {}).shape == (8, 4)
    lab.command("docmanager:save-all")
    expect(lab.page.locator(".jp-Dialog")).to_have_count(0)
    assert saved.read_bytes() == before

    lab.show_sidebar()
    expect(origin(lab.sidebar)).to_contain_text("Sub")
    lab.open("beside.ipynb")
    expect(lab.sidebar).to_contain_text("no runs yet")

    other = saved.with_name("broken.tfinspect")
    other.write_bytes(before)
    lab.command("docmanager:open", path=other.name)
    lab.command("docmanager:reload")
    expect(findings(tab)).to_contain_text("in fit, step 1")
    models.watched_predict(models.log_net(), -models.data()[0]).save(other)
    lab.command("docmanager:reload")
    for place in tab, lab.sidebar:
        expect(findings(place)).to_contain_text("NaN in predict")
