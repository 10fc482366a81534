"""How this package's functions are compiled and cached."""

import hashlib
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import Any

from numba import njit
from numba.core.caching import FunctionCache

from gpu_krls.errors import DeviceWarning

# Compiled code allocates nothing, so it can do without reference counts.
_OPTIONS: dict[str, Any] = {"error_model": "numpy", "_nrt": False, "no_cfunc_wrapper": True}

_ENGINES = Path(__file__).parent.parent
_CONSTANTS = [_ENGINES / name for name in ("interface.py", "kinds.py", "table.py")]
_SOURCES = [*_CONSTANTS, *sorted(_ENGINES.glob("cpu/*.py"))]
_DIGEST = hashlib.sha256(b"".join(path.read_bytes() for path in _SOURCES)).hexdigest()[:12]


_NO_CACHE = (
    "The CPU engine is compiled on every run, since neither its own folder nor the user's cache "
    "can be written. Set NUMBA_CACHE_DIR to a folder that can."
)


class _Cache(FunctionCache):
    def load_overload(self, signature: Any, context: Any) -> Any:
        # Numba would first load all of its compiler, which takes 0.2 s and is not needed to run.
        with self._guard_against_spurious_io_errors():
            return self._load_overload(signature, context)
        return None


def compiled(function: Callable[..., Any]) -> Any:
    """For a function that only compiled code calls."""
    return njit(no_cpython_wrapper=True, **_OPTIONS)(function)


def inlined(function: Callable[..., Any]) -> Any:
    """As `compiled`, for a function too small to be worth a call."""
    return njit(no_cpython_wrapper=True, forceinline=True, **_OPTIONS)(function)


def entry_point(function: Callable[..., Any]) -> Any:
    """For a function that Python calls. It releases the GIL and is cached on disk."""
    # Numba's cache notices edits to a function's own file only, not to the files that it calls.
    function.__qualname__ += f"_{_DIGEST}"
    dispatcher = njit(nogil=True, **_OPTIONS)(function)
    try:
        dispatcher._cache = _Cache(function)
    except RuntimeError:
        warnings.warn(_NO_CACHE, DeviceWarning, stacklevel=1)
    return dispatcher
