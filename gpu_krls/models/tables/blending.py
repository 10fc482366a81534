"""How an id with a few rows leans on the pooled model.

Its prediction is its own mean, plus a fraction of what its own model adds to that mean, plus a
fraction of what the pooled model adds to its level on the id's rows. The latter is first scaled to
fit those rows. The fractions are learned by simulation: other ids are cut down to a few rows, and
the rest of their rows are predicted.
"""

from typing import NamedTuple, Self

import numpy as np
import scipy

from gpu_krls.engines.interface import Floats, Integers
from gpu_krls.preprocessing.segments import Segments

MIN_ROWS_ALONE = 10
_SIMULATED_SIZES = np.array([1, 2, 3, 5, 8])
_SIMULATIONS_PER_SIZE = 64
_TEST_ROWS = 8  # of each simulation
_PRIOR_ROWS = 3
_COVERAGE = 0.9
_NORMAL_QUANTILE = 1.645  # for that coverage


class Deviations(NamedTuple):
    """Of some ids' targets and pooled predictions, from each id's means of those."""

    mean: Floats  # (ids, outputs). So are the others, which are means of products.
    pooled_mean: Floats
    variance: Floats
    pooled_variance: Floats
    covariance: Floats

    @classmethod
    def compute(cls, ids: Segments, Y: Floats, weights: Floats, pooled: Floats) -> Self:
        """The arrays have a row for each of `ids.rows`."""
        fractions = (weights / ids.reduce(np.add, weights)[ids.owners])[:, None]
        mean, pooled_mean = (ids.reduce(np.add, fractions * values) for values in (Y, pooled))
        own = Y - mean[ids.owners]
        other = pooled - pooled_mean[ids.owners]
        products = own * own, other * other, own * other
        return cls(mean, pooled_mean, *(ids.reduce(np.add, fractions * v) for v in products))

    def compute_common_slope(self) -> Floats:
        """Return (outputs,): the median id's slope of its targets on the pooled predictions."""
        slopes = np.ma.masked_invalid(np.ma.divide(self.covariance, self.pooled_variance))
        return np.ma.filled(np.ma.median(slopes, axis=0), 1).clip(0, 1)


class Terms(NamedTuple):
    """Arrays of shape (rows, outputs)."""

    mean: Floats
    own_change: Floats
    pooled_change: Floats
    residual_std: Floats  # of the id's own rows, about the scaled pooled model

    @classmethod
    def compute(
        cls,
        train: Segments,
        train_values: tuple[Floats, Floats, Floats],
        owners: Integers,
        predictions: tuple[Floats, Floats],
        prior_slope: Floats | float = 1,
    ) -> Self:
        """`train_values` are the targets, weights and pooled predictions of the ids' rows.

        `owners` has the segment of `train` for each row of the own and the pooled `predictions`.
        """
        own, pooled = predictions
        moments = Deviations.compute(train, *train_values)
        degrees = np.maximum(train.counts - 1, 1)[:, None]
        # The prior counts as rows in the id's own unit, so an id of another scale overrules it.
        prior_weight = _PRIOR_ROWS * moments.variance / degrees
        denominator = moments.pooled_variance + prior_weight
        slope = np.broadcast_to(prior_slope, denominator.shape).astype(float)
        np.divide(
            moments.covariance + prior_weight * slope, denominator, slope, where=denominator > 0
        )
        slope = slope.clip(0)
        residual = moments.variance - slope * (
            2 * moments.covariance - slope * moments.pooled_variance
        )
        residual_std = np.sqrt(residual.clip(0) * (1 + 2 / degrees))
        low = train.reduce(np.minimum, train_values[0])[owners]
        high = train.reduce(np.maximum, train_values[0])[owners]
        # A model of a few rows can extrapolate without bound.
        own = np.clip(own, low - (high - low) / 2, high + (high - low) / 2)
        mean = moments.mean[owners]
        pooled_change = slope[owners] * (pooled - moments.pooled_mean[owners])
        return cls(mean, own - mean, pooled_change, residual_std[owners])


class Simulations(NamedTuple):
    """Their rows are indices into the rows that the ids' `Segments` name."""

    train: Segments
    test: Segments
    donors: Integers  # each one's id

    @classmethod
    def draw(cls, ids: Segments) -> Self:
        """Half of the ids are donors, so that the others can train a pooled model without them."""
        random = np.random.default_rng(0)
        eligible = random.permutation(np.flatnonzero(ids.counts > 1))
        eligible = eligible[
            np.argsort(-ids.counts[eligible].clip(max=2 * MIN_ROWS_ALONE), kind="stable")
        ]
        eligible = eligible[::2][:_SIMULATIONS_PER_SIZE]
        sizes = np.empty(0, np.int64)
        donors = np.empty(0, np.int64)
        for size in _SIMULATED_SIZES:
            if len(large_enough := eligible[ids.counts[eligible] > size]):
                sizes = np.r_[sizes, np.full(_SIMULATIONS_PER_SIZE, size)]
                donors = np.r_[donors, np.resize(large_enough, _SIMULATIONS_PER_SIZE)]
        rows = ids.take(donors)
        shuffled = rows.with_rows(
            rows.rows[np.lexsort((random.random(len(rows.rows)), rows.owners))]
        )
        test = shuffled.select(shuffled.ranks >= sizes[shuffled.owners]).truncate(_TEST_ROWS)
        return cls(shuffled.truncate(sizes), test, donors)


class Blend(NamedTuple):
    """Arrays with a row for each number of an id's rows, from 0 to MIN_ROWS_ALONE - 1."""

    fractions: Floats  # two columns: of the own change and of the pooled change
    std: Floats  # a column per output, of the errors. NaN if nothing could be simulated

    @classmethod
    def create_empty(cls, output_count: int) -> Self:
        return cls(np.zeros((MIN_ROWS_ALONE, 2)), np.full((MIN_ROWS_ALONE, output_count), np.nan))

    @classmethod
    def fit(cls, simulations: Simulations, terms: Terms, y_true: Floats, units: Floats) -> Self:
        """`units` has the standard deviation of each test row's id, for each output."""
        owners = simulations.test.owners
        row_sizes = simulations.train.counts[owners]
        sizes = np.unique(row_sizes)
        changes = np.stack([terms.own_change, terms.pooled_change], axis=-1)
        residuals = y_true - terms.mean
        results = []
        for size in sizes:
            rows = np.flatnonzero((row_sizes == size) & np.isfinite(changes).all(axis=(1, 2)))
            scaled = changes[rows] / units[rows, :, None], residuals[rows] / units[rows]
            fractions = _fit_fractions(*scaled, owners[rows])
            errors = np.abs(residuals[rows] - changes[rows] @ fractions)
            std = (
                np.quantile(errors, _COVERAGE, axis=0) / _NORMAL_QUANTILE
                if len(rows)
                else np.nan * y_true[0]
            )
            results.append(np.r_[fractions, std])
        columns = [np.interp(np.arange(MIN_ROWS_ALONE), sizes, c) for c in np.transpose(results)]
        return cls(*np.hsplit(np.transpose(columns), [2]))

    def compute_std(self, terms: Terms, row_counts: Integers) -> Floats:
        """An id whose own rows scatter more widely than the simulated ones gets a wider std."""
        std = self.std[row_counts]
        student_factors = 1 + 2 / np.maximum(row_counts - 1, 1)[:, None]
        return np.maximum(std, student_factors * (terms.residual_std - std))

    def predict(self, terms: Terms, row_counts: Integers) -> Floats:
        own, pooled = self.fractions[row_counts, :, None].swapaxes(0, 1)
        return terms.mean + own * terms.own_change + pooled * terms.pooled_change


def _fit_fractions(changes: Floats, residuals: Floats, simulations: Integers) -> Floats:
    """Return fractions from 0 to 1, which are 0 unless they clearly beat the id's mean."""
    if not len(changes):
        return np.zeros(2)
    fit = scipy.optimize.lsq_linear(changes.reshape(-1, 2), residuals.ravel(), (0, 1), "bvls")
    row_gains = (residuals**2 - (residuals - changes @ fit.x) ** 2).sum(axis=1)
    gains = np.bincount(np.unique(simulations, return_inverse=True)[1], row_gains)
    return fit.x * (gains.mean() > 2 * gains.std() / len(gains) ** 0.5)
