"""The sweeps that the benchmarks time. Each trains many networks by SGD with momentum."""

import dataclasses
import itertools
import math

import jax
import numpy as np
import optax
from flax import nnx

import whiteout_jax as wj

VALIDATION_ROWS = 100


class SmallCnn(nnx.Module):
    def __init__(self, rngs):
        self.conv1 = nnx.Conv(1, 8, (3, 3), padding="VALID", rngs=rngs)
        self.conv2 = nnx.Conv(8, 16, (3, 3), padding="VALID", rngs=rngs)
        self.head = nnx.Linear(64, 10, rngs=rngs)

    def __call__(self, images):
        for conv in (self.conv1, self.conv2):
            images = nnx.max_pool(nnx.relu(conv(images)), (2, 2), (2, 2))
        return self.head(images.reshape(len(images), -1))


class SmallTransformer(nnx.Module):
    def __init__(self, rngs, width=32):
        self.norms = nnx.List(nnx.LayerNorm(width, rngs=rngs) for _ in range(2))
        self.attention = nnx.MultiHeadAttention(2, width, decode=False, rngs=rngs)
        self.up = nnx.Linear(width, 4 * width, rngs=rngs)
        self.down = nnx.Linear(4 * width, width, rngs=rngs)
        self.head = nnx.Linear(width, 10, rngs=rngs)

    def __call__(self, x):
        x += self.attention(self.norms[0](x))
        x += self.down(nnx.gelu(self.up(self.norms[1](x))))
        return self.head(x.mean(1))


@dataclasses.dataclass(frozen=True)
class Workload:
    """Sigmoid networks with whiteout on their inputs, or other models with it on every layer.

    Attributes:
        sizes: The layers' widths. For the other models, an example's shape and then the classes.
        model: "mlp" for `wj.MLP`, "sequential" for the same as a converted `nnx.Sequential`,
            "cnn" or "transformer".
        law: "additive", "multiplicative", or "per-weight" for the latter as `wj.PerWeight`.
    """

    sizes: tuple
    rows: int
    batch_size: int | None = None
    model: str = "mlp"
    law: str = "additive"
    varies_gamma: bool = False
    networks: int = 128

    @property
    def is_dense(self):
        return self.model in ("mlp", "sequential")

    @property
    def learning_rate(self):
        return 0.2 if self.is_dense else 0.02

    @property
    def steps_per_epoch(self):
        return math.ceil(self.rows / (self.batch_size or self.rows))

    def columns(self):
        """σ², λ and γ for each network."""
        ramp = np.linspace(0, 1, self.networks)
        strength = 1 if self.is_dense else 0.01
        gamma = 0.5 + ramp if self.varies_gamma else np.ones_like(ramp)
        return strength * (0.05 + ramp), strength * ramp[::-1], gamma

    def data(self):
        rng = np.random.default_rng(0)
        shape = self.sizes[:1] if self.is_dense else self.sizes[:-1]
        x = rng.normal(size=(self.rows + VALIDATION_ROWS, *shape)).astype(np.float32)
        teacher = rng.normal(size=(math.prod(shape), self.sizes[-1]))
        return x, (x.reshape(len(x), -1) @ teacher).argmax(1)

    def build(self, noise, rngs):
        noise = wj.PerWeight(noise) if self.law == "per-weight" else noise
        if self.model == "mlp":
            return wj.MLP(self.sizes, activation=jax.nn.sigmoid, noise={0: noise}, rngs=rngs)
        if self.model == "sequential":
            parts = []
            for inputs, units in itertools.pairwise(self.sizes):
                parts += [nnx.Linear(inputs, units, rngs=rngs), jax.nn.sigmoid]
            return wj.convert(nnx.Sequential(*parts[:-1]), {"layers/0": noise}, rngs=rngs)
        model = SmallCnn(rngs) if self.model == "cnn" else SmallTransformer(rngs)
        return wj.convert(model, noise, rngs=rngs)

    def call(self, epochs):
        """The arguments and the options of `wj.sweep`."""
        x, y = self.data()
        mode = "additive" if self.law == "additive" else "multiplicative"
        grid = [wj.Whiteout(*setting, mode=mode) for setting in zip(*self.columns(), strict=True)]
        options = {
            "validation": (x[self.rows :], y[self.rows :]),
            "optimizer": optax.sgd(self.learning_rate, momentum=0.5),
            "epochs": epochs,
            "batch_size": self.batch_size,
            "key": 0,
            "progress": False,
        }
        return (self.build, grid, x[: self.rows], y[: self.rows]), options

    def sweeper(self, **more):
        """Returns `advance(steps)`, which sweeps all the networks for that many steps."""
        arguments, options = self.call(1)

        def advance(steps):
            epochs = {"epochs": steps // self.steps_per_epoch}
            return wj.sweep(*arguments, **options | epochs | more)

        return advance


WORKLOADS = {
    "paper": Workload((50, 20, 5), 100),
    "sequential": Workload((50, 20, 5), 100, model="sequential"),
    "gamma": Workload((50, 20, 5), 100, varies_gamma=True),
    "multiplicative": Workload((50, 20, 5), 100, law="multiplicative"),
    "per-weight": Workload((50, 20, 5), 100, law="per-weight"),
    "wide": Workload((2000, 32, 2), 60),
    "long": Workload((20, 128, 128, 2), 5000, batch_size=128),
    "cnn": Workload((14, 14, 1, 10), 512, batch_size=64, model="cnn", networks=16),
    "transformer": Workload((16, 32, 10), 256, batch_size=32, model="transformer", networks=16),
}
