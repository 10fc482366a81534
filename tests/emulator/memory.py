"""A memory pool like CuPy's, and another library's arrays."""

import weakref

import numpy as np

from tests.emulator.arrays import DeviceArray
from tests.emulator.build import machine


class OutOfMemoryError(MemoryError):
    pass


class ForeignArray:
    """Like a PyTorch tensor that another stream has yet to fill. Only DLPack waits for that."""

    def __init__(self, cupy, values):
        self._pending = np.asarray(values)
        self.array = cupy.full(self._pending.shape, 0, self._pending.dtype)
        self.shape, self.ndim = self.array.shape, self.array.ndim
        self.__cuda_array_interface__ = self.array.__cuda_array_interface__

    def __len__(self):
        return len(self.array)

    def __dlpack_device__(self):
        return 2, self.array.device.id

    def __dlpack__(self, stream):
        self.array._values[...] = self._pending
        return self.array


class Allocation:
    """Memory goes back to the pool when nothing refers to this."""

    def __init__(self, cupy):
        self.cupy = cupy


class Pool:
    """It keeps freed memory until asked. `fragments` are free bytes that serve no allocation."""

    def __init__(self, memory, limit, fragments):
        self.memory, self.limit, self.fragments = memory, limit, fragments
        self.used = self.idle = self.peak = 0
        self.allocation_count = 0

    def get_limit(self):
        return self.limit

    def total_bytes(self):
        return self.used + self.free_bytes()

    def free_bytes(self):
        return self.idle + self.fragments

    def free_all_blocks(self):
        self.idle = 0

    def allocate(self, shape, dtype, device, stream):
        n_bytes = int(np.prod(shape)) * np.dtype(dtype).itemsize
        page = 2**21 if n_bytes > 2**20 else 512
        taken = -(-n_bytes // page) * page
        if self.used + self.fragments + taken > min(self.memory, self.limit or self.memory):
            raise OutOfMemoryError(f"Out of memory allocating {n_bytes:,} bytes")
        # All bits set is NaN as a float and −1 as an integer. The margins catch small overruns.
        block = np.full(n_bytes + 1024, 0xFF, np.uint8)
        start = 256 + -block.ctypes.data % 256
        block = block[start : start + n_bytes]
        machine().note_allocation(block.ctypes.data, n_bytes)
        # A stream that faults or is never waited for drops its queue, and the release in it.
        weakref.finalize(block.base, machine().forget_allocation, block.ctypes.data).atexit = False
        self.used, self.idle = self.used + taken, max(self.idle - taken, 0)
        self.allocation_count += 1
        self.peak = max(self.peak, self.used)
        allocation = Allocation(stream._cupy)
        weakref.finalize(allocation, self._free, block, taken, stream).atexit = False
        return DeviceArray(block.view(dtype).reshape(shape), allocation, device)

    def _free(self, block, taken, stream):
        """In stream order: what was queued before may still use the memory, and nothing after."""
        self.used, self.idle = self.used - taken, self.idle + taken

        def release():
            machine().forget_allocation(block.ctypes.data)
            block[:] = 0xFF

        if stream.queue:
            stream.queue.append(release)
        else:
            release()
