"""The methods knlms, quantized and extended, on every engine and through every interface."""

import json

import numpy as np
import pytest
from sklearn.metrics.pairwise import rbf_kernel
from sklearn.model_selection import GridSearchCV

from gpu_krls import KRLS, Forecaster, KRLSBatch, ModelFailedWarning, SweepCV, load
from gpu_krls.reference import reference_for
from tests.support import assert_close, kafbox_drift, rmse, shared_file, smooth_problem

FAMILY = ["knlms", "quantized", "extended"]
EXTENDED = {"method": "extended", "transition": 0.999, "forgetting": 0.995, "drift": 1e-3}


def test_matches_kafbox(device):
    X, y, _ = kafbox_drift()
    expected = np.genfromtxt(shared_file("expected/kafbox_family.csv"), delimiter=",", names=True)
    knlms = KRLSBatch(2, method="knlms", step=0.5, coherence=0.9, ridge=1e-2, device=device)
    assert_close(knlms.update(X, y)[0], expected["knlms"], 1e-9)
    assert knlms.dictionary_size.tolist() == [69]
    extended = KRLSBatch(2, ridge=1e-2, max_dictionary=len(X), device=device, **EXTENDED)
    assert_close(extended.update(X, y)[0], expected["extended"], 1e-5)


def closed_form(X, y, new, radius, penalty, gamma):
    entries, nearest = [0], []
    for row, x in enumerate(X):
        distances = np.linalg.norm(X[entries] - x, axis=1)
        entries += [row] * bool(distances.min() > radius)
        nearest.append(len(entries) - 1 if distances.min() > radius else distances.argmin())
    system = np.bincount(nearest)[:, None] * rbf_kernel(X[entries], gamma=gamma)
    alpha = np.linalg.solve(system + penalty * np.eye(len(entries)), np.bincount(nearest, y))
    return rbf_kernel(new, X[entries], gamma=gamma) @ alpha


@pytest.mark.parametrize("penalty", [1e-2, 1e-5])
def test_a_long_quantized_stream_has_its_closed_form(device, penalty):
    X, y = smooth_problem(30_000 if device == "cpu" else 500, 2)
    batch = KRLSBatch(1.5, method="quantized", radius=0.4, penalty=penalty, device=device)
    batch.update(X, y)
    assert_close(batch.predict(X[:50])[0], closed_form(X, y, X[:50], 0.4, penalty, 1 / 4.5), 1e-5)
    assert batch.state().counts.sum() == len(X)


def test_a_radius_is_in_scaled_units_whatever_the_widths(device):
    X, y = smooth_problem(150, 2)
    model = KRLS([0.5, 4], method="quantized", radius=0.5, device=device).fit(X * [1, 1000], y)
    plain = KRLSBatch(method="quantized", radius=0.5, device="cpu")
    plain.update(X / X.std(axis=0), y)
    assert model.state().counts.tolist() == plain.state().counts.tolist()


@pytest.mark.parametrize(
    ("limit", "kernel", "linear"),
    [(1, "gaussian", 0), (16, "matern32", 0.5), (140, "gaussian", 0), (20, "polynomial", 0)],
)
def test_matches_the_reference(device, limit, kernel, linear):
    X, Y = smooth_problem(limit + 90, 4, outputs=2)
    own = {"max_dictionary": limit, "kernel": kernel, "linear": linear, "device": device}
    batch = KRLSBatch(1.5, method=FAMILY, radius=["auto", 0.9, "auto"], **own)
    online = np.hstack([batch.update(X[part], Y[part]) for part in (slice(1), slice(1, -10))])
    for model in range(3):
        reference = reference_for(batch._engine.specs, model)
        assert_close(online[model], reference.update(X[:-10], Y[:-10]), 1e-6)
        assert_close(batch.predict(X[-10:])[model], reference.predict(X[-10:]), 1e-6)
        assert_close(batch.predict(X[-1:])[model], reference.predict(X[-1:]), 1e-6)
        assert_close(batch.state(model).dictionary, reference.dictionary, 0)
    std = batch.select([2]).predict(X[-10:], return_std=True)[1]
    assert_close(std[0], reference.predict_std(X[-10:]), 1e-6)


@pytest.mark.parametrize("settings", [EXTENDED, {"method": "extended"}, {"method": "knlms"}])
def test_a_full_dictionary_still_learns_a_late_change(settings):
    X, y = smooth_problem(30_000, 2)
    y[-3000:] *= -1
    online = KRLSBatch(1.0, max_dictionary=60, device="cpu", **settings).update(X, y)[0]
    assert rmse(online[-1000:], y[-1000:]) < 0.3 * y.std()


def test_an_overflow_fails_only_its_own_model(device):
    X, y = (np.stack([part] * 3) for part in smooth_problem(20))
    X[:2, 9] = 1e200
    batch = KRLSBatch(kernel="polynomial", method=FAMILY[:2] + FAMILY[:1], device=device)
    with pytest.warns(ModelFailedWarning):
        batch.update(X, y)
    assert batch.status.tolist() == ["failed", "failed", "ok"]


def test_a_saved_batch_goes_on_as_it_would_have(device, tmp_path):
    X, Y = smooth_problem(120, outputs=2)
    batch = KRLSBatch(method=[*FAMILY, "ald"], max_dictionary=40, device=device)
    batch.update(X[:70], Y[:70])
    batch.save(tmp_path / "model")
    later = load(tmp_path / "model", device=device).update(X[70:], Y[70:])
    assert_close(later, batch.update(X[70:], Y[70:]), 1e-12)


def test_knlms_holds_no_matrix():
    X, y = smooth_problem(3000, 6)
    batch = KRLSBatch(0.5, method="knlms", n_models=4, memory_limit=2**20, device="cpu")
    batch.update(X, y)
    assert batch.dictionary_size.tolist() == [2000] * 4


def test_a_sweep_scores_them_as_grid_search_does(device):
    X, y = smooth_problem(90)
    grid = [
        {"method": ["knlms"], "step": [0.1, 1]},
        {"method": ["quantized"], "penalty": [1e-3, 1], "radius": [0.5]},
        {"method": ["extended"], "drift": [0, 10], "max_dictionary": [20]},
    ]
    sweep = SweepCV(KRLS(1.0), grid, cv=2, device=device).fit(X, y)
    expected = GridSearchCV(KRLS(1.0, device="cpu"), grid, cv=2).fit(X, y).cv_results_
    assert_close(sweep.cv_results_["mean_test_score"], expected["mean_test_score"], 1e-8)
    assert all(one.agrees for one in sweep.verify(range(6)))


@pytest.mark.parametrize("method", FAMILY)
def test_a_forecaster_and_the_command_take_it(run, method):
    y = np.sin(np.arange(600) / 2) ** 3
    model = Forecaster(6, method=method, width=2).fit(y[:500]).update(y[500:-1])
    assert_close(model.predict(), y[-1:], 0.1)
    np.savetxt("a.csv", y, header="y", comments="")
    found = json.loads(run(f"sweep a.csv --method {method} --lags 6 --json --save model").out)
    assert found["best_rmse"] < found["baselines"]["last value"]
    assert load("model").method == method


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"method": "quantized", "penalty": 0}, "penalty must be above 0"),
        ({"method": "quantized", "ridge": 0.1}, "ridge is a setting of method 'ald' or"),
        ({"method": "knlms", "ridge": 0}, "ridge must be above 0"),
        ({"method": "knlms", "step": 2}, "step must be above 0 and below 2"),
        ({"radius": 0.1}, "radius is a setting of method 'quantized'"),
    ],
)
def test_a_setting_that_cannot_be_is_named(settings, message):
    with pytest.raises(ValueError, match=message):
        KRLSBatch(**settings)


def test_the_command_gives_each_method_its_own_settings(run):
    np.savetxt("a.csv", np.sin(np.arange(300) / 2) ** 3, header="y", comments="")
    common = "a.csv --lags 4 --width 2 --difference 0"
    own = "--step 1 --coherence 0.8 --radius 0.2 --transition 0.99 --drift 0.5"
    found = json.loads(run(f"sweep {common} --method {','.join(FAMILY)} {own} --json").out)
    tried = {pair for row in found["results"] for pair in row["params"].items()}
    assert {("step", 1), ("coherence", 0.8), ("radius", 0.2), ("transition", 0.99)} < tried
    assert ("drift", 0.5) in tried
    lines = (f"backtest {common} --method knlms --step 9 --step-size {size}" for size in (0.01, 1))
    slow, quick = (run(line).out for line in lines)
    assert slow != quick
