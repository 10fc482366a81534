"""From a table's features, with their gaps and levels, to the inputs that an engine takes."""

from collections.abc import Sequence
from dataclasses import dataclass, fields
from functools import cached_property
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from gpu_krls.engines.arrays import has_nan, move_like
from gpu_krls.engines.interface import Array, Floats, Integers
from gpu_krls.preprocessing.dataset import Dataset
from gpu_krls.preprocessing.segments import Segments
from gpu_krls.training.jobs import ranges


@dataclass(frozen=True)
class Encoding:
    """For some segments. An input is a feature's number, a mark of its gaps, or its level's value.

    A method's `owners` has each row's segment, or is None if there is only one segment.
    """

    feature: Integers  # These four have a value per input, for one segment after the other.
    fill: Floats  # for a gap, or a level that it does not know
    is_mark: NDArray[np.bool_]
    n_levels: Integers
    levels: Floats  # each input's codes, in order, one input after the other
    values: Floats
    input_counts: Integers  # by segment

    @classmethod
    def from_numbers(
        cls, feature: Integers, fill: Floats, input_counts: Integers, is_mark: bool = False
    ) -> Self:
        no_levels = np.empty(0)
        is_mark_by_input = np.full(len(feature), is_mark)
        level_counts = np.zeros(len(feature), np.int64)
        return cls(
            feature, fill, is_mark_by_input, level_counts, no_levels, no_levels, input_counts
        )

    @classmethod
    def from_arrays(cls, arrays: Any) -> Self:
        """From what `export_arrays` has added to `arrays`."""
        values = [arrays[f"encoding_{field.name}"] for field in fields(cls)[:-1]]
        return cls(*values, arrays.get("encoding_input_counts", np.array([len(values[0])])))  # type: ignore[call-arg]

    @classmethod
    def join(cls, parts: Sequence[Self]) -> Self:
        names = [field.name for field in fields(cls)]
        return cls(*(np.concatenate([getattr(part, name) for part in parts]) for name in names))

    def export_arrays(self) -> dict[str, NDArray]:
        saved = fields(self)[: None if len(self.input_counts) > 1 else -1]
        return {f"encoding_{field.name}": getattr(self, field.name) for field in saved}

    @cached_property
    def inputs_by_segment(self) -> Segments:
        return Segments(np.arange(len(self.feature)), self.input_counts)

    @cached_property
    def is_plain(self) -> bool:
        """Whether the inputs are the features, where they have no gap."""
        return not (self.is_mark.any() or self.n_levels.any())

    @property
    def feature_count(self) -> int:
        return int(self.feature.max()) + 1

    def take(self, indices: Integers) -> Self:
        return self.take_inputs(self.inputs_by_segment.take(indices))

    def take_inputs(self, inputs: Segments) -> Self:
        """Return the encoding whose segments have these inputs."""
        index = inputs.rows
        levels = ranges((self.n_levels.cumsum() - self.n_levels)[index], self.n_levels[index])
        return type(self)(
            feature=self.feature[index],
            fill=self.fill[index],
            is_mark=self.is_mark[index],
            n_levels=self.n_levels[index],
            levels=self.levels[levels],
            values=self.values[levels],
            input_counts=inputs.counts,
        )

    def pad(self, values: NDArray, padding: Any = 0) -> NDArray:
        """Lay out a value per input as (segments, inputs)."""
        inputs = self.inputs_by_segment
        padded = np.full((len(inputs), inputs.counts.max()), padding, values.dtype)
        padded[inputs.owners, inputs.ranks] = values
        return padded

    def encode(self, X: Array, owners: Integers | None = None) -> Array:
        """Return X itself if it needs no change. A segment ignores the inputs beyond its own."""
        if self.is_plain and not has_nan(X):
            return X
        index: Any = slice(None) if owners is None else move_like(owners, X)
        feature, fill, is_mark, code = (move_like(part, X)[index] for part in self._padded)
        cells = X.take(feature[0], axis=1) if owners is None else np.take_along_axis(X, feature, 1)
        is_missing = np.isnan(cells)
        inputs = np.where(is_mark, is_missing, np.where(is_missing, fill, cells))
        if len(self.levels):
            inputs = np.where(np.isnan(code), inputs, cells == code)
            self._look_up_values(inputs, cells, owners)
        return inputs

    def encode_dataset(self, data: Dataset) -> Dataset:
        inputs = self.encode(data.X)
        return data if inputs is data.X else Dataset(inputs, data.Y, data.weights)

    def is_known(self, feature: int, codes: Floats, owners: Integers | None = None) -> NDArray:
        """Whether each row's segment has an input for its level."""
        is_selected = self.feature.repeat(self.n_levels) == feature
        if owners is None:
            return np.isin(codes, self.levels[is_selected])
        level_owners = self.inputs_by_segment.owners.repeat(self.n_levels)
        keys = self._create_keys(level_owners[is_selected], self.levels[is_selected])
        return np.isin(self._create_keys(owners, codes), keys)

    def count_levels(self, feature: int) -> Integers:
        """Return how many of a feature's levels each segment knows."""
        counts = self.n_levels * (self.feature == feature)
        inputs = self.inputs_by_segment
        return np.maximum(
            inputs.reduce(np.maximum, counts), inputs.reduce(np.add, 1 * (counts == 1))
        )

    def find_unseen(self, X: Floats, owners: Integers, categories: Sequence[int]) -> NDArray:
        """Whether each cell is a feature's first missing value, or a new level, to its segment."""
        is_unseen = np.isnan(X)
        if is_unseen.any():
            is_marked = np.zeros((len(self.input_counts), X.shape[1]), bool)
            is_marked[self.inputs_by_segment.owners[self.is_mark], self.feature[self.is_mark]] = (
                True
            )
            is_unseen &= ~is_marked[owners]
        for feature in categories:
            is_unseen[:, feature] = ~self.is_known(feature, X[:, feature], owners)
        return is_unseen

    def needs_new_inputs(self, X: Floats, owners: Integers) -> NDArray[np.bool_]:
        """Whether each row would call for a further input. A column of level means never does."""
        has_means = np.zeros((len(self.input_counts), X.shape[1]), bool)
        is_mean = self.n_levels > 1
        has_means[self.inputs_by_segment.owners[is_mean], self.feature[is_mean]] = True
        categories = np.unique(self.feature[self.n_levels == 1]).tolist()
        return np.any(self.find_unseen(X, owners, categories) & ~has_means[owners], axis=1)

    @cached_property
    def _padded(self) -> tuple[NDArray, ...]:
        """Each input's feature, fill and mark, and its code if it is 1 for just one level."""
        code = np.full(len(self.feature), np.nan)
        is_one_hot = self.n_levels == 1
        code[is_one_hot] = self.levels[self.n_levels.cumsum()[is_one_hot] - 1]
        return *map(self.pad, (self.feature, self.fill, self.is_mark)), self.pad(code, np.nan)

    @cached_property
    def _distinct_codes(self) -> Floats:
        return np.unique(self.levels)

    @cached_property
    def _level_keys(self) -> Integers:
        """They ascend, since each input's levels do."""
        return self._create_keys(np.arange(len(self.feature)).repeat(self.n_levels), self.levels)

    def _create_keys(self, groups: Integers, codes: Floats) -> Integers:
        """An integer for each pair, which is -1 if no segment knows the code."""
        distinct = self._distinct_codes
        index = np.searchsorted(distinct, codes).clip(max=len(distinct) - 1)
        return np.where(distinct[index] == codes, groups * len(distinct) + index, -1)

    def _look_up_values(self, inputs: Floats, cells: Floats, owners: Integers | None) -> None:
        """Write the inputs that have a value for each of several levels."""
        if self.n_levels.max() < 2:
            return
        by_segment = self.pad(np.where(self.n_levels > 1, np.arange(len(self.feature)), -1), -1)
        owners = np.zeros(len(inputs), np.int64) if owners is None else owners
        for column in np.flatnonzero((by_segment >= 0).any(axis=0)).tolist():
            rows = np.flatnonzero(by_segment[owners, column] >= 0)
            input_indices = by_segment[owners[rows], column]
            keys = self._create_keys(input_indices, cells[rows, column])
            index = np.searchsorted(self._level_keys, keys).clip(max=len(self.levels) - 1)
            is_known = self._level_keys[index] == keys
            inputs[rows, column] = np.where(is_known, self.values[index], self.fill[input_indices])
