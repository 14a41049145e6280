"""Devices, processes, interruptions and folders."""

import os
import runpy
import signal
import socket
import subprocess
import sys
import time
from pathlib import Path

import jax
import numpy as np
import optax
import pytest
from flax import nnx

import whiteout_jax as wj
from whiteout_jax.train.batches import make_rows
from whiteout_jax.train.objectives import choose_objective
from whiteout_jax.train.step import Learner

SCRIPT = Path(__file__).with_name("jobs.py")
JOBS = runpy.run_path(str(SCRIPT))
TOLERANCE = 1e-4


def launch(*args, **environment):
    environment = {
        **os.environ,
        "JAX_PLATFORMS": "cpu",
        **{k: str(v) for k, v in environment.items()},
    }
    return subprocess.Popen(
        [sys.executable, SCRIPT, *args], env=environment, stdout=subprocess.PIPE
    )


@pytest.fixture(scope="module")
def cache(tmp_path_factory):
    """The environment that lets processes share what they compile."""
    return {
        "JAX_COMPILATION_CACHE_DIR": tmp_path_factory.mktemp("cache"),
        "JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS": 0,
    }


def test_devices_change_no_score(tmp_path):
    names = "mlp,by_hand,transformer,sharded,placed"
    assert launch(names, tmp_path / "out.npz", JAX_NUM_CPU_DEVICES=8).wait(400) == 0
    for name, values in np.load(tmp_path / "out.npz").items():
        np.testing.assert_allclose(values, JOBS[name](), atol=TOLERANCE)
        assert name != "transformer" or values.max() < 1  # Chance is log 6.


def run_two_processes(folder, *directory, **environment):
    """Returns their exit codes."""
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    processes = [
        launch("uneven", folder / f"{rank}.npz", *directory, RANK=rank, PORT=port, **environment)
        for rank in (0, 1)
    ]
    try:
        return [process.wait(400) for process in processes]
    finally:
        for process in processes:
            process.kill()


def test_two_processes_each_get_every_score_though_one_is_late(tmp_path, cache):
    """With DELAY=90, the wait is three times as long as a collective's limit."""
    folder = tmp_path / "sweep"
    assert run_two_processes(tmp_path, folder, DELAY=os.environ.get("DELAY", 1), **cache) == [0, 0]
    alone = JOBS["mlp"]()
    for rank in (0, 1):
        scores = np.load(tmp_path / f"{rank}.npz")["uneven"]
        np.testing.assert_allclose(scores, alone, atol=TOLERANCE)
    np.testing.assert_allclose(wj.open_sweep(folder).loss, alone, atol=TOLERANCE)
    assert len(list(folder.glob("*.tar"))) == 2


def test_after_a_process_is_killed_a_second_run_trains_what_is_missing(tmp_path, cache):
    folder, trained = tmp_path / "sweep", []
    survivor, killed = run_two_processes(tmp_path, folder, DIES=1, DELAY=1, HEARTBEAT=4, **cache)
    assert survivor != 0 and killed == -signal.SIGKILL
    stored = int(wj.open_sweep(folder).finished.sum())
    scores = JOBS["mlp"](folder, callback=lambda labels, metrics: trained.append(labels))
    np.testing.assert_allclose(scores, JOBS["mlp"](), atol=TOLERANCE)
    assert stored > 0 and stored + len(trained) == scores.notnull().sum()


def checkpoints(folder):
    return set(folder.glob("checkpoint-*"))


def test_a_killed_then_extended_sweep_equals_the_uninterrupted_one(tmp_path, cache):
    """Set KILLS and EPOCHS higher for a longer ordeal."""
    folder, rng, out = tmp_path / "sweep", np.random.default_rng(0), tmp_path / "out.npz"
    # Slow enough to be caught running.
    cache = {**cache, "XLA_FLAGS": "--xla_backend_optimization_level=0"}
    assert launch("extended", tmp_path / "whole.npz", **cache).wait(500) == 0
    for kill in range(int(os.environ.get("KILLS", 2))):
        before, process = checkpoints(folder), launch("long", out, folder, **cache)
        while checkpoints(folder) <= before and process.poll() is None:
            time.sleep(0.01)
        time.sleep(rng.uniform(0, 0.2))
        how = (signal.SIGKILL, signal.SIGTERM, signal.SIGKILL, signal.SIGINT)[kill % 4]
        process.send_signal(how)
        assert process.wait(60) == (143 if how == signal.SIGTERM else -how)
    assert not wj.open_sweep(folder).finished.all()
    assert launch("extended", out, folder, JAX_NUM_CPU_DEVICES=2, **cache).wait(500) == 0
    whole = np.load(tmp_path / "whole.npz")["extended"]
    np.testing.assert_allclose(np.load(out)["extended"], whole, atol=TOLERANCE)
    assert not checkpoints(folder)


def test_optimizers_as_an_axis_and_with_keys_resume(tmp_path):
    def run():
        grid = wj.grid(
            dict, optimizer=[lambda: optax.noisy_sgd(0.1, key=0), lambda: optax.sgd(0.0)]
        )
        return wj.sweep(
            lambda setting, rngs: wj.MLP((6, 2), rngs=rngs), grid, JOBS["X"], JOBS["Y"],
            optimizer=lambda setting: setting["optimizer"](), epochs=3, key=0, folds=2,
            keep_models=True, directory=tmp_path,
        )  # fmt: skip

    np.testing.assert_array_equal(*(run().model(0).layers[0].kernel for _ in range(2)))


@pytest.mark.parametrize("platform", ["cuda", "tpu"])
@pytest.mark.parametrize(
    ("objective", "optimizer"), [(None, optax.adam(0.1)), (wj.NoiseFree, wj.proximal(0.1))]
)
def test_the_step_lowers_for_accelerators_with_no_branch(platform, objective, optimizer):
    def step(noise, batch, key):
        model = JOBS["build"](noise, nnx.Rngs(key))
        learner = Learner(model, optimizer, choose_objective(objective, "cross_entropy", None))
        return learner.step(learner.start(), batch, key)

    traced = jax.jit(jax.vmap(step, (0, None, None))).trace(
        JOBS["GRID"].settings, make_rows(JOBS["X"], JOBS["Y"]).whole(), jax.random.key(0)
    )
    text = traced.lower(lowering_platforms=(platform,)).as_text()
    assert "dot_general" in text and "stablehlo.if" not in text
