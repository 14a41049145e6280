import functools
import hashlib
import http.server
import tarfile
import threading
import zipfile

import numpy as np
import pytest

import whiteout_jax as wj
from whiteout_jax.data import datasets


@pytest.fixture
def mirror(tmp_path, monkeypatch):
    """A folder, and the loopback address that serves it."""
    monkeypatch.setattr("pooch.os_cache", lambda name: tmp_path / "cache")
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    (folder := tmp_path / "served").mkdir()
    handler = functools.partial(http.server.SimpleHTTPRequestHandler, directory=folder)
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield folder, f"http://127.0.0.1:{server.server_port}"
        server.shutdown()


def test_the_published_files(data_dir):
    mnist, cifar = wj.load_mnist(data_dir), wj.load_cifar10(data_dir / "cifar10")
    assert mnist.x.shape == (60_000, 28, 28, 1) and mnist.y_test[:3].tolist() == [7, 2, 1]
    np.testing.assert_allclose(255 * cifar.x[0, 0, 0], [59, 62, 63], rtol=1e-6)
    assert cifar.y_test[:5].tolist() == [3, 8, 8, 0, 6]
    libras, lsvt = wj.load_libras(data_dir), wj.load_lsvt(data_dir)
    assert libras.x.shape == (360, 90) and np.bincount(libras.y).tolist() == [24] * 15
    assert lsvt.x.shape == (126, 310) and np.bincount(lsvt.y).tolist() == [42, 84]
    assert len(set(lsvt.groups)) == 14


def test_downloads_match_the_published_checksums(data_dir, mirror):
    folder, address = mirror
    for path in [*data_dir.glob("mnist/*"), *data_dir.glob("libras/*.data")]:
        (folder / path.name).symlink_to(path)
    with zipfile.ZipFile(folder / "LSVT_voice_rehabilitation.zip", "w") as archive:
        archive.write(workbook := next(data_dir.glob("lsvt/*.xlsx")), workbook.name)
    for load in (wj.load_mnist, wj.load_libras, wj.load_lsvt):
        np.testing.assert_array_equal(load(mirror=address).y, load(data_dir).y)


def test_an_archive_is_checked_unpacked_and_cached(mirror, tmp_path, monkeypatch):
    folder, address = mirror
    (tmp_path / "batch").write_bytes(bytes([7] + [255] * 1024 + [0] * 2048))
    with tarfile.open(served := folder / "cifar-10-binary.tar.gz", "w:gz") as archive:
        for name in ("data_batch_1.bin", "test_batch.bin"):
            archive.add(tmp_path / "batch", f"cifar-10-batches-bin/{name}")
    with pytest.raises(ValueError, match="SHA256"):
        wj.load_cifar10(mirror=address)
    monkeypatch.setattr(datasets, "_CIFAR10", hashlib.sha256(served.read_bytes()).hexdigest())
    assert wj.load_cifar10(mirror=address).x[0, 5, 5].tolist() == [1, 0, 0]
    served.unlink()
    assert wj.load_cifar10(mirror=address).y.tolist() == [7]


def test_missing_and_damaged_files_are_named(tmp_path):
    with pytest.raises(FileNotFoundError, match="movement_libras"):
        wj.load_libras(tmp_path)
    (tmp_path / "train-images-idx3-ubyte").write_bytes(b"\0\0\x08\x03short")
    with pytest.raises(ValueError, match="damaged"):
        wj.load_mnist(tmp_path)
