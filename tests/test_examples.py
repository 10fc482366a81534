"""The scripts in examples/ print what their docstrings say."""

import runpy

import pytest

from tests.emulator import replaced_cupy
from tests.support import ROOT
from tests.test_docs import shows

SCRIPTS = sorted(ROOT.glob("examples/*.py"))


@pytest.mark.parametrize("script", SCRIPTS, ids=lambda script: script.name)
def test_a_script_prints_what_it_says_without_a_gpu(script, capsys, monkeypatch):
    monkeypatch.setattr("gpu_krls.engines.choice.gpu_is_present", lambda: False)
    with replaced_cupy(None):
        docstring = runpy.run_path(str(script), run_name="__main__")["__doc__"]
    _, shown = docstring.split("it prints:\n")
    out, err = capsys.readouterr()
    assert shows(shown, out), out
    assert err == ""
    assert f"(examples/{script.name})" in (ROOT / "README.md").read_text("utf-8")


def test_live_streams_learn_the_same_from_cupy_arrays(emulator, capsys):
    main = runpy.run_path(str(ROOT / "examples/live_streams.py"))["main"]
    main(n_streams=4, n_ticks=40)
    where, results = capsys.readouterr().out.split("\n", 1)
    assert where == "The streams are CuPy arrays, and the models are on cuda:0."
    assert emulator.launches.total() >= 40

    with replaced_cupy(None):
        main(n_streams=4, n_ticks=40)
    where, expected = capsys.readouterr().out.split("\n", 1)
    assert "NumPy" in where
    assert shows(expected, results)
