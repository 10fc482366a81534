"""Route the keyword arguments of a sweep's `fit` to its estimator, splitter and scorers."""

from collections.abc import Mapping
from typing import Any, NamedTuple

from sklearn import get_config
from sklearn.utils import _safe_indexing, indexable
from sklearn.utils.metadata_routing import (
    MetadataRouter,
    MethodMapping,
    get_routing_for_object,
    process_routing,
)

from gpu_krls.engines.interface import Integers
from gpu_krls.selection.grids import Swept
from gpu_krls.selection.splits import ShuffledFolds
from gpu_krls.text import quoted_list
from gpu_krls.training.settings import Params


class RoutedParams(NamedTuple):
    estimator: Params  # for its `fit`
    splitter: Params  # for its `split`
    scorers: Mapping[str, Params]  # by the metric's name


def is_routing_enabled() -> bool:
    return get_config()["enable_metadata_routing"]


def create_router(sweep: Any, scorers: Mapping[str, Any]) -> MetadataRouter:
    """The default metric takes what the estimator's `score` requests."""
    router = MetadataRouter(owner=type(sweep).__name__)
    fit_mapping = MethodMapping().add(caller="fit", callee="fit")
    router.add(estimator=sweep.estimator, method_mapping=fit_mapping)
    has_default_folds = sweep.cv is None and sweep.param_grid is None
    splitter = ShuffledFolds(None) if has_default_folds else sweep.cv
    router.add(splitter=splitter, method_mapping=MethodMapping().add(caller="fit", callee="split"))
    for name, scorer in scorers.items():
        mapping = MethodMapping().add(caller="fit", callee="score")
        mapping.add(caller="score", callee="score")
        consumer = sweep.estimator if sweep.scoring is None else scorer
        router.add(method_mapping=mapping, **{f"scorer {name}": consumer})
    return router


def route_fit_params(sweep: Any, swept: Swept, scoring: Any, params: Params) -> RoutedParams:
    params = {name: value for name, value in params.items() if value is not None}
    if is_routing_enabled():
        routed = process_routing(sweep, "fit", **params)
        scorers = {name: _get_score_params(sweep, routed, name) for name in scoring.scorers}
        return RoutedParams(dict(routed.estimator.fit), dict(routed.splitter.split), scorers)
    splitter = {"groups": params.pop("groups", None)}
    scorers = {name: {} for name in scoring.scorers}
    if (weights := params.pop("sample_weight", None)) is not None:
        params.setdefault(swept.weight_name, weights)
        scorers |= {name: {"sample_weight": weights} for name in scoring.find_weighted_metrics()}
    prefixes = () if swept.steps is None else tuple(f"{n}__" for n in swept.steps.named_steps)
    if unknown := [n for n in params if n != swept.weight_name and not n.startswith(prefixes)]:
        raise TypeError(f"fit takes sample_weight, and not {quoted_list(sorted(unknown))}")
    return RoutedParams(params, splitter, scorers)


def route_score_params(sweep: Any, metric_name: str, params: Params) -> Params:
    """Return what the named metric gets of the keyword arguments of a sweep's `score`."""
    if not is_routing_enabled():
        return params
    return _get_score_params(sweep, process_routing(sweep, "score", **params), metric_name)


def split_estimator_params(swept: Swept, params: Params) -> tuple[Any, Params]:
    """Return the model's `sample_weight`, and the params from which earlier steps take theirs."""
    if not is_routing_enabled():
        step_params = {name: value for name, value in params.items() if name != swept.weight_name}
        return params.get(swept.weight_name), step_params
    if swept.outer is not None:
        params = process_routing(swept.outer, "fit", **params).regressor.fit
    return _get_model_params(swept, "fit", params).get("sample_weight"), params


def filter_step_params(steps: Any, params: Params) -> Params:
    """Return the params that a Pipeline of the earlier steps consumes."""
    if not is_routing_enabled():
        return params
    consumed = get_routing_for_object(steps).consumes("fit_transform", params)
    return {name: params[name] for name in consumed}


def count_rows(values: Any) -> int:
    """0 for a value that is not a sequence of rows."""
    if getattr(values, "shape", ()):
        return values.shape[0]
    return len(values) if isinstance(values, list | tuple | range) else 0


def select_param_rows(params: Params, rows: Integers, row_count: int) -> dict[str, Any]:
    """Select `rows` of each param that has `row_count` rows. Other params are passed whole."""
    return {
        name: _safe_indexing(indexable(value)[0], rows) if count_rows(value) == row_count else value
        for name, value in params.items()
    }


def _get_score_params(sweep: Any, routed: Any, metric_name: str) -> Params:
    params = dict(routed[f"scorer {metric_name}"].score)
    swept = Swept.of(sweep.estimator)
    if sweep.scoring is None and swept.outer is None:
        return _get_model_params(swept, "score", params)
    return params


def _get_model_params(swept: Swept, method: str, params: Params) -> Params:
    """Return what a Pipeline's `method` passes on to the model."""
    if swept.pipeline is None:
        return params
    model_name = swept.pipeline.steps[-1][0]
    return process_routing(swept.pipeline, method, **params)[model_name][method]
