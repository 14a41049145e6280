"""Under JAX_PLATFORMS=cuda there is no CPU backend, and JAX's own callbacks fail."""

import re
import types
from pathlib import Path

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx
from jax._src import xla_bridge

import whiteout_jax as wj
from whiteout_jax.nn.host import send_to_host

X = np.random.default_rng(0).normal(size=(8, 3)).astype("f")


@pytest.fixture
def no_cpu_backend(monkeypatch):
    """The default backend stays, but whoever asks for a CPU by name is refused."""
    jax.devices()
    monkeypatch.setattr(xla_bridge, "_backends", {"stand-in": xla_bridge.get_backend()})
    xla_bridge.get_backend.cache_clear()
    yield
    xla_bridge.get_backend.cache_clear()


def test_values_leave_a_scan_under_vmap_where_jaxs_callback_fails(no_cpu_backend):
    with pytest.raises(RuntimeError, match="local CPU device"):
        jax.debug.callback(print, 1)
    seen = []

    def count(start):
        return jax.lax.scan(
            lambda n, _: (n + 1 + send_to_host(seen.append, n), None), start, length=2
        )

    jax.block_until_ready(jax.jit(jax.vmap(count))(jnp.array([0, 10])))
    assert sorted(seen) == [0, 1, 10, 11]


def test_the_tools_that_report_from_a_program_need_no_cpu_backend(no_cpu_backend):
    class Step(nn.Module):
        @nn.compact
        def __call__(self, h, _):
            return nn.Dense(3)(h), None

    model = nn.scan(Step, variable_axes={"params": 0}, split_rngs={"params": True}, length=2)()
    variables = model.init(jax.random.key(0), X, None)
    assert wj.calibrate(model, variables, X, None)(0.5, share=0)["Dense_0"].lam == pytest.approx(1)
    with pytest.warns(RuntimeWarning, match="did not converge"):
        wj.fit_glm(X, X[:, 0], wj.Whiteout(0.1), max_iterations=1)


def test_a_layer_is_measured_whatever_the_model_returns():
    class Boxed(nnx.Module):
        def __init__(self):
            self.layer = nnx.Linear(3, 2, rngs=nnx.Rngs(0))

        def __call__(self, x):
            return types.SimpleNamespace(logits=self.layer(x))

    assert list(wj.calibrate(Boxed(), X)(0.1)) == ["layer"]


def test_fits_and_stored_sweeps_need_no_cpu_backend(no_cpu_backend, tmp_path):
    def build(noise, rngs):
        return wj.MLP((3, 1), noise=noise, rngs=rngs)

    options = {"optimizer": optax.sgd(0.1), "epochs": 2, "validation": (X, X[:, 0]), "key": 0}
    result = wj.sweep(
        build, [wj.Jitter(0.1)], X, X[:, 0], directory=tmp_path, keep_models=True, **options
    )
    assert np.isfinite(result.best_score)
    assert wj.fit(result.model(), X, X[:, 0], **options).epoch == 2


def test_no_module_calls_back_through_jax_or_asks_for_cpu_devices():
    asks = r"jax\.(debug\.\w+|pure_callback)\(|io_callback|buffer_callback|devices\(.*\"cpu\""
    files = Path(wj.__file__).parent.rglob("*.py")
    assert [path.name for path in files if re.search(asks, path.read_text())] == []
