"""Each target is as accurate as it would be alone."""

import json
import shlex
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from sklearn.model_selection import GridSearchCV

from bench.many import noisy_targets
from gpu_krls import KRLS, SweepCV, load
from gpu_krls.cli.parser import build_parser
from tests.emulator import emulated_gpu
from tests.support import assert_close, bumpy_problem, rmse

X, y = bumpy_problem(400, noise=0)
NOISE = np.random.default_rng(0).normal(size=(300, 2)) * [0.01, 500]
TRUTH = np.c_[y, 1000 * X[:, 0]]
Y = TRUTH[:300] + NOISE
GRID = {"width": [1.5], "penalty": [1e-4, 1e-2, 1.0]}


def with_gaps(Y, share=0.2):
    return np.where(np.random.default_rng(0).random(Y.shape) < share, np.nan, Y)


@pytest.mark.parametrize("settings", [{}, {"threshold": 0.01}, {"method": "sliding_window"}])
def test_a_few_targets_with_gaps_get_the_models_that_they_would_have_alone(settings, tmp_path):
    gappy = with_gaps(Y)
    (model := KRLS(**settings).fit(X[:300], gappy)).save(tmp_path / "model")
    found = load(tmp_path / "model").predict(X[300:])
    for output, known in enumerate(~np.isnan(gappy.T)):
        expected = KRLS(**settings).fit(X[:300][known], gappy[known, output]).predict(X[300:])
        assert_close(found[:, output], expected, 1e-6 * expected.std())
    assert_close(
        KRLS(**settings | model.settings_).fit(X[:300], gappy).predict(X[300:]), found, 1e-3
    )


def test_each_target_of_a_stream_goes_on_as_it_would_alone():
    models = KRLS(), KRLS(), KRLS()
    for rows in np.split(np.arange(300), [1, 9, 50, 51, 52, 298, 299]):
        for model, outputs in zip(models, (slice(None), 0, 1), strict=True):
            model.partial_fit(X[rows], Y[rows, outputs])
    each = np.stack([model.predict(X[300:], return_std=True) for model in models[1:]], axis=2)
    assert_close(models[0].predict(X[300:], return_std=True), each, 1e-6)
    assert (models[0].samples_seen_, models[0].count_seen(X[280:300], Y[280:])) == (300, 20)


def test_a_search_gives_each_target_its_own_settings():
    sweep = SweepCV(KRLS()).fit(X[:300], Y)
    for output in 0, 1:
        alone = SweepCV(KRLS()).fit(X[:300], Y[:, output])
        assert sweep.target_params_[output] == alone.best_params_
        assert_close(sweep.predict(X[300:])[:, output], alone.predict(X[300:]), 1e-6)
        assert_close(sweep.out_of_fold()[:, output], alone.out_of_fold(), 1e-6)
    assert sweep.verify().agrees


@pytest.mark.parametrize("scoring", [None, "neg_median_absolute_error"])
@pytest.mark.parametrize("share", [0, 0.2])
def test_per_target_picks_as_a_search_of_each_alone(scoring, share):
    gappy, fold = with_gaps(Y, share), np.arange(300) % 3
    splits = [(np.flatnonzero(fold != n), np.flatnonzero(fold == n)) for n in range(3)]
    sweep = SweepCV(KRLS(), GRID, cv=splits, per_target=True, scoring=scoring).fit(X[:300], gappy)
    means = []
    for output, known in enumerate(~np.isnan(gappy.T)):
        own = [[rows[known[rows]] for rows in split] for split in splits]
        search = GridSearchCV(KRLS(), GRID, cv=own, scoring=scoring, refit=False)
        search.fit(X[:300], Y[:, output])
        assert sweep.target_params_[output] == search.best_params_
        expected = (
            KRLS(**search.best_params_).fit(X[:300][known], Y[known, output]).predict(X[300:])
        )
        assert_close(sweep.predict(X[300:])[:, output], expected, 1e-4 * expected.std())
        means.append(search.cv_results_["mean_test_score"])
    assert sweep.target_params_[0] != sweep.target_params_[1]
    np.testing.assert_allclose(sweep.cv_results_["mean_test_score"], np.mean(means, axis=0), 1e-4)


def test_many_targets_share_widths_and_each_has_the_penalty_for_its_noise(tmp_path):
    X, Y, new, truth = noisy_targets(300, 2, 120)
    (model := KRLS().fit(X, Y)).save(tmp_path / "model")
    each, found = model.settings_["target_settings"], load(tmp_path / "model").predict(new)
    assert len({one["width"] for one in each}) == 1
    assert 3 < len(model.specs_) == len({one["penalty"] for one in each}) < 15
    alone = np.column_stack([KRLS().fit(X, y).predict(new) for y in Y.T[::4]])
    errors, least = (((one - truth[:, ::4]) ** 2).mean(axis=0) for one in (found[:, ::4], alone))
    assert errors.mean() < 1.1 * least.mean()
    assert np.exp(np.log(errors / least).mean() / 2) < 1.2
    stream = KRLS()
    for rows in np.split(np.arange(300), [1, 2, 10, 60, 130, 290]):
        stream.partial_fit(X[rows], with_gaps(Y, 0.1 * rows[0] / 300)[rows]).save(
            tmp_path / "model"
        )
        stream = load(tmp_path / "model")
    assert rmse(stream.predict(new), truth) < 1.15 * rmse(found, truth)


def test_gaps_among_many_targets_cost_only_their_own_rows(device):
    X, Y, new, _ = noisy_targets(80, 2, 20)
    settings = {"width": 0.4, "penalty": 0.01, "threshold": 1e-9, "ridge": 1e-10, "scale": False}
    gappy = with_gaps(Y)
    found = KRLS(device=device, **settings).fit(X, gappy).predict(new[:20])
    sweep = SweepCV(KRLS(device=device, **settings), {"penalty": [0.01, 1]}, cv=2, refit=False)
    errors = sweep.fit(X, gappy).scores_.squared[0, 0, 0]
    for output, known in enumerate(~np.isnan(gappy.T)):
        alone = KRLS(**settings).fit(X[known], Y[known, output])
        assert_close(found[:, output], alone.predict(new[:20]), 1e-3)
        train, test = known & (np.arange(80) >= 40), known & (np.arange(80) < 40)
        expected = rmse(alone.fit(X[train], Y[train, output]).predict(X[test]), Y[test, output])
        assert_close(errors[output] ** 0.5, expected, 1e-4)
    assert sweep.verify().agrees


@pytest.mark.parametrize("size", [25, 1000])
@pytest.mark.parametrize("weights", [None, np.arange(90) % 4])
def test_a_ladder_of_many_targets_scores_as_the_models_themselves(device, size, weights):
    X, Y, _, _ = noisy_targets(90, 2, 40)
    X[50:60], model = X[:10], KRLS(max_dictionary=size, threshold=1e-2, scale=False)
    splits = [(np.arange(n), np.arange(n, n + 20)) for n in (40, 70)]
    own = {} if weights is None else {"sample_weight": weights}
    sweep = SweepCV(model, GRID, cv=splits, device=device, refit=False).fit(X, Y, **own)
    search = GridSearchCV(model, GRID, cv=splits, refit=False).fit(X, Y, **own)
    for name in "split0_test_score", "split1_test_score":
        np.testing.assert_allclose(sweep.cv_results_[name], search.cv_results_[name], 1e-4)
    assert sweep.verify().agrees


def test_launches_do_not_grow_with_the_targets():
    counts = []
    for n_targets in 40, 160:
        with emulated_gpu() as cupy:
            sweep = SweepCV(KRLS(device="cuda"), GRID, cv=2, per_target=True)
            sweep.fit(*noisy_targets(40, 2, n_targets)[:2])
        counts.append(cupy.launches.total())
        assert cupy.operations["eigh"]
    assert counts[1] <= counts[0]


def test_what_is_wrong_with_targets_is_named():
    with pytest.raises(ValueError, match="target 1, counted from 0, has no value"):
        KRLS().fit(X[:300], Y * [1, np.nan])
    with pytest.raises(ValueError, match="target_settings is for 1 targets, but y has 2"):
        KRLS(target_settings=[{}]).fit(X[:300], Y)
    with pytest.raises(ValueError, match="y has NaN"):
        KRLS().fit(X[:300], with_gaps(Y)[:, 0])


def generate_batches():
    """`purity` is curved and small, and `cost` is linear, noisy and large."""
    random = np.random.default_rng(1)
    frame = pd.DataFrame(random.normal(size=(300, 3)), columns=["heat", "mix", "size"])
    frame["purity"] = 0.9 + 0.04 * np.cos(2 * frame["heat"]) + random.normal(0, 0.001, 300)
    frame["cost"] = 50_000 + 9000 * frame["size"] + random.normal(0, 3000, 300)
    return frame


def test_each_target_gets_its_own_verdict_on_the_baselines(run):
    frame = generate_batches()
    frame.to_csv("a.csv", index=False)
    line = "sweep a.csv --features heat,size --target purity,cost --width 0.5 --penalty 0.01,0.1"
    printed = run(f"{line} --report page.html").out
    assert "linear baseline wins for 'cost':" in printed
    assert "RMSE of 'purity' on the same splits: KRLS 0.00" in printed
    assert "<td>purity</td>" in Path("page.html").read_text("utf-8")
    errors = json.loads(run(f"{line} --json").out)["rmse_by_target"]
    assert errors["purity"]["KRLS"] < errors["purity"]["linear"] / 4
    assert errors["cost"]["mean"] == pytest.approx(frame["cost"].std(), rel=0.02)


def test_the_command_matches_renamed_targets_by_their_other_names(run):
    frame = generate_batches()
    frame[:150].to_csv("a.csv", index=False)
    frame[150:].rename(columns={"cost": "price"}).to_csv("b.csv", index=False)
    run("sweep a.csv --features heat,size --target purity,cost --width 1 --penalty 0.01 --save m")
    run("update m b.csv --target price,purity")
    assert load("m").score(frame, frame[["purity", "cost"]]) > 0.85
    assert run("predict m b.csv").out.startswith("line,prediction purity,prediction price\n")


def test_the_command_is_not_swayed_by_a_targets_unit_and_keeps_rows_with_one_target(run):
    frame = generate_batches()
    frame.loc[::9, "cost"] = np.nan
    frame.to_csv("a.csv", index=False)
    line = "sweep a.csv --features heat,mix,size --json --target purity"
    both, alone = (json.loads(run(line + more).out) for more in (",cost --save model", ""))
    assert (both["target_params"][0], both["missing_rows"]) == (alone["best_params"], 0)
    assert "learned 0 new" in run("update model a.csv").err
    assert run("predict model a.csv").out.startswith("line,prediction purity,prediction cost\n")


def test_targets_are_matched_by_name_and_scored_without_their_gaps(tmp_path):
    inputs = np.random.default_rng(0).normal(size=(120, 1))
    frame = pd.DataFrame({"p": np.sin(inputs[:, 0]), "q": inputs[:, 0] ** 2})
    frame.loc[::5, "q"] = np.nan
    KRLS(1, penalty=1e-3).fit(inputs, frame).save(tmp_path / "model")
    model = load(tmp_path / "model").partial_fit(inputs, frame[["q", "p"]])
    search = SweepCV(KRLS(1), {"penalty": [1e-3]}).fit(inputs, frame)
    for one in model, search:
        assert one.score(inputs, frame[["q", "p"]]) == one.score(inputs, frame) > 0.99
    with pytest.raises(ValueError, match="target 'q' must hold numbers"):
        KRLS().fit(inputs, frame.assign(q="a"))


def test_a_sweep_keeps_its_own_copy_of_the_rows():
    inputs = np.random.default_rng(0).normal(size=(60, 1))
    values = np.sin(inputs[:, 0])
    search = SweepCV(KRLS(1), {"penalty": [1e-3]}).fit(inputs, values)
    expected = search.out_of_fold()
    inputs[:], values[:] = 0, 0
    assert_close(search.out_of_fold(), expected, 0)


def test_a_column_option_that_is_given_twice_names_both():
    words = shlex.split("sweep a.csv --target y --target z --features a --features b,c")
    args = build_parser().parse_args(words)
    assert (args.target, args.features) == ("y,z", "a,b,c")
