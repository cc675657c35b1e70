"""`perfkit doctor`: check the cache, the signing key, and a real save and resume.

The resume is two runs of `_trial_run`. Only those child processes start a backend, as an accelerator may take just one
process at a time.
"""

import argparse
import importlib.metadata
import json
import os
import platform
import secrets
import subprocess
import sys
import tempfile
from collections import Counter
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from perfkit._tables import Table
from perfkit._text import duration, size
from perfkit._version import __version__
from perfkit.cache import KEY_VARIABLE, existing_key, is_cache_enabled, key_file, own_key
from perfkit.cli import _cache

_PACKAGES = ("jax", "jaxlib", "flax", "optax", "orbax-checkpoint", "equinox", "libtpu")
_SECONDS_FOR_A_RUN = 600


def run(arguments: argparse.Namespace) -> dict[str, Any]:
    """Make every check, and give the results as JSON."""
    installed = {found.name.lower().replace("_", "-"): found.version for found in importlib.metadata.distributions()}
    versions = {"perfkit": __version__, "python": platform.python_version()}
    versions.update({name: installed[name] for name in _PACKAGES if name in installed})
    versions.update({name: version for name, version in sorted(installed.items()) if name.endswith("-pjrt")})
    checks = {"cache": _checked(_cache_status), "key": _checked(_key_status), "resume": _checked(_resume)}
    first_run = checks["resume"].get("first", {})
    return {
        "ok": all(check["ok"] for check in checks.values()),
        "versions": versions,
        "backend": first_run.get("backend"),
        "devices": first_run.get("devices"),
        **checks,
    }


def tables(result: Mapping[str, Any]) -> list[Table]:
    """Lay out the result of `run` for a terminal."""
    counts = Counter(result["devices"] or ())
    devices = ", ".join(f"{count} x {kind}" for kind, count in counts.items())
    installed = [*result["versions"].items(), ("devices", devices or "unknown")]
    checks = []
    for name in ("cache", "key", "resume"):
        verdict = "ok" if result[name]["ok"] else "FAILED"
        checks.append((name, verdict, result[name]["summary"]))
    return [Table("Installed", (), installed), Table("Checks", (), checks)]


def _checked(check: Callable[[], dict[str, Any]]) -> dict[str, Any]:
    try:
        return {"ok": True, **check()}
    except (OSError, ValueError, subprocess.TimeoutExpired) as error:
        return {"ok": False, "summary": str(error)}


def _check_writable(directory: Path) -> None:
    """Raise unless `directory`, or the nearest one above it that exists, is writable. Nothing is made."""
    nearest = next(path for path in (directory, *directory.parents) if path.exists())
    try:
        tempfile.TemporaryFile(dir=nearest).close()
    except OSError as error:
        raise OSError(f"{directory} cannot be written: {error.strerror}") from error


def _cache_status() -> dict[str, Any]:
    store = _cache.open_store()
    stats = _cache.stats(store)
    if not stats["enabled"]:
        return {**stats, "summary": "turned off by PERFKIT_CACHE"}
    _check_writable(store.root)
    used = f"{stats['entries']} executables, {size(stats['bytes'])} of at most {size(stats['max_bytes'])}"
    return {**stats, "summary": f"{store.root}: {used}"}


def _key_status() -> dict[str, Any]:
    key = existing_key()
    if key is None:
        _check_writable(key_file().parent)
        return {"signer": None, "summary": f"none yet; the first compile makes {key_file()}"}
    if key.file:
        source = f"{key.file}; other machines need its contents in {KEY_VARIABLE}"
    else:
        source = KEY_VARIABLE
    return {"signer": key.signer, "summary": f"signer {key.signer}, from {source}"}


def _resume() -> dict[str, Any]:
    variables = {}
    if not own_key():  # A temporary one, so that the runs make no key file.
        variables[KEY_VARIABLE] = secrets.token_hex(32)
    with tempfile.TemporaryDirectory(prefix="perfkit-doctor-") as scratch:
        # Each has an empty cache, so the second can have its executable from the checkpoint only.
        first = _trial_run(Path(scratch), "first", variables)
        second = _trial_run(Path(scratch), "second", variables)
    is_warm = second["source"] == "checkpoint" and not second["traced"]
    is_same = first["loss"] == second["loss"]
    if not is_warm:
        work = "compile" if second["source"] == "compiled" else "trace"
        cause = second["reason"] if is_cache_enabled() else "PERFKIT_CACHE is off"
        summary = f"a new process had to {work} again: {cause}"
    elif not is_same:
        summary = f"the loss after the resume is {float.fromhex(second['loss'])}, not {float.fromhex(first['loss'])}"
    else:
        times = f"first step after {duration(second['seconds'])}, against {duration(first['seconds'])} cold"
        summary = f"a new process went on bit for bit, without tracing or compiling: {times}"
    return {"ok": is_warm and is_same, "summary": summary, "first": first, "second": second}


def _trial_run(scratch: Path, name: str, variables: Mapping[str, str]) -> dict[str, Any]:
    command = [sys.executable, "-P", "-m", "perfkit.cli._trial_run", str(scratch / "run")]
    environment = {**os.environ, **variables, "PERFKIT_CACHE_DIR": str(scratch / name)}
    environment["PYTHONPATH"] = os.pathsep.join(path for path in sys.path if path)
    done = subprocess.run(
        command, env=environment, capture_output=True, text=True, errors="replace", timeout=_SECONDS_FOR_A_RUN
    )
    if done.returncode:
        lines = [line for line in done.stderr.splitlines() if line.strip() and not line.startswith((" ", "***"))]
        raise ChildProcessError(f"the {name} run ended with status {done.returncode}: {''.join(lines[-1:])}")
    return json.loads(done.stdout.splitlines()[-1])
