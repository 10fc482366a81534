import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from sklearn.datasets import load_breast_cancer, load_iris
from sklearn.model_selection import train_test_split
from sklearn.utils.estimator_checks import parametrize_with_checks

from gpu_krls import KRLS, Forecaster
from gpu_krls.fixed_point import (
    SVMSGD,
    Bits,
    Cost,
    KernelProduct,
    LinearModel,
    study_svm,
    svm_cost,
    training_bound,
)
from gpu_krls.fixed_point.study import cheapest_bits
from tests.support import assert_close, paper_sunspots, shared_file, smooth_problem


@pytest.fixture(params=["wisconsin", "scikit-learn"])
def cancer(request):
    if request.param == "scikit-learn":
        return load_breast_cancer(return_X_y=True)
    table = np.genfromtxt(shared_file("data/breast-cancer-wisconsin.data"), delimiter=",")
    table = table[~np.isnan(table).any(axis=1)]
    return table[:, 1:-1], table[:, -1]


def halves(X, y):
    return train_test_split(X, y, test_size=0.5, stratify=y, random_state=0)


def held_out_model(X, y):
    train_X, test_X, train_y, _ = halves(X, y)
    model = SVMSGD().fit(train_X, train_y)
    return LinearModel(np.r_[model.coef_[0], model.intercept_], model.scaled(test_X))


@parametrize_with_checks([SVMSGD(), SVMSGD(input_bits=16, weight_bits=16, update_bits=24)])
def test_scikit_learns_checks(estimator, check):
    check(estimator)


def test_training_at_the_bound_is_as_good_as_floating_point_and_stalls_far_below(cancer):
    train_X, test_X, train_y, test_y = halves(*cancer)

    def error(*bits):
        models = (SVMSGD(2**-5, 2**-4, *bits, random_state=seed) for seed in range(20))
        return np.mean([1 - model.fit(train_X, train_y).score(test_X, test_y) for model in models])

    assert training_bound(4, 2**-5) == 9
    assert error() < (0.05 if train_X.shape[1] == 9 else 0.08)
    assert error(4, 6, 9) < error() + 0.01
    assert error(4, 6, 4) > 0.3


def assert_margin_is_safe(model, weight_bits):
    outside = np.abs(model.scores) >= 1
    least = model.geometric_bound(weight_bits)
    for input_bits in least, least + 1:
        assert (model.decisions(input_bits, weight_bits) == (model.scores >= 0))[outside].all()


def test_the_bounds_hold_on_real_data(cancer):
    model = held_out_model(*cancer)
    assert np.mean(np.abs(model.scores) >= 1) > 0.5
    for weight_bits in 6, 8, 12:
        assert_margin_is_safe(model, weight_bits)
    for input_bits in range(2, 9):
        assert model.mismatch(input_bits, 6) <= model.probabilistic_bound(input_bits, 6)


@given(
    d=st.integers(1, 12),
    size=st.floats(0.5, 4),
    weight_bits=st.integers(8, 10),
    seed=st.integers(0, 999),
)
def test_no_row_outside_the_margin_changes_class(d, size, weight_bits, seed):
    random = np.random.default_rng(seed)
    assert_margin_is_safe(
        LinearModel(random.uniform(-size, size, d + 1), random.uniform(-1, 0.75, (2000, d))),
        weight_bits,
    )


def test_the_bounds_are_the_slides_formulas():
    model = LinearModel(
        np.array([0.5, -0.5, 0.5, 0.5, 0.25]), np.full((1, 4), 0.5)
    )  # ‖w‖ = ‖x‖ = 1
    assert [model.geometric_bound(bits) for bits in (3, 9)] == [2, 2]  # log2(2 / (1 − 3/8)) = 1.7
    assert LinearModel(np.r_[np.full(16, 0.75), 0], np.full((1, 16), 0.5)).geometric_bound(4) == 5
    assert_close(model.probabilistic_bound(3, 4), (1 / 16 + 2 / 64) / 0.75**2 / 24, 1e-15)
    with pytest.raises(ValueError, match=r"no solution at 3 weight bits.*4 or more"):
        LinearModel(np.r_[np.full(16, 0.75), 0], np.full((1, 16), 0.5)).geometric_bound(3)


def test_costs_count_multipliers_adders_and_storage():
    assert svm_cost(3, Bits(4, 6, 9)) == {
        "classify": Cost(4 * 24 + 3 * 11, 12 + 24),
        "train": Cost(4 * 24 + 3 * 11 + 8 * 9, 12 + 36),
    }


def test_the_recommendation_meets_its_mismatch_and_costs_more_for_less(cancer):
    loose, strict = (study_svm(*cancer, mismatch=share) for share in (0.05, 0.002))
    assert max(loose.mismatch, loose.mismatch_bound) <= 0.05
    assert max(strict.mismatch, strict.mismatch_bound) <= 0.002
    assert (
        loose.costs["recommended"]["classify"].adders
        < strict.costs["recommended"]["classify"].adders
    )
    assert strict.learning_curves["4"][-1] > 0.3


def test_what_has_no_answer_is_named():
    with pytest.raises(ValueError, match="the target has 3 classes"):
        study_svm(*load_iris(return_X_y=True))
    on_the_boundary = LinearModel(np.array([0.5, 0]), np.zeros((1, 1)))
    with pytest.raises(ValueError, match="bound has no solution"):
        cheapest_bits(on_the_boundary, on_the_boundary, 0.01, 2**-5)


def test_the_sunspot_models_added_error_is_predicted():
    series = paper_sunspots()
    model = Forecaster(6, width=90, threshold=1e-4, ridge=0, scale=False).fit(series[:2880])
    product = KernelProduct.of(model, series[2874:])
    found, others = (
        product.recommend(0.01),
        [product.quantise(k, a) for k in range(16, 29, 3) for a in range(16, 28)],
    )
    assert_close(np.log10(found.float_rmse), 0.1363, 1e-4)
    for run in found, *others:
        assert 0.5 < run.predicted_added_mse / run.simulated_added_mse < 2
    assert 0.5 < np.mean([run.simulated_added_mse / run.uniform_added_mse for run in others]) < 2
    assert found.fixed_rmse <= 1.01 * found.float_rmse


def test_a_product_too_wide_for_the_accumulator_is_named():
    X, Y = smooth_problem(200, outputs=2)
    product = KernelProduct.of(KRLS(threshold=1e-3).fit(X, Y), X, Y)
    with pytest.raises(ValueError, match="overflow the accumulator"):
        product.quantise(32, 32)
    with pytest.raises(ValueError, match="no solution"):
        product.recommend(1e-15)
