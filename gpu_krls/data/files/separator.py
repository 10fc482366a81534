"""Which character divides a text's cells."""

import csv
import re
from collections import Counter
from collections.abc import Iterable
from itertools import chain

from gpu_krls.data.cells import is_value

# In order of preference: a comma or a space may be part of a number or a date.
_SEPARATORS = ("\t", ";", "|", ",", " ")


def split_line(line: str, separator: str) -> list[str]:
    if separator == " ":
        line = line.replace("\t", " ").strip()
    if '"' not in line:
        return line.split() if separator == " " else [c.strip() for c in line.split(separator)]
    cells = next(csv.reader([line], delimiter=separator, skipinitialspace=True))
    return [cell.strip() for cell in cells]


def _uncommented(lines: Iterable[str]) -> list[str]:
    lines = [line for line in lines if line.strip()]
    plain = [line for line in lines if line[0] != "#"]
    return plain if len(plain) > 1 else lines  # Ids such as #12 may start every row.


def _fit(lines: list[str], separator: str) -> float:
    """The share of the lines with digits that the separator cuts into cells, one a value."""
    with_digits = [line for line in _uncommented(lines) if re.search(r"\d", line)]
    rows = (split_line(line, separator) for line in with_digits if separator in line)
    cut = sum(len(cells) > 1 and any(map(is_value, cells)) for cells in rows)
    return cut / max(len(with_digits), 1)


def _cuts_evenly(lines: list[str], separator: str) -> bool:
    """Whether most lines get the same number of cells, which need not hold values."""
    counts = Counter(len(split_line(line, separator)) for line in _uncommented(lines))
    return any(width > 1 and count > 0.6 * counts.total() for width, count in counts.items())


def _is_one_column_with_commas(lines: list[str]) -> bool:
    """One name above lines such as 2,5."""
    lines = [line.strip() for line in lines if line.strip() and line[0] != "#"]
    numeric = [re.fullmatch(r"-?\d[\d.]*(,\d+)?", line) is not None for line in lines]
    first = numeric.index(True) if any(numeric) else 0
    return first > 0 and "," not in lines[first - 1] and sum(numeric) > 0.9 * (len(lines) - first)


def find_separator(lines: list[str], decimal: str | None) -> str:
    if lines and (declared := re.fullmatch(r"sep=(.)", lines[0])):
        return declared[1]
    if decimal is None:
        commas_are_marks = _is_one_column_with_commas(lines)
    else:
        commas_are_marks = decimal == "," and not any('"' in line for line in lines)
    choices = [choice for choice in _SEPARATORS if choice != "," or not commas_are_marks]
    fitting = (choice for choice in choices if _fit(lines, choice) > 0.6)
    even = (choice for choice in choices if choice != " " and _cuts_evenly(lines, choice))
    return next(chain(fitting, even), "\t")
