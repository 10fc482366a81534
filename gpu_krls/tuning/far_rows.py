"""Decide how each model learns its calibration rows that have an outlier.

A far target is never learned, though the row's other targets are. A far input is learned as it is,
unless that would tilt the trend of the other rows. A typical value then takes its place.
"""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from gpu_krls.engines.arrays import take_rows
from gpu_krls.engines.interface import Floats, Integers, ModelSpecs
from gpu_krls.preprocessing.calibration import Calibrations
from gpu_krls.training.arrays import on_host
from gpu_krls.training.runner import Runner
from gpu_krls.training.settings import Settings
from gpu_krls.tuning.problems import TuningProblems, create_specs
from gpu_krls.tuning.trials import Trial, run_trials

CHECKED_ROWS = 1000
_TRIAL_ROWS = 4000
_MAX_LINEAR_FRACTION = 0.1  # of the squared errors


class FarRows(NamedTuple):
    calibrations: Calibrations  # with any rows in which an outlier is replaced
    by_problem: dict[int, tuple[Integers, Floats]]  # the rows to learn, and their weights
    has_replaced_input: NDArray[np.bool_]  # by problem


def is_tilted(specs: ModelSpecs, model: int, X: Floats, errors: Floats, weights: Floats) -> bool:
    """Whether a model's errors on these inliers lie on a line, or are not finite."""
    roots = np.sqrt(weights)[:, None]
    errors = errors * roots
    if not np.isfinite(errors).all():
        return True
    # A narrow kernel all but interpolates its entries, so a few other rows could hide the line.
    limits = np.maximum(np.quantile(np.abs(errors), 0.95, axis=0), np.finfo(float).tiny)
    errors = errors.clip(-limits, limits) / limits
    X = specs.centred(model, X) * specs.inverse_width[model, : specs.n_inputs[model]] * roots
    line = X @ np.linalg.lstsq(X, errors)[0]
    return np.sum(line**2) > (_MAX_LINEAR_FRACTION + X.shape[1] / CHECKED_ROWS) * np.sum(errors**2)


def insert_far_rows(values: NDArray, far_values: NDArray, settings: Settings) -> NDArray:
    """They come as late as they can while the dictionary is sure to have capacity for them."""
    index = min(len(values), max(settings["max_dictionary"] - len(far_values), 0))
    return np.insert(values, index, far_values)


def plan_far_rows(problems: TuningProblems, runner: Runner) -> FarRows:
    """The problems must have nothing left to tune."""
    calibrations = problems.calibrations
    outliers = calibrations.outliers
    has_replaced_input = np.zeros(len(problems), bool)
    useful = outliers.rows.with_rows(np.arange(len(outliers.weights)))
    useful = useful.select(~np.all(outliers.has_far_target, axis=1)).take(problems.segments)
    if not len(useful.rows):
        return FarRows(calibrations, {}, has_replaced_input)
    indices = np.flatnonzero(useful.counts).tolist()
    far = useful.rows  # an index into `outliers` for each problem's far row
    segments = problems.segments[useful.owners]
    rows = outliers.rows.rows[far]
    weights = outliers.weights[far]
    X = on_host(take_rows(calibrations.X, rows))
    Y = calibrations.gather_targets(rows, segments)
    typical = calibrations.input_ends[:, segments].mean(axis=0)
    replaced_X = np.where(outliers.has_far_input[far], typical, X)
    # Problems of one segment share these rows, so that their jobs can share a pass.
    _, first, index = np.unique(far, True, True)
    extended, replaced_rows = calibrations.append_rows(replaced_X[first], Y[first])
    replaced_rows = replaced_rows[index]

    if outliers.has_far_target[far].any():
        # Its own prediction teaches a model nothing.
        trials = [
            _create_trial(problems, index)._replace(
                test=replaced_rows[useful.get_slice(index)],
                test_weights=weights[useful.get_slice(index)],
            )
            for index in indices
        ]
        y_pred = np.concatenate([one.predictions for one in run_trials(extended, trials, runner)])
        Y = np.where(outliers.has_far_target[far], y_pred, Y)
        extended, both = calibrations.append_rows(np.r_[X, replaced_X], np.r_[Y, Y])
        rows, replaced_rows = np.split(both, 2)

    has_far_input = useful.reduce(np.maximum, np.any(outliers.has_far_input[far], axis=1))
    checked = np.flatnonzero(has_far_input)
    trials = []
    for problem in checked.tolist():
        trial = _create_trial(problems, problem)
        part = useful.get_slice(problem)
        settings = problems.get_settings(problem)
        train = insert_far_rows(trial.train, rows[part], settings)
        train_weights = insert_far_rows(trial.train_weights, weights[part], settings)
        trials.append(trial._replace(train=train, train_weights=train_weights))
    has_replaced_input[checked] = _find_tilted(extended, trials, runner)
    rows = np.where(has_replaced_input[useful.owners], replaced_rows, rows)
    by_problem = {i: (rows[useful.get_slice(i)], weights[useful.get_slice(i)]) for i in indices}
    needs_new_rows = rows.max() >= len(calibrations.X)
    return FarRows(extended if needs_new_rows else calibrations, by_problem, has_replaced_input)


def _create_trial(problems: TuningProblems, index: int) -> Trial:
    """Its training rows weigh as much as all the inliers, so they resist a far row as much."""
    calibrations = problems.calibrations
    segment = problems.segments[index]
    slices = slice(_TRIAL_ROWS), slice(CHECKED_ROWS)
    trial = Trial.from_slices(calibrations, segment, [problems.get_settings(index)], *slices)
    total_weight = calibrations.weights[calibrations.rows.get_slice(segment)].sum()
    total_weight += calibrations.later_weights[calibrations.later.get_slice(segment)].sum()
    factor = total_weight / trial.train_weights.sum()
    return trial._replace(train_weights=factor * trial.train_weights)


def _find_tilted(calibrations: Calibrations, trials: list[Trial], runner: Runner) -> list[bool]:
    if not trials:
        return []
    segments = np.array([trial.segment for trial in trials])
    settings = [trial.candidates[0] for trial in trials]
    specs = create_specs(calibrations, segments, settings, np.arange(len(trials)))
    results = []
    for model, outcomes in enumerate(run_trials(calibrations, trials, runner)):
        trial = trials[model]
        y_true = calibrations.get_targets(trial.segment)[trial.test]
        errors = np.where(np.isnan(y_true), 0, y_true - outcomes.predictions)
        X = on_host(take_rows(calibrations.X, trial.test))
        has_failed = bool(np.isnan(outcomes.squared).all())
        results.append(has_failed or is_tilted(specs, model, X, errors, trial.test_weights))
    return results
