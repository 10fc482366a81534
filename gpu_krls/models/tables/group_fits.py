"""Fit the models of ids, for any number of targets, as one batch."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from gpu_krls.data.outliers import FAR
from gpu_krls.engines.arrays import take_rows
from gpu_krls.engines.interface import Floats, Integers
from gpu_krls.models.tables.blending import Blend, Simulations, Terms
from gpu_krls.models.tables.by_id import ById
from gpu_krls.models.tables.defaults import table_settings, with_own
from gpu_krls.models.tables.model_rows import predict_by_model
from gpu_krls.models.tables.row_buffer import RowBuffer
from gpu_krls.preprocessing.calibration import calibrate_segments
from gpu_krls.preprocessing.dataset import Dataset
from gpu_krls.preprocessing.outliers import find_outliers
from gpu_krls.preprocessing.segments import Columns, Segments
from gpu_krls.training.arrays import on_host
from gpu_krls.training.runner import Runner
from gpu_krls.training.settings import Settings
from gpu_krls.tuning.pipeline import TrainingPlan, plan_training, tune_settings
from gpu_krls.tuning.problems import TuningProblems


class FitRequest(NamedTuple):
    """Some models of one ById, each of which is a segment of `rows`."""

    rows: RowBuffer
    segments: Segments
    settings: Sequence[Settings]
    settings_index: Integers
    shares_start: NDArray[np.bool_]
    start: Settings | None  # None if it is to be learned


def create_request(
    group: ById, rows: RowBuffer, models: Integers, names: Sequence[Any]
) -> FitRequest:
    """For these models, in ascending order. If they include the pooled one, so is the start."""
    by_model = Segments.from_owners(rows.model, len(group.tally))
    segments = by_model.take(models[models > 0])
    if is_whole := models[0] == 0:
        is_sampled = group.is_pooled(rows)
        is_sampled[_find_outlier_rows(group, rows, by_model)] = False
        sample = np.flatnonzero(is_sampled)
        # A sample of a few rows may be empty.
        pooled = Segments.from_lists([sample if len(sample) else np.arange(rows.row_count)])
        segments = Segments.join([pooled, segments])
    settings = [table_settings(group.params)]
    settings_index = np.zeros(len(models), np.int64)
    by_name = {str(name): own for name, own in (group.params["series_settings"] or {}).items()}
    index_by_text: dict[str, int] = {}
    for index, model in enumerate(models.tolist() if by_name else ()):
        if model and (own := by_name.get(name := str(names[model - 1]))) is not None:
            settings_index[index] = index_by_text.setdefault(repr(own), len(settings))
            if settings_index[index] == len(settings):
                settings.append(table_settings(with_own(group.params, own, f"id {name!r}")))
    shares_start = (settings_index == 0) & (models > 0)
    start = None if is_whole else group.start
    return FitRequest(rows, segments, settings, settings_index, shares_start, start)


def _find_outlier_rows(group: ById, rows: RowBuffer, by_model: Segments) -> Integers:
    """Return the rows whose targets their own ids leave out."""
    settings = table_settings(group.params)
    if not (settings["adaptive"] and settings["drop_outliers"]):
        return np.empty(0, np.int64)
    return find_outliers(Columns.from_table(rows.Y), by_model, FAR)[0]


def plan_requests(
    requests: Sequence[FitRequest], categories: tuple[int, ...], runner: Runner
) -> tuple[TrainingPlan, list[Integers]]:
    """Return one plan, in which request i is pool i, and each request's problems in it."""
    data = Dataset.join([Dataset(*request.rows[:3], categories) for request in requests])
    segments = []
    settings: list[Settings] = []
    settings_indices = []
    row_offset = 0
    for request in requests:
        segments.append(request.segments.with_rows(request.segments.rows + row_offset))
        settings_indices.append(request.settings_index + len(settings))
        settings += request.settings
        row_offset += request.rows.row_count
    settings_index = np.concatenate(settings_indices)
    calibrations = calibrate_segments(data, Segments.join(segments), settings, settings_index)
    counts = [*map(len, segments)]
    problems = replace(
        TuningProblems.create(calibrations, settings, settings_index),
        pools=np.arange(len(requests)).repeat(counts),
        shares_start=np.concatenate([request.shares_start for request in requests]),
        starts={pool: one.start for pool, one in enumerate(requests) if one.start is not None},
    )
    plan = plan_training(tune_settings(problems, runner), runner)
    return plan, np.split(np.arange(len(problems)), np.cumsum(counts)[:-1])


def learn_blends(groups: Sequence[ById], runner: Runner) -> list[Blend]:
    """Simulate ids of a few rows, beside a pooled model that has not seen those ids."""
    blends = [Blend.create_empty(group.engine.specs.n_outputs) for group in groups]
    drawn = {}
    requests = []
    for index, group in enumerate(groups):
        rows = group.compact_buffer()
        rows = rows.take(~np.isin(rows.number, group.outliers))
        by_model = Segments.from_owners(rows.model, len(group.tally))
        if len((simulations := Simulations.draw(by_model)).donors):
            drawn[index] = simulations, by_model
            requests.append(_create_simulation_request(group, rows, simulations))
    if not requests:
        return blends
    plan, problem_lists = plan_requests(requests, groups[0].categories, runner)
    all_problems = np.concatenate(problem_lists)
    engine = plan.create_engine(all_problems, runner)
    plan.train(engine, all_problems, runner)

    def predict(rows: RowBuffer, indices: Integers, models: Integers) -> Floats:
        inputs = plan.problems.calibrations.encoding.encode(take_rows(rows.X, indices), models)
        return on_host(predict_by_model(engine, inputs, models))

    for index, request, problems in zip(drawn, requests, problem_lists, strict=True):
        simulations, by_model = drawn[index]
        train, test, donors = simulations
        rows = request.rows
        both = np.r_[train.rows, test.rows]
        pooled = np.zeros((len(both), rows.Y.shape[1]))
        if len(problems) > len(donors):
            pooled = predict(rows, both, np.full(len(both), problems[-1]))
        own = predict(rows, test.rows, problems[test.owners])
        train_values = rows.Y[train.rows], rows.weights[train.rows], pooled[: len(train.rows)]
        terms = Terms.compute(train, train_values, test.owners, (own, pooled[len(train.rows) :]))
        units = _compute_ranges(rows.Y[by_model.rows], by_model)[donors[test.owners]]
        blends[index] = Blend.fit(simulations, terms, rows.Y[test.rows], units)
    return blends


def _create_simulation_request(
    group: ById, rows: RowBuffer, simulations: Simulations
) -> FitRequest:
    """The pooled model comes last, if any id is left for it."""
    others = np.flatnonzero(group.is_pooled(rows) & ~np.isin(rows.model, simulations.donors))
    segments = Segments.join([simulations.train, Segments.from_lists([others] * bool(len(others)))])
    settings = [table_settings(group.params), table_settings({**group.params, **group.chosen[0]})]
    is_simulation = np.arange(len(segments)) < len(simulations.donors)
    return FitRequest(rows, segments, settings, 1 * ~is_simulation, is_simulation, group.start)


def _compute_ranges(Y: Floats, ids: Segments) -> Floats:
    """Return (ids, outputs). An id whose targets are all equal gets the largest range."""
    ranges = ids.reduce(np.maximum, Y) - ids.reduce(np.minimum, Y)
    largest = ranges.max(axis=0)
    return np.where(ranges > 0, ranges, np.where(largest > 0, largest, 1))
