"""Every setting, and what it may be. The command's help reads this, so it imports nothing heavy."""

import math
from collections.abc import Callable, Collection
from numbers import Integral, Real
from typing import Any, Literal, NamedTuple

from gpu_krls.engines.kinds import KERNELS, METHODS

LARGEST_DICTIONARY, LARGEST_DEGREE = 20_000, 16
MAX_PARTITIONS = 8
KERNEL_ALIASES = {"rbf": "gaussian"}
_KERNEL_CHOICES = (*KERNELS, *KERNEL_ALIASES)


class Values(NamedTuple):
    allows: Callable[[Any], bool]
    in_words: str


def is_auto(value: object) -> bool:
    return isinstance(value, str) and value == "auto"


def _numbers(allows: Callable[[Any], bool], in_words: str) -> Values:
    return Values(lambda v: isinstance(v, Real) and not isinstance(v, bool) and allows(v), in_words)


def _up_to(most: int) -> Values:
    return _numbers(lambda v: 1 <= v <= most and v == int(v), f"a whole number from 1 to {most:,}")


def _one_of(names: Collection[str], in_words: str = "") -> Values:
    in_words = in_words or f"one of {', '.join(names)}"
    return Values(lambda v: isinstance(v, str) and v in names, in_words)


def _is_difference(value: Any) -> bool:
    steps = value if isinstance(value, tuple | list) else [0 if value is None else value]
    return all(isinstance(step, Integral) and int(step) >= 0 for step in steps)


COUNT = _numbers(lambda v: isinstance(v, Integral) and int(v) >= 1, "a whole number of at least 1")
SWITCH = Values(lambda v: not isinstance(v, str) and str(v) in ("True", "False"), "True or False")
_SIZE = _numbers(lambda v: 0 <= v < math.inf, "a finite number, 0 or more")
_WIDTH = _numbers(lambda v: 1e-300 < v < math.inf, "above 0")
_RETAINED = _numbers(lambda v: 0 < v <= 1, "above 0 and at most 1")
_STEP = _numbers(lambda v: 0 < v < 2, "above 0 and below 2")
_COHERENCE = _numbers(lambda v: 0 < v < 1, "above 0 and below 1")
_THRESHOLD = _numbers(
    lambda v: 0 < v < 1, "above 0 and below 1 (at 1 no sample would join the dictionary)"
)
_DIFFERENCE = Values(
    _is_difference,
    "'auto', 0 (none), 1 (plain), a season's length such as 12, or a tuple such as (1, 12)",
)


class Setting(NamedTuple):
    """One that a sweep can try."""

    values: Values
    kind: Literal["number", "count", "name", "difference"]
    summary: str
    for_series: bool = False  # Such a setting shapes the windows. The others go to the engine.
    is_ordered: bool = False  # A winner at the end of its list may have a better neighbour,
    limit: float | None = None  # unless that end is this.


SETTINGS = {
    "lags": Setting(COUNT, "count", "how many past values a forecast sees", True, True, limit=1),
    "difference": Setting(_DIFFERENCE, "difference", "0, 1, 12, or 1+12 for both", True),
    "width": Setting(_WIDTH, "number", "of the kernel", is_ordered=True),
    "threshold": Setting(_THRESHOLD, "number", "lower gives a larger dictionary", is_ordered=True),
    "ridge": Setting(_SIZE, "number", "added to the dictionary's kernel matrix", False, True, 0),
    "penalty": Setting(_SIZE, "number", "the regulariser: larger is smoother", False, True, 0),
    "kernel": Setting(_one_of(_KERNEL_CHOICES), "name", ", ".join(_KERNEL_CHOICES)),
    "linear": Setting(_SIZE, "number", "the weight of the kernel's linear part"),
    "degree": Setting(_up_to(LARGEST_DEGREE), "count", "of the polynomial kernel"),
    "method": Setting(_one_of(METHODS), "name", ", ".join(METHODS)),
    "forgetting": Setting(_RETAINED, "number", "of tracker and extended", False, True, 1),
    "transition": Setting(_RETAINED, "number", "extended: the function's fading", False, True, 1),
    "drift": Setting(_SIZE, "number", "extended: its change, over the noise", False, True, 0),
    "step": Setting(_STEP, "number", "knlms: the share of an error that it learns", False, True),
    "coherence": Setting(_COHERENCE, "number", "knlms: higher gives more entries", False, True),
    "radius": Setting(_SIZE, "number", "quantized: lower gives more entries", False, True, 0),
    "max_dictionary": Setting(_up_to(LARGEST_DICTIONARY), "count", "the limit, or the budget"),
}
VALUES = (
    {name: setting.values for name, setting in SETTINGS.items()}
    | dict.fromkeys(("scale", "adaptive", "drop_outliers", "squash", "focus", "recursive"), SWITCH)
    | dict.fromkeys(("horizon", "calibration", "n_models"), COUNT)
    | {
        "local_models": _numbers(
            lambda v: isinstance(v, Integral) and 0 <= int(v) <= MAX_PARTITIONS,
            f"'auto' or a number of partitions from 0 to {MAX_PARTITIONS}",
        ),
        "n_inputs": _up_to(2**20),
        "precision": _one_of(("mixed", "double", "single"), "'mixed', 'double' or 'single'"),
        "solver": _one_of(("auto", "direct", "recursive"), "'auto', 'direct' or 'recursive'"),
        "memory_limit": _numbers(lambda v: 1 <= v < math.inf, "a positive number of bytes"),
    }
)
ENGINE_SETTINGS = tuple(name for name, setting in SETTINGS.items() if not setting.for_series)
ONLY_FOR = {
    name: [method for method, kind in METHODS.items() if name in kind.settings]
    for name in SETTINGS
    if any(name in kind.settings for kind in METHODS.values())
}
"""The methods that take a setting, if not all do."""

MAY_CHANGE: tuple[str, ...] = ("threshold", "max_dictionary", "forgetting", "transition", "drift")
MAY_CHANGE += ("step", "coherence", "radius")
"""In mid-stream, since they decide only how further samples are learned."""

READING = (
    *("freq", "id_col", "time_col", "target_col", "date_format"),
    *("repeats", "absent", "missing", "max_gap"),
)
"""A forecaster's arguments that say how its data is read."""
SAME_FOR_ALL_SERIES = frozenset(
    {"horizon", "recursive", "precision", "solver", "device", "memory_limit", *READING}
    | {"series_settings", "target_settings", "verbose"}
)


def check(name: str, value: Any, values: Values | None = None) -> Any:
    """Returns the value, if the setting of this name may have it."""
    allows, in_words = values or VALUES[name]
    if not allows(value):
        raise ValueError(f"{name} must be {in_words}, not {value!r}")
    return value


def check_count(name: str, value: object) -> int:
    return int(check(name, value, COUNT))


def check_memory_limit(memory_limit: object) -> int | None:
    return None if memory_limit is None else int(check("memory_limit", memory_limit))
