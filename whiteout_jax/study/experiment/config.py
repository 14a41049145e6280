"""Reads an experiment's TOML file, and applies a scale and the user's changes to it."""

import functools
import re
import tomllib
from collections.abc import Mapping
from pathlib import Path
from typing import TypeAlias

import pydantic

from whiteout_jax.study.experiment.schema import FORMAT, Experiment, Setting, require_known

# A TOML table, before it is checked.
Table: TypeAlias = Mapping[str, object]

_MOST_BYTES = 2**18
_MOST_KEY_PARTS = 20
_MOST_SETTINGS_TIMES_SCALES = 2000
_TOP_LEVEL_KEYS = [*Experiment.model_fields, *Setting.model_fields]

# One part of a dotted key: a bare word, or text in either kind of quotes.
_KEY_PART = r"""[ \t]*+(?:[\w-]++|"[^"\n]*+"|'[^'\n]*+')[ \t]*+"""
_OVERLONG_KEY = re.compile(rf"(?:\.{_KEY_PART}){{{_MOST_KEY_PARTS}}}")


def load_config(source: str | Path | Table, scale: str, changes: Table) -> Experiment:
    """Applies a config, then its scale, then `changes`.

    Args:
        source: A TOML file, or its contents.
        scale: The name of one of its `[scales]`.
        changes: Keys that override all others.

    Raises:
        ValueError: If there is a mistake at any of its scales. The message names the key.
    """
    name = "The config" if isinstance(source, Mapping) else source
    try:
        contents = source if isinstance(source, Mapping) else _read(Path(source))
        return _at_scale(contents, scale, changes)
    except RecursionError:
        raise ValueError(f"{name}: its tables or lists are nested too deeply.") from None
    except ValueError as error:
        raise ValueError(f"{name}: {error}") from None


def merged(base: Table, changes: Table) -> dict[str, object]:
    """`base` with `changes` applied. Tables merge key by key, and other values are replaced."""
    result = dict(base)
    for key, new in changes.items():
        old = result.get(key)
        if isinstance(old, Mapping) and isinstance(new, Mapping):
            result[key] = merged(old, new)
        else:
            result[key] = new
    return result


def _read(path: Path) -> Table:
    if path.stat().st_size > _MOST_BYTES:
        raise ValueError(f"a config may have at most {_MOST_BYTES // 1024} KiB.")
    text = path.read_text("utf-8-sig")
    # The parser's memory grows with the square of a dotted key's length.
    if _OVERLONG_KEY.search(text):
        raise RecursionError
    return tomllib.loads(text)


def _at_scale(contents: Table, scale: str, changes: Table) -> Experiment:
    version = contents.get("format")
    if isinstance(version, int) and version > FORMAT:
        raise ValueError(f"this release reads up to format {FORMAT}. Upgrade whiteout_jax.")
    require_known(contents, [*_TOP_LEVEL_KEYS, "scales"], "key")
    scales: dict[str, Table] = {"standard": {}, **_named_tables(contents, "scales")}
    require_known([scale], scales, "scale")
    common = {key: value for key, value in contents.items() if key != "scales"}

    setting_names: set[str] = set()
    for layer in (common, *scales.values()):
        setting_names.update(_named_tables(layer, "settings"))
    if len(setting_names) * len(scales) > _MOST_SETTINGS_TIMES_SCALES:
        raise ValueError(
            f"its settings times its scales may be at most {_MOST_SETTINGS_TIMES_SCALES:,}."
        )

    # Every scale is checked, so that a mistake in a long one shows in a quick run.
    experiments = {name: _resolve(common, keys, changes) for name, keys in scales.items()}
    return experiments[scale]


def _named_tables(layer: Table, key: str) -> dict[str, Table]:
    """The tables `[key.NAME]` of a layer, by name."""
    tables = layer.get(key, {})
    if not isinstance(tables, Mapping) or not all(isinstance(t, Mapping) for t in tables.values()):
        raise ValueError(f"{key} must hold a table for each name, as in [{key}.NAME].")
    return dict(tables)


def _resolve(*layers: Table) -> Experiment:
    """Spells out each setting. Later layers win, and within a layer a setting's own keys do."""
    whole = functools.reduce(merged, layers)
    require_known(whole, _TOP_LEVEL_KEYS, "key")
    has_settings = "settings" in whole
    names = list(_named_tables(whole, "settings")) if has_settings else ["all"]

    settings: dict[str, Table] = {name: {} for name in names}
    for layer in layers:
        common = {key: value for key, value in layer.items() if key in Setting.model_fields}
        own = _named_tables(layer, "settings")
        for name in names:
            with_common = merged(settings[name], common)
            settings[name] = merged(with_common, own.get(name, {}))

    top_level = {key: value for key, value in whole.items() if key in Experiment.model_fields}
    try:
        return Experiment.model_validate({**top_level, "settings": settings})
    except pydantic.ValidationError as error:
        raise ValueError(_first_mistake(error, has_settings)) from None


def _first_mistake(error: pydantic.ValidationError, has_settings: bool) -> str:
    """Pydantic's first complaint, under the key as the user wrote it."""
    first = error.errors()[0]
    message = first["msg"].removeprefix("Value error, ")
    place = [str(part) for part in first["loc"]]
    if len(place) > 1 and place[0] == "settings":
        if has_settings:
            message += f" (in the setting {place[1]!r})"
        place = place[2:]
    # For a key that takes several types, pydantic adds a part such as "literal['sigma2']".
    key = ".".join(part for part in place if "[" not in part)
    return f"{key}: {message}" if key else message
