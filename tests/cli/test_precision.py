import json
from pathlib import Path

import numpy as np
import pandas as pd
from sklearn.datasets import load_breast_cancer

from gpu_krls import KRLS
from tests.support import assert_close, rmse, shared_file, smooth_problem


def test_the_wisconsin_file_is_read_as_it_is(run):
    file = shared_file("data/breast-cancer-wisconsin.data")
    result = run(f"precision {file} --target 11 --json --report r.html --adder-energy 2")
    found = json.loads(result.out)
    assert (found["rows"], found["missing_rows"], len(found["features"])) == (699, 16, 9)
    assert "'1' looks like an identifier" in result.err
    assert found["float_error"] < 0.05
    cost = found["costs"]["recommended"]["train"]
    assert cost["estimated_femtojoules"] == 2 * cost["adders"]
    assert Path("r.html").read_text().count("<img") == 3


def test_classes_may_be_words_but_only_two(run):
    X, y = load_breast_cancer(return_X_y=True, as_frame=True)
    X.assign(kind=y.map({0: "Malignant", 1: "benign"})).to_csv("a.csv", index=False)
    assert "Recommended:" in run("precision a.csv --target kind").out
    assert "classes" in run("precision a.csv --target 1", 1).err
    assert "--loss is for a saved model" in run("precision a.csv --target kind --loss 0.1", 1).err


def test_an_export_holds_all_that_a_prediction_needs(run):
    X, y = smooth_problem(300)
    frame = pd.DataFrame(5 * X + 3, columns=list("abc"))
    model = KRLS(threshold=1e-2).fit(frame, y + 10)
    model.save("model")
    frame.assign(y=y + 10).to_csv("a.csv", index=False)
    assert (
        "Recommended:"
        in run("precision model a.csv --target y --export e.json --report r.html").out
    )
    e = json.loads(Path("e.json").read_text())
    scaled = (frame.to_numpy()[:, None] - e["center"] - e["dictionary"]) / e["width"]
    k = np.rint(np.exp(-0.5 * (scaled**2).sum(axis=2)) / e["kernel_step"]).astype(int)
    predictions = ((k @ e["weights"]) * e["kernel_step"] * e["weight_step"] + e["offset"])[:, 0]
    assert np.abs(e["weights"]).max() == 2 ** (e["weight_bits"] - 1) - 1
    assert_close(rmse(predictions, model.predict(frame)) ** 2, e["simulated_added_mse"], 1e-9)
    assert rmse(predictions, y + 10) <= 1.01 * rmse(model.predict(frame), y + 10)
