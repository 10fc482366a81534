"""Numbers such as -999, which stand for a missing value."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from gpu_krls.engines.interface import Floats
from gpu_krls.text import counted, option

_NINES = {float("9" * whole + "." + "9" * part) for whole in range(1, 11) for part in range(5)}
# These are codes wherever they stand apart. The others are as often real, and must also repeat.
_TELLING = frozenset(
    {-code for code in _NINES if code >= 99}
    | {code for code in _NINES if code >= 999}
    | {-32768, -32767, 32767, 65535, -2147483648, 2147483647, 1e20, -1e20, 1e30, -1e30}
    | {-777, -888, -7777, -8888, -6999, -7999, 9.969209968386869e36}
)
_WEAK = frozenset({-1, -9, -9.9, -9.99, -100, -200, -1000, -10000, 99, 99.9, 99.99})
CODES = _TELLING | _WEAK
_FEWEST_VALUES = 5


def as_missing(setting: Any) -> list[str]:
    """The codes and words of a `missing` argument, as text."""
    if setting is None:
        return []
    return [str(one) for one in (setting if np.ndim(setting) else [setting])]


def codes_are_real(missing: Sequence[str]) -> bool:
    return "none" in map(str.casefold, missing)


def suspected_code(values: Floats, known: Floats | None = None) -> float | None:
    """A usual code that is an extreme of `values`, and far from the rest and the `known` ones."""
    if not len(values):
        return None
    for code in np.fmin.reduce(values), np.fmax.reduce(values):
        if code in CODES and _stands_apart(float(code), values, known):
            return float(code)
    return None


def _stands_apart(code: float, values: Floats, known: Floats | None) -> bool:
    others = values[values != code] if known is None else np.r_[values[values != code], known]
    rest = np.unique(others[~np.isnan(others)])
    if len(rest) < (_FEWEST_VALUES if code in _TELLING else 2 * _FEWEST_VALUES):
        return False
    gap, span = (rest[0] - code if code < 0 else code - rest[-1]), np.ptp(rest)
    if code not in _TELLING and np.count_nonzero(values == code) < 2:
        return bool(code < 0 <= rest[0] and gap > span)
    if code > 0:
        # Among prices such as 49 and 7.99, one more that ends in nines is a price.
        return bool(gap > 3 * span and np.mean([f"{n:g}"[-1] == "9" for n in rest[-100:]]) <= 0.5)
    steps = np.diff(rest[:11])  # Among small whole numbers, -1 is only a few steps further.
    return bool(gap > span or (rest[0] >= 0 and gap > max(3 * np.median(steps), 8 * steps.min())))


def code_error(place: str, code: float, count: int) -> ValueError:
    shown = int(code) if code.is_integer() and abs(code) < 1e15 else code
    return ValueError(
        f"{place}: {shown} occurs {counted(count, 'time')}, far from all other values. If it means "
        f"no value, add {option('missing', shown)}; if it is real, add {option('missing', 'none')}."
    )
