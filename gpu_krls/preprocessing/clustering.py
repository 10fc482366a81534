"""k-means clustering and nearest-centre routing, for points on the host or on a GPU."""

from collections.abc import Iterator

import numpy as np

from gpu_krls.engines.arrays import download_array, move_like, take_rows
from gpu_krls.engines.interface import Array, Floats, Integers
from gpu_krls.preprocessing.segments import get_max_cells

_ITERATION_COUNT = 10
_SAMPLE_ROWS_PER_CLUSTER = 100
_MIN_SIZE_FRACTION = 0.15  # of the mean size. The rows of a smaller cluster join its neighbours.
# In the points' unit. Exact ties on a lattice would be decided by each device's rounding.
_TIE_BREAKING_STD = 1e-4
_MIN_CHUNK_ROWS = 256


def fit_centers(points: Array, cluster_count: int, generator: np.random.Generator) -> Floats:
    """Return up to `cluster_count` centres, from Lloyd's algorithm on a sample of the points."""
    sample_count = min(len(points), _SAMPLE_ROWS_PER_CLUSTER * cluster_count)
    sample = take_rows(points, generator.choice(len(points), sample_count, replace=False))
    centers = download_array(sample[:cluster_count])
    indices = move_like(np.arange(cluster_count)[:, None], points)
    for _ in range(_ITERATION_COUNT):
        centers = centers + generator.normal(0, _TIE_BREAKING_STD, centers.shape)
        sums: Array = 0.0
        counts: Array = 0.0
        for rows, scores in _iterate_scores(sample, centers):
            membership = (indices == scores.argmin(axis=1)) * 1.0
            sums = sums + membership @ sample[rows]
            counts = counts + membership.sum(axis=1)
        sizes = download_array(counts)[:, None]
        centers = np.where(sizes > 0, download_array(sums) / sizes.clip(1), centers)
    centers = centers[sizes[:, 0] >= _MIN_SIZE_FRACTION * sizes.mean()]
    return centers + generator.normal(0, _TIE_BREAKING_STD, centers.shape)


def find_nearest_centers(points: Array, centers: Floats, count: int) -> tuple[Integers, Floats]:
    """Return the indices of each point's `count` nearest centres, and scores that order them.

    Both are on the host, of shape (points, count). A score is half the squared distance, less a
    term that depends on the point alone.
    """
    indices = []
    values = []
    columns = move_like(np.arange(len(centers)), points)
    for _, scores in _iterate_scores(points, centers):
        nearest = [scores.argmin(axis=1)]
        lowest = [scores.min(axis=1)]
        for _ in range(count - 1):
            scores = np.where(columns == nearest[-1][:, None], np.inf, scores)
            nearest.append(scores.argmin(axis=1))
            lowest.append(scores.min(axis=1))
        indices.append(np.stack(nearest, axis=1))
        values.append(np.stack(lowest, axis=1))
    return download_array(np.concatenate(indices)), download_array(np.concatenate(values))


def _iterate_scores(points: Array, centers: Floats) -> Iterator[tuple[slice, Array]]:
    """Yield chunks of rows, with ‖c‖²/2 − x·c for each of their points x and each centre c."""
    offsets = move_like((centers**2).sum(axis=1) / 2, points)
    negated = move_like(-centers.T, points)
    step = max(get_max_cells(points) // len(centers), _MIN_CHUNK_ROWS)
    for first in range(0, len(points), step):
        rows = slice(first, first + step)
        scores = points[rows] @ negated
        scores += offsets
        yield rows, scores
