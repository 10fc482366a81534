import json
from pathlib import Path

import pytest

from gpu_krls.cli import parser
from gpu_krls.paper.cases import CASES
from gpu_krls.paper.comparison import has_diverged
from gpu_krls.paper.experiments import stability
from tests.support import assert_close, shared_file


def test_the_command_knows_every_case():
    assert tuple(CASES) == parser.CASES


def test_a_quick_run_skips_what_has_no_file_and_says_where_to_get_it(run):
    Path("empty").mkdir()
    result = run("reproduce --quick --data empty --out here")
    assert "sidc.be" in result.err
    found = json.loads(Path("here/results.json").read_text())
    assert (list(found["cases"]), list(found["skipped"])) == (list(CASES)[:3], list(CASES)[3:])
    for case in found["cases"].values():
        curves, sweep = case["learning_curves"], case["cross_validation"]
        assert curves["largest_difference"] < 1e-5
        assert curves["first_negative_residual"] is not None
        assert sweep["mixed"]["best"] == sweep["double"]["best"]
        saving = curves["memory_saving"]
        assert_close(saving["printed"], saving["formula"], 0.002)
        assert saving["printed"] - 0.02 < saving["engine"] < saving["printed"]
    assert Path("here/report.html").read_text().count("<img") == 4


@pytest.mark.parametrize("name", ["sunspots", "nino"])
def test_the_measured_series_give_the_papers_figures(run, name):
    run(f"reproduce {name} --quick --data {shared_file('data/nino34.long.data').parent}")
    rows = json.loads(Path("reproduction/results.json").read_text())["cases"][name]["comparison"]
    rows = {row["quantity"]: row for row in rows}
    assert abs(rows["final dictionary"]["difference"]) < 0.1 * rows["final dictionary"]["paper"]
    assert abs(rows["test log10 RMSE"]["difference"]) < 0.02
    assert abs(rows["log10 cond(K⁻¹)"]["difference"]) < 0.3


def test_the_printed_recursion_diverges_on_its_own_grid_where_ours_does_not():
    case = CASES["nino"]
    narrowed = type(case)(
        **vars(case) | {"grid": case.grid | {"lags": [7], "threshold": [1e-7, 1e-3]}}
    )
    cells = stability(narrowed, case.load(shared_file("data/nino34.long.data")), "cpu")
    assert {cell["params"]["threshold"] for cell in cells if has_diverged(cell, "printed")} == {
        1e-7
    }
    assert not any(has_diverged(cell, "ours") for cell in cells)


def test_a_dataset_sweep_runs_the_papers_grid_and_splits(run):
    found = json.loads(
        run(f"sweep {shared_file('data/nino34.long.data')} --dataset nino --json").out
    )
    assert (found["rows"], found["splits"], len(found["results"])) == (1440, 20, 64)
    assert "× 10 splits" in run("sweep --dataset nonlinear --width 6 --threshold 1e-2").out
