"""Every private name of Keras that tfinspect relies on, and nothing else."""

import contextlib
import copy
import inspect
import sys
from collections.abc import Iterator
from types import FrameType
from typing import Any

import keras
import tensorflow as tf

from tfinspect.record import CallKind

AFTER_LAST_BATCH = "_get_metrics_result_or_logs"
"""The model's method that `fit` calls after an epoch's last batch, before validation."""
VALIDATION_FLAG = "_use_cached_eval_dataset"
"""The keyword with which `fit` calls `evaluate`."""
NAMES: dict[CallKind, str] = {"fit": "train", "evaluate": "test", "predict": "predict"}


def one_step(function: Any) -> Any:
    """What a model's train or test function calls for each batch: compiled, unless it is eager."""
    step = inspect.getclosurevars(function).nonlocals["one_step_on_data"]
    compiled = tf.types.experimental.PolymorphicFunction
    return inspect.unwrap(step, stop=lambda wrapped: isinstance(wrapped, compiled))


def many_steps(function: Any) -> Any:
    """What a model's train or test function calls to run several batches from an iterator."""
    return inspect.getclosurevars(function).nonlocals["multi_step_on_iterator"]


def compiles_its_iterator(function: Any) -> bool:
    """Older Keras takes even a single batch from the iterator inside a compiled function."""
    return "get_next_as_optional" not in function.__code__.co_names


def state_of(fit: FrameType) -> tuple[int | None, list[keras.callbacks.Callback]]:
    """The running epoch, from 1, and the callbacks."""
    names = fit.f_locals
    epoch, callbacks = names.get("epoch"), getattr(names.get("callbacks"), "callbacks", [])
    if isinstance(names, dict):
        names.clear()  # Before Python 3.13 it is a copy, which would keep the epoch's data alive.
    return epoch + 1 if isinstance(epoch, int) else None, callbacks


def is_inner_model(layer: Any, caller: Any) -> bool:
    """Whether `layer` is the functional model in which a `Sequential` keeps its layers."""
    return isinstance(caller, keras.Sequential) and caller._functional is layer


@contextlib.contextmanager
def name_counters_kept() -> Iterator[None]:
    """Undo the counting behind automatic names such as `dense_3`. Each thread has its own."""
    global_state = sys.modules["keras.src.backend.common.global_state"]
    before = copy.copy(global_state.get_global_attribute("object_name_uids"))
    try:
        yield
    finally:
        global_state.set_global_attribute("object_name_uids", before)
