import io
import json

import numpy as np
import pandas as pd
import pytest

from gpu_krls import KRLS, SweepCV, load
from tests.support import assert_close, bumpy_problem


def frame_of(n):
    X, y = bumpy_problem(n)
    return pd.DataFrame(X, columns=list("abc")).assign(y=y)


def test_the_command_runs_the_librarys_search(run):
    frame = frame_of(200)
    frame.to_csv("a.csv", index=False)
    printed = json.loads(run("sweep a.csv --features all --json --save model").out)
    search = SweepCV(KRLS()).fit(frame[list("abc")], frame["y"])
    assert printed["best_params"] == json.loads(json.dumps(search.best_params_))
    assert printed["verification"]["agrees"]
    assert_close(
        load("model").predict(frame[list("abc")]), search.predict(frame[list("abc")]), 1e-6
    )


@pytest.mark.parametrize(
    ("options", "settings", "adaptive"),
    [
        ("--penalty 0.01,1", 2, True),
        ("--penalty 0.01,1 --threshold 0.01 --width 1,2 --linear 0,5", 8, False),
    ],
)
def test_lists_make_a_grid(run, options, settings, adaptive):
    frame_of(100).to_csv("a.csv", index=False)
    assert f"{settings} settings × 5" in run(f"sweep a.csv --features all {options} --save m").out
    assert load("m").settings_["adaptive"] is adaptive
    assert load("m").settings_["penalty"] in (0.01, 1)


def test_a_forecast_takes_a_penalty_and_a_tracker_does_not(run):
    pd.DataFrame({"y": np.sin(np.arange(150) / 3)}).to_csv("a.csv", index=False)
    run("forecast a.csv --penalty 1e-4,10 --lags 3 --width 2 --save model")
    assert load("model").penalty == 1e-4
    assert "--penalty is a setting of" in run("forecast a.csv --penalty 1 --method tracker", 1).err
    assert (
        "penalty must be a finite number, 0 or more, not -1"
        in run("forecast a.csv --penalty=-1", 1).err
    )


def test_text_columns_are_categories_also_for_a_saved_model(run):
    frame, levels = frame_of(240), {"Oak": 0, "None": 5, "red pine": -3}
    wood = np.array(list(levels))[np.arange(240) % 3]
    frame = frame.assign(wood=wood, name=[f"tree{i}" for i in range(240)])
    frame["y"] += frame["wood"].map(levels)
    frame.loc[::6, "wood"] = "OAK"
    frame[:200].to_csv("a.csv", index=False)
    notes = run("sweep a.csv --features all --save model").err
    assert "'wood' is read as 2 categories" in notes
    assert "'name' holds no numbers, dates or categories" in notes

    frame.to_csv("all.csv", index=False)
    assert "learned 40 new" in run("update model all.csv").err
    new = pd.DataFrame({"wood": ["Red  Pine", "none", "oak", "", "elm"], "c": 0, "b": 0, "a": 0})
    new.to_csv("new.csv", index=False)
    result = run("predict model new.csv")
    predicted = pd.read_csv(io.StringIO(result.out))["prediction"]
    assert_close(predicted[:4], [-3, 5, 0, 5], 0.2)
    assert -3 < predicted[4] < 5
    assert "'wood' has 'elm'" in result.err
    assert "'name' is read as 200 categories" in run("sweep a.csv --features a,name").err


def test_a_column_of_numbers_can_be_named_as_categories(run):
    frame = frame_of(100).assign(rooms=np.array(["1", "2", "3", "4", "5+"])[np.arange(100) % 5])
    frame.to_csv("a.csv", index=False)
    options = "--categories rooms --width 2 --penalty 1"
    assert "'rooms' is read as 5 categories" in run(f"sweep a.csv --features all {options}").err
    assert "--features does not" in run(f"sweep a.csv --features a {options}", 1).err


@pytest.mark.parametrize("options", ["", "--penalty 0.01,0.1"])
def test_wild_targets_are_named_by_line_and_left_out(run, options):
    frame = frame_of(260)
    frame.loc[3, "a"], frame.loc[[10, 250], "y"] = np.nan, 1e6
    frame[:220].to_csv("a.csv", index=False)
    frame.to_csv("all.csv", index=False)
    result = run(f"sweep a.csv --features all --json --save model {options}")
    assert "mistakes are left out: line 12." in result.err
    assert "Rows" not in result.err
    assert json.loads(result.out)["best_rmse"] < 0.25
    notes = run("update model all.csv").err
    assert "mistakes are left out: line 252." in notes
    assert "learned 39 new" in notes
    kept = run(f"sweep a.csv --features all --json --keep-outliers --no-verify {options}")
    assert json.loads(kept.out)["best_rmse"] > 1e4


def test_a_classifier_that_learned_nothing_gets_no_bit_widths(run):
    frame = frame_of(600)
    frame.assign(y=frame["a"] > 1.3).to_csv("a.csv", index=False)
    result = run("precision a.csv --target y", 1)
    assert "learned nothing" in result.err
    assert "Recommended" not in result.out


def test_the_default_model_has_bit_widths_and_an_export_that_gives_its_kernel(run):
    frame = frame_of(150)
    frame["a"] = np.sinh(2 * frame["a"])
    frame.to_csv("a.csv", index=False)
    model = KRLS(kernel="matern52", linear=1, squash=True).fit(frame[list("abc")], frame["y"])
    model.save("model")
    run("precision model a.csv --target y --export out.json")
    with open("out.json") as file:
        out = json.load(file)
    x = frame[list("abc")].to_numpy() - out["center"]
    x[:, 0] = np.arcsinh(x[:, 0] * out["squash"][0]) / out["squash"][0]
    x /= out["width"]
    entries = np.array(out["dictionary"]) / out["width"]
    r = np.sqrt(5) * np.linalg.norm(x[:, None] - entries, axis=2)
    k = (1 + r + r**2 / 3) * np.exp(-r) + out["linear"] * x @ entries.T
    integers = np.round(k / out["kernel_step"]) @ out["weights"]
    predicted = out["offset"] + out["kernel_step"] * np.array(out["weight_step"]) * integers
    assert_close(predicted[:, 0], model.predict(frame[list("abc")]), 0.05)
