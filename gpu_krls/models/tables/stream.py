"""When a KRLS that is fed in parts calibrates, and which rows it keeps for that.

All of it goes by the rows' numbers, so how they are divided among calls makes no difference.
"""

from dataclasses import dataclass, field, replace
from functools import partial
from typing import NamedTuple, Self

import numpy as np
from numpy.typing import NDArray

from gpu_krls.data.outliers import FAR, FAR_INPUT, FEWEST_OTHERS, outside, usual_range
from gpu_krls.engines.arrays import take_rows
from gpu_krls.engines.interface import LIGHTEST_WEIGHT, Floats, Integers, ModelSpecs
from gpu_krls.models.engine_arrays import require
from gpu_krls.preprocessing.calibration import Calibrations, calibrate_segments
from gpu_krls.preprocessing.dataset import Dataset
from gpu_krls.preprocessing.encoding import Encoding
from gpu_krls.preprocessing.segments import Segments
from gpu_krls.storage.migrations import Arrays, Header
from gpu_krls.training.arrays import on_host
from gpu_krls.training.scaling import GOLDEN, SAMPLE_ROWS, STREAM_CALIBRATION, lasting_rows
from gpu_krls.training.settings import Settings

_LONGEST_LOOK = 10_000  # rows
_OUTWARDS = np.array([[-1], [1]])
_FOLLOW_UP_GROWTH = 1.2


def _no_rows() -> Integers:
    return np.empty(0, np.int64)


@dataclass(frozen=True)
class Stream:
    held: Dataset  # an even sample, the latest rows and the odd ones, all before their encoding
    encoding: Encoding
    numbers: Integers = field(default_factory=_no_rows)  # of the held rows, from 0
    n_rows: int = 0
    is_warming_up: bool = True  # Every call then calibrates again.
    n_calibrated: int = 0  # the rows so far, when it last started afresh
    n_strays: int = 0  # since then
    due: int = 0  # the count of rows at which it next asks whether to start afresh, or 0
    lightest: float = 0
    follow_up: int = 0  # the count of rows for a refit after one that strays have caused, or 0
    # Only an adaptive model has the rest. A column is an input or an output.
    usual: Floats = field(default_factory=partial(np.empty, (2, 0)))  # Other rows are strays.
    ends: Floats = field(default_factory=partial(np.empty, (2, 0)))  # of all values but the wild
    spans: Floats = field(default_factory=partial(np.empty, 0))  # of nine calibration rows in ten
    odd: Integers = field(default_factory=_no_rows)  # the rows with a wild value
    outliers: Integers = field(default_factory=_no_rows)  # those with a target that is left out
    profile: Floats = field(default_factory=partial(np.empty, 0))  # of its errors, if it has one
    needs_profile: bool = False  # It has been fitted, and has learned nothing since.

    def export_state(self) -> tuple[Header, Arrays]:
        header = dict(vars(self))
        held = header.pop("held")
        arrays = {"held_X": held.X, "held_Y": held.Y, "held_weights": held.weights}
        arrays |= header.pop("encoding").export_arrays()
        for name in [name for name, value in header.items() if isinstance(value, np.ndarray)]:
            arrays[f"stream_{name}"] = header.pop(name)
        return header, arrays

    @classmethod
    def from_state(
        cls, header: Header, arrays: Arrays, specs: ModelSpecs, categories: tuple[int, ...]
    ) -> Self:
        held = Dataset(arrays["held_X"], arrays["held_Y"], arrays["held_weights"], categories)
        encoding = Encoding.from_arrays(arrays)
        own = {n.removeprefix("stream_"): a for n, a in arrays.items() if n.startswith("stream_")}
        stream = cls(held, encoding, **header, **own)  # type: ignore[arg-type]
        count = len(stream.numbers)
        shapes = (count, encoding.feature.max() + 1), (count, specs.n_outputs), (count,)
        require((held.X.shape, held.Y.shape, held.weights.shape) == shapes, "the held rows' shape")
        require(
            encoding.encode(np.full((1, shapes[0][1]), np.nan)).size == specs.n_columns,
            "the encoding",
        )
        return stream

    @property
    def encoded(self) -> Dataset:
        """The held rows, as the engine takes them."""
        return self.encoding.encode_dataset(self.held)

    def is_routine(self, columns: Floats, n_before: int) -> bool:
        """Whether rows of weight 1, after as many others like them, are simply to be learned."""
        if self.is_warming_up or self.lightest >= 1:
            return False
        if self.due and self.n_rows + n_before + len(columns) >= self.due:
            return False
        return not (self.usual.size and np.count_nonzero(outside(columns, self.usual)))

    def usual_rows(self, most: int) -> Dataset:
        """Evenly from the whole stream."""
        rows = self.encoded.take(self._is_sampled(self.numbers, most))
        is_usual = ~outside(rows.labelled_rows(), self.usual).any(axis=1)
        return rows.take(is_usual & (rows.weights > self.lightest))

    def sample_learned_rows(self, max_count: int) -> Dataset:
        """Return rows that have been learned as they are, evenly from the whole stream."""
        is_learned = (self.held.weights > self.lightest) & ~np.isin(self.numbers, self.odd)
        return self.encoded.take(is_learned & self._is_sampled(self.numbers, max_count))

    def _holding(self, data: Dataset) -> Self:
        """With these further rows, of which it retains those that it may yet need."""
        n_rows = self.n_rows + len(data)
        numbers = np.r_[self.numbers, self.n_rows : n_rows]
        return replace(self, n_rows=n_rows)._retain(self.held.followed_by(data), numbers)

    def _retain(self, data: Dataset, numbers: Integers) -> Self:
        is_retained = np.full(len(numbers), self.is_warming_up)
        if self.usual.size and not self.is_warming_up:
            is_retained = self._is_sampled(numbers) | self._is_late(numbers)
            is_retained |= np.isin(numbers, self.odd)
        return replace(self, held=data.take(is_retained), numbers=numbers[is_retained])

    def _is_sampled(self, numbers: Integers, most: int = SAMPLE_ROWS) -> NDArray[np.bool_]:
        turns = numbers * GOLDEN
        return (turns - np.floor(turns)) * self.n_rows < most

    def _is_late(self, numbers: Integers) -> NDArray[np.bool_]:
        return numbers >= self.n_rows - lasting_rows(self.n_rows)


class Start(NamedTuple):
    """The rows on which a model is fitted anew."""

    data: Dataset
    numbers: Integers
    calibrations: Calibrations
    stream: Stream  # after those rows


@dataclass(frozen=True)
class UpdatePlan:
    """What one call has the model do, in this order."""

    stream: Stream  # afterwards
    start: Start | None = None
    weights: Floats = field(default_factory=partial(np.empty, 0))  # of the call's last rows
    # Rows that had the weight 0 there: as they came, and with NaN for their wild values.
    odd: tuple[tuple[Dataset, Dataset], ...] = ()


def create_stream(
    data: Dataset, calibrations: Calibrations, segment: int, settings: Settings
) -> Stream:
    """Return the stream of a model whose first rows, `data`, are this segment's training rows."""
    is_warming_up = _is_warming_up(len(data), _count_warm_up_rows(data, settings), settings)
    stream = Stream(data, calibrations.encoding, np.arange(len(data)), len(data), is_warming_up)
    return _restart_stream(stream, calibrations, segment, settings)


def _count_warm_up_rows(data: Dataset, settings: Settings) -> int:
    if settings["adaptive"] and settings["calibration"] is None:
        return 1 + int(np.argmax(data.weights > 0))  # Its own schedule takes over at once.
    return settings["calibration"] or STREAM_CALIBRATION


def _is_warming_up(row_count: int, warm_up_count: int, settings: Settings) -> bool:
    depends_on_rows = settings["adaptive"] or settings["scale"] or settings["in_radii"]
    return row_count < warm_up_count and depends_on_rows


def plan_update(stream: Stream | None, data: Dataset, settings: Settings) -> UpdatePlan:
    """For the stream's next rows, or its first."""
    stream = stream or Stream(data.take(_no_rows()), None)  # type: ignore[arg-type]
    plan, position = UpdatePlan(stream), 0
    if stream.is_warming_up:
        warm_up_count = _count_warm_up_rows(data, settings)
        position = min(max(warm_up_count - stream.n_rows, 0), len(data))
        stream = stream._holding(data.take(slice(position)))
        is_warming_up = _is_warming_up(stream.n_rows, warm_up_count, settings)
        plan = fresh_start(replace(stream, is_warming_up=is_warming_up), settings)

    while position < len(data):
        before = plan.stream
        count = min(before.due - before.n_rows, _LONGEST_LOOK) if before.due else _LONGEST_LOOK
        plan = _watched(plan, data.take(slice(position, position + count)), settings)
        position += (stream := plan.stream).n_rows - before.n_rows
        if stream.n_rows == stream.due and _needs_fresh_start(stream):
            plan = fresh_start(stream, settings)
        elif stream.n_rows == stream.due:
            plan = replace(plan, stream=replace(stream, due=_next_review(stream)))
    return plan


def fresh_start(stream: Stream, settings: Settings) -> UpdatePlan:
    data = stream.held
    calibrations = calibrate_segments(data, Segments.from_lists([np.arange(len(data))]), [settings])
    restarted = _restart_stream(stream, calibrations, 0, settings)
    return UpdatePlan(restarted, Start(data, stream.numbers, calibrations, restarted))


def _restart_stream(
    stream: Stream, calibrations: Calibrations, segment: int, settings: Settings
) -> Stream:
    """For a stream whose held rows are this segment's training rows."""
    data = stream.held
    numbers = stream.numbers
    far = calibrations.outliers.rows.get_slice(segment)
    odd = numbers[calibrations.outliers.ranks[far]]
    earlier_outliers = stream.outliers[~np.isin(stream.outliers, numbers)]
    has_far_target = calibrations.outliers.has_far_target[far].any(axis=1)
    stream = replace(
        stream,
        encoding=calibrations.encoding.take(np.array([segment])),
        odd=odd,
        outliers=np.union1d(earlier_outliers, odd[has_far_target]),
        n_strays=0,
        # The first strays are too few to decide the settings for a new range.
        follow_up=int(_FOLLOW_UP_GROWTH * stream.n_rows) * (stream.n_strays > 0),
        n_calibrated=min(stream.n_rows, settings["calibration"] or stream.n_rows),
        lightest=LIGHTEST_WEIGHT * data.weights[: settings["calibration"]].max(),
    )
    if settings["adaptive"]:
        inputs = slice(len(stream.encoding.feature))
        input_ends = calibrations.input_ends[:, segment, inputs]
        ends = np.hstack([input_ends, calibrations.target_ends[:, segment]])
        sample = calibrations.rows.get_rows(segment)
        sample = sample[:: len(sample) // SAMPLE_ROWS + 1]
        tables = (
            take_rows(calibrations.X, sample)[:, inputs],
            calibrations.get_targets(segment)[sample],
        )
        spans = np.ptp(np.hstack([on_host(np.quantile(t, [0.05, 0.95], 0)) for t in tables]), 0)
        due = _next_review(stream) if settings["calibration"] is None else 0
        stream = replace(stream, usual=_widened(ends, 0.5), ends=ends, spans=spans, due=due)
        stream = replace(stream, needs_profile=True)
    return stream._retain(data, numbers)


def _widened(ends: Floats, factor: Floats | float) -> Floats:
    return ends + _OUTWARDS * factor * (ends[1] - ends[0])


def _next_start(stream: Stream) -> float:
    """More rows choose better settings, for as long as all of them are held."""
    if (count := stream.n_calibrated) < STREAM_CALIBRATION:
        return min(count + 1 + count // 4, STREAM_CALIBRATION)
    next_count = stream.follow_up or 2 * count
    return next_count if next_count <= SAMPLE_ROWS else np.inf


def _next_review(stream: Stream) -> int:
    return int(min(stream.n_rows + 1 + lasting_rows(stream.n_rows) // 4, _next_start(stream)))


def _needs_fresh_start(stream: Stream) -> bool:
    """If no row is lost by it, or if the stream has taken on another scale for good."""
    if stream.n_rows <= SAMPLE_ROWS:
        return stream.n_strays > 0 or stream.n_rows >= _next_start(stream)
    if not stream.n_strays:
        return False
    columns = stream.encoded.labelled_rows()
    for rows in stream._is_sampled, stream._is_late:
        # By the usual step between deciles, which a second cluster of rows hardly widens.
        deciles = np.quantile(columns[rows(stream.numbers)], np.arange(1, 10) / 10, axis=0)
        is_wider = 3 * np.median(np.diff(deciles, axis=0), axis=0) > stream.spans
        if (is_wider & outside(stream.ends, stream.usual).any(axis=0)).any():
            return True
    return False


def _watched(plan: UpdatePlan, data: Dataset, settings: Settings) -> UpdatePlan:
    """With these rows, up to the first that may have a wild value."""
    stream, weights = plan.stream, data.weights * (data.weights > plan.stream.lightest)
    if not stream.usual.size:
        return replace(plan, stream=stream._holding(data), weights=np.r_[plan.weights, weights])
    columns = stream.encoding.encode_dataset(data).labelled_rows()
    columns = np.where(weights[:, None] > 0, columns, stream.ends[0])
    far = np.repeat([FAR_INPUT, FAR], [len(stream.encoding.feature), data.Y.shape[1]]).astype(float)
    is_far = outside(columns, _widened(stream.ends, far)).any(axis=1) & settings["drop_outliers"]
    count = int(is_far.argmax()) if is_far.any() else len(data)
    ends = np.vstack([stream.ends, columns[:count]])
    stream = replace(stream, ends=np.array([ends.min(axis=0), ends.max(axis=0)]))
    is_new = stream.encoding.needs_new_inputs(data.X, np.zeros(len(data), np.int64))
    is_stray = outside(columns, stream.usual).any(axis=1) | is_new
    n_strays = stream.n_strays + int(is_stray[:count].sum())
    stream, weights = replace(stream, n_strays=n_strays), np.r_[plan.weights, weights[:count]]
    plan = replace(plan, stream=stream._holding(data.take(slice(count))), weights=weights)
    return _judged(plan, data.take([count]), far) if is_far.any() else plan


def _judged(plan: UpdatePlan, row: Dataset, far: Floats) -> UpdatePlan:
    """With a far row, by a table's rule. It may show that earlier odd rows were real."""
    stream = plan.stream
    numbers = np.r_[stream.odd, stream.n_rows]
    rows = stream.held.take(np.isin(stream.numbers, stream.odd)).followed_by(row)
    rows = stream.encoding.encode_dataset(rows)
    others = stream.ends.repeat(min(stream.n_rows, FEWEST_OTHERS) // 2 or 1, axis=0)
    ends = usual_range(np.vstack([others, rows.labelled_rows()]), far)
    is_wild = outside(rows.labelled_rows(), ends)
    is_odd, is_outlier = (is_wild[:, first:].sum(axis=1) > 0 for first in (0, rows.X.shape[1]))
    is_due = np.isin(numbers, stream.outliers) & ~is_outlier
    is_due[-1] = is_odd[-1]
    outliers = np.union1d(np.setdiff1d(stream.outliers, numbers), numbers[is_outlier])
    n_strays = stream.n_strays + (not is_odd[-1])
    stream = replace(stream, ends=ends, odd=numbers[is_odd], outliers=outliers, n_strays=n_strays)
    pairs = ((rows.take(is_due), rows.without(is_wild).take(is_due)),) if is_due.any() else ()
    weights = np.r_[plan.weights, row.weights * ~is_odd[-1]]
    return UpdatePlan(stream._holding(row), plan.start, weights, plan.odd + pairs)
