"""What the command adds to a fit from Python: reading a large file, and writing the forecasts."""

import contextlib
import io
import tempfile
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import pandas as pd

from bench.growth import in_fresh_process, watch
from bench.harness import Row, Run, race, require_close
from gpu_krls import Forecaster
from gpu_krls.cli.main import main

_SETTING = {"lags": 7, "difference": 0, "width": 4.0, "threshold": 0.01}


def _wide(n_series: int) -> pd.DataFrame:
    random, days = np.random.default_rng(0), pd.date_range("2024-01-01", periods=150, name="ds")
    phases = 2 * np.pi * (np.arange(150)[:, None] / 7 + random.random(n_series))
    values = 100 + 20 * np.sin(phases) + random.normal(0, 5, phases.shape)
    return pd.DataFrame(values.round(2), days, [f"s{n:05}" for n in range(n_series)])


def _command(path: Path, *more: str) -> None:
    setting = [f"--{name}={value}" for name, value in _SETTING.items()]
    output = f"--output={path.with_suffix('.out')}"
    with contextlib.redirect_stderr(io.StringIO()) as messages:
        if main(["forecast", str(path), "--device=cpu", output, *setting, *more]):
            raise RuntimeError(messages.getvalue())


def _peak(path: Path, *more: str) -> float:
    return watch(lambda: _command(path, *more))[1]["peak MiB"]


def _row(run: Run, label: str, frame: pd.DataFrame, path: Path, *more: str) -> Row:
    def fit() -> Forecaster:
        return Forecaster(**_SETTING, device="cpu").fit(frame)

    frame.to_csv(path, index=False)
    _command(path, *more)
    found = pd.read_csv(path.with_suffix(".out"))["forecast"].to_numpy()
    require_close("the command", found, fit().predict()["forecast"].to_numpy(), 1e-9)
    times = race({"command": lambda: _command(path, *more), "fit": fit}, run.repeats)
    size = path.stat().st_size / 2**20
    models = fit()._learned._held_bytes / 2**20
    peak = in_fresh_process(_peak, path, *more)
    return {
        "work": label,
        "file MiB": size,
        "seconds": times["command"].seconds,
        "× Python's fit": times["command"].seconds / times["fit"].seconds,
        "peak MiB": peak,
        "models MiB": models,
        "(peak − models) / file": (peak - models) / size,
        "spread": max(timing.spread for timing in times.values()),
    }


def files(run: Run) -> Iterator[Row]:
    n_series = 60 if run.quick else 10_000
    wide = _wide(n_series).reset_index()
    long = wide.melt("ds", var_name="unique_id", value_name="y")[["unique_id", "ds", "y"]]
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "series.csv")
        yield _row(run, f"{n_series:,} series of 150 days, long", long, path)
        if not run.quick:
            yield _row(run, "the same, a column each", wide, path, "--target=all")
