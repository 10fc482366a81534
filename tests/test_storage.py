import json
import os
import signal
import subprocess
import sys
import zipfile
from itertools import product

import numpy as np
import pandas as pd
import pytest

from gpu_krls import KRLS, Forecaster, ModelFileError, load
from gpu_krls.storage.archive import read_archive, write_archive
from tests.emulator import emulated_gpu, replaced_cupy
from tests.saved_examples import X, Y, answers, new_model, teach
from tests.support import ROOT, assert_close

KINDS = ["batch", "krls", "forecaster", "adaptive", "auto"]


@pytest.fixture
def saved(tmp_path):
    teach(new_model("forecaster"), 0).save(tmp_path / "model")
    return tmp_path / "model"


@pytest.mark.parametrize("kind", KINDS)
def test_training_after_a_load_equals_training_straight_through(device, kind, tmp_path):
    model = teach(new_model(kind, device), 0)
    model.save(tmp_path / "model")
    loaded = load(tmp_path / "model", device)
    assert_close(answers(loaded), answers(model), 0)
    assert_close(answers(teach(loaded, 1)), answers(teach(model, 1)), 0)


@pytest.mark.parametrize("kind", KINDS)
def test_a_model_from_a_gpu_goes_on_without_cupy(kind, tmp_path):
    with emulated_gpu():
        model = teach(new_model(kind, "cuda"), 0)
        model.save(tmp_path / "model")
        expected = answers(teach(model, 1))
    with replaced_cupy(None):
        assert_close(answers(teach(load(tmp_path / "model"), 1)), expected, 1e-3)


@pytest.mark.parametrize(
    ("version", "kind"),
    [
        *product([1], KINDS[:3]),
        *product([2, 3], KINDS),
        *product([3], ["family", "ids"]),
        *product([4], ["krls", "forecaster", "adaptive", "ids", "local", "classifier"]),
    ],
)
def test_files_of_every_version_open_and_go_on_learning(version, kind, tmp_path):
    expected = json.loads((ROOT / f"tests/fixtures/version{version}.json").read_text())[kind]
    load(ROOT / f"tests/fixtures/version{version}-{kind}.krls").save(tmp_path / "again")
    model = load(tmp_path / "again")
    # Intervals, and the forecasts that an AutoForecaster makes afresh, are by today's method.
    columns = slice(1 if kind == "auto" or (version, kind) == (1, "forecaster") else None)
    for moment, tolerance in ("saved", 1e-4), ("continued", 1e-3):
        found, wanted = np.array(answers(model)), np.array(expected[moment])
        # So is the calibration of a series that had yet to settle.
        is_afresh = moment == "continued" and (
            kind == "auto" or (version, kind) == (2, "forecaster")
        )
        if (version, kind, moment) == (3, "ids", "continued"):  # and a refitted id's std.
            wanted[1] = answers(teach(teach(new_model(kind, "cpu"), 0), 1))[1]
        if kind == "auto" or is_afresh:
            np.testing.assert_allclose(found, wanted, rtol=0.25)
        if not is_afresh:
            assert_close(found[..., columns], wanted[..., columns], tolerance)
        teach(model, 1)


def test_names_and_dates_survive(tmp_path):
    frame = pd.DataFrame(X, columns=["a", "é", "=c"])
    KRLS().fit(frame, Y).save(tmp_path / "table")
    assert load(tmp_path / "table").feature_names_in_.tolist() == ["a", "é", "=c"]
    wide = pd.DataFrame(
        Y, pd.date_range("2021-03-25", periods=120, freq="h", tz="Europe/Rome"), [7, 8]
    )
    model = Forecaster(series_settings={7: {"lags": 2}}).fit(wide)
    model.save(tmp_path / "series")
    pd.testing.assert_frame_equal(load(tmp_path / "series").predict(), model.predict())


def test_the_file_is_json_and_plain_arrays(saved):
    with zipfile.ZipFile(saved) as archive:
        assert json.loads(archive.read("header.json"))["version"] == 4
    with np.load(saved, allow_pickle=False) as arrays:
        assert {arrays[name].dtype.kind for name in arrays if name != "header.json"} == set("biuf")


def test_damage_anywhere_is_named_or_harmless(saved):
    whole, expected, random = saved.read_bytes(), answers(load(saved)), np.random.default_rng(0)
    for length in 0, 10, len(whole) // 2, len(whole) - 1:
        saved.write_bytes(whole[:length])
        with pytest.raises(ModelFileError, match="cut off or damaged"):
            load(saved)
    refused = 0
    for position in random.integers(len(whole), size=150):
        saved.write_bytes(
            whole[:position] + bytes([whole[position] ^ 0x55]) + whole[position + 1 :]
        )
        try:
            assert_close(answers(load(saved)), expected, 0)
        except ModelFileError:
            refused += 1
    assert refused > 100


@pytest.mark.parametrize("name", ["n_inputs", "size", "kernel", "n_values"])
def test_impossible_contents_are_refused(saved, name):
    header, arrays = read_archive(saved)
    write_archive(saved, header, arrays | {name: arrays[name] + 50})
    with pytest.raises(ModelFileError, match="damaged"):
        load(saved)


def test_a_newer_file_asks_for_an_upgrade(saved):
    header, arrays = read_archive(saved)
    write_archive(saved, header | {"version": 5}, arrays)
    with pytest.raises(ModelFileError, match=r"format 5.*Upgrade"):
        load(saved)


def test_a_kill_during_a_save_leaves_the_old_model_whole(saved):
    before = saved.read_bytes()
    script = (
        "import os, numpy, gpu_krls\n"
        f"model = gpu_krls.load({str(saved)!r})\n"
        f"numpy.lib.format.write_array = lambda *_, **__: os.kill(os.getpid(), {signal.SIGKILL})\n"
        f"model.save({str(saved)!r})"
    )
    assert subprocess.run([sys.executable, "-c", script], cwd=ROOT).returncode == -signal.SIGKILL
    assert saved.read_bytes() == before


def test_saving_again_keeps_a_files_permissions(saved):
    saved.chmod(0o600)
    load(saved).save(saved)
    assert os.stat(saved).st_mode & 0o777 == 0o600
