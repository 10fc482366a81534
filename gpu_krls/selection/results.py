"""A sweep's scores as GridSearchCV's table of results."""

from typing import Any

import numpy as np
from scipy.stats import rankdata

from gpu_krls.engines.interface import STATUSES, Floats
from gpu_krls.errors import ModelFailedError, ModelFailedWarning
from gpu_krls.models.tables.learning import describe_failure_remedy
from gpu_krls.selection.scores import Scores
from gpu_krls.text import counted, quoted_list, warn


def cv_results(scores: Scores, on_training: Scores | None, seconds: float) -> dict[str, Any]:
    grid = scores.problem.grid
    results: dict[str, Any] = {"params": grid}
    for name in sorted({name for one in grid for name in one}):
        column = np.fromiter((one.get(name) for one in grid), object, len(grid))
        results[f"param_{name}"] = np.ma.array(column, mask=[name not in one for one in grid])
    for name in scores.scoring.score_names:
        for side, own in ("test", scores), *([("train", on_training)] if on_training else []):
            by_split = own.by_split(name)
            results |= {f"split{i}_{side}_{name}": column for i, column in enumerate(by_split.T)}
            results[f"mean_{side}_{name}"] = own.over_splits(by_split)
            results[f"std_{side}_{name}"] = own.over_splits(by_split, np.std)
        mean = results[f"mean_test_{name}"]
        ranks = rankdata(np.nan_to_num(-mean, nan=np.inf), method="min")
        results[f"rank_test_{name}"] = ranks.astype(np.int32)
    # Models train together, so none has a time of its own.
    results["mean_fit_time"] = np.full(len(grid), seconds / len(grid) / scores.problem.n_splits)
    for name in "std_fit_time", "mean_score_time", "std_score_time":
        results[name] = np.zeros(len(grid))
    results["rmse"], results["rmse_by_output"] = scores.rmse(), list(scores.rmse_by_output())
    results["dictionary_size"] = scores.size.max(axis=(1, 2))
    results["status"] = np.array(STATUSES)[scores.status.max(axis=(1, 2))]
    return results


def report_scorer_errors(errors: list[str], means: Floats, error_score: float) -> None:
    """`errors` has a message for each call of a scorer that raised."""
    if errors and np.isnan(means).all():
        raise ValueError(f"no setting has a score, since the scorer raised {errors[0]}")
    if errors:
        warn(
            f"Scoring failed {counted(len(errors), 'time')}, and those scores are set to "
            f"{error_score}. The first error was {errors[0]}",
            UserWarning,
        )


def report_failures(results: dict[str, Any], means: Floats, per_series: bool, raises: bool) -> None:
    failed = [
        one
        for one, status in zip(results["params"], results["status"], strict=True)
        if status == "failed"
    ]
    advice = describe_failure_remedy()
    if len(failed) == len(means) and not per_series:
        raise ModelFailedError(f"every setting broke down numerically. {advice}")
    if failed and raises:
        raise ModelFailedError(f"{quoted_list(failed)} broke down numerically. {advice}")
    if not failed and np.isnan(means).all():
        raise ValueError("every score is NaN; R² needs at least two test rows in each split")
    if failed:
        warn(
            f"These settings broke down numerically and are ranked last: {quoted_list(failed)}. "
            f"{advice}",
            ModelFailedWarning,
        )
