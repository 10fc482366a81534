"""What Forecaster and AutoForecaster have in common: how they read series, and label forecasts."""

import warnings
from abc import abstractmethod
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd

from gpu_krls.data.alignment import read_panel, warn_of_closed
from gpu_krls.data.calendar import Calendar
from gpu_krls.data.offsets import offset_from, offset_record
from gpu_krls.data.panel import Panel
from gpu_krls.data.reopening import reopened_panel, with_recent_strays
from gpu_krls.data.schema import Reading, Schema
from gpu_krls.data.table import Name
from gpu_krls.data.timeline import Timeline
from gpu_krls.data.times import describe
from gpu_krls.engines.interface import Floats
from gpu_krls.errors import DataWarning
from gpu_krls.models.base import Model, portable
from gpu_krls.models.docstrings import documented
from gpu_krls.models.engine_arrays import require
from gpu_krls.models.locking import locked
from gpu_krls.models.series.notes import tell_problems
from gpu_krls.storage.migrations import Arrays, Header
from gpu_krls.text import quoted_list, warn
from gpu_krls.training.arrays import on_host
from gpu_krls.training.setting_table import READING, check_count
from gpu_krls.training.settings import Params


def check_level(level: float) -> None:
    if not 0 < level < 1:
        raise ValueError(f"level must be above 0 and below 1, such as 0.9, not {level!r}")


@dataclass(eq=False, repr=False, kw_only=True)
class SeriesModel(Model):
    freq: Any = None
    id_col: Any = None
    time_col: Any = None
    target_col: Any = None
    date_format: str | None = None
    repeats: str | None = None
    absent: str | None = None
    missing: Any = None
    max_gap: int | None = None
    device: str = "auto"
    memory_limit: int | None = None
    _timeline: Timeline = field(init=False)

    if TYPE_CHECKING:  # As a field it would come before each model's own.

        @property
        def horizon(self) -> int: ...

    @property
    @locked
    def names_(self) -> Any:
        """name or list of names: The name of the series, or for a table those of all series."""
        return self._per_series(self._fitted_timeline().names)

    @property
    @locked
    def calendar_(self) -> Calendar:
        """Calendar: The times at which it expects values. `describe()` puts them in words."""
        return self._fitted_timeline().calendar

    @property
    @locked
    def learned_until_(self) -> Any:
        """time or Index of shape (series,): The time of the last row that was taken in.

        That row need not have had a value. If the rows have no times, it is the row's number, from
        0.
        """
        return self._per_series(self.calendar_.times(self._timeline.clock - 1))

    @property
    @abstractmethod
    def problems_(self) -> dict[Name, str]: ...

    @property
    @abstractmethod
    def samples_seen_(self) -> Any: ...

    @abstractmethod
    def update(self, y: Any, X: Any = None, *, all_new: bool = False, **reading: Any) -> Any: ...

    @abstractmethod
    def fit(self, y: Any, X: Any = None, **reading: Any) -> Any: ...

    @abstractmethod
    def forecast_arrays(self, level: float | None = None) -> dict[str, Floats]:
        """Return the forecasts as plain arrays, with no warnings about `problems_`.

        Parameters
        ----------
        level : float, optional
            The share of the values that the intervals should hold. By default there are none.

        Returns
        -------
        dict of ndarray of shape (series, horizon)
            It has the key "forecast", and with a level also "lower" and "upper". A series with no
            forecast has NaN.
        """

    @abstractmethod
    def predict_interval(self, level: float = 0.9) -> pd.DataFrame: ...

    @abstractmethod
    def past_forecasts(self, series: Name | None = None, level: float = 0.9) -> pd.DataFrame: ...

    def __sklearn_is_fitted__(self) -> bool:
        return hasattr(self, "_timeline")

    @documented
    @locked
    def read(self, y: Any, X: Any = None, **reading: Any) -> Panel:
        """Read data as the model would, without learning it.

        Parameters
        ----------
        y, X
            The data, as `fit` takes it.
        {reading}

        Returns
        -------
        Panel
            The series on their calendar. Its `describe()` says what was understood, and `fit`,
            `update` and a sweep take it in the place of `y`.
        """
        return self._read(y, X, reading, self.__sklearn_is_fitted__())

    def _read(self, y: Any, X: Any, reading: Params, goes_on: bool) -> Panel:
        known = (self.schema_, self.calendar_) if goes_on else ()
        return read_panel(on_host(y), on_host(X), self._reading(reading), *known)

    @abstractmethod
    def _last_gap(self, series: int) -> tuple[int, int] | None: ...

    @abstractmethod
    def _kept_rows(self) -> Iterator[tuple[int, Floats]]:
        """Of each series, with the tick of the first."""

    @abstractmethod
    def _start_again(self, panel: Panel) -> None: ...

    def _open_times_of(self, panel: Panel) -> None:
        """After an update. Rows that keep coming at a closed time open it."""
        if panel.strays is None:
            return
        timeline, source, calendar = self._timeline, self._loaded_from, self.calendar_
        if (
            whole := reopened_panel(timeline, self._kept_rows(), self.schema_ or panel.schema)
        ) is None:
            steps = np.unique(panel.strays[:, 1]).astype(np.int64)
            warn_of_closed(calendar, describe(calendar.always_open.times(steps[:3])), len(steps))
        else:
            with warnings.catch_warnings(action="ignore", category=DataWarning):  # All was said.
                self._start_again(whole)
            self._loaded_from = source
            warn(
                "Rows keep coming at closed times, so those are now open (step "
                f"{whole.calendar.describe()}), and the values that were kept are learned afresh."
            )
        self._timeline = with_recent_strays(self._timeline)

    def _warn_of(self, problems: Mapping[Name, str]) -> None:
        tell_problems(problems, self._timeline, self._last_gap)

    def _warn_before_forecast(self, problems: Mapping[Name, str]) -> None:
        self._warn_of({name: why for name, why in problems.items() if why != "constant"})
        timeline = self._timeline
        is_dated = timeline.layout == "table" or (self.schema_ and self.schema_.time)
        if not is_dated and (missing := timeline.clock[0] - timeline.end[0]):
            last = "value is" if missing == 1 else f"{missing} values are"
            warn(f"The last {last} missing, so the forecast starts after the last known one.")

    def _fitted_timeline(self) -> Timeline:
        self._require_fitted()
        return self._timeline

    def _place_of(self, series: Name | None) -> int:
        names = self._fitted_timeline().names
        if series is not None and series not in names:
            raise ValueError(f"there is no series {series!r}, only {quoted_list(names)}")
        return 0 if series is None else names.index(series)

    def _reading(self, given: Params) -> Reading:
        if wrong := given.keys() - set(READING):
            raise TypeError(f"{quoted_list(sorted(wrong))} is not among {', '.join(READING)}")
        reading = Reading(**{name: getattr(self, name) for name in READING} | dict(given))
        if reading.max_gap is not None and reading.max_gap != 0:
            check_count("max_gap", reading.max_gap)
        return reading

    def _schema_after(self, panel: Panel) -> Schema:
        known, found = self.schema_, panel.schema
        assert known is not None
        if known.file is not None and found.file is not None:
            is_fewer = set(found.targets) < set(known.targets)
            return replace(found, targets=known.targets) if is_fewer else found
        is_wide = self._timeline.layout == "table" and not known.id and not found.id
        targets = list(dict.fromkeys(known.targets + found.targets)) if is_wide else known.targets
        date_format = found.date_format or known.date_format
        return replace(known, targets=targets, missing=found.missing, date_format=date_format)

    def _export_timeline(self) -> tuple[Header, Arrays]:
        timeline, params = self._fitted_timeline(), portable(self._parameters())
        if isinstance(self.freq, pd.offsets.BaseOffset):
            params["freq"] = offset_record(self.freq)
        header = {
            "params": params,
            "schema": self.schema_ and self.schema_.record(),
            "layout": timeline.layout,
            "calendar": timeline.calendar.record(),
            "other_columns": timeline.other_columns,
            "names": timeline.names,
        }
        strays = {} if timeline.strays is None else {"strays": timeline.strays}
        return header, {"end": timeline.end, "clock": timeline.clock} | strays

    def _restore_timeline(self, header: Header, arrays: Arrays) -> None:
        self.freq = offset_from(self.freq) if isinstance(self.freq, dict) else self.freq
        calendar, others = Calendar.from_record(header["calendar"]), header["other_columns"]
        require(len(header["names"]) == len(arrays["length"]), "the number of names")
        self.schema_: Schema | None = header["schema"] and Schema.from_record(header["schema"])
        places = arrays["end"], arrays["clock"], arrays.get("strays")
        self._timeline = Timeline(header["layout"], calendar, others, header["names"], *places)

    def _labelled(self, **columns: Floats) -> Any:
        """Each column is (series, horizon)."""
        timeline, horizon = self._timeline, next(iter(columns.values())).shape[1]
        flat = {name: values.ravel() for name, values in columns.items()}
        if timeline.layout == "array" and len(flat) == 1:
            return next(iter(flat.values())).copy()
        times = timeline.next_times(horizon)
        if timeline.layout == "table":
            names = pd.Index(timeline.names).repeat(horizon)
            return pd.DataFrame({"unique_id": names, "ds": times} | flat)
        if len(flat) > 1:
            return pd.DataFrame(flat, times)
        return pd.Series(*flat.values(), times, name=next(iter(flat)), copy=True)

    def _past_table(self, series: int, y: Floats, forecasts: Floats, half: Floats) -> pd.DataFrame:
        """For the series' last values."""
        columns = {
            "y": y,
            "forecast": forecasts,
            "lower": forecasts - half,
            "upper": forecasts + half,
        }
        end = self._timeline.end[series]
        table = pd.DataFrame(columns, self._timeline.calendar.times(np.arange(end - len(y), end)))
        table.attrs["series"] = self._timeline.names[series]
        return table

    def _per_series(self, values: Any) -> Any:
        return values if self._timeline.layout == "table" else values[0]
