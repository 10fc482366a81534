"""Carry out a plan on a KRLS's engine."""

import copy
from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from gpu_krls.engines.base import Engine
from gpu_krls.engines.interface import Floats, Integers, all_rows
from gpu_krls.errors import ModelFailedError, OutlierWarning
from gpu_krls.models.tables.defaults import get_chosen_settings
from gpu_krls.models.tables.error_profiles import widen_for_few_rows
from gpu_krls.models.tables.local_fit import fit_local_models
from gpu_krls.models.tables.local_models import LocalModels
from gpu_krls.models.tables.stream import Stream, UpdatePlan, fresh_start
from gpu_krls.models.tables.uncertainty import Uncertainty
from gpu_krls.preprocessing.calibration import Calibrations
from gpu_krls.preprocessing.dataset import Dataset
from gpu_krls.preprocessing.segments import Segments
from gpu_krls.text import choose_remedy, quoted_list, warn
from gpu_krls.training.runner import Runner
from gpu_krls.training.scaling import SAMPLE_ROWS
from gpu_krls.training.settings import DEFAULT_MAX_DICTIONARY, Settings
from gpu_krls.tuning.classification import apply_class_weight
from gpu_krls.tuning.far_rows import CHECKED_ROWS, is_tilted
from gpu_krls.tuning.links import fit_links
from gpu_krls.tuning.pipeline import plan_training, split_engine, tune_settings
from gpu_krls.tuning.problems import TuningProblems

MAX_REFIT_ERROR_RATIO = 0.7
"""A model that is refitted on a sample replaces the old one only below this ratio of its error."""
_NOVELTY = 30  # times the mean γ of the calibration rows
_FIRST_MODEL = np.zeros(1, np.int64)
_MAX_WAVE_CELLS = 2**25  # of the copies of a table that several targets need


_PROGRESS_FRACTIONS = {"tuning": 0.1, "training": 0.3, "local models": 0.6}


class FittedModel(NamedTuple):
    engine: Engine
    chosen: Settings  # with what was tuned
    local: LocalModels | None


def warn_of_replaced_input() -> None:
    warn(
        "An input that lies far from all others would spoil the fit, so its row is learned with a "
        "usual value in its place. If it is real, set drop_outliers=False.",
        OutlierWarning,
    )


def warn_of_dominant_rows(row_lists: Sequence[Integers]) -> None:
    if row_lists:
        rows = quoted_list(np.unique(np.concatenate(row_lists)).tolist())
        warn(
            "A few extreme targets that the features do not explain dominate the fit: rows "
            f"{rows}, counted from 0. They are learned, by a smoother model. Correct any that are "
            "mistakes.",
            OutlierWarning,
        )


def create_uncertainty(engine: Engine, stream: Stream) -> Uncertainty:
    """For a lone model, which has learned the stream's rows."""

    def get_rows(_: Integers) -> tuple[Dataset, Segments]:
        is_learned = (stream.held.weights > stream.lightest) & ~np.isin(stream.numbers, stream.odd)
        return stream.held, Segments.from_lists([np.flatnonzero(is_learned)])

    return Uncertainty(engine, stream.encoding, _FIRST_MODEL, stream.held.categories, get_rows)


def fit_profile(engine: Engine, stream: Stream) -> Floats:
    """Return (1, outputs, PROFILE_LENGTH), for a model that has just been fitted on `stream`."""
    profile = create_uncertainty(engine, stream).fit_profiles(_FIRST_MODEL)
    widen_for_few_rows(profile, engine.samples_seen)
    return profile


def describe_failure_remedy() -> str:
    scaling = choose_remedy("scale=True", "leaving out --no-scale")
    return f"A larger ridge, penalty or threshold, or {scaling}, usually prevents this."


def raise_if_failed(engine: Engine, model: int = 0, whose: str = "") -> None:
    if engine.failed[model]:
        raise ModelFailedError(
            f"the model{whose} broke down numerically after {engine.samples_seen[model]:,} rows. "
            + describe_failure_remedy()
        )


def learn_last(model: FittedModel, data: Dataset, plan: UpdatePlan) -> None:
    """The rows for which the plan has weights."""
    if len(plan.weights):
        last = data.take(slice(len(data) - len(plan.weights), None))
        inputs = plan.stream.encoding.encode(last.X)
        _learn(model.engine, inputs, last.Y, plan.weights)
        if model.local is not None:
            model.local.learn(model.engine.specs, inputs, last.Y, plan.weights)


def _learn(engine: Engine, X: Floats, Y: Floats, weights: Floats) -> None:
    if not weights.all():
        # The engine predicts a row that it leaves out, and a wild one could overflow there.
        is_learned = weights[:, None] > 0
        X, Y = np.where(is_learned, X, engine.specs.center), np.where(is_learned, Y, 0)
    samples = engine.load(X, Y, None, weights if (weights != 1).any() else None)
    engine.train(samples, all_rows(1, len(X)))


def predictions(engine: Engine, X: Floats) -> Floats:
    return engine.answers(engine.load(X), all_rows(1, len(X)), (len(X), engine.specs.n_outputs))


def _errors(engine: Engine, rows: Dataset) -> Floats:
    return (rows.Y - predictions(engine, rows.X)) * np.sqrt(rows.weights)[:, None]


def _is_bent(engine: Engine, stream: Stream) -> bool:
    """Whether far rows have tilted the trend, so that the usual rows' errors lie on a line."""
    if engine.failed[0] or not len(rows := stream.usual_rows(CHECKED_ROWS)):
        return bool(engine.failed[0])
    return is_tilted(engine.specs, 0, rows.X, rows.Y - predictions(engine, rows.X), rows.weights)


def _with_odd_rows(engine: Engine, plan: UpdatePlan) -> Engine:
    """The engine or a copy, having learned all that is not wild in those rows."""
    for given, known in plan.odd:
        if engine.failed[0] or not (is_useful := ~np.isnan(known.Y).all(axis=1)).any():
            continue
        given, known = given.take(is_useful), known.take(is_useful)
        X = np.where(np.isnan(known.X), plan.stream.usual.mean(axis=0)[: given.X.shape[1]], known.X)
        # Its own prediction teaches a model nothing.
        Y = np.where(np.isnan(known.Y), predictions(engine, X), known.Y)
        if np.isnan(known.X).any():
            _learn(trial := copy.deepcopy(engine), given.X, Y, given.weights)
            if not _is_bent(trial, plan.stream):
                engine = trial
                continue
            warn_of_replaced_input()
        _learn(engine, X, Y, given.weights)
    return engine


def fit_engines(
    calibrations: Calibrations,
    settings: Sequence[Settings],
    row_numbers: Sequence[Integers],
    runner: Runner,
    later_row_count: int = 0,
) -> list[FittedModel]:
    """Return a model that has learned each segment.

    `row_numbers` are what a warning calls each segment's rows.
    """
    problems = TuningProblems.create(calibrations, settings, np.arange(len(settings)))
    plan = plan_training(tune_settings(problems, runner, _PROGRESS_FRACTIONS["tuning"]), runner)
    if plan.has_replaced_input.any():
        warn_of_replaced_input()
    dominant_ranks = plan.problems.dominant_ranks
    warn_of_dominant_rows([row_numbers[index][ranks] for index, ranks in dominant_ranks.items()])
    wave_size = max(_MAX_WAVE_CELLS // calibrations.X.size, 1)
    results: list[FittedModel] = []
    for first in range(0, len(settings), wave_size):
        indices: Integers = np.arange(len(settings))[first : first + wave_size]
        batch = plan.create_engine(indices, runner, later_row_count)
        fraction = _PROGRESS_FRACTIONS["training"] * len(indices) / len(settings)
        plan.train(batch, indices, runner, progress_fraction=fraction)
        for model, index in enumerate(indices.tolist()):
            raise_if_failed(batch, model)
            engine = split_engine(batch, np.array([model]))
            chosen = get_chosen_settings(plan.problems.get_settings(index))
            fraction = _PROGRESS_FRACTIONS["local models"] / len(settings)
            local, held_out = fit_local_models(plan.problems, index, engine, runner, fraction)
            if plan.links is not None:
                chosen["link"] = plan.links[index]
            if plan.links is not None and held_out is not None:  # The blend's scores are sharper.
                (link,), _ = fit_links(*(values[None] for values in held_out))
                chosen["link"] = apply_class_weight(plan.problems, index, link)
            is_free = settings[index]["open"] >= {"threshold", "max_dictionary"}
            if is_free and settings[index]["adaptive"] and settings[index]["calibration"] is None:
                # The calibration rows fill the dictionary, and later rows may be unlike them.
                engine.admit_only_novelties(_NOVELTY, DEFAULT_MAX_DICTIONARY)
            results.append(FittedModel(engine, chosen, local))
    return results


def continue_plan(
    model: FittedModel, data: Dataset, plan: UpdatePlan, settings: Settings
) -> UpdatePlan:
    """For a model that has just been fitted on the plan's start. Adds its profile to the plan."""
    assert plan.start is not None
    if settings["adaptive"]:
        profile = fit_profile(model.engine, plan.start.stream)
        plan = replace(plan, stream=replace(plan.stream, profile=profile, needs_profile=False))
    learn_last(model, data, plan)
    return plan


def refit_model(
    plan: UpdatePlan, data: Dataset, settings: Settings, runner: Runner
) -> tuple[FittedModel, UpdatePlan]:
    """Return a new model that has learned the plan's rows, and the result of `continue_plan`."""
    assert plan.start is not None
    arguments = plan.start.calibrations, [settings], [plan.start.numbers], runner
    (model,) = fit_engines(*arguments, len(plan.weights))
    return model, continue_plan(model, data, plan, settings)


def finalize_update(
    model: FittedModel, plan: UpdatePlan, settings: Settings, runner: Runner, n_strays: int
) -> tuple[FittedModel, Stream]:
    """Return the model once it has also learned the plan's odd rows, and its stream.

    Each time the strays have doubled it is compared with a refit, in case it cannot bear them.
    """
    model = model._replace(engine=_with_odd_rows(model.engine, plan))
    stream = plan.stream
    has_failed = model.engine.failed[0]
    has_doubled = stream.n_strays.bit_length() > n_strays.bit_length()
    if stream.due and (has_failed or (has_doubled and stream.n_rows > SAMPLE_ROWS)):
        refit, new_plan = refit_model(fresh_start(stream, settings), stream.held, settings, runner)
        rows = ~np.isin(stream.numbers, new_plan.stream.odd)
        old = np.linalg.norm(_errors(model.engine, stream.encoded.take(rows)))
        new = np.linalg.norm(_errors(refit.engine, new_plan.stream.encoded.take(rows)))
        if has_failed or new < MAX_REFIT_ERROR_RATIO * old:
            model = refit
            stream = new_plan.stream
    raise_if_failed(model.engine)
    return model, stream
