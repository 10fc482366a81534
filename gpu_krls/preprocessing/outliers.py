"""Find the cells that lie so far from the rest of their segment that they may be mistakes."""

from collections.abc import Collection

import numpy as np

from gpu_krls.data.outliers import FAR, FEWEST_OTHERS, outside, usual_range
from gpu_krls.engines.arrays import move_like
from gpu_krls.engines.interface import Integers
from gpu_krls.preprocessing.segments import Columns, Segments, take_ranks
from gpu_krls.training.arrays import on_host

_MIN_SAMPLE_ROWS = 32
_ROWS_PER_SAMPLE_ROW = 256


def find_outliers(
    table: Columns, segments: Segments, far: float, skipped: Collection[int] = ()
) -> tuple[Integers, Integers]:
    """Return the row and the column of each cell that is outside its segment's `usual_range`."""
    rows = [np.empty(0, np.int64)]
    columns = [np.empty(0, np.int64)]
    segments = segments.truncate(np.where(segments.counts > FEWEST_OTHERS, segments.counts, 0))
    is_checked = np.isin(np.arange(len(table)), [*skipped], invert=True)
    for block, column_slice, values in table.iterate(segments):
        # Without its two lowest and two highest values, a sample lies within the inliers' range.
        shortest = block.counts.min()
        sample_size = min(_MIN_SAMPLE_ROWS, shortest) + shortest // _ROWS_PER_SAMPLE_ROW
        ranks = np.arange(sample_size) * block.counts[:, None] // sample_size
        sample = np.sort(take_ranks(values, ranks), axis=-1) / (4 * FAR)
        whole_range = values.max(axis=-1) / (4 * FAR) - values.min(axis=-1) / (4 * FAR)
        is_suspect = ~on_host(whole_range <= far * (sample[..., -3] - sample[..., 2]))
        column_indices, members = np.nonzero(is_suspect & is_checked[column_slice, None])
        if len(members):
            flat_indices = move_like(column_indices * len(block.indices) + members, values)
            suspects = on_host(values.reshape(-1, values.shape[2]).take(flat_indices, axis=0))
            suspects = np.where(block.is_valid[members], suspects, np.nan).T
            ranks, suspect = np.nonzero(outside(suspects, usual_range(suspects, far)))
            rows.append(segments.rows[block.positions[members[suspect], ranks]])
            columns.append(column_slice.start + column_indices[suspect])
    return np.concatenate(rows), np.concatenate(columns)
