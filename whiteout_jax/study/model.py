"""A trained model for tables. It predicts with NumPy alone, and is stored in one checked file."""

import dataclasses
import itertools
import json
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from whiteout_jax.data import storage
from whiteout_jax.data.features import Features
from whiteout_jax.data.scaling import Scaler

FORMAT = 1
FILE = "model.safetensors"
_SPREADS_KEPT = 3.0
_IMPORTANCE_ROWS = 200

Layers = list[tuple[np.ndarray, np.ndarray]]  # Each layer's weight (units x inputs) and bias.


def _relu(u: Any) -> Any:
    return u * (u > 0)


def _tanh_abs(u: Any) -> Any:
    """Half of the units saturate, which suits wide tables, and half fold, which suits shapes."""
    xp = u.__array_namespace__()
    return xp.where(xp.arange(u.shape[-1]) % 2 == 0, xp.tanh(u), xp.abs(u))


ACTIVATIONS: dict[str, Callable[[Any], Any]] = {"relu": _relu, "tanh_abs": _tanh_abs}


def softmax(logits: np.ndarray) -> np.ndarray:
    odds = np.exp(logits - logits.max(-1, keepdims=True))
    return odds / odds.sum(-1, keepdims=True)


class Preparation(NamedTuple):
    """Every statistic that is fitted on a model's training rows, besides its weights."""

    centre: np.ndarray
    gain: np.ndarray
    limit: np.ndarray
    target: np.ndarray  # A quantity's mean and spread.

    @classmethod
    def fit(cls, x: np.ndarray, y: np.ndarray, weight: np.ndarray) -> "Preparation":
        scaler, limit, target = Scaler.fit(x, weight), np.full(x.shape[1], _SPREADS_KEPT), [0, 1]
        if y.dtype.kind == "f":  # A quantity may follow a feature into its tail.
            limit = np.maximum(limit, 2 * np.abs(scaler(x)).max(0))
            centre, gain = Scaler.fit(y[:, None], weight)
            target = [centre[0], 1 / gain[0] if gain[0] else 0]
        return cls(*scaler, limit, np.array(target, float))

    def inputs(self, x: np.ndarray) -> np.ndarray:
        return np.clip(Scaler(self.centre, self.gain)(x), -self.limit, self.limit)

    def targets(self, y: np.ndarray) -> np.ndarray:
        return (y - self.target[0]) / (self.target[1] or 1) if y.dtype.kind == "f" else y

    def answers(self, outputs: np.ndarray, classifies: bool) -> np.ndarray:
        """A network's outputs as probabilities, or as quantities."""
        return softmax(outputs) if classifies else self.target[0] + self.target[1] * outputs[..., 0]


@dataclasses.dataclass(frozen=True)
class TableModel:
    """The average of some networks, or a linear model, with its preprocessing and labels.

    Attributes:
        features: The columns that it reads, by name.
        classes: The labels, or None for regression.
        reading: How its training file was read, as defaults for the files that it is given.
    """

    features: Features
    classes: list[Any] | None
    preparation: Preparation
    members: list[Layers]
    activation: str = "relu"
    reading: dict[str, Any] = dataclasses.field(default_factory=dict)
    weights: list[float] | None = None

    @property
    def shares(self) -> list[float]:
        """Each member's part in the average."""
        return self.weights or [1 / len(self.members)] * len(self.members)

    @property
    def linear_share(self) -> float:
        return sum(
            s for s, layers in zip(self.shares, self.members, strict=True) if len(layers) == 1
        )

    def blended(self, other: "TableModel", share: float) -> "TableModel":
        """The average with a model of the same training rows, which gets `share` of it."""
        shares = [s * (1 - share) for s in self.shares] + [s * share for s in other.shares]
        members = list(itertools.compress(self.members + other.members, shares))
        return dataclasses.replace(self, members=members, weights=[s for s in shares if s])

    def answers(self, x: np.ndarray) -> np.ndarray:
        """Probabilities or quantities for encoded rows."""
        inputs, total = self.preparation.inputs(x), np.zeros(())
        for share, (*hidden, (weight, bias)) in zip(self.shares, self.members, strict=True):
            h = inputs
            for w, b in hidden:
                h = ACTIVATIONS[self.activation](h @ w.T + b)
            total = total + share * self.preparation.answers(
                h @ weight.T + bias, bool(self.classes)
            )
        return total

    def predict(self, frame: pd.DataFrame, *, probabilities: bool = False) -> pd.DataFrame:
        """A "prediction" for each row, and if asked a "probability_LABEL" for each class."""
        answers = self.answers(self.features.encode(frame.rename(columns=str)))
        if not self.classes:
            if probabilities:
                raise ValueError("This model predicts a quantity, so it has no probabilities.")
            return pd.DataFrame({"prediction": answers}, frame.index)
        columns = {"prediction": np.array(self.classes, object)[answers.argmax(1)]}
        if probabilities:
            columns |= {f"probability_{c}": p for c, p in zip(self.classes, answers.T, strict=True)}
        return pd.DataFrame(columns, frame.index)

    def importance(self, x: np.ndarray) -> pd.Series:
        """Each column's share of the outputs' root mean squared slope, in standardised units."""
        inputs = self.preparation.inputs(x[:: -(-len(x) // _IMPORTANCE_ROWS)])
        act, squares = ACTIVATIONS[self.activation], np.zeros(x.shape[1])
        for part in np.array_split(inputs, -(-len(inputs) // 16)):
            slopes = np.zeros(())
            for share, (*hidden, (weight, _)) in zip(self.shares, self.members, strict=True):
                chain = share * weight[None]
                for w, b in hidden:
                    u = part @ w.T + b
                    chain = (chain * ((act(u + 1e-4) - act(u - 1e-4)) / 2e-4)[:, None]) @ w
                slopes = slopes + chain
            if self.classes:  # Raising every logit alike changes nothing.
                slopes = slopes - slopes.mean(1, keepdims=True)
            squares += (slopes**2).sum(1).mean(0) * len(part)
        names = list(self.features.columns)
        varies = self.preparation.gain > 0
        size = np.sqrt(np.bincount(self.features.sources, squares * varies, len(names)))
        return pd.Series(size / (size.sum() or 1), names, name="importance")

    def save(self, directory: str | Path) -> None:
        description = {
            "format": FORMAT,
            "columns": self.features.columns,
            "classes": self.classes,
            "activation": self.activation,
            "reading": self.reading,
            "weights": self.weights,
            "depths": [len(layers) for layers in self.members],
        }
        arrays = self.preparation._asdict()
        arrays["description"] = np.frombuffer(json.dumps(description).encode(), np.uint8)
        for m, layers in enumerate(self.members):
            for k, (weight, bias) in enumerate(layers):
                arrays |= {f"{m}/{k}/weight": weight, f"{m}/{k}/bias": bias}
        storage.write(Path(directory) / FILE, storage.pack(arrays))


def load_model(directory: str | Path) -> TableModel:
    """The model that `tune` or `compare` saved in a folder."""
    path = Path(directory) / FILE
    if not path.is_file():
        raise FileNotFoundError(f"{directory} holds no {FILE}. Give the --out of tune or compare.")
    arrays = storage.unpack(path.read_bytes(), path)
    about = json.loads(arrays["description"].tobytes())
    if about["format"] > FORMAT:
        raise ValueError(f"{path} has model format {about['format']}. Upgrade whiteout_jax.")
    members = [
        [(arrays[f"{m}/{k}/weight"], arrays[f"{m}/{k}/bias"]) for k in range(depth)]
        for m, depth in enumerate(about["depths"])
    ]
    preparation = Preparation(*(arrays[name] for name in Preparation._fields))
    features = Features(about["columns"])
    details = {name: about[name] for name in ("activation", "reading", "weights")}
    return TableModel(features, about["classes"], preparation, members, **details)
