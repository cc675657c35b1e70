"""Orbax's manager, with the hooks that it lacks. Deleting steps is left to its owner.

Orbax also assumes that rank 0 is the primary host, and that every rank takes part in every save. The functions at
the end lift those two assumptions.
"""

import asyncio
import copy
import dataclasses
import datetime
import threading
from collections.abc import Callable, Collection, Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any

import jax
import numpy as np

from perfkit._compat import orbax
from perfkit._compat.orbax import ocp

# isort: split
# These come second, so that Orbax's first import is the one that silences its warning.
from orbax.checkpoint._src.futures.synchronization import OperationIdGenerator
from orbax.checkpoint._src.metadata import array_metadata_store
from orbax.checkpoint._src.serialization import ocdbt_utils, tensorstore_utils

StepInfo = ocp.checkpoint_manager.CheckpointInfo
_POLL_SECONDS = 0.05


class Manager(ocp.CheckpointManager):
    """Lists only real steps, also damaged ones, and calls `after_commit` with each new one from its saving thread."""

    def __init__(self, directory: Any, options: Any, handlers: Mapping[str, Any], after_commit: Any) -> None:
        self._after_commit: Callable[[int], None] = after_commit
        self._has_finalized = threading.Event()
        registry = ocp.handlers.DefaultCheckpointHandlerRegistry()
        for item, handler in handlers.items():  # They are finalized in this order.
            registry.add(item, ocp.args.PyTreeSave, handler)
        # Orbax's own queue of deletions cannot be waited for, and would remove a step that has been saved anew.
        self._deleter: ThreadPoolExecutor | None = None
        if options.enable_background_delete:
            self._deleter = ThreadPoolExecutor(1)
        self._deletion: Future[None] | None = None
        # It would also clean up as it opens, and take another job's save in flight for debris.
        options = dataclasses.replace(options, cleanup_tmp_directories=False, enable_background_delete=False)
        # There is no such metadata, but even a reader would wait for all ranks to have saved it.
        options = dataclasses.replace(options, save_root_metadata=False)
        super().__init__(directory, options=options, handler_registry=registry)

    def infos(self) -> list[Any]:
        """The `StepInfo` of each step, in order."""
        return list(self._checkpoints)

    def preservation_policy(self) -> Any:
        """The policy that Orbax made of the options, which says what steps to keep."""
        return self._preservation_policy

    def path_of(self, step: int) -> Any:
        """The folder of an existing step."""
        return self._get_read_step_directory(step, self.directory)

    def new_path_of(self, step: int) -> Any:
        """The folder that saving this step would make."""
        return self._get_write_step_directory(step, self.directory)

    def is_finished(self, path: Any) -> bool:
        """Whether the step in this folder was committed."""
        return ocp.step.is_path_finalized(
            path,
            temporary_path_cls=self._options.temporary_path_class,
            atomicity_options=self._options.atomicity_options,
        )

    def is_due(self, step: int) -> bool:
        """As `should_save`, which however says no to every step that is not after the latest."""
        latest = self.latest_step()
        if latest is None or step > latest:
            return self.should_save(step)
        twin: Any = copy.copy(self)
        twin.latest_step = lambda: None
        return twin.should_save(step)

    def reached_preemption(self, step: int) -> bool:
        """Always False, because the owner forces that save.

        JAX keeps one step number for the process, and each question overwrites it.
        """
        return False

    def discard(self, steps: Collection[int]) -> None:
        """Delete the steps, in the background if so configured. A failure there is raised by the next call."""
        self._checkpoints.delete_if(lambda info: info.step in steps)
        if self._deleter is None:
            self._checkpoint_deleter.delete_steps(sorted(steps))
            return
        earlier = self._deletion
        self._deletion = self._deleter.submit(self._checkpoint_deleter.delete_steps, sorted(steps))
        if earlier is not None:
            earlier.result()

    def finish_deleting(self) -> None:
        """Wait for the deletion in the background, and raise its error if it failed."""
        deletion = self._deletion
        self._deletion = None
        if deletion is not None:
            deletion.result()

    def join(self) -> None:
        """Wait without hearing the outcome. Ctrl-C in Orbax's own wait makes it forget the save in flight."""
        thread = self._finalize_thread.get()
        while thread is not None and thread.is_alive() and not self._has_finalized.wait(_POLL_SECONDS):
            continue

    def _add_checkpoint_info(self, step: int, metrics: Any) -> None:
        self._has_finalized.clear()
        super()._add_checkpoint_info(step, metrics)

    def _get_old_steps_to_remove(self) -> list[int]:
        """Orbax asks before the new step is written, when nobody knows yet whether it holds NaNs."""
        return []

    def _finalize_checkpoint(self, step: int) -> None:
        super()._finalize_checkpoint(step)
        self._after_commit(step)

    def _finalize(self, step: int, steps_to_remove: Sequence[int]) -> None:
        try:
            super()._finalize(step, steps_to_remove)
        finally:
            self._has_finalized.set()

    def _load_checkpoint_infos(self, skip_metadata_read: bool = False) -> list[Any]:
        """Orbax takes any folder that is named like a step for one, and fails to open beside one that is damaged."""

        def info_of(found: Any) -> Any:
            if not orbax.looks_like_a_step(found.path):
                return None
            unread = StepInfo(found.step, datetime.datetime.min.replace(tzinfo=datetime.UTC), None)
            if skip_metadata_read:
                return unread
            try:
                return StepInfo(found.step, found.commit_timestamp, self.metrics(found.step))
            except (ValueError, TypeError, OverflowError, FileNotFoundError):  # Its weights may still be whole.
                return unread

        if not self.directory.exists():
            return []
        with ThreadPoolExecutor() as pool:
            infos = pool.map(info_of, self._step_name_format.find_all(self.directory))
            return sorted((info for info in infos if info is not None), key=lambda info: info.step)


class _NumpyWriter(ocp.type_handlers.NumpyHandler):
    """Writes NumPy arrays on the primary host, and reports a failure only when all its writes have ended.

    Orbax's own writes on rank 0 whatever the options say, and raises while TensorStore is still making files.
    """

    def __init__(self, primary_host: int) -> None:
        super().__init__()
        self._primary_host = primary_host

    async def _background_serialize(self, values: Sequence[np.ndarray], infos: Sequence[Any], args: Any = None) -> None:
        if jax.process_index() != self._primary_host:
            return
        outcomes = await asyncio.gather(*map(self._write, values, infos, args), return_exceptions=True)
        for outcome in outcomes:
            if isinstance(outcome, BaseException):
                raise outcome

    async def _write(self, value: np.ndarray, info: Any, arg: Any) -> None:
        await info.await_path_creation()
        spec = tensorstore_utils.build_array_write_spec(
            info=info,
            arg=arg,
            global_shape=value.shape,
            local_shape=value.shape,
            dtype=value.dtype,
            use_ocdbt=info.is_ocdbt_checkpoint,
            process_index=ocdbt_utils.get_process_index_for_subdir(use_ocdbt=info.is_ocdbt_checkpoint),
        )
        await self._open_and_write(value, spec.json, info.ts_context)


def set_primary_host(handler: Any, primary_host: int) -> None:
    """Make a pytree handler write arrays with this primary host. Its options do not reach its writers of arrays."""
    if primary_host == 0:
        return
    writer = handler._handler_impl
    if writer._array_metadata_store is not None:  # All handlers share this one, and making `handler` has changed it.
        writer._array_metadata_store.set_primary_host(0)
    store = array_metadata_store.Store(primary_host=primary_host)
    writer._type_handler_registry = ocp.type_handlers.create_type_handler_registry(
        (np.ndarray, _NumpyWriter(primary_host)),
        (jax.Array, ocp.type_handlers.ArrayHandler(primary_host=primary_host, array_metadata_store=store)),
    )


def end_writes_before_failing(handler: Any, primary_host: int) -> None:
    """Make a pytree handler of NumPy arrays leave no write running when it fails, so that its folder can be cleared."""
    writer = handler._handler_impl
    writer._type_handler_registry = ocp.type_handlers.create_type_handler_registry(
        (np.ndarray, _NumpyWriter(primary_host)),
        (jax.Array, writer._type_handler_registry.get(jax.Array)),
    )


def operation_count() -> int:
    """How many saves this process has counted.

    Ranks find each other's messages by that number, so theirs must be equal.
    """
    return int(OperationIdGenerator.get_current_operation_id())


def skip_to_operation(count: int) -> None:
    """Raise `operation_count` to `count`. It never goes down."""
    while operation_count() < count:
        OperationIdGenerator.next_operation_id()
