"""Ids that start idle, have few rows, are dropped, or span several columns."""

import copy
import json
import pickle

import numpy as np
import pandas as pd
import pytest

from gpu_krls import KRLS, DataWarning, SweepCV, load
from gpu_krls.data import ids
from tests.support import assert_close, rmse

FIXED = {"width": 1.0, "penalty": 0.01}


def create_rows(names, row_count, offset=0.0, seed=0):
    random = np.random.default_rng(seed)
    X = pd.DataFrame({"id": np.repeat(names, row_count)})
    X["x"] = random.normal(size=len(X))
    return X, np.sin(2 * X["x"].to_numpy()) + offset + random.normal(0, 0.1, len(X))


def test_a_dropped_id_frees_its_memory_and_starts_anew(device, tmp_path):
    X, y = create_rows(["a", "b", "c"], 80)
    model = KRLS(id_col="id", device=device, **FIXED).fit(X, y)
    is_kept = X["id"] == "b"
    expected = model.predict(X[is_kept])
    size = len(pickle.dumps(model))
    assert model.drop_ids(["a", "c"]) is model
    assert model.ids_ == ["b"]
    assert len(model.specs_) == 2
    assert len(pickle.dumps(model)) < 0.7 * size
    assert_close(model.predict(X[is_kept]), expected, 0)
    with pytest.warns(DataWarning, match="has not met 'a'"):
        model.predict(X[:1])
    model.save(tmp_path / "model")
    model = load(tmp_path / "model", device)
    new_X, new_y = create_rows(["a"], 40, offset=5, seed=1)
    model.partial_fit(new_X, new_y)
    alone = KRLS(**FIXED).fit(new_X[["x"]], new_y)
    assert_close(model.predict(new_X), alone.predict(new_X[["x"]]), 1e-4)
    assert model.ids_ == ["b", "a"]


def test_dropping_an_unknown_id_drops_nothing_and_dropping_all_leaves_the_pooled_model():
    X, y = create_rows(["a", "b"], 40)
    model = KRLS(id_col="id", **FIXED).fit(X, y)
    with pytest.raises(ValueError, match="no id 'z'"):
        model.drop_ids(["a", "z"])
    with pytest.raises(TypeError, match="list of ids"):
        model.drop_ids("a")
    assert model.ids_ == ["a", "b"]
    with pytest.warns(DataWarning, match="has not met"):
        assert rmse(model.drop_ids(["a", "b"]).predict(X), y) < 0.2
    assert rmse(model.partial_fit(X, y + 3).predict(X), y + 3) < 0.2
    with pytest.raises(ValueError, match="without id_col"):
        KRLS(**FIXED).fit(X[["x"]], y).drop_ids(["a"])


def test_a_selection_shares_nothing_with_its_source():
    X, y = create_rows(["a", "b", "c"], 60)
    model = KRLS(id_col="id").fit(X, np.c_[y, -y])
    expected = model.predict(X)
    selected = model.select_ids(["c", "a"])
    assert (selected.ids_, model.ids_) == (["c", "a"], ["a", "b", "c"])
    is_kept = X["id"] != "b"
    assert_close(selected.predict(X[is_kept]), expected[is_kept], 0)
    selected.partial_fit(X[:5], np.ones((5, 2)))
    assert_close(model.predict(X), expected, 0)


def test_state_takes_an_id_also_where_that_is_a_number():
    X, y = create_rows([7, 1], 30)
    model = KRLS(id_col="id", **FIXED).fit(X[:50], y[:50])
    assert [model.state(id=name).samples_seen for name in (7, 1)] == [30, 20]
    assert model.state("1").samples_seen == model.state(2).samples_seen == 20
    with pytest.raises(ValueError, match="no id 3"):
        model.state(id=3)
    model = KRLS(id_col="id").fit(X, np.c_[y, np.where(np.arange(60) < 5, np.nan, y)])
    assert [model.state(id=7, output=output).samples_seen for output in (0, 1)] == [30, 25]


def test_several_columns_make_an_id(tmp_path, run):
    X, y = create_rows(["n1", "n2", "s1"], 40)
    y = y + 10 * pd.factorize(X["id"])[0]
    split = X.assign(region=X["id"].str[0], shop=X["id"].str[1].astype(int))
    split = split[["shop", "x", "region"]]
    expected = KRLS(id_col="id", **FIXED).fit(X, y).predict(X)
    model = KRLS(id_col=["region", "shop"], **FIXED).fit(split, y)
    assert model.ids_ == [("n", 1), ("n", 2), ("s", 1)]
    model.save(tmp_path / "python.krls")
    model = load(tmp_path / "python.krls")
    assert_close(model.predict(split), expected, 1e-12)
    assert_close(model.predict({"shop": 1, "x": X["x"][80], "region": "s"}), expected[80:81], 1e-9)
    with pytest.warns(DataWarning, match=r"has not met \('s', 2\)"):
        model.predict({"shop": 2, "x": 0.0, "region": "s"})
    assert copy.deepcopy(model).drop_ids([("n", 2)]).ids_ == [("n", 1), ("s", 1)]
    search = SweepCV(model, {"width": [1, 9]}, per_series=True).fit(split, y)
    assert search.series_params_["s", 1] == {"width": 1}
    search.best_estimator_.save(tmp_path / "swept.krls")
    assert_close(load(tmp_path / "swept.krls").predict(split), expected, 1e-9)

    split.assign(y=y).to_csv("shops.csv", index=False)
    run("sweep shops.csv --target y --features x --id region,shop --save command.krls")
    run("update command.krls shops.csv --id shop,region")
    assert len(load("command.krls").ids_) == 3
    options = "--id region,shop --width 1,9 --per-series --json"
    output = run(f"sweep shops.csv --target y --features x {options}").out
    assert json.loads(output)["series_params"]['["s", "1"]']["width"] == 1
    for name in "python", "command":
        run(f"predict {name}.krls shops.csv --output out.csv")
        assert rmse(pd.read_csv("out.csv")["prediction"].to_numpy(), y) < 0.15


@pytest.mark.parametrize("row_count", [2, 3, 5, 8])
def test_an_id_with_few_rows_is_no_worse_than_its_mean_and_its_bounds_hold(row_count):
    random = np.random.default_rng(row_count)
    levels = random.uniform(0, 6, 230)

    def create(id_indices):
        X = pd.DataFrame(random.normal(size=(len(id_indices), 2)), columns=["a", "b"])
        y = levels[id_indices] + np.sin(X["a"]) + 0.5 * X["b"] + random.normal(0, 0.2, len(X))
        return X.assign(id=id_indices), y

    X, y = create(np.r_[np.arange(200).repeat(row_count), np.arange(200, 230).repeat(40)])
    new_X, new_y = create(np.arange(200).repeat(10))
    mean, std = KRLS(id_col="id").fit(X, y).predict(new_X, return_std=True)
    assert rmse(mean, new_y) < 0.9 * rmse(y.groupby(X["id"]).mean()[new_X["id"]].to_numpy(), new_y)
    assert 0.82 < np.mean(np.abs(mean - new_y) < 1.645 * std) < 0.97


def test_an_id_that_starts_idle_learns_its_later_range():
    random = np.random.default_rng(0)
    x = np.r_[random.normal(0, 0.01, 2100), random.uniform(0, 10, 900)]
    X = pd.DataFrame({"id": "pump", "x": x})
    y = 5 * np.sin(x) + random.normal(0, 0.3, len(x))
    model = KRLS(id_col="id").fit(X[:2100], y[:2100])
    with pytest.warns(DataWarning, match="'pump' have gone beyond"):
        model.partial_fit(X[2100:2200], y[2100:2200])
    for start in range(2200, 2800, 100):
        model.partial_fit(X[start : start + 100], y[start : start + 100])
    assert rmse(model.predict(X[2800:]), y[2800:]) < 0.35


def test_a_long_stream_of_single_rows_keeps_its_size():
    X, y = create_rows(["a"], 2900)
    model = KRLS(id_col="id", **FIXED).fit(X[:2500], y[:2500])
    size = len(pickle.dumps(model))
    for row in range(2500, 2900):
        model.partial_fit(X[row : row + 1], y[row : row + 1])
    assert len(pickle.dumps(model)) < 1.05 * size


def test_too_many_ids_are_refused_with_the_limit(monkeypatch):
    monkeypatch.setattr(ids, "MAX_IDS", 5)
    model = KRLS(id_col="id", **FIXED).fit(*create_rows(np.arange(5), 3))
    with pytest.raises(ValueError, match="there are 6 ids, and the limit is 5"):
        model.partial_fit(*create_rows([9], 3))
    assert model.ids_ == [0, 1, 2, 3, 4]


@pytest.mark.filterwarnings("ignore::gpu_krls.OutlierWarning")
def test_a_far_input_does_not_tilt_a_model_whose_narrow_kernel_interpolates():
    random = np.random.default_rng(0)
    X = pd.DataFrame({"id": "a", "x": random.normal(size=400), "z": random.normal(size=400)})
    y = 10 * X["z"] + X["x"] + random.normal(0, 0.3, 400)
    X.loc[0, "z"] = -999
    params = {"kernel": "gaussian", "width": 0.002, "linear": 0.003, "penalty": 0.01}
    model = KRLS(id_col="id", max_dictionary=299, **params).fit(X[:300], y[:300])
    assert rmse(model.predict(X[300:]), y[300:]) < 0.5


@pytest.mark.parametrize("scale", [0.01, 0.1, 10])
@pytest.mark.parametrize("row_count", [2, 5, 8])
def test_a_small_id_of_another_scale_is_no_worse_than_its_mean(scale, row_count):
    X, y = create_rows(np.arange(12), 40, offset=5)
    own_X, own_y = create_rows([99], 100 + row_count, offset=5, seed=1)
    own_y *= scale
    model = KRLS(id_col="id").fit(pd.concat([X, own_X[100:]]), np.r_[y, own_y[100:]])
    mean_error = rmse(np.full(100, own_y[100:].mean()), own_y[:100])
    assert rmse(model.predict(own_X[:100]), own_y[:100]) < 1.05 * mean_error


@pytest.mark.filterwarnings("ignore::gpu_krls.OutlierWarning")
def test_a_new_id_of_another_level_does_not_spoil_small_ids():
    X, y = create_rows(np.arange(12).repeat([40] * 10 + [5, 1]), 1)
    model = KRLS(id_col="id").fit(X, y)
    model.partial_fit(*create_rows([50], 60, offset=500, seed=1))
    for name in 10, 11:
        new_X, new_y = create_rows([name], 200, seed=2)
        mean_error = rmse(np.full(200, y[X["id"] == name].mean()), new_y)
        assert rmse(model.predict(new_X), new_y) < 1.05 * mean_error


def test_a_sweep_of_ids_ignores_target_units_tiny_ids_and_folds_without_weight():
    X, y = create_rows(np.arange(4).repeat([60, 60, 60, 3]), 1)
    Y = np.c_[y, np.cos(5 * X["x"])]
    weights = np.r_[np.zeros(12), np.ones(171)]
    search = SweepCV(KRLS(id_col="id"), {"width": [0.3, 3], "penalty": [0.01, 10]}, refit=False)
    expected = search.fit(X[:180], Y[:180], sample_weight=weights[:180]).cv_results_
    with pytest.warns(DataWarning, match="too few rows to be scored: 3"):
        results = search.fit(X, Y * [1, 1000], sample_weight=weights).cv_results_
    for name in "mean_test_score", "rmse", "rmse_by_output":
        assert_close(results[name], expected[name], 1e-6)


def test_an_array_serves_a_model_whose_id_column_has_a_name():
    X, y = create_rows([3, 4], 30)
    model = KRLS(id_col="id", **FIXED).fit(X, y)
    with pytest.warns(UserWarning, match="does not have valid feature names"):
        assert_close(model.predict(X.to_numpy()), model.predict(X), 0)
