"""Runs the linters, the type checkers and all tests: `uv run tests/run.py`.

With arguments it runs pytest alone, and passes them on: `uv run tests/run.py tests/browser -x`.
"""

import os
import shutil
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

ROOT = Path(__file__).parent.parent
PYTHON = [sys.executable, "-m"]
NPM = shutil.which("npm") or "npm"
LINTERS = {
    "ruff check": [*PYTHON, "ruff", "check"],
    "ruff format": [*PYTHON, "ruff", "format", "--check"],
    "mypy": [*PYTHON, "mypy"],
    "tsc, eslint and prettier": [NPM, "run", "--silent", "lint"],
}
IN_PARALLEL = ["-n", "3", "--dist", "loadgroup", "--no-loadscope-reorder"]


def run(*command: str) -> bool:
    print("$", *command, flush=True)
    return subprocess.run(command, cwd=ROOT, check=False).returncode == 0


def lint(command: list[str]) -> subprocess.CompletedProcess[str]:
    """Runs a linter and keeps its output, which would otherwise mix with that of the tests."""
    output = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "errors": "replace"}
    return subprocess.run(command, cwd=ROOT, check=False, **output)


def main(arguments: list[str]) -> int:
    if not (ROOT / "node_modules").is_dir() and not run(NPM, "ci"):
        return 1
    has_browser = os.environ.get("TFINSPECT_CHROMIUM") or shutil.which("chromium")
    if not has_browser and not run(*PYTHON, "playwright", "install", "chromium"):
        print("No test browser. Put chromium on PATH, or its path in TFINSPECT_CHROMIUM.")
    # Where Python may not write bytecode, each kernel and child process would compile it again.
    run(*PYTHON, "compileall", "-q", "tfinspect")
    if arguments:
        return 0 if run(*PYTHON, "pytest", *arguments) else 1
    with ThreadPoolExecutor(1) as beside:
        linted = beside.map(lint, LINTERS.values())
        passed = run(*PYTHON, "pytest", "-q", *IN_PARALLEL, "--durations", "10")
    failed = [] if passed else ["pytest"]
    for name, done in zip(LINTERS, linted, strict=True):
        print("$", *done.args)
        print(done.stdout, end="")
        if done.returncode:
            failed.append(name)
    print(f"Failed: {'; '.join(failed)}" if failed else "All checks passed.")
    return 1 if failed else 0


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
