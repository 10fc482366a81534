"""Sweeps of forecasters: their defaults, scores and checks."""

import io
import json

import numpy as np
import pandas as pd
import pytest

from gpu_krls import Forecaster, SweepCV, report
from gpu_krls.models.series.streams import Streams
from tests.support import assert_close, long_table, waves

GRID = {"lags": [1, 6], "difference": [0, 1], "width": [0.5, 8]}


def test_the_default_sweep_is_the_commands(run):
    series = waves([70])["s0"]
    series.to_csv("a.csv")
    search = SweepCV(Forecaster(horizon=2, kernel="matern52")).fit(series)
    printed = json.loads(run("sweep a.csv --horizon 2 --kernel matern52 --json --save model").out)
    assert printed["best_params"] == json.loads(json.dumps(search.best_params_))
    assert (printed["splits"], printed["best_rmse"]) == (search.n_splits_, search.best_rmse_)
    assert_close(
        pd.read_csv(io.StringIO(run("predict model").out))["forecast"], search.predict(), 1e-9
    )


def test_many_series_are_tuned_on_a_sample_and_all_fitted():
    search = SweepCV(Forecaster(), GRID, max_series=3).fit(long_table(waves([50] * 8)))
    assert (len(search.scores_.problem.names), len(search.best_estimator_.names_)) == (3, 8)


@pytest.mark.parametrize(
    "scoring", ["neg_median_absolute_error", "neg_max_error", "neg_mean_squared_error"]
)
def test_rescaling_one_series_changes_no_score(scoring):
    wide = pd.DataFrame(waves([120, 120]))
    plain, scaled = (
        SweepCV(Forecaster(), GRID, scoring=scoring).fit(table).cv_results_["mean_test_score"]
        for table in (wide, wide * [1, 1e4])
    )
    np.testing.assert_allclose(scaled, plain, rtol=1e-4)


def test_the_check_is_of_the_setting_that_the_series_uses():
    noise = np.random.default_rng(0).normal(size=150).cumsum()
    wide = pd.DataFrame({"noise": noise} | {n: s.to_numpy() for n, s in waves([150] * 3).items()})
    search = SweepCV(Forecaster(), GRID, per_series=True).fit(wide)
    assert search.series_params_["noise"] != search.best_params_
    assert search.verify().params == search.series_params_["noise"]
    assert search.verify().agrees


@pytest.mark.parametrize("as_given", [lambda series: series, np.asarray])
def test_the_score_is_of_forecasts_made_before_the_values_came(as_given):
    series = waves([260])["s0"]
    search = SweepCV(Forecaster(calibration=200), {"lags": [4]}).fit(as_given(series[:240]))
    errors = [
        series.iloc[t]
        - np.asarray(Forecaster(4, calibration=200).fit(as_given(series[:t])).predict())[0]
        for t in range(240, 260)
    ]
    before = search.predict()
    assert_close(search.score(as_given(series[240:])), -np.mean(np.square(errors)), 1e-6)
    assert_close(search.predict(), before, 0)
    assert -0.05 < search.score(as_given(series[:240])) < 0


def test_splits_too_short_to_show_the_season_choose_nothing():
    def series(n):
        noise = np.random.default_rng(n).normal(size=n)
        values = 50 + 8 * np.sin(np.arange(-n, 0) * np.pi / 6) + noise
        return pd.Series(values, pd.date_range(end="2020-01-01", periods=n, freq="MS"))

    sweep, default = SweepCV(Forecaster(horizon=12)), Forecaster(horizon=12).fit(series(36))
    assert_close(sweep.fit(series(36)).predict(), default.predict(), 1e-9)
    sweep.fit(pd.DataFrame({n: series(n) for n in (150, 160, 40)}))
    assert sweep.scores_.problem.names == [150, 160]
    assert 24 in sweep.cv_results_["param_lags"].tolist()
    assert sweep.predict().notna().all(axis=None)


def test_a_number_of_steps_is_not_taken_for_return_std():
    with pytest.raises(ValueError, match=r"Forecaster\(horizon=7\)"):
        Forecaster().fit(waves([50])["s0"]).predict(7)


def test_a_report_looks_at_all_series_no_more_often_when_there_are_more(tmp_path, monkeypatch):
    calls, find = [], Streams.problems
    monkeypatch.setattr(Streams, "problems", lambda *a: calls.append(1) or find(*a))
    monkeypatch.setattr(report, "_MOST_SERIES_PLOTTED", 1)
    counts = []
    for n_series in 2, 12:
        search = SweepCV(Forecaster(), {"lags": [3]}).fit(long_table(waves([40] * n_series)))
        calls.clear()
        report.write_report(search, tmp_path / "r.html")
        counts.append(len(calls))
    assert counts[0] == counts[1] > 0


@pytest.mark.parametrize("option", ["--lags auto --width 4", "--difference auto --lags 3"])
def test_auto_is_taken_for_lags_and_differences(run, option):
    waves([60])["s0"].to_csv("a.csv")
    assert len(run(f"forecast a.csv {option} --threshold 0.1").out.splitlines()) == 2


def test_a_level_of_one_is_refused(run, capsys):
    with pytest.raises(SystemExit):
        run("forecast a.csv --level 1")
    assert "no interval is certain" in capsys.readouterr().err


def test_control_characters_do_not_reach_the_terminal(run):
    long_table({"\x1b[31mred": waves([40])["s0"]}).to_csv("a.csv", index=False)
    result = run("forecast a.csv --lags 3 --width 4 --threshold 0.1")
    assert "\x1b" not in result.out + result.err
    assert "\\x1b[31mred," in result.out
