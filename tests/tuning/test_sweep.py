import chex
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx
from scipy import stats
from sklearn.metrics import log_loss
from sklearn.model_selection import GroupKFold

import whiteout_jax as wj
from whiteout_jax.tuning.training import Training

SGD = optax.sgd(0.2, momentum=0.5)
GRID = wj.grid(wj.Whiteout, sigma2=[0.01, 0.1, 3.0], gamma=[0.5, 1.0])


def build(noise, rngs):
    return wj.MLP((6, 8, 3), activation=jax.nn.sigmoid, noise={0: noise}, rngs=rngs)


def run(data, grid=GRID, model=build, **options):
    return wj.sweep(model, grid, *data, **{"optimizer": SGD, "epochs": 30, "key": 0, **options})


def with_batch_norm(noise, rngs):
    return nnx.Sequential(nnx.BatchNorm(6, rngs=rngs), wj.NoisyLinear(6, 3, noise=noise, rngs=rngs))


@pytest.mark.parametrize(
    ("model", "batch_size"), [(build, None), (build, 15), (with_batch_norm, 20)]
)
def test_a_member_equals_the_same_fit_alone(blobs, model, batch_size):
    x, y = blobs
    result = run(blobs, model=model, seeds=2, batch_size=batch_size, keep_models=True)
    assert result.scores.sizes == {"sigma2": 3, "gamma": 2, "seed": 2, "fold": 4}
    for fold in (0, 3):  # Of different sizes.
        train, held, rngs, key = result.replicate(seed=1, fold=fold)
        alone = wj.fit(
            model(GRID[2], rngs),
            x[train],
            y[train],
            optimizer=SGD,
            epochs=30,
            batch_size=batch_size,
            key=key,
        ).model
        member = result.model(2, seed=1, fold=fold)
        chex.assert_trees_all_close(*(nnx.state(m, nnx.Param) for m in (alone, member)), atol=1e-4)
        scores = result.metrics.sel(sigma2=0.1, gamma=0.5, seed=1, fold=fold)
        assert scores.accuracy == pytest.approx((alone(x[held]).argmax(1) == y[held]).mean())
        assert scores.loss == pytest.approx(
            log_loss(y[held], jax.nn.softmax(alone(x[held]))), abs=1e-4
        )


def test_new_values_compile_nothing_and_chunk_size_changes_nothing(blobs, compilations):
    first = run(blobs)
    with compilations() as compiled:
        other = run(
            blobs,
            wj.grid(wj.Whiteout, sigma2=[0.2, 0.3, 0.4], gamma=[0.7, 1.2]),
            lambda n, rngs: build(n, rngs),
            epochs=9,
        )
    assert not compiled and not np.allclose(first.metrics.loss, other.metrics.loss)
    for size in (1, 4):
        np.testing.assert_allclose(
            run(blobs, chunk_size=size).metrics.loss, first.metrics.loss, atol=1e-5
        )


def test_the_best_and_the_strongest_within_one_standard_error(blobs):
    strengths = [0.001, 0.01, 0.03, 0.1, 30.0]
    result = run(blobs, wj.grid(wj.Whiteout, sigma2=strengths), seeds=2, select="loss")
    by_fold = result.scores.mean("seed").values
    means, best = by_fold.mean(1), by_fold.mean(1).argmin()
    assert result.best == wj.Whiteout(strengths[best])
    assert result.best_score == pytest.approx(means[best])
    strongest = np.flatnonzero(means <= means[best] + stats.sem(by_fold[best])).max()
    assert best < strongest < 4
    assert result.best_within_one_se == wj.Whiteout(strengths[strongest])


def test_a_diverged_fit_is_flagged_and_harms_no_neighbour(blobs):
    def sweep(rates):
        return run(
            (blobs[0], blobs[0][:, :3]), wj.grid(dict, rate=rates),
            lambda setting, rngs: wj.MLP((6, 3), rngs=rngs),
            optimizer=lambda setting: optax.sgd(setting["rate"]),
        )  # fmt: skip

    wild, tame = sweep([0.01, 1e6, 0.1]), sweep([0.01, 0.02, 0.1])
    assert wild.diverged.any(["seed", "fold"]).values.tolist() == [False, True, False]
    assert wild.scores.sel(rate=1e6).isnull().all() and wild.best == {"rate": 0.1}
    np.testing.assert_array_equal(wild.scores[[0, 2]], tame.scores[[0, 2]])
    with pytest.raises(FloatingPointError, match="diverged"):
        _ = sweep([1e5, 1e6, 1e7]).best


def test_standardising_sees_only_training_rows(blobs):
    x, y = blobs[0].astype(float) * 1e6 + 1e9, blobs[1]
    folds, outlying = [(np.arange(40), np.arange(40, 61))], x.copy()
    outlying[50:] *= 100
    clean, dirty = (
        run((a, y), folds=folds, standardize=True, keep_models=True) for a in (x, outlying)
    )
    chex.assert_trees_all_equal(*(nnx.state(r.model(0), nnx.Param) for r in (clean, dirty)))
    accuracy = (clean.model(0)(x[40:]).argmax(1) == y[40:]).mean()
    assert clean.scores[0, 0].item() == pytest.approx(accuracy) and accuracy > 0.6


@pytest.mark.parametrize("folds", [3, GroupKFold(3)])
def test_groups_stay_together_and_own_metrics_see_exact_rows(blobs, folds):
    groups = np.arange(61) % 7
    metrics = {"rows": lambda out, y: jnp.float32(len(y))}
    result = run(blobs, GRID[:1], folds=folds, groups=groups, metrics=metrics, epochs=1)
    for fold in range(3):
        train, held, *_ = result.replicate(fold=fold)
        assert not set(groups[train]) & set(groups[held])
        assert result.metrics.rows.sel(fold=fold).item() == len(held)


def test_modes_architectures_layers_rates_and_data_sets_form_one_result(blobs):
    x, y = np.stack([blobs[0], -blobs[0]]), np.stack([blobs[1], blobs[1][::-1]])
    grid = wj.grid(
        dict,
        first=wj.grid(wj.Whiteout, sigma2=[0.0, 0.1], mode=["additive", "multiplicative"]),
        second=wj.grid(wj.Whiteout, sigma2=[0.0, 0.1]),
        hidden=[4, 8],
        rate=[0.0, 0.3],
    )

    def model(setting, rngs):
        return wj.MLP(
            (6, setting["hidden"], 3), noise={0: setting["first"], 1: setting["second"]}, rngs=rngs
        )

    result = run(
        (x, y), grid, model, stacked=True, folds=2, optimizer=lambda s: optax.sgd(s["rate"])
    )
    loss = result.metrics.loss
    assert loss.dims == (
        "first_sigma2",
        "first_mode",
        "second_sigma2",
        "hidden",
        "rate",
        "dataset",
        "seed",
        "fold",
    )
    silent = loss.sel(first_sigma2=0)
    np.testing.assert_allclose(silent[0], silent[1], atol=1e-4)
    assert loss.sel(rate=0.3, dataset=0).max() < loss.sel(dataset=1).min()


def test_halving_carries_survivors_on(blobs, monkeypatch):
    grid = wj.grid(wj.Whiteout, sigma2=np.geomspace(1e-3, 10, 9))
    full = run(blobs, grid, epochs=90, curve_points=9, select="loss")
    spans, advance = [], Training.advance
    monkeypatch.setattr(
        Training, "advance", lambda *args: spans.append(args[-2:]) or advance(*args)
    )
    halved = run(blobs, grid, epochs=90, search=wj.Halving(3), select="loss")
    assert halved.curves.finished.all(["seed", "fold"]).sum("sigma2").values.tolist() == [9, 3, 1]
    measured = halved.curves.loss
    np.testing.assert_allclose(
        measured, full.curves.loss.sel(epoch=[10, 30, 90]).where(measured.notnull()), atol=1e-4
    )
    assert halved.best == full.best
    assert all(not (first < 10 < last or first < 30 < last) for first, last in spans)


def test_alternating_search_ends_on_the_best_of_its_lines(blobs):
    grid = wj.grid(wj.Whiteout, sigma2=np.geomspace(1e-3, 10, 7), gamma=[0.2, 0.6, 1.0, 1.4, 1.8])
    result = run(blobs, grid, search=wj.Alternating(), select="loss")
    mean = result.scores.mean(["seed", "fold"])
    lines = (mean.sel(sigma2=result.best.sigma2), mean.sel(gamma=result.best.gamma))
    assert all(line.notnull().all() and line.min() == mean.min() for line in lines)
    assert mean.isnull().any()


def test_a_convolution_is_stepped_from_python_and_equals_its_fit(blobs):
    def model(noise, rngs):
        return nnx.Sequential(
            wj.NoisyConv(1, 3, 6, padding="VALID", noise=noise, rngs=rngs), lambda u: u[:, 0]
        )

    x, y = blobs[0][..., None], blobs[1]
    result = run(
        (x[:40], y[:40]),
        GRID[:2],
        model,
        validation=(x[40:], y[40:]),
        batch_size=16,
        epochs=3,
        keep_predictions=True,
    )
    _, _, rngs, key = result.replicate()
    alone = wj.fit(
        model(GRID[1], rngs), x[:40], y[:40], optimizer=SGD, epochs=3, batch_size=16, key=key
    )
    np.testing.assert_allclose(result.predictions()[1], alone.model(x[40:]), atol=1e-5)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"grid": []}, "grid is empty"),
        ({"folds": 100}, "Cannot make 100 folds"),
        ({"folds": [([0, 1], [1, 2])]}, "same rows"),
        ({"select": "auc"}, "not among"),
        ({"select": "m", "metrics": {"m": max}}, "maximize"),
        ({"groups": [1, 2]}, "one label for each"),
    ],
)
def test_bad_input_names_its_cause(blobs, options, message):
    with pytest.raises(ValueError, match=message):
        run(blobs, **options)
