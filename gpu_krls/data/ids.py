"""Which model each row of a long table belongs to."""

import re
import unicodedata
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple, Self

import numpy as np
import pandas as pd

from gpu_krls.data.frames import as_column, is_string_view
from gpu_krls.data.table import Name, folded
from gpu_krls.engines.interface import Integers
from gpu_krls.text import quoted_list

MAX_IDS = 250_000


def plain_name(name: Name) -> str:
    """Without the case, spacing, Latin accents and leading zeros that often get changed."""
    text = unicodedata.normalize("NFKD", re.sub(r"\.0+$", "", str(name))).casefold()
    text = re.sub(r"(?<=[a-z])[\u0300-\u036f]+|(?<=[^\W\d])[\s_]+(?=[^\W\d])", "", text)
    return re.sub(r"(?<![\d.])0+(?=\d)", "", re.sub(r"[\s_]+", " ", text))


def _parse_id(value: Any) -> Name:
    """A gap turns a column's whole numbers into floats, also in a file."""
    is_whole = isinstance(value, int | np.integer | float | np.floating) and value % 1 == 0
    if is_whole:
        return int(value)
    text = str(value).strip()
    return re.sub(r"^(-?\d+)\.0$", r"\1", text) if text.endswith(".0") else text


def _get_spelling_key(name: Name) -> str:
    return folded(str(name)).replace(" ", "")


def list_id_columns(id_col: Any) -> list[Name]:
    """Return the labels in an `id_col`. A tuple is one label, as it is in pandas."""
    if id_col is None:
        return []
    return id_col if isinstance(id_col, list) else [id_col]


def locate_id_columns(labels: Sequence[Any], id_col: Any) -> list[int]:
    """Return the positions of the id columns among a table's `labels`."""
    columns = list_id_columns(id_col)
    is_unique = all(labels.count(label) == 1 for label in columns)
    if not (is_unique and 0 < len(set(columns)) == len(columns) < len(labels)):
        count = "one such column" if len(columns) == 1 else "one column of each name"
        raise ValueError(
            f"id_col is {id_col!r}, so X needs {count} and some features. It has "
            f"{quoted_list(labels)}"
        )
    return [labels.index(label) for label in columns]


class Ids(NamedTuple):
    indices: Integers  # each row's, into `names`. -1 for a row with no id
    names: list[Any]

    def require_all(self, id_col: Any) -> None:
        if self.indices.min() < 0:
            row = self.indices.argmin()
            raise ValueError(f"row {row}, counted from 0, has no id in column {id_col!r}")


@dataclass(frozen=True)
class IdIndex:
    """The ids that a model knows. An id from several columns is a tuple."""

    names: list[Any]

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self.names,)

    def find(self, value: Any) -> int:
        """Return the index of an id, or -1 if it is not known."""
        if isinstance(value, tuple):
            if not self.names or len(value) != len(self._components):
                return -1
            pairs = zip(self._components, value, strict=True)
            return self._by_components.get(tuple(index.find(part) for index, part in pairs), -1)
        name = _parse_id(value)
        text = str(name)
        index = self._by_text.get(text, -1)
        if index < 0 and text.isdecimal():
            # A frame has 7 where its file has 007.
            index = self._by_number.get(int(text), -1)
            is_number = isinstance(name, int) or (index >= 0 and isinstance(self.names[index], int))
            return index if is_number else -1
        return index

    def look_up(self, columns: Sequence[Any]) -> Ids:
        """Index the rows of these id columns. New ids follow the known ones."""
        ids = (
            self._look_up_column(columns[0]) if len(columns) == 1 else self._look_up_tuples(columns)
        )
        _check_id_count(len(ids.names))
        return ids

    def _look_up_column(self, column: Any) -> Ids:
        if is_string_view(column.dtype):
            column = as_column(column).to_pandas()
        codes, values = pd.factorize(column)
        _check_id_count(len(values))
        new_indices: dict[str, int] = {}
        new_names: list[Name] = []
        indices = []
        for name in map(_parse_id, values.tolist()):
            index = self.find(name) if self.names else -1
            if index < 0 and name != "":
                index = new_indices.setdefault(str(name), len(self.names) + len(new_names))
                new_names += [name] * (index == len(self.names) + len(new_names))
            indices.append(index)
        if self.names and new_names:
            self._refuse_respellings(new_names, set(indices))
        return Ids(
            np.array([*indices, -1])[codes], self.names + new_names if new_names else self.names
        )

    def _look_up_tuples(self, columns: Sequence[Any]) -> Ids:
        components = self._components or [type(self)([]) for _ in columns]
        parts = [index._look_up_column(c) for index, c in zip(components, columns, strict=True)]
        codes, keys = pd.MultiIndex.from_arrays([part.indices for part in parts]).factorize()
        _check_id_count(len(keys))
        names = [*self.names]
        indices = []
        for key in keys.tolist():
            index = self._by_components.get(key, -1)
            if index < 0 and min(key) >= 0:
                index = len(names)
                names.append(tuple(part.names[i] for part, i in zip(parts, key, strict=True)))
            indices.append(index)
        return Ids(np.array(indices)[codes], names)

    def _refuse_respellings(self, new_names: list[Name], present: set[int]) -> None:
        for name in new_names:
            index = self._by_spelling.get(_get_spelling_key(name))
            if index is not None and index not in present:
                raise ValueError(
                    f"the model has no id {name!r}, but has {self.names[index]!r}. Spell it so "
                    "or, if it is a new one, give a row of each together."
                )

    @cached_property
    def _by_text(self) -> dict[str, int]:
        return {str(name): index for index, name in enumerate(self.names)}

    @cached_property
    def _by_number(self) -> dict[int, int]:
        return {int(text): index for text, index in self._by_text.items() if text.isdecimal()}

    @cached_property
    def _by_spelling(self) -> dict[str, int]:
        return {_get_spelling_key(name): index for index, name in enumerate(self.names)}

    @cached_property
    def _components(self) -> list[Self]:
        """An index for each id column, if there are several."""
        if not self.names or not isinstance(self.names[0], tuple):
            return []
        return [type(self)([*dict.fromkeys(parts)]) for parts in zip(*self.names, strict=True)]

    @cached_property
    def _by_components(self) -> dict[tuple[int, ...], int]:
        columns = zip(self._components, zip(*self.names, strict=True), strict=False)
        indices = [
            [component._by_text[str(part)] for part in parts] for component, parts in columns
        ]
        return {key: index for index, key in enumerate(zip(*indices, strict=True))}


def _check_id_count(count: int) -> None:
    if count > MAX_IDS:
        raise ValueError(
            f"there are {count:,} ids, and the limit is {MAX_IDS:,}. Divide them among several "
            "models, or leave the column among the features."
        )
