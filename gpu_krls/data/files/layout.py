"""What a file's first lines show: the shape of its rows, and where they start."""

import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from gpu_krls.data.cells import is_date, is_missing, is_value, names_a_time
from gpu_krls.data.files.header import Header, read_header
from gpu_krls.data.table import FileOptions
from gpu_krls.text import counted, warn

Row = tuple[int, list[str]]
"""The number of the line on which it ends, and its cells."""


class RowShape:
    """What the rows of data look like: how many cells they have, and which hold values."""

    def __init__(self, rows: Sequence[Row]) -> None:
        filled = [cells for _, cells in rows if any(map(is_value, cells))]
        wide = [cells for _, cells in rows if sum(map(bool, cells)) > 1]
        # A table of categories may have a few cells that look like values.
        self.is_text = len(wide) > 1 and 5 * len(filled) < len(wide) and wide[-1] not in filled
        filled = wide if self.is_text else filled
        if not filled:
            raise ValueError("has no numbers")
        filled = [cells for cells in filled if not cells[0].startswith("#")] or filled
        # Of two lengths that are as common, the later is the data's and the earlier a title's.
        self.width = Counter(map(len, reversed(filled))).most_common(1)[0][0]
        usual = [cells for cells in filled if len(cells) == self.width]
        columns = list(zip(*usual[:: -max(1, len(usual) // 50)], strict=True))
        counts = [sum(map(bool if self.is_text else is_value, column)) for column in columns]
        most = max(counts)
        self.typed = [c for c, count in enumerate(counts) if 2 * count > most]
        self.dated = [c for c in self.typed if 2 * sum(map(is_date, columns[c])) > counts[c]]

    def is_comment(self, cells: Sequence[str]) -> bool:
        """#1001 is an id, if a row of data follows it."""
        if not cells[0].startswith("#") or is_missing(cells[0]):
            return False
        rest = [cells[c] for c in self.typed if 0 < c < len(cells)]
        is_id = 0 not in self.typed or re.fullmatch(r"#\d+", cells[0])
        fits = all(is_value(cell) or is_missing(cell) for cell in rest) and any(rest)
        return not (is_id and fits and len(cells) == self.width)

    def is_data(self, cells: Sequence[str]) -> bool:
        if self.is_text:
            return sum(map(bool, cells)) > 1 and not self.is_comment(cells)
        present = [cells[c] for c in self.typed if c < len(cells) and cells[c]]
        fitting = sum(is_value(cell) or is_missing(cell) for cell in present)
        is_full = fitting > 0 and 2 * len(cells) > self.width
        return is_full and 2 * fitting >= len(present) and not self.is_comment(cells)

    def is_footnote(self, cells: Sequence[str]) -> bool:
        is_sparse = sum(map(bool, cells)) == 1 or len(cells) < self.width
        return self.width > 1 and is_sparse and not self.is_data(cells)


@dataclass(frozen=True)
class Layout:
    shape: RowShape
    header: Header | None
    n_lines: int  # before the data


def _lists_times(cells: Sequence[str], below: Sequence[str], shape: RowShape) -> bool:
    """Whether it has years or dates across the top, above other numbers."""
    pairs = [(cells[c], below[c]) for c in shape.typed if c < min(len(cells), len(below))]
    if sum(is_date(top) and not is_date(under) for top, under in pairs) >= 3:
        return True

    def are_years(row: Sequence[str]) -> bool:
        years = [int(cell) for cell in row if re.fullmatch(r"(1[6-9]|2[01])\d\d", cell)]
        is_even = len(set(np.diff(years)) - {0}) == 1 and len(set(years)) == len(years)
        return is_even and len(years) >= max(3, len(row) - 2)

    return are_years([top for top, _ in pairs]) and not are_years([under for _, under in pairs])


def _is_header_of_numbers(cells: Sequence[str], shape: RowShape) -> bool:
    """Such as date,101,102, or the 0,1,2 that pandas writes."""
    names, first = [cell for cell in cells if cell], cells[min(shape.typed[0], len(cells) - 1)]
    is_counting = len(cells) > 1 and names == list(map(str, range(len(names))))
    has_time_name = 0 in shape.typed and names_a_time(cells[0])
    return is_counting or has_time_name or not (is_value(first) or is_missing(first))


def _candidates(rows: Sequence[Row], shape: RowShape) -> list[list[str]]:
    """The rows that may name the columns: comments only if no other row does."""
    plain, comments = [], []
    for _, cells in rows:
        if not shape.is_comment(cells) or (len(cells) == shape.width > 1 and cells[0] == "#"):
            plain.append(cells)
            continue
        own_cell = cells[0] == "#" and len(cells) > shape.width
        cells = cells[1:] if own_cell else [cells[0].lstrip("# "), *cells[1:]]
        comments += [cells] if len(cells) == shape.width else []
    return plain if read_header(plain, shape.typed, shape.width) else comments


def _is_units(cells: Sequence[str], shape: RowShape) -> bool:
    """Such as -,°C,-, whose dashes would pass for missing values."""
    own = [cells[c] for c in shape.typed if c < len(cells)]
    return not any(map(is_value, own)) and not all(map(is_missing, own))


def _find_text_layout(rows: Sequence[Row], shape: RowShape, skipped_count: int) -> Layout:
    """The first full row is the header, unless most of its cells come again in their columns."""
    full = [row for row in rows if len(row[1]) == shape.width and shape.is_data(row[1])]
    line, names = full[0]
    below = [cells for _, cells in full if cells != names]
    repeat_count = sum(name in column for name, *column in zip(names, *below, strict=True))
    if 2 * repeat_count > len(names):
        return Layout(shape, None, max([skipped_count, *(n for n, _ in rows if n < line)]))
    return Layout(shape, Header(names), line)


def find_layout(source: str, rows: Sequence[Row], options: FileOptions) -> Layout:
    """`rows` are the file's first ones. An error's text follows the file's name."""
    n_skipped = options.skip_rows or 0
    n_above = n_skipped + (options.header or 0)
    shape = RowShape([row for row in rows if row[0] > n_above])
    filled = [row for row in rows if row[0] > n_skipped and any(row[1])]
    if lost := [line for line, cells in rows if line <= n_skipped and shape.is_data(cells)]:
        warn(
            f"--skip-rows {n_skipped} skips {counted(len(lost), 'line')} of {source} that may be "
            f"data, from line {lost[0]}."
        )
    if options.header is not None:
        given = [cells for line, cells in filled if line <= n_above]
        header = read_header(given, shape.typed, shape.width)
        return Layout(shape, header or (Header(given[-1]) if given else None), n_above)

    if shape.is_text:
        return _find_text_layout(filled, shape, n_skipped)
    starts = (i for i, (_, cells) in enumerate(filled) if shape.is_data(cells))
    first = next((i for i in starts if not _is_units(filled[i][1], shape)), None)
    if first is None:
        raise ValueError("has no rows of numbers")
    (line, cells), below = filled[first], filled[min(first + 1, len(filled) - 1)][1]
    header = read_header(_candidates(filled[:first], shape), shape.typed, shape.width)
    if _lists_times(cells, below, shape) or (not header and _is_header_of_numbers(cells, shape)):
        return Layout(shape, Header(cells), line)
    return Layout(shape, header, filled[first - 1][0] if first else n_skipped)
