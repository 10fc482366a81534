"""Where shards of passes run: on several GPUs of this host, or on a Dask cluster.

Each function yields the shards' outcomes as they finish. Closing it stops the rest.
"""

import math
import queue
import threading
from collections.abc import Callable, Generator, Sequence
from concurrent.futures import ThreadPoolExecutor, as_completed
from typing import Any

from gpu_krls.engines.base import ProgressCallback
from gpu_krls.engines.choice import choose_device
from gpu_krls.engines.cost import Workload
from gpu_krls.engines.interface import Array
from gpu_krls.training.context import DeviceContext
from gpu_krls.training.jobs import Data, Outcomes
from gpu_krls.training.passes import Passes

Work = Callable[..., Outcomes]
"""`run_passes`, with what is wanted and the memory limit given."""
Finished = Generator[tuple[str, Outcomes], None, None]
"""With the device of each."""


class _WorkerState(threading.local):
    """A Dask worker's thread keeps its uploads for as long as the worker keeps the arrays."""

    def __init__(self) -> None:
        self.context = DeviceContext()


_worker_state = _WorkerState()


def on_devices(
    devices: Sequence[str],
    context: DeviceContext,
    work: Work,
    data: Data,
    shards: Sequence[Passes],
    progress: ProgressCallback | None,
) -> Finished:
    if len(devices) == 1:
        for shard in shards:
            yield devices[0], work(data, shard, devices[0], context, progress=progress)
        return
    unclaimed: queue.SimpleQueue[str] = queue.SimpleQueue()
    for device in devices:
        unclaimed.put(device)
    stopping, lock = threading.Event(), threading.Lock()

    def report(n_rows: int) -> None:
        if stopping.is_set():
            raise InterruptedError
        if progress:
            with lock:
                progress(n_rows)

    def run(shard: Passes) -> tuple[str, Outcomes]:
        device = unclaimed.get()
        try:
            return device, work(data, shard, device, context, progress=report)
        finally:
            unclaimed.put(device)

    pool = ThreadPoolExecutor(len(devices))
    try:
        for future in as_completed([pool.submit(run, shard) for shard in shards]):
            yield future.result()
    finally:
        stopping.set()
        pool.shutdown(cancel_futures=True)


def workers_device(device: str) -> str:
    # A worker that has a GPU was given it to use, however small its shard.
    return choose_device(device, lambda: Workload(cpu_seconds=math.inf, gpu_seconds=0))


def _run_on_worker(work: Work, device: str, passes: Passes, *arrays: Array) -> tuple[str, Outcomes]:
    device = workers_device(device)
    outcomes = work(Data(*arrays), passes, device, _worker_state.context)
    return f"dask ({device.partition(':')[0]})", outcomes


def on_cluster(
    client: Any,
    device: str,
    context: DeviceContext,
    work: Work,
    data: Data,
    shards: Sequence[Passes],
    progress: ProgressCallback | None,
) -> Finished:
    import dask.distributed

    arrays = context.submit_data(client, data)
    futures = {
        client.submit(_run_on_worker, work, device, shard, *arrays, pure=False): shard
        for shard in shards
    }
    try:
        for future in dask.distributed.as_completed(futures, loop=client.loop):
            finished = future.result()
            if progress:
                progress(int(futures[future].n_rows.sum()))
            yield finished
    finally:
        client.cancel(list(futures))
