"""Tell whether a call is still running. An interrupt can leave a flag wrong, but not the stack."""

import sys
from collections.abc import Iterator
from types import FrameType


def frames(innermost: FrameType | None) -> Iterator[FrameType]:
    while innermost is not None:
        yield innermost
        innermost = innermost.f_back


def is_running(frame: FrameType | None, thread: int) -> bool:
    return frame is not None and frame in frames(sys._current_frames().get(thread))
