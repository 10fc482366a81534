"""Runs the unchanged CUDA engine and kernels on the CPU. It says nothing of their speed."""

import contextlib
import math
import sys
from unittest import mock

from gpu_krls.engines.cuda import runtime
from gpu_krls.engines.cuda.store import CudaStore
from tests.emulator.device import EmulatedCupy


@contextlib.contextmanager
def replaced_cupy(module):
    cupyx = getattr(module, "cupyx", None)
    replacements = {
        "cupy": module,
        "cupyx": cupyx,
        "cupyx.scipy.linalg": cupyx and cupyx.scipy.linalg,
    }
    previous = {name: sys.modules[name] for name in replacements if name in sys.modules}
    sys.modules.update(replacements)
    runtime._open.cache_clear()
    try:
        yield module
    finally:
        runtime._open.cache_clear()
        for name in replacements:
            del sys.modules[name]
        sys.modules.update(previous)


@contextlib.contextmanager
def emulated_gpu(**options):
    """Within this context, device="cuda" is the emulator. It yields the stand-in for CuPy.

    In checked mode no models share an allocation, so an overrun into another model is a fault.
    """
    with contextlib.ExitStack() as stack:
        if options.get("checked"):
            stack.enter_context(mock.patch.object(CudaStore, "MIN_SHARING_MODELS", math.inf))
        yield stack.enter_context(replaced_cupy(EmulatedCupy(**options)))
