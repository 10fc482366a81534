"""KRLSBatch refuses bad input before any state changes."""

import numpy as np
import pytest
from sklearn.metrics.pairwise import rbf_kernel

from gpu_krls import KRLSBatch
from tests.support import assert_close, smooth_problem

X, y = smooth_problem(20)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"width": [1, 0]}, r"width\[1\] must be above 0"),
        ({"width": np.nan}, "width must be above 0"),
        ({"width": []}, "width must be one value or one per model"),
        ({"threshold": 1}, "threshold must be above 0 and below 1"),
        ({"threshold": "0.1"}, "threshold must be"),
        ({"ridge": -1}, "ridge must be"),
        ({"kernel": "sigmoid"}, "kernel must be one of gaussian"),
        ({"max_dictionary": 2.5}, "max_dictionary must be a whole number"),
        ({"width": [1, 2], "threshold": [0.1] * 3}, "width for 2, threshold for 3"),
        ({"width": [1, 2], "n_models": 3}, "width for 2, n_models for 3"),
        ({"n_models": 0}, "n_models must be"),
        ({"precision": "half"}, "precision must be"),
        ({"device": "gpu"}, "device must be"),
        ({"memory_limit": "1GB"}, "memory_limit must be"),
        ({"method": "tracker", "threshold": 0.1}, "threshold is a setting of .* not of .*tracker"),
        ({"forgetting": 0.9}, "forgetting is a setting of .* not of .*ald"),
        ({"method": "sliding_window", "ridge": 0}, "ridge must be above 0 for .*sliding_window"),
        ({"method": "tracker", "forgetting": 0}, "forgetting must be above 0"),
    ],
)
def test_an_impossible_setting_is_named(settings, message):
    with pytest.raises(ValueError, match=message):
        KRLSBatch(**settings)


def spoiled(array, row, value):
    array = array.copy()
    array[row] = value
    return array


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ((spoiled(X, 7, np.nan), y), "X has NaN or infinity in row 7"),
        ((X, spoiled(y, 19, -np.inf)), "y has NaN or infinity in row 19"),
        ((X, np.ma.masked_equal(y, y[4])), "y has NaN or infinity in row 4"),
        ((np.stack([X, spoiled(X, 3, np.inf)]), np.stack([y, y])), "row 3 of model 1"),
        ((X[:0], y[:0]), "X is empty"),
        ((X[:, 0], y), r"X must be \(rows, inputs\)"),
        ((X[:, :2], y), "X has 2 columns, but the batch has 3"),
        ((X, y[:5]), r"y must be of shape \(20,\)"),
        ((X, np.stack([y, y])), "y must be of shape"),
        ((X, np.c_[y, y]), "y has 2 outputs, but the batch has 1"),
        ((np.stack([X] * 3), np.stack([y] * 3)), "X has data for 3 models, but the batch has 2"),
        ((X, None), "y must be an array"),
        ((X + 1j, y), "X must be an array of real numbers"),
        ((X.astype(str), y), "X must be an array of real numbers"),
        ((X, y, np.ones((2, 20))), "mask must be booleans"),
        ((X, y, np.ones((3, 20), bool)), "mask must be booleans"),
    ],
)
def test_bad_data_is_named_and_changes_nothing(arguments, message):
    batch = KRLSBatch([1, 2])
    batch.update(X, y)
    before = batch.predict(X)
    with pytest.raises(ValueError, match=message):
        batch.update(*arguments)
    assert_close(batch.predict(X), before, 0)


def test_a_refused_first_call_fixes_no_shape():
    batch = KRLSBatch(memory_limit=10**5)
    with pytest.raises(MemoryError):
        batch.update(np.stack([X] * 50), np.stack([y] * 50))
    assert batch.update(X[:, :2], y).shape == (1, 20)


def test_an_untrained_batch_says_so():
    with pytest.raises(ValueError, match="learned nothing yet"):
        KRLSBatch().state()


def test_plain_least_squares_has_no_deviation():
    batch = KRLSBatch()
    batch.update(X, y)
    with pytest.raises(ValueError, match="return_std needs a penalty above 0 or method='tracker'"):
        batch.predict(X, return_std=True)


@pytest.mark.parametrize("method", ["ald", "fixed_budget", "knlms"])
@pytest.mark.parametrize("precision", ["mixed", "single"])
def test_many_outputs_are_predicted_as_each_alone(method, precision):
    Y = np.sin(X[:90, :1] * np.linspace(0, 2, 71))
    own = {"method": method, "ridge": 0.1, "max_dictionary": 37, "precision": precision}
    batch = KRLSBatch(device="cpu", **own)
    batch.update(X[:90], Y)
    state = batch.state()
    expected = rbf_kernel(X[:45], state.dictionary, 0.5) @ state.weights
    for count in 45, 3, 1:
        assert_close(batch.predict(X[:count])[0], expected[:count], 1e-4)
