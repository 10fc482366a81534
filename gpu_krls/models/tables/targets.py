"""Which targets of a table share a model, and with what settings."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from gpu_krls.engines.interface import Integers
from gpu_krls.engines.kinds import METHODS
from gpu_krls.models.tables.defaults import shown, table_settings, with_own
from gpu_krls.models.tables.learning import warn_of_dominant_rows
from gpu_krls.preprocessing.calibration import Calibrations, calibrate_segments
from gpu_krls.preprocessing.dataset import Dataset
from gpu_krls.preprocessing.segments import Segments
from gpu_krls.training.jobs import Wanted
from gpu_krls.training.runner import Runner
from gpu_krls.training.settings import Params, Settings, is_classifier, is_tuned
from gpu_krls.tuning.candidates import add_sparsity
from gpu_krls.tuning.pipeline import tune_settings
from gpu_krls.tuning.problems import TuningProblems, round_setting
from gpu_krls.tuning.trials import Trial, run_trials

FEW_TARGETS = 16
_PENALTIES = 4.0 ** np.arange(-10, 5)  # times a row's weight
_ROWS_TO_CHOOSE_ON = 4000
_NEAR = 1.01  # times the least squared error

Group = tuple[Integers, Params]
"""Some outputs, and the settings that they have beside the model's."""


def has_own_models(n_outputs: int, params: Params) -> bool:
    """Whether targets that differ in their settings or their gaps get a model each."""
    return n_outputs <= FEW_TARGETS or params["id_col"] is not None or is_classifier(params)


def check_gaps(settings: Settings) -> None:
    if not METHODS[settings["method"]].takes_blocks:
        raise ValueError(f"gaps among more than {FEW_TARGETS} targets need the method 'ald'")


def _calibrate_table(data: Dataset, settings: Settings) -> Calibrations:
    return calibrate_segments(data, Segments.from_lists([np.arange(len(data))]), [settings])


def _by_penalty(data: Dataset, settings: Settings, runner: Runner) -> list[Params]:
    """Each target's settings. All have the same widths, and leave-one-out errors pick a penalty."""
    calibrations = _calibrate_table(data, settings)
    problems = TuningProblems.create(calibrations, [settings])
    tuned = tune_settings(problems, runner)
    warn_of_dominant_rows([*tuned.dominant_ranks.values()])
    chosen = tuned.get_settings(0)
    keeps = {"drop_outliers": False} if calibrations.is_spiky[0] else {}  # as all together would
    if "penalty" not in settings["open"]:
        return [shown(chosen) | keeps] * data.Y.shape[1]
    path = [{**chosen, "penalty": round_setting(p)} for p in problems.unit_weights[0] * _PENALTIES]
    path = add_sparsity(problems.take(np.zeros(len(path), np.int64)), path)
    # With one threshold and one ridge the penalties share a pass.
    candidates = [path[0] | {"penalty": one["penalty"]} for one in path]
    rows = slice(_ROWS_TO_CHOOSE_ON)
    trial = Trial.from_slices(calibrations, 0, candidates, rows, rows)
    request = Wanted("errors", leaves_out=True, has_gaps=True)
    squared = run_trials(calibrations, [trial], runner, request=request)[0].squared
    lowest = np.fmin.reduce(squared)
    is_near = (squared <= _NEAR * lowest) | np.isnan(lowest)
    # Fewer penalties make fewer models, so the one that suits most targets comes first.
    best = np.full(len(is_near.T), -1)
    while (is_open := best < 0).any():
        index = len(path) - 1 - is_near[::-1, is_open].sum(axis=1).argmax()
        best[is_open & is_near[index]] = index
    choices = [shown(one) | keeps for one in path]
    return [choices[index] for index in best]


def _alike(each: Sequence[Params]) -> list[Group]:
    members: dict[str, list[int]] = {}
    texts = {id(own): repr(own) for own in {id(own): own for own in each}.values()}
    for output, own in enumerate(each):
        members.setdefault(texts[id(own)], []).append(output)
    return [(np.array(outputs), each[outputs[0]]) for outputs in members.values()]


def groups_of(data: Dataset, params: Params, runner: Runner) -> list[Group]:
    given, n_outputs = params["target_settings"], data.Y.shape[1]
    if given is not None and len(given) != n_outputs:
        raise ValueError(f"target_settings is for {len(given)} targets, but y has {n_outputs}")
    if (is_empty := np.isnan(data.Y[data.weights > 0]).all(axis=0)).any() and data.weights.any():
        raise ValueError(f"target {is_empty.argmax()}, counted from 0, has no value")
    each = given or [{}] * n_outputs
    groups = _alike(each)
    settings = [table_settings(with_own(params, own, "a target")) for _, own in groups]
    if has_own_models(n_outputs, params):
        is_shared = len(groups) == 1 and not (is_tuned(settings[0]) or np.isnan(data.Y).any())
        is_shared |= is_classifier(params)
        return groups if is_shared else [(np.array([n]), own) for n, own in enumerate(each)]
    found = list[Group]()
    for (outputs, own), one in zip(groups, settings, strict=True):
        learned = _by_penalty(data.of_outputs(outputs), one, runner) if is_tuned(one) else [{}]
        for places, more in _alike(learned * (len(outputs) // len(learned))):
            found.append((outputs[places], {**own, **more}))
    return found


def select_rows(data: Dataset, outputs: Any, settings: Settings) -> Integers:
    """Return the rows that the model of these targets takes in. Only "ald" takes the weight 0."""
    if METHODS[settings["method"]].takes_blocks:
        return np.arange(len(data))
    return np.flatnonzero(data.of_outputs(outputs).weights > 0)


def rows_for(data: Dataset, outputs: Any, settings: Settings) -> Dataset:
    """The rows of `select_rows`, with these targets alone."""
    rows = select_rows(data, outputs, settings)
    data = data.of_outputs(outputs)
    return data if len(rows) == len(data) else data.take(rows)


def filled(data: Dataset, settings: Settings, runner: Runner) -> Dataset:
    """With what the other rows predict in each gap, which leaves the fit as it is without it."""
    if not (is_missing := np.isnan(data.Y)).any():
        return data
    check_gaps(settings)
    calibrations = _calibrate_table(data, {**settings, "calibration": None})
    rows = calibrations.rows.rows, calibrations.weights
    trial = Trial(0, [settings], *rows, calibrations.train.rows, np.ones(len(data)))
    request = Wanted(leaves_out=True, has_gaps=True)  # A row then has the z of its own turn.
    (outcomes,) = run_trials(calibrations, [trial], runner, request=request)
    return replace(data, Y=np.where(is_missing, outcomes.predictions, data.Y))
