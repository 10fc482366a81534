"""`predict(return_cov=True)` and `sample_y`, against scikit-learn's Gaussian process."""

import numpy as np
import pandas as pd
import pytest
import sklearn
from sklearn.gaussian_process import GaussianProcessRegressor
from sklearn.gaussian_process.kernels import RBF, DotProduct, Matern
from sklearn.model_selection import KFold
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

from gpu_krls import KRLS, DataWarning, NotEnoughMemoryError, SweepCV, load
from gpu_krls.engines import covariance as engine_covariance
from gpu_krls.models.tables.parts import Parts
from tests.emulator import emulated_gpu
from tests.support import assert_close, smooth_problem

WIDTH = 1.3
NOISE = 0.05
EXACT = {"width": WIDTH, "threshold": 1e-9, "penalty": NOISE, "scale": False}
SPARSE = {"width": 1.5, "threshold": 0.05, "penalty": NOISE}
X_TEST = np.random.default_rng(1).uniform(-2.5, 2.5, (40, 3))


def compute_oracle_covariance(kernel, X, y, X_test, noise=NOISE):
    """The function's, times the maximum-likelihood signal variance yᵀC⁻¹y / n."""
    oracle = GaussianProcessRegressor(kernel, alpha=noise, optimizer=None).fit(X, y)
    signal_variance = (y * oracle.alpha_).mean(axis=0)
    return oracle.predict(X_test, return_cov=True)[1] * signal_variance, signal_variance


def get_diagonal(covariance):
    return np.diagonal(covariance).T


def to_correlation(covariance):
    std = get_diagonal(covariance) ** 0.5
    return covariance / (std[:, None] * std)


def assert_agrees_with_std(model, X):
    for noise in True, False:
        expected_mean, std = model.predict(X, True, noise)
        mean, covariance = model.predict(X, noise=noise, return_cov=True)
        assert_close(mean, expected_mean, 0)
        np.testing.assert_allclose(get_diagonal(covariance) ** 0.5, std, rtol=1e-12)
        assert_close(covariance, covariance.swapaxes(0, 1), 0)
        assert np.linalg.eigvalsh(to_correlation(covariance).T).min() > -1e-6


def assert_draws_match_covariance(model, X):
    mean, covariance = model.predict(X, noise=False, return_cov=True)
    draws = model.sample_y(X, 20_000)
    standardized = (draws - mean[..., None]) / get_diagonal(covariance)[..., None] ** 0.5
    moments = np.einsum("i...s,j...s->ij...", standardized, standardized) / 20_000
    assert_close(moments, to_correlation(covariance), 0.05)  # 5 standard errors


def create_long_table(row_counts):
    X, y = smooth_problem(sum(row_counts.values()))
    ids = np.repeat([*row_counts], [*row_counts.values()])
    return pd.DataFrame(X, columns=list("uvw")).assign(shop=ids), y


def create_test_frame(ids):
    return pd.DataFrame(X_TEST[: len(ids)] / 4, columns=list("uvw")).assign(shop=list(ids))


@pytest.mark.parametrize(
    ("settings", "kernel"),
    [
        ({}, RBF(WIDTH)),
        ({"solver": "direct"}, RBF(WIDTH)),
        ({"width": [1, 2, 0.7], "kernel": "matern52"}, Matern([1, 2, 0.7], nu=2.5)),
        (
            {"kernel": "laplace", "linear": 0.5},
            Matern(WIDTH, nu=0.5) + 0.5 / WIDTH**2 * DotProduct(0, "fixed"),
        ),
        ({"kernel": "polynomial", "degree": 2, "width": 1}, DotProduct(1) ** 2),
    ],
)
def test_covariance_equals_the_gaussian_process(device, settings, kernel):
    X, Y = smooth_problem(70, outputs=2)
    Y *= [1, 30]
    model = KRLS(**EXACT | settings, device=device).fit(X, Y)
    expected, signal_variance = compute_oracle_covariance(kernel, X, Y, X_TEST)
    scale = expected.max(axis=(0, 1))
    covariance = model.predict(X_TEST, noise=False, return_cov=True)[1]
    assert_close(covariance / scale, expected / scale, 1e-4)
    expected += np.eye(len(X_TEST))[:, :, None] * NOISE * signal_variance
    assert_close(model.predict(X_TEST, return_cov=True)[1] / scale, expected / scale, 1e-4)


def test_weights_and_standardization_equal_the_gaussian_process(device):
    X, y = smooth_problem(70)
    weights = np.random.default_rng(0).uniform(0.5, 6, len(X))
    model = KRLS(**EXACT | {"scale": True}, device=device).fit(X * 100 + 1e6, y, weights)
    scaler = StandardScaler().fit(X, sample_weight=weights)
    centered = y - np.average(y, weights=weights)
    expected, _ = compute_oracle_covariance(
        RBF(WIDTH), scaler.transform(X), centered, scaler.transform(X_TEST), NOISE / weights
    )
    covariance = model.predict(X_TEST * 100 + 1e6, noise=False, return_cov=True)[1]
    assert_close(covariance / expected.max(), expected / expected.max(), 1e-4)


@pytest.mark.parametrize("settings", [{"method": "tracker"}, {"method": "extended", "drift": 0}])
def test_tracker_without_forgetting_equals_the_gaussian_process(device, settings):
    X, y = smooth_problem(60)
    settings = settings | ({"transition": 1} if "drift" in settings else {})
    model = KRLS(WIDTH, ridge=NOISE, forgetting=1, scale=False, device=device, **settings)
    covariance = model.fit(X, y).predict(X_TEST, noise=False, return_cov=True)[1]
    expected, _ = compute_oracle_covariance(RBF(WIDTH), X, y, X_TEST)
    assert_close(covariance / expected.max(), expected / expected.max(), 1e-4)


def test_kernel_matrix_spans_several_blocks_and_chunks(device, monkeypatch):
    monkeypatch.setattr(engine_covariance, "_MAX_BLOCK_COLUMNS", 50)
    X, y = smooth_problem(600)
    model = KRLS(**EXACT, device=device).fit(X[:70], y[:70])
    expected, _ = compute_oracle_covariance(RBF(WIDTH), X[:70], y[:70], X)
    covariance = model.predict(X, noise=False, return_cov=True)[1]
    assert_close(covariance / expected.max(), expected / expected.max(), 1e-4)


def test_sparse_model_has_the_correlation_of_the_projected_process(device):
    """With the dictionary as inducing points, and the noise λ + γ̄."""
    X, y = smooth_problem(400)
    model = KRLS(**SPARSE, scale=False, max_dictionary=12, device=device).fit(X[:300], y[:300])
    state = model.partial_fit(X[300:], y[300:]).state()
    kernel = RBF(SPARSE["width"])
    K = kernel(state.dictionary) + model.specs_.ridge[0] * np.eye(12)
    A = np.linalg.solve(K, kernel(state.dictionary, X_TEST)).T
    noise = NOISE + state.total_residual / len(X)
    assert noise > 2 * NOISE
    expected = A @ state.covariance @ A.T + (kernel(X_TEST) - A @ K @ A.T) / noise
    covariance = model.predict(X_TEST, noise=False, return_cov=True)[1]
    assert_close(to_correlation(covariance), to_correlation(expected), 1e-6)


@pytest.mark.parametrize(
    "settings",
    [
        SPARSE,
        SPARSE | {"max_dictionary": 1},
        SPARSE | {"precision": "single"},
        {"width": 2, "penalty": NOISE, "kernel": "manhattan", "max_dictionary": 40},
        {"method": "tracker", "max_dictionary": 20, "forgetting": 0.98},
        {"method": "extended", "max_dictionary": 20},
    ],
)
def test_diagonal_equals_the_variance(device, settings):
    model = KRLS(**settings, device=device).fit(*smooth_problem(100))
    for row_count in 1, 2, 40:
        assert_agrees_with_std(model, X_TEST[:row_count])


def test_single_precision_gives_a_semi_definite_covariance(device):
    X = np.random.default_rng(0).uniform(-2, 2, (8, 1))
    model = KRLS(0.8, 1e-7, 0, penalty=1e-8, precision="single", device=device)
    model.fit(X, np.sin(2 * X[:, 0]))
    assert_agrees_with_std(model, np.linspace(-3, 3, 100)[:, None])


def test_tuned_targets_of_a_frame_have_separate_covariances_after_loading(tmp_path):
    X, Y = smooth_problem(150, outputs=2)
    frame = pd.DataFrame(X, columns=list("uvw")).assign(color=["red", "blue", "green"] * 50)
    frame.loc[::10, "u"] = np.nan
    Y[:, 1] = 100 * np.abs(X[:, 1]) + Y[:, 1]
    KRLS().fit(frame[:120], Y[:120]).save(tmp_path / "model")
    model = load(tmp_path / "model")
    assert_agrees_with_std(model, frame[120:])
    correlation = to_correlation(model.predict(frame[120:], noise=False, return_cov=True)[1])
    for output in range(2):
        alone = KRLS().fit(frame[:120], Y[:120, output])
        expected = alone.predict(frame[120:], noise=False, return_cov=True)[1]
        assert_close(correlation[:, :, output], to_correlation(expected), 1e-3)


def test_squashed_duplicate_rows_have_equal_draws(device):
    X, y = smooth_problem(120)
    model = KRLS(penalty=NOISE, squash=True, max_dictionary=20, device=device).fit(np.exp(3 * X), y)
    assert model.specs_.squash.any()
    draws = model.sample_y(np.exp(3 * np.r_[X[:30], X[:30]]), 4)
    assert_close(draws[:30], draws[30:], 1e-4)
    assert draws.std(axis=1).min() > 1e-3


@pytest.mark.filterwarnings("ignore:The model has not met")
def test_ids_are_uncorrelated_except_through_the_pooled_model(device):
    frame, y = create_long_table({"a": 50, "b": 40, "c": 7, "d": 3, "e": 1})
    model = KRLS(**EXACT, id_col="shop", device=device).fit(frame, y)
    test = create_test_frame("abcdexy" * 3)
    with pytest.warns(DataWarning, match="pooled model answers"):
        covariance = model.predict(test, noise=False, return_cov=True)[1]
    assert_agrees_with_std(model, test)
    assert_draws_match_covariance(model, test)
    groups = test["shop"].replace("y", "x").to_numpy()
    np.testing.assert_array_equal(covariance != 0, groups[:, None] == groups)
    for name in "ab":
        rows = (frame["shop"] == name).to_numpy()
        X = frame[rows].to_numpy()[:, :3].astype(float)
        X_test = test[groups == name].to_numpy()[:, :3].astype(float)
        expected, _ = compute_oracle_covariance(RBF(WIDTH), X, y[rows], X_test)
        block = covariance[np.ix_(groups == name, groups == name)]
        assert_close(block / expected.max(), expected / expected.max(), 1e-4)


def test_covariance_follows_an_adjusted_std(monkeypatch):
    frame, y = create_long_table({"a": 50, "b": 40})
    model = KRLS(**SPARSE, id_col="shop").fit(frame, y)
    test = create_test_frame("aaaa")
    before = model.predict(test, noise=False, return_cov=True)[1]
    factors = np.array([0.5, 1, 3, 0.1])
    predict = Parts.predict

    def predict_adjusted(*arguments, **options):
        mean, std = predict(*arguments, **options)
        return [mean, std * factors[:, None]]

    monkeypatch.setattr(Parts, "predict", predict_adjusted)
    expected = before * np.outer(factors, factors)
    np.testing.assert_allclose(model.predict(test, noise=False, return_cov=True)[1], expected)
    assert_draws_match_covariance(model, test)


@pytest.mark.parametrize("output_shape", [(), (1,), (3,)])
def test_draws_have_the_predicted_distribution(device, output_shape):
    X, Y = smooth_problem(80, outputs=3)
    Y = (Y * [1, 1e6, 1e-6])[:, : np.prod(output_shape, dtype=int)].reshape(80, *output_shape)
    model = KRLS(**SPARSE, device=device).fit(X, Y)
    assert model.predict(X_TEST[:9], return_cov=True)[1].shape == (9, 9, *output_shape)
    assert model.sample_y(X_TEST[:9]).shape == (9, *output_shape, 1)
    assert_draws_match_covariance(model, X_TEST[:9] / 3)
    if output_shape == (3,):
        assert_close(np.corrcoef(model.sample_y(X_TEST[:2], 20_000)[0]), np.eye(3), 0.05)


def test_singular_covariance_gives_smooth_draws_that_agree_between_devices(cupy):
    X, y = smooth_problem(80, d=1)
    grid = np.linspace(-3, 3, 200)[:, None]
    on_cpu = KRLS(**SPARSE, device="cpu").fit(X, y)
    on_gpu = KRLS(**SPARSE, device="cuda").fit(X, y)
    mean, covariance = on_cpu.predict(grid, noise=False, return_cov=True)
    assert np.linalg.matrix_rank(covariance, 1e-8) < 30
    draws = on_cpu.sample_y(grid, 5, 7)
    errors = draws - mean[:, None]
    assert np.median(np.abs(np.diff(errors, 2, axis=0))) < 0.02 * np.median(np.abs(errors))
    assert_close(on_gpu.sample_y(grid, 5, 7), draws, 1e-4)


def test_random_state_selects_the_draws():
    model = KRLS(**SPARSE).fit(*smooth_problem(50))
    draws = model.sample_y(X_TEST, 3)
    assert_close(model.sample_y(X_TEST, 5, 0)[:, :3], draws, 1e-12)
    assert_close(model.sample_y(X_TEST, 3, np.random.default_rng(0)), draws, 0)
    for state in 1, None, np.random.RandomState(0):
        assert (model.sample_y(X_TEST, 3, state) != draws).all()


@pytest.mark.parametrize("model_device", ["cpu", "cuda", "auto"])
def test_results_stay_on_the_gpu_of_X(cupy, model_device):
    X, y = smooth_problem(80)
    expected = KRLS(**SPARSE, device="cpu").fit(X, y)
    model = KRLS(**SPARSE, device=model_device).fit(X, y)
    mean, covariance = model.predict(cupy.asarray(X_TEST), return_cov=True)
    draws = model.sample_y(cupy.asarray(X_TEST), 2)
    assert all(isinstance(result, cupy.ndarray) for result in (mean, covariance, draws))
    assert_close(cupy.asnumpy(covariance), expected.predict(X_TEST, return_cov=True)[1], 1e-6)
    assert_close(cupy.asnumpy(draws), expected.sample_y(X_TEST, 2), 1e-4)


def test_covariance_is_never_transferred_between_host_and_gpu(emulator):
    X, y = smooth_problem(300)
    model = KRLS(**SPARSE, max_dictionary=20, device="cuda").fit(X, y)
    emulator.uploads.clear()
    emulator.downloads.clear()
    model.predict(emulator.asarray(X), return_cov=True)
    model.sample_y(emulator.asarray(X))
    assert max(emulator.uploads + emulator.downloads) < 8 * len(X) ** 2 / 10


def test_gpu_without_cublas_falls_back_to_the_cpu(emulator, monkeypatch):
    model = KRLS(**SPARSE, device="cuda").fit(*smooth_problem(80))
    expected = model.predict(X_TEST, return_cov=True)[1]

    def raise_import_error():
        raise ImportError("libcublas.so")

    monkeypatch.setattr(emulator.cuda.device, "get_cublas_handle", raise_import_error)
    emulator.operations.clear()
    covariance = model.predict(emulator.asarray(X_TEST), return_cov=True)[1]
    assert_close(emulator.asnumpy(covariance), expected, 1e-12)
    assert not emulator.operations["matmul"]


def test_invalid_requests_raise_errors():
    X, y = smooth_problem(30)
    with pytest.raises(ValueError, match="not fitted"):
        KRLS().sample_y(X)
    model = KRLS(**SPARSE).fit(X, y)
    with pytest.raises(ValueError, match="return_std and return_cov cannot both"):
        model.predict(X, return_std=True, return_cov=True)
    with pytest.raises(ValueError, match="n_samples must be a whole number"):
        model.sample_y(X, 0)
    with pytest.raises(ValueError, match="random_state must be"):
        model.sample_y(X, 1, "seed")
    without_variance = KRLS(threshold=0.1).fit(X, y)
    with pytest.raises(ValueError, match="return_cov needs a penalty above 0"):
        without_variance.predict(X, return_cov=True)
    with pytest.raises(ValueError, match="sample_y needs a penalty above 0"):
        without_variance.sample_y(X)


def test_matrix_that_exceeds_the_memory_is_refused():
    model = KRLS(**SPARSE, max_dictionary=5).fit(*smooth_problem(30))
    with pytest.raises(NotEnoughMemoryError, match=r"return_cov needs .* 500,000 rows .* on cpu"):
        model.predict(np.zeros((500_000, 3)), return_cov=True)
    with emulated_gpu(memory=2**26):
        model = KRLS(**SPARSE, max_dictionary=5, device="cuda").fit(*smooth_problem(30))
        with pytest.raises(NotEnoughMemoryError, match=r"sample_y needs .* 2,000 rows .* on cuda"):
            model.sample_y(np.zeros((2000, 3)))


def test_sweep_and_routed_pipeline_pass_return_cov():
    X, y = smooth_problem(60)
    sweep = SweepCV(KRLS(**SPARSE), {"penalty": [NOISE]}, cv=2).fit(X, y)
    expected = KRLS(**SPARSE).fit(X, y).predict(X_TEST, return_cov=True)[1]
    assert_close(sweep.predict(X_TEST, return_cov=True)[1], expected, 1e-7)
    with sklearn.config_context(enable_metadata_routing=True):
        model = KRLS(**SPARSE).set_predict_request(return_cov=True)
        pipeline = make_pipeline(StandardScaler(), model).fit(X, y)
        assert_close(pipeline.predict(X_TEST, return_cov=True)[1], expected, 1e-7)


def test_scorer_receives_the_covariance_and_draws_of_its_target():
    received = []

    def record_results(estimator, X, y):
        received.append((y, estimator.predict(X, return_cov=True)[1], estimator.sample_y(X, 3)))
        return 0.0

    X, Y = smooth_problem(60, outputs=2)
    Y *= [1, 10]
    train, test = next(KFold(2).split(X))
    options = {"cv": [(train, test)], "scoring": record_results, "error_score": "raise"}
    SweepCV(KRLS(**SPARSE), {"penalty": [NOISE]}, per_target=True, **options).fit(X, Y)
    model = KRLS(**SPARSE).fit(X[train], Y[train])
    for output in range(2):
        _, covariance, draws = next(r for r in received if np.array_equal(r[0], Y[test, output]))
        assert_close(covariance, model.predict(X[test], return_cov=True)[1][:, :, output], 1e-6)
        assert_close(draws, model.sample_y(X[test], 3)[:, output], 1e-4)
