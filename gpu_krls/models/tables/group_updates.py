"""Give rows to the models of ids: fit some models anew, and let the others go on learning."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Self

import numpy as np
from numpy.typing import NDArray

from gpu_krls.data.ids import Ids
from gpu_krls.data.outliers import FAR, FAR_INPUT, FEWEST_OTHERS
from gpu_krls.engines.base import Engine
from gpu_krls.engines.interface import Floats, Integers
from gpu_krls.interruption import signals_held
from gpu_krls.models.tables.blending import MIN_ROWS_ALONE
from gpu_krls.models.tables.by_id import BY_MODEL, TALLY, ById
from gpu_krls.models.tables.defaults import get_chosen_settings, table_settings
from gpu_krls.models.tables.error_profiles import PROFILE_LENGTH
from gpu_krls.models.tables.group_fits import (
    create_request,
    learn_blends,
    plan_requests,
)
from gpu_krls.models.tables.learning import (
    MAX_REFIT_ERROR_RATIO,
    warn_of_dominant_rows,
    warn_of_replaced_input,
)
from gpu_krls.models.tables.model_rows import group_rows, predict_by_model
from gpu_krls.models.tables.row_buffer import RowBuffer
from gpu_krls.preprocessing.dataset import Dataset
from gpu_krls.preprocessing.encoding import Encoding
from gpu_krls.preprocessing.segments import Segments
from gpu_krls.text import quoted_list, warn
from gpu_krls.training.runner import Runner
from gpu_krls.tuning.far_rows import is_tilted
from gpu_krls.tuning.pipeline import TrainingPlan, split_engine

_GROWTH = 1.5  # of an id's rows, after which it is fitted again
_GROWTH_AFTER_OUTSIDE_ROW = 1.025
_MAX_FAR_ROWS = 2  # Further far targets or inputs of an id are data.
_MAX_BUFFER_PARTS = 32
_UNBOUNDED = np.array([[-np.inf], [np.inf]])
_NO_MODELS = np.empty(0, np.int64)


@dataclass
class _Update:
    """One call's rows for one ById."""

    group: ById  # a copy that counts the rows. It shares the engine's models with the original.
    new_rows: RowBuffer
    is_whole: bool  # whether all models are fitted anew
    refitted: Integers  # the models that are fitted on all their rows
    challenged: Integers  # those that a model of their buffered rows replaces, if it is better
    fit_rows: RowBuffer  # of both kinds
    dominant_rows: list[Integers] = field(default_factory=list)

    @classmethod
    def create(cls, original: ById, data: Dataset, ids: Ids) -> Self:
        group = _extend_group(original, len(ids.names) + 1, data)
        tally = group.tally
        numbers = original.n_rows + np.arange(len(data))
        rows = RowBuffer(data.X, data.Y, data.weights, ids.indices + 1, numbers, numbers)
        rows = rows if data.weights.all() else rows.take(data.weights > 0)
        by_model = Segments.from_owners(rows.model, len(tally))
        ranks = np.empty(rows.row_count, np.int64)
        ranks[by_model.rows] = by_model.ranks
        rows = rows._replace(rank=tally["n_rows"][rows.model] + ranks)
        was_complete = tally["n_rows"] <= group.max_complete_rows
        tally["n_rows"] += by_model.counts
        has_grown = group.n_rows >= _GROWTH * group.n_started or group.n_started < MIN_ROWS_ALONE
        is_whole = bool(was_complete.all()) and has_grown
        if is_whole:
            all_rows = RowBuffer.join([*group.buffer, rows])
            models = np.r_[0, np.flatnonzero(tally["n_rows"])]
            return cls(group, rows, True, models, _NO_MODELS, all_rows)

        earlier_counts = group.outside_counts[:, 0].copy()
        group.outside_counts[:, 0] += np.bincount(
            rows.model[_is_outside(group, rows)], None, len(tally)
        )
        outside_counts = group.outside_counts[:, 0]
        is_free = group.params["calibration"] is None
        growth = np.where((outside_counts > 0) & is_free, _GROWTH_AFTER_OUTSIDE_ROW, _GROWTH)
        growth[tally["n_calibrated"] < MIN_ROWS_ALONE] = 1
        limits = np.minimum(growth * tally["n_calibrated"], group.max_complete_rows)
        is_refitted = was_complete & (tally["n_rows"] > limits)
        has_doubled = np.frexp(outside_counts)[1] > np.frexp(earlier_counts)[1]
        is_challenged = has_doubled & ~was_complete & is_free
        fit_rows = rows.take(slice(0))
        if is_refitted.any() or is_challenged.any():
            all_rows = RowBuffer.join([*group.buffer, rows])
            is_sampled = is_challenged[all_rows.model] & group.is_retained(all_rows)
            fit_rows = all_rows.take(is_refitted[all_rows.model] | is_sampled)
        refitted, challenged = np.flatnonzero(is_refitted), np.flatnonzero(is_challenged)
        return cls(group, rows, False, refitted, challenged, fit_rows)

    @property
    def fitted_models(self) -> Integers:
        return np.union1d(self.refitted, self.challenged)


def update_groups(
    groups: Sequence[ById], tables: Sequence[Dataset], ids: Ids, runner: Runner
) -> None:
    """Each of `groups` learns its table, and all the models that need a fit are one batch."""
    updates = [_Update.create(*pair, ids) for pair in zip(groups, tables, strict=True)]
    fitting = [update for update in updates if len(update.fitted_models)]
    if not all(update.fit_rows.row_count for update in fitting):
        raise ValueError("sample_weight must have a value above zero in the calibration rows")
    if fitting:
        requests = [
            create_request(u.group, u.fit_rows, u.fitted_models, ids.names) for u in fitting
        ]
        plan, problem_lists = plan_requests(requests, groups[0].categories, runner)
        pairs = [*zip(fitting, problem_lists, strict=True)]
        _fit_whole_groups([pair for pair in pairs if pair[0].is_whole], plan, runner)
    # Models that go on are changed in place, so they must not be interrupted.
    with signals_held():
        has_replaced_input = bool(fitting) and bool(plan.has_replaced_input.any())
        for update in updates:
            if not update.is_whole:
                has_replaced_input |= _learn_later_rows(update)
        restarted = []
        for pool, (update, problems) in enumerate(pairs if fitting else ()):
            update.group.start = plan.problems.starts.get(pool, update.group.start)
            if not update.is_whole:
                restarted += _replace_models(update, plan, problems, runner).tolist()
        for update in updates:
            _buffer_rows(update)
        unblended = [update.group for update in updates if _needs_blend(update.group)]
        try:
            for group, blend in zip(unblended, learn_blends(unblended, runner), strict=True):
                group.blend = blend
        finally:
            for group, update in zip(groups, updates, strict=True):
                vars(group).update(vars(update.group))
    if has_replaced_input:
        warn_of_replaced_input()
    warn_of_dominant_rows([rows for update in updates for rows in update.dominant_rows])
    if restarted:
        names = quoted_list(ids.names[model - 1] for model in sorted(set(restarted)))
        warn(
            f"The rows of {names} have gone beyond their earlier range, so each such id has "
            "started afresh from a sample of its rows."
        )
    for update in updates:
        update.group.raise_if_failed(np.r_[update.new_rows.model, 0], ids)


def _extend_group(group: ById, model_count: int, data: Dataset) -> ById:
    """Return a copy that counts these rows, and has an empty model for each new id."""
    result = replace(group, n_rows=group.n_rows + len(data))
    if group.engine is None:
        result.tally = np.zeros(0, TALLY)
        result.outliers = _NO_MODELS
        result.encoding_index = _NO_MODELS
        result.outside_counts = np.zeros((0, 2), np.int64)
        result.ends = result.inlier_range = np.zeros((0, 2, data.Y.shape[1]))
        result.input_ends = np.zeros((0, 2, 0))
        result.profiles = np.zeros((0, data.Y.shape[1], PROFILE_LENGTH))
        result.needs_profile = np.zeros(0, bool)
    new_models = np.arange(len(result.tally), model_count)
    if group.engine is not None and len(new_models):
        result.engine = group.engine.renewed(new_models, group.engine.specs.take(0 * new_models))
    for name in BY_MODEL:
        values = getattr(result, name)
        padding = np.zeros((len(new_models), *values.shape[1:]), values.dtype)
        # The profiles are large, and are never changed in place.
        if len(new_models) or name != "profiles":
            setattr(result, name, np.concatenate([values, padding]))
    result.inlier_range[new_models] = _UNBOUNDED
    result.chosen += ({},) * len(new_models)
    return result


def _is_outside(group: ById, rows: RowBuffer) -> NDArray[np.bool_]:
    """Whether each row leaves the range that its model was fitted on, or needs a new input."""
    low, high = group.inlier_range[rows.model].swapaxes(0, 1)
    columns = np.hstack([rows.Y, group.encode(rows.X, rows.model)])
    is_new = group.encoding.needs_new_inputs(rows.X, group.encoding_index[rows.model])
    return ((columns < low) | (columns > high)).any(axis=1) | (is_new & np.isfinite(low[:, 0]))


def _fit_whole_groups(
    pairs: Sequence[tuple[_Update, Integers]], plan: TrainingPlan, runner: Runner
) -> None:
    """Give each of these groups a new engine. `pairs` have their problems in `plan`."""
    if not pairs:
        return
    problems_by_model = []
    trained_models = []
    model_offset = 0
    for update, problems in pairs:
        # An id that has no row yet gets the pooled model's settings, and is never asked.
        by_model = np.full(len(update.group.tally), problems[0])
        by_model[update.refitted] = problems
        problems_by_model.append(by_model)
        trained_models.append(model_offset + update.refitted)
        model_offset += len(by_model)
    engine = plan.create_engine(np.concatenate(problems_by_model), runner)
    trained_problems = np.concatenate([problems for _, problems in pairs])
    plan.train(engine, trained_problems, runner, np.concatenate(trained_models))
    for (update, problems), models in zip(pairs, trained_models, strict=True):
        group = update.group
        group.engine = split_engine(engine, models[0] + np.arange(len(group.tally)))
        group.encoding = None
        group.encoding_index[:] = 0
        group.blend = None
        group.n_started = group.n_rows
        _record_fit(update, update.refitted, plan, problems)


def _replace_models(
    update: _Update, plan: TrainingPlan, problems: Integers, runner: Runner
) -> Integers:
    """Train the refitted models in place. Returns the challenged ones that were replaced too."""
    group = update.group
    models = update.fitted_models
    is_replaced = np.isin(models, update.refitted)
    if len(update.challenged):
        is_replaced[~is_replaced] = _find_better_refits(
            update, plan, problems[~is_replaced], runner
        )
    models = models[is_replaced]
    problems = problems[is_replaced]
    if len(models):
        group.engine = group.engine.renewed(models, plan.create_specs(problems))
        plan.train(group.engine, problems, runner, models)
        _record_fit(update, models, plan, problems)
    return np.intersect1d(models, update.challenged)


def _find_better_refits(
    update: _Update, plan: TrainingPlan, problems: Integers, runner: Runner
) -> NDArray[np.bool_]:
    """Compare each challenged model with its refit, on the buffered rows that are no outliers."""
    group = update.group
    calibrations = plan.problems.calibrations
    refits = plan.create_engine(problems, runner)
    plan.train(refits, problems, runner)
    by_model = Segments.from_owners(update.fit_rows.model, len(group.tally)).take(update.challenged)
    is_inlier = np.ones(len(by_model.rows), bool)
    far = calibrations.outliers.rows.with_rows(calibrations.outliers.ranks).take(problems)
    is_inlier[by_model.starts[far.owners] + far.rows] = False
    by_model = by_model.select(is_inlier)
    rows = update.fit_rows.take(by_model.rows)
    new_inputs = calibrations.encoding.encode(rows.X, problems[by_model.owners])
    predictions = (
        predict_by_model(group.engine, group.encode(rows.X, rows.model), rows.model),
        predict_by_model(refits, new_inputs, by_model.owners),
    )
    with np.errstate(over="ignore"):
        errors = [((rows.Y - y_pred) ** 2).sum(axis=1) * rows.weights for y_pred in predictions]
    old, new = (by_model.reduce(np.add, squared) for squared in errors)
    return ~np.isnan(new) & ~(new >= MAX_REFIT_ERROR_RATIO**2 * old)


def _record_fit(update: _Update, models: Integers, plan: TrainingPlan, problems: Integers) -> None:
    """Record how these models were calibrated."""
    group = update.group
    calibrations = plan.problems.calibrations
    encodings = [group.encoding] * (group.encoding is not None)
    first_index = sum(len(encoding.input_counts) for encoding in encodings)
    group.encoding = Encoding.join([*encodings, calibrations.encoding.take(problems)])
    group.encoding_index[models] = first_index + np.arange(len(models))
    group.drop_unused_encodings()

    settings_index = plan.problems.settings_index[problems].tolist()
    shown = {
        index: get_chosen_settings(plan.problems.settings[index]) for index in {*settings_index}
    }
    chosen = [*group.chosen]
    for model, index in zip(models.tolist(), settings_index, strict=True):
        chosen[model] = dict(shown[index])
    if plan.links is not None:
        for model, link in zip(models.tolist(), plan.links[problems], strict=True):
            chosen[model] = {**chosen[model], "link": link}
    group.chosen = tuple(chosen)
    group.tally["n_calibrated"][models] = group.tally["n_rows"][models]
    group.outside_counts[models] = 0

    column_count = group.engine.specs.n_columns
    output_count = group.ends.shape[2]
    group.input_ends = _resize_ranges(group.input_ends, column_count)
    group.inlier_range = _resize_ranges(group.inlier_range, output_count + column_count)
    input_ends = _resize_ranges(calibrations.input_ends[:, problems].swapaxes(0, 1), column_count)
    is_input = np.arange(column_count) < calibrations.encoding.input_counts[problems, None, None]
    group.input_ends[models] = np.where(is_input, input_ends, _UNBOUNDED)
    group.ends[models] = calibrations.target_ends[:, problems].swapaxes(0, 1)
    ends = np.concatenate([group.ends[models], group.input_ends[models]], axis=2)
    group.needs_profile[models] = plan.problems.gather_setting("adaptive")[problems]
    is_checked = group.needs_profile[models, None, None]
    group.inlier_range[models] = np.where(is_checked, _widen_ranges(ends, 0.5), _UNBOUNDED)

    rows = update.fit_rows
    by_model = Segments.from_owners(rows.model, len(group.tally))
    for index in np.flatnonzero(np.isin(problems, [*plan.problems.dominant_ranks]) & (models > 0)):
        ranks = plan.problems.dominant_ranks[problems[index]]
        update.dominant_rows.append(rows.number[by_model.get_rows(models[index])[ranks]])
    far = calibrations.outliers.rows.with_rows(np.arange(len(calibrations.outliers.ranks)))
    far = far.take(problems)
    far = far.select(
        calibrations.outliers.has_far_target[far.rows].any(axis=1) & (models[far.owners] > 0)
    )
    positions = by_model.starts[models[far.owners]] + calibrations.outliers.ranks[far.rows]
    earlier = group.outliers[~np.isin(group.outliers, rows.number[np.isin(rows.model, models)])]
    group.outliers = np.union1d(earlier, rows.number[by_model.rows[positions]])


def _resize_ranges(ranges: Floats, column_count: int) -> Floats:
    """Cut (models, 2, columns) to this many columns, or add unbounded ones."""
    padding = np.full((len(ranges), 2, max(column_count - ranges.shape[2], 0)), _UNBOUNDED)
    return np.concatenate([ranges[:, :, :column_count], padding], axis=2)


def _widen_ranges(ranges: Floats, factor: float) -> Floats:
    return ranges + np.sign(_UNBOUNDED) * factor * np.diff(ranges, axis=1)


def _learn_later_rows(update: _Update) -> bool:
    """Train the models that are not refitted. Returns whether a far input was replaced."""
    group = update.group
    rows = update.new_rows.take(~np.isin(update.new_rows.model, update.refitted))
    inputs = group.encode(rows.X, rows.model)
    is_far_input = np.zeros(inputs.shape, bool)
    settings = table_settings(group.params)
    if settings["adaptive"] and settings["drop_outliers"]:
        far_targets = _find_far_cells(
            group, rows.Y, rows.model, group.ends, FAR, group.tally["n_wild"]
        )
        is_outlier = far_targets.any(axis=1)
        group.outliers = np.r_[group.outliers, rows.number[is_outlier]]
        rows = rows.take(~is_outlier)
        inputs = inputs[~is_outlier]
        far_counts = group.outside_counts[:, 1]
        is_far_input = _find_far_cells(
            group, inputs, rows.model, group.input_ends, FAR_INPUT, far_counts
        )
    is_far = is_far_input.any(axis=1)
    for ends, values in (group.ends, rows.Y), (group.input_ends, inputs):
        np.minimum.at(ends[:, 0], rows.model[~is_far], values[~is_far])
        np.maximum.at(ends[:, 1], rows.model[~is_far], values[~is_far])
    pooled = rows.take(group.is_pooled(rows) & ~is_far)
    pooled = pooled._replace(model=0 * pooled.model)
    learned = rows._replace(X=inputs)
    pooled = pooled._replace(X=group.encode(pooled.X, pooled.model))
    _train_rows(group.engine, RowBuffer.join([learned.take(~is_far), pooled]))
    return bool(is_far.any()) and _learn_far_rows(group, learned.take(is_far), is_far_input[is_far])


def _find_far_cells(
    group: ById, values: Floats, models: Integers, ends: Floats, far: float, far_counts: Integers
) -> NDArray[np.bool_]:
    """Only an id's first two far rows count. `far_counts` is by model, and is updated."""
    low, high = _widen_ranges(ends[models], far).swapaxes(0, 1)
    is_far = ((values < low) | (values > high)) & (high > low)
    is_far &= group.tally["n_calibrated"][models, None] >= FEWEST_OTHERS
    far_counts += np.bincount(models[is_far.any(axis=1)], minlength=len(far_counts))
    return is_far & (far_counts[models, None] <= _MAX_FAR_ROWS)


def _learn_far_rows(group: ById, rows: RowBuffer, is_far: NDArray[np.bool_]) -> bool:
    """As `plan_far_rows` does for a fit, but the trial is on copies of the models."""
    models, trial_models = np.unique(rows.model, return_inverse=True)
    trial = group.engine.copy(models)
    _train_rows(trial, rows._replace(model=trial_models))
    inliers = RowBuffer.join(group.buffer)
    inliers = inliers.take(
        np.isin(inliers.model, models) & ~np.isin(inliers.number, group.outliers)
    )
    inliers = inliers.take(~_is_outside(group, inliers))
    inputs = group.encode(inliers.X, inliers.model)
    by_model = Segments.from_owners(np.searchsorted(models, inliers.model), len(models))
    errors = inliers.Y - predict_by_model(trial, inputs, np.searchsorted(models, inliers.model))
    is_replaced = trial.failed.copy()
    for model in np.flatnonzero(by_model.counts).tolist():
        own = by_model.get_rows(model)
        is_replaced[model] |= is_tilted(
            trial.specs, model, inputs[own], errors[own], inliers.weights[own]
        )
    low, high = np.nan_to_num(group.input_ends[rows.model] / 2).swapaxes(0, 1)
    X = np.where(is_far & is_replaced[trial_models, None], low + high, rows.X)
    _train_rows(group.engine, rows._replace(X=X))
    return bool(is_replaced.any())


def _train_rows(engine: Engine, rows: RowBuffer) -> None:
    """`rows.X` must be encoded."""
    if rows.row_count:
        order, spans = group_rows(rows.model)
        weights = rows.weights[slice(None) if order is None else order]
        engine.train(
            engine.load(rows.X, rows.Y, order, weights if (weights != 1).any() else None), spans
        )


def _buffer_rows(update: _Update) -> None:
    """Parts are joined now and then, so that a call's cost does not grow with the buffer."""
    group = update.group
    rows = update.new_rows.take(group.is_retained(update.new_rows))
    if rows.row_count or not group.buffer:
        group.buffer += (rows,)
    if len(group.buffer) > _MAX_BUFFER_PARTS:
        group.buffer = group.buffer[0], RowBuffer.join(group.buffer[1:])
    if 4 * sum(part.row_count for part in group.buffer[1:]) > group.buffer[0].row_count:
        group.buffer = (group.compact_buffer(),)
    if len(update.refitted) or len(group.tally) != len((group._first_rows or [()])[0]):
        group._first_rows = None


def _needs_blend(group: ById) -> bool:
    if group.blend is not None or group.max_complete_rows < MIN_ROWS_ALONE:
        return False
    row_counts = group.tally["n_rows"]
    has_small_ids = ((row_counts > 0) & (row_counts < MIN_ROWS_ALONE)).any()
    return bool(has_small_ids and table_settings(group.params)["adaptive"])
