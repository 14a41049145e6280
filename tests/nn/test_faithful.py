"""What a conversion says that it did, it did."""

import functools
import os
import pickle
import subprocess
import sys

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx

import whiteout_jax as wj
from whiteout_jax.nn.passes import one_pass
from whiteout_jax.nn.silence import require_noise_is_used

KEY, X = jax.random.key(0), jnp.ones((4, 2))
NOISE = wj.Whiteout(0.1, 0.1, mode="multiplicative")


def linear(kind=nnx.Linear):
    return kind(2, 2, use_bias=False, rngs=nnx.Rngs(0))


def convert(model, noise=NOISE, seed=1, **options):
    return wj.convert(model, noise, rngs=nnx.Rngs(seed), **options)


class Bypass(nnx.Linear):
    def __call__(self, x):
        return x @ self.kernel[...]


class BypassWithArgument(nnx.Linear):
    def __call__(self, x, scale):
        return scale * x @ self.kernel[...]


class ScaledEmbed(nnx.Embed):
    def __call__(self, ids):
        return 2 * super().__call__(ids)


class Reader(nnx.Module):
    def __init__(self):
        self.called, self.read, self.spare = linear(), linear(), linear()
        self.table = nnx.Param(jnp.ones((2, 2)))

    def __call__(self, x):
        return self.called(x) @ self.read.kernel[...] @ self.table[...]


class LinenBypass(nn.Dense):
    @nn.compact
    def __call__(self, x):
        x @= self.param("kernel", self.kernel_init, (2, 2))
        return nn.Dense(2)(x) @ self.param("table", self.kernel_init, (2, 2))


def test_a_subclass_that_bypasses_its_hook_is_shown_or_refused():
    model = nnx.Sequential(linear(), linear(Bypass))
    used, skipped = wj.list_layers(convert(model))
    assert used.noise and not skipped.noise and "does not use" in skipped.obstacle
    with pytest.raises(ValueError, match="'layers/1' was selected"):
        convert(model, layers=nnx.Linear)
    with pytest.raises(ValueError, match="without their noise"):
        convert(linear(BypassWithArgument))(X, 2.0)

    linen = LinenBypass(2)
    variables = linen.init(KEY, X)
    table = wj.list_layers(wj.convert_linen(linen, NOISE), variables, X)
    assert [(a.path, bool(a.noise)) for a in table] == [("", 0), ("Dense_0", 1), ("table", 0)]
    with pytest.raises(ValueError, match="'' was selected"):
        wj.convert_linen(linen, NOISE, layers=nn.Dense).apply(variables, X, noise_key=KEY)


def test_weights_that_are_read_directly_are_shown_or_refused():
    assert "outside any layer" in str(wj.list_layers(convert(Reader()))[-1])
    require_noise_is_used(convert(Reader(), layers=["called", "spare"]), X)
    with pytest.raises(ValueError, match="weights of 'read' without noise"):
        require_noise_is_used(convert(Reader()), X)


def test_a_subclass_that_calls_super_keeps_its_code_and_pickles():
    model, ids = ScaledEmbed(3, 2, rngs=nnx.Rngs(0)), np.zeros(4000, int)
    noisy = pickle.loads(pickle.dumps(convert(model, wj.scheduled(NOISE, lam=jnp.ones_like))))
    expected = 4 * NOISE.replace(lam=1).phi(model.embedding[0])
    np.testing.assert_allclose(noisy(ids).var(0), expected, rtol=0.1)
    assert type(wj.unconvert(noisy)) is ScaledEmbed


def test_converting_again_turns_the_noise_on_and_takes_the_new_seed():
    stock = nnx.Sequential(linear(), linear())
    trained = convert(stock)
    trained(X)
    trained.eval()
    np.testing.assert_array_equal(convert(trained, seed=2)(X), convert(stock, seed=2)(X))
    partly = convert(trained, seed=2, layers="layers/0")
    np.testing.assert_array_equal(partly(X), convert(stock, seed=2)(X))


def test_settings_are_loaded_by_name():
    model = convert(linear())
    nnx.update(model, nnx.state(convert(linear(), wj.Dropout(0.5))))
    nnx.update(model, {"dot_general": {"settings": {0: np.float32(0.5)}}})
    assert wj.list_layers(model)[0].noise.sigma2 == pytest.approx(0.1)
    assert nnx.graphdef(model) == nnx.graphdef(convert(linear()))
    nnx.update(model, nnx.to_pure_dict(nnx.state(convert(linear(), wj.Whiteout(0.25)))))
    assert wj.list_layers(model)[0].noise.sigma2 == 0.25


class Cell(nnx.RNNCellBase):
    num_feature_axes = 1

    def __init__(self):
        self.dense = linear()

    def __call__(self, carry, x):
        return carry, self.dense(x)

    def initialize_carry(self, shape, rngs=None):
        return jnp.zeros(shape[:-1])


class LinenCell(nn.RNNCellBase):
    num_feature_axes = 1

    @nn.compact
    def __call__(self, carry, x):
        return carry, nn.Dense(2, use_bias=False)(x)

    def initialize_carry(self, key, shape):
        return jnp.zeros(shape[:-1])


class Unrolled(Cell):
    def __call__(self, x):
        return jnp.stack([self.dense(step) for step in x.swapaxes(0, 1)], 1)


STEPS = jnp.array([[[1.0, 0], [-1, 0], [0, 1], [1, 1]]])  # a, -a, b and a + b along time


def assert_one_matrix_a_call(first, second):
    for a, minus_a, b, both in (first[0], second[0]):
        np.testing.assert_allclose([-minus_a, both - b], [a, a], atol=1e-5)
    assert np.median(np.abs(first - second)) > 0.01


@pytest.mark.parametrize(
    "make", [lambda: nnx.RNN(Cell()), lambda: nnx.RNN(Cell(), broadcast_rngs="noise"), Unrolled]
)
def test_per_weight_holds_its_draw_across_time(make):
    noisy, call = convert(make(), wj.PerWeight(NOISE)), nnx.jit(lambda model: model(STEPS))
    assert_one_matrix_a_call(call(noisy), call(noisy))


def test_per_weight_holds_its_draw_in_linen_and_leaves_the_rest_of_a_chain_fresh():
    rnn = nn.RNN(LinenCell())
    variables, noisy = rnn.init(KEY, STEPS), wj.convert_linen(rnn, wj.PerWeight(NOISE))
    call = jax.jit(lambda key: noisy.apply(variables, STEPS, noise_key=key))
    assert_one_matrix_a_call(call(KEY), call(jax.random.key(1)))
    both = convert(Unrolled(), wj.chain(wj.Jitter(1.0), wj.PerWeight(NOISE)))
    assert len(np.unique(both(jnp.zeros((1, 3, 2))))) == 6


def test_a_schedule_advances_once_a_call_or_once_a_marked_step():
    noisy = convert(nnx.RNN(Cell()), wj.scheduled(NOISE, lam=lambda step: step))

    @nnx.jit
    def twice_in_one_step(model):
        with one_pass(model):
            model(STEPS), model(STEPS)

    noisy(STEPS)
    assert wj.list_layers(noisy)[0].noise.lam == 1
    twice_in_one_step(noisy)
    noisy.eval()
    noisy(STEPS)
    assert wj.list_layers(noisy)[0].noise.lam == 2


def test_the_linen_wrapper_is_a_static_argument_and_leaves_its_modules_alone():
    class Watched(nn.Dense):
        def __call__(self, x):
            assert bound.dot_general is None
            return super().__call__(x)

    class Outer(nn.Module):
        @nn.compact
        def __call__(self, x):
            nonlocal bound
            bound = Watched(2)
            return bound(x)

    bound, model = None, Outer()
    variables = model.init(KEY, X)
    call = jax.jit(lambda wrapped: wrapped.apply(variables, X, noise_key=KEY), static_argnums=0)
    loud, same, silent = (
        wj.convert_linen(model, {"*": wj.Whiteout(s)}, layers=[nn.Dense]) for s in (1, 1, 0)
    )
    assert loud == same and hash(loud) == hash(same)
    assert not np.allclose(call(loud), model.apply(variables, X))
    np.testing.assert_allclose(call(silent), model.apply(variables, X))


def test_noisy_weights_changes_the_kernels_and_nothing_else():
    params = {
        "conv": {"w": np.ones((2, 2)), "bias": jnp.ones((2, 1, 1)), "gain": jnp.ones(2)},
        "rest": [jnp.ones((2, 2), jnp.bfloat16), jnp.ones((2, 2), int), jax.nn.relu, "name", KEY],
    }

    def changed(noise=NOISE, **options):
        noisy = wj.noisy_weights(KEY, params, noise, **options)
        assert noisy["rest"][0].dtype == jnp.bfloat16
        pairs = zip(jax.tree.leaves_with_path(params), jax.tree.leaves(noisy), strict=True)
        name = functools.partial(jax.tree_util.keystr, simple=True, separator="/")
        return [name(path) for (path, old), new in pairs if new is not old]

    assert changed() == ["conv/w", "rest/0"]
    assert changed(layers="conv") == changed({"rest": None, "*": NOISE}) == ["conv/w"]
    assert changed(layers="*/gain") == ["conv/gain"]
    assert changed(wj.adaptive(params, 0.1, mode="multiplicative")) == changed()
    with pytest.raises(ValueError, match="mode="):
        changed(wj.Whiteout(0.1))
    with pytest.raises(ValueError, match="selects no layer"):
        changed(layers="dense")


def test_the_gradient_of_noisy_weights_is_that_of_the_penalty():
    w = jnp.full((100, 100), 0.5)
    slope = jax.grad(lambda w: (wj.noisy_weights(KEY, w, NOISE) ** 2).sum())(w).mean()
    assert slope == pytest.approx(2 * 0.5 + 0.1 + 2 * 0.1 * 0.5, rel=0.03)


def test_traced_flags_and_predictions_under_jit():
    call = jax.jit(lambda off: NOISE(KEY, X, X.T, deterministic=off))
    np.testing.assert_array_equal(call(True), X @ X.T)
    np.testing.assert_allclose(call(False), NOISE(KEY, X, X.T), rtol=1e-5)
    predict = functools.partial(wj.predict_with_noise, key=0, samples=5, transform=jnp.tanh)
    noisy = convert(linear())
    np.testing.assert_allclose(jax.jit(predict)(noisy, X), predict(noisy, X), atol=1e-5)


def test_an_elementwise_noise_of_ones_own_sees_examples_as_rows():
    class FirstInputOff(wj.Noise):
        elementwise = True

        def perturb(self, key, x, w, op):
            return x.at[:, 0].set(0), w, None

    model = wj.MLP((2, 3), noise=wj.chain(FirstInputOff()), rngs=nnx.Rngs(0))
    np.testing.assert_allclose(model(X), np.tile(model.layers[0].kernel[1], (4, 1)))


def test_numpy_integers_serve_as_axes_and_sizes():
    ours, plain = (wj.GroupLasso(1.0, whole=True, axis=a) for a in (np.arange(2)[1:], (1,)))
    assert ours == plain and hash(ours) == hash(plain)
    general = nn.DenseGeneral((np.int64(2),), axis=(np.int64(-1),))
    noisy = wj.convert_linen(general, wj.grouped(1.0))
    assert wj.list_layers(noisy, general.init(KEY, X), X)[0].noise.axis == (-2,)


def test_which_sequences_are_one_value_of_a_group_noise():
    one = wj.GroupLasso.is_one_value
    assert one("groups", [0, 0, 1]) and one("groups", np.array(list("aab")))
    assert one("K", [np.eye(2), [[1.0]]]) and not one("K", [[np.eye(2)], [2 * np.eye(2)]])
    assert not one("groups", [[0, 0, 1], [0, 1, 1]]) and not one("sigma2", [0.1, 0.2])


def test_mistakes_get_errors_that_name_the_remedy():
    with pytest.raises(TypeError, match="nor can any NNX filter"):
        convert(linear(), layers=nnx.PathContains("kernel"))
    with pytest.raises(TypeError, match="with a dropout rate"):
        convert(linear(), wj.calibrate(linear(), X))
    with pytest.raises(TypeError, match="variables and inputs"):
        wj.list_layers(wj.convert_linen(nn.Dense(3), NOISE))


SMALL_RNN = """
import jax.numpy as jnp
from flax import nnx
import whiteout_jax as wj

rnn = nnx.RNN(nnx.SimpleCell(3, 4, rngs=nnx.Rngs(0)))
noisy = wj.convert(rnn, wj.Whiteout(0.05, 0.05), rngs=nnx.Rngs(1))
print(noisy(jnp.ones((2, 5, 3))).shape)
"""


def test_a_small_rnn_compiles_under_xlas_default_flags():
    """The suite's own flags switch off the optimiser that this once sent into an endless search."""
    environment = {name: value for name, value in os.environ.items() if name != "XLA_FLAGS"}
    command = [sys.executable, "-c", SMALL_RNN]
    assert "(2, 5, 4)" in subprocess.check_output(command, env=environment, text=True, timeout=90)
