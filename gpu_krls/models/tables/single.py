"""One model of a table's stream, for one or more targets."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, Self

import numpy as np

from gpu_krls.data.schema import Schema
from gpu_krls.data.seen_rows import NO_HASHES, latest_hashes
from gpu_krls.engines.arrays import move_like
from gpu_krls.engines.base import Engine
from gpu_krls.engines.interface import Array, Floats, Integers, all_rows
from gpu_krls.engines.leverage import compute_left_out_errors
from gpu_krls.interruption import signals_held
from gpu_krls.models.engine_arrays import engine_arrays, read_engine
from gpu_krls.models.tables.backlog import MOST_WAITING_ROWS, Backlog
from gpu_krls.models.tables.dataset import warn_of_levels
from gpu_krls.models.tables.defaults import shown
from gpu_krls.models.tables.learning import (
    FittedModel,
    continue_plan,
    create_uncertainty,
    finalize_update,
    fit_engines,
    fit_profile,
    learn_last,
    predictions,
    raise_if_failed,
    refit_model,
)
from gpu_krls.models.tables.local_models import LocalModels
from gpu_krls.models.tables.stream import Stream, create_stream, plan_update
from gpu_krls.models.tables.targets import rows_for, select_rows
from gpu_krls.models.tables.uncertainty import Uncertainty
from gpu_krls.preprocessing.calibration import calibrate_segments
from gpu_krls.preprocessing.dataset import Dataset
from gpu_krls.preprocessing.encoding import Encoding
from gpu_krls.preprocessing.segments import Segments
from gpu_krls.storage.migrations import Arrays, Header
from gpu_krls.text import choose_remedy, warn
from gpu_krls.training.runner import Runner
from gpu_krls.training.scaling import SAMPLE_ROWS, STREAM_CALIBRATION
from gpu_krls.training.settings import Settings
from gpu_krls.tuning.classification import LINK_TEST_ROWS
from gpu_krls.tuning.links import apply_links, fit_links, normalize_weights, weigh_classes

_MAX_UNSCORED_FRACTION = 0.02  # Rows of a leverage near 1 have no leave-one-out score.


@dataclass
class Single:
    settings: Settings
    engine: Engine
    chosen: Settings  # with what was tuned
    local: LocalModels | None
    backlog: Backlog

    @classmethod
    def fit(
        cls, data: Dataset, groups: Sequence[tuple[Integers, Settings]], runner: Runner, whole: bool
    ) -> list[Self]:
        """Return a model for each group of outputs. Several groups must have one output each.

        With `whole` each calibrates on all its rows, and otherwise as a stream does.
        """
        settings = [one for _, one in groups]
        if not whole and any(one["adaptive"] and one["calibration"] is None for one in settings):
            tables = [rows_for(data.to_host(), *group) for group in groups]
            return cls._start_streams(tables, settings, runner)
        limit = None if whole else STREAM_CALIBRATION
        limited = [{**one, "calibration": one["calibration"] or limit} for one in settings]
        outputs = np.concatenate([one for one, _ in groups]) if len(groups) > 1 else None
        lists = [select_rows(data, *group) for group in groups]
        if outputs is None:
            data = data.of_outputs(groups[0][0])
        index = np.arange(len(groups))
        calibrations = calibrate_segments(data, Segments.from_lists(lists), limited, index, outputs)
        models = []
        for segment, model in enumerate(fit_engines(calibrations, settings, lists, runner)):
            columns = slice(None) if outputs is None else groups[segment][0]
            rows = rows_for(data, columns, settings[segment])
            stream = create_stream(rows, calibrations, segment, limited[segment])
            models.append(cls(settings[segment], *model, Backlog(stream, NO_HASHES)))
            models[-1]._warn_if_full(0)
        return models

    @classmethod
    def _start_streams(
        cls, tables: list[Dataset], settings: list[Settings], runner: Runner
    ) -> list[Self]:
        """Each is fitted on the rows of its last calibration, and then learns the rest."""
        plans = [plan_update(None, *pair) for pair in zip(tables, settings, strict=True)]
        starts: list[Any] = [plan.start for plan in plans]
        calibrations = starts[0].calibrations
        if len(plans) > 1:
            data = Dataset.join([start.data for start in starts])
            segments = Segments(
                np.arange(len(data)), np.array([len(start.data) for start in starts])
            )
            calibrations = calibrate_segments(data, segments, settings, np.arange(len(plans)))
        numbers = [start.numbers for start in starts]
        fitted = fit_engines(calibrations, settings, numbers, runner, len(plans[0].weights))
        models = []
        for index, model in enumerate(fitted):
            plan = continue_plan(model, tables[index], plans[index], settings[index])
            final, stream = finalize_update(model, plan, settings[index], runner, 0)
            models.append(cls(settings[index], *final, Backlog(stream, NO_HASHES)))
            models[-1]._warn_if_full(0)
        return models

    @property
    def encoding(self) -> Encoding:
        return self.backlog.stream.encoding

    @property
    def outliers(self) -> Integers:
        return self.backlog.stream.outliers

    @property
    def n_rows(self) -> int:
        return self.backlog.stream.n_rows + self.backlog.n_waiting

    def learned_settings(self) -> dict:
        return shown(self.chosen)

    def note(self, changes: Settings) -> None:
        self.caught_up()
        self.settings = {**self.settings, **changes, "open": self.settings["open"] - {*changes}}
        self.chosen = {**self.chosen, **changes}

    def download_rows(self) -> None:
        stream = self.backlog.stream
        self.backlog = self.backlog._replace(stream=replace(stream, held=stream.held.to_host()))

    @property
    def uncertainty(self) -> Uncertainty:
        return create_uncertainty(self.engine, self.backlog.stream)

    def update_profiles(self) -> Floats:
        """Return the profile, after fitting it if it is due."""
        if self.local is not None:
            return self.local.profile
        if (stream := self.backlog.stream).needs_profile:
            profile = fit_profile(self.engine, stream)
            stream = replace(stream, profile=profile, needs_profile=False)
            self.backlog = self.backlog._replace(stream=stream)
        return stream.profile

    def locate_models(self, X: Array, ids: None) -> Integers:
        return np.zeros(len(X), np.int64)

    def compute_log_probabilities(self, X: Array, ids: None, scores: Floats) -> Floats:
        """For a classifier, from the results of `predict`."""
        return apply_links(np.asarray(self.chosen["link"]), scores)

    def update_link(self) -> None:
        """Calibrate a classifier again, on an even sample of all the rows that it has learned.

        A blend has no leave-one-out scores, and a level's mean holds its own rows' labels.
        """
        stream = self.caught_up().stream
        is_due = stream.n_rows > stream.n_calibrated and self.local is None
        if not is_due or (stream.encoding.n_levels > 1).any():
            return
        rows = stream.sample_learned_rows(LINK_TEST_ROWS)
        if not len(rows):
            return
        models = np.zeros(len(rows), np.int64)
        scores = compute_left_out_errors(self.engine, rows.X, rows.Y, rows.weights, models)[0]
        if np.isnan(scores).any(axis=1).mean() < _MAX_UNSCORED_FRACTION:
            (link,), _ = fit_links(
                scores[None], rows.Y[None], normalize_weights(rows.weights)[None]
            )
            link = weigh_classes(link, self.settings["class_weight"], rows.weights @ rows.Y)
            self.chosen = {**self.chosen, "link": link}

    def caught_up(self) -> Backlog:
        self.backlog = self.backlog.caught_up(self.settings)
        return self.backlog

    def learn_routine(self, X: Floats, Y: Floats) -> bool:
        """Learn a few sound rows, if they call for nothing more. Returns whether it did."""
        engine, backlog = self.engine, self.backlog
        if backlog.n_waiting >= MOST_WAITING_ROWS:
            backlog = self.caught_up()
        rows = np.concatenate((X, Y), axis=1)
        if len(X) > MOST_WAITING_ROWS or not backlog.stream.is_routine(rows, backlog.n_waiting):
            return False
        before, size = engine.counts(0)
        try:
            engine.learn(engine.load(X, Y), all_rows(1, len(X)), 0)
            raise_if_failed(engine)
            self.backlog = backlog.with_routine(rows)
        except BaseException:
            self.backlog = backlog.with_routine(rows[: engine.counts(0)[0] - before])
            raise
        if self.local is not None:
            self.local.learn(engine.specs, X, Y, np.ones(len(X)))
        if size + len(X) >= engine.specs.max_dictionary[0] > size:
            self._warn_if_full(size)
        return True

    def go_on(self, data: Dataset, ids: None, runner: Runner) -> None:
        """A model that starts afresh changes only once all the rows are learned."""
        engine, settings, (stream, hashes, *_) = self.engine, self.settings, self.caught_up()
        given = data.labelled_rows()
        if (is_gap := np.isnan(data.Y)).any():  # Its own prediction teaches a model nothing.
            guesses = predictions(engine, self.encoding.encode(data.X))
            data = replace(data, Y=np.where(is_gap, guesses, data.Y))
        plan, size = plan_update(stream, data, settings), int(engine.dictionary_size[0])
        before = engine.samples_seen[0]
        n_strays = stream.n_strays
        model = FittedModel(engine, self.chosen, self.local)
        try:
            if plan.start is None:
                learn_last(model, data, plan)
            else:
                model, plan = refit_model(plan, data, settings, runner)
                size = n_strays = 0
            model, later = finalize_update(model, plan, settings, runner, n_strays)
            backlog = Backlog(later, latest_hashes(hashes, given))
            with signals_held():
                self.engine, self.chosen, self.local = model
                self.backlog = backlog
        except BaseException:
            if self.backlog.stream is stream and (count := self.engine.samples_seen[0] - before):
                later = plan_update(stream, data.take(slice(count)), settings).stream
                self.backlog = Backlog(later, latest_hashes(hashes, given[:count]))
            raise
        if later.n_calibrated > max(stream.n_calibrated, SAMPLE_ROWS) and later.due:
            remedy = choose_remedy(" To prevent that, set calibration to a number of rows.", "")
            warn(
                "The rows have gone far beyond their earlier range, so the model has started "
                f"afresh from a sample of {len(later.held):,}.{remedy}"
            )
        self._warn_if_full(size)

    def predict(self, X: Array, ids: None, with_std: bool, noise: bool) -> list[Array]:
        """Return the predictions, and perhaps their standard deviations, where `X` lies."""
        engine = self.engine
        raise_if_failed(engine)
        inputs = self.encoding.encode(X)
        shape = len(X), engine.specs.n_outputs
        answer = partial(engine.answers, engine.load(inputs), all_rows(1, len(X)), shape)
        if self.local is None:
            result = answer(with_std, isinstance(X, np.ndarray), noise)
            return [*result] if with_std else [result]
        mean, std = answer(with_std=True)
        blend = self.local.blend(engine.specs, inputs, mean, std)
        results = [blend.mean]
        if with_std:
            results.append(blend.std_ratio * (std if noise else answer(True, noise=False)[1]))
        return [move_like(values, X) for values in results]

    def warn_of_levels(self, X: Floats, ids: None, schema: Schema) -> None:
        warn_of_levels(self.encoding, X, schema)

    def exported(self) -> Self:
        local = self.local and self.local.exported()
        return replace(self, engine=self.engine.exported(), local=local)  # type: ignore[arg-type]

    def contents(self) -> tuple[Header, Arrays]:
        stream, arrays = self.caught_up().stream.export_state()
        arrays |= engine_arrays(self.engine) | {"row_hashes": self.backlog.hashes}
        arrays |= self.local.export_arrays() if self.local else {}
        header = {"precision": self.engine.precision, "settings": shown(self.chosen)}
        return header | {"stream": stream}, arrays

    @classmethod
    def from_contents(
        cls, settings: Settings, header: Header, arrays: Arrays, machine: Header, categories: tuple
    ) -> Self:
        engine = read_engine(header, arrays, machine)
        stream = Stream.from_state(header["stream"], arrays, engine.specs, categories)
        backlog = Backlog.loaded(stream, arrays["row_hashes"].astype(np.uint64))
        local = LocalModels.from_arrays(header, arrays, machine, engine.specs)
        return cls(settings, engine, header["settings"], local, backlog)

    def _warn_if_full(self, earlier_size: int) -> None:
        specs, settings = self.engine.specs, self.settings
        # An adaptive model's dictionary is meant to fill, and its width is tuned to suit.
        is_meant = settings["adaptive"] or "max_dictionary" not in settings["open"]
        is_filled = earlier_size < (limit := specs.max_dictionary[0]) == self.engine.counts(0)[1]
        if is_filled and not (is_meant or specs.trait("has_budget")[0]):
            warn(
                f"The dictionary is full at {limit:,} entries, so new regions of X will not be "
                "learned. Raise width, threshold or max_dictionary."
            )
