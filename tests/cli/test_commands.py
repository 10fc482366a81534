import io
import json
import socket
import subprocess
import sys
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from sklearn.kernel_ridge import KernelRidge
from sklearn.model_selection import GridSearchCV, KFold
from sklearn.preprocessing import StandardScaler

from gpu_krls import KRLS, Forecaster, load
from gpu_krls.cli import doctor
from tests.emulator import replaced_cupy
from tests.support import ROOT, assert_close, long_table, rmse, shared_file, smooth_problem, waves

SMALL = "--width 2,8 --threshold 1e-2 --lags 6 --difference 0"
SERIES = waves([260])["s0"].rename("sales").rename_axis("date")


def table_of(text):
    return pd.read_csv(io.StringIO(text))


def test_help_needs_no_heavy_import():
    script = "import sys; from gpu_krls.cli.main import build_parser as b; b(); print(*sys.modules)"
    loaded = subprocess.check_output([sys.executable, "-c", script], cwd=ROOT, text=True).split()
    assert "argparse" in loaded
    assert not {"numpy", "pandas", "sklearn", "numba"} & set(loaded)


def test_the_sunspot_sweep_ranks_alike_on_the_cpu_and_the_kernels(run, cupy):
    file = shared_file("data/SN_ms_tot_V2.0.csv")
    line = f"sweep {file} --target 4 --missing=-1 --no-scale --splits 20 --json"
    full = json.loads(
        run(
            f"{line} --width 80,90,100,110 --threshold 1e-5,1e-4,1e-3,1e-2 --lags 4,5,6,7 --device "
            "cpu"
        ).out
    )
    assert (full["rows"], full["device"], len(full["results"])) == (3288, "cpu", 64)
    assert full["best_rmse"] < 0.5 * full["baselines"]["last value"]
    assert full["verification"]["digits"] > 5
    small = f"{line} --width 90,110 --threshold 1e-4,1e-2 --lags 4,6"
    on_cpu, on_gpu = (json.loads(run(f"{small} --device {name}").out) for name in ("cpu", "cuda"))
    assert on_gpu["device"] == "cuda:0"
    assert [row["params"] for row in on_gpu["results"]] == [
        row["params"] for row in on_cpu["results"]
    ]
    assert_close(on_gpu["best_rmse"], on_cpu["best_rmse"], 1e-4)


def test_a_small_sweep_says_once_why_it_leaves_the_gpu_idle(run, emulator):
    SERIES.to_csv("a.csv")
    result = run("sweep a.csv --lags 4 --width 2,4 --threshold 1e-2 --save model")
    assert "on cpu" in result.out
    assert result.err.count("note: Device auto takes the CPU: the work is estimated at") == 1


def test_the_default_forecast_of_carbon_dioxide(run):
    lines = shared_file("data/co2_mm_mlo.csv").read_text().splitlines()
    Path("early.csv").write_text("\n".join(lines[:-12]))
    result = run("forecast early.csv --target average --horizon 12")
    table = table_of(result.out)
    assert rmse(table["forecast"], [float(line.split(",")[3]) for line in lines[-12:]]) < 1
    assert table["ds"].iloc[-1] == "2024-08-01"
    for part in "last value", "seasonal naive (12)", "linear", "agrees with the float64 reference":
        assert part in result.err


def test_the_default_regression_is_near_a_tuned_kernel_ridge(run):
    file = shared_file("data/airfoil_self_noise.dat")
    result = json.loads(run(f"sweep {file} --target 6 --features all --json --no-verify").out)
    data = np.loadtxt(file)
    grid = {"alpha": [1e-3, 1e-2, 1e-1], "gamma": [0.3, 1, 3]}
    peer = GridSearchCV(
        KernelRidge(kernel="rbf"),
        grid,
        cv=KFold(5, shuffle=True, random_state=0),
        scoring="neg_mean_squared_error",
    )
    peer.fit(StandardScaler().fit_transform(data[:, :5]), data[:, 5] - data[:, 5].mean())
    assert result["best_rmse"] < 1.2 * np.sqrt(-peer.best_score_)


@pytest.mark.parametrize("dated", [True, False])
def test_rows_are_learned_once_however_they_are_fed(run, dated):
    for name, rows in {
        "a": slice(220),
        "b": slice(220, 240),
        "c": slice(225, 250),
        "all": slice(None),
    }.items():
        SERIES[rows].to_csv(f"{name}.csv", index=dated)
    run(f"forecast a.csv --horizon 3 {SMALL} --save model")
    for name, count in ("a", 0), ("b", 20), ("b", 0), ("c", 10), ("a", 0):
        assert f"learned {count} new samples" in run(f"update model {name}.csv").err
    before = Path("model").read_bytes()
    table = table_of(run("predict model all.csv").out)
    assert Path("model").read_bytes() == before
    straight = Forecaster(**load("model").get_params()).fit(SERIES).predict_interval()
    assert_close(table[["forecast", "lower", "upper"]], straight, 1e-4)
    assert ("ds" in table) == dated


def test_undated_rows_that_half_repeat_the_history_are_refused(run):
    SERIES[:220].to_csv("a.csv", index=False)
    run(f"forecast a.csv {SMALL} --save model")
    SERIES.mask(np.arange(260) == 100, 3).to_csv("revised.csv", index=False)
    SERIES[::-1].to_csv("reversed.csv", index=False)
    assert "cannot tell which are new" in run("update model reversed.csv", 1).err
    SERIES[219:221].to_csv("short.csv", index=False)
    assert "cannot tell which are new" in run("update model short.csv", 1).err
    assert "learned 40 new" in run("update model revised.csv").err
    assert "learned 260 new" in run("update model revised.csv --all-new").err


def test_missing_rows_at_the_end_stay_a_gap_or_are_filled_in(run):
    SERIES[:222].mask(np.arange(222) >= 220).to_csv("a.csv", index=False)
    SERIES[222:].to_csv("later.csv", index=False)
    SERIES.to_csv("all.csv", index=False)
    for file, count in ("later.csv", 37), ("all.csv", 40):
        assert "last 2 values are missing" in run(f"forecast a.csv {SMALL} --save model").err
        assert f"learned {count} new" in run(f"update model {file}").err


def test_a_regression_is_saved_updated_and_used(run):
    X, y = smooth_problem(400)
    frame = pd.DataFrame(X, columns=list("abc")).assign(label="text", y=y)
    frame[:300].to_csv("a.csv", index=False)
    frame.to_csv("all.csv", index=False)
    frame.assign(a=frame["a"].mask(frame.index == 1))[["c", "b", "a"]][:5].to_csv(
        "new.csv", index=False
    )
    assert (
        "'label' holds no numbers, dates or categories"
        in run("sweep a.csv --target y --features all --width 2 --save model --report r.html").err
    )
    assert "learned 100 new" in run("update model all.csv").err
    predicted = table_of(run("predict model new.csv").out)["prediction"]
    assert_close(predicted, load("model").predict(pd.read_csv("new.csv")), 1e-9)


def test_models_made_in_python_work_with_the_commands(run):
    Forecaster(4, 2).fit(SERIES[:250]).save("series")
    SERIES.to_csv("all.csv")
    assert "learned 10 new" in run("update series all.csv").err
    X, y = smooth_problem(30)
    KRLS().fit(X, y).save("table")
    np.savetxt("X.txt", X)
    assert_close(
        table_of(run("predict table X.txt").out)["prediction"], load("table").predict(X), 1e-9
    )


@pytest.mark.parametrize("layout", ["long", "wide"])
def test_many_series_keep_their_names_as_text(run, layout):
    names = ["=SUM(A1)", "<script>$x^$</script>", "short"]
    series = dict(zip(names, waves([120, 100, 4]).values(), strict=True))
    long_table(series).to_csv("long.csv", index=False)
    pd.DataFrame(series).to_csv("wide.csv")
    target = "--target all" if layout == "wide" else ""
    result = run(
        f"forecast {layout}.csv {target} --horizon 2 {SMALL} --per-series --report r.html --save "
        "model"
    )
    table = table_of(result.out)
    assert table["unique_id"].unique().tolist() == ["'=SUM(A1)", *names[1:]]
    assert table["forecast"].isna().tolist() == [False] * 4 + [True] * 2
    assert "Series 'short'" in result.err
    page = Path("r.html").read_text()
    assert "<script" not in page
    assert "&lt;script&gt;" in page
    assert page.count('src="data:image/png') == page.count("src=") == 5
    assert "learned 0 new" in run(f"update model {layout}.csv").err


def test_standard_input_and_methods(run, monkeypatch):
    monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(SERIES.to_csv().encode())))
    result = json.loads(
        run(f"sweep - {SMALL} --method ald,tracker --forgetting 0.99 --prequential --json").out
    )
    kinds = {
        (row["params"]["method"], "threshold" in row["params"], "forgetting" in row["params"])
        for row in result["results"]
    }
    assert kinds == {("ald", True, False), ("tracker", False, True)}


def test_a_short_series_gets_a_default_forecast(run):
    SERIES[:24].to_csv("a.csv")
    assert np.isfinite(table_of(run("forecast a.csv --horizon 3").out)["forecast"]).all()


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("sweep none.csv", "none.csv: No such file"),
        ("sweep a.csv --target cost", "no column 'cost'"),
        ("forecast a.csv --horizon 200 --lags auto", "too few rows: sales in a.csv has 260 values"),
        ("sweep twice.csv", "2021-01-03 is repeated"),
        ("sweep a.csv --threshold 2", "must be above 0 and below 1"),
        ("sweep a.csv --forgetting 0.9", "--forgetting is a setting of --method tracker"),
        (
            "sweep a.csv --method tracker --threshold 0.1",
            "--threshold is a setting of --method ald",
        ),
        ("sweep a.csv --features 1 --lags 3", "--lags is for a series"),
        ("sweep a.csv --device cuda", "No usable GPU"),
        ("forecast a.csv --save a.csv", "already in use"),
        ("forecast a.csv --report nowhere/r.html", "cannot be written"),
        ("predict a.csv", "a.csv is not a saved model"),
        ("doctor --device cuda", "No usable GPU"),
    ],
)
def test_a_mistake_gets_one_line(run, line, message):
    SERIES.to_csv("a.csv")
    pd.concat([SERIES, SERIES[2:3] + 1]).to_csv("twice.csv")
    with replaced_cupy(None):
        errors = [text for text in run(line, 1).err.splitlines() if not text.startswith("Sweeping")]
    assert len(errors) == 1
    assert message in errors[0]


def test_a_winner_that_the_reference_contradicts_is_not_saved(run, monkeypatch):
    monkeypatch.setattr("gpu_krls.selection.verification.LEAST_DIGITS", 17)
    SERIES.to_csv("a.csv")
    result = run(f"forecast a.csv {SMALL} --save model", 1)
    assert "DISAGREES" in result.err
    assert not result.out
    assert not Path("model").exists()


def test_an_unreachable_scheduler_says_how_to_mend_it(run):
    pytest.importorskip("dask.distributed")
    SERIES.to_csv("a.csv")
    with socket.socket() as reserved:
        reserved.bind(("127.0.0.1", 0))
        result = run(f"sweep a.csv --scheduler tcp://127.0.0.1:{reserved.getsockname()[1]}", 1)
    assert "Start one with `dask scheduler`" in result.err


def test_the_doctor_checks_each_device_and_can_fail(run, cupy, monkeypatch):
    assert "accuracy on cuda:0: within" in run("doctor").out
    with replaced_cupy(None):
        assert "cupy package is not installed" in run("doctor").out
    monkeypatch.setattr(doctor, "_largest_error", lambda device: np.nan)
    assert "WRONG" in run("doctor", 1).out
