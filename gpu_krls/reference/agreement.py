"""How closely a result agrees with the reference's."""

import numpy as np
from numpy.typing import NDArray

LEAST_DIGITS = 3


def digits_of(difference: NDArray, size: NDArray) -> float:
    """From 0 to 16. NaN agrees with nothing."""
    relative = np.max(np.abs(difference) / np.maximum(size, np.finfo(float).tiny))
    return float(np.clip(-np.log10(max(relative, 1e-16)), 0, 16)) if np.isfinite(relative) else 0.0
