"""Jobs for short-lived models, each of which has rows of its own."""

from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from gpu_krls.engines.interface import Floats, Integers, ModelSpecs
from gpu_krls.training.jobs import Data, Jobs
from gpu_krls.training.settings import specs_of


class Examples(NamedTuple):
    """Sorted by model."""

    X: Floats
    Y: Floats
    weights: Floats
    edges: Integers  # where each model's rows start, and then their number

    def jobs(
        self, specs: ModelSpecs, stop: ArrayLike, asked: Floats, first: ArrayLike, last: ArrayLike
    ) -> Jobs:
        """At each stage a model learns up to `stop`, and predicts `asked[first:last]`."""
        n_rows, n_asked = len(self.X), len(asked)
        Y, weights = np.pad(self.Y, [(0, n_asked), (0, 0)]), np.pad(self.weights, (0, n_asked))
        data = Data(np.vstack([self.X, asked]), Y, np.arange(len(Y)), weights)
        tested = np.add(first, n_rows), np.add(last, n_rows)
        return Jobs.staged(data, specs, self.edges[:-1], stop, *tested, False)

    def online_jobs(self, specs: ModelSpecs, asked: Floats, edges: Integers) -> Jobs:
        """Each model's predictions on the way, and then each one's of its part of `asked`."""
        start, stop = self.edges[:-1] - len(self.X), self.edges[1:] - len(self.X)
        jobs = self.jobs(specs, self.edges[1:], asked, [start, edges[:-1]], [stop, edges[1:]])
        return replace(jobs, is_online=np.arange(2 * len(specs)) < len(specs))


def model_means(values: Floats, edges: Integers) -> Floats:
    """Over each model's rows. 0 for a model with none."""
    counts = np.diff(edges)
    means = np.zeros((len(counts), values.shape[1]))
    if (used := counts > 0).any():
        means[used] = np.add.reduceat(values, edges[:-1][used]) / counts[used, None]
    return means


@dataclass(frozen=True)
class KernelSetting:
    """`width`, `linear` and `n_inputs` may have a value per model."""

    width: ArrayLike  # in radii of the model's rows
    penalty: float
    max_dictionary: int
    linear: ArrayLike = 0.0  # that part's value at one radius
    threshold: float = 1e-2
    kernel: str = "gaussian"
    n_inputs: Integers | None = None

    def specs(self, data: Examples) -> ModelSpecs:
        columns = {name: value for name, value in vars(self).items() if np.isscalar(value)}
        columns |= {"width": 1.0, "ridge": max(1e-4 * self.penalty, 1e-3 * self.threshold)}
        specs = specs_of(columns, len(data.edges) - 1, data.X.shape[1], data.Y.shape[1])
        n_inputs = specs.n_inputs if self.n_inputs is None else self.n_inputs
        center = model_means(data.X, data.edges)
        variance = (model_means(data.X**2, data.edges) - center**2).clip(0)
        radius = np.sqrt((variance * (np.arange(data.X.shape[1]) < n_inputs[:, None])).sum(axis=1))
        inverse_width = (
            specs.inverse_width / np.multiply(self.width, np.maximum(radius, 0.05))[:, None]
        )
        linear = np.full(len(radius), np.multiply(self.linear, np.square(self.width)), float)
        return replace(
            specs, inverse_width=inverse_width, center=center, linear=linear, n_inputs=n_inputs
        )
