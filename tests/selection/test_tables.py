"""Sweeps of a regression: ladders, self-tuning candidates, weights, Pipelines and the search."""

import numpy as np
import pandas as pd
import pytest
from sklearn.compose import make_column_transformer
from sklearn.decomposition import PCA
from sklearn.feature_selection import SelectKBest, f_regression
from sklearn.linear_model import Ridge
from sklearn.model_selection import GridSearchCV, KFold
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import OneHotEncoder, PowerTransformer, StandardScaler

from gpu_krls import KRLS, Forecaster, MonteCarloSplit, OutlierWarning, SweepCV, report
from gpu_krls.datasets import mackey_glass
from gpu_krls.engines.cpu import engine as cpu_engine
from gpu_krls.engines.cpu.threads import thread_count
from gpu_krls.training import waves
from tests.selection.test_sweep import assert_same_scores, rows_learned
from tests.support import assert_close, bumpy_problem, smooth_problem

PENALTIES = [1, 1e-4, 0, 1e-2]


@pytest.mark.parametrize(
    ("settings", "cv", "passes"),
    [
        ({}, 2, 4),
        ({"threshold": 1e-2, "scale": False, "max_dictionary": 20}, MonteCarloSplit(3), 2),
        ({"threshold": 1e-2, "scale": False}, MonteCarloSplit(8), 8),  # A ladder would not pay.
    ],
)
def test_penalties_share_a_pass_and_score_as_alone(device, monkeypatch, settings, cv, passes):
    X, y = smooth_problem(200)
    grid = {"width": [1, 3], "penalty": PENALTIES}
    sweep = SweepCV(KRLS(**settings), grid, cv=cv, device=device, refit=False)
    assert len(rows_learned(monkeypatch, sweep, X, y)) == passes
    assert_same_scores(sweep, GridSearchCV(KRLS(**settings), grid, cv=cv).fit(X, y))
    assert sweep.verify(3).digits > 4


def test_ladders_of_unequal_length_and_a_scorer_on_the_host():
    X, Y = smooth_problem(200, outputs=2)
    grid = [{"width": [1], "penalty": PENALTIES}, {"width": [2], "penalty": [0.1, 1]}]
    options = {"cv": 2, "scoring": "neg_median_absolute_error"}
    sweep, search = (kind(KRLS(), grid, **options).fit(X, Y) for kind in (SweepCV, GridSearchCV))
    assert_same_scores(sweep, search)


@pytest.mark.parametrize("prequential", [False, True])
def test_a_forecaster_sweeps_penalties_as_it_does_one_at_a_time(prequential):
    series, options = mackey_glass(500), {"cv": 2, "prequential": prequential}
    model = Forecaster(4, max_dictionary=40, calibration=100)
    sweep = SweepCV(model, {"penalty": PENALTIES}, **options).fit(series)
    alone = [SweepCV(model, {"penalty": [one]}, **options).fit(series) for one in PENALTIES]
    assert_close(sweep.cv_results_["rmse"] / [one.best_rmse_ for one in alone], np.ones(4), 1e-4)
    assert len(set(sweep.cv_results_["rmse"])) == 4
    assert all(check.digits > 4 for check in sweep.verify(range(4)))


@pytest.mark.filterwarnings("ignore::gpu_krls.OutlierWarning")
def test_candidates_that_tune_themselves_with_weights_repeats_and_a_wild_target():
    X, y = smooth_problem(160)
    X[:40], y[:40], y[90] = X[40:80], y[40:80], 30
    weights = np.random.default_rng(0).choice([0, 1, 3], 160) + (np.arange(160) == 90)
    grid = [{"penalty": [1e-3, 1]}, {"width": [2], "drop_outliers": [True, False]}]
    options = {"cv": KFold(2, shuffle=True, random_state=0)}
    sweep = SweepCV(KRLS(), grid, **options).fit(X, y, sample_weight=weights)
    search = GridSearchCV(KRLS(), grid, **options).fit(X, y, sample_weight=weights)
    assert_same_scores(sweep, search)
    assert_close(sweep.predict(X), search.predict(X), 1e-5)
    assert sweep.verify().digits > 4


def mixed_frame(n):
    X, y = bumpy_problem(n)
    kinds = np.array(["low", "mid", "high"])[np.arange(n) % 3]
    frame = pd.DataFrame(X, columns=list("abc")).assign(kind=kinds)
    encode = OneHotEncoder(handle_unknown="ignore"), ["kind"]
    return frame, y + np.arange(n) % 3, make_column_transformer(encode, remainder="passthrough")


def test_a_pipeline_scores_as_in_a_grid_search(device):
    frame, y, encoder = mixed_frame(120)
    frame.loc[5, "kind"] = "rare"  # so that the splits have different features
    pipeline = make_pipeline(
        encoder, StandardScaler(), SelectKBest(f_regression), KRLS(2.0, device=device)
    )
    grid = {
        "standardscaler": [PowerTransformer(), "passthrough"],
        "selectkbest__k": [2, "all"],
        "krls__penalty": [0.01, 1],
    }
    weights = {"krls__sample_weight": 1 + np.arange(120) % 2}
    sweep = SweepCV(pipeline, grid, cv=2).fit(frame, y, **weights)
    search = GridSearchCV(pipeline, grid, cv=2).fit(frame, y, **weights)
    assert_same_scores(sweep, search)
    assert_close(sweep.predict(frame), search.predict(frame), 1e-5)
    assert sweep.verify().agrees
    assert sweep.best_rmse_ < sweep.baselines()["mean"]


def test_a_pipeline_can_be_searched_and_reported(tmp_path):
    frame, y, encoder = mixed_frame(700)
    search = SweepCV(make_pipeline(encoder, KRLS())).fit(frame[:300], y[:300])
    assert search.score(frame[300:], y[300:]) > 0.95
    assert len(search.best_params_["krls__width"]) == 6
    report.write_report(search, tmp_path / "page.html")


def test_the_search_finds_the_features_that_matter_in_a_batch_a_step(monkeypatch, tmp_path):
    X, y = bumpy_problem(900)
    X = pd.DataFrame(np.c_[X, np.random.default_rng(1).normal(size=(900, 7))]).add_prefix("$x_")
    batches, shares, run_wave = [], [], waves._run_wave
    monkeypatch.setattr(waves, "_run_wave", lambda *a: batches.append(len(a[2])) or run_wave(*a))
    search = SweepCV(KRLS(), progress=shares.append).fit(X[:500], y[:500])
    assert len(batches) < 70 < 2 * batches[0]
    assert shares == sorted(shares)
    assert shares[-1] == pytest.approx(1)
    widths = search.best_params_["width"]
    assert 3 * max(widths[:3]) < min(widths[3:])
    assert search.score(X[500:], y[500:]) > 0.97
    assert search.verify().agrees
    labels = report.plot_features(search).axes[0].get_yticklabels()
    assert {label.get_text() for label in labels[:3]} == {"$x_0", "$x_1", "$x_2"}
    report.write_report(search, tmp_path / "page.html")
    page = (tmp_path / "page.html").read_text("utf-8")
    assert "The features that the model uses" in page
    assert "Heat maps" not in page


def test_the_searchs_scores_do_not_flatter_widths_that_fit_noise():
    scores = []
    for seed in range(3):
        noise = np.random.default_rng(seed).normal(size=(100, 16))
        scores.append(SweepCV(KRLS(), refit=False).fit(noise[:, 1:], noise[:, 0]).best_score_)
    assert np.mean(scores) < 0


def test_the_search_keeps_what_is_set():
    X = np.random.default_rng(0).uniform(0, 1, (800, 1)) * [40, 1, 2]
    search = SweepCV(KRLS(kernel="gaussian", max_dictionary=200)).fit(X, np.sin(X[:, 0]))
    assert search.best_score_ > 0.999
    assert not {"kernel", "max_dictionary"} & search.winning_params().keys()
    assert search.best_estimator_.specs_.linear[0] == 0


@pytest.mark.parametrize(("n_features", "size"), [(1, 2000), (7, 4000)])
def test_the_refit_has_the_dictionary_that_pays(n_features, size):
    X = np.random.default_rng(0).uniform(-2, 2, (2800, n_features))
    y = np.sin(X * np.roll(X, 1, axis=1)).sum(axis=1)
    search = SweepCV(KRLS(kernel="gaussian"), cv=[np.split(np.arange(2800), [2200])]).fit(X, y)
    assert search.winning_params()["max_dictionary"] == size
    assert (search.best_estimator_.dictionary_size_ > 2000) == (size == 4000)


def test_the_search_is_alike_on_the_kernels_and_resumes(emulator, tmp_path):
    X, y = bumpy_problem(60)
    options = {"cv": [(np.arange(40), np.arange(40, 60))], "refit": False}
    on_cpu = SweepCV(KRLS(), device="cpu", **options).fit(X, y)
    for place in "cuda:0", "the checkpoint":
        search = SweepCV(KRLS(), device="cuda", checkpoint=tmp_path, **options).fit(X, y)
        assert search.device_ == place
        assert search.best_score_ == pytest.approx(on_cpu.best_score_, abs=1e-4)


@pytest.mark.parametrize("refit", [True, False])
def test_wild_targets_do_not_decide_the_search(refit):
    X, y = bumpy_problem(300)
    y[[3, 50, 200]] = 1e6, 1e6, -999
    with pytest.warns(OutlierWarning, match="rows 3, 50, 200, counted") as caught:
        assert SweepCV(KRLS(), refit=refit).fit(X, y).best_rmse_ < 0.2
    assert len(caught) == 1


@pytest.mark.parametrize("jitter", [0, 1e-3])
def test_the_search_keeps_groups_and_equal_rows_in_one_fold(jitter):
    random, groups = np.random.default_rng(0), np.arange(200) % 50
    X = random.normal(size=(50, 3))[groups] + jitter * random.normal(size=(200, 3))
    search = SweepCV(KRLS()).fit(X, random.normal(size=50)[groups], groups if jitter else None)
    assert search.best_score_ < 0.3


def test_the_search_takes_a_table_of_a_few_kinds_of_row():
    x = np.r_[np.arange(59) % 2, 2.0][:, None]
    assert_close(SweepCV(KRLS()).fit(x, 3 * x[:, 0]).predict([[0], [1]]), [0, 3], 1e-3)


def test_n_jobs_limits_the_cores_for_the_sweep_alone(monkeypatch):
    counts, run = set(), cpu_engine.run_in_threads
    monkeypatch.setenv("OMP_NUM_THREADS", "5")
    monkeypatch.setattr(
        cpu_engine, "run_in_threads", lambda *a: counts.add(thread_count()) or run(*a)
    )
    SweepCV(KRLS(), {"width": [1, 2]}, cv=2, n_jobs=1).fit(*smooth_problem(50))
    assert (counts, thread_count()) == ({1}, 5)


@pytest.mark.parametrize(
    ("search", "message"),
    [
        (SweepCV(KRLS(), n_jobs=0), "n_jobs must be"),
        (SweepCV(KRLS(method="tracker")), "method 'tracker' needs a param_grid"),
        (SweepCV(KRLS(), {"penalty": [1, -1]}), r"penalty must be .* not -1"),
        (SweepCV(make_pipeline(PCA(), KRLS()), {"width": [1]}), "'width' cannot be swept.*krls__"),
        (SweepCV(make_pipeline(PCA(), Ridge()), {}), "a Pipeline that ends in one"),
    ],
)
def test_what_cannot_be_done_is_named(search, message):
    with pytest.raises((ValueError, TypeError), match=message):
        search.fit(*smooth_problem(50))


def test_random_state_draws_a_searchs_folds():
    model, data = KRLS(width=2, kernel="gaussian", penalty=0.1), smooth_problem(60)
    searches = (SweepCV(model, refit=False, random_state=seed).fit(*data) for seed in (1, 1, 2))
    first, again, other = (search.best_score_ for search in searches)
    assert first == again != other
