"""Bundles: this process's executables and records as a pytree of `uint8` arrays, which a checkpoint carries.

A save calls `gather_contents` and later `pack_bundle`. A restore calls `adopt_bundle`. A bundle has these parts:

    format      One byte: 2 if there is a pool, and otherwise 1.
    records     JSON, as `_records.export` writes it.
    manifests   Signed manifests, the most wanted first.
    blobs       The executables' bytes by digest, unless there is a pool.
    pool        The distinct chunks of all the executables.
    pieces      By digest, a table of the ranges of the pool that make up an executable.

The pool exists because each executable has its own copy of every array that its function captured. Chunk boundaries
depend on the content, so equal bytes give equal chunks at any offset, and are stored once.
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
from perfkit.cache import _manifest, _native_builds, _records, _starts, _stores
from perfkit.cache._artifacts import Artifact, Blob, LoadError
from perfkit.cache._manifest import MAX_BLOB_BYTES, MAX_MANIFEST_BYTES, Key, seal_manifest
from perfkit.cache._settings import forces_recompile, is_cache_enabled
from perfkit.cache._stores import PROCESS_STORE

FORMAT = 2
MAX_PRELOADED = 4
MIN_SAVING_BYTES = 2**20  # A pool that saves less is not made.
MAX_TABLE_BYTES = 2**25
_MAX_BYTES_BY_GROUP = {"manifests": MAX_MANIFEST_BYTES, "blobs": MAX_BLOB_BYTES, "pieces": MAX_TABLE_BYTES}

# A chunk ends where the next 8 bytes, as a number times `_MIXER`, reach `_THRESHOLD`.
_WORD_BYTES = 8
_MIXER = np.uint64(0x9E3779B97F4A7C15)
_THRESHOLD = np.uint64(2**64 - 2**50)  # One position in 16,384 passes, and a run of zeros does not.
_MIN_CHUNK_BYTES = 2**11
_BLOCK_WORDS = 2**15  # The words that are tested at once. Their temporaries stay in the processor's cache.
_TABLE_DTYPE = np.dtype("<i8")


class BundleContents(NamedTuple):
    """What a bundle is to hold. It is quick to gather, and any thread can pack it later."""

    artifacts: Sequence[Artifact] = ()
    key: Key | None = None  # Set if there are artifacts.
    records: bytes = b""
    used: Collection[Artifact] = ()  # As opposed to those that were only restored.


class _Chunk(NamedTuple):
    digest: bytes
    start: int
    end: int


_announced_signers: set[str] = set()
_latest_chunks: dict[str, list[_Chunk]] = {}  # By digest, of the blobs last given to `share`. Every save asks again.


# Saving


def gather_contents() -> BundleContents:
    """What a checkpoint that is saved now should carry."""
    if not is_cache_enabled():
        return BundleContents()
    artifacts = _artifacts_by_priority()[: _stores.MAX_ARTIFACTS]
    key = None
    starts = {}
    if artifacts:
        key = _manifest.current_key()
        _announce_generated_key(key)
        starts = _starts.export({artifact.manifest.request.key for artifact in artifacts})
    used = {artifact for artifact in artifacts if artifact.source == "memory"}
    return BundleContents(artifacts, key, _records.export(_records.known(), starts), used)


def pack_bundle(contents: BundleContents) -> tuple[dict[str, Any], list[str]]:
    """The bundle, and a sentence for each executable that had to be left out."""
    manifests: dict[str, np.ndarray] = {}
    blobs: dict[str, bytes] = {}
    faults = []
    room = _stores.MAX_BYTES
    for artifact in contents.artifacts:
        binary = artifact.manifest.binary
        is_new_blob = binary.sha256 not in blobs
        if is_new_blob and blobs and binary.size > room:  # The first one is taken at any size.
            continue
        try:
            sealed = seal_manifest(artifact.manifest, contents.key)  # type: ignore[arg-type]
            data = artifact.blob.data()
        except (_manifest.ManifestError, LoadError) as error:
            PROCESS_STORE.remove(artifact)
            faults.append(f"The executable of {artifact.manifest.request.function} is not saved: {error}.")
            continue
        if is_new_blob:
            room -= binary.size
        # The name keeps the order, and says which ones the next run is likely to want.
        usage = "used" if artifact in contents.used else "carried"
        manifests[f"{len(manifests):03}_{usage}"] = np.frombuffer(sealed, np.uint8)
        blobs[binary.sha256] = data

    bundle: dict[str, Any] = {"format": np.array([1], np.uint8)}
    if contents.records:
        bundle["records"] = np.frombuffer(contents.records, np.uint8)
    if manifests:
        bundle["manifests"] = manifests
        bundle.update(_pack_blobs(blobs, may_pool=room >= 0))
    return bundle, faults


def bundle_of_records(records: dict[str, _records.Record]) -> dict[str, Any]:
    """A bundle that holds these records and nothing else."""
    bundle, _ = pack_bundle(BundleContents(records=_records.export(records, {})))
    return bundle


def _artifacts_by_priority() -> list[Artifact]:
    """The most wanted first: each executable after the native kernels that it calls, and then the other kernels."""
    by_name: dict[str, Artifact] = {}
    for artifact in sorted(PROCESS_STORE.worth_carrying(), key=lambda artifact: artifact.manifest.is_build):
        for build in _native_builds.called_by(artifact.manifest.binary.custom_calls).values():
            if build is not None:
                by_name[build.manifest.name] = build
        by_name[artifact.manifest.name] = artifact
    return list(by_name.values())


def _announce_generated_key(key: Key) -> None:
    if key.file is None or key.signer in _announced_signers:
        return
    _announced_signers.add(key.signer)
    _report.log.warning(
        "Executables are signed with the key in %s. To resume warm on another machine or in a new container, "
        "set %s there to that file's contents, or restore with trust=True.",
        key.file,
        _manifest.KEY_VARIABLE,
    )


def _pack_blobs(blobs: Mapping[str, bytes], *, may_pool: bool) -> dict[str, Any]:
    """The parts of a bundle that hold the executables' bytes."""
    shared = share(blobs) if may_pool else None
    if shared is None:
        return {"blobs": {digest: np.frombuffer(data, np.uint8) for digest, data in blobs.items()}}
    pool, tables = shared
    return {"format": np.array([FORMAT], np.uint8), "pool": pool, "pieces": tables}


# Restoring


def adopt_bundle(bundle: Mapping[str, Any], where: str, *, trust: bool) -> list[str]:
    """Make a bundle's records and executables available, and start loading the likely ones. Returns any warnings."""
    if not is_cache_enabled():
        return []
    faults = dict.fromkeys(_adopt(bundle, where, trust=trust))  # Each sentence once.
    PROCESS_STORE.notes.update(faults)
    if not faults:
        return []
    return [" ".join(faults)]


def check_bundle(bundle: Mapping[str, Any]) -> None:
    """Raise `ValueError` for a bundle that is malformed or past the limits. Its leaves need only a shape and dtype."""
    known_parts = {"format", "records", "pool", *_MAX_BYTES_BY_GROUP}
    if not set(bundle) <= known_parts or _size(bundle.get("format")) != 1:
        raise ValueError("it is not laid out as this perfkit writes it")
    if "records" in bundle:
        _check_limit("its records have", _size(bundle["records"]), _records.MAX_BYTES)
    if "pool" in bundle:
        _check_limit("its pool has", _size(bundle["pool"]), _stores.MAX_BYTES)
    for group, limit in _MAX_BYTES_BY_GROUP.items():
        parts = bundle.get(group, {})
        if not isinstance(parts, Mapping) or len(parts) > _stores.MAX_ARTIFACTS:
            raise ValueError(f"its {group} are not a table of at most {_stores.MAX_ARTIFACTS}")
        largest = max(map(_size, parts.values()), default=0)
        _check_limit(f"one of its {group} has", largest, limit)
    blob_sizes = [_size(blob) for blob in bundle.get("blobs", {}).values()]
    if len(blob_sizes) > 1:
        _check_limit("its blobs have", sum(blob_sizes), _stores.MAX_BYTES)


def manifests_in(bundle: Mapping[str, Any]) -> list[tuple[str, Any]]:
    """Check a bundle, and return its signed manifests with their names, the most wanted first. Raises `ValueError`."""
    if _size(bundle.get("format")) == 1:
        version = bundle_bytes(bundle["format"])[0]
        if version > FORMAT:
            raise ValueError(f"it has format {version}, and this perfkit reads up to {FORMAT}")
    check_bundle(bundle)
    manifests = bundle.get("manifests", {})
    return [(name, manifests[name]) for name in sorted(manifests, key=str)]


def blobs_in(bundle: Mapping[str, Any]) -> Mapping[str, Any]:
    """The executables' bytes by digest, for a bundle that `manifests_in` has accepted. Raises `ValueError`."""
    if "pool" not in bundle:
        return bundle.get("blobs", {})
    tables = {digest: np.asarray(table) for digest, table in bundle.get("pieces", {}).items()}
    return join(np.asarray(bundle["pool"]).reshape(-1), tables, _stores.MAX_BYTES)


def records_in(bundle: Mapping[str, Any]) -> tuple[dict[str, _records.Record], Any]:
    """A bundle's records, and its starts as JSON. Raises `ValueError`."""
    if "records" not in bundle:
        return {}, None
    return _records.unpack(bundle_bytes(bundle["records"]))


def bundle_bytes(array: Any) -> bytes:
    """The contents of one of a bundle's leaves. Raises `ValueError` if it is not an array of bytes."""
    _check_is_bytes(array)
    return np.asarray(array).tobytes()


def _adopt(bundle: Mapping[str, Any], where: str, *, trust: bool) -> list[str]:
    """Returns a sentence for each part that is skipped."""
    try:
        manifests = manifests_in(bundle)
        stored_blobs = blobs_in(bundle)
    except ValueError as error:
        return [_why_skipped(where, error)]

    faults = []
    try:
        records, starts = records_in(bundle)
        _records.adopt(records)
        _starts.adopt(starts)
    except ValueError as error:
        faults.append(f"The tuning records in {where} are skipped: {error}.")
    if manifests:
        faults += _adopt_artifacts(manifests, stored_blobs, where, trust=trust)
    return faults


def _adopt_artifacts(
    manifests: list[tuple[str, Any]], stored_blobs: Mapping[str, Any], where: str, *, trust: bool
) -> list[str]:
    key = _manifest.current_key()
    blobs: dict[str, Blob] = {}
    likely = []
    faults = []
    for name, sealed in reversed(manifests):  # The most wanted one is added last, and so counts as the most recent.
        try:
            manifest = _manifest.unseal(bundle_bytes(sealed), key, trust=trust)
            binary = manifest.binary
            data = bundle_bytes(stored_blobs.get(binary.sha256))
            blob = blobs.setdefault(binary.sha256, Blob(binary, functools.partial(bytes, data)))
            blob.data()  # Checks the digest.
        except (ValueError, LoadError) as error:
            faults.append(_why_skipped(where, error))
            continue
        artifact = PROCESS_STORE.add(Artifact(manifest, blob, "checkpoint"))
        can_preload = not (binary.has_callbacks or manifest.is_build)
        if str(name).endswith("_used") and can_preload and artifact.source == "checkpoint":
            likely.append(artifact)
    if likely and not forces_recompile():
        _start_preloading(likely[-MAX_PRELOADED:])
    return faults


def _why_skipped(where: str, error: Exception) -> str:
    if isinstance(error, _manifest.StrangerError):
        return f"The executables in {where} are skipped: they are native code, {error}. {_manifest.HOW_TO_TRUST}"
    return f"An executable in {where} is skipped: {error}."


def _start_preloading(artifacts: list[Artifact]) -> None:
    """Load them in a thread, oldest first, as a run tends to need its executables in the same order again."""
    fitting = [artifact for artifact in artifacts if artifact.fits_this_machine()]
    started = threading.Event()

    def load_all() -> None:
        try:
            for artifact in fitting:
                if threading.main_thread().is_alive():
                    _preload(artifact, started)
        finally:
            started.set()

    threading.Thread(target=load_all, name="perfkit-load").start()
    # XLA loads without the GIL, but each system call on the way there would wait its turn behind this thread.
    started.wait()


def _preload(artifact: Artifact, started: threading.Event) -> None:
    try:
        _native_builds.load_executable(artifact.blob, on_start=started.set)
    except LoadError as error:  # The blob raises it again for whoever needs the executable.
        _report.log.info("Could not load %s ahead of time: %s", artifact.manifest.request.function, error)


def _check_limit(subject: str, size: int, limit: int) -> None:
    if size > limit:
        raise ValueError(f"{subject} {size:,} bytes, and at most {limit:,} are allowed")


def _check_is_bytes(array: Any) -> None:
    if getattr(array, "dtype", None) != np.uint8:
        raise ValueError("a part of it is missing, or is not an array of bytes")


def _size(array: Any) -> int:
    _check_is_bytes(array)
    return math.prod(array.shape)


# The pool


def share(blobs: Mapping[str, bytes]) -> tuple[np.ndarray, dict[str, np.ndarray]] | None:
    """A pool of the blobs' distinct chunks, and a table of ranges in it for each blob. None if that saves little."""
    total = sum(map(len, blobs.values()))
    if total <= MIN_SAVING_BYTES:
        return None
    chunks = _chunks_of(blobs)
    pool = []
    pool_size = 0
    offsets: dict[bytes, int] = {}  # In the pool, by a chunk's digest.
    tables = {}
    for name, data in blobs.items():
        bounds: list[int] = []  # The start and the end of each range, in turn.
        for digest, start, end in chunks[name]:
            if digest not in offsets:
                offsets[digest] = pool_size
                pool.append(memoryview(data)[start:end])
                pool_size += end - start
            offset = offsets[digest]
            if bounds and bounds[-1] == offset:  # It continues the last range.
                bounds[-1] += end - start
            else:
                bounds += [offset, offset + end - start]
        tables[name] = np.array(bounds, _TABLE_DTYPE).view(np.uint8)
    if total - pool_size < MIN_SAVING_BYTES:
        return None
    return np.frombuffer(b"".join(pool), np.uint8), tables


def join(pool: np.ndarray, tables: Mapping[str, np.ndarray], limit: int) -> dict[str, np.ndarray]:
    """The blobs that `share` was given. Raises `ValueError` if they would have more than `limit` bytes together."""
    ranges = {name: np.frombuffer(table.tobytes(), _TABLE_DTYPE).reshape(-1, 2) for name, table in tables.items()}
    total = 0
    for table in ranges.values():
        for start, end in table.tolist():
            if not 0 <= start < end <= len(pool):
                raise ValueError("its pieces lie outside its pool")
            total += end - start
    _check_limit("its pieces add up to", total, limit)

    blobs = {}
    for name, table in ranges.items():
        blobs[name] = np.concatenate([pool[start:end] for start, end in table])
    return blobs


def _chunks_of(blobs: Mapping[str, bytes]) -> dict[str, list[_Chunk]]:
    global _latest_chunks
    known = _latest_chunks
    chunks = {}
    for name, data in blobs.items():
        if name in known:
            chunks[name] = known[name]
        else:
            chunks[name] = _cut_into_chunks(data)
    _latest_chunks = chunks
    return chunks


def _cut_into_chunks(data: bytes) -> list[_Chunk]:
    candidates = _possible_cuts(data)
    cuts = [0]
    while cuts[-1] < len(data):
        earliest = min(cuts[-1] + _MIN_CHUNK_BYTES, len(data))
        cuts.append(int(candidates[np.searchsorted(candidates, earliest)]))
    view = memoryview(data)
    return [_Chunk(hashlib.sha256(view[start:end]).digest(), start, end) for start, end in itertools.pairwise(cuts)]


def _possible_cuts(data: bytes) -> np.ndarray:
    """In order, the positions whose word passes the threshold, and the end."""
    found = [np.array([len(data)])]
    for shift in range(min(_WORD_BYTES, len(data))):
        words = np.frombuffer(data, "<u8", count=(len(data) - shift) // _WORD_BYTES, offset=shift)
        for first in range(0, len(words), _BLOCK_WORDS):
            passing = np.flatnonzero(words[first : first + _BLOCK_WORDS] * _MIXER >= _THRESHOLD)
            found.append((passing + first) * _WORD_BYTES + shift)
    return np.sort(np.concatenate(found))
