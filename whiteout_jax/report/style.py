"""What the figures have in common."""

import math
from collections.abc import Iterable

from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.layout_engine import TightLayoutEngine

BLUE, GREY = "#1f5fa8", "#8a8f98"
_LONGEST_NAME = 42
_LEAST_DIGITS, _MOST_DIGITS = 3, 17


def canvas(ax: Axes | None, height: float = 3.2) -> tuple[Figure, Axes]:
    """The caller's axes and their figure, or new ones that touch no global state."""
    if ax is None:
        # Without a `rect`, the layout measures every label once and not twice.
        ax = Figure((7.5, height), layout=TightLayoutEngine(rect=None)).subplots()  # type: ignore[arg-type]
        ax.spines[["top", "right"]].set_visible(False)
    return ax.figure.figure, ax  # type: ignore[return-value]  # The root, if it is a subfigure.


def text(value: object, digits: int = _LEAST_DIGITS) -> str:
    """A short label."""
    words = f"{value:.{digits}g}" if isinstance(value, float) else str(value)
    if len(words) > _LONGEST_NAME:
        return words[: _LONGEST_NAME - 1] + "…"
    return words


def texts(values: Iterable[object]) -> list[str]:
    """Short labels, with enough digits to tell different numbers apart."""
    values = list(values)
    numbers = {value for value in values if isinstance(value, float) and math.isfinite(value)}
    digits = _LEAST_DIGITS
    while digits < _MOST_DIGITS and len({text(n, digits) for n in numbers}) < len(numbers):
        digits += 1
    return [text(value, digits) for value in values]
