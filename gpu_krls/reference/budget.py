"""The methods with a budget. Each step factorises K afresh, so no error can build up.

- Sliding window: Van Vaerenbergh, Vía and Santamaría (2006).
- Fixed budget: Van Vaerenbergh, Santamaría, Liu and Príncipe (2010), without its label update.
- Tracker (KRLS-T): Van Vaerenbergh, Lázaro-Gredilla and Santamaría (2012).
- Extended (EX-KRLS): the tracking model of Liu, Park, Wang and Príncipe (2009), with a budget.
"""

import numpy as np
import scipy
from numpy.typing import ArrayLike, NDArray

from gpu_krls.engines.interface import TRACKER_ERRORS
from gpu_krls.reference.base import Kernel, Reference, bordered

JITTER = 1e-6


def _without(matrix: NDArray, entry: int) -> NDArray:
    return np.delete(np.delete(matrix, entry, axis=0), entry, axis=1)


class SlidingWindow(Reference):
    """Kernel ridge regression on the last `budget` samples."""

    def __init__(self, kernel: Kernel, ridge: float, budget: int) -> None:
        self.kernel, self.ridge, self.budget = kernel, ridge, budget

    def start(self, n_outputs: int) -> None:
        self.K, self.targets = np.empty((0, 0)), np.empty((0, n_outputs))  # K includes the ridge

    def learn(self, x: NDArray, y: NDArray) -> NDArray:
        k = self.kernel(self.dictionary, x)
        prediction = k @ self.weights()
        self.absorb(x, y, k)
        self.dictionary = np.vstack([self.dictionary, x])
        self.K = bordered(self.K, k, k, self.kernel(x, x) + self.ridge)
        if self.dictionary_size > self.budget:
            self.remove(self.least_useful())
        return prediction

    def solve(self, right: NDArray) -> NDArray:
        return (
            scipy.linalg.cho_solve(scipy.linalg.cho_factor(self.K), right) if len(self.K) else right
        )

    def weights(self) -> NDArray:
        return self.solve(self.targets)

    def absorb(self, x: NDArray, y: NDArray, k: NDArray) -> None:
        self.targets = np.vstack([self.targets, y])

    def least_useful(self) -> int:
        return 0

    def remove(self, entry: int) -> None:
        self.dictionary = np.delete(self.dictionary, entry, axis=0)
        self.targets = np.delete(self.targets, entry, axis=0)
        self.K = _without(self.K, entry)


class FixedBudget(SlidingWindow):
    """Drops the sample that the others predict best."""

    def least_useful(self) -> int:
        inverse = self.solve(np.eye(len(self.K)))
        return int(np.argmin(np.linalg.norm(self.weights(), axis=1) / np.diag(inverse)))


class Tracker(FixedBudget):
    """A Gaussian process with mean μ (in `targets`) and covariance Σ at the dictionary."""

    def __init__(self, kernel: Kernel, noise: float, budget: int, forgetting: float) -> None:
        super().__init__(kernel, JITTER, budget)
        self.noise, self.forgetting = noise, forgetting

    def start(self, n_outputs: int) -> None:
        super().start(n_outputs)
        self.Sigma, self.energy, self.weight = np.empty((0, 0)), np.zeros(n_outputs), 0.0
        self.n_errors = 0

    def posterior(self, x: NDArray, k: NDArray) -> tuple[NDArray, NDArray, float]:
        """The mean of f(x), its covariance with the dictionary, and its variance."""
        q = self.solve(k)
        h = self.Sigma @ q
        return q @ self.targets, h, float(self.kernel(x, x) + JITTER - k @ q + q @ h)

    def forget(self) -> None:
        self.Sigma = self.forgetting * self.Sigma + (1 - self.forgetting) * self.K
        self.targets = np.sqrt(self.forgetting) * self.targets

    def absorb(self, x: NDArray, y: NDArray, k: NDArray) -> None:
        self.forget()
        mean, h, latent = self.posterior(x, k)
        p, variance = np.append(h, latent), latent + self.noise
        self.targets = np.vstack([self.targets, mean]) + np.outer(p, y - mean) / variance
        self.Sigma = bordered(self.Sigma, h, h, latent) - np.outer(p, p) / variance
        weight = self.forgetting if len(k) else 1
        self.n_errors += 1
        if self.n_errors > TRACKER_ERRORS:
            self.energy *= 1 - weight / self.weight
        else:
            self.weight += weight
        self.energy += weight * (y - mean) ** 2 / variance

    def remove(self, entry: int) -> None:
        super().remove(entry)
        self.Sigma = _without(self.Sigma, entry)

    def predict_std(self, X: ArrayLike) -> NDArray:
        """(rows, outputs)"""
        latent = [self.posterior(x, self.kernel(self.dictionary, x))[2] for x in np.asarray(X)]
        return np.sqrt(np.outer(np.add(latent, self.noise), self.energy / self.weight))


class Extended(Tracker):
    """f becomes `transition` · f plus a drift. Variances are in units of f's prior, which grows."""

    def __init__(
        self,
        kernel: Kernel,
        ridge: float,
        budget: int,
        forgetting: float,
        transition: float,
        drift: float,
    ) -> None:
        super().__init__(kernel, 0, budget, forgetting)
        self.transition, self.drift, self.kept = transition, drift, 1.0
        self.set_noise(ridge * forgetting)

    def set_noise(self, whole: float) -> None:
        self.whole_noise, self.noise = whole, max(whole - JITTER, 0)

    def forget(self) -> None:
        self.Sigma = self.kept * self.Sigma + (1 - self.kept) * self.K

    def absorb(self, x: NDArray, y: NDArray, k: NDArray) -> None:
        super().absorb(x, y, k)
        self.targets = self.transition * self.targets
        if len(k) < self.budget:
            prior = self.transition**2 + self.drift * self.whole_noise
            self.kept = self.transition**2 / prior
            self.set_noise(self.forgetting * self.whole_noise / prior)
        else:
            self.kept = min(self.kept, self.forgetting)
