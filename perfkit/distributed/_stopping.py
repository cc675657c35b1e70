"""Turning one rank's wish to stop into one step at which all stop."""

import collections
import math

from perfkit._compat import cluster
from perfkit.distributed._agreement import Channel, Ranks
from perfkit.distributed._job import JOB

_votes_opened: collections.Counter[Ranks] = collections.Counter()


class StopVote:
    """Costs a step nothing until someone calls the vote. Then each rank names the first chance that it has not
    passed, and the latest of those is the one."""

    def __init__(self, ranks: Ranks) -> None:
        _votes_opened[ranks] += 1
        self._channel = Channel(f"stop-{_votes_opened[ranks]}", ranks)
        self._called = self._channel.key("called")
        self._chances = 0
        self._last: float | None = None
        JOB.watch(self._answer)

    def is_time(self, wants_to_stop: bool) -> bool:
        """Every rank calls this once at each point where it could stop, and all get the same answer."""
        with self._channel.lock:
            if wants_to_stop and self._last is None:
                self._channel.store.key_value_set(self._called, "yes", allow_overwrite=True)
                self._vote()
            self._chances += 1
            return self._last is not None and self._chances > self._last

    def _answer(self) -> None:
        if self._last is None and cluster.peek(self._channel.store, self._called):
            with self._channel.lock:
                if self._last is None:
                    self._vote()

    def _vote(self) -> None:
        self._last = math.inf  # If the vote fails, it is not held again.
        self._last = max(self._channel.gather(self._chances).values())

    def close(self) -> None:
        JOB.unwatch(self._answer)
        with self._channel.lock:
            if self._last is None and cluster.store() is self._channel.store:
                self._last = math.inf
                self._channel.post(self._chances)
