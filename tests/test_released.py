"""What a release saved opens, predicts the same, and goes on."""

import io
import json
import shutil
import zipfile

import numpy as np
import pandas as pd
import pytest

from gpu_krls import load
from tests import released_examples as examples
from tests.support import ROOT, assert_close, bumpy_problem


@pytest.fixture(params=[1, 2])
def expected(request, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with zipfile.ZipFile(ROOT / f"tests/fixtures/version{request.param}-examples.zip") as archive:
        archive.extractall()
        return json.loads(archive.read("expected.json"))


@pytest.mark.parametrize("name", examples.INDEXES)
def test_a_forecaster_from_python(expected, name):
    load(name).save("again")
    model, series = load("again"), examples.series_of(name)
    for wanted in expected[name]:
        found = examples.answers(model)
        assert found["times"] == wanted["times"]
        (forecast, *bounds), (old, *old_bounds) = (
            np.transpose(t["values"]) for t in (found, wanted)
        )
        assert_close(forecast, old, 1e-2)
        # Intervals are found from the saved errors, by the method of the day.
        assert 0.5 < np.sum(np.diff(bounds, axis=0)) / np.sum(np.diff(old_bounds, axis=0)) < 2
        model.update(series[examples.LEARNED :])


@pytest.mark.parametrize("name", examples.FILES)
def test_a_model_from_the_command(expected, name, run):
    examples.write_files(name)
    for wanted in expected[name]:
        found, wanted = (pd.read_csv(io.StringIO(t)) for t in (examples.predictions(name), wanted))
        assert found.notna().equals(wanted.notna())
        same = found.columns.difference(["lower", "upper"])
        pd.testing.assert_frame_equal(found[same], wanted[same], atol=1e-2)
        examples.FILES[name][0][:30].to_csv("old.csv", index=False)
        assert "learned 0 new" in run(f"update {name} old.csv").err
        run(f"update {name} all.csv")


@pytest.mark.parametrize("name", ["daily", "month-ends", "years", "undated"])
def test_a_forecaster_from_python_goes_on_by_the_command(expected, name, run):
    series = pd.Series(examples.series_of(name), name="y").rename_axis("ds")
    series.to_csv("all.csv", index=name != "undated")
    assert "learned 10 new" in run(f"update {name} all.csv").err


@pytest.mark.parametrize("expected", [1], indirect=True)
def test_a_regression_that_kept_no_record_of_its_rows_does_not_learn_them_twice(expected, run):
    examples.TABLE.to_csv("all.csv", index=False)
    examples.TABLE[examples.LEARNED :].to_csv("new.csv", index=False)
    assert "cannot tell which are new" in run("update table all.csv --target y", 1).err
    assert "learned 10 new" in run("update table new.csv --target y").err
    assert "learned 0 new" in run("update table all.csv").err


def test_a_stream_goes_on_without_the_rows_that_it_had_left_out():
    model, (X, y) = load(ROOT / "tests/fixtures/version2-stream.krls"), bumpy_problem(900)
    assert model.count_seen(X[290:], y[290:]) == 10
    model.partial_fit(X[300:], y[300:])
    assert model.outliers_.tolist() == [20, 30, 40]
    assert model.score(*bumpy_problem(300, seed=1)) > 0.9


def test_trackers_of_a_long_stream_keep_their_deviations():
    trackers, x = load(ROOT / "tests/fixtures/version1-trackers.krls"), [[0.12573022, -0.13210486]]
    expected = [[0.29618383, 0.36500892], [0.42322242, 0.35100939]]
    assert_close(trackers.predict(x, return_std=True)[1][:, 0], expected, 1e-6)


def test_a_regression_on_categories_predicts_as_it_did_and_knows_its_rows(run):
    shutil.copy(ROOT / "tests/fixtures/version2-levels.krls", "model")
    expected = json.loads((ROOT / "tests/fixtures/version2.json").read_text())["levels"]
    examples.LEVELS.to_csv("all.csv", index=False)
    found = pd.read_csv(io.StringIO(run("predict model all.csv").out))
    assert_close(found["prediction"], expected, 1e-6)
    assert_close(load("model").predict(examples.LEVELS), expected, 1e-6)
    assert "learned 10 new" in run("update model all.csv").err
    assert "learned 0 new" in run("update model all.csv").err
    assert load("model").samples_seen_ == len(examples.LEVELS)
