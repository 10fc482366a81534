"""Closed times at which a model's rows keep coming."""

from collections.abc import Iterable
from dataclasses import replace

import numpy as np

from gpu_krls.data.closed_times import LAST_CYCLES, reopened
from gpu_krls.data.panel import Panel
from gpu_krls.data.schema import Schema
from gpu_krls.data.timeline import Timeline
from gpu_krls.engines.interface import Floats


def _latest_of_each(rows: Floats) -> Floats:
    """By series and then by step."""
    return rows[::-1][np.unique(rows[::-1, :2], return_index=True, axis=0)[1]]


def with_recent_strays(timeline: Timeline) -> Timeline:
    if (strays := timeline.strays) is None:
        return timeline
    calendar = timeline.calendar
    now = max(calendar.steps_of(timeline.end - 1).max(), strays[:, 1].max())
    strays = _latest_of_each(strays[strays[:, 1] > now - LAST_CYCLES * calendar.cycle])
    return replace(timeline, strays=strays if len(strays) else None)


def reopened_panel(
    timeline: Timeline, kept: Iterable[tuple[int, Floats]], schema: Schema
) -> Panel | None:
    """If the strays open a closed time, they and each series' kept rows on the new calendar.

    Those rows are given with the tick of the first.
    """
    recent, old, parts = with_recent_strays(timeline).strays, timeline.calendar, [timeline.strays]
    if recent is None or (calendar := reopened(old, recent[:, 1].astype(np.int64))) == old:
        return None
    for series, (first, values) in enumerate(kept):
        steps = old.steps_of(first + np.arange(len(values)))
        parts.append(np.c_[np.full(len(steps), series), steps, values])
    rows = _latest_of_each(np.vstack(parts))  # type: ignore[arg-type]
    ticks, is_closed = calendar.ticks_of(rows[:, 1].astype(np.int64))
    strays, rows = rows[is_closed] if is_closed.any() else None, rows[~is_closed]
    own = rows[:, 0].astype(np.int64), ticks[~is_closed], rows[:, 2:]
    return Panel(
        timeline.layout, timeline.names, *own, calendar, schema, len(rows), 0, strays=strays
    )
