"""Forecasts made at earlier origins, beside what then happened and what simple methods said."""

import warnings
from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import pandas as pd
from sklearn.base import clone

from gpu_krls.data import gaps
from gpu_krls.data.panel import Panel
from gpu_krls.data.ragged import RaggedArray
from gpu_krls.engines.interface import Floats, Integers
from gpu_krls.errors import DataWarning, NoSplitError
from gpu_krls.models.auto.fit import TrackRecord
from gpu_krls.models.auto_forecaster import auto_forecasts_at
from gpu_krls.models.docstrings import documented
from gpu_krls.models.estimators import AutoForecaster, Forecaster
from gpu_krls.models.forecaster import online_forecasts_at
from gpu_krls.models.series_model import check_level
from gpu_krls.selection.simple_forecasts import Past, simple_forecasts
from gpu_krls.text import counted, option, quoted_list, warn
from gpu_krls.training.arrays import device_for
from gpu_krls.training.runner import Runner
from gpu_krls.training.setting_table import check_count

DEFAULT_WINDOWS = 10
_SERIES_AT_ONCE = 2000  # counting each once for each origin
_NOT_METHODS = ("unique_id", "origin", "ds", "step", "y", "lower", "upper", "scale")


def _origins(panel: Panel, horizon: int, n_windows: int | None, step: int) -> Integers:
    """Ticks, counted back from the latest end that a quarter of the series reach."""
    first, end = (edge[panel.lengths > 0] for edge in panel.spans)
    stop = int(np.quantile(end, 0.75, method="higher")) if len(end) else 0
    start = int(first[end >= stop].min(initial=stop))
    fitting = (stop - horizon - start - 2) // step + 1
    if fitting < (n_windows or 1):
        raise NoSplitError(
            f"too few rows: {counted(stop - start, 'step')} leave room for "
            f"{counted(max(fitting, 0), 'window')} of {horizon}. Lower {option('horizon')}, "
            f"{option('step')} or the number of windows."
        )
    later_half = ((stop - start) // 2 - horizon) // step + 1
    count = n_windows or min(max(later_half, 1), DEFAULT_WINDOWS)
    return stop - horizon - 1 - step * np.arange(count)[::-1]


def _as_it_stood(panel: Panel, origin: int, inputs_ahead: int) -> Panel:
    """With no target after the origin. Inputs that are known in advance go on."""
    ticks = panel.counted_ticks()
    values = panel.values[rows := ticks <= origin + inputs_ahead]
    values[ticks[rows] > origin, 0] = np.nan
    own_ticks = None if panel.ticks is None else ticks[rows]
    return replace(
        panel, series=panel.series[rows], ticks=own_ticks, values=values, lines=None, strays=None
    )


def _scales(values: RaggedArray, seasons: tuple[int, ...]) -> Floats:
    """MASE's unit: the mean error of repeating the season before."""
    season = next(iter(seasons), 1)
    lengths = values.counts
    packed = values.pack(season)
    y = packed.rows[:, 0]
    starts = packed.starts - season
    back = np.where(season < lengths, season, 1).repeat(lengths + season)
    changes = np.abs(y - y.take(np.arange(len(y)) - back, mode="clip"))
    totals, counts = np.add.reduceat([np.nan_to_num(changes), changes >= 0], starts, axis=1)
    return totals / np.where(totals > 0, counts, np.nan)


def _window(
    past: Panel, origin: int, tested: Integers, found: dict[str, Floats], seasons: tuple[int, ...]
) -> pd.DataFrame:
    horizon = found["forecast"].shape[1]
    values = RaggedArray.from_list([past.grids[series][:, :1] for series in tested])
    inputs = gaps.fill_series(values, next(iter(seasons), 1), longest=np.inf).to_list()
    pasts = [Past(y, y, np.ones(len(y), bool), np.array([len(y) - 1])) for y in inputs]
    columns = {name: forecasts[tested] for name, forecasts in found.items()}
    for name, each in simple_forecasts(pasts, horizon, seasons).items():
        columns[name] = np.vstack(each)
    scales = _scales(values, seasons)
    table = pd.DataFrame(
        {
            "series": tested.repeat(horizon),
            "origin": origin,
            "ds": (past.spans[1][tested, None] + np.arange(horizon)).ravel(),
            **{name: values.ravel() for name, values in columns.items()},
            "scale": scales.repeat(horizon),
        }
    )
    return table[table["ds"] > origin]


@documented
def backtest(
    model: AutoForecaster | Forecaster,
    y: Any,
    X: Any = None,
    *,
    n_windows: int | None = None,
    step: int | None = None,
    level: float | None = 0.9,
) -> pd.DataFrame:
    """Fit a copy of the model at each of several origins, and set its forecasts beside the truth.

    An origin is the last time that a forecast may see. All series share the origins, so that a
    shared model sees nothing that came after one. The models of many origins learn as one batch.

    Parameters
    ----------
    model : AutoForecaster or Forecaster
        The model to test. It need not be fitted, and is not changed.
    {series_data}
    X : array or DataFrame of shape (times, inputs), optional
        Other inputs, as the model's `fit` takes them.
    n_windows : int, optional
        The number of origins. By default there are up to ten, in the later half. The last one is a
        horizon before the end.
    step : int, optional
        The number of steps between origins. By default it is the horizon.
    level : float or None, default=0.9
        The share of the values that the intervals should hold. None leaves the intervals out.

    Returns
    -------
    DataFrame
        It has a row for each series, origin and step that has both a value and a forecast. The
        columns are `unique_id`, `origin`, `ds`, `step` (from 1), `y`, `forecast`, `lower`, `upper`,
        one for each simple baseline, and `scale`. That is the unit of MASE: the series' mean error,
        before the origin, of repeating the season before.

    See Also
    --------
    backtest_scores : Sums up the result.

    Examples
    --------
    >>> from gpu_krls import AutoForecaster, backtest, datasets
    >>> rows = backtest(AutoForecaster(horizon=2), datasets.mackey_glass(100), n_windows=2)
    >>> rows[["origin", "ds", "step"]]
       origin  ds  step
    0      95  96     1
    1      95  97     2
    2      97  98     1
    3      97  99     2
    """
    if not isinstance(model, AutoForecaster | Forecaster):
        raise TypeError(f"backtest takes an AutoForecaster or a Forecaster, not {model!r}")
    if level is not None:
        check_level(level)
    panel, horizon = clone(model).read(y, X), check_count("horizon", model.horizon)
    n_windows = n_windows if n_windows is None else check_count("n_windows", n_windows)
    origins = _origins(
        panel, horizon, n_windows, horizon if step is None else check_count("step", step)
    )
    past = _as_it_stood(panel, origins[0], 0)
    given = model.given_seasons() if isinstance(model, AutoForecaster) else None
    seasons = (panel.calendar.seasons or past.seasons) if given is None else given
    seasons = tuple(season for season in seasons if season <= past.lengths.max())
    is_auto, ticks, parts = isinstance(model, AutoForecaster), panel.counted_ticks(), []
    forecasts_at: Any = (
        partial(auto_forecasts_at, TrackRecord()) if is_auto else online_forecasts_at
    )
    runner = Runner(device_for(model.device, y, X), model.memory_limit)

    def windows_at(batch: Integers) -> Iterator[tuple[Panel, int, Integers]]:
        for origin in batch.tolist():
            past = _as_it_stood(panel, origin, horizon if is_auto and panel.schema.others else 0)
            due = np.unique(panel.series[(origin < ticks) & (ticks <= origin + horizon)])
            due = due[(past.lengths[due] > 0) & (past.spans[1][due] + horizon > origin + 1)]
            if len(due):
                yield past, origin, due

    # They would come again for every origin.
    with warnings.catch_warnings(action="ignore", category=DataWarning):
        for batch in np.array_split(
            origins, -(-len(origins) * len(panel.names) // _SERIES_AT_ONCE)
        ):
            if windows := list(windows_at(batch)):
                found = forecasts_at(model, [past for past, *_ in windows], level, runner)
                parts += [
                    _window(*one, own, seasons) for one, own in zip(windows, found, strict=True)
                ]
    table = pd.concat(parts) if parts else pd.DataFrame()
    truth = {"series": panel.series, "ds": panel.counted_ticks(), "y": panel.values[:, 0]}
    if len(table):
        table = table.merge(pd.DataFrame(truth)).dropna(subset=["y", "forecast"])
    if not len(table):
        raise NoSplitError("no window has both a forecast and a value to test it on")
    table = table.sort_values(["series", "origin", "ds"], ignore_index=True)
    if len(untested := np.setdiff1d(np.arange(len(panel.names)), table["series"])):
        warn(f"No value to test on in series {quoted_list(panel.names[n] for n in untested)}.")
    labels = {
        "unique_id": pd.Index(panel.names)[table.pop("series")],
        "origin": panel.calendar.times(table["origin"]),
        "ds": panel.calendar.times(table["ds"]),
        "step": table.pop("ds") - table.pop("origin"),
        "y": table.pop("y"),
    }
    return pd.DataFrame(labels).join(table)


@documented
def backtest_scores(table: pd.DataFrame, by: str | None = None) -> pd.DataFrame:
    """Sum up a backtest, for the model and for each baseline.

    MASE is the mean absolute error, in units of each series' `scale`. Each series counts the same
    in it, and one that had not yet changed is left out.

    Parameters
    ----------
    {backtest_table}
    by : {"step", "unique_id", "origin"}, optional
        The column to group the rows by. By default all are taken together.

    Returns
    -------
    DataFrame
        It has a row for each method, where the model is "forecast", or with `by` for each group and
        method. The columns are `MASE`, `RMSE` and, if the backtest has intervals, `coverage`: the
        share of the values that lie within the model's bounds.

    Examples
    --------
    >>> from gpu_krls import Forecaster, backtest, backtest_scores, datasets
    >>> rows = backtest(Forecaster(horizon=3), datasets.mackey_glass(300), n_windows=4)
    >>> scores = backtest_scores(rows)
    >>> list(scores)
    ['MASE', 'RMSE', 'coverage']
    >>> bool(scores.loc["forecast", "MASE"] < scores.loc["last value", "MASE"])
    True
    """
    if by not in (None, "step", "unique_id", "origin"):
        raise ValueError(f"by must be None, 'step', 'unique_id' or 'origin', not {by!r}")
    keys = table[by] if by else pd.Series(0, table.index)
    errors = table.drop(columns=list(_NOT_METHODS), errors="ignore").sub(table["y"], axis=0)
    scaled = errors.abs().div(table["scale"], axis=0)
    scaled = (
        scaled.groupby([keys, table["unique_id"]], sort=False).mean().groupby(level=0, sort=False)
    )
    scores = {"MASE": scaled.mean(), "RMSE": np.sqrt((errors**2).groupby(keys, sort=False).mean())}
    if "lower" in table:
        inside = table["y"].between(table["lower"], table["upper"]).astype(float)
        inside = inside.where(table["lower"].notna()).rename("forecast")
        scores["coverage"] = inside.groupby(keys, sort=False).mean().to_frame()
    found = pd.DataFrame({name: part.stack(future_stack=True) for name, part in scores.items()})
    found = found.reindex(scores["RMSE"].stack(future_stack=True).index).rename_axis([by, "method"])
    return found if by else found.droplevel(0)
