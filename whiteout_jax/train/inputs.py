"""Reads the data arguments of `fit`, whether they are arrays or streams."""

import dataclasses

from whiteout_jax.aliases import Data
from whiteout_jax.train import streams
from whiteout_jax.train.batches import Rows, make_rows


@dataclasses.dataclass(frozen=True)
class Source:
    """The training data or the validation data.

    Attributes:
        rows: All the rows, or the first batch of a stream.
        stream: The stream, if there is one. That first batch is still in it.
        weighted: Whether the user gave weights for the rows in memory.
    """

    rows: Rows
    stream: streams.Stream | None = None
    weighted: bool = False


def read_sources(
    x: Data, y: Data, sample_weight: Data, validation: Data, *, first_epoch: int, epochs: int
) -> tuple[Source, Source | None]:
    """The training data, and the validation data if there are any."""
    stream = streams.as_stream(x, y, epochs)
    held_out = _read_validation(validation)  # First, as the two streams may share a cursor.
    if stream is None:
        rows = make_rows(x, y, sample_weight)
        return Source(rows, weighted=sample_weight is not None), held_out
    if sample_weight is not None:
        raise ValueError("Put a stream's weights in its batches: (x, y, weight).")
    stream, first_batch = streams.peek(stream, first_epoch)
    return Source(first_batch, stream), held_out


def _read_validation(validation: Data) -> Source | None:
    if validation is None:
        return None
    stream = streams.validation_stream(validation)
    if stream is None:
        return Source(make_rows(*validation))
    # This stream is opened afresh for each epoch, so the first batch is not put back.
    return Source(streams.peek(stream)[1], stream)
