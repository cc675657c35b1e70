"""This process's executables as a pytree of `uint8` arrays, to travel in a checkpoint."""

import functools
import math
import threading
from collections.abc import Collection, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from perfkit import _report
from perfkit.cache import _builds, _manifest, _memory, _pool, _records, _settings, _signing, _starts
from perfkit.cache._artifact import Artifact, Blob, LoadError

FORMAT = 2  # A bundle without a pool is laid out as in format 1, and says so.
MAX_PRELOADED = 4
_announced_keys: set[str] = set()


class Cargo(NamedTuple):
    """What a bundle is to hold. It is quick to gather, and any thread can pack it later."""

    artifacts: Sequence[Artifact] = ()
    key: _signing.Key | None = None
    records: bytes = b""
    used: Collection[Artifact] = ()  # As opposed to those that were only restored.


def gather() -> Cargo:
    if not _settings.is_enabled():
        return Cargo()
    artifacts = _travelling()[: _memory.MAX_ARTIFACTS]
    key = _signing.current_key() if artifacts else None
    if key is not None and key.file is not None and key.signer not in _announced_keys:
        _announced_keys.add(key.signer)
        _report.log.warning(
            "Executables are signed with the key in %s. To resume warm on another machine or in a new container, "
            "set %s there to that file's contents, or restore with trust=True.",
            key.file,
            _signing.KEY_VARIABLE,
        )
    starts = _starts.export({artifact.manifest.request.key for artifact in artifacts}) if artifacts else {}
    used = {artifact for artifact in artifacts if artifact.source == "memory"}
    return Cargo(artifacts, key, _records.export(_records.known(), starts) or b"", used)


def pack(cargo: Cargo) -> tuple[dict[str, Any], list[str]]:
    """The bundle, and a sentence for each executable that had to be left out."""
    manifests: dict[str, np.ndarray] = {}
    blobs: dict[str, bytes] = {}
    faults = []
    room = _memory.MAX_BYTES
    for artifact in cargo.artifacts:
        binary = artifact.manifest.binary
        if binary.sha256 not in blobs and binary.size > room and blobs:
            continue
        try:
            sealed = _manifest.seal(artifact.manifest, cargo.key)  # type: ignore[arg-type]
            data = artifact.blob.data()
        except (_manifest.ManifestError, LoadError) as error:
            _memory.PROCESS.remove(artifact)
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
    if room >= 0 and (shared := _pool.share(blobs)) is not None:
        bundle["format"][0] = FORMAT
        bundle["pool"], bundle["pieces"] = shared
    else:
        bundle["blobs"] = {name: np.frombuffer(data, np.uint8) for name, data in blobs.items()}
    return bundle, faults


def _travelling() -> list[Artifact]:
    """The most wanted first: each executable after the native kernels that it calls, and then the other kernels."""
    held, ordered = _memory.PROCESS.worth_carrying(), list[Artifact]()
    for artifact in sorted(held, key=lambda artifact: artifact.manifest.is_build):
        ordered += [*filter(None, _builds.called_by(artifact.manifest.binary.custom_calls).values()), artifact]
    return list({artifact.manifest.name: artifact for artifact in ordered}.values())


def adopt(bundle: Mapping[str, Any], where: str, *, trust: bool) -> list[str]:
    """Make a bundle's executables available, and start loading the likely ones. Returns any warnings."""
    if not _settings.is_enabled():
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
    key = _signing.current_key() if entries else None
    for name, sealed in reversed(entries):
        try:
            manifest = _manifest.unseal(to_bytes(sealed), key, trust=trust)  # type: ignore[arg-type]
            binary = manifest.binary
            data = to_bytes(stored.get(binary.sha256))
            blob = blobs.setdefault(binary.sha256, Blob(binary, functools.partial(bytes, data)))
            blob.data()
        except (ValueError, LoadError) as error:
            faults[_skipped(where, error)] = None
            continue
        artifact = _memory.PROCESS.add(Artifact(manifest, blob, "checkpoint"))
        is_loadable = not (binary.has_callbacks or manifest.is_build)
        if str(name).endswith("_used") and is_loadable and artifact.source == "checkpoint":
            wanted.append(artifact)
    if wanted and not _settings.forces_recompile():
        _start_loading(wanted[-MAX_PRELOADED:])
    _memory.PROCESS.notes.update(faults)
    return [" ".join(faults)] if faults else []


def records_in(bundle: Mapping[str, Any]) -> tuple[dict[str, _records.Record], Any]:
    """The records and the starts. Raises `ValueError`."""
    return _records.unpack(to_bytes(bundle["records"])) if "records" in bundle else ({}, None)


def of_records(records: dict[str, _records.Record]) -> dict[str, Any]:
    """A bundle that holds nothing else."""
    return pack(Cargo(records=_records.export(records, {}) or b""))[0]


def check_layout(bundle: Mapping[str, Any]) -> None:
    """Raises `ValueError` past the limits. The leaves need only a shape and a dtype."""
    groups = {"manifests": _manifest.MAX_BYTES, "blobs": _manifest.MAX_BLOB_BYTES, "pieces": _pool.MAX_TABLE_BYTES}
    if not set(bundle) <= {"format", "records", "pool", *groups} or _size(bundle.get("format")) != 1:
        raise ValueError("it is not laid out as this perfkit writes it")
    if "records" in bundle and (size := _size(bundle["records"])) > _records.MAX_BYTES:
        raise ValueError(f"its records have {size:,} bytes, and at most {_records.MAX_BYTES:,} are allowed")
    if "pool" in bundle and (size := _size(bundle["pool"])) > _memory.MAX_BYTES:
        raise ValueError(f"its pool has {size:,} bytes, and at most {_memory.MAX_BYTES:,} are allowed")
    for group, limit in groups.items():
        parts = bundle.get(group, {})
        if not isinstance(parts, Mapping) or len(parts) > _memory.MAX_ARTIFACTS:
            raise ValueError(f"its {group} are not a table of at most {_memory.MAX_ARTIFACTS}")
        if (size := max(map(_size, parts.values()), default=0)) > limit:
            raise ValueError(f"one of its {group} has {size:,} bytes, and at most {limit:,} are allowed")
    sizes = sorted(map(_size, bundle.get("blobs", {}).values()))
    if len(sizes) > 1 and sum(sizes) > _memory.MAX_BYTES:
        raise ValueError(f"its blobs have {sum(sizes):,} bytes, and at most {_memory.MAX_BYTES:,} are allowed")


def _size(array: Any) -> int:
    if getattr(array, "dtype", None) != np.uint8:
        raise ValueError("a part of it is missing, or is not an array of bytes")
    return math.prod(array.shape)


def manifests_in(bundle: Mapping[str, Any]) -> list[tuple[str, Any]]:
    if _size(bundle.get("format")) == 1 and (version := to_bytes(bundle["format"])[0]) > FORMAT:
        raise ValueError(f"it has format {version}, and this perfkit reads up to {FORMAT}")
    check_layout(bundle)
    return sorted(bundle.get("manifests", {}).items(), key=lambda entry: str(entry[0]))


def blobs_in(bundle: Mapping[str, Any]) -> Mapping[str, Any]:
    """By their digests, for a bundle that `manifests_in` has accepted. Raises `ValueError`."""
    if "pool" not in bundle:
        return bundle.get("blobs", {})
    tables = {name: np.asarray(table) for name, table in bundle.get("pieces", {}).items()}
    return _pool.join(np.asarray(bundle["pool"]).reshape(-1), tables, _memory.MAX_BYTES)


def to_bytes(array: Any) -> bytes:
    _size(array)
    return np.asarray(array).tobytes()


def _skipped(where: str, error: Exception) -> str:
    if isinstance(error, _manifest.StrangerError):
        return f"The executables in {where} are skipped: they are native code, {error}. {_signing.HOW_TO_TRUST}"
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
        artifact.blob.load(on_start=started.set)
    except LoadError as error:  # The blob raises it again for whoever needs the executable.
        _report.log.info("Could not load %s ahead of time: %s", artifact.manifest.request.function, error)
