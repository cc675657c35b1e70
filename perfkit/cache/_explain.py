"""Explanations for people: why a call missed the cache, and whether a stored executable would load here.

The first part puts the differences between two requests, or two sets of guards, into words. The second serves the
command line, and judges an artifact by its manifest and its digest alone, so nothing is unpickled.

`perfkit cache` imports this file, so only the functions that start the backend import JAX.
"""

import hashlib
from collections.abc import Iterable, Mapping
from typing import Any

from perfkit import _report
from perfkit._text import first_line
from perfkit.cache import _disk, _manifest
from perfkit.cache._manifest import Key, Manifest, Request
from perfkit.cache._settings import forces_recompile, is_cache_enabled
from perfkit.fingerprint import Guards

_MAX_SHOWN = 3


# Why a call missed


def nearest_change(candidates: Iterable[Request], request: Request) -> str | None:
    """How `request` differs from the candidate that is most like it. None if there is none, or one is equal."""
    fewest = min((_request_changes(candidate, request) for candidate in candidates), key=len, default=None)
    if not fewest:
        return None
    return _shorten(fewest)


def guard_changes(old: Guards, new: Guards) -> tuple[int, str]:
    """How many items differ between two sets of guards, and the first of them in words."""
    names = changed_names(old.items, new.items)
    sentences = [f"{name} changed" for name in names if name in old.items and name in new.items]
    # After a changed value the replay takes another path, so what only one side read then says little.
    if not sentences:
        for name in names:
            state = "new" if name in new.items else "gone"
            sentences.append(f"{name} is {state}")
    return len(sentences), _shorten(sentences)


def changes_between(old: Mapping[str, str], new: Mapping[str, str]) -> list[str]:
    """A sentence for each entry that differs between two tables."""
    return [_describe_change(name, old.get(name), new.get(name)) for name in changed_names(old, new)]


def changed_names(old: Mapping[str, str], new: Mapping[str, str]) -> list[str]:
    """The names that differ between two tables: first those with another value, then the new, then the removed."""
    changed = [name for name in new if name in old and old[name] != new[name]]
    added = [name for name in new if name not in old]
    removed = [name for name in old if name not in new]
    return changed + added + removed


def _request_changes(old: Request, new: Request) -> list[str]:
    return [
        *changes_between(old.hardware, new.hardware),
        *changes_between(old.settings, new.settings),
        *changes_between(old.options, new.options),
        *changes_between(old.signature, new.signature),
    ]


def _describe_change(name: str, old: str | None, new: str | None) -> str:
    if old is None:
        return f"{name} is new ({new})"
    if new is None:
        return f"{name} is gone"
    if name == "CPU features":
        on_one_side = set(old.split()) ^ set(new.split())
        return f"CPU features changed ({', '.join(sorted(on_one_side))})"
    return f"{name} changed from {old} to {new}"


def _shorten(sentences: list[str]) -> str:
    text = "; ".join(sentences[:_MAX_SHOWN])
    if len(sentences) > _MAX_SHOWN:
        text += f"; and {len(sentences) - _MAX_SHOWN} more"
    return text


# Whether an artifact would load


def own_key() -> Key | None:
    """This user's signing key, if there is a usable one. None is generated."""
    try:
        return _manifest.existing_key()
    except (OSError, ValueError) as error:
        _report.log.info("There is no usable key: %s", error)
        return None


def describe_artifact(sealed: bytes, key: Key | None) -> tuple[dict[str, Any], Manifest | None]:
    """A JSON description of a manifest, whoever signed it, and the manifest if it can be parsed.

    The description's `obstacles` say what is wrong with the manifest or its signature.
    """
    signer = _manifest.signer_of(sealed)
    try:
        manifest = _manifest.unseal(sealed, Key(b"", None), trust=True)
    except _manifest.ManifestError as error:
        return {"function": None, "signer": signer, "obstacles": [str(error)]}, None
    description = {
        "function": manifest.request.function,
        "signer": signer,
        "obstacles": _signing_obstacles(sealed, signer, key),
        "kind": "native kernel" if manifest.is_build else "executable",
        "bytes": manifest.binary.size,
        "sha256": manifest.binary.sha256,
        "memory_bytes": manifest.binary.memory_bytes,
        "platform": manifest.binary.platform,
        "target": manifest.request.hardware,
        "options": manifest.request.options,
        "skips_tracing": manifest.guards is not None,
    }
    return description, manifest


def judge_artifact(sealed: bytes, key: Key | None, blobs: Mapping[str, Any]) -> tuple[dict[str, Any], Manifest | None]:
    """`describe_artifact`, with this machine's obstacles, `needs_settings` and `would_load`. It starts the backend."""
    description, manifest = describe_artifact(sealed, key)
    if manifest is not None:
        description["obstacles"] += _loading_obstacles(manifest, blobs)
        # A program usually sets these itself, so they are no obstacle.
        description["needs_settings"] = _settings_that_differ(manifest)
    description["would_load"] = not description["obstacles"]
    return description, manifest


def _signing_obstacles(sealed: bytes, signer: str | None, key: Key | None) -> list[str]:
    if key is None or signer != key.signer:
        return [
            f"it is signed with another key ({signer}): set the same {_manifest.KEY_VARIABLE}, "
            "or restore with trust=True"
        ]
    try:
        _manifest.unseal(sealed, key)
    except _manifest.ManifestError as error:
        return [str(error)]
    return []


def _loading_obstacles(manifest: Manifest, blobs: Mapping[str, Any]) -> list[str]:
    sha256 = manifest.binary.sha256
    obstacles = []
    if sha256 not in blobs:
        obstacles.append("its bytes are missing")
    elif hashlib.sha256(blobs[sha256]).hexdigest() != sha256:
        obstacles.append("its bytes do not match their digest")

    obstacles += _hardware_obstacles(manifest)

    if not is_cache_enabled():
        obstacles.append("PERFKIT_CACHE is off")
    elif forces_recompile():
        obstacles.append("PERFKIT_RECOMPILE is set")

    try:
        if _disk.has_crashed(sha256):
            obstacles.append("a process died while loading or first running it, within the last day")
    except OSError as error:
        _report.log.info("Earlier crashes are unknown: %s", error)
    return obstacles


def _hardware_obstacles(manifest: Manifest) -> list[str]:
    from perfkit.cache import _native_builds, _target

    stored = manifest.request.hardware
    try:
        if manifest.is_build:
            here = _native_builds.build_target(stored.get("compute capability"))
        else:
            here = _target.hardware_for(manifest.binary.platform)
    except RuntimeError as error:
        return [f"JAX does not start here ({first_line(error)})"]
    return changes_between(stored, here)


def _settings_that_differ(manifest: Manifest) -> dict[str, str]:
    from perfkit.cache import _target

    here = _target.target_settings()
    return {name: value for name, value in manifest.request.settings.items() if name in here and here[name] != value}
