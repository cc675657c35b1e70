"""From a lowered program to a stored executable.

A program that was compiled before is found by its digest, whatever its guards say. Any other is compiled, once for all
the threads and local processes that want it at the same time.
"""

import contextlib
import threading
import weakref
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax

from perfkit._compat import executables, safe_compile
from perfkit.cache import _artifacts, _programs
from perfkit.cache._artifacts import Artifact, Blob
from perfkit.cache._lookup import Found, Stores
from perfkit.cache._manifest import Manifest, name_pattern
from perfkit.cache._programs import ProgramId
from perfkit.fingerprint import Guards


@dataclass(frozen=True)
class Compilation:
    """An executable for a lowered program, before `store` files it under a call's guards."""

    compiled: jax.stages.Compiled
    blob: Blob | None = None  # None if it cannot be stored.
    reused: Artifact | None = None  # Set if it was stored already, and so nothing was compiled.


class _TrialBuild(NamedTuple):
    compiled: jax.stages.Compiled
    is_fresh: bool  # JAX's own cache did not serve it, so it can be serialized.


class _Lock:
    """A lock that a `WeakValueDictionary` can hold."""

    def __init__(self) -> None:
        self.lock = threading.Lock()


# Both go by lowered program, and last as long as that does.
_trials: weakref.WeakKeyDictionary[Any, _TrialBuild] = weakref.WeakKeyDictionary()
_program_ids: weakref.WeakKeyDictionary[Any, ProgramId] = weakref.WeakKeyDictionary()

_thread_locks: weakref.WeakValueDictionary[str, _Lock] = weakref.WeakValueDictionary()  # By a program's digest.
_thread_locks_lock = threading.Lock()


@contextlib.contextmanager
def compile_once(stores: Stores, lowered: Any, *, jointly: bool = False) -> Iterator[Compilation]:
    """The stored executable of `lowered`, or a new one. `store` it within the context, where others wait for it.

    `jointly` compiles whatever is stored, and waits for no lock, because other ranks are compiling too.
    """
    obstacle = _why_unstorable(stores, lowered)
    if obstacle is not None:
        if stores.is_shared:
            stores.note_unstorable(obstacle)
        yield Compilation(_compile_for_this_process(stores, lowered))
        return
    if jointly:
        yield _compile(stores, lowered)
        return
    stored = _find(stores, lowered)
    if stored is not None:
        yield stored
        return
    with _one_at_a_time(stores, _identify(stores, lowered).digest):
        yield _find(stores, lowered) or _compile(stores, lowered)


def store(stores: Stores, compilation: Compilation, guards: Guards | None, calling: Any) -> Found:
    """File the executable under this request and `guards`. `calling` is JSON for whoever finds it by them."""
    compiled = compilation.compiled
    reused = compilation.reused
    if compilation.blob is None:
        return stores.counted(Found(compiled, "compiled", None))

    manifest = Manifest(stores.request, compilation.blob.binary, guards, calling)
    source = "compiled"
    if reused is not None:
        if manifest.name == reused.manifest.name and calling in (None, reused.manifest.calling):
            return stores.take(reused, compiled)
        source = reused.source
    artifact = Artifact(manifest, compilation.blob, "memory")
    stores.add(artifact)
    return stores.counted(Found(compiled, source, artifact))


def compile_on_trial(stores: Stores, lowered: Any, *, jointly: bool) -> jax.stages.Compiled:
    """An executable for a search to measure. It is not stored, but `compile_once` will not compile it again."""
    stored = None if jointly else _find_if_storable(stores, lowered)
    if stored is not None:
        return stored.compiled
    if lowered not in _trials:
        with stores.phases("compile"):
            _trials[lowered] = _TrialBuild(*executables.compile_afresh(lowered))
    return _trials[lowered].compiled


def is_compiled(stores: Stores, lowered: Any) -> bool:
    """Whether `compile_once` would have nothing to compile."""
    return lowered in _trials or _find_if_storable(stores, lowered) is not None


def _why_unstorable(stores: Stores, lowered: Any) -> str | None:
    obstacle = executables.why_unserializable(lowered) or _programs.why_unidentifiable(lowered)
    if obstacle is None and not stores.is_shared and executables.has_callbacks(lowered):
        return "it calls back into Python"
    return obstacle


def _identify(stores: Stores, lowered: Any) -> ProgramId:
    if lowered not in _program_ids:
        with stores.phases("lookup"):
            _program_ids[lowered] = _programs.identify(lowered, stores.request.hardware, stores.request.settings)
    return _program_ids[lowered]


def _find_if_storable(stores: Stores, lowered: Any) -> Compilation | None:
    if _why_unstorable(stores, lowered) is not None:
        return None
    return _find(stores, lowered)


def _find(stores: Stores, lowered: Any) -> Compilation | None:
    digest = _identify(stores, lowered).digest
    for artifact in stores.candidates(name_pattern(program=digest)):
        if artifact.manifest.binary.program != digest:
            continue
        compiled = stores.load(artifact, lowered)
        if compiled is not None:
            return Compilation(compiled, artifact.blob, reused=artifact)
    return None


def _compile(stores: Stores, lowered: Any) -> Compilation:
    program = _identify(stores, lowered)
    if not stores.is_shared:
        compiled = _compile_for_this_process(stores, lowered)
        return Compilation(compiled, _artifacts.pack(compiled, program, serialize=False))

    with stores.phases("compile"):
        compiled, is_fresh = _trials.get(lowered) or executables.compile_afresh(lowered)
    if not is_fresh:
        stores.note_unstorable("it came from JAX's persistent cache")
        return Compilation(compiled)
    try:
        with stores.phases("store"):
            return Compilation(compiled, _artifacts.pack(compiled, program))
    except Exception as error:  # noqa: BLE001 - pickle and XLA can raise anything
        stores.note_unstorable(f"serializing it failed with {type(error).__name__}: {error}")
        return Compilation(compiled)


def _compile_for_this_process(stores: Stores, lowered: Any) -> jax.stages.Compiled:
    """JAX's own cache may serve it, since it will not be serialized."""
    with stores.phases("compile"):
        if lowered in _trials:
            return _trials[lowered].compiled
        return safe_compile.compile_safely(lowered)


@contextlib.contextmanager
def _one_at_a_time(stores: Stores, program_digest: str) -> Iterator[None]:
    with _thread_locks_lock:
        holder = _thread_locks.setdefault(program_digest, _Lock())
    with holder.lock, stores.lock_for_compiling(program_digest):
        yield
