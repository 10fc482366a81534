"""Every model takes any library's arrays, and "auto" then takes their GPU."""

import pickle

import numpy as np
import pandas as pd
import pytest
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

from gpu_krls import KRLS, AutoForecaster, Forecaster, KRLSBatch, SweepCV, backtest, load
from gpu_krls.training.arrays import on_host
from tests.emulator import emulated_gpu
from tests.emulator.memory import ForeignArray
from tests.support import assert_close, smooth_problem

X, y = smooth_problem(90)
SERIES = 5 + np.sin(np.arange(70) / 2) + y[:70] / 10
GRID = {"width": [1, 3], "penalty": [0.1]}


@pytest.fixture(params=["CuPy", "another library"])
def on_gpu(request, emulator):
    return emulator.asarray if request.param == "CuPy" else lambda v: ForeignArray(emulator, v)


def test_a_sweep_runs_from_the_grid_to_predictions_on_the_device(cupy):
    search = SweepCV(KRLS(), GRID, cv=3).fit(cupy.asarray(X), cupy.asarray(y))
    on_cpu = SweepCV(KRLS(), GRID, cv=3, device="cpu").fit(X, y)
    assert (search.device_, search.best_estimator_.device_) == ("cuda:0", "cuda:0")
    assert search.best_params_ == on_cpu.best_params_
    assert search.verify().digits > 5
    predicted = search.predict(cupy.asarray(X))
    assert isinstance(predicted, cupy.ndarray)
    assert_close(cupy.asnumpy(predicted), on_cpu.predict(X), 1e-5)
    assert_close(search.score(cupy.asarray(X), cupy.asarray(y)), on_cpu.score(X, y), 1e-5)


def test_a_sweep_copies_its_data_once_and_a_fit_or_prediction_never(emulator, on_gpu):
    wide = np.hstack([X, X**2, X[:, :1]])  # so that no other copy has its size
    for model, count in (KRLS(2, penalty=0.1), 0), (SweepCV(KRLS(), GRID, cv=2), 1):
        emulator.downloads.clear()
        model.fit(on_gpu(wide), on_gpu(y), sample_weight=on_gpu(1 + y**2))
        model.predict(on_gpu(wide[:1]), return_std=True)  # The first reads the left-out errors.
        assert emulator.downloads.count(wide.nbytes) == count
        assert model.device_ == "cuda:0"
        emulator.downloads.clear()
        mean, std = model.predict(on_gpu(wide.astype(np.float32)), return_std=True)
        assert max(emulator.downloads) < 8 * len(wide)
        expected = model.predict(wide.astype(np.float32), return_std=True)
        assert_close([emulator.asnumpy(mean), emulator.asnumpy(std)], expected, 0)


def create_defective_table(defect):
    random = np.random.default_rng(0)
    table = np.c_[np.arange(240) % 2, random.normal(size=(240, 6))]
    targets = np.sin(table[:, 1]) + table[:, 2] + table[:, 0] + random.normal(0, 0.1, 240)
    if defect == "missing":
        table[::9, 1] = np.nan
    elif defect == "outliers":
        table[5, 2] = -9999
        targets[8] = 9999
    elif defect == "duplicates":
        table[200:] = table[:40]
        targets[200:] = targets[:40]
    elif defect == "heavy tail":
        table[:, 3] = np.exp(2 * table[:, 3])
    elif defect == "two targets":
        targets = np.c_[targets, np.where(table[:, 4] > 1, np.nan, table[:, 3])]
    return table, targets


@pytest.mark.filterwarnings("ignore::gpu_krls.OutlierWarning")
@pytest.mark.parametrize("id_col", [None, 0])
@pytest.mark.parametrize(
    "defect", ["missing", "outliers", "duplicates", "heavy tail", "two targets"]
)
def test_a_table_on_a_gpu_gives_the_model_of_its_copy_on_the_host(cupy, defect, id_col, tmp_path):
    table, targets = create_defective_table(defect)
    params = {"id_col": id_col, "width": 3, "penalty": 0.01, "max_dictionary": 40}
    expected = KRLS(device="cpu", **params).fit(table, targets)
    model = KRLS(**params).fit(cupy.asarray(table), cupy.asarray(targets))
    y_pred = model.predict(cupy.asarray(table))
    assert isinstance(y_pred, cupy.ndarray)
    assert_close(cupy.asnumpy(y_pred), expected.predict(table), 1e-3)
    for one in model, expected:
        one.partial_fit(table[:3], targets[:3])
    model.save(tmp_path / "model")
    assert_close(load(tmp_path / "model", "cpu").predict(table), expected.predict(table), 1e-3)


@pytest.mark.parametrize("id_col", [None, 0])
def test_a_table_stays_on_its_gpu_while_it_is_tuned(emulator, id_col, monkeypatch):
    table, targets = create_defective_table("heavy tail")
    on_device = emulator.asarray(table)
    downloaded = []
    download = emulator.asnumpy

    def record_download(array):
        downloaded.append(download(array))
        return downloaded[-1]

    monkeypatch.setattr(emulator, "asnumpy", record_download)
    model = KRLS(kernel="gaussian", id_col=id_col).fit(on_device, targets)
    y_pred = model.predict(on_device)
    # Only a few order statistics of each column reach the host.
    values = np.concatenate([array.ravel() for array in downloaded])
    assert 0 < np.isin(table[:, 1:], values).mean() < 1 / 3
    expected = KRLS(kernel="gaussian", id_col=id_col, device="cpu").fit(table, targets)
    assert_close(emulator.asnumpy(y_pred), expected.predict(table), 0.01)


def test_an_automatic_model_follows_its_data_and_a_named_device_stays(emulator, on_gpu):
    follows, learns, stays = (KRLS(2, 1e-3, device=d).fit(X, y) for d in ("auto", "auto", "cpu"))
    for model in follows, stays:
        assert_close(emulator.asnumpy(model.predict(on_gpu(X))), stays.predict(X), 1e-9)
    assert learns.partial_fit(on_gpu(X[:3]), on_gpu(y[:3])).samples_seen_ == 93
    assert [one.device_ for one in (follows, learns, stays)] == ["cuda:0", "cuda:0", "cpu"]
    assert_close(follows.score(on_gpu(X), on_gpu(y)), stays.score(X, y), 1e-9)


def test_the_gpu_is_the_one_that_holds_the_data():
    with emulated_gpu(devices=2) as cupy:
        with cupy.cuda.Device(1):
            rows = cupy.asarray(X)
        assert KRLS(2, 1e-3).fit(rows, y).device_ == "cuda:1"
        assert KRLS(2, 1e-3, device="cuda:0").fit(rows, y).predict(rows).device.id == 1


def test_a_sweep_from_a_gpu_can_be_checked_where_there_is_none(monkeypatch):
    with emulated_gpu() as cupy:
        halves = [(cupy.asarray(np.arange(45)), cupy.asarray(np.arange(45, 90)))]
        search = SweepCV(KRLS(), GRID, cv=halves, refit=False).fit(cupy.asarray(X), y)
        saved = pickle.dumps(search.set_params(cv=None))
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    assert pickle.loads(saved).verify().agrees
    assert_close(pickle.loads(saved).held_out()[0].ravel(), y[45:], 0)


def test_bad_rows_on_a_gpu_are_named(on_gpu):
    model, spoiled = KRLS(2, 1e-3).fit(on_gpu(X), y), X.copy()
    spoiled[7, 1] = np.inf
    for rows, message in (spoiled, "row 7"), (X[:, :2], "2 features"), (X[0], "Expected 2D"):
        with pytest.raises(ValueError, match=message):
            model.predict(on_gpu(rows))
    with pytest.raises(ValueError, match="X has infinity in row 7"):
        model.fit(on_gpu(spoiled), y)
    spoiled[7, 1] = np.nan
    assert_close(on_host(model.predict(on_gpu(spoiled))), model.predict(spoiled), 0)


def test_a_pipelines_steps_get_host_arrays(on_gpu):
    pipeline, grid = make_pipeline(StandardScaler(), KRLS(penalty=0.1)), {"krls__width": [1, 3]}
    search = SweepCV(pipeline, grid, cv=2).fit(on_gpu(X), on_gpu(y))
    assert search.device_ == "cuda:0"
    assert_close(search.predict(on_gpu(X)), search.predict(X), 0)


@pytest.mark.parametrize("kind", [Forecaster, AutoForecaster])
def test_the_forecasters_and_their_backtests(emulator, on_gpu, kind):
    model, on_cpu = kind(horizon=2).fit(on_gpu(SERIES[:60])), kind(horizon=2, device="cpu")
    model.update(on_gpu(SERIES[60:]))
    assert_close(model.predict(), on_cpu.fit(SERIES[:60]).update(SERIES[60:]).predict(), 1e-4)
    assert model.device_ == "cuda:0"
    emulator.launches.clear()
    found = backtest(kind(horizon=2), on_gpu(SERIES), n_windows=2, level=None)
    assert emulator.launches["gather"]
    pd.testing.assert_frame_equal(found, backtest(on_cpu, SERIES, n_windows=2, level=None))


def test_other_inputs_and_a_sweep_of_a_series(on_gpu):
    model = AutoForecaster(2).fit(on_gpu(SERIES), on_gpu(X[:70, :1]))
    assert_close(model.predict(on_gpu(X[70:72, :1])), model.predict(X[70:72, :1]), 0)
    search = SweepCV(Forecaster(3, threshold=0.01), {"width": [2, 4]}, cv=2).fit(on_gpu(SERIES))
    assert (search.device_, search.best_estimator_.device_) == ("cuda:0", "cuda:0")


class Tensor:
    """Like PyTorch's on the CPU, when it follows a gradient."""

    def __init__(self, values, requires_grad=True):
        self.values, self.requires_grad, self.shape = values, requires_grad, values.shape

    def detach(self):
        return Tensor(self.values, False)

    def __array__(self, *_, **__):
        assert not self.requires_grad
        return self.values

    def __dlpack_device__(self):
        return 1, 0


@pytest.mark.parametrize("library", ["stand-in", "torch", "jax.numpy"])
def test_other_libraries_arrays_on_the_host(library):
    rows, targets, series = (values.astype(np.float32) for values in (X, y, SERIES))
    module = library != "stand-in" and pytest.importorskip(library)
    of = {
        "stand-in": Tensor,
        "torch": lambda values: module.tensor(values, requires_grad=True),
        "jax.numpy": lambda values: module.asarray(values),
    }[library]
    if module:
        whole, kind = np.round(8 * rows), module.bfloat16  # exact in its 8 bits
        short = of(whole).to(kind) if library == "torch" else of(whole).astype(kind)
        assert_close(KRLSBatch().update(short, targets), KRLSBatch().update(whole, targets), 0)
    for work in (
        lambda of: KRLS().fit(of(rows), of(targets), of(targets**2)).predict(of(rows)),
        lambda of: (
            KRLS()
            .fit(rows, targets)
            .partial_fit(of(rows), of(targets))
            .score(of(rows), of(targets))
        ),
        lambda of: KRLSBatch().update(of(rows), of(targets)),
        lambda of: SweepCV(KRLS(), GRID, cv=2).fit(of(rows), of(targets)).predict(of(rows)),
        lambda of: Forecaster().fit(of(series[:60])).update(of(series[60:])).predict(),
        lambda of: AutoForecaster().fit(of(series)).predict(),
        lambda of: backtest(Forecaster(), of(series), n_windows=2)["forecast"],
    ):
        assert_close(work(of), work(np.asarray), 0)
