"""A sweep's table: its splits, and each one's rows as the KRLS would be given them."""

from collections.abc import Hashable, Iterator, Sequence
from dataclasses import replace
from numbers import Integral
from typing import Any, NamedTuple, Self

import numpy as np
from sklearn.base import clone
from sklearn.model_selection import (
    KFold,
    PredefinedSplit,
    StratifiedKFold,
    TimeSeriesSplit,
    check_cv,
)
from sklearn.utils import _safe_indexing, indexable

from gpu_krls.data.containers import as_feature_table
from gpu_krls.data.ids import IdIndex
from gpu_krls.data.labels import check_labels, encode_labels, find_classes
from gpu_krls.engines.interface import Floats, Integers
from gpu_krls.models.tables.dataset import (
    check_inputs,
    check_targets,
    check_weights,
    infer_inputs,
    labelled,
    split_ids,
)
from gpu_krls.preprocessing.dataset import Dataset
from gpu_krls.preprocessing.segments import Segments
from gpu_krls.selection.fold_table import FoldTable
from gpu_krls.selection.grids import EARLIER_STEPS, Swept
from gpu_krls.selection.problem import Split, make_splits
from gpu_krls.selection.routing import (
    RoutedParams,
    count_rows,
    filter_step_params,
    select_param_rows,
    split_estimator_params,
)
from gpu_krls.selection.splits import ShuffledFolds, assign_parts
from gpu_krls.training.settings import Settings


class View(NamedTuple):
    """A table, and the indices in it of some folds' rows."""

    data: Dataset
    train: Segments
    test: Segments
    scored_train: Segments  # the training rows as `predict` gets them, for the train scores

    @classmethod
    def join(cls, views: Sequence[Self]) -> Self:
        """Views of the same table do not repeat it."""
        tables = {id(view.data): view.data for view in views}
        offsets = dict(zip(tables, np.cumsum([0, *map(len, tables.values())]), strict=False))
        shifted = [
            [side.with_rows(side.rows + offsets[id(view.data)]) for side in view[1:]]
            for view in views
        ]
        sides = map(Segments.join, zip(*shifted, strict=True))
        return cls(Dataset.join([*tables.values()]), *sides)

    def drop_missing_targets(self, outputs: Integers) -> Self:
        """Keep a scored row only if it has its segment's output."""
        test, scored_train = (
            side.select(~np.isnan(self.data.Y[side.rows, outputs[side.owners]]))
            for side in (self.test, self.scored_train)
        )
        return self._replace(test=test, scored_train=scored_train)


def steps_key(settings: Settings) -> Hashable:
    # By identity, since a step may be an estimator or an array. A grid repeats the same objects.
    return tuple((name, id(value)) for name, value in settings.get(EARLIER_STEPS, {}).items())


class Views:
    """Each id is a series. A table without ids is one."""

    def __init__(self, swept: Swept, X: Any, y: Any, params: RoutedParams) -> None:
        id_col = swept.model.id_col
        self.swept = swept
        self.is_plain = swept.steps is None and swept.outer is None
        if id_col is not None and not self.is_plain:
            raise ValueError("a KRLS with an id_col is swept alone, with no step around it")
        self._split_params = params.splitter
        weights, self._step_params = split_estimator_params(swept, params.estimator)
        self.caller_X = make_indexable(X)
        self.y = make_indexable(y)
        self.X = self.caller_X  # as numbers, unless a Pipeline's steps come first
        self.feature_names = None
        self._data = None
        ids = None
        self.classes = None
        if swept.is_classifier:
            labels = check_labels(y)
            self.classes = find_classes(labels)
            y = encode_labels(labels, self.classes)
        if swept.steps is None:
            features, ids = split_ids(as_feature_table(X), id_col, IdIndex([]))
            self._data = labelled(*infer_inputs(features, y)[:2], y, weights)[0]
            self.feature_names = getattr(features, "columns", None)
            self.X = self._data.X
        self.targets = check_targets(y, count_rows(self.X))
        self.Y = self.targets.reshape(len(self.targets), -1)
        self.weights = check_weights(weights, len(self.Y))
        self.names: list[Any] = ["y"]
        self.series_by_row = np.zeros(len(self.Y), np.int64)
        if ids is not None:
            ids.require_all(id_col)
            self.series_by_row, self.names = ids
        self.rows = Segments.from_owners(self.series_by_row, len(self.names))
        self._splits_by_length: dict[int, list[Split]] = {}
        self._transformers: dict[tuple[int, int], Any] = {}

    def create_splits(self, series: int, cv: Any) -> list[Split]:
        """Return indices into the table. A splitter divides each id's rows on their own."""
        rows = self.rows.get_rows(series)
        return [(rows[train], rows[test]) for train, test in self._split_rows(rows, cv)]

    def assign_parts(self, all_series: Sequence[int], random_state: Any) -> Integers:
        """Return the part of each row of these series, for `cv="loo"`."""
        parts = np.zeros(len(self.Y), np.int64)
        for rows in map(self.rows.get_rows, all_series):
            parts[rows] = assign_parts(_safe_indexing(self.X, rows), self.Y[rows], random_state)
        return parts

    def get_transformer(self, folds: FoldTable, fold: int) -> Any:
        """Return the targets' transformer, fitted on the fold's training rows, or None."""
        key = int(folds.split[fold]), int(folds.part[fold])
        if self.swept.outer is not None and key not in self._transformers:
            Y = self.Y[folds.train.get_rows(fold)]
            self._transformers[key] = self.swept.target_transformer(Y)
        return self._transformers.get(key)

    def create_views(
        self, families: Sequence[Settings], folds: FoldTable, learns_test: bool, scores_train: bool
    ) -> Iterator[tuple[int, Integers, View]]:
        """Yield a family, some of the folds and their view. Folds share a table where they can."""
        scored_train = folds.train if scores_train else Segments.create_empty(len(folds))
        if self.is_plain:
            assert self._data is not None
            view = View(self._data, folds.train, folds.test, scored_train)
            for family in range(len(families)):
                yield family, np.arange(len(folds)), view
            return
        _, group = np.unique(np.c_[folds.split, folds.part], axis=0, return_inverse=True)
        groups = Segments.from_owners(group.ravel(), group.max() + 1)
        for indices in map(groups.get_rows, range(len(groups))):
            # These folds differ only in their output.
            sides = [side.get_rows(indices[0]) for side in (folds.train, folds.test, scored_train)]
            Y = self.Y
            if (transformer := self.get_transformer(folds, indices[0])) is not None:
                # A test target is only compared with predictions, so it may be outside the domain.
                learned = np.concatenate(sides[: 1 + learns_test])
                Y = np.where(np.isnan(Y), np.nan, 0.0)
                Y[learned] = _transform_targets(transformer, self.Y[learned])
            views: dict[Hashable, View] = {}
            for family, settings in enumerate(families):
                if (key := steps_key(settings)) not in views:
                    data, rows = self._apply_steps(settings, Y, sides)
                    lists = (Segments.from_lists([side] * len(indices)) for side in rows)
                    views[key] = View(data, *lists)
                yield family, indices, views[key]

    def _split_rows(self, rows: Integers, cv: Any) -> list[Split]:
        """Return indices into `rows`."""
        if isinstance(cv, str):
            if len(rows) < 2:
                raise ValueError("cv='loo' needs at least 2 rows")
            return [(np.arange(len(rows)), np.arange(len(rows)))]
        is_splitter = hasattr(cv, "split") or isinstance(cv, Integral | None)
        if self.classes is not None and isinstance(cv, Integral | None):
            cv = StratifiedKFold(5 if cv is None else cv)
        # The default folds compare rows as numbers. Any other splitter gets the caller's own data.
        data = (self.X, self.targets) if isinstance(cv, ShuffledFolds) else (self.caller_X, self.y)
        if self.classes is not None and isinstance(cv, StratifiedKFold):  # It refuses some labels.
            data = self.caller_X, self.Y.argmax(axis=1)
        if len(self.rows) == 1:
            return make_splits(check_cv(cv), len(rows), *data, **self._split_params)
        if is_splitter and type(cv := check_cv(cv)) in (KFold, TimeSeriesSplit):
            if len(rows) not in self._splits_by_length:
                self._splits_by_length[len(rows)] = make_splits(cv, len(rows), rows)
            return self._splits_by_length[len(rows)]
        if is_splitter and not isinstance(cv, PredefinedSplit):
            X, y = (_safe_indexing(values, rows) for values in data)
            split_params = select_param_rows(self._split_params, rows, len(self.Y))
            return make_splits(cv, len(rows), X, y, **split_params)
        if not hasattr(self, "_sides"):
            given = make_splits(check_cv(cv), len(self.Y), *data, **self._split_params)
            self._sides = [[np.isin(np.arange(len(self.Y)), one) for one in both] for both in given]
        return [(np.flatnonzero(a[rows]), np.flatnonzero(b[rows])) for a, b in self._sides]

    def _apply_steps(
        self, settings: Settings, Y: Floats, sides: Sequence[Integers]
    ) -> tuple[Dataset, Sequence[Integers]]:
        """The first side goes through `fit_transform`, and the others through `transform`."""
        if self._data is not None:
            return replace(self._data, Y=Y), sides
        train, *scored = sides
        step_settings = clone(settings.get(EARLIER_STEPS, {}), safe=False)
        steps = clone(self.swept.steps).set_params(**step_settings)
        y = _safe_indexing(self.y, train)
        if self.swept.outer is not None:
            y = Y[train].reshape(self.targets[train].shape)
        params = select_param_rows(filter_step_params(steps, self._step_params), train, len(Y))
        transformed = steps.fit_transform(_safe_indexing(self.X, train), y, **params)
        inputs, schema = infer_inputs(as_feature_table(transformed), Y[train])[:2]
        data = labelled(inputs, schema, Y[train], self.weights[train])[0]
        indices = [np.arange(len(train))]
        for rows in scored:
            indices.append(len(data) + np.arange(len(rows)))
            if len(rows):
                transformed = as_feature_table(steps.transform(_safe_indexing(self.X, rows)))
                inputs = check_inputs(transformed, schema)[0]
                data = data.followed_by(labelled(inputs, schema, Y[rows], self.weights[rows])[0])
        return data, indices


def make_indexable(data: Any) -> Any:
    """A dict of columns has no rows to select."""
    return as_feature_table(data) if isinstance(data, dict) else indexable(data)[0]


def _transform_targets(transformer: Any, Y: Floats) -> Floats:
    transformed = check_targets(transformer.transform(Y), len(Y)).reshape(len(Y), -1)
    if transformed.shape != Y.shape:
        raise ValueError("a sweep needs a transformer that keeps the number of targets")
    return transformed
