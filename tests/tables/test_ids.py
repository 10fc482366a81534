"""A model for each id of a long frame."""

import copy
import io
import pickle

import numpy as np
import pandas as pd
import pytest
from sklearn.model_selection import GridSearchCV, KFold

from bench.many import machines
from gpu_krls import KRLS, DataWarning, ModelFailedError, OutlierWarning, SweepCV, load, report
from tests.emulator import emulated_gpu
from tests.support import assert_close, rmse

X, y, NEW, TRUTH = machines(12, 2, False, 150)
FIXED = {"width": 1.5, "penalty": 0.01}
GRID = {"width": [0.7, 3], "penalty": [1e-3, 0.3]}


def alone(model, name, X=X, y=y):
    return model.fit(X[X["id"] == name].drop(columns="id"), y[X["id"] == name])


@pytest.mark.parametrize("settings", [FIXED, {"threshold": 1e-3}, {"method": "tracker"}])
def test_each_id_has_the_model_that_it_would_have_alone(device, settings):
    order = np.random.default_rng(0).permutation(len(X))
    rows, targets = X.iloc[order], y.iloc[order]
    found = KRLS(id_col="id", device=device, **settings).fit(rows, targets).predict(NEW[::-7])
    for name in "m0", "m5", "m11":
        own = NEW[::-7]["id"] == name
        expected = alone(KRLS(**settings), name, rows, targets).predict(NEW[::-7][own].iloc[:, :2])
        assert_close(found[own], expected, 1e-4)


def test_tuned_ids_are_as_good_as_alone_and_their_units_decide_nothing():
    model = KRLS(id_col="id").fit(X, y)
    each = [
        alone(KRLS(), name).predict(own.iloc[:, :2]) for name, own in NEW.groupby("id", sort=False)
    ]
    assert rmse(model.predict(NEW), TRUTH) < 1.05 * rmse(np.concatenate(each), TRUTH)
    assert_close(KRLS(**model.settings_).fit(X, y).predict(NEW), model.predict(NEW), 1e-6)
    unit, new_unit = (np.where(one["id"] == "m3", 1024, 1) for one in (X, NEW))
    scaled = KRLS(id_col="id").fit(X.assign(x0=X["x0"] * unit), y / unit)
    found = scaled.predict(NEW.assign(x0=NEW["x0"] * new_unit)) * new_unit
    assert_close(found, model.predict(NEW), 1e-6)


def test_small_ids_gain_from_what_all_have_learned():
    random, ids = np.random.default_rng(0), np.arange(3200) % 100
    rows = pd.DataFrame(random.normal(size=(3200, 8)))
    truth = random.normal(size=100)[ids] * np.sin(2 * rows[0] + random.normal(size=100)[ids])
    rows[8] = ids
    targets = truth + random.normal(0, 0.05, 3200)
    found = (
        KRLS(id_col=8).fit(rows[:1200].to_numpy(), targets[:1200]).predict(rows[1200:].to_numpy())
    )
    errors = [
        KRLS()
        .fit(rows.iloc[n:1200:100, :8], targets[n:1200:100])
        .predict(rows.iloc[1200 + n :: 100, :8])
        - truth[1200 + n :: 100]
        for n in range(100)
    ]
    assert rmse(found, truth[1200:]) < 0.7 * rmse(np.concatenate(errors), 0)


def test_a_stream_adds_ids_retunes_them_and_survives_a_save(tmp_path):
    order = np.argsort(np.random.default_rng(0).random(len(X)) + (X["id"] > "m5"), kind="stable")
    model, straight = KRLS(id_col="id"), KRLS(id_col="id")
    for rows in np.split(order, [1, 2, *range(5, len(X), 60)]):
        model.partial_fit(X.iloc[rows], y.iloc[rows]).save(tmp_path / "model")
        model = pickle.loads(pickle.dumps(load(tmp_path / "model")))
        straight.partial_fit(X.iloc[rows], y.iloc[rows])
    assert_close(model.predict(NEW), straight.predict(NEW), 1e-9)
    assert (model.samples_seen_, model.ids_) == (len(X), X["id"].iloc[order].unique().tolist())
    assert sum(model.state(n + 1).samples_seen for n in range(12)) == len(X)
    at_once = KRLS(id_col="id").fit(X, y)
    assert rmse(model.predict(NEW), TRUTH) < 1.3 * rmse(at_once.predict(NEW), TRUTH)
    assert model.count_seen(X.iloc[order[-50:]], y.iloc[order[-50:]]) == 50
    assert model.count_seen(X.iloc[order[-50:]].assign(id="new"), y.iloc[order[-50:]]) == 0


def test_a_settled_id_goes_on_as_it_would_alone_and_a_copy_stays():
    settings = {"threshold": 1e-3, "calibration": 10}
    early = (X.groupby("id").cumcount() < 12).to_numpy()
    model = KRLS(id_col="id", **settings).fit(X[early], y[early])
    before, earlier = model.predict(NEW), copy.copy(model)
    found = model.partial_fit(X[~early], y[~early]).predict(NEW[:50])
    assert_close(found, alone(KRLS(**settings), "m0").predict(NEW.iloc[:50, :2]), 1e-5)
    assert_close(earlier.predict(NEW), before, 0)


def test_the_pooled_model_answers_for_a_stranger_and_gives_a_tiny_id_its_shape():
    shared = X["x0"] ** 2 + X["id"].str[1:].astype(int) % 2
    model = KRLS(id_col="id").fit(X, shared).partial_fit(NEW[:1].assign(id="tiny"), [7.0])
    with pytest.warns(DataWarning, match="has not met 'other', so its pooled model answers"):
        mean = model.predict(NEW[:50].assign(id="other"))
    assert rmse(mean, NEW["x0"][:50] ** 2 + shared.mean() - (X["x0"] ** 2).mean()) < 0.3
    with pytest.warns(DataWarning, match="Some rows have no id"):
        assert_close(model.predict(NEW[:50].assign(id=None)), mean, 0)
    expected = 7 + NEW["x0"][:50] ** 2 - NEW["x0"].iloc[0] ** 2
    y_pred = model.predict(NEW[:50].assign(id="tiny"))
    assert rmse(y_pred, expected) < 0.2 * rmse(np.full(50, 7), expected)
    assert "other" not in model.ids_


def test_a_wild_target_is_judged_within_its_id():
    largest = X["id"].value_counts().index[0]
    rows, targets = np.flatnonzero(X["id"] == largest), y * np.where(X["id"] == "m1", 1e6, 1)
    targets.iloc[rows[3]] = 999
    with pytest.warns(OutlierWarning):
        model = KRLS(id_col="id", **FIXED).fit(X, targets)
    with pytest.warns(OutlierWarning):
        model.partial_fit(X.iloc[rows[:2]], [y.iloc[rows[0]], -999])
    assert model.outliers_.tolist() == [rows[3], len(X) + 1]
    assert rmse(model.predict(X.iloc[rows]), y.iloc[rows]) < 0.6
    model.partial_fit(X.iloc[rows[:3]], [500, 501, 502])
    # Further far targets are data, as they are to a model of this id alone.
    own_rows = np.r_[rows, rows[:2], rows[:3]]
    own_targets = np.r_[targets.iloc[rows], y.iloc[rows[0]], -999, 500, 501, 502]
    own = KRLS(**FIXED).fit(X.iloc[own_rows].drop(columns="id"), own_targets)
    assert model.outliers_.tolist() == own.outliers_.tolist() == []
    assert_close(model.predict(X.iloc[rows]), own.predict(X.iloc[rows].drop(columns="id")), 1e-6)


def test_ids_are_told_apart_exactly_but_a_number_matches_its_text():
    names = np.array(["a", "A", "007", "7.5"]).repeat(3)
    rows = pd.DataFrame({"id": names, "x": np.arange(12) % 3})
    model = KRLS(id_col="id").fit(rows, np.arange(12) // 3)
    assert_close(model.predict(rows), np.arange(12) // 3, 1e-9)
    assert_close(model.predict(pd.DataFrame({"id": [7.0], "x": 1})), [2], 1e-9)


def test_what_is_wrong_with_ids_is_named():
    with pytest.raises(ValueError, match="id_col is 'shop', so X needs one such column"):
        KRLS(id_col="shop").fit(X, y)
    with pytest.raises(ValueError, match="row 4, counted from 0, has no id"):
        KRLS(id_col="id").fit(X.assign(id=X["id"].mask(np.arange(len(X)) == 4)), y)
    with pytest.raises(ValueError, match="settings of id 'm1' cannot have 'device'"):
        KRLS(id_col="id", series_settings={"m1": {"device": "cpu"}}).fit(X, y)
    breaks = {"m1": {"kernel": "polynomial", "width": 1e-60, "threshold": 1e-9}}
    with pytest.raises(ModelFailedError, match="the model of 'm1' broke down"):
        KRLS(id_col="id", threshold=0.1, series_settings=breaks).fit(X, y)
    with pytest.raises(ValueError, match="holds 13 models"):
        KRLS(id_col="id", **FIXED).fit(X, y).state()


def test_a_sweep_scores_and_chooses_for_each_id_as_a_search_of_it_alone(device):
    rows = pd.concat([X, NEW[:2].assign(id="tiny")])
    sweep = SweepCV(KRLS(id_col="id", device=device), GRID, cv=3, per_series=True)
    with pytest.warns(DataWarning, match="too few rows to be scored: 'tiny'"):
        sweep.fit(rows, np.r_[y, 0, 1])
    assert sweep.series_params_["tiny"] == sweep.best_params_
    assert len({str(one) for one in sweep.series_params_.values()}) > 1
    held_out = sweep.out_of_fold()
    for name in "m2", "m7", "m8":
        search = alone(GridSearchCV(KRLS(), GRID, cv=3, scoring="neg_mean_squared_error"), name)
        assert sweep.series_params_[name] == search.best_params_
        own, is_own = NEW[NEW["id"] == name], (X["id"] == name).to_numpy()
        assert_close(sweep.predict(own), search.predict(own.iloc[:, :2]), 1e-4)
        errors = (held_out[:-2][is_own] - y[is_own].to_numpy()) ** 2
        folds = [errors[test].mean() for _, test in KFold(3).split(errors)]
        assert_close(np.mean(folds), -search.best_score_, 1e-4)
    assert np.isnan(held_out[-2:]).all()
    assert sweep.verify().agrees


def test_ids_with_several_targets_and_gaps(tmp_path):
    Y = np.c_[y, 1000 * X["x1"] ** 2]
    Y[::3, 0] = Y[(X["id"] == "m4").to_numpy(), 1] = np.nan
    model = KRLS(id_col="id").fit(X, Y)
    with pytest.warns(DataWarning, match="'m4', or not with every target"):
        found = model.predict(NEW)
    errors = found[:, 1] / 1000 - NEW["x1"] ** 2
    assert errors.abs().groupby(NEW["id"]).median().max() < 0.05
    expected = KRLS(id_col="id").fit(X[~np.isnan(Y[:, 0])], y[~np.isnan(Y[:, 0])]).predict(NEW)
    assert_close(found[:, 0], expected, 1e-6)
    sweep = SweepCV(KRLS(id_col="id"), GRID, per_series=True, per_target=True).fit(X, Y)
    assert sweep.target_params_[1]["series_settings"]["m0"]["penalty"] == 1e-3
    sweep.best_estimator_.save(tmp_path / "model")
    assert_close(load(tmp_path / "model").predict(NEW[:99]), sweep.predict(NEW[:99]), 1e-9)
    report.write_report(sweep, tmp_path / "page.html")
    assert "The spread over ids or targets" in (tmp_path / "page.html").read_text()


def test_a_gpu_tunes_as_the_cpu_does_in_launches_that_do_not_grow_with_the_ids():
    rows, targets, new, _ = machines(2, 2, True, 25)
    counts, expected = [], KRLS(id_col="id", device="cpu").fit(rows, targets).predict(new)
    for copies in 1, 4:
        many = pd.concat(rows.assign(id=rows["id"] + "'" * n) for n in range(copies))
        with emulated_gpu() as cupy:
            model = KRLS(id_col="id", device="cuda").fit(many, np.tile(targets, copies))
            found = model.predict(new)
        counts.append(cupy.launches.total())
        if copies == 1:
            assert_close(found, expected, 1e-3)
    assert counts[1] < 1.5 * counts[0]


@pytest.mark.parametrize("options", ["", "--width 1,2 --penalty 0.01,0.1 --per-series"])
def test_the_command_sweeps_updates_and_predicts_by_id(run, options):
    frame = X.assign(id=X["id"].str[1:].astype(int), y=y)
    frame[frame["id"] < 11].to_csv("a.csv", index=False)
    frame[frame["id"] == 11].rename(columns={"id": "unit"}).to_csv("b.csv", index=False)
    NEW.assign(id=NEW["id"].str[1:]).to_csv("new.csv", index=False)
    line = f"sweep a.csv --id id --features all --save model --report page.html {options}"
    assert "11 ids" in run(line).out
    assert "has not met '11'" in run("predict model new.csv").err
    assert f"learned {(frame['id'] == 11).sum()} new" in run("update model b.csv --id unit").err
    assert "learned 0 new" in run("update model b.csv --id unit").err
    found = pd.read_csv(io.StringIO(run("predict model new.csv --id id --level 0.9").out))
    assert rmse(found["prediction"], TRUTH) < 0.45
    assert_close(load("model").predict(pd.read_csv("new.csv")), found["prediction"], 1e-9)


def test_a_model_from_python_takes_files_by_id(run):
    (model := KRLS(id_col="id", **FIXED).fit(X[["x0", "id", "x1"]], y)).save("model")
    NEW.assign(y=TRUTH).to_csv("new.csv", index=False)
    found = pd.read_csv(io.StringIO(run("predict model new.csv").out))
    assert_close(found["prediction"], model.predict(NEW[["x0", "id", "x1"]]), 1e-9)
    assert "learned 600 new" in run("update model new.csv --target y").err


def test_a_new_id_joins_after_the_others_have_settled():
    is_late = (X["id"] == "m3").to_numpy()
    model = KRLS(id_col="id", calibration=60).fit(X[~is_late], y[~is_late])
    own = NEW["id"] == "m3"
    found = model.partial_fit(X[is_late], y[is_late]).predict(NEW[own])
    assert rmse(found, TRUTH[own]) < 0.6 * TRUTH[own].std()


def test_the_level_of_an_id_with_gaps_changes_no_score():
    def scores(level):
        Y = np.c_[y, y] + level * (X[["id"]] == "m0").to_numpy()
        Y[::3, 1] = np.nan
        return SweepCV(KRLS(id_col="id"), GRID).fit(X, Y).cv_results_["rmse"]

    assert_close(scores(1000), scores(0), 1e-6)


def test_an_id_that_lacks_a_target_and_settings_for_no_id_are_named():
    Y = np.c_[y, y.where(X["id"] != "m2")]
    with pytest.warns(DataWarning, match="series_settings names 'seven'"):
        model = KRLS(id_col="id", series_settings={"seven": {}}, **FIXED).fit(X, Y)
    with pytest.warns(DataWarning, match="has not met 'm2', or not with every target"):
        model.predict(NEW)


def test_a_new_id_is_refused_only_if_it_differs_in_case_or_spacing_alone():
    rows = X[:40].assign(id=["7", "008", "Shop 1", "Peña"] * 10)
    model = KRLS(id_col="id", **FIXED).fit(rows, y[:40])
    known = model.ids_
    assert model.partial_fit(rows[:2].assign(id=["7.0", "008"]), y[:2]).ids_ == known
    for name in "shop 1", "Shop1", "SHOP  1":
        with pytest.raises(ValueError, match=f"no id '{name}', but has 'Shop 1'"):
            model.partial_fit(rows[:1].assign(id=name), y[:1])
    for name in "8", "Shop 01", "Pena", "Shop_1":
        assert model.partial_fit(rows[:1].assign(id=name), y[:1]).ids_[-1] == name
    model.partial_fit(rows[:2].assign(id=["Shop 1", "shop 1"]), y[:2])
    assert model.ids_[-1] == "shop 1"
