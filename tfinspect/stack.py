"""Tell whether a call is still running. An interrupt can leave a flag wrong, but not its frame."""

import gc
from collections.abc import Iterator
from types import FrameType


def frames(innermost: FrameType | None) -> Iterator[FrameType]:
    """A frame of this thread and its callers."""
    while innermost is not None:
        yield innermost
        innermost = innermost.f_back


def is_running(frame: FrameType | None) -> bool:
    """Whether the function in this frame, on any thread, has yet to return or raise.

    CPython hands a frame to the garbage collector only when its function ends. Looking for it on
    its thread's stack is not safe: in Python 3.11, a collection during `sys._current_frames()`
    can freeze the process, and one during the walk can lead to freed memory.
    """
    return frame is not None and not gc.is_tracked(frame)
