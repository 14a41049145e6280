"""An experiment's rows: simulated, published, or from the user's table."""

import functools
import json
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np

from whiteout_jax.data import datasets
from whiteout_jax.data.faults import READING_OPTIONS, TableError, Value, respell
from whiteout_jax.data.limits import MOST_ROWS
from whiteout_jax.data.tables import Format, read_table
from whiteout_jax.data.teacher import make_teacher
from whiteout_jax.study.experiment.schema import COLUMN_KEYS, Data, Protocol
from whiteout_jax.study.problem import Problem

_LOADERS = {
    "lsvt": datasets.load_lsvt,
    "libras": datasets.load_libras,
    "mnist": datasets.load_mnist,
    "cifar10": datasets.load_cifar10,
}
# The numbers of training and test images in the complete data sets.
_PUBLISHED_SIZES = {"mnist": (60_000, 10_000), "cifar10": (50_000, 10_000)}


class Source(NamedTuple):
    """Rows and their classes.

    Attributes:
        x: The inputs, with a row for each example.
        y: Each row's class, from 0.
        groups: Each row's group, such as its subject, if the rows have groups.
        test_set_size: How many rows at the end are a test set that is never trained on.
        subset: Whether the files hold only part of a published data set.
        notes: What a reader of the results should know about these rows.
    """

    x: np.ndarray
    y: np.ndarray
    groups: np.ndarray | None = None
    test_set_size: int = 0
    subset: bool = False
    notes: Sequence[str] = ()


def reader(folder: Path | None, config_folder: Path) -> Callable[[Protocol], Source]:
    """A function that loads a protocol's data, and reads each published data set only once.

    Args:
        folder: Holds the data. Without it, published data sets are downloaded.
        config_folder: Where a table is looked for if there is no `folder`.
    """
    published = functools.cache(functools.partial(_published, folder))

    def read(protocol: Protocol) -> Source:
        if protocol.data.source == "teacher":
            return _simulated(protocol)
        if protocol.data.source == "table":
            return _table(folder or config_folder, protocol.data)
        return published(protocol.data.source, protocol.data.use_test_set)

    return read


def _published(folder: Path | None, name: str, use_test_set: bool) -> Source:
    data = _LOADERS[name](folder)
    if data.x_test is None or data.y_test is None:
        return Source(data.x, data.y, data.groups)
    train_size, test_size = len(data.y), len(data.y_test)
    subset = (train_size, test_size) != _PUBLISHED_SIZES[name]
    notes = []
    if subset:
        notes.append(
            f"The files hold a subset: {train_size:,} training and {test_size:,} test images."
        )
    if not use_test_set:
        notes.append("These are validation scores, on images from the training files.")
        return Source(data.x, data.y, subset=subset, notes=notes)
    x = np.concatenate([data.x, data.x_test])
    y = np.concatenate([data.y, data.y_test])
    return Source(x, y, test_set_size=test_size, subset=subset, notes=notes)


def _simulated(protocol: Protocol) -> Source:
    """A training set for each repetition, one after another, and then one test set for all."""
    data, splits, seed = protocol.data, protocol.splits, protocol.seed
    assert data.sizes and splits.train_rows and splits.test_rows  # The schema requires them.
    teacher = make_teacher(data.sizes, seed=seed, dead_inputs=data.dead_inputs)
    x_train, y_train = teacher.sample(protocol.repetitions * splits.train_rows, (seed, 1))
    x_test, y_test = teacher.sample(splits.test_rows, (seed, 2))
    x = np.concatenate([x_train, x_test])
    y = np.concatenate([y_train, y_test])
    return Source(x, y, test_set_size=splits.test_rows)


def _table(folder: Path, data: Data) -> Source:
    problem = _read_problem(folder, data)
    if not problem.classes:
        raise ValueError(
            f"Experiments classify, and {data.target!r} looks like a quantity. If it holds "
            "classes, list it in data.categorical."
        )
    has_gaps = np.isnan(problem.x).any(axis=0)
    if has_gaps.any() and not data.standardize:
        column = problem.features.sources[has_gaps.argmax()]
        name = list(problem.features.columns)[column]
        raise ValueError(f"Column {name!r} has missing values, which need data.standardize = true.")

    # A problem merges duplicate rows into one of more weight. Here `splits.duplicates` decides
    # what becomes of them, so they are written out again, and the note about them is dropped.
    rows = np.repeat(np.arange(len(problem.y)), problem.weight.astype(int))
    notes = [note for note in problem.notes[1:] if "duplicate rows" not in note]
    notes = [respell(note, "data.{}".format) for note in notes]

    some_rows_share_a_unit = len(np.unique(problem.units)) < len(problem.units)
    groups = problem.units[rows] if data.groups or some_rows_share_a_unit else None
    return Source(problem.x[rows], problem.y[rows], groups, notes=notes)


def _read_problem(folder: Path, data: Data) -> Problem:
    assert data.file and data.target  # The schema requires them.
    file_format = Format(**data.reading.model_dump())
    column_options = data.model_dump(include=set(COLUMN_KEYS))
    try:
        frame = read_table(folder / data.file, file_format, [data.target], most_rows=MOST_ROWS)
        return Problem.from_table(frame, data.target, **column_options)
    except TableError as error:
        raise ValueError(error.explain(_as_config_line)) from None


def _as_config_line(option: str, value: Value) -> str:
    """The line of TOML that gives one of the table reader's options this value."""
    table = "data.reading" if option in READING_OPTIONS else "data"
    return f"{table}.{option} = {json.dumps(value, ensure_ascii=False)}"
