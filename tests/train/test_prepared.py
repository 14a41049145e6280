"""A prepared fit gives what `fit` gives, traces only when it must, and is never stale."""

import collections
import dataclasses
import functools
import sys
import types
from contextlib import nullcontext

import chex
import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pandas as pd
import pytest
from flax import nnx

import whiteout_jax as wj
from whiteout_jax.programs.traces import without_key_type
from whiteout_jax.train import prepared
from whiteout_jax.train.captured import captured, captured_by_model

SGD = optax.sgd(0.1)
SCALE = 1.0
config = types.ModuleType("my_config")


@pytest.fixture
def traces(monkeypatch):
    """Grows by one for each new trace."""
    seen, compiled = [], prepared.CompiledFit
    monkeypatch.setattr(prepared, "CompiledFit", lambda *args: seen.append(1) or compiled(*args))
    return seen


class Head(nn.Module):
    @nn.compact
    def __call__(self, x):
        return nn.Dense(3)(x)


def outcome(run):
    return jax.tree.map(without_key_type, nnx.to_pure_dict(nnx.state(run.model))), run.history


@pytest.mark.parametrize("kind", ["nnx", "linen"])
def test_new_values_give_the_plain_fit_with_no_new_trace(kind, blobs, traces):
    def build(sigma2, seed):
        if kind == "linen":
            return wj.convert_linen(Head(), wj.Whiteout(sigma2))
        return wj.convert(
            nnx.Linear(6, 3, rngs=nnx.Rngs(seed)), wj.Whiteout(sigma2), rngs=nnx.Rngs(0)
        )

    (x, y), train = blobs, wj.prepare_fit(optimizer=SGD)
    train(build(0.1, 0), x, y, epochs=2, key=0)
    run = train(build(0.3, 1), x[::-1] * 2, y[::-1], epochs=4, key=1)
    assert len(traces) == 1
    plain = wj.fit(build(0.3, 1), x[::-1] * 2, y[::-1], optimizer=SGD, epochs=4, key=1)
    chex.assert_trees_all_close(outcome(run), outcome(plain), atol=1e-6)
    with pytest.raises(ValueError, match="labels 0 to 2"):
        train(build(0.3, 1), x, y + 1, epochs=1, key=0)


def test_only_a_brief_fit_that_is_not_prepared_compiles_quickly(blobs, monkeypatch):
    def stop(*_, **__):
        raise InterruptedError

    def compiles_quickly(train, epochs):
        asked = []
        monkeypatch.setattr(prepared, "compiling_quickly", lambda: asked.append(1) or nullcontext())
        with pytest.raises(InterruptedError):
            train(nnx.Linear(6, 3, rngs=nnx.Rngs(0)), *blobs, epochs=epochs, key=0)
        return bool(asked)

    monkeypatch.setattr(prepared.Trainer, "train", stop)
    fit = functools.partial(wj.fit, optimizer=SGD)
    assert compiles_quickly(fit, 100) and not compiles_quickly(fit, 10**6)
    assert not compiles_quickly(wj.prepare_fit(optimizer=SGD), 100)


@dataclasses.dataclass
class Settings:
    factor: float

    __hash__ = object.__hash__


class Scaled(nnx.Module):
    def __init__(self, settings):
        self.w, self.settings = nnx.Param(jnp.ones(())), settings

    def __call__(self, x):
        return self.w[...] * x * self.settings.factor * SCALE


def test_whatever_changes_the_program_changes_the_answer(monkeypatch, traces):
    extra, settings, x = np.ones(1, "f"), Settings(1.0), np.ones((2, 1), "f")
    train = wj.prepare_fit(optimizer=SGD, loss=lambda outputs, y: (outputs * extra).sum(1))

    def first_loss(x=x):
        return train(Scaled(settings), x, x, epochs=1, key=0).history["loss"].item()

    assert first_loss() == first_loss() == 1 and len(traces) == 1
    extra[0] = 2
    assert first_loss() == 2
    settings.factor = 3.0
    assert first_loss() == 6
    monkeypatch.setattr(sys.modules[__name__], "SCALE", 5.0)
    assert first_loss() == 30
    assert first_loss(np.ones((2, 2), "f")) == 60


def test_an_objective_that_reads_the_model_being_passed_sees_its_new_weights():
    def distance_from_anchor(model, batch, key):
        return (model.w[...] - anchor.w[...]) ** 2 + model.w[...]

    anchor, x = Scaled(Settings(1.0)), np.ones((2, 1), "f")
    train = wj.prepare_fit(optimizer=SGD, objective=distance_from_anchor)
    for expected in (1.0, 0.9):
        run = train(anchor, x, epochs=1, key=0)
        assert run.history["loss"].item() == pytest.approx(expected)
        anchor = run.model


class Slotted:
    __slots__ = ("rate",)
    default = 0.0


def imports_its_rate():
    from my_config import rate

    return rate


def changes():
    """Each is a function, and a change to something that it reads."""
    items, table, space, slotted = [1], {"a": {"b": 1}}, types.SimpleNamespace(a=1), Slotted()
    teacher, rate, slotted.rate, config.rate = nnx.Linear(1, 1, rngs=nnx.Rngs(0)), 1, 1, 1

    queue, series, buffer = collections.deque(), pd.Series([1.0]), bytearray()

    def rebind():
        nonlocal rate
        rate += 1

    yield lambda: items, lambda: items.append(1)
    yield lambda table=table: table, lambda: table["a"].update(b=True)
    yield functools.partial(print, space), lambda: setattr(space, "a", 2)
    yield lambda: slotted, lambda: setattr(slotted, "rate", 2)
    yield lambda: slotted, lambda: setattr(Slotted, "default", Slotted.default + 1)
    yield lambda: [config.rate for _ in "nested"], lambda: setattr(config, "rate", 2)
    yield lambda: queue, lambda: queue.append(1)
    yield lambda: series, lambda: series.__setitem__(0, 2.0)
    yield lambda: series, lambda: setattr(series, "index", ["relabelled"])
    yield lambda: buffer, lambda: buffer.append(1)
    yield functools.partial(lambda module: module.rate, config), lambda: setattr(config, "rate", 3)
    yield imports_its_rate, lambda: setattr(config, "rate", 4)
    yield teacher.__call__, lambda: teacher.kernel.set_value(jnp.zeros((1, 1)))
    yield optax.adam(lambda step: rate), rebind
    yield jax.tree.structure(wj.scheduled(wj.Whiteout(), lam=lambda step: rate)), rebind


def test_the_record_sees_each_way_in_which_a_function_reads_a_value(monkeypatch):
    monkeypatch.setitem(sys.modules, "my_config", config)
    for function, change in changes():
        before = captured(function)
        assert captured(function) == before
        change()
        assert captured(function) != before


def test_the_record_sees_jaxs_settings_and_gives_up_safely():
    before = captured()
    with jax.default_matmul_precision("highest"):
        assert captured() != before
    huge = list(range(100_000))
    assert captured(huge) != captured(huge)


def test_models_that_are_built_alike_have_one_record():
    def build(seed):
        rngs = nnx.Rngs(seed)
        layers = [nnx.Conv(2, 2, 1, rngs=rngs), jax.nn.relu, nnx.Dropout(0.1, rngs=rngs)]
        layers += [nnx.MultiHeadAttention(1, 2, rngs=rngs), wj.MLP((2, 2), rngs=rngs)]
        return wj.convert(nnx.Sequential(*layers), wj.Whiteout(seed), rngs=rngs)

    first, second = (captured_by_model(model, nnx.state(model)) for model in map(build, (0, 1)))
    assert first == second
