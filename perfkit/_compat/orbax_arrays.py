"""How Orbax writes and reads single arrays, below its public API.

perfkit needs this to add checksums, to see the host copies that a save makes anyway, to check a checkpoint a chunk
at a time, and to tell damaged bytes from a failing disk or network.
"""

import functools
import itertools
import json
import posixpath
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np
import tensorstore

from perfkit._compat import orbax
from perfkit._compat.orbax import ocp

# isort: split
# These come second, so that Orbax's first import is the one that silences its warning.
from orbax.checkpoint._src.serialization import jax_array_handlers, tensorstore_utils, types

_BYTES_IN_FLIGHT = 96 * 10**9  # The default of Orbax's public handler.
_ARRAY_TYPES = ("jax.Array", "np.ndarray", "scalar")

_STATUS = re.compile(r"([A-Z_]+): ")
_WRONG_BYTES = ("DATA_LOSS", "NOT_FOUND", "OUT_OF_RANGE", "INVALID_ARGUMENT", "FAILED_PRECONDITION")
_DETAILS = re.compile(r" \[[a-z_ ]+=\\?'")
_STORAGE_TROUBLE = re.compile(r"os_error_code=\W*(?!2\b)\d|http_response_code=\W*(?!404|416)\d")
_FOLDERS = re.compile(r'(?<=")/[^"]*/(?=[^"/]+/?")')
_MAX_CAUSE = 400

WRITER_OF_HOST_COPIES = jax_array_handlers, "_async_serialize_replica_slices"


class _ChecksummedZstd(types.ZstdCompression):
    def zarr3_codec(self) -> dict[str, Any]:
        return {"name": "zstd", "configuration": {"level": self.level, "checksum": True}}


class PyTreeHandler(ocp.PyTreeCheckpointHandler):
    """Writes arrays with checksums, which any reader checks. Its items pass for those of Orbax's own handler."""

    def __init__(self, multiprocessing_options: Any) -> None:
        writer = ocp.BasePyTreeCheckpointHandler(
            save_concurrent_bytes=_BYTES_IN_FLIGHT,
            use_zarr3=True,
            compression_spec=_ChecksummedZstd(level=1),
            multiprocessing_options=multiprocessing_options,
        )
        super().__init__(handler_impl=writer, multiprocessing_options=multiprocessing_options)

    @classmethod
    def typestr(cls) -> str:
        return ocp.PyTreeCheckpointHandler.typestr()


def can_store(dtype: np.dtype[Any]) -> bool:
    """Whether arrays of this dtype can be saved without loss."""
    return stored_as(dtype) is not None


@functools.cache
def stored_as(dtype: np.dtype[Any]) -> np.dtype[Any] | None:
    """`dtype`, or for a narrow one that TensorStore lacks, such as uint4, one that holds all its values."""
    if isinstance(getattr(tensorstore, dtype.name, None), tensorstore.dtype):
        return dtype
    if dtype.itemsize == 1 and jnp.issubdtype(dtype, jnp.integer):
        return np.dtype(np.int8)
    if dtype.itemsize == 1 and jnp.issubdtype(dtype, jnp.floating):
        return np.dtype(jnp.bfloat16)
    return None


def says_bytes_are_wrong(error: BaseException) -> bool:
    """Whether the error means damaged data, as opposed to trouble with the storage.

    TensorStore raises every failure as a `ValueError`, with a status in front, details behind, or both.
    """
    text = str(error)
    if not isinstance(error, ValueError) or _STORAGE_TROUBLE.search(text):
        return False
    status = _STATUS.match(text)
    if status is not None:
        return status[1] in _WRONG_BYTES
    return _DETAILS.search(text) is not None  # It leaves out the status INVALID_ARGUMENT.


def cause_of(error: BaseException) -> str:
    """The error that started it, without the specs and folders in which TensorStore buries the cause."""
    while error.__cause__ is not None:
        error = error.__cause__
    text = _DETAILS.split(str(error).strip().partition("\n")[0])[0]
    return f"{type(error).__name__}: {_FOLDERS.sub('', text)[:_MAX_CAUSE]}"


def followed_by(futures: Sequence[Any], callback: Callable[[], None]) -> list[Any]:
    """The commit futures of an item, such that `callback` runs after them and before the step is committed."""
    return [ocp.future.ChainedFuture(futures, callback)]


def showing_host_copies(write: Any, observers: Mapping[str, Callable[[str, np.ndarray], None]]) -> Any:
    """`WRITER_OF_HOST_COPIES`, which also shows each piece of each array to the observer for its item's directory."""

    async def observed(values: Sequence[Any], infos: Sequence[Any], *args: Any, **kwargs: Any) -> Any:
        written = await write(values, infos, *args, **kwargs)
        observer = observers.get(str(infos[0].parent_dir))
        if observer is not None:
            for value, info in zip(values, infos, strict=True):
                for piece in value.replica_slices:
                    observer(info.name, piece.data())
        return written

    return observed


def read_onto_host(item: Any, names: Sequence[str]) -> list[np.ndarray]:
    """Read these arrays of a pytree item whole."""
    return host_reader(item)(names)


def host_reader(item: Any) -> Callable[[Sequence[str]], list[np.ndarray]]:
    """A function that reads arrays of a pytree item whole, by their names.

    Orbax opens the item's store anew for each array, and takes four times as long over small ones.
    """
    spec = _read_spec(item, "", json.loads((item / orbax.ITEM_METADATA).read_text()))
    store = tensorstore.KvStore.open(spec.pop("kvstore"), context=ocp.serialization.get_ts_context()).result()
    shared = tensorstore.Spec(spec)

    def read(names: Sequence[str]) -> list[np.ndarray]:
        opening = [tensorstore.open(shared, kvstore=store / posixpath.join(name, ""), open=True) for name in names]
        reading = [future.result().read() for future in opening]
        return [future.result() for future in reading]

    return read


def _read_spec(item: Any, name: str, metadata: Mapping[str, Any]) -> dict[str, Any]:
    spec = tensorstore_utils.ArrayReadSpec(
        item.as_posix(),
        name,
        bool(metadata.get("use_zarr3")),
        use_ocdbt=metadata.get("use_ocdbt", (item / orbax.ARRAY_INDEX).exists()),
        raise_array_data_missing_error=bool(metadata.get("store_array_data_equal_to_fill_value")),
    )
    return spec.json


def read_all(item: Any) -> Iterator[str]:
    """Read and drop each array of a pytree item, a chunk at a time. Yields each array's name before it is read."""
    metadata = json.loads((item / orbax.ITEM_METADATA).read_text())
    context = ocp.serialization.get_ts_context()
    for leaf in metadata["tree_metadata"].values():
        value = leaf["value_metadata"]
        if value["skip_deserialize"] or value["value_type"] not in _ARRAY_TYPES:
            continue
        name = ".".join(key["key"] for key in leaf["key_metadata"])
        yield name
        array: Any = tensorstore.open(_read_spec(item, name, metadata), open=True, context=context).result()
        cuts = []
        for size, length in zip(array.shape, array.chunk_layout.read_chunk.shape or (), strict=True):
            cuts.append([slice(start, min(start + length, size)) for start in range(0, size, length)])
        for chunk in itertools.product(*cuts):
            array[chunk].read().result()
