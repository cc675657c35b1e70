"""`perfkit cache`: show the disk cache, or shrink it. No action imports JAX or makes a key."""

import argparse
import datetime
import math
import time
from collections.abc import Mapping
from typing import Any

from perfkit import _files
from perfkit._tables import Table
from perfkit._text import size
from perfkit.cache import (
    MAX_MANIFEST_BYTES,
    CacheFiles,
    cache_directory,
    delete_record_files,
    describe_artifact,
    is_cache_enabled,
    max_cache_bytes,
    own_key,
    record_files,
)

_SECONDS_IN_A_DAY = 24 * 3600


def run(arguments: argparse.Namespace) -> dict[str, Any]:
    """Carry out the action, and describe the cache as JSON."""
    store = open_store()
    if arguments.action == "stats":
        return stats(store)
    if arguments.action == "list":
        return {"directory": str(store.root), "entries": _entries(store)}
    return _shrink(store, arguments)


def tables(result: Mapping[str, Any]) -> list[Table]:
    """Lay out the result of `run` for a terminal."""
    title = f"The cache in {result['directory']}"
    if isinstance(result["entries"], list):  # From `list`. The other actions give a count.
        if not result["entries"]:
            title += " is empty"
        header = ("function", "size", "target", "last used", "")
        return [Table(title, header, [_row(entry) for entry in result["entries"]])]
    rows = [
        ("executables", result["entries"]),
        ("tuning records", result["records"]),
        ("size", f"{size(result['bytes'])} of at most {size(result['max_bytes'])}"),
    ]
    if not result["enabled"]:
        rows.append(("off", "by PERFKIT_CACHE"))
    deleted = result.get("deleted")
    if deleted:
        freed = f"{deleted['entries']} executables and {deleted['records']} records, {size(deleted['bytes'])}"
        rows.append(("deleted", freed))
    return [Table(title, (), rows)]


def open_store() -> CacheFiles:
    """Open the disk cache, without making its directory."""
    root = cache_directory()
    if root.exists() and not root.is_dir():
        raise NotADirectoryError(f"The cache directory {root} is a file.")
    return CacheFiles(root)


def stats(store: CacheFiles) -> dict[str, Any]:
    """Say where the cache is and how full, as JSON."""
    files = store.files()
    return {
        "directory": str(store.root),
        "enabled": is_cache_enabled(),
        "entries": sum(file.path.suffix == ".json" for file in files),
        "records": len(record_files()),
        "bytes": sum(file.size for file in files),
        "max_bytes": max_cache_bytes(),
    }


def describe_target(target: Mapping[str, str]) -> str:
    """Say in a few words where an artifact runs."""
    if "jax" not in target:  # A native kernel's.
        if "compute capability" in target:
            return f"compute capability {target['compute capability']}"
        return "cpu"
    parts = [value for name, value in target.items() if name.endswith(" devices")]
    if target.get("processes", "1") != "1":
        parts.append(f"{target['processes']} processes")
    parts.append(f"JAX {target['jax']}")
    return ", ".join(parts)


def _shrink(store: CacheFiles, arguments: argparse.Namespace) -> dict[str, Any]:
    before = stats(store)
    if arguments.action == "clear":
        limit = 0
        store.prune(limit)
        delete_record_files()
    else:
        limit = arguments.max_bytes
        if limit is None:
            limit = before["max_bytes"]
        days = arguments.older_than
        if days is None:
            days = math.inf
        store.prune(limit, time.time() - days * _SECONDS_IN_A_DAY)
    after = stats(store)
    if after["bytes"] > limit or (arguments.action == "clear" and after["records"]):
        raise PermissionError(f"Some files in {store.root} could not be deleted, or are being written just now.")
    deleted = {name: before[name] - after[name] for name in ("entries", "records", "bytes")}
    return {**after, "deleted": deleted}


def _entries(store: CacheFiles) -> list[dict[str, Any]]:
    """Describe each artifact, the most recently used first."""
    key = own_key()
    entries = []
    for file in reversed(store.files()):
        if file.path.suffix != ".json":
            continue
        try:
            entry, manifest = describe_artifact(_files.read(file.path, MAX_MANIFEST_BYTES), key)
        except (OSError, ValueError) as error:
            entry = {"function": None, "obstacles": [f"it cannot be read: {error}"]}
            manifest = None
        if manifest is not None and not store.blob_path(manifest.binary.sha256).exists():
            entry["obstacles"].append("its bytes have been evicted")
        entries.append({**entry, "last_used": file.used, "file": str(file.path)})
    return entries


def _row(entry: Mapping[str, Any]) -> tuple[str, ...]:
    used = datetime.datetime.fromtimestamp(entry["last_used"]).strftime("%Y-%m-%d %H:%M")
    faults = "; ".join(obstacle.partition(": set")[0] for obstacle in entry["obstacles"])
    if entry["function"] is None:
        return "unreadable", "", "", used, faults
    return entry["function"], size(entry["bytes"]), describe_target(entry["target"]), used, faults
