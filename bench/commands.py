"""The work that users give each command, as whole processes. See calls.py."""

import io
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

import gpu_krls
from bench.calls import Job, Work, daily, table_of

_SERIES = "series.csv --target y"
_ONE_SETTING = "--lags 7 --difference 1 --width 8 --threshold 1e-2"
_COARSE = "--width 2 --threshold 1e-1"  # a model that fits in few bits


def _write_files(folder: Path, n_rows: int, n_series: int) -> None:
    table = daily(n_series, n_rows + 1)
    table = table if n_series > 1 else table.drop(columns="unique_id")
    is_last = table["ds"] == table["ds"].max()
    table[~is_last].to_csv(folder / "series.csv", index=False)
    table[is_last].to_csv(folder / "tomorrow.csv", index=False)
    X, y = table_of(n_rows)
    pd.DataFrame(X, columns=list("abcd")).assign(y=y).to_csv(folder / "table.csv", index=False)


def _command(line: str, n_rows: int, n_series: int, first: str | None) -> Work:
    """`first` makes the model that the command uses, which is put back before each run."""
    folder = tempfile.TemporaryDirectory()
    _write_files(Path(folder.name), n_rows, n_series)
    checkout = Path(gpu_krls.__file__).parents[1]
    start = (
        f"import runpy, sys; sys.path.insert(0, {str(checkout)!r}); runpy.run_module('gpu_krls')"
    )

    def run(line: str) -> str:
        command = [sys.executable, "-c", start, *line.split()]
        done = subprocess.run(command, cwd=folder.name, capture_output=True, text=True)
        if done.returncode:
            raise RuntimeError(f"gpu-krls {line}: {done.stderr[-300:]}")
        return done.stdout

    model = Path(folder.name, "model.krls")
    if first:
        run(f"{first} --save model.krls")
    saved = model.read_bytes() if first else b""

    def work() -> Any:
        model.write_bytes(saved)
        printed = run(line)
        is_forecast = ",forecast," in printed.partition("\n")[0]
        return pd.read_csv(io.StringIO(printed))["forecast"].to_numpy() if is_forecast else np.nan

    return work


def jobs(quick: bool) -> Iterator[Job]:
    def job(
        label: str, line: str, size: tuple[int, int], first: str | None = None, same: bool = False
    ) -> Job:
        rows = f"{size[0]:,} rows" if size[1] == 1 else f"{size[1]:,} × {size[0]}"
        return Job(f"gpu-krls {label}, {rows}", partial(_command, line, *size, first), 1, same)

    small, long, many = (400, 1), (50_000, 1), (300, 2000)
    week, plain = (
        f"forecast {_SERIES} --horizon 7",
        f"forecast {_SERIES} --horizon 7 {_ONE_SETTING}",
    )
    yield job("predict, one setting", "predict model.krls", small, plain, True)
    if quick:
        return
    yield job("predict, default", "predict model.krls", small, week)
    regression = "sweep table.csv --target y --features a,b,c,d"
    yield job("predict, regression", "predict model.krls table.csv", small, regression)
    yield job("predict, one setting", "predict model.krls", many, plain)
    for size in small, many:
        yield job("update, one setting", "update model.krls tomorrow.csv", size, plain)
        yield job("update, default", "update model.krls tomorrow.csv", size, week)
    for size in small, many:
        yield job("forecast", week, size)
        yield job("backtest", f"backtest {_SERIES} --horizon 7", size)
    yield job("forecast --horizon 24", f"forecast {_SERIES} --horizon 24", long)
    for size in small, (5000, 1):
        yield job("sweep, series", f"sweep {_SERIES}", size)
        yield job("sweep, table", regression, size)
        yield job("precision", "precision model.krls table.csv", size, f"{regression} {_COARSE}")
    yield Job("gpu-krls doctor", partial(_command, "doctor", *small, None), 1, False)
    yield Job("gpu-krls --help", partial(_command, "--help", *small, None), 1, False)
