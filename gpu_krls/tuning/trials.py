"""Train models on some of a segment's rows, and predict others. All trials are one batch."""

from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple, Self

import numpy as np

from gpu_krls.engines.arrays import take_rows
from gpu_krls.engines.interface import Floats, Integers
from gpu_krls.preprocessing.calibration import Calibrations
from gpu_krls.preprocessing.segments import Segments
from gpu_krls.training.jobs import Data, Jobs, Outcomes, Wanted
from gpu_krls.training.runner import Runner
from gpu_krls.training.scaling import mean_and_deviation
from gpu_krls.training.settings import Settings
from gpu_krls.tuning.optimizer import some_outputs
from gpu_krls.tuning.problems import create_specs

_MAX_HELD_OUT_ROWS = 2000


class Trial(NamedTuple):
    """Each candidate learns `train`, and predicts `test`."""

    segment: int
    candidates: Sequence[Settings]
    train: Integers
    train_weights: Floats
    test: Integers
    test_weights: Floats

    @classmethod
    def from_slices(
        cls,
        calibrations: Calibrations,
        segment: int,
        candidates: Sequence[Settings],
        train: slice,
        test: slice,
    ) -> Self:
        """The slices are of the segment's calibration rows, which are shuffled."""
        rows = calibrations.rows.get_rows(segment)
        weights = calibrations.weights[calibrations.rows.get_slice(segment)]
        return cls(segment, candidates, rows[train], weights[train], rows[test], weights[test])

    @classmethod
    def hold_out(
        cls, calibrations: Calibrations, segment: int, candidates: Sequence[Settings], max_rows: int
    ) -> Self:
        row_count = calibrations.rows.counts[segment]
        cut = row_count - min(max(row_count // 4, 1), _MAX_HELD_OUT_ROWS)
        slices = slice(min(cut, max_rows)), slice(cut, None)
        return cls.from_slices(calibrations, segment, candidates, *slices)


def run_trials(
    calibrations: Calibrations,
    trials: Sequence[Trial],
    runner: Runner,
    outputs: slice = slice(None),
    request: Wanted = Wanted(),
) -> list[Outcomes]:
    """Unless `request.has_gaps`, a missing target is learned as its segment's mean."""
    if not trials:
        return []
    lists = Segments.from_lists([rows for trial in trials for rows in (trial.train, trial.test)])
    weights = np.concatenate(
        [w for trial in trials for w in (trial.train_weights, trial.test_weights)]
    )
    trial_segments = np.array([trial.segment for trial in trials])
    row_segments = trial_segments[lists.owners // 2]
    X, Y, rows = calibrations.create_table(lists.rows, row_segments)
    needs_fill = Y.shape[1] > 1 and not request.has_gaps and np.isnan(Y).any()
    if needs_fill or Y[:, outputs].shape != Y.shape:
        _, first, index = np.unique(row_segments * len(X) + rows, True, True)
        X = take_rows(X, rows[first])
        Y = Y[:, outputs][rows[first]]
        Y = np.where(np.isnan(Y), calibrations.scaling.offset[:, outputs][row_segments[first]], Y)
        # A row that is both learned and tested keeps one index, so that it can be left out.
        rows = index
    candidates = [settings for trial in trials for settings in trial.candidates]
    candidate_counts = [len(trial.candidates) for trial in trials]
    owners = np.arange(len(trials)).repeat(candidate_counts)
    specs = create_specs(calibrations, trial_segments[owners], candidates, np.arange(len(owners)))
    specs = replace(specs, offset=specs.offset[:, outputs])
    start, stop = lists.starts.reshape(-1, 2)[owners].T
    test_stop = stop + lists.counts[1::2][owners]
    data = Data(X, Y, rows, weights if (weights != 1).any() else np.empty(0))
    jobs = Jobs.staged(data, specs, start, stop, stop, test_stop, False)
    jobs = replace(jobs, precision=np.array([settings["precision"] for settings in candidates]))
    return [*runner.run(jobs, request).cut(candidate_counts)]


def compute_squared_errors(
    calibrations: Calibrations, trials: Sequence[Trial], runner: Runner, request: Wanted = Wanted()
) -> list[tuple[Floats, Integers]]:
    """Return each trial's errors, of (candidates, test rows), and its dictionaries' sizes.

    The errors are weighted, and have each output in its own unit.
    """
    outputs = some_outputs(calibrations.scaling.offset)
    results = []
    for trial, outcomes in zip(
        trials, run_trials(calibrations, trials, runner, outputs, request), strict=True
    ):
        Y = calibrations.get_targets(trial.segment)[:, outputs][np.r_[trial.test, trial.train]]
        Y = np.where(np.isnan(Y), calibrations.scaling.offset[trial.segment, outputs], Y)
        y_true = Y[: len(trial.test)]
        errors = outcomes.predictions.reshape(-1, *y_true.shape) - y_true
        std = mean_and_deviation(Y[len(trial.test) :])[1]
        squared = ((errors / np.where(std > 0, std, np.inf)) ** 2).sum(axis=2)
        squared = np.where(np.isnan(squared), np.inf, squared)
        results.append((squared * trial.test_weights, outcomes.size))
    return results
