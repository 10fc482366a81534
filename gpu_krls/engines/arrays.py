"""Operations on arrays that may be on the host or on a GPU."""

from collections.abc import Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import numpy as np
from numpy.typing import NDArray

from gpu_krls.engines.cuda.runtime import gpu_holding
from gpu_krls.engines.interface import Array, Integers


def download_array(array: Array) -> NDArray:
    """Return `array` on the host. A NumPy array is not copied."""
    is_on_host = isinstance(array, np.ndarray | np.generic)
    return array if is_on_host else gpu_holding(array).download(array)


def move_like(values: Any, reference: Array) -> Array:
    """Return a host array on the device that holds `reference`."""
    return values if isinstance(reference, np.ndarray) else gpu_holding(reference).upload(values)


def select_device(array: Array) -> AbstractContextManager[object]:
    """Return a context in which NumPy's functions may be given arrays on this one's device."""
    return nullcontext() if isinstance(array, np.ndarray) else gpu_holding(array).make_current()


def take_rows(array: Array, rows: Any) -> Array:
    """Index an array on any device by a slice, or by indices or a mask from the host."""
    if isinstance(rows, slice):
        return array[rows]
    rows = np.asarray(rows)
    indices = np.flatnonzero(rows) if rows.dtype == bool else rows
    with select_device(array):
        return array.take(move_like(indices, array), axis=0)


def make_contiguous(array: Array) -> Array:
    """As `np.ascontiguousarray`, which NumPy does not pass on to CuPy."""
    return array if array.flags.c_contiguous else array.copy()


def has_nan(array: Array) -> bool:
    return bool(download_array(np.isnan(array).any()))


def download_rows(array: Array, row_indices: Integers) -> NDArray:
    """Return `array[row_indices]` on the host. No other row is downloaded."""
    return download_array(take_rows(array, row_indices))


def find_missing(array: Array) -> NDArray[np.bool_]:
    """Return `isnan(array)` on the host. Only that mask is downloaded."""
    if isinstance(array, np.ndarray):
        return np.isnan(array)
    gpu = gpu_holding(array)
    with gpu.make_current():
        return gpu.download(gpu.array_module.isnan(array))


def stack_rows(matrices: Sequence[Array], column_count: int) -> Array:
    """Concatenate `matrices` along axis 0, each padded with ones to `column_count` columns.

    The result is on a GPU if any of them is. A single matrix that needs no padding is not copied.
    """
    if len(matrices) == 1 and matrices[0].shape[1] == column_count:
        return matrices[0]
    shape = sum(map(len, matrices)), column_count
    on_gpu = [matrix for matrix in matrices if not isinstance(matrix, np.ndarray)]
    if not on_gpu:
        return _copy_rows(matrices, np.ones(shape))
    gpu = gpu_holding(on_gpu[0])
    with gpu.make_current():
        uploaded = [gpu.upload(matrix) for matrix in matrices]
        return _copy_rows(uploaded, gpu.full(shape, 1, np.float64))


def _copy_rows(matrices: Sequence[Array], destination: Array) -> Array:
    start = 0
    for matrix in matrices:
        destination[start : start + len(matrix), : matrix.shape[1]] = matrix
        start += len(matrix)
    return destination
