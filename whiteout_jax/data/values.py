"""Reads one cell as a label, an answer, a number or a date."""

import datetime
import decimal
import numbers
import re
import unicodedata
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import pandas as pd

# A target with one of these is unknown. In a column of labels, each is a label of its own.
MISSING = frozenset(["", "na", "n/a", "#n/a", "<na>", "nan", "nat", "null", "?"])
GAPS = MISSING | {"-", "--", "–", "—", ".", "none"}  # Among numbers, dates or answers.
TICKS = frozenset("x✓✔☑√")
YES = frozenset(["true", "t", "yes", "y", "1"])
NO = frozenset(["false", "f", "no", "n", "0"])

CURRENCY = r"(?:[A-Z]{0,2}[$€£¥₹₩₽₺]|USD|EUR|GBP|CHF|JPY|CNY|INR)"
_WORD = r"[^\W\d_]{1,12}[23]?"
_AMOUNT = re.compile(
    rf"(?P<sign>[+-]?)(?:(?P<before>{CURRENCY}) ?(?P<inner_sign>-?))?"
    r"(?P<digits>\d(?:[\d.,' ]*[\d.,])?|[.,]\d+)(?P<exponent>[eE][+-]?\d+)?"
    rf" ?(?P<after>[%‰]|°[CF]?|{CURRENCY}|/?{_WORD}(?:/{_WORD})*)?"
)
# For each decimal mark: digits that are plain, or grouped as in 1,234,567.8 or 12,34,567.8.
_DIGITS = {
    ".": re.compile(r"(\d*|[1-9]\d{0,2}([,' ]\d{2,3})*[,' ]\d{3})(\.\d*)?"),
    ",": re.compile(r"(\d*|[1-9]\d{0,2}([.' ]\d{2,3})*[.' ]\d{3})(,\d*)?"),
}
_CLOCK = re.compile(r"(\d{1,3}):([0-5]\d)(?::([0-5]\d(?:\.\d+)?))?")
_LONGEST = 400  # Characters in a number or a date.

_TIME = r"(?:(?:T|,? )\d{1,2}:\d\d.{0,20})?"
_MONTH = r"(?:jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec)[a-z]{0,6}\.?"
# Dates that can be read in only one way: 2024-02-01, 2024-02, 1 Feb 2024 and Feb 1, 2024.
_PLAIN_DATE = re.compile(
    rf"(?:[12]\d{{3}}([-/.])\d\d?\1\d\d?|[12]\d{{3}}-\d\d|\d\d?[- ]{_MONTH}[- ](?:\d\d){{1,2}}"
    rf"|(?:[a-z]{{3,9}}, )?{_MONTH}[- ](?:\d\d?,? )?\d{{4}}){_TIME}",
    re.IGNORECASE,
)
# Dates like 01/02/2024. With points and a short year, each part needs two digits, since 1.2.10 is
# a version.
_YEAR_LAST = re.compile(
    rf"(?!\d\.\d+\.\d\d$|\d+\.\d\.\d\d$)(\d\d?)([-/.])(\d\d?)\2(\d{{4}}|\d\d)({_TIME})"
)


class Amount(NamedTuple):
    value: float
    unit: str = ""


def other_mark(mark: str) -> str:
    """The comma for the point, and the point for the comma."""
    return "," if mark == "." else "."


def as_text(cell: object) -> str:
    """A cell as a label. A whole number reads the same from a workbook and from text."""
    if isinstance(cell, float | np.floating) and float(cell).is_integer():
        return str(int(cell))
    return " ".join(unicodedata.normalize("NFC", str(cell)).split())


def spelling(text: str) -> str:
    """What is left of a name without its letter case, character forms and a closing full stop."""
    return unicodedata.normalize("NFKC", as_text(text)).casefold().removesuffix(".")


def as_amount(cell: object, mark: str) -> Amount | None:
    """A number and its unit, or None. `mark` is the decimal mark. A percentage is a fraction.

    >>> as_amount("($1,200.50)", "."), as_amount("7,5 %", ",")
    (Amount(value=-1200.5, unit='$'), Amount(value=0.075, unit='%'))
    """
    if isinstance(cell, numbers.Real | decimal.Decimal | np.bool_):
        return Amount(float(cell))
    if isinstance(cell, datetime.timedelta):
        return Amount(cell.total_seconds() / 3600, "h:mm")
    text = as_text(cell).replace("−", "-").replace("’", "'")
    if len(text) > _LONGEST:
        return None
    if text.casefold().lstrip("+-") in ("inf", "infinity"):
        return Amount(float(text))
    clock = _CLOCK.fullmatch(text)
    if clock:
        hours, minutes, seconds = map(float, clock.groups("0"))
        return Amount(hours + minutes / 60 + seconds / 3600, "h:mm")
    if text.startswith("(") and text.endswith(")"):  # As accountants write a loss.
        text = f"-{text[1:-1]}"
    elif re.fullmatch(r"[\d.,]*[.,]\d+-", text):  # As their software does.
        text = f"-{text[:-1]}"
    found = _AMOUNT.fullmatch(text)
    if not found or not _DIGITS[mark].fullmatch(found["digits"]):
        return None
    digits = re.sub(rf"[^\d{mark}]", "", found["digits"]).replace(",", ".")
    unit = (found["before"] or "") + (found["after"] or "")
    sign = found["sign"] or found["inner_sign"] or ""
    value = float(sign + digits + (found["exponent"] or ""))
    if unit == "%":
        value = float(decimal.Decimal(repr(value)) / 100)  # In binary, 0.7 / 100 is not 0.007.
    if len(unit) > 3:  # "1 day" and "2 days" have one unit.
        unit = unit.removesuffix("s")
    return Amount(value, unit)


def is_number(cell: object) -> bool:
    """Whether the cell is a bare number, with either decimal mark."""
    for mark in ".,":
        amount = as_amount(cell, mark)
        if amount and not amount.unit and np.isfinite(amount.value):
            return True
    return False


def as_days(words: Sequence[str], *, day_first: bool) -> np.ndarray:
    """Dates as days since 1970, and NaN for what is no date."""
    dates = [_year_first(word, day_first) for word in words]
    if not any(dates):
        return np.full(len(words), np.nan)
    moments = pd.to_datetime(pd.Index(dates, object), format="mixed", errors="coerce", utc=True)
    return (moments.tz_localize(None).to_numpy() - np.datetime64(0, "s")) / np.timedelta64(1, "D")


def has_year_last(word: str, separators: str = "-/.") -> bool:
    """Whether the word is a date like 01/02/2024, whose day may come first or second."""
    found = _YEAR_LAST.fullmatch(word)
    return bool(found and found[2] in separators)


def _year_first(word: str, day_first: bool) -> str | None:
    """The word as a date that pandas cannot misread, or None if it is no date."""
    found = _YEAR_LAST.fullmatch(word)
    if not found:
        return word if _PLAIN_DATE.fullmatch(word) else None
    month, _, day, year, time = found.groups()
    if day_first:
        day, month = month, day
    if len(year) == 2:
        year = ("19" if int(year) >= 50 else "20") + year
    return f"{year}-{month:0>2}-{day:0>2}{time}" if int(month) <= 12 else None
