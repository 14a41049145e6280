"""CSV that a spreadsheet opens without running any of it."""

import re

import pandas as pd


def _escape_formula(cell: object) -> object:
    """Puts an apostrophe before text that a spreadsheet would run as a formula."""
    if not isinstance(cell, str):
        return cell
    starts_like_formula = re.match(r"[=+\-@\t\r].", cell, re.DOTALL)
    is_signed_number = starts_like_formula and re.fullmatch(r"[+-][\d.]+(e[+-]?\d+)?", cell)
    if starts_like_formula and not is_signed_number:
        return f"'{cell}"
    return cell


def to_csv(frame: pd.DataFrame) -> str:
    escaped = frame.map(_escape_formula).rename(columns=_escape_formula)
    return escaped.to_csv(index=False, lineterminator="\n")
