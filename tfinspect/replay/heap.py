"""Hand freed memory back to the system."""

import ctypes
import platform

_TRIM_EVERY = 128 << 20
_trim = ctypes.CDLL(None).malloc_trim if platform.libc_ver()[0] == "glibc" else None


def trim_for(size: int) -> None:
    """Around work on this many bytes. For a small one, it is not worth the page faults after it."""
    if size > _TRIM_EVERY and _trim is not None:
        _trim(0)


class Heap:
    """glibc keeps what each thread frees for that thread, and a replay runs on another one.

    Without trimming, its peak would come on top of the real step's instead of in its place.
    """

    def __init__(self) -> None:
        self._allocated = 0

    def note(self, size: int) -> None:
        self._allocated += size
        trim_for(self._allocated)
        if self._allocated > _TRIM_EVERY:
            self._allocated = 0
