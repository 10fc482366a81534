import warnings

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from sklearn.linear_model import LinearRegression

from gpu_krls import KRLS, OutlierWarning, SweepCV
from gpu_krls.data.outliers import FAR, outside, usual_range
from gpu_krls.preprocessing.outliers import find_outliers
from gpu_krls.preprocessing.segments import Columns, Segments
from tests.support import assert_close, bumpy_problem, regression_split, rmse

pytestmark = pytest.mark.filterwarnings("error::gpu_krls.DataWarning")

pytestmark = pytest.mark.filterwarnings("ignore:A few extreme targets")


def learned(way, X, y, **settings):
    model = KRLS(**settings)
    return model.fit(X, y) if way == "fit" else model.partial_fit(X, y)


def straight_problem(n):
    random = np.random.default_rng(0)
    X = random.normal(size=(n, 3))
    return X, X @ [2, 1, -1] + random.normal(0, 0.1, n)


def without_wild(values):
    """The rule as the manual words it, for sorted values."""
    for below, above in (0, 1), (1, 0), (0, 2), (1, 1), (2, 0):
        others = values[below : len(values) - above]
        if len(others) < 10 or not (reach := 10 * (others[-1] - others[0])):
            continue
        gone = values[:below] + values[len(values) - above :]
        if all(not others[0] - reach <= value <= others[-1] + reach for value in gone):
            return without_wild(others)
    return values


def mark_outliers(values):
    is_outlier = np.zeros(values.shape, bool)
    rows = Segments.from_lists([np.arange(len(values))])
    is_outlier[find_outliers(Columns.from_table(values), rows, FAR)] = True
    return is_outlier


@given(
    st.lists(st.integers(0, 3), max_size=14),
    st.lists(st.sampled_from([33, 34, -31, 500, -500, 600, 10**5, 10**9]), min_size=1, max_size=6),
)
def test_the_rule(usual, far):
    values = np.array(usual + far, float)
    assert sorted(values[~mark_outliers(values[:, None])[:, 0]]) == without_wild(
        sorted(usual + far)
    )


@pytest.mark.parametrize("name", ["yacht", "energy", "concrete", "wine-quality-red", "power-plant"])
def test_wild_targets_are_named_and_do_not_move_the_fit(name):
    X, y, new, truth = regression_split(name, 1)
    clean, rows = KRLS().fit(X, y), np.sort(np.argsort(y)[[len(y) // 2, -40, -20]])
    y[rows] = 1e6, 1e12, -999
    with pytest.warns(OutlierWarning, match=f"rows {rows[0]}, {rows[1]}, {rows[2]}, counted"):
        model = KRLS().fit(X, y)
    assert model.outliers_.tolist() == rows.tolist()
    assert rmse(model.predict(new), truth) < 1.1 * rmse(clean.predict(new), truth)


@pytest.mark.parametrize("way", ["fit", "stream"])
@pytest.mark.parametrize("n", [60, 700])
def test_two_far_targets_are_left_out_and_three_are_data(way, n):
    X, y = bumpy_problem(n)
    y[[n - 19, n - 11]] = 900, 1100
    with pytest.warns(OutlierWarning):
        assert learned(way, X, y).outliers_.tolist() == [n - 19, n - 11]
    y[n - 2] = 1000
    model = learned(way, X, y)
    assert not len(model.outliers_)
    assert model.predict(X).sum() == pytest.approx(y.sum(), rel=0.1)


def test_equal_rows_bear_each_other_out():
    x = np.r_[np.arange(400) % 20, [20] * 3][:, None]
    assert not len(KRLS().fit(x, np.where(x < 20, x, 5000)[:, 0]).outliers_)


@pytest.mark.parametrize("way", ["fit", "stream"])
def test_a_wild_target_costs_the_other_targets_nothing(way):
    X, y = bumpy_problem(1000, noise=0.02)
    Y, X[450] = np.c_[X[:, 0], y], [3.5, 3.5, -3.5]
    Y[450] = 9, 0  # Only this row shows the first target there.
    clean = learned(way, X[:500], Y[:500])
    Y[450, 1] = 1e6
    with pytest.warns(OutlierWarning, match="rows 450,"):
        model = learned(way, X[:500], Y[:500])
    assert_close(model.predict(X)[:, 0], clean.predict(X)[:, 0], 1e-6)
    with pytest.warns(OutlierWarning, match="rows 450,"):
        untuned = learned(way, X[:500], Y[:500], width=1.5, penalty=1e-3)
    assert untuned.predict(X[450:451])[0, 0] == pytest.approx(9, abs=0.5)
    assert rmse(model.predict(X[500:])[:, 1], y[500:]) < 1.1 * rmse(
        clean.predict(X[500:])[:, 1], y[500:]
    )


def test_very_many_sparse_targets_keep_every_row():
    random = np.random.default_rng(0)
    Y = random.lognormal(0, 3, (40, 900)) * (random.random((40, 900)) < 0.06)
    model = KRLS().fit(X := random.normal(size=(40, 3)), Y)
    assert model.predict(X).sum() == pytest.approx(Y.sum(), rel=0.1)


@pytest.mark.parametrize("way", ["fit", "stream"])
@pytest.mark.parametrize(("n", "d"), [(600, 2), (1000, 5), (5000, 3)])
def test_bulk_orders_are_learned(way, n, d):
    random = np.random.default_rng(n)
    is_bulk = random.random(2 * n) < 0.01
    count = np.where(is_bulk, random.integers(200, 1000, 2 * n), random.integers(1, 6, 2 * n))
    X = np.c_[random.normal(size=(2 * n, d)), count]
    y = 20 * count * np.where(is_bulk, 0.7, 1) + X[:, 0] + random.normal(0, 2, 2 * n)
    model, line = learned(way, X[:n], y[:n]), LinearRegression().fit(X[:n], y[:n])
    assert not len(model.outliers_)
    assert model.predict(X[n:]).sum() == pytest.approx(y[n:].sum(), rel=0.05)
    assert rmse(model.predict(X[n:]), y[n:]) < 1.1 * rmse(line.predict(X[n:]), y[n:])


@pytest.mark.parametrize("n", [500, 2000])
@pytest.mark.parametrize("kind", ["claims", "log-normal"])
def test_skewed_targets_keep_their_total_and_the_search_scores_every_row(kind, n):
    random = np.random.default_rng(n)
    X, y = random.normal(size=(n, 3)), random.lognormal(0, 1.5, n)
    if kind == "claims":
        y = np.where(random.random(n) < 0.01, random.normal(5e4, 8e3, n), random.gamma(4, 250, n))
    assert KRLS().fit(X, y).predict(X).sum() == pytest.approx(y.sum(), rel=0.1)
    assert SweepCV(KRLS(), refit=False).fit(X, y).best_rmse_ > 0.6 * y.std()


def test_one_setting_learns_them_all_the_same():
    X, y = bumpy_problem(200)
    y[7] = 1e6
    model = KRLS(drop_outliers=False).fit(X, y)
    assert not len(model.outliers_)
    assert model.predict(X).mean() > 1e3


@pytest.mark.parametrize(
    "target",
    [
        lambda x, noise: np.exp(1.2 * x),
        lambda x, noise: 100 * (x > 2.3) + noise,  # a rare peak
        lambda x, noise: 1.0 * (noise > 2),  # a rare class
        lambda x, noise: (noise > 1.2) * np.exp(x / 2),  # mostly zero
        lambda x, noise: x + 1000 * (noise > 1.6),  # too many to be mistakes
        lambda x, noise: 0 * x,
    ],
)
def test_real_extremes_are_kept(target):
    X, _ = bumpy_problem(1000)
    noise = np.random.default_rng(1).normal(size=1000)
    assert not len(KRLS(max_dictionary=30).fit(X, target(X[:, 0], noise)).outliers_)


def test_a_stream_passes_over_a_wild_target():
    X, y = bumpy_problem(700)
    expected = KRLS().partial_fit(X, y, np.arange(700) != 600).predict(X)
    model, y[600] = KRLS().partial_fit(X[:450], y[:450]), -1e6
    with pytest.warns(OutlierWarning, match="learned: rows 600, counted"):
        model.partial_fit(X[450:], y[450:])
    assert_close(model.predict(X), expected, 1e-5)
    assert model.samples_seen_ == 700


@pytest.mark.parametrize("way", ["fit", "stream"])
@pytest.mark.parametrize("value", [40, 80, 999, 1e6])
def test_a_row_with_a_far_input_is_learned_as_it_is(way, value):
    X, y = bumpy_problem(1000)
    X[450, 0] = value
    model = learned(way, X[:500], y[:500])
    assert model.score(X[500:], y[500:]) > 0.95
    assert_close(model.predict(X[450:451]), y[450:451], 0.1)
    assert not len(model.outliers_)


@pytest.mark.parametrize("way", ["fit", "stream"])
@pytest.mark.parametrize("value", [30, 60, 999, 1e6, -1e30, 1e200])
def test_a_wild_input_does_not_tilt_a_trend(way, value):
    X, y = straight_problem(1000)
    X[450, 0] = value
    with pytest.warns(OutlierWarning, match="learned with a usual value"):
        model = learned(way, X[:500], y[:500], width=10.0, penalty=1.0)
    assert rmse(model.predict(X[500:]), y[500:]) < 0.11
    with warnings.catch_warnings(action="ignore"):
        assert rmse(learned(way, X[:500], y[:500]).predict(X[500:]), y[500:]) < 0.11
        assert SweepCV(KRLS(), refit=False).fit(X[:500], y[:500]).best_rmse_ < 0.12


@pytest.mark.parametrize(("n", "count"), [(600, 3), (3000, 20)])
def test_several_far_inputs_do_not_set_their_columns_scale(n, count):
    X, y = bumpy_problem(n + 500)
    X[:count, 0] = 9999
    assert KRLS().fit(X[:n], y[:n]).score(X[n:], y[n:]) > 0.95


@pytest.mark.parametrize("noise", [0, 0.1])
def test_clean_tables_lose_no_row(noise):
    for seed in range(20):
        X, y = bumpy_problem(60 + 20 * seed, seed, noise)
        assert not len(KRLS(2.0, penalty=1).fit(X, y).outliers_)


@pytest.mark.parametrize("seed", range(5))
def test_skipping_columns_by_their_range_misses_no_wild_value(seed):
    random = np.random.default_rng(seed)
    values = random.normal(size=(random.integers(64, 300), 200))
    for _ in range(3):  # Up to three values a column, on both sides of the limit.
        scales = random.choice([1, 1, 30, 60, -60, 1000, np.nan], 200)
        values[random.integers(len(values), size=200), np.arange(200)] *= scales
    expected = outside(values, usual_range(values))
    assert 20 < expected.any(axis=0).sum() < 180
    assert (mark_outliers(values) == expected).all()
