"""Let one thread draw from `random` and `np.random` without moving the process's streams."""

import contextlib
import functools
import random
import threading
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

_lock = threading.RLock()


@contextlib.contextmanager
def own_random_streams(in_ops: bool = False) -> Iterator[None]:
    """Within the block, this thread's draws come from generators of its own.

    Saving and putting back the shared streams instead would undo what other threads draw meanwhile.
    `in_ops` includes TensorFlow's own threads, on which a pipeline calls its Python functions.
    """
    thread = threading.get_ident()

    def is_diverted() -> bool:
        is_pythons = not threading.current_thread().name.startswith("Dummy") if in_ops else True
        return threading.get_ident() == thread or not is_pythons

    def divert(shared: Callable[..., Any], own: Callable[..., Any]) -> Callable[..., Any]:
        @functools.wraps(shared)
        def draw(*args: Any, **kwargs: Any) -> Any:
            return (own if is_diverted() else shared)(*args, **kwargs)

        return draw

    with _lock, contextlib.ExitStack() as undo:
        for module, generator in (random, random.Random(0)), (np.random, np.random.RandomState(0)):
            for name in dir(generator):
                if name[0] != "_" and callable(shared := vars(module).get(name)):
                    undo.callback(setattr, module, name, shared)
                    setattr(module, name, divert(shared, getattr(generator, name)))
        yield
