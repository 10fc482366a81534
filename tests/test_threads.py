"""Threads that share a model get what they would get one after the other."""

import copy
import pickle
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from gpu_krls import KRLS, Forecaster, KRLSBatch, load
from gpu_krls.fixed_point import SVMSGD
from gpu_krls.models import locking
from tests.support import smooth_problem

X, y = smooth_problem(420)
SERIES = np.sin(np.arange(420) / 3) + y / 5
STEPS = [slice(start, start + n) for start, n in ((220, 1), (221, 70), (291, 3), (294, 126))]


@pytest.fixture(autouse=True)
def _switch_often():
    interval = sys.getswitchinterval()
    sys.setswitchinterval(1e-5)
    yield
    sys.setswitchinterval(interval)


def kinds(device):
    """For each: a trained model, how it learns more rows, and what it is asked by thread n."""
    tracker = {"method": "tracker", "max_dictionary": 20, "device": device}
    batch = KRLSBatch([0.5, 2], 1e-2, device=device)
    batch.update(X[:220], y[:220])
    return {
        "KRLS": lambda: (
            KRLS(0.5, 1e-2, device=device).fit(X[:220], y[:220]),
            lambda model, rows: model.partial_fit(X[rows], y[rows]),
            lambda model, n: model.predict(X[: 1 + n % 2 * 130]),
        ),
        "KRLS, refitted": lambda: (
            KRLS(device=device).fit(X[:220], y[:220]),
            lambda model, rows: model.fit(X[rows], np.c_[y, y][rows, : rows.start % 2 + 1]),
            lambda model, n: model.predict(X[: 1 + n]),
        ),
        "tracker": lambda: (
            KRLS(**tracker).fit(X[:220], y[:220]),
            lambda model, rows: model.partial_fit(X[rows], y[rows]),
            lambda model, n: model.predict(X[: 1 + n], return_std=True),
        ),
        "KRLSBatch": lambda: (
            batch,
            lambda model, rows: model.update(X[rows], y[rows]),
            lambda model, n: model.predict(X[: 1 + n % 2 * 50]),
        ),
        "Forecaster": lambda: (
            Forecaster(4, 2, **tracker).fit(SERIES[:220]),
            lambda model, rows: model.update(SERIES[rows]),
            lambda model, n: model.predict(True) if n % 2 else model.predict_interval(),
        ),
        "SVMSGD": lambda: (
            SVMSGD(epochs=1).fit(X[:220], y[:220] > 0),
            lambda model, rows: model.fit(X[: rows.stop], y[: rows.stop] > 0.2),
            lambda model, n: model.decision_function(X[: 1 + n]),
        ),
    }


def race(model, learn, ask, n_threads=4):
    """Every answer must be the bits that one of the states gives, and none may go back in time."""
    twin, states = copy.deepcopy(model), []
    for rows in [*STEPS, None]:
        states.append([np.asarray(ask(twin, n)).tobytes() for n in range(n_threads)])
        if rows is not None:
            learn(twin, rows)
    done, started = threading.Event(), threading.Barrier(n_threads + 1)

    def keep_asking(n):
        started.wait()
        answers, expected = [], [state[n] for state in states]
        while len(answers) < 5 or not done.is_set():
            answers.append(expected.index(np.asarray(ask(model, n)).tobytes()))
        return [*answers, expected.index(np.asarray(ask(model, n)).tobytes())]

    with ThreadPoolExecutor(n_threads) as pool:
        futures = [pool.submit(keep_asking, n) for n in range(n_threads)]
        started.wait()
        try:
            for rows in STEPS:
                learn(model, rows)
                ask(model, 0)
        finally:
            done.set()
        for future in futures:
            assert future.result() == sorted(future.result())
            assert future.result()[-1] == len(STEPS)


@pytest.mark.parametrize(
    "kind", ["KRLS", "KRLS, refitted", "tracker", "KRLSBatch", "Forecaster", "SVMSGD"]
)
def test_a_prediction_is_from_before_an_update_or_after_it(device, kind):
    race(*kinds(device)[kind]())


@pytest.mark.parametrize("kind", ["KRLS", "KRLSBatch", "Forecaster"])
def test_a_copy_is_from_before_an_update_or_after_it(kind, tmp_path):
    model, learn, ask = kinds("cpu")[kind]()

    def saved(model):
        model.save(tmp_path / f"{threading.get_ident()}")
        return load(tmp_path / f"{threading.get_ident()}", "cpu")

    ways = [copy.copy, copy.deepcopy, lambda model: pickle.loads(pickle.dumps(model)), saved]
    race(model, learn, lambda model, n: ask(ways[n](model), 0))


def test_a_lock_goes_with_its_model():
    model = KRLS().fit(X, y)
    number = id(model)
    assert number in locking._locks
    del model
    assert number not in locking._locks
