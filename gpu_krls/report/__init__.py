"""Plots of sweeps, forecasts and backtests, and the HTML page that `--report` writes."""

from os import PathLike
from typing import Any

from gpu_krls.models.docstrings import documented
from gpu_krls.models.estimators import AutoForecaster
from gpu_krls.models.series.notes import describe_outliers
from gpu_krls.models.series_model import SeriesModel
from gpu_krls.report.calibration import plot_reliability
from gpu_krls.report.page import Page
from gpu_krls.report.plots import (
    plot_backtest,
    plot_baselines,
    plot_dictionary,
    plot_errors_by_step,
    plot_features,
    plot_forecast,
    plot_grid,
    plot_held_out,
    plot_spread,
)
from gpu_krls.selection.classification import Classification
from gpu_krls.selection.comparison import Comparison
from gpu_krls.selection.summary import Summary, relevance, spread, summarise
from gpu_krls.selection.sweep import SweepCV
from gpu_krls.text import number_text

__all__ = [
    "plot_backtest",
    "plot_baselines",
    "plot_dictionary",
    "plot_errors_by_step",
    "plot_features",
    "plot_forecast",
    "plot_grid",
    "plot_held_out",
    "plot_spread",
    "write_report",
]

_MOST_SERIES_PLOTTED, _MOST_ROWS = 4, 30


def _add_forecasts(page: Page, model: SeriesModel, level: float) -> None:
    page.heading("Forecast")
    problems, names = model.problems_, model.names_
    names = names if isinstance(names, list) else [names]
    names = [name for name in names if problems.get(name) in (None, "gap")]
    for name in names[:_MOST_SERIES_PLOTTED]:
        page.figure(plot_forecast(model, name, level), f"The forecast of {name} against its truth")
    if names[_MOST_SERIES_PLOTTED:]:
        page.text(f"These are the first {_MOST_SERIES_PLOTTED} of {len(names):,} series.")


def _add_backtest(page: Page, comparison: Comparison) -> None:
    table = comparison.table
    page.heading("Beside simple baselines")
    page.text(comparison.scope)
    page.table(*comparison.overall())
    for remark in comparison.remarks:
        page.warning(remark)
    page.text(
        "MASE is the mean absolute error, divided by the one that repeating the season before had "
        "in the past. Lower is better."
    )
    if table["step"].nunique() > 1:
        page.figure(plot_errors_by_step(table), "MASE at each step ahead")
    page.heading("Forecasts from earlier origins")
    for name in table["unique_id"].unique()[:_MOST_SERIES_PLOTTED]:
        page.figure(plot_backtest(table, name), f"The backtest of {name}")
    if (count := table["unique_id"].nunique()) > 1:
        page.heading("By series" if count <= _MOST_ROWS else f"The {_MOST_ROWS} worst series")
        page.text("The last columns are the baselines' MASE.")
        page.table(*comparison.by("unique_id", _MOST_ROWS))


def _add_classification(page: Page, classification: Classification) -> None:
    page.heading("Confusion matrix")
    page.text("Held-out rows, with a row for each true class and a column for each predicted one.")
    page.table(*classification.tabulate_confusion(_MOST_ROWS))
    if len(classification.classes) > _MOST_ROWS:
        page.text(f"These are the {_MOST_ROWS} most frequent classes.")
    page.heading("Calibration")
    page.text("Probabilities are calibrated where the points lie on the diagonal.")
    page.figure(
        plot_reliability(classification), "Observed frequency against predicted probability"
    )


def backtest_page(title: str, comparison: Comparison) -> Page:
    _add_backtest(page := Page(title), comparison)
    return page


def forecast_page(
    title: str, model: AutoForecaster, comparison: Comparison | None, verdict: str, level: float
) -> Page:
    page = Page(title)
    if len(outliers := model.outliers_):
        page.warning(describe_outliers(outliers))
    _add_forecasts(page, model, level)
    if comparison is not None:
        _add_backtest(page, comparison)
    page.heading("Reference check")
    page.text(verdict)
    return page


def sweep_page(summary: Summary, model: Any, title: str, level: float = 0.9) -> Page:
    page, search, check = Page(title), summary.search, summary.verification
    page.text(summary.scope)
    for remark in summary.remarks:
        page.warning(remark)

    if isinstance(model, SeriesModel):
        _add_forecasts(page, model, level)
    elif summary.classification is not None:
        _add_classification(page, summary.classification)
    else:
        page.heading("Predictions for held-out rows")
        page.figure(plot_held_out(search), "Predictions against their targets")

    page.heading("Beside simple baselines")
    if summary.by_target:
        page.text("The RMSE of each target, on the same splits.")
        rows = [
            [name, *(number_text(error, 6) for error in errors.values())]
            for name, errors in summary.by_target.items()
        ]
        page.table(["target", "KRLS", *summary.baselines], rows[:_MOST_ROWS])
    elif summary.classification is not None:
        page.text(summary.lines()[0])
    else:
        page.figure(plot_baselines(search, summary.baselines), summary.lines()[0])
    page.heading("The best settings")
    page.table(*summary.ranking(10))
    if relevance(search):
        page.heading("The features that the model uses")
        page.figure(plot_features(search), "How much each feature counts")
    if len(spread(search)) > 1:
        page.heading("The spread over ids or targets")
        page.figure(plot_spread(search), "A histogram of their errors")
    if not search.is_search and len(summary.order) > 1:
        page.heading("Error over the grid")
        page.text(
            "Each cell is the lowest RMSE over the settings not on its axes. Darker is better."
        )
        page.figure(plot_grid(search), "Heat maps of RMSE")
        page.heading("Error against dictionary size")
        page.figure(plot_dictionary(search), "RMSE against dictionary size")
    page.heading("Reference check")
    say = page.text if check is not None and check.agrees else page.warning
    say(summary.verdict)
    return page


@documented
def write_report(search: SweepCV, path: str | PathLike[str], title: str = "Sweep") -> None:
    """Write one self-contained HTML page on a sweep.

    The page has the winner's forecasts or predictions, the baselines, the ten best settings and the
    error over the grid, or after a search the features that count. A classifier gets a confusion
    matrix and a calibration plot. The winner is also checked against the float64 reference, which
    can take longer than the sweep.

    Parameters
    ----------
    {search}
    path : str or path-like
        The file to write.
    title : str, default="Sweep"
        The heading of the page.

    Examples
    --------
    >>> from gpu_krls import Forecaster, SweepCV, datasets, report
    >>> search = SweepCV(Forecaster(lags=4), {"width": [2, 4]}, cv=2)
    >>> report.write_report(search.fit(datasets.mackey_glass(200)), "sweep.html")
    """
    sweep_page(summarise(search), getattr(search, "best_estimator_", None), title).save(path)
