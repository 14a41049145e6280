"""Memory, cores, independent jobs and shared folders, within one process."""

import os
import shutil
import sqlite3
import sys
from pathlib import Path

import chex
import jax
import jax.numpy as jnp
import joblib
import numpy as np
import optax
import pytest

import whiteout_jax as wj
from whiteout_jax.tuning import hardware, job, runs, scheduler, sizing
from whiteout_jax.tuning.chunks import Shape
from whiteout_jax.tuning.sweep import chunk_calls
from whiteout_jax.tuning.training import Training

RELEASED = Path(__file__).parents[1] / "released"
X = np.random.default_rng(0).normal(size=(32, 4)).astype("f")
Y = (X[:, 0] > 0).astype(int)
GRID = wj.grid(wj.Whiteout, sigma2=[0.01, 0.1], gamma=[0.5, 1.0])
EXHAUSTED = "RESOURCE_EXHAUSTED: Out of memory while trying to allocate 8589934592 bytes."


def build(noise, rngs):
    return wj.MLP((4, 2), noise=noise, rngs=rngs)


def sweep(trained=None, **changes):
    """Lists in `trained` the labels of each new measurement."""
    options = {"optimizer": optax.sgd(0.1), "epochs": 10, "folds": 2, "key": 0, "chunk_size": 2}
    if trained is not None:
        options["callback"] = lambda labels, metrics: trained.append(tuple(labels.values()))
    return wj.sweep(build, GRID, X, Y, **options | changes)


@pytest.fixture
def shapes_run(monkeypatch):
    """The shape of each chunk that is put on a device."""
    seen, run = [], job.Job.run
    monkeypatch.setattr(job.Job, "run", lambda self: seen.append(self._tasks.shape) or run(self))
    return seen


def test_a_scoring_pass_that_is_too_large_is_refused_before_any_step(shapes_run):
    def greedy(outputs, y):
        return jnp.sort(outputs.sum() * jnp.arange(1e6))[0]

    with pytest.raises(MemoryError, match=r"single fit needs [3-9]\.\d MiB, and 1\.0 MiB"):
        sweep(metrics={"greedy": greedy}, memory_limit=2**20, chunk_size=1)
    assert not shapes_run


def test_an_accelerators_chunk_fills_the_memory_that_the_compiler_counts(monkeypatch, shapes_run):
    def trial(value, key):
        row = value * jnp.arange(1000.0)
        for _ in range(20):  # Forty arrays, of which the compiler keeps one.
            row = jnp.sin(row) + value
        return row

    monkeypatch.setattr(hardware.Hardware, "is_cpu", False)
    monkeypatch.setattr(hardware, "allowed_cores", lambda: 1)
    wj.map_trials(trial, np.arange(2000.0), key=0, memory_limit=2_000_000)
    assert 250 <= shapes_run[0][1] <= 500  # Each fit's output takes 4,000 bytes.
    monkeypatch.setattr(sizing, "MOST_FITS_ON_AN_ACCELERATOR", 400)
    wj.map_trials(trial, np.arange(2000.0), key=0, memory_limit=10**9)
    assert shapes_run[-1] == (1, 400)


@pytest.mark.parametrize("failing", ["epochs", "_score"])
@pytest.mark.parametrize("stored", [False, True])
def test_a_failed_allocation_halves_the_chunk_and_loses_nothing(
    failing, stored, tmp_path, monkeypatch
):
    options = {"curve_points": 2, "keep_models": True, "directory": tmp_path if stored else None}
    whole = sweep(**options | {"directory": None})
    call, advance, spans, trained = runs.Chunk._call, Training.advance, [], []

    def fail_after_epoch_five(chunk, name, arguments):
        state = arguments[0]
        if name != failing or chunk.shape.fits == 1 or np.max(state.step) < 5:
            return call(chunk, name, arguments)
        if name == "epochs":  # As XLA does, it uses up the donated state before it fails.
            jax.tree.map(lambda array: array.delete(), state)
        raise jax.errors.JaxRuntimeError(EXHAUSTED)

    def watch(training, run, state, first, last):
        state = advance(training, run, state, first, last)
        spans.append(0 if run.is_dry else run.shape.fits * (last - first))
        return state

    monkeypatch.setattr(job, "CHECKPOINT_SECONDS", 0 if failing == "epochs" else 1000)
    monkeypatch.setattr(job, "_MOST_TIME_SAVING", np.inf)
    monkeypatch.setattr(runs.Chunk, "_call", fail_after_epoch_five)
    monkeypatch.setattr(Training, "advance", watch)
    result = sweep(trained, **options)
    np.testing.assert_allclose(result.curves.loss, whole.curves.loss, atol=1e-5)
    chex.assert_trees_all_close(result.state(3), whole.state(3), atol=1e-5)
    assert sum(spans) == 8 * 10  # No epoch of any fit was repeated.
    assert len(trained) == len(set(trained)) == 16
    assert not list(tmp_path.glob("checkpoint-*"))


def test_a_compilation_that_runs_out_of_memory_halves_the_chunk(monkeypatch, shapes_run):
    def needed(compiled):
        if compiled.out_info[0].shape[1] > widest:
            raise jax.errors.JaxRuntimeError(EXHAUSTED)
        return 1

    def run(offset):
        return wj.map_trials(lambda s, key: s + offset, np.arange(16.0), key=0, chunk_size=4)

    monkeypatch.setattr(scheduler.sizing, "bytes_needed", needed)
    widest = 2
    np.testing.assert_array_equal(run(0.25)[:, 0], np.arange(16) + 0.25)
    assert set(shapes_run) == {(1, 2)}
    widest = 0
    with pytest.raises(MemoryError, match="single fit ran out"):
        run(0.75)


def test_xlas_own_failure_to_allocate_is_recognised():
    def trial(value, key):
        return value * jnp.arange(2**20, dtype="f") + jnp.arange(2**27, dtype="f")[:, None]

    with pytest.raises(MemoryError, match="single fit ran out"):  # More than any address space.
        wj.map_trials(trial, [1.0], key=0, memory_limit=2**60)


def test_the_programs_of_a_chunk_can_be_had_at_any_width(compilations):
    options = {"optimizer": optax.sgd(0.1), "epochs": 1, "folds": 2, "key": 0}
    chunk_calls(Shape(1, 1), build, GRID, X, Y, **options)
    with compilations() as compiled:
        calls = chunk_calls(Shape(2, 10**6), build, GRID, X, Y, **options)
    assert list(calls) == ["_start", "epochs", "_score"] and not compiled
    state, _ = jax.eval_shape(calls["epochs"].function, *calls["epochs"].arguments)
    assert state.step.shape == (2, 10**6)


CGROUPS = {
    "v2, limited by a parent": {
        "proc/self/cgroup": "0::/job/step\n",
        "sys/fs/cgroup/job/memory.max": "9000\n",
        "sys/fs/cgroup/job/memory.current": "5000\n",
        "sys/fs/cgroup/job/memory.stat": "anon 2000\nactive_file 1000\ninactive_file 2000\n",
        "sys/fs/cgroup/job/step/memory.max": "max\n",
    },
    "v1, within a container": {
        "proc/self/cgroup": "5:cpu,cpuacct:/docker/a1\n4:memory:/docker/a1\n0::/\n",
        "sys/fs/cgroup/memory/memory.limit_in_bytes": "9000\n",
        "sys/fs/cgroup/memory/memory.usage_in_bytes": "5000\n",
        "sys/fs/cgroup/memory/memory.stat": "total_active_file 1000\ntotal_inactive_file 2000\n",
    },
}


@pytest.mark.parametrize("files", CGROUPS.values(), ids=CGROUPS)
def test_a_containers_memory_limit_counts_and_its_file_cache_does_not(files, tmp_path):
    assert hardware.free_host_memory(tmp_path) > 10**6  # As on a system with no control groups.
    for name, text in files.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    assert hardware.free_host_memory(tmp_path) == 7000


def test_the_threads_keep_to_joblibs_limits(monkeypatch):
    monkeypatch.setattr(joblib, "cpu_count", lambda: 16)
    monkeypatch.delenv("OMP_NUM_THREADS", raising=False)
    for n_jobs, expected in [(None, 16), (3, 3), (-2, 15), (99, 16)]:
        with joblib.parallel_config(n_jobs=n_jobs):
            assert hardware.allowed_cores() == expected
    monkeypatch.setenv("OMP_NUM_THREADS", "4")  # As in each of four of joblib's workers.
    assert hardware.allowed_cores() == 4


@pytest.mark.skipif(sys.platform != "linux", reason="needs sched_setaffinity")
def test_the_threads_keep_to_the_affinity():
    cores = os.sched_getaffinity(0)
    os.sched_setaffinity(0, {min(cores)})
    try:
        assert hardware.Hardware.find(None).threads == 1
    finally:
        os.sched_setaffinity(0, cores)


def test_four_independent_jobs_equal_one_run_and_write_only_their_own_files(tmp_path):
    whole, trained, written = sweep(keep_models=True), [], {}
    for index in (2, 0, 3, 1):
        result = sweep(trained, directory=tmp_path, share=(index, 4), keep_models=True)
        assert result.metrics.finished.sum() == len(trained) == 2 * len(written) + 2
        assert result.complete == (len(trained) == 8)
        if not result.complete:
            with pytest.raises(ValueError, match="without `share`"):
                _ = result.best
        for path in tmp_path.iterdir():
            assert written.setdefault(path, path.read_bytes()) == path.read_bytes()
    assert len(set(trained)) == 8 and result.best == whole.best
    np.testing.assert_allclose(wj.open_sweep(tmp_path).loss, whole.metrics.loss, atol=1e-5)
    np.testing.assert_allclose(result.model(fold=1)(X), whole.model(fold=1)(X), atol=1e-5)


def test_a_search_goes_on_by_a_round_each_time_that_the_jobs_are_run(tmp_path):
    options, trained = {"search": wj.Halving(2, 2), "select": "loss"}, []
    whole = sweep(**options)
    results = [sweep(trained, directory=tmp_path, share=(i, 2), **options) for i in (0, 1, 0)]
    assert [result.complete for result in results] == [False, False, True]
    np.testing.assert_allclose(results[-1].curves.loss, whole.curves.loss, atol=1e-5)
    assert len(trained) == len(set(trained)) == 8 + 4


def test_other_jobs_trials_are_nan_even_if_they_are_integers(tmp_path):
    def run(index):
        options = {"key": 0, "directory": tmp_path, "share": (index, 4)}
        return wj.map_trials(lambda s, key: jnp.int32(s), [1.0, 2.0], **options).values.ravel()

    np.testing.assert_array_equal(run(3), [np.nan, np.nan])  # There are more jobs than trials.
    np.testing.assert_array_equal(run(2), [np.nan, 2])
    assert run(0).tolist() == [1, 2] and run(1).dtype == np.int32
    idle = sweep(directory=tmp_path / "idle", share=(19, 20))
    assert idle.scores.isnull().all() and "waiting" in repr(idle)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"share": (4, 4), "directory": "any"}, "from 0"),
        ({"share": ("0", "4"), "directory": "any"}, "whole numbers"),
        ({"share": (0, 4)}, "needs a `directory`"),
        ({"directory": "s3://bucket/sweep"}, "not a local folder"),
        ({"directory": Path("gs://bucket/sweep")}, "not a local folder"),
    ],
)
def test_a_bad_share_or_folder_is_refused_before_any_work(options, message, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with pytest.raises((ValueError, TypeError), match=message):
        wj.sweep(None, GRID, None, optimizer=None, epochs=1, key=0, **options)
    with pytest.raises((ValueError, TypeError), match=message):
        wj.map_trials(None, GRID, key=0, **options)
    assert not list(tmp_path.iterdir())


def test_a_url_is_not_opened():
    with pytest.raises(ValueError, match="not a local folder"):
        wj.open_sweep(Path("gs://bucket/sweep"))
    with pytest.raises(ValueError, match="not a local folder"):
        wj.open_weights("s3://bucket/sweep", 0)


def test_a_folder_of_format_one_is_read_without_locks_even_after_a_kill(tmp_path):
    locked = shutil.copytree(RELEASED / "sweep-1-weights", tmp_path / "with ? and #")
    expected = wj.open_sweep(RELEASED / "sweep-1-weights")
    writer = sqlite3.connect(locked / "sweep-0.sqlite", isolation_level=None)
    writer.execute("PRAGMA cache_size = 1")  # So that the transaction spills into the file.
    writer.execute("BEGIN EXCLUSIVE")
    assert wj.open_sweep(locked).equals(expected)
    writer.execute("UPDATE results SET arrays = zeroblob(1000000)")
    killed = shutil.copytree(locked, tmp_path / "killed")
    writer.close()
    before = {path: path.read_bytes() for path in killed.iterdir()}
    assert list(killed.glob("*-journal")) and wj.open_sweep(killed).equals(expected)
    assert before == {path: path.read_bytes() for path in killed.iterdir()}


@pytest.mark.skipif("RESULT_BYTES" not in os.environ, reason="set RESULT_BYTES, say to 2200000000")
def test_a_huge_result_is_stored_and_read_back(tmp_path):
    size = int(os.environ["RESULT_BYTES"]) // 4

    def trial(value, key):
        return jnp.arange(size, dtype=jnp.int32) + jnp.int32(value)

    wj.map_trials(trial, [7.0], key=0, directory=tmp_path)
    stored = wj.open_sweep(tmp_path).value.values.ravel()
    assert np.array_equal(stored, np.arange(7, size + 7, dtype=np.int32))
