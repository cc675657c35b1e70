"""The key that tells this user's executables from a stranger's.

The stored description of an executable: signed JSON, which is checked before it is parsed.
"""

import dataclasses
import functools
import hashlib
import hmac
import json
import os
import re
import secrets
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

from perfkit import _files, _report
from perfkit._text import digest_of
from perfkit.cache import _settings
from perfkit.fingerprint import Guards

KEY_VARIABLE = "PERFKIT_SIGNING_KEY"
HOW_TO_TRUST = f"Pass trust=True if you trust the author, or give all of your machines the same {KEY_VARIABLE}."
_KEY_LENGTH = 64
_key_of_last_resort = secrets.token_hex(_KEY_LENGTH // 2).encode()


class Key(NamedTuple):
    secret: bytes
    file: Path | None  # Set if perfkit made the key.

    def sign(self, data: bytes) -> str:
        return hmac.new(self.secret, data, hashlib.sha256).hexdigest()

    @property
    def signer(self) -> str:
        return self.sign(b"perfkit signer")[:16]

    def __repr__(self) -> str:
        return f"Key(signer={self.signer})"


def check_trust(trust: object) -> None:
    if type(trust) is not bool:  # trust="no" must not load anything.
        raise TypeError(f"trust must be True or False, not {trust!r}.")


def current_key(*, strict: bool = False) -> Key:
    if given := os.environ.get(KEY_VARIABLE, "").strip():
        return Key(os.fsencode(given), None)
    try:
        return _stored_key(_settings.key_file())
    except (OSError, ValueError) as error:
        _report.fallback(
            f"perfkit cannot keep a signing key ({error}), so later runs will not trust this run's executables. "
            f"Set {KEY_VARIABLE} to a long random string.",
            cause="signing key",
            strict=strict,
        )
        return Key(_key_of_last_resort, None)


def existing_key() -> Key | None:
    """Like `current_key`, but it makes none. Raises `OSError` or `ValueError` for one that is unusable."""
    if os.environ.get(KEY_VARIABLE, "").strip():
        return current_key()
    return _stored_key(file) if (file := _settings.key_file()).exists() else None


def _stored_key(file: Path) -> Key:
    if not file.exists():
        _files.write(file, secrets.token_hex(_KEY_LENGTH // 2).encode(), replace=False)
    secret = _files.read(file, 4096).strip()
    if len(secret) < _KEY_LENGTH // 2:
        raise ValueError(f"{file} is too short to be a key; delete it")
    if hasattr(os, "getuid") and file.stat().st_uid not in (0, os.getuid()):
        raise ValueError(f"{file} belongs to another user")
    return Key(secret, file)


FORMAT = 1
MAX_MANIFEST_BYTES = 32 * 2**20
MAX_VALUES = 1_000_000
MAX_NESTING = 400
MAX_BLOB_BYTES = 16 * 2**30
BUILD_PREFIX = "native:"  # Starts the name that a native kernel is filed under, in the place of a function's.

_FORMAT = re.compile(rb'\{\s*"format":\s*(\d{1,9})\b')
_HEADER = re.compile(
    rb'\{"format": 1, "signer": "([0-9a-f]{16})", "signature": "([0-9a-f]{64})", "sha256": "([0-9a-f]{64})", "body": '
)
_DIGEST = re.compile(r"[0-9a-f]{64}")
_NOT_BRACKETS = bytes(set(range(256)) - set(b"[]{}"))
_STRING = re.compile(rb'"[^"\\]*+(?:\\.[^"\\]*+)*+"?')


class ManifestError(ValueError):
    """The manifest is damaged, or is not one."""


class NewerFormatError(ManifestError):
    pass


class StrangerError(ManifestError):
    """The manifest was signed with another key."""


def is_damage(error: Exception) -> bool:
    """As opposed to a sound manifest of another signer or a later release."""
    return not isinstance(error, StrangerError | NewerFormatError)


@dataclass(frozen=True)
class Request:
    """What an executable is wanted for. Each field maps a name for people to an exact description."""

    function: str
    signature: dict[str, str]
    options: dict[str, str]
    hardware: dict[str, str]
    settings: dict[str, str]

    @functools.cached_property
    def key(self) -> str:
        return digest_of(self.function, list(self.signature.items()), self.options, self.hardware, self.settings)


@dataclass(frozen=True)
class Binary:
    """A serialized executable, and what loading it takes."""

    sha256: str
    size: int
    program: str  # The digest of the lowered program and its target.
    platform: str
    devices: list[int]
    custom_calls: list[str]
    has_callbacks: bool  # Then it loads only beside a fresh lowering, which has the Python functions.
    inputs: int
    outputs: int
    memory_bytes: int | None


@dataclass(frozen=True)
class Manifest:
    request: Request
    binary: Binary
    guards: Guards | None  # None if the trace cannot be skipped.
    calling: Any  # How to call the executable without tracing; opaque to the cache.

    @property
    def is_build(self) -> bool:
        """Whether it describes a native kernel instead of an executable."""
        return self.request.function.startswith(BUILD_PREFIX)

    @functools.cached_property
    def name(self) -> str:
        """Equal for manifests that would serve the same calls."""
        guards = self.guards or Guards("", (), {})
        start, rest = digest_of(guards.start)[:8], digest_of(guards.ran, guards.items)[:8]
        return f"{self.request.key[:32]}-{self.binary.program[:32]}-{start}{rest}"


def name_pattern(*, request: Request | None = None, program: str = "*", start: str | None = None) -> str:
    """A glob for the names of the manifests that have these parts."""
    return f"{request.key[:32] if request else '*'}-{program[:32]}-{'' if start is None else digest_of(start)[:8]}*"


def seal_manifest(manifest: Manifest, key: Key) -> bytes:
    """Raises `ManifestError` if the result would be past the limits that `unseal` enforces."""
    parts = {name: getattr(manifest, name) for name in ("request", "binary", "guards")}
    fields = {name: part and _fields(part) for name, part in parts.items()}
    body = json.dumps({**fields, "calling": manifest.calling}, separators=(",", ":")).encode()
    header = {"format": FORMAT, "signer": key.signer, "signature": key.sign(body)}
    data = (
        json.dumps({**header, "sha256": hashlib.sha256(body).hexdigest()})[:-1].encode() + b', "body": ' + body + b"}"
    )
    _check_size(data)
    check_nesting(body)
    return data


def _fields(part: Any) -> dict[str, Any]:
    return {field.name: getattr(part, field.name) for field in dataclasses.fields(part)}


def unseal(data: bytes, key: Key, *, trust: bool = False) -> Manifest:
    _check_size(data)
    if (version := _FORMAT.match(data)) and int(version[1]) > FORMAT:
        raise NewerFormatError(f"it has format {int(version[1])}, and this perfkit reads up to {FORMAT}")
    if not (header := _HEADER.match(data)) or not data.endswith(b"}"):
        raise ManifestError("its manifest is malformed")
    signer, signature, sha256 = (part.decode() for part in header.groups())
    body = data[header.end() : -1]
    if hashlib.sha256(body).hexdigest() != sha256:
        raise ManifestError("its manifest does not match its digest")
    if not trust and not hmac.compare_digest(signature, key.sign(body)):
        if signer != key.signer:
            raise StrangerError(f"signed with another key ({signer})")
        raise ManifestError("its manifest does not match its signature")
    check_nesting(body)
    try:
        return _parse(json.loads(body))
    except (ValueError, TypeError, KeyError, RecursionError) as error:
        raise ManifestError(f"its manifest is malformed ({error})") from error


def read_sealed_file(file: Path, key: Key, *, trust: bool) -> tuple[Manifest, bytes]:
    """A sealed manifest on one line, and then the bytes that it describes."""
    sealed = _files.read_line(file, MAX_MANIFEST_BYTES + 1)
    manifest = unseal(sealed.removesuffix(b"\n"), key, trust=trust)
    return manifest, _files.read(file, len(sealed) + manifest.binary.size)[len(sealed) :]


def signer_of(data: bytes) -> str | None:
    """Who it claims to be from."""
    return header[1].decode() if (header := _HEADER.match(data)) else None


def _check_size(data: bytes) -> None:
    if len(data) > MAX_MANIFEST_BYTES:
        raise ManifestError(f"its manifest has {len(data):,} bytes, and at most {MAX_MANIFEST_BYTES:,} are allowed")


def check_nesting(body: bytes) -> None:
    """Parsing takes some 30 times the memory of the text, so the shape is measured first."""
    bare = _STRING.sub(b'"', body) if body.count(b'"') <= 2 * MAX_VALUES else None
    if bare is None or sum(map(bare.count, b"[{,")) > MAX_VALUES:
        raise ManifestError(f"its manifest holds more than {MAX_VALUES:,} values")
    depth = 0
    for bracket in bare.translate(None, _NOT_BRACKETS):
        depth += 1 if bracket in b"[{" else -1
        if depth > MAX_NESTING:
            raise ManifestError(f"its manifest is nested more than {MAX_NESTING} deep")


def _parse(body: Any) -> Manifest:
    request, binary = Request(**body["request"]), Binary(**body["binary"])
    guards = body["guards"] and Guards(body["guards"]["start"], tuple(body["guards"]["ran"]), body["guards"]["items"])
    mappings = [request.signature, request.options, request.hardware, request.settings, guards.items if guards else {}]
    if not all(isinstance(mapping, dict) for mapping in mappings):
        raise ValueError("a table is not a table")
    texts = [request.function, binary.platform, *binary.custom_calls, *(guards.ran if guards else ())]
    if not all(isinstance(text, str) for text in (*texts, *(text for table in mappings for text in table.values()))):
        raise ValueError("a name is not text")
    # File names are made from these two.
    if not (_DIGEST.fullmatch(binary.sha256) and _DIGEST.fullmatch(binary.program)):
        raise ValueError("a digest is not a digest")
    numbers = (binary.size, binary.inputs, binary.outputs, binary.memory_bytes or 0, *binary.devices)
    if not all(type(number) is int for number in numbers) or not 0 <= binary.size <= MAX_BLOB_BYTES:
        raise ValueError(f"the executable's size is not a number of at most {MAX_BLOB_BYTES:,}")
    return Manifest(request, binary, guards or None, body["calling"])
