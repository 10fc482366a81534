"""The time that calls spend outside the engine, which no GPU shortens, beside another checkout."""

import contextlib
import statistics
import time
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any
from unittest import mock

import numpy as np
import pandas as pd

from bench import workloads
from bench.checkout import Checkout
from bench.harness import Row, Run
from bench.many import machines
from gpu_krls import KRLS, AutoForecaster, Forecaster
from gpu_krls.engines.cpu.engine import CpuEngine

Work = Callable[[], object]

_ENGINE_METHODS = ("train", "evidence", "predict", "predict_std", "error_sums", "raise_penalties")
_ROW_CALLS = 2000


def _generate_table(row_count: int, feature_count: int) -> tuple[Any, Any]:
    random = np.random.default_rng(0)
    X = random.normal(size=(row_count, feature_count))
    return X, np.sin(X[:, 0]) + random.normal(0, 0.1, row_count)


def _create_fixed_ids(run: Run) -> Work:
    id_count = workloads.scale_count(run, 5000, 4)
    X, y = _generate_table(50 * id_count, 4)
    frame = pd.DataFrame(X).add_prefix("x").assign(id=np.arange(id_count).repeat(50))
    return partial(KRLS(id_col="id", width=2, penalty=0.1, device="cpu").fit, frame, y)


def _create_tuned_ids(run: Run) -> Work:
    X, y, new_X, _ = machines(*((4, 3, False, 60) if run.quick else (500, 3, False)))
    return lambda: KRLS(id_col="id", device="cpu").fit(X, y).predict(new_X)


def _create_long_table(run: Run) -> Work:
    model = KRLS(width=3, penalty=0.1, max_dictionary=32, device="cpu")
    return partial(model.fit, *_generate_table(workloads.scale_count(run, 1_000_000), 8))


def _create_forecast(model_class: Any, run: Run) -> Work:
    panel = workloads.generate_panel(
        workloads.scale_count(run, 1000, 3), workloads.scale_count(run, 500)
    )
    return lambda: model_class(horizon=7, device="cpu").fit(panel).predict()


def _create_row_calls(column_role: str, container: str, run: Run) -> Work:
    X, y = _generate_table(500, 4)
    X[:, 0] = np.arange(len(X)) % 3
    frame = pd.DataFrame(X).add_prefix("x")
    if column_role != "numbers":
        frame["x0"] = "m" + frame["x0"].astype(str)
    data: Any = X if container == "array" else frame
    id_col = {"array": 0}.get(container, "x0") if column_role == "id" else None
    model = KRLS(id_col=id_col, device="cpu").fit(data, y)
    row = frame.iloc[0].to_dict() if container == "dict" else data[:1]
    try:
        model.predict(row)
    except ValueError:  # The other checkout takes no dict.
        row = data[:1]
    return lambda: [model.predict(row) for _ in range(workloads.scale_count(run, _ROW_CALLS, 2))]


_WORK = {
    "5,000 ids of 50 rows, given settings": _create_fixed_ids,
    "500 ids, tuned": _create_tuned_ids,
    "1,000,000 × 8, 32 entries": _create_long_table,
    "Forecaster, 1,000 series": partial(_create_forecast, Forecaster),
    "AutoForecaster, 1,000 series": partial(_create_forecast, AutoForecaster),
    **{
        f"{_ROW_CALLS:,} rows singly: {role}, {container}": partial(
            _create_row_calls, role, container
        )
        for role, containers in (
            ("numbers", ("array", "frame")),
            ("id", ("array", "dict", "frame")),
            ("text", ("dict", "frame")),
        )
        for container in containers
    },
}


def _measure_work(create_work: Callable[[], Work], times_engine: bool) -> tuple[float, float]:
    """Return the seconds in all, and those outside the engine's methods."""
    work = create_work()
    engine_seconds = []
    depth = 0

    def time_method(method: Callable[..., Any]) -> Callable[..., Any]:
        def call(*args: Any, **kwargs: Any) -> Any:
            nonlocal depth
            depth += 1
            start = time.process_time()
            result = method(*args, **kwargs)
            depth -= 1
            engine_seconds.append((time.process_time() - start) * (depth == 0))
            return result

        return call

    with contextlib.ExitStack() as stack:
        for name in _ENGINE_METHODS * times_engine:
            timed = time_method(getattr(CpuEngine, name))
            stack.enter_context(mock.patch.object(CpuEngine, name, timed))
        start = time.process_time()
        work()
        seconds = time.process_time() - start
    return seconds, seconds - sum(engine_seconds)


def host_time(run: Run) -> Iterator[Row]:
    """The direct solver's arithmetic counts as outside the engine."""
    with Checkout(Path(__file__).parents[1]) as ours, Checkout(run.against) as other:
        for label, create_work in _WORK.items():
            is_fit = "singly" not in label  # The timers would slow down a short call.
            measure = partial(_measure_work, partial(create_work, run), is_fit)
            rounds = [
                [checkout.submit(measure).result() for checkout in (ours, other)]
                for _ in range(1 + run.repeats)
            ]
            (seconds, outside), (other_seconds, other_outside) = np.median(rounds[1:], axis=0)
            own_seconds = [own[0] for own, _ in rounds[1:]]
            yield {
                "work": label,
                "seconds": seconds,
                "× the other checkout": other_seconds / seconds,
                "seconds outside": outside if is_fit else "–",
                "fraction of the other's": outside / other_outside if is_fit else "–",
                "spread": np.ptp(own_seconds) / statistics.median(own_seconds),
            }
