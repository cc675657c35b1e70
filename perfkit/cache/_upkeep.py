"""The public functions that inspect the cache, fill it and empty it."""

import itertools
import platform
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import jax
import jaxlib

from perfkit import _report
from perfkit._version import __version__
from perfkit.cache import _manifest, _native_builds, _records, _starts, _stores
from perfkit.cache._artifacts import Artifact, EvictedError, LoadError
from perfkit.cache._manifest import Manifest
from perfkit.cache._settings import cache_directory, is_cache_enabled
from perfkit.cache._stores import PROCESS_STORE, DiskStore, log_unusable, store_users
from perfkit.cache._target import target_hardware


def load_cached_functions(verbose: bool = True) -> int:
    """Load the disk cache's executables for this machine into memory.

    It takes the most recently used ones, as many as memory keeps. Damaged entries are deleted.

    Args:
        verbose: False silences the warning about damaged entries.

    Returns:
        How many were loaded.

    Example:
        >>> import jax
        >>> from perfkit.cache import clear_cache, load_cached_functions, smart_compile
        >>> _ = smart_compile(jax.jit(lambda x: 2 * x).lower(1.0))
        >>> clear_cache()  # As in a new process.
        >>> load_cached_functions() > 0
        True
    """
    if not is_cache_enabled():
        return 0
    damage: list[str] = []

    def note_unusable(where: Path | str, error: Exception) -> None:
        log_unusable(where, error)
        if _manifest.is_damage(error) and not isinstance(error, EvictedError):
            damage.append(f"{where}: {error}")

    disk = _existing_disk_store(note_unusable)
    if disk is None:
        return 0
    loaded = []
    for artifact in _latest_that_fit(disk):
        try:
            _load(artifact)
        except LoadError as error:
            artifact.discard()
            note_unusable(artifact.manifest.request.function, error)
        else:
            loaded.append(artifact)
    for artifact in reversed(loaded):
        artifact.source = "memory"
        PROCESS_STORE.add(artifact)
    if damage and verbose:
        _report.fallback(f"{len(damage)} of the disk cache's entries were damaged, and are deleted. {damage[0]}.")
    return len(loaded)


def cache_stats() -> dict[str, Any]:
    """What each level of the cache holds, and how often it has served.

    Returns:
        A dictionary with `entries`, `bytes`, `hits` and `misses` under each of the levels `thread`, `memory`,
        `checkpoint` and `disk`, and with lists of the `targets` and `devices` that have entries. `thread` is the
        calling thread's fast path, and counts calls. The others count the lookups of an executable since the
        process started or `clear_cache` was called.

    Example:
        >>> import jax
        >>> from perfkit.cache import cache_stats, smart_compile
        >>> lowered = jax.jit(lambda x: 2 * x).lower(1.0)
        >>> _ = smart_compile(lowered)
        >>> before = cache_stats()["memory"]["hits"]
        >>> _ = smart_compile(lowered)
        >>> cache_stats()["memory"]["hits"] - before
        1
    """
    disk = _existing_disk_store()
    manifests = _manifests_by_level(disk)
    stats: dict[str, Any] = {"thread": _fast_path_stats()}
    unserved = _stores.outcomes.total()
    everything: list[Manifest] = []
    for level in _stores.LEVELS:
        unserved -= _stores.outcomes[level]
        stats[level] = {
            "entries": len(manifests[level]),
            "bytes": _stores.total_bytes(manifests[level]),
            "hits": _stores.outcomes[level],
            "misses": unserved,
        }
        everything += manifests[level]
    if disk is not None:  # All of its files count, also the manifests and other signers' executables.
        stats["disk"]["bytes"] = sum(file.size for file in disk.files())

    targets = {}
    devices: set[str] = set()
    for manifest in everything:
        targets[str(manifest.request.hardware)] = dict(manifest.request.hardware)
        devices.update(f"{manifest.binary.platform}:{device}" for device in manifest.binary.devices)
    stats["targets"] = list(targets.values())
    stats["devices"] = sorted(devices)
    return stats


def clear_cache(disk: bool = False) -> None:
    """Forget every executable and record in memory, in every thread.

    Args:
        disk: True also deletes the files that perfkit wrote in the disk cache.

    Raises:
        TypeError: `disk` is not a bool.

    Example:
        >>> import jax
        >>> from perfkit.cache import cache_stats, clear_cache, smart_compile
        >>> _ = smart_compile(jax.jit(lambda x: 2 * x).lower(1.0))
        >>> clear_cache()
        >>> cache_stats()["memory"]["entries"]
        0
    """
    if type(disk) is not bool:
        raise TypeError(f"disk must be True or False, not {disk!r}.")
    _stores.forget_all()
    PROCESS_STORE.clear()
    _stores.outcomes.clear()
    _records.clear()
    _starts.clear()
    if not disk:
        return
    store = _existing_disk_store()
    if store is not None:
        store.prune(0)
        _records.delete_record_files()


def clear_thread_local_cache() -> None:
    """Forget the calling thread's fast path from arguments to executables. The executables stay in memory.

    Example:
        >>> import jax.numpy as jnp
        >>> import perfkit
        >>> double = perfkit.compile(lambda x: 2 * x)
        >>> _ = double(jnp.ones(3))
        >>> perfkit.cache.clear_thread_local_cache()
        >>> perfkit.cache.cache_stats()["thread"]["entries"]
        0
    """
    for user in list(store_users):
        user.forget_fast_path()


def version_info() -> dict[str, str | None]:
    """The versions of perfkit and of what it compiles with. This starts JAX's backend.

    Returns:
        The versions of `perfkit`, `python`, `jax` and `jaxlib`, the name of the default `backend`, and its `driver`
        and `compiler`. The CPU's driver is None.

    Example:
        >>> import jax
        >>> from perfkit.cache import version_info
        >>> version_info()["jax"] == jax.__version__
        True
    """
    hardware = target_hardware()
    backend = jax.default_backend()
    driver = None
    if backend != "cpu":
        driver = hardware[f"{backend} runtime"]
    home_of_xla = f"jaxlib {jaxlib.__version__}"
    if hardware.get("plugins"):
        home_of_xla = hardware["plugins"]
    return {
        "perfkit": __version__,
        "python": platform.python_version(),
        "jax": jax.__version__,
        "jaxlib": jaxlib.__version__,
        "backend": backend,
        "driver": driver,
        "compiler": f"XLA of {home_of_xla}",
    }


def _existing_disk_store(on_unusable: Callable[[Path, Exception], None] = log_unusable) -> DiskStore | None:
    try:
        root = cache_directory()
    except OSError as error:
        _report.log.info("There is no disk cache: %s", error)
        return None
    if not root.is_dir():
        return None
    return DiskStore(root, _manifest.current_key(), on_unusable)


def _latest_that_fit(disk: DiskStore) -> Iterator[Artifact]:
    """The most recently used artifacts for this machine, up to the caps of the memory store."""
    for_this_machine = (artifact for artifact in disk.artifacts() if artifact.fits_this_machine())
    room = _stores.MAX_BYTES
    for artifact in itertools.islice(for_this_machine, _stores.MAX_ARTIFACTS):
        room -= artifact.manifest.binary.size
        if room < 0:
            return
        yield artifact


def _load(artifact: Artifact) -> None:
    if artifact.manifest.binary.has_callbacks:  # Loading it needs a fresh lowering, so it is only read.
        artifact.blob.data()
    else:
        _native_builds.load_executable(artifact.blob)


def _manifests_by_level(disk: DiskStore | None) -> dict[str, list[Manifest]]:
    in_memory = PROCESS_STORE.artifacts()
    manifests = {
        "memory": [artifact.manifest for artifact in in_memory if artifact.source == "memory"],
        "checkpoint": [artifact.manifest for artifact in in_memory if artifact.source == "checkpoint"],
        "disk": [],
    }
    if disk is not None:
        manifests["disk"] = [artifact.manifest for artifact in disk.artifacts()]
    return manifests


def _fast_path_stats() -> dict[str, int]:
    stats = {"entries": 0, "bytes": 0, "hits": 0, "misses": 0}
    for user in list(store_users):
        entries, hits, misses = user.fast_path_counts()
        stats["entries"] += entries
        stats["hits"] += hits
        stats["misses"] += misses
    return stats
