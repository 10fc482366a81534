"""From an engine's standard deviations to a KRLS's, and to its intervals."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from statistics import NormalDist

import numpy as np
import scipy

from gpu_krls.engines.arrays import has_nan, move_like, take_rows
from gpu_krls.engines.base import Engine
from gpu_krls.engines.interface import Array, Floats, Integers
from gpu_krls.engines.leverage import compute_left_out_errors
from gpu_krls.models.tables.error_profiles import (
    PROFILE_LENGTH,
    compute_quantiles,
    compute_std_factors,
    fit_profiles,
)
from gpu_krls.models.tables.model_rows import predict_by_model
from gpu_krls.preprocessing.dataset import Dataset
from gpu_krls.preprocessing.encoding import Encoding
from gpu_krls.preprocessing.ordering import mix_rows
from gpu_krls.preprocessing.segments import Columns, Segments
from gpu_krls.training.arrays import on_host
from gpu_krls.training.scaling import GOLDEN

_PROFILE_ROWS = 2000
_JITTER = 0.4  # of the mean absolute error
_ABLATION_ROWS = 256
_NO_LEVEL = -1.0  # No level has this code.


@dataclass(frozen=True)
class Uncertainty:
    """A view of the models of one engine."""

    engine: Engine
    encoding: Encoding
    encoding_index: Integers  # by model
    categories: tuple[int, ...]
    # Returns some of the rows that these models have learned, with a segment for each.
    get_rows: Callable[[Integers], tuple[Dataset, Segments]]

    def fit_profiles(self, models: Integers) -> Floats:
        """Return (models, outputs, PROFILE_LENGTH). The models must be in ascending order."""
        data, rows = self.get_rows(models)
        rows = rows.truncate(rows.counts * (self.engine.specs.penalty[models] > 0))
        if not len(rows.rows):
            return np.zeros((len(models), self.engine.specs.n_outputs, PROFILE_LENGTH))
        X, Y = map(Columns.from_table, (data.X, data.Y))
        rows, weights, _ = mix_rows(X, Y, rows, data.weights, self.categories)
        weights = weights[rows.ranks < _PROFILE_ROWS]
        rows = rows.truncate(_PROFILE_ROWS)
        owners = models[rows.owners]
        inputs = self.encode(take_rows(data.X, rows.rows), owners)
        y_true = data.Y[rows.rows]
        y_pred, scores = compute_left_out_errors(self.engine, inputs, y_true, weights, owners)
        y_pred = _add_jitter(y_pred, y_true, rows)
        # A level's mean holds the row's own target, so such errors are too small.
        max_levels = self.encoding.inputs_by_segment.reduce(np.maximum, self.encoding.n_levels)
        return fit_profiles(y_pred, scores, rows, max_levels[self.encoding_index[models]] > 1)

    def compute_spreads(
        self, X: Array, models: Integers, mean: Array, std: Array, profiles: Floats
    ) -> tuple[Array, Array | None]:
        """Return the std that follows the profiles, and any for what the models have not seen."""
        if profiles.size:
            std = std * compute_std_factors(_select_profiles(profiles, models), mean)
        has_zero_std = bool(on_host((std == 0).any()))
        if not (has_zero_std or self.categories or has_nan(X)):
            return std, None
        X = on_host(X)
        unseen_std = self._compute_unseen_std(X, models)
        if has_zero_std:
            unseen_std += (on_host(std) == 0) * self._compute_prior_std(X, models)
        return std, move_like(unseen_std, std)

    def encode(self, X: Array, models: Integers) -> Array:
        inputs = self.encoding.encode(X, self.encoding_index[models])
        padding = self.engine.specs.n_columns - inputs.shape[1]
        return np.pad(inputs, [(0, 0), (0, padding)]) if padding else inputs

    def _compute_unseen_std(self, X: Floats, models: Integers) -> Floats:
        """A new level, or a feature's first missing value, costs what hiding it costs the model."""
        result = np.zeros((len(X), self.engine.specs.n_outputs))
        is_unseen = self.encoding.find_unseen(X, self.encoding_index[models], self.categories)
        if not is_unseen.any():
            return result
        affected = np.unique(models[is_unseen.any(axis=1)])
        data, rows = self.get_rows(affected)
        rows = rows.select(rows.ranks % -(-rows.counts // _ABLATION_ROWS)[rows.owners] == 0)
        if not len(rows.rows):
            return result
        sample = on_host(take_rows(data.X, rows.rows))
        owners = affected[rows.owners]
        y_pred = predict_by_model(self.engine, self.encode(sample, owners), owners)
        for feature in np.flatnonzero(is_unseen.any(axis=0)).tolist():
            hidden = sample.copy()
            hidden[:, feature] = _NO_LEVEL if feature in self.categories else np.nan
            changes = predict_by_model(self.engine, self.encode(hidden, owners), owners) - y_pred
            stds = rows.reduce(np.hypot, np.abs(changes)) / np.sqrt(rows.counts.clip(1))[:, None]
            if feature in self.categories:  # A few levels tell little of a further one.
                counts = self.encoding.count_levels(feature)[self.encoding_index[affected], None]
                stds *= (counts + 1) / (counts - 1).clip(1)
            index = np.flatnonzero(is_unseen[:, feature])
            result[index] = np.hypot(result[index], stds[np.searchsorted(affected, models[index])])
        return result

    def _compute_prior_std(self, X: Floats, models: Integers) -> Floats:
        """Equal targets give no scale, so the function's std far from them is their size, or 1."""
        present, index = np.unique(models, return_inverse=True)
        engine = self.engine.copy(present)
        pairs = zip(engine.export_all(), engine.specs.penalty, strict=True)
        engine.restore(
            [
                replace(state, energy=np.full_like(state.energy, penalty * state.samples_seen))
                for state, penalty in pairs
            ]
        )
        sizes = np.abs(engine.specs.offset[index])
        std = predict_by_model(engine, self.encode(X, models), index, noise=False)
        return np.nan_to_num(std) * np.where(sizes > 0, sizes, 1)


def _add_jitter(y_pred: Floats, y_true: Floats, rows: Segments) -> Floats:
    """Among rows that a model cannot tell apart, a left-out prediction falls as the row's own
    target rises. Jitter that is far larger than that effect hides it from the profile.
    """
    sizes = rows.reduce(np.add, np.nan_to_num(np.abs(y_true - y_pred)))
    sizes /= rows.counts.clip(1)[:, None]
    normals = scipy.special.ndtri((rows.ranks + 1) * GOLDEN % 1)
    return y_pred + _JITTER * sizes[rows.owners] * normals[:, None]


def combine_spreads(std: Array, unseen_std: Array | None) -> Array:
    return std if unseen_std is None else np.hypot(std, unseen_std)


def compute_bounds(
    mean: Array,
    spreads: tuple[Array, Array | None],
    profiles: Floats,
    models: Integers,
    level: float,
) -> list[Array]:
    """Return the lower and the upper bounds. `spreads` are from `Uncertainty.compute_spreads`."""
    std, unseen_std = spreads
    profiles = _select_profiles(profiles, models)
    bounds = []
    for normal_quantile in NormalDist().inv_cdf((1 + level) / 2) * np.array([-1, 1]):
        side = std * normal_quantile
        if profiles.size:
            side = std * compute_quantiles(profiles, mean, normal_quantile)
        if unseen_std is not None:
            # A skewed side may lie across the mean, and is then only moved outwards.
            outward = np.maximum(side * np.sign(normal_quantile), 0.0)
            growth = np.hypot(outward, unseen_std * normal_quantile) - outward
            side = side + growth * np.sign(normal_quantile)
        bounds.append(mean + side)
    return bounds


def _select_profiles(profiles: Floats, models: Integers) -> Floats:
    """A lone model's profile is broadcast."""
    return profiles[models] if len(profiles) > 1 else profiles
