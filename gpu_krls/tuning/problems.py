"""The models whose settings are to be learned: each is a segment with some settings left open."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Self

import numpy as np
from numpy.typing import NDArray

from gpu_krls.engines.interface import Floats, Integers, ModelSpecs
from gpu_krls.preprocessing.calibration import Calibrations
from gpu_krls.preprocessing.segments import Segments
from gpu_krls.training.settings import Settings, is_classifier, scaled_specs

_MIN_WEIGHT_FRACTION = 1 / 30  # of the heavy rows'. The evidence takes all rows to weigh alike.


@dataclass(frozen=True)
class TuningProblems:
    calibrations: Calibrations
    segments: Integers  # The arrays have a value per problem.
    settings: Sequence[Settings]
    settings_index: Integers
    pools: Integers  # Problems in one pool are the ids of one model. -1 for none
    shares_start: NDArray[np.bool_]  # whether it starts from what its pool has learned together
    starts: Mapping[int, Settings] = field(default_factory=dict)  # by pool
    is_brief: bool = False  # whether they get the short budget of many ids, however few they are
    target_limits: Floats | None = None  # (problems, 2, outputs), to which the evidence clips them
    # By segment: the ranks of extreme training rows whose errors are most of its variance.
    dominant_ranks: Mapping[int, Integers] = field(default_factory=dict)

    @classmethod
    def create(
        cls,
        calibrations: Calibrations,
        settings: Sequence[Settings],
        settings_index: Integers | None = None,
        segments: Integers | None = None,
    ) -> Self:
        """By default each segment is one problem, and has the first of `settings`."""
        segments = np.arange(len(calibrations.rows)) if segments is None else segments
        index = np.zeros_like(segments) if settings_index is None else settings_index
        count = len(segments)
        return cls(
            calibrations, segments, settings, index, np.full(count, -1), np.zeros(count, bool)
        )

    def __len__(self) -> int:
        return len(self.segments)

    def take(self, indices: Integers) -> Self:
        return replace(
            self,
            segments=self.segments[indices],
            settings_index=self.settings_index[indices],
            pools=self.pools[indices],
            shares_start=self.shares_start[indices],
            target_limits=None if self.target_limits is None else self.target_limits[indices],
        )

    def drop_unused_settings(self) -> Self:
        used, index = np.unique(self.settings_index, return_inverse=True)
        return replace(
            self, settings=[self.settings[i] for i in used.tolist()], settings_index=index
        )

    def get_settings(self, index: int) -> Settings:
        return self.settings[self.settings_index[index]]

    def gather_setting(self, name: str) -> NDArray:
        problems = self.drop_unused_settings()  # An unused "auto" would turn the values into text.
        return np.array([settings[name] for settings in problems.settings])[problems.settings_index]

    def is_open(self, name: str) -> NDArray[np.bool_]:
        return np.array([name in one["open"] for one in self.settings])[self.settings_index]

    @property
    def is_classifier(self) -> bool:
        """Whether the targets are one-hot. Then all the problems' are."""
        return is_classifier(self.settings[0])

    @property
    def is_clipped(self) -> NDArray[np.bool_]:
        if self.target_limits is None:
            return np.zeros(len(self), bool)
        return np.any(np.isfinite(self.target_limits), axis=(1, 2))

    @property
    def row_counts(self) -> Integers:
        return self.calibrations.rows.counts[self.segments]

    @cached_property
    def is_heavy_row(self) -> NDArray[np.bool_]:
        """By position in `calibrations.rows`: whether a row weighs enough to be tuned on."""
        rows = self.calibrations.rows
        weights = self.calibrations.draw_weights
        if weights.min() >= _MIN_WEIGHT_FRACTION * weights.max():
            return np.ones(len(weights), bool)
        ordered = weights[np.lexsort((weights, rows.owners))]
        heavy_weights = ordered[rows.starts + (0.9 * (rows.counts - 1)).astype(np.int64)]
        return weights >= _MIN_WEIGHT_FRACTION * heavy_weights[rows.owners]

    @cached_property
    def heavy_rows(self) -> Segments:
        """By segment."""
        return self.calibrations.rows.select(self.is_heavy_row)

    @cached_property
    def unit_weights(self) -> Floats:
        """The weight of a row that is tuned on. A penalty is the noise in this unit."""
        totals = self.heavy_rows.reduce(
            np.add, 1 / self.calibrations.draw_weights[self.is_heavy_row]
        )
        return (self.heavy_rows.counts / totals)[self.segments]


def create_specs(
    calibrations: Calibrations,
    segments: Integers,
    settings: Sequence[Settings],
    settings_index: Integers,
) -> ModelSpecs:
    """Return a model for each of `segments`. Its settings must have nothing left to tune."""
    used, index = np.unique(settings_index, return_inverse=True)
    used_settings = [settings[one] for one in used.tolist()]
    squashes = np.array([bool(one["squash"]) for one in used_settings])[index]
    scaling = calibrations.get_scaling(segments, squashes)
    return scaled_specs(used_settings, index, scaling, calibrations.encoding.input_counts[segments])


def round_setting(value: float) -> float:
    """So that a setting is easy to type."""
    return float(f"{value:.3g}")
