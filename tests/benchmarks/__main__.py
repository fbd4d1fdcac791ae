"""Runs the benchmarks, or those named: `uv run python -m tests.benchmarks [NAME ...]`."""

import os
import sys
from importlib import import_module

BENCHMARKS = {
    "steps": ("steps", "main"),
    "peers": ("steps", "peers"),
    "epochs": ("steps", "short_epochs"),
    "grouped": ("steps", "grouped"),
    "modes": ("steps", "modes"),
    "loop": ("steps", "loop"),
    "every": ("every", "main"),
    "short-loop": ("steps", "short_loop"),
    "skip": ("skip", "main"),
    "copies": ("copies", "main"),
    "lstm": ("lstm", "main"),
    "resnet": ("resnet", "main"),
    "compare": ("compare", "main"),
    "memory": ("growth", "memory"),
    "replay": ("growth", "replay"),
    "load": ("growth", "load"),
    "scan": ("scan", "speed"),
    "scan-bad": ("scan", "many_bad"),
    "scan-memory": ("scan", "memory"),
    "find-fix": ("find_fix", "main"),
    "view": ("view", "main"),
}

os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "3")
names = sys.argv[1:] or list(BENCHMARKS)
if unknown := [name for name in names if name not in BENCHMARKS]:
    sys.exit(f"No such benchmark: {', '.join(unknown)}. There are: {', '.join(BENCHMARKS)}.")
for name in names:
    module, function = BENCHMARKS[name]
    getattr(import_module(f"tests.benchmarks.{module}"), function)()
    print(flush=True)
