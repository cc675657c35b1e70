"""Artifacts: stored executables.

An `Artifact` is a manifest, which says what calls the executable serves, and a `Blob`, which reads its bytes and loads
them when they are first needed. Several artifacts can share a blob. `pack` makes one from a fresh executable.
"""

import hashlib
import threading
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import jax

from perfkit._compat import executables
from perfkit.cache import _disk, _target
from perfkit.cache._disk import CrashMarker
from perfkit.cache._manifest import Binary, Manifest
from perfkit.cache._programs import ProgramId


class LoadError(Exception):
    """An executable is damaged, or JAX refused it."""


class EvictedError(LoadError):
    """An executable's bytes, or a native kernel that it calls, are gone, though nothing is damaged."""


@dataclass(eq=False)
class Artifact:
    """A stored executable or native kernel."""

    manifest: Manifest
    blob: "Blob"
    source: str  # Where this process got it. It becomes "memory" once it has been used.
    discard: Callable[[], None] = field(default=lambda: None)  # Removes it from where it is stored.

    def fits_this_machine(self) -> bool:
        """Whether it was compiled for this hardware and this rank."""
        if self.manifest.request.hardware != _target.hardware_for(self.manifest.binary.platform):
            return False
        return not self.is_another_ranks()

    def is_another_ranks(self) -> bool:
        """Whether it runs only on other ranks' devices.

        Arrays on the default device have one signature on every rank, but each rank has its own device.
        """
        binary = self.manifest.binary
        if self.manifest.request.hardware.get("processes", "1") == "1" or jax.process_count() == 1:
            return False
        try:
            own_devices = jax.local_devices(backend=binary.platform)
        except RuntimeError:  # This job has no such backend, so the target matches on no rank.
            return False
        return {device.id for device in own_devices}.isdisjoint(binary.devices)


class Blob:
    """A serialized executable, which is read, checked and loaded on demand.

    The bytes are kept after loading, because a loaded executable cannot be serialized again.
    """

    def __init__(self, binary: Binary, read: Callable[[], bytes], compiled: Any = None) -> None:
        self.binary = binary
        self.awaits_first_run = False  # It was loaded, and this process has not yet seen it run.
        self._read = read
        self._compiled = compiled
        self._data: bytes | None = None
        self._failure: str | None = None  # Why loading failed. It is not tried twice.
        self._lock = threading.RLock()

    def data(self) -> bytes:
        """The bytes. Raises `LoadError` if they are gone, or do not match their digest."""
        with self._lock:
            if self._data is None:
                data = self._read()
                if hashlib.sha256(data).hexdigest() != self.binary.sha256:
                    raise LoadError("its bytes do not match their digest")
                self._data = data
            return self._data

    def load(self, lowered: Any = None, on_start: Callable[[], None] = lambda: None) -> jax.stages.Compiled:
        """The executable. Call this through `load_executable`, which first registers its native kernels.

        One with callbacks needs `lowered`, a fresh lowering of the same program. `on_start` is called once the
        slow part has begun, in this thread or in another.
        """
        if self._compiled is not None:
            return self._compiled
        if self._lock.acquire(blocking=False):
            self._lock.release()
        else:
            on_start()  # Another thread is loading it.
        with self._lock:
            if self._failure is not None:
                raise LoadError(self._failure)
            if self._compiled is not None:
                return self._compiled
            compiled = self._load(self.data(), lowered, on_start)
            self.awaits_first_run = True
            if not self.binary.has_callbacks:
                self._compiled = compiled
            return compiled

    def begin_first_run(self) -> CrashMarker:
        """Set a marker for the first run, since an executable can load and still kill the process when it runs."""
        self.awaits_first_run = False
        return CrashMarker(self.binary.sha256)

    def without_loading(self) -> Any:
        """Check the bytes, and return the executable if it is loaded already, or else an `Unloaded`."""
        self.data()
        if self._compiled is None:
            return Unloaded(self.binary)
        return self._compiled

    def _load(self, data: bytes, lowered: Any, on_start: Callable[[], None]) -> jax.stages.Compiled:
        binary = self.binary
        try:
            by_id = {device.id: device for device in jax.devices(binary.platform)}
            devices = [by_id[number] for number in binary.devices]
            executables.prepare_custom_calls(binary.custom_calls)
            with _disk.crash_protection(binary.sha256):
                on_start()
                if binary.has_callbacks:
                    return executables.load_with_callbacks(data, lowered, devices)
                return executables.load(data, binary.inputs, binary.outputs, devices)
        except _disk.CrashedBeforeError as error:
            self._failure = str(error)
            raise LoadError(self._failure) from error
        except Exception as error:  # Unpickling and XLA can raise anything.
            self._failure = f"loading it failed with {type(error).__name__}: {error}"
            raise LoadError(self._failure) from error


class Unloaded:
    """A stand-in for an executable whose devices are not attached."""

    def __init__(self, binary: Binary) -> None:
        self.binary = binary

    def memory_analysis(self) -> None:
        """None, since only the total is stored."""


def pack(compiled: Any, program: ProgramId, *, serialize: bool = True) -> Blob:
    """The blob of a fresh executable. Without `serialize` it has no bytes, and serves this process only."""
    data = b""
    if serialize:
        data = executables.serialize(compiled, program.has_callbacks)
    devices = executables.devices_of(compiled)
    binary = Binary(
        sha256=hashlib.sha256(data).hexdigest(),
        size=len(data),
        program=program.digest,
        platform=devices[0].platform,
        devices=[device.id for device in devices],
        custom_calls=program.custom_calls,
        has_callbacks=program.has_callbacks,
        inputs=compiled.in_tree.num_leaves,
        outputs=compiled.out_tree.num_leaves,
        memory_bytes=memory_bytes_of(compiled),
    )
    if program.has_callbacks:  # Each lowering has its own Python functions, so `compiled` serves no other.
        return Blob(binary, lambda: data)
    return Blob(binary, lambda: data, compiled)


def memory_bytes_of(compiled: jax.stages.Compiled) -> int | None:
    """The memory that an executable needs to run, or None if the compiler does not say.

    It is added up here because, on the CPU, `peak_memory_in_bytes` leaves out temporaries.
    """
    if isinstance(compiled, Unloaded):
        return compiled.binary.memory_bytes
    sizes = compiled.memory_analysis()
    if sizes is None:
        return None
    in_and_out = sizes.argument_size_in_bytes + sizes.output_size_in_bytes - sizes.alias_size_in_bytes
    return in_and_out + sizes.temp_size_in_bytes
