"""Divides a list of fits between processes or independent jobs, and gathers their results."""

from collections.abc import Sequence

import jax
import numpy as np
from jax.experimental import multihost_utils

from whiteout_jax.data import storage
from whiteout_jax.data.storage import Arrays
from whiteout_jax.tuning.fits import Entry, Fit, Outcome, Record

Share = tuple[int, int]  # This job's index, and the number of jobs.
_PIECE_BYTES = 2**26  # A message is sent in pieces, so that no device must hold all of it.


def require_share(share: Share, directory: object) -> None:
    """Refuses a `share` that could leave fits out, or whose results nobody could read."""
    is_pair = isinstance(share, tuple | list) and len(share) == 2
    if not is_pair or not all(isinstance(number, int | np.integer) for number in share):
        raise TypeError(f"share must be two whole numbers, (index, count), not {share!r}.")
    index, count = share
    if not 0 <= index < count:
        raise ValueError(f"share=(i, n) needs 0 <= i < n, not {share}. Count the jobs from 0.")
    if directory is None:
        raise ValueError("share needs a `directory`, which the jobs fill together.")
    if jax.process_count() > 1:
        raise ValueError(
            "share is for independent jobs, and these processes are joined by "
            "`jax.distributed.initialize`. Leave out one of the two."
        )


def owners(fits: Sequence[Fit], count: int, *, follow_earlier: bool) -> list[int]:
    """Which of `count` processes or jobs runs each fit.

    It follows from the list alone, so they agree without a word, and no fit can be missed. With
    `follow_earlier`, a fit that carries on stays where its state is.
    """
    chosen = (np.arange(len(fits)) * count // max(len(fits), 1)).tolist()
    if follow_earlier:
        for position, fit in enumerate(fits):
            if fit.earlier:
                chosen[position] = fit.earlier.process
    return chosen


def exchange(outcomes: Sequence[Outcome], stops: Sequence[int]) -> None:
    """Waits for every process, and adds to each outcome what the one that ran it measured."""
    message = _message(outcomes, stops)
    _wait_for_all()
    for sender, received in enumerate(_gather(message)):
        if sender == jax.process_index():
            continue
        for number, epoch in enumerate(received["epochs"].tolist()):
            record = Record(epoch, storage.under(f"{number}/", received))
            for position, row in received[f"places {number}"].tolist():
                outcomes[position].entries += (Entry(record, row),)


def _message(outcomes: Sequence[Outcome], stops: Sequence[int]) -> bytes:
    """The records of this process's fits, and which position in the list each row belongs to."""
    process = jax.process_index()
    places: dict[Record, list[tuple[int, int]]] = {}
    for position, outcome in enumerate(outcomes):
        if outcome.process != process:
            continue
        for entry in filter(None, map(outcome.measured, stops)):
            places.setdefault(entry.record, []).append((position, entry.row))
    arrays = {"epochs": np.array([record.epoch for record in places], int)}
    for number, (record, pairs) in enumerate(places.items()):
        arrays[f"places {number}"] = np.array(pairs)
        for name, array in record.outputs.items():
            arrays[f"{number}/{name}"] = array
    return storage.pack(arrays)


def _wait_for_all() -> None:
    """A barrier with no time limit. A collective gives up on a late process, on a CPU in 30 s.

    The coordinator holds each process until every other has arrived or has lost its heartbeat.
    """
    died = RuntimeError(
        "Another process of this sweep has died. Run the same call again, with any number of "
        "processes: with a `directory`, it trains only what is missing."
    )
    try:
        with multihost_utils.live_devices(jax.devices()) as alive:
            is_anyone_missing = len(alive) < jax.device_count()
    except multihost_utils.ProcessFailureError as error:
        raise died from error
    if is_anyone_missing:
        raise died


def _gather(message: bytes) -> list[Arrays]:
    """Every process's message, unpacked."""
    # As bytes, since JAX would cut a 64-bit integer to 32 bits.
    own_size = np.array([len(message)], np.int64).view(np.uint8)
    sizes = np.array(multihost_utils.process_allgather(own_size)).view(np.int64).ravel()
    padded = np.frombuffer(message.ljust(sizes.max(), b"\0"), np.uint8)
    pieces = []
    for first in range(0, len(padded), _PIECE_BYTES):
        pieces.append(multihost_utils.process_allgather(padded[first : first + _PIECE_BYTES]))
    return [
        storage.unpack(row[:size].tobytes(), "A message from another process")
        for size, row in zip(sizes, np.concatenate(pieces, axis=1), strict=True)
    ]
