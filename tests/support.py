"""Data and comparisons that many tests use."""

import os
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

from gpu_krls import datasets

ROOT = Path(__file__).parents[1]
SHARED = ROOT.parent / "shared"

# Absolute, for targets of about 1.
TOLERANCE = {"mixed": 2e-4, "double": 1e-7}


def shared_file(name):
    """From ../shared, or by its name alone from the folder GPU_KRLS_DATA."""
    folder = os.environ.get("GPU_KRLS_DATA")
    path = (
        next(Path(folder).rglob(Path(name).name), Path(folder, name)) if folder else SHARED / name
    )
    if not path.is_file():
        pytest.skip(f"{name} is absent from {folder or '../shared'}")
    return path


def assert_close(actual, expected, tolerance):
    """Unlike NumPy's default, NaN equals nothing and shapes must match."""
    assert np.shape(actual) == np.shape(expected)
    np.testing.assert_allclose(actual, expected, rtol=0, atol=tolerance, equal_nan=False)


def rmse(a, b):
    return float(np.sqrt(np.mean((np.asarray(a) - np.asarray(b)) ** 2)))


def smooth_problem(n=300, d=3, outputs=None, seed=0):
    rng = np.random.default_rng(seed)
    X = rng.uniform(-2, 2, (n, d))
    Y = np.sin(X @ rng.normal(size=(d, outputs or 1)) / d**0.5)
    Y += 0.05 * rng.normal(size=Y.shape)
    return X, Y if outputs else Y[:, 0]


def lagged(series, lags):
    """Rows of the last `lags` values, latest first, and the value that follows each."""
    windows = np.lib.stride_tricks.sliding_window_view(np.asarray(series), lags + 1)
    return windows[:, -2::-1], windows[:, -1]


def paper_sunspots():
    return datasets.sunspots(shared_file("data/SN_ms_tot_V2.0.csv"))["1750":"2017"]


def paper_nino():
    return datasets.nino(shared_file("data/nino34.long.data"))["1870":"2019"]


def kafbox_drift():
    table = np.genfromtxt(shared_file("expected/kafbox_drift.csv"), delimiter=",", names=True)
    return np.column_stack([table["x1"], table["x2"], table["x3"]]), table["y"], table


def waves(lengths):
    """Daily series by name, of different levels, sizes and periods."""
    noise = np.random.default_rng(0).normal
    return {
        f"s{i}": pd.Series(
            10**i % 997 * (3 + np.sin(np.arange(n) / (1 + i / 3)) + 0.05 * noise(size=n)),
            pd.date_range("2021-01-01", periods=n),
        )
        for i, n in enumerate(lengths)
    }


def long_table(series):
    return pd.concat(series, names=["unique_id", "ds"]).reset_index(name="y")


def regression_split(name, split=0):
    """Training and test rows of one of the standard tables."""
    data = np.load(shared_file(f"data/regression/{name}.npz"))
    train, test = data["train"][split], data["test"][split]
    return data["X"][train], data["y"][train], data["X"][test], data["y"][test]


def bumpy_problem(n, seed=0, noise=0.1):
    rng = np.random.default_rng(seed)
    X = rng.normal(size=(n, 3))
    return X, np.sin(X[:, 0]) + X[:, 1] * X[:, 2] / 2 + rng.normal(0, noise, n)
