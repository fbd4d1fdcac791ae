"""Give one trace of a step the random numbers that another trace of it drew."""

from collections.abc import Sequence

import tensorflow as tf

from tfinspect.experiment.bench import Bench, Result
from tfinspect.experiment.changes import Change, Draws
from tfinspect.record import Array


def on_the_same_draws(bench: Bench, recorded: Sequence[Array], *changes: Change) -> Result:
    """Run the step with the recorded numbers in the place of its own, if they fit them."""
    afresh = bench.run(*changes)
    if not bench.executable.random_draws:
        return afresh
    tapped = afresh.outcome.tapped
    own = {tap: tapped[tap] for tap in bench.executable.random_draws if tap in tapped}
    if not own or [tensor.shape for tensor in own.values()] != [a.shape for a in recorded]:
        return afresh
    same = {
        tap: tf.constant(numbers.astype(tensor.dtype.as_numpy_dtype))
        for (tap, tensor), numbers in zip(own.items(), recorded, strict=True)
    }
    return bench.run(*changes, Draws(tapped | same))
