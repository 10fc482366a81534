import pickle

import numpy as np
import pandas as pd
import pytest
from scipy.special import expit
from sklearn.datasets import load_digits, load_wine, make_classification, make_gaussian_quantiles
from sklearn.kernel_ridge import KernelRidge
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import log_loss
from sklearn.model_selection import GridSearchCV, GroupKFold, cross_val_predict, cross_val_score
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from sklearn.utils.estimator_checks import parametrize_with_checks

from gpu_krls import DataWarning, KRLSClassifier, SweepCV, load
from gpu_krls.selection.table_problem import TableProblem
from tests.support import assert_close

FIXED = {"width": 2.0, "penalty": 0.3}


def create_logistic(row_count, seed=0, intercept=0.0):
    """Return X, labels, and the true probability of the label 1."""
    generator = np.random.default_rng(seed)
    X = generator.normal(size=(row_count, 3))
    probabilities = expit(2 * X[:, 0] - X[:, 1] + intercept)
    return X, 1 * (generator.random(row_count) < probabilities), probabilities


def create_three_classes(row_count=120):
    X, y = make_classification(row_count, 6, n_informative=4, n_classes=3, random_state=0)
    return X, np.array(["ant", "bee", "cat"])[y]


@parametrize_with_checks([KRLSClassifier()])
def test_scikit_learns_checks(estimator, check):
    check(estimator)


def test_standard_sets_are_classified_well():
    assert cross_val_score(KRLSClassifier(), *load_wine(return_X_y=True), cv=3).mean() > 0.96
    X, y = load_digits(return_X_y=True)
    assert KRLSClassifier().fit(X[::4], y[::4]).score(X[1::4], y[1::4]) > 0.95


def test_idle_features_get_wide_widths():
    X, y = make_classification(900, 20, n_informative=6, random_state=0)
    assert KRLSClassifier().fit(X[:600], y[:600]).score(X[600:], y[600:]) > 0.9


def test_a_class_between_two_others_is_not_masked():
    X, y = make_gaussian_quantiles(n_samples=700, n_features=6, n_classes=3, random_state=0)
    assert KRLSClassifier().fit(X[:450], y[:450]).score(X[450:], y[450:]) > 0.85


def test_the_scores_are_kernel_ridge_regression_on_one_hot_targets():
    X, y = create_three_classes()
    model = KRLSClassifier(**FIXED, kernel="rbf", threshold=1e-9, precision="double").fit(X, y)
    Y = 1.0 * (y[:, None] == model.classes_)
    scaled = StandardScaler().fit_transform(X)
    oracle = KernelRidge(alpha=0.3, kernel="rbf", gamma=1 / 8).fit(scaled, Y - Y.mean(axis=0))
    assert_close(model._predict_rows(X, False, False)[0], oracle.predict(scaled) + Y.mean(0), 1e-6)


@pytest.mark.parametrize("intercept", [0, -4])
def test_the_probabilities_are_near_the_true_ones(intercept):
    X, y, _ = create_logistic(700, intercept=intercept)
    new_X, new_y, expected = create_logistic(3000, 1, intercept)
    probabilities = KRLSClassifier().fit(X, y).predict_proba(new_X)[:, 1]
    assert np.abs(probabilities - expected).mean() < 0.04
    assert log_loss(new_y, probabilities) < log_loss(new_y, expected) + 0.02


@pytest.mark.parametrize("row_count", [20, 200])
@pytest.mark.parametrize("is_discrete", [False, True])
def test_noise_gives_about_the_classes_frequencies(row_count, is_discrete):
    losses = []
    for seed in range(4):
        generator = np.random.default_rng(seed)
        X = generator.integers(0, 2 if is_discrete else 10**6, (row_count + 500, 2))
        y = 1 * (generator.random(len(X)) < 0.3)
        model = KRLSClassifier().fit(X[:row_count], y[:row_count])
        losses.append(log_loss(y[row_count:], model.predict_proba(X[row_count:])))
    assert np.mean(losses) < 0.61 + 0.02 + 2 / row_count  # The entropy is 0.61.


def test_equal_rows_are_draws_on_discrete_features_and_copies_otherwise():
    bits = np.random.default_rng(0).integers(0, 2, (400, 4))
    parity = bits.sum(axis=1) % 2
    assert log_loss(parity, KRLSClassifier().fit(bits, parity).predict_proba(bits)) < 0.02
    X, y, _ = create_logistic(100)
    doubled = KRLSClassifier().fit(np.r_[X, X], np.r_[y, y])
    assert_close(doubled.predict_proba(X), KRLSClassifier().fit(X, y).predict_proba(X), 0.01)


@pytest.mark.parametrize(
    "classes",
    [
        np.array(["no", "yes"], object),
        np.array([False, True]),
        np.array([-1.0, 7.0]),
        np.array([2**60, 2**60 + 1]),
        np.array(["2024-01-01", "2024-06-01"], "M8[D]"),
    ],
    ids=lambda classes: str(classes.dtype),
)
def test_any_labels_are_returned_and_saved_as_they_are(classes, tmp_path):
    X, y, _ = create_logistic(60)
    expected = classes[KRLSClassifier(**FIXED, class_weight={1: 2}).fit(X, y).predict(X)]
    class_weight = {classes.tolist()[1]: 2}
    model = KRLSClassifier(**FIXED, class_weight=class_weight).fit(X, classes[y])
    model.save(tmp_path / "model.krls")
    loaded = load(tmp_path / "model.krls")
    assert loaded.class_weight == class_weight
    for other in model, loaded, pickle.loads(pickle.dumps(model)):
        np.testing.assert_array_equal(other.predict(X), expected, strict=True)
        assert_close(other.predict_proba(X), model.predict_proba(X), 1e-9)
    assert loaded.partial_fit(X[:5], classes[y[:5]]).samples_seen_ == 65


def test_class_weights_multiply_the_odds():
    X, y, _ = create_logistic(150, intercept=-2)
    plain = KRLSClassifier(**FIXED).fit(X, y).decision_function(X)
    for class_weight, odds in ({1: 5}, 5), ("balanced", (y == 0).sum() / y.sum()):
        weighted = KRLSClassifier(**FIXED, class_weight=class_weight).fit(X, y)
        assert_close(weighted.decision_function(X), plain + np.log(odds), 1e-9)


def test_the_settings_give_the_same_model_again():
    X, y = create_three_classes()
    model = KRLSClassifier().fit(X, y)
    again = KRLSClassifier(**model.settings_).fit(X, y)
    assert_close(again.predict_proba(X), model.predict_proba(X), 1e-6)


def test_a_stream_may_start_with_one_row_of_one_class():
    X, y = create_three_classes(400)
    stream = KRLSClassifier()
    for rows in np.split(np.arange(300), [1, 2, 3, 50, 250]):
        stream.partial_fit(X[rows], y[rows], classes=["ant", "bee", "cat"])
        assert_close(stream.predict_proba(X[:3]).sum(axis=1), [1] * 3, 1e-12)
    whole = KRLSClassifier().fit(X[:300], y[:300])
    assert stream.score(X[300:], y[300:]) > whole.score(X[300:], y[300:]) - 0.05
    with pytest.raises(ValueError, match="no class 'dog'"):
        stream.partial_fit(X[:2], ["ant", "dog"])
    assert stream.samples_seen_ == 300


def test_each_id_of_a_frame_learns_its_own_rule(tmp_path):
    X, y, _ = create_logistic(2003)
    shop = np.r_[["tiny"] * 3, np.tile(["north", "south"], 1000)]
    frame = pd.DataFrame(X).add_prefix("x").assign(shop=shop, sign=np.where(X[:, 2] > 0, "+", "-"))
    labels = np.where((shop == "south") ^ (y == 1), "buys", "leaves")
    model = KRLSClassifier(id_col="shop").fit(frame[:300], labels[:300])
    assert model.score(frame[300:], labels[300:]) > 0.72
    model.save(tmp_path / "model.krls")
    assert_close(
        load(tmp_path / "model.krls").predict_proba(frame), model.predict_proba(frame), 1e-6
    )
    assert_close(model.predict_proba(frame[5:6]), model.predict_proba(frame)[5:6], 1e-6)
    with pytest.warns(DataWarning, match="pooled model"):
        assert_close(model.predict_proba(frame.assign(shop="new")).mean(axis=0), [0.5] * 2, 0.1)


@pytest.mark.parametrize("seed", range(3))
def test_a_small_id_follows_its_own_labels_where_the_pool_has_no_signal(seed):
    generator = np.random.default_rng(seed)
    frame = pd.DataFrame({"x": generator.normal(size=209), "id": [*"ab" * 100, *"c" * 8, "d"]})
    y = 1 * ((frame["x"] + generator.normal(size=209) > 0) ^ (frame["id"] == "b"))
    y[200:] = [0] * 8 + [1]
    probabilities = KRLSClassifier(id_col="id").fit(frame, y).predict_proba(frame[200:])[:, 1]
    assert probabilities[:8].max() < 0.3
    assert 0.5 < probabilities[8] < 0.75


def test_many_noisy_classes_are_not_overfitted():
    generator = np.random.default_rng(0)
    X = generator.normal(size=(2600, 4))
    y = (X @ generator.normal(size=(4, 25)) + generator.gumbel(size=(2600, 25))).argmax(axis=1)
    losses = [
        log_loss(y[600:], model.fit(X[:600], y[:600]).predict_proba(X[600:]))
        for model in (KRLSClassifier(), LogisticRegression())
    ]
    assert losses[0] < 1.1 * losses[1]


def test_a_long_stream_that_is_sorted_by_class_ends_calibrated():
    X, y, _ = create_logistic(9000)
    new_X, new_y, expected = create_logistic(2000, 1)
    stream = KRLSClassifier(**FIXED, max_dictionary=50)
    for rows in np.split(np.argsort(y, kind="stable"), 9):
        stream.partial_fit(X[rows], y[rows], classes=[0, 1])
    assert log_loss(new_y, stream.predict_proba(new_X)) < log_loss(new_y, expected) + 0.02


def test_local_models_sharpen_the_probabilities():
    X = np.random.default_rng(0).uniform(0, 5, (1300, 2))
    y = np.floor(X).sum(axis=1).astype(int) % 2
    losses = []
    for count in 0, 1:
        model = KRLSClassifier(max_dictionary=30, local_models=count).fit(X[:1000], y[:1000])
        losses.append(log_loss(y[1000:], model.predict_proba(X[1000:])))
    assert losses[1] < 0.8 * losses[0]


def test_the_cuda_engine_gives_the_cpus_probabilities(cupy):
    X, y = create_three_classes(30)
    expected = KRLSClassifier(device="cpu").fit(X[:, :2], y)
    model = KRLSClassifier().fit(cupy.asarray(X[:, :2]), y)
    assert (model.device_, model.settings_) == ("cuda:0", expected.settings_)
    probabilities = cupy.asnumpy(model.predict_proba(cupy.asarray(X[:, :2])))
    assert_close(probabilities, expected.predict_proba(X[:, :2]), 1e-4)


@pytest.mark.parametrize(
    ("labels", "settings", "message"),
    [
        (["a"] * 4, {}, "one class, 'a'"),
        (["a", None, "b", "a"], {}, "no label in row 1"),
        (["a", 1, "b", "a"], {}, "mixes types"),
        ([0.5, 1, 2, 3], {}, "continuous"),
        ([0, 1, 0, 1], {"series_settings": {"a": {"class_weight": {1: 2}}}}, "cannot be a dict"),
        ([0, 1, 0, 1], {"class_weight": {0: 0, 1: 0}}, "not all 0"),
        ([0, 1, 0, 1], {"penalty": 0}, "penalty above 0"),
        ([0, 1, 0, 1], {"class_weight": {"1": 2}}, "class_weight has '1'"),
        ([0, 1, 0, 1], {"class_weight": {1: -2}}, "at least 0"),
    ],
)
def test_bad_input_is_named(labels, settings, message):
    with pytest.raises(ValueError, match=message):
        KRLSClassifier(**settings).fit(np.eye(4), labels)


def score_first_class(estimator, X, y):
    return estimator.predict_proba(X)[:, 0].mean() + estimator.score(X, y)


SCORERS = {name: name for name in ("accuracy", "neg_log_loss", "roc_auc_ovr", "f1_macro")}


@pytest.mark.parametrize(
    ("estimator", "grid", "options"),
    [
        (KRLSClassifier(), {"width": [1, 3], "penalty": [0.01, 1]}, {"return_train_score": True}),
        (KRLSClassifier(), {"class_weight": [None, "balanced", {"ant": 5}]}, {}),
        (
            make_pipeline(StandardScaler(), KRLSClassifier(**FIXED)),
            {"krlsclassifier__kernel": ["rbf", "laplace"]},
            {"cv": GroupKFold(3)},
        ),
    ],
    ids=["grid", "tuned", "pipeline"],
)
def test_a_sweep_gives_grid_searchs_scores_from_its_batch(estimator, grid, options, monkeypatch):
    monkeypatch.setattr(TableProblem, "fit_split", lambda *_: pytest.fail("It was fitted singly"))
    X, y = create_three_classes()
    groups = {"groups": np.arange(len(y)) % 7} if "cv" in options else {}
    options = {"cv": 3, "scoring": SCORERS | {"own": score_first_class}, "refit": "own"} | options
    result = SweepCV(estimator, grid, **options).fit(X, y, **groups)
    expected = GridSearchCV(estimator, grid, **options).fit(X, y, **groups)
    for name in expected.cv_results_:
        if name.startswith("split"):
            assert_close(result.cv_results_[name], expected.cv_results_[name], 1e-5)
    assert result.classes_.tolist() == expected.classes_.tolist()
    assert_close(result.decision_function(X), expected.decision_function(X), 1e-9)
    assert result.score(X, y) == expected.score(X, y)


def test_a_binary_sweep_ranks_by_its_decision_function_and_stacks():
    X, y, _ = create_logistic(90)
    arguments = KRLSClassifier(penalty=0.3), {"width": [0.3, 3]}
    result = SweepCV(*arguments, scoring="roc_auc", cv=3).fit(X, y)
    expected = GridSearchCV(*arguments, scoring="roc_auc", cv=3).fit(X, y)
    assert_close(
        result.cv_results_["mean_test_score"], expected.cv_results_["mean_test_score"], 1e-9
    )
    stacked = cross_val_predict(expected.best_estimator_, X, y, cv=3, method="predict_proba")
    assert_close(result.out_of_fold(), stacked, 1e-5)
    assert result.verify().agrees


def test_the_default_folds_are_stratified():
    X, _, _ = create_logistic(100)
    y = 1 * (np.arange(100) < 5)
    splits = SweepCV(KRLSClassifier(**FIXED)).fit(X, y).scores_.problem.test_rows
    assert [y[rows].sum() for rows in splits.values()] == [1] * 5
