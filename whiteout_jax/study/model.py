"""A trained model for tables. It predicts with NumPy alone, and is stored in one checked file."""

import dataclasses
import functools
import math
from collections.abc import Hashable, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple, TypeVar

import numpy as np
import pandas as pd

from whiteout_jax.data import storage
from whiteout_jax.data.features import Features
from whiteout_jax.data.scaling import Scaler
from whiteout_jax.data.storage import Arrays
from whiteout_jax.study.preprocessing import Encoding, TargetScale, blocks

if TYPE_CHECKING:  # Predicting needs no JAX.
    import jax

FORMAT = 2
FILE = "model.safetensors"
_IMPORTANCE_ROWS = 256

Layers = list[tuple[np.ndarray, np.ndarray]]  # Each layer's weight (units x inputs) and bias.
ArrayType = TypeVar("ArrayType", np.ndarray, "jax.Array")


def _activate(units: ArrayType, activation: str) -> ArrayType:
    if activation == "relu":
        return units * (units > 0)
    # "tanh_abs", the hidden units of a classifier in model format 1.
    xp = units.__array_namespace__()
    is_even = xp.arange(units.shape[-1]) % 2 == 0
    return xp.where(is_even, xp.tanh(units), xp.abs(units))


def after_first_layer(
    units: ArrayType, layers: Sequence[tuple[ArrayType, ArrayType]], activation: str = "relu"
) -> ArrayType:
    """From the first layer's units, through the later `layers`, to the outputs."""
    for weight, bias in layers:
        units = _activate(units, activation) @ weight.T + bias
    return units


def to_answers(outputs: np.ndarray) -> np.ndarray:
    """Logits become probabilities. A single output is a quantity, and loses its axis."""
    if outputs.shape[-1] == 1:
        return outputs[..., 0]
    odds = np.exp(outputs - outputs.max(-1, keepdims=True))
    return odds / odds.sum(-1, keepdims=True)


class Member(NamedTuple):
    """One network of an ensemble, or with a single layer a linear model."""

    encoding: Encoding
    layers: Layers
    activation: str = "relu"

    def first_layer(self, x: np.ndarray) -> np.ndarray:
        """Rows x units, before the activation."""
        weight, bias = self.layers[0]
        return self.encoding.project(x, weight.T) + bias

    def outputs(self, x: np.ndarray) -> np.ndarray:
        """Logits, or a quantity in its own units."""
        return after_first_layer(self.first_layer(x), self.layers[1:], self.activation)


def share_of_response(relevance: np.ndarray, features: Features) -> pd.Series:
    """From squared slopes in the encoded columns to each feature's share of the RMS slope."""
    names = list(features.columns)
    size = np.sqrt(np.bincount(features.sources, relevance, len(names)))
    return pd.Series(size / (size.sum() or 1), names, name="importance")


def relevance(member: Member, unit_products: np.ndarray, width: int) -> np.ndarray:
    """Each encoded column's share of a member's squared slopes.

    Args:
        member: The network.
        unit_products: The mean products of the outputs' slopes in its first layer's units.
        width: The number of encoded columns.
    """
    weight = member.layers[0][0] * (member.encoding.gain > 0).ravel()
    squares = np.maximum((unit_products @ weight * weight).sum(0), 0)
    squares = member.encoding.by_column(squares, width)
    return squares / (squares.sum() or 1)


@dataclasses.dataclass(frozen=True)
class TableModel:
    """The weighted average of some networks, or a linear model, with its columns and labels.

    Attributes:
        features: The columns that it reads, by name.
        classes: The labels, or None for regression.
        members: The networks.
        shares: Each member's part in the average.
        reading: How its training file was read, as defaults for the files that it is given.

    Examples:
        A linear model with two classes, whose second logit is twice its one standardised column:

        >>> import whiteout_jax as wj
        >>> frame = pd.DataFrame({"dose": [0.5, 2.5], "effect": ["no", "yes"]})
        >>> problem = wj.Problem.from_table(frame, "effect")
        >>> encoding = Encoding.from_scaler(Scaler.fit(problem.x))
        >>> member = Member(encoding, [(np.array([[0.0], [2.0]]), np.zeros(2))])
        >>> model = TableModel(problem.features, problem.classes, [member], shares=[1.0])
        >>> model.predict(frame, probabilities=True).round(2)
          prediction  probability_no  probability_yes
        0         no            0.88             0.12
        1        yes            0.12             0.88
        >>> model.importance(problem.x).to_dict()
        {'dose': 1.0}
    """

    features: Features
    classes: list[Hashable] | None
    members: list[Member]
    shares: list[float]
    reading: dict[str, Any] = dataclasses.field(default_factory=dict)

    def answers(self, x: np.ndarray) -> np.ndarray:
        """Predicts from numbers. For a data frame, use `predict`.

        Args:
            x: Rows x encoded columns, like `Problem.x`.

        Returns:
            Probabilities (rows x classes), or a quantity for each row.
        """
        outputs = len(self.classes) if self.classes else 1
        total = np.zeros((len(x), outputs) if self.classes else len(x))
        for block in blocks(len(x), outputs):
            for share, member in zip(self.shares, self.members, strict=True):
                total[block] += share * to_answers(member.outputs(x[block]))
        return total

    def predict(self, frame: pd.DataFrame, *, probabilities: bool = False) -> pd.DataFrame:
        """Predicts from a table.

        Args:
            frame: Has the columns that the model was trained on, in any order. Others are ignored.
            probabilities: Whether to add a "probability_LABEL" column for each class.

        Returns:
            A frame with the index of `frame`, and a "prediction" for each row.
        """
        answers = self.answers(self.features.encode(frame))
        if not self.classes:
            if probabilities:
                raise ValueError("This model predicts a quantity, so it has no probabilities.")
            return pd.DataFrame({"prediction": answers}, frame.index)
        columns = {"prediction": np.array(self.classes, object)[answers.argmax(1)]}
        if probabilities:
            for label, column in zip(self.classes, answers.T, strict=True):
                columns[f"probability_{label}"] = column
        return pd.DataFrame(columns, frame.index)

    def importance(self, x: np.ndarray) -> pd.Series:
        """Each feature's share of the outputs' root mean squared slope.

        Args:
            x: Rows x encoded columns, like `Problem.x`. Up to 256 evenly spaced rows are used.

        Returns:
            A share for each feature, by its name. The shares sum to one.
        """
        import jax  # Here, since predicting needs no JAX.

        from whiteout_jax.train.importance import squared_slopes

        rows = x[:: math.ceil(len(x) / _IMPORTANCE_ROWS)]
        total = np.zeros(x.shape[1])
        for share, member in zip(self.shares, self.members, strict=True):
            later = jax.device_put(member.layers[1:])
            rest = functools.partial(after_first_layer, layers=later, activation=member.activation)
            units, equal = member.first_layer(rows), np.ones(len(rows))
            products = squared_slopes(rest, units, equal, logits=True, cross=True)
            total += share * relevance(member, np.asarray(products), x.shape[1])
        return share_of_response(total, self.features)

    def save(self, directory: str | Path) -> None:
        """Writes `model.safetensors`, which `load_model` reads.

        Args:
            directory: A local folder. It is made if need be, and a model in it is replaced.
        """
        storage.require_local(directory)
        description = {
            "format": FORMAT,
            "columns": self.features.to_json(),
            "classes": self.classes,
            "reading": self.reading,
            "shares": self.shares,
            "activations": [member.activation for member in self.members],
            "depths": [len(member.layers) for member in self.members],
        }
        arrays = {"description": storage.encode_json(description)}
        for m, member in enumerate(self.members):
            arrays |= {f"{m}/{name}": array for name, array in member.encoding._asdict().items()}
            for k, (weight, bias) in enumerate(member.layers):
                arrays |= {f"{m}/{k}/weight": weight, f"{m}/{k}/bias": bias}
        storage.write(Path(directory) / FILE, storage.pack(arrays))


def load_model(directory: str | Path) -> TableModel:
    """Loads the model that `whiteout tune`, `whiteout compare` or `write_report` saved.

    Args:
        directory: The folder that holds `model.safetensors`.

    Returns:
        The model, which predicts without JAX.

    Examples:
        >>> import tempfile, whiteout_jax as wj
        >>> x = np.random.default_rng(0).normal(size=(90, 6))
        >>> problem = wj.Problem.from_arrays(x, x[:, 2] > 0, task="classification")
        >>> quick = wj.Recipe(hidden=0, epochs=40, folds=2, variants=1, rounds=1)
        >>> with tempfile.TemporaryDirectory() as folder:
        ...     wj.tune(problem, quick).model.save(folder)
        ...     wj.load_model(folder).answers(x[:2]).argmax(1).tolist(), x[:2, 2] > 0
        ([1, 0], array([ True, False]))
    """
    storage.require_local(directory)
    path = Path(directory) / FILE
    if not path.is_file():
        raise FileNotFoundError(f"{directory} holds no {FILE}. Give the --out of tune or compare.")
    arrays = storage.unpack(path.read_bytes(), path)
    about = storage.decode_json(arrays["description"])
    if about["format"] > FORMAT:
        raise ValueError(f"{path} has model format {about['format']}. Upgrade whiteout_jax.")
    if about["format"] == 1:
        about, arrays = _from_format_1(about, arrays)
    members = []
    for m, depth in enumerate(about["depths"]):
        encoding = Encoding(*(arrays[f"{m}/{name}"] for name in Encoding._fields))
        layers = [(arrays[f"{m}/{k}/weight"], arrays[f"{m}/{k}/bias"]) for k in range(depth)]
        members.append(Member(encoding, layers, about["activations"][m]))
    features = Features.from_json(about["columns"])
    return TableModel(features, about["classes"], members, about["shares"], about["reading"])


def _from_format_1(about: dict[str, Any], arrays: Arrays) -> tuple[dict[str, Any], Arrays]:
    """There the members shared an encoding and an activation, and gave standardised quantities."""
    encoding = Encoding.from_scaler(Scaler(arrays["centre"], arrays["gain"]), arrays["limit"])
    count, arrays = len(about["depths"]), dict(arrays)
    for m, depth in enumerate(about["depths"]):
        arrays |= {f"{m}/{name}": array for name, array in encoding._asdict().items()}
        weight, bias = f"{m}/{depth - 1}/weight", f"{m}/{depth - 1}/bias"
        last = TargetScale(*arrays["target"]).restore_layer(arrays[weight], arrays[bias])
        arrays[weight], arrays[bias] = last
    shares = about["weights"] or [1 / count] * count
    return about | {"shares": shares, "activations": [about["activation"]] * count}, arrays
