"""Find the extreme targets of each segment, and the limits to which cautious tuning clips them."""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from gpu_krls.data.outliers import FEWEST_OTHERS
from gpu_krls.engines.interface import Floats, Integers
from gpu_krls.preprocessing.calibration import Calibrations
from gpu_krls.preprocessing.segments import Columns, Segments, sort_block
from gpu_krls.training.scaling import SAMPLE_ROWS

_TAIL_FRACTION = 0.1
_MARGIN = 2  # ranges between the tails. A normal distribution is then clipped at 6.4 stds.
_MIN_EXCESS_FRACTION = 0.01  # of the sum of squares. Clipping less would change no setting.


class Extremes(NamedTuple):
    limits: Floats  # (segments, 2, outputs). They are infinite where there is nothing to clip.
    positions: Segments  # in `calibrations.rows`, of the rows with a target beyond them

    @property
    def is_clipped(self) -> NDArray[np.bool_]:
        return self.positions.counts > 0


def find_extremes(calibrations: Calibrations, segments: Integers) -> Extremes:
    """The limits lie two ranges beyond the 10% and 90% quantiles of a segment's targets."""
    positions = calibrations.rows.with_rows(np.arange(len(calibrations.weights))).take(segments)
    owners = positions.owners
    Y = calibrations.gather_targets(calibrations.rows.rows[positions.rows], segments[owners])
    offsets = calibrations.scaling.offset[segments]
    Y = np.where(np.isnan(Y), offsets[owners], Y)
    ends = np.zeros((2, *offsets.shape))
    sample = positions.with_rows(np.arange(len(Y))).truncate(SAMPLE_ROWS)
    for block, columns, values in Columns.from_table(Y).iterate(sample):
        tail_counts = np.ceil(_TAIL_FRACTION * (block.counts - 1)).astype(np.int64)
        ranks = np.array([tail_counts, block.counts - 1 - tail_counts])
        quantiles = sort_block(values, block)[:, np.arange(len(tail_counts)), ranks]
        ends[:, block.indices, columns] = quantiles.transpose(1, 2, 0)
    limits = (ends + _MARGIN * (ends - ends[::-1])).swapaxes(0, 1)
    # In this unit no square overflows.
    units = np.ptp(calibrations.target_ends[:, segments], axis=0)
    units = np.where(units > 0, units, np.inf)[owners]
    excess = (Y - Y.clip(limits[owners, 0], limits[owners, 1])) / units
    totals = positions.reduce(np.add, ((Y - offsets[owners]) / units) ** 2)
    is_clipped = positions.reduce(np.add, excess**2) > _MIN_EXCESS_FRACTION * totals
    is_clipped &= (positions.counts > FEWEST_OTHERS)[:, None]
    limits = np.where(is_clipped[:, None], limits, [[-np.inf], [np.inf]])
    return Extremes(limits, positions.select(np.any((excess != 0) & is_clipped[owners], axis=1)))


def clip_targets(Y: Floats, rows: Segments, limits: Floats) -> Floats:
    """Return each segment's targets clipped and then centred. A missing one becomes 0."""
    Y = Y.clip(limits[rows.owners, 0], limits[rows.owners, 1])
    Y = Y - np.nan_to_num(Y[rows.starts])[rows.owners]  # Equal targets then become exactly 0.
    counts = rows.reduce(np.add, 1.0 * ~np.isnan(Y))
    return np.nan_to_num(Y - (rows.reduce(np.add, np.nan_to_num(Y)) / counts.clip(1))[rows.owners])
