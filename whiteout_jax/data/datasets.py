"""The paper's four real data sets, from a folder or downloaded.

Each loader takes the folder that holds the published files (or its parent). With no folder it
downloads them once into the user's cache and checks their SHA-256. `mirror` replaces the address
of the folder that they are downloaded from.
"""

import gzip
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

Folder = str | Path | None
_UCI = "https://archive.ics.uci.edu/ml/machine-learning-databases"
_MNIST = {
    "train-images-idx3-ubyte": "440fcabf73cc546fa21475e81ea370265605f56be210a4024d2ca8f203523609",
    "train-labels-idx1-ubyte": "3552534a0a558bbed6aed32b30c495cca23d567ec52cac8be1a0730e8010255c",
    "t10k-images-idx3-ubyte": "8d422c7b0a1c1c79245a5bcf07fe86e33eeafee792b84584aec276f5a2dbc4e6",
    "t10k-labels-idx1-ubyte": "f7ae60f92e00ec6debd23a6088c31dbd2371eca3ffa0defaefb259924204aec6",
}
_CIFAR10 = "c4a38c50a1bc5f3a1c5537f2155ab9d68f9f25eb1ed8d9ddda3db29a59bca1dd"
_LIBRAS = "97ebdaa6a9b28ab4a2cdd84b14f19a95a7456a46137c362b65a0669eca3c3c4d"
_LSVT_WORKBOOK = "48bd2259bae3c2163fc684893923b3b14684c26d3d4ac955296aff72295ee755"
_CIFAR_RECORD = 1 + 3 * 32 * 32


class Dataset(NamedTuple):
    """Inputs and labels from 0, with the subjects and the published test set if there are any."""

    x: np.ndarray
    y: np.ndarray
    groups: np.ndarray | None = None
    x_test: np.ndarray | None = None
    y_test: np.ndarray | None = None


def _download(name: str, base: str, files: dict[str, Any], unpack: str | None = None) -> Path:
    import pooch

    cache = Path(pooch.os_cache("whiteout_jax")) / name
    for file, sha256 in files.items():
        processor = getattr(pooch, unpack)(extract_dir=".") if unpack else None
        pooch.retrieve(f"{base.rstrip('/')}/{file}", sha256, file, cache, processor)
    return cache


def _find(folder: str | Path, *patterns: str) -> list[Path]:
    for depth in ("", "*/", "*/*/"):
        for pattern in patterns:
            if found := sorted(Path(folder).glob(depth + pattern)):
                return found
    raise FileNotFoundError(f"{folder} holds no {patterns[0]}.")


def _read_idx(path: Path) -> np.ndarray:
    try:
        raw = gzip.decompress(path.read_bytes()) if path.suffix == ".gz" else path.read_bytes()
        shape = np.frombuffer(raw, ">u4", raw[3], 4)
        return np.frombuffer(raw, np.uint8, offset=4 + 4 * raw[3]).reshape(shape)
    except (EOFError, IndexError, ValueError, gzip.BadGzipFile) as error:
        raise ValueError(f"{path} is damaged or not an idx file: {error}") from error


def load_mnist(folder: Folder = None, *, mirror: str | None = None) -> Dataset:
    """MNIST (LeCun, Cortes and Burges): images of 28 x 28 x 1 in [0, 1]."""
    base = mirror or "https://storage.googleapis.com/cvdf-datasets/mnist"
    folder = folder or _download("mnist", base, {f"{n}.gz": sha for n, sha in _MNIST.items()})
    x, y, x_test, y_test = (_read_idx(_find(folder, f"{name}.gz", name)[0]) for name in _MNIST)
    x, x_test = (images[..., None] / np.float32(255) for images in (x, x_test))
    return Dataset(x, y.astype(np.int32), None, x_test, y_test.astype(np.int32))


def _read_cifar(paths: list[Path]) -> tuple[np.ndarray, np.ndarray]:
    for path in paths:
        if not (size := path.stat().st_size) or size % _CIFAR_RECORD:
            raise ValueError(f"{path} is cut short, or not in CIFAR-10's binary format.")
    records = np.concatenate([np.fromfile(p, np.uint8) for p in paths]).reshape(-1, _CIFAR_RECORD)
    images = records[:, 1:].reshape(-1, 3, 32, 32).transpose(0, 2, 3, 1)
    return np.ascontiguousarray(images) / np.float32(255), records[:, 0].astype(np.int32)


def load_cifar10(folder: Folder = None, *, mirror: str | None = None) -> Dataset:
    """CIFAR-10 (Krizhevsky), binary version: 32 x 32 x 3 in [0, 1], from the batches present."""
    base, files = mirror or "https://www.cs.toronto.edu/~kriz", {"cifar-10-binary.tar.gz": _CIFAR10}
    folder = folder or _download("cifar10", base, files, "Untar")
    train, test = (
        _read_cifar(_find(folder, name)) for name in ("data_batch_?.bin", "test_batch.bin")
    )
    return Dataset(*train, None, *test)


def load_libras(folder: Folder = None, *, mirror: str | None = None) -> Dataset:
    """LIBRAS Movement (Dias, Peres and Bíscaro): 360 x 90, 15 classes. 30 rows are duplicates."""
    name = "movement_libras.data"
    folder = folder or _download("libras", mirror or f"{_UCI}/libras", {name: _LIBRAS})
    rows = np.loadtxt(_find(folder, name)[0], delimiter=",")
    return Dataset(rows[:, :-1], rows[:, -1].astype(np.int32) - 1)


def load_lsvt(folder: Folder = None, *, mirror: str | None = None) -> Dataset:
    """LSVT Voice Rehabilitation (Tsanas): 126 x 310, from 14 subjects. Label 0 is "acceptable"."""
    import pandas as pd
    import pooch

    name = "LSVT_voice_rehabilitation"
    source = folder or _download("lsvt", mirror or f"{_UCI}/00282", {f"{name}.zip": None}, "Unzip")
    path = _find(source, f"{name}.xlsx")[0]
    # The archive has no published checksum, so the workbook in it is checked.
    if not folder and pooch.file_hash(str(path)) != _LSVT_WORKBOOK:
        raise ValueError(f"The SHA256 of {path} is not the known one. Delete {source}, and retry.")
    x, y, people = (s.to_numpy() for s in pd.read_excel(path, None, engine="calamine").values())
    return Dataset(x.astype(float), y[:, 0].astype(np.int32) - 1, people[:, 0].astype(int))
