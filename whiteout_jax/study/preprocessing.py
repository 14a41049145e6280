"""How a table's numbers become a model's inputs. Every statistic comes from training rows."""

from typing import NamedTuple

import numpy as np

from whiteout_jax.data.scaling import Scaler

ENCODINGS = ("standard", "ramps")
RAMPS = 8
_SPREADS_KEPT = 3.0
_BLOCK_CELLS = 2**18  # Larger blocks leave the cache, and the allocator does not give them back.


class Encoding(NamedTuple):
    """Turns each of some columns into pieces, `(clip(x, low, high) - centre) * gain`.

    A missing value gives zeros, which is each piece's mean. All but `columns` are columns x pieces.
    """

    columns: np.ndarray
    low: np.ndarray
    high: np.ndarray
    centre: np.ndarray
    gain: np.ndarray

    @classmethod
    def from_scaler(cls, scaler: Scaler, limit: np.ndarray | float = np.inf) -> "Encoding":
        """One piece for each column, clipped at `limit` standard deviations."""
        centre, gain = scaler.centre[:, None], scaler.gain[:, None]
        reach = np.reshape(limit, (-1, 1)) / np.where(gain > 0, gain, 1)
        return cls(np.arange(len(centre)), centre - reach, centre + reach, centre, gain)

    @classmethod
    def fit(
        cls, kind: str, x: np.ndarray, rows: np.ndarray, weight: np.ndarray, for_quantity: bool
    ) -> "Encoding":
        """Fits one kind of encoding on some rows of `x`, a few columns at a time.

        Args:
            kind: One of `ENCODINGS`; "unclipped", which only standardises; or "raw".
            x: The table.
            rows: Its training rows.
            weight: Their weights.
            for_quantity: Whether the target is a quantity, which may follow a column into its tail.
        """
        parts = []
        for block in blocks(x.shape[1], RAMPS * len(rows)):
            values = np.asarray(x[rows, block], float)
            if kind == "ramps":
                parts.append(_ramps(values, weight))
            elif kind == "raw":
                parts.append(cls.from_scaler(Scaler(0 * values[0], np.ones(values.shape[1]))))
            else:
                parts.append(_standard(values, weight, kind == "standard", for_quantity))
        _, *fields = (np.concatenate(arrays) for arrays in zip(*parts, strict=True))
        return cls(np.arange(x.shape[1]), *fields)

    @property
    def pieces(self) -> int:
        return self.low.shape[1]

    def take(self, columns: np.ndarray) -> "Encoding":
        return Encoding(*(array[columns] for array in self))

    def __call__(self, x: np.ndarray) -> np.ndarray:
        """Rows x (columns x pieces), in float64."""
        values = x[:, self.columns]
        pieces = np.maximum(values[..., None], self.low, dtype=float)
        np.minimum(pieces, self.high, out=pieces)
        pieces -= self.centre
        pieces *= self.gain
        pieces[np.isnan(values)] = 0
        return pieces.reshape(len(x), -1)

    def project(self, x: np.ndarray, matrix: np.ndarray) -> np.ndarray:
        """`self(x) @ matrix`, without ever holding all the pieces of a large table."""
        parts = [self(x[block]) @ matrix for block in blocks(len(x), self.low.size)]
        return np.concatenate(parts) if parts else np.zeros((0, matrix.shape[1]))

    def scaled(self, x: np.ndarray, rows: np.ndarray, scale: np.ndarray | float) -> np.ndarray:
        """`self(x[rows]) * scale`, in float32."""
        pieces = np.empty((len(rows), self.low.size), np.float32)
        for block in blocks(len(rows), max(x.shape[1], self.low.size)):
            pieces[block] = self(x[rows[block]]) * scale
        return pieces

    def by_column(self, values: np.ndarray, width: int) -> np.ndarray:
        """Sums a value of each piece into one for each of the table's `width` columns."""
        return np.bincount(self.columns, values.reshape(-1, self.pieces).sum(1), width)


def _standard(x: np.ndarray, weight: np.ndarray, clipped: bool, for_quantity: bool) -> Encoding:
    """Standardised, and clipped so that one wild value cannot swamp the others."""
    scaler = Scaler.fit(x, weight)
    limit = np.full(x.shape[1], _SPREADS_KEPT if clipped else np.inf)
    if for_quantity:
        limit = np.maximum(limit, 2 * np.abs(scaler(x)).max(0))
    return Encoding.from_scaler(scaler, limit)


def _ramps(x: np.ndarray, weight: np.ndarray) -> Encoding:
    """A ramp between each pair of neighbouring quantiles, so that a network can draw steps.

    The variances of a column's ramps add up to one.
    """
    knots = _quantiles(x, np.linspace(0, 1, RAMPS + 1))
    low, high = knots[:, :-1], knots[:, 1:]
    slope = _inverse(high - low)  # Tied knots leave a ramp that is always zero.
    unscaled = Encoding(np.arange(x.shape[1]), low, high, low, slope)
    pieces = unscaled(x)
    per_weight = _inverse(weight @ ~np.isnan(x))[:, None]
    mean = (weight @ pieces).reshape(low.shape) * per_weight
    square = (weight @ pieces**2).reshape(low.shape) * per_weight
    spread = np.sqrt(np.maximum(square - mean**2, 0).sum(1, keepdims=True))
    return unscaled._replace(centre=low + mean * (high - low), gain=slope * _inverse(spread))


class TargetScale(NamedTuple):
    """A quantity's mean and spread. For classes it changes nothing."""

    centre: float = 0.0
    spread: float = 1.0

    @classmethod
    def fit(cls, y: np.ndarray, weight: np.ndarray) -> "TargetScale":
        if y.dtype.kind != "f":
            return cls()
        centre, gain = Scaler.fit(y[:, None], weight)
        return cls(centre[0], _inverse(gain)[0])

    def standardize(self, y: np.ndarray) -> np.ndarray:
        return (y - self.centre) / (self.spread or 1) if y.dtype.kind == "f" else y

    def restore(self, outputs: np.ndarray) -> np.ndarray:
        return self.centre + self.spread * outputs.astype(float)

    def restore_layer(self, weight: np.ndarray, bias: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """A last layer that gives its outputs in the target's own units."""
        return self.spread * weight.astype(float), self.restore(bias)


def blocks(rows: int, width: int) -> list[slice]:
    """Cuts rows into blocks that take little memory."""
    size = max(_BLOCK_CELLS // max(width, 1), 1)
    return [slice(first, first + size) for first in range(0, rows, size)]


def _inverse(values: np.ndarray) -> np.ndarray:
    """One over each value, or zero for a zero."""
    return np.divide(1, values, out=np.zeros_like(values), where=values > 1e-300)


def _quantiles(x: np.ndarray, levels: np.ndarray) -> np.ndarray:
    """Columns x levels. `np.nanquantile` gives the same, but loops over the columns in Python."""
    ordered = np.sort(x.T)  # Missing values come last.
    present = (~np.isnan(ordered)).sum(1, keepdims=True)
    place = np.maximum(present - 1, 0) * levels
    below = np.take_along_axis(ordered, np.floor(place).astype(int), 1)
    above = np.take_along_axis(ordered, np.ceil(place).astype(int), 1)
    return np.nan_to_num(below + place % 1 * (above - below))
