"""Forecasters and command models as a release saved them, with the data that they go on from.

`python -m tests.released_examples VERSION`, run with that release, writes its fixtures.
"""

import contextlib
import io
import json
import sys
import tempfile
import zipfile
from pathlib import Path

import numpy as np
import pandas as pd

from gpu_krls import KRLS, Forecaster
from gpu_krls.cli.main import main

N, LEARNED = 250, 240
_T = np.arange(N)
VALUES = (100 + 20 * np.sin(_T / 2) + 3 * np.cos(_T**2)).round(3)
DAYS = pd.date_range("2021-01-13", periods=N)
TABLE = pd.DataFrame({"a": np.sin(_T / 3), "b": np.cos(_T**2), "y": VALUES}).round(3)

INDEXES = {
    "daily": DAYS,
    "working-days": pd.bdate_range("2021-01-06 17:00", periods=N, normalize=False),
    "month-ends": pd.date_range("2000-02-29", periods=N, freq="ME"),
    "thirtieths": pd.DatetimeIndex(
        [pd.Timestamp("2000-01-30") + pd.DateOffset(months=n) for n in range(N)]
    ),
    "quarters": pd.date_range("1950-04-01", periods=N, freq="QS"),
    "periods": pd.period_range("1950Q1", periods=N, freq="Q"),
    "local-hours": pd.date_range("2021-10-21", periods=N, freq="h", tz="Europe/Rome"),
    "local-days": DAYS.tz_localize("America/New_York"),
    "years": pd.Index(range(1000, 1000 + 5 * N, 5)),
    "undated": None,
}

_SERIES = "forecast first.csv --lags 3 --difference 0 --width 4 --threshold 0.1"
_HOURS = pd.date_range("2021-10-21", periods=N, freq="h", tz="Europe/Rome")
_WEEKS = pd.date_range("2019-01-07", periods=N, freq="7D").strftime("%G%V")
_LONG = pd.DataFrame({"shop": np.tile(["007", "b"], N // 2), "v": VALUES})
FILES = {
    "day-first": (pd.DataFrame({"Date": DAYS.strftime("%d/%m/%Y"), "v": VALUES}), _SERIES),
    "offsets": (pd.DataFrame({"time": _HOURS, "v": VALUES}), _SERIES),
    "week-numbers": (pd.DataFrame({"ds": _WEEKS, "y": VALUES}), _SERIES),
    "wide": (TABLE.assign(date=DAYS), f"{_SERIES} --target a,y"),
    "inputs": (TABLE.assign(date=DAYS), f"{_SERIES} --inputs a"),
    "long": (_LONG.assign(date=DAYS[_T // 2]), f"{_SERIES} --id shop --inputs w --target v"),
    "long-undated": (_LONG, f"{_SERIES} --id shop"),
    "labelled": (pd.DataFrame({"label": [f"n{t}" for t in _T], "v": VALUES}), _SERIES),
    "regression": (
        TABLE.assign(label="x"),
        "sweep first.csv --features a,b --width 2 --threshold 0.1",
    ),
}
FILES["long"][0]["w"] = TABLE["a"]


LEVELS = TABLE.assign(
    wood=np.resize(["Oak", "None", "", "NA", "pine"], len(TABLE)),
    dry=np.arange(len(TABLE)) % 3 == 0,
)[["wood", "a", "dry", "b", "y"]]
"""version2-levels.krls is `sweep --features all` of its first rows, and version2.json has what it
predicted for all rows."""


def series_of(name):
    return VALUES if INDEXES[name] is None else pd.Series(VALUES, INDEXES[name])


def answers(model):
    table = model.predict_interval()
    return {"times": table.index.astype(str).tolist(), "values": table.to_numpy().tolist()}


def command(line):
    """What it writes to standard output."""
    with contextlib.redirect_stdout(io.StringIO()) as out:
        assert main(line.split()) == 0
    return out.getvalue()


def write_files(name):
    frame = FILES[name][0]
    frame[:LEARNED].to_csv("first.csv", index=False)
    frame.to_csv("all.csv", index=False)


def predictions(name):
    return command(f"predict {name}" + " all.csv" * (name == "regression"))


def _write_fixtures(archive):
    expected = {}
    for name in INDEXES:
        model = Forecaster(3, 2, 0, threshold=0.1).fit(series_of(name)[:LEARNED])
        model.save(name)
        archive.write(name)
        expected[name] = [answers(model), answers(model.update(series_of(name)[LEARNED:]))]
    for name, (_, line) in FILES.items():
        write_files(name)
        command(f"{line} --save {name}")
        archive.write(name)
        expected[name] = [predictions(name)]
        command(f"update {name} all.csv")
        expected[name].append(predictions(name))
    KRLS(threshold=0.01).fit(TABLE[["a", "b"]][:LEARNED], VALUES[:LEARNED]).save("table")
    archive.write("table")
    archive.writestr("expected.json", json.dumps(expected))


if __name__ == "__main__":
    path = Path(__file__).resolve().parent / f"fixtures/version{sys.argv[1]}-examples.zip"
    with (
        zipfile.ZipFile(path, "w", zipfile.ZIP_DEFLATED) as file,
        tempfile.TemporaryDirectory() as folder,
        contextlib.chdir(folder),
    ):
        _write_fixtures(file)
