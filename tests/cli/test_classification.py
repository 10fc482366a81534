import io
import json
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from sklearn.datasets import load_iris

from gpu_krls import KRLS, KRLSClassifier, load
from gpu_krls.cli import tuning
from tests.support import assert_close

SWEEP = "sweep a.csv --target kind --features all --width 2 --penalty 0.1"


@pytest.fixture
def flowers():
    iris = load_iris()
    table = pd.DataFrame(iris.data).add_prefix("x").assign(kind=iris.target_names[iris.target])
    return table.sample(frac=1, random_state=0, ignore_index=True)


def test_a_text_target_is_classified_reported_saved_and_updated(run, flowers):
    flowers["kind"] = flowers["kind"].replace("setosa", "<b>setosa")
    flowers[:120].to_csv("a.csv", index=False)
    flowers[120:].to_csv("b.csv", index=False)
    result = json.loads(run(f"{SWEEP} --json --save m.krls --report r.html").out)
    counts = np.array(result["classification"]["confusion_matrix"])
    assert counts.sum(axis=1).tolist() == flowers["kind"][:120].value_counts().sort_index().tolist()
    assert result["classification"]["accuracy"] == counts.trace() / 120 > 0.9
    page = Path("r.html").read_text("utf-8")
    assert all(text in page for text in ("Confusion matrix", "Calibration", "&lt;b&gt;setosa"))
    assert "<b>setosa" not in page

    X = flowers.drop(columns="kind")
    expected = KRLSClassifier(width=2, penalty=0.1).fit(X[:120], flowers["kind"][:120])
    predictions = pd.read_csv(io.StringIO(run("predict m.krls b.csv").out))
    assert predictions["prediction"].tolist() == expected.predict(X[120:]).tolist()
    assert_close(predictions.filter(like="probability"), expected.predict_proba(X[120:]), 1e-6)
    assert "learned 30 new" in run("update m.krls b.csv").err
    assert "learned 0 new" in run("update m.krls b.csv").err
    flowers[:1].assign(kind="rose").to_csv("c.csv", index=False)
    assert "no class 'rose'" in run("update m.krls c.csv", 1).err
    assert "--level is for a regression" in run("predict m.krls b.csv --level 0.9", 1).err


def test_spellings_of_a_label_are_one_class_and_missing_ones_are_counted(run, flowers):
    flowers["kind"] = flowers["kind"].replace("virginica", "none")
    flowers.loc[:9, "kind"] = " " + flowers["kind"][:10].str.upper()
    flowers.loc[10:11, "kind"] = "", "NA"
    flowers.to_csv("a.csv", sep=";", index=False)
    assert "2 of 150 rows lack a target" in run(f"{SWEEP} --save m.krls").err
    assert load("m.krls").classes_.tolist() == ["none", "setosa", "versicolor"]


def test_a_class_of_one_row_is_named_and_scored(run, flowers):
    flowers.loc[5, "kind"] = "setsoa"
    flowers.to_csv("a.csv", index=False)
    assert "only one row: 'setsoa', in line 7" in run(SWEEP).err
    assert "'setsoa' has 1 row" in run(f"{SWEEP} --scoring roc_auc", 1).err


def test_numbers_are_classes_only_on_request(run, flowers):
    flowers["kind"] = pd.factorize(flowers["kind"])[0] * 10.0
    flowers.to_csv("a.csv", index=False)
    run(f"{SWEEP} --classify --scoring roc_auc --save m.krls")
    assert load("m.krls").classes_.tolist() == [0, 10, 20]
    run(f"{SWEEP} --local-models 1 --save m.krls")
    assert (type(load("m.krls")), load("m.krls").local_models_) == (KRLS, 1)
    assert "--scoring for classes must be" in run(f"{SWEEP} --classify --scoring mse", 1).err
    flowers.assign(kind=["oops", *flowers["kind"][1:]]).to_csv("a.csv", index=False)
    assert "'oops' is not a number" in run(SWEEP, 1).err


def test_a_long_refit_shows_its_progress_after_the_sweeps(run, flowers, monkeypatch):
    monkeypatch.setattr(tuning, "_LONG_REFIT_ROWS", 100)
    flowers.to_csv("a.csv", index=False)
    assert "settings: 100%\nFitting: 0%\nFitting: 100%" in run(f"{SWEEP} --save m.krls").err


def test_a_column_of_names_is_not_taken_for_classes(run, flowers):
    flowers.assign(kind=flowers["kind"] + flowers.index.astype(str)).to_csv("a.csv", index=False)
    assert "so they are not classes" in run(SWEEP, 1).err


@pytest.mark.parametrize(
    ("title", "separator", "has_header"),
    [("", ",", True), ("Cars;;\n", ";", True), ("", "\t", False)],
)
def test_a_file_without_any_number_is_read_whole(run, title, separator, has_header):
    generator = np.random.default_rng(0)
    table = pd.DataFrame(generator.choice(["low", "high"], (60, 2)), columns=["price", "safety"])
    table["kind"] = np.where(table["price"] == table["safety"], "fair", "odd")
    table.loc[30, "price"] = "3"
    Path("a.csv").write_text(title + table.to_csv(sep=separator, header=has_header, index=False))
    result = json.loads(run("sweep a.csv --target 3 --features all --json --save m.krls").out)
    assert result["rows"] == 60
    assert result["classification"]["accuracy"] > 0.95
    Path("b.csv").write_text(separator.join(table) + "\n" + separator.join(["low", "high", "odd"]))
    assert not has_header or "\n2,odd," in run("predict m.krls b.csv").out
