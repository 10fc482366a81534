"""The settings and splits that a sweep tries where the user names none."""

import logging
from dataclasses import dataclass
from typing import Any, TypeAlias

import numpy as np
from sklearn.base import clone
from sklearn.model_selection import TimeSeriesSplit

from gpu_krls.data import gaps
from gpu_krls.data.panel import Panel
from gpu_krls.engines.interface import Floats, Integers
from gpu_krls.engines.kinds import METHODS
from gpu_krls.models.estimators import Forecaster
from gpu_krls.models.series.windows import as_difference, run_lengths
from gpu_krls.selection.splits import MonteCarloSplit, ShuffledFolds
from gpu_krls.text import option
from gpu_krls.training.setting_table import ONLY_FOR, SETTINGS, check_count, is_auto

Grid: TypeAlias = dict[str, list[Any]]

_SERIES_TO_TUNE_ON, _SERIES_TO_CHECK_ON = 50, 10
_SEASONS_AS_LAGS = range(6, 31)
_DEFAULT_MODEL: Grid = {name: ["auto"] for name in ("lags", "difference", "width", "threshold")}
_RIDGES: Grid = {"ridge": [1e-3, 1e-1]}
_FILTER_LISTS: dict[str, Grid] = {
    **dict.fromkeys(("sliding_window", "fixed_budget"), _RIDGES),
    **dict.fromkeys(("tracker", "extended"), _RIDGES | {"forgetting": [0.99, 0.999]}),
    "knlms": {"step": [0.1, 0.5], "coherence": [0.9, 0.99]},
    "quantized": {"penalty": [1e-3, 1e-1], "radius": [0.1, 0.3, 1.0]},
}

_log = logging.getLogger("gpu_krls")


@dataclass(frozen=True)
class Lists:
    """A `param_grid` that gives values for some settings, and leaves the rest to the defaults."""

    given: Grid
    source: str | None = None  # what a message calls the data
    n_splits: int | None = None
    season: int | None = None
    is_for_a_forecast: bool = False  # A lone setting is then only checked, on a few series.

    def __post_init__(self) -> None:
        _check_given(self.given)

    @property
    def are_plain(self) -> bool:
        has_filter = any(not METHODS[name].takes_blocks for name in self.given.get("method", ()))
        return has_filter or bool(self.given.keys() & {"threshold", "ridge"})

    @property
    def are_single(self) -> bool:
        """Whether they only fix some settings of a regression's search."""
        return not self.are_plain and all(len(values) == 1 for values in self.given.values())

    def first(self) -> dict[str, Any]:
        return {name: values[0] for name, values in self.given.items()}

    def for_table(self, X: Floats, scale: bool) -> tuple[Any, dict[str, Any]]:
        """The grid, or none and the settings that the search keeps."""
        if len(X) < 2 * (n_splits := self.n_splits or 5):
            raise ValueError(
                f"too few rows: {self.source} has {len(X)} with a target, for {n_splits} splits"
            )
        if self.are_single:
            return None, self.first()
        return _table_grid(X, self.given, scale) if self.are_plain else self.given, {}


@dataclass(frozen=True)
class _Usual:
    common: Grid
    thresholds: list[float]
    regularised: Grid  # a second family, for noisy data
    max_dictionary: int


def _check_given(given: Grid) -> None:
    """That each setting has a method or a kernel that takes it."""
    methods = given.get("method", ["ald"])
    if unknown := [method for method in methods if method not in METHODS]:
        raise ValueError(
            f"{option('method')} must be among {', '.join(METHODS)}, not {unknown[0]!r}"
        )
    for name, owners in ONLY_FOR.items():
        if name in given and not set(owners) & set(methods):
            raise ValueError(
                f"{option(name)} is a setting of {option('method')} {' or '.join(owners)}, not of "
                f"{', '.join(methods)}"
            )
    if "degree" in given and "polynomial" not in given.get("kernel", ()):
        raise ValueError(f"{option('degree')} is a setting of {option('kernel', 'polynomial')}")


def _grids(lists: _Usual, given: Grid) -> list[Grid]:
    """A grid for each method, with only the settings that it takes."""
    grids = list[Grid]()
    for method in given.get("method", ["ald"]):
        own = {name: v for name, v in given.items() if method in ONLY_FOR.get(name, [method])}
        base = lists.common | own | ({"method": [method]} if "method" in given else {})
        if not METHODS[method].takes_blocks:
            limit = 100 if METHODS[method].has_budget else lists.max_dictionary
            grids.append(_FILTER_LISTS[method] | {"max_dictionary": [limit]} | base)
            continue
        if not {"width", "threshold"} <= own.keys():
            # Only a grid that the user has not spelled out is kept quick by a smaller limit.
            base = {"max_dictionary": [lists.max_dictionary]} | base
        grids.append({"threshold": lists.thresholds, **base})
        if not own.keys() & {"threshold", "ridge", "penalty"}:
            grids[-1]["ridge"] = ["auto"]
            grids.append(lists.regularised | base)
    return grids


def _widths(factors: list[float], unit: float, scale: bool, columns: Floats) -> list[float]:
    if not scale:
        unit *= float(np.sqrt(np.mean(np.nanvar(columns, axis=0)))) or 1
    return [float(f"{unit:.1g}") * factor for factor in factors]


def _table_grid(X: Floats, given: Grid, scale: bool) -> list[Grid]:
    """Of plain models, around the lists that are given."""
    widths = _widths([0.25, 0.5, 1, 2, 4, 8], np.sqrt(X.shape[1]), scale, X)
    regularised = {"threshold": [1e-3], "ridge": [1e-2, 1e-1, 1.0]}
    limit = 2000 if len(X) <= 3000 else 500
    return _grids(_Usual({"width": widths}, [1e-1, 1e-2, 1e-3, 1e-4], regularised, limit), given)


def _fewest_values(horizon: int) -> int:
    """That a series needs in order to be tuned on."""
    return 2 * horizon + 10


def _series_to_tune_on(panel: Panel, horizon: int, most: int, seed: Any) -> Panel:
    """All of them, or a random sample of those that are long enough."""
    usable = np.flatnonzero(panel.lengths >= _fewest_values(horizon))
    if len(usable) <= most:
        return panel
    _log.info("Tuning on %d of the %s series, drawn at random.", most, f"{len(panel.names):,}")
    return panel.take(np.sort(np.random.default_rng(seed).choice(usable, most, False)))


def _long_enough(panel: Panel, horizon: int) -> list[Floats]:
    series = [values for values in panel.grids if len(values) >= _fewest_values(horizon)]
    return series or [max(panel.grids, key=len)]


def _room(values: Floats, horizon: int, cycle: int | None) -> float:
    """The longest window that leaves the earliest split enough rows to learn from."""
    runs = run_lengths(~np.isnan(gaps.filled(values, cycle)).any(axis=1))
    return 0.6 * (runs[: len(runs) // 2 + 1].max(initial=0) - horizon)


def _series_grid(
    panel: Panel, given: Grid, horizon: int, scale: bool, season: int | None
) -> list[Grid]:
    """Around the lists that are given."""
    series = _long_enough(panel, horizon)
    room = np.quantile([_room(one, horizon, panel.calendar.season) for one in series], 0.1)
    cycle = season if season and season in _SEASONS_AS_LAGS else 12
    lags = given.get("lags") or [n for n in sorted({3, 6, cycle, 2 * cycle}) if n <= room] or [1]
    differences: list[Any] = (
        [0, 1, *([season, (1, season)] if season and season > 1 else [])] if scale else [0]
    )

    def fits(n_lags: int, difference: Any) -> bool:
        span = 1 if is_auto(difference) else sum(as_difference(difference))
        return n_lags + span <= max(room, 2)

    # Differences matter more than long windows: without them a trend cannot be followed.
    differences = given.get("difference") or [
        d for d in differences if d in (0, 1) or fits(min(lags), d)
    ]
    if "lags" not in given:
        lags = [n for n in lags if all(fits(n, d) for d in differences)] or [max(1, min(lags) - 1)]
    widths = _widths([1, 2, 4, 8, 16, 32, 64], 1, scale, series[0])
    common = {"lags": lags, "width": widths} | ({"difference": differences} if scale else {})
    regularised = {"threshold": [1e-2], "penalty": [0.03, 0.3]}
    grids = _grids(_Usual(common, [1e-1, 1e-2, 1e-4], regularised, 500), given)
    # The default model is among them, unless what is given makes every model plain.
    return grids if Lists(given).are_plain or not scale else [*grids, _DEFAULT_MODEL | given]


def _series_splits(panel: Panel, horizon: int, n_splits: int | None, seed: Any) -> MonteCarloSplit:
    """Cuts at random times in the later half."""
    n = int(np.quantile(list(map(len, _long_enough(panel, horizon))), 0.1))
    test_size = max(n // 10, horizon + min(horizon, n // 10))
    n_splits = n_splits or max(1, min(10, n - n // 2 - test_size + 1))
    return MonteCarloSplit(n_splits, 0.5, test_size, seed)


def table_splits(
    n_splits: int | None, grid: Any, prequential: bool, seed: Any, is_stratified: bool
) -> Any:
    if (folds := n_splits or 5) < 2:
        raise ValueError("a table needs at least 2 splits")
    if prequential:
        return TimeSeriesSplit(folds)
    return ShuffledFolds(folds if grid or is_stratified else n_splits, seed, is_stratified)


def ids_to_tune_on(sweep: Any, row_counts: Integers, is_only_checked: bool) -> Integers:
    """All of them, or a random sample of those that have rows for five folds."""
    most, usable = sweep.max_series, np.flatnonzero(row_counts >= 10)
    if is_auto(most):
        most = _SERIES_TO_TUNE_ON if is_only_checked and not sweep.per_series else None
    if most is None or len(usable) <= check_count("max_series", most):
        return np.arange(len(row_counts))
    _log.info("Scoring %d of the %s ids, drawn at random.", most, f"{len(row_counts):,}")
    return np.sort(np.random.default_rng(sweep.random_state).choice(usable, most, False))


def for_series(sweep: Any, panel: Panel) -> tuple[Panel, Any, Any]:
    """The series that a SweepCV tunes on, its grid and its splits."""
    model = sweep.estimator
    grid = sweep.param_grid
    most = sweep.max_series
    seed = sweep.random_state
    if grid is None:  # It keeps the settings in which the model differs from a new one.
        own, usual = model.get_params(), Forecaster().get_params()
        grid = Lists({n: [own[n]] for n in SETTINGS if not np.array_equal(own[n], usual[n])})
    lists = grid if isinstance(grid, Lists) else None
    known = np.bincount(panel.series, ~np.isnan(panel.values[:, 0]), minlength=1).max()
    if lists and lists.source and known < (least := _fewest_values(model.horizon)):
        raise ValueError(
            f"too few rows: {lists.source} has {known:.0f} values, and a horizon of "
            f"{model.horizon} needs {least}"
        )
    if is_auto(most) and lists and not sweep.per_series:
        is_lone = lists.given.keys() >= {"lags", "difference", "width", "threshold"}
        is_lone &= lists.is_for_a_forecast and all(len(one) == 1 for one in lists.given.values())
        most = _SERIES_TO_CHECK_ON if is_lone else _SERIES_TO_TUNE_ON
    if not (most is None or is_auto(most)):
        panel = _series_to_tune_on(panel, model.horizon, check_count("max_series", most), seed)
    if lists:
        season, horizon = lists.season or panel.season, model.horizon
        shows_season = np.ones(len(panel.names), bool)
        if season in _SEASONS_AS_LAGS and model.scale and not (lists.given or sweep.per_series):
            # A split that is too short to show the season would choose a model without one.
            rooms = [_room(one, horizon, panel.calendar.season) for one in panel.grids]
            shows_season = np.array(rooms) >= season
        if shows_season.mean() < 0.5:
            _log.info("The splits are too short to show a season, so the default model is kept.")
            grid = _DEFAULT_MODEL
        else:
            panel = panel if shows_season.all() else panel.take(np.flatnonzero(shows_season))
            grid = _series_grid(panel, lists.given, horizon, model.scale, season)
    if (cv := sweep.cv) is None:
        cv = _series_splits(panel, model.horizon, lists.n_splits if lists else None, seed)
    return panel, grid, cv


def untuned(model: Forecaster, panel: Panel, lists: Lists) -> Forecaster:
    """For series on which no split can be scored. What was given counts, by its first value."""
    y, season = max(panel.grids, key=len)[:, 0], lists.season or panel.season or 1
    spans = [span for span in (1, season) if np.isfinite(y[span:] - y[:-span]).any()] or [1]
    difference = min(spans, key=lambda span: np.nansum(np.abs(y[span:] - y[:-span])))
    return clone(model).set_params(**{"lags": 3, "difference": difference} | lists.first())
