"""AutoForecaster's updates, its saved files, and inputs that are known in advance."""

import pickle

import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st

from gpu_krls import AutoForecaster, DataWarning, OutlierWarning, load
from tests.auto.examples import hidden, promoted, weekly_sales
from tests.support import assert_close, rmse

SALES = weekly_sales(120)


@pytest.mark.filterwarnings("ignore::gpu_krls.DataWarning")
@given(
    cuts=st.lists(st.integers(2, 59), min_size=1, max_size=4, unique=True), seed=st.integers(0, 9)
)
def test_the_order_of_updates_changes_nothing(cuts, seed):
    edges = [0, *sorted(2 * cut for cut in cuts), 120]
    model = AutoForecaster(3, freq="D", max_gap=200)
    for part in np.random.default_rng(seed).permutation(len(edges) - 1):
        model.update(SALES[edges[part] : edges[part + 1]])
    assert_close(model.predict(), AutoForecaster(3).fit(SALES).predict(), 0)


def test_a_corrected_value_is_as_if_it_had_always_been_so():
    model = AutoForecaster(3).fit(SALES.mask(SALES.index == "2023-02-01", 170))
    with pytest.warns(DataWarning, match="replace the old"):
        model.update(SALES["2023-02-01":"2023-02-01"])
    assert_close(model.predict_interval(), AutoForecaster(3).fit(SALES).predict_interval(), 0)


def test_the_history_is_bounded(tmp_path):
    y = np.random.default_rng(0).normal(size=9000)
    model = AutoForecaster().fit(y[:3000]).update(y[3000:])
    assert_close(model.predict(), AutoForecaster().fit(y[-2000:]).predict(), 0)
    model.save(tmp_path / "model")
    assert np.load(tmp_path / "model")["values"].shape == (2000, 1)
    with pytest.warns(DataWarning, match="already learned"):
        assert load(tmp_path / "model").update(y).samples_seen_ == 9000


def test_a_wild_value_is_named_once_and_believed_when_it_lasts():
    model, high = AutoForecaster().fit(SALES[:100]), SALES[100:105] * 10
    with pytest.warns(OutlierWarning):
        assert model.update(high[:1]).predict().item() < 300
    assert model.update(high[1:]).predict().item() > 1500
    assert model.outliers_.empty


@pytest.mark.parametrize("copy", ["saved", "pickled"])
def test_a_copy_forecasts_and_goes_on_alike(tmp_path, copy):
    table = promoted()
    model = AutoForecaster(4, (7,)).fit(hidden(table[:204], 4))
    model.save(tmp_path / "model")
    other = load(tmp_path / "model") if copy == "saved" else pickle.loads(pickle.dumps(model))
    for _ in range(2):
        pd.testing.assert_frame_equal(other.predict_interval(), model.predict_interval())
        for one in model, other:
            one.update(hidden(table, 4))


def test_the_horizon_can_change_after_a_fit():
    model = AutoForecaster(2, None).fit(SALES).set_params(horizon=5, season="auto")
    assert_close(model.predict(), AutoForecaster(5).fit(SALES).predict(), 0)


def test_a_refused_fit_or_update_changes_nothing():
    model = AutoForecaster(2).fit(SALES)
    before = model.predict()
    with pytest.raises(ValueError, match="has no values"):
        model.fit(SALES * np.nan)
    with pytest.raises(ValueError, match="far ahead"):
        model.update(pd.Series([200.0], pd.to_datetime(["2033-05-02"])))
    with pytest.raises(ValueError, match="horizon=7"):
        model.predict(7)
    assert_close(model.predict(), before, 0)


def test_past_forecasts_are_those_that_it_would_have_made():
    past = AutoForecaster(3, 7).fit(SALES).past_forecasts()
    assert_close(
        past["forecast"].iloc[-5], AutoForecaster(3, 7).fit(SALES[:-7]).predict().iloc[-1], 0.3
    )
    assert past["y"].tolist() == SALES[-len(past) :].tolist()
    assert 0.75 < past["y"].between(past["lower"], past["upper"])[20:].mean() < 1


def test_known_inputs_are_used_for_their_own_steps():
    table = promoted()
    found = AutoForecaster(14).fit(hidden(table, 14)).predict()["forecast"]
    without = AutoForecaster(14).fit(table[["ds", "y"]][:-14]).predict()["forecast"]
    assert rmse(found, table["y"][-14:]) < 5 < 15 < rmse(without, table["y"][-14:])


def test_inputs_that_tell_nothing_do_little_harm():
    errors = []
    for seed in range(6):
        y, noise = weekly_sales(214, seed), np.random.default_rng(seed + 9).normal(size=(214, 4))
        found = (AutoForecaster(14).fit(y[:200].to_numpy(), X).predict() for X in (None, noise))
        errors.append([rmse(one, y[200:]) for one in found])
    assert np.mean(errors, axis=0)[1] < 1.05 * np.mean(errors, axis=0)[0]


def test_a_rare_event_that_an_input_marks_is_not_wild():
    table = weekly_sales(300).reset_index()
    table["fair"] = table.index.isin([50, 123, 211, 298]) * 1
    table["y"] += 900 * table["fair"]
    model = AutoForecaster(3).fit(hidden(table, 3))
    assert model.outliers_.empty
    assert_close(model.predict()["forecast"], table["y"][-3:], 90)


def test_every_way_to_give_the_inputs_is_the_same():
    table, model = promoted(120), AutoForecaster(3)
    y, X = table.set_index("ds")["y"], table.set_index("ds")[["offer", "heat"]]
    expected = model.fit(hidden(table, 3)).predict()["forecast"].to_numpy()
    ways = [
        lambda: model.fit(table[:-3]).predict(table[-3:].drop(columns="y"))["forecast"],
        lambda: model.fit(table[:-3]).update(hidden(table, 3)[-3:]).predict()["forecast"],
        lambda: model.fit(y[:-3], X).predict(),
        lambda: model.fit(y[:-3], X[:-3]).predict(X[-3:]),
        # Inputs that were given in advance need not come again with their targets.
        lambda: model.fit(y[:-9], X).update(y[-9:-3], X[-9:-3] * np.nan).predict(),
    ]
    for way in ways:
        assert_close(way(), expected, 1e-9)
    y, X, model = y.to_numpy(), X.to_numpy(), AutoForecaster(3, 7)
    expected = model.fit(y[:-3], X).predict()
    assert_close(model.fit(y[:-9], X[:-6]).update(y[-9:-3], X[-9:]).predict(), expected, 1e-9)
    assert_close(model.fit(y[:-3], X[:-3]).predict(X[-3:]), expected, 1e-9)


def test_missing_inputs_are_named_by_their_dates():
    table = hidden(promoted(120), 3)
    table.loc[118, "heat"] = np.nan
    model = AutoForecaster(4).fit(table)
    with pytest.raises(ValueError, match="needs 'offer', 'heat' for 2023-04-30, 2023-05-02"):
        model.predict()


def test_an_input_far_beyond_its_past_is_named_and_not_followed():
    table = weekly_sales(300).reset_index()
    table["price"] = np.select([table.index < 150, table.index < 293], [9.99, 10], 11)
    with pytest.warns(DataWarning, match="far beyond its past"):
        found = AutoForecaster(7).fit(hidden(table, 7)).predict()["forecast"]
    assert rmse(found, table["y"][-7:]) < 15


def test_a_mistyped_input_in_the_past_does_not_hide_its_effect():
    table = promoted().assign(heat=lambda table: table["heat"].mask(table.index == 100, 900))
    found = AutoForecaster(14).fit(hidden(table, 14)).predict()["forecast"]
    assert rmse(found, table["y"][-14:]) < 6


def test_short_series_with_inputs_agree_with_the_reference():
    for seed in range(10):
        y, *X = np.random.default_rng(seed).normal(size=(4, 37))
        X[1][:5] = X[0][:5] * 1.01  # The first rows are nearly dependent.
        assert AutoForecaster(7).fit(y[:30], np.transpose(X)).verify().digits > 4


@pytest.mark.filterwarnings("ignore:.*only one value")
def test_a_single_value_has_no_past_forecasts():
    assert AutoForecaster(2).fit([3.0]).past_forecasts().empty
