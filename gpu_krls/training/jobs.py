"""Work for the runner. A job is a model that learns some rows, and is then tested on others.

Folds, candidates, series and a backtest's origins are all just more jobs. Those that share a model
are its stages: each learns the rows that the one before has learned, and more.
"""

from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import accumulate, pairwise
from typing import Any, Literal, NamedTuple, Self

import numpy as np
from numpy.typing import ArrayLike, NDArray

from gpu_krls.engines.arrays import stack_rows
from gpu_krls.engines.interface import Array, Floats, Integers, ModelSpecs
from gpu_krls.training.scaling import Scaling
from gpu_krls.training.settings import Settings, scaled_specs


def ranges(starts: Integers, counts: Integers) -> Integers:
    """All of each range, end to end."""
    return np.repeat(starts - counts.cumsum() + counts, counts) + np.arange(counts.sum())


class Data(NamedTuple):
    """A runner recognizes these arrays by identity, so they must not change once it has run."""

    X: Array  # X and Y are on the host or on a GPU. The other two are on the host.
    Y: Array
    rows: Integers  # every list of rows that a job uses, end to end. Positions are in this
    weights: Floats  # by position; none if all are 1

    def weights_at(self, start: int, stop: int) -> Floats:
        return self.weights[start:stop] if len(self.weights) else np.ones(stop - start)

    @property
    def table_bytes(self) -> int:
        """The size of X and Y."""
        return 8 * (self.X.size + self.Y.size)


def _join_data(parts: Sequence[Data]) -> tuple[Data, list[int]]:
    """Return the joined data, and the offset of each part's positions in it.

    Parts that have the same X and Y objects share rows, and identical parts share positions too.
    """
    keys = [tuple(map(id, part)) for part in parts]
    distinct_parts = dict(zip(keys, parts, strict=True))
    if len(distinct_parts) == 1:
        return parts[0], [0] * len(parts)
    tables = {key[:2]: part for key, part in distinct_parts.items()}
    row_offsets = _compute_offsets({key: len(part.X) for key, part in tables.items()})
    offsets = _compute_offsets({key: len(part.rows) for key, part in distinct_parts.items()})
    column_count = max(part.X.shape[1] for part in parts)
    is_weighted = any(len(part.weights) for part in parts)
    rows = [part.rows + row_offsets[key[:2]] for key, part in distinct_parts.items()]
    weights = [part.weights_at(0, len(part.rows) * is_weighted) for part in distinct_parts.values()]
    data = Data(
        stack_rows([part.X for part in tables.values()], column_count),
        stack_rows([part.Y for part in tables.values()], parts[0].Y.shape[1]),
        np.concatenate(rows),
        np.concatenate(weights),
    )
    return data, [offsets[key] for key in keys]


def _compute_offsets(lengths: dict[tuple[int, ...], int]) -> dict[tuple[int, ...], int]:
    return dict(zip(lengths, accumulate(lengths.values(), initial=0), strict=False))


@dataclass(frozen=True)
class Jobs:
    data: Data
    specs: ModelSpecs  # These three have a row per model,
    precision: NDArray[np.str_]
    start: Integers
    model: Integers  # and these five one per job.
    stop: Integers
    test_start: Integers
    test_stop: Integers
    is_online: NDArray[np.bool_]  # It tests rows that it learns, each just before it does.
    share: float = 0  # of all the work, for the progress

    @classmethod
    def staged(cls, data: Data, specs: ModelSpecs, start: Integers, *by_stage: ArrayLike) -> Self:
        """From `stop`, `test_start`, `test_stop` and `is_online`, each of (stages, models)."""
        per_job: Any = map(np.ravel, np.broadcast_arrays(np.arange(len(specs)), *by_stage))
        return cls(data, specs, np.full(len(specs), "mixed"), start, *per_job)

    @classmethod
    def join(cls, parts: Sequence[Self]) -> Self:
        """They must have the same number of outputs. X and Y that all share are not copied."""
        if len(parts) == 1:
            return parts[0]
        data, position_offsets = _join_data([part.data for part in parts])
        fields = []
        model_offset = 0
        for part, offset in zip(parts, position_offsets, strict=True):
            per_model = part.precision, part.start + offset
            positions = (values + offset for values in (part.stop, part.test_start, part.test_stop))
            fields.append((*per_model, part.model + model_offset, *positions, part.is_online))
            model_offset += len(part.specs)
        columns: Any = map(np.concatenate, zip(*fields, strict=True))
        joined = cls(data, ModelSpecs.join([part.specs for part in parts]), *columns)
        return replace(joined, share=sum(part.share for part in parts))

    @property
    def index_bytes(self) -> int:
        """The size of everything except X and Y."""
        return self.data.rows.nbytes + self.data.weights.nbytes + 64 * self.specs.center.size

    def of_models(self, models: Integers) -> Self:
        """They must be in rising order."""
        own = np.isin(self.model, models)
        per_job = (v[own] for v in (self.stop, self.test_start, self.test_stop, self.is_online))
        per_model = self.specs.take(models), self.precision[models], self.start[models]
        return type(self)(self.data, *per_model, np.searchsorted(models, self.model[own]), *per_job)  # type: ignore[arg-type]

    def test_rows(self, job: int) -> Integers:
        return self.data.rows[self.test_start[job] : self.test_stop[job]]


class Wanted(NamedTuple):
    """What jobs give, beside their errors.

    "evidence" gives `Engine.evidence` of the training rows, as two rows of predictions.
    "fed back" is for one test row, whose first input is the latest value of the series.
    """

    kind: Literal["errors", "predictions", "evidence", "fed back"] = "predictions"
    n_steps: int = 1  # that are fed back
    leaves_out: bool = False  # A test row that is also learned is predicted as if it were not.
    has_gaps: bool = False  # A target that is NaN is then neither learned nor scored.


def fed_back(predict: Callable[[Floats], Floats], X: Floats, n_steps: int) -> Floats:
    """(rows, steps): each prediction becomes the first input of the next."""
    found = []
    for _ in range(n_steps):
        found.append(predict(X))
        X = np.concatenate([found[-1], X[:, :-1]], axis=1)
    return np.hstack(found)


class Outcomes(NamedTuple):
    """All but the last have a row per job."""

    job: Integers
    squared: Floats  # mean errors, per output. NaN for a model that has failed
    absolute: Floats
    size: Integers
    status: Integers  # a position in STATUSES
    counts: Integers  # of its predictions
    predictions: Floats  # of one job after the other

    @classmethod
    def in_order(cls, parts: Sequence[Self]) -> Self:
        if len(parts) == 1 and (parts[0].job[1:] > parts[0].job[:-1]).all():
            return parts[0]
        *per_job, counts, predictions = map(np.concatenate, zip(*parts, strict=True))
        order, starts = np.argsort(per_job[0]), counts.cumsum() - counts
        predictions = predictions[ranges(starts[order], counts[order])]
        return cls._make([*(values[order] for values in per_job), counts[order], predictions])

    def cut(self, n_jobs: ArrayLike) -> Iterator[Self]:
        """Into parts of so many jobs."""
        edges = np.r_[0, np.cumsum(n_jobs)].tolist()
        places = np.r_[0, self.counts.cumsum()].tolist()
        for start, stop in pairwise(edges):
            own = self.predictions[places[start] : places[stop]]
            yield type(self)._make([*(values[start:stop] for values in self[:-1]), own])


class Fold(NamedTuple):
    """One split, for one family of candidates."""

    split: int
    train: Integers
    test: Integers
    scaling: Scaling
    weights: Floats | None = None  # of the training rows

    def continues(self, other: Self) -> bool:
        """Whether the other's training rows are its first."""
        count, ours, theirs = len(other.train), self.weights, other.weights
        has_rows = np.array_equal(self.train[:count], other.train)
        if ours is None or theirs is None:
            return has_rows and ours is theirs
        return has_rows and np.array_equal(ours[:count], theirs)


Family = tuple[Integers, int, list[Fold]]
"""Candidates that share their rows and scalings: their numbers, their inputs and their folds."""


def _chains(folds: Sequence[Fold]) -> Iterator[list[Fold]]:
    alike: dict[Hashable, list[list[Fold]]] = {}
    for fold in sorted(folds, key=lambda fold: len(fold.train)):
        chains = alike.setdefault((*(part.tobytes() for part in fold.scaling), fold.train[0]), [[]])
        if chains[-1] and not fold.continues(chains[-1][-1]):
            chains.append([])
        chains[-1].append(fold)
    for chains in alike.values():
        yield from chains


def fold_jobs(
    X: Array, Y: Array, settings: Sequence[Settings], families: Iterable[Family], online: bool
) -> tuple[Jobs, Integers, Integers]:
    """A job for each candidate and fold, and each job's candidate and split.

    With `online`, a fold's test rows must be the last of its training rows.
    """
    lists, n_positions = {(np.arange(len(X)).tobytes(), b""): 0}, len(X)

    def position(rows: Integers, weights: Floats | None = None) -> int:
        """Equal lists of rows are stored once, and a plain range is a part of the first."""
        nonlocal n_positions
        given = b"" if weights is None or (weights == 1).all() else weights.tobytes()
        if not given and rows[-1] - rows[0] == len(rows) - 1 and (rows[1:] > rows[:-1]).all():
            return rows[0]
        if (key := (rows.astype(np.int64, copy=False).tobytes(), given)) not in lists:
            lists[key], n_positions = n_positions, n_positions + len(rows)
        return lists[key]

    members, scalings, chains, stages = [], [], [], list[tuple[int, ...]]()
    for candidates, n_inputs, folds in families:
        for chain in _chains(folds):
            start = position(chain[-1].train, chain[-1].weights)
            chains.append((len(candidates), n_inputs, start, len(stages), len(chain)))
            members.append(candidates)
            scalings.append(chain[0].scaling)
            for split, train, test, *_ in chain:
                first = start + len(train) - len(test) if online else position(test)
                stages.append((start + len(train), first, first + len(test), split))

    each = np.repeat(np.arange(len(chains)), np.array(chains)[:, 0])
    _, inputs, starts, first_stages, n_stages = np.array(chains)[each].T
    used, chosen = np.unique(candidate := np.concatenate(members), return_inverse=True)
    settings = [settings[number] for number in used.tolist()]
    specs = scaled_specs(settings, chosen, Scaling.stack(scalings).take(each), inputs)
    index = np.frombuffer(b"".join(rows for rows, _ in lists), np.int64)
    weights = np.ones(len(index) * any(given for _, given in lists))
    for (_, given), start in lists.items():
        weights[start : start + len(given) // 8] = np.frombuffer(given)
    model = np.repeat(np.arange(len(specs)), n_stages)
    *places, split = np.array(stages)[ranges(first_stages, n_stages)].T
    precision = np.array([one["precision"] for one in settings])[chosen]
    per_job: Any = model, *places, np.full(len(model), online)
    jobs = Jobs(Data(X, Y, index, weights), specs, precision, starts, *per_job)
    return jobs, candidate[model], split
