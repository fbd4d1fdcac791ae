"""Time several sides of a benchmark in turns, so that the machine's pace hits them all alike."""

import json
import os
import resource
import statistics
import subprocess
import sys
import time


def in_turns(sides, rounds):
    """Each side once in each round, and as often in one place as in another."""
    for number in range(rounds):
        first = number % len(sides)
        yield from (sides[first:] + sides[:first])[:: 1 if number % 2 else -1]


def ratio(seconds, plain):
    """The median over the rounds, of one side's time over the plain side's."""
    return f"{statistics.median(a / b for a, b in zip(seconds, plain, strict=False)):.2f}"


def in_new_process(module, *arguments, environment=None):
    """Run a module, and give what it printed last, as JSON."""
    command = [sys.executable, "-m", module, *arguments]
    environment = os.environ | {"BENCHMARK_BEGAN": str(time.time())} | (environment or {})
    output = subprocess.check_output(command, env=environment, stderr=subprocess.DEVNULL)
    return json.loads(output.splitlines()[-1])


def finish(began=None):
    """End a new process with its peak memory in GiB, and its time since `began` or its start."""
    seconds = time.time() - (began or float(os.environ.get("BENCHMARK_BEGAN", "nan")))
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**20
    print(json.dumps([seconds, peak]), flush=True)
    os._exit(0)


def side_by_side(title, baseline, measured_side, run_side, rounds):
    """Print the baseline's time and peak memory, then those of the others against it."""
    seconds = {baseline: [], measured_side: [], "control": []}
    peaks = {side: [] for side in seconds}
    for side in in_turns(list(seconds), rounds):
        took, peak = run_side(side)
        seconds[side].append(took)
        peaks[side].append(peak)
        print(f"{side}: {took:.1f} s, {peak:.2f} GiB", file=sys.stderr)
    plain, plain_peak = seconds.pop(baseline), statistics.median(peaks[baseline])
    print(f"{title}, {baseline} | {statistics.median(plain):.1f} s | {plain_peak:.2f} GiB")
    for side, own in seconds.items():
        added = statistics.median(peaks[side]) - plain_peak
        print(f"{title}, {side} | {ratio(own, plain)} | {added:+.2f} GiB", flush=True)
