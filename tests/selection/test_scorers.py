"""A sweep's scores are those of GridSearchCV, whatever the scorer and the estimator."""

import copy
import pickle
import warnings

import numpy as np
import pandas as pd
import pytest
import sklearn
from sklearn.base import clone
from sklearn.compose import TransformedTargetRegressor
from sklearn.feature_selection import SelectKBest, f_regression
from sklearn.inspection import permutation_importance
from sklearn.metrics import get_scorer, make_scorer, mean_absolute_error, r2_score
from sklearn.model_selection import (
    GridSearchCV,
    GroupKFold,
    KFold,
    LeaveOneOut,
    ShuffleSplit,
    TimeSeriesSplit,
    cross_val_predict,
    cross_validate,
)
from sklearn.pipeline import Pipeline, make_pipeline
from sklearn.preprocessing import QuantileTransformer, StandardScaler, TargetEncoder
from sklearn.utils.estimator_checks import parametrize_with_checks

from gpu_krls import KRLS, Forecaster, SweepCV
from tests.support import assert_close, bumpy_problem, smooth_problem

X, y = bumpy_problem(90)
GRID = {"width": [1, 3], "penalty": [0.1]}


def assert_same_scores(sweep, search, tolerance=1e-4):
    assert search.cv_results_.keys() <= sweep.cv_results_.keys()
    for name in search.cv_results_:
        if name.startswith(("split", "mean_test", "mean_train")):
            expected = search.cv_results_[name]
            np.testing.assert_allclose(sweep.cv_results_[name], expected, tolerance, tolerance)
    assert sweep.multimetric_ == search.multimetric_


def fit_both(estimator, grid, data, fit_params=None, **options):
    searches = (kind(estimator, grid, **options) for kind in (SweepCV, GridSearchCV))
    return [search.fit(*data, **fit_params or {}) for search in searches]


def score_positive_rows(estimator, X, y):
    errors = np.abs(np.asarray(estimator.predict(X) - y))
    return -errors[np.asarray(X)[:, 0] > 0].mean()


def score_shifted_inputs(estimator, X, y):
    return -np.mean(np.asarray(estimator.predict(X + 0.3) - y) ** 2)


def score_changed_inputs(estimator, X, y):
    X *= 0.5
    return -np.mean(np.asarray(estimator.predict(X) - y) ** 2)


def score_as_dict(estimator, X, y):
    return {"main": get_scorer("r2")(estimator, X, y), "default": estimator.score(X, y)}


SCORINGS = [
    None,
    "neg_median_absolute_error",
    {"main": "neg_root_mean_squared_error", "rows": score_positive_rows},
    make_scorer(r2_score, multioutput="variance_weighted"),
    score_positive_rows,
    score_shifted_inputs,
    score_changed_inputs,
    score_as_dict,
]
SPLITTERS = [
    3,
    ShuffleSplit(2, test_size=0.3, random_state=0),
    TimeSeriesSplit(2),
    GroupKFold(3),
    [(np.arange(60), np.arange(40, 80))],
]


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize("seed", range(40))
def test_scores_equal_those_of_a_grid_search(seed):
    random = np.random.default_rng(seed)
    output_count = random.choice([0, 0, 1, 2])
    X, y = smooth_problem(80, outputs=output_count, seed=seed)
    y = np.exp(y) * (10.0 ** np.arange(output_count) if output_count else 1)
    if random.random() < 0.5:
        index = random.permutation(80)
        X = pd.DataFrame(X, index, list("abc"))
        y = pd.DataFrame(y, index) if output_count else pd.Series(y, index)
    estimator = KRLS()
    prefix = ""
    if random.random() < 0.5:
        estimator = make_pipeline(StandardScaler(), estimator)
        prefix = "krls__"
    weight_name = f"{prefix}sample_weight"
    if random.random() < 0.5:
        transformer = QuantileTransformer(n_quantiles=10, output_distribution="normal")
        estimator = TransformedTargetRegressor(estimator, transformer=transformer)
        prefix = f"regressor__{prefix}"
    grid = {f"{prefix}width": [1, 3]}
    if random.random() < 0.7:  # Otherwise each model tunes its penalty.
        grid[f"{prefix}penalty"] = [0.1]
    scoring = SCORINGS[seed % len(SCORINGS)]
    cv = SPLITTERS[seed % len(SPLITTERS)]
    fit_params = {"groups": np.arange(80) % 7} if isinstance(cv, GroupKFold) else {}
    # GridSearchCV fails on weights with a dict of scorers that has a plain function.
    if random.random() < 0.5 and not isinstance(scoring, dict):
        fit_params[weight_name] = random.uniform(0.5, 2, 80)
    refit = "main" if scoring is score_as_dict or isinstance(scoring, dict) else True
    options = {"scoring": scoring, "cv": cv, "refit": refit, "error_score": "raise"}
    config = {"transform_output": random.choice(["default", "pandas"]).item()}
    with sklearn.config_context(**config):
        sweep, search = fit_both(
            estimator, grid, (X, y), fit_params, return_train_score=True, **options
        )
        assert_same_scores(sweep, search)
        assert sweep.score(X.copy(), y) == pytest.approx(search.score(X.copy(), y), abs=1e-4)


def test_a_scorer_gets_the_callers_rows_and_needs_no_single_fit(device, monkeypatch):
    frame = pd.DataFrame({"x": X[:, 0], "kind": np.where(X[:, 1] > 0, "a", "b")}, range(100, 190))
    targets = pd.Series(y, frame.index)
    calls = []

    def record_call(estimator, X, y):
        calls.append((X, y))
        assert isinstance(estimator, KRLS)
        return get_scorer("r2")(estimator, X, y)

    monkeypatch.setattr(KRLS, "fit", lambda *_: pytest.fail("a model was fitted singly"))
    options = {"cv": 2, "scoring": record_call, "refit": False, "error_score": "raise"}
    SweepCV(KRLS(device=device), GRID, **options).fit(frame, targets)
    assert len(calls) == 4
    pd.testing.assert_frame_equal(calls[0][0], frame[:45])
    pd.testing.assert_series_equal(calls[-1][1], targets[45:])


def score_log_likelihood(estimator, X, y):
    mean, std = estimator.predict(X, return_std=True)
    return -np.mean(np.log(std) + ((y - mean) / std) ** 2 / 2)


def score_slope(estimator, X, y):
    before = estimator.predict(X)
    return np.abs(estimator.predict(X + 1e-8) - before).mean() * 1e8


def score_dictionary(estimator, X, y):
    return -copy.deepcopy(estimator)[-1].dictionary_size_ - estimator[-1].dictionary_size_


def score_importance(estimator, X, y):
    return permutation_importance(estimator, X, y, n_repeats=1, random_state=0).importances.sum()


@pytest.mark.parametrize(
    "scorer", [score_log_likelihood, score_slope, score_dictionary, score_importance]
)
def test_a_scorer_may_use_all_of_a_fitted_model(scorer):
    grid = {"krls__width": [1, 3], "krls__penalty": [0.1]}
    estimator = make_pipeline(StandardScaler(), KRLS())
    options = {"cv": 2, "scoring": scorer, "error_score": "raise"}
    assert_same_scores(*fit_both(estimator, grid, (X, y), **options))


@pytest.mark.parametrize("output_count", [None, 2])
def test_a_search_fits_a_scorers_model_with_the_folds_own_settings(output_count):
    def score_copy(estimator, X, y):
        return r2_score(y, estimator.predict(X.tolist()))

    data = smooth_problem(60, outputs=output_count)
    options = {"cv": 2, "refit": False}
    batch = SweepCV(KRLS(), **options).fit(*data)
    single = SweepCV(KRLS(), scoring=score_copy, **options).fit(*data)
    assert_close(single.cv_results_["mean_test_score"], batch.cv_results_["mean_test_score"], 1e-4)
    assert getattr(single, "target_params_", None) == getattr(batch, "target_params_", None)


def test_an_ids_scorer_gets_its_own_rows_in_their_own_unit():
    frame = pd.DataFrame(X, columns=list("abc")).assign(id=np.arange(90) % 2)
    targets = y * (1 + 99 * frame["id"].to_numpy())

    def score_shifted(estimator, X, y):
        return -mean_absolute_error(y, estimator.predict(X.assign(a=X["a"] + 0.1)))

    options = {"cv": 2, "scoring": score_shifted}
    sweep = SweepCV(KRLS(id_col="id"), GRID, **options).fit(frame, targets)
    searches = [
        GridSearchCV(KRLS(), GRID, **options).fit(frame.iloc[n::2, :3], targets[n::2])
        for n in (0, 1)
    ]
    expected = np.mean([search.cv_results_["mean_test_score"] for search in searches], axis=0)
    assert_close(sweep.cv_results_["mean_test_score"], expected, 1e-3)


@pytest.mark.parametrize(
    ("estimator", "options"),
    [(KRLS(), {"cv": "loo"}), (KRLS(), {"prequential": True}), (Forecaster(4), {})],
)
def test_a_request_that_no_single_model_can_answer_is_refused(estimator, options):
    data = (X, y) if isinstance(estimator, KRLS) else [y]
    with pytest.raises(ValueError, match=r"can call only predict\(X\)"):
        SweepCV(estimator, GRID, scoring=score_shifted_inputs, **options).fit(*data)


@pytest.mark.parametrize("error_score", [np.nan, -7])
@pytest.mark.parametrize("returns_dict", [False, True])
def test_a_scorer_that_raises_gives_the_error_score(error_score, returns_dict):
    def score_deviance(estimator, X, y):
        score = get_scorer("neg_mean_poisson_deviance")(estimator, X, y)
        return {"deviance": score, "one": 1} if returns_dict else score

    data = X[:, :1], np.random.default_rng(0).poisson(np.exp(2 + 0.2 * X[:, 0]))
    grid = {"width": [0.1], "penalty": [1e-6, 100]}
    refit = "deviance" if returns_dict else True
    options = {"cv": 3, "scoring": score_deviance, "refit": refit}
    with pytest.warns(UserWarning, match="Scoring failed .* set to .* strictly positive"):
        sweep = SweepCV(KRLS(), grid, error_score=error_score, **options).fit(*data)
    search = GridSearchCV(KRLS(), grid, scoring="neg_mean_poisson_deviance", cv=3)
    with warnings.catch_warnings(action="ignore"):
        search.set_params(error_score=error_score).fit(*data)
    means = sweep.cv_results_["mean_test_deviance" if returns_dict else "mean_test_score"]
    np.testing.assert_allclose(means, search.cv_results_["mean_test_score"], 1e-4)
    assert sweep.best_params_ == search.best_params_
    with pytest.raises(ValueError, match="strictly positive"):
        SweepCV(KRLS(), grid, error_score="raise", **options).fit(*data)


@pytest.mark.parametrize(
    ("scoring", "message"),
    [
        (lambda *_: 1 / 0, "no setting has a score, since the scorer raised ZeroDivisionError"),
        (lambda *_: np.ones(2), "must return a number"),
        (lambda *_: {"a": 1, "b": 2}, "refit must name the metric that decides: 'a', 'b'"),
    ],
)
def test_a_scorer_that_never_gives_a_score_is_an_error(scoring, message):
    with pytest.raises(ValueError, match=message):
        SweepCV(KRLS(), GRID, scoring=scoring).fit(X, y)


def test_a_joint_scorer_of_a_search_gives_every_target_the_overall_winner():
    scorer = make_scorer(mean_absolute_error, multioutput=[0.9, 0.1], greater_is_better=False)
    with warnings.catch_warnings(action="error", category=UserWarning):
        search = SweepCV(KRLS(), scoring=scorer, cv=2).fit(*smooth_problem(60, outputs=2))
    assert search.target_params_ == search.best_params_["target_settings"]


def test_a_clipping_transformer_does_not_leak_a_test_target():
    targets = np.exp(2 * y)
    transformer = QuantileTransformer(n_quantiles=20, output_distribution="normal")
    estimator = TransformedTargetRegressor(KRLS(3, penalty=0.5), transformer=transformer)
    sweep = SweepCV(estimator, {}, cv=3).fit(X, targets)
    expected = cross_val_predict(estimator, X, targets, cv=3)
    assert_close(sweep.out_of_fold(), expected, 1e-3)
    assert sweep.best_rmse_ == pytest.approx(np.sqrt(np.mean((expected - targets) ** 2)), 1e-4)
    assert sweep.baselines()["mean"] > 0.95 * targets.std()
    assert_close(sweep.held_out()[0][:, 0], targets[60:], 0)


def test_a_test_target_may_lie_outside_the_transformers_domain():
    targets = np.r_[np.exp(y[:-1]), -1]
    estimator = TransformedTargetRegressor(KRLS(3, penalty=0.5), func=np.log, inverse_func=np.exp)
    options = {"cv": [(np.arange(60), np.arange(60, 90))], "refit": False}
    assert_same_scores(*fit_both(estimator, {}, (X, targets), **options))


@pytest.mark.filterwarnings("ignore::gpu_krls.DataWarning")
@pytest.mark.parametrize("has_encoder", [False, True])
def test_training_rows_are_scored_with_the_level_means_of_predict(has_encoder):
    random = np.random.default_rng(0)
    levels = random.integers(60, size=200)
    data = pd.DataFrame({"level": pd.Categorical(levels)}), random.normal(size=60)[levels]
    steps = [("encoder", TargetEncoder(target_type="continuous", random_state=0))] * has_encoder
    estimator = Pipeline([*steps, ("krls", KRLS(3, penalty=1.0))])
    cv = [*KFold(2).split(levels), (np.arange(150), np.arange(100, 200))]
    with warnings.catch_warnings(action="ignore", category=FutureWarning):
        assert_same_scores(*fit_both(estimator, {}, data, cv=cv, return_train_score=True))


@pytest.mark.parametrize(
    ("fit_request", "score_request", "wrapper", "scoring"),
    [
        (True, False, "none", None),
        (False, True, "none", None),
        ("alias", True, "none", "r2"),
        (True, False, "none", "r2"),
        (False, False, "steps", "r2"),
        ("alias", True, "steps", None),
        ("alias", True, "transformer", "r2"),
    ],
)
def test_metadata_goes_where_it_is_requested(fit_request, score_request, wrapper, scoring):
    random = np.random.default_rng(0)
    params = {"sample_weight": random.uniform(0.1, 9, 90), "groups": np.arange(90) % 5}
    if fit_request == "alias":
        params["alias"] = random.uniform(0.1, 9, 90)
    with sklearn.config_context(enable_metadata_routing=True):
        estimator = KRLS(2, penalty=1.0).set_fit_request(sample_weight=fit_request)
        estimator.set_score_request(sample_weight=score_request)
        if wrapper != "none":
            scaler = StandardScaler().set_fit_request(sample_weight=True)
            estimator = make_pipeline(scaler, estimator.set_params(scale=False))
        if wrapper == "transformer":
            estimator = TransformedTargetRegressor(estimator, transformer=StandardScaler())
        if scoring:
            scoring = get_scorer(scoring).set_score_request(sample_weight=score_request)
        options = {"cv": GroupKFold(2), "scoring": scoring}
        sweep, search = fit_both(estimator, {}, (X, y), params, **options)
        assert_same_scores(sweep, search)
        nested = [cross_validate(one, X, y, cv=2, params=params) for one in (sweep, search)]
    assert_close(nested[0]["test_score"], nested[1]["test_score"], 1e-4)


def test_metadata_that_nothing_requests_is_refused_and_the_default_folds_take_groups():
    with sklearn.config_context(enable_metadata_routing=True):
        with pytest.raises(ValueError, match="not explicitly set as requested"):
            SweepCV(KRLS(), GRID).fit(X, y, sample_weight=np.ones(90))
        assert SweepCV(KRLS(3, penalty=1.0)).fit(X, y, groups=np.arange(90) % 3).n_splits_ == 3


def test_a_step_takes_its_own_fit_params_and_a_splitter_the_callers_frame():
    class SplitByKind(KFold):
        def split(self, X, y=None, groups=None):
            for is_test in X["c"] > 0, X["c"] <= 0:
                yield np.flatnonzero(~is_test), np.flatnonzero(is_test)

    data = pd.DataFrame(X, columns=list("abc")), y
    assert_same_scores(*fit_both(KRLS(), GRID, data, cv=SplitByKind(2)))
    estimator = make_pipeline(StandardScaler(), KRLS(2, penalty=0.1, scale=False))
    weights = {"standardscaler__sample_weight": np.exp(3 * X[:, 0])}
    assert_same_scores(*fit_both(estimator, {}, data, weights, cv=2))


@parametrize_with_checks([SweepCV(KRLS(), {"width": [3.0], "penalty": [0.01]}, cv=2)])
def test_scikit_learns_checks(estimator, check):
    check(estimator)


def test_the_fitted_attributes_are_those_of_a_grid_search():
    data = pd.DataFrame(X, columns=list("abc")), y
    sweep, search = fit_both(KRLS(), GRID, data, scoring=["r2", "neg_max_error"], refit="r2")
    public = {name for name in vars(search) if name[0] != "_" and name.endswith("_")}
    assert public <= vars(sweep).keys()
    assert (sweep.n_features_in_, [*sweep.feature_names_in_]) == (3, [*"abc"])
    assert sweep.scorer_["r2"](sweep, *data) == pytest.approx(search.score(*data), abs=1e-4)
    assert pickle.loads(pickle.dumps(sweep)).score(*data) == sweep.score(*data)
    assert not hasattr(sweep.set_params(refit=False).fit(*data), "best_estimator_")


def test_a_clone_shares_the_client_and_the_progress_callback():
    class Client:
        def __reduce__(self):
            raise TypeError("cannot pickle a connection")

        def report(self, fraction):
            """A copy of this method would report to a copy of the client."""

    client = Client()
    sweep = SweepCV(KRLS(), GRID, client=client, progress=client.report)
    cloned = clone(sweep)
    assert (cloned.client, cloned.progress) == (client, client.report)
    assert cloned.estimator is not sweep.estimator


NOISE_SWEEPS = {
    "search": (KRLS(), None),
    "tuned widths": (KRLS(), {"penalty": [0.1, 1]}),
    "given settings": (KRLS(), {"width": [3, 10, 30], "penalty": [0.1, 1, 10]}),
    "selected features": (make_pipeline(SelectKBest(f_regression, k=5), KRLS(3, penalty=1)), {}),
}


@pytest.mark.parametrize("name", NOISE_SWEEPS)
def test_leave_one_out_finds_no_signal_in_noise(name):
    scores = []
    for seed in range(6):
        noise = np.random.default_rng(seed).normal(size=(100, 51))
        sweep = SweepCV(*NOISE_SWEEPS[name], cv="loo", refit=False)
        scores.append(sweep.fit(noise[:, 1:], noise[:, 0]).best_score_)
    assert np.mean(scores) <= 0.03


@pytest.mark.parametrize("feature_count", [30, 60, 200])
def test_leave_one_out_recovers_no_row_from_the_centred_others(feature_count):
    noise = np.random.default_rng(0).normal(size=(40, 1 + feature_count))
    sweep = SweepCV(KRLS(penalty=1e-6), {"width": [10, 100]}, cv="loo", refit=False)
    assert sweep.fit(noise[:, 1:], noise[:, 0]).best_score_ < 0.1
    baselines = sweep.baselines()
    assert baselines["linear"] > 0.9 * baselines["mean"]


def test_leave_one_out_with_tuning_is_near_real_refits(device):
    rows, targets = smooth_problem(40, outputs=2)
    estimator = TransformedTargetRegressor(KRLS(2.0), transformer=StandardScaler())
    sweep = SweepCV(estimator, {}, cv="loo", device=device, return_train_score=True)
    y_pred = sweep.fit(rows, targets).out_of_fold()
    expected = cross_val_predict(estimator, rows, targets, cv=LeaveOneOut())
    assert sweep.n_splits_ == 1
    assert sweep.best_score_ == pytest.approx(r2_score(targets, y_pred))
    assert sweep.best_score_ == pytest.approx(r2_score(targets, expected), abs=0.02)
    assert sweep.best_score_ < sweep.cv_results_["mean_train_score"][0]
    assert sweep.verify().agrees


def test_a_left_out_rows_target_does_not_reach_its_own_prediction():
    """Apart from the mean that centres the targets, which is taken from other parts here."""
    frame = pd.DataFrame({"x": X[:, 0], "level": pd.Categorical(np.arange(90) % 30)})
    sweep = SweepCV(KRLS(3, penalty=0.3, threshold=1e-9), {}, cv="loo")
    before = sweep.fit(frame, y).out_of_fold()
    after = sweep.fit(frame, y + 3 * (np.arange(90) == 7)).out_of_fold()
    assert after[7] == pytest.approx(before[7], abs=1e-6)
    assert np.abs(after - before).max() > 0.01
    with pytest.raises(ValueError, match="LeaveOneGroupOut"):
        sweep.fit(frame, y, groups=np.arange(90) % 3)
