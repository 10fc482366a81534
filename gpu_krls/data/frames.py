"""Arrays, and the frames of pandas, Polars and Arrow, as a table."""

from decimal import Decimal
from typing import Any

import narwhals.stable.v2 as nw
import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

from gpu_krls.data.table import UNNAMED_LEVEL, Column, Name, Table

_NUMBERS = ("floating", "mixed-integer-float", "decimal", "boolean", "empty")


def as_pandas(data: Any) -> Any:
    """Any library's frame or series as that of pandas. All else is left as it is."""
    if isinstance(data, pd.DataFrame | pd.Series | np.ndarray | list | float):
        return data
    if isinstance(data, pa.RecordBatch):
        data = pa.table(data)
    found = nw.from_native(data, allow_series=True, pass_through=True)
    if isinstance(found, nw.LazyFrame):
        found = found.collect()
    if isinstance(found, nw.Series):
        return _convert_frame(found.alias("values").to_frame())["values"].rename(found.name or None)
    return _convert_frame(found) if isinstance(found, nw.DataFrame) else data


def _convert_frame(frame: nw.DataFrame) -> pd.DataFrame:
    """Integers stay exact, which `to_pandas` would turn into floats beside a null."""
    schema = frame.schema
    if too_wide := [name for name, dtype in schema.items() if dtype in (nw.Int128, nw.UInt128)]:
        frame = frame.with_columns(nw.col(too_wide).cast(nw.String))
    result = frame.to_pandas()
    for name in result.columns:
        if schema.get(name) in (nw.Int64, nw.UInt64) and frame[name].null_count():
            result[name] = pd.arrays.ArrowExtensionArray(frame[name].to_arrow())
    return result


def as_name(label: Any) -> Name:
    if isinstance(label, tuple):
        return " ".join(map(str, label)).strip()
    return int(label) if isinstance(label, int | np.integer) else str(label)


def is_numeric_dtype(dtype: Any) -> bool:
    return not is_string_view(dtype) and dtype.kind in "biuf"


def is_string_view(dtype: Any) -> bool:
    """pandas can do almost nothing with this type."""
    return isinstance(dtype, pd.ArrowDtype) and pa.types.is_string_view(dtype.pyarrow_dtype)


def _as_text(values: pd.Series | pd.Index) -> pa.Array:
    text = pd.Series(values, dtype="string[pyarrow]").fillna("")
    return pa.chunked_array(pa.array(text)).combine_chunks().cast(pa.string())


def _as_integers(values: pd.Series | pd.Index) -> Column:
    """As text where neither int64 nor, beside a null, float64 holds them exactly."""
    present = values.dropna()
    limit = 2**53 if values.hasnans else 2**63 - 1
    if len(present) and max(-int(present.min()), int(present.max())) > limit:
        return pa.array(["" if pd.isna(v) else str(v) for v in values.astype(object)], pa.string())
    if values.hasnans:
        return values.to_numpy(float, na_value=np.nan)
    return np.asarray(values, np.int64)


def _as_categories(values: pd.Categorical) -> Column:
    """Levels keep their spaces only where they differ in nothing else."""
    categories = values.categories
    if categories.inferred_type == "integer":
        return _as_integers(pd.Series(values.astype(object), dtype=object))
    if categories.inferred_type == "string" and categories.str.strip().has_duplicates:
        return _as_text(pd.Series(values.astype(object)))
    return as_column(pd.Series(np.asarray(values)))


def _format_cell(cell: Any) -> str:
    """A number with three decimals gets a fourth, so that no decimal mark reads it as thousands."""
    text = cell.decode(errors="replace") if isinstance(cell, bytes) else str(cell)
    return text + "0" * (isinstance(cell, float | np.floating | Decimal) and text[-4:-3] == ".")


def as_column(values: pd.Series | pd.Index) -> Column:
    """A column of durations becomes their days."""
    dtype = values.dtype
    if isinstance(dtype, np.dtype) and dtype.kind in "bif":
        return np.asarray(values, np.int64 if dtype.kind == "i" else np.float64)
    if isinstance(dtype, pd.CategoricalDtype):
        return _as_categories(pd.Categorical(values))
    if is_string_view(dtype):
        return pc.utf8_trim_whitespace(pa.array(values.array).cast(pa.string()).fill_null(""))
    if isinstance(dtype, pd.ArrowDtype) and dtype.kind == "M":
        return pd.DatetimeIndex(pa.array(values).to_pandas(date_as_object=False))
    if dtype.kind == "M" or isinstance(dtype, pd.PeriodDtype):
        return pd.Index(values)
    content = pd.api.types.infer_dtype(values)
    if content == "integer":
        return _as_integers(values)
    if content in _NUMBERS:
        return values.to_numpy(float, na_value=np.nan)
    is_duration = dtype.kind == "m" or content in ("timedelta", "timedelta64")
    if is_duration and isinstance(values, pd.Series):
        durations = (
            values.array if isinstance(dtype, np.dtype) else values.to_numpy(object, False, None)
        )
        return np.asarray(pd.to_timedelta(durations) / pd.Timedelta(days=1), float)
    if is_duration or dtype.kind == "c":
        raise ValueError(f"column {values.name!r} is {dtype}, and not real numbers, text or dates")
    # Python's dates read back from their text, with any offset that they had.
    if content != "string":
        cells = [*map(_format_cell, values.tolist())] if dtype.kind == "O" else values.astype(str)
        values = pd.Series(cells).mask(np.asarray(values.isna()), "")
    return pc.utf8_trim_whitespace(_as_text(values))


def is_default_index(index: pd.Index) -> bool:
    """Whether it merely numbers the rows from 0."""
    is_whole = index.dtype.kind in "iu"
    return is_whole and index.name is None and index.equals(pd.RangeIndex(len(index)))


def table_of(source: str, frame: pd.DataFrame) -> Table:
    """The levels of its index come first."""
    n_levels = 0 if is_default_index(frame.index) else frame.index.nlevels
    levels = [frame.index.get_level_values(level) for level in range(n_levels)]
    labels = [
        f"{UNNAMED_LEVEL}{number or ''}" if level.name is None else as_name(level.name)
        for number, level in enumerate(levels)
    ]
    labels += map(as_name, frame.columns)
    columns = [*map(as_column, levels), *(as_column(values) for _, values in frame.items())]
    return Table(source, labels, columns, np.arange(len(frame)), n_levels=n_levels)
