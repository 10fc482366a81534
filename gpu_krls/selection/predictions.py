"""Assemble the predictions of jobs into those of whole splits."""

from collections import defaultdict
from collections.abc import Iterable, Iterator
from itertools import groupby
from typing import Any, NamedTuple

import numpy as np
from sklearn.utils import _safe_indexing

from gpu_krls.engines.interface import Floats, Integers
from gpu_krls.selection.problem import Cells, Problem
from gpu_krls.training.jobs import Jobs, Outcomes
from gpu_krls.training.runner import Runner


class SplitPredictions(NamedTuple):
    series: int
    split: int
    candidates: Integers
    values: Floats  # (candidates, test rows, outputs), before `Problem.restore_targets`


def gather_predictions(
    problem: Problem, results: Iterable[tuple[Cells, Outcomes]]
) -> Iterator[SplitPredictions]:
    """What no job predicts is NaN."""
    for _, wave_results in groupby(results, lambda result: result[0].wave):
        pending = defaultdict[tuple[int, int], dict[int, Floats]](dict)  # by series and split
        for cells, outcomes in wave_results:
            keys = zip(cells.series.tolist(), cells.split.tolist(), strict=True)
            predictions = cells.get_predictions(outcomes)
            for job, key in enumerate(keys):
                candidate = int(cells.candidate[job])
                if cells.is_complete:
                    pending[key][candidate] = predictions[job]
                    continue
                if candidate not in pending[key]:
                    shape = len(problem.test_rows[key]), problem.n_outputs
                    pending[key][candidate] = np.full(shape, np.nan)
                pending[key][candidate][cells.get_test_index(job)] = predictions[job]
            if cells.is_complete:
                yield from _flush_pending(pending)
        yield from _flush_pending(pending)


def _flush_pending(pending: dict[tuple[int, int], dict[int, Floats]]) -> Iterator[SplitPredictions]:
    for key in [*pending]:
        by_candidate = pending.pop(key)
        values = np.array([*by_candidate.values()])
        yield SplitPredictions(*key, np.array([*by_candidate]), values)


def predict_singly(problem: Problem, series: int, split: int, estimator: Any) -> Floats:
    """Return (test rows, outputs), from an estimator of `Problem.fit_split`."""
    data = problem.create_scored_rows(series, split)
    predict = estimator.predict if problem.classes is None else estimator.predict_proba
    return np.reshape(predict(_safe_indexing(data.X, data.rows)), data.y_true.shape)


def predict_held_out(
    problem: Problem, winners: Integers, runner: Runner, only: tuple[int, int] | None = None
) -> dict[tuple[int, int], Floats]:
    """By series and split, from each series' and output's winner, which is trained again."""
    keys = [only] if only else problem.test_rows
    result = {key: np.full(problem.truth(*key).shape, np.nan) for key in keys}

    def generate_jobs() -> Iterator[tuple[Cells, Jobs]]:
        candidates = np.unique(winners[[only[0]] if only else problem.scored])
        for cells in problem.cells(candidates, runner, 0, only[0] if only else None):
            job_winners = winners[cells.series, cells.outputs]
            is_selected: Any = (job_winners == cells.candidate[:, None]).any(axis=1)
            if only:
                is_selected &= cells.split == only[1]
            if is_selected.any():
                selected = cells.with_jobs(is_selected)
                yield selected, selected.jobs

    results = runner.map(generate_jobs(), problem.wanted)
    for series, split, candidates, values in gather_predictions(problem, results):
        if (series, split) in result:
            for candidate, y_pred in zip(candidates, values, strict=True):
                np.copyto(result[series, split], y_pred, where=winners[series] == candidate)
    result = {key: problem.restore_targets(*key, y_pred) for key, y_pred in result.items()}
    for key, y_pred in result.items():
        for candidate in np.unique(winners[key[0]]).tolist():
            if problem.is_fitted_singly(candidate, *key):
                estimator = problem.fit_split(candidate, *key, runner.latest)
                is_winner = winners[key[0]] == candidate
                np.copyto(y_pred, predict_singly(problem, *key, estimator), where=is_winner)
    return result
