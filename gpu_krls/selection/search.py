"""The search that a regression gets when it has no grid: the tuner, with a larger budget."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from gpu_krls.engines.interface import Integers
from gpu_krls.models.tables.local_fit import MIN_ROWS, LocalFit
from gpu_krls.preprocessing.calibration import Calibrations
from gpu_krls.training.runner import Runner
from gpu_krls.training.settings import Settings
from gpu_krls.tuning.pipeline import plan_training, split_engine
from gpu_krls.tuning.problems import TuningProblems
from gpu_krls.tuning.robust import learn_finalists
from gpu_krls.tuning.trials import Trial, compute_squared_errors
from gpu_krls.tuning.validation import apply_factors, list_factors

RANKED_DICTIONARY = 1000
_PARTITION_COUNT = 2
_SIZING_ROWS = 10_000
_MAX_REFIT_WORK = 3e11  # rows × entries²
# What a doubled dictionary must leave of the squared error, to be taken and to be doubled again.
_ERROR_RATIO_TO_DOUBLE = 0.99
_ERROR_RATIO_TO_QUADRUPLE = 0.9
_MAX_LOCAL_RATIO = 0.9  # of local models' squared error, to what the larger dictionary should leave


def create_candidates(
    batches: Sequence[TuningProblems],
    fold_indices: Sequence[Integers],
    output_by_fold: Integers,
    runner: Runner,
    progress_fraction: float,
) -> tuple[list[dict[int, dict[str, Any]]], dict[int, Integers]]:
    """Return each candidate's settings by fold. `fold_indices` has each problem's fold.

    Each fold learns its own, so it is scored with settings that have not seen its test rows. Also
    returns the `dominant_ranks` of each fold that has any.
    """
    settings = batches[0].settings[0]
    is_size_open = "max_dictionary" in settings["open"]
    size = RANKED_DICTIONARY if is_size_open else settings["max_dictionary"]
    size_setting = {"max_dictionary": size} if is_size_open else {}
    finalists = {}
    sizes = {}
    dominant_ranks: dict[int, Integers] = {}
    for problems, folds in zip(batches, fold_indices, strict=True):
        result = learn_finalists(problems, runner, progress_fraction / len(batches), is_search=True)
        dominant_ranks |= {int(folds[i]): ranks for i, ranks in result.dominant_ranks.items()}
        for index, fold in enumerate(folds.tolist()):
            finalists[fold] = result.learned[index]
            sizes[fold] = problems.row_counts[index], problems.unit_weights[index], size
    variants = {}  # by output. Its last fold decides which are worth a trial.
    for output in np.unique(output_by_fold).tolist():
        last = int(np.flatnonzero(output_by_fold == output)[-1])
        variants[output] = [
            (rank, factors)
            for rank, finalist in enumerate(finalists[last])
            for factors in list_factors(finalist, *sizes[last])
        ]
    candidates: list[dict] = [{} for _ in range(max(map(len, variants.values())))]
    for fold, output in enumerate(output_by_fold.tolist()):
        for index, by_fold in enumerate(candidates):
            rank, factors = variants[output][min(index, len(variants[output]) - 1)]
            by_fold[fold] = apply_factors(finalists[fold][rank], *factors) | size_setting
    return candidates, dominant_ranks


def choose_capacity(
    calibrations: Calibrations, segment: int, winner: Settings, runner: Runner, tries_local: bool
) -> dict[str, int]:
    """Return the refit's `max_dictionary`, and `local_models` if those do better.

    Both go by their gains on held-out rows. A large gain from doubling foretells another.
    """
    sizes = [RANKED_DICTIONARY, 2 * RANKED_DICTIONARY]
    row_count = int(calibrations.rows.counts[segment])
    if row_count <= sizes[1]:
        return {"max_dictionary": sizes[1]}
    candidates = [{**winner, "max_dictionary": size} for size in sizes]
    trial = Trial.hold_out(calibrations, segment, candidates, _SIZING_ROWS)
    ((squared, reached_sizes),) = compute_squared_errors(calibrations, [trial], runner)
    before, after = squared.sum(axis=1)
    size = sizes[1]
    if reached_sizes[0] == sizes[0] and not after < _ERROR_RATIO_TO_DOUBLE * before:
        size = sizes[0]
    elif after < _ERROR_RATIO_TO_QUADRUPLE * before:
        affordable = 500 * round((_MAX_REFIT_WORK / row_count) ** 0.5 / 500)
        size = max(sizes[1], min(affordable, 2 * sizes[1]))
    if not (tries_local and winner["adaptive"] and winner["penalty"] and row_count >= MIN_ROWS):
        return {"max_dictionary": size}
    local_ratio = _run_local_trial(calibrations, segment, candidates[0], runner)
    expected_ratio = min(after / before, 1) ** np.log2(size / sizes[0]) if before else 0
    if local_ratio < _MAX_LOCAL_RATIO * expected_ratio:
        return {"max_dictionary": sizes[0], "local_models": _PARTITION_COUNT}
    return {"max_dictionary": size}


def _run_local_trial(
    calibrations: Calibrations, segment: int, settings: Settings, runner: Runner
) -> float:
    if runner.client is not None:  # This model is kept, and a cluster's workers keep none.
        runner = Runner("cpu" if runner.device == "cpu" else "auto", runner.memory_limit)
    index = np.zeros(1, np.int64)
    plan = plan_training(
        TuningProblems.create(calibrations, [settings], index, index + segment), runner
    )
    engine = plan.create_engine(index, runner)
    plan.train(engine, index, runner)
    return LocalFit.create(plan.problems, 0, split_engine(engine, index), runner).run_trial()
