"""Series that are sums of rows: steps that a file only partly covers, and steps with no row."""

from dataclasses import replace

import numpy as np
import pandas as pd

from gpu_krls.data.calendar import Calendar
from gpu_krls.data.panel import LARGEST_GAPS, Panel
from gpu_krls.data.times import describe
from gpu_krls.engines.interface import Integers
from gpu_krls.text import option, warn

_SLACK = 0.1  # of a step
_FEW_GAPS = 0.05  # for each row


def cut_off_steps(
    calendar: Calendar, counts: Integers, ticks: Integers, usual: list[float]
) -> tuple[list[int], list[float]]:
    """The first and the last tick, if their rows start later or end earlier than usual.

    Also returns what is usual: the widest margins that whole steps leave, as shares of a step.
    """
    spans = pd.Series(counts).groupby(ticks).agg(["min", "max"])
    starts = calendar.counts_at(steps := spans.index.to_numpy())
    stops = starts + calendar.step if calendar.offset is None else calendar.counts_at(steps + 1)
    before, after = np.array([spans["min"] - starts, stops - spans["max"]]) / (stops - starts)
    if not (usual := usual or [float(max(m[1:-1])) for m in (before, after) if len(m) > 4]):
        return [], []
    is_cut = np.array([before[0], after[-1]]) > np.array(usual) + _SLACK
    if cut := np.unique(steps[[0, -1]][is_cut]).tolist():
        warn(
            f"The rows cover only part of the step at {' and '.join(describe(calendar.times(cut)))}"
            ", so its sum is left out. An update with all of its rows takes it in."
        )
    return cut, usual


def _may_lack_zeros(panel: Panel, rows: Integers) -> Integers:
    """Those of the rows whose series come near 0, if the table has no 0 and many gaps."""
    if not len(rows) or (panel.values[:, 0] == 0).any():
        return rows[:0]
    y, series = pd.Series(panel.values[:, 0]), panel.series
    lowest = y.groupby(series).transform("min")
    are_packs = ~((y / lowest).round(6) % 1 > 0).groupby(series).any()
    is_small = are_packs | ((3 * y <= y.shift()).groupby(series).mean() > 0.1)
    rows = rows[is_small[series[rows]].to_numpy() & (lowest[rows] > 0).to_numpy()]
    return rows if len(rows) > _FEW_GAPS * len(y) else rows[:0]


def refuse_absent_steps(panel: Panel, are_sums: bool) -> None:
    """No sale makes a 0, and no reading makes none."""
    assert panel.ticks is not None
    rows = np.flatnonzero((np.diff(panel.ticks) > 1) & (np.diff(panel.series) == 0))
    if len(rows := rows if are_sums else _may_lack_zeros(panel, rows)):
        time = describe(panel.calendar.times([panel.ticks[rows[0]] + 1]))[0]
        raise ValueError(
            f"{panel.place(rows[0])}: no row follows for {time} ({len(rows):,} such in all). If "
            f"that means 0, add {option('absent', 'zero')}; if it is not known, "
            f"{option('absent', 'missing')}."
        )


def with_zeros(panel: Panel, ends: dict[int, int] | None = None) -> Panel:
    """With a row of 0 for each absent step, from a series' first row to the panel's last value.

    `ends` has, for series that have been learned, the tick from which on to fill instead.
    """
    if panel.ticks is None or not len(panel.ticks):
        return panel
    is_filled = np.diff(panel.edges) > 0
    first = np.r_[panel.ticks, 0][panel.edges[:-1]]
    zeros_from = np.array([(ends or {}).get(number, tick) for number, tick in enumerate(first)])
    first = np.minimum(first, zeros_from)
    stop = np.maximum(panel.spans[1].max(), panel.ticks[panel.edges[1:] - 1] + 1)
    lengths = (stop - first) * is_filled
    if lengths.sum() > len(panel.ticks) + 10 * LARGEST_GAPS:
        raise ValueError(f"the times leave {lengths.sum():,} steps to fill: is one mistyped?")
    series, shifts = np.repeat(np.arange(len(first)), lengths), lengths.cumsum() - lengths - first
    places = panel.ticks + shifts[panel.series]
    values = np.full((len(series), panel.values.shape[1]), np.nan)
    ticks = np.arange(len(series)) - shifts[series]
    values[ticks >= zeros_from[series], 0] = 0
    values[places] = panel.values
    earlier = (np.searchsorted(places, np.arange(len(series)), "right") - 1).clip(0)
    lines = None if panel.lines is None else panel.lines[earlier]
    return replace(panel, series=series, ticks=ticks, values=values, lines=lines)
