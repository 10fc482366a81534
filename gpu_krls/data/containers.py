"""Convert records, and arrays that are not plain numbers, to frames with typed columns."""

import datetime
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import pandas as pd

from gpu_krls.data.frames import as_pandas
from gpu_krls.text import quoted_list

TEMPORAL_TYPES = datetime.date, datetime.timedelta, np.datetime64, np.timedelta64


def as_feature_table(X: Any, names: Sequence[str] | None = None, argument: str = "X") -> Any:
    """Return a frame, or `X` itself if it needs no reading.

    The fields of records are put in the order of `names`, which are the model's columns. An empty
    `names` is for a model whose columns have none, and None for one that is not yet fitted.
    """
    X = as_pandas(X)
    if has_named_fields(X):
        return _order_columns(_create_frame(X, argument), names, argument)
    if isinstance(X, list | tuple | np.ndarray) and _needs_reading(np.asarray(X)):
        return pd.DataFrame(X) if isinstance(X, np.ndarray) else pd.DataFrame(X, dtype=object)
    return X


def has_named_fields(data: Any) -> bool:
    """Whether it is a dict of values or of columns, a structured array or a list of records."""
    if isinstance(data, np.ndarray):
        return data.dtype.names is not None
    if isinstance(data, list | tuple):
        return len(data) > 0 and _is_record(data[0])
    return isinstance(data, Mapping) and not hasattr(data, "shape")  # SciPy's dok_array is a dict.


def contains_types(array: np.ndarray, types: tuple[type, ...]) -> bool:
    """Whether an array of objects has an element of one of these types."""
    return array.dtype == object and any(issubclass(t, types) for t in set(map(type, array.flat)))


def _needs_reading(array: np.ndarray) -> bool:
    types = str, type(None), type(pd.NA), *TEMPORAL_TYPES
    return array.ndim == 2 and (array.dtype.kind in "mMUT" or contains_types(array, types))


def _is_record(row: Any) -> bool:
    if isinstance(row, pd.Series):
        return all(isinstance(label, str) for label in row.index)
    return isinstance(row, Mapping) or hasattr(row, "_asdict")


def _create_frame(rows: Any, argument: str) -> pd.DataFrame:
    """All records must have the same keys, since an absent one may be a mistake."""
    if isinstance(rows, Mapping) and not any(map(np.ndim, rows.values())):
        rows = [rows]
    if isinstance(rows, np.ndarray):
        return pd.DataFrame(rows)
    if isinstance(rows, Mapping):
        # As objects, the integers of a list stay exact beside a None.
        lists = {name: cells for name, cells in rows.items() if isinstance(cells, list | tuple)}
        columns = {name: pd.array(cells, object) for name, cells in lists.items()}
        return pd.DataFrame({**rows, **columns})
    records: list[dict[Any, Any]] = []
    for index, row in enumerate(rows):
        if not _is_record(row):
            raise ValueError(f"row 0 of {argument} has named fields, but row {index} has none")
        records.append(row._asdict() if hasattr(row, "_asdict") else dict(row))
        if differing := records[-1].keys() ^ records[0].keys():
            raise ValueError(
                f"only one of the records 0 and {index} of {argument} has "
                f"{quoted_list(sorted(differing, key=str))}. Give None for a missing value."
            )
    return pd.DataFrame(records, dtype=object)


def _order_columns(frame: pd.DataFrame, names: Sequence[str] | None, argument: str) -> pd.DataFrame:
    if names is None:
        return frame
    if not len(names):
        raise ValueError(
            f"{argument} has named fields, but the model was fitted without names. Give each row "
            "as a list, in the order of the fit."
        )
    if missing := [name for name in names if name not in frame.columns]:
        raise ValueError(
            f"{argument} lacks {quoted_list(missing)}, and has {quoted_list(frame.columns)}. Give "
            "None for a missing value."
        )
    # A further field stays, for the caller to refuse as it does a frame's further column.
    return frame[[*names, *frame.columns.difference(names, sort=False)]]
