"""`forecast` with no settings, and `backtest`."""

import io
import json
import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pandas as pd

from gpu_krls import AutoForecaster, Forecaster, backtest, load
from gpu_krls.text import number_text
from tests.auto.examples import growing, hidden, promoted, weekly_sales
from tests.support import ROOT, assert_close

SALES = weekly_sales(120).round(2)


def table_of(result):
    return pd.read_csv(io.StringIO(result.out))


def test_the_default_is_pythons_with_a_comparison_and_a_check(run):
    SALES[:-1].to_csv("a.csv")
    result = run("forecast a.csv --horizon 3 --save model --report a.html")
    expected = AutoForecaster(3).fit(SALES[:-1]).predict_interval()
    assert_close(table_of(result)[["forecast", "lower", "upper"]], expected, 1e-9)
    for words in "Season 7", "Backtest of 1 series at 10 origins", "seasonal naive (7)", " agrees":
        assert words in result.err
    assert Path("a.html").read_text().count("<img") == 3
    assert run("predict model").out == result.out
    SALES.to_csv("a.csv")
    assert "learned 1 new" in run("update model a.csv").err
    assert_close(
        table_of(run("predict model"))["forecast"], AutoForecaster(3).fit(SALES).predict(), 1e-9
    )
    assert "keeps no weights" in run("precision model a.csv", 1).err


def test_a_setting_asks_for_a_sweep(run):
    SALES.to_csv("a.csv")
    assert "settings ×" in run("forecast a.csv --lags 7 --width 4 --save model").err
    assert type(load("model")) is Forecaster


def test_a_wild_value_is_named_by_its_line_also_in_an_update(run):
    wild = SALES.mask(SALES.index.isin(SALES.index[[50, 115]]), SALES * 10)
    wild[:100].to_csv("a.csv")
    assert "at 2023-02-21 in 'y' (line 52)" in run("forecast a.csv --save model").err
    assert "mistakes" not in run("forecast a.csv --keep-outliers --no-verify").err
    wild[100:].to_csv("b.csv")
    notes = run("update model b.csv").err
    assert "(line 17)" in notes
    assert "2023-02-21" not in notes


def test_inputs_for_the_horizon_come_in_the_file_or_later(run):
    table = promoted(120).round(3)
    hidden(table[:-3], 3).to_csv("a.csv", index=False)
    result = run("forecast a.csv --horizon 3 --save model")
    assert "Inputs 'offer', 'heat'" in result.err
    assert "gaps" not in result.err
    assert_close(table_of(result)["forecast"], table["y"][-6:-3], 15)
    assert "Inputs" not in run("forecast a.csv --horizon 3 --inputs none --no-verify").err
    assert "needs 'offer' for 2023-04-29" in run("forecast a.csv --horizon 4 --inputs offer", 1).err

    table[-6:-3].to_csv("b.csv", index=False)
    run("update model b.csv")
    assert "for 2023-04-29, 2023-04-30, 2023-05-01" in run("predict model", 1).err
    table[-3:].drop(columns="y").to_csv("c.csv", index=False)
    expected = AutoForecaster(3).fit(hidden(table, 3)).predict()["forecast"]
    assert_close(table_of(run("predict model c.csv"))["forecast"], expected, 1e-9)


def test_inputs_with_no_future_count_by_their_past(run):
    driver = np.random.default_rng(0).normal(size=121)
    pd.DataFrame({"x": driver[1:], "sold": driver[:-1]}).to_csv("a.csv", index=False)
    result = run("forecast a.csv --target sold --inputs x")
    assert "only their past" in result.err
    assert_close(table_of(result)["forecast"], driver[-1:], 0.1)


def test_the_backtest_gives_pythons_rows_and_scores_them(run):
    table = (30 * growing(2, 60)).set_axis(["=a", "<b>"], axis=1).rename_axis("month")
    table.to_csv("a.csv")
    command = "backtest a.csv --target all --horizon 3 --windows 2 --step 1"
    result = run(f"{command} -o rows.csv --report a.html")
    rows, expected = (
        pd.read_csv("rows.csv"),
        backtest(AutoForecaster(3), table, n_windows=2, step=1),
    )
    assert_close(rows.iloc[:, 3:], expected.iloc[:, 3:], 1e-6)
    assert rows["unique_id"][0] == "'=a"
    assert all(words in result.out for words in ("coverage", "By step", "By series", "linear"))
    assert "<b>" not in Path("a.html").read_text()
    scores = json.loads(run(f"{command} --json --lags 3").out)
    assert (scores["origins"], len(scores["by_step"])) == (2, 3 * 4)
    assert "one value for --lags" in run(f"{command} --lags 3,4", 1).err


def test_numbers_have_no_needless_exponent():
    values = 1160.4, 999.9, 12.34, 0.00123, 2e6, -45678, 0, 1e-7, 1e20
    expected = ["1,160", "1,000", "12.3", "0.00123", "2,000,000", "-45,678", "0", "1e-07", "1e+20"]
    assert list(map(number_text, values)) == expected


def test_flags_are_inputs_and_a_column_that_falls_short_is_named(run):
    table = hidden(promoted(120).round(3), 3)
    expected = AutoForecaster(3).fit(table).predict()["forecast"]
    for words in (False, True), ("no", "Yes"):
        table.assign(offer=table["offer"].map(dict(enumerate(words)))).to_csv("a.csv", index=False)
        assert_close(
            table_of(run("forecast a.csv --horizon 3 --no-verify"))["forecast"], expected, 1e-9
        )
    assert "'offer', 'heat' is not an input" in run("forecast a.csv --horizon 4 --no-verify").err


def test_an_update_counts_values_and_not_gaps(run):
    SALES[:100].to_csv("a.csv")
    assert "Season 7 and 14" in run("forecast a.csv --season 14,7,500 --no-verify --save model").err
    for rows in slice(103, 105), slice(100, 102):
        SALES[rows].to_csv("b.csv")
        assert "learned 2 new samples" in run("update model b.csv").err


def test_missing_cells_are_counted_among_the_values(run):
    table = pd.DataFrame(np.arange(60.0).reshape(3, 20) + 5, [*"abc"], range(2001, 2021))
    table.iloc[0, :5] = np.nan
    table.to_csv("a.csv", index_label="region")
    assert "5 of 60 values are missing" in run("forecast a.csv --no-verify").err


def test_the_point_can_be_the_median(run):
    y = np.random.default_rng(0).lognormal(0, 1, 500)
    pd.Series(y, pd.date_range("2023", periods=500, name="date"), name="y").to_csv("a.csv")
    mean, median = (
        pd.read_csv(io.StringIO(run(f"forecast a.csv --no-verify {option}").out))["forecast"][0]
        for option in ("", "--point median")
    )
    assert mean > 1.3 * median
    for command in "forecast", "backtest":
        assert "automatic model" in run(f"{command} a.csv --point median --lags 3", 1).err


def test_a_terminal_that_has_only_ascii_gets_the_results(tmp_path):
    rows = "".join(f"{n},{n % 7 + n}\n" for n in range(40))
    (tmp_path / "a.csv").write_text(f"x,größe\n{rows}", "utf-8")
    command = [
        "sweep",
        "a.csv",
        "--target",
        "2",
        "--features",
        "x",
        "--width",
        "2",
        "--penalty",
        "0.1",
        "--no-verify",
    ]
    done = subprocess.run(
        [sys.executable, "-m", "gpu_krls", *command],
        cwd=tmp_path,
        env=os.environ | {"PYTHONIOENCODING": "ascii", "PYTHONPATH": str(ROOT)},
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stderr
    assert "settings x 5 splits" in done.stdout
