"""Read one row by dictionary lookups, where the general reader would take a millisecond."""

import datetime
from collections.abc import Callable, Sequence
from functools import partial
from math import isinf, nan
from typing import Any

import numpy as np
import pandas as pd

from gpu_krls.data.categories import level_codes
from gpu_krls.data.ids import IdIndex, Ids
from gpu_krls.data.schema import Schema
from gpu_krls.data.table import folded
from gpu_krls.engines.interface import Floats

_NUMBER_TYPES = frozenset({float, int, bool, np.float64, np.float32, np.int64, np.int32, np.bool_})
_EPOCH = datetime.date(1970, 1, 1)

CellReader = Callable[[Any], float | None]
"""Returns None for a cell that only the general reader can judge."""


class RowReader:
    """Its values are those of the general reader, which takes over any row that it declines."""

    def __init__(
        self,
        schema: Schema,
        names: Sequence[str] | None,
        column_count: int,
        id_positions: list[int] | None,
    ) -> None:
        """If `id_positions` is None they are not known, and every row is declined."""
        self.schema = schema
        self._names = None if names is None else [*names]
        self._column_count = column_count
        self._is_enabled = id_positions is not None and not schema.missing
        self._id_positions = id_positions or []
        positions = np.delete(np.arange(column_count), self._id_positions).tolist()
        readers = [_create_cell_reader(schema, name) for name in schema.others]
        self._readers = [*zip(positions, readers or [_read_number] * len(positions), strict=False)]

    def read(self, X: Any, id_index: IdIndex) -> tuple[Floats, Ids | None] | None:
        """Return the features and the id, or None unless X is one row whose cells are all known."""
        cells = self._get_cells(X) if self._is_enabled else None
        if cells is None:
            return None
        values = [read_cell(cells[position]) for position, read_cell in self._readers]
        if None in values:
            return None
        if not self._id_positions:
            return np.array([values]), None
        parts = tuple(cells[position] for position in self._id_positions)
        if not all(
            type(part) is str or (type(part) in _NUMBER_TYPES and part == part) for part in parts
        ):
            return None
        index = id_index.find(parts if len(parts) > 1 else parts[0])
        return (np.array([values]), Ids(np.array([index]), id_index.names)) if index >= 0 else None

    def _get_cells(self, X: Any) -> Sequence[Any] | None:
        if type(X) is pd.DataFrame:
            is_named = len(X) == 1 and X.columns.tolist() == self._names
            return X.to_numpy(object)[0] if is_named else None
        if type(X) is np.ndarray:
            is_plain = X.shape == (1, self._column_count) and X.dtype.kind in "fiO"
            X = X.tolist() if is_plain else None
        row: Any = X[0] if type(X) is list and len(X) == 1 else X if type(X) is dict else None
        if type(row) is dict and self._names and row.keys() == {*self._names}:
            return [row[name] for name in self._names]
        is_plain = type(row) is list and self._names is None and len(row) == self._column_count
        return row if is_plain else None


def _create_cell_reader(schema: Schema, name: str) -> CellReader:
    if name in schema.categories:
        levels = schema.categories[name]
        codes = level_codes(levels, schema.respellings.get(name, ())).tolist()
        by_level = dict(zip(levels, codes, strict=True))
        by_folded = {} if name in schema.declared else {folded(k): v for k, v in by_level.items()}
        return partial(_read_level, by_level, by_folded)
    if name in schema.dates:
        return partial(_read_date, (schema.date_format or schema.dates[name]) is None)
    return _read_number


def _read_number(cell: Any) -> float | None:
    if cell is None:
        return nan
    if type(cell) not in _NUMBER_TYPES or (type(cell) is int and cell.bit_length() > 63):
        return None
    return None if isinf(cell) else float(cell)


def _read_level(by_level: dict[str, float], by_folded: dict[str, float], cell: Any) -> float | None:
    if cell is None or type(cell) is int:
        return by_level.get("" if cell is None else str(cell))
    if type(cell) is not str or cell != cell.strip():
        return None
    code = by_level.get(cell)
    return by_folded.get(folded(cell)) if code is None else code


def _read_date(is_iso: bool, cell: Any) -> float | None:
    if type(cell) is pd.Timestamp:
        return float(cell.to_datetime64().astype("M8[us]").astype(float)) / 86_400e6
    if is_iso and type(cell) is str and len(cell) == 10 and cell[4] == "-" == cell[7]:
        try:
            cell = datetime.date.fromisoformat(cell)
        except ValueError:
            return None
    return float((cell - _EPOCH).days) if type(cell) is datetime.date else None
