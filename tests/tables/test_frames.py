"""Frames with text, dates and gaps, in KRLS, in a sweep and between Python and the command."""

import io
import warnings
from functools import partial

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
from sklearn.model_selection import GridSearchCV

from gpu_krls import KRLS, DataWarning, SweepCV, load
from tests.support import assert_close, rmse, shared_file


def sales(n, n_towns=40):
    """The noise is 0.2."""
    random = np.random.default_rng(0)
    town, effects = random.integers(n_towns, size=n), random.normal(size=n_towns)
    day, power = np.sort(random.integers(700, size=n)), random.uniform(50, 250, n).round(1)
    wood, is_new, size = random.integers(3, size=n), random.random(n) < 0.5, random.normal(size=n)
    size[random.random(n) < 0.3] = np.nan
    y = effects[town] + day / 100 + power / 50 + wood**2 + is_new + np.nan_to_num(size, nan=2)
    columns = {
        "town": [f"town {number}" for number in town],
        "day": pd.Timestamp("2021-01-01") + pd.to_timedelta(day, "D"),
        "power": [f"{value} kW" for value in power],
        "wood": np.array(["oak", None, "Red Pine"])[wood],
        "is_new": is_new,
        "size": size.round(3),
    }
    return pd.DataFrame(columns), y + random.normal(0, 0.2, n)


def as_polars(frame):
    return pytest.importorskip("polars").from_pandas(frame)


@pytest.mark.filterwarnings("error::gpu_krls.DataWarning")
@pytest.mark.parametrize(
    "form",
    [
        as_polars,
        lambda frame: pa.table(frame.reset_index(drop=True)),
        lambda frame: frame.convert_dtypes(),
        lambda frame: frame.astype({"town": "category", "wood": "category"}),
        lambda frame: frame.assign(
            day=frame["day"].dt.strftime("%d.%m.%Y"), town=frame["town"].str.upper()
        ),
        lambda frame: frame.assign(day=frame["day"].dt.date).set_axis(frame["power"]),
    ],
)
def test_every_form_of_a_frame_gives_one_model_whose_trend_goes_on(form):
    X, y = sales(700)
    expected = KRLS().fit(X[:600], y[:600]).predict(X[600:])
    assert rmse(expected, y[600:]) < 0.3
    model = KRLS().fit(form(X[:600]), y[:600])
    assert_close(model.predict(form(X[600:])), expected, 1e-9)
    assert_close(model.predict(form(X[699:])), expected[-1:], 1e-9)
    assert len(model.settings_["width"]) == model.n_features_in_ == 6


def test_a_stream_of_frames_meets_new_levels_and_gaps_and_survives_a_save(tmp_path):
    X, y = sales(1000, 8)
    order = np.r_[np.argsort(X["town"][:900].to_numpy(), kind="stable"), 900:1000]
    X, y, model = X.iloc[order], y[order], KRLS()
    with warnings.catch_warnings(action="ignore", category=DataWarning):
        for start in range(0, 900, 150):
            model.partial_fit(X[start : start + 150], y[start : start + 150]).save(
                tmp_path / "model"
            )
            model = load(tmp_path / "model")
    assert rmse(model.predict(X[900:]), y[900:]) < 0.3
    assert model.count_seen(X[800:], y[800:]) == 100


def test_gaps_in_an_array_are_learned_and_predicted_and_infinity_is_refused():
    X, y = sales(400)
    X = np.c_[X["size"], X["is_new"], np.full(400, np.nan)]
    y = np.nan_to_num(X[:, 0], nan=2) + X[:, 1]
    model = KRLS().fit(X[:300], y[:300])
    assert_close(model.predict(X[300:]), y[300:], 0.01)
    assert np.isfinite(model.predict([[np.nan] * 3])).all()
    with pytest.raises(ValueError, match="X has infinity in row 1"):
        model.predict([[0, 0, 0], [0, np.inf, 0]])


def test_a_column_of_names_does_no_harm_and_leaks_no_target():
    X, y = sales(700)
    X["name"] = [f"lot {number}" for number in range(700)]
    model = KRLS().fit(X[:600], y[:600])
    with pytest.warns(DataWarning, match="'name' has 'lot 600', "):
        assert rmse(model.predict(X[600:]), y[600:]) < 0.3
    assert rmse(model.predict(X[:600]), y[:600]) < 0.3
    assert SweepCV(KRLS(), refit=False).fit(X[["name"]], y).best_score_ < 0.01


@pytest.mark.parametrize("n_levels", [16, 17, 60])
def test_each_level_may_have_its_own_slope(n_levels):
    random = np.random.default_rng(0)
    level, x = random.integers(n_levels, size=1200), random.normal(size=1200)
    offset, slope = random.normal(size=(2, n_levels))
    X, y = pd.DataFrame({"level": pd.Categorical(level), "x": x}), offset[level] + slope[level] * x
    model = KRLS().fit(X[:1000], y[:1000] + random.normal(0, 0.2, 1000))
    assert rmse(model.predict(X[1000:]), y[1000:]) < 0.15


def test_levels_that_are_too_many_for_an_input_each_still_count():
    X, y = sales(3100, 300)
    model = KRLS().fit(X[:3000], y[:3000])
    assert model.inputs_for(X[:1]).size == 9
    assert rmse(model.predict(X[:3000:10]), y[:3000:10]) < 0.3


def test_a_price_list_with_no_noise_does_not_break_the_model():
    for seed in 0, 9, 10, 11:
        random = np.random.default_rng(seed)
        level, x = random.integers(4, size=200), random.normal(size=200)
        X = pd.DataFrame({"level": np.array([*"abcd"])[level], "x": x})
        y = np.array([0, 5, -5, 10])[level] + x
        assert_close(KRLS().fit(X, y).predict(X), y, 1e-3)


@pytest.mark.filterwarnings("error::gpu_krls.DataWarning")
@pytest.mark.parametrize("spell", ["${:,}".format, "{} m2".format, partial(pd.Timedelta, unit="D")])
def test_amounts_are_numbers_however_they_are_spelled(spell):
    amounts = np.r_[1387, np.random.default_rng(0).integers(20, 3000, 50)]
    X = pd.DataFrame({"amount": [*map(spell, amounts.tolist())]})
    assert_close(KRLS().fit(X, amounts).inputs_for(X)[:, 0], amounts, 0)


def test_a_sweep_encodes_each_fold_as_a_grid_search_does():
    X, y = sales(200)
    grid = [{"width": [3.0], "penalty": [0.01, 1]}, {"kernel": ["manhattan"]}]
    with warnings.catch_warnings(action="ignore", category=DataWarning):
        sweep, search = (kind(KRLS(), grid, cv=2).fit(X, y) for kind in (SweepCV, GridSearchCV))
    assert_close(*(one.cv_results_["mean_test_score"] for one in (sweep, search)), 1e-4)
    assert sweep.verify().agrees


def test_what_a_column_was_is_not_silently_changed():
    X, y = sales(100)
    model = KRLS().fit(X, y)
    with pytest.raises(ValueError, match="'power' is in hp, and was in kW"):
        model.predict(X.assign(power="90 hp"))
    with pytest.raises(ValueError, match="'soon' is not a date"):
        model.predict(X.assign(day="soon"))
    with pytest.raises(ValueError, match="'big' is not a number"):
        KRLS().fit(X[["size"]], y).predict(pd.DataFrame({"size": ["big"]}))
    rooms = pd.DataFrame({"rooms": ["1", "2", "3", "4", "5+"] * 20})
    with pytest.warns(DataWarning, match="'rooms' is taken as categories, since .*'5\\+'"):
        KRLS().fit(rooms, y)
    with pytest.warns(DataWarning, match="'power' is taken as categories, .* in one unit"):
        KRLS().fit(X.assign(power=[f"{n} {'k' * (n % 2)}W" for n in range(100)]), y)


def test_a_model_of_the_command_predicts_the_same_frame_in_python_with_bounds(run):
    X, y = sales(700)
    frame = X.assign(id=range(700), shop=np.arange(700) % 3, y=y).fillna({"wood": "NA"})
    frame[:500].to_csv("a.csv", index=False, date_format="%d/%m/%Y")
    frame[500:].to_csv("b.csv", index=False, date_format="%d/%m/%Y")
    notes = run("sweep a.csv --features all --categories shop --save model").err
    assert "'day' is read as dates" in notes
    found = pd.read_csv(io.StringIO(run("predict model b.csv --level 0.8").out))
    assert rmse(found["prediction"], y[500:]) < 0.3
    assert 0.7 < np.mean((found["lower"] < y[500:]) & (y[500:] < found["upper"])) < 0.92
    assert_close(load("model").predict(pd.read_csv("b.csv")), found["prediction"], 1e-9)
    assert run("predict model b.csv").out.startswith("line,prediction\n")


def test_a_model_from_python_predicts_and_learns_a_file(run):
    X, y = sales(300)
    X.assign(y=y).to_csv("a.csv", index=False)
    (model := KRLS().fit(X[:250], y[:250])).save("model")
    found = pd.read_csv(io.StringIO(run("predict model a.csv").out))
    assert_close(found["prediction"], model.predict(X), 1e-9)
    assert "learned 50 new" in run("update model a.csv --target y").err
    KRLS(threshold=0.1).fit(X, y).save("plain")
    assert "ald with a penalty" in run("predict plain a.csv --level 0.9", 1).err


def test_equal_rows_stay_in_one_fold_of_the_commands_grid(run):
    noise = np.random.default_rng(0).normal(size=(100, 4)).repeat(4, axis=0)
    pd.DataFrame(noise, columns=list("abcy")).to_csv("a.csv", index=False)
    printed = run("sweep a.csv --features all --width 0.3,1 --penalty 1e-4 --json --no-verify").out
    assert pd.read_json(io.StringIO(printed), typ="series")["best_rmse"] > 0.9


@pytest.mark.filterwarnings("ignore::gpu_krls.DataWarning")
def test_four_real_frames_as_they_are():
    # The targets, and LightGBM's RMSE over their deviation, as bench/tables.py finds it.
    boosted = {
        "insurance": ("charges", 0.379),
        "mpg": ("mpg", 0.367),
        "ames_train": ("SalePrice", 0.343),
        "life": ("Life expectancy ", 0.169),
    }
    ratios = []
    for name, (target, theirs) in boosted.items():
        X = pd.read_csv(shared_file(f"data/frames/{name}.csv")).dropna(subset=target)
        y, fold = X.pop(target), np.random.default_rng(0).permutation(len(X)) % 5
        errors = [
            rmse(KRLS().fit(X[~test], y[~test]).predict(X[test]), y[test]) / y[~test].std()
            for test in fold == np.arange(5)[:, None]
        ]
        ratios.append(np.mean(errors) / theirs)
    assert np.exp(np.log(ratios).mean()) < 1.02
