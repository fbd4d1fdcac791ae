"""How numbers, a tensor's elements and the user's own names are written as text."""

import math
import re

import numpy as np

from tfinspect.record.summary import is_numeric

_LONGEST_STRING = 60
# Control characters other than tab and newline, those that reverse text, and lone surrogates.
_UNPRINTABLE = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff]")


def printable(text: str) -> str:
    """The text with its control characters spelled out, so that a terminal cannot act on them.

    Names of columns, layers and files come from the user's data, or from a run that someone sent.
    """
    return _UNPRINTABLE.sub(lambda found: ascii(found[0])[1:-1], text)


def number(value: float | None, digits: int = 3) -> str:
    """A number for a chart or a table. JSON has no NaN, so numbers travel to the view as text."""
    if value is None:
        return "–"
    if math.isnan(value):
        return "NaN"
    if math.isinf(value):
        return "+∞" if value > 0 else "−∞"
    whole = value == int(value) and abs(value) < 1e6
    printed = str(int(value)) if whole else f"{value:.{digits}g}"
    return printed.replace("e+0", "e").replace("e+", "e").replace("e-0", "e-").replace("-", "−")


def cell_text(value: object, digits: int = 3) -> str:
    """One element of a tensor of any dtype. A long string is cut short."""
    if isinstance(value, bytes):
        value = value[: 4 * _LONGEST_STRING].decode(errors="backslashreplace")
    if isinstance(value, str):
        return value if len(value) <= _LONGEST_STRING else value[:_LONGEST_STRING] + "…"
    scalar = np.asarray(value)
    if not is_numeric(scalar) or scalar.dtype.kind in "biu":
        return str(value).replace("-", "−")
    if scalar.dtype.kind == "c":
        real, imaginary = (number(float(part), digits) for part in (scalar.real, scalar.imag))
        return f"{real}{'' if imaginary[0] in '+−' else '+'}{imaginary}j"
    return number(float(scalar), min(digits, 7) if scalar.itemsize <= 4 else digits)
