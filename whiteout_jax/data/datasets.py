"""The paper's four real data sets, from a folder or downloaded."""

import gzip
from collections.abc import Mapping
from pathlib import Path
from typing import Literal, NamedTuple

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
    """A labelled data set.

    Attributes:
        x: The inputs, with one example in each row.
        y: Each row's class, from 0.
        groups: Each row's subject, where the data set has subjects.
        x_test: The inputs of the published test set, where there is one.
        y_test: Its classes.
    """

    x: np.ndarray
    y: np.ndarray
    groups: np.ndarray | None = None
    x_test: np.ndarray | None = None
    y_test: np.ndarray | None = None


def _download(
    name: str,
    base: str,
    files: Mapping[str, str | None],
    unpack: Literal["Untar", "Unzip"] | None = None,
) -> Path:
    """Fetches the files, each given with its SHA-256, into a cache. Returns its folder."""
    import pooch

    cache = Path(pooch.os_cache("whiteout_jax")) / name
    for file, sha256 in files.items():
        processor = getattr(pooch, unpack)(extract_dir=".") if unpack else None
        pooch.retrieve(f"{base.rstrip('/')}/{file}", sha256, file, cache, processor)
    return cache


def _find(folder: str | Path, *patterns: str) -> list[Path]:
    for depth in ("", "*/", "*/*/"):
        for pattern in patterns:
            found = sorted(Path(folder).glob(depth + pattern))
            if found:
                return found
    raise FileNotFoundError(f"{folder} holds no {patterns[0]}.")


def _read_idx(path: Path) -> np.ndarray:
    try:
        raw = path.read_bytes()
        if path.suffix == ".gz":
            raw = gzip.decompress(raw)
        ndim = raw[3]  # The header is four bytes, and then four for the length of each axis.
        shape = np.frombuffer(raw, ">u4", count=ndim, offset=4)
        return np.frombuffer(raw, np.uint8, offset=4 + 4 * ndim).reshape(shape)
    except (EOFError, IndexError, ValueError, gzip.BadGzipFile) as error:
        raise ValueError(f"{path} is damaged or not an idx file: {error}") from error


def load_mnist(folder: Folder = None, *, mirror: str | None = None) -> Dataset:
    """The MNIST handwritten digits (LeCun, Cortes and Burges).

    Args:
        folder: The folder that holds the published files, or one up to two levels above it. With
            none, they are downloaded once into the user's cache, and their SHA-256 is checked.
        mirror: The address of another folder to download them from.

    Returns:
        60,000 training and 10,000 test images of 28 x 28 x 1 in [0, 1], in 10 classes.

    Examples:
        >>> load_mnist("data").x_test.shape  # doctest: +SKIP
        (10000, 28, 28, 1)
    """
    base = mirror or "https://storage.googleapis.com/cvdf-datasets/mnist"
    folder = folder or _download("mnist", base, {f"{n}.gz": sha for n, sha in _MNIST.items()})
    x, y, x_test, y_test = (_read_idx(_find(folder, f"{name}.gz", name)[0]) for name in _MNIST)
    x, x_test = (images[..., None] / np.float32(255) for images in (x, x_test))
    return Dataset(x, y.astype(np.int32), None, x_test, y_test.astype(np.int32))


def _read_cifar(paths: list[Path]) -> tuple[np.ndarray, np.ndarray]:
    for path in paths:
        size = path.stat().st_size
        if size == 0 or size % _CIFAR_RECORD:
            raise ValueError(f"{path} is cut short, or not in CIFAR-10's binary format.")
    records = np.concatenate([np.fromfile(p, np.uint8) for p in paths]).reshape(-1, _CIFAR_RECORD)
    images = records[:, 1:].reshape(-1, 3, 32, 32).transpose(0, 2, 3, 1)
    return np.ascontiguousarray(images) / np.float32(255), records[:, 0].astype(np.int32)


def load_cifar10(folder: Folder = None, *, mirror: str | None = None) -> Dataset:
    """The CIFAR-10 photographs (Krizhevsky), from the binary version.

    Args:
        folder: The folder that holds the published files, or one up to two levels above it. With
            none, they are downloaded once into the user's cache, and their SHA-256 is checked.
        mirror: The address of another folder to download them from.

    Returns:
        Images of 32 x 32 x 3 in [0, 1], in 10 classes: 10,000 for each training batch that is
        present, and 10,000 test images.

    Examples:
        >>> load_cifar10("data").x_test.shape  # doctest: +SKIP
        (10000, 32, 32, 3)
    """
    base = mirror or "https://www.cs.toronto.edu/~kriz"
    folder = folder or _download("cifar10", base, {"cifar-10-binary.tar.gz": _CIFAR10}, "Untar")
    x, y = _read_cifar(_find(folder, "data_batch_?.bin"))
    x_test, y_test = _read_cifar(_find(folder, "test_batch.bin"))
    return Dataset(x, y, x_test=x_test, y_test=y_test)


def load_libras(folder: Folder = None, *, mirror: str | None = None) -> Dataset:
    """The LIBRAS hand movements (Dias, Peres and Bíscaro).

    Args:
        folder: The folder that holds the published files, or one up to two levels above it. With
            none, they are downloaded once into the user's cache, and their SHA-256 is checked.
        mirror: The address of another folder to download them from.

    Returns:
        360 rows x 90 columns, in 15 classes. Thirty of the rows are duplicates.

    Examples:
        >>> load_libras("data").x.shape  # doctest: +SKIP
        (360, 90)
    """
    name = "movement_libras.data"
    folder = folder or _download("libras", mirror or f"{_UCI}/libras", {name: _LIBRAS})
    rows = np.loadtxt(_find(folder, name)[0], delimiter=",")
    return Dataset(rows[:, :-1], rows[:, -1].astype(np.int32) - 1)


def load_lsvt(folder: Folder = None, *, mirror: str | None = None) -> Dataset:
    """The LSVT voice rehabilitation recordings (Tsanas).

    Args:
        folder: The folder that holds the published files, or one up to two levels above it. With
            none, they are downloaded once into the user's cache, and their SHA-256 is checked.
        mirror: The address of another folder to download them from.

    Returns:
        126 rows x 310 columns, with the 14 subjects in `groups`. The class 0 is "acceptable".

    Examples:
        >>> load_lsvt("data").x.shape  # doctest: +SKIP
        (126, 310)
    """
    import pandas as pd
    import pooch

    name = "LSVT_voice_rehabilitation"
    source = folder or _download("lsvt", mirror or f"{_UCI}/00282", {f"{name}.zip": None}, "Unzip")
    path = _find(source, f"{name}.xlsx")[0]
    # The archive has no published checksum, so the workbook in it is checked.
    if not folder and pooch.file_hash(str(path)) != _LSVT_WORKBOOK:
        raise ValueError(f"The SHA256 of {path} is not the known one. Delete {source}, and retry.")
    sheets = pd.read_excel(path, sheet_name=None, engine="calamine")
    x, y, people = (sheet.to_numpy() for sheet in sheets.values())
    return Dataset(x.astype(float), y[:, 0].astype(np.int32) - 1, people[:, 0].astype(int))
