"""The Restore button, and what the view says of the weights."""

import pytest
from playwright.sync_api import expect

from tests.browser import cells
from tests.browser.lab import button, findings

STEPS = "int(model.optimizer.iterations)"
FIT = "history = model.fit(houses{0}, prices{0}, batch_size=10, shuffle=False, verbose=0)"


def first_button(view):
    return findings(view).locator(".tfi-actions button").first


def test_after_a_fit_that_skipped_restore_comes_last_and_asks_first(lab):
    view = lab.show(cells.FIT_HOUSES.replace("%%tfinspect", "%%tfinspect --on-error skip"))
    expect(first_button(view)).to_have_text("Find all bad samples")
    restore = button(view, 'from before step 2 into "net"')
    restore.dblclick()
    expect(findings(view)).to_contain_text('"net" has trained since')
    expect(button(view, "Cancel")).to_be_focused()
    lab.page.keyboard.press("Enter")
    expect(restore).to_be_visible()
    assert lab.evaluate(STEPS) == "17"

    restore.click()
    button(view, "Restore anyway").click()
    expect(findings(view)).to_contain_text('Restored "net"')
    assert lab.evaluate(STEPS) == "2"


def test_the_words_follow_the_model_from_cell_to_cell(lab):
    view = lab.show(cells.FIT_HOUSES)
    restore, saved = button(view, "Restore weights"), lab.notebook.locator(".tfinspect-saved")
    restore.click()
    expect(findings(view)).to_contain_text('Restored "net"')
    expect(findings(view)).to_contain_text("The weights are back")

    lab.run(FIT.format("[:20]"))
    expect(findings(view)).not_to_contain_text('Restored "net"')
    restore.click()
    button(view, "Cancel").click()
    for place in findings(view), saved:
        expect(place).not_to_contain_text("The weights are back")

    lab.run(FIT.format(""))
    expect(first_button(view)).to_contain_text("Restore weights")
    expect(findings(view)).not_to_contain_text("The weights are back")

    lab.run("model = history = None")
    expect(restore).to_have_count(0)
    expect(button(view, "Find all bad samples")).to_have_count(0)


@pytest.mark.parametrize("magic", ["%%tfinspect", "%tfinspect --on", "%tfinspect --on --no-stop"])
def test_a_fit_that_is_interrupted_while_its_faulty_step_is_replayed(lab, magic):
    lab.run("model = linear(3)\nstall_next_replay()")
    try:
        lab.run(f"{magic}\n{FIT.format('')}", wait=False)
        output = lab.notebook.locator(".jp-OutputArea").last
        expect(output).to_contain_text("tfinspect is replaying")
    finally:
        lab.command("notebook:interrupt-kernel")
        lab.evaluate("get_ipython().run_line_magic('tfinspect', '--off')")
    view = lab.inline
    expect(output.locator(".tfinspect")).to_have_count(1)
    expect(output).not_to_contain_text("tfinspect is replaying")
    title = lab.evaluate("repr(tfinspect.last()).splitlines()[0]").strip("'")
    assert title.startswith("NaN")
    expect(findings(view)).to_contain_text(title)
    expect(button(view, "Restore weights")).to_be_visible()
    if "--no-stop" in magic:
        expect(findings(view)).to_contain_text("The model's weights are NaN or infinite now")
        first_button(view).click()
    expect(findings(view)).to_contain_text("The weights are back")
    assert lab.evaluate("is_finite(model)") == "True"

    button(view, "Find the origin").click()
    expect(findings(view)).to_contain_text("NaN in fit, step 2")
    expect(findings(view)).not_to_contain_text("Harmless")
