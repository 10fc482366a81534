"""The dense linear algebra that the direct solver needs from a device."""

from abc import ABC, abstractmethod
from typing import Any

from numpy.typing import NDArray

from gpu_krls.engines.interface import Array


class Algebra(ABC):
    """Matrices are float64 arrays of shape (batch, rows, columns) on the device.

    A symmetric matrix is read from the one triangle in which the device accumulates G.
    """

    xp: Any  # the array module: NumPy or CuPy

    @abstractmethod
    def upload(self, array: NDArray) -> Array: ...

    @abstractmethod
    def download(self, array: Array) -> NDArray: ...

    @abstractmethod
    def multiply(self, left: Array, right: Array) -> Array:
        """Return left @ right."""

    @abstractmethod
    def multiply_by_transpose(self, matrices: Array) -> Array:
        """Return MMᵀ. Only its lower triangle is valid."""

    @abstractmethod
    def factorize(self, matrices: Array) -> Array:
        """Return the lower Cholesky factors. It may overwrite `matrices`.

        The factor of a matrix that is not positive definite has a diagonal element that is not
        positive.
        """

    @abstractmethod
    def solve_triangular(self, factors: Array, right: Array, transposed: bool = False) -> Array:
        """Return L⁻¹ right, or L⁻ᵀ right, for the lower triangular `factors` L."""

    @abstractmethod
    def invert_triangular(self, factors: Array) -> Array:
        """Return L⁻¹, for the lower triangular `factors` L. It may overwrite `factors`."""

    @abstractmethod
    def decompose_symmetric(self, matrices: Array) -> tuple[Array, Array]:
        """Return the ascending eigenvalues and the eigenvectors."""
