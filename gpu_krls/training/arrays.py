"""The one intake of arrays, from the host or from any library on a GPU."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from gpu_krls.engines.cuda.runtime import gpu_holding, is_device_array
from gpu_krls.engines.interface import Array

_FLOAT = np.dtype(float)


def is_float_array(values: object) -> bool:
    """Whether it is a plain NumPy array of float64, which needs no conversion."""
    return type(values) is np.ndarray and values.dtype == _FLOAT


def is_finite(values: NDArray) -> bool:
    return np.count_nonzero(np.isfinite(values)) == values.size  # For one row, faster than all().


def _plain(values: Any) -> Any:
    """Without what NumPy and CuPy cannot take over: PyTorch's gradient, and bfloat16."""
    if isinstance(values, np.ndarray) or not hasattr(type(values), "__dlpack_device__"):
        return values
    values = values.detach() if getattr(values, "requires_grad", False) else values
    if str(getattr(values, "dtype", "")).endswith("bfloat16"):
        return values.float() if hasattr(values, "float") else values.astype("float32")
    return values


def gpu_of(*arrays: Any) -> str | None:
    """The GPU of the first of these that lies on one."""
    on_gpus = (values for values in map(_plain, arrays) if is_device_array(values))
    return next((gpu_holding(values).device for values in on_gpus), None)


def device_for(device: str, *arrays: Any) -> str:
    """ "auto" takes the GPU on which the data lies."""
    return (device == "auto" and gpu_of(*arrays)) or device


def on_host(values: Any) -> Any:
    """Any library's array as NumPy's. All else, such as a frame, is left as it is."""
    if isinstance(values := _plain(values), np.ndarray):
        return values
    if is_device_array(values):
        gpu = gpu_holding(values)
        return gpu.download(gpu.upload(values))
    return np.asarray(values) if hasattr(type(values), "__dlpack_device__") else values


def numbers(name: str, values: Any) -> Array:
    """As float64: a CuPy array if they lie on a GPU, and otherwise NumPy's."""
    if is_float_array(values):
        return values
    if np.ma.is_masked(values := _plain(values)):
        values = values.astype(float).filled(np.nan)
    try:
        gpu = gpu_holding(values) if is_device_array(values) else None
        array = np.asarray(values) if gpu is None else gpu.upload(values)
        if array.dtype.kind not in "biufO":
            raise TypeError(f"its type is {array.dtype}")
        return np.asarray(array, np.float64) if gpu is None else gpu.upload(array, np.float64)
    except (TypeError, ValueError) as error:
        raise ValueError(f"{name} must be an array of real numbers: {error}") from error


def check_finite(
    name: str, values: Array, mask: NDArray[np.bool_] | None = None, advice: str = ""
) -> None:
    """`values` is (rows, columns) or (models, rows, columns). Masked rows may hold anything."""
    if not isinstance(values, np.ndarray):
        bad = ~gpu_holding(values).finite_rows(values)
    elif is_finite(values):
        return
    else:
        bad = np.logical_not(np.isfinite(values).all(axis=-1))
    if mask is not None:
        bad &= mask if bad.ndim == 2 else mask.any(axis=0)
    if bad.any():
        *model, row = np.argwhere(bad)[0]
        place = f"row {row} of model {model[0]}" if model else f"row {row}"
        raise ValueError(f"{name} has NaN or infinity in {place}{advice}")
