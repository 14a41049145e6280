"""Folders grow, are never stale, and open without the code that made them."""

import json
import os
import shutil
import tarfile
from pathlib import Path

import jax
import numpy as np
import optax
import pytest

import whiteout_jax as wj
from whiteout_jax.data import storage
from whiteout_jax.tuning import job
from whiteout_jax.tuning.training import Training

RELEASED = Path(__file__).parents[1] / "released"
X = np.random.default_rng(0).normal(size=(32, 4)).astype("f")
Y = (X[:, 0] > 0).astype(int)


def build(noise, rngs):
    return wj.MLP((4, 2), noise=noise, rngs=rngs)


def sweep(directory, sigma2=(0.01, 0.1), gamma=(0.5, 1.0), **changes):
    """Returns the result, and the labels of the fits that it trained."""
    trained = []
    arguments = {
        "build": build,
        "grid": wj.grid(wj.Whiteout, sigma2=sigma2, gamma=gamma),
        "x": X,
        "y": Y,
        "optimizer": optax.sgd(0.1),
        "epochs": 10,
        "folds": 2,
        "key": 0,
        "chunk_size": 2,
        "callback": lambda labels, metrics: trained.append(labels),
    }
    return wj.sweep(**arguments | changes, directory=directory), trained


def contents(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir()}


def test_a_grown_sweep_trains_only_the_new_fits_and_equals_the_whole(tmp_path):
    assert len(sweep(tmp_path, keep_models=True)[1]) == 8
    larger = {"sigma2": (1.0, 0.01, 0.1), "seeds": 2, "keep_models": True}
    grown, trained = sweep(tmp_path, **larger)
    assert len(trained) == 16 and all(fit["sigma2"] == 1 or fit["seed"] == 1 for fit in trained)
    whole = sweep(None, **larger)[0]
    np.testing.assert_allclose(grown.metrics.loss, whole.metrics.loss, atol=1e-5)

    before = contents(tmp_path)
    assert not sweep(tmp_path, **larger)[1] and contents(tmp_path) == before
    assert not sweep(tmp_path)[1]  # A smaller grid hides nothing of the larger.
    np.testing.assert_array_equal(wj.open_sweep(tmp_path).loss, grown.metrics.loss)
    expected = whole.model(3, seed=1, fold=1).layers[0].weight[...]
    for setting in (3, {"sigma2": 0.01, "gamma": 1}, wj.Whiteout(0.01)):
        weights = wj.open_weights(tmp_path, setting, seed=1, fold=1)
        assert list(weights) == ["layers.0.bias", "layers.0.weight"]
        np.testing.assert_allclose(weights["layers.0.weight"], expected, atol=1e-5)
    for setting, message in [
        ({"sigma2": 0.01}, "2 settings"),
        (wj.Whiteout(0.01, lam=1.0), "0 settings"),
        ({"sigma": 1}, "no 'sigma'"),
    ]:
        with pytest.raises(ValueError, match=message):
            wj.open_weights(tmp_path, setting)


def test_grids_that_only_overlap_are_shown_together(tmp_path):
    def run(grid):
        return wj.map_trials(lambda s, key: s["a"] + s["b"], grid, key=0, directory=tmp_path)

    run(wj.grid(dict, a=[1.0, 2.0], b=[10.0]))
    run(wj.grid(dict, a=[2.0, 3.0], b=[10.0, 20.0]))
    stored = wj.open_sweep(tmp_path).value.sel(seed=0)
    np.testing.assert_array_equal(stored, [[11, np.nan], [12, 22], [13, 23]])
    run(wj.grid(dict, a=[1.0], b=50.0))
    listed = wj.open_sweep(tmp_path).sel(seed=0)
    assert listed.value.values.tolist() == (listed.a + listed.b).values.tolist()
    assert sorted(listed.value.values) == [11, 12, 13, 22, 23, 51]


def test_grids_whose_fixed_values_differ_share_no_axis_and_arms_open_by_value(tmp_path):
    sweep(tmp_path, grid=wj.grid(wj.Whiteout, sigma2=[0.1, 0.4]))
    sweep(tmp_path, grid=wj.grid(wj.Whiteout, sigma2=[1.6, 3.2], lam=0.5))
    assert wj.open_sweep(tmp_path).lam.values.tolist() == [0, 0, 0.5, 0.5]
    arms = {
        "lasso": wj.grid(wj.Whiteout, sigma2=[0.1, 0.2], lam=0.05),
        "ridge": wj.grid(wj.Whiteout, lam=[0.1, 0.2], sigma2=0.05),
    }
    result = sweep(tmp_path, grid=arms, keep_models=True)[0]
    assert result.scores.lam.values.tolist() == [0.05, 0.05, 0.1, 0.2]
    weights = wj.open_weights(tmp_path, result.best)["layers.0.weight"]
    np.testing.assert_array_equal(weights, result.model().layers[0].weight[...])


def test_halving_on_a_grown_grid_and_models_asked_for_later(tmp_path):
    options = {"search": wj.Halving(2, 2), "select": "loss"}
    sweep(tmp_path, sigma2=(1.0, 3.0), **options)
    with pytest.raises(ValueError, match="keep_models"):
        wj.open_weights(tmp_path, 0)
    options |= {"sigma2": (1.0, 3.0, 0.01), "keep_models": True, "keep_predictions": True}
    grown, whole = sweep(tmp_path, **options)[0], sweep(None, **options)[0]
    np.testing.assert_allclose(grown.curves.loss, whole.curves.loss, atol=1e-5)
    np.testing.assert_allclose(grown.predictions(), whole.predictions(), atol=1e-5)
    np.testing.assert_allclose(grown.model()(X), whole.model()(X), atol=1e-5)


def test_another_sweeps_folder_is_refused_by_name(tmp_path):
    sweep(tmp_path)
    before = contents(tmp_path)
    for name, change in [
        ("data", {"x": X + 1}),
        ("model", {"build": lambda noise, rngs: wj.MLP((4, 3, 2), noise=noise, rngs=rngs)}),
        ("model, optimizer", {"optimizer": optax.sgd(0.2)}),
        ("kinds of setting", {"grid": [wj.Dropout(0.1)], "optimizer": optax.sgd(0.2)}),
        ("epochs", {"epochs": 3}),
        ("folds or key", {"key": 1}),
        ("standardising", {"standardize": True}),
    ]:
        with pytest.raises(ValueError, match=f"other {name}"):
            sweep(tmp_path, **change)
    assert contents(tmp_path) == before
    with pytest.raises(ValueError, match="not a local folder"):
        sweep("gs://bucket/sweep")


def test_a_folder_is_refused_when_a_large_array_in_the_closure_changes(tmp_path):
    def run(table):
        wj.map_trials(lambda s, key: (s * table).sum(), [1.0], key=0, directory=tmp_path)

    run(np.arange(5000.0))
    with pytest.raises(ValueError, match="other trial code"):
        run(-np.arange(5000.0))


def test_a_stream_is_known_by_every_epoch_and_a_shuffling_loader_by_its_rows(tmp_path):
    def run(folder, stream):
        options = {"y": None, "folds": None, "validation": (X, Y), "epochs": 3}
        return sweep(tmp_path / folder, (0.1,), (1.0,), x=stream, **options)[1]

    def shuffling(epoch):
        return [(X[rows], Y[rows]) for rows in [np.random.default_rng().permutation(32)]]

    run("a", lambda epoch: [(X, Y)])
    with pytest.raises(ValueError, match="other batches from the stream"):
        run("a", lambda epoch: [(X, 1 - Y if epoch == 2 else Y)])
    assert run("b", shuffling) and not run("b", shuffling)


def test_a_full_disk_loses_nothing_and_a_checkpoint_is_carried_on(tmp_path, monkeypatch):
    whole, spans, advance = sweep(None)[0].metrics.loss, [], Training.advance
    monkeypatch.setattr(job, "CHECKPOINT_SECONDS", 0)
    monkeypatch.setattr(job, "_MOST_TIME_SAVING", np.inf)
    monkeypatch.setattr(Training, "advance", lambda *a: spans.append(a[-2:]) or advance(*a))
    syncs = iter(range(3))  # The manifest, the places and one chunk.

    def fsync(descriptor):
        (archive,) = tmp_path.glob("*.tar")
        if os.path.samestat(os.fstat(descriptor), archive.stat()) and next(syncs, None) is None:
            os.ftruncate(descriptor, os.fstat(descriptor).st_size - 700)
            raise OSError(28, "No space left on device")

    with monkeypatch.context() as patch, pytest.raises(OSError, match="Cannot write to"):
        patch.setattr(os, "fsync", fsync)
        sweep(tmp_path)
    assert wj.open_sweep(tmp_path).finished.sum() == 2
    spans.clear()
    result, trained = sweep(tmp_path)
    np.testing.assert_allclose(result.metrics.loss, whole, atol=1e-5)
    assert len(trained) == 6 and sum(last - first for first, last in spans) < 30
    assert not list(tmp_path.glob("checkpoint-*"))


def test_a_file_cut_anywhere_or_damaged_gives_only_right_results(tmp_path):
    def run(folder):
        options = {"key": 0, "seeds": 3, "chunk_size": 1, "directory": folder}
        return wj.map_trials(lambda s, key: s * jax.random.normal(key), [1.0, 2.0], **options)

    whole = run(tmp_path / "whole")
    (path,) = (tmp_path / "whole").iterdir()
    data = path.read_bytes()
    with tarfile.open(path) as archive:
        last = archive.getmembers()[-1]
    at = last.offset_data + last.size - 1
    (tmp_path / "bad").mkdir()
    (tmp_path / "bad" / path.name).write_bytes(data[:at] + bytes([data[at] ^ 1]) + data[at + 1 :])
    with pytest.warns(RuntimeWarning, match="damaged"):
        np.testing.assert_array_equal(run(tmp_path / "bad"), whole)
    for length in [0, *np.random.default_rng(0).integers(len(data), size=12)]:
        (folder := tmp_path / str(length)).mkdir()
        (folder / path.name).write_bytes(data[:length])
        np.testing.assert_array_equal(run(folder), whole)
        np.testing.assert_array_equal(wj.open_sweep(folder).output_value, whole)


@pytest.mark.parametrize("name", ["sweep-1-weights", "sweep-2"])
def test_released_weights_open(name):
    expected = json.loads((RELEASED / name / "expected.json").read_text())
    place = {"seed": expected["seed"], "fold": expected["fold"]}
    loss = wj.open_sweep(RELEASED / name).loss.sel(expected["setting"] | place)
    assert loss[-1] == pytest.approx(expected["loss"])
    for setting in (expected["position"], expected["setting"]):
        weights = wj.open_weights(RELEASED / name, setting, **place)
        for path in ("layers.0.weight", "layers.1.bias"):
            np.testing.assert_array_equal(weights[path], np.float32(expected[path]))


def test_a_refusal_after_an_upgrade_names_the_versions_that_can_finish_the_sweep(
    tmp_path, monkeypatch
):
    sweep(tmp_path)
    made_by = storage.versions()["whiteout_jax"]
    monkeypatch.setattr(storage, "versions", lambda *packages: {"whiteout_jax": "99"})
    assert not sweep(tmp_path, sigma2=(0.01, 0.1))[1]  # The same program needs no old version.
    before = contents(tmp_path)
    with pytest.raises(ValueError, match=f"needs .*'whiteout_jax': '{made_by}'"):
        sweep(tmp_path, optimizer=optax.sgd(0.2))
    assert contents(tmp_path) == before


def test_a_folder_of_format_one_is_read_only(tmp_path):
    folder = shutil.copytree(RELEASED / "sweep-1", tmp_path / "old")
    assert wj.open_sweep(folder).value.sel(scale=[1.0, 2.0], seed=0).values.tolist() == [3, 6]
    with pytest.raises(ValueError, match="read-only"):
        sweep(folder)
    assert contents(folder) == contents(RELEASED / "sweep-1")
