"""Results as CSV."""

import re
import sys

import pandas as pd

from gpu_krls.atomic import replacing


def _as_text(cell: object) -> object:
    """A spreadsheet would run a cell that starts like a formula."""
    is_formula = isinstance(cell, str) and cell.lstrip()[:1] in ("=", "+", "-", "@")
    return f"'{cell}" if is_formula else cell


def _escaped(text: str) -> str:
    """A terminal would obey control characters."""
    return re.sub(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]", lambda found: repr(found[0])[1:-1], text)


def write_csv(table: pd.DataFrame, path: str | None) -> None:
    """To standard output if there is no path."""
    table = table.copy()
    for name in table.columns[[dtype.kind == "O" for dtype in table.dtypes]]:
        table[name] = table[name].map(_as_text)
    text = table.rename(columns=_as_text).to_csv(index=False, lineterminator="\n")
    if path is None or path == "-":
        sys.stdout.write(_escaped(text))
    else:
        with replacing(path) as file:
            file.write(text.encode())
