"""What a model takes from its calibration rows."""

from collections.abc import Sequence
from typing import Any, NamedTuple, Self

import numpy as np

from gpu_krls.engines.interface import Floats, Integers

STREAM_CALIBRATION = 200
"""The rows that a series or stream holds back, by default, before its scaling is fixed."""
SAMPLE_ROWS = 4000
"""About as many rows of a table's stream are kept, evenly from all of it."""
GOLDEN = (5**0.5 - 1) / 2  # Its multiples fall evenly, and in step with no cycle in the data.
LEARNED = ("penalty", "threshold", "ridge")
_TINY = np.finfo(float).tiny


def lasting_rows(n_rows: int) -> int:
    """A stream has changed for good only if most of so many of its latest rows show it."""
    return min(n_rows // 10, SAMPLE_ROWS)


class Scaling(NamedTuple):
    """A model sees (x − center) / spread and y − offset. Stacked scalings have a model axis."""

    center: Floats
    spread: Floats
    variance: Floats  # of the inputs as the model sees them; it sets the radius
    offset: Floats
    squash: Floats  # as in ModelSpecs
    feature: Integers  # for each input, the one whose width it takes
    learned: Floats = np.full(len(LEARNED), np.nan)  # if the data has chosen these settings

    @classmethod
    def of(cls, mean: Floats, deviation: Floats, offset: Floats, settings: Any) -> Self:
        none = np.zeros_like(mean)
        feature = none.astype(np.int64) + np.arange(none.shape[-1])
        if settings["scale"]:
            return cls(
                mean,
                np.where(deviation > 0, deviation, 1),
                np.sign(deviation),
                offset,
                none,
                feature,
            )
        # With a given width nothing depends on the rows, so more splits share a pass.
        variance = deviation**2 if "width" in settings["open"] else none
        return cls(none, np.ones_like(mean), variance, np.zeros_like(offset), none, feature)

    @classmethod
    def stack(cls, scalings: Sequence[Self]) -> Self:
        return cls(*map(np.array, zip(*scalings, strict=True)))

    def take(self, models: Integers | int) -> Self:
        return type(self)._make([part[models] for part in self])


def _total(rows: Floats) -> Floats:
    """In order, so that padding changes no bit. NumPy would add up a lone column in pairs."""
    return rows.sum(axis=-2) if rows.shape[-1] > 1 else rows.cumsum(axis=-2)[..., -1, :]


def mean_and_deviation(
    rows: Floats, magnitude: Floats | None = None, weights: Any = None
) -> tuple[Floats, Floats]:
    """Per column, for each table of (rows, columns). A deviation that is mere rounding, for numbers
    of this magnitude, becomes 0.
    """
    weights = (np.ones(rows.shape[:-1]) if weights is None else weights)[..., None]
    total, first = np.maximum(_total(weights), _TINY), rows[..., 0, :]
    shifted = rows - first[..., None, :]
    # Scaled first, since squares of huge or tiny values leave the range of float64.
    reach = np.maximum(np.abs(shifted).max(axis=-2), _TINY)
    mean = _total(shifted * weights) / total
    squares = ((shifted - mean[..., None, :]) / reach[..., None, :]) ** 2
    deviation = np.sqrt(_total(squares * weights) / total) * reach
    rounding = 4 * np.finfo(float).eps * (np.abs(first) if magnitude is None else magnitude)
    return first + mean, np.where(deviation > rounding, deviation, 0)
