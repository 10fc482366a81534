"""What a KRLS learns from the evidence."""

import numpy as np
import pytest
from sklearn.gaussian_process import GaussianProcessRegressor, kernels
from sklearn.linear_model import LinearRegression

from bench.tables import further_splits
from gpu_krls import KRLS, load
from gpu_krls.reference import reference_for
from tests.support import assert_close, bumpy_problem, rmse, shared_file

# LightGBM's RMSE over the targets' deviation, by the recipe and on the folds of bench/tables.py.
BOOSTED = {
    "airfoil": 0.185,
    "autompg": 0.381,
    "concreteslump": 0.656,
    "forest": 0.951,
    "machine": 0.358,
    "pendulum": 0.687,
    "solar": 0.853,
    "gas": 0.0688,
    "parkinsons": 0.0670,
    "pumadyn32nm": 0.331,
    "pol": 0.101,
    "kin40k": 0.256,
    "protein": 0.520,
}


def test_thirteen_tables():
    ratios, covered, statuses = [], [], []
    for name, boosted in BOOSTED.items():
        splits, errors = further_splits(shared_file(f"data/uci/{name}.npz")), []
        for X, y, new, truth in splits:
            model, line = (kind().fit(X, y) for kind in (KRLS, LinearRegression))
            mean, std = model.predict(new, return_std=True)
            found = np.c_[mean, line.predict(new), 0 * mean + y.mean()]
            errors.append(np.c_[found - truth[:, None], std])
            statuses.append(model.status_)
        *errors, std = np.vstack(errors).T
        ours, *simple = np.sqrt(np.mean(np.square(errors), axis=1)) / np.r_[y, truth].std()
        assert ours < 1.05 * min(simple), name
        ratios.append(ours / boosted)
        covered.append(np.mean(np.abs(errors[0]) < 1.645 * std))
    assert np.exp(np.log(np.clip(ratios, 0.5, 2)).mean()) < 0.76
    assert 0.85 < np.median(covered) < 0.95
    assert statuses.count("ok") > 0.8 * len(statuses)


def branin(seed):
    X = np.random.default_rng(seed).random((1000, 2))
    a, b = 15 * X[:, 0] - 5, 15 * X[:, 1]
    bowl = (b - 5.1 / (4 * np.pi**2) * a**2 + 5 / np.pi * a - 6) ** 2
    return X, bowl + 10 * (1 - 1 / (8 * np.pi)) * np.cos(a) + 10


@pytest.mark.filterwarnings("ignore::sklearn.exceptions.ConvergenceWarning")
def test_a_few_clean_points_are_fitted_as_by_a_gaussian_process():
    kernel, ratios = kernels.ConstantKernel() * kernels.Matern([0.3, 0.3], (0.05, 100), 2.5), []
    for X, y in map(branin, range(6)):
        models = KRLS(), GaussianProcessRegressor(kernel, normalize_y=True)
        ours, theirs = (rmse(model.fit(X[:35], y[:35]).predict(X), y) for model in models)
        ratios.append(ours / theirs)
    assert np.exp(np.log(ratios).mean()) < 1.2


def test_no_count_of_rows_turns_the_fit_into_a_constant():
    (X, y), rows = branin(2), list(range(5))
    for _ in range(25):
        mean, std = KRLS().fit(X[rows], y[rows]).predict(X, return_std=True)
        assert len(rows) < 9 or rmse(mean, y) < 0.9 * y.std()
        rows.append(int(std.argmax()))


@pytest.mark.parametrize(("n_features", "waves"), [(1, 30), (3, 6)])
def test_fine_detail_is_not_taken_for_noise(n_features, waves):
    X = np.random.default_rng(0).random((1300, n_features))
    y = np.sin(2 * np.pi * waves * X[:, 0])
    assert KRLS().fit(X[:800], y[:800]).score(X[800:], y[800:]) > 0.99


def test_a_rising_timestamp_with_no_bearing_does_no_harm():
    X, y = bumpy_problem(3000)
    X = np.c_[X, 1.7e9 + 60 * np.arange(3000)]
    assert rmse(KRLS().fit(X[:1000], y[:1000]).predict(X[1000:]), y[1000:]) < 0.12


def test_rows_that_nearly_repeat_do_not_look_noiseless():
    covered = []
    for seed in range(4):
        (X, y), random = bumpy_problem(1150, seed, noise=0.7), np.random.default_rng(0)
        near = [part[:150].repeat(4, axis=0) for part in (X, y)]
        model = KRLS().fit(*(part + random.normal(0, 0.01, part.shape) for part in near))
        mean, std = model.predict(X[150:], return_std=True)
        covered.append(np.mean(np.abs(mean - y[150:]) < 1.645 * std))
    assert np.mean(covered) > 0.85


def test_numeric_codes_need_no_option():
    random = np.random.default_rng(0)
    shop, X = random.integers(45, size=1500), random.normal(size=(1500, 2))
    X, y = np.c_[shop, X], 5 * random.normal(size=45)[shop] + X[:, 0]
    assert KRLS().fit(X[:1000], y[:1000]).score(X[1000:], y[1000:]) > 0.99


def test_the_units_of_the_targets_decide_nothing():
    X, y = bumpy_problem(300)
    Y = np.c_[y, X[:, 0] ** 2]
    assert KRLS().fit(X, Y).settings_ == KRLS().fit(X, Y * [1e-150, 1e120] + [0, 1e120]).settings_


@pytest.mark.parametrize(
    "given",
    [
        {"width": 1.7},
        {"penalty": 0.3},
        {"kernel": "laplace"},
        {"linear": 0.0},
        {"squash": False},
        {"kernel": "polynomial"},
    ],
)
def test_a_setting_that_is_given_stays_and_the_rest_are_learned(given):
    X, y = bumpy_problem(700)
    model = KRLS(**given).fit(X[:400], y[:400])
    assert model.settings_.items() >= given.items()
    assert model.score(X[400:], y[400:]) > 0.9


def heavy_tailed(bend):
    X, y = bumpy_problem(900)
    y -= np.sin(X[:, 0])
    X[:, 0] = np.exp(1.5 * X[:, 0])
    return X, bend(X[:, 0]) + y


def test_a_heavy_tail_is_squashed_also_in_a_saved_model(device, tmp_path):
    X, y = heavy_tailed(np.log)
    settings = KRLS().fit(X[:150], y[:150]).settings_
    assert settings["squash"]
    KRLS(**settings, device=device).fit(X[:150], y[:150]).save(tmp_path / "model")
    model = load(tmp_path / "model", device)
    assert_close(model.predict(X[:40]), KRLS().fit(X[:150], y[:150]).predict(X[:40]), 1e-4)
    assert abs(model.predict([[1e4, 0, 0]])[0]) < 30


def test_a_clear_trend_carries_on_along_a_heavy_tail():
    X, y = heavy_tailed(lambda x: 2 * x)
    far = 3 * X[:, 0].max()
    assert KRLS().fit(X, y).predict([[far, 0, 0]])[0] == pytest.approx(2 * far, 0.1)


@pytest.mark.parametrize("value", [1e6, 1e30])
def test_several_far_rows_do_not_flatten_their_features(value):
    X, y = bumpy_problem(1100)
    X[:4] = value
    assert KRLS().fit(X[:600], y[:600]).score(X[600:], y[600:]) > 0.95


def test_entries_are_drawn_where_the_errors_are_large():
    X = np.random.default_rng(0).uniform(-4, 4, (8000, 2))
    y = np.sin(6 * X[:, 0]) * np.sin(6 * X[:, 1]) * np.exp(-((X - 2) ** 2).sum(axis=1))
    settings = {"width": 0.15, "penalty": 0.01, "kernel": "gaussian", "max_dictionary": 200}
    drawn, first = (
        rmse(KRLS(focus=focus, **settings).fit(X[:6000], y[:6000]).predict(X[6000:]), y[6000:])
        for focus in (True, False)
    )
    assert drawn < 0.6 * first


def test_the_default_model_agrees_with_the_reference():
    X, y = heavy_tailed(np.log)
    model = KRLS(drop_outliers=False, calibration=400).fit(X[:400], y[:400])
    specs, order = model.specs_, np.lexsort(np.c_[X[:400], y[:400]].T[::-1])
    order = order[np.random.default_rng(0).permutation(400)]
    reference = reference_for(specs, 0)
    reference.update(specs.centred(0, X[order]), y[order] - specs.offset[0])
    assert model.status_ == "ok"
    assert_close(model.predict(X), reference.predict(specs.centred(0, X)) + specs.offset[0], 1e-4)


@pytest.mark.parametrize("method", ["ald", "tracker"])
def test_the_functions_own_deviation_is_that_of_a_gaussian_process(device, method):
    X, y = bumpy_problem(70)
    own = {"ald": {"threshold": 1e-9, "penalty": 0.1}, "tracker": {"ridge": 0.1, "forgetting": 1}}
    model = KRLS(1.5, method=method, scale=False, device=device, **own[method]).fit(X[:50], y[:50])
    peer = GaussianProcessRegressor(kernels.RBF(1.5), alpha=0.1, optimizer=None).fit(X[:50], y[:50])
    expected = peer.predict(X[50:], return_std=True)[1]
    function, observed = (model.predict(X[50:], True, noise)[1] for noise in (False, True))
    assert_close(function / observed, expected / np.sqrt(expected**2 + 0.1), 1e-4)


@pytest.mark.parametrize(
    "given", [{"squash": True, "scale": False}, {"focus": True, "threshold": 0.1}]
)
def test_what_cannot_be_done_is_refused(given):
    with pytest.raises(ValueError, match="=True needs"):
        KRLS(**given).fit(*bumpy_problem(20))
