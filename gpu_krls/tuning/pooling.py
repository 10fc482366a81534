"""The settings from which the ids of a model start: those that suit many of them together."""

from dataclasses import replace

import numpy as np

from gpu_krls.engines.arrays import move_like, take_rows
from gpu_krls.engines.interface import Array, Floats, Integers
from gpu_krls.preprocessing.calibration import Calibrations, calibrate_segments
from gpu_krls.preprocessing.dataset import Dataset
from gpu_krls.preprocessing.encoding import Encoding
from gpu_krls.preprocessing.segments import Segments
from gpu_krls.training.runner import Runner
from gpu_krls.training.scaling import mean_and_deviation
from gpu_krls.training.settings import Settings
from gpu_krls.tuning.candidates import create_race, run_race
from gpu_krls.tuning.clipping import clip_targets, find_extremes
from gpu_krls.tuning.optimizer import USUAL_STAGES
from gpu_krls.tuning.problems import TuningProblems

_POOLED_ROWS = 2000
_STAGE = USUAL_STAGES[0]._replace(rows=2 * _POOLED_ROWS, steps=20, few=0)


def learn_starts(problems: TuningProblems, runner: Runner) -> dict[int, Settings]:
    """Return the start of each pool, learning as one batch those that are not known yet.

    A pool learns from the longer half of its ids, each a chunk in its own units.
    """
    is_due = problems.shares_start & ~np.isin(problems.pools, [*problems.starts])
    if not is_due.any():
        return dict(problems.starts)
    problems = problems.take(np.flatnonzero(is_due))
    pools, first_member, pool_index = np.unique(problems.pools, True, True)
    members = Segments.from_owners(pool_index, len(pools))
    chunk_lengths = np.zeros(len(pools), np.int64)
    chunks = []
    for index in range(len(pools)):
        segments = problems.segments[members.get_rows(index)]
        counts = problems.calibrations.rows.counts[segments]
        length = chunk_lengths[index] = min(np.sort(counts)[len(counts) // 2], _STAGE.chunk)
        segments = segments[counts >= length]
        chunks.append(segments[:: -(-len(segments) * length // _POOLED_ROWS)])
    chunk_segments = Segments.from_lists(chunks)
    data, feature = _stack_chunks(
        problems, chunk_segments.rows, chunk_lengths[chunk_segments.owners]
    )
    rows = Segments(np.arange(len(data)), chunk_lengths * chunk_segments.counts)
    settings = [{**one, "calibration": None} for one in problems.settings]
    settings_index = problems.settings_index[first_member]
    calibrations = calibrate_segments(data, rows, settings, settings_index)
    calibrations = _keep_units(calibrations, feature, rows.truncate(chunk_lengths))
    pooled = TuningProblems.create(calibrations, settings, settings_index)
    race, candidates = create_race(pooled, rows, np.ones(len(pools)))
    race = race._replace(chunk=chunk_lengths[candidates.problem])
    owners, learned = run_race(pooled, race, candidates, [_STAGE], runner)
    return {**problems.starts, **dict(zip(pools[owners].tolist(), learned, strict=True))}


def _stack_chunks(
    problems: TuningProblems, segments: Integers, lengths: Integers
) -> tuple[Dataset, Integers]:
    """Return these segments' first rows, scaled, and the feature of each column.

    Segments may have different inputs, so each feature gets as many columns as any needs.
    """
    calibrations = problems.calibrations
    rows = calibrations.rows.take(segments).truncate(lengths)
    owners = segments[rows.owners]
    scaling = calibrations.scaling
    X: Array = take_rows(calibrations.X, rows.rows)
    X = (X - move_like(scaling.center[owners], X)) / move_like(scaling.spread[owners], X)
    feature = np.arange(X.shape[1])
    if not calibrations.encoding.is_plain:
        sources, feature = _align_inputs(calibrations.encoding.take(segments))
        sources = move_like(sources[rows.owners], X)
        X = np.where(sources >= 0, np.take_along_axis(X, np.maximum(sources, 0), 1), 0.0)
    targets = calibrations.gather_targets(rows.rows, owners)
    if not problems.is_classifier:
        targets = clip_targets(targets, rows, find_extremes(calibrations, segments).limits)
    return Dataset(X, _standardize_each(targets, rows), np.ones(len(targets))), feature


def _align_inputs(encoding: Encoding) -> tuple[Integers, Integers]:
    """Return (segments, columns): each column's input or -1. Also each column's feature."""
    inputs = encoding.inputs_by_segment
    feature_count = encoding.feature_count
    keys = inputs.owners * feature_count + encoding.feature
    groups = Segments.from_owners(keys, len(inputs) * feature_count)
    column_counts = groups.counts.reshape(len(inputs), feature_count).max(axis=0)
    first_columns = column_counts.cumsum() - column_counts
    sources = np.full((len(inputs), column_counts.sum()), -1)
    columns = first_columns[encoding.feature[groups.rows]] + groups.ranks
    sources[inputs.owners[groups.rows], columns] = inputs.ranks[groups.rows]
    return sources, np.arange(feature_count).repeat(column_counts)


def _standardize_each(Y: Floats, chunks: Segments) -> Floats:
    result = np.empty_like(Y)
    for block in chunks.iterate_blocks(len(Y)):
        values = Y[block.positions]
        mean, std = mean_and_deviation(values, weights=block.is_valid.astype(float))
        result[block.positions] = (values - mean[:, None]) / np.where(std > 0, std, np.inf)[:, None]
    return result


def _keep_units(calibrations: Calibrations, feature: Integers, chunks: Segments) -> Calibrations:
    """The pool's inputs are scaled already, and its rows count as those of one chunk."""
    features = np.tile(feature, (len(chunks), 1))
    scaling = calibrations.scaling
    plain = scaling._replace(
        spread=np.ones_like(scaling.spread),
        variance=scaling.variance * scaling.spread**2,
        feature=features,
    )
    spread = np.where(calibrations.squashed.squash > 0, calibrations.squashed.spread, 1)
    squashed = calibrations.squashed._replace(spread=spread, feature=features)
    encoding = replace(calibrations.encoding, feature=features.ravel())
    return replace(
        calibrations,
        rows=chunks,
        weights=np.ones(len(chunks.rows)),
        encoding=encoding,
        scaling=plain,
        squashed=squashed,
    )
