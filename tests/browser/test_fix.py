"""Find a fix, and Apply."""

from playwright.sync_api import expect

from tests.browser import cells
from tests.browser.lab import button, findings

LOSS = 4
"""The place of its cell, after those that all tests share."""


def test_a_notebook_goes_from_nan_to_a_healthy_fit(lab):
    lab.run(cells.LOSS, strip=False)
    view = lab.show(cells.FIT_WITH_LOSS)
    lab.run(cells.STALL_NEXT_PROOF)
    lab.delete_cells_after(LOSS + 2)
    button(view, "Find a fix").click()
    expect(findings(view)).to_contain_text("Trying edit 1 on step 2")
    button(view, "Cancel").click()
    button(view, "Find a fix").click()
    diff = findings(view).get_by_role("group", name="Diff")
    expect(diff.locator("ins")).to_contain_text("log_softmax")
    expect(findings(view)).to_contain_text("With the edit, step 2 is finite")
    lab.picture(findings(view), "fix", width=800)
    assert lab.serious_violations() == []
    button(view, "Copy").click()
    lines = lab.page.evaluate("navigator.clipboard.readText()")
    assert lines == "\n".join(diff.locator("ins, span").all_text_contents())

    typed = cells.LOSS.replace("not bold", "changed")
    lab.edit_cell(LOSS, typed, strip=False)
    button(view, "Apply").click()
    expect(findings(view).get_by_role("alert")).to_contain_text("the cell has changed")
    assert lab.source_of(LOSS) == typed

    lab.edit_cell(LOSS, cells.LOSS, strip=False)
    ran = lab.evaluate("len(In)")
    button(view, "Apply").click()
    expect(findings(view)).to_contain_text("Applied")
    mended = cells.LOSS[: cells.LOSS.index("    chances")] + lines + "\n"
    assert lab.source_of(LOSS) == mended
    assert lab.evaluate("len(In)") == ran
    expect(lab.notebook.locator(".cm-content").filter(has_text="def log_loss")).to_be_focused()
    lab.page.keyboard.press("Control+z")
    assert lab.source_of(LOSS) == cells.LOSS

    button(view, "Apply").click()
    assert lab.source_of(LOSS) == mended
    lab.command("notebook:run-all-below")
    expect(findings(lab.inline)).to_contain_text("No errors")
    assert (
        lab.evaluate("is_finite(classifier), int(classifier.optimizer.iterations)") == "(True, 4)"
    )


def test_a_fault_in_the_data_gets_the_reason_and_no_apply(lab):
    view = lab.show(cells.FIT_HOUSES)
    button(view, "Find a fix").click()
    expect(findings(view)).to_contain_text("No fix found.")
    expect(findings(view)).to_contain_text(lab.evaluate("tfinspect.last().why_no_fix")[1:40])
    expect(button(view, "Apply")).to_have_count(0)
