"""Looking at the cache, filling it and emptying it."""

import itertools
import platform
from collections.abc import Callable
from pathlib import Path
from typing import Any

import jax
import jaxlib

from perfkit import _report
from perfkit._version import __version__
from perfkit.cache import _manifest, _native_builds, _records, _starts, _stores
from perfkit.cache._artifacts import EvictedError, LoadError
from perfkit.cache._records import delete_record_files
from perfkit.cache._settings import cache_directory, is_cache_enabled
from perfkit.cache._stores import PROCESS_STORE, DiskStore, log_unusable, store_users
from perfkit.cache._target import target_hardware


def _disk(on_unusable: Callable[[Path, Exception], None] = log_unusable) -> DiskStore | None:
    try:
        root = cache_directory()
    except OSError as error:
        _report.log.info("There is no disk cache: %s", error)
        return None
    return DiskStore(root, _manifest.current_key(), on_unusable) if root.is_dir() else None


def load_cached_functions(verbose: bool = True) -> int:
    """Load the disk cache's executables for this machine into memory, and return how many there were.

    It takes the most recently used ones, as many as memory keeps. `verbose=False` silences the warning
    about damaged entries.
    """
    faults: list[str] = []

    def note(where: Any, error: Exception) -> None:
        log_unusable(where, error)
        if _manifest.is_damage(error) and not isinstance(error, EvictedError):
            faults.append(f"{where}: {error}")

    disk = _disk(note) if is_cache_enabled() else None
    loaded, room = [], _stores.MAX_BYTES
    fitting = (artifact for artifact in (disk.artifacts() if disk else ()) if artifact.fits_this_machine())
    for artifact in itertools.islice(fitting, _stores.MAX_ARTIFACTS):
        if (room := room - artifact.manifest.binary.size) < 0:
            break
        try:
            artifact.blob.data() if artifact.manifest.binary.has_callbacks else _native_builds.load_executable(
                artifact.blob
            )
        except LoadError as error:
            artifact.discard()
            note(artifact.manifest.request.function, error)
        else:
            loaded.append(artifact)
    for artifact in reversed(loaded):
        artifact.source = "memory"
        PROCESS_STORE.add(artifact)
    if faults and verbose:
        _report.fallback(f"{len(faults)} of the disk cache's entries were damaged, and are deleted. {faults[0]}.")
    return len(loaded)


def cache_stats() -> dict[str, Any]:
    """`entries`, `bytes`, `hits` and `misses` for each level, and the `targets` and `devices` that have entries.

    The level `thread` is the calling thread's fast path, and counts calls. `memory`, `checkpoint` and `disk`
    count the searches for an executable since the process started or `clear_cache` was called.
    """
    disk, in_memory = _disk(), PROCESS_STORE.artifacts()
    manifests = {level: [a.manifest for a in in_memory if a.source == level] for level in _stores.LEVELS}
    manifests["disk"] = [artifact.manifest for artifact in disk.artifacts()] if disk else []
    entries, hits, misses = map(sum, zip((0, 0, 0), *(u.fast_path_counts() for u in list(store_users)), strict=True))
    stats: dict[str, Any] = {"thread": {"entries": entries, "bytes": 0, "hits": hits, "misses": misses}}
    remaining = _stores.outcomes.total()
    for level, found in manifests.items():
        remaining -= _stores.outcomes[level]
        size = sum({manifest.binary.sha256: manifest.binary.size for manifest in found}.values())
        stats[level] = {"entries": len(found), "bytes": size, "hits": _stores.outcomes[level], "misses": remaining}
    stats["disk"]["bytes"] = sum(file.size for file in disk.files()) if disk else 0
    everything = [manifest for found in manifests.values() for manifest in found]
    stats["targets"] = list({str(m.request.hardware): dict(m.request.hardware) for m in everything}.values())
    stats["devices"] = sorted({f"{m.binary.platform}:{device}" for m in everything for device in m.binary.devices})
    return stats


def clear_cache(disk: bool = False) -> None:
    """Forget every executable and record in memory, in every thread. With `disk`, also delete perfkit's files."""
    if type(disk) is not bool:
        raise TypeError(f"disk must be True or False, not {disk!r}.")
    _stores.forget_all()
    PROCESS_STORE.clear()
    _stores.outcomes.clear()
    _records.clear()
    _starts.clear()
    if disk and (store := _disk()):
        store.prune(0)
        delete_record_files()


def clear_thread_local_cache() -> None:
    """Forget the calling thread's fast path from arguments to executables. The executables stay in memory."""
    for user in list(store_users):
        user.forget_fast_path()


def version_info() -> dict[str, str | None]:
    """The versions of perfkit, Python and JAX, and of the default backend, its driver and its compiler."""
    hardware, backend = target_hardware(), jax.default_backend()
    return {
        "perfkit": __version__,
        "python": platform.python_version(),
        "jax": jax.__version__,
        "jaxlib": jaxlib.__version__,
        "backend": backend,
        "driver": None if backend == "cpu" else hardware[f"{backend} runtime"],
        "compiler": f"XLA of {hardware.get('plugins') or f'jaxlib {jaxlib.__version__}'}",
    }
