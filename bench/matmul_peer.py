"""The block algorithm in plain batched array operations, with every model padded to the largest.

`xp` is CuPy, or NumPy to test it. It has no guards.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np

BLOCK = 64


class MatmulBatch:
    def __init__(
        self, xp: Any, scale: Any, threshold: Sequence[float], ridge: Sequence[float]
    ) -> None:
        """`scale` is (models, inputs): 1 / β, or 0 for an input that a model does not use."""
        self.xp, self.scale = xp, xp.asarray(scale)
        self.threshold, self.ridge = xp.asarray(threshold), xp.asarray(ridge)
        n_models, n_inputs = self.scale.shape
        self.size, self.each = xp.zeros(n_models, int), xp.arange(n_models)
        self.D, self.theta = xp.zeros((n_models, 0, n_inputs)), xp.zeros((n_models, 0))
        self.R, self.P = xp.zeros((n_models, 0, 0)), xp.zeros((n_models, 0, 0), np.float32)

    def update(self, X: Any, y: Any) -> None:
        X, y = self.xp.asarray(X), self.xp.asarray(y)
        for start in range(0, len(X), BLOCK):
            self._learn(X[start : start + BLOCK] * self.scale[:, None], y[start : start + BLOCK])

    def predict(self, X: Any) -> Any:
        alpha = self.R.transpose(0, 2, 1) @ (self.R @ self.theta[..., None])
        K = self._kernel(self.D, self.xp.asarray(X) * self.scale[:, None])
        return (alpha.transpose(0, 2, 1) @ K)[:, 0]

    def _kernel(self, left: Any, right: Any) -> Any:
        inputs = range(left.shape[2])
        return self.xp.exp(
            -0.5 * sum((left[:, :, None, c] - right[:, None, :, c]) ** 2 for c in inputs)
        )

    def _make_room(self) -> None:
        if (more := int(self.size.max()) + BLOCK + 1 - self.R.shape[1]) > 0:
            pad, none, end = self.xp.pad, (0, 0), (0, more + BLOCK)
            self.R, self.P = pad(self.R, (none, end, end)), pad(self.P, (none, end, end))
            self.D, self.theta = pad(self.D, (none, end, none)), pad(self.theta, (none, end))

    def _learn(self, X: Any, y: Any) -> None:
        self._make_room()
        xp = self.xp
        Z = self.R @ self._kernel(self.D, X)
        A = self.R.transpose(0, 2, 1) @ Z
        admitted = self._admit(X, y, Z, A)
        e = (y - (self.theta[:, None] @ A)[:, 0]) * ~admitted
        A = (A * ~admitted[:, None]).astype(np.float32)
        U = self.P @ A
        L = xp.linalg.cholesky(xp.eye(len(y), dtype=np.float32) + A.transpose(0, 2, 1) @ U)
        inverse = xp.linalg.inv(L)
        W = U @ inverse.transpose(0, 2, 1)
        self.P -= W @ W.transpose(0, 2, 1)
        self.theta += (W @ (inverse @ e[..., None]))[..., 0]

    def _admit(self, X: Any, y: Any, Z: Any, A: Any) -> Any:
        """In each round, every model that has a candidate left admits its first."""
        xp, steps = self.xp, self.xp.arange(len(y))
        gamma, admitted = 1 - (Z * Z).sum(axis=1), xp.zeros(X.shape[:2], bool)
        while len(
            models := xp.flatnonzero(
                (candidates := (gamma > self.threshold[:, None]) & ~admitted).any(axis=1)
            )
        ):
            t, m = candidates[models].argmax(axis=1), self.size[models]
            s = xp.sqrt(gamma[models, t] + self.ridge[models])[:, None]
            k = self._kernel(X[models, t][:, None], X[models])[:, 0]
            r = (k - (Z[models, :, t][:, None] @ Z[models])[:, 0]) / s * (steps > t[:, None])
            row = -A[models, :, t] / s
            row[self.each[: len(models)], m] = 1 / s[:, 0]
            self.R[models, m], Z[models, m], self.P[models, m, m] = row, r, 1
            self.D[models, m], self.theta[models, m] = X[models, t], y[t]
            A[models] += row[:, :, None] * r[:, None]
            gamma[models] -= r * r
            admitted[models, t] = True
            self.size[models] += 1
        return admitted
