"""Preparing an executable together with the other ranks that it spans. In one process this does nothing."""

import contextlib
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, Self

import numpy as np

from perfkit._compat import executables
from perfkit.cache import _artifact, _data
from perfkit.cache._manifest import Request
from perfkit.cache._search import Search
from perfkit.distributed import _agreement, _lockstep, _transfer
from perfkit.distributed._lockstep import Lockstep
from perfkit.errors import RankError
from perfkit.state._call import Call
from perfkit.step import _placement
from perfkit.step._specs import Spec
from perfkit.timing import Phases


class Peers:
    """A context, within which a failure on one rank is an error on all."""

    def __init__(
        self, request: Request, devices: Iterable[Any], agreed: set[str], is_call: bool, phases: Phases
    ) -> None:
        self._request, self._agreed, self._is_call, self._phases = request, agreed, is_call, phases
        self.lockstep = _lockstep.among(_agreement.ranks_of(devices))
        self.reason = ""  # Why this rank did more than it would have done alone.
        self._channel: Lockstep | None = None
        self._stack = contextlib.ExitStack()

    def __enter__(self) -> Self:
        self._join()
        return self

    def _join(self) -> None:
        # A rank that only dropped its executables finds them again alone, as the others have no cause to look.
        if self.lockstep is not None and self._request.key not in self._agreed:
            self._channel = self.lockstep
            self._stack.enter_context(self._channel.together(f"preparing {self._request.function}"))

    def __exit__(self, *exception: Any) -> None:
        self._stack.__exit__(*exception)
        if self._channel is not None and exception[0] is None:
            self._agreed.add(self._request.key)

    def all_found(self, hit: tuple[Any, str] | None, call: Call, specs: Sequence[Spec]) -> bool:
        """Whether all ranks may use what they found without tracing: an executable, and its program's digest."""
        if self._channel is None:
            # If only the trace shows that it spans ranks, those that missed cannot know yet whom to ask.
            ranks = _agreement.ranks_of(executables.devices_of(hit[0])) if hit else ()
            if self.lockstep is None and _agreement.is_shared(ranks):
                self.reason = "only its trace shows which ranks it spans; pass mesh="
                return False
            return hit is not None
        with self._phases("agree"):
            posts = self._channel.announce(
                self._request.function, [hit and hit[1], _host_batches(call, specs)], is_call=self._is_call
            )
        _check_batches({rank: batches for rank, (_, batches) in posts.items()})
        if lacking := [rank for rank, (program, _) in posts.items() if program is None]:
            self.reason = f"{_agreement.name_ranks(lacking)} had to trace" if hit else ""
        return not lacking and len({program for program, _ in posts.values()}) == 1

    def must_compile(self, lowered: Any, search: Search, reads: Mapping[str, str]) -> tuple[str, bool]:
        """The program's digest, and whether all ranks compile it now.

        They do if any must, because on GPUs they share XLA's autotuning and one alone would wait for the rest.
        """
        if self.lockstep is None:
            self.lockstep = _lockstep.among(_agreement.ranks_of(executables.devices_of_lowered(lowered)))
            self._join()
            if self._channel is not None:
                self._channel.announce(self._request.function, None, is_call=self._is_call)
        if self.lockstep is None:
            return "", False
        digest, request = _artifact.portable_digest(lowered), self._request
        if self._channel is None:
            return digest, False
        is_held = search.holds(lowered)
        with self._phases("agree"):
            causes = {**request.signature, **request.options, **request.settings}
            self._channel.check_same(request.function, digest, causes, reads)
            lacking = [rank for rank, holds in self._channel.gather(is_held).items() if not holds]
        if lacking and is_held:
            self.reason = f"{_agreement.name_ranks(lacking)} lacked the executable, and ranks compile together"
        return digest, bool(lacking)


def _host_batches(call: Call, specs: Sequence[Spec]) -> dict[str, str]:
    """Digests of the batches that only this process holds, and that the step takes for the whole of a global array."""
    slots = _placement.batch_slots(call)
    return {
        call.label(path): _data.hash_array(np.asarray(array))
        for path, n in call.slots()
        if n in slots
        and isinstance(array := call.arrays[n], _transfer.CONCRETE)
        and _transfer.is_local(array)
        and specs[n].shape
        and specs[n].sharding is not None
        and not specs[n].sharding.is_fully_replicated
    }


def _check_batches(by_rank: Mapping[int, Mapping[str, str]]) -> None:
    (first, ours), *others = by_rank.items()
    for rank, theirs in others:
        for label in sorted(ours.keys() & theirs.keys()):
            if ours[label] != theirs[label]:
                raise RankError(
                    f"The argument {label} differs between ranks {first} and {rank}, but JAX takes an array that is "
                    "not on the mesh for the same everywhere. Make a global array of each rank's rows with shard_batch."
                )
