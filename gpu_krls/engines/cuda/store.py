"""The models' memory on a GPU, and their table, which stays there between calls."""

import warnings
from collections.abc import Iterable
from functools import cached_property
from typing import Self

import numpy as np
from numpy.typing import NDArray

from gpu_krls.engines.base import Engine
from gpu_krls.engines.cuda import programs
from gpu_krls.engines.cuda.blocks import Blocks, TaskLists
from gpu_krls.engines.cuda.programs import Geometry, program
from gpu_krls.engines.cuda.runtime import Gpu, address_of, open_gpu
from gpu_krls.engines.interface import Array, Integers, ModelSpecs, ModelState, Precision
from gpu_krls.engines.store import ModelStore
from gpu_krls.engines.table import MODEL, Records, divide_up, round_up
from gpu_krls.errors import DeviceError, DeviceWarning

_MOST_MOVING_BYTES = 2**29


def is_streaming(records: Records) -> NDArray[np.bool_]:
    """Whether the stream kernel takes these rows. A model's neighbours must have no say in that."""
    rows = records["stop"] - records["cursor"]
    largest = np.minimum(records["size"] + rows, records["max_dictionary"])
    return (rows <= programs.STREAM_ROWS) & (largest <= programs.STREAM_CAPACITY)


class CudaStore(Engine):
    """The device's table is the true one. A launch commits to it and to a model together."""

    ROW_STEPS = 16, 16
    MAX_ALLOCATION_BYTES = 2**25

    geometry = Geometry()

    def __init__(
        self, specs: ModelSpecs, precision: Precision, memory_limit: int | None, gpu: Gpu
    ) -> None:
        super().__init__(specs, precision, memory_limit)
        self.gpu = gpu
        self.device = gpu.device
        self._most_usable = 0.0  # what the models held, and what was usable, when that was asked

    def _create_models(self, specs: ModelSpecs) -> None:
        super()._create_models(specs)
        self._task_lists: dict[bool, TaskLists] = {}
        self._is_stale = self._is_mid_call = False

    @cached_property
    def _device_table(self) -> Array:
        """Uploaded on first use, so that creating or resetting an engine transfers nothing."""
        return self.gpu.upload_records(self.table)

    @classmethod
    def revived(
        cls,
        specs: ModelSpecs,
        precision: Precision,
        memory_limit: int | None,
        device: str,
        states: Iterable[ModelState],
    ) -> ModelStore:
        """On the CPU, if the GPU that the states came from is not here."""
        try:
            batch = cls(specs, precision, memory_limit, open_gpu(device))
        except DeviceError as error:
            from gpu_krls.engines.cpu.engine import CpuEngine

            text = f"This model was on {device} and goes on on the CPU. {error}"
            warnings.warn(text, DeviceWarning, 2)
            return CpuEngine.revived(specs, precision, memory_limit, "cpu", states)
        batch.restore(states)
        return batch

    @property
    def failed(self) -> NDArray[np.bool_]:
        # A call that ends has read the record of every model that failed in it.
        if self._is_mid_call:
            self._refresh()
        return super().failed

    @property
    def _blocks(self) -> Blocks:
        n_outputs = self.specs.n_outputs
        return Blocks(self.gpu, self.geometry, self.precision, n_outputs, self._task_lists)

    def to_host(self, array: Array) -> NDArray:
        return self.gpu.download(array)

    def _table_written(self) -> None:
        super()._table_written()
        self._publish_table()

    def _publish_table(self) -> None:
        self._device_table = self.gpu.upload_records(self.table)
        self._is_stale = self._is_mid_call = False

    def _refresh(self) -> None:
        if self._is_mid_call:
            self.gpu.wait_for_all_streams()  # The interrupted call's may not be this thread's.
        if self._is_stale:
            with self.gpu.phase("wait"):
                self.table, self._failed = self.gpu.download(self._device_table).view(MODEL), None
        self._is_stale = self._is_mid_call = False

    def _refresh_models(self, models: Integers) -> None:
        if self._is_stale:
            self._fetch(models)

    def _prefers_sharing(self, models: Integers, sizes: Integers) -> bool:
        return True

    def _compact_during_call(self) -> None:
        self.compact()

    def _get_max_vacant_bytes(self) -> float:
        # These and a move fit in the part of the free memory that `_usable_bytes` leaves out.
        return min(super()._get_max_vacant_bytes(), self._moving_bytes)

    def _wait(self) -> None:
        with self.gpu.phase("wait"):
            self.gpu.wait()

    def _fetch(self, models: Integers) -> None:
        """Bring these records of the host's table up to date."""
        picked = self.gpu.empty(len(models) * MODEL.itemsize, np.uint8)
        numbers = self.gpu.upload(models, np.int64)
        self._launch_on_table("pick", len(models), numbers, self._device_table, picked)
        with self.gpu.phase("wait"):
            self.table[models], self._failed = self.gpu.download(picked).view(MODEL), None

    def _launch_on_table(self, kernel: str, count: int, *arguments: Array) -> None:
        threads, code = programs.TABLE_THREADS, program("table", self.precision)
        self.gpu.launch(code, kernel, -(-count // threads), threads, *arguments, np.int32(count))

    def _empty_like(self, specs: ModelSpecs) -> Self:
        other = type(self)(specs, self.precision, self.memory_limit, self.gpu)
        other._moving_bytes, other._most_usable = self._moving_bytes, self._most_usable
        return other

    def _next_capacity(self, records: Records) -> NDArray[np.integer]:
        # Spare room also costs thread blocks that start only to find nothing to do.
        return np.maximum(records["capacity"] + records["capacity"] // 4, 128)

    def _free_bytes(self, wanted: float) -> float:
        free = self.gpu.free_bytes(wanted)
        self._moving_bytes = min(max(free // 20, 1), _MOST_MOVING_BYTES)
        return free

    def _usable_bytes(self, wanted: float) -> int:
        usable = super()._usable_bytes(wanted)
        self._most_usable = self._held_bytes + usable
        return usable

    def _lately_usable(self) -> float:
        return self._most_usable - self._held_bytes

    def _allocated(self, n_bytes: Integers) -> Integers:
        # CuPy's pool rounds to 512 bytes, and the driver rounds what is large to its pages.
        return np.where(n_bytes > 2**20, round_up(n_bytes, 2**21), round_up(n_bytes, 512))

    def _allocate(self, n_bytes: int) -> Array:
        return self.gpu.empty(n_bytes, np.uint8)

    def _allocate_copy(self, image: NDArray[np.uint8]) -> Array:
        return self.gpu.upload(image)

    def _address(self, memory: Array) -> int:
        return address_of(memory)

    def _working_bytes(self, records: Records) -> Integers:
        return self._workspace_bytes(records) * ~is_streaming(records)

    def _workspace_bytes(self, records: Records) -> Integers:
        takes_blocks = (records["capacity"] > 0) & (records["takes_blocks"] > 0)
        return self._blocks.layout(records)[1] * takes_blocks

    def _copy_models(self, models: Integers, old: Records, new: Records) -> None:
        shares = int(divide_up(new["capacity"].max(), 64))
        self.gpu.launch(
            program("table", self.precision),
            "relocate",
            len(new) * shares,
            programs.RELOCATE_THREADS,
            self.gpu.upload(models, np.int64),
            self.gpu.upload_records(old),
            self.gpu.upload_records(new),
            self._device_table,
            np.int32(self.specs.n_outputs),
            np.int32(shares),
        )
