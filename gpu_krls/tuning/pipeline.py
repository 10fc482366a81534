"""From calibrated segments to trained models, for fits, ids, targets and a sweep's folds."""

from dataclasses import dataclass, replace
from functools import partial

import numpy as np
from numpy.typing import NDArray

from gpu_krls.engines.arrays import take_rows
from gpu_krls.engines.base import Engine
from gpu_krls.engines.cost import online_cost
from gpu_krls.engines.direct.fit import fit_models
from gpu_krls.engines.interface import Floats, Integers, ModelSpecs, Rows
from gpu_krls.preprocessing.segments import Segments, concatenate_each
from gpu_krls.training.arrays import on_host
from gpu_krls.training.runner import Runner
from gpu_krls.training.settings import is_tuned
from gpu_krls.tuning.classification import compare_with_one_width, learn_links
from gpu_krls.tuning.far_rows import insert_far_rows, plan_far_rows
from gpu_krls.tuning.pooling import learn_starts
from gpu_krls.tuning.problems import TuningProblems, create_specs
from gpu_krls.tuning.robust import learn_finalists
from gpu_krls.tuning.validation import choose_settings, draw_entries

_MAX_PILOT_ROWS = 4000  # that an estimate of the cost is given


@dataclass(frozen=True)
class TrainingPlan:
    """What each problem's model learns, in order."""

    problems: TuningProblems  # with nothing left to tune
    lists: Segments  # of rows. Problems share a list where they can.
    weights: Floats  # by position in `lists`
    list_index: Integers  # by problem
    has_replaced_input: NDArray[np.bool_]
    links: Floats | None  # by problem, for a classifier

    def create_specs(self, indices: Integers) -> ModelSpecs:
        problems = self.problems
        settings_index = problems.settings_index[indices]
        segments = problems.segments[indices]
        return create_specs(problems.calibrations, segments, problems.settings, settings_index)

    def create_engine(self, indices: Integers, runner: Runner, later_row_count: int = 0) -> Engine:
        """Return empty models for these problems, on the device that suits their training."""
        specs = self.create_specs(indices)
        list_index = self.list_index[indices]

        def get_inputs(model: int) -> Floats:
            rows = self.lists.get_rows(list_index[model])[:_MAX_PILOT_ROWS]
            return on_host(take_rows(self.problems.calibrations.X, rows))

        row_counts = self.lists.counts[list_index] + later_row_count
        estimate = partial(online_cost, specs, row_counts, get_inputs)
        return runner.engine(specs, self.problems.get_settings(indices[0])["precision"], estimate)

    def train(
        self,
        engine: Engine,
        indices: Integers,
        runner: Runner,
        models: Integers | None = None,
        progress_fraction: float = 0,
    ) -> None:
        """Train the empty `models` of `engine`, or all its models, on these problems."""
        list_index = self.list_index[indices]
        positions = self.lists.get_positions(list_index)
        lists = Segments(self.lists.rows[positions], self.lists.counts[list_index])
        segments = self.problems.segments[indices].repeat(lists.counts)
        X, Y, rows = self.problems.calibrations.create_table(lists.rows, segments)
        if (padding := engine.specs.n_columns - X.shape[1]) > 0:
            X = np.pad(X, [(0, 0), (0, padding)])
        weights = self.weights[positions]
        index: Integers | None = rows
        if engine.device == "cpu":  # Its loops would wait for each row of a shuffled table.
            X, Y, index = take_rows(X, rows), take_rows(Y, rows), None
        samples = runner.load(engine, X, Y, index, weights if (weights != 1).any() else None)
        spans = Rows(lists.starts, lists.starts + lists.counts, models=models)
        report = runner.progress and partial(runner.report, progress_fraction / len(lists.rows))
        fit_models(engine, samples, spans, runner.solver, report)


def tune_settings(
    problems: TuningProblems, runner: Runner, progress_fraction: float = 0
) -> TuningProblems:
    """Return the problems with values for their open settings, and with their pools' starts."""
    needs_tuning = np.array([*map(is_tuned, problems.settings)])[problems.settings_index]
    if not len(indices := np.flatnonzero(needs_tuning)):
        runner.report(progress_fraction)
        return problems
    members = problems.take(indices).drop_unused_settings()
    members = replace(members, starts=learn_starts(members, runner))
    finalists = learn_finalists(members, runner, progress_fraction)
    chosen = choose_settings(members, finalists.learned, finalists.is_validated, runner)
    chosen = compare_with_one_width(members, chosen, runner)
    settings_index = problems.settings_index.copy()
    settings_index[indices] = len(problems.settings) + np.arange(len(indices))
    settings = [*problems.settings, *chosen]
    return replace(
        problems,
        settings=settings,
        settings_index=settings_index,
        starts=members.starts,
        dominant_ranks=finalists.dominant_ranks,
    )


def plan_training(
    problems: TuningProblems, runner: Runner, learns_links: bool = True
) -> TrainingPlan:
    """Order the rows of problems that have nothing left to tune."""
    links = learn_links(problems, runner) if learns_links else None
    orders = draw_entries(problems, runner)
    calibrations, far_rows, has_replaced_input = plan_far_rows(problems, runner)
    lists, order = concatenate_each(calibrations.rows, calibrations.later)
    weights = np.r_[calibrations.weights, calibrations.later_weights][order]
    list_index = problems.segments.copy()
    further_rows: list[Integers] = []
    further_weights = []
    for index in sorted({*orders, *far_rows}):
        segment = problems.segments[index]
        own = [lists.get_rows(segment), weights[lists.get_slice(segment)]]
        count = calibrations.rows.counts[segment]
        for side, values in enumerate(own):
            first = values[orders[index]] if index in orders else values[:count]
            if index in far_rows:
                first = insert_far_rows(first, far_rows[index][side], problems.get_settings(index))
            own[side] = np.r_[first, values[count:]]
        list_index[index] = len(lists) + len(further_rows)
        further_rows.append(own[0])
        further_weights.append(own[1])
    if further_rows:
        lists = Segments.join([lists, Segments.from_lists(further_rows)])
        weights = np.concatenate([weights, *further_weights])
    problems = replace(problems, calibrations=calibrations)
    return TrainingPlan(problems, lists, weights, list_index, has_replaced_input, links)


def split_engine(engine: Engine, models: Integers) -> Engine:
    """Return an engine of these models alone, with no more columns than they read."""
    if len(models) == len(engine.specs) and engine.specs.n_inputs.max() == engine.specs.n_columns:
        return engine
    part = engine.copy(models)
    columns = slice(part.specs.n_inputs.max())
    names = "inverse_width", "inverse_spread", "center", "squash"
    arrays = {name: getattr(part.specs, name)[:, columns].copy() for name in names}
    part.change_settings(replace(part.specs, **arrays))
    return part
