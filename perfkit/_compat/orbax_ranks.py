"""Where Orbax assumes that rank 0 is the primary host, and that every rank takes part in every save."""

import asyncio
from collections.abc import Sequence
from typing import Any

import jax
import numpy as np

from perfkit._compat.orbax import ocp

# isort: split
from orbax.checkpoint._src.futures.synchronization import OperationIdGenerator
from orbax.checkpoint._src.metadata import array_metadata_store
from orbax.checkpoint._src.serialization import ocdbt_utils, tensorstore_utils


class _NumpyWriter(ocp.type_handlers.NumpyHandler):
    """Orbax's own writes on rank 0 whatever the options say, and on the others it reports success."""

    def __init__(self, primary_host: int) -> None:
        super().__init__()
        self._primary_host = primary_host

    async def _background_serialize(self, values: Sequence[np.ndarray], infos: Sequence[Any], args: Any = None) -> None:
        if jax.process_index() == self._primary_host:
            await asyncio.gather(*map(self._write, values, infos, args))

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


def operation_count() -> int:
    """Each process counts its saves. Ranks find each other's messages by that number, so theirs must be equal."""
    return int(OperationIdGenerator.get_current_operation_id())


def skip_to_operation(count: int) -> None:
    while operation_count() < count:
        OperationIdGenerator.next_operation_id()
