"""Choose the rows on which each segment's evidence is computed."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from gpu_krls.engines.arrays import make_contiguous, move_like, take_rows
from gpu_krls.engines.interface import Array, Floats, Integers
from gpu_krls.preprocessing.calibration import Calibrations
from gpu_krls.preprocessing.encoder import group_rows_by_level
from gpu_krls.preprocessing.ordering import shuffle_segments
from gpu_krls.preprocessing.segments import Block, Segments, get_max_cells
from gpu_krls.training.arrays import on_host
from gpu_krls.training.scaling import mean_and_deviation
from gpu_krls.tuning.optimizer import Stage
from gpu_krls.tuning.problems import TuningProblems

# Rows are duplicates within this fraction of a typical row's distance to its tenth neighbour.
_DUPLICATE_DISTANCE = 0.05
_NEIGHBOUR_RANK = 10
_PROBE_COUNT = 100
_SCREENING_PROBE_COUNT = 16
_SCREENING_ROWS = 128


def sample_rows(
    problems: TuningProblems, stages: Sequence[Stage], is_screened: bool
) -> tuple[Segments, Floats]:
    """Return each problem's rows in random order, and the weight that one of them stands for.

    The rows are grouped by level if a one-hot feature has many levels.

    With `is_screened`, only segments in whose first rows duplicates show are searched for them.
    """
    calibrations = problems.calibrations
    segments, first_problem, index = np.unique(problems.segments, True, True)
    heavy = problems.heavy_rows.take(segments)
    if not (is_shuffled := problems.gather_setting("adaptive")[first_problem]).all():
        shuffled = heavy.rows[shuffle_segments(heavy)]
        heavy = heavy.with_rows(np.where(is_shuffled[heavy.owners], heavy.rows, shuffled))
    sample = heavy.truncate(stages[-1].rows)
    is_distinct, copy_counts = _find_distinct_rows(calibrations, segments, sample, is_screened)
    sample = sample.select(is_distinct)
    if calibrations.draw_counts is not None and calibrations.draw_counts.max() > 1:
        draws, has_repeats = _sample_draws(problems, segments, stages[-1].rows)
        sample = Segments.join([sample, draws]).take(
            np.arange(len(sample)) + len(sample) * has_repeats
        )
        copy_counts[has_repeats] = 1
    sample = group_rows_by_level(calibrations.X, calibrations.encoding, sample, segments)
    is_truncated = heavy.counts > stages[-1].rows
    if len(extended := np.flatnonzero(is_truncated & calibrations.has_heavy_tails[segments])):
        lists = [
            _insert_tail_rows(
                calibrations, segments[i], heavy.get_rows(i), sample.get_rows(i), stages
            )
            for i in extended.tolist()
        ]
        order = np.arange(len(sample))
        order[extended] = len(sample) + np.arange(len(extended))
        sample = Segments.join([sample, Segments.from_lists(lists)]).take(order)
    return sample.take(index), problems.unit_weights * copy_counts[index]


def _sample_draws(
    problems: TuningProblems, segments: Integers, max_count: int
) -> tuple[Segments, NDArray[np.bool_]]:
    """Return each segment's rows, repeated in proportion to their draws, and whether any repeats.

    On discrete features a classifier's signal lies in how often each label comes.
    """
    calibrations = problems.calibrations
    assert calibrations.draw_counts is not None
    positions = problems.heavy_rows.with_rows(np.flatnonzero(problems.is_heavy_row)).take(segments)
    draw_counts = calibrations.draw_counts[positions.rows]
    totals = positions.reduce(np.add, draw_counts)
    counts = np.minimum(totals, max_count)
    sample = Segments(np.arange(counts.sum()), counts)
    owners = sample.owners
    draws = (totals.cumsum() - totals)[owners] + sample.ranks * totals[owners] // counts[owners]
    drawn = positions.rows[np.searchsorted(draw_counts.cumsum(), draws, "right")]
    rows = calibrations.rows.rows[drawn[shuffle_segments(sample)]]
    return sample.with_rows(rows), totals > positions.counts


def _insert_tail_rows(
    calibrations: Calibrations,
    segment: int,
    rows: Integers,
    sample: Integers,
    stages: Sequence[Stage],
) -> Integers:
    """Only each heavy tail's farthest row can show whether to squash it."""
    X = calibrations.X
    columns = np.flatnonzero(calibrations.squashed.squash[segment])
    center = move_like(calibrations.squashed.center[segment, columns], X)
    values = X[move_like(rows[:, None], X), move_like(columns, X)]
    ranks = np.unique(on_host(np.abs(values - center).argmax(axis=0)))
    count = min(len(sample), stages[0].rows)
    tail_rows = rows[ranks[ranks >= stages[-1].rows][: count // 10]]
    return np.insert(sample, np.arange(len(tail_rows)) * count // max(len(tail_rows), 1), tail_rows)


def _find_distinct_rows(
    calibrations: Calibrations, segments: Integers, sample: Segments, is_screened: bool
) -> tuple[NDArray[np.bool_], Floats]:
    """Rows that all but repeat, as an idle machine's do, look noiseless. So only the first stays.

    Also returns how many rows each of those typically stands for.
    """
    is_distinct = np.ones(len(sample.rows), bool)
    copy_counts = np.ones(len(sample))
    max_cells = 4 * get_max_cells(calibrations.X)
    checked = sample.with_rows(np.arange(len(sample.rows)))
    checked = checked.truncate(np.where(sample.counts > _PROBE_COUNT, sample.counts, 0))
    if is_screened:
        has_duplicates = np.zeros(len(sample), bool)
        screened = checked.truncate(_SCREENING_ROWS)
        for block in screened.iterate_blocks(max_cells / _SCREENING_PROBE_COUNT):
            rows = sample.rows[block.gather(screened.rows)]
            points = _load_points(calibrations, segments, rows, block)
            is_close = _find_close_pairs(points, block, _SCREENING_PROBE_COUNT)
            pair_counts = on_host(is_close.reshape(len(points), -1).sum(axis=1))
            has_duplicates[block.indices] = pair_counts > _SCREENING_PROBE_COUNT
        checked = checked.truncate(checked.counts * has_duplicates)
    for block in checked.iterate_blocks(max_cells / max(checked.counts.max(), 1)):
        positions = checked.rows[block.positions]
        points = _load_points(calibrations, segments, sample.rows[positions], block)
        is_close = _find_close_pairs(points, block, positions.shape[1])
        is_first = on_host(is_close.argmax(axis=2)) >= np.arange(positions.shape[1])
        is_distinct[positions[block.is_valid]] = is_first[block.is_valid]
        counts = np.where(is_first & block.is_valid, on_host(is_close.sum(axis=2)), np.nan)
        copy_counts[block.indices] = np.maximum(np.nanmedian(counts, axis=1), 1)
    return is_distinct, copy_counts


def _load_points(
    calibrations: Calibrations, segments: Integers, rows: Integers, block: Block
) -> Array:
    """Return (segments, length, columns): standardised squashed inputs and first targets."""
    owners = segments[block.indices]
    scaling = calibrations.squashed.take(owners)
    X = take_rows(calibrations.X, rows) - move_like(scaling.center[:, None], calibrations.X)
    if scaling.squash.any():
        squash = move_like(scaling.squash[:, None], X)
        X = np.where(squash > 0, np.arcsinh(X * squash), X)
    targets = calibrations.gather_targets(rows, owners[:, None])[..., :1]
    targets = np.where(np.isnan(targets), scaling.offset[:, None, :1], targets)
    # Contiguous along the rows, over which the moments are taken.
    points = np.concatenate([X.swapaxes(1, 2), move_like(targets.swapaxes(1, 2), X)], axis=1)
    points = make_contiguous(points).swapaxes(1, 2)
    mean, std = mean_and_deviation(points, weights=move_like(block.is_valid.astype(float), X))
    is_used = np.arange(points.shape[2]) < calibrations.encoding.input_counts[owners, None]
    is_used[:, -1] = True
    spread = np.where((std > 0) & move_like(is_used, X), std, np.inf)
    return (points - mean[:, None]) / spread[:, None]


def _find_close_pairs(points: Array, block: Block, row_count: int) -> Array:
    """Return (segments, row_count, length): whether each of the first rows duplicates each row."""
    halves = (points * points).sum(axis=2) / 2
    distances = points[:, :row_count] @ -points.swapaxes(1, 2)  # half the squared ones, in place
    distances += halves[:, :row_count, None]
    distances += np.where(move_like(block.is_valid, points), halves, np.inf)[:, None]
    neighbours = np.partition(distances[:, :_PROBE_COUNT], _NEIGHBOUR_RANK, axis=2)
    typical = np.quantile(on_host(neighbours[..., _NEIGHBOUR_RANK]), 0.9, axis=1)
    limits = _DUPLICATE_DISTANCE**2 * np.maximum(typical, 1e-9)
    return distances <= move_like(limits[:, None, None], points)
