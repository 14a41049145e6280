"""A second call compiles nothing, and sees whatever has changed in a user's own code."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx

import whiteout_jax as wj
from whiteout_jax.nn.compiled import holds_user_code

X = np.ones((3, 1), np.float32)
RIDGE = wj.Whiteout.ridge(0.5)


def unit_weight_then(function, noise=RIDGE):
    linear = nnx.Linear(1, 1, kernel_init=nnx.initializers.ones, rngs=nnx.Rngs(0))
    return wj.convert(nnx.Sequential(linear, function), noise, rngs=nnx.Rngs(0))


def test_a_changed_activation_is_noticed_and_an_unchanged_one_compiles_nothing(compilations):
    slope = 1.0
    model = unit_weight_then(lambda u: slope * u)
    assert wj.theory.sensitivity(model, X).inputs == 3
    slope = 2.0
    assert wj.theory.sensitivity(model, X).inputs == 12
    with compilations() as seen:
        wj.theory.sensitivity(model, X)
    assert not seen


def test_a_changed_phi_is_noticed_and_may_be_differentiated():
    class Scaled(wj.GaussianNoise):
        def phi(self, w):
            return scale[0] * w * w

    def penalty(value):
        scale[0] = value
        return wj.theory.glm_penalty(Scaled(), X, jnp.ones(1), family="gaussian")

    scale = [0.0]
    assert [penalty(1.0), penalty(2.0), jax.grad(penalty)(1.0)] == [1.5, 3.0, 1.5]


class Mine(wj.Whiteout):
    pass


@pytest.mark.parametrize(
    ("function", "noise", "expected"),
    [
        (jax.nn.relu, RIDGE, False),
        (jnp.tanh, wj.chain(wj.Jitter(0.1), wj.PerConnection(RIDGE)), False),
        (lambda u: u, RIDGE, True),
        (jax.tree_util.Partial(lambda u: u), RIDGE, True),
        (functools.partial(jax.nn.leaky_relu, negative_slope=X), RIDGE, True),
        (jax.nn.relu, wj.chain(Mine(0.1)), True),
        (jax.nn.relu, wj.scheduled(RIDGE, lam=lambda step: 0.1), True),
    ],
)
def test_user_code_is_found_wherever_it_is(function, noise, expected):
    assert holds_user_code(unit_weight_then(function, noise)) == expected


def test_a_second_report_compiles_nothing_and_sees_a_changed_closure(compilations):
    gain = 1.0
    model = nnx.Sequential(lambda x: gain * x, unit_weight_then(jax.nn.relu))
    assert wj.noise_report(model, X).signal.item() == 1
    with compilations() as seen:
        assert wj.noise_report(model, 3 * X).signal.item() == 3
    assert not seen
    gain = 2.0
    assert wj.noise_report(model, X).signal.item() == 2
