"""dlib's krls, optimised for this processor and linked with OpenBLAS."""

import ctypes
import functools
import subprocess
from pathlib import Path

import numpy as np

from gpu_krls.engines.interface import Floats

_SOURCE = Path(__file__).with_suffix(".cpp")
_BUILT = Path(__file__).parents[1] / "build" / "dlib_peer.so"


@functools.cache
def library() -> ctypes.CDLL | None:
    """None where Debian's libdlib-dev and libopenblas-dev are not installed."""
    _BUILT.parent.mkdir(exist_ok=True)
    flags = ["-O3", "-march=native", "-DNDEBUG", "-DDLIB_USE_BLAS", "-fPIC", "-shared"]
    command = ["g++", *flags, _SOURCE, "-o", _BUILT, "-lopenblas", "-ldlib"]
    is_fresh = _BUILT.exists() and _BUILT.stat().st_mtime > _SOURCE.stat().st_mtime
    if not is_fresh and subprocess.run(command, capture_output=True).returncode:
        return None
    built = ctypes.CDLL(str(_BUILT))
    handle, long, array = ctypes.c_void_p, ctypes.c_long, np.ctypeslib.ndpointer(float, flags="C")
    built.create.argtypes, built.create.restype = [long, ctypes.c_double, ctypes.c_double], handle
    built.train.argtypes = built.predict.argtypes = [handle, array, array, long, long]
    built.destroy.argtypes = built.dictionary_size.argtypes = [handle]
    return built


class Dlib:
    def __init__(self, width: float, threshold: float, n_models: int = 1) -> None:
        self._library = library()
        self._models = self._library.create(n_models, width, threshold)

    def __del__(self) -> None:
        self._library.destroy(self._models)

    @property
    def dictionary_size(self) -> int:
        return self._library.dictionary_size(self._models)

    def update(self, X: Floats, y: Floats) -> "Dlib":
        self._library.train(self._models, *map(np.ascontiguousarray, (X, y)), *X.shape[-2:])
        return self

    def predict(self, X: Floats) -> Floats:
        out = np.empty(len(X))
        self._library.predict(self._models, np.ascontiguousarray(X), out, *X.shape)
        return out
