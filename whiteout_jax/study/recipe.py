"""The default way to train on a table, and the regularisers that it can be given."""

import dataclasses
import math
from collections.abc import Callable
from typing import Any, Literal, NamedTuple

import jax.numpy as jnp
import optax
from flax import nnx
from jax import Array

from whiteout_jax.nn.mlp import MLP
from whiteout_jax.noise import sampling
from whiteout_jax.noise.base import Mode, Noise
from whiteout_jax.noise.baselines import Dropout, Shakeout
from whiteout_jax.noise.whiteout import Whiteout
from whiteout_jax.study.model import ACTIVATIONS
from whiteout_jax.train.batches import require_count

# Variances relative to the signal's. The search starts within CORE, and moves out on demand.
STRENGTHS = (0.001, 0.003, 0.01, 0.03, 0.1, 0.3, 1.0, 3.0, 10.0)
CORE = range(2, 7)
SHAPES = ((0.0, 1.0), (0.9, 1.0), (0.5, 1.5), (0.5, 1.0), (0.9, 0.5), (0.9, 1.5), (0.5, 0.5))
_FULL_BATCH_ROWS, _BATCH_ROWS = 640, 256


@dataclasses.dataclass(frozen=True)
class Recipe:
    """The network, its training and the size of the search. Every method gets the same.

    Attributes:
        hidden: Units in the one hidden layer, or 0 for none.
        epochs: Of Adam with a cosine decay. Past 640 rows it takes batches of 256, and fewer.
        learning_rate: For up to 100 inputs. With p more, it is scaled by sqrt(100 / p).
        folds: For choosing the settings.
        variants: Settings at each strength, up to 7: for whiteout, shapes of its penalty.
        leaders: How many of the best settings are refitted on all rows and averaged.
        refits: Initialisations for each of those.
        mode: Whiteout's mode on the inputs. On the hidden units it is always multiplicative.
        class_weight: "balanced" weighs each class equally in training and selection.
        seed: Decides the folds, the initial weights and the noise.
    """

    hidden: int = 96
    epochs: int = 150
    learning_rate: float = 0.02
    folds: int = 5
    variants: int = 7
    leaders: int = 4
    refits: int = 2
    mode: Mode = "additive"
    class_weight: Literal["balanced"] | None = None
    seed: int = 0

    def __post_init__(self) -> None:
        for name in ("epochs", "folds", "variants", "leaders", "refits"):
            require_count(name, getattr(self, name))
        require_count("hidden", self.hidden or 1)
        if self.variants > len(SHAPES) or self.folds < 2 or not self.learning_rate > 0:
            raise ValueError(f"Need variants <= {len(SHAPES)}, folds >= 2 and learning_rate > 0.")
        if self.class_weight not in (None, "balanced"):
            raise ValueError(f"class_weight must be None or 'balanced', not {self.class_weight!r}.")

    def network(self, rows: int, inputs: int, classes: int) -> "Network":
        epochs, batch_size, steps = self.epochs, None, self.epochs
        if rows > _FULL_BATCH_ROWS:
            epochs, batch_size = math.ceil(epochs * (_BATCH_ROWS / rows) ** 0.5), _BATCH_ROWS
            steps = epochs * math.ceil(rows * (1 - 1 / self.folds) / batch_size)
        sizes = (-(-inputs // 16) * 16, *[self.hidden] * bool(self.hidden), classes or 1)
        activation = "tanh_abs" if classes else "relu"
        return Network(sizes, activation, self.learning_rate, epochs, batch_size, steps)


@dataclasses.dataclass(frozen=True)
class Network:
    """Builds the model and optimizer of a setting. Its inputs are padded to share programs."""

    sizes: tuple[int, ...]
    activation: str
    learning_rate: float
    epochs: int
    batch_size: int | None
    steps: int

    @property
    def token(self) -> "Network":
        return self

    def noises(self, candidate: "Candidate") -> dict[int, Noise]:
        return {k: noise for k, noise in (candidate.noise or {}).items() if k < len(self.sizes) - 1}

    def __call__(self, setting: dict[str, Any], rngs: nnx.Rngs) -> MLP:
        fans_in = iter((setting["inputs"], self.sizes[1]))

        def initialize(key: Array, shape: tuple[int, int], dtype: Any) -> Array:
            fan_in = next(fans_in)  # Weights from padding start at zero, and stay there.
            real = jnp.arange(shape[0])[:, None] < fan_in
            return (real * sampling.normal(key, shape) * fan_in**-0.5).astype(dtype)

        activation = ACTIVATIONS[self.activation]
        return MLP(
            self.sizes,
            activation=activation,
            noise=setting["noise"],
            kernel_init=initialize,
            rngs=rngs,
        )

    def optimizer(self, setting: dict[str, Any]) -> optax.GradientTransformation:
        peak = self.learning_rate * jnp.minimum(1, (100 / setting["inputs"]) ** 0.5)
        decay = optax.cosine_decay_schedule(1.0, self.steps)
        return optax.adamw(lambda step: peak * decay(step), weight_decay=setting["decay"])


class Candidate(NamedTuple):
    """One setting of a method: what to call it, each layer's noise, and the weight decay."""

    label: dict[str, Any]
    noise: dict[int, Noise] | None = None
    decay: float = 0.0


# method(strength, variant, recipe, inputs) gives one candidate.
Method = Callable[[float, int, Recipe, int], Candidate]


def hidden_strength(strength: float) -> float:
    """Hidden units are many and redundant, so they take more noise than the inputs."""
    return min(10 * strength, 2.0)


def _between(strength: float, variant: int, recipe: Recipe) -> float:
    """A method with one setting spends its variants on finer steps of it."""
    return strength * 10 ** ((variant - (recipe.variants - 1) / 2) / recipe.variants / 2)


def whiteout_candidate(
    sigma2: float, lam: float, gamma: float, mode: Mode, hidden_lam: float, **label: float
) -> Candidate:
    noise = {
        0: Whiteout(sigma2, lam, gamma, mode=mode),
        1: Whiteout.ridge(hidden_lam, mode="multiplicative"),
    }
    setting = {"sigma2": sigma2, "lam": lam, "gamma": gamma, "mode": mode, "hidden_lam": hidden_lam}
    return Candidate({**setting, **label}, dict(noise))


def whiteout(strength: float, variant: int, recipe: Recipe, inputs: int) -> Candidate:
    share, gamma = SHAPES[variant]
    # Σ|w|^(2-γ) over Σw², for the initial weights, which are N(0, 1 / inputs).
    ratio = (
        inputs ** (gamma / 2) * 2 ** (1 - gamma / 2) * math.gamma(1.5 - gamma / 2) / math.pi**0.5
    )
    sigma2, lam = share * strength / ratio, (1 - share) * strength
    return whiteout_candidate(
        sigma2, lam, gamma, recipe.mode, hidden_strength(strength), strength=strength, share=share
    )


def from_noise(make: Callable[[float], Noise]) -> Method:
    """The method of a function from a relative variance to a noise, which goes on both layers."""

    def method(strength: float, variant: int, recipe: Recipe, inputs: int) -> Candidate:
        strength = _between(strength, variant, recipe)
        return Candidate(
            {"strength": strength}, {0: make(strength), 1: make(hidden_strength(strength))}
        )

    return method


def shakeout(strength: float, variant: int, recipe: Recipe, inputs: int) -> Candidate:
    size = 0.1 * 10 ** (variant / max(recipe.variants - 1, 1))  # c, in initial weights.
    gain = 1 + 2 * size * (2 / math.pi) ** 0.5 + size**2  # E(|w| + c)² over E w².
    layers = ((strength, inputs), (hidden_strength(strength), recipe.hidden or 1))
    noise = [Shakeout(s / (gain + s), size / fan_in**0.5) for s, fan_in in layers]
    label = {"strength": strength, "rate": noise[0].rate, "c": noise[0].c}
    return Candidate(label, dict(enumerate(noise)))


def weight_decay(strength: float, variant: int, recipe: Recipe, inputs: int) -> Candidate:
    decay = min(10 * _between(strength, variant, recipe), 1 / recipe.learning_rate)
    return Candidate({"decay": decay}, None, decay)


def for_linear(method: Method | Candidate) -> Method | Candidate:
    """The method at ten times the strength, which is where a linear model's search starts."""
    if isinstance(method, Candidate):
        return method
    return lambda strength, *others: method(10 * strength, *others)


METHODS: dict[str, Method | Candidate] = {
    "whiteout": whiteout,
    "dropout": from_noise(lambda odds: Dropout(odds / (1 + odds))),
    "shakeout": shakeout,
    "weight decay": weight_decay,
    "no regularisation": Candidate({}),
}
