"""Turns options into Python's arguments, and back."""

import argparse
import dataclasses
import os
import shlex
import subprocess
from collections.abc import Iterable, Sequence
from typing import Any


def given(args: argparse.Namespace, names: Iterable[str] | type) -> dict[str, Any]:
    """The options that were given, among some names or a dataclass's fields."""
    if isinstance(names, type):
        names = [field.name for field in dataclasses.fields(names)]
    options = {name: getattr(args, name, None) for name in names}
    return {name: value for name, value in options.items() if value is not None}


def as_words(argument: str, value: str | int | list[str]) -> list[str]:
    """The words of the command line that give an argument this value."""
    name = argument.replace("_", "-")
    if isinstance(value, bool):
        return [f"--{name}" if value else f"--no-{name}"]
    words = []
    items = value if isinstance(value, list) else [str(value)]
    for item in items:
        if item.startswith("-"):  # On its own, it would be read as another option.
            words.append(f"--{name}={item}")
        else:
            words += [f"--{name}", item]
    return words


def quoted(words: Sequence[str]) -> str:
    """The words as they must be typed in this system's shell."""
    return subprocess.list2cmdline(words) if os.name == "nt" else shlex.join(words)
