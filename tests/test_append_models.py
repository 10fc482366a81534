"""Models that are appended to a KRLSBatch learn as a batch of their own would."""

import pickle

import numpy as np
import pytest

import gpu_krls
from gpu_krls import KRLSBatch
from tests.support import assert_close, smooth_problem

X, Y = smooth_problem(60, outputs=2)


@pytest.mark.parametrize("row_count", [1, 30])
def test_new_models_start_empty_and_old_ones_continue(device, row_count):
    batch, old_models = (KRLSBatch([1, 2], penalty=0.1, device=device) for _ in range(2))
    for model in batch, old_models:
        model.update(X[:20], Y[:20])
        model.update(X[20:21], Y[20:21])
    settings = {"width": [3, 1, 1], "method": ["ald", "tracker", "knlms"], "penalty": "auto"}
    assert batch.append_models(3, **settings) is batch
    assert batch.samples_seen.tolist() == [21, 21, 0, 0, 0]
    assert not batch.predict(X[:4])[2:].any()
    new_models = KRLSBatch(**settings, device=device)
    for start in 21, 22:
        rows = X[start : start + row_count], Y[start : start + row_count]
        expected = np.vstack([old_models.update(*rows), new_models.update(*rows)])
        assert_close(batch.update(*rows), expected, 0)


@pytest.mark.parametrize("is_updated", [False, True])
@pytest.mark.parametrize(
    ("initial", "appended", "expected"),
    [
        ({"n_models": 2, "width": 3}, {}, {"width": 3, "threshold": "auto"}),
        ({"width": [1, 2]}, {"width": 4}, {"width": [1, 2, 4, 4]}),
        ({"width": [2, 2]}, {"ridge": 0.1}, {"width": [2] * 4, "ridge": ["auto"] * 2 + [0.1] * 2}),
        (
            {"width": [1, 2]},
            {"width": [[3, 4, 5]]},
            {"width": [[1] * 3, [2] * 3, *[[3, 4, 5]] * 2]},
        ),
        ({"n_models": 2, "width": [[1, 2, 3]]}, {}, {"width": [[1, 2, 3]]}),
        ({"n_inputs": [1, 2]}, {"n_inputs": [3, 1]}, {"n_inputs": [1, 2, 3, 1]}),
    ],
)
def test_get_params_describes_the_whole_batch(initial, appended, expected, is_updated):
    batch = KRLSBatch(**initial, device="cpu")
    if is_updated:
        batch.update(X[:1], Y[:1], np.zeros((2, 1), bool))
    params = batch.append_models(2, **appended).get_params()
    assert {name: params[name] for name in expected} == expected
    assert params["n_models"] == batch.n_models == 4
    assert_close(batch.update(X, Y), KRLSBatch(**expected, n_models=4).update(X, Y), 1e-12)


def test_defaults_that_depend_on_the_data_are_resolved():
    assert KRLSBatch().append_models(2).n_models == 3
    batch = KRLSBatch()
    batch.update(X.reshape(3, 20, 3), Y.reshape(3, 20, 2))
    assert batch.append_models(1, n_inputs=2).get_params()["n_inputs"] == [3, 3, 3, 2]


def test_appended_models_are_saved_selected_and_changed(device, tmp_path):
    batch = KRLSBatch(2.0, n_models=2, device=device)
    batch.update(X[:20], Y[:20])
    batch.append_models(2, width=np.array([1.0, 3.0]), kernel="laplace").set_params(threshold=0.05)
    batch.save(tmp_path / "batch.krls")
    copies = (
        gpu_krls.load(tmp_path / "batch.krls", device=device),
        pickle.loads(pickle.dumps(batch)),
    )
    selected = batch.select([3, 0])
    assert selected.get_params()["kernel"] == ["laplace", "gaussian"]
    expected = batch.update(X[20:], Y[20:])
    assert_close(selected.update(X[20:], Y[20:]), expected[[3, 0]], 0)
    for other in copies:
        assert other.get_params() == batch.get_params()
        assert_close(other.update(X[20:], Y[20:]), expected, 0)


@pytest.mark.parametrize(
    ("count", "settings", "message"),
    [
        (0, {"width": 1}, "count must be a whole number of at least 1"),
        (1.5, {"width": 1}, "count must be a whole number"),
        (1, {}, "differ in width"),
        (2, {"width": [1, 2, 3]}, "count is 2, but the settings have values for 3"),
        (1, {"width": -1}, "width must be above 0"),
        (1, {"width": [[1, 2]]}, "width has values for 2 inputs"),
        (1, {"width": 1, "n_inputs": 4}, "n_inputs"),
        (1, {"width": 1, "precision": "double"}, "'precision' is not a setting of a single model"),
        (1, {"width": 1, "forgetting": 0.9}, "forgetting is a setting of"),
    ],
)
@pytest.mark.parametrize("is_updated", [False, True])
def test_a_refused_call_changes_nothing(count, settings, message, is_updated):
    batch = KRLSBatch([[1, 1, 1], [1, 2, 3]], device="cpu")
    if is_updated:
        batch.update(X[:5], Y[:5])
    params = batch.get_params()
    with pytest.raises(ValueError, match=message):
        batch.append_models(count, **settings)
    assert batch.get_params() == params
    assert batch.update(X[:5], Y[:5]).shape == (2, 5, 2)
