"""A sweep's `scoring`, `refit` and `error_score`, and the calls of its scorers."""

import inspect
from collections.abc import Mapping
from numbers import Real
from typing import Any, NamedTuple, Self

import numpy as np
from sklearn.metrics import get_scorer, log_loss, make_scorer
from sklearn.utils import _safe_indexing

from gpu_krls.engines.interface import Floats, Integers
from gpu_krls.selection.fold_estimator import (
    FixedPredictions,
    FixedProbabilities,
    FoldClassifier,
    FoldEstimator,
    FoldModel,
)
from gpu_krls.selection.routing import select_param_rows
from gpu_krls.text import quoted_list, warn
from gpu_krls.training.settings import Params

# The power of the targets' unit that each of scikit-learn's regression metrics carries.
METRIC_DEGREES = {
    "neg_mean_squared_error": 2,
    "neg_root_mean_squared_error": 1,
    "neg_mean_absolute_error": 1,
    "neg_median_absolute_error": 1,
    "neg_max_error": 1,
    "neg_mean_poisson_deviance": 1,
    "neg_mean_gamma_deviance": 0,
    "neg_mean_absolute_percentage_error": 0,
    "neg_mean_squared_log_error": 0,
    "neg_root_mean_squared_log_error": 0,
    "r2": 0,
    "explained_variance": 0,
    "d2_absolute_error_score": 0,
}
_METRIC_SCORER = type(get_scorer("r2"))  # what `make_scorer` returns


class ScoredRows(NamedTuple):
    """Some rows of the caller's X and y."""

    X: Any
    y: Any
    row_count: int  # of X and y
    rows: Integers
    y_true: Floats  # (rows, outputs)
    classes: Any = None  # of a classifier, whose `y_true` is one-hot

    @classmethod
    def from_targets(cls, y_true: Floats, X: Any) -> Self:
        y = y_true[:, 0] if y_true.shape[1] == 1 else y_true
        return cls(X, y, len(y), np.arange(len(y)), y_true)


class Scoring:
    """A lone metric is named "score", as in GridSearchCV. It may return a dict of scores."""

    def __init__(self, scoring: Any, default: str, refit: Any, error_score: Any) -> None:
        if not (isinstance(error_score, Real) or error_score == "raise"):
            raise ValueError(f"error_score must be a number or 'raise', not {error_score!r}")
        self.is_multimetric = isinstance(scoring, Mapping | list | tuple | set)
        if isinstance(scoring, Mapping):
            self.metrics = dict(scoring)
        elif self.is_multimetric:
            self.metrics = {name: name for name in scoring}
        else:
            self.metrics = {"score": default if scoring is None else scoring}
        if not self.metrics or not all(isinstance(name, str) for name in self.metrics):
            raise ValueError(f"scoring must have one or more metrics with names, not {scoring!r}")
        self.scorers = {name: get_scorer(metric) for name, metric in self.metrics.items()}
        self.raises = error_score == "raise"
        self.error_score = np.nan if self.raises else float(error_score)
        self.deciding = "score"  # the name of the score that ranks the candidates
        self.score_names = [*self.metrics]
        self._refit = refit
        self._needs_model: set[str] = set()
        self._returns_dict = False
        if self.is_multimetric:
            self._choose_deciding(self.metrics)

    @property
    def deciding_metric(self) -> str:
        """The name of the metric that gives the deciding score."""
        return "score" if self._returns_dict else self.deciding

    def get_public_scorer(self) -> Any:
        """Return GridSearchCV's `scorer_`."""
        return self.scorers if self._has_named_metrics else self.scorers["score"]

    def get_builtin_name(self, name: str) -> str | None:
        """Return scikit-learn's name for a score's metric, if it was given by that name."""
        metric = None if self._returns_dict else self.metrics[name]
        return metric if isinstance(metric, str) else None

    def get_degree(self, name: str) -> int:
        """Return the power of a series' unit by which its score is divided. 0 if it is unknown."""
        return METRIC_DEGREES.get(self.get_builtin_name(name) or "", 0)

    def find_weighted_metrics(self) -> list[str]:
        """Return the names of the metrics that take `sample_weight`, and warn of the others."""
        names = []
        for name, scorer in self.scorers.items():
            function = getattr(scorer, "_score_func", scorer)
            if "sample_weight" in inspect.signature(function).parameters:
                names.append(name)
            else:
                message = f"The scorer {self.metrics[name]!r} takes no sample_weight"
                warn(f"{message}, so its scores are not weighted.", UserWarning)
        return names

    def compute_scores(
        self, name: str, model: FoldModel, data: ScoredRows, outputs: Integers, params: Params
    ) -> dict[str, float]:
        """Call one metric's scorer on these outputs, with the rows that have all their targets."""
        result = self._call_scorer(name, model, data, outputs, params)
        if isinstance(result, Mapping) and result and not self._has_named_metrics:
            self.is_multimetric = self._returns_dict = True
            self.score_names = [*result]
            self._choose_deciding(result)
            return {key: _check_score(key, value) for key, value in result.items()}
        return {name: _check_score(name, result)}

    def compute_deciding_score(
        self, model: FoldModel, data: ScoredRows, outputs: Integers, params: Params
    ) -> float:
        scores = self.compute_scores(self.deciding_metric, model, data, outputs, params)
        return scores[self.deciding]

    @property
    def _has_named_metrics(self) -> bool:
        return self.is_multimetric and not self._returns_dict

    def _choose_deciding(self, scores: Mapping[str, Any]) -> None:
        refit = self._refit
        is_named = isinstance(refit, str) and refit in scores
        if not is_named and (isinstance(refit, str) or (refit is True and len(scores) > 1)):
            raise InvalidScoreError(
                f"refit must name the metric that decides: {quoted_list(scores)}"
            )
        self.deciding = refit if is_named else next(iter(scores))

    def _call_scorer(
        self, name: str, model: FoldModel, data: ScoredRows, outputs: Integers, params: Params
    ) -> Any:
        scorer = self.scorers[name]
        if data.classes is not None:
            if (
                self.metrics[name] == "neg_log_loss"
            ):  # By name it refuses a fold that lacks a class.
                options = {"response_method": "predict_proba", "labels": data.classes}
                scorer = make_scorer(log_loss, greater_is_better=False, **options)
            return _score_classifier(scorer, model, data, params)
        output_index = outputs[0] if len(outputs) == 1 else outputs
        is_valid = ~np.isnan(data.y_true[:, outputs]).any(axis=1)
        rows = data.rows[is_valid]
        y_pred = model.y_pred[:, output_index][is_valid]
        row_params = select_param_rows(params, rows, data.row_count)
        if isinstance(self.metrics[name], str):
            y_true = data.y_true[:, output_index][is_valid]
            return scorer(FixedPredictions(y_pred), rows, y_true, **row_params)
        y = _safe_indexing(data.y, rows)
        has_all_outputs = np.array_equal(outputs, np.arange(data.y_true.shape[1]))
        if has_all_outputs:
            y_pred = y_pred.reshape(np.shape(y) if len(outputs) == 1 else y_pred.shape)
        else:
            y = _safe_indexing(y if hasattr(y, "shape") else np.asarray(y), output_index, axis=1)
        if type(scorer) is _METRIC_SCORER:
            return scorer(FixedPredictions(y_pred), rows, y, **row_params)
        X = _safe_indexing(data.X, rows)
        needs_model = name in self._needs_model
        if needs_model and has_all_outputs:
            return scorer(model.fitted, X, y, **row_params)
        scored_outputs = None if has_all_outputs else output_index
        estimator = FoldEstimator(model, X, None if needs_model else y_pred, scored_outputs)
        result = scorer(estimator, X, y, **row_params)
        if estimator.has_used_model:
            self._needs_model.add(name)
            # The batch and the fitted model differ by rounding, which a difference would amplify.
            if estimator.has_used_batch:
                return self._call_scorer(name, model, data, outputs, params)
        return result


def _score_classifier(scorer: Any, model: FoldModel, data: ScoredRows, params: Params) -> Any:
    y = _safe_indexing(data.y, data.rows)
    row_params = select_param_rows(params, data.rows, data.row_count)
    batch = FixedProbabilities(data.classes, model.y_pred)
    if type(scorer) is _METRIC_SCORER:
        return scorer(batch, data.rows, y, **row_params)
    X = _safe_indexing(data.X, data.rows)
    estimator = FoldClassifier(model, X, batch)
    result = scorer(estimator, X, y, **row_params)
    if estimator.has_used_model and estimator.has_used_batch:  # They differ by rounding.
        return scorer(model.fitted, _safe_indexing(data.X, data.rows), y, **row_params)
    return result


class InvalidScoreError(ValueError):
    """A scorer's result cannot be used, whichever candidate it is for."""


def _check_score(name: str, score: Any) -> float:
    if np.size(score) != 1 or not isinstance(value := np.asarray(score).item(), Real):
        raise InvalidScoreError(f"the scorer {name!r} must return a number, not {score!r}")
    return float(value)
