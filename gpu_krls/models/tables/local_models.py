"""A model for each cluster of a large table's rows, blended with the global model.

Each prediction is weighted by its inverse variance. A cluster's weight falls continuously to 0
beyond its border, so the blend has no jump. The method is in docs/algorithm.md.
"""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import NamedTuple, Self

import numpy as np

from gpu_krls.engines.arrays import download_array, move_like, select_device, take_rows
from gpu_krls.engines.base import Engine
from gpu_krls.engines.choice import create_engine
from gpu_krls.engines.interface import Array, Floats, Integers, ModelSpecs
from gpu_krls.models.engine_arrays import engine_arrays, read_engine, require
from gpu_krls.models.tables.error_profiles import PROFILE_LENGTH
from gpu_krls.models.tables.model_rows import group_rows, predict_by_model
from gpu_krls.preprocessing.clustering import find_nearest_centers
from gpu_krls.storage.migrations import Arrays, Header

_GLOBAL_WEIGHT = 0.5
_MIN_STD_RATIO = 0.05  # of a local std to the global one. A cluster of equal targets reports 0.
_BLENDED_CLUSTERS = 2  # of each partition
# In margins: how far beyond its border a cluster's weight reaches 0, and how near to a tie with
# the first cluster that is not blended it starts to fall.
_BORDER_WIDTH = 1.5
_TIE_WIDTH = 0.4
_PREFIX = "local/"


def compute_points(specs: ModelSpecs, inputs: Array) -> Array:
    """Return the inputs in the global model's metric, so that idle features split no cluster."""
    center, squash, inverse_width = move_like(
        np.array([specs.center[0], specs.squash[0], specs.inverse_width[0]]), inputs
    ).reshape(3, 1, -1)[:, :, : inputs.shape[1]]
    points = inputs - center
    if specs.squash[0].any():
        divisor = np.where(squash > 0, squash, 1.0)
        points = np.where(squash > 0, np.arcsinh(points * squash) / divisor, points)
    return points * inverse_width


def move_to_engine(engine: Engine, inputs: Array) -> Array:
    return download_array(inputs) if engine.device == "cpu" else engine.upload(inputs, np.float64)


class Blend:
    """A running weighted mean of predictions, and of their variances over the global model's."""

    def __init__(self, global_mean: Floats, global_std: Floats) -> None:
        self._global_mean = global_mean
        self._global_std = global_std
        self._weights = np.full(global_mean.shape, _GLOBAL_WEIGHT)
        self._shifts = np.zeros(global_mean.shape)
        self._variances = self._weights.copy()

    def add(self, rows: Integers, tapers: Floats, mean: Floats, std: Floats) -> None:
        """Add local predictions for distinct `rows`. One that is not finite gets the weight 0."""
        with np.errstate(all="ignore"):
            variances = np.maximum(std / self._global_std[rows], _MIN_STD_RATIO) ** 2
            shifts = mean - self._global_mean[rows]
            is_valid = np.isfinite(variances + shifts)
            weights = np.where(is_valid, tapers[:, None] / variances, 0)
        self._weights[rows] += weights
        self._shifts[rows] += weights * np.where(is_valid, shifts, 0)
        self._variances[rows] += tapers[:, None] * is_valid

    @property
    def mean(self) -> Floats:
        return self._global_mean + self._shifts / self._weights

    @property
    def std_ratio(self) -> Floats:
        """The blend's std over the global model's."""
        return np.sqrt(self._variances / self._weights)


class Partition(NamedTuple):
    centers: Floats  # (clusters, inputs), in the metric of `compute_points`
    margin: float  # the median difference of a row's scores for its two nearest centres

    def route(self, points: Array) -> Iterator[tuple[Integers, Integers, Floats]]:
        """Yield rows, a cluster for each, and its taper: first the nearest, and then the next."""
        count = min(_BLENDED_CLUSTERS + 1, len(self.centers))
        clusters, scores = find_nearest_centers(points, self.centers, count)
        with np.errstate(all="ignore"):
            scores = (scores - scores[:, :1]) / self.margin
            tapers = (1 - scores[:, :_BLENDED_CLUSTERS] / _BORDER_WIDTH).clip(0)
            if count > _BLENDED_CLUSTERS:
                tapers *= ((scores[:, -1:] - scores[:, :-1]) / _TIE_WIDTH).clip(0, 1)
        for rank, column in enumerate(tapers.T):
            if len(rows := np.flatnonzero(column > 0)):
                yield rows, clusters[rows, rank], column[rows] ** 2


@dataclass
class LocalModels:
    """They take the global model's inputs. `engine` has one partition's models after another's."""

    engine: Engine
    partitions: list[Partition]
    profile: Floats  # (1, outputs, PROFILE_LENGTH), of the blend's held-out errors

    def blend(self, specs: ModelSpecs, inputs: Array, mean: Floats, std: Floats) -> Blend:
        """`specs` are the global model's, and `mean` and `std` its results on the host."""
        result = Blend(mean, std)
        inputs = move_to_engine(self.engine, inputs)
        with select_device(inputs):
            points = compute_points(specs, inputs)
            for first_model, partition in self._enumerate_partitions():
                for rows, clusters, tapers in partition.route(points):
                    arguments = self.engine, take_rows(inputs, rows), first_model + clusters
                    local_mean = download_array(predict_by_model(*arguments))
                    local_std = download_array(predict_by_model(*arguments, noise=True))
                    result.add(rows, tapers, local_mean, local_std)
        return result

    def learn(self, specs: ModelSpecs, inputs: Array, Y: Floats, weights: Floats) -> None:
        """Give each row that has a weight to its nearest cluster of each partition."""
        if not len(learned := np.flatnonzero(weights)):
            return
        inputs = move_to_engine(self.engine, take_rows(inputs, learned))
        with select_device(inputs):
            points = compute_points(specs, inputs)
            models = [
                first_model + find_nearest_centers(points, partition.centers, 1)[0][:, 0]
                for first_model, partition in self._enumerate_partitions()
            ]
        order, spans = group_rows(np.concatenate(models))
        index = np.zeros(1, np.int64) if order is None else order % len(learned)
        samples = self.engine.load(inputs, Y[learned], index, weights[learned[index]])
        self.engine.train(samples, spans)

    def move_to_device(self, device: str, memory_limit: int | None = None) -> Self:
        """Return a copy on `device`, or these models if they are to stay where they are."""
        specs = self.engine.specs
        engine = choose_local_engine(
            create_engine(specs, device, self.engine.precision, memory_limit)
        )
        if engine.device == self.engine.device:
            return self
        engine.restore(self.engine.export_all())
        return replace(self, engine=engine)

    def exported(self) -> Self:
        return replace(self, engine=self.engine.exported())  # type: ignore[arg-type]

    def export_arrays(self) -> Arrays:
        arrays = engine_arrays(self.engine) | {
            "centers": np.concatenate([partition.centers for partition in self.partitions]),
            "cluster_counts": np.array([len(partition.centers) for partition in self.partitions]),
            "margins": np.array([partition.margin for partition in self.partitions]),
            "profile": self.profile,
        }
        return {_PREFIX + name: values for name, values in arrays.items()}

    @classmethod
    def from_arrays(
        cls, header: Header, arrays: Arrays, machine: Header, specs: ModelSpecs
    ) -> Self | None:
        """Return None if the global model, which has `specs`, was saved without local models."""
        own = {n.removeprefix(_PREFIX): a for n, a in arrays.items() if n.startswith(_PREFIX)}
        if not own:
            return None
        engine = read_engine(header, own, machine, choose_local_engine)
        counts = own["cluster_counts"]
        require(counts.min() > 0 and counts.sum() == len(engine.specs), "the number of clusters")
        require(own["centers"].shape == (counts.sum(), specs.n_columns), "the centres' shape")
        require(engine.specs.n_columns == specs.n_columns, "the local models' inputs")
        require(engine.specs.n_outputs == specs.n_outputs, "the local models' outputs")
        require(own["profile"].shape == (1, specs.n_outputs, PROFILE_LENGTH), "the profile's shape")
        pairs = zip(np.split(own["centers"], counts.cumsum()[:-1]), own["margins"], strict=True)
        return cls(engine, [*map(Partition._make, pairs)], own["profile"])

    def _enumerate_partitions(self) -> Iterator[tuple[int, Partition]]:
        first_model = 0
        for partition in self.partitions:
            yield first_model, partition
            first_model += len(partition.centers)


def choose_local_engine(engine: Engine) -> Engine:
    """Return this empty engine if its models fit at their largest, or else one on the host."""
    required = int(engine.worst_case_bytes(engine.specs.max_dictionary).sum())
    if required <= engine.available_bytes(required):
        return engine
    return create_engine(engine.specs, "cpu", engine.precision)
