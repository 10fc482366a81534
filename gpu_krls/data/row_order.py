"""Labels such as "FY23 P12" or "01-Jan", which tell the order of the rows and no more."""

import re

import numpy as np

from gpu_krls.data import days
from gpu_krls.data.numbers import holds_numbers
from gpu_krls.data.table import Table
from gpu_krls.engines.interface import Floats, Integers


def days_of_a_year(table: Table, position: int) -> Floats | None:
    """Numbers that rise through a year, if the cells are days with no year, such as 01-Jan."""
    if table.kind(position) != "text" or holds_numbers(table, position):
        return None
    pattern = r"\d\d? [a-z]{3}|[a-z]{3} \d\d?|\d\d? \d\d?"
    if not all(re.fullmatch(pattern, days.spaced(cell)) for cell in table.sample(position)):
        return None
    codes, cells = table.distinct(position)
    spaced = [f"2000 {days.spaced(cell)}" for cell in cells]
    for order in "%d %b", "%b %d", "%d %m", "%m %d":
        dates = days.parse_days(spaced, f"%Y {order}")[codes]
        # In Jan-24, Feb-24 it is the month that changes, and 24 is a year.
        changes = [np.count_nonzero(np.diff(part)) for part in (dates.day, dates.month)]
        if not dates.hasnans and changes[0] > changes[1]:
            return dates.day_of_year.to_numpy(float)
    return None


def label_ranks(table: Table, position: int) -> Integers | None:
    """Each row's place in the order of its label's numbers, if the rows run one way by them."""
    if table.kind(position) != "text" or holds_numbers(table, position) or len(table) < 3:
        return None
    shapes = {re.sub(r"\d+", "0", cell) for cell in table.sample(position)}
    if len(shapes) != 1 or "0" not in shapes.pop():
        return None
    codes, cells = table.distinct(position)
    keys = [list(map(int, re.findall(r"\d+", cell))) for cell in cells]
    for way in 1, -1:  # The year may come first or last.
        ranks = np.argsort(sorted(range(len(keys)), key=lambda n: keys[n][::way]))[codes]
        steps = np.diff(ranks)
        if len(cells) == len(table) and max(np.mean(steps == 1), np.mean(steps == -1)) == 1:
            return ranks
    return None


def backward_labels(table: Table, free: list[int]) -> list[int]:
    """The first column, if its labels count down, as those of a newest-first file do."""
    ranks = label_ranks(table, 0) if 0 in free else None
    return [0] if ranks is not None and ranks[0] > ranks[-1] else []
