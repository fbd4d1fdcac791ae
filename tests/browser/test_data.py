"""Skipped steps, the faulty row as it was given, and the search for all bad samples."""

import re

from playwright.sync_api import expect

from tests.browser import cells
from tests.browser.lab import button, findings, tensor


def find_all(view):
    return view.get_by_role("button", name="Find all bad samples")


def table_rows(view):
    return view.get_by_role("table", name="Bad samples").locator("tbody tr")


def faulty_row(view):
    return view.get_by_role("group", name="The faulty row")


def test_skips_are_marked_and_too_many_are_a_warning(lab):
    view = lab.show(cells.FIT_HOUSES.replace("%%tfinspect", "%%tfinspect --on-error skip"))
    expect(view.locator(".tfi-skip")).to_have_count(3)
    expect(view.get_by_title("Skipped step 15")).to_be_visible()
    expect(view.locator(".tfi-caption")).to_contain_text("3 skipped")
    lab.show_sidebar()
    for place in view, lab.sidebar:
        warning = findings(place).get_by_text("Skipped 3 of 20 steps (15.0%). Warning")
        expect(warning).to_be_visible()
        expect(warning).to_contain_text("▲")


def test_the_button_lists_every_bad_sample_as_text(lab):
    view = lab.show(cells.FIT_HOUSES)
    expect(faulty_row(view)).to_contain_text("Sample 25 (<b>25</b>.csv)")
    expect(faulty_row(view).locator(".tfi-cell-bad")).to_contain_text(["<i>age</i> nan"])
    lab.evaluate("globals().update(failed=tfinspect.last())")
    find_all(view).click()
    expect(table_rows(view)).to_have_count(3)
    expect(findings(view)).to_contain_text("3 bad samples among 200")
    first = ["25", "<b>25</b>.csv", "<i>age</i>", "NaN"]
    assert table_rows(view).first.get_by_role("cell").all_inner_texts()[:4] == first
    expect(view.locator(".tfi-samples, .tfi-given").locator("b, i")).to_have_count(0)
    assert lab.serious_violations() == []

    assert lab.evaluate("tfinspect.last() is failed") == "True"
    findings(view).get_by_role("button", name="Copy as Python").click()
    copied = lab.page.evaluate("navigator.clipboard.readText()")
    assert lab.evaluate(f"{copied}['sample'].tolist()") == "[25, 90, 151]"


def test_a_pipeline_written_in_the_call_is_scanned_on_the_good_weights(lab):
    lab.run("base = tf.data.Dataset.from_tensor_slices((houses.to_numpy(), prices.to_numpy()))")
    fit = "model = linear(3)\nhistory = model.fit(base.shuffle(200).batch(10), verbose=0)"
    view = lab.show(f"%%tfinspect --on-error continue\n{fit}")
    lab.run("gc.collect()")
    find_all(view).click()
    expect(table_rows(view).locator("td:first-child")).to_have_text(["25", "90", "151"])
    expect(findings(view)).to_contain_text("on the weights from before step")
    assert lab.evaluate("is_finite(model)") == "False"


def test_the_trail_of_a_map_on_batches_opens_at_the_record_and_says_that_it_was_rebuilt(lab):
    rows = "tf.data.Dataset.from_tensor_slices((raw, raw[:, 0])).shuffle(200, seed=0).batch(16)"
    lab.run(f"raw = np.ones((200, 3), 'float32')\nraw[77, 1] = -5\nbatches = {rows}")
    logs = "batches.map(lambda x, y: (tf.math.log(x), y))"
    view = lab.show(f"%tfinspect history = linear(3).fit({logs}, verbose=0)")
    findings(view).get_by_role("group", name="Trail").get_by_role("button").first.click()
    expect(tensor(view).get_by_label("Value of the element")).to_have_text("−5")
    expect(view).to_contain_text("a rebuilt batch")
    expect(view.get_by_role("tree")).not_to_contain_text("Placeholder")


def test_a_missing_label_is_marked_and_comes_first(lab):
    lab.run("labels = pd.Series([1, 1, np.nan, 1])")
    view = lab.show("%tfinspect history = linear(20).fit(np.ones((4, 20)), labels, verbose=0)")
    first = faulty_row(view).locator(".tfi-cell").first
    expect(first).to_have_text("y nan at fault")
    expect(faulty_row(view).locator(".tfi-cell-bad")).to_have_count(1)
    expect(faulty_row(view)).to_contain_text("8 more")


def test_a_scan_shows_its_progress_and_is_cancelled_from_the_sidebar(lab):
    view = lab.show(cells.SLOW_BATCHES)
    lab.show_sidebar()
    sidebar = lab.sidebar
    sidebar.get_by_role("button", name="The fix").click()
    find_all(sidebar).click()
    for place in view, sidebar:
        expect(place.get_by_role("progressbar", name="Scan")).to_be_visible()
        expect(findings(place)).to_contain_text(re.compile(r"of 5,000, bad samples so far: [1-9]"))
    sidebar.get_by_role("button", name="Cancel").click()
    for place in view, sidebar:
        expect(findings(place)).to_contain_text("The scan was cancelled after")
        expect(table_rows(place).first).to_contain_text("NaN")


def test_an_interrupt_ends_a_scan_with_the_result_so_far(lab):
    view = lab.show(cells.SLOW_BATCHES)
    find_all(view).click()
    expect(findings(view)).to_contain_text(re.compile("bad samples so far: [1-9]"))
    button(view, "Restore weights").click()
    expect(view.get_by_role("alert")).to_contain_text("A scan is running")
    lab.command("notebook:interrupt-kernel")
    expect(findings(view)).to_contain_text("The scan was interrupted after")
    expect(table_rows(view).first).to_contain_text("Arrives with the batch")
    expect(view).not_to_contain_text("A scan is running")


def test_an_image_is_drawn_and_a_generator_gets_no_button(lab):
    view = lab.show(cells.IMAGES)
    expect(faulty_row(view)).to_contain_text("1 non-finite pixel")
    pixels = "c => [0, 3].map(x => [...c.getContext('2d').getImageData(x, 2, 1, 1).data])"
    drawn = faulty_row(view).get_by_role("img").evaluate(pixels)
    assert drawn == [[20, 0, 100, 255], [255, 0, 255, 255]]
    expect(find_all(view)).to_have_count(0)
