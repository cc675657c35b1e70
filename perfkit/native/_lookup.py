"""Finding the build of a kernel: in memory, which includes a restored checkpoint, in the disk cache, or by compiling.

A build is stored as an artifact, under a request that names its source, options, target and compiler. It is reused
only while the headers that went into it are unchanged.
"""

import contextlib
import dataclasses
import hashlib
import threading
import weakref
from collections import defaultdict
from collections.abc import Iterable, Iterator
from typing import TypedDict, cast

from perfkit import _report, _text
from perfkit.cache import (
    BUILD_PREFIX,
    Artifact,
    LoadError,
    Manifest,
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
from perfkit.native._building import BuildSpec, MissingCompilerError, Toolchain, find_toolchain

_locks: defaultdict[str, threading.Lock] = defaultdict(threading.Lock)
_built_here: weakref.WeakSet[Artifact] = weakref.WeakSet()


class BuildDetails(TypedDict):
    """What a build's manifest stores in `calling`."""

    files: dict[str, str | None]  # The digests of its headers and other inputs, as in `Built.files`.
    has_handler: bool


def find_or_build(spec: BuildSpec, *, must_load: bool, can_wait: bool = False) -> Artifact:
    """A stored build of `spec`, or else a new one. With `must_load` it is also made known to XLA.

    Without a compiler, any compiler's build will do. So will one whose headers are absent, unless the caller
    `can_wait` for a checkpoint that may bring the right one. Raises `BuildError`.
    """
    with unwatched():
        request = _request_for(spec)
        try:
            toolchain = find_toolchain(spec)
        except MissingCompilerError as error:
            artifact = _first_usable(_stored(request, must_exist=True), must_load)
            if artifact is None and not can_wait:
                artifact = _first_usable(_without_headers(request, error), must_load)
            if artifact is None:
                raise
            return artifact
        request = dataclasses.replace(request, settings={"compiler": toolchain.version})
        artifact = _first_usable(_stored(request, must_exist=True), must_load)
        if artifact is not None:
            return artifact
        return _build_once(spec, toolchain, request, must_load)


def build_details(manifest: Manifest) -> BuildDetails:
    """The part of a manifest that only builds have."""
    return cast(BuildDetails, manifest.calling)


def check_handler(artifact: Artifact) -> None:
    """Raise `BuildError` unless the build has an XLA FFI handler."""
    if not build_details(artifact.manifest)["has_handler"]:
        name = artifact.manifest.request.function.removeprefix(BUILD_PREFIX)
        raise BuildError(f"{name} is a bare __global__ function. JAX calls only an XLA FFI handler.")


def register(artifact: Artifact) -> None:
    """Make a build's handler known to XLA. Raises `BuildError`."""
    check_handler(artifact)
    try:
        register_build(artifact)
    except LoadError as error:
        raise BuildError(f"{error}.") from None


def _request_for(spec: BuildSpec) -> Request:
    """The request that a build is stored under, as yet without the compiler."""
    source = hashlib.sha256(spec.source.encode()).hexdigest()
    options = {"options": repr(list(spec.options))}
    return Request(BUILD_PREFIX + spec.name, {"source": source}, options, build_target(spec.capability), {})


def _build_once(spec: BuildSpec, toolchain: Toolchain, request: Request, must_load: bool) -> Artifact:
    """Build and store it, unless another thread or process does so while this one waits for the lock."""
    disk = build_store()
    with _locks[request.key], disk.compiling(request.key) if disk else contextlib.nullcontext():
        artifact = _first_usable(_stored(request, must_exist=True), must_load)
        if artifact is not None:
            return artifact
        built = _building.build(spec, toolchain)
        artifact = make_build(request, built.binary, built.files, built.has_handler)
        _report.log.info("Built the kernel %s with %s", spec.name, toolchain.version)
        _built_here.add(artifact)
        if must_load:
            register(artifact)
        if disk is not None:
            with build_store_faults():
                disk.add(artifact, max_cache_bytes())
        return use_build(artifact)


def _stored(request: Request, *, must_exist: bool) -> Iterator[Artifact]:
    """The stored builds that answer `request`. With `must_exist`, a header that is absent counts as changed."""
    has_compiler = bool(request.settings)
    pattern = name_pattern(request=request if has_compiler else None)
    for artifact in stored_builds(request.function, pattern):
        found = artifact.manifest.request
        if not has_compiler:
            found = dataclasses.replace(found, settings={})
        is_same = found.key == request.key
        is_distrusted = has_compiler and forces_recompile() and artifact not in _built_here
        if is_same and not is_distrusted and not changed_build_input(artifact.manifest, must_exist=must_exist):
            yield artifact


def _without_headers(request: Request, cause: MissingCompilerError) -> list[Artifact]:
    """The stored builds whose headers are absent here. This run's own go before the disk cache's.

    If they were made from different versions of a header, nothing tells which is right, and this raises.
    """
    found = list(_stored(request, must_exist=False))
    from_this_run = [artifact for artifact in found if artifact.source != "disk"]
    if from_this_run:
        found = from_this_run
    if len({_text.digest_of(build_details(artifact.manifest)["files"]) for artifact in found}) > 1:
        absent = changed_build_input(found[0].manifest, must_exist=True)
        raise MissingCompilerError(f"{cause} Several builds are stored, and {absent}, which would decide, is absent.")
    return found


def _first_usable(artifacts: Iterable[Artifact], must_load: bool) -> Artifact | None:
    """The first of `artifacts`, or with `must_load` the first that XLA can load. None if there is none."""
    for artifact in artifacts:
        try:
            if must_load:
                check_handler(artifact)
                register_build(artifact)
        except LoadError as error:
            _report.fallback(f"A stored build is not used: {error}.")
        else:
            return use_build(artifact)
    return None
