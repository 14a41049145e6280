"""What a round's network reads: the encoded columns, scaled by relevance, on their principal axes.

Noise of one variance on every input has that variance on any orthonormal axis, so the network can
be trained on a few axes in place of many columns. A table with fewer rows than there are axes
loses nothing: it is trained in the span of its rows.
"""

import dataclasses
import math

import numpy as np

from whiteout_jax.study.preprocessing import Encoding, blocks
from whiteout_jax.tuning.relevance import reweigh

MOST_PIECES = 8192
_NEGLIGIBLE = 1e-3  # Of the relevance of a typical column among those that share it.
_SAMPLE_CELLS, _LARGEST_GRAM = 2**22, 1024
_MOST_CELLS = 2**23  # Of a network's inputs.
_WIDTH_MULTIPLE = 32  # So that one program serves many tables.


def axes_for(rows: int, pieces: int, *, linear: bool, batched: bool) -> int:
    """How many axes a model reads. A linear one can afford all, and so sees a dense signal."""
    if linear:
        return _padded(min(rows, pieces, _LARGEST_GRAM))
    return _padded(min(rows, pieces, 256 if batched else 128, _MOST_CELLS // rows))


def _padded(count: int) -> int:
    return math.ceil(count / _WIDTH_MULTIPLE) * _WIDTH_MULTIPLE


@dataclasses.dataclass(frozen=True)
class Inputs:
    """A linear map from a table's encoded columns to a network's inputs, of mean square one.

    Attributes:
        encoding: Of the columns that are read.
        scale: Multiplies each piece.
        axes: Pieces x axes, or None if the network reads the pieces themselves.
        variance: Of the noise on each input, for a λ of one.
        relative: That noise's variance over a typical relevant column's.
        width: The number of inputs, with padding.
    """

    encoding: Encoding
    scale: np.ndarray
    axes: np.ndarray | None
    variance: float
    relative: float
    width: int

    @classmethod
    def fit(
        cls,
        x: np.ndarray,
        rows: np.ndarray,
        encoding: Encoding,
        relevance: np.ndarray,
        tie_break: np.ndarray,
        width: int | None,
    ) -> "Inputs":
        """Chooses the columns and finds their axes.

        Args:
            x: The table.
            rows: Its training rows, in a random order, so that the first may stand for all.
            encoding: Of all columns.
            relevance: Of each column.
            tie_break: Orders columns of equal relevance, if there are too many.
            width: The most axes, or None to read the pieces themselves.
        """
        scale, variance = reweigh(relevance, 1.0)
        order = np.lexsort((-tie_break, -relevance))
        typical = (relevance**2).sum() / relevance.sum()
        order = order[relevance[order] > _NEGLIGIBLE * typical]
        columns = np.sort(order[: MOST_PIECES // encoding.pieces])
        encoding = encoding.take(columns)
        scale = np.repeat(scale[columns], encoding.pieces)
        axes, count = None, len(scale)
        if width is None:
            width = _padded(min(len(relevance) * encoding.pieces, MOST_PIECES))
        else:
            sample_rows = _SAMPLE_CELLS // count
            if count > _LARGEST_GRAM:
                sample_rows = min(sample_rows, _LARGEST_GRAM)
            axes = _principal_axes(encoding.scaled(x, rows[:sample_rows], scale), width)
            count = axes.shape[1]
        gain = count / len(relevance)  # The scaled columns have a total variance of their number.
        return cls(encoding, scale * np.sqrt(gain), axes, variance * gain, 1 / variance, width)

    @property
    def count(self) -> int:
        """The number of inputs, without padding."""
        return len(self.scale) if self.axes is None else self.axes.shape[1]

    def __call__(self, x: np.ndarray, rows: np.ndarray) -> np.ndarray:
        """The network's inputs for some rows of a table: rows x width."""
        inputs = np.zeros((len(rows), self.width), np.float32)
        for block in blocks(len(rows), min(len(self.scale), _LARGEST_GRAM)):
            pieces = self.encoding.scaled(x, rows[block], self.scale)
            inputs[block, : self.count] = pieces if self.axes is None else pieces @ self.axes
        return inputs

    def on_pieces(self, weight: np.ndarray) -> np.ndarray:
        """From a first layer's weight to one that reads the encoding directly."""
        weight = weight[:, : self.count]
        if self.axes is not None:
            weight = weight @ self.axes.T
        return weight * self.scale.astype(np.float32)


def _principal_axes(pieces: np.ndarray, most: int) -> np.ndarray:
    """At least one and at most `most`, from the smaller of the two Gram matrices."""
    wide = pieces.shape[1] > len(pieces)
    values, vectors = np.linalg.eigh(pieces @ pieces.T if wide else pieces.T @ pieces)
    keep = np.flatnonzero(values > 1e-5 * values[-1])[-most:]
    if not len(keep):  # Every column is constant.
        return np.zeros((pieces.shape[1], 1), np.float32)
    if wide:
        return pieces.T @ (vectors[:, keep] / np.sqrt(values[keep]))
    return vectors[:, keep]
