"""The paper's two measured series, from their publishers' own files."""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pandas as pd

from gpu_krls.models.docstrings import documented


@dataclass(frozen=True)
class Publication:
    file_name: str
    publisher: str
    folder_url: str

    @property
    def url(self) -> str:
        return self.folder_url + self.file_name


SOURCES = {
    "sunspots": Publication(
        "SN_ms_tot_V2.0.csv",
        "WDC-SILSO, Royal Observatory of Belgium, Brussels",
        "https://www.sidc.be/SILSO/DATA/",
    ),
    "nino": Publication(
        "nino34.long.data",
        "NOAA PSL, from Met Office HadISST",
        "https://psl.noaa.gov/data/timeseries/month/data/",
    ),
}


@documented
def sunspots(path: str | Path | None = None) -> pd.Series:
    """Read the smoothed monthly sunspot number.

    It is published by WDC-SILSO, Royal Observatory of Belgium, Brussels.

    Parameters
    ----------
    path : str or Path, optional
        The file `SN_ms_tot_V2.0.csv`, or the folder that holds it. By default the file is
        downloaded once, and cached.

    Returns
    -------
    Series of shape (months,)
        The numbers, indexed by the first day of each month. A missing one is NaN.

    Raises
    ------
    FileNotFoundError
        If the file is not there, or cannot be downloaded.

    References
    ----------
    {lee}

    Examples
    --------
    >>> from gpu_krls import datasets
    >>> series = datasets.sunspots()["1750":"2017"]  # doctest: +SKIP
    """
    return _read("sunspots", path, _parse_sunspots)


@documented
def nino(path: str | Path | None = None) -> pd.Series:
    """Read the monthly sea surface temperature of the Niño 3.4 region.

    It is published by NOAA PSL, from the Met Office's HadISST.

    Parameters
    ----------
    path : str or Path, optional
        The file `nino34.long.data`, or the folder that holds it. By default the file is downloaded
        once, and cached.

    Returns
    -------
    Series of shape (months,)
        The temperatures in °C, indexed by the first day of each month. A missing one is NaN.

    Raises
    ------
    FileNotFoundError
        If the file is not there, or cannot be downloaded.

    References
    ----------
    {lee}

    Examples
    --------
    >>> from gpu_krls import datasets
    >>> series = datasets.nino()["1870":"2019"]  # doctest: +SKIP
    """
    return _read("nino", path, _parse_nino)


def _parse_sunspots(path: Path) -> pd.Series:
    year, month, value = np.loadtxt(path, delimiter=";", usecols=(0, 1, 3), ndmin=2).T
    dates = pd.to_datetime({"year": year, "month": month, "day": 1})
    return pd.Series(np.where(value < 0, np.nan, value), pd.DatetimeIndex(dates, freq="MS"))


def _parse_nino(path: Path) -> pd.Series:
    first, last = np.loadtxt(path, dtype=int, max_rows=1)
    table = np.loadtxt(path, skiprows=1, max_rows=last - first + 1, ndmin=2)
    if table.shape != (last - first + 1, 13):
        raise ValueError(f"it should have 12 months for each year from {first} to {last}")
    values = table[:, 1:].ravel()
    dates = pd.date_range(f"{first}-01-01", periods=len(values), freq="MS")
    return pd.Series(np.where(values < -99, np.nan, values), dates)


def _read(name: str, path: str | Path | None, parse: Callable[[Path], pd.Series]) -> pd.Series:
    source = SOURCES[name]
    file = _download(source) if path is None else Path(path)
    if file.is_dir():
        file /= source.file_name
    if not file.is_file():
        raise FileNotFoundError(f"{file} is not there. {source.publisher} has it at {source.url}")
    try:
        return parse(file).rename(name)
    except (ValueError, TypeError) as error:
        if path is None:
            file.unlink()  # An error page must not stay in the cache.
        raise ValueError(f"{file} is not laid out as {source.url} is: {error}") from error


def _download(source: Publication) -> Path:
    import pooch

    try:
        # The publishers add a month at a time, so there is no fixed hash to check.
        return Path(pooch.retrieve(source.url, None, source.file_name, pooch.os_cache("gpu_krls")))
    except OSError as error:
        raise FileNotFoundError(
            f"{source.url} could not be downloaded ({type(error).__name__}). "
            "Fetch it by other means and give its folder."
        ) from error
