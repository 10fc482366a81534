"""What KRLS() makes of ordinary tables."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import sparse
from sklearn.datasets import load_diabetes
from sklearn.kernel_ridge import KernelRidge
from sklearn.linear_model import LinearRegression

from gpu_krls import KRLS, KRLSBatch, SweepCV
from tests.support import assert_close, bumpy_problem, regression_split, rmse, smooth_problem

pytestmark = pytest.mark.filterwarnings("error::gpu_krls.DataWarning")

# LightGBM's RMSE with early stopping, as the mean over three splits.
BOOSTED = {
    "yacht": 0.497,
    "energy": 0.334,
    "concrete": 3.91,
    "wine-quality-red": 0.580,
    "kin8nm": 0.106,
    "power-plant": 3.00,
}


@pytest.mark.parametrize(
    ("model", "most"), [(KRLS(), 1.0), (SweepCV(KRLS(max_dictionary=1000)), 1.0)]
)
def test_the_standard_tables(model, most):
    ratios = []
    for name, boosted in BOOSTED.items():
        errors, linear, covered = [], [], []
        for split in range(3):
            X, y, new, truth = regression_split(name, split)
            fitted = getattr(model.fit(X, y), "best_estimator_", model)
            mean, std = fitted.predict(new, return_std=True)
            errors.append(rmse(mean, truth))
            linear.append(rmse(LinearRegression().fit(X, y).predict(new), truth))
            covered.append(np.mean(np.abs(mean - truth) < 1.645 * std))
            assert fitted.status_ == "ok"
        assert np.mean(errors) < np.mean(linear)
        assert 0.85 < np.mean(covered) < 0.95 or len(truth) < 500
        ratios.append(np.mean(errors) / boosted)
    assert np.exp(np.log(ratios).mean()) < most


@pytest.mark.parametrize("model", [KRLS(), SweepCV(KRLS())])
@pytest.mark.parametrize("kind", ["diabetes", "noise", "linear"])
def test_it_is_no_worse_than_a_line_where_a_line_is_best(model, kind):
    random = np.random.default_rng(1)
    X, y = random.normal(size=(2300, 12)), random.normal(size=2300)
    y += X.sum(axis=1) * (kind == "linear")
    X, y = load_diabetes(return_X_y=True) if kind == "diabetes" else (X, y)
    own, line = (m.fit(X[:300], y[:300]).predict(X[300:]) for m in (model, LinearRegression()))
    assert rmse(own, y[300:]) < 1.05 * rmse(line, y[300:])


@pytest.mark.parametrize("end", [20, 200])
def test_it_finds_the_width_of_a_wave(end):
    x = np.random.default_rng(0).uniform(0, end, (2500, 1))
    assert KRLS().fit(x[:2000], np.sin(x[:2000, 0])).score(x[2000:], np.sin(x[2000:, 0])) > 0.999


def test_one_hot_columns_do_not_swamp_the_others():
    X, y = bumpy_problem(2500)
    X = np.c_[X, np.eye(20)[np.arange(2500) % 20]]
    assert KRLS().fit(X[:2000], y[:2000]).score(X[2000:], y[2000:]) > 0.96


def test_it_follows_a_trend_beyond_its_data():
    random = np.random.default_rng(0)
    x = random.uniform(50, 200, (500, 1))
    model = KRLS().fit(x, 10 * x[:, 0] + random.normal(0, 30, 500))
    assert_close(model.predict([[400], [1000]]) / [4000, 10000], np.ones(2), 0.1)


@given(st.integers(0, 1000), st.integers(1, 80), st.sampled_from([1e-9, 1, 1e9]))
def test_neither_the_order_of_the_rows_nor_their_units_matter(seed, n, unit):
    X, y = smooth_problem(n, seed=seed)
    order = np.random.default_rng(seed).permutation(n)
    model = KRLS(drop_outliers=False)
    expected = model.fit(X, y).predict(X)
    assert_close(
        model.fit((X[order] + 7) * unit, y[order] / unit).predict((X + 7) * unit) * unit,
        expected,
        1e-4,
    )


def test_its_settings_give_the_same_model_again_on_either_engine(device):
    X, Y = smooth_problem(150, outputs=2)
    model = KRLS(device=device).fit(X, Y)
    again = KRLS(**model.settings_, device="cpu").fit(X, Y)
    assert model.settings_ == KRLS(device="cpu").fit(X, Y).settings_
    assert_close(model.predict(X, return_std=True), again.predict(X, return_std=True), 1e-5)


@pytest.mark.parametrize("settings", [{"threshold": 0.1}, {"ridge": 1e-4}, {"adaptive": False}])
def test_a_threshold_or_a_ridge_gives_the_plain_model(settings):
    X, y = smooth_problem(300)
    X[:, 2], y[5] = X[:, 2] > 1.5, 1e3
    scaled, batch = (X - X.mean(axis=0)) / X.std(axis=0), KRLSBatch(6**0.5, 0.1)
    batch.update(scaled, y - y.mean())
    assert_close(KRLS(**settings).fit(X, y).predict(X), batch.predict(scaled)[0] + y.mean(), 1e-8)


@pytest.mark.parametrize("adaptive", [False, True])
def test_weights_and_a_penalty_are_kernel_ridges(device, adaptive):
    X, y = smooth_problem(130)
    weights = np.random.default_rng(0).choice([0, 0.5, 1, 20], 100)
    model = KRLS(1.0, 1e-8, kernel="gaussian", penalty=0.1, scale=False, adaptive=adaptive)
    model.set_params(device=device).fit(sparse.csr_array(X[:100]), y[:100], weights)
    oracle = KernelRidge(0.1, kernel="rbf", gamma=0.5).fit(X[:100], y[:100], weights)
    assert_close(model.predict(X[100:]), oracle.predict(X[100:]), 1e-5)


def test_only_the_ratios_of_the_weights_matter_to_the_tuning():
    X, y = bumpy_problem(300)
    weights = np.random.default_rng(0).uniform(0.5, 1.5, 300)
    small, large = (KRLS().fit(X, y, weights * unit).predict(X, True) for unit in (1e-4, 1e4))
    assert_close(small, large, 1e-4)


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("model", [KRLS(), SweepCV(KRLS())])
def test_a_constant_target_is_predicted(model):
    X, _ = smooth_problem(40)
    assert_close(model.fit(X, np.full(40, 3.0)).predict(X + 1), np.full(40, 3), 1e-12)


@pytest.mark.parametrize(
    ("settings", "weights", "message"),
    [
        ({}, [1, -1, 1], "sample_weight is negative in row 1"),
        ({}, [1, 1, np.nan], "sample_weight has NaN or infinity in row 2"),
        ({}, [1, 1], r"sample_weight must have the shape \(3,\)"),
        ({}, [0, 0, 0], "sample_weight must have a value above zero"),
        ({"method": "tracker"}, [1, 2, 1], "sample_weight is for method 'ald'"),
        ({"method": "tracker", "penalty": 1}, None, "penalty is a setting of method 'ald'"),
        ({"method": "tracker", "adaptive": True}, None, "adaptive=True is for method 'ald'"),
        ({"penalty": -1}, None, "penalty must be"),
        ({"adaptive": "yes"}, None, "adaptive must be True or False"),
        ({"drop_outliers": None}, None, "drop_outliers must be True or False"),
    ],
)
def test_bad_weights_and_settings_are_named(settings, weights, message):
    with pytest.raises(ValueError, match=message):
        KRLS(**settings).fit(*smooth_problem(3), weights)
