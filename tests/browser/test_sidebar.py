"""The sidebar on a real kernel."""

import re

import pytest
from playwright.sync_api import expect

from tests.browser import cells
from tests.browser.lab import BUSY, bars, findings, origin, row, search, selected, switch, tensor


@pytest.fixture
def lab(lab):
    lab.show_sidebar()
    return lab


@pytest.fixture
def failed(lab):
    expect(origin(lab.show_failed_fit())).to_contain_text("Select")
    expect(origin(lab.sidebar)).to_contain_text("Select")
    return lab


def test_it_shares_one_state_with_the_inline_widget(failed):
    lab, inline, sidebar = failed, failed.inline, failed.sidebar
    switch(sidebar, "hide_padding").click()
    expect(origin(inline)).to_contain_text("Softmax")
    expect(switch(inline, "hide_padding")).to_be_checked()
    assert "hide_padding" in lab.evaluate("tfinspect.last().ignored")

    row(inline, "Mean").click()
    expect(selected(sidebar)).to_contain_text("Mean")
    expect(bars(sidebar).first).to_be_attached()

    switch(inline, "hide_padding").click()
    expect(origin(sidebar)).to_contain_text("Select")
    assert lab.evaluate("list(tfinspect.last().ignored)") == "[]"


def test_it_lists_the_runs_and_follows_a_new_one(failed):
    lab, runs = failed, failed.sidebar.get_by_label("Run", exact=True)
    lab.run("%tfinspect loss = build().evaluate([x[:64], keep[:64]], y[:64], verbose=0)")
    expect(findings(lab.sidebar)).to_contain_text("No errors found")
    expect(row(lab.sidebar, "Forward")).to_be_visible()
    label = re.compile(r"Run \d+ · evaluate · Cell \[\d+\] · \d\d:\d\d:\d\d · net")
    expect(runs.locator(":checked")).to_have_text(label)
    runs.select_option(index=1)
    expect(findings(lab.sidebar)).to_contain_text("NaN in fit")


def test_it_survives_a_reload_and_makes_no_second_subshell(failed):
    lab = failed
    switch(lab.sidebar, "hide_padding").click()
    expect(origin(lab.sidebar)).to_contain_text("Softmax")
    subshells = "get_ipython().kernel.shell_channel_thread.manager.list_subshell()"
    before = lab.evaluate(subshells)
    lab.reload("shared.ipynb")
    lab.show_sidebar()
    expect(origin(lab.sidebar)).to_contain_text("Softmax")
    lab.command("notebook:move-cursor-down")
    lab.page.evaluate("jupyterapp.shell.currentWidget.content.scrollToItem(99)")
    expect(origin(lab.inline)).to_contain_text("Softmax")
    assert lab.evaluate(subshells) == before


def test_it_follows_the_active_notebook(failed):
    lab = failed
    lab.evaluate("tfinspect.last().save('shared.tfinspect')")
    lab.open("second.ipynb")
    expect(lab.sidebar).to_contain_text("no runs yet")
    lab.run("import tfinspect\nrun = tfinspect.load('shared.tfinspect')\nrun")
    switch(lab.sidebar, "hide_padding").click()
    expect(origin(lab.sidebar)).to_contain_text("Softmax")
    lab.run("# The second cell of this notebook, but not the one that ran.")
    findings(lab.sidebar).get_by_role("button", name="Cell [2] line 13").click()
    expect(findings(lab.sidebar)).to_contain_text("no longer in this notebook")
    assert lab.evaluate("'tensorflow' in __import__('sys').modules") == "False"

    lab.open("shared.ipynb")
    expect(origin(lab.sidebar)).to_contain_text("Select")
    lab.open("second.ipynb")
    expect(origin(lab.sidebar)).to_contain_text("Softmax")
    lab.save()
    lab.page.evaluate("jupyterapp.shell.currentWidget.dispose()")
    expect(origin(lab.sidebar)).to_contain_text("Select")


def test_a_cell_is_not_called_unwatched_before_its_first_step(lab):
    lab.run("%%tfinspect\nwait_for('loaded')", wait=False)
    try:
        expect(findings(lab.sidebar)).to_contain_text("Watching")
        expect(findings(lab.sidebar)).not_to_contain_text("Nothing was watched")
    finally:
        (lab.server.folder / "loaded").touch()
    for place in lab.sidebar, lab.inline:
        expect(findings(place)).to_contain_text("Nothing was watched")


def test_it_is_live_and_answers_clicks_during_a_fit(lab):
    sidebar = lab.sidebar
    lab.run(cells.ENDLESS, wait=False)
    try:
        expect(findings(sidebar)).to_contain_text("Watching")
        curve = sidebar.locator(".tfi-timeline .js-line")
        expect(curve).not_to_have_attribute("d", curve.get_attribute("d"))

        (lab.server.folder / "fail").touch()
        expect(findings(sidebar)).to_contain_text("NaN in fit")
        switch(sidebar, "hide_padding").click()
        expect(origin(sidebar)).to_contain_text("Softmax")
        expect(tensor(sidebar).locator(".tfi-histogram .x2tick")).to_have_text(["NaN"])
        search(sidebar).fill("head")
        expect(row(sidebar, "attend")).to_have_count(0)
        lab.page.wait_for_function(BUSY)
    finally:
        (lab.server.folder / "stop").touch()
    assert "hide_padding" in lab.evaluate("tfinspect.last().ignored")
    lab.page.wait_for_function(f"!({BUSY})")


@pytest.fixture
def on(lab):
    lab.run("model = build()\n%tfinspect --on")
    yield lab
    for gate in ("looked", "grown", "looped"):
        (lab.server.folder / gate).touch()
    lab.run("%tfinspect --off")


def curve(view, steps):
    return view.get_by_role("img", name=f"Loss over {steps} steps", exact=True)


def test_a_predict_inside_a_fit_belongs_to_that_fit(on):
    on.run(cells.PREDICTS_IN_FIT, wait=False)
    expect(curve(on.sidebar, 40)).to_be_visible()
    expect(findings(on.sidebar)).to_contain_text("Watching")
    (on.server.folder / "looked").touch()
    expect(findings(on.sidebar)).to_contain_text("NaN in fit, step 65")
    assert on.evaluate("tfinspect.last().origin.step") == "65"

    on.run("%%tfinspect\nh = model.fit(*rows(0, 64), callbacks=[each_epoch(look)], verbose=0)")
    expect(on.inline.get_by_label("Recorded step").locator(":checked")).to_contain_text("fit step")


def test_a_second_fit_with_one_callback_and_a_loop_of_batches_are_live(on):
    on.run("watcher = tfinspect.Callback()\nh = model.fit(*rows(0, 96), callbacks=[watcher])")
    row(on.sidebar, "Inputs").click()
    expect(curve(on.sidebar, 3)).to_be_visible()
    gate = "each_epoch(lambda epoch: wait_for('grown'))"
    on.run(f"h = model.fit(*rows(0, 320), callbacks=[watcher, {gate}], verbose=0)", wait=False)
    expect(curve(on.sidebar, 10)).to_be_visible()
    (on.server.folder / "grown").touch()

    on.run("for _ in range(4): model.train_on_batch(*rows(0, 8))\nwait_for('looped')", wait=False)
    expect(curve(on.sidebar, 4)).to_be_visible()
    expect(findings(on.sidebar)).to_contain_text("Watching")
    (on.server.folder / "looped").touch()
    expect(findings(on.sidebar)).to_contain_text("No errors found")


def test_a_restart_or_a_dead_kernel_gets_a_message(failed):
    """It ends the kernel that the tests share, so it has to be the last of them."""
    lab = failed
    lab.evaluate("tfinspect.last().save('before.tfinspect')")
    lab.page.evaluate("jupyterapp.shell.currentWidget.sessionContext.restartKernel()")
    expect(lab.sidebar).to_contain_text("no runs yet")
    expect(lab.inline.get_by_role("alert")).to_contain_text("stopped or restarted")
    expect(findings(lab.inline)).to_contain_text("NaN in fit")

    lab.run("%load_ext tfinspect\nimport tfinspect\nrun = tfinspect.load('before.tfinspect')")
    expect(origin(lab.sidebar)).to_contain_text("Select")
    lab.page.evaluate("jupyterapp.shell.currentWidget.sessionContext.shutdown()")
    expect(lab.sidebar).to_contain_text("no kernel")
    lab.save()
    lab.page.evaluate("jupyterapp.shell.currentWidget.dispose()")
    expect(lab.sidebar).to_contain_text("No notebook is open")

    lab.open("shared.ipynb")
    expect(findings(lab.notebook).first).to_contain_text("SelectV2 in layer")
    expect(lab.notebook.get_by_text("model not found").first).to_be_hidden()
