"""Timing, checking, and the machine's limits."""

import functools
import statistics
import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np

from gpu_krls import KRLSBatch, SweepCV
from gpu_krls.engines.interface import Floats
from gpu_krls.paper.cases import CASES, Case
from gpu_krls.reference import Kernel, ReferenceKRLS

if TYPE_CHECKING:  # `against` runs this module on other checkouts, whose type names may differ.
    from gpu_krls.paper.cases import TrainAndTest

Row = dict[str, Any]


@dataclass(frozen=True)
class Run:
    device: str
    data: str | None  # the folder with the sunspot and Niño files
    quick: bool
    against: str | None = None  # the folder of another checkout

    @property
    def repeats(self) -> int:
        return 1 if self.quick else 3

    def case_data(self, name: str) -> Any:
        """None if the case's file was not given."""
        return (
            None if name in ("sunspots", "nino") and self.data is None else _load(name, self.data)
        )

    def rows(self, name: str, n: int) -> "TrainAndTest | None":
        if (data := self.case_data(name)) is None:
            return None
        rows, n = CASES[name].rows(data), min(n, 3000) if self.quick else n
        return rows._replace(X=rows.X[:n], y=rows.y[:n])


@functools.cache
def _load(name: str, folder: str | None) -> Any:
    return CASES[name].load(folder)


def setting(case: Case) -> tuple[float, float, float]:
    """Width, threshold and ridge. The peers have no ridge, and one would change the dictionary."""
    return case.paper.best["width"], case.paper.best["threshold"], 0.0


@dataclass(frozen=True)
class Timing:
    seconds: float  # the median
    spread: float  # (longest − shortest) / median


def race(contenders: Mapping[str, Callable[[], object]], repeats: int) -> dict[str, Timing]:
    """Time each in turn, round after round, so that a noisy moment is shared among them."""
    times: dict[str, list[float]] = {name: [] for name in contenders}
    for _ in range(repeats):
        for name, work in contenders.items():
            start = time.perf_counter()
            work()
            times[name].append(time.perf_counter() - start)
    medians = {name: statistics.median(values) for name, values in times.items()}
    return {name: Timing(medians[name], np.ptp(times[name]) / medians[name]) for name in times}


def checked_search(run: Run, name: str) -> tuple[SweepCV, tuple[Any, Any]]:
    case = CASES[name]
    search = case.search(n_splits=2 if run.quick else None).set_params(
        refit=False, device=run.device
    )
    if run.quick:
        search.param_grid = {key: values[-2:] for key, values in case.grid.items()}
    arguments = case.sweep_arguments(run.case_data(name))
    if not (check := search.fit(*arguments).verify()).agrees:
        raise AssertionError(f"the {name} sweep {check}")
    return search, arguments


def require_close(what: str, found: Floats, expected: Floats, tolerance: float = 1e-3) -> None:
    """The root mean square difference, as a share of the expected values' spread."""
    error = np.sqrt(np.mean((found - expected) ** 2)) / np.std(expected)
    if not error < tolerance:
        raise AssertionError(f"{what} is off by {error:.1e} from the reference: not timed")


def reference_model(width: float, threshold: float, ridge: float) -> ReferenceKRLS:
    return ReferenceKRLS(Kernel(width), threshold, ridge)


@dataclass(frozen=True)
class Limits:
    float64: float  # operations a second, in a large matrix product
    float32: float
    bandwidth: float  # bytes read and written a second, in a large copy

    def seconds_for(self, sum_of_m_squared: float) -> float:
        return sum_of_m_squared * (1 / self.float64 + 4 / self.float32)


@functools.cache
def limits(device: str) -> Limits:
    if device == "cpu":
        xp, n, wait = np, 2000, lambda: None
    else:
        import cupy as xp

        n, wait = 8192, xp.cuda.Device().synchronize

    def best(work: Callable[[], object]) -> float:
        return min(race({"": lambda: (work(), wait())}, 1)[""].seconds for _ in range(5))

    def rate(dtype: type) -> float:
        a, out = xp.full((n, n), 0.5, dtype), xp.empty((n, n), dtype)
        try:
            return 2 * n**3 / best(lambda: xp.matmul(a, a, out=out))
        except (ImportError, OSError, RuntimeError):  # Without cuBLAS only the limit is unknown.
            return np.nan

    source, target = xp.ones(2**26), xp.ones(2**26)
    copying = best(lambda: xp.copyto(target, source))
    return Limits(rate(np.float64), rate(np.float32), 2 * source.nbytes / copying)


def sum_of_m_squared(batch: KRLSBatch, X: Floats, y: Floats) -> float:
    """Train, and add up m² over all models and samples. A step counts at its smaller end."""
    total = 0.0
    for start in range(0, len(X), 64):
        total += float(np.sum(batch.dictionary_size**2)) * len(X[start : start + 64])
        batch.update(X[start : start + 64], y[start : start + 64])
    return total
