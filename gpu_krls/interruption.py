"""Keep Ctrl-C out of a change that must not be left half made."""

# `signal` wraps these functions in enums, at a sixth of the cost of a one-value update.
import _signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

# Those whose handlers commonly raise: Ctrl-C, a request to stop, and a time limit.
_SIGNALS = [
    getattr(_signal, name) for name in ("SIGINT", "SIGTERM", "SIGALRM") if hasattr(_signal, name)
]


@contextmanager
def signals_held() -> Iterator[None]:
    """Python's handlers run when the block ends, for the signals that came during it."""
    handlers: dict[int, Any] = {}
    arrived: dict[int, Any] = {}
    is_holding = True

    def hold(number: int, frame: Any) -> None:
        # If one handler raises while they are put back, the others must still work.
        if is_holding:
            arrived[number] = frame
        else:
            handlers[number](number, frame)

    try:
        # Only the main thread runs handlers.
        for number in _SIGNALS if threading.current_thread() is threading.main_thread() else ():
            if callable(handler := _signal.getsignal(number)):
                handlers[number] = handler
                _signal.signal(number, hold)
        yield
    finally:
        try:
            for number, handler in reversed(handlers.items()):
                _signal.signal(number, handler)
        finally:
            is_holding = False
        for number, frame in arrived.items():
            handlers[number](number, frame)
