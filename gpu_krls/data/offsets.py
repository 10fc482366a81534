"""pandas offsets, from what users call them and as plain values for a saved model."""

import re
import warnings
from typing import Any

import numpy as np
import pandas as pd
from pandas.tseries.frequencies import to_offset

from gpu_krls.text import option

_PLAIN = {"h": "h", "t": "min", "s": "s", "d": "D", "b": "B", "w": "7D"}
_MONTHS_IN = {"m": 1, "q": 3, "y": 12, "a": 12}


def as_offset(freq: Any) -> pd.DateOffset:
    """M, Q, Y and W do not say on which day they fall, so the data may."""
    if isinstance(freq, str) and (found := re.fullmatch(r"(\d*)([A-Za-z])", freq.strip())):
        count, letter = int(found[1] or 1), found[2].lower()
        if letter in _MONTHS_IN and count:
            return pd.DateOffset(months=count * _MONTHS_IN[letter])
        freq = f"{7 * count}D" if letter == "w" else f"{count}{_PLAIN.get(letter, found[2])}"
    try:
        with warnings.catch_warnings(action="ignore", category=FutureWarning):
            offset = to_offset(freq)
    except (TypeError, ValueError):
        offset = None
    if offset is None or offset.n < 1:
        raise ValueError(
            f"{option('freq')} must be a pandas frequency, such as 15min, h, D, B, W or M, "
            f"not {freq!r}"
        )
    return offset


def offset_record(offset: pd.DateOffset) -> dict[str, Any]:
    arguments = {name: value for name, value in offset.kwds.items() if name != "calendar"}
    if arguments.pop("offset", None):
        raise ValueError(
            f"the frequency {offset!r} has an offset of its own, which is not supported"
        )
    if "holidays" in arguments:
        days = offset.calendar
        arguments["holidays"] = np.datetime_as_string(days.holidays).tolist()
        arguments["weekmask"] = "".join(str(int(is_open)) for is_open in days.weekmask)
    for name in {"start", "end"} & arguments.keys():
        arguments[name] = [f"{time:%H:%M}" for time in arguments[name]]
    return {"name": type(offset).__name__, "n": offset.n, "arguments": arguments}


def offset_from(record: dict[str, Any]) -> pd.DateOffset:
    kind = getattr(pd.offsets, record["name"], None)
    if not (isinstance(kind, type) and issubclass(kind, pd.offsets.BaseOffset)):
        raise ValueError(f"{record['name']!r} is not a pandas offset")
    return kind(record["n"], **record["arguments"])
