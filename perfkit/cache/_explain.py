"""Saying what differs between a call and the nearest stored executable.

Whether a stored executable would load here, judged from its manifest and its digest. Nothing is unpickled.
"""

import hashlib
from collections.abc import Callable, Iterable, Mapping
from typing import Any

from perfkit import _report
from perfkit._text import first_line
from perfkit.cache import _disk, _manifest, _settings
from perfkit.cache._manifest import Key, Manifest, Request
from perfkit.cache._settings import is_cache_enabled
from perfkit.fingerprint import Guards

_MAX_SHOWN = 3


def changed_names(old: Mapping[str, str], new: Mapping[str, str]) -> list[str]:
    """Names whose values differ come before names that only one side has."""
    changed = [name for name, value in new.items() if old.get(name, value) != value]
    return [*changed, *(name for name in new if name not in old), *(name for name in old if name not in new)]


def _shorten(sentences: list[str]) -> str:
    rest = len(sentences) - _MAX_SHOWN
    return "; ".join(sentences[:_MAX_SHOWN]) + (f"; and {rest} more" if rest > 0 else "")


def _change(name: str, old: str | None, new: str | None) -> str:
    if old is None or new is None:
        return f"{name} is new ({new})" if old is None else f"{name} is gone"
    if name == "CPU features":
        return f"CPU features changed ({', '.join(sorted(set(old.split()) ^ set(new.split())))})"
    return f"{name} changed from {old} to {new}"


def changes_between(old: Mapping[str, str], new: Mapping[str, str]) -> list[str]:
    return [_change(name, old.get(name), new.get(name)) for name in changed_names(old, new)]


def differences(old: Request, new: Request) -> list[str]:
    pairs = (old.hardware, new.hardware), (old.settings, new.settings), (old.options, new.options)
    return [
        change
        for before, after in (*pairs, (old.signature, new.signature))
        for change in changes_between(before, after)
    ]


def nearest_change(candidates: Iterable[Request], request: Request) -> str | None:
    found = min((differences(candidate, request) for candidate in candidates), key=len, default=None)
    return _shorten(found) if found else None


def guard_changes(old: Guards, new: Guards) -> tuple[int, str]:
    """How many items differ, and the first of them in words."""
    names = changed_names(old.items, new.items)
    # Once one thing differs, the replay parts ways and what only one side read says little.
    in_both = [f"{name} changed" for name in names if name in old.items and name in new.items]
    sentences = in_both or [f"{name} is {'new' if name in new.items else 'gone'}" for name in names]
    return len(sentences), _shorten(sentences)


def own_key() -> Key | None:
    try:
        return _manifest.existing_key()
    except (OSError, ValueError) as error:
        _report.log.info("There is no usable key: %s", error)
        return None


def describe_artifact(sealed: bytes, key: Key | None) -> tuple[dict[str, Any], Manifest | None]:
    """What a manifest says of itself, whoever signed it, and under `obstacles` what is wrong with it."""
    found: dict[str, Any] = {"function": None, "signer": _manifest.signer_of(sealed), "obstacles": []}
    try:
        manifest = _manifest.unseal(sealed, Key(b"", None), trust=True)
    except _manifest.ManifestError as error:
        return {**found, "obstacles": [str(error)]}, None
    if key is None or found["signer"] != key.signer:
        found["obstacles"].append(
            f"it is signed with another key ({found['signer']}): set the same {_manifest.KEY_VARIABLE}, "
            "or restore with trust=True"
        )
    else:
        try:
            _manifest.unseal(sealed, key)
        except _manifest.ManifestError as error:
            found["obstacles"].append(str(error))
    request, binary = manifest.request, manifest.binary
    return {
        **found,
        "function": request.function,
        "kind": "native kernel" if manifest.is_build else "executable",
        "bytes": binary.size,
        "sha256": binary.sha256,
        "memory_bytes": binary.memory_bytes,
        "platform": binary.platform,
        "target": request.hardware,
        "options": request.options,
        "skips_tracing": manifest.guards is not None,
    }, manifest


def judge_artifact(sealed: bytes, key: Key | None, blobs: Mapping[str, Any]) -> tuple[dict[str, Any], Manifest | None]:
    """`describe`, with `would_load`. This starts the backend."""
    from perfkit.cache import _native_builds, _target

    found, manifest = describe_artifact(sealed, key)
    if manifest is not None:
        capability = manifest.request.hardware.get("compute capability")
        hardware_for = (
            (lambda _: _native_builds.build_target(capability)) if manifest.is_build else _target.hardware_for
        )
        found["obstacles"] += _obstacles(manifest, blobs, hardware_for)
        here = _target.target_settings()
        # A program usually sets these itself, so they are no obstacle.
        found["needs_settings"] = {k: v for k, v in manifest.request.settings.items() if here.get(k, v) != v}
    return {**found, "would_load": not found["obstacles"]}, manifest


def _obstacles(
    manifest: Manifest, blobs: Mapping[str, Any], hardware_for: Callable[[str], dict[str, str]]
) -> list[str]:
    binary, found = manifest.binary, []
    if binary.sha256 not in blobs:
        found.append("its bytes are missing")
    elif hashlib.sha256(blobs[binary.sha256]).hexdigest() != binary.sha256:
        found.append("its bytes do not match their digest")
    try:
        found += changes_between(manifest.request.hardware, hardware_for(binary.platform))
    except RuntimeError as error:
        found.append(f"JAX does not start here ({first_line(error)})")
    if not is_cache_enabled() or _settings.forces_recompile():
        found.append("PERFKIT_RECOMPILE is set" if is_cache_enabled() else "PERFKIT_CACHE is off")
    try:
        if _disk.has_crashed(binary.sha256):
            found.append("a process died while loading or first running it, within the last day")
    except OSError as error:
        _report.log.info("Earlier crashes are unknown: %s", error)
    return found
