"""Delimited text as a table: its first lines give the layout, and Arrow parses the rest."""

import csv
import re
from dataclasses import replace
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc
from pyarrow import csv as arrow_csv

from gpu_krls.data.cells import names_a_time
from gpu_krls.data.files.body import Body, only_data
from gpu_krls.data.files.layout import Layout, Row, find_layout
from gpu_krls.data.files.separator import find_separator, split_line
from gpu_krls.data.files.total_rows import without_totals
from gpu_krls.data.table import FileOptions, Table

_FIRST_CHARACTERS, _FIRST_LINES, _FEWEST_LINES = 100_000, 1000, 12
_LONGEST_NAME_IN_LINES = 4


def _first_lines(text: str, n_above: int) -> list[str]:
    lines: list[str] = []
    for line in re.finditer(r".*\n|.+", text):
        lines.append(line[0].removesuffix("\n"))
        is_enough = line.end() > _FIRST_CHARACTERS and len(lines) > n_above + _FEWEST_LINES
        if is_enough or len(lines) > n_above + _FIRST_LINES:
            break
    return lines


def _first_rows(lines: list[str], separator: str) -> list[Row]:
    """A row goes on while a quote is open, but only for a few lines, as a wrapped name does."""
    rows, start = [], 0
    opening = re.compile(rf'(^|{re.escape(separator)})"([^"]|"")*$')
    while start < len(lines):
        stop = start + 1
        if lines[start].count('"') % 2 and lines[start][0] != "#" and opening.search(lines[start]):
            later = range(stop, min(start + _LONGEST_NAME_IN_LINES, len(lines)))
            stop = next((n + 1 for n in later if lines[n].count('"') % 2), stop)
        rows.append((stop, split_line(" ".join(lines[start:stop]), separator) or [""]))
        start = stop
    return rows


def _as_bytes(text: str, separator: str, lines: list[str]) -> bytes:
    """Arrow takes neither runs of spaces as one separator, nor a space before a quote."""
    if separator == " ":
        cells = pa.array([text.replace("\t", " ")], pa.large_string())
        cells = pc.replace_substring_regex(cells, "(?m)^ +| +$", "")
        text = pc.replace_substring_regex(cells, "  +", " ")[0].as_py()
    elif any(f'{separator} "' in line for line in lines):
        text = text.replace(f'{separator} "', f'{separator}"')
    return (text if text.endswith("\n") else text + "\n").encode()


def _parse(data: bytes, separator: str, layout: Layout) -> Body:
    width, odd = layout.shape.width, dict[int, str]()

    def set_aside(row: Any) -> str:
        odd[row.number - layout.n_lines - 1] = row.text
        return "skip"

    names = list(map(str, range(width)))
    parsed = arrow_csv.read_csv(
        pa.BufferReader(data),
        arrow_csv.ReadOptions(
            use_threads=False,  # Only then are odd rows given their numbers.
            block_size=len(data) + 1,
            skip_rows=layout.n_lines,
            column_names=names,
        ),
        arrow_csv.ParseOptions(
            delimiter=separator,
            newlines_in_values=True,
            ignore_empty_lines=False,
            invalid_row_handler=set_aside,
        ),
        arrow_csv.ConvertOptions(check_utf8=False, column_types=dict.fromkeys(names, pa.string())),
    )
    columns = [column.combine_chunks() for column in parsed.columns]
    is_even = np.ones(parsed.num_rows + len(odd), bool)
    is_even[list(odd)] = False
    # A quoted cell may hold line breaks, and so move the rows below it.
    heights = np.ones(len(is_even), np.int64)
    heights[list(odd)] += np.array([text.count("\n") for text in odd.values()], np.int64)
    if b'"' in data:
        heights[is_even] += sum(pc.count_substring(column, "\n").to_numpy() for column in columns)
    lines = layout.n_lines + 1 + np.cumsum(heights) - heights
    for row in np.flatnonzero(heights > 1).tolist():
        place = row - int(np.count_nonzero(~is_even[:row])) if odd else row
        cells = [odd[row]] if row in odd else [column[place].as_py() for column in columns]
        _check_quotes(cells, int(lines[row]), row in odd, separator, layout)
    if odd and (last := odd.get(len(lines) - 1, "")).count('"') % 2 and last[0] != "#":
        raise _open_quote(int(lines[-1]))
    odd_rows = [
        (int(lines[row]), split_line(text.replace("\n", " "), separator))
        for row, text in odd.items()
    ]
    return Body([pc.utf8_trim_whitespace(c) for c in columns], lines[is_even], odd_rows)


def _open_quote(line: int) -> ValueError:
    return ValueError(
        f'opens a quote (") in line {line} and does not close it, so the rows below would be lost. '
        "Close it or take it out."
    )


def _check_quotes(
    cells: list[str], line: int, is_odd: bool, separator: str, layout: Layout
) -> None:
    """Lines within a cell must not be rows of data."""
    for cell in cells:
        inner = [split_line(text.replace('"', ""), separator) for text in cell.split("\n")[1:]]
        if any(len(row) >= layout.shape.width and layout.shape.is_data(row) for row in inner):
            raise _open_quote(line)
        if is_odd and cell.count('"') % 2:
            raise _open_quote(line)


def _table(source: str, body: Body, layout: Layout, options: FileOptions, separator: str) -> Table:
    header = layout.header
    names = [] if header is None else list(header.names)
    is_r_table = header is not None and len(names) == layout.shape.width - 1
    if is_r_table and _names_rows(body, names, layout):
        names.insert(0, "")
    body = only_data(source, body, names, layout.shape, separator)
    labels = [name or str(c + 1) for c, name in enumerate(names or [""] * len(body.columns))]
    table = Table(
        source,
        list(labels),
        body.columns,
        body.lines,
        is_file=True,
        has_header=header is not None,
        other_names={} if header is None else header.other_names,
        options=options,
        separator=separator,
    )
    return without_totals(table, layout.shape)


def _names_rows(body: Body, names: list[str], layout: Layout) -> bool:
    """R and pandas give their first column, the rows' numbers or dates, no place in the header."""
    first = body.columns[0][:3].to_pylist()
    is_dated = 0 in layout.shape.dated and not any(map(names_a_time, names))
    return is_dated or first in (["0", "1", "2"], ["1", "2", "3"])


def read_text(source: str, text: str, options: FileOptions) -> Table:
    n_skipped = options.skip_rows or 0
    lines = _first_lines(text, n_skipped + (options.header or 0))
    try:
        separator = options.separator or find_separator(lines[n_skipped:], options.decimal)
        layout = find_layout(source, _first_rows(lines, separator), options)
        body = _parse(_as_bytes(text, separator, lines), separator, layout)
        if layout.shape.width == 1:
            body = body.with_blank_lines(text, options.blank_lines)
        return _table(source, body, layout, options, separator)
    except (pa.ArrowInvalid, csv.Error) as error:
        raise ValueError(f"{source} cannot be read as delimited text: {error}") from error
    except ValueError as error:
        raise ValueError(f"{source} {error}") from error


def read_cells(source: str, sheet: pd.DataFrame, options: FileOptions) -> Table:
    """A workbook's sheet, whose cells are text."""
    columns = [pc.utf8_trim_whitespace(pa.array(list(c), pa.string())) for _, c in sheet.items()]
    first = (options.skip_rows or 0) + (options.header or 0) + _FIRST_LINES
    rows = zip(*(column[:first].to_pylist() for column in columns), strict=True)
    try:
        layout = find_layout(source, list(enumerate(map(list, rows), 1)), options)
        lines = np.arange(layout.n_lines, len(sheet)) + 1
        body = Body([column[layout.n_lines :] for column in columns], lines, [])
        # A workbook's numbers have points, whatever the country.
        table = _table(source, body, layout, options, "")
    except ValueError as error:
        raise ValueError(f"{source} {error}") from error
    return replace(table, usual_decimal=".")
