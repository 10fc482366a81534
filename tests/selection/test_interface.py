"""Leave-one-out, and what GridSearchCV and RandomizedSearchCV have beside a grid."""

import numpy as np
import pytest
from scipy.stats import loguniform
from sklearn.compose import TransformedTargetRegressor
from sklearn.linear_model import LinearRegression
from sklearn.metrics import r2_score
from sklearn.metrics.pairwise import rbf_kernel
from sklearn.model_selection import (
    GridSearchCV,
    LeaveOneOut,
    RandomizedSearchCV,
    cross_val_predict,
)
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import PowerTransformer, StandardScaler

from bench.many import noisy_targets
from gpu_krls import KRLS, Forecaster, ModelFailedError, ModelFailedWarning, SweepCV
from tests.support import assert_close, bumpy_problem, rmse

X, y = bumpy_problem(90)
GRID = {"width": [1, 3], "penalty": [1e-3, 0.1]}


def assert_same_results(sweep, search):
    assert sweep.cv_results_["params"] == search.cv_results_["params"]
    for name in (name for name in search.cv_results_ if name.endswith("_score")):
        np.testing.assert_allclose(sweep.cv_results_[name], search.cv_results_[name], 1e-4, 1e-6)
    assert_close(sweep.predict(X), search.predict(X), 1e-4)


@pytest.mark.parametrize("penalty", [1e-8, 1e-4, 1])
@pytest.mark.parametrize("size", [20, 1000])
def test_leaving_out_is_refitting_with_a_fixed_dictionary(device, penalty, size):
    rows, targets, weights = np.r_[X, X[:5]], np.r_[y, y[:5]], 1 + np.arange(95) % 3
    model = KRLS(1.0, 1e-9, 1e-12, "gaussian", size, scale=False, device=device)
    sweep = SweepCV(model, {"penalty": [penalty]}, cv="loo").fit(
        rows, targets, sample_weight=weights
    )
    entries = sweep.best_estimator_.state().dictionary
    factor = np.linalg.cholesky(rbf_kernel(entries, gamma=0.5) + 1e-12 * np.eye(len(entries)))
    Z, expected = np.linalg.solve(factor, rbf_kernel(entries, rows, 0.5)).T, []
    for row in range(95):
        roots = np.sqrt(weights * (np.arange(95) != row))
        left = np.r_[Z * roots[:, None], penalty**0.5 * np.eye(len(entries))]
        expected.append(Z[row] @ np.linalg.lstsq(left, np.r_[targets * roots, 0 * Z[0]])[0])
    assert_close(sweep.out_of_fold(), expected, 1e-5)
    assert_close(sweep.best_score_, r2_score(targets, expected, sample_weight=weights), 1e-5)
    assert sweep.n_splits_ == 1
    assert sweep.verify().agrees


def test_leaving_out_is_near_real_refits_and_its_baselines_leave_out_too():
    rows, targets = np.r_[X, X[:9]], np.r_[y, y[:9]]
    sweep = SweepCV(KRLS(), GRID, cv="loo", return_train_score=True).fit(rows, targets)
    exact = SweepCV(KRLS(), GRID, cv=LeaveOneOut(), scoring="neg_mean_squared_error")
    exact.fit(rows, targets)
    np.testing.assert_allclose(sweep.cv_results_["rmse"], exact.cv_results_["rmse"], 0.03)
    line = cross_val_predict(LinearRegression(), rows, targets, cv=LeaveOneOut())
    assert_close(sweep.baselines()["linear"], rmse(line, targets), 1e-9)
    assert_close(
        sweep.cv_results_["mean_train_score"][sweep.best_index_], sweep.score(rows, targets), 1e-4
    )
    assert SweepCV(KRLS(), cv="loo").fit(X, y).best_score_ > 0.8


def test_a_penalty_too_small_for_leave_one_out_errors_fails_and_a_small_one_does_not(device):
    """Every row is in the dictionary, so 1 − leverage is about the penalty."""
    model = KRLS(0.3, 1e-10, ridge=0, scale=False, device=device)
    with pytest.warns(ModelFailedWarning, match="1e-15"):
        sweep = SweepCV(model, {"penalty": [1e-15, 1e-10]}, cv="loo").fit(X, y)
    inverse = np.linalg.inv(rbf_kernel(X, gamma=0.5 / 0.3**2) + 1e-10 * np.eye(len(X)))
    assert sweep.cv_results_["status"].tolist() == ["failed", "ok"]
    assert_close(sweep.out_of_fold(), y - inverse @ y / inverse.diagonal(), 1e-4)


def test_leaving_out_among_many_targets_with_gaps():
    rows, Y, _, _ = noisy_targets(60, 2, 20)
    Y[::4, 3], model = np.nan, KRLS(1.0, 1e-9, scale=False)
    found = SweepCV(model, {"penalty": [0.01]}, cv="loo").fit(rows, Y).out_of_fold()[:, 3]
    known = ~np.isnan(Y[:, 3])
    alone = SweepCV(model, {"penalty": [0.01]}, cv="loo").fit(rows[known], Y[known, 3])
    assert_close(found[known], alone.out_of_fold(), 1e-5)


@pytest.mark.parametrize(
    ("model", "options", "message"),
    [
        (KRLS(threshold=0.1), {"cv": "loo"}, "needs a penalty above 0"),
        (KRLS(method="tracker"), {"cv": "loo"}, "needs the method 'ald'"),
        (KRLS(), {"cv": "LOO"}, "cv is a number, a splitter, some splits or 'loo'"),
        (KRLS(), {"error_score": "ignore"}, "a number or 'raise'"),
        (KRLS(), {"n_iter": 0}, "n_iter must be a whole number"),
        (KRLS(), {"per_series": True}, "id_col"),
        (Forecaster(), {"cv": "loo"}, "are for a KRLS"),
        (Forecaster(), {"return_train_score": True}, "is for a KRLS"),
    ],
)
def test_what_cannot_be_done_is_refused(model, options, message):
    with pytest.raises(ValueError, match=message):
        SweepCV(model, {"width": [1]}, **options).fit(*((X, y) if type(model) is KRLS else [y]))


def test_draws_and_training_scores_are_those_of_a_randomized_search(capsys):
    space = {"width": loguniform(0.3, 10), "penalty": [1e-3, 0.1]}
    options = {"n_iter": 6, "random_state": 1, "cv": 3, "return_train_score": True, "verbose": 1}
    sweep, search = (
        kind(KRLS(), space, **options).fit(X, y) for kind in (SweepCV, RandomizedSearchCV)
    )
    assert_same_results(sweep, search)
    assert len({*capsys.readouterr().out.splitlines()}) == 1
    assert_close(sweep.out_of_fold(), cross_val_predict(search.best_estimator_, X, y, cv=3), 1e-4)
    assert len(SweepCV(Forecaster(4), space).fit(y).cv_results_["params"]) == 10


@pytest.mark.parametrize("scoring", [None, "neg_median_absolute_error"])
@pytest.mark.parametrize("has_steps", [False, True])
def test_a_transformed_target_is_scored_in_its_own_units(has_steps, scoring):
    inner, prefix = KRLS(), "regressor__"
    grid = {f"{prefix}{'krls__' * has_steps}{name}": values for name, values in GRID.items()}
    if has_steps:
        inner, grid[f"{prefix}standardscaler__with_std"] = (
            make_pipeline(StandardScaler(), inner),
            [False],
        )
    model = TransformedTargetRegressor(inner, transformer=PowerTransformer("box-cox"))
    options = {"cv": 3, "scoring": scoring, "return_train_score": True}
    sweep, search = (
        kind(model, grid, **options).fit(X, np.exp(y)) for kind in (SweepCV, GridSearchCV)
    )
    assert_same_results(sweep, search)
    expected = cross_val_predict(search.best_estimator_, X, np.exp(y), cv=3)
    assert_close(sweep.out_of_fold(), expected, 1e-3)
    assert sweep.verify().agrees
    assert sweep.best_rmse_ < sweep.baselines()["mean"]


def test_a_search_of_a_logged_target():
    model = TransformedTargetRegressor(KRLS(), func=np.log, inverse_func=np.exp)
    assert SweepCV(model).fit(X, np.exp(y)).score(X, np.exp(y)) > 0.9


def test_a_failure_gets_the_score_that_is_asked_for():
    model, grid = KRLS(kernel="polynomial", threshold=1e-9), {"width": [1e-60, 3]}
    with pytest.warns(ModelFailedWarning):
        sweep = SweepCV(model, grid, error_score=-7).fit(X, y)
    assert (sweep.cv_results_["mean_test_score"][0], sweep.best_index_) == (-7, 1)
    with pytest.raises(ModelFailedError, match="1e-60"):
        SweepCV(model, grid, error_score="raise").fit(X, y)
