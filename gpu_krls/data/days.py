"""Days, weeks, months and quarters, in the spellings that people write."""

import re
from collections.abc import Sequence
from datetime import date

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike

ISO = "%Y %m %d"
WEEK_NUMBERS = "%G%V"
_TWO_YEARS = "%Y %y"  # as in 2000/01, for a year that starts in the first

# In English, German, French, Spanish, Italian, Dutch and Portuguese.
_MONTH_WORDS = {
    "jan": "january januar jän jänner janv janvier ene enero gen gennaio januari janeiro",
    "feb": "february februar fév févr février febrero febbraio februari fev fevereiro",
    "mar": "march mär märz mrz mars marzo mrt maart março",
    "apr": "april avr avril abr abril aprile",
    "may": "mai mayo mag maggio mei maio",
    "jun": "june juni juin junio giu giugno junho",
    "jul": "july juli juil juillet julio lug luglio julho",
    "aug": "august août ago agosto augustus",
    "sep": "sept september septembre septiembre set settembre setembro",
    "oct": "october okt oktober octobre octubre ott ottobre out outubro",
    "nov": "november novembre noviembre novembro",
    "dec": "december dez dezember déc décembre dic diciembre dicembre dezembro",
}
MONTHS = list(_MONTH_WORDS)
_MONTH_OF = {word: key for key, words in _MONTH_WORDS.items() for word in (key, *words.split())}
_FILLERS = ("st", "nd", "rd", "th", "er", "de", "of", "m", "年", "月", "日")

# Every separator has become a space by the time these are tried.
USUAL_FORMATS = (
    ISO,
    *(f"{order} {year}" for order in ("%d %m", "%m %d", "%d %b", "%b %d") for year in ("%Y", "%y")),
    *("%y %m %d", "%Y %b %d", "%Y %m", "%m %Y", "%b %Y", "%b %y", "%Y %b", "%Y%m%d", "%Y%m"),
)
_RARE = ("%G %V", "%V %G", WEEK_NUMBERS, "%Y %j", "%Y%j", "%y %b %d", "%y %b", "%y%m%d")
_WIDTHS = {"%Y%m%d": 8, "%Y%m": 6, WEEK_NUMBERS: 6, "%Y%j": 7, "%y%m%d": 6}
_YEARS_AHEAD = 20


def mondays(years: ArrayLike, weeks: ArrayLike) -> np.ndarray:
    """Of ISO weeks. A week 0 or 53 that the year lacks is the one that it shares with the next."""
    fourth = (np.asarray(years, np.int64) - 1970).astype("M8[Y]").astype("M8[D]") + 3
    first = np.busday_offset(fourth, 0, "backward", "Mon")
    return first + 7 * (np.asarray(weeks, np.int64) - 1)


def full_years(years: np.ndarray) -> np.ndarray:
    """Years of two digits, as the shortest span that does not end far in the future."""
    distinct = np.unique(years % 100)
    last = distinct[np.diff(distinct, append=distinct[0] + 100).argmax()]
    limit = date.today().year + _YEARS_AHEAD
    return limit - (limit - last) % 100 - (last - years) % 100


def spaced(cell: str) -> str:
    """Its numbers and month, with spaces between. Quarters and weeks become their first days."""
    tokens = re.findall(r"\d+|[^\W\d_]+", cell.casefold())
    text = " ".join(_MONTH_OF.get(token, token) for token in tokens if token not in _FILLERS)
    text = re.sub(r"\b(kw|cw|wk|week|woche)\b", "w", text)
    if found := re.fullmatch(r"([qhw]) (\d\d?) (\d\d|\d{4})", text):
        text = f"{found[3]} {found[1]} {found[2]}"
    if found := re.fullmatch(r"(\d{4}) w ([0-4]?\d|5[0-3])(?: ([1-7]))?", text):
        return str(mondays(found[1], found[2]) + int(found[3] or 1) - 1).replace("-", " ")
    if found := re.fullmatch(r"(\d\d|\d{4}) (q [1-4]|h [12])", text):
        month = (int(found[2][-1]) - 1) * (3 if found[2][0] == "q" else 6)
        return f"{MONTHS[month]} {found[1]}"
    has_weekday = len(words := text.split()) > 3 and words[0].isalpha()
    return " ".join(words[has_weekday:])


def spaced_format(date_format: str) -> str:
    """The part of a format that is for the day, as `spaced` would leave such a day."""
    day = re.split("%[HI]", date_format)[0].replace("%B", "%b")
    return " ".join(re.findall(r"(?:%[^aA])+", day))


def parse_days(
    cells: Sequence[str], day_format: str, first_year: int | None = None
) -> pd.DatetimeIndex:
    """Of spaced cells. NaT for those that do not fit.

    Years of two digits lie in the hundred from `first_year`, or else as `full_years` puts them.
    """
    width = _WIDTHS.get(day_format)
    texts = pd.Series([cell if width in (None, len(cell)) else "" for cell in cells], dtype=object)
    if day_format == _TWO_YEARS:
        parts = texts.str.extract(r"^(\d{4}) (?:\d\d)?(\d\d)$")
        is_next = (parts[0].astype(float) + 1) % 100 == parts[1].astype(float)
        return parse_days(parts[0].where(is_next, "").tolist(), "%Y")
    if re.fullmatch("%[VUW] %[GY]", day_format):
        return parse_days([" ".join(cell.zfill(7).split()[::-1]) for cell in cells], "%G %V")
    if re.fullmatch("%[GY] ?%[VUW]", day_format):
        parts = texts.str.extract(r"^(\d{4}) ?([0-4]\d|5[0-3])$").astype(float)
        days = mondays(parts[0].fillna(2000), parts[1].fillna(1)).astype("M8[us]")
        return pd.DatetimeIndex(days).where(parts[0].notna().to_numpy())
    try:
        days = pd.DatetimeIndex(pd.to_datetime(texts, format=day_format, errors="coerce"))
    except (ValueError, re.error) as error:
        raise ValueError(f"{day_format!r} is not a format of dates: {error}") from error
    if "%y" in day_format and (is_valid := days.notna()).any():
        valid = days[is_valid]
        years = valid.year.to_numpy()
        years = full_years(years) if first_year is None else first_year + (years - first_year) % 100
        parts = {"year": years, "month": valid.month, "day": valid.day}
        values = days.as_unit("us").to_numpy(copy=True)
        values[is_valid] = pd.to_datetime(parts, errors="coerce")
        days = pd.DatetimeIndex(values)
    return days.as_unit("us")


def readings(cells: Sequence[str]) -> dict[str, pd.DatetimeIndex]:
    """By each format that fits some of the spaced cells. Rare ones count if no other fits."""
    sample = cells[:: max(1, len(cells) // 60)]
    if len(cells) > 1 and not (years := parse_days(cells, _TWO_YEARS)).hasnans:
        return {_TWO_YEARS: years}
    shares = {one: parse_days(sample, one).notna().mean() for one in USUAL_FORMATS}
    if max(shares.values()) < 0.9:
        rare = next((one for one in _RARE if parse_days(sample, one).notna().mean() >= 0.9), None)
        shares |= {rare: 1} if rare else {}
    return {one: parse_days(cells, one) for one, share in shares.items() if share}


def disorder(days: pd.DatetimeIndex) -> tuple[bool, float]:
    """Whether a reading leaves the rows unsorted, and how unevenly it spaces them."""
    is_sorted = days.is_monotonic_increasing or days.is_monotonic_decreasing
    return not is_sorted, measure_unevenness(days)


def measure_unevenness(days: pd.DatetimeIndex) -> float:
    """Return about how many steps of the median length are skipped among the distinct days."""
    distances = np.diff(np.unique(days.asi8))
    if not len(distances):
        return 0
    return float(np.abs(np.round(distances / np.median(distances)) - 1).sum())
