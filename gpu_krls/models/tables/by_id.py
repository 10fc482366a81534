"""A model for each id of a long table, and one for all, in one engine."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from gpu_krls.data.ids import Ids
from gpu_krls.data.schema import Schema
from gpu_krls.engines.arrays import take_rows
from gpu_krls.engines.interface import Array, Floats, Integers
from gpu_krls.models.engine_arrays import engine_arrays, read_engine, require
from gpu_krls.models.tables.blending import MIN_ROWS_ALONE, Blend, Deviations, Terms
from gpu_krls.models.tables.dataset import warn_of_levels
from gpu_krls.models.tables.defaults import shown, table_settings
from gpu_krls.models.tables.error_profiles import widen_for_few_rows
from gpu_krls.models.tables.learning import raise_if_failed
from gpu_krls.models.tables.model_rows import predict_by_model
from gpu_krls.models.tables.row_buffer import RowBuffer
from gpu_krls.models.tables.uncertainty import Uncertainty
from gpu_krls.preprocessing.dataset import Dataset
from gpu_krls.preprocessing.encoding import Encoding
from gpu_krls.preprocessing.segments import Segments
from gpu_krls.storage.migrations import Arrays, Header
from gpu_krls.training.arrays import on_host
from gpu_krls.training.scaling import GOLDEN, SAMPLE_ROWS
from gpu_krls.training.settings import Params, Settings
from gpu_krls.tuning.links import apply_links, mix_with_pooled

TALLY = np.dtype([(name, np.int64) for name in ("n_rows", "n_calibrated", "n_wild")])
MAX_BUFFERED_ROWS = 2000  # of an id
_LATEST_ROWS = 200  # of those. The others are an even sample.
_MIN_ROWS_FOR_STD = 5
_PROBED_IDS = 15
BY_MODEL = (
    *("tally", "ends", "input_ends", "inlier_range", "outside_counts", "encoding_index"),
    *("profiles", "needs_profile"),
)


@dataclass
class ById:
    """Model 0 learns a sample of all the rows, and answers for an id that has none of its own.

    Model i + 1 is that of id i. The arrays in BY_MODEL have a row for each model.
    """

    local = None  # Ids have no local models.

    params: Params
    categories: tuple[int, ...]
    engine: Any = None
    encoding: Any = None
    encoding_index: Any = None  # each model's segment of `encoding`
    start: Settings | None = None  # what the ids have learned together
    chosen: tuple[Settings, ...] = ()  # by model
    tally: Any = None
    ends: Any = None  # (models, 2, outputs): of the targets that are learned
    input_ends: Any = None  # (models, 2, columns)
    inlier_range: Any = None  # (models, 2, outputs + columns). Infinite if rows are not checked
    outside_counts: Any = None  # (models, 2): the rows outside that range, and the far inputs
    profiles: Any = None  # (models, outputs, PROFILE_LENGTH)
    needs_profile: Any = None  # It has been fitted, and has learned nothing since.
    buffer: tuple[RowBuffer, ...] = ()  # It may still have rows that `compact_buffer` drops.
    blend: Blend | None = None
    outliers: Any = None
    n_rows: int = 0
    n_started: int = 0  # the rows so far, when all models were last fitted
    _first_rows: tuple[Segments, RowBuffer] | None = None  # cached from `buffer`

    @property
    def max_complete_rows(self) -> int:
        """An id has all its rows in the buffer up to this many."""
        return self.params["calibration"] or MAX_BUFFERED_ROWS

    def learned_settings(self, names: Sequence[Any]) -> dict:
        by_id = {name: one for name, one in zip(names, self.chosen[1:], strict=True) if one}
        return {**self.chosen[0], "id_col": self.params["id_col"], "series_settings": by_id}

    def note(self, changes: Settings) -> None:
        self.params = {**self.params, **changes}
        self.chosen = tuple(one and shown({**one, **changes}) for one in self.chosen)

    def download_rows(self) -> None:
        self.buffer = tuple(part.to_host() for part in self.buffer)

    def is_retained(self, rows: RowBuffer) -> NDArray[np.bool_]:
        row_counts = self.tally["n_rows"][rows.model]
        is_retained = row_counts <= self.max_complete_rows
        if not is_retained.all() and table_settings(self.params)["adaptive"]:
            is_retained |= rows.rank * GOLDEN % 1 * row_counts < MAX_BUFFERED_ROWS - _LATEST_ROWS
            is_retained |= (rows.rank >= row_counts - _LATEST_ROWS) | (rows.rank < MIN_ROWS_ALONE)
        return is_retained

    def compact_buffer(self) -> RowBuffer:
        rows = RowBuffer.join(self.buffer)
        return rows.take(self.is_retained(rows))

    def is_pooled(self, rows: RowBuffer) -> NDArray[np.bool_]:
        """Whether model 0 learns each row. It takes them evenly from the stream."""
        return rows.number * GOLDEN % 1 * self.tally["n_rows"].sum() < SAMPLE_ROWS

    def encode(self, X: Array, models: Integers) -> Array:
        """Return each row as its model takes it."""
        return self.uncertainty.encode(X, models)

    @property
    def uncertainty(self) -> Uncertainty:
        arguments = self.engine, self.encoding, self.encoding_index, self.categories
        return Uncertainty(*arguments, self._get_learned_rows)

    def update_profiles(self) -> Floats:
        """Return the profiles, after fitting those that are due."""
        if self.needs_profile.any():
            models = np.flatnonzero(self.needs_profile)
            fitted = self.uncertainty.fit_profiles(models)
            row_counts = self.tally["n_rows"][models]
            # The pooled model counts no rows, and a blend has its own std.
            widen_for_few_rows(fitted, np.where(row_counts < MIN_ROWS_ALONE, np.inf, row_counts))
            profiles = self.profiles.copy()
            profiles[models] = fitted
            self.profiles = profiles
            self.needs_profile = np.zeros_like(self.needs_profile)
        return self.profiles

    def locate_models(self, X: Array, ids: Ids) -> Integers:
        return self.get_models(ids.indices)

    def predict(self, X: Array, ids: Ids, with_std: bool, noise: bool) -> list[Array]:
        """Return the predictions, and perhaps their standard deviations, where `X` lies."""
        models = self.get_models(ids.indices)
        row_counts = self.tally["n_rows"][models]
        self.raise_if_failed(models, ids)
        is_small = (row_counts < MIN_ROWS_ALONE) & (models > 0)
        is_blended = self.blend is not None and bool(is_small.any())
        X = on_host(X) if is_blended else X
        results = [self._predict_rows(X, models)]
        if with_std:
            std_models = self.get_std_models(models)
            results.append(self._predict_rows(X, std_models, noise))
        if is_blended:
            blended = self._blend_rows(
                X[is_small], models[is_small], [one[is_small] for one in results]
            )
            for values, blended_values in zip(results, blended, strict=True):
                values[is_small] = blended_values
        return results

    def compute_log_probabilities(self, X: Array, ids: Ids, scores: Floats) -> Floats:
        """For a classifier, from the results of `predict`."""
        models = self.get_models(ids.indices)
        present, owners = np.unique(models, return_inverse=True)
        links = np.array([self.chosen[model]["link"] for model in present.tolist()])
        result = np.empty_like(scores)
        rows = Segments.from_owners(owners, len(present))
        for block in rows.iterate_blocks(len(scores)):
            indices = block.gather(rows.rows)
            result[indices] = apply_links(links[block.indices], scores[indices])
        row_counts = self.tally["n_rows"][models]
        if (is_small := (row_counts < MIN_ROWS_ALONE) & (models > 0)).any():
            pooled = on_host(self._predict_rows(take_rows(X, is_small), 0 * models[is_small]))
            link = np.asarray(self.chosen[0]["link"])
            result[is_small] = mix_with_pooled(scores[is_small], row_counts[is_small], link, pooled)
        return result

    def get_models(self, id_indices: Integers) -> Integers:
        """Return each id's own model if that has had rows, or else the pooled one."""
        models = (id_indices + 1) * (id_indices + 1 < len(self.tally))
        return models * (self.tally["n_rows"][models] > 0)

    def get_std_models(self, models: Integers) -> Integers:
        """Return `models`, with the pooled one for each that has too few rows for a variance."""
        return np.where(self.tally["n_rows"][models] < _MIN_ROWS_FOR_STD, 0, models)

    def warn_of_levels(self, X: Floats, ids: Ids, schema: Schema) -> None:
        if self.categories:
            owners = self.encoding_index[self.get_models(ids.indices)]
            warn_of_levels(self.encoding, X, schema, owners)

    def raise_if_failed(self, models: Integers, ids: Ids) -> None:
        for model in models[self.engine.failed[models]][:1]:
            raise_if_failed(self.engine, model, f" of {ids.names[model - 1]!r}" if model else "")

    def select_ids(self, id_indices: Integers) -> Self:
        """Return a copy that has only these ids, in this order, and shares no memory."""
        models = np.r_[0, id_indices + 1]
        new_models = np.zeros(len(self.tally), np.int64)
        new_models[models] = np.arange(len(models))
        rows = self.compact_buffer()
        rows = rows.take(new_models[rows.model] > 0)
        arrays = {name: getattr(self, name)[models] for name in BY_MODEL}
        result = replace(
            self,
            engine=self.engine.copy(models),
            chosen=tuple(self.chosen[model] for model in models.tolist()),
            buffer=(rows._replace(model=new_models[rows.model]),),
            _first_rows=None,
            **arrays,
        )
        result.drop_unused_encodings()
        return result

    def drop_unused_encodings(self) -> None:
        used, self.encoding_index = np.unique(self.encoding_index, return_inverse=True)
        self.encoding = self.encoding.take(used)

    def exported(self) -> Self:
        buffer = (self.compact_buffer(),)
        return replace(self, engine=self.engine.exported(), buffer=buffer, _first_rows=None)

    def contents(self) -> tuple[Header, Arrays]:
        names = "start", "chosen", "n_rows", "n_started"
        header = {"precision": self.engine.precision, **{n: getattr(self, n) for n in names}}
        arrays = engine_arrays(self.engine) | self.encoding.export_arrays()
        arrays |= {name: getattr(self, name) for name in (*BY_MODEL, "outliers")}
        arrays |= {f"held_{name}": one for name, one in self.compact_buffer()._asdict().items()}
        if self.blend is not None:
            arrays |= {f"blend_{name}": values for name, values in self.blend._asdict().items()}
        return header, arrays | {"tally": self.tally.view(np.int64)}

    @classmethod
    def from_contents(
        cls, params: Params, header: Header, arrays: Arrays, machine: Header, categories: tuple
    ) -> Self:
        rows = RowBuffer._make(arrays[f"held_{name}"] for name in RowBuffer._fields)
        result = cls(
            params=params,
            categories=categories,
            engine=read_engine(header, arrays, machine),
            encoding=Encoding.from_arrays(arrays),
            start=header["start"],
            chosen=tuple(header["chosen"]),
            buffer=(rows,),
            n_rows=header["n_rows"],
            n_started=header["n_started"],
        )
        vars(result).update({name: arrays[name] for name in (*BY_MODEL, "outliers")})
        result.tally = result.tally.view(TALLY)
        if "blend_std" in arrays:
            result.blend = Blend._make(arrays[f"blend_{name}"] for name in Blend._fields)
        specs = result.engine.specs
        lengths = {len(getattr(result, name)) for name in (*BY_MODEL, "chosen")}
        require(lengths == {len(specs)}, "the number of ids")
        require(rows.Y.shape == (len(rows.X), specs.n_outputs), "the held rows' shape")
        require(result.encoding.input_counts.max() <= specs.n_columns, "the encoding")
        require(rows.X.shape[1] == result.encoding.feature_count, "the held rows' shape")
        return result

    def _get_learned_rows(self, models: Integers) -> tuple[Dataset, Segments]:
        rows = self.compact_buffer()
        is_learned = ~np.isin(rows.number, self.outliers)
        by_model = Segments.from_owners(rows.model, len(self.tally))
        pooled = Segments.from_lists([np.flatnonzero(self.is_pooled(rows))])
        segments = Segments.join([pooled, by_model]).take(models + (models > 0))
        return Dataset(*rows[:3]), segments.select(is_learned[segments.rows])

    def _predict_rows(self, X: Array, models: Integers, noise: bool | None = None) -> Array:
        return predict_by_model(self.engine, self.encode(X, models), models, noise)

    def _blend_rows(self, X: Floats, models: Integers, own_results: list[Floats]) -> list[Floats]:
        """For rows of ids that have fewer than MIN_ROWS_ALONE."""
        assert self.blend is not None
        if self._first_rows is None:
            rows = RowBuffer.join(self.buffer)
            rows = rows.take(rows.rank < MIN_ROWS_ALONE).to_host()
            self._first_rows = Segments.from_owners(rows.model, len(self.tally)), rows
        by_model, rows = self._first_rows
        present, owners = np.unique(models, return_inverse=True)
        train = by_model.take(present)
        # The pooled model goes on learning, so its fit to the ids is checked as it now is.
        probes = by_model.take(np.flatnonzero(by_model.counts > 2)[:_PROBED_IDS])
        all_rows = np.r_[X, rows.X[np.r_[train.rows, probes.rows]]]
        pooled = self._predict_rows(all_rows, np.zeros(len(all_rows), np.int64))
        pooled, train_pooled, probe_pooled = np.split(pooled, [len(X), len(X) + len(train.rows)])
        slope: Any = 1
        if len(probes):
            probe_values = rows.Y[probes.rows], rows.weights[probes.rows], probe_pooled
            slope = Deviations.compute(probes, *probe_values).compute_common_slope()
        train_values = rows.Y[train.rows], rows.weights[train.rows], train_pooled
        terms = Terms.compute(train, train_values, owners, (own_results[0], pooled), slope)
        row_counts = self.tally["n_rows"][models]
        results = [self.blend.predict(terms, row_counts)]
        if len(own_results) > 1:
            # The pooled model's doubt grows with the distance from the data.
            pooled_std = self._predict_rows(X, np.zeros_like(models), noise=False)
            pooled_fraction = self.blend.fractions[row_counts, 1:]
            std = np.hypot(self.blend.compute_std(terms, row_counts), pooled_fraction * pooled_std)
            results.append(np.where(np.isnan(std), own_results[1], std))
        return results
