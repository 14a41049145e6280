"""Reads the sweep folders of format 1, which held SQLite files. They are never written to."""

import contextlib
import json
import shutil
import sqlite3
import tempfile
from collections.abc import Iterator
from pathlib import Path

from whiteout_jax.data import storage
from whiteout_jax.data.storage import Arrays
from whiteout_jax.tuning.scores import Layout, Scores


def files(directory: Path) -> list[Path]:
    """The folder's files of format 1, if it has any."""
    return sorted(directory.glob("sweep-*.sqlite"))


@contextlib.contextmanager
def _reading(path: Path) -> Iterator[sqlite3.Connection]:
    """Opens a file without locking it or writing to it, which a shared file system may refuse."""
    journal = path.with_name(f"{path.name}-journal")
    with contextlib.ExitStack() as stack:
        if journal.exists():  # Its writer was killed. SQLite undoes the last write, on a copy.
            scratch = stack.enter_context(tempfile.TemporaryDirectory())
            shutil.copyfile(journal, Path(scratch, journal.name))
            address = shutil.copyfile(path, Path(scratch, path.name)).as_uri()
        else:
            address = f"{path.absolute().as_uri()}?immutable=1&mode=ro"
        yield stack.enter_context(contextlib.closing(sqlite3.connect(address, uri=True)))


def _select(directory: Path, query: str, *values: int) -> list[sqlite3.Row]:
    rows = []
    try:
        for path in files(directory):
            with _reading(path) as part:
                part.row_factory = sqlite3.Row
                # A file is empty if its writer was killed before its first transaction.
                if part.execute("SELECT count(*) FROM sqlite_master").fetchone()[0]:
                    rows += part.execute(query, values).fetchall()
    except sqlite3.DatabaseError as error:
        raise ValueError(f"Cannot read the sweep in {directory}: {error}.") from error
    return rows


def scores(directory: Path) -> tuple[Scores, dict[str, str]]:
    """The results, and the versions that made them."""
    manifests = _select(directory, "SELECT json FROM manifest")
    if not manifests:
        raise FileNotFoundError(f"{directory} holds no sweep.")
    manifest = json.loads(manifests[0][0])
    found = Scores(Layout(**manifest["layout"]))
    for stage, data in _select(directory, "SELECT stage, arrays FROM results"):
        arrays = storage.unpack(data, directory)
        found.record(found.layout.stops[stage], arrays["fits"], storage.under("outputs/", arrays))
    return found, manifest["versions"]


def state(directory: Path, setting: int, replica: int, epoch: int) -> Arrays | None:
    """A fit's stored state, or None if it was not kept."""
    query = "SELECT piece, arrays FROM states WHERE setting = ? AND replica = ? AND epoch = ?"
    pieces = {
        row["piece"]: row["arrays"] for row in _select(directory, query, setting, replica, epoch)
    }
    if not pieces:
        return None
    return storage.unpack(b"".join(pieces[number] for number in sorted(pieces)), directory)
