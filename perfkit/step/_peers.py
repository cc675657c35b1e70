"""Preparing an executable together with the other ranks that it spans. In one process this does nothing."""

import contextlib
from collections.abc import Iterable, Mapping
from typing import Any, Self

import jax

from perfkit._compat import executables
from perfkit.cache import _artifact
from perfkit.cache._search import Search
from perfkit.distributed import _agreement, _lockstep
from perfkit.distributed._lockstep import Lockstep
from perfkit.state._call import Call
from perfkit.step import _local_arrays
from perfkit.timing import Phases


class Peers:
    """A context, within which a failure on one rank is an error on all."""

    def __init__(
        self,
        function: str,
        devices: Iterable[Any],
        is_agreed: bool,
        call: Call | None,
        is_call: bool,
        phases: Phases,
    ) -> None:
        """`is_agreed` if the ranks have prepared this executable together before.

        `call` is given if its process-local arrays must be the same on all ranks.
        """
        self._call = call
        self._function, self._is_agreed, self._is_call, self._phases = function, is_agreed, is_call, phases
        self.lockstep = _lockstep.among(_agreement.ranks_of(devices))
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
        """Whether all ranks may use what they found without tracing. `program` is what `must_compile` gave for it."""
        if self._channel is None:
            if program and self.lockstep is None:  # Ranks that missed cannot know yet whom to ask.
                self.reason = "only its trace shows which ranks it spans; pass mesh="
                return False
            return program is not None
        programs = self._announce(self._channel, program)
        if lacking := [rank for rank, found in programs.items() if found is None]:
            self.reason = "" if program is None else f"{_agreement.name_ranks(lacking)} had to trace"
        return not lacking and len(set(programs.values())) == 1

    def _announce(self, channel: Lockstep, value: Any) -> dict[int, Any]:
        digests = {} if self._call is None else _local_arrays.digests(_local_arrays.of_call(self._call))
        with self._phases("agree"):
            posts = channel.announce(self._function, [value, self._call is not None], is_call=self._is_call)
            is_comparable = all(has_arrays for _, has_arrays in posts.values())
            if is_comparable and (difference := channel.compare(digests, show_values=False, only_shared=True)):
                raise _local_arrays.refusal(self._function, difference)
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

    def must_compile(self, lowered: Any, search: Search, reads: Mapping[str, str]) -> tuple[str, bool]:
        """The program's digest, and whether all ranks compile it now.

        They do if any must, because on GPUs they share XLA's autotuning and one alone would wait for the rest.
        """
        # Under `jax.set_mesh`, even a function of one rank's own arrays is lowered for every device.
        if self.lockstep is None and jax.distributed.is_initialized() and executables.splits_anything(lowered):
            self.lockstep = _lockstep.among(_agreement.ranks_of(executables.devices_of_lowered(lowered)))
            self._join()
            if self._channel is not None:
                self._announce(self._channel, None)
        if self.lockstep is None:
            return "", False
        digest, request = _artifact.portable_digest(lowered), search.request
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
