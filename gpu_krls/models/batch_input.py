"""Check the arrays given to KRLSBatch, and say which rows each model takes."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from gpu_krls.engines.interface import (
    LIGHTEST_WEIGHT,
    Array,
    Floats,
    Integers,
    ModelSpecs,
    Rows,
    all_rows,
)
from gpu_krls.training.arrays import check_finite, gpu_of, numbers, on_host


class BatchInput(NamedTuple):
    X: Array  # (rows of all data sets, inputs)
    Y: Array | None  # (rows of all data sets, outputs)
    row_numbers: Integers | None
    weights: Floats | None  # by position
    rows: Rows
    n_models: int
    n_rows: int  # per model
    output_shape: tuple[int, ...]  # () or (outputs,)
    gpu: str | None  # where the caller's arrays lie
    check: Callable[[], None]  # raises ValueError if a row that is used is not finite

    def inputs_of(self, model: int) -> Array:
        start, stop, first_row, _ = np.broadcast_to(self.rows.spans, (self.n_models, 4))[model]
        own = self.X[first_row : first_row + self.n_rows]
        return own if self.row_numbers is None else own[self.row_numbers[start:stop]]


def _weights(sample_weight: Array, mask: Any, shape: tuple[int, int]) -> Floats:
    """By model and row."""
    given = np.asarray(on_host(numbers("sample_weight", sample_weight)), float)
    if given.shape not in (shape, shape[1:]):
        raise ValueError(
            f"sample_weight must be of shape {shape[1:]} or {shape}, not {given.shape}"
        )
    weights = np.where(mask, given, 0)
    if not (is_sound := (weights >= 0) & (weights < np.inf)).all():
        row = np.argmin(is_sound.all(axis=0))
        raise ValueError(f"sample_weight must be finite and not negative, but is not in row {row}")
    return weights * (weights > LIGHTEST_WEIGHT * weights.max(axis=1, keepdims=True))


def check_weighted(data: BatchInput, specs: ModelSpecs) -> None:
    is_filter = np.repeat(~specs.trait("takes_blocks"), data.rows.counts)
    if np.any(is_filter & (data.weights != 1)):
        raise ValueError("a sample_weight other than 1 is only for method 'ald'")


def read_input(
    X: Array, y: Array | None, mask: Array | None, n_models: int | None, weights: Any = None
) -> BatchInput:
    """Raises ValueError for shapes that a batch cannot take. `y` is None for a prediction."""
    X = numbers("X", X)
    if X.ndim not in (2, 3):
        raise ValueError(f"X must be (rows, inputs) or (models, rows, inputs), not {X.shape}")
    if not X.size:
        raise ValueError(f"X is empty: its shape is {X.shape}")
    leading, n_rows = X.shape[:-1], X.shape[-2]
    if n_models is None:
        n_models = leading[0] if X.ndim == 3 else len(mask) if np.ndim(mask) == 2 else 1  # type: ignore[arg-type]
    if X.ndim == 3 and leading[0] != n_models:
        raise ValueError(f"X has data for {leading[0]} models, but the batch has {n_models}")
    if mask is not None:
        mask = np.asarray(on_host(mask))
        if mask.dtype != bool or mask.shape != (n_models, n_rows):
            raise ValueError(
                f"mask must be booleans of shape (models, rows) = {(n_models, n_rows)}, "
                f"not {mask.dtype} of shape {mask.shape}"
            )

    output_shape: tuple[int, ...] = ()
    if y is not None:
        y = numbers("y", y)
        if y.shape[: len(leading)] != leading or y.ndim > X.ndim or not y.size:
            raise ValueError(
                f"for X of shape {X.shape}, y must be of shape {leading}, with or without a last "
                f"axis of outputs, not {y.shape}"
            )
        output_shape = y.shape[len(leading) :]
        y = y.reshape(*leading, -1)

    def check() -> None:
        check_finite("X", X, mask, "; a mask can skip such rows")
        if y is not None:
            check_finite("y", y, mask, "; a mask can skip such rows")

    index, rows = None, all_rows(n_models, n_rows, X.ndim == 3)
    if (used := mask) is None and weights is not None:
        used = np.ones((n_models, n_rows), bool)  # so that each model has positions of its own
    if used is not None:
        counts = used.sum(axis=1)
        weights = weights if weights is None else _weights(weights, used, used.shape)[used]
        stop = np.cumsum(counts)
        index, rows = np.flatnonzero(used) % n_rows, replace(rows, start=stop - counts, stop=stop)
    gpu = None if type(X) is np.ndarray and (y is None or type(y) is np.ndarray) else gpu_of(X, y)
    Y = y if y is None or y.ndim == 2 else y.reshape(-1, y.shape[-1])
    flat = X if X.ndim == 2 else X.reshape(-1, X.shape[-1])
    return BatchInput(flat, Y, index, weights, rows, n_models, n_rows, output_shape, gpu, check)
