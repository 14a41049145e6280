"""A sweep's folder: finished results and the states of unfinished fits, in SQLite.

Each write is one transaction, so a kill or a full disk leaves the folder as it was before it.
Each process writes its own file and reads those of the others.
"""

import contextlib
import json
import sqlite3
import threading
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import filelock
import numpy as np

from whiteout_jax.data import storage

FORMAT = 1
_PIECE_BYTES = 2**28  # SQLite refuses a value of more than a gigabyte.
_SCHEMA = (
    "CREATE TABLE IF NOT EXISTS manifest (json TEXT)",
    "CREATE TABLE IF NOT EXISTS results (stage INTEGER, arrays BLOB)",
    "CREATE TABLE IF NOT EXISTS states (setting INTEGER, replica INTEGER, piece INTEGER,"
    " epoch INTEGER, arrays BLOB, PRIMARY KEY (setting, replica, piece))",
)

Arrays = dict[str, np.ndarray]
Fit = tuple[int, int]


class Store:
    """Opens a folder for reading, or with None an empty store in memory."""

    def __init__(self, directory: str | Path | None) -> None:
        self.directory = None if directory is None else Path(directory)
        self._lock = threading.RLock()
        self._parts: dict[str, sqlite3.Connection] = {}
        self._own: sqlite3.Connection | None = None
        self.find_parts()

    def find_parts(self) -> None:
        """Opens the files that other processes have made since."""
        for path in sorted(self.directory.glob("sweep-*.sqlite")) if self.directory else ():
            self._connect(str(path))

    def _connect(self, path: str) -> sqlite3.Connection:
        if path not in self._parts:
            with self._guarded():
                self._parts[path] = sqlite3.connect(path, timeout=120, check_same_thread=False)
        return self._parts[path]

    @contextlib.contextmanager
    def _guarded(self) -> Iterator[None]:
        try:
            with self._lock:
                yield
        except sqlite3.OperationalError as error:
            raise OSError(
                f"Cannot use {self.directory}: {error}. What was stored is safe: make room or "
                "mend the permissions, and repeat the call."
            ) from error
        except sqlite3.DatabaseError as error:
            raise ValueError(f"The sweep in {self.directory} is damaged: {error}.") from error

    def _select(self, query: str, *values: Any) -> Iterator[Any]:
        with self._guarded():
            for part in self._parts.values():
                # A file is empty if its writer was killed before its first transaction.
                if part.execute("SELECT count(*) FROM sqlite_master").fetchone()[0]:
                    yield from part.execute(query, values)

    def manifests(self) -> list[dict[str, Any]]:
        found = [json.loads(text) for (text,) in self._select("SELECT json FROM manifest")]
        if newer := [manifest["format"] for manifest in found if manifest["format"] > FORMAT]:
            raise ValueError(
                f"{self.directory} has sweep format {newer[0]}, and this release reads up to "
                f"{FORMAT}. Upgrade whiteout_jax."
            )
        return found

    @contextlib.contextmanager
    def writing(self, manifest: dict[str, Any], process: int) -> Iterator[None]:
        """Takes the folder for one writer, refusing one that holds another sweep."""
        with contextlib.ExitStack() as stack:
            path = ":memory:"
            if self.directory:
                path = str(self.directory / f"sweep-{process}.sqlite")
                with storage.writing_to(self.directory):
                    try:
                        stack.enter_context(filelock.FileLock(f"{path}.lock", blocking=False))
                    except filelock.Timeout:
                        raise RuntimeError(
                            f"Another run is writing to {self.directory}. Wait for it, or stop it."
                        ) from None
            self._own = self._connect(path)
            for stored in self.manifests():
                self._require_same(stored, manifest)
            with self._guarded(), self._own as own:
                own.execute("PRAGMA auto_vacuum = FULL")
                own.execute("BEGIN")
                for statement in _SCHEMA:
                    own.execute(statement)
                if not own.execute("SELECT count(*) FROM manifest").fetchone()[0]:
                    text = json.dumps({"format": FORMAT, **manifest})
                    own.execute("INSERT INTO manifest VALUES (?)", (text,))
            yield

    def _require_same(self, stored: dict[str, Any], wanted: dict[str, Any]) -> None:
        old, new = stored["identity"], wanted["identity"]
        if not (changed := [name for name in {**new, **old} if old.get(name) != new.get(name)]):
            return
        upgraded = stored["versions"] != wanted["versions"] and changed == [list(new)[-1]]
        raise ValueError(
            f"{self.directory} holds a sweep with other {changed[0]}. Nothing was changed: choose "
            "another directory, or delete this one. `open_sweep` reads what it holds."
            + (f" It was started with {stored['versions']}, which can finish it." * upgraded)
        )

    def add_results(self, stage: int, fits: np.ndarray, outputs: Arrays) -> None:
        if self.directory and self._own:
            named = {f"outputs/{name}": array for name, array in outputs.items()}
            data = storage.pack({"fits": fits, **named})
            with self._guarded(), self._own as own:
                own.execute("INSERT INTO results VALUES (?, ?)", (stage, data))

    def results(self) -> Iterator[tuple[int, np.ndarray, Arrays]]:
        for stage, data in self._select("SELECT stage, arrays FROM results"):
            arrays = storage.unpack(data, self.directory)
            fits = arrays.pop("fits")
            yield stage, fits, {name.removeprefix("outputs/"): a for name, a in arrays.items()}

    def replace_states(self, epoch: int, states: Iterable[tuple[Fit, Arrays | None]]) -> None:
        """Stores each fit's state after `epoch` epochs, or with None forgets it."""
        assert self._own
        with self._guarded(), self._own as own:
            for fit, arrays in states:
                own.execute("DELETE FROM states WHERE setting = ? AND replica = ?", fit)
                data = b"" if arrays is None else storage.pack(arrays)
                for piece, first in enumerate(range(0, len(data), _PIECE_BYTES)):
                    row = (*fit, piece, epoch, data[first : first + _PIECE_BYTES])
                    own.execute("INSERT INTO states VALUES (?, ?, ?, ?, ?)", row)

    def state_epochs(self) -> list[tuple[int, int, int]]:
        return list(self._select("SELECT setting, replica, epoch FROM states WHERE piece = 0"))

    def state(self, fit: Fit, epoch: int) -> Arrays | None:
        query = "SELECT piece, arrays FROM states WHERE setting = ? AND replica = ? AND epoch = ?"
        pieces = dict(self._select(query, *fit, epoch))
        if not pieces:
            return None
        return storage.unpack(b"".join(pieces[i] for i in sorted(pieces)), self.directory)

    def __del__(self) -> None:
        for part in self._parts.values():
            part.close()
