"""What a segment that outnumbers its dictionary learns from small models and held-out rows."""

from collections.abc import Sequence
from itertools import product
from typing import Any

import numpy as np
from numpy.typing import NDArray

from gpu_krls.engines.interface import Integers
from gpu_krls.training.runner import Runner
from gpu_krls.training.settings import Settings
from gpu_krls.tuning.candidates import add_sparsity
from gpu_krls.tuning.problems import TuningProblems, round_setting
from gpu_krls.tuning.trials import Trial, compute_squared_errors

_TRIAL_DICTIONARY = 500
TRIAL_ROWS = 4000
_PILOT_ROWS = 2000
_ROWS_TO_DRAW_FROM = 20_000
_MIN_ROWS_PER_ENTRY_TO_FOCUS = 1.5
# The penalties that are tried reach the first of these noise levels, and stay below the second.
_HIGH_NOISE = 1e-2
_MAX_NOISE = 100


def list_factors(
    learned: Settings, row_count: int, unit_weight: float, dictionary_size: int
) -> list[tuple[float, float]]:
    """Return multiples of the widths and of the penalty that are worth a trial.

    What the dictionary misses acts as further noise, and many rows may bear narrower widths than
    the chunks on which they were learned.
    """
    widths = [1.0]
    penalties = [1.0]
    if "width" in learned and row_count > 2 * dictionary_size:
        widths.append(0.5)
    if "penalty" in learned and row_count > dictionary_size:
        noise = learned["penalty"] / unit_weight
        largest = max(125, _HIGH_NOISE / noise)
        higher = 5, (5 * largest) ** 0.5, largest
        penalties += [0.2, *(factor for factor in higher if factor * noise < _MAX_NOISE)]
    return list(product(widths, penalties))


def apply_factors(learned: Settings, width: float, penalty: float) -> dict[str, Any]:
    """The threshold and the ridge stay, so that the penalties share a pass."""
    result = dict(learned)
    if width != 1:
        result["width"] = tuple(round_setting(value * width) for value in result["width"])
    if penalty != 1:
        result["penalty"] = round_setting(result["penalty"] * penalty)
    return result


def choose_settings(
    problems: TuningProblems,
    finalists: Sequence[Sequence[Settings]],
    is_validated: NDArray[np.bool_],
    runner: Runner,
) -> list[Settings]:
    """Return each problem's whole settings, with the best of its finalists and their variants."""
    chosen: list[Settings] = [
        {**problems.get_settings(index), **learned[0]} for index, learned in enumerate(finalists)
    ]
    max_sizes = problems.gather_setting("max_dictionary")
    trials = {}
    for index in np.flatnonzero((problems.row_counts > max_sizes) & ~is_validated).tolist():
        sizes = problems.row_counts[index], problems.unit_weights[index], max_sizes[index]
        candidates = [
            limit_dictionary({**chosen[index], **apply_factors(learned, *factors)})
            for learned in finalists[index]
            for factors in list_factors(learned, *sizes)
        ]
        if len(candidates) > 1:
            segment = problems.segments[index]
            trials[index] = Trial.hold_out(problems.calibrations, segment, candidates, TRIAL_ROWS)
    if not trials:
        return chosen
    errors = compute_squared_errors(problems.calibrations, [*trials.values()], runner)
    winners = [
        trial.candidates[squared.sum(axis=1).argmin()]
        for trial, (squared, _) in zip(trials.values(), errors, strict=True)
    ]
    winners = add_sparsity(problems.take(np.array([*trials])), winners)
    for index, winner in zip(trials, winners, strict=True):
        chosen[index] = {**winner, "max_dictionary": chosen[index]["max_dictionary"]}
    return chosen


def draw_entries(problems: TuningProblems, runner: Runner) -> dict[int, Integers]:
    """Return an order of the calibration rows for each problem that has `focus`, and needs it.

    The first rows fill the dictionary, so they are drawn where a small model's errors are large.
    """
    has_focus = np.flatnonzero(problems.gather_setting("focus"))
    pilots = {}
    for index, row_count in zip(has_focus.tolist(), problems.row_counts[has_focus], strict=True):
        settings = problems.get_settings(index)
        if row_count >= _MIN_ROWS_PER_ENTRY_TO_FOCUS * settings["max_dictionary"]:
            pilots[index] = Trial.from_slices(
                problems.calibrations,
                problems.segments[index],
                [limit_dictionary(settings)],
                slice(_PILOT_ROWS),
                slice(_ROWS_TO_DRAW_FROM),
            )
    errors = compute_squared_errors(problems.calibrations, [*pilots.values()], runner)
    orders = {}
    for (index, pilot), ((squared,), size) in zip(pilots.items(), errors, strict=True):
        if size == pilot.candidates[0]["max_dictionary"]:  # Or else the dictionary may never fill.
            keys = np.sqrt(squared) / np.random.default_rng(0).exponential(size=len(squared))
            is_drawn = np.zeros(problems.calibrations.rows.counts[pilot.segment], bool)
            is_drawn[np.argsort(-keys)[: problems.get_settings(index)["max_dictionary"]]] = True
            orders[index] = np.r_[np.flatnonzero(is_drawn), np.flatnonzero(~is_drawn)]
    return orders


def limit_dictionary(settings: Settings) -> Settings:
    return {**settings, "max_dictionary": min(settings["max_dictionary"], _TRIAL_DICTIONARY)}
