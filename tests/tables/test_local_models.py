import copy
import pickle

import numpy as np
import pandas as pd
import pytest
from sklearn.model_selection import GridSearchCV, cross_val_predict

from gpu_krls import KRLS, DataWarning, SweepCV, load
from gpu_krls.fixed_point import KernelProduct
from gpu_krls.models.tables import local_fit
from gpu_krls.models.tables.local_fit import Layout
from gpu_krls.preprocessing.clustering import find_nearest_centers, fit_centers
from gpu_krls.selection import search
from tests.support import assert_close, rmse

SMALL = {"max_dictionary": 60, "width": 0.5, "penalty": 0.1}


def compute_waves(X):
    return np.sin(5 * X[:, 0]) * np.cos(4 * X[:, 1])


def create_waves(row_count, seed=0, noise=0.1, extent=2):
    generator = np.random.default_rng(seed)
    X = generator.uniform(-extent, extent, (row_count, 2))
    return X, compute_waves(X) + generator.normal(0, noise, row_count)


@pytest.fixture(scope="module")
def fitted():
    return KRLS(**SMALL, local_models=2).fit(*create_waves(900))


@pytest.fixture(scope="module")
def rough_table():
    """It has more detail than 1,000 entries can hold."""
    return create_waves(5000, extent=7), create_waves(1000, 1, extent=7)


def test_the_default_takes_local_models_where_they_pay(rough_table):
    (X, y), (new_X, new_y) = rough_table
    model = KRLS().fit(X, y)
    alone = KRLS(**model.settings_).fit(X, y)
    assert (model.local_models_, alone.local_models_) == (1, 0)
    assert rmse(model.predict(new_X), new_y) < 0.85 * rmse(alone.predict(new_X), new_y)
    assert_close(model.state().dictionary, alone.state().dictionary, 0)
    lower, upper = model.predict_interval(new_X)
    assert 0.86 < np.mean((lower < new_y) & (new_y < upper)) < 0.94
    mean, std = model.predict(new_X, return_std=True)
    assert 0.85 < np.std((new_y - mean) / std) < 1.15


def test_the_default_takes_none_on_a_smooth_table():
    X, noise = create_waves(5000, extent=0.3)
    assert KRLS().fit(X, X[:, 0] + noise).local_models_ == 0


def test_a_model_whose_size_is_limited_is_not_enlarged(rough_table):
    assert KRLS(max_dictionary=50).fit(*rough_table[0]).local_models_ == 0


@pytest.mark.parametrize(("local_ratio", "expected"), [(1e-9, 2), (1.0, 0)])
def test_the_search_takes_local_models_or_a_larger_dictionary(monkeypatch, local_ratio, expected):
    monkeypatch.setattr(search, "RANKED_DICTIONARY", 40)
    monkeypatch.setattr(search, "MIN_ROWS", 100)
    run_trial = local_fit.LocalFit.run_trial
    monkeypatch.setattr(local_fit.LocalFit, "run_trial", lambda fit: local_ratio * run_trial(fit))
    result = SweepCV(KRLS(kernel="gaussian"), cv=2).fit(*create_waves(300))
    assert result.best_estimator_.local_models_ == expected
    assert (result.winning_params()["max_dictionary"] == 40) == bool(expected)


def test_predictions_are_continuous_across_borders(fitted):
    """A jump would stay as large when the step along the line shrinks."""
    generator = np.random.default_rng(0)
    for start, stop in generator.uniform(-2, 2, (4, 2, 2)):
        largest_steps = [
            np.abs(np.diff(fitted.predict(np.linspace(start, stop, count)))).max()
            for count in (1000, 4000)
        ]
        assert largest_steps[1] < 0.3 * largest_steps[0]
        assert largest_steps[0] < 0.06


def test_a_prediction_does_not_depend_on_its_neighbours(fitted):
    X = create_waves(20, 1)[0]
    singly = [fitted.predict(X[row : row + 1])[0] for row in range(len(X))]
    assert_close(singly, fitted.predict(X), 1e-5)


def test_the_covariance_has_the_blends_variances(fitted):
    X = create_waves(6, 1)[0]
    for noise in True, False:
        mean, covariance = fitted.predict(X, return_cov=True, noise=noise)
        assert_close(mean, fitted.predict(X), 0)
        assert_close(covariance.diagonal() ** 0.5, fitted.predict(X, True, noise)[1], 1e-12)
    assert (fitted.predict(X, True, noise=False)[1] < fitted.predict(X, True)[1]).all()


def test_later_rows_reach_the_local_models_however_they_are_divided(fitted):
    X, y = create_waves(600, 2)
    new_X = create_waves(300, 3)[0]
    whole = copy.deepcopy(fitted).partial_fit(X, y)
    divided = copy.deepcopy(fitted)
    for rows in np.split(np.arange(600), [1, 2, 10, 300]):
        divided.partial_fit(X[rows], y[rows])
    assert_close(divided.predict(new_X), whole.predict(new_X), 1e-3)
    assert whole._parts.lone.local.engine.samples_seen.sum() == 2 * 1500
    y_true = compute_waves(new_X)
    assert rmse(whole.predict(new_X), y_true) < 0.9 * rmse(fitted.predict(new_X), y_true)


def test_a_saved_model_keeps_its_local_models(fitted, tmp_path):
    X, y = create_waves(30, 1)
    fitted.save(tmp_path / "model.krls")
    for other in load(tmp_path / "model.krls"), pickle.loads(pickle.dumps(fitted)):
        assert other.local_models_ == 2
        assert_close(other.predict_interval(X), fitted.predict_interval(X), 1e-6)
        expected = copy.deepcopy(fitted).partial_fit(X, y).predict(X)
        assert_close(other.partial_fit(X, y).predict(X), expected, 1e-6)


def test_a_fixed_point_study_says_that_it_is_of_the_global_model(fitted):
    X, y = create_waves(30, 1)
    with pytest.warns(DataWarning, match="global model alone"):
        product = KernelProduct.of(fitted, X, y)
    assert_close(product.description["dictionary"], fitted.state().dictionary, 0)


def test_rows_that_hardly_count_do_not_widen_the_std(fitted):
    X, y = create_waves(1200)
    is_light = np.arange(1200) % 4 == 0
    model = KRLS(**SMALL, local_models=2).fit(X, y + 3 * is_light, np.where(is_light, 1e-6, 1))
    stds = [np.median(one.predict(X, return_std=True)[1]) for one in (model, fitted)]
    assert 0.7 < stds[0] / stds[1] < 1.4


def test_a_weight_counts_as_repeated_rows():
    X, y = create_waves(200)
    counts = np.arange(200) % 3
    weighted = KRLS(**SMALL, local_models=1).fit(X, y, counts)
    repeated = KRLS(**SMALL, local_models=1).fit(X.repeat(counts, axis=0), y.repeat(counts))
    assert_close(weighted.predict(X), repeated.predict(X), 1e-6)


@pytest.mark.parametrize("settings", [SMALL, {"max_dictionary": 60}], ids=["shared", "tuned"])
def test_frames_and_several_targets_gain_too(settings):
    X, y = create_waves(900)
    frame = pd.DataFrame(X, columns=["a", "b"]).assign(side=np.where(X[:, 0] > 0, "east", "west"))
    frame.loc[::50, "b"] = None
    Y = np.c_[y, 1000 * np.sin(6 * X[:, 0] * X[:, 1])]
    errors = []
    for count in 0, 1:
        model = KRLS(**settings, local_models=count).fit(frame[:700], Y[:700])
        errors.append(np.sqrt(np.mean((model.predict(frame[700:]) - Y[700:]) ** 2, axis=0)))
    assert (errors[1] < 0.95 * errors[0]).all()


def test_a_region_of_equal_targets_does_not_silence_its_neighbours():
    X, y = create_waves(800)
    y = np.where(X[:, 0] < 0, 0, y)
    errors = [
        rmse(KRLS(**SMALL, local_models=count).fit(X[:600], y[:600]).predict(X[600:]), y[600:])
        for count in (0, 1)
    ]
    assert errors[1] < errors[0]
    assert_close(KRLS(local_models=1).fit(X[:60], np.full(60, 3.0)).predict(X[:4]), [3] * 4, 1e-9)


def test_the_cuda_engine_gives_the_cpus_blend(cupy):
    X, y = create_waves(70)
    model = KRLS(**SMALL | {"max_dictionary": 32}, local_models=1, precision="double")
    expected = model.set_params(device="cpu").fit(X[:60], y[:60]).partial_fit(X[60:], y[60:])
    expected = expected.predict(X[:9], return_std=True)
    model.set_params(device="cuda").fit(cupy.asarray(X[:60]), y[:60]).partial_fit(X[60:], y[60:])
    assert model._parts.lone.local.engine.device == "cuda:0"
    results = model.predict(cupy.asarray(X[:9]), return_std=True)
    assert_close([*map(cupy.asnumpy, results)], expected, 1e-6)


def test_models_beyond_the_memory_limit_are_trained_in_waves(fitted, tmp_path):
    X, y = create_waves(900)
    model = KRLS(**SMALL, local_models=2, memory_limit=2**19, solver="recursive").fit(X, y)
    assert model._parts.lone.local.engine.memory_limit is None
    assert_close(model.predict(X), fitted.predict(X), 1e-3)
    model.save(tmp_path / "model.krls")
    assert_close(
        load(tmp_path / "model.krls", memory_limit=2**19).predict(X), model.predict(X), 1e-6
    )


@pytest.mark.parametrize("row_count", [5000, 200_000, 2_000_000, 10_000_000])
def test_a_partitions_size_is_limited(row_count):
    layout = Layout.from_row_count(row_count, 1000)
    assert 6.5 * layout.cluster_count * layout.max_dictionary**2 <= 2**29
    assert layout.max_dictionary >= 250


def test_a_sweep_scores_the_whole_model():
    X, y = create_waves(300)
    grid = {"local_models": [0, 1]}
    result = SweepCV(KRLS(**SMALL), grid, cv=2).fit(X, y)
    expected = GridSearchCV(KRLS(**SMALL), grid, cv=2).fit(X, y)
    assert_close(
        result.cv_results_["mean_test_score"], expected.cv_results_["mean_test_score"], 1e-5
    )
    assert result.best_params_ == {"local_models": 1}
    assert_close(
        result.out_of_fold(), cross_val_predict(expected.best_estimator_, X, y, cv=2), 1e-5
    )
    assert result.verify().agrees


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"local_models": -1}, "'auto' or a number of partitions"),
        ({"local_models": True}, "'auto' or a number of partitions"),
        ({"local_models": 1, "threshold": 0.1}, "needs an adaptive model"),
        ({"local_models": 1, "id_col": 0}, "no id_col"),
    ],
)
def test_impossible_settings_are_named(settings, message):
    X, y = create_waves(50)
    with pytest.raises(ValueError, match=message):
        KRLS(**settings).fit(X.round(), y)


def test_leave_one_out_refuses_local_models():
    with pytest.raises(ValueError, match="cannot score local_models"):
        SweepCV(KRLS(**SMALL), {"local_models": [0, 1]}, cv="loo").fit(*create_waves(50))


def test_a_verbose_fit_reports_its_progress(capsys):
    KRLS(**SMALL, local_models=1, verbose=True).fit(*create_waves(100))
    assert capsys.readouterr().err == "Fitting: 0%\nFitting: 100%\n"


def test_clustering_finds_separate_blobs_and_routes_to_the_nearest():
    generator = np.random.default_rng(0)
    points = generator.normal(size=(400, 3)) + 20 * (np.arange(400) % 2)[:, None]
    centers = fit_centers(points, 2, generator)
    assert_close(np.sort(centers[:, 0]), [0, 20], 0.3)
    centers = points[:7]
    expected = np.linalg.norm(points[:, None] - centers, axis=2).argsort(axis=1)[:, :3]
    assert_close(find_nearest_centers(points, centers, 3)[0], expected, 0)
