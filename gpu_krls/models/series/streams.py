"""One model per series, fed in order, with the forecasts that each made along the way."""

import copy
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, replace
from functools import partial
from itertools import pairwise
from typing import Self

import numpy as np

from gpu_krls.data import gaps
from gpu_krls.data.ragged import RaggedArray
from gpu_krls.data.timeline import Arrivals
from gpu_krls.engines.base import Engine
from gpu_krls.engines.cost import online_cost
from gpu_krls.engines.interface import Floats, Integers, ModelSpecs, Rows, all_rows
from gpu_krls.interruption import signals_held
from gpu_krls.models.engine_arrays import engine_arrays, require
from gpu_krls.models.series.calibration import (
    RECENT_CHANGES,
    calibrate_batch,
    find_outgrown,
    list_differences,
)
from gpu_krls.models.series.defaults import series_settings
from gpu_krls.models.series.intervals import tested_past
from gpu_krls.models.series.notes import long_gap
from gpu_krls.models.series.replay import Turns, replay, steady_turns
from gpu_krls.models.series.steady import ALL, ROWS_FOR_PAST, OnlineSeries, SteadyRows
from gpu_krls.models.series.store import Histories, extend_histories
from gpu_krls.models.series.windows import Mask, Windows, all_ahead, summed
from gpu_krls.storage.migrations import Arrays, Header
from gpu_krls.training.jobs import fed_back, ranges
from gpu_krls.training.runner import Runner
from gpu_krls.training.scaling import LEARNED, Scaling, lasting_rows
from gpu_krls.training.setting_table import is_auto
from gpu_krls.training.settings import Params, check_width_count, scaled_specs
from gpu_krls.training.waves import row_predictor

_NUMBERS_AT_ONCE = 2**21
# An update of more rows than both is made on copies, so that Ctrl-C need not wait for its end.
_SHORT_UPDATE, _SHORT_UPDATE_PER_SERIES = 500, 16


@dataclass
class _Update:
    """The series that take their new rows the long way. Until it is learned, nothing changes."""

    store: OnlineSeries  # It shares the rows of the one before, and has facts of its own.
    histories: Histories  # with the new rows. The other arrays are in its order.
    new_counts: Integers  # how many of its last rows each model has yet to see
    is_revised: Mask

    @classmethod
    def from_arrivals(
        cls, old: OnlineSeries, arrivals: Arrivals, excluded: Integers, joining: Sequence[int]
    ) -> Self:
        store = copy.copy(old)
        store.facts = old.facts_for(len(old) + len(joining))
        store.facts["settings"][len(old) :] = joining
        is_excluded = np.zeros(len(store.facts), bool)
        is_excluded[excluded] = True
        order = arrivals.series.argsort()
        order = order[~is_excluded[arrivals.series[order]]]
        new_rows = arrivals.new.take(order)
        histories = extend_histories(old.select(arrivals.series[order]), new_rows, arrivals.revised)
        update = cls(store, histories, new_rows.counts.copy(), np.zeros(len(order), bool))
        if len(order):
            update._review_calibrations()
        if arrivals.revised:
            update._mark_revised(histories.series.searchsorted(list(arrivals.revised)))
        return update

    def reset_series(self, indices: Integers) -> None:
        """Make the series at these indices of `histories` learn all their rows again."""
        _, values, forecasts, _, _ = self.histories
        counts = forecasts.counts.copy()
        counts[indices] = 0
        self.histories = self.histories._replace(extra=forecasts.take_first(counts))
        self.new_counts[indices] = values.counts[indices]

    def _review_calibrations(self) -> None:
        """Update the facts `has_changed` and `settled` for the new rows."""
        series, values, _, lengths, _ = self.histories
        facts = self.store.facts
        indices = (~facts["has_changed"][series]).nonzero()[0]
        if len(indices):
            facts["has_changed"][series[indices]] = values.take(indices).is_varying()
        limits = facts["change_limit"][series]
        indices = (facts["settled"][series] & (limits < np.inf)).nonzero()[0]
        if len(indices):
            # To start afresh from the kept rows would forget the others.
            counts = np.array(list(map(lasting_rows, lengths[indices].tolist())))
            counts = np.maximum(counts * (values.counts < lengths)[indices], RECENT_CHANGES)
            is_outgrown = find_outgrown(values.take(indices), limits[indices], counts)
            facts["settled"][series[indices]] = ~is_outgrown

    def _mark_revised(self, indices: Integers) -> None:
        """Invalidate their last forecasts. One that has kept all its rows can start afresh."""
        series, values, forecasts, lengths, _ = self.histories
        self.is_revised[indices] = True
        self.store.facts["settled"][series[indices]] &= values.counts[indices] < lengths[indices]
        forecasts = forecasts.pack()
        forecasts.rows[forecasts.ends[self.is_revised & (forecasts.counts > 0)] - 1] = np.nan
        self.histories = self.histories._replace(extra=forecasts)


class Streams:
    table_size = (
        sys.maxsize
    )  # Further series are cuts of these, and must not learn from later ones.

    def __init__(
        self, params: Sequence[Params], n_columns: int, season: int | None, most_lags: int
    ) -> None:
        self.params, self.settings = params, list(map(series_settings, params))
        self.n_columns, self.season, self.most_lags = n_columns, season, most_lags
        self.horizon, self.n_outputs = params[0]["horizon"], self.settings[0]["n_outputs"]
        for one in self.settings:
            lags = most_lags if is_auto(one["lags"]) else one["lags"]
            check_width_count(one["width"], n_columns * lags)
        self.series = OnlineSeries(n_columns, self.horizon, most_lags, season)
        self.engine: Engine
        self.interrupted = False

    def exported(self) -> "Streams":
        other = copy.copy(self)
        other.engine, other.series = self.engine.exported(), self.series.copy()  # type: ignore[assignment]
        return other

    def contents(self) -> tuple[Header, Arrays]:
        facts, differences = self.series.facts, map(self.series.difference, range(len(self.series)))
        arrays = {name: facts[name].copy() for name in ("settings", "settled", "n_calibrated")}
        arrays |= {"loud": facts["change_limit"].copy(), "is_constant": ~facts["has_changed"]}
        header = {"precision": self.engine.precision, "differences": list(differences)}
        return header, engine_arrays(self.engine) | arrays | self.series.arrays()

    def restore(self, header: Header, arrays: Arrays, engine: Engine) -> None:
        self.engine, store, specs = engine, self.series, engine.specs
        shape = len(arrays["length"]), self.most_lags * self.n_columns, self.n_outputs
        require(shape == (*specs.inverse_width.shape, specs.n_outputs), "the models' shape")
        require(arrays["n_forecasts"].max() <= store.n_forecasts, "the count of forecasts")
        require((arrays["n_forecasts"] <= arrays["n_values"]).all(), "the count of values")
        facts = store.facts_for(len(specs))
        for name in "settings", "settled", "n_calibrated":
            facts[name] = arrays[name]
        facts["change_limit"], facts["has_changed"] = arrays["loud"], ~arrays["is_constant"]
        facts["difference"] = [store.number_of(tuple(one)) for one in header["differences"]]
        facts["lags"] = specs.n_inputs // self.n_columns
        store.restore(arrays, facts)

    def advance(
        self, arrivals: Arrivals, joining: Sequence[int], runner: Runner, commit: ExitStack
    ) -> None:
        """Give each model its next rows. Series that join at the end have these settings.

        From the first change that cannot be dropped, Ctrl-C waits until `commit` is closed.
        """
        groups = self.series.find_steady(*arrivals.following)
        taken = np.concatenate([np.empty(0, np.int64), *(group.series for group in groups)])
        update = _Update.from_arrivals(self.series, arrivals, taken, joining)
        engine = self._recalibrated(update, runner)
        models = update.histories.series
        new_counts = update.new_counts.copy()
        late = {}
        for index in update.is_revised.nonzero()[0].tolist():
            X, Y = self._late_windows(update, index)
            late[models.item(index)] = X, Y
            new_counts[index] += len(X)

        is_long = new_counts.sum() > max(_SHORT_UPDATE, _SHORT_UPDATE_PER_SERIES * len(models))
        counts = np.concatenate([new_counts, np.full(len(taken), arrivals.n_following)])
        counts += np.minimum(counts, self.series.n_forecasts)  # the questions
        rows = Rows(0, counts, models=np.concatenate([models, taken]))
        with engine.all_or_nothing(rows, bool(is_long)) as trial:
            if is_in_place := trial is engine and bool(self.series):
                commit.enter_context(signals_held())
                self.interrupted = True  # It stays so only if the device fails.
            store = update.store = update.store if is_in_place else update.store.copy()
            for group in groups:
                self._learn_steady(trial, store, group)
            for model, (X, Y) in late.items():
                if len(X):
                    trial.train(trial.load(X, Y), Rows(0, len(X), models=np.array([model])))
            if len(models):
                self._learn_update(trial, update)
        if not is_in_place:
            commit.enter_context(signals_held())
        self.engine, self.series, self.interrupted = trial, store, False

    def advance_one(self, rows: Floats, commit: Callable[[], None]) -> bool:
        """As `advance`, for the only series, if it is steady. Returns whether it was.

        `commit` is called while Ctrl-C still waits.
        """
        groups = self.series.find_steady(ALL, rows[None])
        if not (groups and self.engine.surely_fits(all_rows(1, 2 * len(rows)))):
            return False
        with signals_held():
            self.interrupted = True
            self._learn_steady(self.engine, self.series, groups[0])
            self.interrupted = False
            commit()
        return True

    def problems(self) -> dict[int, str]:
        """What is amiss with each series that has a problem: see notes.py."""
        store, failed, untrained = self.series, self.engine.failed, self.engine.samples_seen == 0
        lacks_forecast, problems = np.isnan(store.last_forecasts(ALL)[:, 0]), {}
        is_suspect = failed | untrained | lacks_forecast | ~store.facts["has_changed"]
        for series in np.flatnonzero(is_suspect).tolist():
            if not (length := store[series].length):
                problems[series] = "empty"
            elif failed[series]:
                problems[series] = "failed"
            elif untrained[series] and length < store.context(series):
                is_fitted = is_auto(self.settings[store.facts["settings"][series]]["lags"])
                problems[series] = "short" if is_fitted else "too short"
            elif not store.facts["has_changed"][series]:
                problems[series] = "constant"
            elif untrained[series]:
                problems[series] = "unlearned"
            elif self.last_gap(series):
                problems[series] = "gap"
        return problems

    def last_gap(self, series: int) -> tuple[int, int] | None:
        return long_gap(self.series[series].values, self.series.context(series) - self.horizon)

    def last_windows(self, models: Integers) -> tuple[Floats, Floats]:
        """The inputs for these models' current forecasts, and their bases, across any gap."""
        X = self.engine.specs.center[models]
        base = np.zeros((len(models), self.horizon))
        values = self.series.select(models).values
        for difference, rows in self.series.group_by_difference(models):
            history = values.take(rows)
            gap = sum(difference) + self.most_lags
            tails = history.take_last(self.series.context(models[rows])).pack(gap)
            inputs = self._fill_tails(tails, history, np.inf)
            origins = tails.ends - 1
            windows = Windows(inputs, inputs, self.horizon, difference)
            group_X, _, group_base = windows.gather(origins, self.most_lags)
            # What nothing can fill counts as usual.
            X[rows] = np.where(np.isnan(group_X), X[rows], group_X)
            base[rows] = np.where(np.isnan(group_base), inputs[origins, :1], group_base)
        return X, base

    def current_forecasts(self, models: Integers) -> Floats:
        """The one that each made last, or a new one after a correction or a long gap."""
        found = self.series.last_forecasts(models)
        if len(stale := np.flatnonzero(np.isnan(found[:, 0]))):
            X, found[stale] = self.last_windows(models[stale])
            predict = row_predictor(self.engine, models[stale])
            if self.n_outputs == self.horizon:
                found[stale] += predict(X)
                return found
            changes = fed_back(predict, X, self.horizon)
            for difference, rows in self.series.group_by_difference(models[stale]):
                found[stale[rows]] += summed(changes[rows], difference)
        return found

    def past(self, series: int, runner: Runner) -> tuple[Floats, Floats]:
        """Its last values, and the forecasts from each. None depends on a later value.

        Those from before its calibration are made again, by models that calibrate earlier.
        """
        (values, _, length, _), facts = (history := self.series[series]), self.series.facts[series]
        y, forecasts = tested_past(history)
        first, stop, edges = length - len(y) + 1, facts["n_calibrated"], [1]
        while edges[-1] < stop:
            edges.append(edges[-1] + 1 + edges[-1] // 10)
        spans = [(a, min(b, stop)) for a, b in pairwise(edges) if min(b, stop) > first]
        if not spans or not len(history.extra):
            return y, forecasts
        again = Streams(self.params, self.n_columns, self.season, self.most_lags)
        again.table_size = 1
        forecasts, values = forecasts.copy(), values[::-1][: len(y) + ROWS_FOR_PAST]
        # Counted from the end, since a long series has not kept its first rows.
        cuts = [min(length - start, len(values) - 1) for start, _ in spans]
        again.fed([values[cut:][::-1] for cut in cuts], [facts["settings"]] * len(cuts), runner)
        again.series.facts["settled"], again.series.facts["change_limit"] = True, np.inf
        later = [
            values[length - end + 1 : cut][::-1] for cut, (_, end) in zip(cuts, spans, strict=True)
        ]
        again.fed(later, [], runner)
        for (start, end), (_, own, *_) in zip(spans, again.series, strict=True):
            count = end - max(start, first)
            forecasts[end - first - count : end - first] = own[-count:]
        return y, forecasts

    def fed(self, rows: Sequence[Floats], joining: Sequence[int], runner: Runner) -> None:
        """As `advance`, with some rows for every series."""
        none = np.empty(0, np.int64), np.empty((0, 0, self.n_columns))
        arrivals = Arrivals(np.arange(len(rows)), RaggedArray.from_list(rows), none)
        with ExitStack() as commit:
            self.advance(arrivals, joining, runner, commit)

    def _calibrate(self, update: _Update, indices: Integers, runner: Runner) -> Scaling:
        """Set the facts of series that have the same settings, and return their scalings."""
        histories = update.histories
        facts = update.store.facts
        models = histories.series[indices]
        settings = self.settings[facts["settings"][models[0]]]
        inputs = gaps.fill_series(histories.values.take(indices), self.season)
        pools = models // self.table_size
        batch = calibrate_batch(inputs, settings, self.most_lags, self.season, runner, pools)
        facts["n_calibrated"][models] = histories.lengths[indices] - batch.unused_counts
        facts["lags"][models] = batch.lags
        facts["settled"][models] = batch.settled
        facts["change_limit"][models] = batch.change_limits
        for index, difference in enumerate(list_differences(settings)):
            members = models[batch.difference_indices == index]
            if len(members):
                facts["difference"][members] = update.store.number_of(difference)
        return batch.scalings

    def _recalibrated(self, update: _Update, runner: Runner) -> Engine:
        """A model whose calibration has changed starts afresh, from the rows held back."""
        facts = update.store.facts
        indices = (~facts["settled"][update.histories.series]).nonzero()[0]
        if not len(indices):
            return self.engine
        models = update.histories.series[indices]
        setting_indices = facts["settings"][models]
        groups = [indices[setting_indices == index] for index in np.unique(setting_indices)]
        parts = [self._calibrate(update, group, runner) for group in groups]
        scalings = Scaling(*map(np.concatenate, zip(*parts, strict=True)))
        scalings = scalings.take(np.concatenate(groups).argsort())
        lags = facts["lags"][models]
        specs = scaled_specs(self.settings, setting_indices, scalings, self.n_columns * lags)

        afresh = np.flatnonzero(~self._are_unchanged(update, indices, specs))
        update.reset_series(indices[afresh])
        if self.series:
            return self.engine.renewed(models[afresh], specs.take(afresh))

        def inputs_of(model: int) -> Floats:
            windows = self._windows(update, model, update.histories.values[model])
            X, *_ = windows.at(np.flatnonzero(windows.known_lags() >= lags[model]), self.most_lags)
            return X

        estimate = partial(online_cost, specs, update.new_counts.tolist(), inputs_of)
        return runner.engine(specs, self.settings[0]["precision"], estimate)

    def _are_unchanged(self, update: _Update, indices: Integers, specs: ModelSpecs) -> Mask:
        models = update.histories.series[indices]
        is_same = (models < len(self.series)) & ~update.is_revised[indices]
        if is_same.any():
            known = np.where(is_same, models, 0)
            differences = update.store.facts["difference"][models]
            is_same &= differences == self.series.facts["difference"][known]
            for name in "inverse_width", "center", "offset", "n_inputs", *LEARNED:
                ours, before = getattr(specs, name), getattr(self.engine.specs, name)[known]
                is_same &= (ours == before).reshape(len(models), -1).all(axis=1)
        return is_same

    def _windows(self, update: _Update, series: int, values: Floats) -> Windows:
        inputs = gaps.filled(values, self.season)
        return Windows(values, inputs, self.n_outputs, update.store.difference(series))

    def _fill_tails(self, tails: RaggedArray, history: RaggedArray, max_gap: float) -> Floats:
        """Return `tails.rows` with gaps filled. `tails` has the last rows of `history`, packed."""
        observed_count = np.count_nonzero(tails.rows == tails.rows)
        if observed_count == tails.counts.sum() * self.n_columns:
            return tails.rows
        inputs = tails.rows.copy()
        filled = gaps.fill_series(history, self.season, max_gap)
        filled.take_last(tails.counts).copy_to(inputs, tails.starts)
        return inputs

    def _late_windows(self, update: _Update, index: int) -> tuple[Floats, Floats]:
        """The inputs and targets of the earlier windows that late values have completed."""
        series = update.histories.series.item(index)
        old = self.series[series].values
        values = update.histories.values[index]
        if update.new_counts[index] == len(values):  # It starts afresh.
            return old[:0], old[:0]
        before, now = (self._windows(update, series, rows) for rows in (old, values[: len(old)]))
        lags = update.store.facts["lags"][series]
        completed = (now.learnable_lags() >= lags) & (before.learnable_lags() < lags)
        return now.at(np.flatnonzero(completed), self.most_lags)[:2]

    def _learn_steady(self, engine: Engine, store: OnlineSeries, rows: SteadyRows) -> None:
        values = rows.tails.reshape(-1, self.n_columns)
        turns = steady_turns(*rows.tails.shape[:2], rows.n_new, self.n_outputs, self.horizon)
        if rows.series is not ALL:
            turns = turns._replace(rows=replace(turns.rows, models=rows.series))
        windows = Windows(values, values, self.n_outputs, rows.difference)
        found = replay(engine, windows, turns, self.most_lags, self.horizon)
        store.append(rows, found.reshape(-1, rows.n_new, self.horizon))

    def _learn_update(self, engine: Engine, update: _Update) -> None:
        """Train on the new rows, and store them with the forecasts from the last ones."""
        store = update.store
        histories = update.histories
        counts = np.minimum(update.new_counts, store.n_forecasts)
        kept = histories.extra.take_last(store.n_forecasts - counts)
        # The forecasts are the largest array of a fit, so they go straight to their slots.
        slots = store.extra.reserve(histories.series, kept.counts + counts, len(store.facts))
        kept.copy_to(slots.rows, slots.starts)
        first_rows = slots.starts + kept.counts
        for indices in self._group_series(update):
            forecasts = self._learn(engine, update, indices)
            RaggedArray.from_counts(forecasts, counts[indices]).copy_to(
                slots.rows, first_rows[indices]
            )
        store.put(store.trim(histories._replace(extra=slots), counts > 0))

    def _group_series(self, update: _Update) -> Iterator[Integers]:
        """Yield the indices in `update` of series whose windows are made together."""
        sizes = 2 * update.new_counts * (self.most_lags * self.n_columns + 3 * self.horizon)
        for _, members in update.store.group_by_difference(update.histories.series):
            indices = members[sizes[members] > 0]
            parts = (sizes[indices].cumsum() - sizes[indices]) // _NUMBERS_AT_ONCE
            for part in dict.fromkeys(parts.tolist()):
                yield indices[parts == part]

    def _learn(self, engine: Engine, update: _Update, indices: Integers) -> Floats:
        """Train, and return the forecasts from each series' last new rows, end to end."""
        store = update.store
        models = update.histories.series[indices]
        counts = update.new_counts[indices]
        history = update.histories.values.take(indices)
        difference = store.difference(models[0])
        # Series are joined with a gap between them that no window can cross.
        gap = sum(difference) + 1
        tails = history.take_last(counts + store.context(models)).pack(gap)
        values = tails.rows
        ends = tails.ends
        recent = history.take_last(tails.counts + gaps.reach(self.season))
        inputs = self._fill_tails(tails, recent, gaps.LONGEST_TRUSTED_GAP)

        windows = Windows(values, inputs, self.n_outputs, difference)
        is_ready = windows.known_lags() >= store.facts["lags"][models].repeat(tails.counts + gap)
        is_learnable = is_ready & all_ahead(~np.isnan(values[:, 0]), self.n_outputs)
        completed = np.maximum(ranges(ends - counts - self.n_outputs, counts), 0)
        asked_counts = np.minimum(counts, store.n_forecasts)
        asked = ranges(ends - asked_counts, asked_counts)
        has_forecast = is_ready[asked]
        origins = completed[is_learnable[completed]], asked[has_forecast]
        turns = Turns.of(*origins, ends, self.n_outputs, self.horizon, models)
        results = replay(engine, windows, turns, self.most_lags, self.horizon)
        if len(results) == len(asked):
            return results
        forecasts = np.full((len(asked), self.horizon), np.nan)
        forecasts[has_forecast] = results
        return forecasts
