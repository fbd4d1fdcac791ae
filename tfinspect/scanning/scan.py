"""`tfinspect.scan`: one pass over all the data, which changes nothing."""

import contextlib
import itertools
import operator
import threading
from collections.abc import Iterator
from typing import Any

import keras
import tensorflow as tf

from tfinspect import progress
from tfinspect.execute import batch, variables
from tfinspect.execute.job import refuse_tpu
from tfinspect.execute.variables import State
from tfinspect.experiment.model_step import ModelStep
from tfinspect.monitor.recording import Recording
from tfinspect.options import Options
from tfinspect.private import data_private, keras_private
from tfinspect.record import CallKind
from tfinspect.record.scan import OnProgress, Scan, ScanProgress
from tfinspect.run import Run
from tfinspect.samples import readers
from tfinspect.samples.lots import Lot, Reader
from tfinspect.samples.pipeline.reader import Pipeline
from tfinspect.samples.tables import Data
from tfinspect.scanning.scanner import Scanner
from tfinspect.scanning.trials import Trials


class _OpenScan:
    """What the store needs to know of a call. A scan leaves nothing to be finished later."""

    running = active = True

    def __init__(self) -> None:
        self.thread = threading.get_ident()

    def refresh(self) -> None:
        pass

    def resume(self) -> None:
        pass


def scan(
    model: keras.Model,
    data: Data,
    options: Options,
    on_progress: OnProgress,
    start: State | None = None,
) -> Run:
    """Try every batch of the data, and give a run with the bad samples.

    `start` has values, by path, to use in place of the model's own variables.
    """
    if not keras_private.is_model(model):
        raise TypeError(f"scan() takes a Keras model first, but received {type(model).__name__}.")
    refuse_tpu(model)
    reader = _reader(_preprocessed(model, data), _batch_size(data.batch_size))
    with contextlib.closing(reader.lots()) as lots:
        if (first := next(lots, None)) is None:
            raise ValueError("There is nothing to scan: the data gives no batch.")
        kind, step = _step(model, first, reader.sizes_differ)
        trials = Trials(step, variables.of_model(model), start or {})
        recording, watcher = Recording(options, quiet=True), _OpenScan()
        call = recording.begin(watcher, kind, model.name, scan=Scan())
        scanner = Scanner(recording, call, trials)
        ended: str | None = "ended by an error"
        try:
            ended = _go_through(itertools.chain([first], lots), scanner, reader.total, on_progress)
            if ended is None:
                scanner.warn(data)
        finally:
            found = Scan(scanner.rows, scanner.catalogue.tallies(), (*reader.notes, *reader.doubts))
            for sentence in reader.unread:
                recording.note_gap(call, sentence)
            cut_short = ended and f"The scan was {ended} after {scanner.rows:,} samples."
            recording.update(call, scan=found, step_count=scanner.batches, unwatched=cut_short)
            recording.end(watcher, call)
    recording.reporter.finish()
    return recording.run


def _go_through(
    lots: Iterator[Lot], scanner: Scanner, total: int | None, on_progress: OnProgress
) -> str | None:
    """Hand each batch to the scanner. Gives a word on what ended that early, if anything did."""
    ended = None
    try:
        try:
            for lot in lots:
                scanner.take(lot)
                state = ScanProgress(scanner.batches, total, scanner.catalogue.bad_count)
                if on_progress(state) is False:
                    ended = "cancelled"
                    break
        except KeyboardInterrupt:
            ended = "interrupted"
        scanner.finish()
    except KeyboardInterrupt:  # A second one does not wait for the batches that are left over.
        ended = "interrupted"
    return ended


def scan_and_tell(model: keras.Model, data: Data, options: Options) -> Run:
    """Scan, with a line that shows how far it has got."""
    latest: list[ScanProgress] = []

    def activity() -> str:
        if not latest:
            return "scanning"
        total = "" if latest[0].total is None else f" of {latest[0].total:,}"
        found = f"bad samples so far: {latest[0].bad_samples:,}"
        return f"scanning: batch {latest[0].batches:,}{total}, {found}"

    def note(state: ScanProgress) -> None:
        latest[:] = [state]

    with progress.shown(activity):
        return scan(model, data, options, note)


def _batch_size(given: Any) -> int:
    try:
        size = 32 if given is None else operator.index(given)
    except TypeError:
        raise TypeError(f"`batch_size` must be a whole number, not {given!r}.") from None
    if size < 1:
        raise ValueError(f"`batch_size` must be at least 1, not {size}.")
    return size


def _preprocessed(model: keras.Model, data: Data) -> Data:
    """The data as a keras-hub model's `fit` would get it: after the model's preprocessor."""
    x, y, sample_weight = (data.parts[part] for part in batch.KERAS_PARTS)
    if getattr(model, "preprocessor", None) is None or not hasattr(model, "preprocess_samples"):
        return data
    if not isinstance(x, tf.data.Dataset):
        slices = keras.utils.pack_x_y_sample_weight(x, y, sample_weight)
        x = tf.data.Dataset.from_tensor_slices(slices).batch(_batch_size(data.batch_size))
    return Data(batch.keras_parts((x.map(model.preprocess_samples),)))


def _reader(data: Data, batch_size: int) -> Reader:
    x, y, sample_weight = (data.parts[part] for part in batch.KERAS_PARTS)
    is_indexed = isinstance(x, keras_private.classes().py_dataset)
    if not (is_indexed or isinstance(x, tf.data.Dataset | Iterator)):
        if x is None or not data_private.are_arrays(x, y, sample_weight):
            raise TypeError(
                "scan() takes arrays, frames, a tf.data.Dataset, a PyDataset or a generator, "
                f"but received x={type(x).__name__}, y={type(y).__name__}. "
                "Turn a list of numbers into an array with np.array()."
            )
        return readers.Arrays(data, batch_size)
    if y is not None or sample_weight is not None:
        raise ValueError(
            f"A {type(x).__name__} gives its own targets and weights, "
            "so leave out `y` and `sample_weight`."
        )
    if isinstance(x, tf.data.Dataset):
        return Pipeline(x)
    if is_indexed:
        return readers.Batches(x)
    return readers.Generated(x)


def _step(model: keras.Model, first: Lot, sizes_differ: bool) -> tuple[CallKind, ModelStep]:
    """The training step if the model has a loss for this data, and otherwise that of predict."""

    def traced(kind: CallKind) -> tuple[CallKind, ModelStep]:
        step = ModelStep(model, kind, like=first.data)
        if sizes_differ:
            step.expect_any_size(first.data)
        try:
            step.job(first.data)
        except Exception as error:
            if model.run_eagerly:
                raise NotImplementedError(
                    "scan() runs the step on copies of the variables, for which it has to trace "
                    f"it, and this model's step runs only eagerly: {error}"
                ) from error
            raise
        return kind, step

    if not keras_private.is_compiled(model):
        return traced("predict")
    has_loss = model.loss not in (None, {})
    if (
        keras_private.has_stock_step(model)
        and has_loss
        and batch.keras_parts(first.data)["y"] is None
    ):
        return traced("predict")
    try:
        return traced("fit")
    except (ValueError, NotImplementedError) as error:
        # Only tracing shows whether a layer adds a loss.
        if not has_loss and keras_private.found_no_loss(error):
            return traced("predict")
        raise
