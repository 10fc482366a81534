"""Values that are so far from all others that they must be mistakes."""

import numpy as np
from numpy.typing import NDArray

from gpu_krls.engines.interface import Floats

FAR = 10  # times the range of the others
FAR_INPUT = 3  # A table keeps such a row, so it takes less.
FEWEST_OTHERS = 10
_GROUPS = (0, 1), (1, 0), (0, 2), (1, 1), (2, 0)  # at the low end and at the high one


def usual_range(values: Floats, far: Floats | float = FAR) -> Floats:
    """(2, columns): the lowest and the highest value that is not wild, nor NaN.

    One or two values are wild if they lie far beyond all the others, and so on among those.
    """
    ordered, columns = np.sort(values, axis=0), np.arange(values.shape[1])
    ends = np.array([0 * columns, np.count_nonzero(~np.isnan(values), axis=0) - 1])
    while True:
        before = ends.copy()
        for below, above in _GROUPS:
            places = ends[[0, 0, 1, 1]] + [[below - 1], [below], [-above], [1 - above]]
            under, low, high, over = ordered[places.clip(0, len(values) - 1), columns] / (4 * FAR)
            reach = far * (high - low)
            # Others that are all equal have no range to judge by.
            is_wild = (reach > 0) & (places[2] - places[1] + 1 >= FEWEST_OTHERS)
            is_wild &= ((low - under > reach) | (not below)) & ((over - high > reach) | (not above))
            ends = np.where(is_wild, places[1:3], ends)
        if np.array_equal(ends, before):
            return ordered[ends, columns]


def outside(values: Floats, limits: Floats) -> NDArray[np.bool_]:
    return (values < limits[0]) | (values > limits[1])
