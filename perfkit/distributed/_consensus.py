"""The ranks agreeing on a step's executable and arguments. In one process none of this does anything.

`Consensus` takes the ranks that an executable spans through a first call together. `RowCheck` then checks, in every
call, that they pass the same values wherever JAX takes each rank's own array for one that all share.
"""

import contextlib
import weakref
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple, Self

import jax
import numpy as np

from perfkit import _report
from perfkit._compat import arrays, executables
from perfkit._text import digest_of
from perfkit.cache import Stores, is_compiled, portable_digest
from perfkit.distributed import _agreement
from perfkit.distributed._lockstep import Lockstep, lockstep_among
from perfkit.distributed._transfer import is_process_local
from perfkit.errors import RankError
from perfkit.fingerprint import hash_array
from perfkit.state import Call
from perfkit.timing import Phases

_known: dict[int, tuple[weakref.ref[Any], str]] = {}  # The digests of JAX's arrays, which never change.


class Agreement(NamedTuple):
    """What the ranks have settled about a lowered program."""

    digest: str  # The same on all of them. It is empty if the program spans one process.
    compiles_jointly: bool


class Consensus:
    """The ranks that prepare one executable. It is a context, within which a failure on one is an error on all."""

    def __init__(
        self,
        function: str,
        devices: Iterable[Any],
        phases: Phases,
        *,
        compared: Call | None,
        is_agreed: bool = False,
        is_call: bool = False,
    ) -> None:
        """`compared` is the call, if its process-local arrays must be the same on all ranks.

        `is_agreed` says that the ranks have prepared this executable together before.
        """
        self._function = function
        self._phases = phases
        self._call = compared
        self._is_agreed = is_agreed
        self._is_call = is_call
        self.lockstep = lockstep_among(_agreement.ranks_of(devices))
        self.reason = ""  # Why this rank did more than it would have done alone.
        self._channel: Lockstep | None = None
        self._stack = contextlib.ExitStack()

    def __enter__(self) -> Self:
        self._join()
        return self

    def _join(self) -> None:
        # A rank that only dropped its executables finds them again alone, as the others have no cause to look.
        if self.lockstep is not None and not self._is_agreed:
            self._channel = self.lockstep
            self._stack.enter_context(self._channel.together(f"preparing {self._function}"))

    def __exit__(self, *exception: Any) -> None:
        self._stack.__exit__(*exception)

    @property
    def took_part(self) -> bool:
        return self._channel is not None

    def all_found(self, program: str | None) -> bool:
        """Whether all ranks may use what they found without tracing. `program` is its `Agreement.digest`."""
        if self._channel is None:
            if program and self.lockstep is None:  # Ranks that missed cannot know yet whom to ask.
                self.reason = "only its trace shows which ranks it spans; pass mesh="
                return False
            return program is not None
        programs = self._announce(self._channel, program)
        lacking = [rank for rank, found in programs.items() if found is None]
        if lacking and program is not None:
            self.reason = f"{_agreement.name_ranks(lacking)} had to trace"
        return not lacking and len(set(programs.values())) == 1

    def _announce(self, channel: Lockstep, value: Any) -> dict[int, Any]:
        digests = {} if self._call is None else _digests(_local_arrays(self._call))
        with self._phases("agree"):
            posts = channel.announce(self._function, [value, self._call is not None], is_call=self._is_call)
            is_comparable = all(has_arrays for _, has_arrays in posts.values())
            if is_comparable:
                difference = channel.compare(digests, show_values=False, only_shared=True)
                if difference:
                    raise _refusal(self._function, difference)
        return {rank: found for rank, (found, _) in posts.items()}

    def are_ahead(self) -> bool:
        """Whether the other ranks have this executable already, and so take no part now."""
        return self.lockstep is not None and self._channel is None

    def gather(self, value: Any) -> list[Any]:
        """Every rank's JSON value, in order."""
        if self._channel is None:
            return [value]
        with self._phases("agree"):
            return list(self._channel.gather(value).values())

    def adopt(self, value: Any) -> Any:
        """The first rank's value that is not None."""
        return next((found for found in self.gather(value) if found is not None), None)

    def agree_on_program(self, lowered: Any, stores: Stores, reads: Mapping[str, str]) -> Agreement:
        """Raise `RankError` unless all ranks lowered this program. `reads`, from the fingerprint, explains why not.

        All compile it if any must, because on GPUs they share XLA's autotuning and one alone would wait.
        """
        # Under `jax.set_mesh`, even a function of one rank's own arrays is lowered for every device.
        if self.lockstep is None and jax.distributed.is_initialized() and executables.splits_anything(lowered):
            self.lockstep = lockstep_among(_agreement.ranks_of(executables.devices_of_lowered(lowered)))
            self._join()
            if self._channel is not None:
                self._announce(self._channel, None)
        if self.lockstep is None:
            return Agreement("", False)
        digest = portable_digest(lowered)
        request = stores.request
        if self._channel is None:
            return Agreement(digest, False)
        is_held = is_compiled(stores, lowered)
        with self._phases("agree"):
            causes = {**request.signature, **request.options, **request.settings}
            self._channel.check_same(request.function, digest, causes, reads)
            lacking = [rank for rank, holds in self._channel.gather(is_held).items() if not holds]
        if lacking and is_held:
            self.reason = f"{_agreement.name_ranks(lacking)} lacked the executable, and ranks compile together"
        return Agreement(digest, bool(lacking))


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
            table = _digests(local)
            posts = self._lockstep.announce(self._function, digest_of(table), is_call=True)
            if len(set(posts.values())) > 1:
                raise _refusal(self._function, self._lockstep.compare(table, show_values=False))
        return True


def _local_arrays(call: Call) -> dict[str, Any]:
    """The arrays that this process holds alone, by label."""
    found = {label: call.arrays[n] for n, label in _labels(call).items()}
    return {label: value for label, value in found.items() if _is_local(value)}


def _digests(local: Mapping[str, Any]) -> dict[str, str]:
    return {label: _digest(value) for label, value in local.items()}


def _refusal(function: str, difference: str) -> RankError:
    return RankError(
        f"The ranks pass different values to {function}: {difference}. JAX takes an array that is not on the mesh "
        "for the same everywhere. For each rank's own rows, use shard_batch."
    )


def _labels(call: Call) -> dict[int, str]:
    return {position: call.label(path) for path, position in call.slots()}


def _is_local(value: Any) -> bool:
    return not isinstance(value, jax.ShapeDtypeStruct) and is_process_local(value)


def _has_local_rows(value: Any) -> bool:
    if not _is_local(value) or not np.ndim(value):
        return False
    is_raw_key = value.dtype == np.uint32 and value.shape == (2,) and isinstance(value, jax.Array)
    return not is_raw_key


def _digest(value: Any) -> str:
    if id(value) in _known:
        return _known[id(value)][1]
    digest = hash_array(np.array(arrays.physical(value), order="C"))
    if type(value) is arrays.ConcreteArray:
        key = id(value)
        _known[key] = weakref.ref(value, lambda _: _known.pop(key, None)), digest
    return digest
