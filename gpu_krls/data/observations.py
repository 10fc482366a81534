"""Series as users give them, in their own order and not yet on a calendar."""

import logging
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, Literal, TypeAlias

import numpy as np
import pandas as pd

from gpu_krls.data import across
from gpu_krls.data.cells import is_missing
from gpu_krls.data.codes import as_missing
from gpu_krls.data.columns import read_ids
from gpu_krls.data.dates import NUMBER, read_times
from gpu_krls.data.frames import as_name, as_pandas, is_default_index, table_of
from gpu_krls.data.numbers import numbers_if_any, without_codes
from gpu_krls.data.quantities import read_values
from gpu_krls.data.row_order import label_ranks
from gpu_krls.data.schema import Reading, Schema, add_number_formats, infer_schema, schema_again
from gpu_krls.data.table import UNNAMED_LEVEL, Name, Table
from gpu_krls.data.time_columns import gives_only_order, holds_dates
from gpu_krls.data.times import Times
from gpu_krls.engines.interface import Floats, Integers

Form: TypeAlias = Literal["array", "series", "table"]

_log = logging.getLogger("gpu_krls")


@dataclass(frozen=True)
class Observations:
    layout: Form
    names: list[Name]
    series: Integers | None  # per row, a position in `names`. None if each series has a column
    times: Times | None
    values: Floats  # the targets, then the other inputs
    schema: Schema
    table: Table | None = None  # if they came from one
    freq: Any = None  # an index's own
    is_numbered: bool = False  # by pandas' default index

    @property
    def n_targets(self) -> int:
        return len(self.names) if self.series is None else 1


def _numbers(what: str, data: Any) -> Floats:
    """Of (rows, columns)."""
    if np.ma.is_masked(data):
        data = data.astype(float).filled(np.nan)
    if np.ndim(data) > 2:
        raise ValueError(
            f"{what} must be one series or a table of them, not of shape {np.shape(data)}"
        )
    if isinstance(data, np.ndarray | float) and np.result_type(data).kind in "biuf":
        values = np.array(data, float, ndmin=1)
    else:
        frame = pd.DataFrame(data if np.ndim(data) else [data])
        for name, dtype in frame.dtypes.items():
            if dtype.kind not in "biufO":
                raise ValueError(f"{what} must hold real numbers, but column {name!r} is {dtype}")
        try:
            values = frame.to_numpy(float, na_value=np.nan)
        except (TypeError, ValueError, OverflowError) as error:
            raise ValueError(f"{what} must hold numbers: {error}") from error
    if not values.size:
        raise ValueError(f"{what} is empty")
    values = values.reshape(len(values), -1)
    if (infinite := np.isinf(values).any(axis=1)).any():
        raise ValueError(f"{what} has infinity in row {infinite.argmax()}")
    return values


def _ordered(table: Table, schema: Schema, reading: Reading) -> Table:
    """By the times that give no spacing."""
    positions = table.positions(schema.order)
    values: Any = numbers_if_any(table, positions[0]) if len(positions) == 1 else None
    if len(positions) == 1 and not reading.date_format and gives_only_order(table, positions[0]):
        values = label_ranks(table, positions[0])
    elif values is None or not (values % 1 > 0).any() or holds_dates(table, positions[0]):
        values = read_times(table, positions, reading.date_format, schema.date_format).counts
    elif np.isnan(values).any():
        raise ValueError(
            f"{table.place(int(np.isnan(values).argmax()), positions[0])}: it has no time"
        )
    order = np.argsort(values, kind="stable")
    if (np.diff(order) == 1).all():
        return table
    _log.info("The rows are put in the order of column %r.", schema.order[0])
    return table.take(order)


def _without_empty_rows(table: Table, schema: Schema, values: Floats) -> tuple[Table, Floats]:
    """A row with neither a time nor a value says nothing."""
    empty = np.flatnonzero(np.isnan(values).all(axis=1))
    if not len(empty) or not schema.time:
        return table, values
    codes, cells = table.take(empty).distinct(table.position(schema.time[0]))
    empty = empty[np.array(list(map(is_missing, cells)))[codes]]
    kept = np.delete(np.arange(len(table)), empty)
    return (table.take(kept), values[kept]) if 0 < len(empty) < len(table) else (table, values)


def _from_table(table: Table, reading: Reading, known: Schema | None) -> Observations:
    if len(set(table.names)) < len(table.names) and not table.is_file:
        raise ValueError(f"two columns of {table.source} have the same name")
    schema = found = (
        infer_schema(table, reading) if known is None else schema_again(table, reading, known)
    )
    if schema.across:
        table = across.as_long(table, table.positions(schema.id), schema.missing)
        found = replace(schema, time=["ds"], id=table.names[:-2])
    if schema.folded:
        table = across.unfolded(table, schema.missing)
    if found.order:
        table = _ordered(table, found, reading)
    positions = table.positions(found.targets + found.others)
    keys = found.targets + found.others
    schema = add_number_formats(table, schema, keys)
    values = np.column_stack([*map(partial(read_values, table, schema), positions, keys)])
    table, values = _without_empty_rows(table, found, values)

    times, freq = None, None
    if time := table.positions(found.time):
        times = read_times(table, time, reading.date_format, found.date_format, found.date_parts)
        date_format = times.date_format or schema.date_format
        schema = replace(schema, date_format=date_format, date_parts=list(times.parts))
        freq = getattr(table.columns[time[0]], "freq", None) if len(time) == 1 else None
        is_bare_count = times.date_format == NUMBER and found.time == [UNNAMED_LEVEL]
        if is_bare_count and not times.index.is_monotonic_increasing and times.index.min() < 1000:
            raise ValueError(
                "the index counts time but is out of order: sort it, or reset it if the rows are "
                "right"
            )
    series, names = None, [table.labels[p] for p in positions[: len(found.targets)]]
    if found.id:
        series, names = read_ids(table, table.positions(found.id))
    is_one = table.is_file and series is None and len(names) == 1
    is_numbered = not (table.is_file or table.n_levels or time)
    layout: Form = "series" if is_one else "table"
    return Observations(layout, names, series, times, values, schema, table, freq, is_numbered)


def _from_values(y: Any, reading: Reading, known: Schema | None) -> Observations:
    """An array, or a Series whose index needs no reading."""
    missing = list(dict.fromkeys((known.missing if known else []) + as_missing(reading.missing)))
    is_series = isinstance(y, pd.Series)
    values = _numbers("y", y.to_numpy() if is_series and y.dtype == float else y)
    values = without_codes(values, missing)
    if np.ndim(y) == 2:
        names: list[Name] = list(range(values.shape[1]))
        return Observations(
            "table", names, None, None, values, Schema(list(map(str, names)), missing=missing)
        )
    name = as_name(y.name) if is_series and y.name is not None else "y"
    found = Observations(
        "series" if is_series else "array",
        [name],
        None,
        None,
        values,
        Schema([str(name)], missing=missing),
    )
    if not is_series or is_default_index(y.index):
        return replace(found, is_numbered=is_series)
    schema = replace(found.schema, time=[str(y.index.name or UNNAMED_LEVEL)])
    return replace(found, times=Times(y.index), schema=schema, freq=y.index.freq)


def _is_plain(y: Any, reading: Reading) -> bool:
    if not isinstance(y, pd.Series):
        return not isinstance(y, pd.DataFrame)
    is_dated = isinstance(y.index, pd.DatetimeIndex | pd.PeriodIndex) and not y.index.hasnans
    return (is_dated and reading.time_col != "none") or is_default_index(y.index)


def _with_inputs(found: Observations, y: Any, X: Any) -> Observations:
    if found.n_targets > 1 or found.series is not None or found.schema.others:
        raise ValueError("for several series, put other inputs in the columns of a long table")
    X = pd.DataFrame(X) if isinstance(X, pd.Series) else X
    if len(X) != len(y):
        raise ValueError(f"X has {len(X)} rows, but y has {len(y)}")
    if isinstance(X, pd.DataFrame) and hasattr(y, "iloc") and not X.index.equals(y.index):
        raise ValueError("X and y must have the same index")
    inputs = without_codes(_numbers("X", X), found.schema.missing)
    inputs = inputs if found.table is None else inputs[found.table.lines]
    names = list(map(str, X.columns if isinstance(X, pd.DataFrame) else range(inputs.shape[1])))
    schema = replace(found.schema, others=names)
    return replace(found, values=np.hstack([found.values, inputs]), schema=schema)


def observe(y: Any, X: Any, reading: Reading, known: Schema | None) -> Observations:
    """`y` is an array, any library's series or frame, or a table. `known` is the model's schema."""
    if isinstance(y, Table):
        return _from_table(y, reading, known)
    y, X = as_pandas(y), X if X is None else as_pandas(X)
    if _is_plain(y, reading):
        found = _from_values(y, reading, known)
    elif y.empty:
        raise ValueError("y is empty")
    elif isinstance(y, pd.DataFrame):
        found = _from_table(table_of("y", y), reading, known)
    else:
        name = "y" if y.name is None or y.name in y.index.names else as_name(y.name)
        table = table_of("y", y.to_frame(name))
        # A Series has only its index, so the names of a frame's columns may not apply.
        named = {
            key: value if value == "none" or (value and table.find(value) is not None) else None
            for key, value in (("time_col", reading.time_col), ("id_col", reading.id_col))
        }
        found = _from_table(table, replace(reading, target_col=[name], **named), known)
        found = replace(found, layout="series") if found.series is None else found
    return found if X is None else _with_inputs(found, np.atleast_1d(y) if np.isscalar(y) else y, X)
