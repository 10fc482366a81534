"""Learn widths, the noise and the linear weight from a Gaussian process's evidence.

Each step is one batch of exact models: every chunk of every entrant of every problem. The method
is in docs/algorithm.md.
"""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any, NamedTuple, Self

import numpy as np
from numpy.typing import ArrayLike, NDArray

from gpu_krls.engines.interface import FIRST_WIDTH, Floats, Integers, ModelSpecs
from gpu_krls.engines.kinds import KERNELS
from gpu_krls.training.jobs import Data, Jobs, Wanted, ranges
from gpu_krls.training.runner import Runner

_ROWS_PER_WIDTH, _PER_WIDTH = 40, 0.5  # With fewer rows a width must gain so much, or it overfits.
_LOWEST, _HIGHEST = np.array([1e-10, 6e-6]), 20  # of the noise and of the linear weight
_WIDTHS = 3000, 1 / 400  # the widest and the narrowest, over the first
# Precisions of the priors on the logs, around where they start. The last is for the widths' mean.
_PRIORS, _WIDTH_PRIOR = np.array([0.05, 0.05, 0.3]), 1.0
_LONGEST_STEP, _PATIENCE, _LEAST_GAIN = 2, 3, 0.004  # the gain is per row


def some_outputs(Y: Floats, most: int = 32) -> slice:
    """Evenly from all. More tell little more of the settings."""
    return slice(None, None, -(-Y.shape[1] // most))


class Stage(NamedTuple):
    rows: int
    chunk: int
    steps: int
    stride: float  # the first step, in the log of a width
    few: int = 250  # So few rows make steps cheap, and get twice as many.


USUAL_STAGES = Stage(850, 170, 8, 0.6), Stage(1000, 334, 15, 0.25)
ID_STAGES = Stage(250, 125, 5, 0.6, 60), Stage(750, 250, 8, 0.3, 60)  # from a pooled start
SEARCH_STAGES = Stage(2000, 200, 10, 0.4), Stage(2100, 700, 20, 0.3)


class Race(NamedTuple):
    """A row for each entrant, which is one way to model a problem."""

    jobs: Jobs  # its rows, and the model that it starts from, whose ridge is the noise
    problem: Integers  # Only the best of those with the same number goes on after a stage.
    is_free: NDArray[np.bool_]  # (entrants, 3): the noise, the linear weight and the widths
    feature: Integers  # (entrants, inputs): inputs with the same number share a width
    handicap: Floats  # added to its loss
    slack: Floats  # The best of another kernel goes on too, if it is less far behind, per row.
    chunk: Integers  # the rows in each of its chunks, or 0 for as many as the stage says

    @classmethod
    def of(
        cls,
        X: Floats,
        Y: Floats,
        counts: Integers,
        table: Integers,
        specs: ModelSpecs,
        is_free: ArrayLike,
    ) -> Self:
        """For tables of so many rows each, in random order and with centred targets.

        Each entrant is for one `table`, and starts with its penalty as the noise.
        """
        Y, starts = Y[:, some_outputs(Y)], counts.cumsum() - counts
        # Each output in its own unit, so that units decide nothing.
        peaks = np.maximum.reduceat(np.abs(Y), starts)  # so that no square overflows
        Y = Y / np.where(peaks > 0, peaks, np.inf).repeat(counts, axis=0)
        units = np.sqrt(np.add.reduceat(Y * Y, starts) / counts[:, None])
        Y /= np.where(units > 0, units, 1).repeat(counts, axis=0)
        specs = replace(specs, offset=np.zeros((len(table), Y.shape[1])))
        data = Data(X, Y, np.arange(len(X)), np.empty(0))
        return cls.from_data(data, counts, table, specs, is_free)

    @classmethod
    def from_data(
        cls, data: Data, counts: Integers, table: Integers, specs: ModelSpecs, is_free: ArrayLike
    ) -> Self:
        """As `of`, for tables that follow one another in `data.rows`, with targets as they are."""
        specs = replace(
            specs,
            ridge=np.maximum(specs.penalty, _LOWEST[0]),
            penalty=np.zeros(len(table)),
            max_dictionary=counts[table],
        )
        stops = counts.cumsum()[table]
        jobs = Jobs.staged(data, specs, stops - counts[table], stops, 0, 0, False)
        columns = np.arange(specs.n_columns)
        return cls(
            jobs=jobs,
            problem=table,
            is_free=np.full((len(table), 3), is_free),
            feature=columns * (columns < specs.n_inputs[:, None]),
            handicap=np.zeros(len(table)),
            slack=np.zeros(len(table)),
            chunk=np.zeros(len(table), np.int64),
        )

    @property
    def n_rows(self) -> Integers:
        return self.jobs.stop - self.jobs.start

    def take(self, entrants: Integers) -> Self:
        old = self.jobs
        spans = old.start[entrants], old.stop[entrants], 0, 0, False
        jobs = Jobs.staged(old.data, old.specs.take(entrants), *spans)
        return type(self)._make([jobs, *(values[entrants] for values in self[1:])])

    def with_one_width(self) -> tuple[Self, Integers]:
        """With a copy of each problem's first entrant whose features share a width, if its rows
        are few. Also the original of each entrant.
        """
        n_widths, first = self.feature.max(axis=1) + 1, np.unique(self.problem, True)[1]
        is_few = self.is_free[:, 2] & (n_widths > 1) & (self.n_rows < _ROWS_PER_WIDTH * n_widths)
        race = self.take(each := np.r_[: len(n_widths), first[is_few[first]]])
        race.feature[len(n_widths) :] = 0
        race.handicap[:] += _PER_WIDTH * race.feature.max(axis=1)
        return race, each


def sparsity_for(noise: Any, rounding: Any = 1000) -> tuple[Any, Any]:
    """A threshold and a ridge that lose little beside this noise, and keep P in float32."""
    threshold = np.clip(0.03 * noise, 1e-10 * rounding, 0.01)
    return threshold, threshold / 10


def _terms(race: Race, entrants: Integers, logs: Floats, stage: Stage, runner: Runner) -> Floats:
    """`Engine.evidence` of these entrants at these logs, summed over their chunks."""
    start, counts = race.jobs.start[entrants], np.minimum(race.n_rows[entrants], stage.rows)
    chunk_lengths = np.where(race.chunk > 0, race.chunk, stage.chunk)[entrants]
    n_chunks = np.maximum(np.rint(counts / chunk_lengths).astype(np.int64), 1)
    own, number = np.repeat(np.arange(len(entrants)), n_chunks), ranges(0 * start, n_chunks)
    first, stop = (start[own] + n * counts[own] // n_chunks[own] for n in (number, number + 1))
    specs, factors = race.jobs.specs.take(entrants[own]), np.exp(logs)[own]
    ridge, by_input = specs.ridge * factors[:, 0], race.feature[entrants[own]] + 2
    specs = replace(
        specs,
        ridge=ridge,
        threshold=-ridge / 2,
        linear=specs.linear * factors[:, 1],
        inverse_width=specs.inverse_width * np.take_along_axis(factors, by_input, 1),
    )
    jobs = Jobs.staged(race.jobs.data, specs, first, stop, first, first, False)
    terms = runner.run(jobs, Wanted("evidence")).predictions.reshape(len(own), 2, -1)
    return np.add.reduceat(terms, n_chunks.cumsum() - n_chunks)


def _loss(
    race: Race, entrants: Integers, logs: Floats, stage: Stage, runner: Runner
) -> tuple[Floats, Floats]:
    """Minus the log posterior per row, with the signal's variance solved for, and its gradient."""
    n_rows = np.minimum(race.n_rows, stage.rows)[entrants, None]
    log_determinant, energy = _terms(race, entrants, logs, stage, runner).swapaxes(0, 1)
    with np.errstate(divide="ignore", invalid="ignore"):  # Constant targets have no evidence.
        found = (log_determinant + n_rows * energy / energy[:, :1]) / 2
        loss = (log_determinant[:, 0] + n_rows[:, 0] * np.log(energy[:, 0] / n_rows[:, 0])) / 2
    feature, gradient = race.feature[entrants], np.zeros_like(logs)
    gradient[:, :2] = found[:, 1:FIRST_WIDTH]
    np.add.at(gradient, (np.arange(len(logs))[:, None], feature + 2), found[:, FIRST_WIDTH:])

    n_widths = feature.max(axis=1, keepdims=True) + 1
    is_real = np.arange(feature.shape[1]) < n_widths
    mean = logs[:, 2:].sum(axis=1, keepdims=True) / n_widths
    moved, apart = np.hstack([logs[:, :2], mean]), (logs[:, 2:] - mean) * is_real
    loss += (moved**2 @ _PRIORS + _WIDTH_PRIOR * (apart**2).sum(axis=1)) / 2
    gradient[:, :2] += _PRIORS[:2] * logs[:, :2]
    gradient[:, 2:] += (_WIDTH_PRIOR * apart + _PRIORS[2] * mean / n_widths) * is_real
    return (loss + race.handicap[entrants]) / n_rows[:, 0], gradient


def _descend(
    race: Race, entrants: Integers, logs: Floats, stage: Stage, runner: Runner
) -> tuple[Floats, Floats]:
    """Each one's best logs and loss. Rprop goes by signs alone, so all can step together."""
    specs, n_widths = race.jobs.specs, logs.shape[1] - 2
    first = np.maximum(np.c_[specs.ridge, specs.linear][entrants], _LOWEST)
    low, high = (np.full(logs.shape, -np.log(limit)) for limit in _WIDTHS)
    low[:, :2], high[:, :2] = np.log(_LOWEST / first), np.log(np.maximum(_HIGHEST / first, 1))
    step = stage.stride * (race.is_free[entrants] * [2, 2, 1]).repeat([1, 1, n_widths], axis=1)
    best, logs, last = logs.copy(), logs.copy(), np.zeros_like(logs)
    effort = 1 + (race.n_rows[entrants] <= stage.few)
    # The lowest loss so far, after each step. Before the first it is infinite.
    lowest, going = np.full((2 * stage.steps + 1, len(logs)), np.inf), np.arange(len(logs))
    for count in range(1, len(lowest)):
        loss, gradient = _loss(race, entrants[going], logs[going], stage, runner)
        is_better = np.isfinite(loss) & (loss < lowest[count, going])
        better = going[is_better]
        best[better], lowest[count:, better] = logs[better], loss[is_better]
        sign = np.sign(np.nan_to_num(gradient))
        sign[np.isnan(loss), 0] = -1  # More noise mends a model that broke down.
        turn = (sign * last[going]).astype(int)
        step[going] = np.minimum(step[going] * np.choose(turn + 1, [0.5, 1, 1.2]), _LONGEST_STEP)
        last[going] = sign * (turn >= 0)
        logs = np.clip(logs - step * last, low, high)
        before = lowest[np.maximum(count - _PATIENCE * effort[going], 0), going]
        is_gaining = lowest[count, going] < before - _LEAST_GAIN
        going = going[is_gaining & (count < stage.steps * effort[going])]
        if not len(going):
            break
    return best, lowest[-1]


def _survivors(race: Race, entrants: Integers, loss: Floats) -> Integers:
    """Their places among these entrants, by problem and then by kernel."""
    order = np.lexsort((loss, race.problem[entrants]))
    loss, problem = loss[order], race.problem[entrants[order]]
    kind = problem * len(KERNELS) + race.jobs.specs.kernel[entrants[order]]
    first = np.unique(kind, return_index=True)[1]
    best, slack = np.searchsorted(problem, problem[first]), race.slack[entrants[order[first]]]
    return order[first[(first == best) | (loss[first] < loss[best] + slack) | np.isinf(slack)]]


def tune(
    race: Race, stages: Sequence[Stage], runner: Runner, share: float = 0
) -> tuple[Integers, Floats]:
    """The entrants that last, and the factors that each has learned: for its noise, its linear
    weight, and each input's inverse width.
    """
    race, originals = race.with_one_width()
    entrants = np.arange(len(originals))
    logs = np.zeros((len(entrants), 2 + race.feature.shape[1]))
    for stage in stages:
        logs, loss = _descend(race, entrants, logs, stage, runner)
        going = _survivors(race, entrants, loss)
        entrants, logs = entrants[going], logs[going]
        runner.report(share / len(stages))
    logs[:, 2:] = np.take_along_axis(logs[:, 2:], race.feature[entrants], 1)
    return originals[entrants], np.exp(logs)
