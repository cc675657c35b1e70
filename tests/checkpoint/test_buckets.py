"""URLs, and an object store as fsspec shows it. Nothing here leaves the local disk."""

import os

import jax.numpy as jnp
import pytest
from etils.epath import backend, gpath
from fsspec.implementations.local import LocalFileSystem

import perfkit
from perfkit.checkpoint import _directory, _writers


def state(value=0.0):
    return {"w": jnp.full(2, value, jnp.float32)}


class CachingFileSystem(LocalFileSystem):
    """As gcsfs does, it keeps listings, answers `exists` from them, and never fails to make a folder."""

    cachable = False

    def ls(self, path, detail=False, **options):
        path = self._strip_protocol(path)
        listing = self.dircache.get(path)
        if listing is None:
            listing = self.dircache[path] = super().ls(path, detail=True)
        return listing if detail else [entry["name"] for entry in listing]

    def exists(self, path, **options):
        path = self._strip_protocol(path)
        listing = self.dircache.get(self._parent(path))
        if listing is None:
            return super().exists(path)
        return any(entry["name"] == path for entry in listing)

    def makedirs(self, path, exist_ok=False):
        super().makedirs(path, exist_ok=True)


@pytest.fixture
def as_bucket(monkeypatch):
    """Call it to send every path through that file system."""

    def switch():
        files = CachingFileSystem()
        bucket = type(backend.fsspec_backend)()
        bucket.fs = lambda path: files
        monkeypatch.setitem(gpath._PREFIX_TO_BACKEND, None, bucket)
        monkeypatch.setattr(_writers.WriterLock, "_lock_file", lambda self: None)

    return switch


def test_a_reader_sees_the_steps_that_another_job_adds_and_removes(tmp_path, as_bucket):
    run = tmp_path / "run"
    with perfkit.Checkpointer(run) as writer:
        for step in 1, 2:
            writer.save(step, state(step))
    (run / "2").rename(tmp_path / "2")
    as_bucket()
    with perfkit.Checkpointer(run) as reader:
        assert reader.all_steps() == [1]
        (tmp_path / "2").rename(run / "2")
        (run / "1").rename(tmp_path / "1")
        assert reader.all_steps() == [2]
        assert reader.restore(state)["w"][0] == 2


def test_a_lease_that_another_job_took_after_the_opening_is_respected(tmp_path, as_bucket):
    as_bucket()
    with perfkit.Checkpointer(tmp_path) as checkpointer:
        lease = tmp_path / f"1{_writers._LEASE_SUFFIX}"
        lease.mkdir()
        with pytest.raises(perfkit.CheckpointError, match="another job has begun"):
            checkpointer.save(1, state())
    assert list(tmp_path.iterdir()) == [lease]


@pytest.mark.parametrize(
    ("url", "cause"), [("nosuchscheme://bucket/run", "cannot write to nosuchscheme://"), ("file://run", "plain path")]
)
def test_a_url_that_orbax_cannot_write_to_is_refused_and_nothing_is_made(tmp_path, monkeypatch, url, cause):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(perfkit.CheckpointError, match=cause):
        perfkit.Checkpointer(url)
    assert os.listdir() == []


def test_a_path_that_orbax_takes_for_a_url_is_refused():
    with pytest.raises(perfkit.CheckpointError, match="takes it for az://run"):
        _directory.resolve("/az/run")
