"""Splits a magic's line into its leading options and the code after them.

argparse and shlex would read the whole line, and lose the code's own quotes and spaces.
"""

import difflib
import keyword
import re
from dataclasses import dataclass, field
from typing import Any

from IPython.core.error import UsageError

_FLAGS = ("--no-stop", "--on", "--off", "--strict")
_EXAMPLE_VALUES = {
    "--ignore": "hide_padding,block_*",
    "--steps": "10,200",
    "--every": "100",
    "--memory": "512MiB",
    "--save-to": "nan.tfinspect",
    "--on-error": "skip",
}

_WORD = r"""(?:"[^"]*"|'[^']*'|[^\s"'])+"""
_ITEM = r"""(?:"[^"]*"|'[^']*'|[^\s"',])+"""
_UNIT = r"(?i:[kmgt]i?b?|b)"
_OPTION = re.compile(r"(--[^\s=]*)(\s*=)?\s*")
_ONE = re.compile(rf"{_WORD}(?=\s|$)")
_LIST = re.compile(rf"{_ITEM}(?:\s*,\s*(?!--){_ITEM})*,?(?=\s|$)")
_SIZE = re.compile(rf"""(["']?)(\d[\d_]*(?:\.\d*)?(?:e\d+)?)(?:\s*({_UNIT}))?\1(?=\s|$)""")
_KINDS = re.compile(r"""(["']?)(\w+(?:\s*,\s*\w+)*)\1(?=\s*$|\s+(?:--|#|\w))""")


@dataclass
class Arguments:
    """What one line asks for. `options` holds keyword arguments of `capture`."""

    options: dict[str, Any] = field(default_factory=dict)
    on: bool = False
    off: bool = False
    code: str = ""


def parse(line: str) -> Arguments:
    """Raises `UsageError` for an unknown or malformed option. A bare `--` ends the options."""
    arguments = Arguments()
    rest = line.strip()
    while option := _OPTION.match(rest):
        name, rest = option[1], rest[option.end() :]
        if name == "--":
            break
        if name in _EXAMPLE_VALUES:
            rest = _take_value(arguments.options, name, rest)
        elif name == "--strict":
            rest = _take_kinds(arguments.options, rest, is_required=bool(option[2]))
        elif name not in _FLAGS:
            raise UsageError(_unknown(name))
        elif option[2]:
            raise UsageError(f"{name} takes no value.")
        elif name == "--no-stop":
            arguments.options["stop"] = False
        else:
            setattr(arguments, name.removeprefix("--"), True)
    arguments.code = "" if rest.startswith("#") else rest
    return arguments


def _take_value(options: dict[str, Any], name: str, text: str) -> str:
    """Reads the option's value off the front of `text`, and gives back the rest."""
    pattern = {"--memory": _SIZE, "--every": _ONE, "--save-to": _ONE, "--on-error": _ONE}.get(
        name, _LIST
    )
    value = pattern.match(text)
    if value is None or text.startswith(("--", "#")):
        raise _malformed(name, text)
    if name == "--memory":
        options["memory"] = _bytes(value[2], value[3] or "b")
    elif name == "--every":
        if not _unquote(value[0]).isdecimal():
            raise _malformed(name, value[0])
        options["every"] = int(_unquote(value[0]))
    elif name in ("--save-to", "--on-error"):
        options[name.removeprefix("--").replace("-", "_")] = _unquote(value[0])
    else:
        items = [item.strip() for item in _unquote(value[0]).split(",") if item.strip()]
        if not items or (name == "--steps" and not all(item.isdecimal() for item in items)):
            raise _malformed(name, value[0])
        entries = map(int, items) if name == "--steps" else items
        options.setdefault(name.removeprefix("--"), []).extend(entries)
    return text[value.end() :].lstrip()


def _take_kinds(options: dict[str, Any], text: str, is_required: bool) -> str:
    """Reads the kinds after `--strict`, if there are any, and gives back the rest.

    Code may follow the bare option. Names that stand alone, or before another name, are no code.
    """
    kinds = _KINDS.match(text)
    if kinds is None or keyword.iskeyword(kinds[2]):
        if is_required:
            raise UsageError("--strict= needs kinds. Write it like this: --strict=loss_spike")
        options["strict"] = True
        return text
    if options.get("strict") is not True:
        options.setdefault("strict", []).extend(re.findall(r"\w+", kinds[2]))
    return text[kinds.end() :].lstrip()


def _unquote(word: str) -> str:
    # No escapes: a backslash belongs to a Windows path.
    return re.sub(r"""(["'])(.*?)\1""", r"\2", word)


def _bytes(number: str, unit: str) -> int:
    unit = unit.lower()
    base = 1000 if unit in ("kb", "mb", "gb", "tb") else 1024
    try:
        return int(float(number) * base ** "bkmgt".index(unit[0]))
    except (ValueError, OverflowError):
        raise _malformed("--memory", number) from None


def _malformed(name: str, text: str) -> UsageError:
    received = f"cannot read {text!r}" if text else "needs a value"
    return UsageError(f"{name} {received}. Write it like this: {name} {_EXAMPLE_VALUES[name]}")


def _unknown(name: str) -> str:
    known = [*_EXAMPLE_VALUES, *_FLAGS]
    close = difflib.get_close_matches(name, known, n=1, cutoff=0.7)
    hint = f" Did you mean {close[0]}?" if close else ""
    return f"Unknown option {name}.{hint} The options are {', '.join(known)}."
