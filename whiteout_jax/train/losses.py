"""Losses and metrics. Each maps `(outputs, y)` to one value per example."""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from whiteout_jax.aliases import Data
from whiteout_jax.noise.base import widen

Loss = Callable[[Data, Data], Array]
# An array, or only its shape and type.
Shaped = Array | np.ndarray | jax.ShapeDtypeStruct
IGNORED = -100  # The label of a token that does not count, as in PyTorch.
_FEW_CLASSES = 8


def is_binary(outputs: Shaped, y: Shaped) -> bool:
    """Whether the outputs hold one logit for each label."""
    return outputs.size == y.size and (outputs.ndim == 1 or outputs.shape[-1] == 1)


def class_shares(outputs: Array, y: Array) -> Array:
    """The targets as probabilities, with the classes first as in `classes_first(outputs)`."""
    if y.shape == outputs.shape and not is_binary(outputs, y):
        return jnp.moveaxis(y, -1, 0).astype(jnp.float32)
    if is_binary(outputs, y):
        positive = y.reshape(classes_first(outputs, y).shape[1:]).astype(jnp.float32)
        return jnp.stack([1 - positive, positive])
    if y.shape not in (outputs.shape[:-1], (*outputs.shape[:-1], 1)):
        raise ValueError(f"Labels of shape {y.shape} do not match logits of {outputs.shape}.")
    return jax.nn.one_hot(y.reshape(outputs.shape[:-1]).astype(int), outputs.shape[-1], axis=0)


def classes_first(outputs: Array, y: Array) -> Array:
    """Sums over a short last axis do not vectorise. One logit becomes two."""
    if not is_binary(outputs, y):
        return jnp.moveaxis(widen(outputs), -1, 0)
    logit = widen(outputs if outputs.ndim == 1 else outputs[..., 0])
    return jnp.stack([jnp.zeros_like(logit), logit])


def _softmax(logits: Array) -> Array:
    """Over the first axis. For a few classes, a GPU does it in one kernel instead of three."""

    def usual(logits: Array) -> Array:
        return jax.nn.softmax(logits, 0)

    def by_differences(logits: Array) -> Array:
        # A class that is ruled out, at -inf, would otherwise differ from itself by NaN.
        logits = jnp.maximum(logits, jnp.finfo(logits.dtype).min)
        return 1 / jnp.exp(logits[:, None] - logits).sum(0)

    if len(logits) > _FEW_CLASSES:
        return usual(logits)
    return jax.lax.platform_dependent(logits, cuda=by_differences, default=usual)


@jax.custom_jvp
def _softmax_loss(logits: Array, shares: Array) -> Array:
    # Written as `softmax` is, and not with `logsumexp`, so that the gradient shares its work.
    largest = logits.max(0)
    log_partition = jnp.log(jnp.exp(logits - largest).sum(0)) + largest
    return log_partition - jnp.where(shares == 0, 0, shares * logits).sum(0)


@_softmax_loss.defjvp
def _softmax_loss_jvp(
    primals: tuple[Array, Array], tangents: tuple[Array, Array]
) -> tuple[Array, Array]:
    logits, shares = primals
    slope = (_softmax(logits) - shares) * tangents[0] - logits * tangents[1]
    return _softmax_loss(logits, shares), slope.sum(0)


def cross_entropy(outputs: Array, y: Array) -> Array:
    """From logits (one per class, or a single one for two) and labels or class probabilities."""
    return _cross_entropy(outputs, y)


@jax.jit  # So that every fit shares one trace of it, and of its gradient.
def _cross_entropy(outputs: Array, y: Array) -> Array:
    return _softmax_loss(classes_first(outputs, y), class_shares(outputs, y))


def accuracy(outputs: Array, y: Array) -> Array:
    """One where the largest logit is that of the right class, and zero elsewhere."""
    correct = classes_first(outputs, y).argmax(0) == class_shares(outputs, y).argmax(0)
    return correct.astype(jnp.float32)


def _long_axes(array: Array) -> list[int]:
    return [length for length in array.shape if length != 1]


def squared_error(outputs: Array, y: Array) -> Array:
    """For each output. The two shapes may differ by axes of length one."""
    if _long_axes(outputs) != _long_axes(y):
        raise ValueError(
            f"Targets of shape {y.shape} do not match outputs of {outputs.shape}. "
            "If they are class labels, pass them as integers."
        )
    return (widen(outputs) - y.reshape(outputs.shape)) ** 2


LOSSES: dict[str, Loss] = {"cross_entropy": cross_entropy, "squared_error": squared_error}


def choose_loss(loss: str | Loss | None, y: Data) -> Loss:
    """By default, integers and one-hot rows are classes, and other floats are quantities."""
    if callable(loss):
        return loss
    if loss is not None:
        if loss not in LOSSES:
            raise ValueError(f"loss must be a function or one of {list(LOSSES)}, not {loss!r}.")
        return LOSSES[loss]
    if not hasattr(y, "dtype"):
        raise ValueError("Without an array of targets y, pass `loss=` or `objective=`.")
    if not jnp.issubdtype(y.dtype, jnp.floating) or _is_one_hot(y):
        return cross_entropy
    return squared_error


def _is_one_hot(y: Array | np.ndarray) -> bool:
    if y.ndim < 2 or y.shape[-1] < 2:
        return False
    values = np.asarray(y)
    return bool((values.sum(-1) == 1).all() and np.isin(values, (0, 1)).all())


def labels_tokens(outputs: Data, y: Data) -> bool:
    """Whether `y` has several integer labels in a row, and `outputs` their logits."""
    if not (hasattr(outputs, "shape") and hasattr(y, "shape")):
        return False
    has_logits = outputs.ndim == y.ndim + 1 and outputs.shape[-1] > 1
    return y.dtype.kind == "i" and y.ndim >= 2 and has_logits


def check_labels(outputs: Shaped, y: Array | np.ndarray, weight: np.ndarray) -> None:
    """Refuses labels that the model has no logit for, which would silently count as no class."""
    labels = np.asarray(y)
    logits = outputs.shape[-1] if outputs.ndim > 1 else 1
    are_probabilities = logits > 1 and labels.ndim == outputs.ndim and labels.shape[-1] == logits
    weighs_classes = are_probabilities and weight.ndim == labels.ndim
    if weight.ndim > 1 and not weighs_classes:  # A masked token may have any label.
        labels = labels[weight > 0]
    if labels_tokens(outputs, y):
        labels = labels[labels != IGNORED]
    if not labels.size:
        return
    if are_probabilities:
        if labels.min() < 0 or not np.allclose(labels.sum(-1), 1, atol=1e-2):
            raise ValueError(
                "y has a column per output, but its rows are not class probabilities. "
                "For regression, pass loss='squared_error'."
            )
        return
    # With a single logit, a fraction is the probability of the second class.
    if logits > 1 and labels.dtype.kind not in "biu" and (labels % 1 != 0).any():
        raise ValueError("Class labels must be whole numbers. For regression, use 'squared_error'.")
    classes = max(logits, 2)
    if labels.min() < 0 or labels.max() > classes - 1:
        raise ValueError(
            f"The model's outputs cover the labels 0 to {classes - 1}, but y runs from "
            f"{labels.min()} to {labels.max()}. For regression, pass loss='squared_error'."
        )


class WeightedSum(NamedTuple):
    """The two halves of a weighted mean, which add up over batches."""

    total: Array
    weight: Array


def weights_for(values: Array, outputs: Data, y: Data, weight: Array) -> Array:
    """The weights of a loss's or a metric's values, which are zero for ignored tokens."""
    if 0 < jnp.ndim(values) < weight.ndim:  # One value for a row whose tokens are masked.
        return weight.max(tuple(range(1, weight.ndim)))
    for_each_token = jnp.ndim(values) == 0 or values.shape == getattr(y, "shape", None)
    if not (for_each_token and labels_tokens(outputs, y)):
        return weight
    return jnp.expand_dims(weight, range(weight.ndim, y.ndim)) * (y != IGNORED)


def _one_for_each(values: Array, weight: Array) -> Array:
    """The mean of the values that share each weight."""
    if values.shape[: weight.ndim] != weight.shape:
        raise ValueError(
            f"A loss or metric must give a scalar or a value for each of the {len(weight)} rows, "
            f"or for each weighted token, not shape {values.shape}."
        )
    return widen(values).mean(range(weight.ndim, values.ndim))


def weighted_sum(values: Array, weight: Array) -> WeightedSum:
    """A batch's part of a weighted mean. A scalar is taken to be the batch's own mean."""
    if jnp.ndim(values):
        values = _one_for_each(values, weight)
    # A loss may well be NaN at a label that does not count.
    return WeightedSum((jnp.where(weight > 0, values, 0) * weight).sum(), weight.sum())


def weighted_mean(values: Array, weight: Array, outputs: Data = None, y: Data = None) -> Array:
    """Averages values by each row's or token's share. A scalar is taken to be an average already.

    Given the `outputs` and `y` that the values came from, it leaves out ignored tokens.
    """
    if jnp.ndim(values) == 0:
        return jnp.asarray(values)
    counted = weights_for(values, outputs, y, weight)
    if counted.ndim == weight.ndim == 1:
        return (_one_for_each(values, weight) * weight).sum()
    total, mass = weighted_sum(values, counted)
    return total / jnp.where(mass > 0, mass, 1) * weight.sum()
