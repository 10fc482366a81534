"""Train one of a sweep's candidates again, and compare it with the reference."""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from gpu_krls.engines.interface import Floats
from gpu_krls.models.docstrings import documented
from gpu_krls.reference.agreement import LEAST_DIGITS, digits_of
from gpu_krls.selection.problem import Cells, Problem
from gpu_krls.selection.scores import Scores
from gpu_krls.training.jobs import Outcomes, Wanted
from gpu_krls.training.runner import ReferenceRunner, Runner


@documented
@dataclass(frozen=True)
class Verification:
    """How well one setting of a sweep agrees with the float64 reference.

    `SweepCV.verify` returns it, and it prints as a sentence.

    Attributes
    ----------
    params : dict
        The setting that was checked.
    splits : list of int
        The splits that were checked: the last one, and those that were trained in one pass with it.
    rmse, reference_rmse : float
        The error on those splits, as the sweep found it and as the reference does.
    digits : float
        The digits to which those agree, on the split where they agree least.
    prediction_digits : float
        The digits to which the worst prediction agrees, relative to the targets' spread.
    dictionary_size, reference_dictionary_size : int
        The number of entries that each has on the last split.
    {properties}

    Examples
    --------
    >>> from gpu_krls import Forecaster, SweepCV, datasets
    >>> search = SweepCV(Forecaster(lags=4), {"width": [2, 4]}, cv=2)
    >>> search.fit(datasets.mackey_glass(200)).verify().agrees
    True
    """

    params: dict[str, Any]
    splits: list[int]
    rmse: float
    reference_rmse: float
    digits: float
    prediction_digits: float
    dictionary_size: int
    reference_dictionary_size: int

    @property
    def agrees(self) -> bool:
        """bool: Whether the errors agree to at least 3 digits."""
        return self.digits >= LEAST_DIGITS

    def __str__(self) -> str:
        return (
            f"{'agrees' if self.agrees else 'DISAGREES'} with the float64 reference: "
            f"{self.digits:.1f} digits in RMSE and {self.prediction_digits:.1f} in the worst "
            f"prediction; dictionary {self.dictionary_size}, reference "
            f"{self.reference_dictionary_size}"
        )


def verify(scores: Scores, candidate: int, series: int, runner: Runner) -> Verification:
    """On the model that the last split tests, which is the first target's if each has its own."""
    problem = scores.problem
    parts = problem.cells(np.array([candidate]), runner, 0, series)
    cells = max(parts, key=lambda part: part.split.max())
    cells = cells.with_jobs(cells.split.argmax())
    data, splits = cells.jobs.data, cells.split.tolist()
    cells = cells._replace(jobs=replace(cells.jobs, data=data._replace(Y=np.nan_to_num(data.Y))))
    outcomes, reference = runner.run(cells.jobs), ReferenceRunner().run(cells.jobs)
    errors = _compute_errors(problem, cells, outcomes)
    expected = _compute_errors(problem, cells, reference)
    found, wanted = (np.array([np.mean(one**2) for one in each]) for each in (errors, expected))
    # A model does not depend on its batch, so the sweep's own errors are checked where they can be.
    is_comparable = cells.is_complete or not problem.needs_predictions
    is_comparable &= not any(problem.is_fitted_singly(candidate, series, one) for one in splits)
    if is_comparable and problem.wanted == Wanted() and not problem.has_missing_targets:
        found = scores.squared[candidate, series, splits, cells.outputs].mean(axis=1)
    truth = np.vstack([problem.truth(series, split)[:, cells.outputs] for split in splits])
    spread = np.array(np.nanstd(truth) or np.nanmax(np.abs(truth)))
    return Verification(
        params=problem.grid[candidate],
        splits=splits,
        rmse=float(np.sqrt(found.mean())),
        reference_rmse=float(np.sqrt(wanted.mean())),
        # An almost exact fit is all rounding, so its RMSE is measured against the targets instead.
        digits=digits_of(
            np.sqrt(found) - np.sqrt(wanted), np.maximum(np.sqrt(wanted), 1e-3 * spread)
        ),
        prediction_digits=digits_of(np.vstack(errors) - np.vstack(expected), spread),
        dictionary_size=int(outcomes.size[-1]),
        reference_dictionary_size=int(reference.size[-1]),
    )


def _compute_errors(problem: Problem, cells: Cells, outcomes: Outcomes) -> list[Floats]:
    """For each job. A missing target counts as 0, as it does in the training rows of `verify`."""
    errors = []
    for job, job_predictions in enumerate(cells.get_predictions(outcomes)):
        key = int(cells.series[job]), int(cells.split[job])
        y_true = np.nan_to_num(problem.truth(*key))
        y_pred = np.zeros_like(y_true)
        index = cells.get_test_index(job)
        y_pred[index] = job_predictions
        errors.append((y_true - problem.restore_targets(*key, y_pred))[index])
    return errors
