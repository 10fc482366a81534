"""What a stream can be asked while it learns: deviations, novelty, weights, copies and changes."""

import pickle

import numpy as np
import pytest
from sklearn.kernel_ridge import KernelRidge
from sklearn.metrics.pairwise import rbf_kernel

from bench.many import machines
from gpu_krls import KRLS, Forecaster, KRLSBatch, datasets, load
from gpu_krls.engines.kinds import METHODS
from tests.support import assert_close, smooth_problem

X, Y = smooth_problem(160, 2, outputs=2)
y = Y[:, 0]


@pytest.mark.parametrize("step", [1, 5, 160])
@pytest.mark.parametrize("weights", [None, np.arange(1, 161) % 3 / 2])
def test_an_updates_deviations_are_those_of_a_loop_of_predict_and_update(device, step, weights):
    count = 4 if weights is None else 2
    settings = {
        "method": ["ald", "ald", "tracker", "extended"][:count],
        "penalty": [0.01, 1, "auto", "auto"][:count],
        "max_dictionary": [100, 9, 20, 30][:count],
    }
    batch, looped = (KRLSBatch(device=one, **settings) for one in (device, "cpu"))
    found, expected, targets = [], [], Y * [1, 3]

    def rows(start, length):
        own = slice(start, start + length)
        return X[own], targets[own], None, weights if weights is None else weights[own]

    for start in range(0, 160, step):
        found.append(batch.update(*rows(start, step), return_std=True))
    for row in range(160):
        expected += [looped.predict(X[row : row + 1], return_std=True)] * (row > 0)
        looped.update(*rows(row, 1))
    (mean, std), (its_mean, its_std) = np.concatenate(found, 2), np.concatenate(expected, 2)
    assert np.isnan(std[:, 0]).all()
    assert_close(mean[:, 1:], its_mean, 1e-3)
    assert_close(std[:, 1:] / its_std, np.ones_like(its_std), 1e-3)


def test_novelty_is_what_the_dictionary_does_not_explain(device):
    batch = KRLSBatch(method=[*METHODS], max_dictionary=25, device=device)
    plain = batch.select(range(7)).update(X[:41], y[:41])
    first, novelty = batch.update(X[:40], y[:40], return_novelty=True)
    states = [batch.state(model) for model in range(7)]
    last, later = batch.update(X[40:41], y[40:41], return_novelty=True)
    assert_close(np.hstack([first, last]), plain, 1e-4)
    assert_close(novelty[:, 0], [1] * 7, 0)
    ridges = 1e-7, 1e-2, 1e-2, 1e-6, None, 1e-2 / states[5].counts, 1e-6
    for state, ridge, found in zip(states, ridges, later[:, 0], strict=True):
        K, k = (rbf_kernel(state.dictionary, one, 0.5) for one in (state.dictionary, X[40:41]))
        if ridge is None:
            assert_close(found, 1 - k.max() ** 2, 1e-12)
        else:
            assert_close(
                found, 1 - np.vdot(k, np.linalg.solve(K + ridge * np.eye(len(K)), k)), 1e-8
            )


def test_a_blocks_novelty_is_that_of_single_rows_and_stays_on_the_gpu(cupy):
    mask = np.arange(100)[None] % 7 > 0
    rows, targets = cupy.asarray(X[:100]), cupy.asarray(y[:100])
    novelty = KRLSBatch(1, 0.01).update(rows, targets, mask, return_novelty=True)[1]
    single = KRLSBatch(1, 0.01, device="cpu")
    each = [single.update(X[[n]], y[[n]], return_novelty=True)[1] for n in np.flatnonzero(mask)]
    assert_close(cupy.asnumpy(novelty)[mask], np.ravel(each), 1e-9)
    assert np.isnan(cupy.asnumpy(novelty)[~mask]).all()


def test_deviations_are_refused_before_anything_is_learned():
    batch = KRLSBatch(method=["tracker", "quantized"])
    with pytest.raises(ValueError, match="return_std needs"):
        batch.update(X, y, return_std=True)
    assert batch.samples_seen.tolist() == [0, 0]


def test_a_new_batch_predicts_zero_and_stays_open_to_any_shape(device):
    batch = KRLSBatch(penalty=0.1, device=device)
    mean, std = batch.predict(np.ones((3, 2, 5)), return_std=True)
    assert mean.tolist() == [[0, 0]] * 3
    assert np.isnan(std).all()
    assert batch.update(X[:9], Y[:9]).shape == (1, 9, 2)


def test_weights_are_those_of_kernel_ridge_for_each_model(device):
    weights = np.random.default_rng(0).integers(0, 4, (2, 40)) / 2.0
    batch = KRLSBatch(0.5, 1e-9, penalty=[0.1, 0.1], device=device)
    mask = np.arange(40) < np.array([[40], [30]])
    batch.update(X[:40], y[:40], mask, np.where(mask, weights, np.nan))
    for found, own in zip(batch.predict(X[40:50]), weights * mask, strict=True):
        oracle = KernelRidge(alpha=0.1, kernel="rbf", gamma=2).fit(X[:40], y[:40], own)
        assert_close(found, oracle.predict(X[40:50]), 1e-4)


@pytest.mark.parametrize(
    ("weights", "message"),
    [
        ([1, 1], r"of shape \(3,\) or \(2, 3\)"),
        ([1, -1, 1], "is not in row 1"),
        ([1, 2, 1], "only for method 'ald'"),
    ],
)
def test_weights_that_cannot_be_are_named(weights, message):
    batch = KRLSBatch(method=["ald", "tracker"])
    batch.update(X[:3], y[:3], sample_weight=[[1, 2, 3], [1, 1, 1]])
    with pytest.raises(ValueError, match=message):
        batch.update(X[:3], y[:3], sample_weight=weights)


def test_selected_copies_go_on_as_their_originals_and_leave_them_alone(device, tmp_path):
    widths = [[1, 2], [0.5, 1], [2, 2]]
    batch = KRLSBatch(widths, method=["ald", "knlms", "quantized"], device=device)
    batch.update(X[:50], y[:50])
    batch.select([False, True, False]).save(tmp_path / "model")
    copies = batch.select([2, 0, -1])
    found = copies.update(X[50:70], y[50:70])
    expected = batch.update(X[50:70], y[50:70])
    assert_close(found, expected[[2, 0, 2]], 0)
    assert_close(load(tmp_path / "model").update(X[50:70], y[50:70]), expected[[1]], 1e-9)
    assert copies.get_params()["width"] == [[2, 2], [1, 2], [2, 2]]
    assert batch.select(slice(1, None)).n_models == 2
    with pytest.raises(ValueError, match="models must pick some of 3"):
        batch.select([3])


def test_a_batch_takes_new_settings_from_the_next_row_or_refuses_them_all(device, tmp_path):
    batch = KRLSBatch(method="knlms", n_models=2, device=device).set_params(width=0.7)
    batch.update(X[:50], y[:50])
    for wrong, message in [
        ({"width": 2}, "width cannot change"),
        ({"max_dictionary": 3}, "cannot fall below"),
        ({"widht": 2}, "has no setting 'widht'"),
        ({"radius": 1}, "radius is a setting of"),
        ({"coherence": [0.5] * 3}, "different numbers of models"),
    ]:
        with pytest.raises(ValueError, match=message):
            batch.set_params(step=1.5, **wrong)
    with pytest.raises(AttributeError, match="set_params"):
        batch.step = 1
    assert batch.get_params()["step"] == "auto"
    batch.set_params(step=[1e-9, 0.5], width=0.7).save(tmp_path / "model")
    before, batch = batch.predict(X[:9]), load(tmp_path / "model", device=device)
    batch.update(X[50:], y[50:])
    unchanged = KRLSBatch(0.7, method="knlms", device="cpu")
    unchanged.update(X, y)
    assert_close(batch.predict(X[:9]), [before[0], unchanged.predict(X[:9])[0]], 1e-6)


def test_partial_fit_takes_a_new_forgetting_and_refuses_a_new_width(tmp_path):
    model = KRLS(1, method="tracker", forgetting=1.0).fit(X, y)
    stubborn = pickle.loads(pickle.dumps(model)).partial_fit(X, -y)
    model.partial_fit(X[:1], y[:1]).set_params(forgetting=0.9).save(tmp_path / "model")
    for one in model, load(tmp_path / "model"):
        assert one.partial_fit(X, -y).score(X, -y) > 0.5 > stubborn.score(X, -y)
        assert one.specs_.forgetting.tolist() == [0.9]
    model.width = 2
    with pytest.raises(ValueError, match=r"width cannot change .* set_params\(width=1\)"):
        model.partial_fit(X, y)
    assert model.samples_seen_ == 321
    assert model.fit(X, y).partial_fit(X, y).settings_["width"] == 2


def test_a_raised_limit_holds_for_every_id_and_through_a_fresh_start():
    rows, targets, new, truth = machines(3, 2, False, 60)
    model = KRLS(id_col="id", max_dictionary=5).fit(rows, targets).set_params(max_dictionary=12)
    assert model.partial_fit(new[:2], truth[:2]).specs_.max_dictionary.tolist() == [12] * 4
    assert model.partial_fit(new, truth).dictionary_size_ == 12
    with pytest.raises(ValueError, match="threshold cannot change"):
        model.set_params(threshold=0.1).partial_fit(new, truth)


def test_a_forecaster_follows_its_settings_too(tmp_path):
    series = datasets.mackey_glass(400)
    Forecaster(4, method="knlms").fit(series[:300]).set_params(step=1).save(tmp_path / "model")
    model = load(tmp_path / "model").update(series[300:301])
    assert model.specs_.step.tolist() == [1]
    for name, value in ("lags", 5), ("series_settings", {"y": {"step": 0.1}}):
        with pytest.raises(ValueError, match=f"{name} cannot change"):
            pickle.loads(pickle.dumps(model)).set_params(**{name: value}).update(series[301:302])
