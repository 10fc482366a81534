"""The columns' names, from the rows above the data: titles, names, groups and units."""

import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field

from gpu_krls.data.cells import is_value, names_a_time

_UNIT = re.compile(
    r"[(\[].*[)\]]|[-%$€£]|°.*|deg ?[cf]?|[a-zµ]{1,3}[²³23]?/[a-z]{1,3}[²³23]?|[ymdh:/. -]{8,}"
    r"|mm|cm|km|kg|[mk]wh?|hpa|mbar|ppm|ppb|eur|usd|gbp|pcs|units?|hours|percent|avg|smp",
    re.IGNORECASE,
)


@dataclass(frozen=True)
class Header:
    names: list[str]
    other_names: dict[int, list[str]] = field(default_factory=dict)


def _could_name(cells: Sequence[str], typed: Sequence[int]) -> bool:
    named = sum(bool(cells[c]) for c in typed if c < len(cells))
    return named >= min(2, len(typed)) or (named > 0 and len(cells) > typed[-1] and not cells[0])


def _merit(cells: Sequence[str], typed: Sequence[int], width: int) -> tuple[object, ...]:
    own = [cells[c] for c in typed if c < len(cells) and cells[c]]
    return (
        len(cells) >= width - 1,
        2 * sum(bool(_UNIT.fullmatch(cell)) for cell in own) < len(own),
        len(set(own)),
        not any(map(is_value, own)),
        any(map(names_a_time, own)),
    )


def _spread(cells: Sequence[str]) -> list[str]:
    """A merged cell is saved as its text and then empty cells."""
    spread = list(cells[:1])
    for cell in cells[1:]:
        spread.append(cell or spread[-1])
    return spread


def read_header(rows: Sequence[list[str]], typed: Sequence[int], width: int) -> Header | None:
    """`typed` are the columns of values. Of rows that name them as well, the nearest counts."""
    able = [number for number, cells in enumerate(rows) if _could_name(cells, typed)]
    if not able:
        return None
    best = max(reversed(able), key=lambda number: _merit(rows[number], typed, width))
    names = list(rows[best])
    others = [n for n, cells in enumerate(rows) if len(cells) == len(names) and n != best]
    for cells in (rows[n] for n in others if n > best):
        # pandas writes the names of its index in a row of their own, below those of the columns.
        n_filled = sum(map(bool, cells))
        if all(cells[:n_filled]) and n_filled <= typed[0] + 1 < len(cells) and n_filled < 3:
            names[:n_filled] = (
                cells[:n_filled] if not _UNIT.fullmatch(cells[0]) else names[:n_filled]
            )

    # A title has only a first cell.
    levels = [rows[n] for n in sorted([best, *others]) if any(rows[n][1:]) or n > best]
    counts, spread = Counter(names), [_spread(cells) for cells in levels if any(cells[1:])]
    for c, name in enumerate(names):
        if not name:
            names[c] = next((cells[c] for cells in reversed(levels) if cells[c]), "")
        elif counts[name] > 1:
            names[c] = " ".join(cells[c] for cells in spread if cells[c])
    aliases = {c: [cells[c].casefold() for cells in levels] for c in range(len(names))}
    return Header(names, aliases if len(levels) > 1 else {})
