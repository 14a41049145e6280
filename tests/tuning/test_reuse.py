"""A later call traces once, a prepared one not at all, and neither is ever stale."""

import os
import pickle
import types

import cloudpickle
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import whiteout_jax as wj
from whiteout_jax.train import programs

X = np.random.default_rng(0).normal(size=(32, 4)).astype("f")
Y = (X[:, 0] > 0).astype(int)
GRID = wj.grid(wj.Whiteout, sigma2=[0.01, 0.1], gamma=[0.5, 1.0])
OPTIONS = {"epochs": 10, "folds": 2, "key": 0}


def build(noise, rngs):
    return wj.MLP((4, 2), noise=noise, rngs=rngs)


def sweep(model=build, grid=GRID, x=X, rate=0.1, **changes):
    options = {"optimizer": optax.sgd(rate), "chunk_size": 2, **OPTIONS, **changes}
    return wj.sweep(model, grid, x, Y, **options)


def test_a_later_sweep_traces_once_and_a_prepared_one_never(compilations):
    built = []

    def counted(noise, rngs):
        built.append(None)
        return build(noise, rngs)

    run = wj.prepare_sweep(counted, optimizer=optax.sgd(0.1), chunk_size=2)
    run(GRID, X, Y, **OPTIONS)
    other = wj.grid(wj.Whiteout, sigma2=[0.2, 0.3], gamma=[0.7, 0.9])
    before = len(built)
    with compilations() as compiled:
        prepared = run(other, -X, Y, epochs=7, folds=2, key=5)
        assert len(built) == before
        plain = sweep(lambda *args: counted(*args), other, -X, epochs=7, key=5)
    assert len(built) == before + 1 and not compiled
    assert prepared.metrics.equals(plain.metrics)
    with pytest.raises(ValueError, match="label"):
        run(other, X, Y + 5, **OPTIONS)
    copy = pickle.loads(cloudpickle.dumps(run))
    assert copy(other, -X, Y, epochs=7, folds=2, key=5).metrics.equals(plain.metrics)


def test_a_later_map_of_trials_traces_once():
    traces = []

    def trial(value, key):
        traces.append(None)
        return 3 * value

    wj.map_trials(trial, [1.0, 2.0], key=0)
    traces.clear()
    assert wj.map_trials(trial, [3.0, 4.0], key=0).values.ravel().tolist() == [9, 12]
    assert len(traces) == 1


def test_a_change_that_shows_only_in_one_folds_shapes_or_in_a_name_is_seen():
    def scores(name, special):
        metric = {name: lambda outputs, y: jnp.float32(special if len(y) == 12 else 0)}
        folds = [(range(16), range(16, 32)), (range(16), range(20, 32))]
        return sweep(grid=GRID[:1], metrics=metric, folds=folds).metrics[name].values.ravel()

    assert scores("a", 1).tolist() == [0, 1]
    assert scores("a", 2).tolist() == scores("b", 2).tolist() == [0, 2]


def test_a_trace_is_dropped_when_its_array_is_overwritten():
    def total(table, values):
        out = wj.map_trials(lambda s, key: (s * table).sum() + 0.5, values, key=0, chunk_size=2)
        return out.values.ravel().tolist()

    first, second = np.ones(5000, "f"), np.ones(5000, "f")
    assert total(first, [1.0]) == [5000.5]
    assert total(second, [1.0, 2.0]) == [5000.5, 10000.5]  # Another program of the same code.
    second *= 3
    programs._jitted.cache_clear()  # As in a long session. It is compiled anew.
    assert total(first, [1.0, 2.0]) == [5000.5, 10000.5]


def test_a_prepared_sweep_follows_a_changed_variable():
    config = types.SimpleNamespace(rate=0.1)
    run = wj.prepare_sweep(build, optimizer=lambda _: optax.sgd(config.rate), chunk_size=2)
    assert run(GRID, X, Y, **OPTIONS).metrics.equals(sweep().metrics)
    config.rate = 0.2
    slower = run(GRID, X, Y, **OPTIONS, callback=lambda *_: setattr(config, "rate", 0.1))
    assert slower.metrics.equals(sweep(rate=0.2).metrics)
    assert run(GRID, X, Y, **OPTIONS).metrics.equals(sweep().metrics)


def test_a_prepared_sweep_never_mixes_old_code_with_new(monkeypatch):
    def optimizer(_):
        return optax.sgd(float(os.getenv("RATE")))

    monkeypatch.setenv("RATE", "0.1")
    run = wj.prepare_sweep(build, optimizer=optimizer, chunk_size=2)
    run(GRID, X, Y, **OPTIONS)
    monkeypatch.setenv("RATE", "0.2")
    with pytest.raises(ValueError, match="outside Python"):
        run(GRID, X[:8], Y[:8], **OPTIONS)


def test_the_callers_precision_reaches_a_program_that_was_traced_before():
    def trial(value, key):
        return jnp.asarray(value, float)

    assert wj.map_trials(trial, [1.0], key=0).dtype == np.float32
    with jax.enable_x64():
        assert wj.map_trials(trial, [1.0], key=0).dtype == np.float64
