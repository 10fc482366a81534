"""A progress bar on standard error."""

import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager

_SECONDS_BETWEEN_LINES = 5


@contextmanager
def show_progress(title: str) -> Iterator[Callable[[float], None]]:
    """Yield a function that takes the fraction done. A log gets a line now and then, not a bar."""
    if sys.stderr.isatty():
        from rich.console import Console
        from rich.progress import Progress

        with Progress(console=Console(stderr=True), transient=True) as bar:
            task = bar.add_task(title, total=1)
            yield lambda fraction: bar.update(task, completed=fraction)
        return
    last_time = time.monotonic()

    def print_line(fraction: float) -> None:
        print(f"{title}: {fraction:.0%}", file=sys.stderr, flush=True)

    def report(fraction: float) -> None:
        nonlocal last_time
        if time.monotonic() - last_time > _SECONDS_BETWEEN_LINES:
            last_time = time.monotonic()
            print_line(fraction)

    print_line(0)
    yield report
    print_line(1)
