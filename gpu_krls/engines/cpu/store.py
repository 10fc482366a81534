"""The models' memory on the host, and the memory that threads work in."""

import contextlib
import functools
import mmap
import threading
from collections.abc import Callable
from pathlib import Path
from typing import Self

import numpy as np
from numpy.typing import NDArray

from gpu_krls.engines.base import Engine
from gpu_krls.engines.cpu import loops
from gpu_krls.engines.cpu.scratch import scratch_bytes
from gpu_krls.engines.cpu.simd import VECTOR_BYTES
from gpu_krls.engines.interface import Array, Integers, ModelSpecs, Precision
from gpu_krls.engines.table import ALIGNMENT, Records, float_types

_FEW_MODELS, _MANY_MODELS = 4, 512
_LEAST_MAPPED_BYTES = 2**20
_MOST_IDLE_SCRATCH = 2**24
_BYTES_TOO_FEW_TO_COUNT = 2**28  # To ask the system would slow a short call.

NO_SCRATCH = np.zeros(0, np.uint8)


def aligned(n_bytes: int, allocate: Callable[..., NDArray] = np.zeros) -> NDArray[np.uint8]:
    memory = allocate(n_bytes + ALIGNMENT, np.uint8)
    start = -memory.ctypes.data % ALIGNMENT
    return memory[start : start + n_bytes]


@functools.cache
def scalars(precision: Precision, promoted: bool) -> tuple[np.floating, ...]:
    """`real` and `gain`, by whose types compiled code is chosen."""
    return tuple(kind(0) for kind in float_types(precision, promoted))


class _PerThread(threading.local):
    scratch = NO_SCRATCH


_kept = _PerThread()


class CpuStore(Engine):
    ROW_STEPS = VECTOR_BYTES // 4, VECTOR_BYTES // 8

    device = "cpu"

    def to_host(self, array: Array) -> NDArray:
        return array

    def _refresh(self) -> None:
        """Compiled code writes to the host's table itself."""

    def _wait(self) -> None:
        """Compiled code returns when it is done."""

    def _empty_like(self, specs: ModelSpecs) -> Self:
        return type(self)(specs, self.precision, self.memory_limit)

    @property
    def _has_ample_room(self) -> bool:
        """With few models time counts for more than spare room, and with many the reverse."""
        return len(self.table) <= _FEW_MODELS and self.memory_limit is None

    def _next_capacity(self, records: Records) -> NDArray[np.integer]:
        # A move costs more than a small model's block.
        capacity = records["capacity"]
        if len(self.table) > _MANY_MODELS:
            return np.maximum(capacity + np.maximum(capacity // 10, 16), 48)
        step = np.maximum(capacity // 12, 48)
        if not self._has_ample_room:
            return np.maximum(capacity + step, 80)
        admits_nearly_all = records["size"] > 0.95 * records["samples_seen"]
        return np.maximum(capacity + np.where(admits_nearly_all, capacity, step), 272)

    def _lately_usable(self) -> float:
        return _BYTES_TOO_FEW_TO_COUNT / 2

    def _free_bytes(self, wanted: float) -> float:
        if wanted < _BYTES_TOO_FEW_TO_COUNT:
            return _BYTES_TOO_FEW_TO_COUNT
        import psutil

        free, process = psutil.virtual_memory().available, psutil.Process()
        # A container's limit, if there is one, is lower than the machine's memory.
        with contextlib.suppress(OSError, ValueError):
            limit = int(Path("/sys/fs/cgroup/memory.max").read_text())
            free = min(free, limit - process.memory_info().rss)
        if hasattr(process, "rlimit") and (limit := process.rlimit(psutil.RLIMIT_AS)[0]) >= 0:
            free = min(free, limit - process.memory_info().vms)  # as `ulimit -v` sets it
        return free

    def _allocate(self, n_bytes: int) -> NDArray[np.uint8]:
        if n_bytes < _LEAST_MAPPED_BYTES:
            return aligned(n_bytes)
        # Unlike NumPy's, these pages take no room until they are touched, and go back when freed.
        try:
            pages = mmap.mmap(-1, n_bytes, access=mmap.ACCESS_COPY)
        except OSError as error:
            raise MemoryError(error.strerror) from error
        if self._has_ample_room:
            # Large pages fill several times faster, but also cover the rows that are not in use.
            with contextlib.suppress(AttributeError, OSError):
                pages.madvise(mmap.MADV_HUGEPAGE)
        return np.frombuffer(pages, np.uint8)

    def _allocate_copy(self, image: NDArray[np.uint8]) -> NDArray[np.uint8]:
        memory = aligned(len(image), np.empty)
        memory[:] = image
        return memory

    def _address(self, memory: Array) -> int:
        return memory.ctypes.data

    def _copy_models(self, models: Integers, old: Records, new: Records) -> None:
        for was, becomes in (False, False), (False, True), (True, True):
            chosen = (old["promoted"] == was) & (new["promoted"] == becomes) & (old["size"] > 0)
            if chosen.any():
                types = *scalars(self.precision, was), scalars(self.precision, becomes)[1]
                loops.copy_models(old[chosen], new[chosen], self.specs.n_outputs, *types)

    def _scratch(self, n_threads: int = 1) -> NDArray[np.uint8]:
        """This thread's. It is kept, since fresh pages cost more than a small model's training."""
        n_inputs, n_outputs = self.specs.n_columns, self.specs.n_outputs
        n_bytes = scratch_bytes(self._largest_capacity, n_inputs, n_outputs, n_threads)
        if not n_bytes <= len(_kept.scratch) <= n_bytes + _MOST_IDLE_SCRATCH:
            _kept.scratch = aligned(n_bytes, np.empty)
        return _kept.scratch
