"""A regression's features, from a file or a frame: numbers, dates and categories, with gaps."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import pandas as pd

from gpu_krls.data.categories import find_respellings, level_codes, read_levels
from gpu_krls.data.date_features import DateFormat, create_date_error, read_dates
from gpu_krls.data.feature_types import Inference, infer_feature_types
from gpu_krls.data.frames import table_of
from gpu_krls.data.numbers import table_mark
from gpu_krls.data.quantities import read_quantity, tolerates_invalid_cells, warn_of_invalid_cells
from gpu_krls.data.schema import Schema
from gpu_krls.data.table import Table
from gpu_krls.engines.interface import Floats

NUMBERS = Schema([], [], is_regression=True)
"""For a model whose features are all numbers."""


def create_numeric_schema(names: list[str]) -> Schema:
    """As NUMBERS, with the features' names. They had no unit, and so take none later."""
    return replace(NUMBERS, others=names, units=dict.fromkeys(names, ""))


def read_features(table: Table, schema: Schema) -> tuple[pd.DataFrame, Schema]:
    """Read any id and the features, by name. The schema gains any new levels."""
    columns = {name: table.text(table.position(name)).to_pandas() for name in schema.id}
    for name in schema.others:
        columns[name], schema = _read_column(table, schema, table.position(name), name)
    return pd.DataFrame(columns, pd.RangeIndex(len(table))), schema


def create_feature_table(frame: pd.DataFrame) -> Table:
    return replace(table_of("X", frame.reset_index(drop=True)), has_options=False)


def get_declared_levels(frame: pd.DataFrame) -> dict[int, list[str]]:
    """Return the text of the levels of each column that has a categorical dtype, by position."""
    levels = {}
    for position, dtype in enumerate(frame.dtypes):
        if isinstance(dtype, pd.CategoricalDtype):
            column = pd.Categorical.from_codes(np.arange(len(dtype.categories)), dtype=dtype)
            levels[position] = table_of("X", pd.DataFrame({0: column})).text(0).to_pylist()
    return levels


def infer_frame_schema(frame: pd.DataFrame, table: Table, Y: Floats) -> tuple[Schema, Inference]:
    """`table` is `create_feature_table(frame)`."""
    positions = range(frame.shape[1])
    inference = infer_feature_types(table, positions, Y, (), get_declared_levels(frame))
    schema = Schema([], [*map(table.key, positions)], True, **inference.get_schema_fields())
    return schema, inference


def read_frame(frame: pd.DataFrame, table: Table, schema: Schema) -> tuple[Floats, Schema]:
    """Read the features by position. `table` is `create_feature_table(frame)`."""
    if not schema.others:
        schema = create_numeric_schema([*map(table.key, range(frame.shape[1]))])
    if frame.shape[1] != len(schema.others) or not len(frame):
        raise ValueError(
            f"X must have some rows of {len(schema.others)} features, not the shape {frame.shape}"
        )
    if None in schema.decimals.values():  # The default is how Python writes numbers.
        table = replace(table, usual_decimal=table_mark(table) or ".")
    for position, levels in get_declared_levels(frame).items() if schema.declared else ():
        if (name := schema.others[position]) in schema.declared:
            schema = _add_levels(schema, name, levels)
    return encode_columns(table, schema, dict(enumerate(schema.others)))


def encode_columns(table: Table, schema: Schema, names: Mapping[int, str]) -> tuple[Floats, Schema]:
    """With a code for each level, the days since 1970 for a date, and NaN for a gap.

    `names` has the schema's name for each position that is read.
    """
    columns = []
    for position, name in names.items():
        column, schema = _read_column(table, schema, position, name)
        if isinstance(column, pd.Categorical):
            column = level_codes(column.categories, schema.respellings.get(name, ()))[column.codes]
        elif column.dtype.kind == "M":
            column = (column - np.datetime64(0, "s")) / np.timedelta64(1, "D")
        columns.append(column)
    return np.column_stack(columns), schema


def _read_column(table: Table, schema: Schema, position: int, name: str) -> tuple[Any, Schema]:
    if name in schema.categories:
        known = schema.categories[name]
        levels = read_levels(table, position, schema.missing, known, name in schema.declared)
        return levels, _add_levels(schema, name, levels.categories)
    if name not in schema.dates:
        return read_quantity(table, schema, position, name), schema
    date_format = DateFormat(schema.date_format or schema.dates[name], schema.first_years.get(name))
    dates, is_invalid = read_dates(table, position, schema.missing, date_format)
    if is_invalid.any():
        if not tolerates_invalid_cells(table, schema, name):
            raise create_date_error(table, int(is_invalid.argmax()), position)
        warn_of_invalid_cells(table, position, is_invalid, "date")
    return dates, schema


def _add_levels(schema: Schema, name: str, levels: Sequence[str]) -> Schema:
    known = schema.categories[name]
    if len(all_levels := [*dict.fromkeys([*known, *levels])]) == len(known):
        return schema
    schema = replace(schema, categories=schema.categories | {name: all_levels})
    if name in schema.declared and (respellings := find_respellings(all_levels)):
        return replace(schema, respellings=schema.respellings | {name: respellings})
    return schema
