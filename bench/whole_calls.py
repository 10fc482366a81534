"""Time the workloads: alone, on each device, and beside their peers."""

import time
from collections.abc import Callable, Iterator
from dataclasses import replace
from importlib.util import find_spec
from typing import Any

from bench.harness import Row, Run, race
from bench.workload_peers import PEERS
from bench.workloads import (
    GPU_ONLY,
    WORKLOADS,
    Workload,
    compute_rmse,
    create_grid_search,
    load_table,
)

_LONG_SECONDS = 1  # A call that takes longer is timed once.


def time_warm(run: Run, call: Callable[[], Any]) -> tuple[float, Any]:
    """Return the median seconds after a first call that is not timed, and that call's result."""
    start = time.perf_counter()
    result = call()
    repeats = 1 if time.perf_counter() - start > _LONG_SECONDS else run.repeats
    return race({"": call}, repeats)[""].seconds, result


def _create_workloads(run: Run, names: Any) -> Iterator[tuple[str, Workload]]:
    """Those whose data is there, and that suit the device."""
    for name in names:
        if run.device == "cuda" or name not in GPU_ONLY:
            try:
                yield name, WORKLOADS[name](run)
            except FileNotFoundError:
                continue


def workloads(run: Run) -> Iterator[Row]:
    for name, workload in _create_workloads(run, WORKLOADS):
        seconds, outcome = time_warm(run, workload)
        yield {"work": name, "seconds": seconds, "result": outcome.value}


def device_choice(run: Run) -> Iterator[Row]:
    """The CPU on all cores, and what device="auto" takes once the GPU has started."""
    cpu_run = replace(run, device="cpu")
    for name, workload in _create_workloads(cpu_run, WORKLOADS):
        start = time.perf_counter()
        expected = workload()
        cpu_seconds = time.perf_counter() - start
        if cpu_seconds < _LONG_SECONDS:  # Only then does a cold start count.
            cpu_seconds = race({"": workload}, 1)[""].seconds
        gpu_seconds, actual = time_warm(run, WORKLOADS[name](run))
        yield {
            "work": name,
            "CPU seconds": cpu_seconds,
            "GPU seconds": gpu_seconds,
            "auto takes": WORKLOADS[name](replace(run, device="auto"))().device,
            "GPU's result over CPU's": actual.value / expected.value,
        }


def workload_peers(run: Run) -> Iterator[Row]:
    installed = [name for name, peer in PEERS.items() if find_spec(peer.package)]
    for name, workload in _create_workloads(run, installed):
        seconds, outcome = time_warm(run, workload)
        peer_seconds, peer_rmse = time_warm(run, PEERS[name].create(run))
        if run.device == "cuda" and find_spec("torch"):
            import torch

            torch.cuda.empty_cache()
        yield {
            "work": name,
            "peer": PEERS[name].label,
            "seconds": seconds,
            "× the peer's speed": peer_seconds / seconds,
            "RMSE": outcome.value,
            "the peer's RMSE": peer_rmse,
        }


def verified_grid(run: Run) -> Iterator[Row]:
    """The grid on kin40k through the direct solver, to predictions, checked by the reference."""
    if run.data is None:
        return
    X, y, test_X, test_y = load_table(run, "kin40k")
    search = create_grid_search(run).set_params(estimator__solver="direct").fit(X, y)
    verification = search.verify()
    if not verification.agrees:
        raise AssertionError(f"the kin40k grid {verification}")
    yield {
        "work": "kin40k grid",
        "device": search.device_,
        "winner": str(search.best_params_),
        "test RMSE": compute_rmse(search.predict(test_X), test_y),
        "verification": str(verification),
    }
