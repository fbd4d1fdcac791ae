"""The inline widget in JupyterLab. Set TFINSPECT_PICTURES=docs/images to renew the pictures."""

import re

import pytest
from playwright.sync_api import expect

from tests.browser import cells
from tests.browser.lab import bars, button, findings, origin, row, search, selected, switch, tensor


@pytest.fixture
def view(lab):
    return lab.show_failed_fit()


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

    lab.evaluate("setattr(tfinspect.last(), 'ignored', [])")
    expect(origin(view)).to_contain_text("Select")
    assert all(url.startswith((lab.server.url, "blob:", "data:")) for url in lab.requests)


def test_the_trail_leads_from_the_source_to_the_origin(lab):
    lab.run(cells.MIXTURE)
    view = lab.inline
    expect(origin(view)).to_contain_text("Log")
    expect(findings(view)).to_contain_text(re.compile("Why: .*underflow"))
    expect(lab.notebook.locator(".tfinspect-saved")).to_contain_text("Why: ")
    links = findings(view).get_by_role("group", name="Trail").get_by_role("button")
    expect(links.last).to_have_text("Log")
    expect(row(view, "Mean")).to_contain_text("trail")
    expect(row(view, "Neg")).not_to_contain_text("trail")
    expect(view.get_by_role("treeitem").filter(has_text="◆ source")).to_have_count(1)

    # No element of these tensors is non-finite, so only the trail can lead to row 5.
    first = tensor(view).get_by_label("Index on axis 0")
    for op in ("Exp", "Mean", "Exp"):
        links.filter(has_text=op).click()
        expect(selected(view)).to_contain_text(op)
        expect(tensor(view).locator(".tfi-values")).not_to_have_class(re.compile("stale"))
        expect(first).to_have_value("5")
        expect(tensor(view).get_by_label("Value of the element")).to_have_text("0")
        first.fill("9")
        expect(tensor(view).get_by_label("Value of the element")).not_to_have_text("0")
    links.filter(has_text="Exp").click()
    expect(first).to_have_value("5")
    lab.picture(view, "inspector")


def test_filters(view):
    search(view).fill("/^soft.*X$/")
    expect(view.get_by_role("treeitem").locator(".tfi-label").first).to_have_text("Forward")
    expect(row(view, "Softmax")).to_be_visible()
    expect(row(view, "hide_padding")).to_have_count(0)
    search(view).fill("/(/")
    expect(view.get_by_role("alert")).to_contain_text("Not a valid regular expression")
    search(view).fill(r"/(.|..|...|\w)+\d{5}/")
    expect(view.get_by_role("alert")).to_contain_text("takes too long")
    search(view).fill("HidePadding")
    expect(row(view, "SelectV2")).to_be_visible()
    expect(row(view, "attend")).to_have_count(0)
    for text in (tensor(view).locator(".tfi-heading b").inner_text(), "hide_padding select"):
        search(view).fill("no such node")
        expect(view).to_contain_text("No node matches")
        search(view).fill(text)
        expect(origin(view)).to_be_visible()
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


def test_the_heatmap_opens_at_the_first_bad_element(lab, view):
    switch(view, "hide_padding").click()
    expect(tensor(view)).to_contain_text("Softmax")
    first, last = (tensor(view).get_by_label(f"Index on axis {axis}") for axis in (0, 2))
    numbers = tensor(view).locator(".heatmap-label text").filter(has_text=re.compile("."))
    expect(first).to_have_value("5")
    expect(numbers).to_have_text(["NaN"] * 25)
    tensor(view).get_by_role("button", name="Next bad element").click()
    expect(last).to_have_value("1")

    for typed, shown in [("99", "31"), ("-2", "30"), ("-99", "0")]:
        first.fill(typed)
        first.press("Enter")
        expect(first).to_have_value(shown)
        value = lab.evaluate(f"float(tfinspect.last().origin.dump.get_tensor()[{shown}, 0, 1])")
        output = tensor(view).get_by_label("Value of the element")
        assert float(output.inner_text()) == pytest.approx(float(value))
    first.fill("")
    first.press_sequentially("-12", delay=400)
    expect(first).to_have_value("20")
    first.fill("1.5")
    expect(output).to_be_hidden()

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


def test_copied_python_keeps_to_its_run_or_says_that_it_is_gone(lab, view, saved):
    lab.run("run = tfinspect.last()")
    switch(view, "hide_padding").click()
    expect(tensor(view)).to_contain_text("Softmax")
    lab.run("with tfinspect.capture() as run:\n    build().predict([x[:2], keep[:2]], verbose=0)")
    tensor(view).get_by_role("button", name="Copy as Python").click()
    expect(tensor(view)).to_contain_text("Copied")
    copied = lab.page.evaluate("navigator.clipboard.readText()")
    assert lab.evaluate(f"int(np.isnan({copied}).sum())") == "25"

    lab.run("for _ in range(10):\n    tfinspect.load('nan.tfinspect')")
    assert lab.evaluate(f"int(np.isnan({copied}).sum())") == "25"
    lab.run("for _ in range(10):\n    display(tfinspect.load('nan.tfinspect'))")
    with pytest.raises(AssertionError, match="no longer holds this run"):
        lab.evaluate(copied)


def test_a_source_link_tells_its_cell_from_one_with_the_same_line(lab):
    active = "jupyterapp.shell.currentWidget.content.activeCellIndex"
    lab.run(cells.ROOT.replace("Root", "Twin"))
    lab.run(cells.ROOT)
    lab.run("%tfinspect _ = keras.Sequential([Root()]).predict(-np.ones((2, 2)), verbose=0)")
    link = findings(lab.inline).get_by_role("button", name="line 3")
    lab.edit_cell(5, f"# Moved down.\n{cells.ROOT.strip()}", run=True)
    link.click()
    lab.page.wait_for_function("getSelection().toString() === 'return tf.sqrt(x)'")
    assert lab.page.evaluate(active) == 5

    lab.edit_cell(5, cells.ROOT.replace("sqrt", "abs"), run=True)
    link.click()
    expect(findings(lab.inline)).to_contain_text("no longer in this notebook")


def test_a_healthy_step_has_no_dead_chip_and_no_dead_point(lab):
    lab.run(cells.HEALTHY)
    view = lab.inline
    view.scroll_into_view_if_needed()
    points = view.locator(".tfi-depth .scatterlayer .point")
    expect(points).to_have_count(8)
    ticks = view.locator(".tfi-depth .xtick")
    expect(ticks).to_have_text(["dense", "lstm_cell", "soft", "dense"])
    row(view, "Inputs").click()
    view.get_by_role("treeitem").filter(has_text="8×5×4 f32").first.click()
    top = min(points.all(), key=lambda point: point.bounding_box()["y"])
    top.hover(force=True)
    expect(view.locator(".tfi-depth .hovertext")).to_contain_text("stack/first/dense, activation")
    top.click(force=True)
    expect(selected(view)).to_contain_text("BiasAdd")

    chip = view.get_by_role("button", name="Backward", exact=True)
    chip.click()
    view.get_by_label("Recorded step").select_option(label="validation step 0")
    expect(view).to_contain_text("No node matches")
    chip.click()
    expect(row(view, "Forward")).to_be_visible()


def test_the_timeline_picks_a_step(view):
    view.get_by_role("button", name="Show fit step 0", exact=True).click()
    expect(view.get_by_label("Recorded step").locator(":checked")).to_have_text("fit step 0")
    expect(row(view, "Forward")).to_be_visible()
    expect(origin(view)).to_have_count(0)
    expect(view.locator(".tfi-depth .xtick").first).to_have_text("project")
    findings(view).get_by_role("button", name="hide_padding", exact=True).first.click()
    expect(origin(view)).to_be_visible()


def test_a_double_click_ignores_one_layer_and_that_can_be_undone(lab, view):
    button(view, "Ignore layer hide_padding").click()
    expect(button(view, "Ignore layer attend")).to_be_visible()
    button(view, "Undo").click()
    expect(origin(view)).to_contain_text("Select")

    button(view, "Ignore layer hide_padding").hover()
    lab.page.mouse.down()
    lab.page.mouse.up()
    button(view, "Ignore layer attend").hover()  # Wherever the second click lands.
    lab.page.mouse.down(click_count=2)
    lab.page.mouse.up(click_count=2)
    row(view, "Inputs").click()
    expect(row(view, "Inputs")).to_have_attribute("aria-expanded", "true")
    assert lab.evaluate("tfinspect.last().ignored") == "('hide_padding',)"
    expect(findings(view)).to_contain_text("Ignoring net/hide_padding. Undo")


@pytest.mark.parametrize("control", [origin, search])
def test_ctrl_s_saves_the_notebook(lab, view, control):
    is_dirty = "jupyterapp.shell.currentWidget.model.dirty"
    control(view).click()
    assert lab.page.evaluate(is_dirty)
    with lab.page.expect_request(
        lambda request: request.method == "PUT" and ".ipynb" in request.url
    ):
        lab.page.keyboard.press("ControlOrMeta+s")
    lab.page.wait_for_function(f"!{is_dirty}", timeout=10_000)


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
    expect(row(view, "hide_padding")).to_be_focused()
    for _ in range(3):  # Faster than the kernel answers.
        lab.page.keyboard.press("Space")
    expect(findings(view)).to_contain_text("SelectV2 in layer hide_padding")
    expect(switch(view, "hide_padding")).not_to_be_checked()


def test_the_focus_stays_in_sight_and_outlives_its_button(lab, view):
    findings(view).get_by_role("button", name="Ignore layer hide_padding").press("Enter")
    expect(origin(view)).to_contain_text("Softmax")
    findings(view).get_by_role("button", name="Ignore layer attend").press("Enter")
    expect(findings(view)).to_be_focused()

    search(view).fill("a")
    expect(view.get_by_text("matches")).to_be_visible()
    lab.page.set_viewport_size({"width": 1400, "height": 400})
    try:
        selected(view).click()
        for key, first in [("Home", 1), ("End", 0), ("Home", 1)]:
            lab.page.keyboard.press(key)
            expect(selected(view).filter(has_text="Inputs")).to_have_count(first)
            expect(selected(view)).to_be_in_viewport(ratio=0.9)
    finally:
        lab.page.set_viewport_size({"width": 1400, "height": 1100})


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


def test_a_loop_folds_into_one_row_that_can_be_stepped_through(lab):
    lab.run(cells.LOOP)
    view = lab.inline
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


def test_recomputing_a_value_shows_progress_and_can_be_interrupted(lab):
    lab.run(cells.FORGETFUL)
    pane = tensor(lab.inline)
    expect(pane).to_contain_text("Recomputing the value… Interrupt the kernel to stop.")
    lab.command("notebook:interrupt-kernel")
    expect(pane.get_by_role("alert")).to_contain_text("Interrupted.")
    pane.get_by_role("button", name="Try again").click()
    expect(pane.locator(".heatmap-label text").first).to_have_text("0.25")


def test_markup_in_names_and_strings_stays_text(lab):
    lab.run(cells.MARKUP)
    view = lab.inline
    expect(findings(view)).to_contain_text(f"in layer {cells.NAME}")
    expect(switch(view, cells.NAME)).to_be_visible()
    expect(view.locator(".tfi-depth .xtick").last).to_contain_text("<b>")
    row(view, "Inputs").click()
    view.get_by_role("treeitem").filter(has_text="2×1 string").first.click()
    expect(tensor(view).locator(".heatmap-label text").first).to_contain_text("<a href")
    expect(tensor(view).locator(".tfi-histogram .xtick").first).to_contain_text("<a href")
    output = lab.notebook.locator(".jp-OutputArea").last
    expect(output.locator("img, a, tspan[style]")).to_have_count(0)
