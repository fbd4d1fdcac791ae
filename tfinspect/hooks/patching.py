"""Replace methods and functions of other libraries for a while, beside other people's patches."""

import threading
from collections.abc import Callable, Mapping
from typing import Any
from weakref import WeakKeyDictionary

import wrapt

_MISSING = object()

Wrappers = Mapping[tuple[Any, str], Callable[[Any], Any]]
"""For a class or module and an attribute's name, what makes the replacement from the original."""

retired: "WeakKeyDictionary[Any, Any]" = WeakKeyDictionary()
"""Wrappers that could not be taken off because somebody had wrapped them in turn, each with what
it hid. One that would do its work twice, under a newer one of its kind, looks here first."""

_lock = threading.RLock()


class Patch:
    """A set of replacements that are in place for as long as they have any user."""

    def __init__(self, wrappers: Callable[[], Wrappers]) -> None:
        self.users: list[Any] = []
        self._wrappers = wrappers
        self._installed: dict[tuple[Any, str], tuple[Any, Any]] = {}
        """For each attribute, what it was and what took its place."""
        wrapt.register_post_import_hook(lambda module: self._install(), "tf_keras")

    def add(self, user: Any, first: bool = False) -> None:
        with _lock:
            others = [other for other in self.users if other is not user]
            self.users = [user, *others] if first else [*others, user]
            self._install()

    def _install(self) -> None:
        with _lock:
            for (owner, name), wrap in self._wrappers().items() if self.users else ():
                if (owner, name) not in self._installed:
                    wrapper = wrap(getattr(owner, name, None))
                    self._installed[owner, name] = vars(owner).get(name, _MISSING), wrapper
                    setattr(owner, name, wrapper)

    def remove(self, user: Any) -> None:
        """An interrupt waits until all is put back."""
        try:
            with _lock:
                self.users = [other for other in self.users if other is not user]
                if not self.users:
                    for (owner, name), (hidden, wrapper) in self._installed.items():
                        _take_off(owner, name, hidden, wrapper)
                    self._installed = {}
        except KeyboardInterrupt:
            self.remove(user)
            raise

    def user_of_this_thread(self) -> Any:
        """The latest that was added on this thread, or else the latest of all."""
        own = [user for user in self.users if user.thread == threading.get_ident()]
        return next(reversed(own or self.users), None)


def _take_off(owner: Any, name: str, hidden: Any, wrapper: Any) -> None:
    if vars(owner).get(name) is not wrapper:
        if callable(wrapper):
            retired[wrapper] = hidden
        return
    while any(hidden is other for other in retired):
        hidden = retired[hidden]
    if hidden is _MISSING:
        delattr(owner, name)
    else:
        setattr(owner, name, hidden)
