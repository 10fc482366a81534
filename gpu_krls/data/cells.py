"""What the text of one cell, or a column's name, looks like."""

import functools
import re

SPREADSHEET_ERRORS = frozenset(
    {"#n/a", "#div/0!", "#value!", "#ref!", "#name?", "#num!", "#null!", "#spill!", "#calc!"}
)
MISSING_WORDS = SPREADSHEET_ERRORS | frozenset(
    {
        "",
        "na",
        "n/a",
        "nan",
        "null",
        "none",
        "<na>",
        "?",
        ".",
        "..",
        "-",
        "--",
        "---",
        "–",
        "—",
        ":",
    }
)

MONTH = (
    "jan(?:uary)?|feb(?:ruary)?|mar(?:ch)?|apr(?:il)?|may|june?|july?|aug(?:ust)?"
    "|sep(?:t(?:ember)?)?|oct(?:ober)?|nov(?:ember)?|dec(?:ember)?"
)
WEEKDAY = "(?:mon|tues?|wed(?:nes)?|thu(?:rs?)?|fri|sat(?:ur)?|sun)(?:day)?"
UNIT_SIGNS = "$€£¥₹%"
FLAGS = "*#"  # after a number, they point to a footnote

_NUMBER = re.compile(
    rf"[{UNIT_SIGNS}]? ?[-+−(]?[{UNIT_SIGNS}]?(\d[\d.,'\s]*|[.,]\d+)(e[-+]?\d+)?"
    rf"[{UNIT_SIGNS}{FLAGS}]?[-)]?|[-+]?inf",
    re.IGNORECASE,
)
_DATE = re.compile(
    rf"({WEEKDAY}[.,]? +)?(\d{{1,4}}(?P<mark>[-/.]) ?\d\d?(?P=mark) ?\d\d(\d\d)?\.?"
    r"|\d{4}(?P<same>[-/.])\d\d?(?P=same)\d|\d{4}[-/]\d{1,3}|\d\d?[-/]\d{4}|\d{8}(?=[T ]\d)"
    r"|\d{4}[-/ ]?[QMWH]\d\d?|[QWH]\d\d?[-/ ]\d{4}|Q\d[-/ ]'?\d\d|\d{4}年\d\d?月(\d\d?日)?"
    rf"|(\d\d?(st|nd|rd|th|\.)?[-/ ]?)?({MONTH})\.?[-/ ,]*(\d\d?(st|nd|rd|th)?[-/ ,]+)?"
    rf"'?\d\d(\d\d)?|\d{{4}}[-/ ]({MONTH}))([-/ T_,].*)?",
    re.IGNORECASE,
)
_CLOCK = re.compile(r"\d\d?[:.]\d\d([:.]\d\d(\.\d+)?)?( ?[ap]m)?|\d\d? ?[ap]m", re.IGNORECASE)

PART_NAMES = {
    "year": ("year", "yyyy", "yr", "yy", "jahr", "année", "annee", "año", "ano", "anno"),
    "quarter": ("quarter", "qtr", "quartal"),
    "month": ("month", "mm", "mo", "mon", "mnth", "monat", "mois", "mes"),
    "week": ("week", "wk", "ww", "kw", "woche", "weekofyear", "isoweek", "weeknumber"),
    "dayofyear": ("dayofyear", "doy", "yday", "julianday"),
    "day": ("day", "dd", "dy", "dayofmonth", "tag", "jour", "dia"),
    "hour": ("hour", "hr", "hh", "hourending", "stunde", "heure", "hora"),
    "minute": ("minute", "min", "mn"),
    "second": ("second", "sec", "ss"),
}
_PARTS = {name: part for part, names in PART_NAMES.items() for name in names}
TIME_NAMES = ("ds", "date", "datetime", "timestamp", "datum", "fecha", "time", "period")


def is_missing(cell: str) -> bool:
    return cell.lower() in MISSING_WORDS


def is_date(cell: str) -> bool:
    return _DATE.fullmatch(cell) is not None


def is_clock(cell: str) -> bool:
    return _CLOCK.fullmatch(cell) is not None


def is_number(cell: str) -> bool:
    is_plain = cell.replace(".", "", 1).isdecimal()
    return is_plain or (_NUMBER.fullmatch(cell) is not None and not is_date(cell))


def is_value(cell: str) -> bool:
    return _NUMBER.fullmatch(cell) is not None or is_date(cell)


@functools.lru_cache(1024)
def words(name: str) -> tuple[str, ...]:
    """Those of OrderDate, order_date and "Order date" are the same."""
    return tuple(re.findall(r"[^\W_]+", re.sub(r"(?<=[a-z])(?=[A-Z])", " ", name).casefold()))


def part_named(name: str) -> str | None:
    """The part of a date, such as "month", that a column of this name holds."""
    return _PARTS.get("".join(words(name)))


def names_a_time(name: str) -> bool:
    return part_named(name) is not None or not set(words(name)).isdisjoint(TIME_NAMES)


def names_an_id(name: str) -> bool:
    return words(name)[-1:] == ("id",)
