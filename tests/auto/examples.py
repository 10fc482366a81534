"""Generated series whose future is known."""

import numpy as np
import pandas as pd


def weekly_sales(n=400, seed=0, noise=8):
    t = np.arange(n)
    clean = 200 + 0.1 * t + 35 * np.sin(2 * np.pi * t / 7)
    values = clean + np.random.default_rng(seed).normal(0, noise, n)
    return pd.Series(values, pd.date_range("2023-01-02", periods=n, name="ds"), name="y")


def growing(n_series, n=144, seed=0):
    """Monthly, with a season and noise in proportion to the level."""
    t, noise = np.arange(n)[:, None], np.random.default_rng(seed).normal(0, 0.04, (n, n_series))
    values = 100 * np.exp(0.015 * t) * (1 + 0.2 * np.sin(t * np.pi / 6)) * (1 + noise)
    return pd.DataFrame(values, pd.date_range("2010", periods=n, freq="MS"))


def promoted(n=300, seed=0):
    """A long table whose inputs explain nearly everything."""
    random, table = np.random.default_rng(seed), weekly_sales(n, seed, noise=2).reset_index()
    table["offer"], table["heat"] = (random.random(n) < 0.15) * 1, random.uniform(-1, 1, n)
    table["y"] += 60 * table["offer"] - 50 * table["heat"] ** 2
    return table


def hidden(table, count):
    """With the last targets yet to come."""
    return table.assign(y=table["y"].mask(table.index >= len(table) - count))


def coverage(bounds, truth):
    return np.mean((bounds["lower"].to_numpy() <= truth) & (truth <= bounds["upper"].to_numpy()))
