"""A short command waits for no import that it can do without."""

import subprocess
import sys

import numba
import pandas as pd
import pytest

from gpu_krls import KRLS, AutoForecaster, Forecaster, SweepCV
from gpu_krls.engines.cpu import engine, filters, loops, variance
from gpu_krls.models.series import intervals
from tests.support import smooth_problem

PROGRAM = """
import sys
from gpu_krls.cli.main import main
assert not main(sys.argv[1:])
print({"sklearn", "scipy.stats", "matplotlib", "cupy"} & sys.modules.keys(), file=sys.stderr)
"""


@pytest.mark.parametrize("kind", [KRLS, Forecaster, AutoForecaster])
def test_predict_needs_no_slow_import(run, tmp_path, kind):
    X, y = smooth_problem(300)
    table, line = pd.DataFrame(X, columns=list("abc")), "predict model"
    table.to_csv("rows.csv", index=False)
    if kind is KRLS:
        model, line = KRLS().fit(table, y), f"{line} rows.csv"
    else:
        (model := kind(horizon=3).fit(y)).predict_interval()
    model.save("model")
    command = [sys.executable, "-c", PROGRAM, *line.split(), "--device", "cpu"]
    done = subprocess.run(command, capture_output=True, text=True, check=True)
    assert (done.stdout, done.stderr) == (run(line).out, "set()\n")


def test_the_doctor_compiles_all_that_a_fit_can_need(run, monkeypatch):
    used = set()

    def noting(key, function):
        return lambda *given: used.add((key, *map(numba.typeof, given))) or function(*given)

    for module in loops, filters, variance, engine, intervals:
        for name, function in vars(module).items():
            if getattr(getattr(function, "_cache", None), "cache_path", None):
                monkeypatch.setattr(module, name, noting((module.__name__, name), function))
    run("doctor --device cpu")
    compiled, (X, y) = set(used), smooth_problem(350)
    assert len({key for key, *_ in compiled}) == 9
    promoted, tracker = {"penalty": 1e6, "threshold": 0.01}, {"method": "tracker", "width": 0.1}
    for precision in "mixed", "double", "single":
        for settings in promoted, tracker, {"width": 0.1}:
            KRLS(**settings, precision=precision).fit(X, y).predict(X[:1], return_std=True)
    late = KRLS(kernel="gaussian", width=1, penalty=1.0).fit(X[:, :2], y)
    assert late.status_ == "promoted"  # once it has entries to move
    Forecaster(horizon=3).fit(y).update(y[:2]).predict_interval()
    SweepCV(KRLS(), {"width": [1, 2]}, cv=2).fit(X, y).verify()
    SweepCV(Forecaster(3), {"threshold": [0.1]}, cv=2).fit(y)
    AutoForecaster(3).fit(y).past_forecasts()
    assert used == compiled
