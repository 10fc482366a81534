"""A table's column as numbers, with NaN where a value is missing."""

import contextlib
import re
from collections.abc import Iterable, Sequence
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from gpu_krls.data.cells import (
    FLAGS,
    MISSING_WORDS,
    UNIT_SIGNS,
    is_clock,
    is_number,
    is_value,
)
from gpu_krls.data.table import Table
from gpu_krls.engines.interface import Floats, Integers
from gpu_krls.text import option

_SPACES = " \u00a0\u202f"


def _pattern(mark: str) -> str:
    group = "," if mark == "." else "."
    lakhs = r"|[1-9]\d?(,\d\d)+,\d{3}" if mark == "." else ""
    whole = rf"(\d+|[1-9]\d{{0,2}}([{group}'{_SPACES}]\d{{3}})+{lakhs})"
    return rf"^[-+−]?({whole}([{mark}]\d*)?|[{mark}]\d+)([eE][-+]?\d+)?$"


_PATTERNS = {mark: _pattern(mark) for mark in ".,"}
_MARKS_TO_SEE = 9
_FLAGS = {"true": 1, "false": 0, "yes": 1, "no": 0}
_WITH_UNIT = re.compile(r"[-+−]?[\d.,][\d.,'\s]*((?:[^\W\d_]|°)\D{0,11}[23]?)")
_PLAIN_NUMBERS = re.compile(r"(-?\d+(\.\d+)?\n)+")
_AMBIGUOUS = r"^[-+−]?[1-9]\d{0,2}[.,]\d{3}$"
_OTHER_MARK = {".": ",", ",": "."}


class AmbiguousNumberError(ValueError):
    """A cell's mark may be the decimal mark or may divide thousands."""


class InfiniteNumberError(ValueError):
    """A cell holds infinity."""


class NumberFormat(NamedTuple):
    """How a column's numbers are spelled. A field that is None is inferred from the cells."""

    unit: str | None = None  # with currency and percent signs. "" for none
    decimal: str | None = None
    is_doubtful: bool = False  # Other columns show that `decimal` may not hold for this table.


def _evident_mark(cells: Iterable[str]) -> str | None:
    """The decimal mark of most of the first cells that can be read in one way only."""
    votes: list[str] = []
    for cell in cells:
        if "." in cell or "," in cell:
            bare = cell.strip(UNIT_SIGNS + FLAGS + _SPACES + "()-")
            marks = [mark for mark, pattern in _PATTERNS.items() if re.match(pattern, bare)]
            votes += marks if len(marks) == 1 else []
            if len(votes) == _MARKS_TO_SEE:
                break
    return max(".,", key=votes.count) if votes else None


def table_mark(table: Table) -> str | None:
    """The decimal mark that is given, or else that any column shows."""
    if "mark" not in table.cache:
        text = (p for p in range(len(table.names)) if table.kind(p) == "text")
        table.cache["mark"] = _evident_mark(c for p in text for c in table.sample(p))
    return table.options.decimal or table.cache["mark"]


def _matching(cells: pa.Array, pattern: str) -> np.ndarray:
    return np.flatnonzero(pc.match_substring_regex(cells, pattern).fill_null(False))


def _find_mark(table: Table, position: int, cells: pa.Array) -> str | None:
    """Return the decimal mark that the column's own cells show, if they do."""
    if mark := _evident_mark(table.sample(position)):
        return mark
    marked = cells.filter(pc.or_(pc.match_substring(cells, "."), pc.match_substring(cells, ",")))
    evident = marked.filter(pc.invert(pc.match_substring_regex(marked, _AMBIGUOUS)))
    return _evident_mark(evident.unique()[:10_000].to_pylist())


def _create_mark_error(table: Table, row: int, position: int, reason: str = "") -> ValueError:
    cell = table.text(position)[row].as_py()
    remedy = "Convert the column to numbers first."
    if table.is_file:
        remedy = "Name the decimal mark: --decimal , or --decimal ."
    return AmbiguousNumberError(
        f"{table.place(row, position)}: the mark in {cell!r} may start decimals or divide "
        f"thousands{reason}. {remedy}"
    )


def _infer_mark(table: Table, position: int, cells: pa.Array) -> str | None:
    """None if nothing shows the decimal mark, and no cell depends on it."""
    if mark := table.options.decimal or _find_mark(table, position, cells) or table.usual_decimal:
        return mark
    ambiguous = cells.filter(pc.match_substring_regex(cells, _AMBIGUOUS))
    if not len(ambiguous):
        return table_mark(table)
    # Points are taken as decimal marks, unless semicolons or 960 beside 1.340 suggest thousands.
    doubt_points = table.separator == ";" or len(_matching(cells, r"^\d{3}$"))
    doubtful = _matching(cells, rf"^[-+−]?\d{{1,3}}[{',.' if doubt_points else ','}]\d{{3}}$")
    if not len(doubtful):
        return "."
    if mark := table_mark(table):
        return mark
    raise _create_mark_error(table, doubtful[0], position)


def _infer_unit(table: Table, position: int, cells: pa.Array) -> str:
    """A currency or a percent sign counts only if all cells have it, as 5% is not 5 beside 0.07."""
    present = cells.drop_null()
    first = present[0].as_py() if len(present) else ""
    for sign in UNIT_SIGNS:
        if sign in first and pc.all(pc.match_substring(present, sign)).as_py():
            return sign
    return shared_unit(table, position)


def _strip_cells(
    table: Table, position: int, missing: Sequence[str], unit: str | None
) -> tuple[pa.Array, str]:
    """Return the cells without their unit, with null for a missing value. Also that unit."""
    cells = table.text(position)
    if _PLAIN_NUMBERS.fullmatch("\n".join([*table.sample(position), ""])):
        with contextlib.suppress(pa.ArrowInvalid):
            cells.cast(pa.float64())
            return cells, unit or ""
    absent = pa.array([*MISSING_WORDS, *map(str.lower, missing)])
    cells = pc.if_else(pc.is_in(pc.utf8_lower(cells), absent), None, cells)
    unit = _infer_unit(table, position, cells) if unit is None else unit
    if unit in tuple(UNIT_SIGNS):
        cells = pc.utf8_trim(pc.replace_substring(cells, unit, ""), _SPACES)
    elif unit:
        cells = pc.replace_substring_regex(cells, rf"([\d.,])[{_SPACES}]*\Q{unit}\E$", r"\1")
    if len(_matching(cells, "[-)]$")):  # Accounts write −5 as (5) or 5-.
        cells = pc.replace_substring_regex(cells, r"^\((.*)\)$|^(.*\d)-$", r"-\1\2")
    return cells, unit


def shared_unit(table: Table, position: int) -> str:
    """What follows the number in each cell, as in 132 kW, if that is the same in all."""
    sample = table.sample(position) if table.kind(position) == "text" else []
    if not sample or not (first := _WITH_UNIT.fullmatch(sample[0])):
        return ""
    unit = first[1]
    if all(map(is_value, sample)) and unit != "m2":  # 1387 m2 is no February.
        return ""
    is_shared = all(
        cell.endswith(unit) and is_number(cell.removesuffix(unit).strip()) for cell in sample
    )
    return unit if is_shared and not is_clock(sample[0]) else ""


def _convert_cells(cells: pa.Array, mark: str) -> tuple[Floats, NDArray[np.bool_]]:
    """Return the numbers, and whether each cell is no number with this decimal mark."""
    if mark == ".":
        with contextlib.suppress(pa.ArrowInvalid):
            values = cells.cast(pa.float64()).to_numpy(zero_copy_only=False, writable=True)
            return values, np.zeros(len(cells), bool)
    cells = pc.utf8_rtrim(cells, FLAGS)
    is_valid = pc.match_substring_regex(cells, _PATTERNS[mark]).fill_null(True)
    cells = pc.replace_substring_regex(pc.if_else(is_valid, cells, None), rf"[^-+−\deE{mark}]", "")
    cells = pc.replace_substring(pc.replace_substring(cells, ",", "."), "−", "-")
    values = cells.cast(pa.float64()).to_numpy(zero_copy_only=False, writable=True)
    return values, ~is_valid.to_numpy(zero_copy_only=False)


def _parse_text(
    table: Table, position: int, missing: Sequence[str], number_format: NumberFormat
) -> tuple[Floats, NDArray[np.bool_]]:
    cells = _strip_cells(table, position, missing, number_format.unit)[0]
    if table.options.decimal or (mark := number_format.decimal) is None:
        return _convert_cells(cells, _infer_mark(table, position, cells) or ".")
    values, is_invalid = _convert_cells(cells, mark)
    if not (is_invalid.any() or number_format.is_doubtful):
        return values, is_invalid
    # A cell that only the other mark can read has one value, but casts doubt on ambiguous cells.
    other_values, is_other_invalid = _convert_cells(cells, _OTHER_MARK[mark])
    is_doubtful = number_format.is_doubtful or (is_invalid & ~is_other_invalid).any()
    if is_doubtful and len(ambiguous := _matching(cells, _AMBIGUOUS)):
        reason = f": the fit's decimal mark was {mark!r}, but other cells have the other"
        raise _create_mark_error(table, ambiguous[0], position, reason)
    return np.where(is_invalid, other_values, values), is_invalid & is_other_invalid


def infer_number_format(table: Table, position: int, missing: Sequence[str]) -> NumberFormat:
    cells, unit = _strip_cells(table, position, missing, None)
    return NumberFormat(unit, _infer_mark(table, position, cells))


def find_evident_mark(table: Table, position: int, missing: Sequence[str]) -> str | None:
    return _find_mark(table, position, _strip_cells(table, position, missing, None)[0])


def has_ambiguous_numbers(table: Table, position: int, missing: Sequence[str]) -> bool:
    """Whether some cells depend on a decimal mark that the column does not show."""
    cells = _strip_cells(table, position, missing, None)[0]
    return not _find_mark(table, position, cells) and len(_matching(cells, _AMBIGUOUS)) > 0


def find_unit(cell: str) -> str:
    """Return the sign or the unit that goes with a cell's number, or ""."""
    if is_number(cell):
        return next((sign for sign in UNIT_SIGNS if sign in cell), "")
    return match[1] if (match := _WITH_UNIT.fullmatch(cell)) else ""


def create_number_error(table: Table, position: int, is_invalid: NDArray[np.bool_]) -> ValueError:
    row = int(is_invalid.argmax())
    cell = table.text(position)[row].as_py()
    advice = "If it means no value, replace it with NaN."
    if table.has_options:
        advice = f"If it means no value, name it with {option('missing')}."
    if len(table) > 2 and not holds_numbers(table, position):
        advice = "The column holds text, and must hold numbers."
    return ValueError(
        f"{table.place(row, position)}: {cell[:40]!r} is not a number "
        f"({is_invalid.sum():,} such in all). {advice}"
    )


def without_codes(values: Floats, missing: Sequence[str]) -> Floats:
    for text in missing:
        with contextlib.suppress(ValueError):  # It is a word.
            code = float(text.replace(",", "."))
            is_code = np.isclose(values, code, rtol=1e-7 * (code % 1 != 0), atol=0)
            values = np.where(is_code, np.nan, values)
    return values


def parse_numbers(
    table: Table, position: int, missing: Sequence[str], number_format: NumberFormat
) -> tuple[Floats, NDArray[np.bool_]]:
    """Return the numbers, and whether each cell is no number. Such a cell has the value NaN."""
    if table.kind(position) == "numbers":
        values = np.asarray(table.columns[position], float)
        is_invalid = np.zeros(len(values), bool)
    else:
        values, is_invalid = _parse_text(table, position, missing, number_format)
    if (is_infinite := np.isinf(values)).any():
        row = int(is_infinite.argmax())
        raise InfiniteNumberError(f"{table.place(row, position)}: it is infinity")
    return without_codes(values, missing), is_invalid


def read_numbers(table: Table, position: int, missing: Sequence[str] = ()) -> Floats:
    """`missing` lists further numbers or words that stand for a missing value."""
    values, is_invalid = parse_numbers(table, position, missing, NumberFormat())
    if is_invalid.any():
        raise create_number_error(table, position, is_invalid)
    return values


def parse_flags(table: Table, position: int, rows: Integers) -> Floats:
    """Return 1 for true or yes, 0 for false or no, and NaN for any other cell of these rows."""
    cells = pc.utf8_lower(table.text(position).take(rows))
    indices = pc.index_in(cells, pa.array([*_FLAGS])).fill_null(len(_FLAGS)).to_numpy()
    return np.array([*_FLAGS.values(), np.nan])[indices]


def holds_numbers(table: Table, position: int) -> bool:
    """Whether most values are numbers, so that the rest are mistakes and not its nature."""
    if table.kind(position) != "text":
        return table.kind(position) == "numbers"
    if position not in table.is_numeric:
        sample = table.sample(position)
        is_plain = sample and _PLAIN_NUMBERS.fullmatch("\n".join(sample) + "\n")
        is_most = is_plain or 2 * sum(map(is_number, sample)) > len(sample)
        table.is_numeric[position] = bool(is_most or shared_unit(table, position))
    return table.is_numeric[position]


def numbers_if_any(table: Table, position: int) -> Floats | None:
    """None unless every cell is a number or missing."""
    with contextlib.suppress(ValueError):
        return read_numbers(table, position) if holds_numbers(table, position) else None
    return None


def whole_numbers(table: Table, position: int) -> Floats | None:
    """None unless every cell is a whole number."""
    if table.kind(position) == "text":
        if not all(re.fullmatch(r"-?\d+(\.0*)?", cell) for cell in table.sample(position)):
            return None
    elif table.kind(position) == "times" or table.columns[position][0] % 1 > 0:
        return None
    values = numbers_if_any(table, position)
    return None if values is None or (values % 1 != 0).any() else values
