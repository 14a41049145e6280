"""`methods=` takes the same things in `compare` and in `run_experiment`."""

import functools

import numpy as np
import pytest

import whiteout_jax as wj

LINEAR = wj.Recipe(hidden=0, epochs=40, folds=2, variants=1, rounds=1)
CONFIG = {
    "data": {"source": "teacher", "sizes": [6, 3]},
    "network": {"hidden": []},
    "training": {"epochs": 30, "learning_rate": 0.1},
    "splits": {"train_rows": 40, "test_rows": 200},
    "methods": {},
    "repetitions": 2,
}


@pytest.fixture
def problem():
    x = np.random.default_rng(0).normal(size=(90, 6))
    return wj.Problem.from_arrays(x, x[:, 2] > 0, task="classification")


def test_compare_applies_a_noise_as_it_is_and_chooses_from_a_grid(problem):
    own = {"drowned": wj.Jitter(1e4), "grid": wj.grid(wj.Jitter, sigma=[1e4, 0.1])}
    comparison = wj.compare(problem, LINEAR, rivals=[], methods=own, repeats=1)
    accuracy = comparison.methods.accuracy
    assert accuracy["grid"] > 0.9 > 0.7 > accuracy["drowned"]


def test_an_experiment_tries_a_function_at_the_documented_variances():
    def jitter(variance):
        return wj.Jitter(variance**0.5)

    own = {"function": jitter, "list": [jitter(v) for v in (0.01, 0.03, 0.1, 0.3, 1, 3)]}
    scores = wj.run_experiment(CONFIG, methods=own).scores.set_index("method")
    assert scores.loc["function"].to_numpy().tolist() == scores.loc["list"].to_numpy().tolist()


@pytest.mark.parametrize("methods", [{"a": "dropout"}, {"a": []}, {"a": abs}, ["dropout"]])
def test_both_refuse_anything_else_before_training(methods, problem):
    for call in (
        functools.partial(wj.compare, problem),
        functools.partial(wj.run_experiment, CONFIG),
    ):
        with pytest.raises(TypeError, match=r"must be a noise|must map a name"):
            call(methods=methods)
