"""Which of a table's rows a KRLS has learned already."""

import numpy as np
import scipy

from gpu_krls.data.seen_rows import Hashes, UnsureError, row_hashes, rows_back
from gpu_krls.engines.base import Engine
from gpu_krls.models.tables.stream import Stream
from gpu_krls.preprocessing.dataset import Dataset

_SAME_PLACE = 1e-4  # in widths
_FEWEST_TWINS = 3


def count_seen(
    data: Dataset, seen: Hashes, stream: Stream, engine: Engine, n_elsewhere: int
) -> int:
    """Of the stream's rows, `n_elsewhere` are not among `seen` but have been looked for."""
    given, data, n_rows = data, stream.encoding.encode_dataset(data), stream.n_rows
    n_forgotten = max(n_rows - len(seen) - n_elsewhere, 0)
    hashes = row_hashes(given.labelled_rows())
    if given.categories:  # A model from a file of format 2 knows some rows as they are encoded.
        encoded = row_hashes(data.labelled_rows())
        hashes = np.where(np.isin(encoded, seen), encoded, hashes)
    n_cells = given.X.shape[1] + given.Y.shape[1]
    if back := rows_back(seen, hashes, n_forgotten=n_forgotten, n_cells=n_cells):
        return min(back, len(data))
    # The dictionary holds rows too. It shows those that a file has rounded, or that came earlier.
    specs, entries = engine.specs, engine.export(0).dictionary
    if (
        data.X.shape[1] == entries.shape[1]
        and len(entries) >= _FEWEST_TWINS
        and len(data) >= n_rows / 2
    ):
        is_distinct = len(np.unique(row_hashes(data.X))) > 0.99 * len(data)
        tree = scipy.spatial.KDTree(specs.centred(0, data.X) * specs.inverse_width[0])
        distances, twins = tree.query(
            entries * specs.inverse_width[0], distance_upper_bound=_SAME_PLACE
        )
        is_twin = np.isfinite(distances)
        if is_distinct and is_twin.sum() >= max(_FEWEST_TWINS, len(entries) / 2):
            raise UnsureError(int(twins[is_twin].min()))
    return 0
