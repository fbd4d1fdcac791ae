"""The inline widget in JupyterLab. Set TFINSPECT_PICTURES=docs/images to renew the pictures."""

import re

import pytest
from playwright.sync_api import expect

from tests.browser import cells
from tests.browser.lab import bars, findings, origin, row, search, selected, switch, tensor


@pytest.fixture(scope="module")
def notebook(lab):
    lab.start("inline.ipynb")
    lab.run(cells.SETUP)
    lab.run(cells.MODEL)
    return lab


@pytest.fixture
def view(notebook):
    notebook.delete_cells_after(3)
    notebook.run(cells.FIT)
    expect(origin(notebook.inline)).to_be_visible()
    notebook.inline.scroll_into_view_if_needed()
    return notebook.inline


def test_the_magic_shows_the_origin_and_a_switch_moves_it(lab, view):
    expect(findings(view)).to_contain_text("NaN in fit, step 212")
    expect(origin(view)).to_contain_text("Select")
    expect(lab.notebook.locator(".tfinspect-saved")).to_be_hidden()

    search(view).fill("SOFTMAX")
    expect(row(view, "Softmax")).to_be_visible()
    expect(row(view, "project")).to_have_count(0)
    search(view).fill("")

    switch(view, "hide_padding").click()
    expect(origin(view)).to_contain_text("Softmax")
    expect(findings(view)).to_contain_text("Softmax in layer attend")
    expect(switch(view, "hide_padding")).to_be_checked()
    assert "hide_padding" in lab.evaluate("tfinspect.last().ignored")
    expect(tensor(view)).to_contain_text("25 (3.12%)")
    expect(tensor(view).locator(".tfi-histogram .x2tick")).to_have_text(["NaN"])
    assert bars(view).count() > 10
    lab.picture(view, "inspector")

    lab.evaluate("setattr(tfinspect.last(), 'ignored', [])")
    expect(origin(view)).to_contain_text("Select")
    assert all(url.startswith((lab.server.url, "blob:", "data:")) for url in lab.requests)


def test_filters(view):
    search(view).fill("/^soft.*X$/")
    expect(view.get_by_role("treeitem").locator(".tfi-label").first).to_have_text("Forward")
    expect(row(view, "Softmax")).to_be_visible()
    expect(row(view, "hide_padding")).to_have_count(0)
    search(view).fill("/(/")
    expect(view.get_by_role("alert")).to_contain_text("Not a valid regular expression")
    search(view).fill("no such node")
    expect(view).to_contain_text("No node matches")

    search(view).fill("Const")
    expect(view).to_contain_text("in bookkeeping")
    view.get_by_role("button", name="Bookkeeping").click()
    expect(view).not_to_contain_text("in bookkeeping")
    expect(row(view, "Const")).to_be_visible()

    search(view).fill("")
    view.get_by_role("button", name="Loss", exact=True).click()
    expect(view.locator('[aria-level="1"] .tfi-label')).to_have_text(["Loss"])


def test_the_heatmap_opens_at_the_first_bad_element(view):
    switch(view, "hide_padding").click()
    expect(tensor(view)).to_contain_text("Softmax")
    first, last = (tensor(view).get_by_label(f"Index on axis {axis}") for axis in (0, 2))
    numbers = tensor(view).locator(".heatmap-label text").filter(has_text=re.compile("."))
    expect(first).to_have_value("5")
    expect(numbers).to_have_text(["NaN"] * 25)
    tensor(view).get_by_role("button", name="Next bad element").click()
    expect(last).to_have_value("1")

    first.fill("4")
    expect(numbers).to_have_text([re.compile(r"^\d")] * 25)
    tensor(view).get_by_label("Axes shown").select_option("0,1")
    tensor(view).get_by_role("button", name="Rows below").click()
    expect(first).to_have_value("12")

    tensor(view).get_by_role("button", name="Log scale").click()
    expect(tensor(view).locator(".tfi-histogram .ytick").first).to_have_text("1")


def test_links_lead_to_the_harm_to_the_source_and_to_python(lab, view):
    switch(view, "hide_padding").click()
    expect(tensor(view)).to_contain_text("Softmax")
    tensor(view).get_by_role("button", name="Copy as Python").click()
    expect(tensor(view)).to_contain_text("Copied")
    copied = lab.page.evaluate("navigator.clipboard.readText()")
    assert lab.evaluate(f"int(np.isnan({copied}).sum())") == "25"

    for op in ("MatMul", "Mean"):
        tensor(view).get_by_role("group", name="Used by").get_by_role("button").first.click()
        expect(selected(view)).to_contain_text(op)

    findings(view).get_by_role("button", name="Cell [2] line 13").click()
    lab.page.wait_for_function("getSelection().toString() === 'weights = tf.nn.softmax(scores)'")


def test_the_timeline_picks_a_step_and_weights_are_restored(lab, view):
    view.get_by_role("button", name="Show fit step 0", exact=True).click()
    expect(view.get_by_label("Recorded step").locator(":checked")).to_have_text("fit step 0")
    expect(row(view, "Forward")).to_be_visible()
    expect(origin(view)).to_have_count(0)
    expect(view.locator(".tfi-depth .xtick").first).to_have_text("project")
    findings(view).get_by_role("button", name="hide_padding", exact=True).first.click()
    expect(origin(view)).to_be_visible()

    lab.evaluate("model.weights[0].assign(model.weights[0] * np.nan)")
    findings(view).get_by_role("button", name="Restore weights from before step 212").click()
    expect(findings(view)).to_contain_text("Restored")
    assert lab.evaluate("bool(np.isfinite(model.weights[0]).all())") == "True"


def test_the_keyboard_follows_the_tree_pattern(lab, view):
    origin(view).click()
    cell_count = lab.notebook.locator(".jp-Cell").count()
    for key, label, expanded in [
        ("ArrowLeft", "hide_padding", "true"),
        ("ArrowLeft", "hide_padding", "false"),
        ("ArrowDown", "attend", "false"),
        ("ArrowRight", "attend", "true"),
        ("ArrowRight", "Softmax", None),
        ("ArrowUp", "attend", "true"),
        ("Enter", "attend", "false"),
        ("End", "Metrics", "false"),
        ("Home", "Inputs", "false"),
        ("b", "Backward", "false"),  # The notebook's own "b" would add a cell.
    ]:
        lab.page.keyboard.press(key)
        expect(selected(view).locator(".tfi-label")).to_have_text(label)
        expect(selected(view)).to_be_focused()
        if expanded:
            expect(selected(view)).to_have_attribute("aria-expanded", expanded)
    assert lab.notebook.locator(".jp-Cell").count() == cell_count

    row(view, "hide_padding").click()
    lab.page.keyboard.press("Space")
    expect(origin(view)).to_contain_text("Softmax")


def test_axe_finds_nothing_serious_in_either_theme(lab, view):
    switch(view, "hide_padding").click()
    expect(tensor(view).locator(".tfi-histogram .x2tick")).to_have_text(["NaN"])
    lab.show_sidebar()
    expect(bars(lab.sidebar).first).to_be_attached()
    for theme in ("Dark", "Light"):
        lab.set_theme(theme)
        assert lab.serious_violations() == []
        if theme == "Dark":
            view.scroll_into_view_if_needed()
            lab.picture(lab.page, "sidebar")
    lab.page.evaluate("jupyterapp.shell.collapseRight()")


def test_a_loop_folds_into_one_row_that_can_be_stepped_through(notebook):
    notebook.run(cells.LOOP)
    view = notebook.inline
    expect(origin(view)).to_contain_text("Log")
    expect(origin(view)).to_contain_text("300 iterations")
    expect(tensor(view)).to_contain_text("Iteration 4")
    tensor(view).get_by_role("button", name="Previous iteration").click()
    expect(tensor(view)).to_contain_text("Iteration 3")
    tensor(view).get_by_role("button", name="First bad iteration").click()
    expect(tensor(view)).to_contain_text("Iteration 4")

    origin(view).locator(".tfi-caret").click()
    expect(row(view, "iteration 4")).to_contain_text("origin")
    view.locator(".tfi-scroller").evaluate("element => element.scrollTop = 7200")
    expect(row(view, "iteration 285")).to_be_attached()
    assert view.get_by_role("treeitem").count() < 50


def test_recomputing_a_value_shows_progress_and_can_be_interrupted(notebook):
    notebook.run(cells.FORGETFUL)
    pane = tensor(notebook.inline)
    expect(pane).to_contain_text("Recomputing the value… Interrupt the kernel to stop.")
    notebook.command("notebook:interrupt-kernel")
    expect(pane.get_by_role("alert")).to_contain_text("Interrupted.")
    notebook.evaluate("stall.stop()")
    pane.get_by_role("button", name="Try again").click()
    expect(pane.locator(".heatmap-label text").first).to_have_text("0.25")


def test_markup_in_names_and_strings_stays_text(notebook):
    notebook.run(cells.MARKUP)
    view = notebook.inline
    expect(findings(view)).to_contain_text(f"in layer {cells.NAME}")
    expect(switch(view, cells.NAME)).to_be_visible()
    expect(view.locator(".tfi-depth .xtick").last).to_contain_text("<b>")
    row(view, "Inputs").click()
    view.get_by_role("treeitem").filter(has_text="string").first.click()
    expect(tensor(view).locator(".heatmap-label text").first).to_contain_text("<a href")
    expect(tensor(view).locator(".tfi-histogram .xtick").first).to_contain_text("<a href")
    output = notebook.notebook.locator(".jp-OutputArea").last
    expect(output.locator("img, a, tspan[style]")).to_have_count(0)
