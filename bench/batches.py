"""Many models at once: large ones in blocks, and streams that take one sample a call."""

import itertools
from collections.abc import Iterator
from functools import partial

import numpy as np

from bench import dlib_peer
from bench.harness import Row, Run, limits, race, reference_model, require_close, setting
from gpu_krls import KRLSBatch, datasets
from gpu_krls.engines.interface import Floats
from gpu_krls.paper.cases import CASES

STREAM_SETTING = 0.8, 2e-3, 0.0  # m settles near 100
_WARM_UP, _CALLS = 600, 20


def trained_large_models(run: Run, n_models: int) -> tuple[KRLSBatch, Floats, Floats]:
    """Copies of one checked model whose dictionary has settled, and further rows for them."""
    rows, settings = run.rows("nonlinear", 100_000), setting(CASES["nonlinear"])
    n = len(rows.X) // 2
    one, batch = (KRLSBatch(*settings, n_models=k, device=run.device) for k in (1, n_models))
    checked = min(n, 5000)
    expected = reference_model(*settings).update(rows.X[:checked], rows.y[:checked])
    require_close("large models", one.update(rows.X[:checked], rows.y[:checked])[0], expected)
    one.update(rows.X[checked - 1 : n], rows.y[checked - 1 : n])
    batch.update(rows.X[:1], rows.y[:1])
    batch._engine.restore([one.state(0)] * n_models)
    further = slice(n, n + (256 if run.device == "cpu" else 2048))
    online = batch.update(rows.X[further], rows.y[further])
    require_close("copies", online[-1], one.update(rows.X[further], rows.y[further])[0], 1e-9)
    return batch, rows.X[further], rows.y[further]


def large_models(run: Run) -> Iterator[Row]:
    batch, X, y = trained_large_models(run, 8 if run.quick else 256)
    timing = race({"": partial(batch.update, X, y)}, run.repeats)[""]
    least = limits(run.device).seconds_for(len(X) * float(np.sum(batch.dictionary_size**2)))
    yield {
        "work": f"{batch.n_models} large models",
        "m": int(batch.dictionary_size[0]),
        "samples/s": batch.n_models * len(X) / timing.seconds,
        "share of limit": least / timing.seconds,
        "spread": timing.spread,
    }


def stream_data(n_streams: int, n: int) -> tuple[Floats, Floats]:
    """Each stream starts elsewhere in one Mackey-Glass series."""
    windows = np.lib.stride_tricks.sliding_window_view(datasets.mackey_glass(n_streams + n + 8), 8)
    rows = windows[np.arange(n_streams)[:, None] + np.arange(n)]
    return np.ascontiguousarray(rows[..., :-1]), rows[..., -1].copy()


def _one_call_each(model: object, calls: Iterator[tuple[Floats, Floats]]) -> None:
    for X, y in itertools.islice(calls, _CALLS):
        model.update(X, y)


def streams(run: Run) -> Iterator[Row]:
    for n_streams in (100,) if run.quick else (1000, 10_000):
        X, y = stream_data(n_streams, _WARM_UP + 1 + _CALLS * run.repeats)
        models = {"ours": KRLSBatch(*STREAM_SETTING, device=run.device)}
        if dlib_peer.library() and n_streams <= 1000:
            models["dlib"] = dlib_peer.Dlib(*STREAM_SETTING[:2], n_streams)
        for model in models.values():
            model.update(X[:, :_WARM_UP], y[:, :_WARM_UP])
        calls = [(X[:, t, None].copy(), y[:, t, None].copy()) for t in range(_WARM_UP, X.shape[1])]
        expected = [
            reference_model(*STREAM_SETTING).update(X[i], y[i])[_WARM_UP] for i in range(10)
        ]
        require_close("streams", models["ours"].update(*calls[0])[:10, 0], np.array(expected), 1e-4)

        times = race(
            {k: partial(_one_call_each, m, iter(calls[1:])) for k, m in models.items()}, run.repeats
        )
        ours, m = times.pop("ours"), models["ours"].dictionary_size
        # R is read once, and P is read and written once: triangles of 8 and 2 × 4 bytes.
        n_bytes = _CALLS * float(np.sum(8 * m * (m + 1)))
        yield {
            "work": f"{n_streams:,} streams, a sample a call",
            "m": int(m.mean()),
            "samples/s": n_streams * _CALLS / ours.seconds,
            **{f"× {label}": timing.seconds / ours.seconds for label, timing in times.items()},
            "share of limit": n_bytes / limits(run.device).bandwidth / ours.seconds,
            "spread": ours.spread,
        }
