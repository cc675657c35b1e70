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
    store = open_store()
    if arguments.action == "stats":
        return stats(store)
    if arguments.action == "list":
        return {"directory": str(store.root), "entries": _entries(store)}
    before = stats(store)
    if arguments.action == "clear":
        store.prune(0)
        delete_record_files()
        limit = 0
    else:
        limit = before["max_bytes"] if arguments.max_bytes is None else arguments.max_bytes
        days = math.inf if arguments.older_than is None else arguments.older_than
        store.prune(limit, time.time() - days * _SECONDS_IN_A_DAY)
    after = stats(store)
    if after["bytes"] > limit or (arguments.action == "clear" and after["records"]):
        raise PermissionError(f"Some files in {store.root} could not be deleted, or are being written just now.")
    return {**after, "deleted": {name: before[name] - after[name] for name in ("entries", "records", "bytes")}}


def open_store() -> CacheFiles:
    root = cache_directory()
    if root.exists() and not root.is_dir():
        raise NotADirectoryError(f"The cache directory {root} is a file.")
    return CacheFiles(root)


def stats(store: CacheFiles) -> dict[str, Any]:
    files = store.files()
    return {
        "directory": str(store.root),
        "enabled": is_cache_enabled(),
        "entries": sum(file.path.suffix == ".json" for file in files),
        "records": len(record_files()),
        "bytes": sum(file.size for file in files),
        "max_bytes": max_cache_bytes(),
    }


def _entries(store: CacheFiles) -> list[dict[str, Any]]:
    key, entries = own_key(), []
    for file in reversed(store.files()):
        if file.path.suffix != ".json":
            continue
        try:
            entry, manifest = describe_artifact(_files.read(file.path, MAX_MANIFEST_BYTES), key)
        except (OSError, ValueError) as error:
            entry, manifest = {"function": None, "obstacles": [f"it cannot be read: {error}"]}, None
        if manifest is not None and not store.blob_path(manifest.binary.sha256).exists():
            entry["obstacles"].append("its bytes have been evicted")
        entries.append({**entry, "last_used": file.used, "file": str(file.path)})
    return entries


def tables(result: Mapping[str, Any]) -> list[Table]:
    title = f"The cache in {result['directory']}"
    if isinstance(result["entries"], list):
        header = "function", "size", "target", "last used", ""
        return [Table(title if result["entries"] else f"{title} is empty", header, list(map(_row, result["entries"])))]
    rows = [
        ("executables", result["entries"]),
        ("tuning records", result["records"]),
        ("size", f"{size(result['bytes'])} of at most {size(result['max_bytes'])}"),
        *[("off", "by PERFKIT_CACHE")] * (not result["enabled"]),
    ]
    if deleted := result.get("deleted"):
        freed = f"{deleted['entries']} executables and {deleted['records']} records, {size(deleted['bytes'])}"
        rows.append(("deleted", freed))
    return [Table(title, (), rows)]


def _row(entry: Mapping[str, Any]) -> tuple[str, ...]:
    used = datetime.datetime.fromtimestamp(entry["last_used"]).strftime("%Y-%m-%d %H:%M")
    faults = "; ".join(obstacle.partition(": set")[0] for obstacle in entry["obstacles"])
    if entry["function"] is None:
        return "unreadable", "", "", used, faults
    return entry["function"], size(entry["bytes"]), describe_target(entry["target"]), used, faults


def describe_target(hardware: Mapping[str, str]) -> str:
    if "jax" not in hardware:  # A native kernel's.
        return f"compute capability {hardware['compute capability']}" if "compute capability" in hardware else "cpu"
    devices = [value for name, value in hardware.items() if name.endswith(" devices")]
    processes = [] if hardware.get("processes", "1") == "1" else [f"{hardware['processes']} processes"]
    return ", ".join([*devices, *processes, f"JAX {hardware.get('jax')}"])
