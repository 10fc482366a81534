"""Invented data for the manual's examples. The same arguments always give the same values."""

import errno
import os
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pandas as pd

from gpu_krls.engines.interface import Floats

_LAST_DAY = "2024-06-30"
_WEEK = np.array([0.85, 0.8, 0.9, 0.95, 1.2, 1.45, 0.85])  # of a mean day, from Monday on
_DISTRICTS = {"centre": 4200, "harbour": 3400, "suburb": 2700}  # the price of a square metre


def _units_sold(days: pd.DatetimeIndex, usual: float, random: np.random.Generator) -> Floats:
    """A weekly cycle of the shop's own, on a level that grows and wanders."""
    week = _WEEK * random.normal(1, 0.05, 7)
    level = usual * np.exp(np.cumsum(random.normal(0.001, 0.008, len(days))))
    return np.round(level * week[days.day_of_week] * random.normal(1, 0.04, len(days)))


def sales(n_days: int = 182, seed: int = 0) -> pd.DataFrame:
    """One shop's daily sales, with a weekly cycle and slow growth.

    Parameters
    ----------
    n_days
        How many days there are. The last is 30 June 2024.
    seed
        Another seed gives another shop.

    Returns
    -------
    pandas.DataFrame
        A row for each day, with the columns `date` and `sales`.
    """
    days = pd.date_range(end=_LAST_DAY, periods=n_days)
    sold = _units_sold(days, 200, np.random.default_rng(seed))
    return pd.DataFrame({"date": days, "sales": sold.astype(int)})


def stores(n_stores: int = 3, n_days: int = 112, seed: int = 0) -> pd.DataFrame:
    """The daily sales of several stores, as a long table.

    Parameters
    ----------
    n_stores
        How many stores there are. Each has its own size and weekly cycle.
    n_days
        How many days most of them have. Every third store opened a quarter of the way in.
    seed
        Another seed gives other stores.

    Returns
    -------
    pandas.DataFrame
        A row for each store and day, with the columns `unique_id`, `ds` and `y`.
    """
    days, tables = pd.date_range(end=_LAST_DAY, periods=n_days), []
    for number, random in enumerate(np.random.default_rng(seed).spawn(n_stores), 1):
        sold = _units_sold(days, random.uniform(60, 600), random).astype(int)
        table = pd.DataFrame({"unique_id": f"store_{number}", "ds": days, "y": sold})
        tables.append(table if number % 3 else table[n_days // 4 :])
    return pd.concat(tables, ignore_index=True)


def houses(n_houses: int = 240, seed: int = 0) -> pd.DataFrame:
    """Houses for sale, whose price is not linear in their features: middle age is the cheapest.

    Parameters
    ----------
    n_houses
        How many houses there are.
    seed
        Another seed gives other houses.

    Returns
    -------
    pandas.DataFrame
        A row for each house: `area` in square metres, `age` in years, `district`, `price` in
        thousands, and `sold`, which is "yes" or "no". Small, new houses are the likeliest to sell.
    """
    random = np.random.default_rng(seed)
    area = np.round(random.triangular(35, 90, 240, n_houses))
    age = random.integers(0, 110, n_houses)
    district = random.choice(list(_DISTRICTS), n_houses)
    per_square_metre = np.array([_DISTRICTS[name] for name in district])
    wear = 0.35 * np.exp(-(((age - 50) / 28) ** 2))
    price = area * per_square_metre * (1 - wear) * random.normal(1, 0.04, n_houses) / 1000
    appeal = (120 - area) / 40 + (55 - age) / 40 + random.normal(0, 0.4, n_houses)
    return pd.DataFrame(
        {
            "area": area.astype(int),
            "age": age,
            "district": district,
            "price": np.round(price).astype(int),
            "sold": np.where(appeal > 0, "yes", "no"),
        }
    )


@dataclass(frozen=True)
class SampleFile:
    """A file that `write_samples` has put in place."""

    path: Path
    n_rows: int
    about: str
    is_new: bool  # False if the same file was already there


def _tables() -> Iterator[tuple[str, pd.DataFrame, str]]:
    shop = sales()
    yield "sales.csv", shop[:-1], "a shop's daily sales"
    yield "tomorrow.csv", shop[-1:], "that shop's next day"
    yield "stores.csv", stores(), "the daily sales of three stores"
    yield "houses.csv", houses(), "houses and their prices"


def _holds(path: Path, contents: bytes) -> bool:
    return path.is_file() and path.stat().st_size == len(contents) and path.read_bytes() == contents


def write_samples(folder: str | os.PathLike[str] = ".") -> list[SampleFile]:
    """Write the CSV files that the manual's examples read. No file is ever replaced.

    Parameters
    ----------
    folder
        Where they go. It is created if need be.

    Returns
    -------
    list of SampleFile
        sales.csv, tomorrow.csv, stores.csv and houses.csv.

    Raises
    ------
    FileExistsError
        If one of those names is taken by something else. Nothing has then been written.
    """
    folder, pending = Path(folder), []
    if os.path.lexists(folder) and not folder.is_dir():
        raise NotADirectoryError(errno.ENOTDIR, "it is not a folder", str(folder))
    for name, table, about in _tables():
        path, contents = folder / name, table.to_csv(index=False, lineterminator="\n").encode()
        is_new = not os.path.lexists(path)
        if not (is_new or _holds(path, contents)):
            why = "it exists and is not the sample, so nothing was written. Name another folder."
            raise FileExistsError(errno.EEXIST, why, str(path))
        pending.append((SampleFile(path, len(table), about, is_new), contents))

    folder.mkdir(parents=True, exist_ok=True)
    for sample, contents in pending:
        if sample.is_new:
            with open(sample.path, "xb") as file:  # Not even one that has only just appeared.
                file.write(contents)
    return [sample for sample, _ in pending]
