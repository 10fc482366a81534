"""From a device setting to a device, and to an engine on it."""

import logging
import re
import warnings
from collections.abc import Callable

from gpu_krls.engines.accounting import in_units
from gpu_krls.engines.base import Engine
from gpu_krls.engines.cost import Workload
from gpu_krls.engines.cuda.runtime import (
    Card,
    gpu_is_present,
    gpu_is_started,
    kernels_are_cached,
    open_gpu,
)
from gpu_krls.engines.interface import ModelSpecs, Precision
from gpu_krls.errors import DeviceError, DeviceWarning
from gpu_krls.text import option

START_UP_SECONDS = 2.0  # to import CuPy, open the GPU and load the kernels
COMPILING_SECONDS = 6.0  # more, the first time on a machine
_FAST_CARD = Card(multiprocessors=132, float64_slowdown=2)

_log = logging.getLogger("gpu_krls")
_SLOWER = (
    "Device auto takes the CPU: the work is estimated at %.2g s there, and at %.2g s on %s. To use "
    "the GPU all the same, give %s."
)


def check_device(device: object) -> str:
    if not isinstance(device, str) or not re.fullmatch(r"auto|cpu|cuda(:\d+)?", device):
        raise ValueError(f"device must be 'auto', 'cpu', 'cuda' or 'cuda:N', not {device!r}")
    return device


def create_engine(
    specs: ModelSpecs, device: str, precision: Precision = "mixed", memory_limit: int | None = None
) -> Engine:
    """Empty models on a device that `choose_device` returned."""
    if device == "cpu":
        from gpu_krls.engines.cpu.engine import CpuEngine

        return CpuEngine(specs, precision, memory_limit)
    from gpu_krls.engines.cuda.engine import CudaEngine

    return CudaEngine(specs, precision, memory_limit, open_gpu(device))


def following_data(engine: Engine, device: str, gpu: str | None) -> Engine:
    """With the setting "auto", models on the CPU move to the GPU on which their data lies."""
    if gpu is None or (device, engine.device) != ("auto", "cpu"):
        return engine
    return move_engine(engine, gpu)


def move_engine(engine: Engine, device: str) -> Engine:
    """Return a copy of the engine's models on `device`."""
    moved = create_engine(engine.specs, device, engine.precision, engine.memory_limit)
    moved.restore(engine.export_all())
    return moved


def choose_device(
    device: str,
    estimate: Callable[[], Workload] | None = None,
    tell: Callable[..., None] = _log.info,
) -> str:
    """Resolve a device setting to "cpu" or "cuda:N". `estimate` is called only if it decides.

    `tell` logs the reason for passing over a GPU. Raises DeviceError if a GPU is named and
    cannot be used.
    """
    if check_device(device) != "auto":
        return device if device == "cpu" else open_gpu(device).device
    if estimate is None or not gpu_is_present():
        return "cpu"

    cost, start_up = estimate(), 0 if gpu_is_started() else START_UP_SECONDS
    compiling = 0 if kernels_are_cached() else COMPILING_SECONDS
    start_up += compiling
    # Judged first for a fast card, since to learn which one this is takes most of the start-up.
    if cost.cpu_seconds <= (seconds := start_up + cost.seconds_on(_FAST_CARD)):
        card = "a GPU that has yet to start" if start_up else "a GPU"
        tell(_SLOWER, cost.cpu_seconds, seconds, card, option("device", "cuda"))
        return "cpu"
    try:
        gpu = open_gpu("cuda")
    except DeviceError as error:
        warnings.warn(
            f"This runs on the CPU, though a GPU should be faster. {error}", DeviceWarning, 2
        )
        return "cpu"
    if cost.cpu_seconds <= (seconds := compiling + cost.seconds_on(gpu.card)):
        slowdown = gpu.card.float64_slowdown
        why = f", whose float64 is {slowdown} times slower than its float32" if slowdown > 4 else ""
        tell(_SLOWER, cost.cpu_seconds, seconds, gpu.name + why, option("device", "cuda"))
        return "cpu"
    if (free := gpu.free_bytes(cost.held_bytes)) < cost.held_bytes:
        text = "Device auto takes the CPU: the models need about %s, and %s has %s free."
        tell(text, in_units(cost.held_bytes), gpu.name, in_units(free))
        return "cpu"
    return gpu.device
