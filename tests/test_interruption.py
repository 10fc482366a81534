"""Ctrl-C at any moment leaves a model that can go on, and that says from where."""

import itertools
import os
import signal
import sys
import threading

import numpy as np
import pandas as pd
import pytest

from gpu_krls import DataWarning, Forecaster, KRLSBatch
from gpu_krls.interruption import signals_held
from tests.support import ROOT, assert_close, long_table, smooth_problem, waves

PACKAGE = str(ROOT / "gpu_krls")


@pytest.fixture(autouse=True)
def _ctrl_c_raises():
    """A background job inherits an ignored SIGINT."""
    previous = signal.signal(signal.SIGINT, signal.default_int_handler)
    yield
    signal.signal(signal.SIGINT, previous)


def interrupted_at(line, work):
    """Sends Ctrl-C at the given count of the package's lines. Returns how many ran."""
    count = itertools.count()

    def trace(frame, event, _):
        if not frame.f_code.co_filename.startswith(PACKAGE):
            return None
        if event == "line" and next(count) == line:
            signal.raise_signal(signal.SIGINT)
        return trace

    sys.settrace(trace)
    try:
        work()
    except KeyboardInterrupt:
        assert line is not None
    else:
        assert line is None or next(count) <= line, "the interrupt was lost"
    finally:
        sys.settrace(None)
    return next(count)


def moments(work, count):
    total = interrupted_at(None, work)
    return np.linspace(0, total - 1, count).astype(int).tolist()


def growing_and_promoted(device):
    return KRLSBatch([0.4, 2], [1e-3, 1e-9], ["auto", 0], max_dictionary=[2000, 20], device=device)


def sorted_problem():
    X, y = smooth_problem(260, 2)
    order = np.argsort(X[:, 0])
    return X[order], y[order]


def assert_goes_on(batch, X, y, expected):
    mask = np.arange(len(X)) >= batch.samples_seen[:, None]
    batch.update(X, y, mask)
    assert batch.samples_seen.tolist() == [len(X)] * 2
    assert batch.status.tolist() == expected.status.tolist()
    assert_close(batch.predict(X), expected.predict(X), 1e-4)


def test_a_batch_goes_on_from_samples_seen(device):
    (X, y), expected = sorted_problem(), growing_and_promoted(device)
    expected.update(X, y)

    def started():
        batch = growing_and_promoted(device)
        batch.update(X[:2], y[:2])
        return batch, lambda: batch.update(X[2:], y[2:])

    stops = set()
    for line in moments(started()[1], 20):
        batch, update = started()
        interrupted_at(line, update)
        stops.add(batch.samples_seen[0])
        assert_goes_on(batch, X, y, expected)
    assert len(stops) > 1


@pytest.mark.parametrize("moment", ["before_launch", "before_wait"])
def test_a_block_that_is_cut_off_between_any_two_launches_commits_nothing(emulator, moment):
    (X, y), expected = sorted_problem(), growing_and_promoted("cuda")
    expected.update(X, y)
    assert expected.status.tolist() == ["ok", "promoted"]
    for stop in range(14, 34) if moment == "before_launch" else range(5):
        batch, calls = growing_and_promoted("cuda"), itertools.count()
        batch.update(X[:70], y[:70])

        def interrupt(*_, calls=calls, stop=stop):
            if next(calls) == stop:
                raise KeyboardInterrupt

        setattr(emulator, moment, interrupt)
        with pytest.raises(KeyboardInterrupt), emulator.cuda.Stream(non_blocking=True):
            batch.update(X[70:], y[70:])
        assert_goes_on(batch, X, y, expected)


@pytest.mark.parametrize("n_new", [2, 260])
@pytest.mark.parametrize("calibration", [30, 200])
def test_a_forecaster_has_learned_all_of_an_update_or_none(device, n_new, calibration):
    table = long_table(waves([60 + n_new] * 2))
    first, later = (table[(table.index % (60 + n_new) < 60) == side] for side in (True, False))

    def fitted():
        given = (
            {} if device == "cpu" else {"width": 5.0, "penalty": 0.01}
        )  # for the emulator's speed
        model = Forecaster(3, 1 + (n_new == 2), calibration=calibration, device=device, **given)
        return model.fit(first)

    before, after = fitted(), fitted().update(later)
    outcomes = set()
    for line in moments(lambda model=fitted(): model.update(later), 25):  # noqa: B008
        model = fitted()
        interrupted_at(line, lambda model=model: model.update(later))
        is_done = model.learned_until_[0] == later["ds"].max()
        assert model.learned_until_.equals((after if is_done else before).learned_until_)
        pd.testing.assert_frame_equal(model.predict(), (after if is_done else before).predict())
        pd.testing.assert_frame_equal(
            model.update(later).predict_interval(), after.predict_interval(), check_exact=True
        )
        outcomes.add(is_done)
    assert outcomes == {False, True}


def test_a_long_update_stops_at_once_and_leaves_the_forecaster_as_it_was(monkeypatch):
    values = np.sin(np.arange(900) / 3)
    model = Forecaster(4, 3).fit(values[:250])
    before, calls, train = model.predict(), [], type(model._streams.engine).train

    def interrupting(*arguments):
        calls.append(train(*arguments))
        if len(calls) == 1:
            signal.raise_signal(signal.SIGINT)

    with monkeypatch.context() as patch:
        patch.setattr(type(model._streams.engine), "train", interrupting)
        with pytest.raises(KeyboardInterrupt):
            model.update(values[250:])
    assert (len(calls), model.learned_until_) == (1, 249)
    assert_close(model.predict(), before, 0)


def test_learned_until_counts_rows_without_a_value():
    values = np.sin(np.arange(400) / 5)
    values[297:300] = np.nan
    model = Forecaster(4, 2).fit(values[:300])
    assert model.update(values[model.learned_until_ + 1 :]).learned_until_ == 399
    days = pd.date_range("2020-01-01", periods=100)
    with pytest.warns(DataWarning, match="has no values"):
        model.fit(pd.DataFrame({"full": values[:100], "empty": np.nan}, days))
    assert list(model.learned_until_) == [days[-1]] * 2


def test_held_signals_reach_their_own_handlers_afterwards():
    events = []
    previous = signal.signal(signal.SIGTERM, lambda *_: events.append("handled"))
    try:
        with signals_held():
            with signals_held():
                os.kill(os.getpid(), signal.SIGTERM)
            events.append("finished")
    finally:
        signal.signal(signal.SIGTERM, previous)
    assert events == ["finished", "handled"]
    assert signal.getsignal(signal.SIGINT) is signal.default_int_handler


def test_other_threads_hold_nothing():
    def hold():
        with signals_held():
            seen.append(signal.getsignal(signal.SIGINT))

    seen, thread = [], threading.Thread(target=hold)
    thread.start(), thread.join()
    assert seen == [signal.default_int_handler]
