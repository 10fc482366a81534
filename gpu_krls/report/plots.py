"""Plots of a sweep, a forecast and a backtest. Each returns a Matplotlib figure."""

import itertools
from collections.abc import Mapping
from typing import Any

import numpy as np
import pandas as pd
from matplotlib.colors import LogNorm
from matplotlib.figure import Figure
from matplotlib.ticker import LogFormatter

from gpu_krls.data.table import Name
from gpu_krls.models.docstrings import documented
from gpu_krls.models.series.notes import NO_FORECAST
from gpu_krls.models.series_model import SeriesModel
from gpu_krls.report.figures import BLUE, COLOURS, GREY, INK, ORANGE, new_figure, plain_numbers
from gpu_krls.selection.backtest import backtest_scores
from gpu_krls.selection.summary import relevance, setting_text, shown_settings, spread
from gpu_krls.selection.sweep import SweepCV
from gpu_krls.text import number_text

_CHARACTERS_ACROSS = 80  # More than these, in the labels along a figure's foot, would overlap.


def _levels(search: SweepCV) -> dict[str, list[str]]:
    """The values of each setting that varies, with width first."""
    grid, levels = shown_settings(search), {}
    for name in sorted(
        {name for params in grid for name in params}, key=lambda n: (n != "width", n)
    ):
        values = {setting_text(value := params.get(name, "")): value for params in grid}
        numeric = sorted((v, text) for text, v in values.items() if isinstance(v, int | float))
        if len(values) > 1:
            levels[name] = list(dict.fromkeys([*(text for _, text in numeric), *values]))
    return levels


@documented
def plot_grid(search: SweepCV) -> Figure:
    """Draw heat maps of a sweep's RMSE, with one setting against each of the others.

    The setting across is the width, if that varies. Each cell is the lowest RMSE over the settings
    that are not on its axes.

    Parameters
    ----------
    {search}

    Returns
    -------
    {figure}

    Examples
    --------
    >>> from gpu_krls import Forecaster, SweepCV, datasets, report
    >>> search = SweepCV(Forecaster(), {"lags": [4, 8], "width": [2, 4]}, cv=2)
    >>> report.plot_grid(search.fit(datasets.mackey_glass(200))).savefig("grid.png")
    """
    results, levels = search.cv_results_, _levels(search)
    while len(levels) < 2:
        levels[" " * len(levels)] = [""]
    across, *others = levels
    columns = min(2, len(others))
    figure, panels = new_figure(columns, -(-len(others) // columns), 2.9)
    low = max(np.nanmin(results["rmse"]), 1e-300)
    colours = LogNorm(low, np.clip(np.nanquantile(results["rmse"], 0.5), 1.05 * low, 5 * low))
    for axes, down in itertools.zip_longest(panels, others):
        if down is None:
            axes.set_visible(False)
            continue
        cells = np.full((len(levels[down]), len(levels[across])), np.nan)
        for params, error in zip(shown_settings(search), results["rmse"], strict=True):
            cell = tuple(
                levels[name].index(setting_text(params.get(name, ""))) for name in (down, across)
            )
            cells[cell] = np.fmin(cells[cell], error)
        axes.imshow(np.maximum(cells, low), cmap="Blues_r", norm=colours, aspect="auto")
        for (row, column), error in np.ndenumerate(cells if max(cells.shape) <= 10 else cells[:0]):
            colour = "white" if error < colours.inverse(0.45) else INK
            text = "" if np.isnan(error) else number_text(error)
            weight = "bold" if error == low else "normal"
            axes.text(
                column, row, text, ha="center", va="center", size=8, color=colour, weight=weight
            )
        axes.set_xticks(range(cells.shape[1]), levels[across])
        if max(map(len, levels[across])) * cells.shape[1] * columns > _CHARACTERS_ACROSS:
            axes.tick_params("x", labelrotation=90)
        axes.set_yticks(range(cells.shape[0]), levels[down])
        axes.set(xlabel=across, ylabel=down)
    return figure


@documented
def plot_features(search: SweepCV) -> Figure:
    """Draw how much each feature counts in the winner of a search, as bars.

    That is its spread over its width, where the most is 1. At most 30 features are drawn.

    Parameters
    ----------
    {search}

    Returns
    -------
    {figure}

    Examples
    --------
    >>> from gpu_krls import KRLS, SweepCV, datasets, report
    >>> figure = report.plot_features(SweepCV(KRLS()).fit(*datasets.nonlinear_regression(100)))
    """
    if not (used := [*relevance(search).items()][:30]):
        raise ValueError(
            "only a search of a KRLS with no grid and no width learns what features count"
        )
    figure, (axes,) = new_figure(height=0.8 + 0.25 * len(used))
    names, shares = zip(*used, strict=True)
    axes.barh(range(len(used)), shares, color=BLUE)
    axes.set_yticks(range(len(used)), names, parse_math=False)
    axes.invert_yaxis()
    axes.set_xlabel("spread over width, where the most is 1")
    return figure


@documented
def plot_spread(search: SweepCV) -> Figure:
    """Draw how the winners' error is spread over a table's ids or targets, as a histogram.

    Each one's RMSE is divided by the deviation of its own targets, so 1 is as good as their mean.

    Parameters
    ----------
    {search}

    Returns
    -------
    {figure}

    Examples
    --------
    >>> from gpu_krls import KRLS, SweepCV, datasets, report
    >>> X, y = datasets.nonlinear_regression(100)
    >>> figure = report.plot_spread(SweepCV(KRLS(), {"penalty": [0.01, 1]}).fit(X[:, :1], X))
    """
    if len(ratios := spread(search)) < 2:
        raise ValueError("only a sweep of a KRLS with several ids or targets has a spread")
    figure, (axes,) = new_figure(height=2.5)
    axes.hist(ratios, min(max(len(ratios) // 5, 10), 50), color=BLUE)
    axes.yaxis.get_major_locator().set_params(integer=True)
    axes.set(xlabel="RMSE over the deviation of the targets", ylabel="ids or targets")
    return figure


@documented
def plot_dictionary(search: SweepCV) -> Figure:
    """Draw each setting's RMSE against the size of its dictionary, which sets its cost.

    Parameters
    ----------
    {search}

    Returns
    -------
    {figure}

    Examples
    --------
    >>> from gpu_krls import Forecaster, SweepCV, datasets, report
    >>> search = SweepCV(Forecaster(lags=4), {"threshold": [0.1, 0.01, 0.001]}, cv=2)
    >>> figure = report.plot_dictionary(search.fit(datasets.mackey_glass(200)))
    """
    figure, (axes,) = new_figure()
    size, error = search.cv_results_["dictionary_size"], search.cv_results_["rmse"]
    axes.scatter(size, error, s=14, color=BLUE, alpha=0.5, linewidths=0)
    axes.scatter(
        size[search.best_index_], search.best_rmse_, s=110, color=ORANGE, marker="*", label="best"
    )
    axes.set(xlabel="dictionary size", ylabel="RMSE", xscale="log" if size.any() else "linear")
    if search.best_rmse_ > 0:
        top = np.clip(np.nanquantile(error, 0.95), 1.2 * search.best_rmse_, 100 * search.best_rmse_)
        axes.set(yscale="log", ylim=(search.best_rmse_ * (search.best_rmse_ / top) ** 0.05, top))
        axes.yaxis.set_major_formatter(lambda x, _: number_text(x))
        if top < 10 * search.best_rmse_:
            axes.yaxis.set_minor_formatter(lambda x, _: number_text(x))
    plain_numbers(axes.xaxis)
    axes.xaxis.set_minor_formatter(LogFormatter(minor_thresholds=(1, 0.4)))
    # Inside the axes, the legend's star would pass for a setting.
    figure.legend(frameon=False, loc="outside right center")
    return figure


@documented
def plot_baselines(search: SweepCV, baselines: Mapping[str, float] | None = None) -> Figure:
    """Draw the winner's RMSE beside that of simple methods, as bars.

    Parameters
    ----------
    {search}
    baselines : dict of float, optional
        The RMSE of each method, by its name. By default it is `search.baselines()`.

    Returns
    -------
    {figure}

    Examples
    --------
    >>> from gpu_krls import Forecaster, SweepCV, datasets, report
    >>> search = SweepCV(Forecaster(lags=4), {"width": [2, 4]}, cv=2)
    >>> figure = report.plot_baselines(search.fit(datasets.mackey_glass(200)))
    """
    errors = {"KRLS": search.best_rmse_, **(baselines or search.baselines())}
    figure, (axes,) = new_figure(height=0.8 + 0.35 * len(errors))
    bars = axes.barh(list(errors), list(errors.values()), color=[BLUE] + [GREY] * (len(errors) - 1))
    axes.bar_label(bars, fmt=lambda x: number_text(x, 4), padding=3)
    axes.invert_yaxis()
    axes.set_xlabel("RMSE on the same splits")
    plain_numbers(axes.xaxis)
    return figure


@documented
def plot_held_out(search: SweepCV) -> Figure:
    """Draw the winner's predictions against their targets, for the last split's test rows.

    At most the first 5,000 rows are drawn.

    Parameters
    ----------
    {search}

    Returns
    -------
    {figure}

    Examples
    --------
    >>> from gpu_krls import KRLS, SweepCV, datasets, report
    >>> search = SweepCV(KRLS(penalty=0.01), {"width": [0.5, 1]}, cv=2)
    >>> figure = report.plot_held_out(search.fit(*datasets.nonlinear_regression(200)))
    """
    figure, (axes,) = new_figure()
    truth, predictions = search.held_out()
    axes.scatter(truth[:5000], predictions[:5000], s=10, color=BLUE, alpha=0.6, linewidths=0)
    axes.axline((truth.mean(),) * 2, slope=1, color=GREY, zorder=0)
    axes.set(xlabel="truth", ylabel="prediction")
    plain_numbers(axes.xaxis, axes.yaxis)
    return figure


def _plain_times(times: Any) -> Any:
    times = pd.Index(times)
    return times.to_timestamp() if isinstance(times, pd.PeriodIndex) else times


@documented
def plot_forecast(model: SeriesModel, series: Name | None = None, level: float = 0.9) -> Figure:
    """Draw a series' last values with their earlier forecasts, and then the new forecast.

    Parameters
    ----------
    model : AutoForecaster or Forecaster
        A fitted model.
    {series}
    {level}

    Returns
    -------
    {figure}

    Examples
    --------
    >>> from gpu_krls import Forecaster, datasets, report
    >>> model = Forecaster(horizon=6).fit(datasets.mackey_glass(300))
    >>> figure = report.plot_forecast(model, level=0.8)
    """
    figure, (axes,) = new_figure()
    past = model.past_forecasts(series, level)[-max(100, 5 * model.horizon) :]
    times = _plain_times(past.index)
    axes.fill_between(times, past["lower"], past["upper"], color=BLUE, alpha=0.18, linewidth=0)
    axes.plot(
        times,
        past["forecast"],
        color=BLUE,
        linewidth=1,
        label=f"forecast {model.horizon} ahead",
    )
    axes.plot(times, past["y"], ".", color=INK, markersize=4, label="truth")

    name = past.attrs["series"]
    if model.problems_.get(name) not in NO_FORECAST:
        future = model.predict_interval(level)
        future = future[future["unique_id"] == name].set_index("ds") if "ds" in future else future
        times = _plain_times(future.index)
        axes.plot(times, future["forecast"], ".-", color=ORANGE, label="forecast")
        if model.horizon > 1:
            axes.fill_between(
                times, future["lower"], future["upper"], color=ORANGE, alpha=0.25, linewidth=0
            )
        else:
            axes.vlines(times, future["lower"], future["upper"], color=ORANGE)
    axes.set_title(f"{name}, with {100 * level:g}% intervals", loc="left", parse_math=False)
    plain_numbers(axes.yaxis)
    figure.legend(frameon=False, loc="outside lower center", ncols=3)
    return figure


@documented
def plot_backtest(table: pd.DataFrame, series: Name | None = None) -> Figure:
    """Draw a series' forecasts from each origin of a backtest, beside the truth.

    Parameters
    ----------
    {backtest_table}
    {series}

    Returns
    -------
    {figure}

    Examples
    --------
    >>> from gpu_krls import Forecaster, backtest, datasets, report
    >>> rows = backtest(Forecaster(horizon=6), datasets.mackey_glass(200), n_windows=3)
    >>> figure = report.plot_backtest(rows)
    """
    figure, (axes,) = new_figure()
    name = table["unique_id"].iloc[0] if series is None else series
    if not len(rows := table[table["unique_id"] == name]):
        raise ValueError(f"the backtest has no series {name!r}")
    truth = rows.drop_duplicates("ds").sort_values("ds")
    axes.plot(_plain_times(truth["ds"]), truth["y"], ".-", color=INK, linewidth=0.7, label="truth")
    for number, (_, window) in enumerate(rows.groupby("origin")):
        times, label = _plain_times(window["ds"]), None if number else "forecast from each origin"
        axes.plot(times, window["forecast"], ".-", color=BLUE, linewidth=1.2, label=label)
        if "lower" in window:
            draw = axes.fill_between if len(window) > 1 else axes.vlines
            draw(times, window["lower"], window["upper"], color=BLUE, alpha=0.2)
    axes.set_title(str(name), loc="left", parse_math=False)
    plain_numbers(axes.yaxis)
    figure.legend(frameon=False, loc="outside lower center", ncols=2)
    return figure


@documented
def plot_errors_by_step(table: pd.DataFrame) -> Figure:
    """Draw a backtest's MASE at each step ahead, for the model and the baselines.

    Parameters
    ----------
    {backtest_table}

    Returns
    -------
    {figure}

    Examples
    --------
    >>> from gpu_krls import Forecaster, backtest, datasets, report
    >>> rows = backtest(Forecaster(horizon=6), datasets.mackey_glass(200), n_windows=3)
    >>> figure = report.plot_errors_by_step(rows)
    """
    figure, (axes,) = new_figure(height=3)
    scores = backtest_scores(table, "step")["MASE"]
    for method, colour in zip(
        scores.index.unique("method"), itertools.cycle(COLOURS), strict=False
    ):
        own, is_model = scores.xs(method, level="method").sort_index(), method == "forecast"
        label = "KRLS" if is_model else method
        axes.plot(own.index, own, ".-", color=colour, linewidth=1 + is_model, label=label)
    axes.set(xlabel="steps ahead", ylabel="MASE", ylim=(0, None))
    axes.locator_params("x", integer=True, min_n_ticks=1)
    figure.legend(frameon=False, loc="outside right center")
    return figure
