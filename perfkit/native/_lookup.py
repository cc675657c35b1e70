"""The build for a job: from memory, a checkpoint or the disk cache, or else from the compiler."""

import contextlib
import dataclasses
import hashlib
import threading
import weakref
from collections import defaultdict
from collections.abc import Iterable, Iterator

from perfkit import _report, _text
from perfkit.cache import (
    BUILD_PREFIX,
    Artifact,
    LoadError,
    Request,
    build_store,
    build_store_faults,
    build_target,
    changed_build_input,
    forces_recompile,
    make_build,
    max_cache_bytes,
    name_pattern,
    register_build,
    stored_builds,
    use_build,
)
from perfkit.errors import BuildError
from perfkit.fingerprint import unwatched
from perfkit.native import _building
from perfkit.native._building import BuildSpec, MissingCompilerError, find_toolchain

_locks: defaultdict[str, threading.Lock] = defaultdict(threading.Lock)
_built_here: weakref.WeakSet[Artifact] = weakref.WeakSet()


def _request_for(job: BuildSpec) -> Request:
    """Without the compiler."""
    source = hashlib.sha256(job.source.encode()).hexdigest()
    options = {"options": repr(list(job.options))}
    return Request(BUILD_PREFIX + job.name, {"source": source}, options, build_target(job.capability), {})


def find_or_build(job: BuildSpec, *, is_loaded: bool, can_wait: bool = False) -> Artifact:
    """With `is_loaded` it is also registered with XLA. Without a compiler, any compiler's build will do.

    So will one whose headers are absent, unless the caller `can_wait` for a checkpoint that may bring the right one.
    """
    with unwatched():
        request = _request_for(job)
        try:
            toolchain = find_toolchain(job)
        except MissingCompilerError as error:
            artifact = _first_usable(_stored(request, must_exist=True), is_loaded)
            if artifact is None and not can_wait:
                artifact = _first_usable(_without_headers(request, error), is_loaded)
            if artifact is None:
                raise
            return artifact
        request = dataclasses.replace(request, settings={"compiler": toolchain.version})
        if (artifact := _first_usable(_stored(request, must_exist=True), is_loaded)) is not None:
            return artifact
        disk = build_store()
        with _locks[request.key], disk.compiling(request.key) if disk else contextlib.nullcontext():
            if (artifact := _first_usable(_stored(request, must_exist=True), is_loaded)) is not None:
                return artifact
            artifact = make_build(request, *_building.build(job, toolchain))
            _report.log.info("Built the kernel %s with %s", job.name, toolchain.version)
            _built_here.add(artifact)
            if is_loaded:
                register(artifact)
            if disk is not None:
                with build_store_faults():
                    disk.add(artifact, max_cache_bytes())
            return use_build(artifact)


def check_handler(artifact: Artifact) -> None:
    if not artifact.manifest.calling["has_handler"]:
        name = artifact.manifest.request.function.removeprefix(BUILD_PREFIX)
        raise BuildError(f"{name} is a bare __global__ function. JAX calls only an XLA FFI handler.")


def register(artifact: Artifact) -> None:
    check_handler(artifact)
    try:
        register_build(artifact)
    except LoadError as error:
        raise BuildError(f"{error}.") from None


def _stored(request: Request, *, must_exist: bool) -> Iterator[Artifact]:
    can_build = bool(request.settings)
    for artifact in stored_builds(request.function, name_pattern(request=request if can_build else None)):
        found = artifact.manifest.request
        is_same = (found if can_build else dataclasses.replace(found, settings={})).key == request.key
        is_distrusted = can_build and forces_recompile() and artifact not in _built_here
        if is_same and not is_distrusted and not changed_build_input(artifact.manifest, must_exist=must_exist):
            yield artifact


def _without_headers(request: Request, cause: MissingCompilerError) -> list[Artifact]:
    """This run's own builds go before the disk cache's. Nothing tells two versions of a header apart."""
    found = list(_stored(request, must_exist=False))
    found = [artifact for artifact in found if artifact.source != "disk"] or found
    if len({_text.digest_of(artifact.manifest.calling["files"]) for artifact in found}) > 1:
        absent = changed_build_input(found[0].manifest, must_exist=True)
        raise MissingCompilerError(f"{cause} Several builds are stored, and {absent}, which would decide, is absent.")
    return found


def _first_usable(artifacts: Iterable[Artifact], is_loaded: bool) -> Artifact | None:
    for artifact in artifacts:
        try:
            if is_loaded:
                check_handler(artifact)
                register_build(artifact)
        except LoadError as error:
            _report.fallback(f"A stored build is not used: {error}.")
        else:
            return use_build(artifact)
    return None
