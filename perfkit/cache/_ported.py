"""Hashes that are equal in every process.

The cache for people who lower and compile by hand.
"""

import contextlib
import errno
import hashlib
import os
import types
from pathlib import Path
from typing import Any

import jax

from perfkit import _files, _report, _text
from perfkit._compat import backends, executables, safe_compile, treedefs
from perfkit._text import hash_text
from perfkit.cache import _artifacts, _manifest, _native_builds, _programs, _stores, _target
from perfkit.cache._artifacts import Blob, EvictedError, LoadError
from perfkit.cache._compiling import compile_once, store
from perfkit.cache._explain import changes_between
from perfkit.cache._lookup import Stores
from perfkit.cache._manifest import Manifest, Request, read_sealed_file, seal_manifest
from perfkit.cache._programs import ProgramId
from perfkit.cache._settings import is_cache_enabled
from perfkit.cache._target import target_hardware, target_settings
from perfkit.errors import CacheError, CacheWarning, CorruptArtifactError
from perfkit.fingerprint import (
    CodeOrigin,
    Digest,
    Digester,
    attributes_of,
    bytecode_digest,
    captured_by,
    hash_array,
    is_plain_instance,
    origin_of_code,
    type_name,
)
from perfkit.timing import Phases


def check_lowered(lowered: Any) -> None:
    if type(lowered) is not jax.stages.Lowered:
        raise TypeError(f"This takes what jax.jit(f).lower(...) returns, not a {type(lowered).__qualname__}.")


def get_hash_of_lowering(lowered_func: jax.stages.Lowered) -> str:
    """The SHA-256 of a lowered program, in hex. It covers the constants that JAX keeps out of the text."""
    if not isinstance(lowered_func, jax.stages.Lowered):
        check_lowered(lowered_func)
    constants = list(map(hash_array, executables.constants(lowered_func)))
    return _text.digest_of(_programs.exact_text(lowered_func), constants)


def get_safe_hash_int(text: Any, algorithm: str = "md5") -> int:
    """The hash of `str(text)` by one of `hashlib`'s algorithms, as an integer."""
    choices = sorted(name for name in hashlib.algorithms_guaranteed if not name.startswith("shake"))
    if algorithm not in choices:
        raise ValueError(f"algorithm={algorithm!r} is not one of {', '.join(choices)}.")
    data = str(text).encode(errors="surrogatepass")
    return int.from_bytes(hashlib.new(algorithm, data, usedforsecurity=False).digest())


class _ValueDigester(Digester):
    """Goes by value alone, and looks at once into what a fingerprint would read only on demand."""

    def label(self, owner: Any, name: str) -> str:
        return name

    def digest(self, value: Any) -> Digest:
        is_whole = type(value) is bool or (type(value) is float and value.is_integer())
        return super().digest(int(value) if is_whole else value)

    def _compute(self, value: Any, cls: type) -> Digest:
        if cls is dict:
            return self._join("dict", list(value.items()), ordered=False)
        if cls is types.FunctionType and origin_of_code(value.__globals__, value.__code__) is CodeOrigin.USER:
            return self._join(bytecode_digest(value.__code__), captured_by(value))
        digest = super()._compute(value, cls)
        if digest.text == "opaque":
            text = repr(value)
            return Digest(type_name(cls) if " at 0x" in text else text)
        return (
            self._join(digest.text, (attributes_of(value),)) if cls is not object and is_plain_instance(cls) else digest
        )


def hash_fn(obj: Any) -> int:
    """A hash of `obj`'s type and attribute values, which can serve as a class's `__hash__`.

    Equal numbers and equal dictionaries hash alike. Arrays count by content, and functions by their code,
    defaults and closures. An object whose state Python cannot read, such as a lock, counts only by its type.
    """
    return int(hash_text(_ValueDigester({}).digest(obj).text)[:15], 16)


_BLOB = "_perfkit_blob"  # An executable's original bytes, which a loaded one cannot produce again.
_NO_KEY = ["none"]  # Replaces a stored key, which None would leave as it is.


def smart_compile(
    lowered_func: jax.stages.Lowered, tag: str | None = None, verbose: bool = True, cache_key: Any = None
) -> tuple[jax.stages.Compiled, Any]:
    """Compile a lowered function, or load it from the cache if its program and target match.

    Args:
        lowered_func: What `jax.jit(f).lower(...)` returns.
        tag: A name to file it under. Equal programs with other tags are stored apart.
        verbose: False silences the warnings about a cache that cannot be used.
        cache_key: Plain data to store with the program.

    Returns:
        The executable, and `cache_key` or, if that is None, the one that was stored.
    """
    check_lowered(lowered_func)
    devices = executables.devices_of_lowered(lowered_func)
    is_unattached = backends.unattached_among(devices) is not None
    if executables.has_high_level_types(lowered_func) or is_unattached:  # Neither could be loaded here.
        return safe_compile.compile_safely(lowered_func), cache_key
    hardware = target_hardware({device.platform for device in devices})
    request = Request(
        "smart_compile" if tag is None else f"smart_compile({tag!r})", {}, {}, hardware, target_settings()
    )
    private = None if is_cache_enabled() else _stores.MemoryStore()
    stores = Stores(request, Phases(), private=private, is_quiet=not verbose)
    try:
        stored_key = treedefs.Encoder().value(cache_key)
    except (treedefs.UndescribableError, RecursionError) as error:
        stored_key = _NO_KEY
        if verbose:
            _report.fallback(f"The cache_key is not stored, because it is not plain data: {error}.")
    with compile_once(stores, executables.flattened(lowered_func)) as compilation:
        found = store(stores, compilation, None, stored_key)
    compiled = executables.with_trees(found.compiled, lowered_func.in_tree, lowered_func.out_tree)
    if found.artifact is not None and private is None:
        if not found.artifact.manifest.binary.has_callbacks:
            vars(compiled)[_BLOB] = found.artifact.blob
        if cache_key is None and found.artifact.manifest.calling != _NO_KEY:
            with contextlib.suppress(treedefs.UndescribableError):  # It names a module that this process lacks.
                cache_key = treedefs.Decoder().value(found.artifact.manifest.calling)
    return compiled, cache_key


def _file(path: str | os.PathLike[str], prefix: str | None) -> Path:
    name = f"{prefix}-compiled.executable" if prefix else "compiled.executable"
    if Path(name).name != name:
        raise ValueError(f"prefix={prefix!r} must be part of a file name. Put folders in `path`.")
    return Path(path).expanduser() / name


def save_compiled_fn(path: str | os.PathLike[str], fn: jax.stages.Compiled, prefix: str | None = None) -> None:
    """Write `fn`, signed, to `{prefix}-compiled.executable` in the directory `path`, which is made if needed.

    If `fn` cannot be serialized, a `CacheWarning` says why and no file is written.
    """
    file = _file(path, prefix)
    try:
        data = _serialize(fn)
    except Exception as error:  # noqa: BLE001 - pickle and XLA can raise anything
        _report.warn(CacheWarning(f"{file} is not written, because the function cannot be serialized: {error}."))
        return
    _files.write(file, data)


def _serialize(fn: Any) -> bytes:
    if type(fn) is not jax.stages.Compiled:
        raise TypeError(f"it is a {type(fn).__name__}, and not what jax.jit(f).lower(...).compile() returns")
    encoder = treedefs.Encoder()
    try:
        trees = [encoder.treedef(fn.in_tree), encoder.treedef(fn.out_tree)]
    except treedefs.UndescribableError as error:
        raise ValueError(f"the structure of its arguments or results holds {error}") from error
    if (blob := vars(fn).get(_BLOB)) is None:
        executables.check_serializable(fn)
        text = fn.as_text() or ""
        blob = _artifacts.pack(fn, ProgramId(_text.digest_of(text), _programs.custom_calls(text)))
        executables.check_copy_runs(blob.data(), fn)
    request = Request("save_compiled_fn", {}, {}, target_hardware([blob.binary.platform]), {})
    return seal_manifest(Manifest(request, blob.binary, None, trees), _manifest.current_key()) + b"\n" + blob.data()


def load_compiled_fn(
    path: str | os.PathLike[str], prefix: str | None = None, *, trust: bool = False
) -> jax.stages.Compiled:
    """Read what `save_compiled_fn` wrote. `trust=True` also loads another signer's file, which is native code.

    Raises:
        FileNotFoundError: There is no such file.
        CorruptArtifactError: The file is damaged. This is a `pickle.UnpicklingError`.
        CacheError: It is for another target, or was signed with another key.
    """
    _manifest.check_trust(trust)
    file = _file(path, prefix)
    if not file.exists():
        raise FileNotFoundError(errno.ENOENT, "There is no saved function", str(file))
    try:
        manifest, data = read_sealed_file(file, _manifest.current_key(), trust=trust)
        _check_target(manifest, file)
        in_tree, out_tree = map(treedefs.Decoder().treedef, manifest.calling)
        blob = Blob(manifest.binary, lambda: data)
        compiled = executables.with_trees(_native_builds.load_executable(blob), in_tree, out_tree)
    except _manifest.StrangerError as error:
        raise CacheError(f"{file} is native code, {error}. {_manifest.HOW_TO_TRUST}") from None
    except (_manifest.NewerFormatError, treedefs.UndescribableError, EvictedError) as error:
        raise CacheError(f"{file} cannot be loaded here: {error}.") from None
    except (ValueError, TypeError, LookupError, LoadError) as error:
        raise CorruptArtifactError(f"{file} is unusable: {error}.") from error
    vars(compiled)[_BLOB] = blob
    return compiled


def _check_target(manifest: Manifest, file: Path) -> None:
    if changes := changes_between(manifest.request.hardware, _target.hardware_for(manifest.binary.platform)):
        raise CacheError(f"{file} was compiled for another target: {'; '.join(changes)}.")
