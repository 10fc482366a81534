"""Fits, ids, targets and a sweep's folds are segments of one batched pipeline."""

import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from sklearn.model_selection import KFold, PredefinedSplit

from gpu_krls import KRLS, SweepCV
from gpu_krls.preprocessing.segments import Segments, concatenate_each
from gpu_krls.training.runner import Runner
from tests.support import assert_close

pytestmark = pytest.mark.filterwarnings(
    "ignore::gpu_krls.DataWarning", "ignore::gpu_krls.OutlierWarning"
)

SETTINGS = [
    {},
    {"kernel": "gaussian"},
    {"width": 1.5, "penalty": 0.05},
    {"width": 1.5, "penalty": 0.05, "calibration": 30},
    {"max_dictionary": 20},
    {"threshold": 1e-2},
]
DEFECTS = [
    "far input",
    "far target",
    "missing",
    "levels",
    "many levels",
    "duplicates",
    "heavy tail",
]


def create_table(seed, defects, id_count=3, rows_per_id=60):
    random = np.random.default_rng(seed)
    count = id_count * rows_per_id
    X = pd.DataFrame(random.normal(size=(count, 3)), columns=["a", "b", "c"])
    X["id"] = random.permutation(np.arange(count) % id_count)
    y = np.sin(2 * X["a"]) + (1 + X["id"]) * X["b"] + random.normal(0, 0.1, count)
    if "heavy tail" in defects:
        X["c"] = np.exp(2 * X["c"])
    if "far input" in defects:
        X.loc[random.choice(count, 2), "b"] = -9999
    if "far target" in defects:
        y[random.integers(count)] = 1e5
    if "missing" in defects:
        X.loc[random.choice(count, 20), "a"] = np.nan
    if "levels" in defects:
        X["colour"] = random.choice(["red", "green", "blue"], count, p=[0.6, 0.38, 0.02])
    if "many levels" in defects:
        X["town"] = [f"town {index}" for index in random.integers(0, 50, count)]
    rows = np.arange(count)
    if "duplicates" in defects:
        rows[-20:] = rows[:20]
    return X.iloc[rows].reset_index(drop=True), y.to_numpy()[rows]


@settings(max_examples=40)
@given(
    seed=st.integers(0, 1000),
    defects=st.sets(st.sampled_from(DEFECTS)),
    params=st.sampled_from(SETTINGS),
    has_ids=st.booleans(),
    has_weights=st.booleans(),
    output_count=st.sampled_from([1, 2]),
)
def test_a_fold_and_a_fit_on_its_rows_give_the_same_model(
    seed, defects, params, has_ids, has_weights, output_count
):
    X, y = create_table(seed, defects)
    Y = np.c_[y, X["c"].clip(upper=3) + np.cos(y)] if output_count == 2 else y
    weights = np.random.default_rng(seed).uniform(0.5, 2, len(X)) if has_weights else None
    model = KRLS(id_col="id" if has_ids else None, precision="double", **params)
    is_test = np.arange(len(X)) % 4 == 0
    cv = PredefinedSplit(np.where(is_test, 0, -1))
    search = SweepCV(model, {"degree": [3]}, cv=cv, refit=False).fit(X, Y, sample_weight=weights)
    model.fit(X[~is_test], Y[~is_test], None if weights is None else weights[~is_test])
    expected = model.predict(X[is_test])
    np.testing.assert_allclose(search.out_of_fold()[is_test], expected, rtol=1e-5, atol=1e-5)


@settings(max_examples=25)
@given(
    seed=st.integers(0, 1000),
    defects=st.sets(st.sampled_from(DEFECTS)),
    params=st.sampled_from([SETTINGS[2], SETTINGS[3], SETTINGS[5]]),
)
def test_an_id_has_the_model_that_its_rows_give_alone(seed, defects, params):
    X, y = create_table(seed, defects)
    y_pred = KRLS(id_col="id", precision="double", **params).fit(X, y).predict(X)
    for _, rows in X.groupby("id"):
        rows = rows.drop(columns="id")
        expected = KRLS(precision="double", **params).fit(rows, y[rows.index]).predict(rows)
        np.testing.assert_allclose(y_pred[rows.index], expected, rtol=1e-5, atol=1e-5)


@pytest.fixture
def batch_sizes(monkeypatch):
    sizes = []
    run = Runner.run

    def record_batch(runner, jobs, *args):
        sizes.append(len(jobs.specs))
        return run(runner, jobs, *args)

    monkeypatch.setattr(Runner, "run", record_batch)
    return sizes


@pytest.mark.parametrize("axis", ["ids", "targets", "candidates"])
def test_further_models_make_larger_batches_and_not_more(batch_sizes, axis):
    def count_batches(factor):
        batch_sizes.clear()
        X, y = create_table(0, (), 20 * (factor if axis == "ids" else 1), 30)
        model = KRLS(id_col="id")
        if axis == "candidates":
            SweepCV(model, {"degree": range(1, 1 + factor)}, cv=2, refit=False).fit(X, y)
        else:
            model.fit(X, np.tile(y[:, None], factor if axis == "targets" else 1))
        return len(batch_sizes), sum(batch_sizes)

    (few_batches, few_models), (batches, models) = count_batches(1), count_batches(6)
    assert models > 3 * few_models
    # The tuner stops when its slowest model does.
    assert batches <= (1.25 if axis == "ids" else 1) * few_batches


def test_a_sweep_of_ids_in_waves_has_the_scores_of_one_batch(monkeypatch, batch_sizes):
    X, y = create_table(0, ["levels", "far input"], 6, 40)
    grid = {"width": [1, 2], "penalty": [0.01, 0.1]}
    search = SweepCV(KRLS(id_col="id"), grid, cv=KFold(3), scoring="neg_median_absolute_error")
    expected = search.fit(X, y).cv_results_["mean_test_score"], search.out_of_fold()
    monkeypatch.setattr("gpu_krls.selection.table_problem.BYTES_PER_BATCH", 1)
    assert_close(search.fit(X, y).cv_results_["mean_test_score"], expected[0], 1e-12)
    assert_close(search.out_of_fold(), expected[1], 1e-12)


@given(st.lists(st.lists(st.integers(0, 50), max_size=40), min_size=1, max_size=8))
def test_segments_behave_as_lists(lists):
    segments = Segments.from_lists([np.array(rows, np.int64) for rows in lists])

    def to_lists(result):
        return [result.get_rows(index).tolist() for index in range(len(result))]

    assert to_lists(segments.take(np.arange(len(lists))[::-1])) == lists[::-1]
    assert to_lists(segments.truncate(3)) == [rows[:3] for rows in lists]
    is_even = segments.rows % 2 == 0
    assert to_lists(segments.select(is_even)) == [[r for r in rows if r % 2 == 0] for rows in lists]
    assert segments.reduce(np.add, segments.rows).tolist() == [*map(sum, lists)]
    joined = concatenate_each(segments, segments.truncate(1))[0]
    assert to_lists(joined) == [rows + rows[:1] for rows in lists]
    from_blocks = [[] for _ in lists]
    for block in segments.iterate_blocks(50):
        for index, positions, is_valid in zip(block.indices, *block[2:], strict=True):
            from_blocks[index] += segments.rows[positions[is_valid]].tolist()
    assert from_blocks == lists
