"""This checkout beside another, on the same work in the same run. Results are compared first."""

from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path

import numpy as np
from sklearn.kernel_ridge import KernelRidge

from bench import batches, workloads
from bench.checkout import Checkout
from bench.harness import Row, Run, checked_search, race, require_close, setting
from gpu_krls import KRLS, KRLSBatch, SweepCV
from gpu_krls.engines.interface import Floats
from gpu_krls.paper.cases import CASES

Work = Callable[[], tuple[Floats, Floats]]
"""Returns results that may differ by rounding, and dictionaries that may not differ."""

_WIDTH, _RIDGE = 1.0, 0.1  # where every row is admitted


def _trained(make: Callable[[], KRLSBatch], X: Floats, y: Floats, times: int = 1) -> Work:
    def work() -> tuple[Floats, Floats]:
        for _ in range(times):
            batch = make()
            online = batch.update(X, y)
        return online[0, -1000:], batch.dictionary_size

    return work


def _paper_case(run: Run, name: str, n_outputs: int) -> Work:
    rows = run.rows(name, 20_000)
    Y = np.column_stack([np.roll(rows.y, -step) for step in range(n_outputs)])
    make = partial(KRLSBatch, *setting(CASES[name]), device=run.device)
    # Long enough that a message between processes does not count.
    return _trained(make, rows.X, Y, 20_000 // len(Y))


def _scattered(run: Run) -> tuple[Floats, Floats]:
    X = np.random.default_rng(0).normal(size=(200 if run.quick else 2000, 8))
    return X, np.sin(X.sum(axis=1))


def _all_admitted(run: Run) -> Work:
    return _trained(partial(KRLSBatch, _WIDTH, 1e-9, _RIDGE, device=run.device), *_scattered(run))


def _large_models(run: Run) -> Work:
    batch, X, y = batches.trained_large_models(run, 2 if run.quick else 256)
    return lambda: (batch.update(X, y)[0], batch.dictionary_size)


def _streams(run: Run, n_streams: int) -> Work:
    X, y = batches.stream_data(20 if run.quick else n_streams, 620)
    batch = KRLSBatch(*batches.STREAM_SETTING, device=run.device)
    batch.update(X[:, :600], y[:, :600])
    calls = [(X[:, t, None].copy(), y[:, t, None].copy()) for t in range(600, 620)]
    return lambda: ([batch.update(*call) for call in calls][-1], batch.dictionary_size)


def _sweep(run: Run) -> Work:
    search, arguments = checked_search(run, "mackey-glass")
    return lambda: (
        np.log(search.fit(*arguments).cv_results_["rmse"]),
        search.cv_results_["dictionary_size"],
    )


def _works(run: Run) -> Iterator[tuple[str, Callable[[], Work]]]:
    if run.device == "cuda":
        yield "256 large models", partial(_large_models, run)
        yield "mackey-glass sweep", partial(_sweep, run)
        yield "10,000 streams", partial(_streams, run, 10_000)
        yield "mackey-glass, one model", partial(_paper_case, run, "mackey-glass", 1)
        return
    for name in CASES:
        if run.case_data(name) is not None:
            yield name, partial(_paper_case, run, name, 1)
    for name in "mackey-glass", "lorenz", "sunspots":
        if run.case_data(name) is not None:
            yield f"{name}, 24 outputs", partial(_paper_case, run, name, 24)
    yield "every row admitted", partial(_all_admitted, run)
    yield "1,000 streams", partial(_streams, run, 1000)


def against(run: Run) -> Iterator[Row]:
    with Checkout(Path(__file__).parents[1]) as ours, Checkout(run.against) as other:
        for label, make in _works(run):
            (found, sizes), (expected, their_sizes) = ours.prepare(make), other.prepare(make)
            require_close(label, found, expected)
            contenders = {"": ours.repeat, "the other checkout": other.repeat}
            if label == "every row admitted":
                peer = KernelRidge(alpha=_RIDGE, kernel="rbf", gamma=0.5 / _WIDTH**2)
                contenders["KernelRidge"] = partial(peer.fit, *_scattered(run))
            times = race(contenders, run.repeats * (7 if run.device == "cpu" else 1))
            own = times.pop("")
            yield {
                "work": label,
                "m": int(sizes.max()),
                "same m": bool((sizes == their_sizes).all()),
                "seconds": own.seconds,
                **{f"× {name}": timing.seconds / own.seconds for name, timing in times.items()},
                "spread": max(timing.spread for timing in [own, *times.values()]),
            }


def _create_long_fit(run: Run, size: int, row_count: int) -> Callable[[], Floats]:
    X, y, test_X, _ = workloads.generate_table(run, row_count)
    model = KRLS(1.5, 1e-4, penalty=0.01, max_dictionary=size, device=run.device)
    return lambda: model.fit(X, y).predict(test_X)


def _create_grid(run: Run, size: int, row_count: int) -> Callable[[], Floats]:
    X, y, _, _ = workloads.generate_table(run, row_count)
    grid = {"width": [1.5, 3], "penalty": workloads.GRID_PENALTIES}
    search = SweepCV(KRLS(threshold=1e-4, max_dictionary=size), grid, cv=3, device=run.device)
    return lambda: search.fit(X, y).cv_results_["rmse"]


def solvers(run: Run) -> Iterator[Row]:
    """Long fits and grid sweeps whose dictionaries fill, where the direct solver is the default."""
    jobs = [("fit", _create_long_fit, size, 100_000) for size in (400, 1000)]
    jobs += [("fit", _create_long_fit, 2000, 40_000)]
    jobs += [
        ("2 widths × 6 penalties × 3 folds", _create_grid, size, 15_000) for size in (400, 1000)
    ]
    with Checkout(Path(__file__).parents[1]) as ours, Checkout(run.against) as other:
        for label, create, size, row_count in jobs:
            make = partial(create, run, size, row_count)
            require_close(label, ours.prepare(make), other.prepare(make))
            times = race({"ours": ours.repeat, "other": other.repeat}, run.repeats)
            yield {
                "work": label,
                "m": size,
                "rows": row_count,
                "seconds": times["ours"].seconds,
                "× the other checkout": times["other"].seconds / times["ours"].seconds,
                "spread": max(timing.spread for timing in times.values()),
            }
