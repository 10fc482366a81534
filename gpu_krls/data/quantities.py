"""Read a column of numbers with the unit and the decimal mark that the model's fit has fixed."""

import numpy as np
import pyarrow.compute as pc
from numpy.typing import NDArray

from gpu_krls.data.cells import UNIT_SIGNS
from gpu_krls.data.codes import code_error, codes_are_real, suspected_code
from gpu_krls.data.numbers import (
    NumberFormat,
    create_number_error,
    find_unit,
    parse_flags,
    parse_numbers,
    table_mark,
)
from gpu_krls.data.schema import Schema
from gpu_krls.data.table import Table
from gpu_krls.engines.interface import Floats
from gpu_krls.text import counted, warn


def read_values(table: Table, schema: Schema, position: int, name: str) -> Floats:
    """`name` is the column's in `schema`. True and false, or yes and no, are 1 and 0."""
    number_format = _get_number_format(table, schema, name)
    values, is_invalid = parse_numbers(table, position, schema.missing, number_format)
    if is_invalid.any():
        rows = np.flatnonzero(is_invalid)
        values[rows] = parse_flags(table, position, rows)
        is_invalid &= np.isnan(values)
    if number_format.unit == "%" and table.kind(position) == "text":
        _check_percentages(table, position, ~np.isnan(values))
    if is_invalid.any():
        _check_units(table, position, is_invalid, number_format.unit)
        if not tolerates_invalid_cells(table, schema, name):
            raise create_number_error(table, position, is_invalid)
        warn_of_invalid_cells(table, position, is_invalid, "number")
    return values


def read_quantity(table: Table, schema: Schema, position: int, name: str) -> Floats:
    """As `read_values`, for a regression. A file's code for a missing value is refused."""
    values = read_values(table, schema, position, name)
    is_checked = table.is_file and not codes_are_real(schema.missing)
    if is_checked and (code := suspected_code(values, np.array(schema.quantiles.get(name, [])))):
        rows = np.flatnonzero(values == code)
        raise code_error(table.place(rows[0], position), code, len(rows))
    return values


def tolerates_invalid_cells(table: Table, schema: Schema, name: str) -> bool:
    """A fit takes any text in such a column, so a cross-validation's test rows may have any."""
    return name in schema.text_columns and not table.is_file


def warn_of_invalid_cells(
    table: Table, position: int, is_invalid: NDArray[np.bool_], value_type: str
) -> None:
    row = int(is_invalid.argmax())
    cell = table.text(position)[row].as_py()
    warn(
        f"{table.place(row, position)}: {cell[:40]!r} is not a {value_type}, which the model takes "
        f"that column to hold, so it counts as missing ({counted(is_invalid.sum(), 'cell')} in "
        "all). To learn such cells, fit on rows that have them, or use astype('category')."
    )


def _get_number_format(table: Table, schema: Schema, name: str) -> NumberFormat:
    unit = schema.units.get(name)
    if not table.is_file:
        return NumberFormat(unit, schema.decimals.get(name, "."))
    if (decimal := schema.decimals.get(name)) is None:
        return NumberFormat(unit)
    fit_mark = (schema.file and schema.file.decimal) or decimal
    return NumberFormat(unit, decimal, table_mark(table) not in (None, fit_mark, decimal))


def _check_percentages(table: Table, position: int, is_present: NDArray[np.bool_]) -> None:
    has_sign = pc.match_substring(table.text(position), "%").to_numpy(zero_copy_only=False)
    if has_sign.any() and (is_bare := is_present & ~has_sign).any():
        raise ValueError(
            f"{table.place(int(is_bare.argmax()), position)}: it lacks the % that other cells "
            "have, and so may be a fraction"
        )


def _check_units(
    table: Table, position: int, is_invalid: NDArray[np.bool_], fit_unit: str | None
) -> None:
    """Letters after a number are taken for another unit only where the fit had a unit."""
    if fit_unit is None:
        return
    cells = table.text(position)
    for cell in cells.filter(is_invalid).unique().to_pylist():
        unit = find_unit(cell)
        if fit_unit and unit not in ("", fit_unit):
            raise ValueError(
                f"{table.source}: column {table.names[position]!r} is in {unit}, and was in "
                f"{fit_unit} when the model was fitted. Convert {cell[:40]!r} and its like."
            )
        if not fit_unit and unit in tuple(UNIT_SIGNS):
            raise ValueError(
                f"{table.place(cells.index(cell).as_py(), position)}: {cell[:40]!r} is not a "
                f"number without a unit, as this column's others are. Convert it to their unit."
            )
