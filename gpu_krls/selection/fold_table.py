"""The rows that each model of a table's sweep learns and predicts, whatever its candidate."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, fields, replace
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from gpu_krls.engines.interface import Integers
from gpu_krls.preprocessing.segments import Segments
from gpu_krls.selection.problem import Split

WHOLE_SERIES = -1
"""The `split` of a fold that learns all its series' rows, and tests none."""


@dataclass(frozen=True)
class FoldTable:
    """Each field has a value or a segment per fold. A series' folds follow one another."""

    series: Integers
    split: Integers
    output: Integers  # 0, unless the outputs have models of their own
    part: Integers  # 0, unless cv="loo" divides the rows
    train: Segments
    test: Segments
    test_indices: Segments  # of `test`, among the test rows of its split

    @classmethod
    def from_splits(cls, splits: Mapping[tuple[int, int], Split]) -> Self:
        """`splits` are by series and split."""
        series, split = np.array([*splits]).T
        train, test = map(Segments.from_lists, zip(*splits.values(), strict=True))
        zeros = np.zeros_like(series)
        return cls(series, split, zeros, zeros, train, test, test.with_rows(test.ranks))

    @classmethod
    def from_series(cls, rows: Segments, series: Integers) -> Self:
        zeros = np.zeros_like(series)
        empty = Segments.create_empty(len(series))
        return cls(series, zeros + WHOLE_SERIES, zeros, zeros, rows.take(series), empty, empty)

    def __len__(self) -> int:
        return len(self.series)

    def take(self, indices: Integers) -> Self:
        return type(self)(*(getattr(self, field.name).take(indices) for field in fields(self)))

    def append(self, other: Self) -> Self:
        pairs = [(getattr(self, field.name), getattr(other, field.name)) for field in fields(self)]
        joined: Any = [*map(np.concatenate, pairs[:4]), *map(Segments.join, pairs[4:])]
        return type(self)(*joined)

    def divide_parts(self, part_by_row: Integers) -> Self:
        """Return a fold for each part, which tests that part and trains on the others."""
        count = part_by_row.max() + 1
        folds = self.take(np.arange(len(self)).repeat(count))
        part = np.tile(np.arange(count), len(self))
        is_tested = part_by_row[folds.test.rows] == part[folds.test.owners]
        folds = replace(
            folds,
            part=part,
            train=folds.train.select(part_by_row[folds.train.rows] != part[folds.train.owners]),
            test=folds.test.select(is_tested),
            test_indices=folds.test_indices.select(is_tested),
        )
        return folds.take(np.flatnonzero(folds.test.counts))

    def expand_outputs(self, is_usable_cell: NDArray[np.bool_]) -> Self:
        """Return a fold for each output that it can learn and score, by (rows, outputs)."""
        is_usable = self.test.reduce(np.maximum, is_usable_cell[self.test.rows])
        is_usable |= (self.split == WHOLE_SERIES)[:, None]
        is_usable &= self.train.reduce(np.maximum, is_usable_cell[self.train.rows])
        if is_usable.shape[1] == 1 and is_usable.all():
            return self
        indices, output = np.nonzero(is_usable)
        return replace(self.take(indices), output=output)

    def iterate_waves(
        self, is_selected: NDArray[np.bool_], max_folds: int
    ) -> Iterator[NDArray[np.bool_]]:
        """Divide a mask into masks of about `max_folds`. A series' folds are all in one."""
        waves = np.searchsorted(self.series, self.series) // max(max_folds, 1)
        for wave in np.unique(waves[is_selected]):
            yield is_selected & (waves == wave)
