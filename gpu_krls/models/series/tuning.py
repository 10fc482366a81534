"""The widths and the penalty that series' models learn from their own windows.

A few series each learn a width per lag. Many learn those together, and each only its penalty.
Forecasts that are fed back need their far lags too, so those have one width for all.
"""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from gpu_krls.data.ragged import RaggedArray, group_by_length
from gpu_krls.engines.interface import Floats, Integers
from gpu_krls.models.series.windows import Difference, Windows
from gpu_krls.training.jobs import Jobs, Wanted, ranges
from gpu_krls.training.runner import Runner
from gpu_krls.training.scaling import GOLDEN, Scaling
from gpu_krls.training.settings import Settings, scaled_specs
from gpu_krls.tuning.optimizer import USUAL_STAGES, Race, Stage, sparsity_for, tune

_FEW_SERIES, _POOLED_SERIES = 16, 32
_ALONE = tuple(stage._replace(few=0) for stage in USUAL_STAGES)
_AFTER_POOL = Stage(64, 64, 3, 0.75, few=0)
_FIRST_NOISE = 0.3
_CLEARLY = 0.2, 0.6  # per row, in the log of the error: for one step, and for targets that overlap
_NARROW = 1 / 6  # Forecasts that are fed back then stay near what has been seen.
_COARSER = 4  # than a table's threshold, for quicker updates. Fed back, its error would grow.
_NUMBERS_AT_ONCE = 2**22
_PENALTY_FACTORS = 10.0 ** np.array([0, 1, 2, 3, 4, 6])  # The last leaves little but the drift.
_MAX_VALIDATION_ROWS = 1000
_MAX_VALIDATION_DICTIONARY = 100

Shape = tuple[int, Difference]
"""The lags and the difference."""


def _race(
    levels: RaggedArray, shape: Shape, scalings: Scaling, settings: Settings, most: int
) -> tuple[Race, Integers]:
    """An entrant for each series that has windows, on its latest. Also which series those are."""
    (lags, difference), n_outputs = shape, settings["n_outputs"]
    reach = most + lags + sum(difference) + n_outputs - 1
    tails = levels.take_last(reach).pack(sum(difference) + 1)
    windows = Windows(tails.rows, tails.rows, n_outputs, difference)
    origins = np.flatnonzero(windows.learnable_lags() >= lags)
    series = np.searchsorted(tails.ends, origins, "right")
    order = np.argsort(series + (tails.ends[series] - origins) * GOLDEN % 1)
    X, Y, _ = windows.gather(origins[order], lags)
    present, counts = np.unique(series, return_counts=True)
    specs = scaled_specs([settings], 0 * present, scalings.take(present), X.shape[1])
    if X.shape[1] < specs.n_columns:
        X = np.pad(X, [(0, 0), (0, specs.n_columns - X.shape[1])])
    Y -= scalings.offset.take(series, axis=0)
    return Race.of(X, Y, counts, np.arange(len(counts)), specs, (True, False, False)), present


def _with_widths(race: Race, settings: Settings) -> Race:
    """With a rival for each entrant, which learns its widths too. That must clearly pay, since
    windows that overlap flatter a narrow kernel.
    """
    if "width" not in settings["open"]:
        return race
    count, clearly = len(race.problem), _CLEARLY[race.jobs.specs.n_outputs > 1]
    both = race.take(np.r_[:count, :count])
    both.is_free[:count, 2], both.handicap[:count] = True, clearly * race.n_rows
    return both._replace(feature=both.feature * (not settings["recursive"]))


def _pooled(race: Race, settings: Settings, runner: Runner) -> Floats:
    """The factors that suit the longer half of these series together. Each is a chunk."""
    (X, Y, *_), specs, counts = race.jobs.data, race.jobs.specs, race.n_rows
    count = int(np.quantile(counts, 0.5, method="higher"))
    chosen = np.flatnonzero(counts >= count)
    rows, own = ranges(race.jobs.start[chosen], 0 * chosen + count), chosen.repeat(count)
    X, one = (X[rows] - specs.center[own]) * specs.inverse_width[own], specs.take([0])
    one = replace(one, center=0 * X[:1], inverse_width=1 + 0 * X[:1], penalty=one.ridge)
    pool = Race.of(X, Y[rows], np.array([len(rows)]), np.array([0]), one, race.is_free[0])
    stage = _ALONE[0]._replace(rows=len(rows), chunk=count)
    return tune(_with_widths(pool, settings), [stage], runner)[1]


def with_learned(
    levels: RaggedArray,
    shapes: Sequence[Shape],
    scalings: Scaling,
    pools: Integers,
    settings: Settings,
    runner: Runner,
    primary_count: int,
) -> Scaling:
    """The stacked scalings, changed to hold what each series has learned.

    Only series with the same number in `pools` may learn from one another. Those from index
    `primary_count` on are variants of earlier ones, with the same shape and pool. They do not
    count towards a pool's size or its widths.
    """
    spread, noise, groups = scalings.spread, scalings.learned[:, 0], dict[tuple, list[int]]()
    noise[:] = _FIRST_NOISE
    if "width" in settings["open"] and settings["recursive"]:
        spread *= _NARROW
    pools = np.where(np.bincount(pools[:primary_count])[pools] > _FEW_SERIES, pools, -1)
    for number, key in enumerate(zip(shapes, pools.tolist(), strict=True)):
        groups.setdefault(key, []).append(number)

    def race_of(members: Integers, most: int) -> tuple[Race, Integers]:
        return _race(
            levels.take(members), shapes[members[0]], scalings.take(members), settings, most
        )

    def learn(members: Integers, factors: Floats) -> None:
        noise[members] *= factors[:, 0]
        spread[members] /= factors[:, 2:]

    for (_, pool), numbers in groups.items():
        members, stages = np.array(numbers), _ALONE if pool < 0 else (_AFTER_POOL,)
        if pool >= 0:
            primaries = members[members < primary_count]
            race, present = race_of(primaries[:: -(-len(primaries) // _POOLED_SERIES)], 100)
            if len(present):
                learn(members, _pooled(race, settings, runner))
        n_numbers = len(members) * stages[-1].rows * (spread.shape[1] + settings["n_outputs"])
        for block in np.array_split(members, min(1 + n_numbers // _NUMBERS_AT_ONCE, len(members))):
            race, present = race_of(block, stages[-1].rows)
            race = _with_widths(race, settings) if pool < 0 else race
            if len(present):
                learn(block[present], tune(race, stages, runner)[1])
    coarser = 1 if settings["recursive"] else _COARSER
    scalings.learned[:, 1:] = np.column_stack(sparsity_for(coarser * noise))
    if "penalty" not in settings["open"]:  # The noise then only helped to find the widths.
        scalings.learned[:] = np.nan
    return scalings


def _compute_loo_errors(
    race: Race, scalings: Scaling, settings: Settings, runner: Runner
) -> Floats:
    """Return (series, penalty factors): leave-one-out errors over the targets' mean square.

    `race` and `scalings` have a row per series. A series' penalties share one pass.
    """
    jobs = race.jobs
    owners = np.arange(len(jobs.specs)).repeat(len(_PENALTY_FACTORS))
    specs = scaled_specs([settings], 0 * owners, scalings.take(owners), jobs.specs.n_inputs[owners])
    penalties = specs.penalty * np.tile(_PENALTY_FACTORS, len(jobs.specs))
    sizes = np.minimum(specs.max_dictionary, _MAX_VALIDATION_DICTIONARY)
    offsets = jobs.specs.offset[owners]
    specs = replace(specs, penalty=penalties, max_dictionary=sizes, offset=offsets)
    starts = jobs.start[owners]
    stops = jobs.stop[owners]
    jobs = Jobs.staged(jobs.data, specs, starts, stops, starts, stops, False)
    errors = runner.run(jobs, Wanted("errors", leaves_out=True)).squared.mean(axis=1)
    return np.where(np.isnan(errors), np.inf, errors).reshape(-1, len(_PENALTY_FACTORS))


def validate_penalties(
    levels: RaggedArray,
    shapes: Sequence[Shape],
    scalings: Scaling,
    settings: Settings,
    runner: Runner,
) -> tuple[Floats, Floats]:
    """Return the best factor for each series' penalty, and its leave-one-out error.

    The factor is 1 if the penalty is not tuned. The error is infinite if a series has no windows.
    """
    errors = np.full((len(levels), len(_PENALTY_FACTORS)), np.inf)
    indices_by_shape = {shape: index for index, shape in enumerate(dict.fromkeys(shapes))}
    shape_indices = np.array(list(map(indices_by_shape.get, shapes)))
    max_rows = _NUMBERS_AT_ONCE // (scalings.spread.shape[1] + settings["n_outputs"])
    row_counts = np.minimum(levels.counts, _MAX_VALIDATION_ROWS)
    for shape, shape_index in indices_by_shape.items():
        members = np.flatnonzero(shape_indices == shape_index)
        for indices in group_by_length(row_counts[members], max_rows):
            block = members[indices]
            race, present = _race(
                levels.take(block), shape, scalings.take(block), settings, _MAX_VALIDATION_ROWS
            )
            if len(present):
                block = block[present]
                errors[block] = _compute_loo_errors(race, scalings.take(block), settings, runner)
    if "penalty" not in settings["open"]:
        errors = errors[:, :1]
    return _PENALTY_FACTORS[errors.argmin(axis=1)], errors.min(axis=1)
