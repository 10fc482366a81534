"""Kernel Recursive Least Squares (Engel, Mannor and Meir, 2004), one sample at a time.

Equation numbers are those of Lee, Nikolopoulos and Vandierendonck (2020). There are three
departures from their Algorithm 1, none of which changes the model when the ridge is 0:

- K + εI is held as its Cholesky factor L, because an explicit inverse can diverge in float64.
- The weights are held as θ = (K + εI)α, which removes the product with K⁻¹ from (12).
- A full dictionary admits nothing more.

A penalty λ adds λ‖L⁻¹θ‖² to the squared errors. Each new entry adds one term to that norm, which is
learned as a sample of target 0.
"""

import numpy as np
import scipy
from numpy.typing import NDArray

from gpu_krls.reference.base import Kernel, Reference, bordered


class ReferenceKRLS(Reference):
    def __init__(
        self,
        kernel: Kernel,
        threshold: float,
        ridge: float = 0.0,
        max_dictionary: int = 2000,
        penalty: float = 0.0,
    ) -> None:
        self.kernel, self.threshold = kernel, threshold
        self.ridge, self.max_dictionary, self.penalty = ridge, max_dictionary, penalty

    def start(self, n_outputs: int) -> None:
        self.L, self.P, self.theta = np.empty((0, 0)), np.empty((0, 0)), np.empty((0, n_outputs))

    def learn(self, x: NDArray, y: NDArray, weight: float = 1.0) -> NDArray:
        m = self.dictionary_size
        k = self.kernel(self.dictionary, x)  # (5)
        z = scipy.linalg.blas.dtrsv(self.L, k, lower=True) if m else k
        a = scipy.linalg.blas.dtrsv(self.L, z, lower=True, trans=True) if m else k  # (6)
        gamma = self.kernel(x, x) - z @ z  # (4)
        prediction = a @ self.theta  # (7)

        if weight and gamma > self.threshold and m < self.max_dictionary:
            self.dictionary = np.vstack([self.dictionary, x])
            self.L = bordered(self.L, z, 0, np.sqrt(gamma + self.ridge))
            self.P = bordered(self.P, 0, 0, 1 / weight)
            self.theta = np.vstack([self.theta, y])
            if self.penalty:
                row = np.r_[-a, 1] / self.L[-1, -1]  # the last of L⁻¹
                self._regress(row, -row @ self.theta, self.penalty)
        elif weight and m:
            self._regress(a, y - prediction, weight)
        return prediction

    def _regress(self, a: NDArray, error: NDArray, weight: float) -> None:
        p = self.P @ a  # (9)
        q = p / (1 / weight + a @ p)  # (10)
        self.P = scipy.linalg.blas.dger(-1, q, p, a=self.P, overwrite_a=True)  # (11): P − q pᵀ
        self.theta += np.outer(q, error)  # (8) and (12)

    def weights(self) -> NDArray:
        return (
            scipy.linalg.cho_solve((self.L, True), self.theta)
            if self.dictionary_size
            else self.theta
        )
