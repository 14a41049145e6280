"""Devices, processes, interruptions and folders."""

import os
import runpy
import signal
import socket
import sqlite3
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
from whiteout_jax.tuning import job
from whiteout_jax.tuning.store import Store
from whiteout_jax.tuning.training import Training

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


@pytest.mark.parametrize(("devices", "names"), [(4, "mlp"), (8, "by_hand,transformer,sharded")])
def test_devices_change_no_score(devices, names, tmp_path):
    assert launch(names, tmp_path / "out.npz", JAX_NUM_CPU_DEVICES=devices).wait(300) == 0
    for name, values in np.load(tmp_path / "out.npz").items():
        np.testing.assert_allclose(values, JOBS[name](), atol=TOLERANCE)
        assert name != "transformer" or values.max() < 1  # Chance is log 6.


def test_two_processes_each_get_every_score_and_share_a_folder(tmp_path):
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    folder = tmp_path / "sweep"
    processes = [launch("mlp", tmp_path / f"{r}.npz", folder, RANK=r, PORT=port) for r in (0, 1)]
    try:
        assert [process.wait(200) for process in processes] == [0, 0]
    finally:
        for process in processes:
            process.kill()
    alone = JOBS["mlp"]()
    for values in (
        *(np.load(tmp_path / f"{r}.npz")["mlp"] for r in (0, 1)),
        wj.open_sweep(folder).loss,
    ):
        np.testing.assert_allclose(values, alone, atol=TOLERANCE)
    assert len(list(folder.glob("*.sqlite"))) == 2


def stored(folder):
    store = Store(folder)
    return store.state_epochs(), len(list(store.results()))


def test_killed_sweeps_resume_to_the_same_result(tmp_path):
    """Set KILLS and EPOCHS higher for a longer ordeal."""
    folder, rng, out = tmp_path / "sweep", np.random.default_rng(0), tmp_path / "out.npz"
    cache = {
        "JAX_COMPILATION_CACHE_DIR": tmp_path / "cache",
        "JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS": 0,
        "XLA_FLAGS": "--xla_backend_optimization_level=0",  # Slow enough to be caught running.
    }
    assert launch("long", tmp_path / "whole.npz", **cache).wait(500) == 0
    for kill in range(int(os.environ.get("KILLS", 2))):
        before, process = stored(folder), launch("long", out, folder, **cache)
        while stored(folder) == before and process.poll() is None:
            time.sleep(0.01)
        time.sleep(rng.uniform(0, 0.2))
        process.send_signal(signal.SIGINT if kill == 1 else signal.SIGKILL)
        assert process.wait(60) != 0
    assert not wj.open_sweep(folder).finished.all()
    assert launch("long", out, folder, JAX_NUM_CPU_DEVICES=2, **cache).wait(500) == 0
    np.testing.assert_allclose(
        np.load(out)["long"], np.load(tmp_path / "whole.npz")["long"], atol=TOLERANCE
    )


def test_a_full_disk_loses_nothing_and_finished_work_is_not_repeated(tmp_path, monkeypatch):
    monkeypatch.setattr(job, "CHECKPOINT_SECONDS", 0)
    connect = sqlite3.connect

    def cramped(*args, **options):
        connection = connect(*args, **options)
        connection.execute("PRAGMA max_page_count = 12")
        return connection

    with monkeypatch.context() as patch:
        patch.setattr(sqlite3, "connect", cramped)
        with pytest.raises(OSError, match="disk is full"):
            JOBS["mlp"](tmp_path, chunk_size=2)
    assert any(stored(tmp_path))
    whole = JOBS["mlp"]()
    np.testing.assert_allclose(JOBS["mlp"](tmp_path), whole, atol=TOLERANCE)
    monkeypatch.setattr(Training, "start", None)
    np.testing.assert_allclose(JOBS["mlp"](tmp_path), whole, atol=TOLERANCE)
    frame = wj.open_sweep(tmp_path).to_dataframe()
    assert frame.index.names == ["sigma2", "gamma", "seed", "fold", "epoch"]


def test_another_sweeps_folder_is_refused_by_name(tmp_path):
    same = {"build": JOBS["build"], "grid": JOBS["GRID"][:2], "x": JOBS["X"], "y": JOBS["Y"]}
    same |= {"optimizer": optax.sgd(0.1), "epochs": 2, "key": 0, "directory": tmp_path}
    wj.sweep(**same)
    before = (tmp_path / "sweep-0.sqlite").read_bytes()
    for name, change in [
        ("data", {"x": JOBS["X"] + 1}),
        ("settings", {"grid": JOBS["GRID"][1:3]}),
        ("model", {"build": lambda noise, rngs: wj.MLP((6, 8, 2), noise={0: noise}, rngs=rngs)}),
        ("model, optimizer", {"optimizer": optax.sgd(0.2)}),
        ("epochs", {"epochs": 3}),
        ("folds or key", {"key": 1}),
        ("seeds", {"seeds": 2}),
        ("standardising", {"standardize": True}),
    ]:
        with pytest.raises(ValueError, match=f"other {name}"):
            wj.sweep(**{**same, **change})
    assert (tmp_path / "sweep-0.sqlite").read_bytes() == before
    other = Store(tmp_path)
    with other.writing(other.manifests()[0], 0), pytest.raises(RuntimeError, match="Another run"):
        wj.sweep(**same)


def test_a_folder_is_refused_when_a_large_array_in_the_closure_changes(tmp_path):
    def run(table):
        wj.map_trials(lambda s, key: (s * table).sum(), [1.0], key=0, directory=tmp_path)

    run(np.arange(5000.0))
    with pytest.raises(ValueError, match="other trial code"):
        run(-np.arange(5000.0))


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


@pytest.mark.gpu
@pytest.mark.skipif(jax.default_backend() != "gpu", reason="needs a GPU")
def test_a_gpu_agrees_with_the_cpu(tmp_path):
    assert launch("mlp,by_hand,transformer", tmp_path / "cpu.npz").wait(500) == 0
    with jax.default_matmul_precision("highest"):
        for name, values in np.load(tmp_path / "cpu.npz").items():
            np.testing.assert_allclose(JOBS[name](), values, atol=1e-3)
