"""Messages, which go to standard error."""

import logging
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING

from gpu_krls.errors import WHY_LEFT_OUT
from gpu_krls.text import quoted_list

if TYPE_CHECKING:
    from gpu_krls.data.panel import Panel


def plain(text: str) -> str:
    """One line, in which names from a file cannot act as terminal commands."""
    return "".join(c if c.isprintable() else " " if c.isspace() else repr(c)[1:-1] for c in text)


def say(text: str) -> None:
    print(plain(text), file=sys.stderr, flush=True)


def note(text: str) -> None:
    say(f"note: {text}")


def note_gaps(panel: "Panel", n_ahead: int = 0) -> None:
    """`n_ahead` rows hold only the inputs for the horizon."""
    n_values = panel.values.size - n_ahead
    if (count := int((panel.values != panel.values).sum()) - n_ahead) > 0:
        note(f"{count:,} of {n_values:,} values are missing. They count as gaps.")


def note_wild_lines(lines: list[int]) -> None:
    if lines:
        note(
            f"Targets that look like mistakes are left out: line {quoted_list(lines)}. "
            f"{WHY_LEFT_OUT} If they are real, make the model with --keep-outliers."
        )


class _Notes(logging.Handler):
    """One of each kind: a command makes many models, and each would give much the same."""

    def __init__(self) -> None:
        super().__init__()
        self._kinds: set[object] = set()

    def emit(self, record: logging.LogRecord) -> None:
        if record.msg not in self._kinds:
            self._kinds.add(record.msg)
            note(record.getMessage())


@contextmanager
def logged_notes() -> Iterator[None]:
    """Show what the library logs."""
    logger, handler = logging.getLogger("gpu_krls"), _Notes()
    level = logger.level
    logger.addHandler(handler)
    logger.setLevel(logging.INFO)
    try:
        yield
    finally:
        logger.removeHandler(handler)
        logger.setLevel(level)
