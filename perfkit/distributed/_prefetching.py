"""`perfkit.prefetch`: loading and placing batches in a thread, ahead of the step.

The loader runs ahead of the loop, so its own position is of no use to a checkpoint. Each batch therefore travels with
the position after it, and the `Prefetcher` reports that of the last batch that it handed out.
"""

import copy
import functools
import queue
import threading
import weakref
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any, Generic, NamedTuple, Self, TypeVar

import jax
import numpy as np
from jax.sharding import Mesh

from perfkit import _spending
from perfkit._checks import check_count
from perfkit._compat import tracing
from perfkit.distributed._meshes import check_mesh
from perfkit.distributed._placing import in_jax_dtype, shard_batch
from perfkit.state import Position, as_pytree, has_position, path_text

T = TypeVar("T")

_JOIN_SECONDS = 2  # How long to wait for a loader that nobody needs any more. It may be stuck for good.

_started: weakref.WeakSet["Prefetcher[Any]"] = weakref.WeakSet()


def prefetch(iterable: Iterable[T], *, mesh: Mesh | None = None, spec: Any = None, size: int = 2) -> "Prefetcher[T]":
    """Load batches and place them on the devices in a thread, while the step runs.

    Put the result in the state that you save, and a resumed run goes on with the next batch. Nothing is loaded before
    the first batch is asked for.

    Args:
        iterable: A dataset, a loader or an iterator. It gives arrays, or pytrees of them.
        mesh: Split each batch over this mesh, as `shard_batch` does. By default it goes to the default device.
        spec: How to split it, as in `shard_batch`. Without `mesh`, it applies to the one that `jax.set_mesh` has set.
        size: How many batches to keep ready.

    Returns:
        An iterator over the placed batches. The loader's errors are raised by it, in their turn.

    Raises:
        TypeError: `iterable` gives no batches, or `mesh` is not a mesh.
        ValueError: `size` is not a positive integer, or `spec` has no mesh.

    Example:
        >>> import numpy as np
        >>> import perfkit
        >>> batches = perfkit.prefetch([np.full(2, index) for index in range(5)])
        >>> next(batches).tolist()
        [0, 0]
        >>> position = batches.get_state()
        >>> [int(batch[0]) for batch in batches]
        [1, 2, 3, 4]
        >>> batches.set_state(position)
        >>> next(batches).tolist()
        [1, 1]
    """
    check_count("size", size, 1)
    if isinstance(iterable, Mapping | str | bytes):
        raise TypeError(f"prefetch needs a sequence or a loader of batches, not a {type(iterable).__name__}.")
    if mesh is None and spec is not None:
        mesh = tracing.concrete_mesh()
        if mesh is None:
            raise ValueError(f"spec={spec!r} needs a mesh. Pass mesh=, or call this under jax.set_mesh.")
    if mesh is not None:
        check_mesh(mesh)
    return Prefetcher(_Loader(iterable), functools.partial(_put_on_devices, mesh=mesh, spec=spec), size)


class Prefetcher(Generic[T]):
    """The iterator that `prefetch` returns.

    Its thread ends with the data, with an error, with `close` or a `with` block, and when nothing refers to it.

    Example:
        >>> import itertools
        >>> import numpy as np
        >>> import perfkit
        >>> with perfkit.prefetch(np.full(2, index) for index in itertools.count()) as batches:
        ...     next(batches).tolist()
        [0, 0]
    """

    def __init__(self, loader: "_Loader", put: Callable[[Any], Any], size: int) -> None:
        self._loader = loader
        self._put = put
        self._size = size
        self._worker: _Worker | None = None
        self._last: Any = None  # The last batch handed out. While there is none, the loader's own position holds.
        self._is_closed = False
        self._finalizer: Any = None  # It stops the worker if this is dropped.

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> T:
        if self._is_closed:
            raise ValueError("This prefetcher is closed.")
        if self._worker is None:
            self._start()
        assert self._worker is not None
        with _spending.Spending("data_wait"):
            loaded = self._worker.take()
        if isinstance(loaded, BaseException):
            self._stop(None)
            raise loaded
        self._last = loaded
        return loaded.batch

    def get_state(self) -> Any:
        """The loader's position after the last batch that was handed out.

        Returns:
            What the loader's own `get_state` or `state_dict` gave then.

        Raises:
            TypeError: The loader cannot say where it is.
        """
        if self._last is None:
            return self._loader.where()
        self._loader.check_position()
        return copy.deepcopy(self._last.position)

    def set_state(self, state: Any) -> None:
        """Go on from a position that `get_state` gave. The batches that are ready are dropped.

        Any other prefetcher of the same loader is closed.

        Args:
            state: The position.
        """
        self._loader.check_position()
        for other in list(_started):  # Its thread would take batches from the new position.
            if other is not self and other._loader.source is self._loader.source:
                other._is_closed = True
                other._stop(None)
        self._stop(None)
        try:
            self._loader.move(state)
        except Exception:
            if self._last is not None:  # The loader had run ahead, and those batches are gone.
                self._loader.move(self.get_state())
            raise
        self._is_closed = False
        self._last = None

    def close(self) -> None:
        """End the thread. The position can still be saved."""
        self._is_closed = True
        self._stop(_JOIN_SECONDS)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def _start(self) -> None:
        if self._last is None:
            self._last = _Loaded(None, self._loader.where_if_known())
        _started.add(self)
        self._worker = _Worker(self._loader, self._put, self._size)
        self._finalizer = weakref.finalize(self, self._worker.stop, _JOIN_SECONDS)

    def _stop(self, timeout: float | None) -> None:
        if self._worker is not None:
            self._worker.stop(timeout)
            self._finalizer.detach()
            self._worker = None


def source_of(loader: Any) -> Any:
    """The object that moves when `loader` is moved. That is the loader itself, unless it prefetches from another."""
    while isinstance(loader, Prefetcher):
        loader = loader._loader.source
    return loader


class _Loaded(NamedTuple):
    batch: Any
    position: Any  # The loader's position after it.


class _Loader:
    """The user's iterable, and whichever object knows the position in it."""

    def __init__(self, iterable: Any) -> None:
        if not has_position(iterable) and isinstance(iterable, Sequence | np.ndarray | jax.Array):
            iterable = _SequenceIterator(iterable)
        self._iterator: Iterator[Any] | None = None
        if not has_position(iterable):  # A dataset of Grain's gives an iterator that has it.
            iterable = iter(iterable)
        elif not isinstance(iterable, Iterable):
            raise TypeError(f"prefetch needs an iterable, not a {type(iterable).__name__}.")
        self.source = iterable

    def next(self) -> Any:
        if self._iterator is None:
            self._iterator = iter(self.source)
        return next(self._iterator)

    def check_position(self) -> None:
        if not has_position(self.source):
            raise TypeError(
                f"A prefetched {type(self.source).__name__} has no position to save or restore. Give prefetch a "
                "sequence, or a loader with get_state and set_state, or with state_dict and load_state_dict. "
                "Otherwise leave it out of the state."
            )

    def where(self) -> Any:
        self.check_position()
        return copy.deepcopy(Position(self.source).get())

    def where_if_known(self) -> Any:
        if not has_position(self.source):
            return None
        return self.where()

    def move(self, position: Any) -> None:
        self.check_position()
        Position(self.source).set(position)
        self._iterator = None  # A loader that is not its own iterator takes up the position in a new one.


class _SequenceIterator:
    """An iterator over a sequence, whose position is an index."""

    def __init__(self, items: Any) -> None:
        self._items = items
        self._index = 0

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> Any:
        if self._index >= len(self._items):
            raise StopIteration
        self._index += 1
        return self._items[self._index - 1]

    def get_state(self) -> dict[str, int]:
        return {"index": self._index}

    def set_state(self, state: dict[str, int]) -> None:
        self._index = state["index"]


class _Worker:
    """The thread. It does not refer to the `Prefetcher`, so that dropping that can end it."""

    def __init__(self, loader: _Loader, put: Callable[[Any], Any], size: int) -> None:
        self._ready: queue.SimpleQueue[_Loaded | BaseException] = queue.SimpleQueue()
        self._room = threading.Semaphore(size)
        self._is_stopping = False
        arguments = loader, put, tracing.thread_settings()
        self._thread = threading.Thread(target=self._run, args=arguments, name="perfkit-prefetch", daemon=True)
        self._thread.start()

    def take(self) -> _Loaded | BaseException:
        """Wait for the next batch, or for the error or `StopIteration` with which the thread has ended."""
        loaded = self._ready.get()
        self._room.release()
        return loaded

    def stop(self, timeout: float | None) -> None:
        """End the thread after the batch that it is loading."""
        self._is_stopping = True
        self._room.release()
        if threading.current_thread() is not self._thread:  # The garbage collector may run in any thread.
            self._thread.join(timeout)

    def _run(self, loader: _Loader, put: Callable[[Any], Any], settings: dict[str, Any]) -> None:
        try:
            with tracing.with_settings(settings):
                while self._room.acquire() and not self._is_stopping:
                    batch = put(loader.next())
                    self._ready.put(_Loaded(batch, loader.where_if_known()))
        except BaseException as error:  # noqa: BLE001 - it is raised in the loop
            self._ready.put(error)


def _put_on_devices(batch: Any, mesh: Mesh | None, spec: Any) -> Any:
    """Put a batch's numeric arrays on the devices. Text, and all that is no array, stays as it is."""
    found, treedef = jax.tree.flatten_with_path(as_pytree(batch))
    leaves: list[Any] = []
    for path, leaf in found:
        if not isinstance(leaf, np.ndarray | np.generic | jax.Array):
            leaves.append(_Kept(leaf))
        elif _is_text_or_time(leaf.dtype):
            leaves.append(_Kept(leaf.copy()))
        elif isinstance(leaf, jax.Array):
            leaves.append(leaf)
        else:  # A loader may fill the same buffer again, and the CPU backend would share it.
            leaves.append(np.array(in_jax_dtype(leaf, f"batch{path_text(path)}")))
    if mesh is not None:
        leaves = jax.tree.leaves(shard_batch(jax.tree.unflatten(treedef, leaves), mesh, spec))
    return jax.tree.unflatten(treedef, map(_finish, leaves))


def _is_text_or_time(dtype: Any) -> bool:
    return isinstance(dtype, np.dtype) and dtype.kind in "OSUTMm"


class _Kept:
    """A leaf of a batch that stays on the host."""

    def __init__(self, value: Any) -> None:
        self.value = value


def _finish(leaf: Any) -> Any:
    if isinstance(leaf, _Kept):
        return leaf.value
    if isinstance(leaf, np.ndarray):
        return jax.device_put(leaf)
    return leaf
