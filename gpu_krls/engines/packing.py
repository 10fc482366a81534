"""Between a ModelState and the bytes that an engine holds for that model."""

import functools
from typing import Any

import numpy as np
from numpy.typing import NDArray

from gpu_krls.engines.interface import TOTALS, ModelState
from gpu_krls.engines.table import (
    FAILED,
    MODEL,
    RUNNING,
    TRAITS,
    Format,
    float_types,
    row_start,
    state_layout,
)

_SMALL_TRIANGLE = np.tri(256, dtype=bool)
_TRIANGLES = "factor", "covariance"
_SHAPE = ["capacity", "promoted", "n_inputs", *TRAITS]


def _layout(record: NDArray[np.void], form: Format) -> tuple[dict[str, int], int]:
    return _layout_for(tuple(record[name].item() for name in _SHAPE), form)


@functools.lru_cache(256)
def _layout_for(shape: tuple[int, ...], form: Format) -> tuple[dict[str, int], int]:
    """Many models have few shapes."""
    record = np.zeros(1, MODEL)
    record[_SHAPE] = shape
    offsets, size = state_layout(record, form)
    return {name: offset.item() for name, offset in offsets.items()}, size.item()


def lower_triangle(size: int) -> NDArray[np.bool_]:
    return (
        _SMALL_TRIANGLE[:size, :size] if size <= len(_SMALL_TRIANGLE) else np.tri(size, dtype=bool)
    )


def _views(
    record: NDArray[np.void], image: NDArray[np.uint8], form: Format
) -> dict[str, NDArray[np.floating]]:
    """The part of each array that is in use, shaped as in ModelState. Triangles stay packed."""
    offsets, m = _layout(record, form)[0], record["size"].item()
    real, gain = float_types(form.precision, record["promoted"].item())

    def rows(name: str, count: int) -> NDArray[np.floating]:
        return np.ndarray((count, record["capacity"].item()), real, image.data, offsets[name])[
            :, :m
        ]

    def triangle(name: str, kind: type[np.floating]) -> NDArray[np.floating]:
        length = row_start(m * record[f"has_{name}"].item(), form.row_steps[kind is np.float64])
        return np.ndarray(length, kind, image.data, offsets[name])

    theta = rows("theta", form.n_outputs + record["has_counts"].item())
    return {
        "factor": triangle("factor", real),
        "covariance": triangle("covariance", gain),
        "dictionary": rows("dictionary", record["n_inputs"].item()).T,
        "theta": theta[: form.n_outputs].T,
        "counts": theta[form.n_outputs :].reshape(-1),
        "energy": np.ndarray(form.n_outputs, real, image.data, offsets["energy"]),
    }


@functools.lru_cache(8)
def _small_steps(step: int) -> NDArray[np.bool_]:
    return np.kron(np.tri(len(_SMALL_TRIANGLE) // step), np.ones((step, step))) > 0


def _is_packed(m: int, step: int) -> NDArray[np.bool_]:
    """Which elements a packed triangle holds, of a matrix that is as wide as its last row."""
    if m <= len(_SMALL_TRIANGLE):
        return _small_steps(step)[:m, : m + -m % step]
    steps = np.arange(m + -m % step, dtype=np.int16) // step
    return steps <= steps[:m, None]


def _square(packed: NDArray, m: int, form: Format) -> NDArray:
    is_packed = _is_packed(m := m * bool(packed.size), form.row_steps[packed.itemsize // 8])
    wide = np.zeros(is_packed.shape, packed.dtype)
    wide[is_packed] = packed
    return wide[:, :m]


def unpack(record: NDArray[np.void], image: NDArray[np.uint8], form: Format) -> ModelState:
    views = _views(record, image, form)
    R, P = (_square(views.pop(name), record["size"].item(), form) for name in _TRIANGLES)
    plain: Any = {name: view.copy() for name, view in views.items()}
    return ModelState(
        factor=np.ascontiguousarray(R),
        covariance=np.where(lower_triangle(len(P)), P, P.T),
        **plain,
        **{name: record[name].item() for name in TOTALS},
        promoted=bool(record["promoted"].item() and record["takes_blocks"].item()),
        failed=record["status"].item() == FAILED,
    )


def pack(record: NDArray[np.void], state: ModelState, form: Format) -> NDArray[np.uint8]:
    """Fill in `record`, whose capacity is already set, and return the model's bytes."""
    record["size"] = len(state.theta)
    for name in TOTALS:
        record[name] = getattr(state, name)
    record["promoted"] = state.promoted or not record["takes_blocks"].item()
    record["alpha_is_current"] = False
    record["status"] = FAILED if state.failed else RUNNING
    image = np.zeros(_layout(record, form)[1], np.uint8)
    for name, view in _views(record, image, form).items():
        values = getattr(state, name)
        if name in _TRIANGLES:
            is_packed = _is_packed(len(values), form.row_steps[view.itemsize // 8])
            wide = np.zeros(is_packed.shape, view.dtype)
            wide[:, : len(values)] = values
            values = wide[is_packed]
        view[...] = values
    return image
