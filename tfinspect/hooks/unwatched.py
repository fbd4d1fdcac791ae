"""Notice work in a block that tfinspect cannot watch, so that the verdict gives no all-clear."""

import functools
import multiprocessing.process
import os
import re
import subprocess
import sys
from collections.abc import Callable
from typing import Any

from tfinspect import guard
from tfinspect.hooks import keras_calls, own_code
from tfinspect.hooks.patching import Patch
from tfinspect.private import tf_private

_CHILD = (
    "A child process was started, and nothing in it was watched. If it trains, use "
    "tfinspect.capture or tfinspect.Callback inside it."
)
_CONCRETE = (
    "A concrete function or a SavedModel's signature ran unwatched. Call the tf.function itself, "
    "or wrap the call in one."
)
_RUNS_PYTHON = re.compile(r"(^|[\s/\\])(python[\d.]*|ipython|jupyter|papermill)(\.exe)?(\s|$)")


def _note_child() -> None:
    host = patch.user_of_this_thread()
    # The workers that a Keras call starts only load its data.
    if host is not None and not keras_calls.is_attached_on(host.thread):
        host.note_unwatched(_CHILD)


def _starting_process(start: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(start)
    def wrapper(*args: Any, **kwargs: Any) -> Any:
        guard.optional(_note_child, None)
        return start(*args, **kwargs)

    return wrapper


def _running_command(position: int, run: Callable[..., Any]) -> Callable[..., Any]:
    """The command is the argument at `position`."""

    @functools.wraps(run)
    def wrapper(*args: Any, **kwargs: Any) -> Any:
        command = args[position] if len(args) > position else kwargs.get("args")
        words = command if isinstance(command, list | tuple) else [command]
        if _RUNS_PYTHON.search(" ".join(map(str, words))):
            guard.optional(_note_child, None)
        return run(*args, **kwargs)

    return wrapper


def _calling_concrete(call: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(call)
    def wrapper(concrete: Any, /, *args: Any, **kwargs: Any) -> Any:
        __tracebackhide__ = True
        host = own_code.host_of(patch)
        if host is not None:
            with host.guard:
                caller = sys._getframe(1).f_globals.get("__name__", "")
                is_users = not caller.startswith(own_code.LIBRARIES)
                if is_users and own_code.is_outside_steps() and own_code.has_weights(concrete):
                    host.note_unwatched(_CONCRETE)
        return call(concrete, *args, **kwargs)

    return wrapper


patch = Patch(
    lambda: {
        (multiprocessing.process.BaseProcess, "start"): _starting_process,
        (subprocess.Popen, "__init__"): functools.partial(_running_command, 1),
        (os, "system"): functools.partial(_running_command, 0),
        (tf_private.concrete_function.ConcreteFunction, "__call__"): _calling_concrete,
    }
)
