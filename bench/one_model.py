"""One model on each of the paper's cases, on one core, beside dlib and the printed recursion."""

from collections.abc import Iterator
from functools import partial
from typing import Any

import numpy as np

from bench import dlib_peer
from bench.harness import (
    Row,
    Run,
    limits,
    race,
    reference_model,
    require_close,
    setting,
    sum_of_m_squared,
)
from gpu_krls import KRLSBatch
from gpu_krls.paper.cases import CASES, TrainAndTest
from gpu_krls.reference import PrintedKRLS

_CHECKED_ROWS = 20_000


def _train(make: Any, rows: TrainAndTest) -> Any:
    model = make()
    model.update(rows.X, rows.y)
    return model


def _row(run: Run, name: str, rows: TrainAndTest, with_peers: bool) -> Row:
    width, threshold, ridge = setting(CASES[name])
    makers = {
        kind: partial(KRLSBatch, width, threshold, ridge, precision=kind, device="cpu")
        for kind in ("mixed", "double")
    }
    if with_peers:
        makers |= {
            f"printed {kind}": partial(PrintedKRLS, width, threshold, kind) for kind in makers
        }
    first = rows._replace(X=rows.X[:_CHECKED_ROWS], y=rows.y[:_CHECKED_ROWS])
    expected = _train(partial(reference_model, width, threshold, ridge), first).predict(rows.test_X)
    for label, make in makers.items():
        # The printed recursion's explicit inverse costs it some digits.
        found = np.ravel(_train(make, first).predict(rows.test_X))
        require_close(f"{name}, {label}", found, expected, 1e-2 if "printed" in label else 1e-4)
    if dlib_peer.library():
        makers["dlib"] = partial(dlib_peer.Dlib, width, threshold)

    counted = makers["mixed"]()
    least_seconds = limits("cpu").seconds_for(sum_of_m_squared(counted, rows.X, rows.y))
    repeats = run.repeats * (7 if len(rows.X) < 5000 else 1) if with_peers else 1
    times = race({label: partial(_train, make, rows) for label, make in makers.items()}, repeats)
    ours = times.pop("mixed")
    return {
        "work": f"{name}, {len(rows.X):,} samples",
        "m": int(counted.dictionary_size[0]),
        "samples/s": len(rows.X) / ours.seconds,
        **{f"× {label}": timing.seconds / ours.seconds for label, timing in times.items()},
        "share of limit": least_seconds / ours.seconds,
        "spread": max(timing.spread for timing in [ours, *times.values()]),
    }


def one_model(run: Run) -> Iterator[Row]:
    for name in CASES:
        if (rows := run.rows(name, 20_000)) is not None:
            yield _row(run, name, rows, with_peers=True)


def long_runs(run: Run) -> Iterator[Row]:
    for name in "nonlinear", "mackey-glass":
        yield _row(run, name, run.rows(name, 100_000), with_peers=False)


def prediction(run: Run) -> Iterator[Row]:
    rows, (width, threshold, ridge) = run.rows("mackey-glass", 5000), setting(CASES["mackey-glass"])
    X = np.tile(rows.test_X, (2 if run.quick else 50, 1))
    models = {"ours": _train(partial(KRLSBatch, width, threshold, ridge, device=run.device), rows)}
    expected = _train(partial(reference_model, width, threshold, ridge), rows).predict(rows.test_X)
    require_close("prediction", models["ours"].predict(rows.test_X)[0], expected, 1e-4)
    if dlib_peer.library():
        models["dlib"] = _train(partial(dlib_peer.Dlib, width, threshold), rows)
    times = race({label: partial(model.predict, X) for label, model in models.items()}, run.repeats)
    ours = times.pop("ours")
    yield {
        "work": f"predict {len(X):,} rows",
        "m": int(models["ours"].dictionary_size[0]),
        "samples/s": len(X) / ours.seconds,
        **{f"× {label}": timing.seconds / ours.seconds for label, timing in times.items()},
        "spread": ours.spread,
    }
