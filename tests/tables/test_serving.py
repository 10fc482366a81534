"""The short paths for a few rows give what the general path gives."""

import datetime
import warnings

import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st

from gpu_krls import KRLS
from gpu_krls.data import features
from tests.support import assert_close, smooth_problem

RANDOM = np.random.default_rng(0)
FRAME = pd.DataFrame(
    {
        "x": np.where(RANDOM.random(120) < 0.1, np.nan, RANDOM.normal(size=120)),
        "shop": RANDOM.choice(["a", "b", "007"], 120),
        "colour": RANDOM.choice(["red", "Dark blue", None], 120),
        "day": pd.date_range("2024", periods=120),
    }
)
TARGETS = FRAME["x"].fillna(2) + 3 * (FRAME["colour"] == "red") + np.arange(120) / 50
CELLS = {
    "x": [0.5, 2, True, None, np.nan, np.float32(1.5), "1.5", np.inf],
    "shop": ["a", " b", "007", 7, 7.0, "A", "new", None],
    "colour": ["red", "RED ", "dark  blue", "green", "", None, np.nan, "NA", 3],
    "day": [
        *(pd.Timestamp("2024-02-03 12:00"), pd.Timestamp("2024-02-03", tz="Asia/Tokyo")),
        *(datetime.date(2024, 2, 3), "2024-02-03", pd.NaT, None),
    ],
}


@pytest.fixture(scope="module", params=[None, "shop"])
def model(request):
    return KRLS(width=2, penalty=0.01, id_col=request.param).fit(FRAME, TARGETS)


def predict_first_row(model, X):
    """Return the prediction and its std, or the error's type. Also the number of warnings."""
    with warnings.catch_warnings(record=True, action="always") as caught:
        try:
            return np.array(model.predict(X, return_std=True))[:, 0], len(caught)
        except ValueError as error:
            return type(error), 0


@given(st.fixed_dictionaries({name: st.sampled_from(cells) for name, cells in CELLS.items()}))
def test_one_row_is_read_as_it_is_among_others(model, row):
    expected, expected_warnings = predict_first_row(model, [row, row])
    for X in row, [row], pd.DataFrame([row], columns=FRAME.columns):
        result, warning_count = predict_first_row(model, X)
        assert warning_count == expected_warnings
        if isinstance(expected, type):
            assert result is expected
        else:
            assert_close(result, expected, 1e-9)


def test_a_usual_row_needs_no_table(model, monkeypatch):
    expected = model.predict(FRAME)[:1]
    monkeypatch.setattr(features, "table_of", None)
    for X in FRAME[:1], FRAME.iloc[0].to_dict():
        assert_close(model.predict(X), expected, 1e-9)


@pytest.mark.parametrize("id_col", [None, 0])
def test_an_automatic_model_on_a_gpu_answers_a_few_host_rows_without_it(emulator, id_col):
    X, y = smooth_problem(100)
    X[:, 0] = np.arange(100) % 2
    model = KRLS(1.5, penalty=0.01, id_col=id_col).fit(emulator.asarray(X), y)
    for _ in range(2):
        expected = emulator.asnumpy(model.predict(emulator.asarray(X[:2])))
        for _ in range(70):  # A model that has just learned waits before it is copied.
            model.predict(X[:2])
        emulator.launches.clear()
        assert_close(model.predict(X[:2]), expected, 1e-9)
        assert not emulator.launches.total()
        assert model.device_ == "cuda:0"
        model.partial_fit(X[:2], y[:2] + 1)
