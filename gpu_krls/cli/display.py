"""Progress, tables and JSON for the terminal."""

import json
import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, TextIO

from numba.core import event
from rich import box
from rich.console import Console
from rich.table import Table
from rich.text import Text

from gpu_krls.cli.messages import note, plain
from gpu_krls.progress import show_progress


class _CompileNotice(event.Listener):
    told = False

    def on_start(self, event: object) -> None:
        if not self.told:
            self.told = True
            note("Compiling the CPU engine. This takes some seconds, once.")

    def on_end(self, event: object) -> None:
        pass


def compiling_shown() -> Any:
    return event.install_listener("numba:compile", _CompileNotice())


@contextmanager
def progress_shown(title: str) -> Iterator[Callable[[float], None]]:
    with compiling_shown(), show_progress(title) as report:
        yield report


def print_table(header: Sequence[str], rows: Iterable[Sequence[str]], file: TextIO) -> None:
    table = Table(box=box.SIMPLE_HEAD, pad_edge=False, show_edge=False)
    for name in header:
        table.add_column(Text(plain(name)), justify="right", no_wrap=True)
    for row in rows:
        table.add_row(*(Text(plain(cell)) for cell in row))
    # Wider than any terminal, since a number cut short would be a wrong number.
    Console(file=file, width=1000).print(table)


def _finite(value: Any) -> Any:
    if hasattr(value, "tolist"):
        value = value.tolist()
    if isinstance(value, dict):
        return {key: _finite(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return list(map(_finite, value))
    return None if isinstance(value, float) and not math.isfinite(value) else value


def as_json(value: Any) -> str:
    """NaN and infinity, which JSON lacks, become null."""
    return json.dumps(_finite(value), indent=2, allow_nan=False)
