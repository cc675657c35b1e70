"""Turning one rank's wish to stop into one step at which all stop."""

import weakref
from collections.abc import Callable

from perfkit._compat import cluster
from perfkit.distributed._agreement import Channel, Ranks, rank_timeout
from perfkit.distributed._job import JOB


class StopVote(Channel):
    """Costs a step nothing until someone calls the vote. Then each rank names the first chance that it has not
    passed, and the latest of those is the one. Chances are counted, so the numbers of the steps do not matter."""

    def __init__(self, name: str, ranks: Ranks, wants_to_stop: Callable[[], bool]) -> None:
        """All ranks make it together. `wants_to_stop` is a method, and the vote closes if its object is dropped."""
        super().__init__(f"stop-{name}", ranks)
        self._activity = "agreeing on a step to save"
        self._wants_to_stop = weakref.WeakMethod(wants_to_stop)
        self._chances = 0
        self._ballots: str | None = None  # Their folder, once this rank has voted.
        self._last: int | None = None
        if any(self.gather(wants_to_stop()).values()):  # Then nobody may pass even the first chance.
            self._vote()
        JOB.watch(self._answer)

    def is_time(self) -> bool:
        """Every rank calls this once at each point where it could stop, and all get the same answer."""
        with self.lock:
            self._call_if_wanted()
            ballots = self._ballots
            self._chances += 1
        if ballots is None:
            return False
        if self._last is None:
            self._wait(ballots, rank_timeout())
            self._last = max(chances for chances, *_ in self._read(ballots).values())
        return self._chances > self._last

    def start_again(self) -> None:
        """Every rank calls this at the same chance, after `is_time` was true."""
        with self.lock:
            self._ballots = None
            self._last = None

    def close(self) -> None:
        JOB.unwatch(self._answer)
        with self.lock:
            if self._ballots is None and cluster.store() is self.store:
                self._vote()

    def _answer(self) -> None:
        """One thread answers all votes, so this must never wait for another rank."""
        if self._wants_to_stop() is None:
            self.close()
            return
        is_called = self._ballots is None and cluster.peek(self.store, self.key("called"))
        with self.lock:
            self._call_if_wanted()
            # Asked again, since that vote may be over by now. The first request does not hold up `is_time`.
            if is_called and self._ballots is None and cluster.peek(self.store, self.key("called")):
                self._vote()

    def _call_if_wanted(self) -> None:
        wants_to_stop = self._wants_to_stop()
        if self._ballots is None and wants_to_stop is not None and wants_to_stop():
            self.store.key_value_set(self.key("called"), "yes", allow_overwrite=True)
            self._vote()

    def _vote(self) -> None:
        self._ballots = self.key("")
        self.post(self._chances)
