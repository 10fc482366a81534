"""Collect the outcomes of jobs as scores by candidate, series and split."""

import warnings
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from functools import partial
from typing import Any

import numpy as np

from gpu_krls.engines.interface import STATUSES, Floats, Integers
from gpu_krls.selection.fold_estimator import FoldModel, NoFittedModelError
from gpu_krls.selection.predictions import SplitPredictions, gather_predictions, predict_singly
from gpu_krls.selection.problem import Cells, Problem
from gpu_krls.selection.scoring import InvalidScoreError, ScoredRows, Scoring
from gpu_krls.training.jobs import Outcomes
from gpu_krls.training.runner import Runner
from gpu_krls.training.settings import Params

MOST_SCORES = 100_000_000

# These need only the error sums that an engine computes on its device.
_SUM_METRICS = (
    "neg_mean_squared_error",
    "neg_root_mean_squared_error",
    "neg_mean_absolute_error",
    "r2",
)


class Scores:
    """Arrays have axes of candidates, series and splits. Errors also have one of outputs."""

    best: Integers  # the winner of each series and output

    def __init__(
        self,
        problem: Problem,
        scoring: Scoring,
        params: Mapping[str, Params],
        outputs: Sequence[int] | None,
        ranks_outputs: bool,
    ) -> None:
        """`params` are for each metric's scorer. With `ranks_outputs` each output gets a winner."""
        self.problem = problem
        self.scoring = scoring
        self._params = params
        self.ranks_outputs = ranks_outputs
        self._is_by_output = ranks_outputs or problem.is_apart or problem.has_missing_targets
        self._is_by_output |= problem.units.shape[1] > 1
        try:
            self.outputs = np.arange(problem.n_outputs)[
                slice(None) if outputs is None else list(outputs)
            ]
        except (IndexError, TypeError) as error:
            raise ValueError(
                f"scored_outputs must list outputs from 0 to {problem.n_outputs - 1}"
            ) from error
        self.usable = np.zeros((len(problem.names), problem.n_splits), bool)
        self.usable[tuple(np.transpose(list(problem.test_rows)))] = True
        self.scorer_errors: list[str] = []  # one for each call of a scorer that raised

    @property
    def deciding(self) -> str:
        return self.scoring.deciding

    @property
    def is_weighted(self) -> bool:
        return "sample_weight" in self._params[self.scoring.deciding_metric]

    def evaluate(self, runner: Runner, share: float) -> None:
        """Run all the candidates' jobs, and score them."""
        problem = self.problem
        self._allocate_arrays()
        uses_sums = all(map(self._is_from_sums, self.scoring.metrics))
        uses_sums &= not problem.needs_predictions
        request = problem.wanted._replace(kind="errors" if uses_sums else "predictions")
        is_done = np.zeros_like(self._lacking)

        def run_jobs() -> Iterator[tuple[Cells, Outcomes]]:
            all_cells = problem.cells(np.arange(len(problem.grid)), runner, share)
            for cells, outcomes in runner.map(((one, one.jobs) for one in all_cells), request):
                index: Any = cells.candidate, cells.series, cells.split
                # Several jobs may have one index, as the parts of cv="loo" do.
                np.maximum.at(self.size, index, outcomes.size)
                np.maximum.at(self.status, index, outcomes.status)
                is_done[cells.series, cells.split, cells.outputs] = True
                yield cells, outcomes

        if uses_sums:
            for cells, outcomes in run_jobs():
                index = cells.candidate, cells.series, cells.split
                self._add_errors(index, cells.outputs, outcomes.squared, outcomes.absolute)
        else:
            for predictions in gather_predictions(problem, run_jobs()):
                self._add_predictions(predictions, runner.latest)
        self._lacking |= self.usable[:, :, None] & ~is_done
        self._combine_outputs()

    def _allocate_arrays(self) -> None:
        problem = self.problem
        shape = len(problem.grid), *self.usable.shape
        if (count := np.prod(shape) * problem.n_outputs) > MOST_SCORES:
            raise ValueError(
                f"settings × series × splits × outputs is {count:,}; the limit is {MOST_SCORES:,}"
            )
        self.squared = np.full((*shape, problem.n_outputs), np.nan)
        self.size = np.zeros(shape, np.int32)
        self.status = np.zeros(shape, np.int8)
        # By the score's name, which a scorer that returns a dict gives only when it is called.
        error_score = self.scoring.error_score
        self.by_metric = defaultdict[str, Floats](partial(np.full, shape, error_score))
        self._by_output = defaultdict[str, Floats](
            partial(np.full, self.squared.shape, error_score)
        )
        self._lacking = np.zeros((*self.usable.shape, problem.n_outputs), bool)
        if problem.has_missing_targets:
            for key in problem.test_rows:
                is_missing = np.isnan(problem.truth(*key))
                self._lacking[key] = is_missing.any(axis=0) & ((~is_missing).sum(axis=0) < 2)

    def _combine_outputs(self) -> None:
        """A score that was not taken on all outputs at once is the mean of theirs."""
        self.evened(self.squared)
        for name, scores in self._by_output.items():
            self.evened(scores, self.scoring.get_degree(name))
            if name not in self.by_metric and self._is_averaged(name):
                # In the unit of each series' first output, by which `by_split` divides.
                units = self.problem.units[:, None] ** self.scoring.get_degree(name)
                scaled = scores / (units / units[..., :1])
                self.by_metric[name] = scaled[..., self.outputs].mean(axis=-1)
        for name in self.scoring.score_names:
            self.by_metric[name][self.status == STATUSES.index("failed")] = self.scoring.error_score
        for scores in self._by_output.values():
            scores[self.status == STATUSES.index("failed")] = self.scoring.error_score

    def evened(self, values: Floats, power: int = 2) -> Floats:
        """In place. Where a split lacks a target, that gets its mean over the other splits."""
        if self._lacking.any():
            units = self.problem.units[:, None] ** power
            is_known = self.usable[:, :, None] & ~self._lacking
            totals = np.where(is_known, values / units, 0).sum(axis=(1, 2), keepdims=True)
            means = totals / np.maximum(is_known.sum(axis=(0, 1)), 1)
            np.copyto(values, means * units, where=self._lacking)
        return values

    def winners(self, best_of_all: int, per_series: bool, per_target: bool) -> Integers:
        """(series, outputs). One that could not be scored takes the candidate best for all."""
        best = np.full((1, 1), best_of_all)
        scores = self.by_metric[self.deciding][None]
        choices = []
        if per_target:
            scores = np.moveaxis(self._by_output[self.deciding], 3, 0)
            units = self.problem.units.T[:, None, :, None] ** self.scoring.get_degree(self.deciding)
            choices = [self.over_splits(self._mean(scores / units, 2))[:, :, None]]
        for means in choices + ([self._mean(scores, 3)] if per_series else []):
            means = np.nan_to_num(means, nan=-np.inf, neginf=-np.inf)
            best = np.where(np.isfinite(means).any(axis=1), means.argmax(axis=1), best)
        return np.broadcast_to(best.T, (len(self.usable), self.problem.n_outputs))

    @property
    def least_squared(self) -> Floats:
        """As `squared`, for one candidate that is each series' and output's winner."""
        return np.take_along_axis(self.squared, self.best[None, :, None, :], 0)

    def spread(self) -> Floats:
        """A table's winners' RMSE over their targets' deviation, for each scored id and target."""
        problem: Any = self.problem
        with warnings.catch_warnings(action="ignore", category=RuntimeWarning):
            squared = self._mean(np.moveaxis(self.least_squared[0], 2, 0), 2).T[problem.scored]
            variance = [np.nanvar(problem.targets_of(series), axis=0) for series in problem.scored]
            ratios = np.sqrt(squared / variance)[:, self.outputs]
        return ratios[np.isfinite(ratios)]

    def _add_errors(self, index: tuple, outputs: slice, squared: Floats, absolute: Floats) -> None:
        """Store mean errors of (jobs, outputs), and the metrics that follow from them."""
        self.squared[(*index, outputs)] = squared
        for name in filter(self._is_from_sums, self.scoring.metrics):
            metric = self.scoring.metrics[name]
            if metric == "r2":
                scores = self._r2(squared, index[1], index[2], outputs)
            elif metric == "neg_mean_absolute_error":
                scores = -absolute
            else:
                scores = -squared if metric == "neg_mean_squared_error" else -np.sqrt(squared)
            if self._is_by_output:
                self._by_output[name][(*index, outputs)] = scores
            else:
                self.by_metric[name][index] = scores[:, self.outputs].mean(axis=1)

    def _add_predictions(self, predictions: SplitPredictions, device: str) -> None:
        problem = self.problem
        series, split, candidates, values = predictions
        data = problem.create_scored_rows(series, split)
        y_pred = problem.restore_targets(series, split, values)
        for offset, candidate in enumerate(candidates.tolist()):
            is_ok = self.status[candidate, series, split] != STATUSES.index("failed")
            if is_ok and problem.is_fitted_singly(candidate, series, split):
                estimator = problem.fit_split(candidate, series, split, device)
                y_pred[offset] = predict_singly(problem, series, split, estimator)
                del estimator  # before the next is fitted
        is_observed = ~np.isnan(data.y_true)
        counts = np.where(is_observed.any(axis=0), is_observed.sum(axis=0), np.nan)
        errors = np.abs(np.where(is_observed, data.y_true - y_pred, 0))
        with np.errstate(over="ignore"):  # as on the device
            squared = (errors**2).sum(axis=1) / counts
        index = candidates, np.full(len(candidates), series), np.full(len(candidates), split)
        self._add_errors(index, slice(None), squared, errors.sum(axis=1) / counts)
        is_predicted = ~np.isnan(values).all(axis=(0, 1)) & ~self._lacking[series, split]
        is_finite: Any = np.isfinite(errors[:, :, is_predicted]).all(axis=(1, 2))
        for offset, candidate in enumerate(candidates.tolist()):
            key = candidate, series, split
            if self.status[key] == STATUSES.index("failed"):
                continue
            fit = partial(problem.fit_split, *key, device)
            model = FoldModel(problem.estimator, y_pred[offset], fit)
            for name in self.scoring.metrics:
                # A scorer names the cause of a prediction that is not finite.
                if not (self._is_from_sums(name) and is_finite[offset]):
                    self._add_scores(name, key, model, data, np.flatnonzero(is_predicted))

    def _add_scores(
        self, name: str, key: tuple, model: FoldModel, data: ScoredRows, outputs: Integers
    ) -> None:
        """Call one metric's scorer on all the scored outputs, and on single ones where needed."""
        is_averaged = self._is_averaged(name)
        if not is_averaged:
            for score_name, score in self._call_scorer(name, model, data, self.outputs).items():
                self.by_metric[score_name][key] = score
        if is_averaged or (self.ranks_outputs and name == self.scoring.deciding_metric):
            for output in outputs:
                # An output that the scorer cannot take alone gets the winner of all outputs.
                scores = self._call_scorer(name, model, data, np.array([output]), is_averaged)
                for score_name, score in scores.items():
                    self._by_output[score_name][(*key, output)] = score

    def _call_scorer(
        self,
        name: str,
        model: FoldModel,
        data: ScoredRows,
        outputs: Integers,
        reports_errors: bool = True,
    ) -> dict[str, float]:
        scoring = self.scoring
        try:
            return scoring.compute_scores(name, model, data, outputs, self._params[name])
        except (NoFittedModelError, InvalidScoreError):
            raise
        except Exception as error:
            if reports_errors and scoring.raises:
                raise
            if reports_errors:
                self.scorer_errors.append(f"{type(error).__name__}: {error}")
        return {name: scoring.error_score} if name in scoring.score_names else {}

    def by_split(self, name: str) -> Floats:
        """(candidates, splits): the mean over series, each in its own unit."""
        units = self.problem.units[:, :1] ** self.scoring.get_degree(name)
        return self._mean(self.by_metric[name] / units, axis=1)

    def rmse_by_output(self, squared: Floats | None = None) -> Floats:
        """(candidates, outputs): the root of the mean over series and splits of the mean square."""
        squared = self.squared if squared is None else squared
        pooled = np.moveaxis(squared / self.problem.units[:, None] ** 2, 3, 0)
        return np.sqrt(self.over_splits(self._mean(pooled, axis=2))).T

    def rmse(self, squared: Floats | None = None) -> Floats:
        return np.sqrt(np.mean(self.rmse_by_output(squared)[:, self.outputs] ** 2, axis=1))

    def over_splits(self, values: Floats, summary: Any = np.mean) -> Floats:
        return summary(values[..., self.usable.any(axis=0)], axis=-1)

    def _is_from_sums(self, name: str) -> bool:
        is_plain = self.problem.classes is None and not self._params[name]
        return is_plain and self.scoring.get_builtin_name(name) in _SUM_METRICS

    def _is_averaged(self, name: str) -> bool:
        """Whether a score is the mean of the outputs' own, as scikit-learn's named metrics are."""
        is_builtin = self.scoring.get_builtin_name(name) is not None
        return self.problem.has_missing_targets or (is_builtin and self._is_by_output)

    def _mean(self, values: Floats, axis: int) -> Floats:
        """Splits that could not be used are left out. NaN from a failed model is not."""
        with warnings.catch_warnings(action="ignore", category=RuntimeWarning):
            return np.mean(values, axis=axis, where=np.broadcast_to(self.usable, values.shape))

    def _r2(self, squared: Floats, series: Integers, splits: Integers, outputs: slice) -> Floats:
        n_splits = self.problem.n_splits
        keys, index = np.unique(series * n_splits + splits, return_inverse=True)
        variance = np.zeros((len(keys), squared.shape[1]))
        with warnings.catch_warnings(action="ignore", category=RuntimeWarning):
            for row, key in zip(variance, keys.tolist(), strict=True):
                truth = self.problem.truth(*divmod(key, n_splits))[:, outputs]
                row[:] = np.nanvar(truth, axis=0) if len(truth) > 1 else np.nan
        variance = variance[index]
        with np.errstate(divide="ignore", invalid="ignore"):
            # As in scikit-learn, constant targets score 1 if met exactly and 0 if not.
            return 1 - np.where(
                (variance == 0) & ~np.isnan(squared), squared > 0, squared / variance
            )
