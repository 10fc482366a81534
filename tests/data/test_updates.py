"""An update loses nothing, learns nothing twice, and saves nothing that looks wrong."""

import errno
import io
import os
import threading
import time
import zipfile
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st

from gpu_krls import KRLS, DataWarning, Forecaster, load, updating
from tests.support import assert_close, long_table, smooth_problem, waves

pytestmark = pytest.mark.filterwarnings("ignore:Times are missing")

SMALL = "--width 4 --threshold 1e-2 --lags 4 --difference 0"
SERIES = waves([330])["s0"].rename("sales").rename_axis("date").round(4)


def new_model(**settings):
    return Forecaster(4, 2, 0, width=4, threshold=0.01, precision="double", **settings)


@pytest.fixture
def saved(run):
    SERIES[:300].to_csv("a.csv")
    run(f"forecast a.csv {SMALL} --save model")
    return Path("model")


@pytest.mark.parametrize("late", [slice(320, 321), slice(290, 320)])
def test_late_values_are_learned_as_if_on_time(device, late):
    model = new_model(device=device, max_gap=30).fit(SERIES[:280])
    model.update(SERIES[280:322].drop(SERIES.index[late])).update(SERIES[late])
    straight = new_model(device=device).fit(SERIES[:322])
    assert model.samples_seen_ == straight.samples_seen_
    assert_close(model.predict(), straight.predict(), 1e-6)


def test_a_corrected_value_is_what_the_forecast_is_made_from():
    rising = 100 + SERIES.cumsum()
    model, straight = Forecaster(4, 2, 1).fit(rising[:300]), Forecaster(4, 2, 1).fit(rising[:301])
    wrong = model.update(rising[300:301] - 5).predict()
    with pytest.warns(DataWarning, match="replace the old"):
        model.update(rising[300:301])
    assert_close(model.predict(), straight.predict(), 0.3)
    assert np.abs(wrong - straight.predict()).min() > 3


@given(
    cuts=st.lists(st.integers(5, 115), min_size=1, max_size=4, unique=True), seed=st.integers(0, 9)
)
def test_a_young_series_may_arrive_in_any_order(cuts, seed):
    edges = [0, *sorted(cuts), 120]
    model = new_model(freq="D", max_gap=120)
    for part in np.random.default_rng(seed).permutation(len(cuts) + 1):
        model.update(SERIES[edges[part] : edges[part + 1]])
    assert_close(model.predict_interval(), new_model().fit(SERIES[:120]).predict_interval(), 1e-9)


def test_rows_too_old_to_take_in_are_named():
    with pytest.warns(DataWarning, match="older than the values that the model keeps"):
        new_model(calibration=50).fit(SERIES[20:]).update(SERIES[:20])


def test_part_of_a_summed_day_does_not_replace_the_whole():
    model = new_model(repeats="sum").fit(pd.concat([SERIES, SERIES]))
    with pytest.raises(ValueError, match="another sum"):
        model.update(SERIES[-1:])


@pytest.mark.parametrize(
    ("rows", "message", "way_out"),
    [
        ("2022-10-28,3.1", r"line 2.*2022-10-28 lies far ahead.*--max-gap 365", "--max-gap 365"),
        ("2021-10-28,3.1\n2021-12-29,3", "line 3.*2021-12-29 lies far ahead", "--max-gap 70"),
        ("2021-10-28,-999", "line 2.*-999 occurs 1 time,", "--missing=-999"),
        ("2021-10-28,3\n2021-10-29,9999", "line 3.*9999 occurs", "--missing=none"),
        ("2021-10-28,3\n2021-10-28,4", "line 3.*is repeated", "--repeats mean"),
    ],
)
def test_what_looks_wrong_is_refused_before_anything_is_saved(run, saved, rows, message, way_out):
    Path("b.csv").write_text(f"date,sales\n{rows}\n")
    before = saved.read_bytes()
    (line,) = run("update model b.csv", 1).err.splitlines()
    assert pd.Series([line]).str.contains(message).all(), line
    assert saved.read_bytes() == before
    with pytest.raises(ValueError, match=message.split("*")[1].removesuffix(".")):
        load(saved).update(pd.read_csv("b.csv"))
    run(f"update model b.csv {way_out}")
    assert saved.read_bytes() != before


@pytest.mark.parametrize(
    ("old", "new"), [("001", "1"), ("North Side", "north_side"), ("7", "7.0"), ("Zürich", "Zurich")]
)
def test_a_respelled_id_is_refused_and_a_new_one_named(old, new):
    model = new_model().fit(long_table({old: SERIES[:60], "b": SERIES[:60]}))
    with pytest.raises(ValueError, match=f"no such series, but has '{old}'"):
        model.update(long_table({new: SERIES[60:61]}))
    model.update(long_table({new: SERIES[60:61], old: SERIES[60:61], "c": SERIES[60:61]}))
    with pytest.warns(DataWarning, match=f"Series '{new}', 'c' has no run"):
        model.predict()


def test_reading_options_are_saved(run):
    def text(rows):
        lines = (f"{day:%m.%d.%Y}\t{1000 * v:,.0f}".replace(",", ".") for day, v in rows.items())
        return "\n".join(["17\t4", "Tag\tErlös", *lines, ""]).encode("cp1252")

    Path("a.txt").write_bytes(text(SERIES[:304]))
    Path("b.txt").write_bytes(text(SERIES[304:305]))
    reading = "--decimal , --encoding cp1252 --skip-rows 1 --header 1"
    run(f"forecast a.txt {SMALL} {reading} --save model")
    assert "learned 1 new sample" in run("update model b.txt").err
    assert_close(load("model").past_forecasts()["y"]["2021-11-01"], 1000 * SERIES.iloc[304], 1)


def test_two_updates_at_once_both_count(tmp_path):
    new_model().fit(long_table({"a": SERIES[:60], "b": SERIES[:60]})).save(path := tmp_path / "m")

    def update(name):
        with updating(path) as model:
            time.sleep(0.2)
            model.update(long_table({name: SERIES[60:70]}))

    threads = [threading.Thread(target=update, args=name) for name in "ab"]
    for step in threading.Thread.start, threading.Thread.join:
        list(map(step, threads))
    assert load(path).learned_until_.tolist() == [SERIES.index[69]] * 2


def test_a_save_that_would_lose_another_update_is_refused(saved):
    first, second = load(saved), load(saved)
    first.update(SERIES[300:305]).save(saved)
    first.update(SERIES[305:310]).save(saved)
    with pytest.raises(FileExistsError, match="changed since this model was loaded"):
        second.update(SERIES[300:302]).save(saved)
    assert load(saved).learned_until_ == SERIES.index[309]


@pytest.mark.parametrize("code", [errno.ENOSYS, errno.ENOLCK, errno.EOPNOTSUPP])
def test_without_locks_a_new_model_is_saved_and_an_update_is_refused(run, saved, monkeypatch, code):
    def refuse_lock(*_):
        raise OSError(code, os.strerror(code))

    load(saved).save(saved)  # It leaves a lock file, on which a soft lock would wait.
    monkeypatch.setattr(pytest.importorskip("fcntl"), "flock", refuse_lock)
    Forecaster(4).fit(SERIES[:100]).save(saved)
    model = load(saved).update(SERIES[100:105])
    with pytest.raises(OSError, match=r"lock .* cannot be taken") as caught:
        model.save(saved)
    assert caught.value.filename == str(saved.resolve())
    SERIES.to_csv("b.csv")
    assert "model: its lock .model.lock cannot be taken" in run("update model b.csv", 1).err
    assert load(saved).learned_until_ == SERIES.index[99]


def test_a_long_multibyte_file_name_is_saved_and_replaced(saved):
    path = saved.with_name("模" * 83 + ".krls")
    load(saved).save(path)
    with updating(path) as model:
        model.update(SERIES[300:305])
    assert load(path).learned_until_ == SERIES.index[304]


def test_a_share_on_which_a_locked_file_cannot_be_opened_again(saved, monkeypatch):
    fcntl, real_open = pytest.importorskip("fcntl"), io.open

    def smb_open(name, *args, **options):
        if str(name).endswith(str(saved)):
            with real_open(name, "rb") as probe:
                fcntl.flock(probe, fcntl.LOCK_SH | fcntl.LOCK_NB)
        return real_open(name, *args, **options)

    monkeypatch.setattr(io, "open", smb_open)
    monkeypatch.setattr("builtins.open", smb_open)
    stale = load(saved)
    with updating(saved) as model:
        model.update(SERIES[300:305])
    with pytest.raises(FileExistsError, match="changed since"):
        stale.save(saved)
    assert load(saved).learned_until_ == SERIES.index[304]


@pytest.mark.parametrize("error", [PermissionError, zipfile.BadZipFile])
def test_a_revision_that_cannot_be_read_allows_no_save(saved, monkeypatch, error):
    def refuse(_):
        raise error

    model, before = load(saved).update(SERIES[300:305]), saved.read_bytes()
    monkeypatch.setattr(zipfile.ZipFile, "infolist", refuse)
    with pytest.raises((PermissionError, FileExistsError)):
        model.save(saved)
    assert saved.read_bytes() == before


def test_a_model_whose_file_is_gone_is_saved_there_again(saved):
    model = load(saved)
    saved.unlink()
    model.save(saved)
    assert load(saved).learned_until_ == SERIES.index[299]


def test_a_read_only_model_is_not_replaced(run, saved):
    SERIES.to_csv("b.csv")
    before = saved.read_bytes()
    saved.chmod(0o444)
    assert "read-only" in run("update model b.csv", 1).err
    with pytest.raises(PermissionError, match="read-only"):
        load(saved).save(saved)
    assert saved.read_bytes() == before


@pytest.mark.skipif(
    os.name != "posix" or os.geteuid() != 0, reason="only root can give a file away"
)
@pytest.mark.parametrize("may_give_away", [True, False])
def test_a_model_keeps_its_owner(run, saved, monkeypatch, may_give_away):
    def refuse(*_):
        raise PermissionError

    os.chown(saved, 1234, 4321)
    if not may_give_away:
        monkeypatch.setattr(os, "chown", refuse)
    SERIES.to_csv("b.csv")
    run("update model b.csv")
    assert (saved.stat().st_uid, saved.stat().st_gid) == (1234, 4321)
    assert load(saved).learned_until_ == SERIES.index[-1]
    assert sorted(os.listdir()) == [".model.lock", "a.csv", "b.csv", "model"]


@pytest.mark.parametrize("digits", ["%.4f", "%.3f"])
def test_the_command_knows_the_undated_values_that_python_saw(run, digits):
    values = SERIES.to_numpy()
    new_model().fit(values[:290]).update(values[290:300]).save("model")
    np.savetxt("all.txt", values, digits)
    assert "learned 30 new" in run("update model all.txt").err
    np.savetxt("old.txt", values[10:50], digits)
    assert "learned 0 new" in run("update model old.txt").err


def test_python_knows_the_undated_values_that_the_command_saw(run):
    SERIES[:300].to_csv("a.csv", index=False)
    run(f"forecast a.csv {SMALL} --save model")
    before, values = load("model").samples_seen_, SERIES.to_numpy()
    for given_again in values, values[250:]:
        with pytest.warns(DataWarning, match="already learned"):
            assert load("model").update(given_again).samples_seen_ == before + 30
    assert load("model").update(values, all_new=True).samples_seen_ == before + 330


def test_a_cycle_or_an_old_value_that_comes_again_is_new(run):
    cycle = np.arange(70.0) % 7
    assert new_model().fit(cycle).update(cycle).learned_until_ == 139
    SERIES.to_frame().assign(shop="A").to_csv("a.csv", index=False)
    SERIES[100:101].to_frame().assign(shop="A").to_csv("b.csv", index=False)
    run(f"forecast a.csv {SMALL} --save model")
    assert "learned 1 new" in run("update model b.csv").err


@pytest.mark.parametrize("first", ["python", "command"])
def test_a_regressions_rows_are_known_by_the_columns_that_it_uses(run, first):
    X, y = smooth_problem(130)
    frame = pd.DataFrame(X, columns=list("abc")).assign(y=y)
    if first == "python":
        KRLS(threshold=0.01).fit(frame[:90][list("abc")], y[:90]).partial_fit(
            frame[90:100][list("abc")], y[90:100]
        ).save("model")
    else:
        frame[:100].assign(exported="2024-01-01").to_csv("a.csv")
        run("sweep a.csv --features all --width 2 --threshold 0.01 --save model")
    frame.assign(exported="2024-01-02").to_csv("b.csv", index=False)
    assert "learned 30 new" in run("update model b.csv --target y").err
    frame.round(5).to_csv("rounded.csv", index=False)
    assert "cannot tell which are new" in run("update model rounded.csv", 1).err
    frame[:1].assign(b=-999).to_csv("coded.csv", index=False)
    assert "-999 occurs" in run("predict model coded.csv", 1).err


def test_an_unnamed_index_is_no_feature(run):
    area = np.sort(np.random.default_rng(0).uniform(50, 200, 100))
    pd.DataFrame({"area": area, "price": 10 * area}).to_csv("a.csv")
    Path("new.csv").write_text("area\n180\n60\n")
    run("sweep a.csv --target price --features all --width 2 --penalty 1e-4 --save model")
    assert_close(
        pd.read_csv(io.StringIO(run("predict model new.csv").out))["prediction"], [1800, 600], 5
    )


@pytest.mark.parametrize(
    ("freq", "time"), [("ME", "2024-01-01"), ("MS", "2024-01-31"), ("D", "2024-01-01 23:59")]
)
def test_a_time_does_not_snap_into_another_month_or_day(freq, time):
    series = SERIES[:60].set_axis(pd.date_range(end="2023-12-31", periods=60, freq=freq))
    with pytest.raises(ValueError, match=f"{time}.* is out of step"):
        new_model().fit(series).update(pd.Series([3.0], pd.to_datetime([time])))


def test_a_lone_row_from_long_before_the_series_is_passed_over():
    model = new_model().fit(SERIES[:100])
    before = model.predict()
    with pytest.warns(DataWarning, match="older than the values"):
        model.update(pd.Series([3.0], pd.to_datetime(["2020-04-11"])))
    assert_close(model.predict(), before, 0)


def test_a_later_file_may_lack_the_header_some_series_or_any_open_day(run):
    wide = pd.DataFrame({"a": SERIES, "b": 2 * SERIES})[SERIES.index.day_of_week < 5]
    wide[:-3].to_csv("a.csv")
    run(f"forecast a.csv {SMALL} --target all --save model")
    wide[-3:-2].to_csv("b.csv", header=False)
    assert "learned 2 new samples" in run("update model b.csv").err
    wide[-2:-1][["b"]].to_csv("b.csv")
    assert "learned 1 new sample" in run("update model b.csv").err
    wide[-2:].to_csv("b.csv")
    assert "learned 3 new samples" in run("update model b.csv").err
    Path("b.csv").write_text("date,a,b\n2021-11-27,3,6\n")
    assert "all at closed times" in run("update model b.csv").err
