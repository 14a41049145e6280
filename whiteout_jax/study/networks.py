"""The recipe's network and optimizer, as functions of a setting."""

import contextlib
import functools
import math
from typing import TypedDict

import jax.numpy as jnp
import optax
from flax import nnx
from jax import Array
from jax.typing import ArrayLike, DTypeLike

from whiteout_jax.nn.mlp import MLP
from whiteout_jax.noise import sampling
from whiteout_jax.noise.base import Noise
from whiteout_jax.programs.program import compiling_quickly
from whiteout_jax.study.methods import weights_of, with_weight_decay
from whiteout_jax.study.model import Layers, after_first_layer
from whiteout_jax.train import losses
from whiteout_jax.train.batches import Batch
from whiteout_jax.train.importance import squared_slopes
from whiteout_jax.train.objectives import Supervised
from whiteout_jax.tuning.relevance import spread_rows
from whiteout_jax.tuning.training import State, Training
from whiteout_jax.tuning.trial import Run

_FULL_BATCH_ROWS, _BATCH_ROWS = 640, 256
_MEASURED_SLOPES = 2048  # Rows times outputs.
_LEAST_MEASURED_ROWS = 64


class Setting(TypedDict):
    """One fit of the network. All but the sizes are floats, so that one program serves them all.

    Attributes:
        first_size: The standard deviation of the first layer's initial weights.
        first_rate: That layer's learning rate, as a part of `rate`.
        steps: The length of the cosine decay.
    """

    sizes: tuple[int, ...]
    noise: dict[int, Noise]
    decay: dict[int, float]
    first_size: float
    first_rate: float
    rate: float
    steps: float


def build(setting: Setting, rngs: nnx.Rngs) -> MLP:
    """The network of a setting. `MLP` initialises its layers in order, each at its own scale."""
    scales = iter([setting["first_size"], 1 / math.sqrt(setting["sizes"][1])])

    def initialize(key: Array, shape: tuple[int, int], dtype: DTypeLike) -> Array:
        return (next(scales) * sampling.normal(key, shape)).astype(dtype)

    return MLP(setting["sizes"], noise=setting["noise"], kernel_init=initialize, rngs=rngs)


def optimizer(setting: Setting) -> optax.GradientTransformation:
    """Adam with a cosine decay, a rate of its own for the first layer, and any weight decay."""

    def rate(step: ArrayLike) -> Array:
        done = jnp.minimum(step / setting["steps"], 1)
        return setting["rate"] * (1 + jnp.cos(jnp.pi * done)) / 2

    adam = optax.chain(
        optax.adam(rate), optax.masked(optax.scale(setting["first_rate"]), weights_of(0))
    )
    for layer, decay in setting["decay"].items():
        adam = with_weight_decay(adam, decay, layer)
    return adam


def observe(model: MLP, train: Batch) -> dict[str, Array]:
    """The mean products of the outputs' slopes in the first layer's units."""
    most_rows = max(_MEASURED_SLOPES // model.layers[-1].units, _LEAST_MEASURED_ROWS)
    x, _, weight = spread_rows(train, most_rows)
    first, *later = model.layers
    units = x @ first.kernel + first.bias[...]
    layers = [(layer.kernel.T, layer.bias[...]) for layer in later]
    rest = functools.partial(after_first_layer, layers=layers)
    return {"unit_products": squared_slopes(rest, units, weight, logits=True, cross=True)}


def schedule(rows: int, epochs: int) -> tuple[int, int | None]:
    """The epochs and the batch size. The steps grow as the root of the number of rows."""
    if rows <= _FULL_BATCH_ROWS:
        return epochs, None
    return math.ceil(2 * epochs * math.sqrt(_BATCH_ROWS / rows)), _BATCH_ROWS


class _Training(Training):
    """Compiles quickly the programs that would take longer to compile than to run.

    Those are scoring, and training a linear model on a table that is one batch.
    """

    def advance(self, run: Run, state: State, first: int, last: int) -> State:
        is_brief = self.batch_size is None and len(state.params["layers"]) == 1
        with compiling_quickly() if is_brief else contextlib.nullcontext():
            return super().advance(run, state, first, last)

    def measure(self, run: Run, state: State) -> dict[str, Array]:
        with compiling_quickly():
            return super().measure(run, state)


def training(classifies: bool, batch_size: int | None, *, pure: bool) -> Training:
    """The work of one fit, for the runner."""
    loss = losses.cross_entropy if classifies else losses.squared_error
    return _Training(
        build,
        optimizer,
        Supervised(loss),
        batch_size=batch_size,
        keep_predictions=True,
        observe=observe,
        pure=pure,
    )


def layers_of(weights: nnx.State) -> Layers:
    """The weights and biases of an `MLP`, as NumPy arrays."""
    layers = nnx.to_pure_dict(weights)["layers"]
    return [(layers[index]["weight"], layers[index]["bias"]) for index in range(len(layers))]
