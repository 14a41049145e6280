"""What must hold on a GPU. `make gpu-report` runs this file alone, so it needs no conftest.py.

With WHITEOUT_ANY_DEVICE set, it runs on a CPU too.
"""

import os
import subprocess
import sys

import jax
import numpy as np
import optax
import pytest
from flax import nnx

import whiteout_jax as wj

pytestmark = [
    pytest.mark.gpu,
    pytest.mark.skipif(
        jax.default_backend() != "gpu" and "WHITEOUT_ANY_DEVICE" not in os.environ,
        reason="needs a GPU",
    ),
]

X = np.random.default_rng(0).normal(size=(48, 6)).astype("f")
Y = X[:, :3].argmax(1)


def build(noise, rngs):
    model = nnx.Sequential(nnx.Linear(6, 12, rngs=rngs), nnx.tanh, nnx.Linear(12, 3, rngs=rngs))
    return wj.convert(model, noise, rngs=rngs)


def losses(**options):
    grid = wj.grid(wj.Whiteout, sigma2=[0.01, 0.1], gamma=[0.5, 1.0], mode="multiplicative")
    with jax.default_matmul_precision("highest"):
        result = wj.sweep(
            build,
            grid,
            X,
            Y,
            optimizer=optax.sgd(0.1),
            epochs=20,
            folds=2,
            select="loss",
            key=0,
            **options,
        )
    return result.scores.values


def test_a_sweep_agrees_with_the_cpu_and_resumes(tmp_path):
    environment = {**os.environ, "JAX_PLATFORMS": "cpu"}
    on_cpu = [sys.executable, __file__, tmp_path / "cpu.npy"]
    with subprocess.Popen(on_cpu, env=environment):
        first = losses(directory=tmp_path / "sweep")
    np.testing.assert_allclose(first, np.load(tmp_path / "cpu.npy"), atol=1e-3)
    np.testing.assert_array_equal(losses(directory=tmp_path / "sweep"), first)


def test_the_noise_has_its_variance():
    x, w = np.ones((100_000, 3), "f"), np.array([[0.5], [-1.0], [2.0]], "f")
    outputs = jax.jit(wj.Whiteout(0.3, 0.1, 0.8))(jax.random.key(0), x, w)
    assert outputs.mean() == pytest.approx(1.5, abs=0.02)
    assert outputs.var() == pytest.approx((0.3 * abs(w) ** 1.2 + 0.1 * w**2).sum(), rel=0.02)


def test_a_measurement_reaches_the_host():
    layer = nnx.Linear(6, 3, rngs=nnx.Rngs(0))
    (noise,) = wj.calibrate(layer, X)(0.5, gamma=0.0).values()
    kernel = np.asarray(layer.kernel[...])
    like_dropout = (X**2 @ kernel**2).mean()
    assert noise.variance(X, kernel).mean() == pytest.approx(like_dropout, rel=0.02)


if __name__ == "__main__":
    np.save(sys.argv[1], losses())
