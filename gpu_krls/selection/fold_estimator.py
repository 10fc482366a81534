"""The estimator that a scorer is given. A batch keeps only the predictions of its models."""

import copy
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import joblib
import numpy as np
from sklearn.base import BaseEstimator, ClassifierMixin, RegressorMixin
from sklearn.metrics import r2_score
from sklearn.utils import get_tags

from gpu_krls.engines.interface import Floats
from gpu_krls.models.classifier import compute_decisions

_PLAIN_OPTIONS = {"return_std": False, "return_cov": False}


class NoFittedModelError(ValueError):
    """A scorer needs a split's fitted model, and this kind of sweep has none."""

    def __init__(self, sweep_kind: str, remedy: str = "") -> None:
        super().__init__(
            f"with {sweep_kind} a scorer can call only predict(X), on the X that it is given, "
            f"since no single fitted model makes those predictions. {remedy}".rstrip()
        )


@dataclass
class FoldModel:
    """One candidate on one split."""

    estimator: Any  # unfitted
    y_pred: Floats  # (test rows, outputs), from the batch
    fit: Callable[[], Any]

    @cached_property
    def fitted(self) -> Any:
        return self.fit()


class FixedPredictions(RegressorMixin, BaseEstimator):
    """For scikit-learn's own scorers, which call `predict` once, on the X that they are given."""

    def __init__(self, y_pred: Floats) -> None:
        self.y_pred = y_pred

    def predict(self, X: Any) -> Floats:
        return self.y_pred


class FixedProbabilities(ClassifierMixin, BaseEstimator):
    """As FixedPredictions, for a classifier."""

    def __init__(self, classes: Any, probabilities: Floats) -> None:
        self.classes = self.classes_ = classes
        self.probabilities = probabilities

    def predict(self, X: Any) -> Any:
        return self.classes_[self.probabilities.argmax(axis=1)]

    def predict_proba(self, X: Any) -> Floats:
        return self.probabilities.copy()

    def decision_function(self, X: Any) -> Floats:
        return compute_decisions(np.log(self.probabilities.clip(np.finfo(float).tiny)))


class FoldEstimator:
    """A proxy for `model.fitted`, which is fitted only when the batch cannot answer a request.

    `y_pred` answers `predict` for an X equal to this `X`. If it is None, the fitted model answers
    every request. `outputs` indexes the outputs that are scored, or is None for all of them.
    """

    def __init__(self, model: FoldModel, X: Any, y_pred: Floats | None, outputs: Any) -> None:
        self._fold_model = model
        self._y_pred = y_pred
        self._outputs = outputs
        # By content, since a scorer may change its X in place.
        self._X_hash = None if y_pred is None else joblib.hash(X)
        self.has_used_batch = False
        self.has_used_model = False

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        return type(self._fold_model.estimator)

    def __sklearn_tags__(self) -> Any:
        return get_tags(self._fold_model.estimator)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._get_fitted(), name)

    def __getitem__(self, index: Any) -> Any:
        return self._get_fitted()[index]

    def __reduce_ex__(self, protocol: Any) -> Any:
        """A copy or a pickle is of the fitted model."""
        return copy.deepcopy, (self._get_fitted(),)

    def predict(self, X: Any, *args: Any, **options: Any) -> Any:
        is_plain = not args and options.items() <= _PLAIN_OPTIONS.items()
        if is_plain and self._y_pred is not None and joblib.hash(X) == self._X_hash:
            self.has_used_batch = True
            return self._y_pred.copy()
        result = self._get_fitted().predict(X, *args, **options)
        if self._outputs is None:
            return result
        if isinstance(result, tuple):
            return tuple(values[..., self._outputs] for values in result)
        return result[:, self._outputs]

    def sample_y(self, X: Any, *args: Any, **options: Any) -> Any:
        draws = self._get_fitted().sample_y(X, *args, **options)
        return draws if self._outputs is None else draws[:, self._outputs]

    def score(self, X: Any, y: Any, **params: Any) -> float:
        if self._outputs is None:
            return self._get_fitted().score(X, y, **params)
        return r2_score(y, self.predict(X), **params)

    def _get_fitted(self) -> Any:
        self.has_used_model = True
        return self._fold_model.fitted


class FoldClassifier(FoldEstimator):
    """`batch` answers for an X equal to this `X`."""

    def __init__(self, model: FoldModel, X: Any, batch: FixedProbabilities) -> None:
        super().__init__(model, X, batch.probabilities, None)
        self.classes_ = batch.classes_
        self._batch = batch

    def predict(self, X: Any, *args: Any, **options: Any) -> Any:
        return self._choose_classifier(X).predict(X, *args, **options)

    def predict_proba(self, X: Any) -> Any:
        return self._choose_classifier(X).predict_proba(X)

    def decision_function(self, X: Any) -> Any:
        return self._choose_classifier(X).decision_function(X)

    def score(self, X: Any, y: Any, **params: Any) -> float:
        return self._choose_classifier(X).score(X, y, **params)

    def _choose_classifier(self, X: Any) -> Any:
        if joblib.hash(X) != self._X_hash:
            return self._get_fitted()
        self.has_used_batch = True
        return self._batch
