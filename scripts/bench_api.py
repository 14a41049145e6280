"""Each public function and estimator, cold and warm, at two sizes, beside its peer.

    python scripts/bench_api.py [CASE ...] [--data-dir DIR]

"Cold" starts with no compiled program, and "warm" is the better of two more calls. The sizes are
430 and 4,300 rows of 37 columns, to which nothing was tuned.
"""

import argparse
import functools
import tempfile
import time
import warnings
from pathlib import Path

import flax.linen as nn
import jax
import numpy as np
import optax
import pandas as pd
from flax import nnx
from sklearn import linear_model, model_selection, neural_network

import whiteout_jax as wj
from whiteout_jax import estimators
from whiteout_jax.programs.program import clear_programs

SIZES, EPOCHS, NOISE, KEY = (37, 48, 7), 100, wj.Whiteout(0.02, 0.02), jax.random.key(0)
SKLEARN = {"max_iter": 100, "n_iter_no_change": 100}


def flax_model():
    rngs = nnx.Rngs(0)
    return nnx.Sequential(nnx.Linear(37, 48, rngs=rngs), nnx.relu, nnx.Linear(48, 7, rngs=rngs))


def mlp(noise=NOISE, rngs=None):
    return wj.MLP(SIZES, activation=jax.nn.sigmoid, noise=noise, rngs=rngs or nnx.Rngs(0))


@nnx.jit
def flax_step(model, optimizer, x, y):
    def loss(model):
        return optax.softmax_cross_entropy_with_integer_labels(model(x), y).mean()

    optimizer.update(model, nnx.grad(loss)(model))


def flax_loop(x, y, adam=optax.adam(0.01)):  # noqa: B008
    model = flax_model()
    optimizer = nnx.Optimizer(model, adam, wrt=nnx.Param)
    for _ in range(EPOCHS):
        flax_step(model, optimizer, x, y)
    return nnx.state(model)


def model_cases(x, y):
    plain, small = flax_model(), mlp()
    noisy, w = wj.convert(plain, NOISE, rngs=nnx.Rngs(1)), plain.layers[0].kernel[...]
    linen = nn.Sequential([nn.Dense(48), nn.relu, nn.Dense(7)])
    variables, wrapped = linen.init(KEY, x[:1]), wj.convert_linen(linen, NOISE)
    dropout, theory, one_hot = nnx.Dropout(0.2), wj.theory, np.eye(7, dtype="f")[y]
    bits = (x > 0).astype("f")
    rbm = wj.RBM(37, 48, noise=NOISE, rngs=nnx.Rngs(0))
    encoder = wj.AutoEncoder(37, 48, input_noise=NOISE, rngs=nnx.Rngs(0))
    return {
        "a noise, no jit": (lambda: NOISE(KEY, x, w), "Dropout", lambda: dropout(x, rngs=KEY) @ w),
        "check_noise": (lambda: wj.check_noise(NOISE),),
        "convert": (lambda: wj.convert(plain, NOISE, rngs=nnx.Rngs(1)),),
        "unconvert, set_noise, list_layers": (
            lambda: (wj.unconvert(noisy), wj.set_noise(noisy, NOISE), wj.list_layers(noisy)),
        ),
        "adaptive, grouped": (
            lambda: [
                wj.convert(plain, choice, rngs=nnx.Rngs(1))
                for choice in (wj.adaptive(plain, 0.1), wj.grouped(0.1))
            ],
        ),
        "convert_linen's apply": (
            lambda: wrapped.apply(variables, x, noise_key=KEY),
            "plain",
            lambda: linen.apply(variables, x),
        ),
        "calibrate": (lambda: wj.calibrate(plain, x)(0.1),),
        "noise_report": (lambda: wj.noise_report(noisy, x),),
        "predict_with_noise": (lambda: wj.predict_with_noise(noisy, x, key=0),),
        "feature_importance": (lambda: wj.feature_importance(noisy, x),),
        "prune, sparsity": (lambda: wj.sparsity(wj.prune(noisy, fraction=0.5)),),
        "glm_penalty": (lambda: theory.glm_penalty(NOISE, x, w, family="bernoulli", exact=True),),
        "sensitivity": (lambda: theory.sensitivity(noisy, x, one_hot),),
        "five_losses": (
            lambda: theory.five_losses(noisy, x, one_hot, population=(x, one_hot), key=KEY),
        ),
        "output_moments, shrunken": (
            lambda: (theory.output_moments(small, x), theory.shrunken(small)),
        ),
        "rbm_penalty, autoencoder_penalty": (
            lambda: (
                theory.rbm_penalty(rbm, bits, bits),
                theory.autoencoder_penalty(encoder, bits),
            ),
        ),
    }


def training_cases(x, y, folder):
    noisy, small = wj.convert(flax_model(), NOISE, rngs=nnx.Rngs(1)), mlp()
    options = {"optimizer": optax.adam(0.01), "epochs": EPOCHS, "key": 0}
    fit, quantity, bits = functools.partial(wj.fit, **options), x[:, :5].sum(1), (x > 0).astype("f")
    strengths = np.geomspace(0.001, 0.3, 12)
    grid, rbm = (
        wj.grid(wj.Whiteout, sigma2=strengths),
        wj.RBM(37, 48, noise=NOISE, rngs=nnx.Rngs(0)),
    )
    network = neural_network.MLPClassifier(
        (48,), "logistic", batch_size=len(x), max_iter=EPOCHS, n_iter_no_change=EPOCHS
    )
    search = model_selection.GridSearchCV(network, {"alpha": strengths}, cv=4, refit=False)

    def trial(noise, key, x):
        return noise(key, x, x.T[:, :48]).var()

    mapped = jax.jit(jax.vmap(jax.vmap(trial, (None, 0, None)), (0, None, None)))
    prepared = wj.prepare_fit(optimizer=options["optimizer"])

    def prepared_fit():
        return prepared(noisy, x, y, epochs=EPOCHS, key=0)

    return {
        "fit": (lambda: fit(noisy, x, y), "an nnx.jit loop", lambda: flax_loop(x, y)),
        "fit, prepared": (prepared_fit, "an nnx.jit loop", lambda: flax_loop(x, y)),
        "fit, validated": (lambda: fit(noisy, x, y, batch_size=50, validation=(x, y)),),
        "fit, NoiseFree and proximal": (
            lambda: fit(small, x, y, objective=wj.NoiseFree, optimizer=wj.proximal(0.01)),
        ),
        "fit, RBM": (
            lambda: fit(rbm, bits, objective=wj.ContrastiveDivergence(), batch_size=50),
            "BernoulliRBM",
            lambda: neural_network.BernoulliRBM(48, batch_size=50, n_iter=EPOCHS).fit(bits),
        ),
        "fit_glm": (
            lambda: wj.fit_glm(x, quantity, NOISE),
            "ElasticNet",
            lambda: linear_model.ElasticNet(0.03, l1_ratio=1 / 3, tol=1e-7).fit(x, quantity),
        ),
        "fit_glm, softmax": (lambda: wj.fit_glm(x, y, NOISE, family="softmax"),),
        "fit_glm, path": (
            lambda: wj.fit_glm(x, quantity, grid),
            "lasso_path",
            lambda: linear_model.lasso_path(x, quantity, alphas=strengths / 2, tol=1e-7),
        ),
        "sweep": (
            lambda: wj.sweep(mlp, grid, x, y, **options).best,
            "GridSearchCV",
            lambda: search.set_params(n_jobs=-1).fit(x, y),
        ),
        "sweep, stored, and open_sweep": (
            lambda: (
                wj.sweep(
                    mlp, grid, x, y, directory=(new := tempfile.mkdtemp(dir=folder)), **options
                ),
                wj.open_sweep(new),
            ),
        ),
        "map_trials": (
            lambda: wj.map_trials(trial, grid, seeds=8, key=0, data=x),
            "jit of vmap",
            lambda: mapped(grid.settings, jax.random.split(KEY, 8), x),
        ),
        "grid, random_grid": (
            lambda: (
                wj.grid(wj.Whiteout, sigma2=range(len(x)), lam=range(10)),
                wj.random_grid(wj.Whiteout, 10 * len(x), key=0, sigma2=(0.1, 1)),
            ),
        ),
    }


def table_cases(x, y, folder):
    frame, quantity = pd.DataFrame(x).add_prefix("x").assign(label=y), x[:, :5].sum(1)
    frame.to_csv(path := folder / "table.csv", index=False)
    problem = wj.Problem.from_table(frame, "label")
    tuned = functools.cache(lambda: wj.tune(problem, wj.Recipe(variants=1, epochs=10)))
    saved = functools.cache(lambda: wj.write_report(tuned(), folder))
    config = {
        "data": {"source": "table", "file": str(path), "target": "label"},
        "training": {"epochs": EPOCHS, "learning_rate": 0.01},
        "splits": {"folds": 3},
        "methods": {"whiteout": {"kind": "whiteout", "sigma2": [0.003, 0.03, 0.3]}},
    }
    cases = {
        "read_table, from_table": (
            lambda: wj.Problem.from_table(wj.read_table(path), "label"),
            "read_csv",
            lambda: pd.read_csv(path),
        ),
        "write_report": (lambda: wj.write_report(tuned(), folder), None, None, tuned),
        "load_model, predict": (lambda: wj.load_model(folder).predict(frame), None, None, saved),
        "make_teacher, sample": (lambda: wj.make_teacher(SIZES, seed=0).sample(100 * len(x), 1),),
        "run_experiment": (lambda: wj.run_experiment(config),),
    }
    for kind, target in (("Classifier", y), ("Regressor", quantity)):
        peer = getattr(neural_network, f"MLP{kind}")(
            hidden_layer_sizes=(wj.Recipe.hidden,), **SKLEARN
        )
        cases[f"Whiteout{kind}"] = (
            functools.partial(getattr(estimators, f"Whiteout{kind}")().fit, x, target),
            f"MLP{kind}",
            functools.partial(peer.fit, x, target),
        )
        tuner = getattr(estimators, f"Whiteout{kind}CV")()
        cases[f"Whiteout{kind}CV"] = (functools.partial(tuner.fit, x, target),)
    return cases


def seconds(call):
    began = time.perf_counter()
    jax.block_until_ready(call())
    return time.perf_counter() - began


def cold_and_warm(call):
    clear_programs()
    cold, warm = seconds(call), seconds(call)
    warm = min(warm, seconds(call)) if warm < 2 else warm
    return f"{cold:.3g} / {warm:.2g}"


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cases", nargs="*", help="the beginnings of their names")
    parser.add_argument("--data-dir", help="also times the data sets' loaders")
    args, rows = parser.parse_args(), {}
    warnings.simplefilter("ignore")
    for size in (430, 4300):
        x, y = wj.make_teacher(SIZES, seed=0).sample(size, 1)
        with tempfile.TemporaryDirectory() as scratch:
            cases = model_cases(x, y) | training_cases(x, y, Path(scratch))
            for name, case in (cases | table_cases(x, y, Path(scratch))).items():
                if name.startswith(tuple(args.cases or [""])):
                    ours, peer_name, peer, prepare = (*case, None, None, None)[:4]
                    prepare and prepare()
                    row = rows.setdefault(name, {"peer": peer_name or ""})
                    row[f"{size} rows"] = cold_and_warm(ours)
                    row[f"peer, {size}"] = cold_and_warm(peer) if peer else ""
                    print(name, row, flush=True)
    print("Seconds, cold / warm", pd.DataFrame(rows).T.to_string(), sep="\n")
    for name in ("mnist", "cifar10", "libras", "lsvt") if args.data_dir else ():
        load = functools.partial(getattr(wj, f"load_{name}"), args.data_dir)
        print(f"load_{name}", cold_and_warm(load))


if __name__ == "__main__":
    main()
