"""Checking that ranks pass the same values where JAX takes each rank's own array for one that all share."""

import weakref
from collections.abc import Mapping, Sequence
from typing import Any

import jax
import numpy as np

from perfkit import _report
from perfkit._compat import arrays
from perfkit.cache import _data
from perfkit.cache._manifest import digest_of
from perfkit.distributed import _transfer
from perfkit.distributed._lockstep import Lockstep
from perfkit.errors import RankError
from perfkit.state._call import Call

_known: dict[int, tuple[weakref.ref[Any], str]] = {}  # The digests of JAX's arrays, which never change.


class RowCheck:
    """Compares the local arrays of every call, but for scalars and keys, which would cost most loops an exchange."""

    def __init__(self, function: str, call: Call, lockstep: Lockstep) -> None:
        self._function = function
        self._labels = _labels(call)
        self._lockstep = lockstep

    def compare(self, values: Sequence[Any]) -> bool:
        """Whether there was anything to compare. Raises `RankError` on every rank if they differ."""
        local = {label: values[n] for n, label in self._labels.items() if _has_local_rows(values[n])}
        if not local:
            return False
        _report.log_once(
            f"{next(iter(local))} is not on the mesh, so the ranks compare it in every call of {self._function}. "
            "Place it with shard_batch or shard, which is faster."
        )
        with self._lockstep.within_call(f"comparing the arguments of {self._function}"):
            table = digests(local)
            posts = self._lockstep.announce(self._function, digest_of(table), is_call=True)
            if len(set(posts.values())) > 1:
                raise refusal(self._function, self._lockstep.compare(table, show_values=False))
        return True


def of_call(call: Call) -> dict[str, Any]:
    """The arrays that this process holds alone, by label."""
    found = {label: call.arrays[n] for n, label in _labels(call).items()}
    return {label: value for label, value in found.items() if _is_local(value)}


def digests(local: Mapping[str, Any]) -> dict[str, str]:
    return {label: _digest(value) for label, value in local.items()}


def refusal(function: str, difference: str) -> RankError:
    return RankError(
        f"The ranks pass different values to {function}: {difference}. JAX takes an array that is not on the mesh "
        "for the same everywhere. For each rank's own rows, use shard_batch."
    )


def _labels(call: Call) -> dict[int, str]:
    return {position: call.label(path) for path, position in call.slots()}


def _is_local(value: Any) -> bool:
    return not isinstance(value, jax.ShapeDtypeStruct) and _transfer.is_local(value)


def _has_local_rows(value: Any) -> bool:
    if not _is_local(value) or not np.ndim(value):
        return False
    is_raw_key = value.dtype == np.uint32 and value.shape == (2,) and isinstance(value, jax.Array)
    return not is_raw_key


def _digest(value: Any) -> str:
    if id(value) in _known:
        return _known[id(value)][1]
    digest = _data.hash_array(np.array(arrays.physical(value), order="C"))
    if type(value) is arrays.ConcreteArray:
        key = id(value)
        _known[key] = weakref.ref(value, lambda _: _known.pop(key, None)), digest
    return digest
