"""Fill the gaps in a series, so that a model has inputs. No target is ever taken from here."""

import numpy as np
from numpy.typing import NDArray

from gpu_krls.data.ragged import RaggedArray
from gpu_krls.data.season import find_seasons
from gpu_krls.engines.interface import Floats, Integers

LONGEST_TRUSTED_GAP = 5
_CYCLES = 4
_ROWS_FOR_A_SEASON = 200


def reach(season: int | None) -> int:
    """How many rows before a trusted gap's end its filling depends on."""
    return 2 * LONGEST_TRUSTED_GAP + (_CYCLES * season if season else _ROWS_FOR_A_SEASON)


def last_known(known: NDArray[np.bool_], axis: int = 0) -> Integers:
    """Per element, the last place along the axis up to its own that is known, or -1."""
    places = np.arange(known.shape[axis]).reshape(-1, *[1] * (known.ndim - 1 - axis))
    return np.maximum.accumulate(np.where(known, places, -1), axis)


def _seasons_before(y: Floats, starts: Integers, ends: Integers) -> Integers:
    distinct, first, places = np.unique(ends, return_index=True, return_inverse=True)
    starts = np.maximum(distinct + 1 - _ROWS_FOR_A_SEASON, starts[first])
    seasons = find_seasons(RaggedArray(y[:, None], starts, distinct + 1 - starts))
    return np.where(seasons <= _ROWS_FOR_A_SEASON // _CYCLES, seasons, 0)[places]


def _bridged(
    y: Floats, holes: Integers, left: Integers, right: Integers, starts: Integers, seasons: Integers
) -> Floats:
    """A straight line, bent as the same stretch was in the last cycles, as far as they agree."""
    share = ((holes - left) / (right - left))[:, None]
    first = -((left - right) // np.maximum(seasons, 1))
    back = (first[:, None] + np.arange(_CYCLES)) * seasons[:, None]

    def earlier(rows: Integers) -> Floats:
        rows = rows[:, None] - back
        return np.where((rows >= starts[:, None]) & (back > 0), y[np.maximum(rows, 0)], np.nan)

    bends = earlier(holes) - (1 - share) * earlier(left) - share * earlier(right)
    count = (~np.isnan(bends)).sum(axis=1)
    mean = np.nansum(bends, axis=1) / np.maximum(count, 1)
    relative = np.divide(bends, mean[:, None], np.zeros_like(bends), where=mean[:, None] != 0)
    noise = np.nansum((relative - 1) ** 2, axis=1) / np.maximum(count * (count - 1), 1)
    trust = np.clip(1 - noise, 0, 1) * (count > 1)
    return (1 - share[:, 0]) * y[left] + share[:, 0] * y[right] + trust * mean


def _find_bounds(missing: Integers) -> tuple[Integers, Integers]:
    """Return the index before and the index after the consecutive run of each sorted index."""
    is_boundary = np.ones(len(missing) + 1, bool)
    is_boundary[1:-1] = missing[1:] - missing[:-1] > 1
    runs = is_boundary[:-1].cumsum() - 1
    return missing[is_boundary[:-1]][runs] - 1, missing[is_boundary[1:]][runs] + 1


def filled(
    values: Floats,
    season: int | None,
    longest: float = LONGEST_TRUSTED_GAP,
    edges: Integers | None = None,
) -> Floats:
    """With the gaps of up to `longest` rows filled, from nothing later than the row after each.

    The first column is bridged, so that a forecast from any known value can use it. Other inputs
    may be missing at such an origin, and so keep their last value. If `values` holds several
    series, `edges` has the first row of each and then the row count.
    """
    is_missing = np.isnan(values)
    if not is_missing.any():
        return values
    edges = np.array([0, len(values)]) if edges is None else edges
    cells = np.flatnonzero(is_missing.T)
    columns, rows = np.divmod(cells, len(values))
    left, right = (bound - (cells - rows) for bound in _find_bounds(cells))
    series = np.searchsorted(edges, rows, "right") - 1
    starts = edges[series]
    has_previous = left >= starts
    result = values.copy()
    is_carried = has_previous & (columns > 0) & (rows - left <= longest)
    result[rows[is_carried], columns[is_carried]] = values[left[is_carried], columns[is_carried]]

    is_enclosed = has_previous & (right < edges[series + 1])
    is_bridged = is_enclosed & (columns == 0) & (right - left - 1 <= longest)
    if is_bridged.any():
        y = values[:, 0]
        rows, left, right, starts = (part[is_bridged] for part in (rows, left, right, starts))
        seasons = np.full(len(rows), season) if season else _seasons_before(y, starts, right)
        result[rows, 0] = _bridged(y, rows, left, right, starts, seasons)
    return result


def fill_series(
    series: RaggedArray, season: int | None, longest: float = LONGEST_TRUSTED_GAP
) -> RaggedArray:
    """Apply `filled` to each series. The result may share its rows with `series`."""
    packed = series if series.is_packed() else series.pack()
    edges = np.append(packed.starts, len(packed.rows))
    return RaggedArray(filled(packed.rows, season, longest, edges), packed.starts, packed.counts)


def last_long_gap(y: Floats, within: int) -> tuple[int, int] | None:
    """Its start and stop, if a gap that is too long to trust reaches the last `within` rows."""
    known = np.r_[-1, np.flatnonzero(~np.isnan(y))]
    long = np.flatnonzero(
        (np.diff(known) - 1 > LONGEST_TRUSTED_GAP) & (known[1:] > len(y) - within)
    )
    return (int(known[long[-1]]) + 1, int(known[long[-1] + 1])) if len(long) else None
