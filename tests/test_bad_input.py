"""Each kind of bad input works, or gets an error that says what is wrong."""

import os

import flax.linen as nn
import jax
import numpy as np
import optax
import pytest
from flax import nnx

import whiteout_jax as wj
from whiteout_jax import cli
from whiteout_jax.estimators import WhiteoutClassifier

X = np.random.default_rng(0).normal(size=(30, 4)).astype(np.float32)
Y = (X[:, 0] > 0).astype(int)
NOISE, OPTIONS = wj.Whiteout(0.1, 0.1), {"optimizer": optax.sgd(0.1), "epochs": 2, "key": 0}


def build(noise=NOISE, rngs=None):
    return wj.MLP((4, 2), noise=noise, rngs=rngs or nnx.Rngs(0))


def spoilt(array, value):
    array = array.astype(float)
    array[3] = value
    return array


LEARNERS = {
    "fit": lambda x, y: wj.fit(build(), x, y, **OPTIONS),
    "sweep": lambda x, y: wj.sweep(build, [NOISE], x, y, **OPTIONS),
    "fit_glm": lambda x, y: wj.fit_glm(x, y, NOISE, family="bernoulli"),
    "tune": lambda x, y: wj.tune(wj.Problem.from_arrays(x, y, task="classification")),
}


@pytest.mark.parametrize("learn", LEARNERS.values(), ids=LEARNERS)
def test_data_that_cannot_be_learnt_from(learn):
    for x, y, message in [
        (spoilt(X, np.inf), Y, "ow 3"),
        (X, spoilt(Y, np.nan), "ow 3"),
        (X, Y[:20], "equally many rows|each of the 30 rows"),
        (X[:0], Y[:0], "rows"),
        (X[:, 0], Y, r"shape \(\d+,\)"),
    ]:
        with pytest.raises(ValueError, match=message):
            learn(x, y)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: LEARNERS["fit_glm"](X, 0 * Y), "only one class"),
        (lambda: LEARNERS["tune"](X, 0 * Y), "only one class"),
        (lambda: wj.Problem.from_arrays(X, Y, task="classify"), "'classification' or"),
        (lambda: wj.fit(build(), X, Y / 2, loss="cross_entropy", **OPTIONS), "whole numbers"),
        (lambda: wj.fit(build(), X, Y, batch_size=6.4, **OPTIONS), "batch_size must be a whole"),
        (lambda: wj.sweep(build, [], X, Y, **OPTIONS), "grid is empty"),
        (lambda: wj.fit_glm(X, Y, []), "empty"),
        (lambda: wj.calibrate(build(), spoilt(X, np.nan)), "NaN .* sample batch"),
        (lambda: wj.feature_importance(build(), spoilt(X, np.nan)), "row 3"),
        (lambda: wj.predict_with_noise(build(), X[:, :3], key=0), "takes 4 inputs"),
        (lambda: wj.theory.sensitivity(build(), X, Y), "one-hot"),
        (lambda: wj.theory.five_losses(build(), X, Y, population=(X, Y), key=0), "one-hot"),
        (lambda: wj.theory.glm_penalty(NOISE, X, X[0], family="softmax"), "for each class"),
        (lambda: wj.GroupLasso(1.0, axis=5).phi(X), "axis 5 is out of bounds"),
        (lambda: wj.convert(build(), NOISE, rngs=jax.random.key(0)), "in nnx.Rngs"),
        (
            lambda: wj.fit(
                wj.RBM(4, 2, rngs=nnx.Rngs(0)), X, objective=wj.ContrastiveDivergence(), **OPTIONS
            ),
            "between 0 and 1",
        ),
    ],
)
def test_the_cause_is_named(call, message):
    with pytest.raises((ValueError, TypeError), match=message):
        call()


def test_a_class_rarer_than_the_folds_keeps_its_column_and_spoils_no_other():
    y = np.where(np.arange(30) == X[:, 1].argmax(), 2, Y)
    model = WhiteoutClassifier(hidden=8, epochs=40, hidden_lam=0.0).fit(X, y)
    assert model.predict_proba(X).shape == (30, 3) and model.score(X, y) > 0.8


def test_a_legacy_key_gives_the_typed_keys_result():
    layer = nn.Dense(2)
    variables = layer.init(jax.random.key(0), X)
    for call in (
        lambda key: NOISE(key, X, X[:4]),
        lambda key: wj.convert_linen(layer, NOISE).apply(variables, X, noise_key=key),
        lambda key: wj.fit(build(), X, Y, **OPTIONS | {"key": key}).history["loss"],
    ):
        np.testing.assert_array_equal(call(jax.random.PRNGKey(1)), call(jax.random.key(1)))


def test_float64_mode_changes_only_the_rounding():
    def run():
        rbm = wj.RBM(4, 2, noise=NOISE, rngs=nnx.Rngs(0))
        trained = wj.fit(rbm, X > 0, objective=wj.ContrastiveDivergence(), **OPTIONS)
        swept = wj.sweep(build, [NOISE], X.astype(float), Y, folds=2, **OPTIONS)
        return [*trained.history["loss"], *swept.metrics.loss.values.ravel()]

    with jax.enable_x64():
        wide = run()
    np.testing.assert_allclose(wide, run(), rtol=1e-4)


@pytest.mark.parametrize("obstacle", ["file", "permissions"])
def test_a_folder_that_cannot_be_written_is_refused_before_training(obstacle, tmp_path, capsys):
    out = tmp_path / "out"
    {"file": out.touch, "permissions": out.mkdir}[obstacle](0o555)
    if out.is_dir() and os.access(out, os.W_OK):
        pytest.skip("this user may write anywhere")
    with pytest.raises(OSError, match=r"Cannot write to .* Choose another folder"):
        wj.sweep(build, [NOISE], X, Y, directory=out, **OPTIONS)
    assert cli.main(["tune", "--out", str(out)]) == 1
    assert "Cannot write to" in capsys.readouterr().err


def test_a_truncated_model_is_refused(tmp_path, request):
    whole = (request.path.parent / "released/model-1/model.safetensors").read_bytes()
    for length in (0, 5, 100, len(whole) - 1):
        (tmp_path / "model.safetensors").write_bytes(whole[:length])
        with pytest.raises(ValueError, match=r"cut short\. Restore a copy"):
            wj.load_model(tmp_path)
