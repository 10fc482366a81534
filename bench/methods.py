"""All the methods side by side, and what an update's deviations and novelty cost."""

import itertools
from collections.abc import Iterator
from functools import partial
from typing import Any

import numpy as np

from bench.batches import STREAM_SETTING, stream_data
from bench.harness import Row, Run, race, require_close
from gpu_krls import KRLSBatch, diagnose
from gpu_krls.engines.interface import Floats
from gpu_krls.engines.kinds import METHODS
from gpu_krls.reference import reference_for

N_SAMPLES, CHANGE = 1500, 600
_OWN = {
    "ald": {"penalty": 1e-2},
    "tracker": {"forgetting": 0.99},
    "knlms": {"coherence": 0.95},
    "quantized": {"radius": 0.6},
    "extended": {"forgetting": 0.99},
}
_FILLING = {"ald": {"threshold": 1e-6}, "knlms": {"coherence": 0.99}, "quantized": {"radius": 0.1}}
_CALLS = 20


def learning_curves(n_runs: int, device: str) -> Floats:
    """(methods, samples): the mean squared error on random channels, each of which changes once."""
    random = np.random.default_rng(0)
    X = random.normal(size=(n_runs, N_SAMPLES, 3))
    taps = np.repeat(random.normal(size=(n_runs, 2, 3)), [CHANGE, N_SAMPLES - CHANGE], axis=1)
    y = np.tanh((X * taps).sum(axis=2) / 2) + 0.05 * random.normal(size=X.shape[:2])
    methods = [method for method in METHODS for _ in range(n_runs)]
    names = {name for own in _OWN.values() for name in own}
    own: Any = {name: [_OWN.get(one, {}).get(name, "auto") for one in methods] for name in names}
    batch = KRLSBatch(2.0, method=methods, max_dictionary=100, device=device, **own)
    online = batch.update(np.tile(X, (len(METHODS), 1, 1)), np.tile(y, (len(METHODS), 1)))
    return ((online.reshape(-1, *y.shape) - y) ** 2).mean(axis=1)


def _one_call_each(batch: KRLSBatch, calls: Iterator[tuple[Floats, Floats]], **asked: bool) -> None:
    for X, y in itertools.islice(calls, _CALLS):
        batch.update(X, y, **asked)


def _calls(X: Floats, y: Floats, length: int = 1) -> Iterator[tuple[Floats, Floats]]:
    parts = (slice(t, t + length) for t in range(0, X.shape[1], length))
    return itertools.cycle([(X[:, part].copy(), y[:, part].copy()) for part in parts])


def methods(run: Run) -> Iterator[Row]:
    n_runs = 2 if run.quick else 100
    squared = learning_curves(n_runs, run.device)
    X, y = stream_data(10 if run.quick else 1000, 600)
    works = {}
    for method in METHODS:
        own: Any = _FILLING.get(method, {})
        streams = KRLSBatch(0.8, method=method, max_dictionary=100, device=run.device, **own)
        online = streams.update(X[:, :500], y[:, :500])
        expected = reference_for(streams._learned.specs, 0).update(X[0, :500], y[0, :500])
        require_close(method, online[0], expected)
        works[method] = partial(_one_call_each, streams, _calls(X[:, 500:], y[:, 500:]))
    times = race(works, 3 * run.repeats)
    for number, (method, timing) in enumerate(times.items()):
        parts = slice(CHANGE - 100, CHANGE), slice(CHANGE + 100, CHANGE + 200), slice(-100, None)
        before, after, late = (float(np.sqrt(squared[number, part].mean())) for part in parts)
        yield {
            "method": method,
            **{"RMSE before the change": before, "100 to 200 after": after, "at the end": late},
            "KiB": diagnose(works[method].args[0]).state_bytes / 1024,
            "least m": int(works[method].args[0].dictionary_size.min()),
            "µs a sample": 1e6 * timing.seconds / len(X) / _CALLS,
            "× ald's speed": times["ald"].seconds / timing.seconds,
            "spread": timing.spread,
        }


def detail(run: Run) -> Iterator[Row]:
    for n_streams, length in (1, 1), (1000, 1), (20, 512):
        X, y = stream_data(min(n_streams, 4) if run.quick else n_streams, 1112)
        batch = KRLSBatch(*STREAM_SETTING[:2], penalty=1e-2, device=run.device)
        batch.update(X[:, :600], y[:, :600])
        work = partial(_one_call_each, batch, _calls(X[:, 600:], y[:, 600:], length))
        asked = partial(work, return_std=True, return_novelty=True)
        times = race({"plain": work, "asked": asked}, 7 * run.repeats)
        yield {
            "work": f"{len(X):,} streams, {length} rows a call",
            "× the time without": times["asked"].seconds / times["plain"].seconds,
            "spread": max(timing.spread for timing in times.values()),
        }
