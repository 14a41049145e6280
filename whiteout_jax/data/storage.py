"""The one way that arrays are stored: safetensors, with a checksum."""

import contextlib
import functools
import hashlib
import importlib.metadata
import json
import os
import re
import uuid
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np
import safetensors.numpy

from whiteout_jax import __version__

_CHECKSUM = "sha256"
# `Path` shortens "gs://bucket" to "gs:/bucket". A single letter before the colon is a drive.
_URL = re.compile(r"[a-z][a-z0-9+.-]+:([/\\]|$)", re.IGNORECASE)

Arrays = dict[str, np.ndarray]
_dtype_name = functools.cache(str)  # NumPy takes longer over a name than SHA-256 over a number.
_version = functools.cache(importlib.metadata.version)


class Damaged(ValueError):
    """Stored arrays do not match their checksum."""


def _bytes_of(array: np.ndarray) -> bytes | memoryview:
    """The same as `array.tobytes()`, without a copy of an ordinary array of numbers."""
    if array.flags.c_contiguous and array.dtype.kind in "biufc":
        return array.data
    return array.tobytes()


def _checksum(arrays: Mapping[str, np.ndarray]) -> np.ndarray:
    total = hashlib.sha256()
    for name, array in sorted(arrays.items()):
        total.update(f"{name}:{_dtype_name(array.dtype)}:{array.shape}".encode())
        total.update(_bytes_of(array))
    return np.frombuffer(total.digest(), np.uint8)


def pack(arrays: Mapping[str, np.ndarray]) -> bytes:
    """The contents of a safetensors file that holds the arrays and their checksum."""
    # safetensors scrambles an array that is not C-ordered, and does not notice an altered byte.
    ordered = {name: np.asarray(array, order="C") for name, array in arrays.items()}
    return safetensors.numpy.save({**ordered, _CHECKSUM: _checksum(ordered)})


def unpack(data: bytes, source: object) -> Arrays:
    """Undoes `pack`. `source` names the data in the error, if they are damaged."""
    damaged = Damaged(f"{source} is damaged or cut short. Restore a copy, or make it again.")
    try:
        arrays = safetensors.numpy.load(data)
    except (safetensors.SafetensorError, KeyError) as error:
        raise damaged from error
    if not np.array_equal(arrays.pop(_CHECKSUM, ()), _checksum(arrays)):
        raise damaged
    return arrays


def under(prefix: str, arrays: Mapping[str, np.ndarray]) -> Arrays:
    """The arrays whose names begin with `prefix`, by the rest of their names."""
    return {name.removeprefix(prefix): a for name, a in arrays.items() if name.startswith(prefix)}


def encode_json(value: object) -> np.ndarray:
    """JSON as an array of bytes, so that it can be packed beside arrays, under their checksum."""
    return np.frombuffer(json.dumps(value).encode(), np.uint8)


def decode_json(array: np.ndarray) -> dict[str, Any]:
    """Undoes `encode_json`, for a JSON object."""
    return json.loads(array.tobytes())


def digest(*arrays: object) -> str:
    """Names the contents of arrays."""
    return _checksum({str(i): np.asarray(array) for i, array in enumerate(arrays)}).tobytes().hex()


def versions(*packages: str) -> dict[str, str]:
    """What to record beside a stored result."""
    return {"whiteout_jax": __version__} | {name: _version(name) for name in packages}


def require_same(folder: Path, stored: Mapping[str, object], wanted: Mapping[str, object]) -> None:
    """The guard of every output folder: refuses one that holds the results of other inputs.

    Args:
        folder: The folder.
        stored: What its contents depend on, by the names that a refusal gives.
        wanted: The same for what is about to be written.
    """
    for name in {**wanted, **stored}:
        if stored.get(name) != wanted.get(name):
            raise ValueError(
                f"{folder} holds results for other {name}. Nothing was changed: choose another "
                "folder, or delete this one."
            )


def require_local(path: str | Path) -> None:
    """Refuses a URL such as "gs://bucket/run", which would become a local folder named "gs:"."""
    if _URL.match(str(path)):
        raise ValueError(f"{path} is not a local folder or file. Mount it, and give that path.")


@contextlib.contextmanager
def writing_to(folder: Path) -> Iterator[None]:
    """Makes the folder, and says what to do if it or a file in it cannot be written."""
    require_local(folder)
    try:
        folder.mkdir(parents=True, exist_ok=True)
        yield
    except OSError as error:
        raise OSError(
            f"Cannot write to {folder}: {error.strerror or error}. Choose another folder, or mend "
            "its permissions or make room."
        ) from error


def write(path: Path, data: bytes) -> None:
    """Replaces a file in one step, so that an interruption leaves the old one whole."""
    with writing_to(path.parent):
        partial = path.with_name(f".{uuid.uuid4().hex}.partial")
        try:
            with partial.open("wb") as file:
                file.write(data)
                file.flush()
                os.fsync(file.fileno())  # Or a crash of the machine could leave the new name empty.
            partial.replace(path)
        finally:
            partial.unlink(missing_ok=True)
