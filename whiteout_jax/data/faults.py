"""What is wrong with a table, and the options that settle it.

Python, the command and an experiment's config spell an option differently, so a fault holds its
remedies as values, and whoever shows it says how to spell them.
"""

import contextlib
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import NamedTuple

Value = str | int | list[str]
Spelling = Callable[[str, Value], str | None]  # None where the caller has no such option.

READING_OPTIONS = (
    "sheet",
    "header",
    "decimal",
    "skip_rows",
    "encoding",
    "missing",
    "transpose",
    "day_first",
)
_MOST_SHOWN = 20


class Remedy(NamedTuple):
    """Options that settle a fault, and a phrase that says when they are the right ones."""

    when: str
    options: Mapping[str, Value]


class Fault(NamedTuple):
    """A cause in whole sentences, and its remedies with the likeliest first."""

    cause: str
    remedies: Sequence[Remedy] = ()

    def without(self, *options: str) -> "Fault":
        """The same fault, where some options cannot help."""
        kept = [remedy for remedy in self.remedies if set(remedy.options).isdisjoint(options)]
        return Fault(self.cause, kept)


def remedy(when: str = "", **options: Value) -> Remedy:
    return Remedy(when, options)


def in_python(option: str, value: Value) -> str:
    argument = f"{option}={value!r}"
    return f"Format({argument})" if option in READING_OPTIONS else argument


def respell(note: str, spell: Callable[[str], str]) -> str:
    """A note names Python's arguments in backticks. This gives them another interface's names."""
    return re.sub(r"`(keep|task|categorical)`", lambda found: spell(found[1]), note)


class TableError(ValueError):
    """One or more faults of a table."""

    def __init__(self, *faults: Fault) -> None:
        super().__init__(*faults)
        self.faults = faults

    def __str__(self) -> str:
        return self.explain(in_python)

    def explain(self, spell: Spelling) -> str:
        """The whole message, with each option spelt by `spell`."""
        lines = [_explain(fault, spell) for fault in self.faults[:_MOST_SHOWN]]
        if len(self.faults) == 1:
            return lines[0]
        if len(self.faults) > _MOST_SHOWN:
            lines.append(f"And {len(self.faults) - _MOST_SHOWN:,} more.")
        return "\n- ".join([f"The table has {len(self.faults):,} problems.", *lines])


def _explain(fault: Fault, spell: Spelling) -> str:
    choices = []
    for when, options in fault.remedies:
        spelt = [spell(option, value) for option, value in options.items()]
        if all(spelt):
            choices.append(" ".join(filter(None, [*spelt, when])))
    if not choices:
        return fault.cause
    return f"{fault.cause} Pass {', or '.join(choices)}."


def refusal(cause: str, *remedies: Remedy) -> TableError:
    """The error for a single fault."""
    return TableError(Fault(cause, remedies))


@contextlib.contextmanager
def collecting(faults: list[Fault]) -> Iterator[None]:
    """Adds a `TableError`'s faults to the list and carries on, so that one stop names them all."""
    try:
        yield
    except TableError as error:
        faults.extend(error.faults)


def listed(words: Sequence[str], most: int = 5) -> str:
    """Quotes the first few words, each cut to a readable length."""
    shown = [word if len(word) <= 60 else f"{word[:57]}..." for word in words[:most]]
    text = ", ".join(map(repr, shown))
    if len(words) > most:
        text += f" and {len(words) - most:,} more"
    return text
