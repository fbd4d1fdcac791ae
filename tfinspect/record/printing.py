"""A tensor's elements as charts and tables print them. JSON has no NaN, so they travel as text."""

import math

import numpy as np

from tfinspect.record.summary import is_numeric

_LONGEST_STRING = 60


def number(value: float | None, digits: int = 3) -> str:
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
