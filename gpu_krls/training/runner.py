"""The one way in which jobs are run: in passes, shards and waves, on any devices."""

import heapq
import logging
import os
import weakref
from collections.abc import Callable, Iterable, Iterator
from contextlib import closing
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import Any, TypeVar

import numpy as np

from gpu_krls.engines.base import Engine
from gpu_krls.engines.choice import check_device, choose_device, create_engine
from gpu_krls.engines.cost import Workload, shares_of_work
from gpu_krls.engines.cpu.threads import thread_count
from gpu_krls.engines.interface import (
    Array,
    Floats,
    Integers,
    ModelSpecs,
    Precision,
    Samples,
    Solver,
)
from gpu_krls.training import workers
from gpu_krls.training.checkpoint import Checkpoint
from gpu_krls.training.context import DeviceContext
from gpu_krls.training.jobs import Jobs, Outcomes, Wanted
from gpu_krls.training.on_reference import run_on_reference
from gpu_krls.training.passes import Passes
from gpu_krls.training.setting_table import check_memory_limit
from gpu_krls.training.waves import run_passes

Key = TypeVar("Key")

BYTES_PER_BATCH = 2**28
_PASSES_TO_FILL_A_GPU = 128

_log = logging.getLogger("gpu_krls")


def device_list(device: object) -> list[str]:
    """The devices in a setting such as "cuda:0,cuda:1"."""
    parts = device.split(",") if isinstance(device, str) else [device]
    devices = [check_device(part.strip() if isinstance(part, str) else part) for part in parts]
    named = all(name.startswith("cuda:") for name in devices) and len(set(devices)) == len(devices)
    if len(devices) > 1 and not named:
        raise ValueError(
            f"several devices must be different GPUs, as in cuda:0,cuda:1, not {device!r}"
        )
    return devices


def deal(costs: Floats, n_shards: int) -> list[Integers]:
    """Each pass in turn, from the dearest, goes to the shard that has the least so far."""
    shards: list[list[int]] = [[] for _ in range(min(n_shards, len(costs)))]
    loads = [(0.0, shard) for shard in range(len(shards))]
    for number in np.argsort(-costs, kind="stable").tolist():
        load, shard = loads[0]
        heapq.heapreplace(loads, (load + costs[number], shard))
        shards[shard].append(number)
    return [np.sort(shard) for shard in shards]


@dataclass
class Runner:
    """For all the batches of one fit. "auto" takes a GPU once their sum would gain by it."""

    device: str = "auto"  # or several GPUs. With a client it is each worker's
    memory_limit: int | None = None
    client: Any = None
    checkpoint: str | os.PathLike[str] | None = None
    progress: Callable[[float], None] | None = None
    solver: Solver = "auto"

    def __post_init__(self) -> None:
        self.memory_limit = check_memory_limit(self.memory_limit)
        self._devices = device_list(self.device)
        if self.client is None:  # A GPU that is named and unusable is refused before any work.
            self._devices = [one if one == "auto" else choose_device(one) for one in self._devices]
        elif getattr(self.client, "status", None) != "running":
            raise ValueError(f"client must be a running Dask Client, not {self.client!r}")
        elif len(self._devices) > 1:
            raise ValueError("with a Dask client each worker has one GPU: use device='cuda'")
        self._context = DeviceContext()
        self.used: set[str] = set()  # the devices that did work
        self.latest = "cpu"  # the last of this machine that was chosen
        self._work, self._has_told = Workload(0, 0), False
        self._n_batches, self._done = 0, 0.0

    def uses_device(self, device: str | None) -> bool:
        """Whether all its work runs on this device of this machine."""
        return self.client is None and self._devices == [device]

    def engine(
        self, specs: ModelSpecs, precision: Precision, estimate: Callable[[], Workload]
    ) -> Engine:
        """Empty models that are to be kept, and to go on learning on this machine."""
        return create_engine(specs, self._choose(estimate)[0], precision, self.memory_limit)

    def load(
        self,
        engine: Engine,
        X: Array,
        Y: Array | None,
        index: Array | None = None,
        weights: Array | None = None,
    ) -> Samples:
        """As `Engine.load`, for an engine from `engine`. An array object that this runner has
        already loaded on that device is not uploaded again, so it must not have changed.
        """
        return self._context.load(engine, X, Y, index, weights)

    def map(
        self, parts: Iterable[tuple[Key, Jobs]], wanted: Wanted = Wanted(), n_bytes: int = 0
    ) -> Iterator[tuple[Key, Outcomes]]:
        """Run lists of jobs, of which about `n_bytes` are made and joined at a time."""
        sized_parts = _add_sizes(parts)
        while batch := list(_until_full(sized_parts, n_bytes or BYTES_PER_BATCH)):
            keys, lists = zip(*batch, strict=True)
            found = self.run(Jobs.join(lists), wanted).cut([len(jobs.model) for jobs in lists])
            del batch, lists  # before the next are made
            yield from zip(keys, found, strict=True)

    def run(self, jobs: Jobs, wanted: Wanted = Wanted()) -> Outcomes:
        passes, data, self._n_batches = Passes.of(jobs), jobs.data, self._n_batches + 1
        report = self.progress and partial(self.report, jobs.share / max(passes.n_rows.sum(), 1))
        parts, checkpoint = [], None
        if self.checkpoint is not None:
            host_jobs = self._download_jobs(jobs)
            checkpoint = Checkpoint(self.checkpoint, self._n_batches - 1, host_jobs, wanted)
            if parts := list(checkpoint.finished()):
                is_done = np.isin(passes.job[:, 0, 0], np.concatenate([one.job for one in parts]))
                if report:
                    report(int(passes.n_rows[is_done].sum()))
                passes = passes.take(np.flatnonzero(~is_done))
        if not len(passes):
            return Outcomes.in_order(parts)

        run_shards: Callable[..., workers.Finished]
        if self.client is None:
            devices = self._choose(partial(passes.workload, data, wanted))
            run_shards, n_shards = partial(workers.on_devices, devices), len(devices)
            if checkpoint is not None:  # Small shards lose less to a kill.
                least = 3 * thread_count() if devices == ["cpu"] else _PASSES_TO_FILL_A_GPU
                n_shards = max(n_shards, min(len(passes) // least, 100))
        else:
            run_shards = partial(workers.on_cluster, self.client, self._devices[0])
            n_shards = self._shards_for_cluster(len(passes))
        shards = [passes]
        if n_shards > 1:
            costs = shares_of_work(passes.specs, passes.n_rows, passes.inputs_in(data))
            shards = list(map(passes.take, deal(costs, n_shards)))
        work = partial(run_passes, wanted=wanted, limit=self.memory_limit, solver=self.solver)
        with closing(run_shards(self._context, work, data, shards, report)) as finished:
            for device, outcomes in finished:
                self.used.add(device)
                parts.append(outcomes)
                if checkpoint is not None:
                    checkpoint.add(outcomes)
        return parts[0] if len(parts) == 1 else Outcomes.in_order(parts)

    def report(self, share: float, count: int = 1) -> None:
        """So many such shares of all the work are done."""
        self._done += count * share
        if self.progress is not None:
            self.progress(min(float(self._done), 1.0))

    def _download_jobs(self, jobs: Jobs) -> Jobs:
        return replace(jobs, data=self._context.download_data(jobs.data))

    def _choose(self, estimate: Callable[[], Workload]) -> list[str]:
        def so_far() -> Workload:
            self._work = estimate().plus(self._work)
            return self._work

        def tell(*reason: Any) -> None:
            if not self._has_told:
                _log.info(*reason)
            self._has_told = True

        devices = self._devices
        if devices == ["auto"] and (devices := [choose_device("auto", so_far, tell)]) != ["cpu"]:
            self._devices = devices
            if self._has_told:
                _log.info("Device auto goes on on %s, as the work has grown.", devices[0])
        self.latest = devices[0]
        return devices

    def _shards_for_cluster(self, n_passes: int) -> int:
        threads = self.client.nthreads().values()
        # A worker's threads share its GPU, which takes little longer for many passes than for few.
        slots = max(1, len(threads) if self._cluster_has_gpus else sum(threads))
        least = _PASSES_TO_FILL_A_GPU if self._cluster_has_gpus else 4
        return slots * min(max(n_passes // (least * slots), 1), 8)

    @cached_property
    def _cluster_has_gpus(self) -> bool:
        return self.client.submit(workers.workers_device, self.device, pure=False).result() != "cpu"


class ReferenceRunner(Runner):
    """It runs jobs on the float64 reference."""

    def run(self, jobs: Jobs, wanted: Wanted = Wanted()) -> Outcomes:
        return run_on_reference(self._download_jobs(jobs), wanted)


def _add_sizes(parts: Iterable[tuple[Key, Jobs]]) -> Iterator[tuple[Key, Jobs, int]]:
    """Add each part's bytes. X and Y do not count if they are those of the previous part."""
    previous_table: list[weakref.ref] = []
    for key, jobs in parts:
        table = [weakref.ref(jobs.data.X), weakref.ref(jobs.data.Y)]
        is_shared = [id(array()) for array in table] == [id(array()) for array in previous_table]
        previous_table = table
        yield key, jobs, jobs.index_bytes + (0 if is_shared else jobs.data.table_bytes)
        del key, jobs  # before the next part is created


def _until_full(
    parts: Iterator[tuple[Key, Jobs, int]], max_bytes: int
) -> Iterator[tuple[Key, Jobs]]:
    for key, jobs, byte_count in parts:
        yield key, jobs
        max_bytes -= byte_count
        if max_bytes <= 0:
            return
