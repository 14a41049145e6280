import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats

import whiteout_jax as wj
from whiteout_jax.tuning import chunks, sizing

KEY = jax.random.key(7)


def test_results_equal_a_plain_loop():
    def trial(setting, key, data):
        return {
            "v": setting["a"] * jax.random.normal(key, (2,)) + data[setting["n"]],
            "n": (setting["n"],),
        }

    grid, data = wj.grid(dict, a=[1, 2.5, 4], n=[0, 1]), jnp.array([10.0, 20.0])
    out = wj.map_trials(trial, grid, seeds=3, key=KEY, data=data)
    expected = [
        [trial(s, jax.random.fold_in(KEY, seed), data)["v"] for seed in range(3)] for s in grid
    ]
    np.testing.assert_allclose(out["v"].values.reshape(6, 3, 2), expected, rtol=1e-6)
    assert out["n"][0].sel(a=2.5, seed=0).values.tolist() == [0, 1]


def test_the_last_chunk_needs_no_new_program_and_a_changed_closure_is_seen(compilations):
    scale = [1.0]

    def trial(value, key):
        return scale[0] * value**2 + 0.125

    values = np.arange(1009.0)
    wj.map_trials(lambda value, key: value, [1.0], key=KEY)
    with compilations() as compiled:
        out = wj.map_trials(trial, values, key=KEY, chunk_size=50)
    assert len(compiled) == 1
    np.testing.assert_allclose(out[:, 0], values**2 + 0.125)
    scale[0] = 0.0
    assert (wj.map_trials(trial, values, key=KEY, chunk_size=50) == 0.125).all()


def test_chunks_shrink_to_the_memory_and_a_single_misfit_is_refused():
    def trial(value, key):
        return jnp.sort(value * jnp.arange(100_000.0))[-1]

    out = wj.map_trials(trial, np.arange(40.0), key=KEY, chunk_size=40, memory_limit=3_000_000)
    np.testing.assert_allclose(out[:, 0], 99_999 * np.arange(40))
    with pytest.raises(MemoryError, match=r"needs 0\.4 MiB, and 0\.1 MiB"):
        wj.map_trials(trial, [1.0], key=KEY, memory_limit=100_000)
    with pytest.raises(MemoryError, match="single fit"):
        wj.map_trials(lambda v, key: jnp.sort(jnp.ones((10**6, 10**6)) * v), [1.0], key=KEY)


@given(st.integers(1, 40), st.integers(1, 9), st.integers(1, 50), st.integers(1, 3), st.randoms())
def test_each_wanted_fit_is_packed_exactly_once(settings, replicas, capacity, devices, random):
    todo = np.random.default_rng(random.getrandbits(32)).random((settings, replicas)) < 0.6
    todo[0, 0] = True
    shape = sizing.quickest_shape(todo.sum(0), capacity, 2 * devices)
    assert shape.rows * shape.width <= capacity
    seen = np.zeros(todo.shape, int)
    numbers = np.arange(todo.size).reshape(todo.shape)
    groups = [numbers[todo[:, r], r] for r in range(replicas) if todo[:, r].any()]
    for fits, wanted in chunks.pack(groups, shape, devices):
        assert fits.shape == (shape.rows * devices, shape.width)
        assert not np.ptp(fits % replicas, axis=1).any()  # A row holds one replica.
        np.add.at(seen.reshape(-1), fits, wanted)
    np.testing.assert_array_equal(seen, todo)


def test_grids_are_stacked_pytrees_with_labels():
    grid = wj.grid(wj.Whiteout, sigma2=[0.1, 0.4], lam=[0, 1], mode="multiplicative")
    np.testing.assert_allclose(
        jax.vmap(lambda n: n.phi(jnp.ones(())))(grid.settings), [0.1, 1.1, 0.4, 1.4], rtol=1e-5
    )
    assert grid[-1] == wj.Whiteout(0.4, 1, mode="multiplicative")
    tied = wj.map_trials(
        lambda noise, key: noise.lam, [wj.Whiteout(s, s) for s in (0.25, 0.5)], key=KEY
    )
    assert tied.sigma2.values.tolist() == tied[:, 0].values.tolist() == [0.25, 0.5]


def test_random_grids_are_log_uniform():
    grid = wj.random_grid(
        wj.Whiteout, 500, key=0, sigma2=(1e-4, 1), gamma=stats.uniform(0, 2), lam=[0.0, 1.0]
    )
    assert stats.kstest(np.log10(grid.settings.sigma2), "uniform", (-4, 4)).pvalue > 0.01
    assert set(grid.settings.lam) == {0, 1} and grid.coords["gamma"][1][3] == grid[3].gamma
