"""What can be amiss with a series' forecast, and how the user is told."""

from collections.abc import Callable, Mapping, Sequence

import numpy as np
import pandas as pd

from gpu_krls.data.gaps import last_long_gap
from gpu_krls.data.table import Name
from gpu_krls.data.timeline import Timeline
from gpu_krls.data.times import describe
from gpu_krls.engines.interface import Floats
from gpu_krls.errors import ModelFailedError
from gpu_krls.text import counted, quoted_list, warn

SHOWN_OUTLIERS = 5
NO_FORECAST = ("empty", "too short", "failed")

_TEXTS = {
    "empty": "has no values",
    "too short": "has no run of values as long as lags + difference + horizon",
    "short": "is too short to learn from, so its forecast is only its last value and its drift",
    "failed": "broke its model down numerically; a larger ridge or threshold usually prevents that",
    "unlearned": "has gaps so often that no window could be learned, so its forecast is only its "
    "level or its drift. A shorter horizon needs fewer values in a row",
    "gap": "has a long gap among the last values, from which the forecast is made",
    "constant": "is constant",
    "one value": "has only one value, which is its forecast",
    "new input": "has an input for the horizon that is far beyond its past values. Its effect "
    "there is not known, so it is taken as only a little beyond them",
    "broke down": "broke its kernel models down numerically, so it is forecast by smoothing alone",
}


def long_gap(values: Floats, within: int) -> tuple[int, int] | None:
    """One that reaches the last rows of any column, counted back from their end."""
    found = (last_long_gap(np.r_[column, 0], within + 1) for column in values.T)
    gap = next(filter(None, found), None)
    return gap and (gap[0] - len(values), gap[1] - len(values))


def raise_for(problems: Mapping[Name, str]) -> None:
    for name, why in problems.items():
        if why in NO_FORECAST:
            error = ModelFailedError if why == "failed" else ValueError
            raise error(f"series {name!r} {_TEXTS[why]}")


def tell_problems(
    problems: Mapping[Name, str],
    timeline: Timeline,
    gap_of: Callable[[int], tuple[int, int] | None],
) -> None:
    """`gap_of` gives a series' last long gap, counted back from its end."""
    for why, text in _TEXTS.items():
        if not (names := [name for name, found in problems.items() if found == why]):
            continue
        if why == "gap" and (gap := gap_of(model := timeline.names.index(names[0]))):
            ticks = timeline.end[model] + np.array([gap[0], gap[1] - 1])
            first, last = describe(timeline.calendar.times(ticks))
            span = f"{counted(gap[1] - gap[0], 'step')}, from {first} to {last}"
            span += f" in {names[0]!r}" if names[1:] else ""
            text += f" ({span}). It is filled in, so trust the forecast less"
        warn(f"Series {quoted_list(names)} {text}.")


def describe_outliers(outliers: pd.DataFrame, places: Sequence[str] = ()) -> str:
    """`places` may say where the first ones stand in a file."""
    first = outliers[:SHOWN_OUTLIERS]
    times, places = describe(pd.Index(first["ds"])), [*places, *[""] * SHOWN_OUTLIERS]
    shown = [
        f"{row.y:.6g} at {time} in {row.unique_id!r}{place}"
        for row, time, place in zip(first.itertuples(), times, places, strict=False)
    ]
    more = f" and {len(outliers) - SHOWN_OUTLIERS:,} more" if len(outliers) > SHOWN_OUTLIERS else ""
    return (
        "Values far from their neighbours are taken for mistakes, and replaced: "
        f"{', '.join(shown)}{more}."
    )
