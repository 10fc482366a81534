"""Jobs give the same results however they are joined, and what the reference or a refit gives."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from gpu_krls import KRLS, Forecaster, SweepCV, backtest
from gpu_krls.datasets import mackey_glass
from gpu_krls.engines.choice import create_engine
from gpu_krls.engines.interface import QUESTION, Rows
from gpu_krls.engines.kinds import KERNEL, METHOD, METHODS
from gpu_krls.reference import reference_for
from gpu_krls.training import runner as runner_module
from gpu_krls.training.jobs import Data, Jobs, Wanted
from gpu_krls.training.runner import ReferenceRunner, Runner
from gpu_krls.training.settings import specs_of
from tests.support import assert_close, long_table, smooth_problem, waves


def random_jobs(seed, online=False, n_tested=9):
    """Three models with two stages each, two of which may share a ladder."""
    random = np.random.default_rng(seed)
    X, y = smooth_problem(80, random.integers(1, 5), seed=seed)
    weights = random.uniform(0.5, 2, 80) if seed % 2 else np.empty(0)
    columns = {"width": [1, 1, 2], "penalty": [0.01, 1, 0.1], "threshold": 0.01, "ridge": 1e-3}
    stop = np.add([[30], [60]], [0, 0, random.integers(9)])
    first = stop - n_tested * online
    data, specs = (
        Data(X, y[:, None], random.permutation(80), weights),
        specs_of(columns, 3, X.shape[1], 1),
    )
    return Jobs.staged(data, specs, np.zeros(3, int), stop, first, first + n_tested, online)


@pytest.mark.parametrize(
    ("wanted", "online"), [(Wanted(), False), (Wanted(), True), (Wanted("fed back", 4), False)]
)
def test_jobs_give_what_the_reference_gives(device, wanted, online):
    jobs = random_jobs(1, online, 1 if wanted.n_steps > 1 else 9)
    found, expected = Runner(device).run(jobs, wanted), ReferenceRunner().run(jobs, wanted)
    assert_close(found.predictions, expected.predictions, 1e-4)
    assert_close(found.size, expected.size, 0)


@given(seeds=st.lists(st.integers(0, 99), min_size=2, max_size=4), online=st.booleans())
def test_joined_jobs_give_what_each_list_gives_alone(seeds, online):
    runner, lists = Runner("cpu"), [random_jobs(seed, online) for seed in seeds]
    for jobs, together in runner.map(zip(lists, lists, strict=True)):
        assert_close(together.predictions, runner.run(jobs).predictions, 0)
        targets = jobs.data.Y[np.concatenate([jobs.test_rows(job) for job in range(6)])]
        squared = ((targets - together.predictions) ** 2).reshape(6, -1).mean(axis=1)
        assert_close(runner.run(jobs, Wanted("errors")).squared[:, 0], squared, 1e-12)


@pytest.mark.parametrize("step", [3, 200])
def test_a_question_is_answered_in_its_turn_and_changes_nothing(device, step):
    (X, y), is_sample = smooth_problem(200), np.random.default_rng(0).random(200) < 0.6
    is_sample[0] = True
    specs = specs_of({"width": 1.5, "method": [*METHODS], "max_dictionary": 16}, len(METHODS), 3, 1)
    engine = create_engine(specs, "cpu" if device == "cpu" else "cuda:0")
    samples = engine.load(X, y[:, None], None, np.where(is_sample, 1, QUESTION))
    results, places = engine.new_results(200 * len(specs)), 200 * np.arange(len(specs))
    for start in range(0, 200, step):
        engine.train(samples, Rows(start, min(start + step, 200), 0, places), results)
    assert engine.samples_seen.tolist() == [is_sample.sum()] * len(specs)
    for model, found in enumerate(engine.to_host(results).reshape(-1, 200)):
        reference = reference_for(specs, model)
        expected = [
            reference.update([x], [target]) if learns else reference.predict([x])
            for x, target, learns in zip(X, y, is_sample, strict=True)
        ]
        assert_close(found, np.ravel(expected), 1e-4)


def test_the_ids_in_saved_models_never_change():
    assert KERNEL._fields[:6] == (
        "gaussian",
        "laplace",
        "matern32",
        "matern52",
        "polynomial",
        "linear",
    )
    assert METHOD._fields[:4] == ("ald", "sliding_window", "fixed_budget", "tracker")
    assert all(ids == tuple(range(len(ids))) for ids in (KERNEL, METHOD))


@pytest.mark.parametrize(
    ("model", "grid", "data"),
    [
        (KRLS(), {"kernel": ["gaussian", "laplace"]}, smooth_problem(90)),
        (Forecaster(4), {"width": [2, 4]}, (mackey_glass(300),)),
    ],
)
def test_a_checkpoint_and_the_progress_cover_the_tuning_too(
    model, grid, data, tmp_path, monkeypatch
):
    shares = []
    search = SweepCV(model, grid, cv=2, refit=False, checkpoint=tmp_path, progress=shares.append)
    expected = search.fit(*data).cv_results_["rmse"]
    assert len({file.name.split("-")[0] for file in tmp_path.iterdir()}) > 1
    assert shares == sorted(shares)
    assert shares[-1] == pytest.approx(1)
    monkeypatch.setattr(runner_module, "run_passes", None)
    assert_close(search.fit(*data).cv_results_["rmse"], expected, 0)


@pytest.mark.parametrize(
    "settings", [{}, {"threshold": 0.01}, {"recursive": True}, {"calibration": 50}]
)
def test_series_are_calibrated_together_as_each_would_be_alone(settings):
    series = waves([260, 40, 150, 255])
    series["s3"].iloc[[0, 70, 71]], series["s2"].iloc[:30] = np.nan, 4
    together = Forecaster(horizon=2, **settings).fit(long_table(series))
    for number, values in enumerate(series.values()):
        alone = Forecaster(horizon=2, **settings).fit(values)
        assert alone.difference_ == together.difference_[number]
        for name in "center", "inverse_width", "offset", "penalty", "n_inputs":
            assert_close(getattr(together.specs_, name)[number], getattr(alone.specs_, name)[0], 0)


def test_launches_grow_with_neither_the_series_nor_the_origins(emulator):
    counts = []
    for n_series, n_windows in (2, 1), (4, 3):
        table = long_table(waves([130] * n_series))
        emulator.launches.clear()
        backtest(Forecaster(3, 2, device="cuda"), table, n_windows=n_windows)
        counts.append(emulator.launches["gather"])
    assert counts[1] <= 1.3 * counts[0] < 100
