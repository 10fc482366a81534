"""Learn series' windows in order, and get the forecast from each origin on the way.

A forecast is a question among the rows that are learned, so all of it is one call of the engine.
"""

import functools
from typing import Any, NamedTuple

import numpy as np

from gpu_krls.engines.base import Engine
from gpu_krls.engines.interface import QUESTION, Floats, Integers, Rows
from gpu_krls.models.series.windows import Windows, continued, summed
from gpu_krls.training.jobs import fed_back
from gpu_krls.training.waves import row_predictor


class Turns(NamedTuple):
    origins: Integers  # of the windows, in order
    weights: Floats
    answers: Integers  # where the origins that were asked about are
    rows: Rows

    @classmethod
    def of(
        cls,
        learned: Integers,
        asked: Integers,
        ends: Integers,
        n_outputs: int,
        horizon: int,
        models: Any,
    ) -> "Turns":
        """A window is learned once its last target has arrived."""
        # One step ahead, the prediction made before a window is learned is its forecast.
        questions = asked[~np.isin(asked, learned)] if horizon == 1 else asked
        times = np.concatenate([learned + n_outputs, questions])
        order = np.argsort(times, kind="stable")
        origins = np.concatenate([learned, questions])[order]
        is_question = order >= len(learned)
        answers = np.searchsorted(origins, asked) if horizon == 1 else np.flatnonzero(is_question)
        stops = np.searchsorted(times[order], ends)
        rows = Rows(np.concatenate([[0], stops[:-1]]), stops, models=models)
        return cls(origins, np.where(is_question, QUESTION, 1.0), answers, rows)


@functools.lru_cache(16)
def steady_turns(n_series: int, length: int, n_new: int, n_outputs: int, horizon: int) -> Turns:
    """For series of one length, end to end, each of whose new rows completes a window."""
    ends = np.arange(1, n_series + 1) * length
    new = (ends[:, None] + np.arange(-n_new, 0)).ravel()
    return Turns.of(new - n_outputs, new, ends, n_outputs, horizon, None)


def replay(engine: Engine, windows: Windows, turns: Turns, lags: int, horizon: int) -> Floats:
    """The forecasts that were asked for. Beyond the windows' own horizon they are fed back."""
    # A question mostly repeats a window that is learned too. Then both index one sample per row.
    is_indexed = horizon == windows.horizon and len(turns.origins) > len(windows.values)
    origins = np.arange(len(windows.values)) if is_indexed else turns.origins
    X, Y, base = windows.gather(origins, lags)
    Y[np.isnan(Y)] = 0  # A question's targets may be missing.
    samples = engine.load(X, Y, turns.origins if is_indexed else None, turns.weights)
    if horizon == windows.horizon:
        predictions = engine.learn(samples, turns.rows, len(turns.origins))
        forecasts = predictions.take(turns.answers, 0)
        forecasts += base.take(turns.origins[turns.answers] if is_indexed else turns.answers, 0)
        return forecasts

    # Each step needs the one before, so all series answer their first question, then the next.
    done, stops = turns.rows.spans[:, 0].copy(), turns.rows.spans[:, 1]
    models = np.arange(len(stops)) if turns.rows.models is None else turns.rows.models
    upcoming, last = np.searchsorted(turns.answers, [done, stops])
    found = np.empty((len(turns.answers), horizon))
    while len(own := np.flatnonzero(upcoming < last)):
        places = turns.answers[upcoming[own]]
        engine.learn(samples, Rows(done[own], places, models=models[own]), 0)
        predict = row_predictor(engine, models[own])
        found[upcoming[own]], done[own] = fed_back(predict, X[places], horizon), places + 1
        upcoming += 1
    if (done < stops).any():
        engine.train(samples, Rows(done, stops, models=models))
    origins = turns.origins[turns.answers]
    base = continued(windows.inputs[:, 0], origins, horizon, windows.difference)
    return summed(found, windows.difference) + base
