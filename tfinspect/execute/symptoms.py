"""The one test of whether a step's results show harm, for real steps and for experiments alike."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from tfinspect.execute.executable import Executable, Tapped
from tfinspect.execute.variables import is_finite
from tfinspect.private import tf_private
from tfinspect.private.tf_private import Tensor
from tfinspect.record import Harm, Symptom, as_real


def non_finite_results(executable: Executable, outputs: Sequence[Tensor]) -> dict[int, Tensor]:
    """The results of a step that hold a NaN or an infinity, by position."""
    return {i: outputs[i] for i in executable.outline.floats if not is_finite(outputs[i])}


def _bad_indices(executable: Executable, tapped: Tapped) -> tuple[str, ...]:
    """The names of the ops that got an index out of range, and whose kernels let that pass."""
    checks = executable.index_checks if tapped else ()
    return tuple(check.op.name for check in checks if check.is_violated(tapped))


def _decisions_on_nan(tapped: Tapped) -> tuple[int, ...]:
    """Which of the step's argmaxes and the like met a NaN, by their order."""
    tests = (tapped[tap] for tap in tapped if tap.form == "any_nan")
    return tuple(number for number, test in enumerate(tests) if tf_private.view(test).any())


class Alarms(NamedTuple):
    """What a step's extra outputs show."""

    bad_indices: tuple[str, ...]
    decisions_on_nan: tuple[int, ...]


def alarms_in(executable: Executable, tapped: Tapped) -> Alarms:
    return Alarms(_bad_indices(executable, tapped), _decisions_on_nan(tapped))


def of_results(
    executable: Executable, bad: Mapping[int, Tensor], alarms: Alarms, nan_in_batch: bool
) -> Symptom | None:
    """What is wrong with a step, given its non-finite results. `None` if nothing is."""
    strays, decided = alarms
    if not (bad or strays or decided or nan_in_batch):
        return None
    harms = tuple(
        Harm(*executable.outline.results[i], bool(np.isnan(as_real(tf_private.view(bad[i]))).any()))
        for i in sorted(bad)
    )
    return Symptom(harms, bool(strays), decided=bool(decided), nan_in_batch=nan_in_batch)


def with_ruins(symptom: Symptom | None, ruins: Sequence[Harm]) -> Symptom | None:
    """The same, with the variables that the step left non-finite."""
    if not ruins:
        return symptom
    symptom = symptom or Symptom()
    return replace(symptom, harms=(*symptom.harms, *ruins))
