"""The models in tests/fixtures, which every later release must open, and their data."""

import numpy as np

from gpu_krls import KRLS, AutoForecaster, Forecaster, KRLSBatch, KRLSClassifier
from tests.support import long_table, waves

_T = np.arange(120)
X = np.c_[np.sin(_T / 3), np.cos(_T / 7), _T / 40]
Y = np.c_[np.sin(X.sum(axis=1)), X[:, 0] * X[:, 1]]
TABLE = long_table(waves([70, 50, 45]))
EARLY = TABLE["ds"] < "2021-02-10"


def new_model(kind, device="cpu"):
    if kind == "batch":
        methods = ["ald", "ald", "sliding_window", "fixed_budget", "tracker"]
        ridges, sizes = ["auto", 0, 0.1, 0.1, 0.1], [99, 4, 9, 9, 9]
        return KRLSBatch(
            [1, 30, 1, 1, 1],
            ["auto", 1e-9, *["auto"] * 3],
            ridges,
            max_dictionary=sizes,
            method=methods,
            device=device,
        )
    if kind == "family":
        return KRLSBatch(method=["knlms", "quantized", "extended"], max_dictionary=9, device=device)
    if kind == "ids":
        return KRLS(2, penalty=0.01, id_col=3, device=device)
    if kind == "krls":
        return KRLS([1, 2, 3], kernel="matern32", calibration=80, adaptive=False, device=device)
    if kind == "adaptive":
        return KRLS(calibration=50, device=device)
    if kind == "local":
        return KRLS(
            2, penalty=0.01, max_dictionary=20, local_models=1, calibration=50, device=device
        )
    if kind == "classifier":
        return KRLSClassifier(width=2, penalty=0.1, class_weight={"up": 2}, device=device)
    if kind == "auto":
        return AutoForecaster(2, device=device)
    own = {"s1": {"lags": 2, "difference": (1, 4)}}
    return Forecaster(3, 2, calibration=36, series_settings=own, device=device)


def _inputs(model):
    return np.c_[X, _T % 2] if isinstance(model, KRLS) and model.id_col else X


def teach(model, half):
    if isinstance(model, Forecaster | AutoForecaster):
        return model.update(TABLE[EARLY if half == 0 else ~EARLY])
    rows = slice(60 * half, 60 * half + 60)
    if isinstance(model, KRLSClassifier):
        return model.partial_fit(X[rows], np.where(Y[rows, 1] > 0, "up", "down"))
    (model.partial_fit if isinstance(model, KRLS) else model.update)(_inputs(model)[rows], Y[rows])
    return model


def answers(model):
    if isinstance(model, Forecaster | AutoForecaster):
        return model.predict_interval()[["forecast", "lower", "upper"]].to_numpy()
    if isinstance(model, KRLSClassifier):
        return model.predict_proba(X[::15])
    if getattr(model, "settings_", {}).get("adaptive"):
        return model.predict(_inputs(model)[::15], return_std=True)
    return model.predict(_inputs(model)[::15])
