"""Forecaster: one model per series, which forecasts it from its own past."""

import copy
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import KW_ONLY, dataclass, field
from itertools import groupby
from typing import Any, Self

import numpy as np
import pandas as pd

from gpu_krls.data.codes import as_missing
from gpu_krls.data.numbers import without_codes
from gpu_krls.data.panel import Panel
from gpu_krls.data.table import Name
from gpu_krls.data.timeline import Timeline
from gpu_krls.engines.base import Engine
from gpu_krls.engines.choice import following_data
from gpu_krls.engines.interface import Floats, ModelSpecs, ModelState, Rows
from gpu_krls.models.base import portable
from gpu_krls.models.docstrings import documented
from gpu_krls.models.engine_arrays import read_engine
from gpu_krls.models.locking import locked
from gpu_krls.models.series.defaults import PLAIN_LAGS, lags_for, series_settings
from gpu_krls.models.series.intervals import half_widths, past_half_widths
from gpu_krls.models.series.notes import NO_FORECAST, raise_for
from gpu_krls.models.series.streams import Streams
from gpu_krls.models.series.windows import future_values
from gpu_krls.models.series_model import SeriesModel, check_level
from gpu_krls.storage.migrations import Arrays, Header
from gpu_krls.text import quoted_list
from gpu_krls.training.arrays import device_for, gpu_of
from gpu_krls.training.changes import apply_changes, changed, changes_to
from gpu_krls.training.runner import Runner
from gpu_krls.training.setting_table import READING, SAME_FOR_ALL_SERIES, is_auto
from gpu_krls.training.settings import Params


def _most_lags(params: Sequence[Params], panel: Panel) -> int:
    """That any series may take, also one that joins later."""
    lags = [series_settings(one)["lags"] for one in params]
    if not any(map(is_auto, lags)):
        return max(lags)
    most = lags_for(panel.season or PLAIN_LAGS)
    most = most if panel.calendar.season else max(most, lags_for(PLAIN_LAGS))
    return max(most if is_auto(one) else one for one in lags)


@dataclass(eq=False, repr=False)
class BaseForecaster(SeriesModel):
    """All of `estimators.Forecaster` that needs no scikit-learn."""

    KIND = "Forecaster"

    lags: Any = "auto"
    horizon: int = 1
    difference: Any = "auto"
    _: KW_ONLY
    recursive: bool = False
    width: Any = "auto"
    threshold: Any = "auto"
    ridge: Any = "auto"
    penalty: Any = "auto"
    kernel: str = "gaussian"
    linear: float = 0.0
    max_dictionary: Any = "auto"
    degree: int = 3
    method: str = "ald"
    forgetting: Any = "auto"
    transition: Any = "auto"
    drift: Any = "auto"
    step: Any = "auto"
    coherence: Any = "auto"
    radius: Any = "auto"
    scale: bool = True
    calibration: Any = "auto"
    series_settings: Mapping[Name, Params] | None = None
    precision: str = "mixed"
    solver: Any = "auto"

    _streams: Streams = field(init=False)

    @property
    @locked
    def device_(self) -> str:
        """str: The device that holds the models, such as "cpu" or "cuda:0"."""
        return self._learned.device

    @property
    @locked
    def specs_(self) -> ModelSpecs:
        """ModelSpecs: The settings and the scaling that the engine uses, with a row per series."""
        return self._learned.specs

    @property
    @locked
    def dictionary_size_(self) -> Any:
        """int or ndarray of shape (series,): The number of entries in each dictionary."""
        return self._per_series(self._learned.dictionary_size)

    @property
    @locked
    def samples_seen_(self) -> Any:
        """int or ndarray of shape (series,): How many windows each model has learned."""
        return self._per_series(self._learned.samples_seen)

    @property
    @locked
    def status_(self) -> Any:
        """str or ndarray of shape (series,): The state of each model's arithmetic.

        It is "ok", "promoted" if P had to become float64, or "failed" if the model broke down.
        """
        return self._per_series(self._learned.status)

    @property
    @locked
    def lags_(self) -> Any:
        """int or list of int: How many lags each series' model sees."""
        self._fitted_timeline()
        return self._per_series(self._streams.series.facts["lags"].tolist())

    @property
    @locked
    def difference_(self) -> Any:
        """tuple or list of tuple: The differences taken of each series. () means none."""
        series = range(len(self._fitted_timeline().names))
        return self._per_series(list(map(self._streams.series.difference, series)))

    @property
    @locked
    def problems_(self) -> dict[Name, str]:
        """dict: What is amiss, by the name of each series that has a problem.

        A series that is "empty", "too short" for its window, or whose model has "failed", has no
        forecast. One that is too "short" to learn from, or "unlearned" because of its many gaps, is
        forecast by its level or its drift. "gap" means a long gap among the last values, and a
        "constant" series is forecast as that constant.
        """
        names = self._fitted_timeline().names
        return {names[series]: why for series, why in self._streams.problems().items()}

    @documented
    @locked
    def fit(self, y: Any, X: Any = None, **reading: Any) -> Self:
        """Forget any earlier data, and learn these series.

        Parameters
        ----------
        {series_data}
        {past_inputs}
        {reading}

        Returns
        -------
        {self}
        """
        self._warn_of(self._start(y, X, reading, must_forecast=True))
        return self

    @documented
    @locked
    def update(self, y: Any, X: Any = None, *, all_new: bool = False, **reading: Any) -> Self:
        """Learn further values, or the first ones.

        A late or corrected value replaces the old one among those that the model keeps, but a wrong
        value is not unlearned. New series may join a table. After Ctrl-C the model has learned all
        of the values or none, and `learned_until_` says which. Settings may change
        between updates as for `KRLS.partial_fit`.

        Parameters
        ----------
        {series_data}
        {past_inputs}
        {all_new}
        {reading}

        Returns
        -------
        {self}
        """
        if not self.__sklearn_is_fitted__():
            self._start(y, X, reading, must_forecast=False)
            had_failed = np.empty(0, bool)
        else:
            had_failed = self._learned.failed
            if self._may_have_changed:
                self._follow_settings()
            if X is not None or reading or not self._took_next_values(y):
                self._go_on(y, X, reading, all_new)
        # A series that is still gathering its first values is no news.
        has_failed = self._streams.engine.failed
        if has_failed is not had_failed and has_failed.sum() > had_failed.sum():
            new = np.setdiff1d(np.flatnonzero(has_failed), np.flatnonzero(had_failed))
            self._warn_of({self._timeline.names[model]: "failed" for model in new})
        return self

    @documented
    @locked
    def predict(self, return_std: bool = False) -> Any:
        """Forecast the `horizon` values after each series' last known one.

        Parameters
        ----------
        return_std : bool, default=False
            Whether to return a pair: the forecasts, and their standard deviations in the same
            layout, under the name `std`. That needs a penalty above 0 or a tracker, and
            a model that is not recursive.

        Returns
        -------
        {forecast}
        """
        if not isinstance(return_std, bool | np.bool_):
            raise ValueError(
                f"predict takes only return_std, True or False, and not {return_std!r:.40}. The "
                "number of steps is the model's own, as in Forecaster(horizon=7), and further "
                "values go to update."
            )
        forecasts = self._labelled(**self._told_arrays(None))
        return (forecasts, self._labelled(std=self._deviations())) if return_std else forecasts

    @documented
    @locked
    def predict_interval(self, level: float = 0.9) -> pd.DataFrame:
        """Forecast with bounds, which come from the errors of the model's earlier forecasts.

        Parameters
        ----------
        {level}

        Returns
        -------
        {interval}
        """
        check_level(level)
        return self._labelled(**self._told_arrays(level))

    @locked
    def forecast_arrays(self, level: float | None = None) -> dict[str, Floats]:
        self._fitted_timeline()
        return _arrays(self._streams, self._streams.problems(), level)

    @documented
    @locked
    def past_forecasts(self, series: Name | None = None, level: float = 0.9) -> pd.DataFrame:
        """Set a series' latest values beside the forecasts made `horizon` steps before each.

        Those from before the model's calibration are made now, from the values up to then.

        Parameters
        ----------
        {series}
        {level}

        Returns
        -------
        {past_table}
        """
        check_level(level)
        model = self._place_of(series)
        history, horizon = self._streams.series[model], self._streams.horizon
        y, forecasts = self._streams.past(model, Runner(self.device_, self.memory_limit))
        half = past_half_widths(y, forecasts, level)[:-horizon]
        y = history.values[len(history.values) - len(half) :, 0]
        return self._past_table(model, y, forecasts[:-horizon, -1], half)

    @locked
    def tested_forecasts(self, y: Any, X: Any = None) -> dict[Name, tuple[Floats, Floats]]:
        """Set later values beside the forecasts that the model would make before they arrive.

        A copy learns the values as they come, so the model stays as it is.

        Parameters
        ----------
        y, X
            The later data, as `update` takes it.

        Returns
        -------
        dict of pairs of ndarray of shape (origins, horizon)
            By the name of each series, the values and their forecasts. Only the last 200 origins or
            so are kept, and a cell that is not one of the given values has NaN as its value.
        """
        panel, later = self.read(y, X), copy.deepcopy(self)
        later.update(panel)
        timeline, horizon, found = later._timeline, self._streams.horizon, {}
        for name, length in zip(timeline.conformed(panel).names, panel.lengths, strict=True):
            values, forecasts, *_ = later._streams.series[timeline.names.index(name)]
            y = values[len(values) - len(forecasts) :, 0].copy()
            y[: max(len(forecasts) - length, 0)] = np.nan
            found[name] = future_values(y, horizon), forecasts
        return found

    @documented
    @locked
    def state(self, series: Name | None = None) -> ModelState:
        """Return what the model of one series has learned.

        Parameters
        ----------
        {series}

        Returns
        -------
        {state}
        """
        return self._learned.export(self._place_of(series))

    def contents(self) -> tuple[Header, Arrays]:
        header, arrays = self._export_timeline()
        own = header["params"].pop("series_settings")
        # As pairs, since JSON would turn names that are numbers into text.
        header["series_settings"] = None if own is None else list(own.items())
        header["trained_with"] = [
            {name: value for name, value in portable(one).items() if name not in READING}
            | {"series_settings": None}
            for one in self._streams.params
        ]
        more_header, more_arrays = self._streams.contents()
        return header | more_header, arrays | more_arrays | {"cell_hashes": self.cell_hashes_}

    @classmethod
    def from_contents(cls, header: Header, arrays: Arrays, machine: Header) -> Self:
        own, engine = header["series_settings"], read_engine(header, arrays, machine)
        model = cls(**header["params"], series_settings=own and dict(own), **machine)
        model._restore_timeline(header, arrays)
        season, n_columns = model._timeline.calendar.season, 1 + len(header["other_columns"])
        params = [one | machine for one in header["trained_with"]]
        model._streams = Streams(params, n_columns, season, engine.specs.n_columns // n_columns)
        model._streams.restore(header, arrays, engine)
        model.cell_hashes_ = arrays["cell_hashes"].astype(np.uint64)
        return model

    @property
    def _learned(self) -> Engine:
        self._fitted_timeline()
        return self._streams.engine

    def _fitted_timeline(self) -> Timeline:
        timeline = super()._fitted_timeline()
        if self._streams.interrupted:
            raise RuntimeError("an update failed partway: fit or load the model again")
        return timeline

    def _all_params(self) -> tuple[list[Params], dict[Name, int]]:
        """The distinct settings, the common ones first, and which of them a series has."""
        distinct: dict[str, tuple[int, Params]] = {repr({}): (0, {})}
        chosen, common = {}, self._parameters()
        for name, own in (self.series_settings or {}).items():
            if wrong := own.keys() - (common.keys() - SAME_FOR_ALL_SERIES):
                raise ValueError(
                    f"series_settings cannot set {quoted_list(wrong)}, as for {name!r}"
                )
            chosen[name] = distinct.setdefault(repr(own), (len(distinct), own))[0]
        return [common | dict(own) for _, own in distinct.values()], chosen

    def _follow_settings(self) -> None:
        streams, now = self._streams, self._parameters()
        used = {name: v for name, v in portable(streams.params[0]).items() if name not in READING}
        del used["series_settings"]  # A saved model has them only as those of its streams.
        each, _ = self._all_params()
        changes = changes_to(now, used, (self.series_settings or {}).values())
        kept = [{n: one[n] for n in used.keys() - changes} for one in streams.params]
        if len(each) != len(kept) or any(map(changed, each, kept)):
            raise ValueError("series_settings cannot change while a model learns: fit it afresh")
        if changes:
            settings = list(map(series_settings, each))
            apply_changes(streams.engine, changes)
            streams.params, streams.settings = each, settings
        self._may_have_changed = False

    def _new_streams(self, panel: Panel) -> Streams:
        params, n_columns = self._all_params()[0], panel.values.shape[1]
        streams = Streams(params, n_columns, panel.calendar.season, _most_lags(params, panel))
        if self.recursive and n_columns > 1:
            raise ValueError(
                "recursive=True takes no other inputs, since it cannot feed those back"
            )
        return streams

    def _settings_of(self, names: Sequence[Name]) -> list[int]:
        chosen = self._all_params()[1] if names else {}
        return [chosen.get(name, 0) for name in names]

    def _start(self, y: Any, X: Any, reading: Params, must_forecast: bool) -> dict[Name, str]:
        streams = self._new_streams(panel := self._read(y, X, reading, False))
        timeline, arrivals = Timeline.starting(panel).after(panel, streams.series)
        runner = Runner(device_for(self.device, y, X), self.memory_limit, solver=self.solver)
        with ExitStack() as commit:
            streams.advance(arrivals, self._settings_of(timeline.names), runner, commit)
            problems = {timeline.names[series]: why for series, why in streams.problems().items()}
            if must_forecast and timeline.layout != "table":
                raise_for(problems)
            self._streams = streams
            self._timeline, self.schema_, self._loaded_from = timeline, panel.schema, None
            self.cell_hashes_ = np.empty(0, np.uint64)
        return problems

    def _go_on(self, y: Any, X: Any, reading: Params, all_new: bool) -> None:
        panel, streams, known = self.read(y, X, **reading), self._streams, self._timeline
        timeline, arrivals = known.after(panel, streams.series, self._reading(reading), all_new)
        streams.engine = following_data(streams.engine, self.device, gpu_of(y, X))
        joining = self._settings_of(timeline.names[len(known.names) :])
        with ExitStack() as commit:
            runner = Runner(streams.engine.device, self.memory_limit, solver=self.solver)
            streams.advance(arrivals, joining, runner, commit)
            self._timeline, self.schema_ = timeline, self._schema_after(panel)
        self._open_times_of(panel)

    def _kept_rows(self) -> Iterator[tuple[int, Floats]]:
        for end, (values, *_) in zip(self._timeline.end, self._streams.series, strict=True):
            yield end - len(values), values

    def _start_again(self, panel: Panel) -> None:
        self._start(panel, None, {}, must_forecast=False)

    def _took_next_values(self, y: Any) -> bool:
        """Learn y if it is plainly the next few values of a steady series."""
        timeline, schema = self._timeline, self.schema_
        if (rows := timeline.next_values(y)) is None or schema is None:
            return False
        codes = schema.missing + as_missing(self.missing)
        if codes and np.isnan(without_codes(rows, codes)).any():
            return False
        later = timeline.moved_on(len(rows))
        return self._streams.advance_one(rows, lambda: setattr(self, "_timeline", later))

    def _last_gap(self, series: int) -> tuple[int, int] | None:
        return self._streams.last_gap(series)

    def _told_arrays(self, level: float | None) -> dict[str, Floats]:
        names, problems = self._fitted_timeline().names, self._streams.problems()
        named = {names[series]: why for series, why in problems.items()}
        if self._timeline.layout != "table":
            raise_for(named)
        self._warn_before_forecast(named)
        return _arrays(self._streams, problems, level)

    def _deviations(self) -> Floats:
        if self._streams.n_outputs < self._streams.horizon:
            raise ValueError("a recursive model has no deviations: use predict_interval")
        streams, problems = self._streams, self._streams.problems()
        deviations = np.full((len(streams.series), streams.horizon), np.nan)
        lacking = [series for series, why in problems.items() if why in NO_FORECAST]
        usable = np.delete(np.arange(len(deviations)), lacking)
        if len(usable):
            engine, rows = streams.engine, np.arange(len(usable))
            samples = engine.load(streams.last_windows(usable)[0])
            results = engine.new_results(len(rows))
            engine.predict_std(samples, Rows(rows, rows + 1, models=usable), results)
            deviations[usable] = engine.to_host(results)
        return deviations


def _arrays(
    streams: Streams, problems: dict[int, str], level: float | None, part: slice = slice(None)
) -> dict[str, Floats]:
    """For these of the series."""
    forecasts = np.full((len(streams.series), streams.horizon), np.nan)
    is_usual = np.zeros(len(forecasts), bool)
    is_usual[part] = True
    for series, why in problems.items():
        is_usual[series] &= why not in (*NO_FORECAST, "constant")
        if why == "constant":
            forecasts[series] = streams.series[series].values[-1, 0]
    forecasts[is_usual] = streams.current_forecasts(np.flatnonzero(is_usual))
    if level is None:
        return {"forecast": forecasts[part]}
    middle, half = forecasts[part], half_widths(streams.series, level, part)
    return {"forecast": middle, "lower": middle - half, "upper": middle + half}


def online_forecasts_at(
    model: BaseForecaster, pasts: Sequence[Panel], level: float | None, runner: Runner
) -> Iterator[dict[str, Floats]]:
    """`forecast_arrays` after a fit to each of these pasts of one table. They learn together."""
    count, params = len(pasts[0].names), model._all_params()[0]
    for own in ([*alike] for _, alike in groupby(pasts, lambda past: _most_lags(params, past))):
        streams, values = model._new_streams(own[0]), [grid for past in own for grid in past.grids]
        streams.table_size = count
        streams.fed(values, model._settings_of(own[0].names) * len(own), runner)
        problems = streams.problems()
        if own[0].layout != "table":
            for why in problems.values():
                raise_for({own[0].names[0]: why})
        for first in range(0, len(values), count):
            yield _arrays(streams, problems, level, slice(first, first + count))
