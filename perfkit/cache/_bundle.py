"""This process's executables as a pytree of `uint8` arrays, to travel in a checkpoint."""

import functools
import math
import threading
from collections.abc import Mapping
from typing import Any

import numpy as np

from perfkit import _report
from perfkit.cache import _builds, _manifest, _memory, _records, _settings, _signing, _starts
from perfkit.cache._artifact import Artifact, Blob, LoadError

MAX_PRELOADED = 4
_announced_keys: set[str] = set()


def export(*, is_stored: bool = True) -> tuple[dict[str, Any], list[str]]:
    """The bundle, and a sentence for each executable that had to be left out.

    Orbax stores one rank's bundle, so the others pass an empty one.
    """
    manifests: dict[str, np.ndarray] = {}
    blobs: dict[str, np.ndarray] = {}
    faults = []
    artifacts = _travelling()[: _memory.MAX_ARTIFACTS] if is_stored and _settings.is_enabled() else []
    key = _signing.current_key() if artifacts else None
    room = _memory.MAX_BYTES
    for artifact in artifacts:
        binary = artifact.manifest.binary
        if binary.sha256 not in blobs and binary.size > room and blobs:
            continue
        try:
            sealed, data = _manifest.seal(artifact.manifest, key), artifact.blob.data()  # type: ignore[arg-type]
        except (_manifest.ManifestError, LoadError) as error:
            _memory.PROCESS.remove(artifact)
            faults.append(f"The executable of {artifact.manifest.request.function} is not saved: {error}.")
            continue
        room -= 0 if binary.sha256 in blobs else binary.size
        # The name keeps the order, and says which ones the next run is likely to want.
        name = f"{len(manifests):03}_{'used' if artifact.source == 'memory' else 'carried'}"
        manifests[name], blobs[binary.sha256] = np.frombuffer(sealed, np.uint8), np.frombuffer(data, np.uint8)
    if key is not None and key.file is not None and key.signer not in _announced_keys:
        _announced_keys.add(key.signer)
        _report.log.warning(
            "Executables are signed with the key in %s. To resume warm on another machine or in a new container, "
            "set %s there to that file's contents, or restore with trust=True.",
            key.file,
            _signing.KEY_VARIABLE,
        )
    bundle = _bare()
    starts = _starts.export({artifact.manifest.request.key for artifact in artifacts}) if manifests else {}
    if is_stored and _settings.is_enabled() and (records := _records.export(_records.known(), starts)):
        bundle["records"] = np.frombuffer(records, np.uint8)
    return {**bundle, "manifests": manifests, "blobs": blobs} if manifests else bundle, faults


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
            data = to_bytes(bundle.get("blobs", {}).get(binary.sha256))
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
    data = _records.export(records, {})
    return {**_bare(), **({"records": np.frombuffer(data, np.uint8)} if data else {})}


def _bare() -> dict[str, Any]:
    return {"format": np.array([_manifest.FORMAT], np.uint8)}


def check_layout(bundle: Mapping[str, Any]) -> None:
    """Raises `ValueError` past the limits. The leaves need only a shape and a dtype."""
    groups = {"manifests": _manifest.MAX_BYTES, "blobs": _manifest.MAX_BLOB_BYTES}
    if not set(bundle) <= {"format", "records", *groups} or _size(bundle.get("format")) != 1:
        raise ValueError("it is not laid out as this perfkit writes it")
    if "records" in bundle and (size := _size(bundle["records"])) > _records.MAX_BYTES:
        raise ValueError(f"its records have {size:,} bytes, and at most {_records.MAX_BYTES:,} are allowed")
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
    if _size(bundle.get("format")) == 1 and (version := to_bytes(bundle["format"])[0]) > _manifest.FORMAT:
        raise ValueError(f"it has format {version}, and this perfkit reads up to {_manifest.FORMAT}")
    check_layout(bundle)
    return sorted(bundle.get("manifests", {}).items(), key=lambda entry: str(entry[0]))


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
