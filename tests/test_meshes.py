"""Sharded models on a 2 x 2 mesh. The first test runs the others in a process with four devices.

A draw depends on the key and the element's index alone. So a sharded model must give the very
loss and gradients of one device, which is more than having their law.
"""

import contextlib
import os
import re
import subprocess
import sys

import chex
import flax.linen as nn
import jax
import numpy as np
import optax
import pytest
from flax import nnx
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P

import whiteout_jax as wj
from whiteout_jax.train import placement, scoring

HAS_MESH = jax.device_count() == 4
on_mesh = pytest.mark.skipif(not HAS_MESH, reason="runs in the process with four devices")

RNG = np.random.default_rng(0)
TOKENS, X = RNG.integers(0, 10, (16, 7)), RNG.normal(size=(8, 6)).astype("f")
LAYOUT = {
    "embed": P("model"),
    **dict.fromkeys(["query", "key", "value", "up"], P(None, "model")),
    **dict.fromkeys(["out", "down", "mix"], P("model")),
    "convolution": P(None, None, "model"),
}
MULTIPLICATIVE = wj.Whiteout(0.1, 0.1, 0.7, mode="multiplicative", relative=True)


@pytest.mark.skipif(HAS_MESH, reason="this is that process")
def test_on_four_devices():
    environment = {**os.environ, "JAX_PLATFORMS": "cpu", "JAX_NUM_CPU_DEVICES": "4"}
    command = [sys.executable, "-m", "pytest", "-q", "-p", "no:cacheprovider", __file__]
    done = subprocess.run(command, env=environment, capture_output=True, text=True, timeout=600)
    assert done.returncode == 0 and "1 skipped" in done.stdout, done.stdout[-5000:]


def make_mesh(axes):
    return jax.make_mesh((2, 2), ("data", "model"), axis_types=(AxisType[axes],) * 2)


def put(array, mesh, *spec):
    return jax.device_put(array, NamedSharding(mesh, P(*spec)))


class Transformer(nnx.Module):
    """Tensor-parallel, with a tied head. `extras` adds a convolution and an einsum."""

    def __init__(self, *, explicit=False, extras=False):
        rngs, self.explicit, self.extras = nnx.Rngs(0), explicit, extras
        self.embed = nnx.Embed(10, 12, rngs=rngs)
        self.attention = nnx.MultiHeadAttention(2, 12, decode=False, rngs=rngs)
        self.up, self.down = nnx.Linear(12, 20, rngs=rngs), nnx.Linear(20, 12, rngs=rngs)
        if extras:
            self.convolution = nnx.Conv(12, 12, (3,), padding="CAUSAL", rngs=rngs)
            self.mix = nnx.Einsum("bti,io->bto", (12, 12), rngs=rngs)

    def __call__(self, tokens):
        rows = P("data") if self.explicit else None
        columns = P("data", None, "model") if self.explicit else None
        h = self.embed(tokens, out_sharding=rows)
        h += self.attention(h, out_sharding=rows)
        h += self.down(jax.nn.gelu(self.up(h)), out_sharding=rows)
        if self.extras:
            h = self.mix(self.convolution(h, out_sharding=columns), out_sharding=rows)
        return self.embed.attend(h, out_sharding=columns)


def shard(model, mesh):
    for path, variable in nnx.iter_graph(model):
        if isinstance(variable, nnx.Param):
            spec = LAYOUT.get(path[-2], ()) if path[-1] in ("kernel", "embedding") else ()
            variable.set_value(put(variable.get_value(), mesh, *spec))
    return model


def every_other_noise(model):
    dropping = (wj.Dropout(0.1), wj.DropConnect(0.1), wj.GaussianDropout(0.1), wj.Shakeout(0.1))
    pilot = wj.adaptive(model, 0.01, relative=True)
    by_path = {
        "attention/query": wj.chain(*dropping, wj.Jitter(0.1)),
        "attention/out": wj.GroupLasso(0.1, [0, 1] * 6, axis=-1, mode="multiplicative"),
        "up": wj.PerWeight(MULTIPLICATIVE),
        "convolution": wj.GroupLasso(0.1, whole=True, relative=True),
        "mix": wj.Whiteout(0.01),
    }
    return lambda layer: pilot(layer) if layer.path == "down" else by_path.get(layer.path)


NOISES = {
    "additive": lambda model: wj.Whiteout(0.1, 0.1),
    "multiplicative": lambda model: MULTIPLICATIVE,
    "others": every_other_noise,
}


def loss_and_gradients(model, noise, tokens):
    """Also returns the compiled program, as each device runs it."""
    noisy = wj.convert(model, NOISES[noise](model), rngs=nnx.Rngs(1))
    graph, params, rest = nnx.split(noisy, nnx.Param, ...)

    def loss(params, rest, tokens):
        return (nnx.merge(graph, params, rest, copy=True)(tokens) ** 2).mean()

    program = jax.jit(jax.value_and_grad(loss)).lower(params, rest, tokens).compile()
    return jax.device_get(program(params, rest, tokens)), program.as_text()


@on_mesh
@pytest.mark.parametrize(
    ("noise", "meshes"),
    [
        ("additive", ["Explicit"]),
        ("multiplicative", ["Explicit", "Auto"]),
        ("others", ["Explicit"]),
    ],
)
def test_a_tensor_parallel_transformer_has_the_loss_and_gradients_of_one_device(noise, meshes):
    extras = noise == "others"
    expected, _ = loss_and_gradients(Transformer(extras=extras), noise, TOKENS)
    for axes in meshes:
        mesh, explicit = make_mesh(axes), axes == "Explicit"
        model = shard(Transformer(explicit=explicit, extras=extras), mesh)
        with jax.set_mesh(mesh) if explicit else contextlib.nullcontext():
            found, program = loss_and_gradients(model, noise, put(TOKENS, mesh, "data"))
        chex.assert_trees_all_close(found, expected, rtol=1e-3, atol=1e-4)
        # No device holds a whole batch of activations or draws, or a whole kernel.
        assert not re.findall(r"\[(?:16,7,\d\d|16,7,2,6|12,20|20,12|240|3,12,12)\]", program)
        assert "all-to-all" not in program


@on_mesh
@pytest.mark.parametrize("current", [True, False])
def test_the_tools_take_a_sharded_model(current):
    mesh, key = make_mesh("Explicit"), jax.random.key(0)

    def use_tools(layer, x):
        strength = wj.calibrate(layer, x)(0.1)[""].sigma2
        noisy = wj.convert(layer, wj.grouped(0.1), rngs=nnx.Rngs(0))
        report = wj.noise_report(noisy, x).to_numpy()
        pruned = wj.prune(noisy, below=2.0)
        wj.set_noise(pruned, wj.Whiteout(0.1))
        variables = {"params": nnx.to_pure_dict(nnx.state(layer))}

        @jax.jit
        def functional(variables, x):
            linen = wj.convert_linen(nn.Dense(4), wj.Whiteout(0.1))
            drawn = wj.noisy_weights(key, variables, wj.GroupLasso(0.1, mode="multiplicative"))
            return linen.apply(variables, x, noise_key=key), drawn

        assert pruned.dot_general.kept[...].sharding == layer.kernel[...].sharding
        outputs = nnx.jit(lambda model, x: model(x))(pruned, x)
        return jax.device_get((strength, report, outputs, functional(variables, x)))

    layer = nnx.Linear(6, 4, rngs=nnx.Rngs(0))
    expected = use_tools(layer, X)
    layer.kernel.set_value(put(layer.kernel[...], mesh, None, "model"))
    with jax.set_mesh(mesh) if current else contextlib.nullcontext():
        found = use_tools(layer, put(X, mesh, "data"))
    chex.assert_trees_all_close(found, expected, rtol=1e-4, atol=1e-5)


ROWS = RNG.normal(size=(22, 6)).astype("f")
LABELS = (ROWS[:, 0] > 0).astype(int)
OPTIONS = {"optimizer": optax.sgd(0.1, momentum=0.5), "epochs": 3, "key": 0}
METRICS = {"spread": lambda outputs, y: outputs.std()}


def normalised():
    rngs = nnx.Rngs(0)
    layers = [nnx.Linear(6, 4, rngs=rngs), nnx.BatchNorm(4, rngs=rngs), nnx.Linear(4, 2, rngs=rngs)]
    return wj.convert(nnx.Sequential(*layers), {"layers/0": MULTIPLICATIVE}, rngs=rngs)


def assert_same_fit(found, expected):
    def outcome(run):
        weights = nnx.state(run.model, (nnx.Param, nnx.BatchStat))
        return jax.device_get((weights, run.optimizer_state, run.history, run.step))

    chex.assert_trees_all_close(outcome(found), outcome(expected), rtol=1e-3, atol=1e-5)


def fit_in_sevens(model, x, y, **options):
    """Batches of 7, 7, 7 and 1 rows do not divide by the devices, and nor do all those scored."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(scoring, "batch_rows", lambda *_: 15)
        return wj.fit(
            model, x, y, batch_size=7, validation=(x, y), metrics=METRICS, **OPTIONS | options
        )


@pytest.fixture(scope="module")
def on_one_device():
    return fit_in_sevens(normalised(), ROWS, LABELS)


@on_mesh
def test_data_parallel_training_changes_no_result(on_one_device):
    half = fit_in_sevens(normalised(), ROWS, LABELS, devices=jax.devices(), epochs=1)
    run = fit_in_sevens(normalised(), ROWS, LABELS, devices=jax.devices(), resume=half)
    assert_same_fit(run, on_one_device)
    leaves = jax.tree.leaves((nnx.state(run.model), run.optimizer_state))
    assert not any(leaf.committed or len(leaf.devices()) > 1 for leaf in leaves)


@on_mesh
def test_a_large_model_takes_every_accelerator_and_a_small_one_does_not(monkeypatch):
    monkeypatch.setattr(placement, "on_cpu", lambda: False)
    chosen = []

    def stop(compiled, *_):
        chosen.append(compiled.placement.row_shards)
        raise InterruptedError

    monkeypatch.setattr("whiteout_jax.train.compiled.CompiledFit.member", stop)
    small, large = (nnx.Linear(6, width, rngs=nnx.Rngs(0)) for width in (2, 2**16))
    x = np.ones((2**15, 6), "f")
    pinned = jax.device_put(x, jax.devices()[1])
    for model, rows, batch_size in (
        (small, x, None),
        (large, x, None),
        (large, x, 8),
        (large, pinned, None),
    ):
        with pytest.raises(InterruptedError):
            wj.fit(model, rows, np.zeros(len(x), int), batch_size=batch_size, **OPTIONS)
    assert chosen == [1, 4, 1, 1]


@on_mesh
@pytest.mark.parametrize("axes", ["Explicit", "Auto"])
def test_a_sharded_model_trains_on_uneven_batches_of_sharded_rows(axes, on_one_device):
    mesh, model = make_mesh(axes), normalised()
    kernel = model.layers[0].kernel
    kernel.set_value(put(kernel[...], mesh, None, "model"))
    run = fit_in_sevens(model, put(ROWS, mesh, "data"), LABELS)
    assert_same_fit(run, on_one_device)
    for trained in (nnx.state(run.model), run.optimizer_state[0].trace):
        assert trained["layers"][0]["kernel"][...].sharding.spec == P(None, "model")


@on_mesh
def test_a_tensor_parallel_transformer_trains_on_sharded_batches_and_streams():
    mesh, noise = make_mesh("Explicit"), {"up": wj.Whiteout(0.1)}
    plain = wj.convert(Transformer(), noise, rngs=nnx.Rngs(1))
    model = wj.convert(shard(Transformer(explicit=True), mesh), noise, rngs=nnx.Rngs(1))
    labels, tokens = np.where(TOKENS > 1, TOKENS, -100), put(TOKENS, mesh, "data")
    options = OPTIONS | {"batch_size": 8}
    run = wj.fit(model, tokens, labels, validation=[(tokens, labels)], **options)
    assert_same_fit(run, wj.fit(plain, TOKENS, labels, validation=[(TOKENS, labels)], **options))


@on_mesh
def test_each_device_takes_its_own_rows_of_a_streamed_batch():
    seen = []

    def loss(outputs, y):
        jax.debug.inspect_array_sharding(outputs, callback=seen.append)
        return (outputs[:, 0] - y) ** 2

    batches = [(ROWS[:8], ROWS[:8, 0]), (ROWS[8:15], ROWS[8:15, 0])]
    model = wj.MLP((6, 1), noise=wj.Whiteout(0.1), rngs=nnx.Rngs(0))
    run = wj.fit(model, batches, loss=loss, devices=jax.devices(), **OPTIONS)
    assert seen[0].shard_shape((8, 1)) == (2, 1)
    assert_same_fit(run, wj.fit(model, batches, loss="squared_error", **OPTIONS))
