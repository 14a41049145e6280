"""The one way that arrays are stored: safetensors, with a checksum."""

import contextlib
import hashlib
import importlib.metadata
from collections.abc import Iterator, Mapping
from pathlib import Path

import numpy as np
import safetensors.numpy

_CHECKSUM = "sha256"


def _checksum(arrays: Mapping[str, np.ndarray]) -> np.ndarray:
    total = hashlib.sha256()
    for name, array in sorted(arrays.items()):
        total.update(f"{name}:{array.dtype}:{array.shape}".encode())
        total.update(array.tobytes())
    return np.frombuffer(total.digest(), np.uint8)


def pack(arrays: Mapping[str, np.ndarray]) -> bytes:
    # safetensors scrambles an array that is not C-ordered, and does not notice an altered byte.
    ordered = {name: np.asarray(array, order="C") for name, array in arrays.items()}
    return safetensors.numpy.save({**ordered, _CHECKSUM: _checksum(ordered)})


def unpack(data: bytes, source: object) -> dict[str, np.ndarray]:
    damaged = ValueError(f"{source} is damaged or cut short. Restore a copy, or make it again.")
    try:
        arrays = safetensors.numpy.load(data)
    except (safetensors.SafetensorError, KeyError) as error:
        raise damaged from error
    if not np.array_equal(arrays.pop(_CHECKSUM, ()), _checksum(arrays)):
        raise damaged
    return arrays


def digest(*arrays: object) -> str:
    """Names the contents of arrays."""
    return _checksum({str(i): np.asarray(array) for i, array in enumerate(arrays)}).tobytes().hex()


def versions(*packages: str) -> dict[str, str]:
    """What to record beside a stored result."""
    return {name: importlib.metadata.version(name) for name in ("whiteout_jax", *packages)}


@contextlib.contextmanager
def writing_to(folder: Path) -> Iterator[None]:
    """Makes the folder, and says what to do if it or a file in it cannot be written."""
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
        partial = path.with_name(f".{path.name}.partial")
        partial.write_bytes(data)
        partial.replace(path)
