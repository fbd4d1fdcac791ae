"""Search for an edit to the user's source that cures the step at which a NaN was born."""

import linecache
import threading
from collections.abc import Callable, Collection, Sequence
from functools import partial
from typing import Any

import tensorflow as tf

from tfinspect import guard
from tfinspect.api import retry
from tfinspect.api.function import Watched
from tfinspect.causes.edits.patching import Functions
from tfinspect.causes.edits.proof import RejectedError, Traced
from tfinspect.causes.edits.search import find_edit
from tfinspect.execute import batch, variables
from tfinspect.execute.compiled.router import Router
from tfinspect.execute.job import Job
from tfinspect.execute.variables import Variables
from tfinspect.experiment.bench import Result
from tfinspect.experiment.model_step import ModelStep
from tfinspect.graph import sites, tracing
from tfinspect.private import keras_private, tf_private
from tfinspect.record import Array, Finding, NotKeptError, Step
from tfinspect.record.edit import FixSearch, NoFixError
from tfinspect.run import Run
from tfinspect.store.store import Store
from tfinspect.store.subjects import Subject

_BATCHES_MOST = 4

_searching = threading.RLock()
"""One search at a time, since each exchanges code that another would see."""


def search(run: Run, model: Any, on_progress: Callable[[str], None]) -> FixSearch:
    """Try edits, the best first, until one is proved. `on_progress` may raise to end the search."""
    if not (model is None or callable(model)):
        raise TypeError(f"find_fix needs a Keras model or a tf.function, but received {model!r}.")
    if (origin := run.origin) is None:
        return FixSearch(reason="This run has no NaN or infinity to fix.")
    if isinstance(run.source, Store) and run.source.is_in_call:
        return FixSearch(reason="Edits can be tried once the running call has ended.")
    try:
        with _searching:
            steps_of = partial(_Steps, run, given=model)
            return FixSearch(find_edit(origin, run.is_ignored, steps_of, on_progress))
    except (NoFixError, NotKeptError) as error:
        return FixSearch(reason=str(error))


def keep_failed_models(run: Run) -> None:
    """From now on let a live run keep the models that fail, for a search after their end."""
    assert isinstance(run.source, Store)
    run.source.subjects.held = []


class _Steps:
    """Traces the failed step's code afresh, for that step's batch and for other recorded ones."""

    def __init__(self, run: Run, step: Step, given: Any) -> None:
        self._step, self._is_given = step, given is not None
        self._store = run.source if isinstance(run.source, Store) else None
        self._subject = self._subject_of(given)
        runs = self._subject.runs
        self.model = runs if keras_private.is_model(runs) else None
        self._start = step.source.start(step)
        self.draws: Sequence[Array] = self._start.random_draws
        self.ignored: Collection[str] = run.ignored
        others = [
            other
            for other in run.steps
            if other.owner is step.owner and other is not step
            if not (other.symptom and other.symptom.nan_in_batch)
        ]
        self._batches = [self._batch_of(each) for each in [step, *others][:_BATCHES_MOST]]

    def _subject_of(self, given: Any) -> Subject:
        step, store = self._step, self._store
        known = store.subjects.of(step.owner) if store else None
        if step.call == "function" and keras_private.is_model(given):
            if known is None:
                raise NoFixError("This step is of your own function. Pass that to find_fix().")
        elif given is not None:
            known = known._replace(runs=given) if known else Subject(given)
        needed = "function" if step.call == "function" else "model"
        if known is None:
            lack = f"The {needed} no longer exists" if store else f"A saved run holds no {needed}"
            raise NoFixError(f"{lack}. Build it again, and pass it to find_fix().")
        runs = known.runs.__wrapped__ if isinstance(known.runs, Watched) else known.runs
        if step.call == "function" and not callable(runs):
            raise NoFixError(
                "An eager loop has no function that could be traced with an edit. "
                "Put its step into a tf.function, and run it again."
            )
        if step.call != "function" and not keras_private.is_model(runs):
            raise TypeError(f"find_fix needs a Keras model for this run, but received {runs!r}.")
        return known._replace(runs=runs)

    def files(self, functions: Functions) -> list[str]:
        known = [file for file in list(linecache.cache) if sites.is_users(file)]
        cells = [file for file in known[::-1] if sites.site_at(file, 1).cell is not None]
        running = self._store.subjects.files if self._store else ()
        return list(dict.fromkeys([*cells, *running, *functions.files, *known[::-1]]))

    def _batch_of(self, step: Step) -> Any:
        if self._store is None or step.call != "function":
            return batch.from_arrays(step.batch)
        return self._store.tensors_of(step)

    def traced_unchanged(self) -> Traced:
        try:
            unchanged = self._traced()
        except Exception as error:
            guard.logger.info("The unchanged step cannot be traced.", exc_info=True)
            raise NoFixError(f"The step cannot be traced again: {_gist(error)}") from error
        if unchanged.benches[0].executable.iterator_draws:
            raise NoFixError(
                "The step takes its batch from an iterator, so it cannot be run on the recorded "
                "one. Pass the batch as an argument, and run it again."
            )
        return unchanged

    def traced_with_edit(self) -> Traced:
        try:
            return self._traced()
        except Exception as error:
            guard.logger.info("An edited step cannot be traced.", exc_info=True)
            raise RejectedError(f"the step cannot be traced: {_gist(error)}") from error

    def _traced(self) -> Traced:
        step, model = self._step, self.model
        with tf_private.inner_functions_retraced():
            if step.call == "function":
                function = self._subject.runs
                is_compiled = isinstance(function, tf.types.experimental.PolymorphicFunction)
                twin = tf_private.fresh_twin(function) if is_compiled else tf.function(function)
                jobs = [self._function_job(twin, data) for data in self._batches]
            else:
                jobs = list(map(ModelStep(model, step.call).job, self._batches))
        used = (variable for job in jobs for variable in job.variables.values())
        known = Variables(
            used, lambda: variables.of_model(None if step.call == "function" else model)
        )
        state = known.read(known)
        if self._is_given and step.call != "function":
            return Traced(jobs, known, state | retry.values_for(known, self._start, step, model))
        recorded = self._start.variables
        for path in _paths_used_by(jobs[0], known):
            if path not in recorded and not known[path].use.by_metric:
                raise ValueError(f'the run has no variable "{path}".')
        own = {path: tf.constant(recorded[path]) for path in state if path in recorded}
        return Traced(jobs, known, state | own)

    def _function_job(self, twin: Any, data: Any) -> Job:
        """A recorded batch holds only values, so other arguments are the failed step's."""
        _, args, kwargs = self._subject
        if args or kwargs:
            given = (*args, kwargs) if kwargs else args
            try:
                data = tf.nest.map_structure(lambda a, b: a if b is None else b, given, data)
            except (TypeError, ValueError):  # That step had other arguments.
                data = given
        args, kwargs = (data[:-1], data[-1]) if kwargs else (data, {})
        parts = {f"args[{place}]": value for place, value in enumerate(args)} | kwargs
        concrete = tracing.trace_aside(twin, args, kwargs)
        return Router(twin, "function", None).job(concrete, args, kwargs, data, parts)

    def findings_of(self, traced: Traced, number: int, result: Result) -> list[Finding]:
        step, job, ignored = self._step, traced.jobs[number], self.ignored
        run = retry.recorded(result, job, traced.known, step, step.owner.name, ignored)
        return run.known_findings


def _paths_used_by(job: Job, known: Variables) -> list[str]:
    return list(filter(None, (known.path_of(each.handle) for each in job.variables.values())))


def _gist(error: Exception) -> str:
    """AutoGraph puts a whole traceback into a message, and the reason last."""
    lines = [line.strip() for line in str(error).splitlines() if line.strip()]
    named = [line for line in lines if "Error: " in line]
    return (named or lines or [type(error).__name__])[0][:200].rstrip(".")
