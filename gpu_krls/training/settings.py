"""From users' settings to explicit ones, and from those to the specs that an engine takes."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import ArrayLike, NDArray

from gpu_krls.engines.interface import Integers, ModelSpecs
from gpu_krls.engines.kinds import KERNELS, METHODS
from gpu_krls.training.scaling import LEARNED, Scaling
from gpu_krls.training.setting_table import (
    ENGINE_SETTINGS,
    KERNEL_ALIASES,
    ONLY_FOR,
    VALUES,
    check,
    is_auto,
)

Params: TypeAlias = Mapping[str, Any]
"""A constructor's arguments."""
Settings: TypeAlias = Mapping[str, Any]
"""Those, checked, with "auto" only where the data or `specs_of` decides. "open" names all that the
user left "auto", and "in_radii" says that the width is in radii of the calibration rows."""

DEFAULT_THRESHOLD, DEFAULT_MAX_DICTIONARY = 1e-4, 2000
DEFAULT_BUDGET, DEFAULT_REGULARISER = 100, 1e-2  # The latter is for the methods without blocks.
FILTER_DEFAULTS = {"forgetting": 0.999, "transition": 0.999, "drift": 1e-3}
FILTER_DEFAULTS |= {"step": 0.5, "coherence": 0.9, "radius": 0.3}
_HAVE_DEFAULTS = ("threshold", "ridge", "penalty", "linear", "max_dictionary", *FILTER_DEFAULTS)
_MAY_BE_NONE = ("memory_limit", "n_models", "n_inputs")
_KERNELS_BY_NAME = KERNELS | {alias: KERNELS[name] for alias, name in KERNEL_ALIASES.items()}


def default_ridge(threshold: ArrayLike) -> NDArray:
    """ε for ridge="auto". It bounds ‖a‖² by 1,000, which is what makes float32 safe for P."""
    return np.maximum(np.asarray(threshold, float) / 1000, 1e-9)


def _check_each(name: str, setting: object, max_axes: int) -> Any:
    """Returns it as a scalar, or as an array of objects."""
    if is_auto(setting) and name in _HAVE_DEFAULTS:
        return setting
    values = np.asarray(setting, dtype=object)
    if values.ndim > max_axes or not values.size:
        wanted = "one value or one per model" if max_axes else "one value"
        raise ValueError(f"{name} must be {wanted}, not of shape {values.shape}")
    for number, value in enumerate(values.flat):
        if not (VALUES[name].allows(value) or (is_auto(value) and name in _HAVE_DEFAULTS)):
            place = ", ".join(map(str, np.unravel_index(number, values.shape)))
            check(f"{name}[{place}]" if place else name, value, VALUES[name])
    return values if values.ndim else values.item()


def _check_method(method: str, settings: Params) -> None:
    for name, owners in ONLY_FOR.items():
        if method not in owners and not is_auto(settings[name]) and settings[name] != 0:
            raise ValueError(
                f"{name} is a setting of method {' or '.join(map(repr, owners))}, and not of "
                f"method {method!r}, for which it must be 'auto'"
            )
    regulariser = "ridge" if method in ONLY_FOR["ridge"] else "penalty"
    if not METHODS[method].takes_blocks and settings[regulariser] == 0:
        raise ValueError(f"{regulariser} must be above 0 for method {method!r}")


def check_width_count(width: Any, n_inputs: int) -> None:
    """If the last axis has a width for each input."""
    if not np.isscalar(width) and (count := np.shape(width)[-1]) != n_inputs:
        raise ValueError(f"width has values for {count} inputs, but X has {n_inputs} columns")


def checked(params: Params, may_be_auto: Collection[str]) -> dict[str, Any]:
    """One model's params, with "open". Beside these, settings with a fixed default may be auto."""
    left_open = set()
    for name in (name for name in params if name in VALUES):
        value = params[name]
        if is_auto(value) and (name in may_be_auto or name in _HAVE_DEFAULTS):
            left_open.add(name)
        elif name in ENGINE_SETTINGS and not np.isscalar(value):
            _check_each(name, value, name == "width")
        elif value is not None or name not in _MAY_BE_NONE:
            check(name, value)
    _check_method(params["method"], params)
    kernel = KERNEL_ALIASES.get(str(params["kernel"]), params["kernel"])
    return {**params, "kernel": kernel, "open": frozenset(left_open), "in_radii": False}


def filled(settings: Settings, defaults: Params) -> dict[str, Any]:
    """With these in the place of "auto". A default width is in radii."""
    method, result = settings["method"], dict(settings)
    for name, value in defaults.items():
        if is_auto(settings[name]) and method in ONLY_FOR.get(name, [method]):
            result |= {name: value} | ({"in_radii": True} if name == "width" else {})
    return result


def is_tuned(settings: Settings) -> bool:
    return settings["adaptive"] and bool(settings["open"] & {"width", "penalty"})


def is_classifier(params: Params) -> bool:
    return "class_weight" in params


def checked_per_model(params: Params) -> tuple[dict[str, Any], int | None]:
    """For `specs_of`, from settings that are each one value or one per model. Also the number of
    models, if they show it.
    """
    given = {name: v for name, v in params.items() if v is not None or name not in _MAY_BE_NONE}
    lengths = {"n_models": check("n_models", given.pop("n_models"))} if "n_models" in given else {}
    columns = {name: _check_each(name, v, 1 + (name == "width")) for name, v in given.items()}
    # One row of widths is for all models.
    arrays = {name: v for name, v in columns.items() if isinstance(v, np.ndarray)}
    lengths = {name: len(v) for name, v in arrays.items() if len(v) >= v.ndim} | lengths
    if len(set(lengths.values())) > 1:
        found = ", ".join(f"{name} for {length}" for name, length in lengths.items())
        raise ValueError(f"the settings are for different numbers of models: {found}")
    varied = [name for name in ("method", *ONLY_FOR) if name in arrays]
    for values in dict.fromkeys(zip(*map(arrays.__getitem__, varied), strict=True)) or [()]:
        own = columns | dict(zip(varied, values, strict=True))
        _check_method(own["method"], own)
    return columns, next(iter(lengths.values()), None)


def specs_of(columns: Params, n_models: int, n_columns: int, n_outputs: int) -> ModelSpecs:
    """For data that is taken as it is. Each column is one value or one per model, and a `width`
    with two axes has one per input. One that is absent or "auto" takes its default.
    """

    def each(name: str, default: ArrayLike, kind: type = float) -> Any:
        if np.isscalar(values := columns.get(name, "auto")):  # This saves a short call's time.
            return np.full(n_models, default if is_auto(values) else values, kind)
        values = np.asarray(values, object)
        return np.full(n_models, np.where(values == "auto", default, values).astype(kind))

    def by_name(name: str, default: str, kinds: dict[str, Any], field: str = "id") -> Any:
        names = np.ravel(columns.get(name, default)).tolist()
        return np.full(n_models, [getattr(kinds[one], field) for one in names])

    width, threshold = np.asarray(columns["width"], float), each("threshold", DEFAULT_THRESHOLD)
    if width.ndim == 2:
        check_width_count(width, n_columns)
    if (n_inputs := each("n_inputs", n_columns, np.int64)).max() > n_columns:
        raise ValueError(f"n_inputs is {n_inputs.max()}, but X has {n_columns} columns")
    has_budget = by_name("method", "ald", METHODS, "has_budget")
    sizes = np.where(has_budget, DEFAULT_BUDGET, DEFAULT_MAX_DICTIONARY)
    takes_blocks = by_name("method", "ald", METHODS, "takes_blocks")
    return ModelSpecs(
        inverse_width=np.full((n_models, n_columns), 1 / np.atleast_2d(width.T).T),
        inverse_spread=np.ones((n_models, n_columns)),
        center=np.zeros((n_models, n_columns)),
        squash=np.zeros((n_models, n_columns)),
        offset=np.zeros((n_models, n_outputs)),
        method=by_name("method", "ald", METHODS),
        threshold=threshold,
        ridge=each("ridge", np.where(takes_blocks, default_ridge(threshold), DEFAULT_REGULARISER)),
        penalty=each(
            "penalty", DEFAULT_REGULARISER * by_name("method", "ald", METHODS, "has_counts")
        ),
        **{name: each(name, default) for name, default in FILTER_DEFAULTS.items()},
        kernel=by_name("kernel", "gaussian", _KERNELS_BY_NAME),
        linear=each("linear", 0),
        degree=each("degree", 3, np.int64),
        n_inputs=n_inputs,
        max_dictionary=each("max_dictionary", sizes, np.int64),
    )


def scaled_specs(
    settings: Sequence[Settings], chosen: Integers, scalings: Scaling, n_inputs: ArrayLike
) -> ModelSpecs:
    """A model for each of the chosen settings, with the matching row of the stacked scalings."""
    shape = n_models, n_columns = len(settings), scalings.center.shape[1]
    columns: dict[str, Any] = {name: [one[name] for one in settings] for name in ENGINE_SETTINGS}
    columns["width"] = widths = np.ones(shape)
    for row, own in zip(widths, (one["width"] for one in settings), strict=True):
        row[: None if np.isscalar(own) else len(own)] = own
    specs = specs_of(columns, n_models, n_columns, scalings.offset.shape[1]).take(chosen)
    counts = np.full(len(chosen), n_inputs)
    # The root mean square distance of a sample from the centre of the data.
    radius = np.sqrt((scalings.variance * (np.arange(n_columns) < counts[:, None])).sum(axis=1))
    radius = np.where(radius > 0, radius, np.sqrt(counts))
    unit = np.where(np.array([one["in_radii"] for one in settings])[chosen], radius, 1)
    pairs = zip(LEARNED, scalings.learned.T, strict=True)
    learned: Any = {name: np.where(np.isnan(own), vars(specs)[name], own) for name, own in pairs}
    return replace(
        specs,
        inverse_width=np.take_along_axis(specs.inverse_width, scalings.feature, 1)
        / unit[:, None]
        / scalings.spread,
        inverse_spread=1 / scalings.spread,
        center=scalings.center,
        offset=scalings.offset,
        squash=scalings.squash,
        n_inputs=counts,
        **learned,
    )
