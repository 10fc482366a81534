"""Which of the rows below the header are data, and which comments or footnotes."""

import re
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from gpu_krls.data.cells import is_date, is_value
from gpu_krls.data.files.layout import Row, RowShape
from gpu_krls.engines.interface import Integers
from gpu_krls.text import quoted_list, warn


@dataclass(frozen=True)
class Body:
    columns: list[pa.Array]
    lines: Integers
    odd: list[Row]  # those with another number of cells, which are not in the columns

    def cells(self, row: int) -> list[str]:
        return [column[row].as_py() for column in self.columns]

    def without(self, rows: Sequence[int] | Integers) -> "Body":
        if not len(rows):
            return self
        kept = np.delete(np.arange(len(self.lines)), rows)
        return replace(self, columns=[c.take(kept) for c in self.columns], lines=self.lines[kept])

    def is_empty(self) -> NDArray[np.bool_]:
        empty = np.ones(len(self.lines), bool)
        for column in self.columns:
            empty &= pc.binary_length(column).to_numpy() == 0
            if not empty.any():
                break
        return empty

    def with_blank_lines(self, text: str, meaning: str | None) -> "Body":
        """For a single column, where "" is a missing value and a blank line may be one."""
        empty = np.flatnonzero(self.is_empty())
        lines = text.split("\n") if len(empty) else []
        blank = np.array([row for row in empty if not lines[self.lines[row] - 1].strip()], int)
        written = np.delete(np.arange(len(self.lines)), blank)
        inner = blank[(written[:1] < blank) & (blank < written[-1:])] if len(written) else blank[:0]
        is_spaced = len(written) > 2 and (np.diff(written) > 1).all()
        if len(inner) and meaning is None and not is_spaced:
            raise ValueError(
                f"has one column, and line {self.lines[inner[0]]} is blank ({len(inner):,} such in "
                "all). If that is a missing value, add --blank-lines missing; if it means nothing, "
                "add --blank-lines skip."
            )
        return self.without(np.setdiff1d(blank, inner) if meaning == "missing" else blank)


def _where(mask: pa.Array) -> list[int]:
    return np.flatnonzero(mask.to_numpy(zero_copy_only=False)).tolist()


def _without_comments(source: str, body: Body, names: list[str], shape: RowShape) -> Body:
    """Nor the header again, as where files were joined."""
    first = body.columns[0]
    marked = np.array(_where(pc.starts_with(first, "#")), int)
    if 0 not in shape.typed and len(marked):
        # Where such ids are many, only those that lack their value need a closer look.
        last = body.columns[shape.typed[-1]].take(marked)
        marked = marked[_where(pc.invert(pc.match_substring_regex(last, r"^[-+]?[\d.,]+$")))]
    comments = [row for row in marked.tolist() if shape.is_comment(body.cells(row))]
    hidden = [row for row in comments if is_value(first[row].as_py().lstrip("# "))]
    if hidden:
        lines = quoted_list(body.lines[hidden].tolist())
        warn(f"Rows that start with # are left out of {source}: line {lines}.")
    again = _where(pc.equal(first, names[0])) if names else []
    return body.without(comments + [row for row in again if body.cells(row) == names])


def _without_footnotes(body: Body, shape: RowShape) -> Body:
    n_rows = len(body.lines)
    while n_rows and shape.is_footnote(body.cells(n_rows - 1)):
        n_rows -= 1
    odd = [row for row in body.odd if any(row[1]) and not shape.is_comment(row[1])]
    last = body.lines[n_rows - 1] if n_rows else 0
    while odd and odd[-1][0] > last and shape.is_footnote(odd[-1][1]):
        odd.pop()
    return replace(body.without(np.arange(n_rows, len(body.lines))), odd=odd)


def _too_many(line: int, count: int, width: int) -> ValueError:
    return ValueError(
        f"has {count} cells in line {line}, but {width} columns. If its numbers or names hold the "
        "separator, save it with another. If the header is not where it was taken to be, give "
        "--skip-rows and --header."
    )


def _fitted(row: Row, width: int, shape: RowShape, is_spaced: bool, is_last: bool) -> list[str]:
    line, cells = row
    extra = "".join(cells[width:])
    is_remark = is_spaced and not re.search(r"\d", extra) and shape.is_data(cells)
    if extra and not is_remark:
        raise _too_many(line, len(cells), width)
    may_have_moved = len(cells) <= shape.typed[-1] and not all(map(is_date, cells))
    if is_spaced and may_have_moved and not is_last:
        raise ValueError(
            f"has {len(cells)} cells in line {line}, but {width} columns, and spaces do not show "
            "which is missing. Write NA in its place."
        )
    return (cells + [""] * width)[:width]


def _evened(body: Body, width: int, shape: RowShape, is_spaced: bool) -> Body:
    """With the odd rows among the others, and a column for each name."""
    for column in body.columns[width:]:
        if filled := _where(pc.not_equal(column, "")):
            raise _too_many(body.lines[filled[0]], len(body.columns), width)
    columns = (body.columns + [pa.repeat("", len(body.lines))] * width)[:width]
    if not body.odd:
        return Body(columns, body.lines, [])
    lines = np.r_[body.lines, [line for line, _ in body.odd]]
    order, last = np.argsort(lines, kind="stable"), lines.max()
    rows = [_fitted(row, width, shape, is_spaced, row[0] == last) for row in body.odd]
    more = [pa.array(cells, pa.string()) for cells in zip(*rows, strict=True)]
    columns = [pa.concat_arrays(pair).take(order) for pair in zip(columns, more, strict=True)]
    return Body(columns, lines[order], [])


def only_data(source: str, body: Body, names: list[str], shape: RowShape, separator: str) -> Body:
    """An error's text follows the file's name."""
    if shape.width > 1:
        body = body.without(np.flatnonzero(body.is_empty()))
    body = _without_footnotes(_without_comments(source, body, names, shape), shape)
    body = _evened(body, len(names) or shape.width, shape, separator == " ")
    if not len(body.lines) or shape.typed[-1] >= len(body.columns):
        raise ValueError("has no rows of numbers")
    return body
