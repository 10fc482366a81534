"""Decide how each of a regression's features is read: as numbers, as dates or as categories."""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from gpu_krls.data.categories import find_distinct_spellings, find_respellings, read_levels
from gpu_krls.data.date_features import AmbiguousDateError, infer_date_format
from gpu_krls.data.dates import are_dotted_periods
from gpu_krls.data.numbers import (
    AmbiguousNumberError,
    InfiniteNumberError,
    find_evident_mark,
    has_ambiguous_numbers,
    holds_numbers,
    infer_number_format,
    read_numbers,
)
from gpu_krls.data.table import Table
from gpu_krls.data.time_columns import holds_dates
from gpu_krls.engines.interface import Floats
from gpu_krls.text import warn

_MIN_UNIQUE_CELLS = 20  # from which cells that start with a digit look like failed numbers


@dataclass
class FeatureTypes:
    """The fields of a Schema that say how features are read. Each goes by the column's name."""

    categories: dict[str, list[str]] = field(default_factory=dict)
    respellings: dict[str, list[str]] = field(default_factory=dict)
    declared: list[str] = field(default_factory=list)
    dates: dict[str, str | None] = field(default_factory=dict)
    first_years: dict[str, int | None] = field(default_factory=dict)
    units: dict[str, str] = field(default_factory=dict)
    decimals: dict[str, str | None] = field(default_factory=dict)
    text_columns: list[str] = field(default_factory=list)


@dataclass
class Inference:
    types: FeatureTypes = field(default_factory=FeatureTypes)
    undecided: list[str] = field(default_factory=list)  # empty or ambiguous, until more rows come
    warnings: dict[str, str] = field(default_factory=dict)

    def emit_warnings(self) -> None:
        for message in self.warnings.values():
            warn(message)

    def get_schema_fields(self) -> dict[str, Any]:
        return vars(self.types)


def infer_feature_types(
    table: Table,
    positions: Sequence[int],
    Y: Floats | None,
    forced: Sequence[int] = (),
    declared: Mapping[int, list[str]] | None = None,
    missing: Sequence[str] = (),
    date_format: str | None = None,
) -> Inference:
    """`forced` columns are categories. So are those with `declared` levels, which never merge."""
    result = Inference()
    types = result.types
    declared = declared or {}
    others = [p for p in positions if p not in forced and p not in declared]
    if not table.is_file:
        table = replace(table, usual_decimal=_choose_default_mark(table, others, missing))
    for position in positions:
        name = table.key(position)
        if position in declared:
            types.declared.append(name)
            spellings = declared[position]
        elif position in others and _infer_values(table, position, missing, date_format, result):
            continue
        else:
            spellings = [] if Y is None else find_distinct_spellings(table, position, missing, Y)
        levels = read_levels(table, position, missing, spellings, position in declared)
        types.categories[name] = sorted({*spellings, *levels.categories})
        if spellings and (respellings := find_respellings(types.categories[name])):
            types.respellings[name] = respellings
    return result


def _choose_default_mark(table: Table, positions: Sequence[int], missing: Sequence[str]) -> str:
    """For a frame's column that shows no decimal mark: that of its others, or else Python's."""
    numeric = [p for p in positions if table.kind(p) == "text" and holds_numbers(table, p)]
    counts = Counter(find_evident_mark(table, position, missing) for position in numeric)
    return "," if counts[","] > counts["."] else "."


def _infer_values(
    table: Table, position: int, missing: Sequence[str], date_format: str | None, result: Inference
) -> bool:
    """Add the column's format to `result`, and return True, if it holds numbers or dates."""
    name = table.key(position)
    types = result.types
    is_text = table.kind(position) == "text"
    try:
        if not (sample := table.sample(position)):
            result.undecided.append(name)
            is_text = True
        elif table.kind(position) == "numbers":
            types.units[name] = ""
        elif holds_numbers(table, position) and not are_dotted_periods(table, position):
            _infer_numbers(table, position, missing, result)
        elif holds_dates(table, position):
            spelling, first_year = infer_date_format(table, position, missing, date_format)
            types.dates[name] = spelling
            types.first_years[name] = first_year
        elif _looks_like_numbers(table, position):
            raise ValueError(f"{min(sample)[:40]!r} and its like are no numbers in one unit.")
        else:
            return False
    except (AmbiguousNumberError, InfiniteNumberError):
        raise
    except ValueError as error:
        if isinstance(error, AmbiguousDateError):
            result.undecided.append(name)
        result.warnings[name] = f"Column {name!r} is taken as categories, since {error}"
        return False
    if is_text:
        types.text_columns.append(name)
    return True


def _infer_numbers(table: Table, position: int, missing: Sequence[str], result: Inference) -> None:
    name = table.key(position)
    read_numbers(table, position, missing)
    unit, decimal, _ = infer_number_format(table, position, missing)
    result.types.units[name] = unit or ""
    result.types.decimals[name] = decimal
    if has_ambiguous_numbers(table, position, missing):
        result.undecided.append(name)


def _looks_like_numbers(table: Table, position: int) -> bool:
    if not all(cell[0].isdigit() for cell in table.sample(position)):
        return False
    return len(table.distinct(position)[1]) > max(len(table) / 4, _MIN_UNIQUE_CELLS)
