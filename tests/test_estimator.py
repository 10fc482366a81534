import pickle

import numpy as np
import pandas as pd
import pytest
from sklearn.datasets import load_diabetes
from sklearn.decomposition import PCA
from sklearn.kernel_ridge import KernelRidge
from sklearn.model_selection import GridSearchCV, cross_val_score
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from sklearn.utils.estimator_checks import parametrize_with_checks

from gpu_krls import KRLS, DataWarning, ModelFailedError
from tests.support import assert_close, smooth_problem


def checks_of_weights(estimator):
    """Only "ald" takes them."""
    names = (
        "check_sample_weights_list",
        "check_sample_weights_not_overwritten",
        "check_all_zero_sample_weights_error",
        "check_sample_weight_equivalence_on_dense_data",
        "check_sample_weight_equivalence_on_sparse_data",
    )
    return {} if estimator.method == "ald" else dict.fromkeys(names, "it refuses weights")


@parametrize_with_checks(
    [KRLS(), KRLS(method="tracker", max_dictionary=200)], expected_failed_checks=checks_of_weights
)
def test_scikit_learns_checks(estimator, check):
    check(estimator)


def test_the_defaults_suit_noisy_data():
    assert cross_val_score(KRLS(), *load_diabetes(return_X_y=True)).mean() >= 0.40


def test_scaling_is_standardisation_and_widths_can_differ_by_feature(device):
    X, y = smooth_problem(120)
    X, y, widths = X * [1, 1e4, 1e-3] + [0, 1e9, 5], y + 100, np.array([1, 2, 3])
    model = KRLS(widths, 1e-9, 0.1, device=device).fit(X[:100], y[:100])
    scaled = StandardScaler().fit(X[:100]).transform(X) / widths
    oracle = KernelRidge(alpha=0.1, kernel="rbf", gamma=0.5).fit(
        scaled[:100], y[:100] - y[:100].mean()
    )
    assert_close(model.predict(X[100:]), oracle.predict(scaled[100:]) + y[:100].mean(), 1e-8)


def test_one_row_at_a_time_from_a_cold_start_equals_all_at_once():
    X, y = smooth_problem(400)
    X *= [1, 100, 0.01]
    stream = KRLS(threshold=1e-2)
    for row in range(300):
        stream.partial_fit(X[row : row + 1], y[row : row + 1])
        assert np.isfinite(stream.predict(X[:1])).all()
    at_once = KRLS(threshold=1e-2, calibration=200).fit(X[:300], y[:300])
    assert_close(stream.predict(X[300:]), at_once.predict(X[300:]), 1e-4)
    assert stream.score(X[300:], y[300:]) > 0.95
    assert stream.samples_seen_ == 300


def test_works_in_a_pipeline_with_frames_and_several_outputs():
    X, Y = smooth_problem(200, outputs=2)
    X, Y = pd.DataFrame(X, columns=list("abc")), pd.DataFrame(Y)
    search = GridSearchCV(make_pipeline(PCA(), KRLS()), {"krls__threshold": [0.9, 1e-2]}).fit(X, Y)
    assert search.best_params_ == {"krls__threshold": 1e-2}
    assert pickle.loads(pickle.dumps(search)).predict(X).shape == (200, 2)
    with pytest.raises(ValueError, match="feature names"):
        KRLS().fit(X, Y).predict(X[["c", "b", "a"]])


def test_a_refused_fit_leaves_the_earlier_one():
    X, y = smooth_problem(50)
    model = KRLS().fit(X, y)
    before, bad = model.predict(X), X[:, :2].copy()
    bad[9, 0] = np.inf
    with pytest.raises(ValueError, match="X has infinity in row 9"):
        model.fit(bad, y)
    with pytest.raises(ValueError, match="y has 2 outputs, but the model has 1"):
        model.partial_fit(X, np.c_[y, y])
    assert_close(model.predict(X), before, 0)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"threshold": [0.1, 0.2]}, "threshold must be one value"),
        ({"width": [1, 2]}, "width has values for 2 inputs, but X has 3"),
        ({"scale": "no"}, "scale must be True or False"),
        ({"calibration": 0}, "calibration must be"),
        ({"method": "fixed_budget", "forgetting": 0.9}, "forgetting is a setting of"),
    ],
)
def test_an_impossible_setting_is_named(settings, message):
    with pytest.raises(ValueError, match=message):
        KRLS(**settings).fit(*smooth_problem(20))


def test_a_breakdown_is_an_error():
    X, y = smooth_problem(50)
    with pytest.raises(ModelFailedError, match="broke down"):
        KRLS(1.0, kernel="polynomial", scale=False).fit(X * 1e120, y)


def test_a_dictionary_that_fills_unasked_is_reported(monkeypatch):
    monkeypatch.setattr("gpu_krls.training.settings.DEFAULT_MAX_DICTIONARY", 10)
    with pytest.warns(DataWarning, match="dictionary is full at 10"):
        KRLS(0.1, 0.1).fit(*smooth_problem(50))


def test_a_trackers_deviation_is_in_the_targets_units():
    X, y = smooth_problem(300)
    small, large = (KRLS(method="tracker").fit(X[:250], y[:250] * unit) for unit in (1, 100))
    mean, std = small.predict(X[250:], return_std=True)
    assert_close(large.predict(X[250:], return_std=True)[1], 100 * std, 1e-6)
    assert 0.5 < np.std((y[250:] - mean) / std) < 2
