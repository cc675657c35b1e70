import dataclasses
import hashlib
import json
import pickle
import stat

import jax.numpy as jnp
import numpy as np
import pytest
from jax.experimental import serialize_executable

import perfkit
from perfkit.cache import _manifest
from processes import run


def triple(x):
    return x * 3


@pytest.fixture
def loads(monkeypatch):
    """Every blob that gets as far as being unpickled."""
    seen, load = [], serialize_executable.deserialize_and_load
    monkeypatch.setattr(serialize_executable, "deserialize_and_load", lambda *a, **k: seen.append(a) or load(*a, **k))
    return seen


@pytest.fixture
def item(monkeypatch, tmp_path):
    perfkit.compile(triple)(1.0)
    item = perfkit.export_cache()
    perfkit.cache.clear_cache(disk=True)
    return item


def call():
    step = perfkit.compile(triple)
    assert step(1.0) == 3
    return step.status()


def resealed(item, change):
    ((name, sealed),) = item["manifests"].items()
    key = _manifest.current_key()
    data = _manifest.seal_manifest(change(_manifest.unseal(sealed.tobytes(), key)), key)
    return {**item, "manifests": {name: np.frombuffer(data, np.uint8)}}


def test_a_strangers_executables_are_skipped_and_never_passed_on(tmp_path, monkeypatch, loads):
    call()
    with perfkit.Checkpointer(tmp_path) as checkpointer:
        checkpointer.save(1, jnp.ones(2))
    perfkit.cache.clear_cache()
    monkeypatch.setenv("PERFKIT_SIGNING_KEY", "mine")
    with pytest.warns(perfkit.CacheWarning, match="trust=True.*PERFKIT_SIGNING_KEY") as caught:
        assert perfkit.Checkpointer(tmp_path).restore(jnp.zeros(2)).sum() == 2
    assert perfkit.cache.load_cached_functions() == 0
    assert len(caught) == 1 and list(perfkit.export_cache()) == ["format"]
    status = call()
    assert (status.source, loads) == ("compiled", []) and "another key" in status.reason


def test_trusted_executables_load_and_go_on_under_our_key(item, monkeypatch):
    monkeypatch.setenv("PERFKIT_SIGNING_KEY", "mine")
    perfkit.import_cache(item, trust=True)
    ours = perfkit.export_cache()
    perfkit.cache.clear_cache()
    perfkit.import_cache(ours)
    assert call().source == "checkpoint"


@pytest.mark.parametrize("trust", [False, True])
def test_a_swapped_blob_is_never_unpickled(item, loads, trust):
    item["blobs"] = dict.fromkeys(item["blobs"], np.frombuffer(pickle.dumps("other"), np.uint8))
    with pytest.warns(perfkit.CacheWarning, match="do not match their digest"):
        perfkit.import_cache(item, trust=trust)
    assert (call().source, loads) == ("compiled", [])


def test_an_edited_manifest_fails_its_signature_even_with_a_fitting_checksum(item, loads):
    ((name, sealed),) = item["manifests"].items()
    header, _, body = sealed.tobytes()[:-1].partition(b'"body": ')
    edited = body.replace(b"triple", b"treble")
    header = header.replace(*(hashlib.sha256(text).hexdigest().encode() for text in (body, edited)))
    item["manifests"][name] = np.frombuffer(header + b'"body": ' + edited + b"}", np.uint8)
    with pytest.warns(perfkit.CacheWarning, match="signature"):
        perfkit.import_cache(item)
    assert loads == []


@pytest.mark.parametrize(("name", "value"), [("CPU features", "Linux x86_64 avx1024"), ("jax", "0.0.1")])
def test_an_executable_for_another_target_is_never_loaded(item, loads, name, value):
    def elsewhere(manifest):
        request = dataclasses.replace(manifest.request, hardware={**manifest.request.hardware, name: value})
        return dataclasses.replace(
            manifest, request=request, binary=dataclasses.replace(manifest.binary, program="0" * 64)
        )

    perfkit.import_cache(resealed(item, elsewhere))
    status = call()
    assert (status.source, loads) == ("compiled", []) and f"{name} changed" in status.reason


def test_a_newer_format_is_skipped_with_the_reason(item, loads):
    with pytest.warns(perfkit.CacheWarning, match="format 3"):
        perfkit.import_cache({**item, "format": np.array([3], np.uint8)})
    ((name, sealed),) = item["manifests"].items()
    item["manifests"][name] = np.frombuffer(sealed.tobytes().replace(b'"format": 1', b'"format": 7'), np.uint8)
    with pytest.warns(perfkit.CacheWarning, match="format 7"):
        perfkit.import_cache(item)
    assert "format 7" in call().reason and loads == []


@pytest.mark.parametrize("field", ["sha256", "program"])
def test_no_path_in_a_manifest_leaves_its_store(item, field):
    def escaping(manifest):
        return dataclasses.replace(manifest, binary=dataclasses.replace(manifest.binary, **{field: "../../outside"}))

    with pytest.warns(perfkit.CacheWarning, match="not a digest"):
        perfkit.import_cache(resealed(item, escaping), trust=True)


OVERSIZED = """
import hashlib, json, resource, sys, warnings
from pathlib import Path
import jax, numpy as np, perfkit

def sealed(body):
    header = {"format": 1, "signer": "0" * 16, "signature": "0" * 64, "sha256": hashlib.sha256(body).hexdigest()}
    return np.frombuffer(json.dumps(header)[:-1].encode() + b', "body": ' + body + b"}", np.uint8)

perfkit.compile(jax.numpy.sin)(1.0)
item, huge = perfkit.export_cache(), np.broadcast_to(np.uint8(0), 2**40)
perfkit.cache.clear_cache()
(entry,) = Path(sys.argv[1]).glob("manifests/*/*")
with entry.open("r+b") as file:
    file.truncate(2**36)
before = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
size = int(Path("/proc/self/statm").read_text().split()[0]) * resource.getpagesize()
resource.setrlimit(resource.RLIMIT_AS, (size + 2**31, size + 2**31))
with warnings.catch_warnings(record=True) as caught:
    warnings.simplefilter("always")
    for manifests in [huge], [sealed(b"[" * 10**5)], [sealed(b"[" + b"[]," * 10**7 + b"0]")], [huge[:1]] * 1000:
        perfkit.import_cache({**item, "manifests": dict(enumerate(manifests))}, trust=True)
    perfkit.import_cache({**item, "blobs": dict.fromkeys(item["blobs"], huge)})
    perfkit.compile(jax.numpy.sin)(1.0)
grown = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss - before
print(json.dumps({"warnings": [str(warning.message) for warning in caught], "grown": grown * 1024}))
"""


@pytest.mark.slow
def test_oversized_input_is_refused_under_a_memory_cap(tmp_path, cache_dir):
    (program := tmp_path / "program.py").write_text(OVERSIZED)
    report = run(program, cache_dir)
    causes = [
        "at most 33,554,432",
        "nested more than",
        "1,000,000 values",
        "at most 64",
        "at most 17,179",
        "at most 33,554,432",
    ]
    assert [cause in warning for cause, warning in zip(causes, report["warnings"], strict=True)] == [True] * 6
    assert report["grown"] < 2**28


def test_a_generated_key_is_private_announced_once_and_never_stored_with_executables(
    tmp_path, monkeypatch, caplog, cache_dir
):
    monkeypatch.delenv("PERFKIT_SIGNING_KEY")
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.setenv("XDG_CONFIG_HOME", str(tmp_path / "config"))
    call()
    items = perfkit.export_cache(), perfkit.export_cache()
    (file,) = tmp_path.rglob("signing.key")
    assert stat.S_IMODE(file.stat().st_mode) == 0o600 and caplog.text.count("PERFKIT_SIGNING_KEY") == 1
    stored = [path.read_bytes() for path in cache_dir.rglob("*") if path.is_file()]
    assert not any(file.read_bytes() in data for data in [*stored, *map(bytes, items[0]["manifests"].values())])
    assert json.loads(bytes(*items[0]["manifests"].values()))["format"] == 1

    monkeypatch.setenv("PERFKIT_SIGNING_KEY", file.read_text())  # As the message says to do elsewhere.
    perfkit.cache.clear_cache()
    assert call().source == "disk"
