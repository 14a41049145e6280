"""Linen models, (init, apply) pairs and models with frozen parts go through the one step."""

import pickle

import chex
import equinox as eqx
import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx, traverse_util

import whiteout_jax as wj
from whiteout_jax.train.batches import make_rows
from whiteout_jax.train.functional import as_module
from whiteout_jax.train.losses import cross_entropy
from whiteout_jax.train.objectives import Supervised
from whiteout_jax.train.step import Learner

SGD, KEY = optax.sgd(0.1), jax.random.key(0)
X = np.random.default_rng(0).normal(2, size=(24, 4)).astype(np.float32)
Y = (X[:, 0] > 2).astype(int)


class Net(nn.Module):
    @nn.compact
    def __call__(self, x, train):
        x = nn.BatchNorm(not train, momentum=0.5, name="norm")(x)
        self.sow("losses", "size", x.sum())
        return nn.Dense(2, name="head")(x)


def test_a_linen_fit_equals_the_same_steps_by_hand():
    variables = jax.jit(lambda: Net().init(KEY, X, True))()
    run = wj.fit((Net(), variables), X, Y, optimizer=SGD, epochs=3, key=0)

    @jax.jit
    def step(params, stats):
        def loss(params):
            state = {"params": params, "batch_stats": stats}
            out, new = Net().apply(state, X, True, mutable="batch_stats")
            return optax.softmax_cross_entropy_with_integer_labels(out, Y).mean(), new

        gradients, new = jax.grad(loss, has_aux=True)(params)
        return jax.tree.map(lambda w, g: w - 0.1 * g, params, gradients), new["batch_stats"]

    state = variables["params"], variables["batch_stats"]
    for _ in range(3):
        state = step(*state)
    trained = run.model.variables
    chex.assert_trees_all_close((trained["params"], trained["batch_stats"]), state, atol=1e-6)
    np.testing.assert_array_equal(run.model(X), Net().apply(trained, X, False))
    bound = as_module(Net().bind(trained), KEY, X)
    chex.assert_trees_all_equal(bound.variables, trained)


def test_a_linen_wrapper_is_swept_stored_and_resumed(tmp_path, compilations):
    def build(noise, rngs):
        return wj.convert_linen(Net(), noise)

    noises, options = [wj.Whiteout(0.0), wj.Whiteout(0.5)], {"optimizer": SGD, "epochs": 4}
    result = wj.sweep(
        build,
        noises,
        X,
        Y,
        validation=(X, Y),
        key=0,
        keep_models=True,
        directory=tmp_path,
        **options,
    )
    options["key"] = result.replicate().key
    half = wj.fit(build(noises[1], None), X, Y, **options | {"epochs": 2})
    with compilations() as compiled:
        quiet = wj.fit(build(noises[0], None), X, Y, **options)
    resumed = wj.fit(build(noises[1], None), X, Y, resume=half, **options)
    assert not compiled and not np.allclose(quiet.model(X), resumed.model(X), atol=1e-3)
    swept = pickle.loads(pickle.dumps(result)).model(1)
    chex.assert_trees_all_close(swept.variables, resumed.model.variables, atol=1e-5)
    stored = wj.open_weights(tmp_path, 1)
    for name, array in traverse_util.flatten_dict(swept.variables, sep=".").items():
        if not name.startswith("losses"):
            np.testing.assert_array_equal(stored[name], array)


def test_a_fitted_linen_model_predicts_with_its_noise_and_its_running_statistics():
    noise = wj.Whiteout(0.3)
    model = wj.fit(wj.convert_linen(Net(), noise), X, Y, optimizer=SGD, epochs=4, key=0).model
    mean, std = wj.predict_with_noise(model, X[:2], key=0, samples=1000)
    expected = np.sqrt(noise.phi(model.variables["params"]["head"]["kernel"]).sum(0))
    np.testing.assert_allclose(std, [expected] * 2, rtol=0.1)
    np.testing.assert_allclose(mean, model(X[:2]), atol=0.15 * expected.max())


def test_a_linen_model_is_never_evaluated_in_training_mode():
    class Flagged(nn.Module):
        deterministic: bool = True

        @nn.compact
        def __call__(self, x):
            return nn.Dropout(0.5, deterministic=self.deterministic)(x) * self.param(
                "w", lambda _: 1.0
            )

    for linen in (Flagged(), nn.Sequential([nn.Dropout(0.5, deterministic=False), Flagged()])):
        model = as_module((linen, {"params": {"w": 1.0, "layers_1": {"w": 1.0}}}), KEY, X)
        assert (model(X) == 0).any() and (model(X) != model(X)).any()
        model.eval()
        np.testing.assert_array_equal(model(X), X)
    always = nn.BatchNorm(use_running_average=False)
    variables = jax.eval_shape(always.init, KEY, X)
    variables = jax.tree.map(lambda like: np.ones(like.shape, like.dtype), variables)
    with pytest.raises(ValueError, match="even when it is evaluated"):
        wj.fit((always, variables), X, Y, optimizer=SGD, epochs=1, key=0)


def equinox_pair(noise):
    def apply(model, key, x):
        return jax.vmap(model if key is None else wj.noisy_weights(key, model, noise))(x)

    return (lambda key, x: eqx.nn.MLP(x.shape[1], 2, 4, 1, key=key)), apply


def test_a_pair_is_swept_as_it_is_fitted(tmp_path):
    noise, options = wj.Whiteout(0.1, mode="multiplicative"), {"optimizer": SGD, "epochs": 3}
    result = wj.sweep(
        lambda noise, rngs: equinox_pair(noise), [noise], X, Y, validation=(X, Y), key=0,
        keep_models=True, directory=tmp_path, **options,
    )  # fmt: skip
    run = wj.fit(equinox_pair(noise), X, Y, key=result.replicate().key, **options)
    trained = run.model.variables
    assert isinstance(trained, eqx.nn.MLP)
    np.testing.assert_allclose(result.model()(X), jax.vmap(trained)(X), atol=1e-5)
    stored = wj.open_weights(tmp_path, 0)["params.layers.0.weight"]
    np.testing.assert_allclose(stored, trained.layers[0].weight, atol=1e-5)


def test_a_plain_number_is_a_weight_unless_it_is_a_layers_setting():
    for rate in (0.5, jnp.float32(0.5)):  # A sweep passes it as an array.
        params = {"bias": 0.0, "dropout": eqx.nn.Dropout(rate)}
        model = as_module((lambda *_, params=params: params, print), KEY, X, setting=[rate])
        assert list(nnx.state(model, nnx.Param)["params"]) == ["bias"]


def loss_at_each_batch(model, optimizer, x, objective=None, batches=4):
    objective = objective or (lambda model, batch, key: jnp.abs(model(batch.x)).sum())
    learner = Learner(as_module(model, KEY, x), optimizer, objective)

    def step(state, key):
        return learner.step(state, make_rows(x).whole(), key)

    return jax.jit(lambda: jax.lax.scan(step, learner.start(), jax.random.split(KEY, batches)))()[1]


@pytest.mark.parametrize("kind", ["recurrent", "linen", "pair", "accumulated"])
def test_a_schedule_advances_once_for_each_optimizer_step(kind):
    """The outputs are zero but for the noise, which is on in step 1 alone."""
    noise = wj.scheduled(wj.Whiteout(), lam=lambda step: jnp.where(step == 1, 1.0, 0.0))
    still, x, rngs = optax.sgd(0.0), np.zeros((2, 5, 3), np.float32), nnx.Rngs(0)
    if kind == "recurrent":
        model = wj.convert(nnx.RNN(nnx.SimpleCell(3, 2, rngs=rngs)), noise, rngs=rngs)
        found = loss_at_each_batch(
            model, still, x, lambda m, b, _: (m(b.x) ** 2 + m(b.x) ** 2).sum()
        )
    elif kind == "linen":
        found = loss_at_each_batch(wj.convert_linen(nn.Dense(2), noise), still, x)
    elif kind == "pair":
        pair = (lambda key, x: jnp.ones(1)), (lambda w, key, x, step: w * (step == 1))
        found = loss_at_each_batch(pair, still, x)
    else:
        model = wj.MLP((3, 2), noise=noise, rngs=rngs)
        found = loss_at_each_batch(model, optax.MultiSteps(still, 2), x, batches=8)
        np.testing.assert_array_equal(found[::2] > 0, found[1::2] > 0)
        found = found[::2]
    assert (found > 0).tolist() == [False, True, False, False]


@pytest.mark.parametrize(
    ("pinned", "evaluated", "trainable", "moves"),
    [
        (True, False, nnx.Param, False),
        (True, False, nnx.PathContains(1), False),
        (False, True, nnx.PathContains(1), False),
        (False, True, nnx.Param, True),
        (False, False, nnx.PathContains(0), True),
    ],
)
def test_batch_norm_is_frozen_where_that_was_asked(pinned, evaluated, trainable, moves):
    rngs = nnx.Rngs(0)
    norm = nnx.BatchNorm(4, use_running_average=pinned, momentum=0, rngs=rngs)
    model = nnx.Sequential(norm, wj.MLP((4, 2), noise=wj.Whiteout(0.1), rngs=rngs))
    if evaluated:
        model.eval()
    learner = Learner(model, SGD, Supervised(cross_entropy), trainable)
    step = jax.jit(lambda: learner.step(learner.start(), make_rows(X, Y).whole(), KEY)[0].carried)
    np.testing.assert_allclose(step()["layers"][0]["mean"][...], X.mean(0) * moves, rtol=1e-5)
    assert not learner.model.layers[1].layers[0].hook.deterministic


def test_weights_that_bypass_their_noise_are_refused():
    class Bypass(nnx.Module):
        def __init__(self, rngs):
            self.layer = nnx.Linear(4, 2, rngs=rngs)

        def __call__(self, x):
            return x @ self.layer.kernel[...]

    def build(noise, rngs):
        return wj.convert(Bypass(rngs), noise, rngs=rngs)

    options = {"optimizer": SGD, "epochs": 1, "key": 0}
    with pytest.raises(ValueError, match="without noise"):
        wj.fit(build(wj.Whiteout(0.1), nnx.Rngs(0)), X, Y, **options)
    with pytest.raises(ValueError, match="without noise"):
        wj.sweep(build, [wj.Whiteout(0.1)], X, Y, **options)
