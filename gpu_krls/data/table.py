"""The columns of a file or a frame, before anything is made of them."""

import functools
import unicodedata
from dataclasses import dataclass, field, replace
from typing import Any, TypeAlias

import numpy as np
import pandas as pd
import pyarrow as pa

from gpu_krls.data.cells import is_missing
from gpu_krls.engines.interface import Integers
from gpu_krls.text import quoted_list

Name: TypeAlias = str | int
Column: TypeAlias = Any
"""Text as an Arrow array with "" for none, numbers as a NumPy array, or times as a pandas Index."""

UNNAMED_LEVEL = "(index)"
_SAMPLE = 60


def folded(text: str) -> str:
    """The same for any letter case, spacing, and way of storing an accent."""
    return " ".join(unicodedata.normalize("NFC", text.casefold()).split())


@dataclass(frozen=True)
class FileOptions:
    """How a file is laid out. None is found from the file."""

    separator: str | None = None
    decimal: str | None = None
    encoding: str | None = None
    sheet: str | None = None
    header: int | None = None  # how many rows
    skip_rows: int | None = None
    blank_lines: str | None = None  # in a single column: "missing" or "skip"
    names: list[str] | None = None  # a model's series and categories, folded, that look like totals


@dataclass(frozen=True)
class Table:
    source: str  # the file, or the argument
    labels: list[Name]  # a file's column with no name has its number
    columns: list[Column]
    lines: Integers  # per row, its line in the file or its position in the frame
    is_file: bool = False
    has_header: bool = True
    n_levels: int = 0  # the first columns, which were a frame's index
    other_names: dict[int, list[str]] = field(default_factory=dict)  # from further header rows
    options: FileOptions = FileOptions()
    separator: str = ""
    usual_decimal: str | None = None  # that of earlier files, for when this one does not show it
    has_options: bool = True  # Its reader takes `missing`, so a message may name that.

    def __len__(self) -> int:
        return len(self.lines)

    @functools.cached_property
    def names(self) -> list[str]:
        return list(map(str, self.labels))

    def take(self, rows: Any) -> "Table":
        rows = np.arange(len(self))[rows]
        return replace(self, columns=[c.take(rows) for c in self.columns], lines=self.lines[rows])

    def kind(self, position: int) -> str:
        column = self.columns[position]
        if isinstance(column, np.ndarray):
            return "numbers"
        return "times" if isinstance(column, pd.Index) else "text"

    def text(self, position: int) -> pa.Array:
        column = self.columns[position]
        return column if self.kind(position) == "text" else _as_text(column)

    def sample(self, position: int) -> list[str]:
        """Cells from all over the column, without the missing ones."""
        if position not in self._samples:
            self._samples[position] = self._draw(position)
        return self._samples[position]

    def distinct(self, position: int) -> tuple[Integers, list[str]]:
        """Each row's place among the different cells, and those in the order of their coming."""
        column = self.columns[position]
        if isinstance(column, np.ndarray) and column.dtype.kind in "iu":
            codes, values = pd.factorize(column, size_hint=4096)
            return codes, [*map(str, values.tolist())]
        encoded = self.text(position).dictionary_encode()
        return encoded.indices.to_numpy(), encoded.dictionary.to_pylist()

    def has_name(self, position: int) -> bool:
        name = self.names[position]
        is_numbered = self.is_file and name == str(position + 1)
        return not (is_numbered or name.startswith((UNNAMED_LEVEL, "Unnamed: ")))

    def key(self, position: int) -> str:
        """Its name, or its number where the name is not its own."""
        name = self.names[position]
        alike = self._by_folded_name[folded(name)]
        return name if sum(self.names[p] == name for p in alike) == 1 else str(position + 1)

    def find(self, wanted: Name) -> int | None:
        """By its name, then in another letter case or header row, then by its number from 1."""
        wanted = str(wanted).strip()
        alike = self._by_folded_name.get(folded(wanted), [])
        found = [p for p in alike if self.names[p].strip() == wanted] or alike
        found = found or [p for p, names in self.other_names.items() if wanted.casefold() in names]
        if len(found) > 1:
            numbers = " and ".join(str(position + 1) for position in found)
            raise ValueError(f"{self.source}: {wanted!r} names columns {numbers}; give a number")
        if not found and self.is_file and wanted.isdecimal():
            return int(wanted) - 1 if 1 <= int(wanted) <= len(self.names) else None
        return found[0] if found else None

    def position(self, wanted: Name) -> int:
        if (found := self.find(wanted)) is not None:
            return found
        known = f"1 to {len(self.names)}, with no names"
        known = quoted_list(self.names, 30) if self.has_header else known
        raise ValueError(f"{self.source} has no column {wanted!r}; its columns are {known}")

    def positions(self, wanted: Any) -> list[int]:
        """Of a list of columns, or of text with commas unless one column has that whole name."""
        if not isinstance(wanted, list | tuple):
            wanted = [wanted] if self.find(wanted) is not None else str(wanted).split(",")
        return [self.position(one) for one in wanted]

    def row_name(self, row: int) -> str:
        return f"{'line' if self.is_file else 'row'} {self.lines[row]}"

    def place(self, row: int, position: int) -> str:
        return f"{self.source}, {self.row_name(row)}, column {self.names[position]!r}"

    @functools.cached_property
    def _by_folded_name(self) -> dict[str, list[int]]:
        positions: dict[str, list[int]] = {}
        for position, name in enumerate(self.names):
            positions.setdefault(folded(name), []).append(position)
        return positions

    @functools.cached_property
    def is_numeric(self) -> dict[int, bool]:
        """Of the columns that have been looked at."""
        return {}

    @functools.cached_property
    def cache(self) -> dict[str, Any]:
        """For what readers compute from the whole table."""
        return {}

    @functools.cached_property
    def _samples(self) -> dict[int, list[str]]:
        return {}

    @functools.cached_property
    def _spread(self) -> Integers:
        return np.unique(np.linspace(0, len(self) - 1, min(len(self), _SAMPLE)).astype(np.int64))

    def _draw(self, position: int) -> list[str]:
        drawn = self.columns[position].take(self._spread)
        cells = (drawn if self.kind(position) == "text" else _as_text(drawn)).to_pylist()
        if found := [cell for cell in cells if not is_missing(cell)]:
            return found
        return [cell for cell in self.distinct(position)[1][:_SAMPLE] if not is_missing(cell)]


def _as_text(column: Column) -> pa.Array:
    if isinstance(column, np.ndarray):
        return pa.array(column, from_pandas=True).cast(pa.string()).fill_null("")
    codes, times = pd.factorize(column)
    return pa.array([*times.astype(str), ""], pa.string()).take(codes % (len(times) + 1))
