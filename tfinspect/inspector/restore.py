"""The Restore button: whether it is offered, whether it is needed, and what a click on it does."""

import gc
from collections.abc import Callable, Hashable
from typing import Literal

from tfinspect.inspector import kernel
from tfinspect.inspector.text import Json
from tfinspect.record import Step
from tfinspect.run import Run

ModelUser = Callable[[], str | None]
"""Names what is running now and may be using the model, such as `A cell`."""


class RestoreButton:
    """All that the button says is derived from the model as it is now, so none of it goes stale."""

    def __init__(self, run: Run) -> None:
        self._run = run
        self.offered: Step | None = None
        """The step that the views were last told they can go back to."""
        self._pressed_for: Step | None = None
        self._ruined: tuple[Hashable, bool] = (None, False)
        """When the weights were last read, and whether they were ruined then."""
        self._waits_for: ModelUser | None = None
        self._gone: str | None = None
        """The model's name, if a click found that it no longer exists."""

    @property
    def revision(self) -> Hashable:
        """Changes with any cell while the button is offered, since a cell may train the model."""
        step = self.offered
        offer = step and (self._run.source.can_restore(step), kernel.cells_ended())
        return offer, self._pressed_for, self.refusal

    @property
    def refusal(self) -> str | None:
        """Why the latest click did nothing, for as long as that reason holds."""
        if self._gone is not None:
            return f'The model "{self._gone}" no longer exists, so nothing was restored.'
        if user := self._waits_for and self._waits_for():
            return f"{user} is running and may be using the model. Restore after it ends."
        self._waits_for = None
        return None

    def describe(self) -> Json | None:
        step = self.offered = self._target()
        if step is None:
            return None
        call = step.owner
        is_back = call.restored == step.number and not call.changed_by
        return {
            "step": step.order,
            "number": step.number,
            "model": call.model,
            "needed": not is_back and self._is_ruined(step),
            "done": is_back and self._pressed_for is step,
        }

    def press(
        self, order: int, confirmed: bool, model_user: ModelUser
    ) -> Literal["done", "confirm", "refused"]:
        """Restore the step of this `order`. If that loses later training, only once `confirmed`."""
        run = self._run
        if model_user():
            self._waits_for = model_user
            return "refused"
        step = run.restore_target()
        if step is None or step.order != order:
            raise RuntimeError("The findings have changed, so nothing was restored.")
        gc.collect()  # A discarded model lingers in cycles, and would be restored in vain.
        if not run.source.can_restore(step):
            self._gone = step.owner.model
            return "refused"
        if not confirmed and run.source.has_trained_since(step):
            return "confirm"
        run.source.restore(step)
        self._pressed_for = step
        return "done"

    def _target(self) -> Step | None:
        step, source = self._run.restore_target(), self._run.source
        if step is None or step.call not in ("fit", "function") or source.active:
            return None
        return step if source.can_restore(step) else None

    def _is_ruined(self, step: Step) -> bool:
        """Reading all the weights takes a while, so it is done once between two cells."""
        moment = step, kernel.cells_ended(), self._run.revision
        if moment != self._ruined[0] and not kernel.cell_runs_elsewhere():
            self._ruined = moment, self._run.source.are_weights_ruined(step)
        return self._ruined[1]
