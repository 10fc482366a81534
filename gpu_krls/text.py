"""The parts of messages, and warnings that point at the user's own line."""

import sys
import warnings
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from types import FrameType

from gpu_krls.errors import DataWarning

_for_the_command = ContextVar("for_the_command", default=False)


def quoted_list(names: Iterable[object], most: int = 8) -> str:
    shown = [repr(name) for name in names]
    return ", ".join(shown[:most]) + (f" and {len(shown) - most:,} more" if shown[most:] else "")


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}" + ("" if count == 1 or noun == "series" else "s")


@contextmanager
def command_spelling() -> Iterator[None]:
    """Within this, messages name the command's options, and not Python's arguments."""
    token = _for_the_command.set(True)
    try:
        yield
    finally:
        _for_the_command.reset(token)


def option(name: str, value: object = None) -> str:
    """An argument such as `id_col`, spelled as the user would have to give it."""
    if not _for_the_command.get():
        return name if value is None else f"{name}={value!r}"
    flag = "--" + name.removesuffix("_col").replace("_", "-")
    if value is None or value is True:
        return flag
    text = ",".join(map(str, value)) if isinstance(value, list) else str(value)
    if name == "missing":  # A code such as -999 would pass for an option.
        return f"{flag}={text}"
    return f'{flag} "{text}"' if " " in text else f"{flag} {text}"


def choose_remedy(for_python: str, for_command: str) -> str:
    """Return the advice that the caller's own interface can follow."""
    return for_command if _for_the_command.get() else for_python


def warn(text: str, category: type[Warning] = DataWarning) -> None:
    frame: FrameType | None = sys._getframe()
    level = 1
    while frame and frame.f_globals.get("__name__", "").startswith("gpu_krls."):
        frame, level = frame.f_back, level + 1
    warnings.warn(text, category, level)


def number_text(value: float, digits: int = 3) -> str:
    """1,160 and not 1.16e+03. Only what is very large or very small has an exponent."""
    rounded = float(f"{value:.{digits}g}")
    return (
        f"{value:,.0f}" if 10 ** (digits - 1) <= abs(rounded) < 1e15 else f"{rounded:,.{digits}g}"
    )
