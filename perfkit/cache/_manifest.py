"""Manifests, which describe stored executables, and the key that signs them. This imports no JAX.

An executable is native code, so only one that was signed with this user's key is loaded. `seal_manifest` writes a
manifest as one line of JSON: a header of fixed form with the HMAC of the body, and then the body, which holds the
digest of the executable's bytes. `unseal` checks size, digest, signature and nesting before it parses the body.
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

FORMAT = 1
MAX_MANIFEST_BYTES = 32 * 2**20
MAX_VALUES = 1_000_000
MAX_NESTING = 400
MAX_BLOB_BYTES = 16 * 2**30
BUILD_PREFIX = "native:"  # Starts the name that a native kernel is filed under, in the place of a function's.

KEY_VARIABLE = "PERFKIT_SIGNING_KEY"
HOW_TO_TRUST = f"Pass trust=True if you trust the author, or give all of your machines the same {KEY_VARIABLE}."
_KEY_BYTES = 32  # Of randomness in a generated key. A key file has at least as many characters.
_MAX_KEY_FILE_BYTES = 4096
_TEMPORARY_SECRET = secrets.token_hex(_KEY_BYTES).encode()  # For a process that cannot keep a key.

_FORMAT_NUMBER = re.compile(rb'\{\s*"format":\s*(\d{1,9})\b')
_HEADER = re.compile(
    rb'\{"format": 1, "signer": "([0-9a-f]{16})", "signature": "([0-9a-f]{64})", "sha256": "([0-9a-f]{64})", "body": '
)
_DIGEST = re.compile(r"[0-9a-f]{64}")
_NOT_BRACKETS = bytes(set(range(256)) - set(b"[]{}"))
_JSON_STRING = re.compile(rb'"[^"\\]*+(?:\\.[^"\\]*+)*+"?')


class ManifestError(ValueError):
    """The manifest is damaged, or is not one."""


class NewerFormatError(ManifestError):
    """The manifest was written by a later release of perfkit."""


class StrangerError(ManifestError):
    """The manifest was signed with another key."""


def is_damage(error: Exception) -> bool:
    """Whether `error` shows damage, as opposed to a sound manifest of another signer or a later release."""
    return not isinstance(error, StrangerError | NewerFormatError)


# What a manifest holds


@dataclass(frozen=True)
class Request:
    """What an executable is wanted for. Each table maps a name for people to an exact description."""

    function: str
    signature: dict[str, str]
    options: dict[str, str]
    hardware: dict[str, str]  # With `settings`, this is the target.
    settings: dict[str, str]

    @functools.cached_property
    def key(self) -> str:
        """A digest of all the fields."""
        return digest_of(self.function, list(self.signature.items()), self.options, self.hardware, self.settings)


@dataclass(frozen=True)
class Binary:
    """What it takes to check and load a serialized executable."""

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
    """The description of a stored executable: which calls it serves, and how to load it."""

    request: Request
    binary: Binary
    guards: Guards | None  # None if the trace cannot be skipped.
    calling: Any  # JSON that says how to call the executable without tracing. The cache does not look into it.

    @property
    def is_build(self) -> bool:
        """Whether it describes a native kernel instead of an executable."""
        return self.request.function.startswith(BUILD_PREFIX)

    @functools.cached_property
    def name(self) -> str:
        """What it is filed under. Manifests that would serve the same calls have the same name."""
        guards = self.guards
        if guards is None:
            guards = Guards("", (), {})
        start = digest_of(guards.start)[:8]
        rest = digest_of(guards.ran, guards.items)[:8]
        return f"{self.request.key[:32]}-{self.binary.program[:32]}-{start}{rest}"


def name_pattern(*, request: Request | None = None, program: str = "*", start: str | None = None) -> str:
    """A glob for the names of the manifests that have these parts."""
    request_part = "*"
    if request is not None:
        request_part = request.key[:32]
    start_part = ""
    if start is not None:
        start_part = digest_of(start)[:8]
    return f"{request_part}-{program[:32]}-{start_part}*"


# The signing key


class Key(NamedTuple):
    """The secret that tells this user's executables from a stranger's."""

    secret: bytes
    file: Path | None  # Set if perfkit generated the key.

    def sign(self, data: bytes) -> str:
        """The HMAC-SHA256 of `data`, in hex."""
        return hmac.new(self.secret, data, hashlib.sha256).hexdigest()

    @property
    def signer(self) -> str:
        """A name for the key that does not give the secret away."""
        return self.sign(b"perfkit signer")[:16]

    def __repr__(self) -> str:
        return f"Key(signer={self.signer})"


def current_key(*, strict: bool = False) -> Key:
    """The key from the environment, or else from the key file, which is made if there is none."""
    key = _key_from_environment()
    if key is not None:
        return key
    try:
        return _key_from_file(_settings.key_file())
    except (OSError, ValueError) as error:
        _report.fallback(
            f"perfkit cannot keep a signing key ({error}), so later runs will not trust this run's executables. "
            f"Set {KEY_VARIABLE} to a long random string.",
            cause="signing key",
            strict=strict,
        )
        return Key(_TEMPORARY_SECRET, None)


def existing_key() -> Key | None:
    """Like `current_key`, but it makes none. Raises `OSError` or `ValueError` for one that is unusable."""
    key = _key_from_environment()
    if key is not None:
        return key
    file = _settings.key_file()
    if not file.exists():
        return None
    return _key_from_file(file)


def check_trust(trust: object) -> None:
    """Raise `TypeError` unless `trust` is a bool, so that trust="no" loads nothing."""
    if type(trust) is not bool:
        raise TypeError(f"trust must be True or False, not {trust!r}.")


def _key_from_environment() -> Key | None:
    given = os.environ.get(KEY_VARIABLE, "").strip()
    if not given:
        return None
    return Key(os.fsencode(given), None)


def _key_from_file(file: Path) -> Key:
    if not file.exists():
        _files.write(file, secrets.token_hex(_KEY_BYTES).encode(), replace=False)
    secret = _files.read(file, _MAX_KEY_FILE_BYTES).strip()
    if len(secret) < _KEY_BYTES:
        raise ValueError(f"{file} is too short to be a key; delete it")
    if hasattr(os, "getuid") and file.stat().st_uid not in (0, os.getuid()):
        raise ValueError(f"{file} belongs to another user")
    return Key(secret, file)


# Writing and reading


def seal_manifest(manifest: Manifest, key: Key) -> bytes:
    """The manifest as signed JSON. Raises `ManifestError` if that would be past the limits that `unseal` enforces."""
    fields = {
        "request": _fields_of(manifest.request),
        "binary": _fields_of(manifest.binary),
        "guards": _fields_of(manifest.guards),
        "calling": manifest.calling,
    }
    body = json.dumps(fields, separators=(",", ":")).encode()
    header = {
        "format": FORMAT,
        "signer": key.signer,
        "signature": key.sign(body),
        "sha256": hashlib.sha256(body).hexdigest(),
    }
    # The body is spliced in, so that its bytes are the very ones that were signed.
    data = json.dumps(header).removesuffix("}").encode() + b', "body": ' + body + b"}"
    _check_size(data)
    check_nesting(body)
    return data


def unseal(data: bytes, key: Key, *, trust: bool = False) -> Manifest:
    """Check and parse what `seal_manifest` wrote. With `trust` any signer will do. Raises `ManifestError`."""
    _check_size(data)
    _check_format(data)
    header = _HEADER.match(data)
    if header is None or not data.endswith(b"}"):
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
    """Read a file that has a sealed manifest on its first line, and then the bytes that it describes."""
    first_line = _files.read_line(file, MAX_MANIFEST_BYTES + 1)
    manifest = unseal(first_line.removesuffix(b"\n"), key, trust=trust)
    contents = _files.read(file, len(first_line) + manifest.binary.size)
    return manifest, contents[len(first_line) :]


def signer_of(data: bytes) -> str | None:
    """Who a sealed manifest claims to be from. None if its header is malformed."""
    header = _HEADER.match(data)
    if header is None:
        return None
    return header[1].decode()


def check_nesting(body: bytes) -> None:
    """Raise `ManifestError` for JSON that has too many values or levels.

    Parsing takes some 30 times the memory of the text, so this is measured without it.
    """
    too_many = f"its manifest holds more than {MAX_VALUES:,} values"
    if body.count(b'"') > 2 * MAX_VALUES:
        raise ManifestError(too_many)
    without_strings = _JSON_STRING.sub(b'"', body)
    if sum(without_strings.count(mark) for mark in (b"[", b"{", b",")) > MAX_VALUES:
        raise ManifestError(too_many)
    depth = 0
    for bracket in without_strings.translate(None, _NOT_BRACKETS):
        depth += 1 if bracket in b"[{" else -1
        if depth > MAX_NESTING:
            raise ManifestError(f"its manifest is nested more than {MAX_NESTING} deep")


def _fields_of(part: Request | Binary | Guards | None) -> dict[str, Any] | None:
    if part is None:
        return None
    return {field.name: getattr(part, field.name) for field in dataclasses.fields(part)}


def _check_size(data: bytes) -> None:
    if len(data) > MAX_MANIFEST_BYTES:
        raise ManifestError(f"its manifest has {len(data):,} bytes, and at most {MAX_MANIFEST_BYTES:,} are allowed")


def _check_format(data: bytes) -> None:
    match = _FORMAT_NUMBER.match(data)
    if match is not None and int(match[1]) > FORMAT:
        raise NewerFormatError(f"it has format {int(match[1])}, and this perfkit reads up to {FORMAT}")


def _parse(body: Any) -> Manifest:
    request = Request(**body["request"])
    binary = Binary(**body["binary"])
    guards = None
    stored_guards = body["guards"]
    if stored_guards:
        guards = Guards(stored_guards["start"], tuple(stored_guards["ran"]), stored_guards["items"])
    _check_texts(request, binary, guards)
    _check_binary(binary)
    return Manifest(request, binary, guards, body["calling"])


def _check_texts(request: Request, binary: Binary, guards: Guards | None) -> None:
    tables: list[Any] = [request.signature, request.options, request.hardware, request.settings]
    if guards is not None:
        tables.append(guards.items)
    if not all(isinstance(table, dict) for table in tables):
        raise ValueError("a table is not a table")

    texts = [request.function, binary.platform, *binary.custom_calls]
    if guards is not None:
        texts += guards.ran
    for table in tables:
        texts += table.values()
    if not all(isinstance(text, str) for text in texts):
        raise ValueError("a name is not text")


def _check_binary(binary: Binary) -> None:
    # File names are made from these two.
    if not (_DIGEST.fullmatch(binary.sha256) and _DIGEST.fullmatch(binary.program)):
        raise ValueError("a digest is not a digest")
    numbers = (binary.size, binary.inputs, binary.outputs, binary.memory_bytes or 0, *binary.devices)
    if not all(type(number) is int for number in numbers) or not 0 <= binary.size <= MAX_BLOB_BYTES:
        raise ValueError(f"the executable's size is not a number of at most {MAX_BLOB_BYTES:,}")
