"""The kernel functions, and what all references have in common."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

# Of the scaled squared distance.
_RADIAL: dict[str, Callable[[NDArray], NDArray]] = {
    "gaussian": lambda s: np.exp(-s / 2),
    "laplace": lambda s: np.exp(-np.sqrt(s)),
    "matern32": lambda s: (1 + (r := np.sqrt(3 * s))) * np.exp(-r),
    "matern52": lambda s: (1 + (r := np.sqrt(5 * s)) + r**2 / 3) * np.exp(-r),
}
_RADIAL["rbf"] = _RADIAL["gaussian"]


@dataclass(frozen=True)
class Kernel:
    width: Any  # β: one value, or one per input
    name: str = "gaussian"
    degree: int = 3
    linear: float = 0.0  # the weight of a linear kernel that is added

    def __call__(self, points: NDArray, x: NDArray) -> NDArray:
        """κ of each row of `points` with x."""
        values = self._named(points, x)
        return values + self.linear * self._product(points, x) if self.linear else values

    def _product(self, points: NDArray, x: NDArray) -> NDArray:
        return (points / self.width) @ (x / self.width)

    def _named(self, points: NDArray, x: NDArray) -> NDArray:
        if self.name in ("linear", "polynomial"):
            product = self._product(points, x)
            return product if self.name == "linear" else (1 + product) ** self.degree
        scaled = (points - x) / self.width
        if self.name == "manhattan":
            return np.exp(-np.abs(scaled).sum(axis=-1))
        return _RADIAL[self.name](np.einsum("...i,...i", scaled, scaled))


class Reference(ABC):
    """A model whose prediction is kᵀα, with k = κ(D, x). y is (rows,) or (rows, outputs)."""

    kernel: Kernel
    dictionary: NDArray = np.empty((0, 0))

    @property
    def dictionary_size(self) -> int:
        return len(self.dictionary)

    def update(self, X: ArrayLike, y: ArrayLike, *weights: NDArray) -> NDArray:
        """Learn the rows in order, and return each one's prediction from before it was learned.

        The third argument, a weight for each row, is for the models that take one.
        """
        X, y = np.asarray(X, float), np.asarray(y, float)
        Y = y.reshape(len(y), -1)
        if not self.dictionary.shape[1]:
            self.dictionary = np.empty((0, X.shape[1]))
            self.start(Y.shape[1])
        return np.reshape([self.learn(*row) for row in zip(X, Y, *weights, strict=True)], y.shape)

    def predict(self, X: ArrayLike) -> NDArray:
        """(rows,) for one output, or (rows, outputs)."""
        alpha = self.weights()
        predictions = np.array([self.kernel(self.dictionary, x) @ alpha for x in np.asarray(X)])
        return predictions[:, 0] if alpha.shape[1] == 1 else predictions

    @abstractmethod
    def start(self, n_outputs: int) -> None: ...

    @abstractmethod
    def learn(self, x: NDArray, y: NDArray) -> NDArray:
        """Learn one sample, and return its prediction from before."""

    @abstractmethod
    def weights(self) -> NDArray:
        """α, of (m, outputs)."""


def bordered(matrix: NDArray, row: ArrayLike, column: ArrayLike, corner: ArrayLike) -> NDArray:
    """The matrix with one more row and column, in the order that BLAS can update in place."""
    grown = np.empty((len(matrix) + 1,) * 2, matrix.dtype, order="F")
    grown[:-1, :-1], grown[-1, :-1], grown[:-1, -1], grown[-1, -1] = matrix, row, column, corner
    return grown
