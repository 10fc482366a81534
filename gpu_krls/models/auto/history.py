"""What an AutoForecaster keeps of its series: their latest values, and inputs given in advance."""

from typing import Self

import numpy as np

from gpu_krls.data.ragged import RaggedArray
from gpu_krls.data.timeline import Arrivals, Timeline
from gpu_krls.data.times import describe
from gpu_krls.engines.interface import Integers
from gpu_krls.models.auto.cases import Cases
from gpu_krls.models.series.store import N_VALUES, SeriesStore, extend_histories
from gpu_krls.text import quoted_list


def _overlay(old: RaggedArray, new: RaggedArray) -> RaggedArray:
    """Return the new values, and the old ones where the new are NaN or have ended."""
    result = RaggedArray.allocate(np.maximum(old.counts, new.counts), old.rows.shape[1])
    old_rows = result.rows.copy()
    old.copy_to(old_rows, result.starts)
    new.copy_to(result.rows, result.starts)
    np.copyto(result.rows, old_rows, where=np.isnan(result.rows))
    return result


class AutoSeries(SeriesStore):
    """Each series' rows go from a known target to a known target. It is never changed in place."""

    EXTRA = "future"
    FACTS = np.dtype([("n_known", "i8")])  # how many of all its rows have had a target
    _n_kept = 0

    @property
    def started(self) -> Integers:
        """The positions of the series that have a value, which are the cases."""
        return np.flatnonzero(self.counts[:, N_VALUES])

    def advanced(self, arrivals: Arrivals, n_series: int, n_kept: int) -> Self:
        later = self.copy()
        later.facts = self.facts_for(n_series)
        later._n_kept = n_kept
        order = arrivals.series.argsort()
        old = self.select(arrivals.series[order])
        new_rows = arrivals.new.take(order)
        future = old.extra
        if future.rows.shape[1]:
            new_rows = new_rows.pack()
            new_inputs = new_rows.take_columns(slice(1, None))
            new_inputs.rows[:] = _overlay(future.take_first(new_rows.counts), new_inputs).rows
            future = future.drop_first(new_rows.counts)
            if arrivals.ahead is not None:
                future = _overlay(future, arrivals.ahead.take(order))
        histories = extend_histories(old._replace(extra=future), new_rows, arrivals.revised)
        observed_counts = histories.values.count_observed() - old.values.count_observed()
        later.facts["n_known"][histories.series] += observed_counts
        later.put(later.trim(histories, histories.values.counts > n_kept))
        return later

    def count_dropped_rows(
        self, series: Integers, values: RaggedArray, lengths: Integers
    ) -> Integers:
        first_kept = values.take_last(self._n_kept).starts
        # The kept rows start with an observed target.
        for index in np.isnan(values.rows[first_kept, 0]).nonzero()[0].tolist():
            first_kept[index] += np.isnan(values[index][-self._n_kept :, 0]).argmin()
        return first_kept - values.starts

    def cases(self, ends: Integers, horizon: int) -> Cases:
        series, values, inputs, _, _ = self.select(self.started)
        count = len(series)
        input_count = inputs.rows.shape[1]
        future = RaggedArray.allocate(np.full(count, horizon), input_count)
        if input_count:
            inputs.take_first(horizon).copy_to(future.rows, future.starts)
        future_rows = future.rows.reshape(count, horizon, input_count)
        return Cases(np.arange(count), values, future_rows, ends[series], np.zeros(count, np.int64))

    def require_inputs(self, timeline: Timeline, horizon: int) -> None:
        if not timeline.other_columns:
            return
        is_missing = np.isnan(self.cases(timeline.end, horizon).future)
        lacking = np.flatnonzero(is_missing.any(axis=(1, 2)))
        if not len(lacking):
            return
        series = self.started[lacking[0]]
        name = timeline.names[series]
        absent = is_missing[lacking[0]]
        inputs = [timeline.other_columns[column] for column in np.flatnonzero(absent.any(axis=0))]
        times = timeline.calendar.times(timeline.end[series] + np.flatnonzero(absent.any(axis=1)))
        span = describe(times) if len(times) <= 8 else [" to ".join(describe(times[[0, -1]]))]
        others = f" (and {len(lacking) - 1:,} more series)" if len(lacking) > 1 else ""
        raise ValueError(
            f"the forecast of {name!r}{others} needs {quoted_list(inputs)} for {', '.join(span)}. "
            "Give rows for those times with the inputs filled in and no target, or make the model "
            "without these columns."
        )
