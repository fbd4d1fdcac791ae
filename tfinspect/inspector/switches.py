"""The Ignore switches of one run's layers."""

from tfinspect.run import Run


class Switches:
    """Switching a layer off takes the blocks around it off too. Switching it on undoes that."""

    def __init__(self, run: Run) -> None:
        self._run = run
        self._split: set[str] = set()
        """The blocks that were ignored until a layer inside them was switched off."""

    def flip(self, path: str, ignored: bool) -> None:
        run, blocks = self._run, _around(path)
        self._split.discard(path)
        if not ignored:
            self._split.update(filter(run.is_ignored, blocks))
        run.set_ignored(path, ignored)
        paths = {other for call in run.calls for other in call.layers}
        for block in blocks:
            inside = (other for other in paths if other.startswith(f"{block}/"))
            if block in self._split and all(map(run.is_ignored, inside)):
                self._split.remove(block)
                run.set_ignored(block, True)


def _around(path: str) -> list[str]:
    """The paths of the blocks around a layer, innermost first."""
    names = path.split("/")
    return ["/".join(names[:length]) for length in range(len(names) - 1, 0, -1)]
