"""The public functions for people who lower and compile by hand, and hashes that are equal in every process.

`smart_compile` finds an executable by the digest of its lowered program, in the same stores as `perfkit.compile`.
`save_compiled_fn` writes one to a file of its own: a signed manifest on the first line, and then the bytes.
Nothing in perfkit's core depends on this file.
"""

import errno
import hashlib
import os
import types
from pathlib import Path
from typing import Any

import jax

from perfkit import _files, _report, _text
from perfkit._compat import backends, executables, safe_compile, treedefs
from perfkit.cache import _artifacts, _manifest, _native_builds, _programs, _stores, _target
from perfkit.cache._artifacts import Blob, EvictedError, LoadError
from perfkit.cache._compiling import compile_once, store
from perfkit.cache._explain import changes_between
from perfkit.cache._lookup import Stores
from perfkit.cache._manifest import Manifest, Request, read_sealed_file, seal_manifest
from perfkit.cache._programs import ProgramId
from perfkit.cache._settings import is_cache_enabled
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

# The attribute of a `Compiled` that holds its original bytes, which a loaded executable cannot produce again.
_BLOB_ATTRIBUTE = "_perfkit_blob"
_NO_CACHE_KEY = ["none"]  # Replaces a stored `cache_key`, which None would leave as it is.


# Compiling through the cache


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

    Raises:
        TypeError: `lowered_func` is not a `jax.stages.Lowered`.

    Example:
        >>> import jax
        >>> from perfkit.cache import smart_compile
        >>> lowered = jax.jit(lambda x: 2 * x).lower(1.0)
        >>> _ = smart_compile(lowered, tag="double", cache_key="first run")
        >>> compiled, cache_key = smart_compile(lowered, tag="double")
        >>> float(compiled(3.0)), cache_key
        (6.0, 'first run')
    """
    if type(lowered_func) is not jax.stages.Lowered:
        raise _not_lowered_error(lowered_func)
    devices = executables.devices_of_lowered(lowered_func)
    is_unattached = backends.unattached_among(devices) is not None
    if executables.has_high_level_types(lowered_func) or is_unattached:  # Neither could be loaded here.
        return safe_compile.compile_safely(lowered_func), cache_key

    stores = _stores_for(tag, {device.platform for device in devices}, verbose)
    encoded_key = _encode_cache_key(cache_key, verbose)
    with compile_once(stores, executables.flattened(lowered_func)) as compilation:
        found = store(stores, compilation, None, encoded_key)
    compiled = executables.with_trees(found.compiled, lowered_func.in_tree, lowered_func.out_tree)
    if found.artifact is None or not stores.is_shared:
        return compiled, cache_key

    manifest = found.artifact.manifest
    if not manifest.binary.has_callbacks:
        vars(compiled)[_BLOB_ATTRIBUTE] = found.artifact.blob
    if cache_key is None:
        cache_key = _decode_cache_key(manifest.calling)
    return compiled, cache_key


def _not_lowered_error(value: Any) -> TypeError:
    return TypeError(f"This takes what jax.jit(f).lower(...) returns, not a {type(value).__qualname__}.")


def _stores_for(tag: str | None, platforms: set[str], verbose: bool) -> Stores:
    function = "smart_compile"
    if tag is not None:
        function += f"({tag!r})"
    request = Request(function, {}, {}, _target.target_hardware(platforms), _target.target_settings())
    private = None
    if not is_cache_enabled():
        private = _stores.MemoryStore()
    return Stores(request, Phases(), private=private, is_quiet=not verbose)


def _encode_cache_key(cache_key: Any, verbose: bool) -> Any:
    try:
        return treedefs.Encoder().value(cache_key)
    except (treedefs.UndescribableError, RecursionError) as error:
        if verbose:
            _report.fallback(f"The cache_key is not stored, because it is not plain data: {error}.")
        return _NO_CACHE_KEY


def _decode_cache_key(encoded: Any) -> Any:
    if encoded == _NO_CACHE_KEY:
        return None
    try:
        return treedefs.Decoder().value(encoded)
    except treedefs.UndescribableError:  # It names a module that this process lacks.
        return None


# One executable in a file


def save_compiled_fn(path: str | os.PathLike[str], fn: jax.stages.Compiled, prefix: str | None = None) -> None:
    """Write an executable to a signed file, for `load_compiled_fn`.

    If `fn` cannot be serialized, a `CacheWarning` says why and no file is written.

    Args:
        path: The directory to write to, which is made if needed.
        fn: What `jax.jit(f).lower(...).compile()`, `smart_compile` or `load_compiled_fn` returns.
        prefix: The file is named `{prefix}-compiled.executable`, or `compiled.executable` without one.

    Raises:
        ValueError: `prefix` has a folder in it.
        OSError: The file cannot be written.

    Example:
        >>> import os
        >>> import jax
        >>> from perfkit.cache import save_compiled_fn
        >>> compiled = jax.jit(lambda x: 2 * x).lower(1.0).compile()
        >>> save_compiled_fn("executables", compiled, prefix="double")
        >>> os.listdir("executables")
        ['double-compiled.executable']
    """
    file = _executable_file(path, prefix)
    try:
        data = _serialize(fn)
    except Exception as error:  # noqa: BLE001 - pickle and XLA can raise anything
        _report.warn(CacheWarning(f"{file} is not written, because the function cannot be serialized: {error}."))
        return
    _files.write(file, data)


def load_compiled_fn(
    path: str | os.PathLike[str], prefix: str | None = None, *, trust: bool = False
) -> jax.stages.Compiled:
    """Read an executable that `save_compiled_fn` wrote.

    Args:
        path: The directory that it was saved in.
        prefix: The prefix that it was saved with.
        trust: True also loads a file that was signed with another key. That runs its author's native code.

    Returns:
        The executable.

    Raises:
        FileNotFoundError: There is no such file.
        CorruptArtifactError: The file is damaged. This is a `pickle.UnpicklingError`.
        CacheError: It is for another target, or was signed with another key.

    Example:
        >>> import jax
        >>> from perfkit.cache import load_compiled_fn, save_compiled_fn
        >>> save_compiled_fn("executables", jax.jit(lambda x: 2 * x).lower(1.0).compile())
        >>> double = load_compiled_fn("executables")
        >>> float(double(3.0))
        6.0
    """
    _manifest.check_trust(trust)
    file = _executable_file(path, prefix)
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
    vars(compiled)[_BLOB_ATTRIBUTE] = blob
    return compiled


def _executable_file(path: str | os.PathLike[str], prefix: str | None) -> Path:
    name = "compiled.executable"
    if prefix:
        name = f"{prefix}-{name}"
    if Path(name).name != name:
        raise ValueError(f"prefix={prefix!r} must be part of a file name. Put folders in `path`.")
    return Path(path).expanduser() / name


def _serialize(fn: Any) -> bytes:
    if type(fn) is not jax.stages.Compiled:
        raise TypeError(f"it is a {type(fn).__name__}, and not what jax.jit(f).lower(...).compile() returns")
    encoder = treedefs.Encoder()
    try:
        trees = [encoder.treedef(fn.in_tree), encoder.treedef(fn.out_tree)]
    except treedefs.UndescribableError as error:
        raise ValueError(f"the structure of its arguments or results holds {error}") from error
    blob = _blob_of(fn)
    request = Request("save_compiled_fn", {}, {}, _target.target_hardware([blob.binary.platform]), {})
    sealed = seal_manifest(Manifest(request, blob.binary, None, trees), _manifest.current_key())
    return sealed + b"\n" + blob.data()


def _blob_of(fn: jax.stages.Compiled) -> Blob:
    blob = vars(fn).get(_BLOB_ATTRIBUTE)
    if blob is not None:
        return blob
    executables.check_serializable(fn)
    text = fn.as_text() or ""
    blob = _artifacts.pack(fn, ProgramId(_text.digest_of(text), _programs.custom_calls(text)))
    executables.check_copy_runs(blob.data(), fn)
    return blob


def _check_target(manifest: Manifest, file: Path) -> None:
    changes = changes_between(manifest.request.hardware, _target.hardware_for(manifest.binary.platform))
    if changes:
        raise CacheError(f"{file} was compiled for another target: {'; '.join(changes)}.")


# Hashes


def get_hash_of_lowering(lowered_func: jax.stages.Lowered) -> str:
    """A digest of a lowered program, which also covers the constants that JAX keeps out of its text.

    Args:
        lowered_func: What `jax.jit(f).lower(...)` returns.

    Returns:
        A SHA-256, in hex.

    Raises:
        TypeError: `lowered_func` is not a `jax.stages.Lowered`.

    Example:
        >>> import jax
        >>> from perfkit.cache import get_hash_of_lowering
        >>> def digest(factor):
        ...     return get_hash_of_lowering(jax.jit(lambda x: factor * x).lower(1.0))
        >>> digest(2) == digest(2), digest(2) == digest(3)
        (True, False)
    """
    if not isinstance(lowered_func, jax.stages.Lowered):
        raise _not_lowered_error(lowered_func)
    # Unlike the cache's own digests, this reads a constant of any size.
    constants = [hash_array(constant) for constant in executables.constants(lowered_func)]
    return _text.digest_of(_programs.text_of(lowered_func), constants)


def get_safe_hash_int(text: Any, algorithm: str = "md5") -> int:
    """A hash of a text that, unlike Python's `hash`, is equal in every process.

    Args:
        text: What to hash. It counts as `str(text)`.
        algorithm: One of `hashlib.algorithms_guaranteed`, other than the SHAKE ones.

    Returns:
        The whole digest as an integer.

    Raises:
        ValueError: There is no such algorithm.

    Example:
        >>> from perfkit.cache import get_safe_hash_int
        >>> hex(get_safe_hash_int("abc"))
        '0x900150983cd24fb0d6963f7d28e17f72'
    """
    choices = sorted(name for name in hashlib.algorithms_guaranteed if not name.startswith("shake"))
    if algorithm not in choices:
        raise ValueError(f"algorithm={algorithm!r} is not one of {', '.join(choices)}.")
    data = str(text).encode(errors="surrogatepass")
    return int.from_bytes(hashlib.new(algorithm, data, usedforsecurity=False).digest())


def hash_fn(obj: Any) -> int:
    """A hash of an object's type and attribute values, which can serve as a class's `__hash__`.

    Equal numbers and equal dictionaries hash alike. Arrays count by content, and functions by their code,
    defaults and closures. An object whose state Python cannot read, such as a lock, counts only by its type.

    Args:
        obj: What to hash.

    Returns:
        An integer below 2**60, which is equal in every process.

    Example:
        >>> from perfkit.cache import hash_fn
        >>> class Config:
        ...     __hash__ = hash_fn
        ...     def __init__(self, widths):
        ...         self.widths = widths
        >>> hash(Config([8, 4])) == hash(Config([8, 4])), hash(Config([8, 4])) == hash(Config([8, 2]))
        (True, False)
    """
    digest = _ValueDigester({}).digest(obj)
    return int(_text.hash_text(digest.text)[:15], 16)


class _ValueDigester(Digester):
    """A digester for `hash_fn`. It goes by value alone, and reads at once what a fingerprint reads only on demand."""

    def label(self, owner: Any, name: str) -> str:
        return name

    def digest(self, value: Any) -> Digest:
        if type(value) is bool or (type(value) is float and value.is_integer()):  # True == 1.0 == 1
            value = int(value)
        return super().digest(value)

    def _compute(self, value: Any, cls: type) -> Digest:
        if cls is dict:
            return self._join("dict", list(value.items()), ordered=False)
        if cls is types.FunctionType and origin_of_code(value.__globals__, value.__code__) is CodeOrigin.USER:
            return self._join(bytecode_digest(value.__code__), captured_by(value))
        digest = super()._compute(value, cls)
        if digest.text == "opaque":
            text = repr(value)
            if " at 0x" in text:  # An address differs between processes.
                return Digest(type_name(cls))
            return Digest(text)
        if cls is not object and is_plain_instance(cls):
            return self._join(digest.text, (attributes_of(value),))
        return digest
