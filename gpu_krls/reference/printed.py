"""Algorithm 1 of Lee, Nikolopoulos and Vandierendonck (2020) as printed, on level 2 BLAS.

It is the baseline for speed and accuracy, so it has no guards and can diverge. One erratum is
mended: the top right block of the new K⁻¹ is −a, where the paper prints a.
"""

import numpy as np
import scipy
from numpy.typing import NDArray

from gpu_krls.reference.base import Kernel, Reference, bordered

_TYPES = {"double": ("f8", "f8"), "mixed": ("f8", "f4"), "single": ("f4", "f4")}


class PrintedKRLS(Reference):
    """With the Gaussian kernel. `residuals` lists γ for every sample after the first."""

    def __init__(self, width: float, threshold: float, precision: str = "mixed") -> None:
        self.real, self.gain = map(np.dtype, _TYPES[precision])
        self.kernel, self.threshold = Kernel(self.real.type(width)), threshold
        self.residuals: list[float] = []

    @property
    def state_bytes(self) -> int:
        return self.dictionary.nbytes + self.K_inverse.nbytes + self.P.nbytes + self.alpha.nbytes

    def start(self, n_outputs: int) -> None:
        self.K_inverse, self.P = np.ones((1, 1), self.real), np.ones((1, 1), self.gain)
        self.alpha = np.zeros((1, n_outputs), self.real)

    @np.errstate(all="ignore")
    def learn(self, x: NDArray, y: NDArray) -> NDArray:
        x, y = x.astype(self.real), y.astype(self.real)
        if not self.dictionary_size:
            self.dictionary, self.alpha = x[None], y[None]
            return np.zeros_like(y)

        k = self.kernel(self.dictionary, x)  # (5)
        prediction = k @ self.alpha  # (7)
        a = self.K_inverse @ k  # (6)
        gamma = 1 - a @ k  # (4)
        e = y - prediction  # (8)
        self.residuals.append(float(gamma))
        if gamma > self.threshold:
            self.dictionary = np.vstack([self.dictionary, x])
            self.K_inverse = bordered(gamma * self.K_inverse + np.outer(a, a), -a, -a, 1) / gamma
            self.P = bordered(self.P, 0, 0, 1)
            self.alpha = np.vstack([self.alpha - np.outer(a, e / gamma), e / gamma])
        else:
            narrow_a = a.astype(self.gain)
            p = self.P @ narrow_a  # (9)
            q = p / (1 + narrow_a @ p)  # (10)
            rank_one = scipy.linalg.blas.sger if self.gain == np.float32 else scipy.linalg.blas.dger
            self.P = rank_one(-1, q, p, a=self.P, overwrite_a=True)  # (11)
            self.alpha += np.outer(self.K_inverse @ q.astype(self.real), e)  # (12)
        return prediction

    def weights(self) -> NDArray:
        return self.alpha
