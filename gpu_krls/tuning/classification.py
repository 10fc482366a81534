"""What a classifier learns from leave-one-out errors: whether one width serves, and its link."""

from collections.abc import Sequence
from itertools import product
from typing import NamedTuple

import numpy as np

from gpu_krls.engines.arrays import download_rows
from gpu_krls.engines.interface import Floats, Integers
from gpu_krls.preprocessing.calibration import Calibrations
from gpu_krls.preprocessing.segments import Segments
from gpu_krls.training.jobs import Wanted
from gpu_krls.training.runner import Runner
from gpu_krls.training.settings import Settings
from gpu_krls.tuning.links import count_link_values, fit_links, normalize_weights, weigh_classes
from gpu_krls.tuning.problems import TuningProblems, round_setting
from gpu_krls.tuning.trials import Trial, run_trials

_WIDTH_FACTORS = 0.5, 1, 2  # times the root of the scaled inputs' total variance
_PENALTIES = 0.003, 0.01, 0.03, 0.1, 0.3, 1, 3  # times a row's weight
_SELECTION_ROWS = 600
# Learned widths flatter the log loss of the rows that they were learned from, by about 1 each in
# all, and by at most this.
_MAX_LOSS_OFFSET = 20
_LINK_TRAIN_ROWS = 10_000
LINK_TEST_ROWS = 2000
_MAX_BLOCK_CELLS = 2**19


class _Request(NamedTuple):
    """The arguments of `Trial.from_slices`. `test` is the start of `train`."""

    segment: int
    candidates: Sequence[Settings]
    train: slice
    test: slice


def compare_with_one_width(
    problems: TuningProblems, chosen: Sequence[Settings], runner: Runner
) -> list[Settings]:
    """Replace `chosen` by a model with one width for all features, where that classifies better.

    The evidence takes the targets' noise to be normal, so it overfits the widths to a few rows at
    the border between classes. Ids do not need this, since they start from their pool's widths.
    """
    calibrations = problems.calibrations
    is_due = problems.is_open("width") & problems.gather_setting("scale") & ~problems.shares_start
    indices = np.flatnonzero(is_due & problems.is_classifier).tolist()
    trials = []
    for index in indices:
        segment = problems.segments[index]
        radius = float(calibrations.scaling.variance[segment].sum()) ** 0.5 or 1
        candidates = [chosen[index]]
        for width, penalty in product(_WIDTH_FACTORS, _PENALTIES):
            widths = (round_setting(width * radius),) * calibrations.encoding.feature_count
            values = {"kernel": "gaussian", "width": widths, "linear": 0.0, "threshold": 1e-4}
            values |= {"penalty": round_setting(penalty * problems.unit_weights[index])}
            values |= {"ridge": 1e-5}
            opened = {name: values[name] for name in values.keys() & chosen[index]["open"]}
            candidates.append({**chosen[index], **opened})
        # The last rows are those that the evidence has seen least of.
        rows = slice(-_SELECTION_ROWS, None)
        trials.append(_Request(segment, candidates, rows, rows))
    results = [*chosen]
    loss_offset = min(calibrations.encoding.feature_count + 2, _MAX_LOSS_OFFSET)
    for index, trial, (_, losses) in zip(
        indices, trials, _fit_trial_links(calibrations, trials, runner), strict=True
    ):
        losses[0] += loss_offset * min(_SELECTION_ROWS / problems.row_counts[index], 1)
        results[index] = trial.candidates[int(losses.argmin())]
    return results


def learn_links(problems: TuningProblems, runner: Runner) -> Floats | None:
    """Return each problem's link, or None for a regression. Nothing may be left to tune."""
    if not problems.is_classifier:
        return None
    calibrations = problems.calibrations
    segments, segment_index = np.unique(problems.segments, return_inverse=True)
    members = Segments.from_owners(segment_index, len(segments))
    trials = []
    for offset, segment in enumerate(segments.tolist()):
        candidates = [*map(problems.get_settings, members.get_rows(offset))]
        slices = slice(_LINK_TRAIN_ROWS), slice(LINK_TEST_ROWS)
        trials.append(_Request(segment, candidates, *slices))
    fitted = _fit_trial_links(calibrations, trials, runner)
    links = np.concatenate([links for links, _ in fitted])[np.argsort(members.rows)]
    return np.array([apply_class_weight(problems, *pair) for pair in enumerate(links)])


def apply_class_weight(problems: TuningProblems, index: int, link: Floats) -> Floats:
    calibrations = problems.calibrations
    positions = calibrations.rows.get_slice(problems.segments[index])
    sizes = calibrations.weights[positions] @ calibrations.Y[calibrations.rows.rows[positions]]
    return weigh_classes(link, problems.get_settings(index)["class_weight"], sizes)


def _create_trials(
    calibrations: Calibrations, requests: Sequence[_Request]
) -> tuple[Calibrations, list[Trial]]:
    """A row that stands for several draws leaves out one. A copy of it keeps the others' weight.

    A trial's test weights sum to its effective number of draws.
    """
    draw_counts = calibrations.draw_counts
    assert draw_counts is not None
    all_rows = calibrations.rows
    weights = calibrations.weights
    draw_weights = calibrations.draw_weights
    copies = np.zeros_like(draw_counts)
    if len(repeated := np.flatnonzero(draw_counts > 1)):
        rows = all_rows.rows[repeated]
        X = download_rows(calibrations.X, rows)
        calibrations, copies[repeated] = calibrations.append_rows(X, calibrations.Y[rows])
    trials = []
    for segment, candidates, train_slice, test_slice in requests:
        positions = all_rows.get_positions(np.array([segment]))
        train = positions[train_slice]
        test = positions[test_slice]
        copied = train[draw_counts[train] > 1]
        trials.append(
            Trial(
                segment=segment,
                candidates=candidates,
                train=np.r_[all_rows.rows[train], copies[copied]],
                train_weights=np.r_[
                    draw_weights[train],
                    weights[copied] - draw_weights[copied],
                ],
                test=all_rows.rows[test],
                test_weights=normalize_weights(weights[test], draw_counts[test]),
            )
        )
    return calibrations, trials


def _fit_trial_links(
    calibrations: Calibrations, requests: Sequence[_Request], runner: Runner
) -> list[tuple[Floats, Floats]]:
    """Return the results of `fit_links` for each request's candidates."""
    if not requests:
        return []
    calibrations, trials = _create_trials(calibrations, requests)
    outcomes = run_trials(calibrations, trials, runner, request=Wanted(leaves_out=True))
    scores = np.concatenate([one.predictions for one in outcomes])
    candidate_counts = [len(trial.candidates) for trial in trials]
    owners: Integers = np.arange(len(trials)).repeat(candidate_counts)
    tests = Segments.from_lists([trial.test for trial in trials])
    weights = np.concatenate([trial.test_weights for trial in trials])[tests.get_positions(owners)]
    rows = tests.take(owners)
    class_count = scores.shape[1]
    links = np.empty((len(rows), count_link_values(class_count)))
    losses = np.empty(len(rows))
    for block in rows.iterate_blocks(_MAX_BLOCK_CELLS / class_count):
        links[block.indices], losses[block.indices] = fit_links(
            block.gather(scores),
            calibrations.Y[block.gather(rows.rows)],
            block.gather(weights) * block.is_valid,
        )
    cuts = np.cumsum(candidate_counts)[:-1]
    return [*zip(np.split(links, cuts), np.split(losses, cuts), strict=True)]
