"""Chooses the values that a saved run keeps."""

from collections import deque
from collections.abc import Collection, Mapping

import numpy as np

from tfinspect.record import Dump, NotKeptError, Step, Trace
from tfinspect.record.archive.arrays import extended_dtypes


def choose(traces: Mapping[Step, Trace], origins: Collection[Dump], memory: int) -> set[Dump]:
    """Error steps come first. A value that does not fit is passed over for later, smaller ones."""
    chosen = set()
    for step in sorted(traces, key=lambda step: step.symptom is None):
        trace = traces[step]
        sizes = [_size(dump) for dump in trace.dumps]
        starts = [dump.index for dump in origins if dump.step is step]
        distances = _distances(trace, starts or [birth.dump for birth in trace.births])
        for _, size, index in sorted(zip(distances, sizes, range(len(sizes)), strict=True)):
            if size <= memory:
                memory -= size
                chosen.add(trace.dumps[index])
    return chosen


def _distances(trace: Trace, starts: list[int]) -> list[int]:
    """How many ops lie between each dump and the nearest start, upstream or downstream."""
    far = len(trace.dumps)
    distances = [far] * far
    for index in starts:
        distances[index] = 0
    queue = deque(starts)
    while queue:
        index = queue.popleft()
        for neighbour in (*trace.dumps[index].input_indexes, *trace.consumers.get(index, ())):
            if distances[neighbour] == far:
                distances[neighbour] = distances[index] + 1
                queue.append(neighbour)
    return distances


def _size(dump: Dump) -> int:
    try:
        if dump.dtype == "string":
            return sum(8 + len(string) for string in dump.get_tensor().flat)
        return dump.summary.size * np.dtype(extended_dtypes().get(dump.dtype, dump.dtype)).itemsize
    except (NotKeptError, TypeError):  # NumPy does not know TensorFlow's quantised types.
        return 8 * dump.summary.size
