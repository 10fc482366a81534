"""The forecasts of a table's series as they stand, and what it takes to bound and check them."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import groupby
from typing import Self

import numpy as np

from gpu_krls.data.season import Seasons, seasons_of
from gpu_krls.engines.interface import Floats, Integers
from gpu_krls.models.auto import bounds, recipe
from gpu_krls.models.auto.cases import Cases
from gpu_krls.models.auto.feedback import NONE, SharpModels
from gpu_krls.models.auto.preparation import Setup, Transform
from gpu_krls.models.auto.recipe import Outcome
from gpu_krls.models.engine_arrays import require
from gpu_krls.storage.migrations import Arrays
from gpu_krls.training.runner import Runner

_MOST_LAGS = 56
_FEWEST_FOR_BOUNDS = 3
_RECENT_SHARE = 0.1  # of the series' length
_OUTCOME_ARRAYS = ("forecasts", "uplift", "spread", "wild", "replacements", "failed", "strained")


def recipe_lags(cases: Cases, seasons: Sequence[int]) -> int:
    """Two seasons, or more for long series."""
    length = int(np.median(cases.lengths))
    return min(_MOST_LAGS, max(2 * max(seasons[:1], default=2), 4, length // 16))


@dataclass(frozen=True)
class Fit:
    """The cases are numbered from 0, and the arrays have a row for each."""

    setup: Setup
    usual: Outcome  # of the recipe
    choices: Integers  # of a sharp model in its place
    forecasts: Floats  # at the middle of the intervals
    scores: Floats | None = None  # Only intervals need them, and they take longer.

    @classmethod
    def of_each(cls, tables: Sequence[tuple[Cases, Setup]], runner: Runner) -> list[Self]:
        fits = []
        for (cases, setup), usual in zip(tables, recipe.forecast(tables, runner), strict=True):
            choices = (sharp := SharpModels(cases, usual, runner)).choose(setup)
            fits.append(cls(setup, usual, choices, sharp.applied(usual.forecasts, cases, choices)))
        return fits

    @property
    def points(self) -> Floats:
        """A sharp model's forecasts are means as they are."""
        return self.forecasts + self.usual.uplift * (self.choices == NONE)[:, None]

    def again(self, cases: Cases, cuts: Cases, runner: Runner) -> tuple[Outcome, Floats]:
        """The same way of forecasting, for `cuts`: some cases, as they are or were."""
        (outcome,) = recipe.forecast([(cuts, self.setup)], runner)
        sharp = SharpModels(cases, self.usual, runner)
        return outcome, sharp.applied(outcome.forecasts, cuts, self.choices)

    def past(self, case: Cases, backs: Integers, given: Seasons, runner: Runner) -> Floats:
        """One case's forecasts from so many steps back, earliest first. None sees a later value."""
        case = replace(case, series=np.zeros(1, np.int64))
        cuts = case.take(np.zeros(len(backs), np.int64)).rewind(backs, np.arange(len(backs)))
        cut_seasons = [seasons_of(self.setup.calendar, [y], given) for y in cuts.list_targets()]
        tables = []
        for seasons, indices in groupby(range(len(cuts)), cut_seasons.__getitem__):
            setup = replace(self.setup, seasons=seasons, lags=recipe_lags(case, seasons))
            tables.append((cuts.take(np.array(list(indices))), setup))
        (first,) = Fit.of_each([(cuts.take(slice(1)), tables[0][1])], runner)
        points = np.vstack([one.forecasts + one.uplift for one in recipe.forecast(tables, runner)])
        sharp = SharpModels(case, first.usual, runner, cuts.lengths.item(0))
        return sharp.applied(points, cuts, first.choices)

    def earlier(self, cases: Cases, runner: Runner) -> list[bounds.Earlier]:
        """Forecasts from earlier origins, whose errors give the intervals."""
        cuts = bounds.earlier_cases(cases, self.setup.horizon)
        return [bounds.Earlier(cuts, *self.again(cases, cuts, runner))] if cuts else []

    def scored(self, cases: Cases, earlier: Sequence[bounds.Earlier]) -> Self:
        return replace(self, scores=bounds.scores_of(cases, earlier, self.setup.horizon))

    def bounds(self, cases: Cases, level: float) -> tuple[Floats, Floats]:
        assert self.scores is not None
        transform = self.usual.transform
        half = self.usual.spread * bounds.factors(cases, self.scores, level)
        half[cases.lengths < _FEWEST_FOR_BOUNDS] = np.nan
        middle = transform.forward(self.forecasts)
        lower, upper = transform.back(middle - half), transform.back(middle + half)
        return np.minimum(lower, points := self.points), np.maximum(upper, points)

    def arrays(self) -> Arrays:
        arrays = {f"usual_{name}": getattr(self.usual, name) for name in _OUTCOME_ARRAYS}
        arrays |= vars(self.usual.transform) | {
            "choices": self.choices,
            "forecasts": self.forecasts,
        }
        return arrays if self.scores is None else arrays | {"scores": self.scores}

    @classmethod
    def from_arrays(cls, setup: Setup, arrays: Arrays, n_cases: int) -> Self:
        transform = Transform(arrays["size"], arrays["power"], arrays["floor"])
        usual = Outcome(transform=transform, **{n: arrays[f"usual_{n}"] for n in _OUTCOME_ARRAYS})
        require(arrays["forecasts"].shape == (n_cases, setup.horizon), "the forecasts' shape")
        return cls(setup, usual, arrays["choices"], arrays["forecasts"], arrays.get("scores"))


class TrackRecord:
    """A backtest's forecasts so far. Recent ones spare an origin its own earlier forecasts."""

    def __init__(self) -> None:
        # The latest first, with its origin and the series that it had.
        self._known: list[tuple[int, Integers, bounds.Earlier]] = []
        self._way: object = None  # in which all of them were made

    def scored(self, fit: Fit, cases: Cases, series: Integers, runner: Runner) -> Fit:
        """For the next origin, whose cases are these series of the table."""
        count, nearest, spacing = bounds.origins_wanted(len(cases), fit.setup.horizon)
        end = int(cases.ends.max())
        is_sharp = fit.choices != NONE
        way = fit.setup.seasons, series[is_sharp].tolist(), fit.choices[is_sharp].tolist()
        oldest = end - _RECENT_SHARE * np.median(cases.lengths)
        earlier, latest = list[bounds.Earlier](), end - nearest
        for origin, had, one in self._known if way == self._way else ():
            # Origins that lie close together tell little more than one of them.
            if count > 0 and oldest <= origin and (origin <= latest or one.n_origins > 1):
                latest = origin - spacing
                cuts = replace(one.cuts, series=np.searchsorted(series, had)[one.cuts.series])
                earlier.append(one._replace(cuts=cuts))
                count -= one.n_origins
        if count > 0:
            earlier, latest = fit.earlier(cases, runner), end - nearest
            self._known, self._way = [(latest, series, one) for one in earlier], way
        new = end, series, bounds.Earlier(cases, fit.usual, fit.forecasts)
        self._known = [new, *(one for one in self._known if one[0] >= latest)]
        return fit.scored(cases, earlier)
