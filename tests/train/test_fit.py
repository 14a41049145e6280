import signal
import time

import chex
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx
from sklearn.linear_model import LinearRegression, LogisticRegression

import whiteout_jax as wj
from whiteout_jax.programs.program import Program
from whiteout_jax.programs.traces import Outline
from whiteout_jax.train import losses
from whiteout_jax.train.signals import termination_raises

ADAM = optax.adam(0.05)


def mlp(noise=None, sizes=(6, 8, 3)):
    return wj.MLP(sizes, noise=noise, rngs=nnx.Rngs(0))


def params(run):
    return nnx.state(run.model, nnx.Param)


def test_weighted_regression_equals_scikit_learn(rng):
    x, weight = rng.normal(size=(50, 3)), rng.uniform(0, 3, 50)
    y = x @ [1.0, -2.0, 0.5] + rng.normal(size=50)
    model = nnx.Linear(3, 1, rngs=nnx.Rngs(0))
    run = wj.fit(model, x, y, sample_weight=weight, optimizer=optax.sgd(0.1), epochs=500, key=0)
    expected = LinearRegression().fit(x, y, weight)
    np.testing.assert_allclose(run.model.kernel[:, 0], expected.coef_, atol=1e-4)
    assert len(run.history["loss"]) == run.epoch == 500
    assert run.history["loss"][-1] == pytest.approx(
        np.average((expected.predict(x) - y) ** 2, weights=weight), rel=1e-4
    )


@pytest.mark.parametrize("outputs", [1, 2, 3])
def test_classification_equals_scikit_learn(outputs, rng):
    x, y = rng.normal(size=(80, 2)), rng.integers(0, max(outputs, 2), 80)
    run = wj.fit(mlp(sizes=(2, outputs)), x, y, optimizer=optax.sgd(0.5), epochs=500, key=0)
    expected = LogisticRegression(C=1e9, tol=1e-9).fit(x, y).predict_proba(x)
    ours = jax.nn.sigmoid(run.model(x)) if outputs == 1 else jax.nn.softmax(run.model(x))
    np.testing.assert_allclose(ours[:, -1], expected[:, -1], atol=1e-3)


class Counter(nnx.Module):
    def __init__(self, rows):
        self.w = nnx.Param(jnp.zeros(()))
        self.seen = nnx.Variable(jnp.zeros(rows))
        self.first = nnx.Variable(jnp.zeros(rows))


@pytest.mark.parametrize("scanned", [True, False])
def test_each_row_is_used_once_an_epoch_in_a_new_order(scanned, monkeypatch):
    monkeypatch.setattr(Outline, "convolves_on_cpu", not scanned)

    def objective(model, batch, key):
        model.seen[...] = model.seen[...].at[batch.x].add(1)
        model.first[...] = model.first[...].at[batch.x[0]].add(1)
        return batch.weight @ batch.x + 0 * model.w[...]

    run = wj.fit(
        Counter(23),
        np.arange(23),
        objective=objective,
        optimizer=ADAM,
        epochs=7,
        batch_size=5,
        key=0,
    )
    np.testing.assert_array_equal(run.model.seen[...], 7)
    assert np.count_nonzero(run.model.first[...]) > 5
    np.testing.assert_allclose(run.history["loss"], 11, rtol=1e-5)


def test_padding_and_both_drivers_give_the_same_fit(blobs, monkeypatch):
    options = {"optimizer": optax.sgd(0.1), "epochs": 5, "batch_size": 16, "key": 1}
    padded = wj.fit(mlp(wj.Whiteout(0.1)), *blobs, **options)
    monkeypatch.setattr(Outline, "convolves_on_cpu", True)
    own_loss = optax.softmax_cross_entropy_with_integer_labels
    exact = wj.fit(mlp(wj.Whiteout(0.1)), *blobs, loss=own_loss, **options)
    chex.assert_trees_all_close(params(padded), params(exact), atol=1e-5)
    np.testing.assert_allclose(padded.history["loss"], exact.history["loss"], rtol=1e-4)


@pytest.mark.parametrize("batch_size", [None, 16])
def test_unrolling_changes_no_fit(batch_size, blobs, monkeypatch):
    options = {"optimizer": optax.sgd(0.1), "epochs": 9, "batch_size": batch_size, "key": 1}
    rolled = wj.fit(mlp(sizes=(6, 3)), *blobs, **options)
    monkeypatch.setattr("whiteout_jax.train.loop.UNROLL", 3)
    unrolled = wj.fit(mlp(sizes=(6, 3)), *blobs, **options)
    chex.assert_trees_all_close(params(unrolled), params(rolled), atol=1e-6)
    np.testing.assert_allclose(unrolled.history["loss"], rolled.history["loss"], rtol=1e-5)


def test_the_key_decides_the_fit_and_new_values_compile_nothing(blobs, compilations):
    def run(noise, key):
        model = mlp({0: noise})
        return params(wj.fit(model, *blobs, optimizer=optax.adam(0.05), epochs=5, key=key))

    first, legacy = run(wj.Whiteout(0.1), 0), jax.random.PRNGKey(0)
    chex.assert_trees_all_equal(first, run(wj.Whiteout(0.1), legacy))
    with compilations() as compiled:
        others = [run(wj.Whiteout(0.1), 1), run(wj.Whiteout(0.3, 0.1, 0.5), 0)]
    assert not compiled
    for other in others:
        assert not np.allclose(jax.tree.leaves(first)[0], jax.tree.leaves(other)[0])


def test_equal_programs_with_other_constants_are_not_confused():
    for fill in (1.0, 2.0):
        big = np.ones(100_000, np.float32)
        big[50_000] = fill
        assert Program(lambda index, big=big: jnp.asarray(big)[index])(50_000) == fill
        nested = jax.jit(lambda index, big=big: jnp.asarray(big)[index])
        assert Program(lambda index, f=nested: jax.lax.map(f, index[None]))(50_000) == fill


def test_every_step_has_fresh_noise_and_follows_the_schedule():
    noise = wj.scheduled(wj.Whiteout(), lam=lambda step: jnp.where(step < 4, 1.0, 0.0))
    x = np.zeros((5, 6))
    run = wj.fit(mlp(noise, (6, 1)), x, x[:, 0], optimizer=optax.sgd(0.0), epochs=6, key=0)
    assert len(set(run.history["loss"][:4])) == 4
    assert run.history["loss"][4:].tolist() == [0, 0]


def test_early_stopping_keeps_the_best_epoch(rng):
    x, y = rng.normal(size=(80, 6)), rng.integers(0, 3, 80)
    run = wj.fit(
        mlp(), x[:40], y[:40], optimizer=ADAM, epochs=500, key=0, validation=(x[40:], y[40:]),
        patience=5, metrics={"top": lambda out, y: out.max()},
    )  # fmt: skip
    held_out = run.history["val_loss"]
    assert len(held_out) == run.epoch + 5 and held_out.argmin() + 1 == run.epoch
    assert losses.cross_entropy(run.model(x[40:]), y[40:]).mean() == pytest.approx(held_out.min())
    assert set(run.history) == {"loss", "val_loss", "val_accuracy", "val_top"}


def test_batch_norm_sees_only_real_rows_and_the_model_is_not_changed(blobs):
    x, y = blobs
    rngs = nnx.Rngs(0)
    model = nnx.Sequential(nnx.BatchNorm(6, momentum=0, rngs=rngs), nnx.Linear(6, 3, rngs=rngs))
    run = wj.fit(model, x, y, optimizer=ADAM, epochs=2, batch_size=60, key=0)
    assert np.abs(x - run.model.layers[0].mean[...]).sum(1).min() < 1e-5  # The last batch: one row.
    assert not model.layers[0].mean[...].any()
    again = wj.fit(run.model, x + 9, y, optimizer=ADAM, epochs=1, batch_size=60, key=0)
    assert run.model.layers[0].use_running_average and again.model.layers[0].mean[...].min() > 5


def test_a_stream_equals_the_same_steps_by_hand(blobs):
    batches = [(blobs[0][i : i + 25], blobs[1][i : i + 25]) for i in range(0, 61, 25)]
    run = wj.fit(mlp(), lambda epoch: iter(batches), optimizer=optax.sgd(0.1), epochs=2, key=0)
    model = mlp()
    optimizer = nnx.Optimizer(model, optax.sgd(0.1), wrt=nnx.Param)
    loss = optax.softmax_cross_entropy_with_integer_labels
    step = nnx.jit(lambda m, o, x, y: o.update(m, nnx.grad(lambda m: loss(m(x), y).mean())(m)))
    for batch in batches * 2:
        step(model, optimizer, *batch)
    chex.assert_trees_all_close(params(run), nnx.state(model, nnx.Param), atol=1e-5)
    once = wj.fit(mlp(), iter(batches), optimizer=optax.sgd(0.1), epochs=1, key=0)
    assert once.history["loss"][0] == pytest.approx(run.history["loss"][0])
    with pytest.raises(ValueError, match="only once"):
        wj.fit(mlp(), iter(batches), optimizer=ADAM, epochs=2, key=0)


def test_max_norm_bounds_each_unit(blobs):
    rngs = nnx.Rngs(0)
    model = nnx.Sequential(wj.MLP((6, 4), rngs=rngs), nnx.Linear(4, 3, rngs=rngs))
    for limit in (wj.max_norm(0.5), wj.max_norm(0.5, model)):
        run = wj.fit(model, *blobs, optimizer=optax.chain(ADAM, limit), epochs=100, key=0)
        for layer in wj.list_layers(run.model):
            np.testing.assert_allclose(
                np.linalg.norm(layer.module.kernel[...], axis=0), 0.5, rtol=1e-4
            )


def test_monte_carlo_prediction_has_the_closed_form_moments(blobs):
    model, x = mlp(wj.Whiteout(0.2, mode="multiplicative")), blobs[0][:4]
    mean, std = wj.predict_with_noise(model, x, samples=3000, key=0)
    expected, variance = wj.theory.output_moments(model, x)
    assert (np.abs(mean - expected) < 4 * np.sqrt(variance / 3000)).all()
    np.testing.assert_allclose(std, np.sqrt(variance), rtol=0.1)


def test_float64_mode(blobs):
    with jax.enable_x64():
        x, y = blobs[0].astype(float), blobs[1]
        model = mlp({0: wj.Whiteout(0.01)})
        run = wj.fit(model, x, y, optimizer=ADAM, epochs=50, batch_size=32, key=0)
        assert (run.model(x).argmax(1) == y).mean() > 0.9
        result = wj.sweep(
            lambda noise, rngs: mlp({0: noise}),
            [wj.Whiteout(0.01), wj.Whiteout(0.02)],
            x,
            y,
            optimizer=ADAM,
            folds=[(np.arange(45), np.arange(45, 61))],
            epochs=50,
            key=0,
        )
        assert result.best_score > 0.7


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"x": np.full((61, 6), np.nan)}, "NaN or infinity, first in row 0"),
        ({"y": np.zeros(60, int)}, "equally many rows"),
        ({"y": np.arange(61) % 4}, "labels 0 to 2"),
        ({"y": np.zeros(61)}, "as integers"),
        ({"y": np.array(["a"] * 61)}, "must be numeric"),
        ({"sample_weight": -np.ones(61)}, "sample_weight"),
        ({"sample_weight": np.ones(61), "loss": lambda out, y: out.mean()}, "each row"),
        ({"epochs": 0}, "epochs"),
        ({"patience": 3}, "validation"),
    ],
)
def test_bad_input_names_its_cause(blobs, change, message):
    options = {"x": blobs[0], "y": blobs[1], "optimizer": ADAM, "epochs": 1, "key": 0}
    with pytest.raises(ValueError, match=message):
        wj.fit(mlp(), **{**options, **change})


def test_divergence_is_an_error(blobs):
    with pytest.raises(FloatingPointError, match="diverged"):
        wj.fit(mlp(), blobs[0], blobs[0][:, :3], optimizer=optax.sgd(1e4), epochs=50, key=0)


def test_a_resumed_fit_equals_the_uninterrupted_one(blobs):
    options = {"optimizer": ADAM, "batch_size": 16, "key": 0}
    model = mlp({0: wj.Whiteout(0.1)})
    whole, half = (wj.fit(model, *blobs, epochs=epochs, **options) for epochs in (8, 3))
    assert half.step == half.optimizer_state[0].count == 12
    resumed = wj.fit(model, *blobs, epochs=8, resume=half, **options)
    chex.assert_trees_all_equal(params(resumed), params(whole))
    np.testing.assert_array_equal(resumed.history["loss"], whole.history["loss"])
    assert repr(resumed).startswith("FitResult(MLP, epoch=8, loss=")
    with pytest.raises(ValueError, match="must be more"):
        wj.fit(model, *blobs, epochs=3, resume=half, **options)


def test_divergence_hands_back_the_last_finite_epoch(blobs):
    optimizer = optax.sgd(lambda step: jnp.where(step < 20, 0.1, jnp.nan))
    with pytest.raises(FloatingPointError, match="in epoch 21") as caught:
        wj.fit(mlp(), *blobs, optimizer=optimizer, epochs=500, key=0)
    good = wj.fit(mlp(), *blobs, optimizer=optimizer, epochs=20, key=0)
    chex.assert_trees_all_equal(params(caught.value.result), params(good))
    np.testing.assert_array_equal(caught.value.result.history["loss"], good.history["loss"])


@pytest.mark.parametrize(
    ("number", "error"), [(signal.SIGINT, KeyboardInterrupt), (signal.SIGTERM, SystemExit)]
)
def test_a_signal_hands_back_the_last_whole_epoch(blobs, number, error):
    def stream(epoch):
        yield blobs
        if epoch == 3:
            signal.raise_signal(number)

    before = signal.signal(signal.SIGINT, signal.default_int_handler)  # A background job has none.
    with pytest.raises(error) as caught:
        wj.fit(mlp(), stream, optimizer=ADAM, epochs=9, key=0)
    signal.signal(signal.SIGINT, before)
    good = wj.fit(mlp(), stream, optimizer=ADAM, epochs=3, key=0)
    chex.assert_trees_all_equal(params(caught.value.result), params(good))
    assert signal.getsignal(signal.SIGTERM) == signal.SIG_DFL


def test_a_termination_that_lands_in_a_finaliser_is_not_lost():
    class Unlucky:
        def __del__(self):
            signal.raise_signal(signal.SIGTERM)

    with pytest.raises(SystemExit), termination_raises():
        Unlucky()
        for _ in range(500):
            time.sleep(0.01)
