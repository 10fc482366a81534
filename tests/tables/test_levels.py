"""Categorical features: independence of the levels' names, and accuracy with many levels."""

import numpy as np
import pandas as pd
import pytest

from gpu_krls import KRLS, SweepCV
from gpu_krls.models.tables.defaults import table_settings
from gpu_krls.preprocessing.calibration import calibrate_segments
from gpu_krls.preprocessing.dataset import Dataset
from gpu_krls.preprocessing.segments import Segments
from tests.support import assert_close, rmse

pytestmark = pytest.mark.filterwarnings("ignore::gpu_krls.DataWarning")

TEST_ROW_COUNT = 500
NOISE_STD = 0.1


def create_frame(numbers, levels, name_seed=0):
    """`levels` has a row for each categorical column. `name_seed` selects the levels' names."""
    names = np.random.default_rng(name_seed).permutation(np.max(levels) + 1)
    columns = {f"c{i}": [f"level {n}" for n in names[column]] for i, column in enumerate(levels)}
    return pd.DataFrame(numbers).add_prefix("x").assign(**columns)


def draw_balanced_levels(random, level_count, train_count):
    train_levels = random.permutation(train_count) % level_count
    return np.r_[train_levels, random.integers(level_count, size=TEST_ROW_COUNT)]


def compute_test_rmse(X, y, weights=None):
    model = KRLS().fit(X[:-TEST_ROW_COUNT], y[:-TEST_ROW_COUNT], weights)
    return rmse(model.predict(X[-TEST_ROW_COUNT:]), y[-TEST_ROW_COUNT:])


def calibrate_rows(X, Y, categories, row_lists=None):
    data = Dataset(X, Y.reshape(len(X), -1), np.ones(len(X)), categories)
    segments = Segments.from_lists(row_lists or [np.arange(len(X))])
    return calibrate_segments(data, segments, [table_settings(KRLS().get_params())])


@pytest.mark.parametrize("level_counts", [(12, 9), (70,), (70, 60, 3)], ids=str)
@pytest.mark.parametrize("numeric_count", [0, 1])
@pytest.mark.parametrize("is_discrete", [False, True])
def test_predictions_depend_on_neither_level_names_nor_row_order(
    level_counts, numeric_count, is_discrete
):
    random = np.random.default_rng(0)
    levels = np.array([random.integers(count, size=280) for count in level_counts])
    numbers = random.normal(size=(280, numeric_count))
    y = random.normal(size=70)[levels].sum(axis=0) + np.sin(numbers).sum(axis=1)
    y += random.normal(0, 0.5, 280)
    if is_discrete:
        numbers = numbers.round()
        y = y.round()
    predictions = []
    for seed in range(3):
        X = create_frame(numbers, levels, seed).iloc[:, ::-1]
        rows = np.random.default_rng(seed).permutation(280)
        predictions.append(KRLS(max_dictionary=40).fit(X.iloc[rows], y[rows]).predict(X))
    assert rmse(predictions[0], y) < 0.8 * y.std()
    assert_close(predictions[1:], predictions[:1] * 2, 1e-9)


def test_levels_that_differ_only_by_their_neighbors_get_an_order_without_codes():
    """The rows form a path through the levels of two columns. Only one end has another target."""
    levels = np.c_[np.arange(12) // 2, np.arange(1, 13) // 2]
    y = 1.0 * (np.arange(12) == 0)
    inputs = []
    for seed in range(4):
        codes = np.random.default_rng(seed).random(7)
        calibrations = calibrate_rows(codes[levels], y, (0, 1))
        inputs.append(calibrations.X[calibrations.rows.rows])
    assert_close(inputs[1:], inputs[:1] * 3, 0)


def test_equal_rows_are_merged_and_rows_of_different_levels_are_not():
    X = np.array([[7.0], [3], [7], [5], [7], [3]])
    calibrations = calibrate_rows(X, np.zeros(6), (0,))
    weights = dict(zip(X[calibrations.rows.rows, 0], calibrations.weights, strict=True))
    assert weights == {7: 3, 3: 2, 5: 1}


@pytest.mark.parametrize(
    ("function", "numeric_count", "level_count", "train_count", "max_rmse"),
    [
        (lambda x: 2 * np.sin(2 * x[0]), 1, 40, 160, 0.14),
        (lambda x: 2 * np.sin(2 * x[0]), 1, 260, 1300, 0.125),
        (lambda x: x[0] * x[1], 5, 150, 600, 0.14),
        (lambda x: np.sin(2 * x).sum(axis=0), 3, 150, 600, 0.2),
    ],
    ids=["rare levels", "many levels", "interaction", "additive"],
)
def test_level_offsets_are_learned_beside_a_nonlinear_function(
    function, numeric_count, level_count, train_count, max_rmse
):
    random = np.random.default_rng(0)
    level = draw_balanced_levels(random, level_count, train_count)
    numbers = random.normal(size=(len(level), numeric_count))
    y = function(numbers.T) + random.normal(size=level_count)[level]
    y += random.normal(0, NOISE_STD, len(y))
    X = create_frame(numbers, [level])
    assert compute_test_rmse(X, y) < max_rmse
    assert compute_test_rmse(X.iloc[:, ::-1], y) < max_rmse


@pytest.mark.parametrize("is_nested", [False, True])
def test_two_columns_with_many_levels_are_learned_jointly(is_nested):
    random = np.random.default_rng(0)
    first = draw_balanced_levels(random, 200, 800)
    second = first // 2 if is_nested else draw_balanced_levels(random, 170, 800)
    numbers = random.normal(size=(len(first), 1))
    y = random.normal(size=200)[first] + random.normal(size=170)[second] + np.cos(2 * numbers[:, 0])
    y += random.normal(0, NOISE_STD, len(y))
    assert compute_test_rmse(create_frame(numbers, [first, second]), y) < 0.18


def test_a_level_with_one_row_gets_its_offset_if_other_levels_repeat():
    random = np.random.default_rng(0)
    level = np.r_[np.arange(200) % 50, 50:100, random.integers(50, 100, TEST_ROW_COUNT)]
    y = random.normal(size=100)[level] + random.normal(0, NOISE_STD, len(level))
    assert compute_test_rmse(create_frame(np.empty((len(y), 0)), [level]), y) < 0.3


def test_rows_of_small_weight_hardly_move_their_level():
    random = np.random.default_rng(0)
    level = draw_balanced_levels(random, 100, 400)
    y = random.normal(size=100)[level] + random.normal(0, NOISE_STD, len(level))
    y[:40] += random.normal(0, 3, 40)
    weights = np.where(np.arange(400) < 40, 1e-3, 1)
    assert compute_test_rmse(create_frame(np.empty((len(y), 0)), [level]), y, weights) < 0.15


@pytest.mark.parametrize("is_weighted", [False, True])
def test_a_binary_target_is_learned_although_most_rows_are_merged(is_weighted):
    random = np.random.default_rng(0)
    level = draw_balanced_levels(random, 300, 3000)
    y = 1.0 * (random.random(len(level)) < random.random(300)[level])
    weights = random.uniform(0.1, 1, 3000) if is_weighted else None
    X = create_frame(np.empty((len(y), 0)), [level])
    assert compute_test_rmse(X, y, weights) < 0.95 * y.std()


@pytest.mark.parametrize("table", ["one column", "nested columns", "duplicates", "binary"])
def test_noise_with_many_levels_scores_as_its_mean_does(table):
    random = np.random.default_rng(0)
    level = draw_balanced_levels(random, 200, 500)
    y = random.normal(size=len(level))
    if table == "binary":
        y = np.sign(y)
    if table == "duplicates":
        rows = np.r_[:200, : len(level)]
        level = level[rows]
        y = y[rows]
    levels = [level, level // 3 * 2 + level % 3 // 2] if table == "nested columns" else [level]
    X = create_frame(np.empty((len(y), 0)), levels)
    assert compute_test_rmse(X, y) < 1.03 * y[-TEST_ROW_COUNT:].std()
    search = SweepCV(KRLS(), {"width": [0.1, 1], "penalty": [0.1, 10]}, refit=False)
    assert search.fit(X[-1000:-TEST_ROW_COUNT], y[-1000:-TEST_ROW_COUNT]).best_score_ < 0.02


def test_a_training_row_input_does_not_follow_its_own_target():
    random = np.random.default_rng(0)
    level = np.arange(400) % 200
    X = np.c_[random.normal(size=400), level]
    noise = random.normal(size=400)
    y = random.normal(size=200)[level] + noise
    inputs = calibrate_rows(X, y, (1,)).X[:, 1]
    assert abs(np.corrcoef(inputs, noise)[0, 1]) < 0.15
    assert np.corrcoef(inputs, np.roll(noise, 200))[0, 1] > 0.6


@pytest.mark.parametrize("max_ridge_rows", [110, 20_000])
def test_a_segment_has_the_same_inputs_alone_and_in_a_batch(monkeypatch, max_ridge_rows):
    monkeypatch.setattr("gpu_krls.preprocessing.level_effects._MAX_RIDGE_ROWS", max_ridge_rows)
    random = np.random.default_rng(0)
    counts = [100, 105, 120, 125, 300]
    levels = random.integers(np.repeat([[40, 4], [3, 50], [45, 40], [60, 5], [90, 80]], counts, 0))
    X = np.c_[random.normal(size=len(levels)).round(1), levels]
    Y = random.normal(size=(90, 2))[levels].sum(axis=1) + np.sin(2 * X[:, :1])
    Y[:100] = Y[:100].round()
    X[:100, 0] = X[:100, 0] > 0
    row_lists = np.split(np.arange(len(X)), np.cumsum(counts)[:-1])
    batch = calibrate_rows(X, Y, (1, 2), row_lists)
    for segment, rows in enumerate(row_lists):
        alone = calibrate_rows(X[rows], Y[rows], (1, 2))
        inputs = batch.X[batch.rows.get_rows(segment), : alone.X.shape[1]]
        assert_close(inputs, alone.X[alone.rows.rows], 1e-7)
        assert_close(batch.encoding.take(np.array([segment])).values, alone.encoding.values, 1e-7)


def test_rows_beyond_the_regression_sample_count_for_their_levels(monkeypatch):
    monkeypatch.setattr("gpu_krls.preprocessing.level_effects._MAX_RIDGE_ROWS", 400)
    random = np.random.default_rng(0)
    level = draw_balanced_levels(random, 260, 1000)
    numbers = random.normal(size=(len(level), 1))
    y = np.sin(2 * numbers[:, 0]) + random.normal(size=260)[level]
    y += random.normal(0, NOISE_STD, len(y))
    assert compute_test_rmse(create_frame(numbers, [level]), y) < 0.14
