"""The work that users give each Python interface. It must also run on earlier checkouts."""

import itertools
import tempfile
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

import gpu_krls
from bench.batches import STREAM_SETTING, stream_data
from gpu_krls import KRLS, Forecaster, KRLSBatch, SweepCV, datasets
from gpu_krls.engines.interface import Floats

Work = Callable[[], Any]
"""Does its job's calls, and returns numbers by which two checkouts can be compared."""

ROW_SETTING = 0.675, 1e-3, 0.0  # m settles near 190
SETTLING_ROWS = 3000
_PLAIN = {"lags": 7, "threshold": 1e-2}  # the same model in every release


@dataclass(frozen=True)
class Job:
    label: str
    make: Callable[[], Work]
    calls: int = 1
    is_comparable: bool = True  # False where the defaults choose the model


def one_stream(n: int) -> tuple[Floats, Floats]:
    X, y = stream_data(1, SETTLING_ROWS + n)
    return X[0], y[0]


def daily(n_series: int, length: int) -> pd.DataFrame:
    """Weekly cycles on slow drifts, with noise, as a long table."""
    random, t = np.random.default_rng(n_series), np.arange(length)
    cycles = np.sin(2 * np.pi * (t + random.integers(7, size=(n_series, 1))) / 7)
    noise = random.normal(size=(2, n_series, length))
    y = 100 + 10 * cycles + 2 * noise[0] + 0.3 * noise[1].cumsum(axis=1)
    days = pd.date_range("1890-01-01", periods=length)
    ids = np.repeat([f"s{number}" for number in range(n_series)], length)
    return pd.DataFrame({"unique_id": ids, "ds": np.tile(days, n_series), "y": y.ravel().round(3)})


def _each(call: Callable[..., Any], arguments: Iterator[tuple], count: int, result: Work) -> Work:
    def work() -> Any:
        for one in itertools.islice(arguments, count):
            call(*one)
        return result()

    return work


def _single_rows(kind: str, method: str, count: int) -> Work:
    X, y = one_stream(count)
    if kind == "KRLSBatch":
        (model := KRLSBatch(*ROW_SETTING, device="cpu")).update(X, y)
    else:
        settings = {} if kind == "KRLS()" else {"scale": False}
        model = KRLS(*ROW_SETTING * bool(settings), device="cpu", **settings).fit(X, y)
    arrays = (X,) if method == "predict" else (X, y)
    rows = [tuple(array[t : t + 1].copy() for array in arrays) for t in range(-count - 1, -1)]
    return _each(getattr(model, method), itertools.cycle(rows), count, lambda: model.predict(X[:9]))


def _single_values(settings: dict[str, Any], dated: bool, count: int, rounds: int) -> Work:
    series = daily(1, 1000 + count * rounds).set_index("ds")["y"].asfreq("D")
    y = series if dated else series.to_numpy()
    model = Forecaster(device="cpu", **settings).fit(y[:1000])
    values = iter([(y[t : t + 1],) for t in range(1000, len(y))])
    return _each(model.update, values, count, lambda: np.asarray(model.predict()))


def _streams(n_streams: int, count: int) -> Work:
    X, y = stream_data(n_streams, 600 + count)
    batch = KRLSBatch(*STREAM_SETTING, device="cpu")
    batch.update(X, y)
    rows = [(X[:, t, None].copy(), y[:, t, None].copy()) for t in range(-count, 0)]
    return _each(batch.update, itertools.cycle(rows), count, lambda: batch.dictionary_size)


def _forecaster(kind: str, horizon: int) -> Any:
    if kind == "AutoForecaster":
        return gpu_krls.AutoForecaster(horizon, device="cpu")
    return Forecaster(horizon=horizon, device="cpu", **({} if kind == "Forecaster()" else _PLAIN))


def _fit_series(kind: str, n_series: int, length: int) -> Work:
    table = daily(n_series, length)
    return lambda: _forecaster(kind, 7).fit(table).predict()["forecast"].to_numpy()


def _backtest(kind: str, n_series: int) -> Work:
    table = daily(n_series, 300)
    return lambda: gpu_krls.backtest(_forecaster(kind, 7), table)["forecast"].to_numpy()


def _many_series(
    kind: str, n_series: int, horizon: int, method: str, rounds: int, length: int = 300
) -> Work:
    days = [rows for _, rows in daily(n_series, length + rounds).groupby("ds")]
    model, later = _forecaster(kind, horizon).fit(pd.concat(days[:length])), iter(days[length:])
    if method == "predict_interval":
        return lambda: model.predict_interval()["forecast"].to_numpy()
    if method == "update":
        return lambda: np.asarray(model.update(next(later)).dictionary_size_)
    return lambda: model.update(next(later)).predict()["forecast"].to_numpy()


def table_of(n_rows: int) -> tuple[Floats, Floats]:
    X = np.random.default_rng(n_rows).normal(size=(n_rows, 5))
    return X[:, :4], np.sin(X[:, 0]) * X[:, 1] + np.tanh(X[:, 2] + X[:, 3]) + X[:, 4] / 10


def _fit_table(settings: dict[str, Any], n_rows: int) -> Work:
    X, y = table_of(n_rows)
    return lambda: KRLS(device="cpu", **settings).fit(X, y).predict(X[:100])


def _predict_table(n_rows: int) -> Work:
    X, y = table_of(n_rows)
    return partial(KRLS(threshold=1e-2, device="cpu").fit(X[:2000], y[:2000]).predict, X)


def _sweep(kind: str, n_rows: int) -> Work:
    grid = {"width": [2, 3, 5, 8], "threshold": [1e-3, 1e-2]}
    if kind == "KRLS":
        model, arguments = KRLS(device="cpu"), table_of(n_rows)
    else:
        model, arguments = Forecaster(7, device="cpu"), (datasets.mackey_glass(n_rows),)
    return lambda: np.log(SweepCV(model, grid, cv=5).fit(*arguments).cv_results_["rmse"])


def _saved(n_series: int, method: str) -> Work:
    model, folder = _forecaster("plain", 7).fit(daily(n_series, 300)), tempfile.TemporaryDirectory()

    def work() -> Any:
        path = Path(folder.name, "model.krls")
        if method == "save" or not path.exists():
            model.save(path)
        return np.asarray((gpu_krls.load(path) if method == "load" else model).dictionary_size_)

    return work


def jobs(quick: bool, rounds: int) -> Iterator[Job]:
    """`rounds` is how often each job's work may be done."""
    count, many, large = (20, 20, 600) if quick else (1000, 2000, 50_000)
    for kind, learn in ("KRLSBatch", "update"), ("KRLS", "partial_fit"), ("KRLS()", "partial_fit"):
        for method in learn, "predict":
            make = partial(_single_rows, kind, method, count)
            yield Job(f"{kind}.{method}, one row", make, count, kind != "KRLS()")
    for kind, settings in ("Forecaster", _PLAIN), ("Forecaster(horizon=7)", {"horizon": 7}):
        for dated in False, True:
            make = partial(_single_values, settings, dated, count // 2, rounds)
            label = f"{kind}.update, one {'dated ' * dated}value"
            yield Job(label, make, count // 2, settings is _PLAIN)
    yield Job(f"{many // 2:,} streams, a sample each", partial(_streams, many // 2, 20), 20)
    for horizon, method in itertools.product((1, 7), ("update", "predict_interval")):
        make = partial(_many_series, "Forecaster", many, horizon, method, rounds)
        yield Job(f"Forecaster.{method}, {many:,} series, horizon {horizon}", make)
    make = partial(_many_series, "Forecaster", many, 7, "update", rounds, 150)
    yield Job(f"Forecaster.update, {many:,} series that are still calibrating", make)
    for n_series in 1, many // 2:
        for kind in "Forecaster", "Forecaster()", "AutoForecaster":
            make, label = partial(_fit_series, kind, n_series, 500), f"{n_series:,} × 500"
            yield Job(f"{kind}.fit, {label}", make, 1, kind == "Forecaster")
        make = partial(_many_series, "AutoForecaster", n_series, 7, "update and predict", rounds)
        yield Job(f"AutoForecaster.update and predict, {n_series:,} series", make, 1, False)
        for method in "save", "load":
            yield Job(f"{method}, {n_series:,} series", partial(_saved, n_series, method))
    n_series = min(many, 300)
    make = partial(_fit_series, "Forecaster()", n_series, 300)
    yield Job(f"Forecaster().fit, {n_series} × 300", make, 1, False)
    for kind in "Forecaster()", "AutoForecaster":
        make = partial(_backtest, kind, n_series)
        yield Job(f"backtest({kind}), {n_series} × 300", make, 1, False)
    for n_rows in 300, large:
        yield Job(f"KRLS.fit, {n_rows:,} rows", partial(_fit_table, {"threshold": 1e-2}, n_rows))
        yield Job(f"KRLS().fit, {n_rows:,} rows", partial(_fit_table, {}, n_rows), 1, False)
        yield Job(f"KRLS.predict, {n_rows:,} rows", partial(_predict_table, n_rows))
    for kind, n_rows in itertools.product(("KRLS", "Forecaster"), (300, max(large // 10, 400))):
        yield Job(f"SweepCV({kind}), 8 settings, {n_rows:,} rows", partial(_sweep, kind, n_rows))
