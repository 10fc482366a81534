"""What a regressor and a classifier share: reading tables, learning them, ids and saving."""

from collections.abc import Iterable
from contextlib import nullcontext
from numbers import Integral
from typing import Any, Self

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike

from gpu_krls.data.containers import as_feature_table
from gpu_krls.data.feature_types import Inference
from gpu_krls.data.features import NUMBERS, create_feature_table
from gpu_krls.data.ids import IdIndex, Ids, list_id_columns
from gpu_krls.data.schema import Schema
from gpu_krls.data.seen_rows import NO_HASHES
from gpu_krls.data.table import Table
from gpu_krls.engines.arrays import select_device
from gpu_krls.engines.base import Engine
from gpu_krls.engines.choice import following_data
from gpu_krls.engines.cuda.runtime import open_gpu
from gpu_krls.engines.interface import (
    STATUSES,
    Floats,
    Integers,
    ModelSpecs,
    ModelState,
)
from gpu_krls.errors import WHY_LEFT_OUT, OutlierWarning
from gpu_krls.interruption import signals_held
from gpu_krls.models.base import Model, portable
from gpu_krls.models.docstrings import documented
from gpu_krls.models.locking import locked
from gpu_krls.models.tables.dataset import (
    align_targets,
    categories_of,
    check_inputs,
    check_targets,
    get_target_names,
    infer_inputs,
    is_ready,
    labelled,
    split_ids,
)
from gpu_krls.models.tables.defaults import table_settings
from gpu_krls.models.tables.first_rows import FirstRows
from gpu_krls.models.tables.parts import Parts
from gpu_krls.models.tables.row_reader import RowReader
from gpu_krls.models.tables.serving import ServingCache
from gpu_krls.preprocessing.dataset import Dataset
from gpu_krls.preprocessing.encoding import Encoding
from gpu_krls.progress import show_progress
from gpu_krls.storage.migrations import Arrays, Header
from gpu_krls.text import quoted_list, warn
from gpu_krls.training.arrays import device_for, gpu_of, on_host
from gpu_krls.training.runner import Runner
from gpu_krls.training.settings import Params


def warn_of_outliers(rows: Integers, fate: str) -> None:
    if len(rows):
        warn(
            f"Targets that look like mistakes {fate}: rows {quoted_list(rows.tolist())}, counted "
            f"from 0. {WHY_LEFT_OUT} If they are real, set drop_outliers=False.",
            OutlierWarning,
        )


class TableModel(Model):
    """A subclass is a dataclass, whose fields include these settings."""

    id_col: Any
    series_settings: Any
    solver: Any
    device: str
    memory_limit: int | None
    verbose: bool

    feature_names_in_: Any
    schema_: Schema | None  # how its data was read
    _parts: Parts
    _ids: IdIndex
    _serving: ServingCache
    _target_names: list[str]  # if they came as a frame
    _output_shape: tuple[int, ...]
    _first_rows: FirstRows | None

    @property
    @locked
    def device_(self) -> str:
        """str: The device that holds the model, such as "cpu" or "cuda:0"."""
        return self._engines[0].device

    @property
    @locked
    def specs_(self) -> ModelSpecs:
        """ModelSpecs: The settings and the scaling that the engine uses, with a row per model.

        Targets with models of their own follow one another. With `id_col` each has its pooled
        model first, and then one for each of `ids_`.
        """
        each = [engine.specs for engine in self._engines]
        return each[0] if len(each) == 1 else ModelSpecs.join(each)

    @property
    @locked
    def settings_(self) -> dict[str, Any]:
        """dict: The settings with which it learned its calibration rows, as `KRLS` takes them.

        They include what was tuned. A setting that follows a fixed rule may still be "auto". With
        several models they are the first one's, with `target_settings` or `series_settings`.
        """
        self._require_fitted()
        return self._parts.learned_settings(*[self._ids.names] * self._has_ids)

    @property
    @locked
    def ids_(self) -> list[Any]:
        """list: The ids that it has learned, in the order in which they came.

        With several columns in `id_col`, each is a tuple.
        """
        self._require_fitted()
        return [*self._ids.names]

    @property
    @locked
    def outliers_(self) -> Integers:
        """ndarray of shape (outliers,): The numbers, from 0, of the rows with a wild target."""
        self._require_fitted()
        return self._parts.outliers

    @property
    @locked
    def dictionary_size_(self) -> int:
        """int: The number of entries in the dictionary, or in the largest of them."""
        return int(max(engine.dictionary_size.max() for engine in self._engines))

    @property
    @locked
    def local_models_(self) -> int:
        """int: The number of partitions into local models, or the largest among the targets."""
        self._require_fitted()
        return max(len(part.local.partitions) if part.local else 0 for part in self._parts.models)

    @property
    @locked
    def samples_seen_(self) -> int:
        """int: How many rows it has taken in, counting those that were left out."""
        self._require_fitted()
        return self._parts.samples_seen

    @property
    @locked
    def status_(self) -> str:
        """str: "ok", "promoted" if P had to become float64, or "failed" if it broke down."""
        return STATUSES[max(engine.status_codes.max() for engine in self._engines)]

    def __sklearn_is_fitted__(self) -> bool:
        return hasattr(self, "_parts")

    @documented
    @locked
    def inputs_for(self, X: ArrayLike) -> Floats:
        """Return these rows as numbers with no gap, which is how the model's engine takes them.

        Parameters
        ----------
        {rows}

        Returns
        -------
        ndarray of shape (rows, inputs)
            The numbers and dates, then a mark for each feature that had gaps, then the categories.
        """
        self._require_fitted()
        features, ids, schema = self._features(on_host(X))
        model = self._parts.models[0]
        model.warn_of_levels(features, ids, schema)
        if ids is None:
            return model.encoding.encode(features)
        models = model.get_models(ids.indices)
        inputs = model.encode(features, models)
        return inputs * (np.arange(inputs.shape[1]) < model.engine.specs.n_inputs[models, None])

    @documented
    @locked
    def state(self, model: Any = None, *, id: Any = None, output: Any = None) -> ModelState:
        """Return what a model has learned. It must be named if targets or ids have their own.

        Parameters
        ----------
        model : int, str or tuple, optional
            Its row in `specs_`, or else an id.
        id : int, str or tuple, optional
            One of `ids_`, also if it is a whole number.
        output : int or str, optional
            The index or the name of the target, if the targets have models of their own.

        Returns
        -------
        {state}
        """
        engines = self._engines
        if isinstance(model, Integral):
            if id is not None or output is not None:
                raise ValueError("give either a row of specs_, or an id and an output")
            starts = np.cumsum([0, *(len(engine.specs) for engine in engines)])
            row = range(starts[-1])[model]
            part = int(np.searchsorted(starts, row, "right")) - 1
            return engines[part].export(row - starts[part])
        name = model if id is None else id
        if output is not None:
            output = self._target_names.index(output) if output in self._target_names else output
            pairs = zip(engines, self._parts.groups, strict=True)
            engines = [engine for engine, (outputs, _) in pairs if output in outputs]
            if not engines:
                raise ValueError(f"output must be from 0 to {self._parts.n_outputs - 1}")
        if len(engines) > 1 or (name is None and len(engines[0].specs) > 1):
            raise ValueError(
                f"this KRLS holds {len(self.specs_):,} models, for its targets or ids, and one is "
                "needed here. Name its id or output to state(), or fit one target or id alone."
            )
        return engines[0].export(0 if name is None else 1 + self._find_ids([name])[0])

    @documented
    @locked
    def drop_ids(self, ids: Iterable[Any]) -> Self:
        """Forget these ids, and free their models and their rows.

        An id that comes again starts anew. The pooled model keeps what it has learned from them.

        Parameters
        ----------
        ids : list
            Some of `ids_`. Any other is an error, and nothing is then dropped.

        Returns
        -------
        {self}
        """
        indices = self._find_ids(ids)
        self._keep_ids(np.setdiff1d(np.arange(len(self._ids.names)), indices))
        return self

    @documented
    @locked
    def select_ids(self, ids: Iterable[Any]) -> Self:
        """Return a copy that has only these ids, and the pooled model.

        Parameters
        ----------
        ids : list
            Some of `ids_`, in the order that the copy is to have.

        Returns
        -------
        KRLS
            It shares nothing with this model, which does not change.
        """
        indices = self._find_ids(ids)
        selected = object.__new__(type(self))
        vars(selected).update(vars(self), _loaded_from=None)
        selected._keep_ids(indices)
        return selected

    def contents(self) -> tuple[Header, Arrays]:
        self._require_fitted()
        header, arrays = self._parts.contents()
        header |= {
            "schema": self.schema_ and self.schema_.record(),
            "params": portable(self._parameters()),
            "trained_with": portable(self._parts.params),
            "output_shape": self._output_shape,
            "feature_names": getattr(self, "feature_names_in_", None),
        }
        header |= {"ids": self._ids.names} if self._has_ids else {}
        header |= {"target_names": self._target_names} if self._target_names else {}
        if self._first_rows is not None:
            first_header, first_arrays = self._first_rows.export_state()
            header |= first_header
            arrays |= first_arrays
        return header, arrays | {"cell_hashes": self.cell_hashes_}

    @classmethod
    def from_contents(cls, header: Header, arrays: Arrays, machine: Header) -> Self:
        model = cls(**header["params"], **machine)
        params = model._parameters() | header["trained_with"]
        model.schema_ = header["schema"] and Schema.from_record(header["schema"])
        categories = categories_of(model.schema_ or NUMBERS)
        model._parts = Parts.from_contents(params, header, arrays, machine, categories)
        model._output_shape = tuple(header["output_shape"])
        names = [tuple(name) if isinstance(name, list) else name for name in header.get("ids", [])]
        model._ids = IdIndex(names)
        model._serving = ServingCache()
        model._target_names = header.get("target_names", [])
        model._first_rows = None
        if "first_rows" in header:
            model._first_rows = FirstRows.from_state(header, arrays, model.schema_ or NUMBERS)
        model.cell_hashes_ = arrays["cell_hashes"].astype(np.uint64)
        model.n_features_in_ = model._encoding.feature_count + len(
            list_id_columns(params["id_col"])
        )
        if header["feature_names"] is not None:
            model.feature_names_in_ = np.array(header["feature_names"], object)
        return model

    @property
    def _engines(self) -> list[Engine]:
        self._require_fitted()
        return [one.engine for one in self._parts.models]

    def _follow(self, gpu: str | None) -> None:
        for one in self._parts.models:
            one.engine = following_data(one.engine, self.device, gpu)
            if one.local and gpu and (self.device, one.local.engine.device) == ("auto", "cpu"):
                one.local = one.local.move_to_device(gpu, self.memory_limit)

    @property
    def _has_ids(self) -> bool:
        return self._parts.params["id_col"] is not None

    def _find_ids(self, ids: Iterable[Any]) -> Integers:
        """Return the distinct indices of these ids, all of which must be known."""
        self._require_fitted()
        if not self._has_ids:
            raise ValueError("this model was fitted without id_col, and so has no ids")
        if isinstance(ids, str) or not isinstance(ids, Iterable):
            raise TypeError(f"ids must be a list of ids, such as [{ids!r}]")
        names = [*ids]
        indices = [*map(self._ids.find, names)]
        if unknown := [name for name, index in zip(names, indices, strict=True) if index < 0]:
            raise ValueError(f"the model has no id {quoted_list(unknown)}")
        return np.array([*dict.fromkeys(indices)], np.int64)

    def _keep_ids(self, indices: Integers) -> None:
        parts = self._parts.select_ids(indices)
        with signals_held():
            self._parts = parts
            self._ids = IdIndex([self._ids.names[index] for index in indices.tolist()])
            self._serving = ServingCache()
            self._first_rows = None  # They include the other ids' rows.

    def _get_row_reader(self, schema: Schema) -> RowReader:
        reader = self._serving.reader
        if reader is None or reader.schema is not schema:
            names = getattr(self, "feature_names_in_", None)
            labels = [*range(self.n_features_in_)] if names is None else [*names]
            id_columns = list_id_columns(self._parts.params["id_col"])
            # A frame with labels that are not all strings has no names, and goes by its labels.
            is_located = all(label in labels for label in id_columns)
            positions = [labels.index(label) for label in id_columns] if is_located else None
            reader = self._serving.reader = RowReader(schema, names, len(labels), positions)
        return reader

    def _predict_rows(
        self, X: Any, with_std: bool, noise: bool, level: float | None = None
    ) -> list[Any]:
        """Return the arrays of `Parts.predict`, shaped as the targets were."""
        features, ids, parts, gpu = self._read_rows(X)
        with select_device(features):
            results = parts.predict(features, ids, with_std, noise, level)
            results = [values.reshape(len(features), *self._output_shape) for values in results]
        return results if gpu is None else [*map(open_gpu(gpu).upload, results)]

    def _read_rows(self, X: Any) -> tuple[Floats, Ids | None, Parts, str | None]:
        """Return the features and ids to predict, the models that are to, and the GPU of `X`."""
        gpu = None
        ids = None
        schema = self.schema_ or NUMBERS
        if not self._has_ids and (inputs := self._ready_inputs(X)) is not None:
            features = inputs
        elif row := self._get_row_reader(schema).read(X, self._ids):
            features, ids = row
        else:
            gpu = gpu_of(X)
            self._follow(gpu)
            features, ids, schema = self._features(X if gpu == self.device_ else on_host(X))
        parts = self._parts if gpu else self._get_serving_parts(len(features))
        parts.models[0].warn_of_levels(features, ids, schema)
        if ids is not None:
            self._warn_of_strangers(ids)
        return features, ids, parts, gpu

    def _get_serving_parts(self, row_count: int) -> Any:
        """Return the models that are to predict this many rows, which lie on the host."""
        if self.device != "auto" or self._parts.models[0].engine.device == "cpu":
            return self._parts
        return self._serving.choose_parts(self._parts, row_count)

    def _warn_of_strangers(self, ids: Ids) -> None:
        answering = [part.get_models(ids.indices) for part in self._parts.models]
        if all(models.all() for models in answering):
            return
        indices = np.unique(ids.indices[~np.all(answering, axis=0)])
        if names := [ids.names[index] for index in indices if index >= 0]:
            is_partly_known = ((indices >= 0) & (indices < len(self._ids.names))).any()
            detail = ", or not with every target" if is_partly_known else ""
            warn(
                f"The model has not met {quoted_list(names)}{detail}, so its pooled model answers."
            )
        if -1 in indices:
            warn("Some rows have no id, so the pooled model answers for them.")

    def _check_columns(self, X: Any, reset: bool = False) -> None:
        if reset:
            self.n_features_in_ = np.shape(X)[1]
        elif (count := np.shape(X)[1]) != self.n_features_in_:
            raise ValueError(f"X has {count} features, but the model has {self.n_features_in_}")

    def _select_features(self, X: Any) -> tuple[Any, Ids | None]:
        """A model that was made from a file picks its columns out of a frame, as of a file."""
        names = getattr(self, "feature_names_in_", ())
        X = as_feature_table(X, names)
        if isinstance(X, pd.DataFrame):
            table = Table("X", [*map(str, X.columns)], [], np.empty(0, np.int64))
            is_from_file = len(names) and self.schema_ and self.schema_.file
            if is_from_file and None not in (found := [*map(table.find, names)]):
                X = X.iloc[:, found].set_axis(names, axis=1)
            self._check_columns(X)
        elif self._has_ids:
            self._check_columns(X)
        id_col = self._parts.params["id_col"]
        if id_col is not None and len(names) and [*getattr(X, "columns", ())] != [*names]:
            id_col = [*map([*names].index, list_id_columns(id_col))]  # Its columns have no names.
        return split_ids(X, id_col, self._ids)

    def _features(self, X: Any, schema: Schema | None = None) -> tuple[Floats, Ids | None, Schema]:
        selected, ids = self._select_features(X)
        features, schema = check_inputs(selected, schema or self.schema_ or NUMBERS)
        if ids is None and not isinstance(selected, pd.DataFrame):
            self._check_columns(features)
        return features, ids, schema

    def _infer_again(self, X: Any, y: Any) -> tuple[FirstRows | None, Schema | None, Inference]:
        """Return what `FirstRows.infer_again` does, if the model has all its rows in one."""
        first_rows = self._first_rows
        if not (first_rows and self.schema_ and len(first_rows.data) == self.samples_seen_):
            return None, self.schema_, Inference()
        frame = pd.DataFrame(on_host(self._select_features(X)[0]))
        Y = check_targets(align_targets(y, self._target_names), len(frame)).reshape(len(frame), -1)
        if (frame.shape[1], Y.shape[1]) != (len(self.schema_.others), self._parts.n_outputs):
            return None, self.schema_, Inference()  # Reading them raises the error.
        return first_rows.infer_again(self.schema_, frame, create_feature_table(frame), Y)

    def _labelled(
        self, X: Any, y: Any, weights: Any, schema: Schema | None = None
    ) -> tuple[Dataset, Ids | None, Schema]:
        features, ids, schema = self._features(X, schema)
        data = labelled(features, schema, align_targets(y, self._target_names), weights)[0]
        if data.Y.shape[1] != (n_outputs := self._parts.n_outputs):
            raise ValueError(f"y has {data.Y.shape[1]} outputs, but the model has {n_outputs}")
        if ids is not None:
            ids.require_all(self._parts.params["id_col"])
        return data, ids, schema

    @property
    def _encoding(self) -> Encoding:
        return self._parts.models[0].encoding

    @property
    def _takes_inputs_as_given(self) -> bool:
        is_read = self.schema_ and (self.schema_.dates or self.schema_.missing)
        return self._encoding.is_plain and not is_read

    def _ready_inputs(self, X: Any) -> Floats | None:
        """X as an array, if it is plainly sound and has the model's columns."""
        if not self._takes_inputs_as_given:
            return None
        if (names := getattr(self, "feature_names_in_", None)) is not None:
            is_named = isinstance(X, pd.DataFrame) and X.columns.tolist() == names.tolist()
            X = X.to_numpy() if is_named else None
        n_rows = len(X) if isinstance(X, np.ndarray) and X.ndim == 2 else 0
        return X if n_rows and is_ready(X, n_rows, self.n_features_in_) else None

    def _start(
        self,
        X: Any,
        y: Any,
        sample_weight: Any,
        params: Params,
        whole: bool,
        attributes: Params | None = None,
    ) -> None:
        """`attributes` are set together with the fitted state, or not at all."""
        device = device_for(self.device, X, y)
        runner = Runner(device, self.memory_limit, solver=self.solver)
        X = as_feature_table(X if runner.uses_device(gpu_of(X)) else on_host(X))
        selected, ids = split_ids(X, self.id_col, IdIndex([]))
        features, schema, table, inference = infer_inputs(selected, y)
        data, output_shape = labelled(features, schema, y, sample_weight)
        if ids is not None:
            ids.require_all(self.id_col)
        display = show_progress("Fitting") if self.verbose else nullcontext()
        with select_device(features), display as runner.progress:
            parts = Parts.started(data, ids, params, runner, whole)
        first_rows = None
        if table is not None:
            first_rows = FirstRows.create(data, _get_id_indices(ids), table, inference, whole)
        with signals_held():
            self._parts, self._output_shape = parts, output_shape
            vars(self).update(attributes or {})
            self._first_rows = first_rows
            self._ids = IdIndex(ids.names if ids else [])
            self._serving = ServingCache()
            self._target_names = get_target_names(y)
            self.schema_ = None if schema is NUMBERS else schema
            self.cell_hashes_, self._loaded_from = NO_HASHES, None
            self._check_columns(X, reset=True)
        warn_of_outliers(parts.outliers, "are not learned")
        named_ids = {*map(str, self.series_settings or ())} if whole else set()
        if named_ids and (unused := named_ids - {*map(str, self._ids.names)}):
            warn(f"series_settings names {quoted_list(sorted(unused))}, but no row has that id.")

    def _count_seen(self, X: Any, y: Any) -> int:
        self._require_fitted()
        return self._parts.count_seen(
            *self._labelled(on_host(X), y, None)[:2], len(self.cell_hashes_)
        )

    def _learn_further_rows(self, X: Any, y: Any, sample_weight: Any) -> None:
        self._parts.download_rows()
        self._parts.update_profiles()
        self._serving.invalidate_models()
        if self._may_have_changed:
            self._parts.follow(self._get_table_params())
            self._may_have_changed = False
        lone = self._parts.lone if self._first_rows is None else None
        if lone and sample_weight is None and (inputs := self._ready_inputs(X)) is not None:
            Y: Any = y.to_numpy() if isinstance(y, pd.Series) else y
            count = len(inputs)
            is_plain = is_ready(Y, count, *self._output_shape)
            if is_plain and lone.learn_routine(inputs, Y.reshape(count, -1)):
                return
        parts = self._parts
        first_rows, schema, inference = self._infer_again(X, y)
        data, ids, schema = self._labelled(on_host(X), y, sample_weight, schema)
        if sample_weight is not None:
            table_settings(parts.params, (data.weights != 1).any())
        self._follow(gpu_of(X, y))
        device = self.device_ if self.device == "auto" else self.device
        runner = Runner(device, self.memory_limit, solver=self.solver)
        known = parts.outliers
        needs_refit = first_rows and not first_rows.is_read_alike(self._first_rows)
        first_rows = first_rows and first_rows.append(data, _get_id_indices(ids))
        if first_rows and needs_refit:
            all_ids = ids and Ids(first_rows.id_indices, ids.names)
            parts = Parts.started(
                first_rows.data, all_ids, parts.params, runner, first_rows.is_whole
            )
            with signals_held():
                self._parts = parts
                self.schema_ = schema
                self._ids = IdIndex(ids.names if ids else [])
        else:
            self.schema_ = self.schema_ and schema
            try:
                self._parts = parts.updated(data, ids, runner)
            finally:
                if ids is not None and ids.names is not self._ids.names:
                    self._ids = IdIndex(ids.names[: len(self._engines[0].specs) - 1])
        self._first_rows = first_rows if first_rows and first_rows.is_needed else None
        inference.emit_warnings()
        warn_of_outliers(np.setdiff1d(self._parts.outliers, known), "are not learned")
        self._parts.models[0].warn_of_levels(data.X, ids, schema)

    def _get_table_params(self) -> dict[str, Any]:
        """Return all the arguments of a KRLS, which is how the pipeline takes its settings."""
        return self._parameters()


def _get_id_indices(ids: Ids | None) -> Integers:
    return np.empty(0, np.int64) if ids is None else ids.indices
