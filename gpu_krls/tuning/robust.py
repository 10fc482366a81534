"""Tuning that a few extreme targets cannot capture.

The evidence takes noise to be normal, so it would explain one such target by narrow widths and no
penalty. A segment that has any is tuned twice: cautiously, on clipped targets, and freely. Both
results then learn the real targets, and leave-one-out errors choose a penalty and one of the two.
"""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from gpu_krls.engines.arrays import take_rows
from gpu_krls.engines.interface import Floats, Integers
from gpu_krls.preprocessing.calibration import Calibrations
from gpu_krls.preprocessing.segments import Segments
from gpu_krls.training.arrays import on_host
from gpu_krls.training.jobs import Wanted
from gpu_krls.training.runner import Runner
from gpu_krls.training.settings import Settings
from gpu_krls.tuning.candidates import add_sparsity, learn_settings
from gpu_krls.tuning.clipping import find_extremes
from gpu_krls.tuning.problems import TuningProblems
from gpu_krls.tuning.trials import Trial, compute_squared_errors
from gpu_krls.tuning.validation import TRIAL_ROWS, apply_factors, limit_dictionary, list_factors

_MIN_ERROR_RATIO = 2  # of the cautious tuning's squared error to the free one's, for that to win
_MIN_INLIER_ERROR_RATIO = 4
_FAILED = 1e100  # the squared error of a model that has broken down
_PENALTY_STEP = 10**0.5
_MAX_NOISE = 1e7
_MAX_ADDED_ROWS = 400  # A sample is sure to represent more extreme rows than this.


class Finalists(NamedTuple):
    learned: list[list[dict[str, Any]]]  # by problem, as from `learn_settings`
    is_validated: NDArray[np.bool_]  # whether held-out rows have chosen among them already
    dominant_ranks: dict[int, Integers]  # as in TuningProblems


class _Path(NamedTuple):
    """One finalist's variants, which differ in their widths and penalties."""

    is_cautious: bool
    kernel_rank: int
    variants: list[dict[str, Any]]


class _Errors(NamedTuple):
    """Sums of squares, for each variant."""

    inliers: Floats  # of the left-out errors
    extremes: Floats
    influence: Floats  # of how far each extreme row moves its own prediction


def learn_finalists(
    problems: TuningProblems, runner: Runner, progress_fraction: float, is_search: bool = False
) -> Finalists:
    """As `learn_settings`, with any cautious tuning in the same batch."""
    if problems.is_classifier:  # A rare class is no extreme target.
        learned = learn_settings(problems, runner, progress_fraction, is_search)
        return Finalists(learned, np.zeros(len(problems), bool), {})
    segments, segment_index = np.unique(problems.segments, return_inverse=True)
    extremes = find_extremes(problems.calibrations, segments)
    has_penalty = np.array([settings["penalty"] != 0 for settings in problems.settings])
    is_clipped = extremes.is_clipped[segment_index] & has_penalty[problems.settings_index]
    clipped = np.flatnonzero(is_clipped)
    both = problems.take(np.r_[np.arange(len(problems)), clipped])
    limits = extremes.limits[np.r_[segment_index, segment_index[clipped]]]
    limits[: len(problems)] = [[-np.inf], [np.inf]]
    both = replace(both, target_limits=limits if len(clipped) else None)
    learned = learn_settings(both, runner, progress_fraction, is_search)
    result = Finalists(learned[: len(problems)], is_clipped, {})
    if not len(clipped):
        return result

    positions = extremes.positions.take(segment_index[clipped])
    paths = []
    trials = []
    extreme_counts = []
    for offset, index in enumerate(clipped.tolist()):
        tunings = learned[len(problems) + offset], learned[index]
        paths.append(_create_paths(problems, index, tunings, varies_widths=not is_search))
        trial, extreme_count = _create_trial(problems, index, paths[-1], positions.get_rows(offset))
        trials.append(trial)
        extreme_counts.append(extreme_count)
    errors = _compute_errors(problems.calibrations, trials, extreme_counts, runner)
    winners = []
    for offset, index in enumerate(clipped.tolist()):
        variants, extreme_error = _choose_variants(paths[offset], errors[offset], is_search)
        winners += [(index, variant) for variant in variants]
        # In the errors' unit, the targets' sum of squares is that of the weights.
        if extreme_error > trials[offset].train_weights.sum() / 2:
            segment = int(problems.segments[index])
            rows = problems.calibrations.rows.rows[positions.get_rows(offset)]
            train = problems.calibrations.train.get_rows(segment)
            result.dominant_ranks[segment] = np.flatnonzero(np.isin(train, rows))
        result.learned[index] = []
    indices, chosen = zip(*winners, strict=True)
    completed = add_sparsity(problems.take(np.array(indices)), chosen)
    for index, variant in zip(indices, completed, strict=True):
        result.learned[index].append(variant)
    return result


def _create_paths(
    problems: TuningProblems, index: int, tunings: Sequence[Sequence[Settings]], varies_widths: bool
) -> list[_Path]:
    """`tunings` are the cautious finalists and the free ones."""
    unit_weight = problems.unit_weights[index]
    sizes = problems.row_counts[index], unit_weight, problems.get_settings(index)["max_dictionary"]
    paths = []
    for is_cautious, finalists in zip((True, False), tunings, strict=True):
        for rank, learned in enumerate(finalists):
            widths = {width for width, _ in list_factors(learned, *sizes)} if varies_widths else {1}
            max_factor = _MAX_NOISE * unit_weight / learned.get("penalty", np.inf)
            step_count = int(np.log(max(max_factor, 1)) / np.log(_PENALTY_STEP))
            variants = [
                apply_factors(learned, width, _PENALTY_STEP**step)
                for width in sorted(widths)
                for step in range(step_count + 1)
            ]
            paths.append(_Path(is_cautious, rank, variants))
    return paths


def _create_trial(
    problems: TuningProblems, index: int, paths: Sequence[_Path], extreme_positions: Integers
) -> tuple[Trial, int]:
    """Return a trial on a sample of the rows, and how many extreme rows it starts with.

    They come first, since `focus` would draw them into the dictionary.
    """
    calibrations = problems.calibrations
    segment = problems.segments[index]
    row_count = calibrations.rows.counts[segment]
    sample = calibrations.rows.starts[segment] + np.arange(min(row_count, TRIAL_ROWS))
    is_extreme = np.isin(sample, extreme_positions)
    weight_factor = len(sample) / row_count
    if len(extreme_positions) > _MAX_ADDED_ROWS:
        extreme_positions = sample[is_extreme]
        weight_factor = 1
    positions = np.r_[extreme_positions, sample[~is_extreme]]
    rows = calibrations.rows.rows[positions]
    weights = calibrations.weights[positions]
    weights[: len(extreme_positions)] *= weight_factor
    settings = problems.get_settings(index)
    candidates = [limit_dictionary({**settings, **one}) for path in paths for one in path.variants]
    return Trial(segment, candidates, rows, weights, rows, weights), len(extreme_positions)


def _compute_errors(
    calibrations: Calibrations, trials: list[Trial], extreme_counts: list[int], runner: Runner
) -> list[_Errors]:
    """A copy of each extreme row is tested too. Unlike the row, it is not left out."""
    rows = Segments.from_lists([trial.test for trial in trials]).truncate(extreme_counts)
    segments = np.array([trial.segment for trial in trials])[rows.owners]
    X = on_host(take_rows(calibrations.X, rows.rows))
    calibrations, copies = calibrations.append_rows(
        X, calibrations.gather_targets(rows.rows, segments)
    )
    trials = [
        trial._replace(
            test=np.r_[copies[rows.get_slice(index)], trial.test],
            test_weights=np.r_[trial.test_weights[: rows.counts[index]], trial.test_weights],
        )
        for index, trial in enumerate(trials)
    ]
    results = []
    all_errors = compute_squared_errors(calibrations, trials, runner, Wanted(leaves_out=True))
    for count, (squared, _) in zip(extreme_counts, all_errors, strict=True):
        fitted, extremes, inliers = np.hsplit(np.minimum(squared, _FAILED), [count, 2 * count])
        influence = (np.sqrt(extremes) - np.sqrt(fitted)) ** 2
        results.append(_Errors(inliers.sum(axis=1), extremes.sum(axis=1), influence.sum(axis=1)))
    return results


def _choose_variants(
    paths: Sequence[_Path], errors: _Errors, is_by_kernel: bool
) -> tuple[list[dict[str, Any]], float]:
    """Return the best variant, or each kernel's, and its squared error on the extreme rows."""
    variants = [variant for path in paths for variant in path.variants]
    counts = [len(path.variants) for path in paths]
    is_cautious = np.repeat([path.is_cautious for path in paths], counts)
    groups = np.repeat([path.kernel_rank * is_by_kernel for path in paths], counts)
    totals = errors.inliers + errors.extremes
    # To the cautious tuning an extreme target is noise. It cannot be predicted, but does harm.
    harms = errors.inliers + errors.influence
    choices = []
    for group in np.unique(groups):
        cautious = np.where((groups == group) & is_cautious, harms, np.inf).argmin()
        free = np.where((groups == group) & ~is_cautious, totals, np.inf).argmin()
        # Two mistakes that are neighbours predict each other, at the cost of all other rows.
        is_much_better = _MIN_ERROR_RATIO * totals[free] < totals[cautious]
        is_much_better &= errors.inliers[free] < _MIN_ERROR_RATIO * errors.inliers[cautious]
        # A real tail at the edge of the data has much influence, but the other rows gain by it.
        is_safe = harms[free] < harms[cautious]
        is_safe |= _MIN_INLIER_ERROR_RATIO * errors.inliers[free] < errors.inliers[cautious]
        is_better = is_safe and totals[free] < totals[cautious]
        choices.append(free if is_much_better or is_better else cautious)
    return [variants[choice] for choice in choices], errors.extremes[choices].min()
