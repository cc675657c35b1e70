"""The cache for people who lower and compile by hand."""

import contextlib
import errno
import os
from pathlib import Path
from typing import Any

import jax

from perfkit import _report
from perfkit._compat import executables, safe_compile, topologies, treedefs
from perfkit.cache import _artifact, _explain, _files, _manifest, _memory, _settings, _signing, _target
from perfkit.cache._artifact import Blob, EvictedError, LoadError, Program
from perfkit.cache._hashes import check_lowered
from perfkit.cache._manifest import Manifest, Request
from perfkit.cache._search import Search
from perfkit.errors import CacheError, CacheWarning, CorruptArtifactError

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
    is_unattached = topologies.unattached_among(devices) is not None
    if executables.has_high_level_types(lowered_func) or is_unattached:  # Neither could be loaded here.
        return safe_compile.compile_safely(lowered_func), cache_key
    hardware = _target.hardware({device.platform for device in devices})
    request = Request(
        "smart_compile" if tag is None else f"smart_compile({tag!r})", {}, {}, hardware, _target.settings()
    )
    private = None if _settings.is_enabled() else _memory.MemoryStore()
    search = Search(request, private, False, lambda _: contextlib.nullcontext(), is_quiet=not verbose)
    try:
        stored_key = treedefs.Encoder().value(cache_key)
    except (treedefs.UndescribableError, RecursionError) as error:
        stored_key = _NO_KEY
        if verbose:
            _report.fallback(f"The cache_key is not stored, because it is not plain data: {error}.")
    found = search.by_program(executables.flattened(lowered_func), None, stored_key)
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
        blob = _artifact.pack(fn, Program(None, _manifest.digest_of(text), _artifact.custom_calls(text)))
        executables.check_copy_runs(blob.data(), fn)
    request = Request("save_compiled_fn", {}, {}, _target.hardware([blob.binary.platform]), {})
    return _manifest.seal(Manifest(request, blob.binary, None, trees), _signing.current_key()) + b"\n" + blob.data()


def load_compiled_fn(
    path: str | os.PathLike[str], prefix: str | None = None, *, trust: bool = False
) -> jax.stages.Compiled:
    """Read what `save_compiled_fn` wrote. `trust=True` also loads another signer's file, which is native code.

    Raises:
        FileNotFoundError: There is no such file.
        CorruptArtifactError: The file is damaged. This is a `pickle.UnpicklingError`.
        CacheError: It is for another target, or was signed with another key.
    """
    _signing.check_trust(trust)
    file = _file(path, prefix)
    if not file.exists():
        raise FileNotFoundError(errno.ENOENT, "There is no saved function", str(file))
    try:
        manifest, data = _manifest.read_file(file, _signing.current_key(), trust=trust)
        _check_target(manifest, file)
        in_tree, out_tree = map(treedefs.Decoder().treedef, manifest.calling)
        blob = Blob(manifest.binary, lambda: data)
        compiled = executables.with_trees(blob.load(), in_tree, out_tree)
    except _manifest.StrangerError as error:
        raise CacheError(f"{file} is native code, {error}. {_signing.HOW_TO_TRUST}") from None
    except (_manifest.NewerFormatError, treedefs.UndescribableError, EvictedError) as error:
        raise CacheError(f"{file} cannot be loaded here: {error}.") from None
    except (ValueError, TypeError, LookupError, LoadError) as error:
        raise CorruptArtifactError(f"{file} is unusable: {error}.") from error
    vars(compiled)[_BLOB] = blob
    return compiled


def _check_target(manifest: Manifest, file: Path) -> None:
    if changes := _explain.between(manifest.request.hardware, _target.hardware_for(manifest.binary.platform)):
        raise CacheError(f"{file} was compiled for another target: {'; '.join(changes)}.")
