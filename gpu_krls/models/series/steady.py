"""A Forecaster's store of series, in which the steady ones take a few more rows all in one step."""

from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from gpu_krls.data import gaps
from gpu_krls.data.ragged import RaggedArray
from gpu_krls.engines.interface import Floats, Integers
from gpu_krls.models.series.calibration import RECENT_CHANGES, find_outgrown, has_outgrown
from gpu_krls.models.series.store import N_APPENDED, N_EXTRA, N_VALUES, Histories, SeriesStore
from gpu_krls.models.series.windows import Difference, Mask, steps

REMEMBERED_FORECASTS = 200
ROWS_FOR_PAST = 800  # from which the forecasts before a calibration can be made again
ALL = slice(None)


class SteadyRows(NamedTuple):
    """For series that are differenced alike."""

    series: Any  # their positions, or ALL
    difference: Difference
    tails: Floats  # (series, rows, columns): the context, then the new rows
    n_new: int


class OnlineSeries(SeriesStore):
    """A series is steady if its calibration is settled and its latest rows have no gap. Rows and
    forecasts are then simply appended in its slots, and older ones dropped when it is next read.
    """

    EXTRA = "forecasts"
    FACTS = np.dtype(
        [
            ("settings", "i8"),  # a position in Streams.settings
            ("lags", "i8"),
            ("difference", "i8"),  # a position in `differences`
            ("settled", "?"),  # Until then it keeps all its rows, unless they are all alike.
            ("n_calibrated", "i8"),  # Its calibration has seen so many rows.
            ("change_limit", "f8"),  # Changes that stay above this call for a new calibration.
            ("has_changed", "?"),
            ("room", "i8"),  # for rows that are appended. 0 unless it is steady
        ]
    )

    def __init__(self, n_columns: int, horizon: int, most_lags: int, season: int | None) -> None:
        super().__init__(n_columns, horizon)
        self.horizon, self.n_forecasts = horizon, REMEMBERED_FORECASTS + horizon
        self.differences: list[Difference] = []
        self._most_lags, self._reach, self._is_watched = most_lags, gaps.reach(season), False

    def number_of(self, difference: Difference) -> int:
        if difference not in self.differences:
            self.differences = [*self.differences, difference]  # Copies may share the list.
        return self.differences.index(difference)

    def difference(self, series: int) -> Difference:
        return self.differences[self.facts["difference"].item(series)]

    def group_by_difference(self, series: Integers) -> Iterator[tuple[Difference, Integers]]:
        """Yield each difference in use, and the indices into `series` that have it."""
        for index, difference in enumerate(self.differences):
            members = (self.facts["difference"][series] == index).nonzero()[0]
            if len(members):
                yield difference, members

    def context(self, series: Any) -> Any:
        """The rows before a new one that the windows ending in it can reach."""
        spans = np.array(list(map(sum, self.differences)))
        return self.facts["lags"][series] + spans[self.facts["difference"][series]] + self.horizon

    def last_forecasts(self, series: Any) -> Floats:
        return self.extra.rows[(self.extra.start + self.counts[:, N_EXTRA])[series] - 1]

    def trim(self, histories: Histories, is_selected: Mask) -> Histories:
        extra = histories.extra.take_last(self.n_forecasts)
        return super().trim(histories._replace(extra=extra), is_selected)

    def count_dropped_rows(
        self, series: Integers, values: RaggedArray, lengths: Integers
    ) -> Integers:
        facts = self.facts[series]
        kept_counts = np.maximum(self.n_forecasts, self.context(series) + self._reach)
        kept_counts += ROWS_FOR_PAST * (lengths < facts["n_calibrated"] + self.n_forecasts)
        can_drop = (values.counts > kept_counts) & (facts["settled"] | ~facts["has_changed"])
        if not can_drop.any():
            return np.zeros(len(series), np.int64)
        values = values.take_first(values.counts * can_drop)
        # A series that has outgrown its calibration may yet start afresh from these rows.
        can_drop &= ~find_outgrown(values, facts["change_limit"], kept_counts)
        # A long gap must not push out the values that late rows and fillings join on to.
        targets = values.take_columns(slice(1)).pack()
        observed = (~np.isnan(targets.rows[:, 0])).nonzero()[0]
        first_kept = observed.searchsorted(targets.ends) - kept_counts
        can_drop &= first_kept >= observed.searchsorted(targets.starts)
        return (observed.take(first_kept, mode="clip") - targets.starts) * can_drop

    def put(self, histories: Histories) -> None:
        super().put(histories)
        facts = self.facts
        counts = self.counts
        series = histories.series
        facts["room"][series] = 0
        for number, difference in enumerate(self.differences):
            is_ready = facts["settled"] & facts["has_changed"] & (facts["difference"] == number)
            own = series[(is_ready & (counts[:, N_VALUES] >= self._tail(difference)))[series]]
            own = own[~np.isnan(self._tails(own, difference, 0)).any(axis=(1, 2))]
            room = self.values.size - counts[:, N_VALUES], self.extra.size - counts[:, N_EXTRA]
            facts["room"][own] = np.minimum(*room)[own]
        self._is_watched = bool(np.isfinite(facts["change_limit"]).any())

    def find_steady(self, series: Any, rows: Floats) -> list[SteadyRows]:
        """Those of the series that can take their rows, of (series, rows, columns), in this way."""
        n_new, found = rows.shape[1], []
        for number, difference in enumerate(self.differences):
            is_ready = self.facts["room"][series] - self.counts[series, N_APPENDED] >= n_new
            if len(self.differences) > 1:
                is_ready &= self.facts["difference"][series] == number
            own, own_rows = self._chosen(series, rows, is_ready)
            tails = self._tails(own, difference, n_new)
            tails[:, tails.shape[1] - n_new :] = own_rows
            if self._is_watched:
                limits = self.facts["change_limit"][own, None]
                own, tails = self._chosen(own, tails, ~has_outgrown(tails[..., 0], limits))
            if len(tails):
                found.append(SteadyRows(own, difference, tails, n_new))
        return found

    def append(self, steady: SteadyRows, forecasts: Floats) -> None:
        """With the forecasts made from each row, of (series, rows, horizon)."""
        series, _, tails, n_new = steady
        places = self.counts[series, :2, None] + steps(n_new)
        self.values.rows[self.values.start[series, None] + places[:, N_VALUES]] = tails[:, -n_new:]
        self.extra.rows[self.extra.start[series, None] + places[:, N_EXTRA]] = forecasts
        self.counts[series] += n_new

    def _tail(self, difference: Difference) -> int:
        """The rows before a new one that a steady step reads."""
        return max(self._most_lags + sum(difference) + self.horizon, RECENT_CHANGES)

    def _tails(self, series: Integers, difference: Difference, n_new: int) -> Floats:
        ends = self.values.start[series, None] + self.counts[series, N_VALUES, None]
        return self.values.rows.take(ends + steps(-self._tail(difference), n_new), 0)

    def _chosen(self, series: Any, values: Floats, mask: Any) -> tuple[Any, Floats]:
        if np.count_nonzero(mask) == len(mask):
            return series, values
        return np.arange(len(self))[series][mask], values[mask]
