"""The Layers tab, and the view of a comparison."""

import re

from playwright.sync_api import expect

from tests.browser import cells
from tests.browser.lab import button, findings, tensor


def layer(view):
    return view.get_by_role("region", name="Layer", exact=True)


def chosen(view):
    return layer(view).get_by_label("Layer shown").locator("option:checked")


def click_at(plot, across, down):
    plot.scroll_into_view_if_needed()
    box = plot.locator(".nsewdrag").bounding_box()
    plot.page.mouse.click(box["x"] + across * box["width"], box["y"] + down * box["height"])


def test_layers_are_live_in_the_sidebar_and_a_warning_leads_to_its_own(lab):
    lab.show_sidebar()
    side = lab.sidebar
    try:
        lab.run(cells.DYING, wait=False)
        expect(side.locator(".tfi-validation-key")).to_be_visible()
        side.get_by_role("tab", name="Layers").click()
        expect(layer(side).get_by_role("status")).to_contain_text("step 80")
    finally:
        (lab.server.folder / "seen").touch()
    expect(layer(side).get_by_role("status")).to_contain_text(re.compile("step 16[01]"))

    view = lab.inline
    expect(view.get_by_role("img", name="The loss spiked at step 62")).to_be_attached()
    view.get_by_role("tab", name="Ops").click()
    expect(tensor(side)).to_be_visible()
    warning = findings(view).get_by_role("listitem").filter(has_text="layer second").first
    warning.get_by_role("button", name="Show the layer").click()
    for place in view, side:
        expect(chosen(place)).to_have_text("second")
    expect(layer(view)).to_contain_text("zero 100%")

    plot = view.get_by_role("application")
    expect(plot.locator(".hm")).to_have_count(1)
    click_at(plot, 0.005, 0.1)
    expect(chosen(view)).to_have_text("first")
    expect(layer(view).get_by_role("status")).to_contain_text(re.compile(r"step [02]mean"))
    lab.page.keyboard.press("ArrowDown")
    expect(layer(view).get_by_role("status", name="net/second")).not_to_contain_text("zero 100%")
    lab.page.keyboard.press("End")
    expect(layer(view)).to_contain_text("zero 100%")
    view.get_by_label("Statistic", exact=True).select_option("zero")
    expect(side.get_by_role("img", name="Heatmap of zero")).to_be_visible()
    lab.picture(view.get_by_role("tabpanel"), "layers")
    try:
        lab.set_theme("Dark")
        assert lab.serious_violations() == []
    finally:
        lab.set_theme("Light")


def test_a_comparison_opens_at_the_layer_to_blame_and_its_largest_difference(lab):
    lab.run(cells.PORT)
    view = lab.inline
    expect(chosen(view)).to_have_text("norm")
    expect(layer(view).locator(".tfi-histogram .trace.bars")).to_have_count(2)
    outputs = "[m.layers[1](m.layers[0](batch)) for m in (ours, port)]"
    largest = lab.evaluate(f"divmod(int(np.abs(np.subtract(*{outputs})).argmax()), 12)")
    at = [layer(view).get_by_label(f"Index on axis {axis}").input_value() for axis in (0, 1)]
    assert f"({', '.join(at)})" == largest
    lab.picture(view, "compare", width=900)
    assert lab.serious_violations() == []

    click_at(view.get_by_role("application"), 0.1, 0.5)
    expect(chosen(view)).to_have_text("embed")
    expect(layer(view).get_by_label("Value of the element")).to_have_text("0")
    lab.page.keyboard.press("End")
    expect(chosen(view)).to_have_text("head")
    button(view, "Show the layer").click()
    expect(chosen(view)).to_have_text("norm")

    lab.run("port.name = '<i>port'\ntfinspect.compare(ours, port, batch)")
    expect(layer(lab.inline)).to_contain_text('"net" minus "<i>port"')
