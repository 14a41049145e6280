"""Whiteout in an Equinox model, through `noisy_weights`.

    python examples/equinox_mlp.py

Two of 40 inputs decide the label. The same network is trained without noise and with it.
"""

import equinox as eqx
import jax
import numpy as np
import optax

import whiteout_jax as wj

OPTIMIZER = optax.adam(0.01)


def loss(model, noise, key, x, y):
    noisy = wj.noisy_weights(key, model, noise)
    return optax.softmax_cross_entropy_with_integer_labels(jax.vmap(noisy)(x), y).mean()


@eqx.filter_jit
def step(model, optimizer_state, noise, key, x, y):
    gradients = eqx.filter_grad(loss)(model, noise, key, x, y)
    updates, optimizer_state = OPTIMIZER.update(gradients, optimizer_state)
    return eqx.apply_updates(model, updates), optimizer_state


def main(steps=500):
    x = np.random.default_rng(0).normal(size=(2100, 40)).astype("float32")
    y = (x[:, 0] + x[:, 1] > 0).astype(int)
    start = eqx.nn.MLP(40, 2, width_size=16, depth=1, key=jax.random.key(0))
    for name, sigma2 in (("no noise", 0.0), ("whiteout", 0.5)):
        # An array, so that Equinox traces the strength and compiles the step only once.
        noise = wj.Whiteout(np.array(sigma2), mode="multiplicative", relative=True)
        model = start
        optimizer_state = OPTIMIZER.init(eqx.filter(model, eqx.is_array))
        for key in jax.random.split(jax.random.key(1), steps):
            model, optimizer_state = step(model, optimizer_state, noise, key, x[:100], y[:100])
        accuracy = np.mean(jax.vmap(model)(x[100:]).argmax(1) == y[100:])
        print(f"{name}: {100 * accuracy:.1f}% test accuracy")


if __name__ == "__main__":
    main()
