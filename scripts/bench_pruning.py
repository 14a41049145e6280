"""LeNet-300-100 on MNIST at 1 weight in 60: whiteout, against L1 with magnitude pruning.

    python scripts/bench_pruning.py DATA RESULTS.json

Every method gets the same network, optimizer, epochs and pruning steps, and trains on 55,000 of
the training images. The other 5,000 choose its setting, and the test images score that choice,
over three seeds. Finished runs are kept in RESULTS.json, so the script carries on from there.
"""

import argparse
import json
import time
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import optax
from flax import nnx

import whiteout_jax as wj

SIZES, RATIO, TRAINING_ROWS, BATCH = (784, 300, 100, 10), 60, 55_000, 250
WEIGHTS = 784 * 300 + 300 * 100 + 100 * 10
DENSE_EPOCHS, PRUNING_STEPS, EPOCHS_PER_STEP, FINAL_EPOCHS = 8, 14, 2, 16
RATE = 3e-3
SETTINGS = {"whiteout": [0.1, 0.15], "L1": [1e-5, 2e-5, 5e-5]}


def l1_objective(strength):
    def objective(model, batch, key):
        loss = optax.softmax_cross_entropy_with_integer_labels(model(batch.x), batch.y).mean()
        return loss + strength * sum(jnp.abs(a.kernel).sum() for a in wj.list_layers(model))

    return objective


def prune_by_magnitude(model, fraction):
    """Removes the smallest weights of all layers together."""
    layers = wj.list_layers(model)
    cut = np.quantile(np.concatenate([np.abs(a.kernel).ravel() for a in layers]), fraction)
    for layer in layers:
        layer.parameter[...] = layer.transpose_if_needed(
            jnp.where(jnp.abs(layer.kernel) > cut, layer.kernel, 0)
        )
    return wj.prune(model, fraction=fraction)  # Zeros rank lowest, so this only sets the masks.


def with_whiteout(model, strength, density, x):
    """Calibrates the noise anew, since it fades as weights are removed.

    `strength` is the first layer's dropout rate once the network is sparse. While the network has
    weights to spare it gets up to three times that, and the later layers get 40% of it.
    """
    like_dropout = wj.calibrate(model, x[:1000])
    rate = strength * np.clip(6 * density**0.5, 1, 3)
    first, later = (like_dropout(part * rate, share=1.0) for part in (1.0, 0.4))
    return wj.convert(model, later | {"layers/0": first["layers/0"]}, rngs=nnx.Rngs(0))


def train(method, strength, seed, x, y):
    """Trains densely, prunes in equal ratios with training between, and fine-tunes."""
    objective = l1_objective(strength) if method == "L1" else None
    prune = prune_by_magnitude if method == "L1" else wj.prune
    *falling, final = 1 / np.geomspace(4, RATIO, PRUNING_STEPS)
    decay = optax.cosine_decay_schedule(RATE, FINAL_EPOCHS * len(x) // BATCH)
    stages = [
        (1.0, RATE, DENSE_EPOCHS),
        *((density, RATE, EPOCHS_PER_STEP) for density in falling),
        (final - 0.5 / WEIGHTS, decay, FINAL_EPOCHS),  # Rounds the number of weights down.
    ]
    model = wj.MLP(SIZES, rngs=nnx.Rngs(seed))
    keys = jax.random.split(jax.random.key(seed), len(stages))
    for (density, rate, epochs), key in zip(stages, keys, strict=True):
        if density < 1:
            model = prune(model, fraction=1 - density)
        if method == "whiteout":
            model = with_whiteout(model, strength, density, x)
        options = {"optimizer": optax.adam(rate), "epochs": epochs, "batch_size": BATCH}
        model = wj.fit(model, x, y, objective=objective, key=key, **options).model
    return model


def error(model, x, y):
    return float(100 * np.mean(model(x).argmax(1) != y))


def milliseconds(model, x):
    forward, x = jax.jit(lambda model, x: model(x)), jax.device_put(x)
    times = []
    for _ in range(6):
        began = time.process_time()
        forward(model, x).block_until_ready()
        times.append(time.process_time() - began)
    return 1e3 * min(times)


def run(method, strength, seed, data):
    x, x_test = (images.reshape(len(images), -1) for images in (data.x, data.x_test))
    began = time.process_time()
    model = train(method, strength, seed, x[:TRAINING_ROWS], data.y[:TRAINING_ROWS])
    small = wj.compact(model)
    kernels = [layer.kernel for layer in wj.list_layers(small)]
    return {
        "validation": error(small, x[TRAINING_ROWS:], data.y[TRAINING_ROWS:]),
        "test": error(small, x_test, data.y_test),
        "weights": sum(int(np.count_nonzero(kernel)) for kernel in kernels),
        "sizes": [len(kernel) for kernel in kernels],
        "speed-up": milliseconds(wj.unconvert(model), x_test) / milliseconds(small, x_test),
        "seconds": time.process_time() - began,
    }


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("results", type=Path)
    parser.add_argument("--seeds", type=int, default=3)
    args = parser.parse_args()
    data = wj.load_mnist(args.data / "mnist")
    results = json.loads(args.results.read_text()) if args.results.exists() else {}

    def result(method, strength, seed):
        name = f"{method} {strength} seed {seed}"
        if name not in results:
            results[name] = run(method, strength, seed, data)
            args.results.write_text(json.dumps(results, indent=1))
            print(f"{name}: validation error {results[name]['validation']:.2f}%", flush=True)
        return results[name]

    for method, strengths in SETTINGS.items():
        best = min(strengths, key=lambda strength: result(method, strength, 0)["validation"])
        runs = [result(method, best, seed) for seed in range(args.seeds)]
        print(f"{method}, strength {best}")
        for one in runs:
            print(
                f"  test error {one['test']:.2f}%, 1 weight in {WEIGHTS / one['weights']:.1f}, "
                f"compact sizes {one['sizes']}, {one['speed-up']:.1f}x faster"
            )


if __name__ == "__main__":
    main()
