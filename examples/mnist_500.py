"""The paper's MNIST network on 500 images, plain and with whiteout.

    python examples/mnist_500.py [FOLDER]

With no folder, MNIST is downloaded. The setting was fixed beforehand, not tuned.
"""

import sys

import numpy as np
import optax
from flax import nnx

import whiteout_jax as wj


@nnx.jit
def predict(model, x):
    return model(x).argmax(1)


def main(folder=None, seeds=3, epochs=40, test_images=10_000):
    mnist = wj.load_mnist(folder)
    x, y = mnist.x[:500], mnist.y[:500]
    x_test, y_test = mnist.x_test[:test_images], mnist.y_test[:test_images]
    for seed in range(seeds):
        plain = wj.MnistNet(rngs=nnx.Rngs(seed))
        like_dropout = wj.calibrate(plain, x[:64], layers=nnx.Linear)
        noise = like_dropout(0.5, mode="multiplicative")
        noisy = wj.convert(plain, noise, rngs=nnx.Rngs(seed))
        for name, model in (("plain", plain), ("whiteout", noisy)):
            run = wj.fit(
                model, x, y, optimizer=optax.adam(1e-3), epochs=epochs, batch_size=50, key=seed
            )
            error = np.mean(predict(run.model, x_test) != y_test)
            print(f"seed {seed}, {name}: {error:.2%} test error", flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
