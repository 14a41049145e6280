"""Sweeps that the tests run in other processes: `jobs.py JOB OUT [DIRECTORY]`."""

import os
import signal
import sys
import time
from unittest import mock

import jax

if "RANK" in os.environ:
    address = f"127.0.0.1:{os.environ['PORT']}"
    jax.distributed.initialize(
        address, 2, int(os.environ["RANK"]), coordinator_bind_address=address,
        cluster_detection_method="deactivate",
        heartbeat_timeout_seconds=int(os.environ.get("HEARTBEAT", 100)),
    )  # fmt: skip

import jax.numpy as jnp
import numpy as np
import optax
from flax import nnx
from jax.sharding import AxisType, Mesh, NamedSharding, PartitionSpec

import whiteout_jax as wj
from whiteout_jax.tuning import job, runs

RNG = np.random.default_rng(0)
X = RNG.normal(size=(64, 6)).astype("f")
Y = (X[:, 0] * X[:, 1] > 0).astype(int)
GRID = wj.grid(wj.Whiteout, sigma2=[0.01, 0.03, 0.1], gamma=[0.25, 0.5, 1.0])


def build(noise, rngs):
    return wj.MLP((6, 8, 2), activation=jax.nn.sigmoid, noise={0: noise}, rngs=rngs)


def mlp(directory=None, epochs=60, grid=GRID, **options):
    options = {
        "optimizer": optax.sgd(0.1, 0.5),
        "key": 0,
        "folds": 3,
        "search": wj.Halving(),
        **options,
    }
    return wj.sweep(build, grid, X, Y, epochs=epochs, directory=directory, **options).curves.loss


def uneven(directory=None):
    """The second process is held up for DELAY seconds. With DIES, it is killed after that."""
    trained, rank = [], jax.process_index()

    def callback(labels, metrics):
        trained.append(labels)
        if rank == 1 and len(trained) == 1:
            time.sleep(float(os.environ.get("DELAY", 0)))
            if "DIES" in os.environ:
                os.kill(os.getpid(), signal.SIGKILL)

    scores = mlp(directory, callback=callback)
    assert 0 < len(trained) < scores.notnull().sum()  # The processes divided the work.
    return scores


def long(directory=None, **options):
    job.CHECKPOINT_SECONDS = 0.02
    signal.signal(signal.SIGINT, signal.default_int_handler)  # A background job ignores Ctrl-C.
    epochs = int(os.environ.get("EPOCHS", 3_000))
    return mlp(directory, epochs, chunk_size=3, search=None, curve_points=3, **options)


def extended(directory=None):
    return long(directory, grid=[*GRID, *wj.grid(wj.Whiteout, sigma2=0.2, gamma=[0.5, 0.7, 1.0])])


def by_hand(directory=None):
    def trial(noise, key):
        def step(w, key):
            return w - 0.1 * jax.grad(lambda w: jnp.mean((noise(key, X, w) - Y) ** 2))(w), None

        return jax.lax.scan(step, jnp.ones(6), jax.random.split(key, 50))[0]

    return wj.map_trials(trial, GRID, seeds=3, key=0, directory=directory)


class Transformer(nnx.Module):
    def __init__(self, rngs):
        self.embed, self.norm = nnx.Embed(6, 8, rngs=rngs), nnx.LayerNorm(8, rngs=rngs)
        self.attention = nnx.MultiHeadAttention(2, 8, decode=False, rngs=rngs)
        self.head = nnx.Linear(8, 6, rngs=rngs)

    def __call__(self, tokens):
        h = self.embed(tokens)
        return self.head(h + self.attention(self.norm(h)))


def transformer(directory=None):
    def batch(seed):
        tokens = np.random.default_rng(seed).integers(0, 6, (8, 5))
        return tokens, {"next": (tokens + 1) % 6, "mask": tokens > 0}

    def masked(logits, y):
        losses = optax.softmax_cross_entropy_with_integer_labels(logits, y["next"])
        return (losses * y["mask"]).sum() / y["mask"].sum()

    return wj.sweep(
        lambda noise, rngs: wj.convert(Transformer(rngs), noise, rngs=rngs), GRID,
        lambda epoch: (batch(10 * epoch + i) for i in range(10)),
        validation=batch(999), loss=masked,
        optimizer=optax.sgd(0.3), epochs=3, key=0, directory=directory,
    ).scores  # fmt: skip


def sharded(directory=None):
    """Sharding changes no fit, and no two shards share their noise."""
    devices = jax.device_count()
    mesh = jax.make_mesh((devices,), ("data",), axis_types=(AxisType.Auto,))
    rows = PartitionSpec("data")
    model = wj.NoisyLinear(6, 8, noise=wj.Whiteout(0.1, mode="multiplicative"), rngs=nnx.Rngs(0))
    graph, state = nnx.split(model)
    for checked in (True, False):
        apply = jax.shard_map(
            lambda state, x: nnx.merge(graph, state, copy=True)(x),
            mesh=mesh, in_specs=(PartitionSpec(), rows), out_specs=rows, check_vma=checked,
        )  # fmt: skip
        assert len(np.unique(jax.jit(apply)(state, np.ones((8, 6), "f")))) == 64
    with jax.set_mesh(jax.make_mesh((devices,), ("data",))):  # Explicit axes.
        out = jax.jit(lambda s, x: nnx.merge(graph, s, copy=True)(x))(
            jax.device_put(state, PartitionSpec()), jax.device_put(np.ones((8, 6), "f"), rows)
        )
        assert len(np.unique(np.asarray(out))) == 64
    model.kernel[...] = jax.device_put(
        model.kernel[...], NamedSharding(mesh, PartitionSpec(None, "data"))
    )
    x = jax.device_put(X, NamedSharding(mesh, rows))
    return wj.fit(model, x, Y, optimizer=optax.sgd(0.1), epochs=20, key=0).model.kernel[...]


def placed(directory=None):
    """The default device and the mesh hold on later calls too, when the program is known."""
    last, seen = jax.devices()[-1], set()
    model = nnx.Linear(6, 2, rngs=nnx.Rngs(0))
    options = {"optimizer": optax.sgd(0.1), "epochs": 2, "key": 0}
    wj.fit(model, X, Y, **options)
    with jax.default_device(last):
        kernel = wj.fit(model, X, Y, **options).model.kernel[...]
    assert kernel.devices() == {last}

    def trial(value, key):
        return value * jax.random.normal(key)

    def watch(run, *args, **options):
        out = call(run, *args, **options)
        seen.update(out.sharding.device_set)
        return out

    wj.map_trials(trial, [1.0], seeds=2, key=0)
    pair = Mesh(jax.devices()[-2:], "any")
    call = runs.Chunk.__call__
    for context, devices in (
        (lambda: jax.default_device(last), {last}),
        (lambda: jax.set_mesh(pair), set(pair.devices)),
    ):
        seen.clear()
        with context(), mock.patch.object(runs.Chunk, "__call__", watch):
            out = wj.map_trials(trial, [1.0], seeds=2, key=0)
        assert seen == devices
    return out


if __name__ == "__main__":
    names, out, *folder = sys.argv[1:]
    np.savez(out, **{name: globals()[name](*folder) for name in names.split(",")})
