"""A stand-in for the little of CuPy that the project uses. Kernels run on the CPU."""

import collections
import contextlib
import ctypes
import threading
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import numpy as np

from tests.emulator.arrays import ArrayFunctions, DeviceArray
from tests.emulator.build import compile_kernels, machine
from tests.emulator.memory import ForeignArray, Pool

ORDERS = ("forward", "reversed", "shuffled")
ACCESS = np.dtype([(name, "i8") for name in "site address size thread interval is_shared".split()])  # noqa: SIM905


Work = collections.namedtuple("Work", "kernel float64 float32 most_in_a_thread_block")


class KernelFault(Exception):
    """A kernel did what would be undefined on a GPU."""


class Stream:
    """Launches run as late as they may: when something waits for them."""

    # Another thread runs them, so that Ctrl-C stops the wait and not the work.
    _device = ThreadPoolExecutor(1)

    def __init__(self, cupy):
        self._cupy, self.queue = cupy, collections.deque()
        cupy.streams.append(self)

    def __enter__(self):
        self._outer, self._cupy._thread.stream = self._cupy.stream, self
        return self

    def __exit__(self, *error):
        self._cupy._thread.stream = self._outer

    def synchronize(self):
        self._cupy.waits += 1
        self._cupy.before_wait()
        self.finish_queue()

    def finish_queue(self):
        if self.queue:
            self._device.submit(self._drain).result()

    def _drain(self):
        try:
            while self.queue:
                self.queue[0]()  # It stays queued meanwhile, so that other threads wait for it.
                self.queue.popleft()
        except KernelFault:
            self.queue.clear()
            raise


class EmulatedCupy(ArrayFunctions):
    """Takes the place of the `cupy` module, and counts what is asked of it.

    `checked` tests every access for overruns and races, at some 30 times the cost. `counted`
    records each launch's multiplications in `work`. With `tensor_cores` the card is an sm_90.
    """

    ndarray = DeviceArray

    def __init__(
        self,
        checked=False,
        counted=False,
        order="forward",
        memory=2**32,
        pool_limit=0,
        fragments=0,
        devices=1,
        multiprocessors=2,
        float64_slowdown=2,
        tensor_cores=False,
    ):
        super().__init__()
        self.mode = "checked" if checked else "counted" if counted else "fast"
        self.order, self.devices = order, devices
        machine()
        self.pool, self.reported_memory = Pool(memory, pool_limit, fragments), memory
        self.allocator, self.waits, self.memory_queries = self.pool.allocate, 0, 0
        self._thread, self.streams = threading.local(), []
        self._default_stream = Stream(self)
        self.contexts = set()  # the devices on which one was opened
        self.launches = collections.Counter()
        self.operations = collections.Counter()  # CuPy's own kernels and library calls
        self.launches_by_device = collections.Counter()
        self.work, self.uploads, self.downloads = [], [], []
        self.before_launch, self.before_wait = lambda name, blocks, args: None, lambda: None
        self.around_run = lambda name: contextlib.nullcontext()
        attributes = {"multiprocessors": multiprocessors, "slowdown": float64_slowdown}
        runtime = SimpleNamespace(
            getDeviceCount=lambda: self.devices,
            getDevice=lambda: self.current,
            setDevice=self._set_device,
            getDeviceProperties=lambda index: {"name": b"emulated GPU", "major": 8 + tensor_cores},
            cudaDevAttrMultiProcessorCount="multiprocessors",
            cudaDevAttrSingleToDoublePrecisionPerfRatio="slowdown",
            deviceGetAttribute=lambda name, index: attributes[name],
            memGetInfo=self._memory_info,
            deviceSynchronize=lambda: [stream.synchronize() for stream in self.streams],
        )
        self.cuda = SimpleNamespace(
            runtime=runtime,
            driver=SimpleNamespace(ctxGetCurrent=lambda: int(hasattr(self._thread, "device"))),
            Device=self._select,
            device=SimpleNamespace(get_cublas_handle=lambda: 1, get_cusolver_handle=lambda: 1),
            Stream=lambda non_blocking: Stream(self),
            get_current_stream=lambda: self.stream,
            get_allocator=lambda: self.allocator,
        )

    @property
    def current(self):
        return getattr(self._thread, "device", 0)

    @property
    def stream(self):
        return getattr(self._thread, "stream", self._default_stream)

    def _memory_info(self):
        self.memory_queries += 1
        return self.reported_memory - self.pool.total_bytes(), self.pool.memory

    def _set_device(self, index):
        """As from CUDA 12 on, this opens a context."""
        self._thread.device = index
        self.contexts.add(index)

    @contextlib.contextmanager
    def _select(self, index):
        previous = self.current
        self._set_device(index)
        try:
            yield
        finally:
            self._set_device(previous)

    def get_default_memory_pool(self):
        return self.pool

    def empty(self, shape, dtype=np.float64):
        self._set_device(self.current)
        return self.pool.allocate(shape, dtype, self.current, self.stream)

    def full(self, shape, value, dtype):
        array = self.empty(shape, dtype)
        array._values[...] = value
        return array

    def asarray(self, values, dtype=None, order=None):
        if isinstance(values, ForeignArray):
            values = values.array
        if isinstance(values, DeviceArray):
            laid_out = order is None or values._values.flags.c_contiguous
            is_local = values.device.id == self.current
            if is_local and laid_out and np.dtype(dtype or values.dtype) == values.dtype:
                return values
            values = self._read(values)
        else:
            self.uploads.append(np.asarray(values).nbytes)
        values = np.asarray(values, dtype)
        if values.dtype.kind not in "biufc":
            raise ValueError(f"Unsupported dtype {values.dtype}")
        return self.full(values.shape, values, values.dtype)

    def from_dlpack(self, array):
        return array.__dlpack__(stream=self.stream)

    def asnumpy(self, array):
        values = self._read(self.asarray(array))
        self.downloads.append(values.nbytes)
        return values.copy()

    def isfinite(self, array):
        return self.full(array.shape, np.isfinite(self._read(array)), bool)

    def count_multiplications(self, name, count):
        if self.mode == "counted":
            self.work.append(Work(name, count, 0, 0))

    def _read(self, array):
        self.stream.synchronize()
        return array._values

    def RawModule(self, code, options):
        def get_function(name):
            return lambda grid, block, args: self._launch(code, name, grid, block, args)

        return SimpleNamespace(get_function=get_function)

    def _launch(self, code, name, grid, block, args):
        (blocks,), (threads,) = grid, block
        if not (0 < blocks < 2**31 and 0 < threads <= 1024 and threads % 32 == 0):
            raise KernelFault(f"{name}: bad launch of {blocks} blocks of {threads} threads")
        library = compile_kernels(code, self.mode)
        slots = self._pack(library, name, args)
        self.before_launch(name, blocks, args)
        self.launches[name] += 1
        self.launches_by_device[self.current] += 1
        self.stream.queue.append(lambda: self._run(library, name, slots, blocks, int(threads)))

    def _run(self, library, name, slots, blocks, threads):
        extent, counts = (ctypes.c_void_p * 5)(), (ctypes.c_longlong * 3)()
        library.describe_program(extent)
        with self.around_run(name):
            function, order = getattr(library, f"run_{name}"), ORDERS.index(self.order)
            message = machine().launch(function, slots, extent, blocks, threads, order, counts)
        if message:
            raise KernelFault(f"{name}: {message.decode()}")
        if self.mode == "counted":
            self.work.append(Work(name, *counts))

    def _pack(self, library, name, args):
        """Eight bytes per argument. CuPy would pass a mismatch on; here it is a fault."""
        text = ctypes.create_string_buffer(400)
        getattr(library, f"signature_{name}")(text)
        given, slots = [], b""
        for arg in args:
            if isinstance(arg, DeviceArray):
                if not arg._values.flags.c_contiguous or arg.device.id != self.current:
                    raise KernelFault(f"{name}: an argument is strided or on another device")
                given.append(arg.dtype.str[1:] + "*")
                slots += np.int64(arg.data.ptr).tobytes()
            else:
                scalar = np.asarray(arg)
                given.append("host array" if scalar.ndim else scalar.dtype.str[1:])
                slots += scalar.tobytes()[:8].ljust(8, b"\0")
        if given != (wanted := text.value.decode().split()):
            raise KernelFault(f"{name}: wrong argument types: it takes {wanted}, not {given}")
        return slots


@contextlib.contextmanager
def traced(into):
    """Append to `into` every access that checked kernels make meanwhile."""
    machine().start_trace()
    yield
    first = ctypes.c_void_p()
    count = machine().finish_trace(ctypes.byref(first))
    into.append(np.frombuffer(ctypes.string_at(first, count * ACCESS.itemsize), ACCESS))
