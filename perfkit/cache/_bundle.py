"""Storing once what several executables share. Each has its own copy of every array that its function captured.

Blobs are cut where their content says, so that equal stretches give equal chunks at any offset.

This process's executables as a pytree of `uint8` arrays, to travel in a checkpoint.
"""

import functools
import hashlib
import itertools
import math
import threading
from collections.abc import Collection, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from perfkit import _report
from perfkit.cache import _manifest, _native_builds, _records, _settings, _starts, _stores
from perfkit.cache._artifacts import Artifact, Blob, LoadError
from perfkit.cache._manifest import MAX_MANIFEST_BYTES, seal_manifest
from perfkit.cache._settings import is_cache_enabled
from perfkit.cache._stores import PROCESS_STORE

MIN_SAVING_BYTES = 2**20
MAX_TABLE_BYTES = 2**25
_MIN_CHUNK_BYTES = 2**11
_WORD = 8
_BLOCK_WORDS = 2**15  # Its temporaries stay in the processor's cache.
_MIXER = np.uint64(0x9E3779B97F4A7C15)
_THRESHOLD = np.uint64(2**64 - 2**50)  # One position in 16,384 passes, and a run of zeros does not.
_TABLE = np.dtype("<i8")

_Chunk = tuple[bytes, int, int]  # Its digest, start and end.
_chunks: dict[str, list[_Chunk]] = {}  # Of the blobs of the last call, by their digests. Every save asks again.


def share(blobs: Mapping[str, bytes]) -> tuple[np.ndarray, dict[str, np.ndarray]] | None:
    """The distinct chunks, and for each blob a table of its stretches in them. None if that would save little."""
    global _chunks
    total = sum(map(len, blobs.values()))
    if total <= MIN_SAVING_BYTES:
        return None
    chunks = _chunks = {name: _chunks.get(name) or _cut(data) for name, data in blobs.items()}
    offsets: dict[bytes, int] = {}
    distinct = []
    size = 0
    tables = {}
    for name, data in blobs.items():
        stretches: list[list[int]] = []
        for digest, start, end in chunks[name]:
            if digest not in offsets:
                offsets[digest] = size
                distinct.append(memoryview(data)[start:end])
                size += end - start
            if not stretches or stretches[-1][1] != offsets[digest]:
                stretches.append([offsets[digest]] * 2)
            stretches[-1][1] += end - start
        tables[name] = np.array(stretches, _TABLE).reshape(-1).view(np.uint8)
    if total - size < MIN_SAVING_BYTES:
        return None
    return np.frombuffer(b"".join(distinct), np.uint8), tables


def _cut(data: bytes) -> list[_Chunk]:
    found = [np.array([len(data)])]
    for shift in range(min(_WORD, len(data))):
        words = np.frombuffer(data, "<u8", (len(data) - shift) // _WORD, shift)
        for first in range(0, len(words), _BLOCK_WORDS):
            passing = np.flatnonzero(words[first : first + _BLOCK_WORDS] * _MIXER >= _THRESHOLD)
            found.append((passing + first) * _WORD + shift)
    candidates = np.sort(np.concatenate(found))
    cuts = [0]
    while cuts[-1] < len(data):
        earliest = min(cuts[-1] + _MIN_CHUNK_BYTES, len(data))
        cuts.append(int(candidates[np.searchsorted(candidates, earliest)]))
    view = memoryview(data)
    return [(hashlib.sha256(view[start:end]).digest(), start, end) for start, end in itertools.pairwise(cuts)]


def join(pool: np.ndarray, tables: Mapping[str, np.ndarray], limit: int) -> dict[str, np.ndarray]:
    """The blobs. Raises `ValueError` if they would have more than `limit` bytes together."""
    stretches = {name: np.frombuffer(table.tobytes(), _TABLE).reshape(-1, 2) for name, table in tables.items()}
    if any(not 0 <= start < end <= len(pool) for table in stretches.values() for start, end in table.tolist()):
        raise ValueError("its pieces lie outside its pool")
    if (total := sum(int(np.diff(table).sum()) for table in stretches.values())) > limit:
        raise ValueError(f"its pieces add up to {total:,} bytes, and at most {limit:,} are allowed")
    return {name: np.concatenate([pool[start:end] for start, end in table]) for name, table in stretches.items()}


FORMAT = 2  # A bundle without a pool is laid out as in format 1, and says so.
MAX_PRELOADED = 4
_announced_keys: set[str] = set()


class Cargo(NamedTuple):
    """What a bundle is to hold. It is quick to gather, and any thread can pack it later."""

    artifacts: Sequence[Artifact] = ()
    key: _manifest.Key | None = None
    records: bytes = b""
    used: Collection[Artifact] = ()  # As opposed to those that were only restored.


def gather_cargo() -> Cargo:
    if not is_cache_enabled():
        return Cargo()
    artifacts = _travelling()[: _stores.MAX_ARTIFACTS]
    key = _manifest.current_key() if artifacts else None
    if key is not None and key.file is not None and key.signer not in _announced_keys:
        _announced_keys.add(key.signer)
        _report.log.warning(
            "Executables are signed with the key in %s. To resume warm on another machine or in a new container, "
            "set %s there to that file's contents, or restore with trust=True.",
            key.file,
            _manifest.KEY_VARIABLE,
        )
    starts = _starts.export({artifact.manifest.request.key for artifact in artifacts}) if artifacts else {}
    used = {artifact for artifact in artifacts if artifact.source == "memory"}
    return Cargo(artifacts, key, _records.export(_records.known(), starts) or b"", used)


def pack_bundle(cargo: Cargo) -> tuple[dict[str, Any], list[str]]:
    """The bundle, and a sentence for each executable that had to be left out."""
    manifests: dict[str, np.ndarray] = {}
    blobs: dict[str, bytes] = {}
    faults = []
    room = _stores.MAX_BYTES
    for artifact in cargo.artifacts:
        binary = artifact.manifest.binary
        if binary.sha256 not in blobs and binary.size > room and blobs:
            continue
        try:
            sealed = seal_manifest(artifact.manifest, cargo.key)  # type: ignore[arg-type]
            data = artifact.blob.data()
        except (_manifest.ManifestError, LoadError) as error:
            PROCESS_STORE.remove(artifact)
            faults.append(f"The executable of {artifact.manifest.request.function} is not saved: {error}.")
            continue
        room -= 0 if binary.sha256 in blobs else binary.size
        # The name keeps the order, and says which ones the next run is likely to want.
        name = f"{len(manifests):03}_{'used' if artifact in cargo.used else 'carried'}"
        manifests[name] = np.frombuffer(sealed, np.uint8)
        blobs[binary.sha256] = data
    bundle: dict[str, Any] = {"format": np.array([1], np.uint8)}
    if cargo.records:
        bundle["records"] = np.frombuffer(cargo.records, np.uint8)
    if not manifests:
        return bundle, faults
    bundle["manifests"] = manifests
    if room >= 0 and (shared := share(blobs)) is not None:
        bundle["format"][0] = FORMAT
        bundle["pool"], bundle["pieces"] = shared
    else:
        bundle["blobs"] = {name: np.frombuffer(data, np.uint8) for name, data in blobs.items()}
    return bundle, faults


def _travelling() -> list[Artifact]:
    """The most wanted first: each executable after the native kernels that it calls, and then the other kernels."""
    held, ordered = PROCESS_STORE.worth_carrying(), list[Artifact]()
    for artifact in sorted(held, key=lambda artifact: artifact.manifest.is_build):
        ordered += [*filter(None, _native_builds.called_by(artifact.manifest.binary.custom_calls).values()), artifact]
    return list({artifact.manifest.name: artifact for artifact in ordered}.values())


def adopt_bundle(bundle: Mapping[str, Any], where: str, *, trust: bool) -> list[str]:
    """Make a bundle's executables available, and start loading the likely ones. Returns any warnings."""
    if not is_cache_enabled():
        return []
    faults: dict[str, None] = {}
    blobs: dict[str, Blob] = {}
    wanted = []
    try:
        entries = manifests_in(bundle)
        stored = blobs_in(bundle)
    except ValueError as error:
        entries, faults[_skipped(where, error)] = [], None
    else:
        try:
            records, starts = records_in(bundle)
            _records.adopt(records)
            _starts.adopt(starts)
        except ValueError as error:
            faults[f"The tuning records in {where} are skipped: {error}."] = None
    key = _manifest.current_key() if entries else None
    for name, sealed in reversed(entries):
        try:
            manifest = _manifest.unseal(bundle_bytes(sealed), key, trust=trust)  # type: ignore[arg-type]
            binary = manifest.binary
            data = bundle_bytes(stored.get(binary.sha256))
            blob = blobs.setdefault(binary.sha256, Blob(binary, functools.partial(bytes, data)))
            blob.data()
        except (ValueError, LoadError) as error:
            faults[_skipped(where, error)] = None
            continue
        artifact = PROCESS_STORE.add(Artifact(manifest, blob, "checkpoint"))
        is_loadable = not (binary.has_callbacks or manifest.is_build)
        if str(name).endswith("_used") and is_loadable and artifact.source == "checkpoint":
            wanted.append(artifact)
    if wanted and not _settings.forces_recompile():
        _start_loading(wanted[-MAX_PRELOADED:])
    PROCESS_STORE.notes.update(faults)
    return [" ".join(faults)] if faults else []


def records_in(bundle: Mapping[str, Any]) -> tuple[dict[str, _records.Record], Any]:
    """The records and the starts. Raises `ValueError`."""
    return _records.unpack(bundle_bytes(bundle["records"])) if "records" in bundle else ({}, None)


def bundle_of_records(records: dict[str, _records.Record]) -> dict[str, Any]:
    """A bundle that holds nothing else."""
    return pack_bundle(Cargo(records=_records.export(records, {}) or b""))[0]


def check_bundle(bundle: Mapping[str, Any]) -> None:
    """Raises `ValueError` past the limits. The leaves need only a shape and a dtype."""
    groups = {"manifests": MAX_MANIFEST_BYTES, "blobs": _manifest.MAX_BLOB_BYTES, "pieces": MAX_TABLE_BYTES}
    if not set(bundle) <= {"format", "records", "pool", *groups} or _size(bundle.get("format")) != 1:
        raise ValueError("it is not laid out as this perfkit writes it")
    if "records" in bundle and (size := _size(bundle["records"])) > _records.MAX_BYTES:
        raise ValueError(f"its records have {size:,} bytes, and at most {_records.MAX_BYTES:,} are allowed")
    if "pool" in bundle and (size := _size(bundle["pool"])) > _stores.MAX_BYTES:
        raise ValueError(f"its pool has {size:,} bytes, and at most {_stores.MAX_BYTES:,} are allowed")
    for group, limit in groups.items():
        parts = bundle.get(group, {})
        if not isinstance(parts, Mapping) or len(parts) > _stores.MAX_ARTIFACTS:
            raise ValueError(f"its {group} are not a table of at most {_stores.MAX_ARTIFACTS}")
        if (size := max(map(_size, parts.values()), default=0)) > limit:
            raise ValueError(f"one of its {group} has {size:,} bytes, and at most {limit:,} are allowed")
    sizes = sorted(map(_size, bundle.get("blobs", {}).values()))
    if len(sizes) > 1 and sum(sizes) > _stores.MAX_BYTES:
        raise ValueError(f"its blobs have {sum(sizes):,} bytes, and at most {_stores.MAX_BYTES:,} are allowed")


def _size(array: Any) -> int:
    if getattr(array, "dtype", None) != np.uint8:
        raise ValueError("a part of it is missing, or is not an array of bytes")
    return math.prod(array.shape)


def manifests_in(bundle: Mapping[str, Any]) -> list[tuple[str, Any]]:
    if _size(bundle.get("format")) == 1 and (version := bundle_bytes(bundle["format"])[0]) > FORMAT:
        raise ValueError(f"it has format {version}, and this perfkit reads up to {FORMAT}")
    check_bundle(bundle)
    return sorted(bundle.get("manifests", {}).items(), key=lambda entry: str(entry[0]))


def blobs_in(bundle: Mapping[str, Any]) -> Mapping[str, Any]:
    """By their digests, for a bundle that `manifests_in` has accepted. Raises `ValueError`."""
    if "pool" not in bundle:
        return bundle.get("blobs", {})
    tables = {name: np.asarray(table) for name, table in bundle.get("pieces", {}).items()}
    return join(np.asarray(bundle["pool"]).reshape(-1), tables, _stores.MAX_BYTES)


def bundle_bytes(array: Any) -> bytes:
    _size(array)
    return np.asarray(array).tobytes()


def _skipped(where: str, error: Exception) -> str:
    if isinstance(error, _manifest.StrangerError):
        return f"The executables in {where} are skipped: they are native code, {error}. {_manifest.HOW_TO_TRUST}"
    return f"An executable in {where} is skipped: {error}."


def _start_loading(artifacts: list[Artifact]) -> None:
    """Oldest first, as a run tends to need its executables in the same order again."""
    artifacts, started = [artifact for artifact in artifacts if artifact.fits_this_machine()], threading.Event()

    def load_all() -> None:
        try:
            for artifact in artifacts:
                if threading.main_thread().is_alive():
                    _load_ahead(artifact, started)
        finally:
            started.set()

    threading.Thread(target=load_all, name="perfkit-load").start()
    # XLA loads without the GIL, but each system call on the way there would wait its turn behind this thread.
    started.wait()


def _load_ahead(artifact: Artifact, started: threading.Event) -> None:
    try:
        _native_builds.load_executable(artifact.blob, on_start=started.set)
    except LoadError as error:  # The blob raises it again for whoever needs the executable.
        _report.log.info("Could not load %s ahead of time: %s", artifact.manifest.request.function, error)
