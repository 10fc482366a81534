"""The rows that a KRLS with ids retains, so that it can fit an id's model again."""

from collections.abc import Sequence
from typing import Any, NamedTuple, Self

import numpy as np

from gpu_krls.engines.arrays import take_rows
from gpu_krls.engines.interface import Array, Floats, Integers
from gpu_krls.training.arrays import on_host


class RowBuffer(NamedTuple):
    """Rows before their encoding. A saved model has each field under its name after "held_"."""

    X: Array
    Y: Floats
    weights: Floats
    model: Integers
    number: Integers  # among all the rows of the stream
    rank: Integers  # among the rows of its id

    @classmethod
    def join(cls, parts: Sequence[Self]) -> Self:
        if len(parts) == 1:
            return parts[0]
        return cls._make(map(np.concatenate, zip(*parts, strict=True)))

    @property
    def row_count(self) -> int:
        return len(self.model)

    def take(self, rows: Any) -> Self:
        return type(self)._make([take_rows(values, rows) for values in self])

    def to_host(self) -> Self:
        return self._replace(X=on_host(self.X))
