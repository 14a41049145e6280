import hashlib
from pathlib import Path

import numpy as np
import pytest

from whiteout_jax.data import storage


@pytest.mark.parametrize("url", ["gs://bucket/run", "s3://bucket", "S3A://b/c", "https://b/c"])
@pytest.mark.parametrize("kind", [str, Path])
def test_a_url_is_refused_and_leaves_no_folder(url, kind, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(ValueError, match="not a local folder"):
        storage.require_local(kind(url))
    with pytest.raises(ValueError, match="not a local folder"):
        storage.write(Path(url) / "file", b"")
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("name", ["run-12:30/a", "a/gs:/b", "lr:0.1"])
def test_a_colon_in_a_local_name_is_allowed(name, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    storage.write(Path(name) / "file", b"kept")
    assert (tmp_path / name / "file").read_bytes() == b"kept"


@pytest.mark.parametrize(
    "array",
    [np.arange(6.0).reshape(2, 3).T, np.ones((0, 3)), np.array(True), np.array("a"), np.eye(2)],
)
def test_a_digest_is_of_the_values_in_row_order(array):
    header = f"0:{array.dtype}:{array.shape}".encode()
    assert storage.digest(array) == hashlib.sha256(header + array.tobytes()).hexdigest()
