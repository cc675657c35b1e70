"""Whether a stored executable would load here, judged from its manifest and its digest. Nothing is unpickled."""

import hashlib
from collections.abc import Callable, Mapping
from typing import Any

from perfkit import _report
from perfkit._text import first_line
from perfkit.cache import _crashes, _explain, _manifest, _settings, _signing
from perfkit.cache._manifest import Manifest
from perfkit.cache._signing import Key


def own_key() -> Key | None:
    try:
        return _signing.existing_key()
    except (OSError, ValueError) as error:
        _report.log.info("There is no usable key: %s", error)
        return None


def describe(sealed: bytes, key: Key | None) -> tuple[dict[str, Any], Manifest | None]:
    """What a manifest says of itself, whoever signed it, and under `obstacles` what is wrong with it."""
    found: dict[str, Any] = {"function": None, "signer": _manifest.signer_of(sealed), "obstacles": []}
    try:
        manifest = _manifest.unseal(sealed, Key(b"", None), trust=True)
    except _manifest.ManifestError as error:
        return {**found, "obstacles": [str(error)]}, None
    if key is None or found["signer"] != key.signer:
        found["obstacles"].append(
            f"it is signed with another key ({found['signer']}): set the same {_signing.KEY_VARIABLE}, "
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


def judge(sealed: bytes, key: Key | None, blobs: Mapping[str, Any]) -> tuple[dict[str, Any], Manifest | None]:
    """`describe`, with `would_load`. This starts the backend."""
    from perfkit.cache import _builds, _target  # Here, because `describe` need not wait for JAX.

    found, manifest = describe(sealed, key)
    if manifest is not None:
        capability = manifest.request.hardware.get("compute capability")
        hardware_for = (lambda _: _builds.hardware(capability)) if manifest.is_build else _target.hardware_for
        found["obstacles"] += _obstacles(manifest, blobs, hardware_for)
        here = _target.settings()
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
        found += _explain.between(manifest.request.hardware, hardware_for(binary.platform))
    except RuntimeError as error:
        found.append(f"JAX does not start here ({first_line(error)})")
    if not _settings.is_enabled() or _settings.forces_recompile():
        found.append("PERFKIT_RECOMPILE is set" if _settings.is_enabled() else "PERFKIT_CACHE is off")
    try:
        if _crashes.has_crashed(binary.sha256):
            found.append("a process died while loading or first running it, within the last day")
    except OSError as error:
        _report.log.info("Earlier crashes are unknown: %s", error)
    return found
