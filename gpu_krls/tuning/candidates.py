"""The candidates from which a table's settings are learned, and what they have learned."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import product
from typing import Any, NamedTuple, Self

import numpy as np
from numpy.typing import NDArray

from gpu_krls.engines.arrays import take_rows
from gpu_krls.engines.interface import Floats, Integers
from gpu_krls.engines.kinds import KERNELS
from gpu_krls.preprocessing.segments import Segments
from gpu_krls.training.jobs import Data
from gpu_krls.training.runner import Runner
from gpu_krls.training.settings import Settings, scaled_specs
from gpu_krls.tuning.clipping import clip_targets
from gpu_krls.tuning.optimizer import (
    ID_STAGES,
    SEARCH_STAGES,
    USUAL_STAGES,
    Race,
    Stage,
    sparsity_for,
    tune,
)
from gpu_krls.tuning.problems import TuningProblems, round_setting
from gpu_krls.tuning.sampling import sample_rows

_FIRST_NOISE = 0.02
_CLEAN_NOISE = 1e-5
_FIRST_LINEAR = 0.3
_KERNELS = ("gaussian", "matern52", "manhattan")  # The smoother needs the smaller dictionary.
# Offsets to the loss, which settle near ties. The last two are per row: a far input can mislead a
# model that does not squash it, and a narrow kernel can pass for noise.
_ROUGHNESS_OFFSET = 1.0
_UNSQUASHED_OFFSET = 0.03
_NARROW_OFFSET = 0.05
# From so many rows, held-out rows choose among the kernels whose loss per row is this close.
_MIN_ROWS_TO_VALIDATE_KERNELS = 4000
_LOSS_TOLERANCE = 0.2
_MAX_FEATURES_FOR_NARROW = 6
_MAX_IDS_AT_FULL_BUDGET = 16
_MIN_ROWS_TO_START_ALONE = 200
_MAX_TARGET_EXPONENT = 100  # Squares of targets within 10 to this power stay in range.
_LEARNED_NAMES = ("kernel", "squash", "width", "penalty", "linear")


class Candidates(NamedTuple):
    """Each is one way to model a problem, with the values that it starts from."""

    problem: Integers
    kernel: NDArray[np.str_]
    squash: NDArray[np.bool_]
    width: Floats  # (candidates, features)
    penalty: Floats
    linear: Floats
    loss_offset: Floats  # per row
    kernel_rank: Integers

    def take(self, indices: Any) -> Self:
        return type(self)._make([values[indices] for values in self])


def learn_settings(
    problems: TuningProblems, runner: Runner, progress_fraction: float = 0, is_search: bool = False
) -> list[list[dict[str, Any]]]:
    """Return what each problem's best candidates have learned. A search gets each kernel's best."""
    pools = problems.pools + 1
    id_counts = np.bincount(pools, problems.shares_start & ~problems.is_clipped)[pools]
    has_many_ids = ((id_counts > _MAX_IDS_AT_FULL_BUDGET) | problems.is_brief) & (not is_search)
    results: list[list[dict[str, Any]]] = [[] for _ in range(len(problems))]
    for is_brief in np.unique(has_many_ids).tolist():
        indices = np.flatnonzero(has_many_ids == is_brief)
        members = problems.take(indices)
        stages = SEARCH_STAGES if is_search else ID_STAGES if is_brief else USUAL_STAGES
        rows, unit_weights = sample_rows(members, stages, is_brief)
        race, candidates = create_race(members, rows, unit_weights)
        race.slack[:] += np.inf if is_search else 0
        fraction = progress_fraction * len(members) / len(problems)
        owners, learned = run_race(members, race, candidates, stages, runner, fraction)
        learned = add_sparsity(members.take(owners), learned)
        for index, settings in zip(indices[owners].tolist(), learned, strict=True):
            results[index].append(settings)
    return results


def create_race(
    problems: TuningProblems, rows: Segments, unit_weights: Floats
) -> tuple[Race, Candidates]:
    """Each problem has a segment of `rows`, of which each row stands for its unit weight."""
    calibrations = problems.calibrations
    candidates = _create_candidates(problems, unit_weights)
    owners = candidates.problem
    segments = problems.segments[owners]
    scaling = calibrations.get_scaling(segments, candidates.squash)
    placeholders = {"width": 1.0, "penalty": 1.0, "in_radii": False}
    settings = [{**one, **placeholders} for one in problems.settings]
    input_counts = calibrations.encoding.input_counts[segments]
    specs = scaled_specs(settings, problems.settings_index[owners], scaling, input_counts)
    specs = replace(
        specs,
        kernel=np.array([KERNELS[name].id for name in candidates.kernel.tolist()]),
        inverse_width=specs.inverse_width
        / np.take_along_axis(candidates.width, scaling.feature, 1),
        penalty=candidates.penalty / unit_weights[owners],
        linear=candidates.linear,
    )
    is_free = np.column_stack([*map(problems.is_open, ("penalty", "linear", "width"))])[owners]
    row_segments = problems.segments[rows.owners]
    magnitudes = np.log10(
        np.abs(calibrations.target_ends[:, problems.segments]).max(axis=0) + 1e-300
    )
    is_in_range = (np.abs(magnitudes) < _MAX_TARGET_EXPONENT).all()
    if specs.n_outputs == 1 and is_in_range and problems.target_limits is None:
        # One target's unit does not change its best settings, so the table serves as it is.
        data = Data(*calibrations.create_table(rows.rows, row_segments), np.empty(0))
        race = Race.from_data(data, rows.counts, owners, specs, is_free)
    else:
        Y = calibrations.gather_targets(rows.rows, row_segments)
        centred = np.nan_to_num(Y - calibrations.scaling.offset[row_segments])
        if problems.target_limits is not None:
            clipped = clip_targets(Y, rows, problems.target_limits)
            centred = np.where(problems.is_clipped[rows.owners, None], clipped, centred)
        X = take_rows(calibrations.X, rows.rows)
        race = Race.of(X, centred, rows.counts, owners, specs, is_free)
    max_sizes = problems.gather_setting("max_dictionary")
    min_counts = np.maximum(_MIN_ROWS_TO_VALIDATE_KERNELS, max_sizes + 1)
    loss_offset: Any = _ROUGHNESS_OFFSET * candidates.kernel_rank
    loss_offset += rows.counts[owners] * candidates.loss_offset
    loss_tolerance = _LOSS_TOLERANCE * (problems.row_counts >= min_counts)[owners]
    race = race._replace(feature=scaling.feature, handicap=loss_offset, slack=loss_tolerance)
    return race, candidates


def run_race(
    problems: TuningProblems,
    race: Race,
    candidates: Candidates,
    stages: Sequence[Stage],
    runner: Runner,
    progress_fraction: float = 0,
) -> tuple[Integers, list[dict[str, Any]]]:
    """Return the problem of each candidate that lasts, and its values for the open settings."""
    survivors, factors = tune(race, stages, runner, progress_fraction)
    result = candidates.take(survivors)
    # Every input of a feature has the same factor. Padding has that of feature 0.
    width_factors = np.ones_like(result.width)
    np.put_along_axis(width_factors, race.feature[survivors], factors[:, 2:], 1)
    columns = {
        "kernel": result.kernel.tolist(),
        "squash": result.squash.tolist(),
        "width": [(*map(round_setting, row),) for row in (result.width / width_factors).tolist()],
        "penalty": [*map(round_setting, (result.penalty * factors[:, 0]).tolist())],
        "linear": [*map(round_setting, (result.linear * factors[:, 1]).tolist())],
    }
    learned = []
    for index, problem in enumerate(result.problem.tolist()):
        open_names = problems.get_settings(problem)["open"]
        learned.append({n: columns[n][index] for n in _LEARNED_NAMES if n in open_names})
    return result.problem, learned


def add_sparsity(problems: TuningProblems, learned: Sequence[Settings]) -> list[dict[str, Any]]:
    """Add a threshold and a ridge to suit each penalty, where all three are open."""
    results = [dict(settings) for settings in learned]
    is_due = problems.gather_setting("adaptive")
    for name in "penalty", "threshold", "ridge":
        is_due = is_due & problems.is_open(name)
    if not len(indices := np.flatnonzero(is_due)):
        return results
    settings = [{**problems.get_settings(index), **learned[index]} for index in indices.tolist()]
    variances = _sum_feature_variances(problems)[indices]
    widths = np.empty(variances.shape)
    for row, one in zip(widths, settings, strict=True):
        row[:] = one["width"]
    linear, penalty = np.array([(one["linear"], one["penalty"]) for one in settings], float).T
    # Rounding grows with the rows, and with the values that the kernel's linear part takes.
    magnitudes = 1 + linear * (variances / widths**2).sum(axis=1)
    rounding = np.minimum(problems.row_counts[indices], 1000) * np.maximum(magnitudes / 100, 1)
    pairs = np.column_stack(sparsity_for(penalty / problems.unit_weights[indices], rounding))
    for index, (threshold, ridge) in zip(indices.tolist(), pairs.tolist(), strict=True):
        sparsity = {"threshold": round_setting(threshold), "ridge": round_setting(ridge)}
        results[index] |= sparsity | {"adaptive": True}
    return results


def _sum_feature_variances(problems: TuningProblems) -> Floats:
    """Return (problems, features): the variance of each feature's scaled inputs together."""
    scaling = problems.calibrations.scaling
    variances = np.zeros((len(scaling.feature), problems.calibrations.encoding.feature_count))
    np.add.at(variances, (np.arange(len(variances))[:, None], scaling.feature), scaling.variance)
    return variances[problems.segments]


def _create_candidates(problems: TuningProblems, unit_weights: Floats) -> Candidates:
    """In the order of their problems. One that starts from its pool's settings comes first."""
    variances = _sum_feature_variances(problems)
    groups = Segments.from_owners(problems.settings_index, len(problems.settings))
    parts = []
    for index in np.flatnonzero(groups.counts).tolist():
        members = groups.get_rows(index)
        arguments = problems, problems.settings[index], members, variances[members]
        for part, is_selected in _generate_starts(*arguments, unit_weights[members]):
            parts.append(part.take(is_selected))
    candidates = Candidates._make(map(np.concatenate, zip(*parts, strict=True)))
    return candidates.take(np.argsort(candidates.problem, kind="stable"))


def _generate_starts(
    problems: TuningProblems,
    settings: Settings,
    members: Integers,
    variances: Floats,
    unit_weights: Floats,
) -> Iterator[tuple[Candidates, NDArray[np.bool_]]]:
    """Yield a candidate for each of `members`, which have `settings`, and which of them take it."""
    feature_count = variances.shape[1]
    row_counts = problems.row_counts[members]
    has_heavy_tails = problems.calibrations.has_heavy_tails[problems.segments[members]]
    is_squash_open = settings["squash"] == "auto"
    first_squash = has_heavy_tails if is_squash_open else np.full(len(members), settings["squash"])
    squashes: list[tuple[NDArray, Any]] = [(first_squash, True)]
    if is_squash_open:
        squashes.append((np.zeros(len(members), bool), has_heavy_tails))

    def create(squash: NDArray, loss_offset: float, kernel_rank: Any, **values: Any) -> Candidates:
        values = {
            name: v if name in settings["open"] else settings[name] for name, v in values.items()
        }
        return Candidates(
            problem=members,
            kernel=np.full(len(members), values["kernel"]),
            squash=squash,
            width=np.full(variances.shape, values["width"], float),
            penalty=np.full(len(members), values["penalty"], float),
            linear=np.full(len(members), values["linear"], float),
            loss_offset=loss_offset + _UNSQUASHED_OFFSET * ~squash,
            kernel_rank=np.full(len(members), kernel_rank),
        )

    kernels = _KERNELS if "kernel" in settings["open"] else (settings["kernel"],)
    has_start = problems.shares_start[members]
    start_rank = np.full(len(members), -1)
    if has_start.any():
        pools, pool_index = np.unique(problems.pools[members[has_start]], return_inverse=True)
        starts = [{**settings, **problems.starts[pool]} for pool in pools.tolist()]
        index = np.zeros(len(members), np.int64)
        index[has_start] = pool_index
        values: dict[str, Any] = {
            name: np.array([one[name] for one in starts])[index]
            for name in _LEARNED_NAMES
            if name != "squash"
        }
        values["penalty"] = values["penalty"] * unit_weights
        start_rank[has_start] = np.array([kernels.index(one["kernel"]) for one in starts])[
            pool_index
        ]
        for squash, is_selected in squashes:
            yield create(squash, 0, 0, **values), has_start & is_selected

    starts_alone = ~has_start | (row_counts >= _MIN_ROWS_TO_START_ALONE)
    units = np.sqrt(np.where(settings["scale"] | (variances == 0), 1, variances))
    linear = _FIRST_LINEAR * bool(settings["linear"])
    wide = 2 * feature_count**0.5
    # The pool's kernel takes the first rank.
    ranks = [
        np.where(rank == start_rank, 0, rank + (rank < start_rank)) for rank in range(len(kernels))
    ]
    for (rank, kernel), (squash, is_selected) in product(enumerate(kernels), squashes):
        width = (4 * feature_count if kernel == "manhattan" else wide) * units
        values = {"kernel": kernel, "width": width, "penalty": _FIRST_NOISE * unit_weights}
        yield create(squash, 0, ranks[rank], linear=linear, **values), starts_alone & is_selected
    if "width" in settings["open"] and feature_count <= _MAX_FEATURES_FOR_NARROW:
        # To a wide kernel fine detail is mere noise, so one starts as narrow as the rows lie apart.
        narrow = 3 * np.minimum(row_counts, USUAL_STAGES[0].chunk) ** (-1 / feature_count)
        values = {"kernel": kernels[0], "width": narrow[:, None] * units}
        values |= {"penalty": _CLEAN_NOISE * unit_weights, "linear": linear * (narrow / wide) ** 2}
        yield create(first_squash, _NARROW_OFFSET, ranks[0], **values), starts_alone
