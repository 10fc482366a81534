"""Each option does what its argument does in Python."""

import argparse
import io
import json
import re
from pathlib import Path
from unittest import mock

import numpy as np
import pandas as pd
import pytest

from gpu_krls import KRLS, AutoForecaster, Forecaster, SweepCV, __version__, load
from gpu_krls.cli.main import main
from gpu_krls.cli.parser import build_parser
from gpu_krls.engines.direct import blas
from gpu_krls.fixed_point import study_svm
from tests.auto.examples import weekly_sales
from tests.support import ROOT, assert_close, long_table, smooth_problem, waves

SALES = weekly_sales(90).round(2)
PLAIN = "--lags 3 --difference 1 --width 4 --threshold 1e-2 --no-verify"


def forecasts(result):
    return pd.read_csv(io.StringIO(result.out))["forecast"]


def test_every_option_is_in_some_test():
    (commands,) = (a for a in build_parser()._actions if isinstance(a, argparse._SubParsersAction))
    options = {
        action.option_strings[0]
        for parser in commands.choices.values()
        for action in parser._actions
        if action.option_strings
    }
    text = "".join(path.read_text("utf-8") for path in ROOT.glob("tests/**/test_*.py"))
    assert options - {"-h"} <= set(re.findall(r"--[a-z-]+", text))


def test_version(capsys):
    with pytest.raises(SystemExit):
        main(["--version"])
    assert capsys.readouterr().out == f"gpu-krls {__version__}\n"


def test_id_time_and_inputs_choose_among_columns(run):
    table = long_table(waves([60, 50])).rename(columns={"unique_id": "shop", "ds": "sold"})
    table = table.assign(price=np.cos(np.arange(110)), cost=np.arange(110) % 5.0)
    table.insert(0, "billed", table["sold"].to_numpy()[::-1])
    table.assign(region="north").to_csv("a.csv", index=False)
    result = run(f"forecast a.csv --target y --id shop --time sold --inputs price {PLAIN}")
    model = Forecaster(3, 1, 1, width=4, threshold=1e-2, id_col="shop", time_col="sold")
    expected = model.fit(table[["shop", "sold", "y", "price"]]).predict()
    assert_close(forecasts(result), expected["forecast"], 1e-6)
    assert [line[:13] for line in result.out.splitlines()[1:]] == ["s0,2021-03-02", "s1,2021-02-20"]


def test_season_reaches_the_model_and_the_baselines(run):
    SALES.to_csv("a.csv")
    found = forecasts(run("forecast a.csv --horizon 3 --season 5 --no-verify"))
    assert_close(found, AutoForecaster(3, 5).fit(SALES).predict(), 1e-9)
    assert np.abs(found - AutoForecaster(3).fit(SALES).predict().to_numpy()).max() > 1
    assert "seasonal naive (5)" in run(f"sweep a.csv --season 5 {PLAIN}").out


def test_freq_names_the_step_and_output_the_file(run):
    SALES[SALES.index.dayofweek < 5][:60].to_csv("a.csv")
    for option, n_weekend_days in ("", 0), ("--freq D", 2):
        assert not run(f"forecast a.csv --horizon 7 --no-verify --output b.csv {option}").out
        days = pd.read_csv("b.csv", parse_dates=["ds"])["ds"]
        assert (days.dt.dayofweek > 4).sum() == n_weekend_days


def test_separator_and_sheet(run):
    SALES.to_csv("a.csv")
    SALES.to_csv("b.csv", sep="~")
    with pd.ExcelWriter("c.xlsx") as book:
        (2 * SALES).to_excel(book, sheet_name="plan")
        SALES.to_excel(book, sheet_name="actual")
    expected = run(f"forecast a.csv {PLAIN}").out
    assert run(f"forecast b.csv --separator ~ {PLAIN}").out == expected
    assert run(f"forecast c.xlsx --sheet actual {PLAIN}").out == expected


def test_a_regressions_settings_reach_its_model(run):
    X, y = smooth_problem(80)
    pd.DataFrame(X, columns=list("abc")).assign(y=y).to_csv("a.csv", index=False)
    run(
        "sweep a.csv --target y --features all --kernel polynomial --degree 2 --ridge 0.01 "
        "--max-dictionary 7 --width 3 --threshold 1e-3 --precision double --save model"
    )
    expected = KRLS(3, 1e-3, 0.01, "polynomial", 7, degree=2, precision="double").fit(X, y)
    found = load("model").state()
    assert (len(found.theta), found.covariance.dtype) == (7, np.float64)
    assert_close(found.theta, expected.state().theta, 1e-9)


@pytest.mark.parametrize("solver", ["direct", "recursive"])
def test_the_solver_is_used_and_saved(run, solver):
    X, y = smooth_problem(120)
    pd.DataFrame(X, columns=list("abc")).assign(y=y).to_csv("a.csv", index=False)
    with mock.patch.object(blas, "add_gram", wraps=blas.add_gram) as add_gram:
        output = run(
            "sweep a.csv --target y --features all --width 2 --threshold 1e-2 --save model "
            f"--solver {solver}"
        )
    assert "agrees with the float64 reference" in output.out
    assert add_gram.called == (solver == "direct")
    assert load("model").solver == solver


def test_checkpoint_is_resumed_from(run):
    SALES.to_csv("a.csv")
    first, second = (run(f"sweep a.csv {PLAIN} --checkpoint kept").out for _ in range(2))
    assert any(Path("kept").iterdir())
    assert ("the checkpoint" in first, "the checkpoint" in second) == (False, True)


def test_mismatch_and_regularization_reach_the_study(run):
    X, y = smooth_problem(120)
    table = pd.DataFrame(X.round(2), columns=list("abc")).assign(y=(X[:, 0] > X[:, 1]) * 1)
    table.to_csv("a.csv", index=False)
    result = run("precision a.csv --target y --mismatch 0.2 --regularization 0.25 --json")
    X, y = table[list("abc")].to_numpy(), table["y"]
    expected = study_svm(X, y, mismatch=0.2, regularization=0.25)
    assert (
        json.loads(result.out)["bits"] == expected.bits._asdict() != study_svm(X, y).bits._asdict()
    )


def test_scored_outputs_are_those_that_count():
    X, y = smooth_problem(150)
    noise, grid = np.random.default_rng(0).normal(size=150), {"width": [0.5, 2, 30]}
    model = KRLS(threshold=1e-2)
    for output, target in enumerate([y, noise]):
        both = SweepCV(model, grid, cv=2, scored_outputs=[output]).fit(X, np.c_[y, noise])
        alone = SweepCV(model, grid, cv=2).fit(X, target)
        for column in "mean_test_score", "rmse":
            assert_close(both.cv_results_[column], alone.cv_results_[column], 1e-4)
    with pytest.raises(ValueError, match="outputs from 0 to 0"):
        SweepCV(model, grid, scored_outputs=[1]).fit(X, y)
