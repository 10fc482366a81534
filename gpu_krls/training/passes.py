"""Jobs as passes. A pass is one trip through some rows, which serves all the jobs that it can.

It is tested at each stage of its model. Models that differ only in their penalty share a pass too,
which then climbs a ladder with a rung for each.
"""

from dataclasses import dataclass, fields, replace
from typing import Any, Self

import numpy as np
from numpy.typing import ArrayLike, NDArray

from gpu_krls.engines.arrays import take_rows
from gpu_krls.engines.cost import InputsOf, Workload, compute_evidence_cost, training_cost
from gpu_krls.engines.interface import Floats, Integers, ModelSpecs
from gpu_krls.training.jobs import Data, Jobs, Wanted

_SAMPLES_PER_ENTRY = 0.4  # what a rung costs, for each entry of the dictionary


def _members(group: Integers, rank: NDArray) -> tuple[Integers, NDArray[np.bool_]]:
    """A row per group: its members by rank, and then the last again. Also which are real."""
    if (group[1:] > group[:-1]).all():  # Every group has one member, as in each step of the tuner.
        return np.arange(len(group))[:, None], np.ones((len(group), 1), bool)
    order, counts = np.lexsort((rank, group)), np.bincount(group)[:, None]
    place = np.arange(counts.max())
    return order[counts.cumsum(axis=0) - counts + np.minimum(place, counts - 1)], place < counts


@dataclass(frozen=True)
class Passes:
    """A row per pass."""

    specs: ModelSpecs
    precision: NDArray[np.str_]
    start: Integers
    stop: Integers  # These four have a column per stage.
    test_start: Integers
    test_stop: Integers
    is_online: NDArray[np.bool_]
    penalty: Floats  # a column per rung
    job: Integers  # (passes, stages, rungs); −1 beyond a pass's last

    @classmethod
    def of(cls, jobs: Jobs) -> Self:
        job, is_real = _members(jobs.model, jobs.stop)
        tests = (v[job] * is_real for v in (jobs.test_start, jobs.test_stop, jobs.is_online))
        specs, cells = jobs.specs, np.where(is_real, job, -1)[:, :, None]
        per_stage: Any = jobs.stop[job], *tests
        passes = cls(specs, jobs.precision, jobs.start, *per_stage, specs.penalty[:, None], cells)  # type: ignore[call-arg]
        is_flat = jobs.is_online.any() or (specs.penalty == specs.penalty[0]).all()
        return passes if is_flat else passes._laddered()

    def __len__(self) -> int:
        return len(self.start)

    @property
    def n_rows(self) -> Integers:
        return self.stop[:, -1] - self.start

    def take(self, chosen: ArrayLike) -> Self:
        arrays = (getattr(self, field.name)[np.asarray(chosen)] for field in fields(self)[1:])
        return type(self)(self.specs.take(chosen), *arrays)

    def inputs_in(self, data: Data) -> InputsOf:
        return lambda index: take_rows(data.X, data.rows[self.start[index] : self.stop[index, -1]])

    def workload(self, data: Data, request: Wanted) -> Workload:
        n_scored = ((self.test_stop - self.test_start) * (self.job >= 0).sum(axis=2)).sum(axis=1)
        if request.kind == "evidence":
            work = compute_evidence_cost(self.specs, self.n_rows)
        else:
            work = training_cost(self.specs, self.n_rows, self.inputs_in(data), n_scored)
        return replace(work, held_bytes=work.held_bytes / len(self))  # They can run in waves.

    def _laddered(self) -> Self:
        specs, is_tested = self.specs, self.job[:, :, 0] >= 0
        # A ladder is climbed at every stage, so with many stages a pass of its own costs less.
        largest = np.minimum(specs.max_dictionary[:, None], self.stop - self.start[:, None])
        pays = _SAMPLES_PER_ENTRY * (largest * is_tested).sum(axis=1) < self.n_rows
        pays &= specs.trait("takes_blocks")
        alike = np.column_stack(
            [
                *(values for name, values in vars(specs).items() if name != "penalty"),
                np.unique(self.precision, return_inverse=True)[1],
                *(self.start, self.stop, self.test_start, self.test_stop, is_tested),
                np.where(pays, -1, np.arange(len(self))),
            ]
        )
        ladders: dict[bytes, int] = {}
        ladder = np.array([ladders.setdefault(row.tobytes(), len(ladders)) for row in alike])
        rungs, is_real = _members(ladder, specs.penalty)
        job = np.where(is_real[:, None], self.job[rungs, :, 0].swapaxes(1, 2), -1)
        return replace(self.take(rungs[:, 0]), penalty=specs.penalty[rungs], job=job)
