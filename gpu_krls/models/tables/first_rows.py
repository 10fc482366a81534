"""The first rows of a stream, which are kept until they show how each of their columns is read."""

from dataclasses import dataclass, fields, replace
from typing import Any, Self

import numpy as np
import pandas as pd
import pyarrow as pa

from gpu_krls.data.feature_types import FeatureTypes, Inference, infer_feature_types
from gpu_krls.data.features import encode_columns, get_declared_levels
from gpu_krls.data.schema import Schema
from gpu_krls.data.table import Table
from gpu_krls.engines.interface import Floats, Integers
from gpu_krls.models.engine_arrays import require
from gpu_krls.models.tables.dataset import categories_of
from gpu_krls.preprocessing.dataset import Dataset
from gpu_krls.storage.migrations import Arrays, Header
from gpu_krls.training.scaling import SAMPLE_ROWS

_MIN_DISTINCT_CELLS = 20  # that show a stream's column to hold numbers or dates


@dataclass(frozen=True)
class FirstRows:
    """All the rows so far, with the text of each column whose reading may still change."""

    data: Dataset
    id_indices: Integers  # empty without an `id_col`
    cells: dict[str, list[str]]
    is_whole: bool  # The first of them came through `fit`, which fixes any type that they show.

    @classmethod
    def create(
        cls,
        data: Dataset,
        id_indices: Integers,
        table: Table,
        inference: Inference,
        is_whole: bool,
    ) -> Self | None:
        """None if every column's reading is final."""
        if len(data) > SAMPLE_ROWS:
            return None
        cells = {
            table.key(position): table.text(position).to_pylist()
            for position in range(len(table.names))
            if _may_change(table, position, inference, is_whole)
        }
        # The rows are copied, since the caller may change its own arrays.
        return cls(data.take(np.arange(len(data))), id_indices, cells, is_whole) if cells else None

    def infer_again(
        self, schema: Schema, frame: pd.DataFrame, table: Table, Y: Floats
    ) -> tuple[Self, Schema, Inference]:
        """Decide the open columns' reading from these rows too. `table` is that of `frame`.

        Returns the earlier rows as they are now read, with `cells` for the later rows too. The
        inference has the warnings that are new.
        """
        positions = {name: schema.others.index(name) for name in self.cells}
        new_cells = {name: table.text(p).to_pylist() for name, p in positions.items()}
        cells = {name: self.cells[name] + new_cells[name] for name in positions}
        row_count = len(self.data) + len(table)
        # Known cells change only the evidence on spellings, which is reviewed as the rows double.
        has_doubled = row_count.bit_length() > len(self.data).bit_length()
        names = [n for n in cells if has_doubled or not set(new_cells[n]) <= set(self.cells[n])]
        if not names:
            return replace(self, cells=cells), schema, Inference()
        columns = [pa.array(cells[name], pa.string()) for name in names]
        whole = Table("X", [*names], columns, np.arange(row_count), has_options=False)
        levels = get_declared_levels(frame)
        declared = {
            index: levels[positions[name]]
            for index, name in enumerate(names)
            if positions[name] in levels and not any(self.cells[name])
        }
        all_targets = np.vstack([self.data.Y, Y])
        inference = infer_feature_types(whole, range(len(names)), all_targets, (), declared)
        for name in schema.categories:
            inference.warnings.pop(name, None)
        schema = _replace_types(schema, names, inference.types)
        X = self.data.X.copy()
        earlier = whole.take(slice(len(self.data)))
        X[:, [positions[n] for n in names]] = encode_columns(
            earlier, schema, dict(enumerate(names))
        )[0]
        for index, name in enumerate(names):
            if not _may_change(whole, index, inference, self.is_whole):
                del cells[name]
        data = Dataset(X, self.data.Y, self.data.weights, categories_of(schema))
        return replace(self, data=data, cells=cells), schema, inference

    def is_read_alike(self, other: Any) -> bool:
        is_alike = np.array_equal(self.data.X, other.data.X, equal_nan=True)
        return is_alike and self.data.categories == other.data.categories

    def append(self, data: Dataset, id_indices: Integers) -> Self:
        """Add the rows whose cells `infer_again` has added."""
        all_indices = np.r_[self.id_indices, id_indices]
        return replace(self, data=self.data.followed_by(data), id_indices=all_indices)

    @property
    def is_needed(self) -> bool:
        return bool(self.cells) and len(self.data) <= SAMPLE_ROWS

    def export_state(self) -> tuple[Header, Arrays]:
        arrays = {f"first_{name}": getattr(self.data, name) for name in ("X", "Y", "weights")}
        header = {"first_rows": {"cells": self.cells, "is_whole": self.is_whole}}
        return header, arrays | {"first_ids": self.id_indices}

    @classmethod
    def from_state(cls, header: Header, arrays: Arrays, schema: Schema) -> Self:
        X, Y, weights = (arrays[f"first_{name}"] for name in ("X", "Y", "weights"))
        cells = header["first_rows"]["cells"]
        lengths = {len(Y), len(weights), *map(len, cells.values())}
        require(lengths == {len(X)} and cells.keys() <= {*schema.others}, "the first rows")
        data = Dataset(X, Y, weights, categories_of(schema))
        return cls(data, arrays["first_ids"], cells, header["first_rows"]["is_whole"])


def _may_change(table: Table, position: int, inference: Inference, is_whole: bool) -> bool:
    name = table.key(position)
    if name in inference.undecided:
        return True
    if is_whole or table.kind(position) != "text" or name in inference.types.declared:
        return False
    is_category = name in inference.types.categories
    return is_category or len(table.distinct(position)[1]) < _MIN_DISTINCT_CELLS


def _replace_types(schema: Schema, names: list[str], types: FeatureTypes) -> Schema:
    """Return `schema` with `types` in the place of what it has for these columns."""
    changes = {}
    for field in fields(types):
        old = getattr(schema, field.name)
        new = getattr(types, field.name)
        if isinstance(old, dict):
            changes[field.name] = {name: old[name] for name in old if name not in names} | new
        else:
            changes[field.name] = [name for name in old if name not in names] + new
    return replace(schema, **changes)
