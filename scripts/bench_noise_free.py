"""Noise-free training beside sampling: speed, error, exact zeros and the feature ranking.

    python scripts/bench_noise_free.py PART [DATA_DIR [LAMBDA]]

PART is speed, error, sparsity (which writes docs/img/sparsity.png), ranking or jitter.
"""

import sys
import time

import jax
import numpy as np
import optax
from flax import nnx
from matplotlib.figure import Figure
from sklearn.linear_model import LassoCV
from sklearn.metrics import roc_auc_score

import whiteout_jax as wj
from whiteout_jax.data import folds as folding
from whiteout_jax.train import losses
from whiteout_jax.train.batches import make_rows

HIDDEN = 64


def data_sets(data_dir):
    for name in ("lsvt", "libras"):
        x, y, groups, *_ = getattr(wj, f"load_{name}")(data_dir)
        yield name, x, y, folding.join_groups(folding.copies([x], [y]), groups)


def network(x, y):
    sizes = (x.shape[1], HIDDEN, y.max() + 1)
    return lambda noise, rngs: wj.MLP(sizes, noise=noise, rngs=rngs)


def both_layers(sigma2, lam=0.1):
    return {0: wj.Whiteout(sigma2, lam), 1: wj.Whiteout(sigma2, 1.0, mode="multiplicative")}


def speed(data_dir=None, lam="0.3"):
    """Each objective takes its best learning rate, for each length of training."""
    for name, x, y, units in data_sets(data_dir):
        splits = [s for seed in range(2) for s in folding.make_folds(units, y, 5, seed)]
        grid = wj.grid(dict, rate=[0.003, 0.01, 0.03, 0.1])
        options = {"folds": splits, "standardize": True, "key": 0, "progress": False, "seeds": 2}
        for objective in (None, wj.NoiseFree):

            def run(epochs, x=x, y=y, objective=objective, options=options, grid=grid):
                def adam(setting):
                    return optax.adam(optax.cosine_decay_schedule(setting["rate"], epochs))

                def build(setting, rngs):
                    return network(x, y)(both_layers(0.01, float(lam)), rngs)

                return wj.sweep(
                    build, grid, x, y, optimizer=adam, epochs=epochs, objective=objective, **options
                )

            scores = {
                epochs: round(run(epochs).best_score, 3) for epochs in (10, 20, 40, 80, 160, 320)
            }
            spent = [seconds(run, epochs) for epochs in (10, 320)]
            step = (spent[1] - spent[0]) / 310 / 80 * 1e6
            print(
                name,
                "noise-free" if objective else "sampled",
                f"{step:.0f} us a step",
                scores,
                flush=True,
            )


def seconds(function, *args):
    began = time.perf_counter()
    jax.block_until_ready(function(*args))
    return time.perf_counter() - began


def error(data_dir=None):
    """On trained networks: the rise in the loss that noise causes, computed and simulated."""
    for name, x, y, _ in data_sets(data_dir):
        x = (x - x.mean(0)) / x.std(0)
        for hidden in ((HIDDEN,), (HIDDEN, HIDDEN)):
            noise = wj.Whiteout(0.03, 0.5, mode="multiplicative")
            model = wj.MLP((x.shape[1], *hidden, y.max() + 1), noise=noise, rngs=nnx.Rngs(0))
            model = wj.fit(
                model, x, y, objective=wj.NoiseFree, optimizer=optax.adam(0.003), epochs=40, key=0
            ).model
            plain = losses.cross_entropy(model(x), y).mean()
            computed = wj.NoiseFree(losses.cross_entropy)(model, make_rows(x, y).whole(), None)
            sampled = wj.predict_with_noise(
                model,
                x,
                samples=3000,
                key=0,
                transform=lambda out, y=y: losses.cross_entropy(out, y).mean(),
            )
            print(
                name,
                hidden,
                f"plain {plain:.4f}, computed {computed:.4f},",
                f"simulated {sampled.mean:.4f} ± {sampled.std / 3000**0.5:.4f}",
            )


def sparsity(data_dir=None):
    """Inner folds choose the strongest σ² that costs them under a point. Outer folds score it."""
    figure = Figure((8, 3), layout="tight")
    strengths = [0.0, 0.15, 0.5, 1.5, 4.0, 10.0, 25.0, 60.0]
    for axes, (name, x, y, units) in zip(figure.subplots(1, 2), data_sets(data_dir), strict=True):
        outer = folding.make_folds(units, y, 5, 0)
        inner = [
            (rows[a], rows[b])
            for rows, _ in outer
            for a, b in folding.make_folds(units[rows], y[rows], 4, 0)
        ]

        def build(sigma2, rngs, x=x, y=y):
            return network(x, y)(
                {0: wj.Whiteout(sigma2, 0.03), 1: wj.Whiteout.ridge(0.1, mode="multiplicative")},
                rngs,
            )

        optimizer = wj.proximal(optax.cosine_decay_schedule(0.03, 400), b2=0.9)
        options = {
            "optimizer": optimizer,
            "objective": wj.NoiseFree,
            "epochs": 400,
            "key": 0,
            "standardize": True,
        }
        within = (
            wj.sweep(build, strengths, x, y, folds=inner, **options)
            .scores.values.reshape(-1, 5, 4)
            .mean(2)
        )
        tested = wj.sweep(build, strengths, x, y, folds=outer, seeds=2, keep_models=True, **options)
        accuracy = tested.scores.mean("seed").values
        zeros = np.array(
            [
                [wj.sparsity(tested.model(i, fold=f).model)["layers/0"] for f in range(5)]
                for i in range(len(strengths))
            ]
        )
        chosen = [np.flatnonzero(scores >= scores[0] - 0.01).max() for scores in within.T]
        point = zeros[chosen, range(5)].mean(), accuracy[chosen, range(5)].mean()
        print(
            name, f"dense {accuracy[0].mean():.3f}; chosen {point[1]:.3f} with {point[0]:.0%} zeros"
        )
        print("   ", zeros.mean(1).round(2), accuracy.mean(1).round(3), flush=True)
        axes.plot(zeros.mean(1), accuracy.mean(1), "o-", label="each σ²")
        axes.plot(*point, "*", ms=14, label="chosen on inner folds")
        axes.set(title=name.upper(), xlabel="first-layer weights exactly zero", ylabel="accuracy")
        axes.legend(frameon=False)
    figure.savefig("docs/img/sparsity.png", dpi=110)


def ranking(data_dir=None):
    """The area under the ROC curve for telling 5 live inputs from 45 dead ones, on 150 rows."""
    targets = {
        "linear": lambda x: x[:, :5].sum(1),
        "nonlinear": lambda x: (
            x[:, 0] + x[:, 1] * x[:, 2] + 2 * np.abs(x[:, 3]) + np.sin(2 * x[:, 4])
        ),
    }
    live, grid = np.arange(50) < 5, wj.grid(wj.GroupLasso, sigma2=[0.3, 1.0, 3.0, 10.0], whole=True)

    def build(noise, rngs):
        return wj.MLP((50, 32, 1), noise={0: noise, 1: wj.Whiteout.ridge(0.1)}, rngs=rngs)

    for name, target in targets.items():
        areas = []
        for rng in map(np.random.default_rng, range(10)):
            x = rng.normal(size=(150, 50))
            y = target(x) + 0.5 * rng.normal(size=150)
            options = {
                "optimizer": wj.proximal(0.02),
                "objective": wj.NoiseFree,
                "epochs": 500,
                "key": 0,
            }
            best = wj.sweep(build, grid, x, y, **options).best
            ours = wj.feature_importance(wj.fit(build(best, nnx.Rngs(0)), x, y, **options).model, x)
            lasso = np.abs(LassoCV(cv=4).fit(x, y).coef_)
            areas.append(
                [
                    roc_auc_score(live, ours),
                    roc_auc_score(live, lasso),
                    (ours[~live] == 0).mean(),
                    (lasso[~live] == 0).mean(),
                ]
            )
        print(
            name,
            "area {:.3f} (lasso {:.3f}); dead inputs at zero {:.2f} (lasso {:.2f})".format(
                *np.mean(areas, 0)
            ),
        )


def jitter(data_dir=None):
    model = wj.MLP(
        (2, 3, 1), activation=wj.theory.gaussian_cdf, noise={0: wj.Jitter(0.5)}, rngs=nnx.Rngs(0)
    )
    model.layers[0].weight[...] *= 4
    grid = np.stack(np.meshgrid(*[np.linspace(-2, 2, 64)] * 2), -1).reshape(-1, 2).astype("f")
    graph, state = nnx.split(model)
    draws = jax.jit(lambda s, x: nnx.merge(graph, s, copy=True)(jax.numpy.tile(x, (2000, 1, 1))))
    sampled = jax.jit(lambda s, x: draws(s, x).mean(0))
    closed = jax.jit(lambda s, x: wj.theory.expected_response(nnx.merge(graph, s), x))
    gap = np.sqrt(np.mean((sampled(state, grid) - closed(state, grid)) ** 2))
    floor = np.sqrt(draws(state, grid).var(0).mean() / 2000)
    slow, quick = (min(seconds(f, state, grid) for _ in range(5)) for f in (sampled, closed))
    print(
        f"RMS error {gap:.5f}, floor {floor:.5f};",
        f"{slow * 1e3:.1f} ms against {quick * 1e3:.3f} ms: {slow / quick:.0f}x",
    )


if __name__ == "__main__":
    globals()[sys.argv[1]](*sys.argv[2:])
