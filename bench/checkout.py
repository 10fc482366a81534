"""Run benchmark code on the gpu_krls of any checkout. This module must not import gpu_krls."""

import multiprocessing
import sys
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any

_prepared: list[Callable[[], object]] = []


def _enter(folder: str) -> None:
    sys.path.insert(0, folder)
    import gpu_krls

    sys.path.remove(folder)  # All else, the emulator too, is this checkout's.
    if Path(gpu_krls.__file__).parents[1] != Path(folder):
        raise ValueError(f"{folder} is no checkout of gpu_krls")


def _prepare(make: Callable[[], Callable[[], object]]) -> object:
    _prepared[:] = [make()]
    return _prepared[0]()


def _repeat() -> None:
    _prepared[0]()


class Checkout(ProcessPoolExecutor):
    """A process that holds one piece of work, so that two checkouts can be timed in turn."""

    def __init__(self, folder: str | Path) -> None:
        super().__init__(1, multiprocessing.get_context("spawn"))
        if error := self.submit(_enter, str(Path(folder).resolve())).exception():
            self.shutdown()
            raise error

    def prepare(self, make: Callable[[], Callable[[], object]]) -> Any:
        """`make` returns the work. That is run once, which compiles it, for its result."""
        return self.submit(_prepare, make).result()

    def repeat(self) -> None:
        self.submit(_repeat).result()
