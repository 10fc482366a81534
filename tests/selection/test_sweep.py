"""SweepCV against GridSearchCV, and against models fitted one split at a time."""

import numpy as np
import pandas as pd
import pytest
from sklearn.linear_model import Ridge
from sklearn.model_selection import (
    GridSearchCV,
    GroupKFold,
    KFold,
    ShuffleSplit,
    TimeSeriesSplit,
    cross_val_score,
)
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

from gpu_krls import (
    KRLS,
    DataWarning,
    Forecaster,
    KRLSBatch,
    ModelFailedError,
    ModelFailedWarning,
    MonteCarloSplit,
    SweepCV,
)
from gpu_krls.datasets import mackey_glass
from gpu_krls.selection.summary import summarise
from gpu_krls.training import waves as waves_module
from tests.emulator import emulated_gpu
from tests.support import assert_close, lagged, long_table, smooth_problem, waves

GRID = {"width": [1, 3], "threshold": [1e-1, 1e-2]}


def assert_same_scores(sweep, search, metrics=("score",), tolerance=1e-5):
    for metric in metrics:
        for key in "split0_test", "split1_test", "mean_test", "std_test", "rank_test":
            assert_close(
                sweep.cv_results_[f"{key}_{metric}"],
                search.cv_results_[f"{key}_{metric}"],
                tolerance,
            )
    assert sweep.cv_results_["params"] == search.cv_results_["params"]
    assert sweep.best_params_ == search.best_params_


@pytest.mark.parametrize(
    "cv",
    [3, ShuffleSplit(2, random_state=0), GroupKFold(3), TimeSeriesSplit(3), MonteCarloSplit(3)],
)
@pytest.mark.filterwarnings("ignore:The groups parameter is ignored")
def test_gives_the_scores_of_a_grid_search(device, cv):
    X, y = smooth_problem(160)
    X[:, 0] += np.linspace(0, 2, 160)
    grid = [
        GRID,
        {
            "calibration": [30],
            "kernel": ["laplace"],
            "scale": [True, False],
            "precision": ["double"],
        },
    ]
    groups = np.arange(160) % 7
    sweep = SweepCV(KRLS(device=device), grid, cv=cv).fit(X, y, groups)
    search = GridSearchCV(KRLS(device="cpu"), grid, cv=cv).fit(X, y, groups=groups)
    assert_same_scores(sweep, search)
    assert_close(sweep.predict(X), search.predict(X), 1e-4)
    assert_close(sweep.score(X, y), search.score(X, y), 1e-5)


@pytest.mark.parametrize(
    "metrics",
    [
        ["r2", "neg_mean_squared_error", "neg_root_mean_squared_error", "neg_mean_absolute_error"],
        ["neg_median_absolute_error", "r2"],
    ],
)
def test_any_scorer_works_with_several_outputs(device, metrics):
    X, Y = smooth_problem(150, outputs=5)
    options = {"cv": 2, "scoring": metrics, "refit": metrics[0]}
    sweep = SweepCV(KRLS(), GRID, device=device, **options).fit(X, Y * np.arange(1, 6))
    assert_same_scores(
        sweep, GridSearchCV(KRLS(), GRID, **options).fit(X, Y * np.arange(1, 6)), metrics
    )


def test_it_can_be_nested():
    scores = cross_val_score(SweepCV(KRLS(), GRID, cv=2), *smooth_problem(200), cv=2)
    assert (scores > 0.9).all()


def rows_learned(monkeypatch, search, *data):
    counts, run_wave = [], waves_module._run_wave

    def counting(data, samples, passes, *rest):
        counts.extend(passes.n_rows)
        return run_wave(data, samples, passes, *rest)

    monkeypatch.setattr(waves_module, "_run_wave", counting)
    search.fit(*data)
    return counts


@pytest.mark.parametrize(
    ("settings", "passes"), [({"scale": False}, 4), ({"calibration": 50}, 4), ({}, 40)]
)
def test_prefixes_share_a_pass_only_if_their_calibration_is_the_same(monkeypatch, settings, passes):
    search = SweepCV(KRLS(**settings), GRID, cv=MonteCarloSplit(10))
    assert len(rows_learned(monkeypatch, search, *smooth_problem(200))) == passes


@pytest.mark.parametrize(
    "cv", [MonteCarloSplit(3, 40, 12), TimeSeriesSplit(3, max_train_size=60, test_size=12)]
)
def test_a_series_is_scored_as_models_fitted_before_each_cut_would_be(device, cv):
    series = 10 * mackey_glass(140) + 0.05 * np.arange(140)
    grid = {"lags": [2, 5], "difference": ["auto", 0, (1, 3)]}
    base = Forecaster(horizon=2, calibration=50, precision="double")
    sweep = SweepCV(base, grid, cv=cv, device=device).fit(series)
    for row, params in enumerate(sweep.cv_results_["params"]):
        for split, (train, test) in enumerate(cv.split(series)):
            model = Forecaster(**base.get_params() | params).fit(series[train])
            errors = [frozen_forecast(model, series[:t]) - series[t : t + 2] for t in test[:-1]]
            assert_close(
                sweep.cv_results_[f"split{split}_test_score"][row],
                -np.mean(np.square(errors)),
                1e-7,
            )


def frozen_forecast(model, history):
    """From the model's saved arrays, with nothing of the project's windows or engines."""
    state, specs, difference = model.state(), model._streams.engine.specs, model.difference_
    levels = [history]
    for step in difference:
        levels.append(levels[-1][step:] - levels[-1][:-step])
    x = levels[-1][: -model.lags - 1 : -1] - specs.center[0]
    k = np.exp(-0.5 * np.sum(((state.dictionary - x) * specs.inverse_width[0]) ** 2, axis=1))
    base = np.zeros(2)
    for step, level in zip(difference[::-1], levels[-2::-1], strict=False):
        extended = list(level)
        for change in base:
            extended.append(extended[-step] + change)
        base = np.array(extended[-2:])
    return k @ state.factor.T @ state.factor @ state.theta + specs.offset[0] + base


def test_values_after_a_cut_change_nothing_before_it():
    series, cv = (
        mackey_glass(400),
        [(np.arange(100), np.arange(100, 150)), (np.arange(300), np.arange(300, 400))],
    )
    spoiled = np.r_[series[:150], 1000 * series[150:]]
    grid = {"lags": [3, 6], "difference": ["auto", 1]}
    clean, dirty = (
        SweepCV(Forecaster(horizon=3), grid, cv=cv).fit(y).cv_results_ for y in (series, spoiled)
    )
    assert_close(dirty["split0_test_score"], clean["split0_test_score"], 0)
    assert (dirty["split1_test_score"] < 1000 * clean["split1_test_score"]).all()


def test_all_settings_are_scored_on_the_same_origins_around_a_gap():
    series = mackey_glass(300)
    series[220], series[250:256] = np.nan, np.nan
    cv = [(np.arange(200), np.arange(200, 300))]
    sweep = SweepCV(Forecaster(), {"lags": [2, 9], "difference": [0, 5]}, cv=cv).fit(series)
    origins = sweep.scores_.problem.test_rows[0, 0]
    assert set(range(199, 299)) - set(origins) == {219, 220, *range(249, 269)}
    assert np.isfinite(sweep.cv_results_["rmse"]).all()


def test_folds_that_are_not_cuts_work_for_a_series():
    sweep = SweepCV(Forecaster(6), {"threshold": [0.9, 1e-3]}, cv=KFold(4)).fit(mackey_glass(600))
    assert sweep.best_params_ == {"threshold": 1e-3}


def test_prequential_scores_compare_methods_on_a_stream_that_changes(device):
    X, y = smooth_problem(300, 2)
    y[150:] *= -1
    grid = [{"method": ["ald", "sliding_window"]}, {"method": ["tracker"], "forgetting": [0.95]}]
    cv = [(np.arange(200), np.arange(200, 280)), (np.arange(220), np.arange(220, 300))]
    model = KRLS(1.0, max_dictionary=30, adaptive=False, scale=False, device=device)
    sweep = SweepCV(model, grid, cv=cv, prequential=True, scoring="neg_mean_squared_error").fit(
        X, y
    )
    batch = KRLSBatch(
        1.0,
        [0.1, "auto", "auto"],
        max_dictionary=30,
        method=["ald", "sliding_window", "tracker"],
        forgetting=["auto", "auto", 0.95],
    )
    squared = (batch.update(X, y) - y) ** 2
    assert_close(sweep.cv_results_["split0_test_score"], -squared[:, 200:280].mean(axis=1), 1e-5)
    assert sweep.cv_results_["rank_test_score"][0] == 3
    assert all(check.digits > 5 for check in sweep.verify([0, 1, 2]))


def test_verify_agrees_where_it_should_and_can_disagree(device):
    grid = {"precision": ["mixed", "single"], "threshold": [1e-5]}
    sweep = SweepCV(
        Forecaster(4, width=2.0, ridge=1e-6, scale=False, device=device), grid, cv=3
    ).fit(mackey_glass(500))
    mixed, single = sweep.verify([0, {"precision": "single", "threshold": 1e-5}])
    assert mixed.agrees
    assert mixed.digits > 4.5 > single.prediction_digits
    assert mixed.dictionary_size == mixed.reference_dictionary_size
    sweep.scores_.squared[0] *= 1.01
    assert not sweep.verify(0).agrees
    sweep.scores_.squared[0] = np.nan
    assert sweep.verify(0).digits == 0


def test_a_failed_setting_is_named_and_ranked_last(device):
    X, y = smooth_problem(80)
    model = KRLS(kernel="polynomial", scale=False, device=device)
    with pytest.warns(ModelFailedWarning, match="1e-120"):
        sweep = SweepCV(model, {"width": [1e-120, 2, 4]}, cv=2).fit(X, y)
    assert sweep.cv_results_["status"].tolist() == ["failed", "ok", "ok"]
    assert sweep.cv_results_["rank_test_score"][0] == 3
    with pytest.raises(ModelFailedError, match="every setting"):
        SweepCV(model, {"width": [1e-120]}, cv=2).fit(X, y)


def test_a_sweep_too_large_for_memory_runs_in_waves(device):
    X, y = smooth_problem(200)
    free, limited = (
        SweepCV(KRLS(device=device, memory_limit=m), GRID, cv=3).fit(X, y) for m in (None, 2**21)
    )
    assert_same_scores(limited, free, tolerance=0)
    with pytest.raises(MemoryError, match="need up to"):
        SweepCV(KRLS(device=device, memory_limit=10**4), GRID).fit(X, y)


def test_running_out_of_device_memory_makes_the_waves_smaller():
    X, y = smooth_problem(200)
    with emulated_gpu() as cupy:
        expected = SweepCV(KRLS(device="cuda"), GRID, cv=3, refit=False).fit(X, y)
        launches = cupy.launches["gather"]
        cupy.pool.memory = 2 * 10**6  # It still reports that gigabytes are free.
        squeezed = SweepCV(KRLS(device="cuda"), GRID, cv=3, refit=False).fit(X, y)
    assert cupy.launches["gather"] >= 4 * launches
    assert_same_scores(squeezed, expected, tolerance=0)


def test_many_series_are_tuned_together_or_each():
    series = waves([150, 120, 8])
    series["s1"][:] = np.tile(1000 * np.random.default_rng(0).normal(size=10), 12)
    table, grid = long_table(series), {"difference": [0, 10]}
    with pytest.warns(DataWarning, match="'s2'"):
        sweep = SweepCV(Forecaster(2), grid, cv=3, per_series=True).fit(table)
    alone = [SweepCV(Forecaster(2), grid, cv=3).fit(series[name]) for name in ("s0", "s1")]
    assert [sweep.series_params_[name] for name in ("s0", "s1")] == [
        one.best_params_ for one in alone
    ]
    assert sweep.best_estimator_.difference_[:2] == [(), (10,)]
    units = [np.mean(series[name].diff() ** 2) for name in ("s0", "s1")]
    pooled = np.mean(
        [one.cv_results_["mean_test_score"] / unit for one, unit in zip(alone, units, strict=True)],
        axis=0,
    )
    assert_close(sweep.cv_results_["mean_test_score"], pooled, 1e-9)


def test_series_are_planned_in_parts_with_the_same_result(monkeypatch):
    table, shares = long_table(waves([80] * 3)), []
    whole = SweepCV(Forecaster(3), GRID, cv=2).fit(table)
    monkeypatch.setattr("gpu_krls.training.runner.BYTES_PER_BATCH", 1)
    assert_same_scores(
        SweepCV(Forecaster(3), GRID, cv=2, progress=shares.append).fit(table), whole, tolerance=0
    )
    assert shares == sorted(shares)
    assert_close(shares[-1], 1, 1e-9)


def cross_validated_ridge(X, y):
    """Generalised cross-validation from the hat matrix, with each slope counted twice."""
    scaled = StandardScaler().fit_transform(X)
    gram, scores = scaled.T @ scaled, {}
    for alpha in len(X) * np.logspace(-8, 3, 12):
        hat = scaled @ np.linalg.solve(gram + alpha * np.eye(len(gram)), scaled.T)
        scores[alpha] = np.sum((y - y.mean() - hat @ y) ** 2) / (len(X) - 1 - 2 * hat.trace()) ** 2
    return make_pipeline(StandardScaler(), Ridge(min(scores, key=scores.get))).fit(X, y)


def test_baselines_are_scored_on_the_same_rows():
    series = pd.Series(mackey_glass(200), pd.date_range("2020-01-01", periods=200))
    sweep = SweepCV(
        Forecaster(3, difference=0), GRID, cv=[(np.arange(150), np.arange(150, 200))]
    ).fit(series)
    y, (X, target) = series.to_numpy(), lagged(series.diff()[1:], 14)
    linear = y[149:-1] + cross_validated_ridge(X[:-50], target[:-50]).predict(X[-50:])
    expected = {"last value": y[149:-1], "seasonal naive (7)": y[143:-7], "linear": linear}
    assert list(sweep.baselines()) == list(expected)
    for name, forecasts in expected.items():
        assert_close(sweep.baselines()[name], np.sqrt(np.mean((y[150:] - forecasts) ** 2)), 1e-10)


def test_a_summary_says_when_to_doubt_the_winner():
    X, y = smooth_problem(200)
    doubtful = SweepCV(KRLS(threshold=0.1, max_dictionary=3), {"width": [0.1, 0.2]}).fit(
        X, X.sum(axis=1)
    )
    remarks = " ".join(summarise(doubtful).remarks)
    for remark in "linear baseline wins", "grid's edge: width 0.2", "dictionary is full":
        assert remark in remarks
    assert not summarise(SweepCV(KRLS(threshold=1e-2), {"width": [0.05, 2, 500]}).fit(X, y)).remarks


@pytest.mark.parametrize(
    ("search", "message"),
    [
        (SweepCV(Forecaster(), {"horizon": [1, 2]}), "'horizon' cannot be swept"),
        (SweepCV(Forecaster(), {"widht": [1]}), "'widht' cannot be swept"),
        (SweepCV(Forecaster(), {"threshold": [0.1, 2]}), r"threshold must be .* not 2"),
        (SweepCV(Forecaster(), {"width": range(1, 1000), "ridge": range(1000)}), "the limit is"),
        (SweepCV(Forecaster(90), GRID), "too few rows"),
        (SweepCV(Forecaster(), GRID, cv=MonteCarloSplit(20, 90, 10)), "too few rows: 20 splits"),
        (SweepCV(Forecaster(horizon=2), GRID, prequential=True), "need horizon=1"),
        (SweepCV(Forecaster(), GRID, scoring=["r2", "neg_max_error"]), "refit must name"),
        (SweepCV(Forecaster(), GRID, device="cpu,cuda:0"), "different GPUs"),
    ],
)
def test_an_impossible_sweep_is_refused(search, message):
    with pytest.raises(ValueError, match=message):
        search.fit(mackey_glass(100))


def test_monte_carlo_splits_are_distinct_seeded_cuts():
    splits = list(MonteCarloSplit(20, 50, 10, random_state=1).split(np.zeros(79)))
    assert [len(train) for train, _ in splits] == list(range(50, 70))
    assert all((np.r_[train, test] == np.arange(len(train) + 10)).all() for train, test in splits)
    cuts = [
        [len(t) for t, _ in MonteCarloSplit(5, random_state=s).split(np.zeros(999))]
        for s in (1, 1, 2)
    ]
    assert cuts[0] == cuts[1] != cuts[2]
