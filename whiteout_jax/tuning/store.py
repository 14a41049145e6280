"""A folder of finished fits and checkpoints, keyed by each fit's identity.

Each writer appends to a tar file of its own, and reads those of the others, so nothing is locked.
A member of the file is one checksummed safetensors file. A kill or a full disk can cut short only
the last member, and a reader passes over that. Checkpoints, which a later one makes worthless,
are files of their own, written once and then only read or deleted.
"""

import collections
import contextlib
import dataclasses
import errno
import functools
import io
import os
import tarfile
import threading
import time
import uuid
import warnings
from collections.abc import Callable, Collection, Sequence
from pathlib import Path

import numpy as np

from whiteout_jax.data import storage
from whiteout_jax.data.storage import Arrays
from whiteout_jax.tuning.fits import Entry, Record

FORMAT = 2
ID_BYTES = 16


@dataclasses.dataclass(frozen=True)
class _Location:
    """Where packed arrays lie. Calling it reads them."""

    path: Path
    offset: int = 0
    size: int = -1
    prefix: str = ""

    def __call__(self) -> Arrays:
        return storage.under(self.prefix, _read(self))

    def __reduce__(self) -> tuple[Callable[..., object], tuple[object, ...]]:
        # A pickled result carries its models along, as the folder may not last.
        return functools.partial, (dict, self())


@functools.lru_cache(2)  # The fits of a chunk are usually read one after the other.
def _read(location: _Location) -> Arrays:
    with location.path.open("rb") as file:
        file.seek(location.offset)
        return storage.unpack(file.read(location.size), location.path)


def pack_ids(ids: Sequence[bytes]) -> np.ndarray:
    return np.frombuffer(b"".join(ids), np.uint8).reshape(-1, ID_BYTES)


def unpack_ids(array: np.ndarray) -> list[bytes]:
    return [row.tobytes() for row in array]


class Store:
    """Reads a folder, and adds to it.

    Attributes:
        entries: What is known of each fit, by its identity.
        notes: By kind, oldest first: what was stored beside the fits, such as their labels.
    """

    def __init__(self, directory: str | Path) -> None:
        storage.require_local(directory)
        self.directory = Path(directory).absolute()
        self.entries: dict[bytes, list[Entry]] = collections.defaultdict(list)
        self.notes: dict[str, list[Arrays]] = collections.defaultdict(list)
        self._checkpoints: dict[Path, tuple[int, list[bytes]]] = {}
        self._members_read: dict[Path, int] = collections.defaultdict(int)
        self._lock = threading.Lock()
        # The time comes first, so that the files sort by age.
        self._path = self.directory / f"sweep-{time.time_ns()}-{uuid.uuid4().hex[:8]}.tar"
        self._written = 0
        self.refresh()

    def refresh(self) -> None:
        """Reads what other writers have added."""
        for path in sorted(set(self.directory.glob("sweep-*.tar")) - {self._path}):
            self._read_new_members(path)
        for path in set(self.directory.glob("checkpoint-*.safetensors")) - set(self._checkpoints):
            try:
                self._load("checkpoint", _Location(path)(), _Location(path, prefix="state/"))
            except OSError as error:
                if not was_deleted(error):  # If it was, its writer has just replaced it.
                    raise
            except storage.Damaged:
                _warn_of_damage(path)

    def _read_new_members(self, path: Path) -> None:
        members = _members(path)
        for number in range(self._members_read[path], len(members)):
            kind, location = members[number]
            if kind == "state":  # It belongs to the next member, and is read on demand.
                continue
            try:
                arrays = location()
            except storage.Damaged:
                # A network file system can show a file's new length before its new contents.
                is_last = number == len(members) - 1
                if kind == "fits":
                    _warn_of_damage(path)
                if is_last:
                    return
                if kind != "fits":
                    raise
            else:
                kind_before, before = members[number - 1]
                has_state = number > 0 and kind_before == "state"
                self._load(kind, arrays, before if has_state else None)
            self._members_read[path] = number + 1

    def _load(self, kind: str, arrays: Arrays, state: _Location | None) -> None:
        if kind == "format" and arrays["format"] > FORMAT:
            raise ValueError(
                f"{self.directory} has sweep format {arrays['format']}, and this release reads up "
                f"to {FORMAT}. Upgrade whiteout_jax."
            )
        if kind not in ("fits", "checkpoint"):
            self.notes[kind].append(arrays)
            return
        ids, epoch = unpack_ids(arrays["ids"]), int(arrays["epoch"])
        if kind == "checkpoint":
            assert state
            self._checkpoints[state.path] = (epoch, ids)
        outputs = storage.under("outputs/", arrays)
        self._index(ids, Record(epoch, outputs, state, bool(arrays["resumable"])))

    def _index(self, ids: Sequence[bytes], record: Record) -> None:
        for row, fit in enumerate(ids):
            self.entries[fit].append(Entry(record, row))

    def add_note(self, kind: str, arrays: Arrays) -> None:
        """Stores arrays that are no fit's results."""
        with self._lock:
            self._append(kind, arrays)
            self.notes[kind].append(arrays)

    def add(self, ids: Sequence[bytes], record: Record) -> Record:
        """Stores a record, and returns one that reads its state from the folder."""
        outputs = {f"outputs/{name}": array for name, array in record.outputs.items()}
        with self._lock:
            state = self._append("state", record.load_state()) if record.load_state else None
            self._append("fits", {**_header(ids, record.epoch, record.resumable), **outputs})
            stored = dataclasses.replace(record, load_state=state)
            self._index(ids, stored)
        return stored

    def _append(self, kind: str, arrays: Arrays) -> _Location:
        with storage.writing_to(self.directory), self._path.open("ab") as file:
            if file.tell() != self._written:
                raise OSError("an earlier write was cut short")
            if not self._written:
                _add_member(file, "format", {"format": np.array(FORMAT)})
            offset, size = _add_member(file, kind, arrays)
            file.flush()
            os.fsync(file.fileno())
            self._written = file.tell()
        return _Location(self._path, offset, size)

    def checkpoint(
        self, ids: Sequence[bytes], epoch: int, state: Arrays, replaces: Path | None
    ) -> tuple[Path, Record]:
        """Stores the states of running fits. Returns the new file, and a record that reads it."""
        path = self.directory / f"checkpoint-{uuid.uuid4().hex}.safetensors"
        named = {f"state/{name}": array for name, array in state.items()}
        storage.write(path, storage.pack({**named, **_header(ids, epoch, True)}))
        with self._lock:
            self._checkpoints[path] = (epoch, list(ids))
        if replaces:
            self.drop_checkpoint(replaces)
        return path, Record(epoch, {}, _Location(path, prefix="state/"), resumable=True)

    def drop_checkpoint(self, path: Path) -> None:
        # Another writer may have deleted it first, or it may be another user's.
        with contextlib.suppress(FileNotFoundError, PermissionError):
            path.unlink()
        with self._lock:
            del self._checkpoints[path]

    def drop_passed_checkpoints(self, finished: Collection[bytes], epoch: int) -> None:
        """Deletes the checkpoints whose fits have all reached `epoch` since."""
        for path, (reached, ids) in list(self._checkpoints.items()):
            if reached <= epoch and all(fit in finished for fit in ids):
                self.drop_checkpoint(path)


def was_deleted(error: OSError) -> bool:
    """Whether a read failed because the file is gone. NFS has an error of its own for that."""
    return error.errno in (errno.ENOENT, errno.ESTALE)


def _warn_of_damage(path: Path) -> None:
    message = f"Part of {path} is damaged, so its fits count as not done."
    warnings.warn(message, RuntimeWarning, stacklevel=1)


def _header(ids: Sequence[bytes], epoch: int, resumable: bool) -> Arrays:
    return {"ids": pack_ids(ids), "epoch": np.array(epoch), "resumable": np.array(resumable)}


def _add_member(file: io.BufferedWriter, kind: str, arrays: Arrays) -> tuple[int, int]:
    """Returns the offset and size of its data. The archive is left open-ended, to take more."""
    data = storage.pack(arrays)
    member = tarfile.TarInfo(f"{file.tell():012}.{kind}.safetensors")
    member.size = len(data)
    file.write(member.tobuf())
    offset = file.tell()
    file.write(data)
    file.write(bytes(-len(data) % tarfile.BLOCKSIZE))
    return offset, len(data)


def _members(path: Path) -> list[tuple[str, _Location]]:
    """The kind and location of each whole member."""
    members = []
    # A read error means that the writer was stopped within a member, or is still at it.
    with path.open("rb") as file, contextlib.suppress(tarfile.ReadError):
        length = os.fstat(file.fileno()).st_size  # NFS updates the length when a file is opened.
        for member in tarfile.TarFile(fileobj=file):
            if member.offset_data + member.size <= length:
                kind = member.name.split(".")[1]
                members.append((kind, _Location(path, member.offset_data, member.size)))
    return members
