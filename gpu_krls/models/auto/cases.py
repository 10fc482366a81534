"""What is to be forecast, and the arrays that hold many such cases at once."""

from dataclasses import dataclass
from typing import Self

import numpy as np
from numpy.typing import NDArray

from gpu_krls.data.gaps import last_known
from gpu_krls.data.ragged import RaggedArray
from gpu_krls.engines.interface import Floats, Integers
from gpu_krls.models.series.windows import Mask, shifted


@dataclass(frozen=True)
class Cases:
    """Series as they stood at an origin. Each field has an element per case."""

    series: Integers
    values: RaggedArray  # the target, then the inputs. The first and last targets are known.
    future: Floats  # (cases, horizon, inputs)
    ends: Integers  # the tick after the last value
    groups: Integers  # The cases of a group share a model.

    def __len__(self) -> int:
        return len(self.series)

    @property
    def lengths(self) -> Integers:
        return self.values.counts

    def take(self, indices: Integers | slice) -> Self:
        return type(self)(
            self.series[indices],
            self.values.take(indices),
            self.future[indices],
            self.ends[indices],
            self.groups[indices],
        )

    def list_targets(self) -> list[Floats]:
        return [rows[:, 0] for rows in self.values.to_list()]

    def rewind(self, steps: Integers, groups: Integers) -> Self:
        """Return the cases as they stood `steps` earlier, or more where that is in a gap."""
        last_rows = last_known(~np.isnan(self.values.rows[:, 0]))[self.values.ends - steps - 1]
        lengths = last_rows + 1 - self.values.starts
        # The first `horizon` rows after each cut, from the values and then from the future.
        removed = self.values.drop_first(lengths).take_columns(slice(1, None))
        horizon = self.future.shape[1]
        inputs = removed.take_first(horizon).append_rows(self._get_future_rows())
        future = inputs.take_first(horizon).align_right()
        ends = self.ends - removed.counts
        return type(self)(self.series, self.values.take_first(lengths), future, ends, groups)

    def read_targets(self, ticks: Integers, horizon: int) -> Floats:
        """Return (cases, horizon): the targets from `ticks` on. NaN if those are not kept."""
        back = (self.ends - ticks)[:, None]
        is_kept = (np.arange(horizon) < back) & (back <= self.lengths[:, None])
        rows = self.values.ends[:, None] - back + np.arange(horizon)
        return np.where(is_kept, self.values.rows[rows * is_kept, 0], np.nan)

    def align_inputs(self) -> Floats:
        """Return (cases, times, inputs), right-aligned and continued over the horizon."""
        return np.hstack([self.values.take_columns(slice(1, None)).align_right(), self.future])

    def _get_future_rows(self) -> RaggedArray:
        case_count, horizon, input_count = self.future.shape
        rows = self.future.reshape(case_count * horizon, input_count)
        return RaggedArray.from_counts(rows, np.full(case_count, horizon))


def space_evenly(starts: Integers, stops: Integers | int, count: int) -> Floats:
    """Return a row of `np.linspace` for each start, whose rounding is independent of other rows."""
    points: Floats = (
        np.arange(count, dtype=float) * ((stops - starts) / (count - 1))[:, None] + starts[:, None]
    )
    points[:, -1] = stops
    return points


def lagged(block: Floats, steps: int) -> Floats:
    """Column t holds column t − steps."""
    return shifted(block, steps, axis=1)


def count_true(mask: Mask) -> Integers:
    """Count along axis 1, which is kept. int32 sums are several times faster than int64 sums."""
    return np.add.reduce(mask, axis=1, dtype=np.int32, keepdims=True)


def row_means(block: Floats, weights: Floats | None = None) -> Floats:
    """Along the second axis, which stays, and without NaN. 0 if there is nothing else."""
    is_missing = np.isnan(block)
    if weights is not None:
        total = np.sum(weights * ~is_missing, axis=1, keepdims=True)
        return np.nansum(block * weights, axis=1, keepdims=True) / np.where(total > 0, total, 1)
    if not is_missing.any():
        return block.sum(axis=1, keepdims=True) / max(block.shape[1], 1)
    counts = block.shape[1] - count_true(is_missing)
    return np.where(is_missing, 0, block).sum(axis=1, keepdims=True) / np.maximum(counts, 1)


def row_quantiles(block: Floats, share: float, fewest_above: int = 0) -> Floats:
    """As a column, and without NaN. NumPy's own would loop over the rows."""
    return select_quantiles(np.sort(block, axis=1), share, fewest_above)


def select_quantiles(sorted_block: Floats, fraction: float, min_above: int) -> Floats:
    """Return `row_quantiles` of rows that are already sorted, with NaN last."""
    counts = count_true(~np.isnan(sorted_block))
    columns = np.minimum((fraction * counts).astype(int), counts - 1 - min_above)
    rows = np.arange(len(sorted_block))[:, None]
    return np.where(columns >= 0, sorted_block[rows, np.maximum(columns, 0)], 0)


def sum_windows(block: NDArray, start: int, stop: int) -> Floats:
    """Return in column t the sum of columns [t + start, t + stop), for start <= 0 <= stop."""
    time_count = block.shape[1]
    end = time_count - start + 1
    prefix_sums = np.empty((len(block), end + stop))
    prefix_sums[:, : 1 - start] = 0
    np.cumsum(block, axis=1, out=prefix_sums[:, 1 - start : end])
    prefix_sums[:, end:] = prefix_sums[:, end - 1, None]
    return prefix_sums[:, stop - start : -1] - prefix_sums[:, :time_count]


def window_means(block: Floats, start: int, stop: int) -> Floats:
    """Column t holds the mean of the known values in columns t + start up to t + stop."""
    is_missing = np.isnan(block)
    if is_missing.any():
        block = np.where(is_missing, 0, block)
    else:
        is_missing = is_missing[:1]  # All rows have the same counts.
    means = sum_windows(block, start, stop)
    with np.errstate(invalid="ignore"):  # An empty window is 0 / 0.
        means /= sum_windows(~is_missing, start, stop)
    return means
