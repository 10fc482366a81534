"""A sweep's folds as segments, which are calibrated, tuned and planned as those of a fit are."""

from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from gpu_krls.engines.interface import Integers
from gpu_krls.preprocessing.calibration import Calibrations, calibrate_segments
from gpu_krls.preprocessing.segments import Segments, concatenate_each
from gpu_krls.selection.fold_table import FoldTable
from gpu_krls.selection.table_views import View, Views
from gpu_krls.training.jobs import Family, Fold, Jobs, fold_jobs
from gpu_krls.training.settings import Settings, check_width_count
from gpu_krls.tuning.pipeline import TrainingPlan
from gpu_krls.tuning.problems import TuningProblems


class FoldOptions(NamedTuple):
    has_own_models: bool = False  # Each output is a fold of its own.
    learns_test: bool = False  # A fold learns its test rows after its training rows.
    is_single_pass: bool = False  # The test rows are training rows, and are left out singly.
    scores_train: bool = False


@dataclass(frozen=True)
class FoldBatch:
    """Segments whose tables have the same features. Each is one fold, for one family."""

    calibrations: Calibrations
    family: Integers
    fold: Integers  # an index into the FoldTable
    test: Segments  # These two index the calibrations' table.
    scored_train: Segments
    feature_count: int

    def create_problems(
        self,
        settings: Sequence[Settings],
        family_by_candidate: Integers,
        candidates: Integers,
        is_selected: NDArray[np.bool_] | None = None,
    ) -> TuningProblems:
        """Return a problem for each candidate and selected fold.

        Its `settings_index` is its candidate.
        """
        segments = np.arange(len(self.fold))
        if is_selected is not None:
            segments = segments[is_selected[self.fold]]
        by_family = Segments.from_owners(self.family[segments], family_by_candidate.max() + 1)
        pairs = by_family.take(family_by_candidate[candidates])
        for candidate in candidates[pairs.counts > 0].tolist():
            check_width_count(settings[candidate]["width"], self.feature_count)
        settings_index = candidates[pairs.owners]
        return TuningProblems.create(
            self.calibrations, settings, settings_index, segments[pairs.rows]
        )

    def create_jobs(
        self, plan: TrainingPlan, indices: Integers, test: Segments, is_online: bool
    ) -> tuple[Jobs, Integers, Integers]:
        """Return a job for each of these problems, and each job's settings index and segment.

        The problems must have the same targets.
        """
        problems = plan.problems.take(indices)
        calibrations = problems.calibrations
        squashes = problems.gather_setting("squash").astype(bool)
        list_index = plan.list_index[indices]
        # Candidates that learn the same rows with the same scaling share a Fold.
        _, first, group = np.unique(2 * list_index + squashes, True, True)
        groups = Segments.from_owners(group, len(first))
        segments = problems.segments[first]
        scalings = calibrations.get_scaling(segments, squashes[first])
        input_counts = calibrations.encoding.input_counts[segments].tolist()
        families: dict[Hashable, Family] = {}
        for index, segment in enumerate(segments.tolist()):
            rows = plan.lists.get_slice(list_index[first[index]])
            fold = Fold(
                split=segment,
                train=plan.lists.rows[rows],
                test=test.get_rows(segment),
                scaling=scalings.take(index),
                weights=plan.weights[rows],
            )
            members = problems.settings_index[groups.get_rows(index)]
            key = members.tobytes(), input_counts[index]
            families.setdefault(key, (members, input_counts[index], []))[2].append(fold)
        Y = calibrations.get_targets(segments[0])
        return fold_jobs(calibrations.X, Y, problems.settings, families.values(), is_online)


def calibrate_folds(
    views: Views, folds: FoldTable, families: Sequence[Settings], options: FoldOptions
) -> list[FoldBatch]:
    """Calibrate every fold for every family. Only a Pipeline's steps can make several batches."""
    groups: dict[Hashable, list[tuple[int, Integers, View]]] = {}
    all_views = views.create_views(families, folds, options.learns_test, options.scores_train)
    for family_index, indices, view in all_views:
        key = view.data.X.shape[1], view.data.categories
        groups.setdefault(key, []).append((family_index, indices, view))
    batches = []
    for members in groups.values():
        family = np.concatenate([np.full(len(indices), one) for one, indices, _ in members])
        fold = np.concatenate([indices for _, indices, _ in members])
        table = View.join([view for *_, view in members])
        outputs = folds.output[fold] if options.has_own_models else None
        if outputs is not None:
            table = table.drop_missing_targets(outputs)
        calibrations, test, scored_train = _calibrate(table, families, family, outputs, options)
        feature_count = table.data.X.shape[1]
        batches.append(FoldBatch(calibrations, family, fold, test, scored_train, feature_count))
    return batches


def _calibrate(
    table: View,
    families: Sequence[Settings],
    family: Integers,
    outputs: Integers | None,
    options: FoldOptions,
) -> tuple[Calibrations, Segments, Segments]:
    """Also returns the test rows and the scored training rows, in the calibrations' table."""
    data, train, test, scored_train = table
    arguments = data, train, families, family, outputs
    if options.is_single_pass:
        calibrations = calibrate_segments(*arguments, merges_duplicates=False)
        test = test.with_rows(calibrations.train.rows[_locate_rows(test, train)])
        return calibrations, test, test
    if options.learns_test:
        calibrations = calibrate_segments(*arguments, later=test)
        test = _take_last(calibrations.later, test.counts)
        return calibrations, test, test
    scored = concatenate_each(test, scored_train)[0]
    calibrations = calibrate_segments(*arguments, scored=scored)
    scored = calibrations.scored
    return calibrations, scored.truncate(test.counts), _take_last(scored, scored_train.counts)


def _take_last(segments: Segments, counts: Integers) -> Segments:
    return segments.select(segments.ranks >= (segments.counts - counts)[segments.owners])


def _locate_rows(subset: Segments, segments: Segments) -> Integers:
    """Return where each of a segment's `subset` lies in `segments.rows`, which ascend within it."""
    stride = segments.rows.max() + 1
    keys = segments.owners * stride + segments.rows
    return np.searchsorted(keys, subset.owners * stride + subset.rows)


def substitute_settings(
    problems: TuningProblems, folds: Integers, learned: Mapping[int, Mapping[int, Settings]]
) -> tuple[TuningProblems, Integers]:
    """Give each problem what its candidate has `learned` on its fold, if anything.

    Also returns the candidate of each of the new problems' settings.
    """
    candidates = problems.settings_index
    indices = np.flatnonzero(np.isin(candidates, [*learned]))
    pairs = zip(candidates[indices].tolist(), folds[indices].tolist(), strict=True)
    settings = [*problems.settings, *(learned[candidate][fold] for candidate, fold in pairs)]
    settings_index = candidates.copy()
    settings_index[indices] = np.arange(len(problems.settings), len(settings))
    owners = np.r_[np.arange(len(problems.settings)), candidates[indices]]
    return replace(problems, settings=settings, settings_index=settings_index), owners
