"""A table's rows as numbers."""

from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from gpu_krls.engines.arrays import take_rows
from gpu_krls.engines.interface import Array, Floats
from gpu_krls.training.arrays import on_host


@dataclass(frozen=True)
class Dataset:
    X: Array  # (rows, features). A fit's may lie on a GPU.
    Y: Floats  # (rows, outputs)
    weights: Floats  # (rows,)
    categories: tuple[int, ...] = ()  # the columns that hold levels' codes, until X is encoded

    @classmethod
    def join(cls, parts: list[Self]) -> Self:
        if len(parts) == 1:
            return parts[0]
        X = np.concatenate([part.X for part in parts])
        Y = np.concatenate([part.Y for part in parts])
        return cls(X, Y, np.concatenate([part.weights for part in parts]), parts[0].categories)

    def __len__(self) -> int:
        return len(self.X)

    def take(self, rows: Any) -> Self:
        X = take_rows(self.X, rows)
        return type(self)(X, self.Y[rows], self.weights[rows], self.categories)

    def to_host(self) -> Self:
        return self if isinstance(self.X, np.ndarray) else replace(self, X=on_host(self.X))

    def of_outputs(self, outputs: Any) -> Self:
        """A row that has none of these targets gets the weight 0."""
        Y = self.Y[:, outputs]
        is_empty: Any = np.isnan(Y).all(axis=1)
        if not is_empty.any():
            return replace(self, Y=Y)
        return replace(self, Y=np.where(is_empty[:, None], 0, Y), weights=self.weights * ~is_empty)

    def labelled_rows(self) -> Floats:
        """The inputs and the targets, side by side. A gap is infinite, so that it equals a gap."""
        rows = np.concatenate([self.X, self.Y], axis=1)
        rows[np.isnan(rows)] = np.inf
        return rows

    def without(self, is_outlier: NDArray[np.bool_]) -> Self:
        """With NaN in these cells of the labelled rows."""
        X, Y = np.hsplit(np.where(is_outlier, np.nan, self.labelled_rows()), [self.X.shape[1]])
        return type(self)(X, Y, self.weights)

    def followed_by(self, other: Self) -> Self:
        return self.join([self, other])
