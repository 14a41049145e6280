"""A LoRA fine-tune with whiteout on the adapters alone.

    python examples/lora.py

A network learns one rule from many rows. Its weights are then frozen, and its adapters learn a
changed rule from 60 rows, without noise and with it.
"""

import numpy as np
import optax
from flax import nnx

import whiteout_jax as wj


def accuracy(model, x, y):
    return 100 * np.mean(model(x).argmax(1) == y)


def main(epochs=300):
    x = np.random.default_rng(0).normal(size=(3060, 30)).astype("float32")
    old_rule = (x[:, 0] > 0).astype(int)
    new_rule = (x[:, 0] + 2 * x[:, 1] > 0).astype(int)
    many, few, test = slice(0, 1000), slice(1000, 1060), slice(1060, None)
    options = {"optimizer": optax.adam(0.01), "epochs": epochs, "key": 0}

    rngs = nnx.Rngs(0)
    model = nnx.Sequential(
        nnx.LoRALinear(30, 16, lora_rank=2, rngs=rngs), nnx.relu, nnx.Linear(16, 2, rngs=rngs)
    )
    base_weights = nnx.All(nnx.Param, nnx.Not(nnx.LoRAParam))
    base = wj.fit(model, x[many], old_rule[many], trainable=base_weights, **options).model
    print(f"before: {accuracy(base, x[test], new_rule[test]):.1f}% test accuracy")

    for name, sigma2 in (("no noise", 0.0), ("whiteout", 0.5)):
        noise = wj.Whiteout(sigma2, mode="multiplicative", relative=True)
        noisy = wj.convert(base, noise, layers=nnx.LoRA, rngs=nnx.Rngs(1))
        tuned = wj.fit(noisy, x[few], new_rule[few], trainable=nnx.LoRAParam, **options).model
        print(f"{name}: {accuracy(tuned, x[test], new_rule[test]):.1f}% test accuracy")


if __name__ == "__main__":
    main()
