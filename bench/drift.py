"""The methods with a budget: speed, error over a long run, and what float32 would cost."""

import warnings
from collections.abc import Iterator
from functools import partial

import numpy as np
import psutil
from sklearn.kernel_ridge import KernelRidge

from bench.batches import stream_data
from bench.harness import Row, Run, race, require_close
from gpu_krls import KRLSBatch, ModelFailedWarning, datasets
from gpu_krls.engines.interface import Floats
from gpu_krls.engines.kinds import METHODS
from gpu_krls.reference import Kernel, Tracker, reference_for
from gpu_krls.training.settings import specs_of

_REFERENCE_STREAMS = 10  # The loop's time is the same for every stream.
_WITH_A_BUDGET = [name for name, kind in METHODS.items() if kind.has_budget]


def budgets(run: Run) -> Iterator[Row]:
    X, y = stream_data(20 if run.quick else 1000, 400)

    def ours(method: str) -> Floats:
        return KRLSBatch(0.8, method=method, device=run.device).update(X, y)

    def looped(method: str) -> Floats:
        specs = specs_of({"width": 0.8, "method": method}, 1, X.shape[2], 1)
        return np.array(
            [reference_for(specs, 0).update(X[i], y[i]) for i in range(_REFERENCE_STREAMS)]
        )

    for method in _WITH_A_BUDGET:
        require_close(method, ours(method)[:_REFERENCE_STREAMS], looped(method), 1e-6)
        times = race(
            {"ours": partial(ours, method), "looped": partial(looped, method)}, run.repeats
        )
        rate = y.size / times["ours"].seconds
        yield {
            "work": f"{len(X):,} streams, {method}",
            "m": 100,
            "samples/s": rate,
            "× reference": rate * times["looped"].seconds / y[:_REFERENCE_STREAMS].size,
            "spread": times["ours"].spread,
        }


def long_window(run: Run) -> Iterator[Row]:
    batch, resident = KRLSBatch(4.0, method="sliding_window", device=run.device), []
    for chunk in range(3 if run.quick else 100):
        X, y = datasets.nonlinear_regression(10_000, seed=chunk)
        batch.update(X, y)
        resident.append(psutil.Process().memory_info().rss)
    oracle = KernelRidge(alpha=1e-2, kernel="rbf", gamma=0.5 / 16).fit(X[-100:], y[-100:])
    yield {
        "work": f"sliding window after {batch.samples_seen[0]:,} samples",
        "largest error against KernelRidge": float(
            np.abs(batch.predict(X)[0] - oracle.predict(X)).max()
        ),
        "KiB grown": (resident[-1] - resident[1]) / 1024,
    }


class _NarrowTracker(Tracker):
    """Rounds what the engines keep in the place of P, which is K − Σ, to float32."""

    def learn(self, x: Floats, y: Floats) -> Floats:
        prediction = super().learn(x, y)
        self.Sigma = self.K - (self.K - self.Sigma).astype(np.float32)
        return prediction


def narrow_budgets(run: Run) -> Iterator[Row]:
    """The largest change in a prediction, for targets of about 1."""
    n = 300 if run.quick else 3000
    ramp, chaos = np.linspace(0, 20, n), [part[0] for part in stream_data(1, n)]
    inputs = {"mackey-glass": (*chaos, 1e-2), "mackey-glass, ridge 1e-6": (*chaos, 1e-6)}
    inputs["sorted x, ridge 1e-6"] = ramp[:, None], np.sin(ramp), 1e-6
    for label, (X, y, ridge) in inputs.items():
        row: Row = {"work": label}
        for method in _WITH_A_BUDGET:
            batches = (
                KRLSBatch(0.8, ridge=ridge, method=method, precision=p, device="cpu")
                for p in ("double", "single")
            )
            with warnings.catch_warnings(action="ignore", category=ModelFailedWarning):
                error = np.abs(np.subtract(*(batch.update(X, y) for batch in batches))).max()
            row[f"{method} in float32"] = float(error) if np.isfinite(error) else "fails"
        exact, narrow = (
            kind(Kernel(0.8), ridge, 100, 0.999).update(X, y) for kind in (Tracker, _NarrowTracker)
        )
        yield row | {"only K − Σ in float32": float(np.abs(narrow - exact).max())}
