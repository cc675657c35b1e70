"""A stored executable: its manifest, its bytes, and the loaded form once someone needs it."""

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
    """Its bytes, or a native kernel that it calls, went away in the ordinary way."""


class Unloaded:
    """Stands for an executable whose devices are not attached."""

    def __init__(self, binary: Binary) -> None:
        self.binary = binary

    def memory_analysis(self) -> None:
        """Only its total is stored."""


class Blob:
    """The original bytes are kept for good, because a loaded executable cannot be serialized again."""

    def __init__(self, binary: Binary, read: Callable[[], bytes], compiled: Any = None) -> None:
        self.binary = binary
        self._read, self._compiled = read, compiled
        self._data: bytes | None = None
        self._failure: str | None = None
        self.awaits_first_run = False  # It was loaded, and this process has not yet seen it run.
        self._lock = threading.RLock()

    def data(self) -> bytes:
        with self._lock:
            if self._data is None:
                data = self._read()
                if hashlib.sha256(data).hexdigest() != self.binary.sha256:
                    raise LoadError("its bytes do not match their digest")
                self._data = data
            return self._data

    def load(self, lowered: Any = None, on_start: Callable[[], None] = lambda: None) -> jax.stages.Compiled:
        """Call it through `load_executable`. One with callbacks needs `lowered`, the same program afresh."""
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
        """An executable can load, and still kill the process when it runs."""
        self.awaits_first_run = False
        return CrashMarker(self.binary.sha256)

    def without_loading(self) -> Any:
        self.data()
        return self._compiled or Unloaded(self.binary)

    def _load(self, data: bytes, lowered: Any, on_start: Callable[[], None]) -> jax.stages.Compiled:
        binary = self.binary
        try:
            by_id = {device.id: device for device in jax.devices(binary.platform)}
            devices = [by_id[number] for number in binary.devices]
            executables.prepare_custom_calls(binary.custom_calls)
            with _disk.marked(binary.sha256):
                on_start()
                if binary.has_callbacks:
                    return executables.load_with_callbacks(data, lowered, devices)
                return executables.load(data, binary.inputs, binary.outputs, devices)
        except Exception as error:  # Unpickling and XLA can raise anything.
            is_ours = isinstance(error, _disk.CrashedBeforeError)
            self._failure = str(error) if is_ours else f"loading it failed with {type(error).__name__}: {error}"
            raise LoadError(self._failure) from error


@dataclass(eq=False)
class Artifact:
    manifest: Manifest
    blob: Blob
    source: str  # Where this process got it. It becomes "memory" once it has been used.
    discard: Callable[[], None] = field(default=lambda: None)  # Removes it from where it is stored.

    def fits_this_machine(self) -> bool:
        is_alike = self.manifest.request.hardware == _target.hardware_for(self.manifest.binary.platform)
        return is_alike and not self.is_another_ranks()

    def is_another_ranks(self) -> bool:
        """Arrays on the default device have one signature on every rank, but each rank has its own device."""
        binary = self.manifest.binary
        if self.manifest.request.hardware.get("processes", "1") == "1" or jax.process_count() == 1:
            return False
        try:
            own_devices = jax.local_devices(backend=binary.platform)
        except RuntimeError:  # This job has no such backend, so the target matches on no rank.
            return False
        return {device.id for device in own_devices}.isdisjoint(binary.devices)


def memory_bytes_of(compiled: jax.stages.Compiled) -> int | None:
    """Added up by hand: on the CPU, `peak_memory_in_bytes` leaves out temporaries."""
    if isinstance(compiled, Unloaded):
        return compiled.binary.memory_bytes
    sizes = compiled.memory_analysis()
    if sizes is None:
        return None
    in_and_out = sizes.argument_size_in_bytes + sizes.output_size_in_bytes - sizes.alias_size_in_bytes
    return in_and_out + sizes.temp_size_in_bytes


def pack(compiled: Any, program: ProgramId, *, serialize: bool = True) -> Blob:
    """Without `serialize` the blob has no bytes, and serves this process only."""
    has_callbacks = program.has_callbacks
    data = executables.serialize(compiled, has_callbacks) if serialize else b""
    devices = executables.devices_of(compiled)
    binary = Binary(
        sha256=hashlib.sha256(data).hexdigest(),
        size=len(data),
        program=program.digest,
        platform=devices[0].platform,
        devices=[device.id for device in devices],
        custom_calls=program.custom_calls,
        has_callbacks=has_callbacks,
        inputs=compiled.in_tree.num_leaves,
        outputs=compiled.out_tree.num_leaves,
        memory_bytes=memory_bytes_of(compiled),
    )
    return Blob(binary, lambda: data, None if has_callbacks else compiled)
