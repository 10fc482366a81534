"""What each rule of an AutoForecaster gains: its scores, and the tests that fail, without it."""

import inspect
import os
import re
import subprocess
import sys
import warnings
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from pkgutil import resolve_name
from typing import Any
from unittest import mock

import numpy as np

from bench.forecasts import collections, coverage
from bench.gpu_check import ROOT
from bench.harness import Row, Run
from gpu_krls import AutoForecaster, DataWarning
from gpu_krls.models.auto import preparation


def _first(value: Any, *_: Any) -> Any:
    return value


def _zeros(z: Any, *_: Any) -> Any:
    return np.zeros(z.shape)


def _always(value: Any) -> Callable[..., Any]:
    return lambda *_: value


def _added_shifts(z: Any, *more: Any) -> Any:
    return z + preparation._level_shifts(z, *more)[0]


_NO_CORRECTION = {"recipe._PENALTY": 1e9}
_NO_SHARP = {"feedback._FEWEST_VALUES": np.inf}
# The names in gpu_krls.models.auto that switch each off, and what is put in their place.
RULES: dict[str, dict[str, Any]] = {
    "nothing": {},
    "all KRLS models": _NO_CORRECTION | _NO_SHARP,
    "the correction": _NO_CORRECTION,
    "the sharp model": _NO_SHARP,
    "weights towards the median": {"recipe._LEAST_ERROR": 1e9},
    "the correction's linear part": {"recipe._MOST_LINEAR": 0},
    "spikes": {"cleaning._FEWEST_VALUES": np.inf},
    "spikes: more at an end": {"cleaning._WILD_AT_AN_END": 4},
    "spikes: untested peaks": {"cleaning._NO_PEAK": 0},
    "spikes: a month or year away": {"preparation._MONTH_AND_YEAR": ()},
    "spikes: unusual inputs": {"cleaning.unusual_inputs": lambda x: np.zeros(x.shape[:2], bool)},
    "zeros before a launch": {"preparation._drop_time_before_launch": _first},
    "the choice of scale": {"preparation._CLEAR_GAIN": np.inf},
    "the tenth root": {"preparation._FEWEST_FOR_GROWTH": np.inf},
    "no tenth root if short": {"preparation._FEWEST_FOR_GROWTH": 0},
    "many zeros": {"preparation._MANY_ZEROS": 1},
    "days of the month and year": {"effects._SURE": 1e100},
    "inputs held near their past": {"effects._BEYOND": 1e100},
    "wild inputs apart": {"effects._with_excesses": _first},
    "level shifts": {"cleaning.level_shifts": _zeros},
    "brief shifts": {"cleaning._BRIEF_SHIFT": 1e100},
    "shifts that multiply": {"preparation._at_last_level": _added_shifts},
    "a day within a week": {"seasons._NESTED": 0},
    "old cycles fade": {"seasons._DECAY": 1},
    "odd days bend no season": {"seasons._ODD": 1e100},
    "the damped trend": {"smoothing._THETAS_LEAD": 1e100},
    "a steady trend goes on": {"smoothing._share_of_trend": lambda _, __, ages: (ages > 1) / 2},
    "a trend that has stopped": {"smoothing._still_borne_out": _first},
    "smoothing's delay": {"smoothing._delays": lambda _, count: np.zeros(count + 1)},
    "bounds: kinds of series": {"bounds._kind": _always(0)},
    "bounds: the usual score": {"bounds._USUAL_ORIGINS": 0},
    "bounds: hindsight": {"bounds._HINDSIGHT": 1},
}
# These are a few words of a function, and what they are changed to.
_EDITS = {
    "the window's summaries": ("recipe._features", "np.sqrt(setup.lags + 1)", "0"),
    "spikes: beyond other cycles": ("cleaning.find_wild", "&= np.where(", "&= True | np.where("),
    "spikes: a first sale": ("cleaning.find_wild", "(limit > 0) |", "True |"),
    "spikes: back at the usual level": ("cleaning.find_wild", ">= 2 * usual_change", ">= 0"),
    "no tenth root with zeros": ("recipe.prepare", "np.maximum(power, 0.5)", "power"),
    "gaps take the season's shape": ("recipe.prepare", "seasons and len(gappy)", "False"),
    "shifts: echoes": ("cleaning._jumps", " & ~is_echoed", ""),
    "shifts: the trend's part": ("cleaning._jumps", "jumps -= ", "jumps -= 0 * "),
    "shifts: a first fortnight": ("cleaning.level_shifts", "is_nested(seasons)", "False"),
    "shifts: a return": ("cleaning.level_shifts", "z.shape[1] > _STRETCH", "False"),
    "doubt of a young season": ("seasons.profile", "2 * season, 2, 1", "2 * season, 1, 1"),
    "the inputs' curve": ("effects.input_effects", "trust * values", "0 * values"),
}
RULES |= {rule: {name: (old, new)} for rule, (name, old, new) in _EDITS.items()}


def _edited(function: Any, old: str, new: str) -> Any:
    source, names = inspect.getsource(function), dict[str, Any]()
    if source.count(old) != 1:
        raise ValueError(f"{function.__name__} no longer has {old!r}")
    exec(source.replace(old, new), function.__globals__, names)
    return names[function.__name__]


def without(rule: str) -> ExitStack:
    stack = ExitStack()
    for name, stand_in in RULES[rule].items():
        name = f"gpu_krls.models.auto.{name}"
        stand_in = _edited(resolve_name(name), *stand_in) if rule in _EDITS else stand_in
        stack.enter_context(mock.patch(name, stand_in))
    return stack


def pytest_configure(config: Any) -> None:
    config.add_cleanup(without(os.environ["GPU_KRLS_RULE"]).close)


def _failed_tests(rule: str) -> int:
    command = [sys.executable, "-m", "pytest", "-q", "-p", "bench.rules", "-k", "not emulated"]
    environment = os.environ | {"GPU_KRLS_RULE": rule}
    done = subprocess.run(
        [*command, "tests/auto"], cwd=ROOT, env=environment, capture_output=True, text=True
    )
    if done.returncode > 1:
        raise RuntimeError(done.stdout + done.stderr)
    return len(re.findall(r"(?m)^FAILED", done.stdout))


def scores(sets: list[Any], device: str) -> Row:
    errors, covered = [], []
    for one in sets:
        model = AutoForecaster(one.horizon, point="median", device=device).fit(one.frame())
        errors.append(one.mase(model.forecast_arrays()["forecast"]))
        covered.append(coverage(model, one.truth))
    mase = np.exp(np.mean(np.log(errors)))
    return {"MASE": f"{mase:.4f}", "coverage": f"{np.mean(covered):.2%}"}


def rules(run: Run) -> Iterator[Row]:
    warnings.simplefilter("ignore", DataWarning)
    sets = list(collections(run))
    for rule in [*RULES][: 2 if run.quick else None]:
        with without(rule):
            row = {"work": f"without {rule}"} | scores(sets, run.device)
        yield row if run.quick else row | {"failed tests": _failed_tests(rule)}
