"""Decide whether a trained global model gains by local models, and fit them as one batch."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple, Self

import numpy as np

from gpu_krls.engines.arrays import download_array, make_contiguous, select_device, take_rows
from gpu_krls.engines.base import Engine
from gpu_krls.engines.interface import Array, Floats, Integers, ModelState
from gpu_krls.engines.leverage import compute_left_out_errors
from gpu_krls.models.tables.defaults import LINEAR_WEIGHT, table_settings
from gpu_krls.models.tables.error_profiles import fit_scaled_profile
from gpu_krls.models.tables.local_models import (
    Blend,
    LocalModels,
    Partition,
    choose_local_engine,
    compute_points,
    move_to_engine,
)
from gpu_krls.models.tables.model_rows import predict_by_model
from gpu_krls.preprocessing.calibration import calibrate_segments
from gpu_krls.preprocessing.clustering import find_nearest_centers, fit_centers
from gpu_krls.preprocessing.dataset import Dataset
from gpu_krls.preprocessing.segments import Segments
from gpu_krls.training.runner import Runner
from gpu_krls.training.setting_table import is_auto
from gpu_krls.training.settings import Settings
from gpu_krls.tuning.links import normalize_weights
from gpu_krls.tuning.pipeline import TrainingPlan, plan_training, tune_settings
from gpu_krls.tuning.problems import TuningProblems

MIN_ROWS = 5000  # for "auto"
_MAX_TRIAL_RATIO = 0.95  # of the squared errors with and without local models
_MAX_DICTIONARY = 1000
_ROWS_PER_ENTRY = 0.7  # a cluster's mean size, over the largest dictionary
_TUNING_FRACTION = 0.8  # of that size: the rows that a cluster's settings are learned from
_MIN_ROWS_PER_CLUSTER = 20
# A partition's models stay within this many bytes, at about 6.5 for each squared entry.
_MAX_PARTITION_BYTES = 2**29
_BYTES_PER_SQUARED_ENTRY = 6.5
_MAX_CLUSTERS = 1024
_MIN_TRIAL_CLUSTERS = 3
_CLUSTERS_PER_TRIAL_CLUSTER = 20
_MAX_TRIAL_TEST_ROWS = 300  # of a cluster, and at most a fifth of it
_MAX_HELD_OUT_ROWS = 2000  # and at most a tenth of the table
_MIN_WEIGHT_FRACTION = 0.1  # of the mean. A lighter row's error says little of the std.
_MARGIN_ROWS = 2000
_OPENED_SETTINGS = ("width", "penalty", "threshold", "ridge", "linear", "squash")


def may_have_local_models(settings: Settings, row_count: int) -> bool:
    """Whether a fit of this many rows tries local models, or is asked for them."""
    if not is_auto(settings["local_models"]):
        return bool(settings["local_models"] > 0)
    is_self_tuning = settings["open"] >= {"width", "penalty", "max_dictionary"}
    is_eligible = settings["adaptive"] and settings["calibration"] is None
    return is_self_tuning and is_eligible and settings["id_col"] is None and row_count >= MIN_ROWS


class Layout(NamedTuple):
    cluster_count: int
    max_dictionary: int
    tuning_rows: int

    @classmethod
    def from_row_count(cls, row_count: int, global_max_dictionary: int) -> Self:
        """Beyond the limit on their bytes, clusters grow and their dictionaries shrink."""
        max_dictionary = min(global_max_dictionary, _MAX_DICTIONARY)
        cluster_rows = max(_ROWS_PER_ENTRY * max_dictionary, _MIN_ROWS_PER_CLUSTER)
        max_squared_entries = _MAX_PARTITION_BYTES / _BYTES_PER_SQUARED_ENTRY
        count = row_count / cluster_rows
        count = min(count, (count * max_squared_entries) ** 0.5 / cluster_rows, _MAX_CLUSTERS)
        cluster_count = max(round(count), 2)
        max_dictionary = min(max_dictionary, int((max_squared_entries / cluster_count) ** 0.5))
        return cls(cluster_count, max_dictionary, int(_TUNING_FRACTION * cluster_rows))


class HeldOut(NamedTuple):
    """Predictions for rows that the models have not learned."""

    y_pred: Floats
    y_true: Floats
    weights: Floats


@dataclass
class LocalFit:
    """For one problem of a plan, which `global_engine` has learned."""

    global_engine: Engine
    data: Dataset  # encoded for the global model, and shuffled
    layout: Layout
    settings: Settings  # of the local models
    start: Settings
    runner: Runner

    @classmethod
    def create(cls, problems: TuningProblems, index: int, engine: Engine, runner: Runner) -> Self:
        calibrations = problems.calibrations
        segment = problems.segments[index]
        early = calibrations.rows.get_slice(segment)
        later = calibrations.later.get_slice(segment)
        rows = np.r_[calibrations.rows.rows[early], calibrations.later.rows[later]]
        weights = np.r_[calibrations.weights[early], calibrations.later_weights[later]]
        rows = rows[weights > 0]
        input_count = engine.specs.n_columns
        inputs = make_contiguous(take_rows(calibrations.X, rows)[:, :input_count])
        Y = calibrations.get_targets(segment)[rows]
        data = Dataset(move_to_engine(engine, inputs), Y, weights[weights > 0])

        chosen = problems.get_settings(index)
        layout = Layout.from_row_count(len(data), chosen["max_dictionary"])
        params = {**chosen, **dict.fromkeys(_OPENED_SETTINGS, "auto")}
        params |= {"kernel": "auto" if "kernel" in chosen["open"] else chosen["kernel"]}
        params |= {"max_dictionary": layout.max_dictionary, "calibration": layout.tuning_rows}
        params |= {"scale": True, "focus": False, "drop_outliers": False, "local_models": 0}
        settings = table_settings(params)
        settings["linear"] = max(settings["linear"], LINEAR_WEIGHT * (chosen["linear"] > 0))
        widths = np.broadcast_to(chosen["width"], calibrations.encoding.feature_count)
        start = {
            "kernel": chosen["kernel"],
            "width": tuple(widths[calibrations.scaling.feature[segment, :input_count]]),
            "penalty": chosen["penalty"] / problems.unit_weights[index],
            "linear": chosen["linear"],
        }
        return cls(engine, data, layout, settings, start, runner)

    @property
    def has_enough_rows(self) -> bool:
        return len(self.data) >= 2 * _MIN_ROWS_PER_CLUSTER

    def run_trial(self) -> float:
        """Return the squared error of a few clusters' blend, over that of the global model."""
        partition, labels = self._first_clustering
        cluster_count = len(partition.centers)
        trial_count = max(cluster_count // _CLUSTERS_PER_TRIAL_CLUSTER, _MIN_TRIAL_CLUSTERS)
        present, first_rows = np.unique(labels, return_index=True)
        # The rows are shuffled, so a cluster is drawn in proportion to its size.
        drawn = present[np.argsort(first_rows)[:trial_count]]
        clusters = Segments.from_owners(labels, cluster_count).take(drawn)
        train_counts = clusters.counts - np.minimum(clusters.counts // 5, _MAX_TRIAL_TEST_ROWS)
        test = clusters.select(clusters.ranks >= train_counts[clusters.owners])
        engine = self._train_clusters(clusters.truncate(train_counts), 0)
        rows = self.data.take(test.rows)
        inputs = move_to_engine(engine, rows.X)
        global_mean, global_std = self._predict_left_out(rows)
        blend = Blend(global_mean, global_std)
        mean = download_array(predict_by_model(engine, inputs, test.owners))
        std = download_array(predict_by_model(engine, inputs, test.owners, noise=True))
        blend.add(np.arange(len(rows)), np.ones(len(rows)), mean, std)
        return _compute_error_ratio(rows, blend.mean, global_mean)

    def fit(self, count: int, progress_fraction: float) -> tuple[LocalModels, HeldOut, float]:
        """Return `count` partitions, their held-out blend, and its ratio as from `run_trial`."""
        train_count = len(self.data) - min(len(self.data) // 10, _MAX_HELD_OUT_ROWS)
        partitions = []
        segments = []
        for seed in range(count):
            partition, labels = self._cluster_rows(seed) if seed else self._first_clustering
            clusters = Segments.from_owners(labels[:train_count], len(partition.centers))
            is_used = clusters.counts > 0
            partitions.append(partition._replace(centers=partition.centers[is_used]))
            segments.append(clusters.take(np.flatnonzero(is_used)))
        engine = self._train_clusters(Segments.join(segments), progress_fraction)
        models = LocalModels(engine, partitions, np.empty(0))

        specs = self.global_engine.specs
        rows = self.data.take(slice(train_count, None))
        global_mean, global_std = self._predict_left_out(rows)
        blend = models.blend(specs, rows.X, global_mean, global_std)
        with np.errstate(all="ignore"):
            scores = (rows.Y - blend.mean) / (global_std * blend.std_ratio)
        is_heavy = rows.weights >= _MIN_WEIGHT_FRACTION * rows.weights.mean()
        weights = rows.weights[is_heavy, None]
        scores = scores[is_heavy] * np.sqrt(weights / weights.mean())
        models.profile = fit_scaled_profile(blend.mean[is_heavy], scores)
        models.learn(specs, rows.X, rows.Y, rows.weights)
        held_out = HeldOut(blend.mean, rows.Y, normalize_weights(rows.weights))
        return models, held_out, _compute_error_ratio(rows, blend.mean, global_mean)

    @cached_property
    def _first_clustering(self) -> tuple[Partition, Integers]:
        """The trial and the fit share it."""
        return self._cluster_rows(0)

    def _cluster_rows(self, seed: int) -> tuple[Partition, Integers]:
        with select_device(self.data.X):
            points: Array = compute_points(self.global_engine.specs, self.data.X)
            centers = fit_centers(points, self.layout.cluster_count, np.random.default_rng(seed))
            scores = find_nearest_centers(points[:_MARGIN_ROWS], centers, min(len(centers), 2))[1]
            labels = find_nearest_centers(points, centers, 1)[0][:, 0]
        return Partition(centers, float(np.median(np.ptp(scores, axis=1))) or 1.0), labels

    def _train_clusters(self, clusters: Segments, progress_fraction: float) -> Engine:
        """Models that the device cannot hold are trained in waves, and kept on the host."""
        runner = self.runner
        calibrations = calibrate_segments(self.data, clusters, [self.settings])
        problems = replace(
            TuningProblems.create(calibrations, [self.settings]),
            pools=np.zeros(len(clusters), np.int64),
            shares_start=np.ones(len(clusters), bool),
            starts={0: self.start},
            is_brief=True,
        )
        problems = tune_settings(problems, runner, progress_fraction / 2)
        plan = plan_training(problems, runner, learns_links=False)
        indices = np.arange(len(clusters))
        device_engine = plan.create_engine(indices, runner)
        engine = choose_local_engine(device_engine)
        if engine is device_engine:
            plan.train(engine, indices, runner, progress_fraction=progress_fraction / 2)
        else:
            engine.restore(_train_in_waves(plan, device_engine, runner, progress_fraction / 2))
        return engine

    def _predict_left_out(self, rows: Dataset) -> tuple[Floats, Floats]:
        """Return the global model's mean without each of these rows, or NaN, and its std."""
        models = np.zeros(len(rows), np.int64)
        engine = self.global_engine
        mean = compute_left_out_errors(engine, rows.X, rows.Y, rows.weights, models)[0]
        return mean, download_array(predict_by_model(engine, rows.X, models, noise=True))


def fit_local_models(
    problems: TuningProblems, index: int, engine: Engine, runner: Runner, progress_fraction: float
) -> tuple[LocalModels, HeldOut] | tuple[None, None]:
    """Return the local models that this problem's `local_models` calls for, if any."""
    settings = problems.get_settings(index)
    if not may_have_local_models(settings, problems.row_counts[index]):
        return None, None
    local_fit = LocalFit.create(problems, index, engine, runner)
    is_optional = is_auto(settings["local_models"])
    if not local_fit.has_enough_rows or (is_optional and local_fit.run_trial() >= _MAX_TRIAL_RATIO):
        return None, None
    count = 1 if is_optional else settings["local_models"]
    models, held_out, error_ratio = local_fit.fit(count, progress_fraction)
    return (None, None) if is_optional and error_ratio >= 1 else (models, held_out)


def _train_in_waves(
    plan: TrainingPlan, engine: Engine, runner: Runner, progress_fraction: float
) -> Iterator[ModelState]:
    """Yield each model of the empty `engine`, trained. Half the memory is left for workspaces."""
    model_count = len(engine.specs)
    model_bytes = int(engine.worst_case_bytes(engine.specs.max_dictionary).max())
    wave_size = max(engine.available_bytes() // (2 * model_bytes), 1)
    for first in range(0, model_count, wave_size):
        indices = np.arange(first, min(first + wave_size, model_count))
        wave = plan.create_engine(indices, runner)
        fraction = progress_fraction * len(indices) / model_count
        plan.train(wave, indices, runner, progress_fraction=fraction)
        yield from wave.export_all()
        del wave  # before the next is allocated


def _compute_error_ratio(rows: Dataset, y_pred: Floats, global_y_pred: Floats) -> float:
    """Return the ratio of their squared errors, or infinity if the rows cannot show it."""
    is_valid = np.isfinite(y_pred + global_y_pred).all(axis=1)
    errors = (np.array([y_pred, global_y_pred]) - rows.Y)[:, is_valid]
    if not errors[1].any():
        return np.inf
    squared = (errors / np.abs(errors[1]).max()) ** 2
    blended, unblended = squared.sum(axis=2) @ rows.weights[is_valid]
    return float(blended / unblended)
