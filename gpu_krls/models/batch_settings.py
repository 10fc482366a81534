"""The settings of a KRLSBatch, in which each is one value or one value per model."""

from typing import Any

import numpy as np

from gpu_krls.training.setting_table import ENGINE_SETTINGS
from gpu_krls.training.settings import Params, checked_per_model

PER_MODEL_SETTINGS = (*ENGINE_SETTINGS, "n_inputs")


def is_per_model(values: Any) -> bool:
    """For a column from `checked_per_model`. A single row of widths applies to all models."""
    return isinstance(values, np.ndarray) and len(values) >= values.ndim


def complete_settings(columns: Params, settings: Params, count: int) -> dict[str, Any]:
    """Return the validated columns of `count` new models.

    A name that is not in `settings` takes the value that all models have in `columns`.
    """
    unknown_names = sorted(settings.keys() - PER_MODEL_SETTINGS)
    if unknown_names:
        raise ValueError(
            f"{unknown_names[0]!r} is not a setting of a single model. Those are "
            + ", ".join(PER_MODEL_SETTINGS)
        )
    inherited = {name: _get_common_value(name, columns[name]) for name in columns.keys() - settings}
    new_columns, model_count = checked_per_model({**inherited, **settings})
    if model_count not in (None, count):
        raise ValueError(f"count is {count}, but the settings have values for {model_count} models")
    return new_columns


def _get_common_value(name: str, values: Any) -> Any:
    if not is_per_model(values):
        return values
    if not (values == values[:1]).all():
        raise ValueError(f"the batch's models differ in {name}, so the new ones need {name}=…")
    return values[0] if values.ndim == 1 else values[:1]


def concatenate_settings(
    columns: Params, new_columns: Params, counts: tuple[int, int], column_count: int | None
) -> dict[str, Any]:
    """Return the constructor's arguments that change when the new models follow the old.

    `counts` has the number of each. `column_count` is that of X, or None before the first update.
    """
    arguments: dict[str, Any] = {"n_models": sum(counts)}
    for name in columns.keys() | new_columns.keys():
        # Only n_inputs can be absent, and then a model reads every column.
        pair = [part.get(name, column_count) for part in (columns, new_columns)]
        if any(values is None for values in pair):
            raise ValueError(
                "before the first update, n_inputs must be set for all models or for none"
            )
        arrays = [np.asarray(values, object) for values in pair]
        if is_per_model(pair[0]) or not np.array_equal(arrays[0], arrays[1]):
            arguments[name] = _concatenate_values(arrays, counts)
    return arguments


def _concatenate_values(arrays: list[np.ndarray], counts: tuple[int, int]) -> list[Any]:
    """Only `width` can have a second axis, which has a value per input."""
    row_shapes = {values.shape[1:] for values in arrays if values.ndim == 2}
    if len(row_shapes) > 1:
        old_length, new_length = (values.shape[1] for values in arrays)
        raise ValueError(
            f"width has values for {new_length} inputs, but the batch has {old_length}"
        )
    row_shape = next(iter(row_shapes), ())
    result = []
    for values, count in zip(arrays, counts, strict=True):
        rows = values[:, None] if row_shape and values.ndim == 1 else values
        result += np.broadcast_to(rows, (count, *row_shape)).tolist()
    return result
