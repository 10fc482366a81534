"""From an estimator and a grid to each candidate's settings."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, Self

from sklearn.base import clone
from sklearn.compose import TransformedTargetRegressor
from sklearn.dummy import DummyRegressor
from sklearn.model_selection import ParameterGrid, ParameterSampler
from sklearn.pipeline import Pipeline

from gpu_krls.models.estimators import KRLS, Forecaster, KRLSClassifier
from gpu_krls.text import quoted_list
from gpu_krls.training.setting_table import SAME_FOR_ALL_SERIES, check_count
from gpu_krls.training.settings import Params

MOST_CANDIDATES = 100_000
_DRAWS = 10  # as in RandomizedSearchCV
_OUTER = "regressor__"
EARLIER_STEPS = "earlier steps"
"""In a candidate's params, what it sets in the steps of a Pipeline before the KRLS."""


@dataclass(frozen=True)
class Swept:
    """The model in an estimator, and the steps of a Pipeline that come before it."""

    model: KRLS | KRLSClassifier | Forecaster
    steps: Pipeline | None = None
    prefix: str = ""  # of the model's settings, in the estimator's
    outer: TransformedTargetRegressor | None = None
    pipeline: Pipeline | None = None  # `steps` and `model` together

    @classmethod
    def of(cls, estimator: Any) -> Self:
        if isinstance(estimator, KRLS | KRLSClassifier | Forecaster):
            return cls(estimator)
        if isinstance(estimator, Pipeline) and isinstance(estimator[-1], KRLS | KRLSClassifier):
            steps = estimator[:-1] if len(estimator) > 1 else None
            return cls(estimator[-1], steps, f"{estimator.steps[-1][0]}__", pipeline=estimator)
        is_outer = isinstance(estimator, TransformedTargetRegressor)
        if is_outer and isinstance(estimator.regressor, KRLS | Pipeline):
            inner = cls.of(estimator.regressor)
            return replace(inner, prefix=_OUTER + inner.prefix, outer=estimator)
        raise TypeError(
            "SweepCV takes a KRLS or a KRLSClassifier, a Pipeline that ends in one, a "
            f"TransformedTargetRegressor around a regressor, or a Forecaster, not {estimator!r}"
        )

    @property
    def is_classifier(self) -> bool:
        return isinstance(self.model, KRLSClassifier)

    @property
    def weight_name(self) -> str:
        """What the estimator's `fit` calls the weights."""
        return self.prefix.removeprefix(_OUTER if self.outer else "") + "sample_weight"

    def target_transformer(self, y: Any) -> Any:
        """As the outer estimator would fit it."""
        assert self.outer is not None
        return clone(self.outer).set_params(regressor=DummyRegressor()).fit(y, y).transformer_

    def unprefixed(self, point: Params) -> dict[str, Any]:
        """What a point of a grid sets in the model."""
        own = (name for name in point if name.startswith(self.prefix))
        return {name.removeprefix(self.prefix): point[name] for name in own}

    def prefixed(self, settings: Params) -> dict[str, Any]:
        return {self.prefix + name: value for name, value in settings.items()}

    def candidates(self, grid: list[dict[str, Any]]) -> list[Params]:
        """All of the model's settings, for each point of a grid."""
        common, outer = self.model.get_params(), _OUTER if self.outer else ""
        candidates: list[Params] = []
        for point in grid:
            others = (name for name in point if not name.startswith(self.prefix))
            steps = {name.removeprefix(outer): point[name] for name in others}
            own = common | self.unprefixed(point)
            candidates.append(own | ({EARLIER_STEPS: steps} if steps else {}))
        return candidates

    def points(self, param_grid: Any, sweep: Any) -> list[dict[str, Any]]:
        parts = [param_grid] if isinstance(param_grid, Mapping) else param_grid
        parts = parts if isinstance(parts, Sequence) else ParameterGrid(parts).param_grid
        each = (one for part in parts if isinstance(part, Mapping) for one in part.values())
        if sweep.n_iter is not None or any(hasattr(one, "rvs") for one in each):
            count = _DRAWS if sweep.n_iter is None else check_count("n_iter", sweep.n_iter)
            grid = ParameterSampler(parts, count, random_state=sweep.random_state)
        else:
            grid = ParameterGrid(parts)
        if not 1 <= (count := grid.__len__()) <= MOST_CANDIDATES:
            raise ValueError(
                f"the grid has {count:,} settings; the limit is 1 to {MOST_CANDIDATES:,}"
            )
        is_by_model = sweep.per_series or sweep.per_target
        fixed = SAME_FOR_ALL_SERIES - (set() if is_by_model else {"precision"})
        allowed = {self.prefix + name for name in self.model.get_params().keys() - fixed}
        steps = [] if self.steps is None or is_by_model else list(self.steps.named_steps)
        steps = [_OUTER + step if self.outer else step for step in steps]
        starts, names = tuple(f"{step}__" for step in steps), {n for part in parts for n in part}
        if wrong := {name for name in names - allowed if not f"{name}__".startswith(starts)}:
            choices = [*sorted(allowed), *(f"{step}__…" for step in steps)]
            raise ValueError(
                f"{quoted_list(sorted(wrong))} cannot be swept; these can: {', '.join(choices)}"
            )
        return list(grid)
