"""All of the project's use of CuPy: find a GPU, allocate, copy and launch."""

import functools
import importlib
import math
import os
import shutil
import sys
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext, suppress
from dataclasses import dataclass
from itertools import accumulate
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import DTypeLike, NDArray

from gpu_krls import __version__
from gpu_krls.engines.cuda.sources import Program
from gpu_krls.engines.interface import Array
from gpu_krls.errors import DeviceError, NotEnoughMemoryError

_INSTALL = (
    "From the project's folder run: pip install '.[cuda13]' "
    "(or '.[cuda12]' if nvidia-smi shows CUDA 12)."
)
_VIEW_ALIGNMENT = 16  # bytes
_PROBE = 'extern "C" __global__ void probe(int* flag) { flag[threadIdx.x] = 1; }'


def is_device_array(value: object) -> bool:
    return hasattr(value, "__cuda_array_interface__")


def address_of(array: Array) -> int:
    return array.data.ptr if array.size else 0


@dataclass(frozen=True)
class Card:
    multiprocessors: int
    float64_slowdown: int  # how many times slower float64 is than float32
    has_tensor_cores: bool = False  # of sm_90, which the kernels can use


class _Current:
    """Makes a GPU the thread's current one, and names a lack of memory on it."""

    def __init__(self, cuda: Any, index: int) -> None:
        self._cuda, self._index = cuda, index

    def __enter__(self) -> None:
        # To select a GPU opens a context on it. So a thread that was using none is not put back on
        # GPU 0, which may be full or another program's.
        is_using_one = self._cuda.driver.ctxGetCurrent()
        self._previous = self._cuda.runtime.getDevice() if is_using_one else self._index
        self._cuda.runtime.setDevice(self._index)

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        if self._previous != self._index:
            self._cuda.runtime.setDevice(self._previous)
        if isinstance(error, MemoryError) and not isinstance(error, NotEnoughMemoryError):
            raise NotEnoughMemoryError(
                f"cuda:{self._index} is out of memory ({_gist(error)}). Give fewer rows or models "
                "at once."
            ) from error


class Gpu:
    """One usable GPU. Every method makes it the current device for its own duration."""

    def __init__(self, cupy: Any, nvtx: Any, index: int) -> None:
        self.device = f"cuda:{index}"
        self._cupy, self._nvtx, self._index = cupy, nvtx, index
        self._modules: dict[str, Any] = {}
        runtime = cupy.cuda.runtime
        properties = runtime.getDeviceProperties(index)
        self.name: str = properties["name"].decode()
        self.check_results: dict[str, bool] = {}  # by source: whether its tensor cores are right
        self.card = Card(
            runtime.deviceGetAttribute(runtime.cudaDevAttrMultiProcessorCount, index),
            runtime.deviceGetAttribute(runtime.cudaDevAttrSingleToDoublePrecisionPerfRatio, index),
            properties["major"] == 9,
        )

    @property
    def array_module(self) -> Any:
        """CuPy. Use it only within `make_current`."""
        return self._cupy

    def load_libraries(self) -> Any:
        """Return cupyx, with scipy.linalg. Raises DeviceError without cuBLAS or cuSOLVER."""
        try:
            with self.make_current():
                self._cupy.cuda.device.get_cublas_handle()
                self._cupy.cuda.device.get_cusolver_handle()
            importlib.import_module("cupyx.scipy.linalg")
            return importlib.import_module("cupyx")
        except (ImportError, OSError, RuntimeError) as error:
            raise DeviceError(
                f"The direct solver needs cuBLAS and cuSOLVER ({_gist(error)}). {_INSTALL}"
            ) from error

    def phase(self, name: str) -> AbstractContextManager[object]:
        """An NVTX range, which profilers show above the kernels launched inside it."""
        return nullcontext() if self._nvtx is None else self._nvtx.annotate(name, domain="gpu_krls")

    def empty(self, shape: int | tuple[int, ...], dtype: DTypeLike) -> Array:
        with self.make_current():
            return self._cupy.empty(shape, dtype)

    def full(self, shape: int | tuple[int, ...], value: float, dtype: DTypeLike) -> Array:
        with self.make_current():
            return self._cupy.full(shape, value, dtype)

    def upload(self, array: Array, dtype: DTypeLike | None = None) -> Array:
        """A C-contiguous array on this GPU. One that already is such is not copied."""
        with self.make_current():
            is_foreign = is_device_array(array) and not isinstance(array, self._cupy.ndarray)
            if is_foreign and hasattr(array, "__dlpack__"):
                # PyTorch and JAX name no stream in their CUDA array interface. Through DLPack they
                # make ours wait for the values.
                array = self._cupy.from_dlpack(array)
            return self._cupy.asarray(array, dtype, order="C")

    def upload_records(self, records: NDArray[np.void]) -> Array:
        return self.upload(np.frombuffer(np.ascontiguousarray(records), np.uint8))

    def upload_together(self, arrays: Sequence[NDArray]) -> list[Array]:
        """Upload host arrays in one transfer, and return a view of each one's bytes."""
        parts = [array.tobytes() for array in arrays]
        padded = [part + bytes(-len(part) % _VIEW_ALIGNMENT) for part in parts]
        buffer = self.upload(np.frombuffer(b"".join(padded), np.uint8))
        starts = accumulate(map(len, padded), initial=0)
        return [
            buffer[start : start + len(part)] for part, start in zip(parts, starts, strict=False)
        ]

    def download(self, array: Array) -> NDArray:
        """Copy to the host, after the kernels launched so far have finished."""
        with self.make_current():
            return self._cupy.asnumpy(array)

    def finite_rows(self, array: Array) -> NDArray[np.bool_]:
        """Whether all values along the last axis are finite."""
        with self.make_current():
            return self.download(self._cupy.isfinite(array).all(axis=-1))

    def wait(self) -> None:
        """Until the kernels launched so far have finished."""
        with self.make_current():
            self._cupy.cuda.get_current_stream().synchronize()

    def wait_for_all_streams(self) -> None:
        with self.make_current():
            self._cupy.cuda.runtime.deviceSynchronize()

    def free_bytes(self, wanted: float = np.inf) -> int:
        """What can be allocated. If that is short of `wanted`, CuPy's pool gives back what it can.

        What the pool keeps even then lies in fragments, and does not count.
        """
        pool = self._cupy.get_default_memory_pool()

        def measure() -> int:
            free = self._cupy.cuda.runtime.memGetInfo()[0]
            limit = pool.get_limit()  # CUPY_GPU_MEMORY_LIMIT, or 0
            return max(min(free, limit - pool.total_bytes()), 0) if limit else free

        with self.make_current():
            if (free := measure()) >= wanted:
                return free
            pool.free_all_blocks()
            free = measure()
            if getattr(self._cupy.cuda.get_allocator(), "__self__", None) is pool:
                return free
            # Another pool, such as RMM's, does not say what it holds idle. So ask it for some.
            size = min(wanted, self._cupy.cuda.runtime.memGetInfo()[1])
            while size > max(free, 2**20):
                with suppress(MemoryError):
                    return self._cupy.empty(math.ceil(size), np.uint8).size
                size *= 0.8
            return free

    def launch(self, program: Program, name: str, blocks: int, threads: int, *args: Any) -> None:
        """Run a kernel. CuPy checks no argument: pass device arrays and NumPy scalars only."""
        if blocks:  # CuPy would launch one block for a grid of none.
            with self.phase(name), self.make_current():
                self._kernel(program.source, name)((int(blocks),), (threads,), args)

    def _kernel(self, source: str, name: str) -> Callable[..., None]:
        if source not in self._modules:
            module = self._cupy.RawModule(code=source, options=Program.OPTIONS)
            self._modules[source] = functools.cache(module.get_function)
            if name == "gather":
                self._modules[source](name)  # This compiles the block program, the slow one.
                with suppress(OSError):
                    _compiled_mark().touch()
        return self._modules[source](name)

    def make_current(self) -> _Current:
        """A context in which this is the thread's current GPU."""
        return _Current(self._cupy.cuda, self._index)

    def _check_compiler(self) -> None:
        """A missing or unsuitable NVRTC shows only at the first compilation."""
        flag = self.full(32, 0, np.int32)
        with self.make_current():
            self._kernel(_PROBE, "probe")((1,), (32,), (flag,))
        if not self.download(flag).all():
            raise RuntimeError("a test kernel ran and wrote nothing")


def _import(name: str) -> Any:
    try:
        return importlib.import_module(name)
    except ImportError as error:
        problem = (
            "is not installed" if error.name == name else f"cannot be imported ({_gist(error)})"
        )
        raise DeviceError(f"No usable GPU: the {name} package {problem}. {_INSTALL}") from error
    except OSError as error:
        raise DeviceError(
            f"No usable GPU: {name} cannot start ({_gist(error)}). "
            "Set CUPY_CACHE_DIR to a folder that you can write to."
        ) from error


def _gist(error: BaseException) -> str:
    return " ".join(str(error).split())[:300]


@functools.cache
def _open(index: int) -> Gpu:
    try:
        import nvtx
    except ImportError:  # It only names ranges for profilers.
        nvtx = None
    gpu = Gpu(_import("cupy"), nvtx, index)
    try:
        gpu._check_compiler()
    except MemoryError as error:
        raise DeviceError(
            f"No usable GPU: {gpu.device} ({gpu.name}) has no free memory. "
            "nvidia-smi shows which programs hold it."
        ) from error
    except Exception as error:
        raise DeviceError(
            f"No usable GPU: NVRTC could not compile and run a kernel for {gpu.name} "
            f"({_gist(error)}). {_INSTALL} Cards older than Turing need cuda12."
        ) from error
    return gpu


def gpu_is_present() -> bool:
    """Whether a driver shows this process a GPU. It does not import CuPy, which takes a while."""
    if os.environ.get("CUDA_VISIBLE_DEVICES") in ("", "-1"):
        return False
    if sys.modules.get("cupy") is not None:
        with suppress(DeviceError):
            return gpu_count() > 0
    return _has_driver()


@functools.cache
def _has_driver() -> bool:
    # Windows and WSL have no such device file.
    return os.path.exists("/dev/nvidiactl") or shutil.which("nvidia-smi") is not None


def gpu_is_started() -> bool:
    return _open.cache_info().currsize > 0


def _compiled_mark() -> Path:
    folder = os.environ.get("CUPY_CACHE_DIR") or os.path.expanduser("~/.cupy/kernel_cache")
    return Path(folder, f"gpu_krls-{__version__}")


def kernels_are_cached() -> bool:
    """CuPy names what it caches by hashes, so a mark is left beside them."""
    return os.path.exists(_compiled_mark())


def gpu_count() -> int:
    """How many GPUs the driver shows. Raises DeviceError, with the reason, if there are none."""
    cupy = _import("cupy")
    try:
        return cupy.cuda.runtime.getDeviceCount()
    except RuntimeError as error:
        raise DeviceError(
            f"No usable GPU: the NVIDIA driver is missing, too old or shows no device "
            f"({_gist(error)}). Check that nvidia-smi works and CUDA_VISIBLE_DEVICES is not empty; "
            "in Docker, add --gpus all."
        ) from error


def open_gpu(device: str) -> Gpu:
    """The GPU "cuda:N", or CuPy's current one for "cuda". Raises DeviceError if it is unusable."""
    count = gpu_count()
    number = device.partition(":")[2]
    index = int(number) if number else _import("cupy").cuda.runtime.getDevice()
    if index >= count:
        raise DeviceError(f"There is no {device}: this machine has cuda:0 to cuda:{count - 1}.")
    return _open(index)


def gpu_holding(array: Array) -> Gpu:
    """The GPU on which a device array lies."""
    cupy = _import("cupy")
    if isinstance(array, cupy.ndarray):
        index = array.device.id
    elif hasattr(array, "__dlpack_device__"):
        index = array.__dlpack_device__()[1]
    else:
        index = cupy.asarray(array).device.id
    return open_gpu(f"cuda:{index}")
