"""Two filters whose dictionaries grow by simpler rules than KRLS's."""

import numpy as np
from numpy.typing import NDArray

from gpu_krls.reference.base import Kernel, Reference, bordered


class NormalisedLMS(Reference):
    """KNLMS with the coherence criterion: Richard, Bermudez and Honeine (2009)."""

    def __init__(
        self, kernel: Kernel, step: float, coherence: float, ridge: float, max_dictionary: int
    ) -> None:
        self.kernel, self.step, self.coherence = kernel, step, coherence
        self.ridge, self.max_dictionary = ridge, max_dictionary

    def start(self, n_outputs: int) -> None:
        self.alpha, self.norms = np.empty((0, n_outputs)), np.empty(0)

    def learn(self, x: NDArray, y: NDArray) -> NDArray:
        k, norm = self.kernel(self.dictionary, x), np.sqrt(self.kernel(x, x))
        prediction = k @ self.alpha
        is_new = norm > 0 and (np.abs(k) <= self.coherence * norm * self.norms).all()
        if is_new and self.dictionary_size < self.max_dictionary:
            self.dictionary, self.norms = np.vstack([self.dictionary, x]), np.r_[self.norms, norm]
            self.alpha, k = np.vstack([self.alpha, 0 * y]), np.r_[k, norm**2]
        self.alpha = self.alpha + self.step * np.outer(k, y - prediction) / (self.ridge + k @ k)
        return prediction

    def weights(self) -> NDArray:
        return self.alpha


class Quantized(Reference):
    """Quantized KRLS: Chen, Zhao, Zhu and Príncipe (2013), by its closed form at every step.

    A full dictionary counts a sample as its nearest entry, however far that is.
    """

    def __init__(
        self, kernel: Kernel, radius: float, penalty: float, max_dictionary: int, scale: NDArray
    ) -> None:
        self.kernel, self.radius, self.penalty = kernel, radius, penalty
        self.max_dictionary, self.scale = max_dictionary, scale

    def start(self, n_outputs: int) -> None:
        self.K, self.counts, self.sums = np.empty((0, 0)), np.empty(0), np.empty((0, n_outputs))

    def learn(self, x: NDArray, y: NDArray) -> NDArray:
        k = self.kernel(self.dictionary, x)
        prediction = k @ self.weights()
        distances = np.linalg.norm((self.dictionary - x) * self.scale, axis=1)
        if (distances > self.radius).all() and self.dictionary_size < self.max_dictionary:
            self.dictionary = np.vstack([self.dictionary, x])
            self.K = bordered(self.K, k, k, self.kernel(x, x))
            self.counts, self.sums = np.r_[self.counts, 1], np.vstack([self.sums, y])
        else:
            self.counts[distances.argmin()] += 1
            self.sums[distances.argmin()] += y
        return prediction

    def weights(self) -> NDArray:
        system = self.counts[:, None] * self.K + self.penalty * np.eye(len(self.K))
        return np.linalg.solve(system, self.sums)
