"""Tell equal rows that were observed independently from copies of one observation."""

import numpy as np
import pandas as pd

from gpu_krls.engines.interface import Floats, Integers
from gpu_krls.preprocessing.segments import Columns, Segments
from gpu_krls.training.arrays import on_host

_MAX_FREQUENCY = 2**31  # Larger weights are not taken as counts of rows.
_MIN_EXPECTED_MATCHES = 0.1  # of a row, if the features were independent


def count_copies(segments: Segments, weights: Floats, merged_counts: Integers) -> Integers:
    """Return how many rows each merged row stands for. Integer weights count as repeated rows."""
    is_integer = (weights == np.rint(weights)) & (weights <= _MAX_FREQUENCY)
    has_frequencies = segments.reduce(np.logical_and, is_integer)[segments.owners]
    return np.where(has_frequencies, weights, merged_counts).astype(np.int64)


def count_draws(X: Columns, segments: Segments, copy_counts: Integers) -> tuple[Integers, Integers]:
    """Return how many independent observations of a label each merged row stands for.

    Copies count as one, so that a left-out row's label cannot leak. They count singly where the
    features take so few values that rows are equal by chance, or also come with another label.

    Also returns an order that puts rows with the same features together. A sample that had only one
    of their labels would look free of noise.
    """
    if (copy_counts == 1).all():
        return copy_counts, np.arange(len(copy_counts))
    owners = segments.owners
    totals = segments.reduce(np.add, copy_counts)
    expected_matches = totals.astype(float)
    kinds = owners  # Rows of one kind have the same features.
    for feature in range(len(X)):
        values = on_host(X.gather(segments.rows, slice(feature, feature + 1))[0])
        codes = pd.factorize(values, use_na_sentinel=False)[0]
        kinds = pd.factorize(kinds * len(codes) + codes)[0]
        levels = pd.factorize(owners * len(codes) + codes)[0]
        level_sizes = np.bincount(levels, copy_counts)[levels]
        expected_matches *= segments.reduce(np.add, copy_counts * level_sizes) / totals**2
        if kinds.max() + 1 == len(kinds) and expected_matches.max() < _MIN_EXPECTED_MATCHES:
            break
    is_discrete = (expected_matches >= _MIN_EXPECTED_MATCHES)[owners]
    draw_counts = np.where(is_discrete | (np.bincount(kinds)[kinds] > 1), copy_counts, 1)
    return draw_counts, np.argsort(kinds, kind="stable")
