"""AutoForecaster: forecasts with no settings to choose."""

import copy
import numbers
from collections.abc import Iterator, Sequence
from dataclasses import KW_ONLY, dataclass, field, replace
from typing import Any, Self

import numpy as np
import pandas as pd

from gpu_krls.data.calendar import LONGEST_SEASON
from gpu_krls.data.future import with_empty_targets
from gpu_krls.data.gaps import LONGEST_TRUSTED_GAP
from gpu_krls.data.panel import Panel
from gpu_krls.data.schema import Reading
from gpu_krls.data.season import seasons_of
from gpu_krls.data.table import Name
from gpu_krls.data.timeline import Timeline
from gpu_krls.engines.cuda.runtime import gpu_is_present
from gpu_krls.engines.interface import Floats
from gpu_krls.errors import OutlierWarning
from gpu_krls.models.auto.cases import Cases
from gpu_krls.models.auto.fit import Fit, TrackRecord, recipe_lags
from gpu_krls.models.auto.history import AutoSeries
from gpu_krls.models.auto.preparation import Setup
from gpu_krls.models.docstrings import documented
from gpu_krls.models.locking import locked
from gpu_krls.models.series.intervals import past_half_widths
from gpu_krls.models.series.notes import describe_outliers, long_gap
from gpu_krls.models.series_model import SeriesModel, check_level
from gpu_krls.reference.agreement import LEAST_DIGITS, digits_of
from gpu_krls.storage.migrations import Arrays, Header
from gpu_krls.text import quoted_list, warn
from gpu_krls.training.arrays import gpu_of, on_host
from gpu_krls.training.runner import ReferenceRunner, Runner
from gpu_krls.training.setting_table import check, check_count, is_auto
from gpu_krls.training.settings import Params

_KEPT_VALUES, _KEPT_CYCLES, _KEPT_HORIZONS = 2000, 5, 4
_LONGEST_HORIZON = 10_000
POINTS = "mean", "median"
_CHECKED_SERIES, _PAST_ORIGINS = 3, 120


@documented
@dataclass(frozen=True)
class Check:
    """How well an `AutoForecaster` agrees with the float64 reference.

    `AutoForecaster.verify` returns it, and it prints as a sentence.

    Attributes
    ----------
    series : list
        The names of the series that were forecast again.
    digits : float
        The digits to which the worst forecast agrees, relative to its series' spread.
    {properties}

    Examples
    --------
    >>> from gpu_krls import AutoForecaster, datasets
    >>> check = AutoForecaster(horizon=3).fit(datasets.mackey_glass(100)).verify()
    >>> check.series, check.agrees
    (['y'], True)
    """

    series: list[Name]
    digits: float

    @property
    def agrees(self) -> bool:
        """bool: Whether they agree to at least 3 digits."""
        return self.digits >= LEAST_DIGITS

    def __str__(self) -> str:
        verdict = "agrees" if self.agrees else "DISAGREES"
        return f"{verdict} with the float64 reference: {self.digits:.1f} digits"


@dataclass(eq=False, repr=False)
class BaseAutoForecaster(SeriesModel):
    """All of `estimators.AutoForecaster` that needs no scikit-learn."""

    KIND = "AutoForecaster"

    horizon: int = 1
    season: Any = "auto"
    _: KW_ONLY
    drop_outliers: bool = True
    point: str = "mean"

    device_: str = field(init=False)
    _series: AutoSeries = field(init=False)
    _gpu: str | None = field(init=False)  # on which some of its data lay
    _fit: Fit | None = field(init=False)
    _fit_for: tuple[object, ...] = field(init=False)  # the parameters that it was made with
    _problems: dict[Name, str] = field(init=False)  # of `_fit`
    _named: set[tuple[int, int]] = field(init=False)  # the series and ticks of known wild values

    @property
    @locked
    def seasons_(self) -> tuple[int, ...]:
        """tuple of int: The lengths, in steps, of the cycles that it uses."""
        return self._current().setup.seasons

    @property
    @locked
    def samples_seen_(self) -> Any:
        """int or ndarray of shape (series,): How many values each series has had."""
        self._fitted_timeline()
        return self._per_series(self._series.facts["n_known"].copy())

    @property
    @locked
    def outliers_(self) -> pd.DataFrame:
        """DataFrame: The wild values, as `unique_id`, `ds`, `y` and their `replacement`."""
        usual = self._current().usual
        series, ticks = self._series.started[usual.wild[:, 0]], usual.wild[:, 1]
        names = self._timeline.names
        values = self._series.select_all().values
        y = values.rows[values.ends[series] + ticks - self._timeline.end[series], 0]
        columns = {"unique_id": [names[s] for s in series], "ds": self.calendar_.times(ticks)}
        return pd.DataFrame(columns | {"y": y, "replacement": usual.replacements})

    @property
    @locked
    def problems_(self) -> dict[Name, str]:
        """dict: What is amiss, by the name of each series that has a problem.

        An "empty" series has no forecast. One that has "one value" or is "constant" is forecast as
        that value. "gap" means a long gap among the last values, and "new input" an input for the
        horizon that is far beyond its past. If its kernel models "broke down", a series is forecast
        by smoothing alone.
        """
        self._current()
        return dict(self._problems)

    @documented
    @locked
    def fit(self, y: Any, X: Any = None, **reading: Any) -> Self:
        """Forget any earlier data, and learn these series.

        Parameters
        ----------
        {series_data}
        {known_inputs}
        {reading}

        Returns
        -------
        {self}
        """
        trial = self._unfitted_on(self._read(y, X, reading, False), gpu_of(y, X))
        trial._current()
        self.__dict__.update(vars(trial), _loaded_from=None)
        self._warn_of(self.problems_)
        return self

    @documented
    @locked
    def update(self, y: Any, X: Any = None, *, all_new: bool = False, **reading: Any) -> Self:
        """Take in further, late or corrected values, or inputs for the horizon.

        The models learn afresh when the next forecast is asked for. On a model that is not fitted,
        this is the same as `fit`.

        Parameters
        ----------
        {series_data}
        {known_inputs}
        {all_new}
        {reading}

        Returns
        -------
        {self}
        """
        if not self.__sklearn_is_fitted__():
            return self.fit(y, X, **reading)
        panel = self.read(y, X, **reading)
        self._take(panel, self._reading(reading), all_new, gpu_of(y, X) or self._gpu)
        self._open_times_of(panel)
        return self

    @documented
    @locked
    def predict(self, X: Any = None) -> Any:
        """Forecast the `horizon` values after each series' last known one.

        Parameters
        ----------
        {future_inputs}

        Returns
        -------
        {forecast}
        """
        if X is not None:
            return self._given(X).predict()
        self._tell_problems()
        return self._labelled(**self.forecast_arrays())

    @documented
    @locked
    def predict_interval(self, level: float = 0.9, X: Any = None) -> pd.DataFrame:
        """Forecast with bounds, which come from forecasting again at earlier origins.

        The first call after a fit or an update makes those forecasts, and so can take longer than
        the fit.

        Parameters
        ----------
        {level}
        {future_inputs}

        Returns
        -------
        {interval}
        """
        check_level(level)
        if X is not None:
            return self._given(X).predict_interval(level)
        self._tell_problems()
        return self._labelled(**self.forecast_arrays(level))

    @locked
    def forecast_arrays(self, level: float | None = None) -> dict[str, Floats]:
        if (fit := self._current()).scores is None and level is not None:
            cases = self._cases()
            fit = self._fit = fit.scored(cases, fit.earlier(cases, self._runner()))
        return self._arrays(fit, level)

    @documented
    @locked
    def past_forecasts(self, series: Name | None = None, level: float = 0.9) -> pd.DataFrame:
        """Set a series' latest values beside forecasts from `horizon` steps before each.

        Those forecasts are made now, from that series alone.

        Parameters
        ----------
        {series}
        {level}

        Returns
        -------
        {past_table}
        """
        check_level(level)
        place, fit = self._place_of(series), self._current()
        y, horizon = self._series[place].values[:, 0], fit.setup.horizon
        count = max(min(len(y) * 2 // 3, _PAST_ORIGINS + horizon), 1)
        forecasts, y = np.full((count, horizon), np.nan), np.r_[np.nan, y][-count:]
        if len(origins := np.flatnonzero(~np.isnan(y[:-1]))):
            case = self._cases().take(np.searchsorted(self._series.started, [place]))
            forecasts[origins] = fit.past(
                case, count - 1 - origins, self.given_seasons(), self._runner()
            )
        half = past_half_widths(y, forecasts, level)[:-horizon]
        table = self._past_table(place, y[horizon:], forecasts[:-horizon, -1], half)
        lowest = np.fmin.accumulate(self._series[place].values[:-horizon, 0])
        is_positive = lowest[len(lowest) - len(table) :] >= 0
        table["lower"] = table["lower"].mask(is_positive & (table["lower"] < 0), 0)
        return table

    @locked
    def verify(self) -> Check:
        """Forecast the first three series again, on the engine and with the float64 reference.

        Returns
        -------
        Check
            Its `digits` says how closely the two agree, and `agrees` whether that is enough.
        """
        fit = self._current()
        every = self._cases()
        cases = every.take(slice(_CHECKED_SERIES))
        runners = self._runner(), ReferenceRunner()
        found, expected = (fit.again(every, cases, runner)[1] for runner in runners)
        sizes = fit.usual.transform.size[: len(cases)]
        both = zip(cases.list_targets(), expected, sizes, strict=True)
        values = (np.r_[targets, ahead] / size for targets, ahead, size in both)
        spreads = np.array([[np.nanstd(y) or 1] for y in values])
        names = [self._timeline.names[series] for series in self._series.started[: len(cases)]]
        return Check(names, digits_of((found - expected) / sizes, spreads))

    def contents(self) -> tuple[Header, Arrays]:
        (header, arrays), fit = self._export_timeline(), self._current()
        header |= {"seasons": fit.setup.seasons, "lags": fit.setup.lags}
        arrays |= {"n_known": self._series.facts["n_known"].copy()}
        return header, arrays | self._series.arrays() | fit.arrays()

    @classmethod
    def from_contents(cls, header: Header, arrays: Arrays, machine: Header) -> Self:
        model, n_inputs = cls(**header["params"], **machine), len(header["other_columns"])
        model._restore_timeline(header, arrays)
        model._series, model._gpu = AutoSeries(1 + n_inputs, n_inputs), None
        model._series.restore(arrays, arrays["n_known"].astype(AutoSeries.FACTS))
        setup = model._setup(tuple(header["seasons"]), header["lags"])
        model._keep(Fit.from_arrays(setup, arrays, len(model._series.started)), "cpu")
        return model

    def given_seasons(self) -> tuple[int, ...] | None:
        """Return the seasons that the argument `season` names.

        Returns
        -------
        tuple of int or None
            Their lengths in rising order, or None if they are to be found from the data.
        """
        if is_auto(self.season):
            return None
        seasons = [] if self.season is None else np.ravel(np.array(self.season, object)).tolist()
        if not all(
            isinstance(n, numbers.Integral) and 0 < int(n) <= LONGEST_SEASON for n in seasons
        ):
            raise ValueError(
                f"season must be 'auto', None, or whole numbers up to {LONGEST_SEASON:,}, such as "
                f"12 or (24, 168), not {self.season!r}"
            )
        return tuple(sorted({int(n) for n in seasons} - {1}))

    def _read(self, y: Any, X: Any, reading: Params, goes_on: bool) -> Panel:
        data = with_empty_targets(on_host(y), on_host(X), self.schema_ if goes_on else None)
        return super()._read(*data, reading, goes_on)

    def _unfitted_on(self, panel: Panel, gpu: str | None) -> Self:
        """A new model that has taken in the data, and has yet to forecast."""
        model, n_inputs = type(self)(**self._parameters()), panel.values.shape[1] - 1
        model._timeline, model.schema_ = Timeline.starting(panel), panel.schema
        model._series = AutoSeries(1 + n_inputs, n_inputs)
        model._named = set()
        model._take(panel, Reading(), True, gpu)
        if not len(model._series.started):
            raise ValueError(f"series {panel.names[0]!r} has no values")
        return model

    def _take(self, panel: Panel, reading: Reading, all_new: bool, gpu: str | None) -> None:
        seasons = self.given_seasons() or panel.calendar.seasons
        horizon = check_count("horizon", self.horizon)
        n_kept = max(_KEPT_VALUES, _KEPT_HORIZONS * horizon, *(_KEPT_CYCLES * n for n in seasons))
        later, arrivals = self._timeline.after(panel, self._series, reading, all_new)
        if later.other_columns:  # Rows with only inputs have yet to arrive.
            later = replace(later, clock=later.end)
        series = self._series.advanced(arrivals, len(later.names), n_kept)
        schema = self._schema_after(panel) if self._series else panel.schema
        # In one step, so that Ctrl-C leaves all of it or none.
        self.__dict__.update(_timeline=later, _series=series, schema_=schema, _fit=None, _gpu=gpu)

    def _kept_rows(self) -> Iterator[tuple[int, Floats]]:
        for end, (values, future, *_) in zip(self._timeline.end, self._series, strict=True):
            yield end - len(values), np.vstack([values, np.insert(future, 0, np.nan, axis=1)])

    def _start_again(self, panel: Panel) -> None:
        kept = self._series.select_all().values.count_observed()
        later = self._unfitted_on(panel, self._gpu)
        later._series.facts["n_known"] += self._series.facts["n_known"] - kept
        self.__dict__.update(vars(later))

    def _given(self, X: Any) -> Self:
        if isinstance(X, numbers.Number) or not self._fitted_timeline().other_columns:
            raise ValueError(
                "predict takes only the inputs for the horizon, of a model that has inputs. The "
                "number of steps is the model's own, as in AutoForecaster(horizon=7), and further "
                "values go to update."
            )
        return copy.copy(self).update(None, X)

    def _cases(self) -> Cases:
        return self._series.cases(self._timeline.end, self.horizon)

    def _table(self) -> tuple[Cases, Setup]:
        cases = self._cases()
        seasons = seasons_of(self.calendar_, cases.list_targets(), self.given_seasons())
        return cases, self._setup(seasons, recipe_lags(cases, seasons))

    def _setup(self, seasons: tuple[int, ...], lags: int) -> Setup:
        if (horizon := check_count("horizon", self.horizon)) > _LONGEST_HORIZON:
            raise ValueError(f"horizon is {horizon:,}; the limit is {_LONGEST_HORIZON:,}")
        drop_outliers = check("drop_outliers", self.drop_outliers)
        if self.point not in POINTS:
            raise ValueError(f"point is one of {quoted_list(POINTS)}, not {self.point!r}")
        calendar = self._fitted_timeline().calendar
        return Setup(horizon, seasons, lags, calendar, drop_outliers, self.point)

    def _runner(self) -> Runner:
        # A pickle may have brought the model to a machine with no GPU.
        gpu = self._gpu if self._gpu and self.device == "auto" and gpu_is_present() else None
        return Runner(gpu or self.device, self.memory_limit)

    def _choices(self) -> tuple[object, ...]:
        return self.horizon, self.given_seasons(), self.drop_outliers, self.point

    def _find_problems(self, fit: Fit) -> dict[Name, str]:
        names = self._timeline.names
        started = self._series.started
        flagged = {"new input": fit.usual.strained, "broke down": fit.usual.failed}
        lags = fit.setup.lags
        problems = {names[n]: why for why, cases in flagged.items() for n in started[cases]}
        values = self._series.select_all().values.take_columns(slice(1))
        is_constant = ~values.is_varying()
        recent = values.take_last(lags + LONGEST_TRUSTED_GAP)
        may_have_gap = recent.counts - recent.count_observed() > LONGEST_TRUSTED_GAP
        for series in np.flatnonzero(is_constant | may_have_gap).tolist():
            if values.counts[series] < 2:
                problems[names[series]] = "one value" if values.counts[series] else "empty"
            elif is_constant[series]:
                problems[names[series]] = "constant"
            elif long_gap(values[series], lags):
                problems[names[series]] = "gap"
        return problems

    def _keep(self, fit: Fit, device: str) -> None:
        series, ticks = self._series.started[fit.usual.wild[:, 0]], fit.usual.wild[:, 1]
        named = set(zip(series.tolist(), ticks.tolist(), strict=True))
        self.__dict__.update(
            _fit=fit,
            _fit_for=self._choices(),
            _named=named,
            _problems=self._find_problems(fit),
            device_=device,
        )

    def _current(self) -> Fit:
        """Made afresh after an update, or a change of the parameters."""
        self._require_fitted()
        if self._fit is not None and self._fit_for == self._choices():
            return self._fit
        runner, named = self._runner(), self._named
        (fit,) = Fit.of_each([self._table()], runner)
        self._keep(fit, runner.latest)
        if self._named - named:
            new = self.outliers_[[pair not in named for pair in sorted(self._named)]]
            advice = "outliers_ lists them. If they are real, set drop_outliers=False."
            warn(f"{describe_outliers(new)} {advice}", OutlierWarning)
        return fit

    def _last_gap(self, series: int) -> tuple[int, int] | None:
        values = self._series[series].values
        return long_gap(values[:, :1], len(values))

    def _tell_problems(self) -> None:
        timeline = self._fitted_timeline()
        self._series.require_inputs(timeline, self.horizon)
        self._warn_before_forecast(self.problems_)

    def _arrays(self, fit: Fit, level: float | None) -> dict[str, Floats]:
        """With NaN for the series that have no value."""
        found = [fit.points, *(() if level is None else fit.bounds(self._cases(), level))]
        arrays = np.full((len(found), len(self._series), fit.setup.horizon), np.nan)
        arrays[:, self._series.started] = found
        return dict(zip(("forecast", "lower", "upper"), arrays, strict=False))


def auto_forecasts_at(
    record: TrackRecord,
    model: BaseAutoForecaster,
    pasts: Sequence[Panel],
    level: float | None,
    runner: Runner,
) -> Iterator[dict[str, Floats]]:
    """`forecast_arrays` after a fit to each of these pasts of one table, from the earliest.

    Their models learn together, and an origin's intervals may reuse the forecasts before it.
    """
    trials = [model._unfitted_on(past, None) for past in pasts]
    tables = [trial._table() for trial in trials]
    for trial, (cases, _), fit in zip(trials, tables, Fit.of_each(tables, runner), strict=True):
        if level is not None:
            fit = record.scored(fit, cases, trial._series.started, runner)
        yield trial._arrays(fit, level)
