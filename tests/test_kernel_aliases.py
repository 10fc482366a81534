""" "rbf" is "gaussian" wherever a kernel is named."""

import numpy as np
import pandas as pd
import pytest

from gpu_krls import KRLS, Forecaster, KRLSBatch, SweepCV, load
from gpu_krls.reference import Kernel
from tests.support import assert_close, smooth_problem

X, y = smooth_problem(80)
PLAIN = {"width": 2, "threshold": 0.01}


def predict_tuned(kernel):
    return KRLS(kernel=kernel).fit(X, y).predict(X)


def predict_by_id(kernel):
    frame = pd.DataFrame(X, columns=list("uvw")).assign(shop=["a", "b"] * 40)
    model = KRLS(kernel="gaussian", id_col="shop", series_settings={"a": {"kernel": kernel}})
    return model.fit(frame, y).predict(frame)


def predict_batch(kernel):
    return KRLSBatch(**PLAIN, kernel=["laplace", kernel]).update(X, y)


def predict_series(kernel):
    return Forecaster(lags=3, horizon=2, kernel=kernel).fit(y).predict()


def score_grid(kernel):
    sweep = SweepCV(KRLS(**PLAIN), {"kernel": [kernel, "laplace"]}, cv=2).fit(X, y)
    return sweep.cv_results_["mean_test_score"]


def evaluate_reference(kernel):
    return Kernel(2, kernel)(X, X[0])


@pytest.mark.parametrize(
    "compute",
    [predict_tuned, predict_by_id, predict_batch, predict_series, score_grid, evaluate_reference],
)
def test_rbf_gives_the_results_of_gaussian(compute):
    assert_close(compute("rbf"), compute("gaussian"), 0)


def test_command_saves_rbf_with_the_id_of_gaussian(run):
    pd.DataFrame(X, columns=list("uvw")).assign(y=y).to_csv("a.csv", index=False)
    run("sweep a.csv --features all --kernel rbf --width 1,2 --threshold 0.01 --save model")
    model = load("model")
    np.testing.assert_array_equal(model.specs_.kernel, [0])
    assert model.settings_["kernel"] == "gaussian"
