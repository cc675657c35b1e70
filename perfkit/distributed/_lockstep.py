"""Two channels that keep the ranks of a job in step without costing a step any communication.

`Lockstep` is where ranks agree on programs. It notices a rank that ran on while another needs a new executable.
`StopVote` turns one rank's wish to stop into one step at which all stop. Each counts calls locally, and answers the
other ranks from `JOB`'s thread.
"""

import contextlib
import time
import weakref
from collections.abc import Callable, Iterator, Mapping
from typing import Any, cast

from perfkit import _report
from perfkit._compat import cluster
from perfkit.distributed._agreement import JOB, Channel, Ranks, open_channel, rank_timeout
from perfkit.errors import RankError

_PATIENCE_SECONDS = 2  # A call is counted for a moment even if it turns out to need a new executable.
_RAN_ON = "ran an executable that it already had"
_ADVICE = "Every rank must call the same steps, with the same shapes, static arguments and captured values."


class Lockstep(Channel):
    """The channel on which ranks agree on the programs that they run together."""

    def __init__(self, topic: str, ranks: Ranks) -> None:
        super().__init__(topic, ranks)
        self.calls = 0  # Calls of executables that span these ranks.
        self._ahead_since: float | None = None
        self._is_watched = False

    def announce(self, function: str, value: Any, *, is_call: bool) -> dict[int, Any]:
        """Gather `value` in the first round for a new executable, or for local arrays.

        Unlike `precompile`, a call has a fixed place among the other calls. So with `is_call`, this also publishes the
        count of calls, by which a rank that has run past this point can tell.
        """
        if not self._is_watched:
            self._is_watched = True
            JOB.watch(self._answer)
        if is_call:
            self.store.key_value_set(self.key("asked"), f"{self.calls} {self.rank} {function}", allow_overwrite=True)
        try:
            return self.gather(value)
        except RankError as error:
            if _RAN_ON in str(error):
                JOB.is_stuck = True
            raise

    @contextlib.contextmanager
    def within_call(self, activity: str) -> Iterator[None]:
        """A block for rounds in a call that has been counted already, but whose executable has not started."""
        with self.lock:
            outer = self._activity
            self._activity = activity
            self.calls -= 1
            try:
                yield
            finally:
                self.calls += 1
                self._activity = outer

    def check_same(self, function: str, digest: str, causes: Mapping[str, str], reads: Mapping[str, str]) -> None:
        """Raise `RankError` unless all ranks have the program `digest`. `causes` and `reads` serve to say why not."""
        difference = self.compare({"the program": digest}, show_values=False)
        if not difference:
            return
        cause = self.compare({"the function": function, **causes})
        if not cause:
            cause = self.compare(reads, show_values=False)
        raise RankError(f"The ranks lowered different programs for {function}: {cause or difference}. {_ADVICE}")

    def _answer(self) -> None:
        if not self.lock.acquire(blocking=False):  # The main thread is taking part.
            return
        try:
            self._abort_if_ahead()
        finally:
            self.lock.release()

    def _abort_if_ahead(self) -> None:
        """End the process if it has made a call that another rank cannot join, since its collectives would hang."""
        asked = cluster.peek(self.store, self.key("asked"))
        if not asked:
            self._ahead_since = None
            return
        calls, rank, function = asked.split(" ", 2)
        if self.calls <= int(calls):
            self._ahead_since = None
        elif self._ahead_since is None:
            self._ahead_since = time.monotonic()
        elif time.monotonic() - self._ahead_since > _PATIENCE_SECONDS:
            _report.log.error(
                "Rank %s needs a new executable for %s, or passes it an array that is not on the mesh, "
                "where rank %s %s. %s",
                rank,
                function,
                self.rank,
                _RAN_ON,
                _ADVICE,
            )
            self.post(failure=f"{_RAN_ON}. {_ADVICE}")
            JOB.abort()


def lockstep_among(ranks: Ranks) -> Lockstep | None:
    """The `Lockstep` of these ranks, or None if this process has nobody to agree with."""
    return cast(Lockstep | None, open_channel("programs", ranks, Lockstep))


class StopVote(Channel):
    """A vote on the step at which all ranks stop. It costs a step nothing until some rank calls the vote.

    Each call of `is_time` is a chance to stop. In a vote, each rank names the first chance that it has not passed, and
    the latest of those is chosen. Chances are counted, so the numbers of the steps do not matter.
    """

    def __init__(self, name: str, ranks: Ranks, wants_to_stop: Callable[[], bool]) -> None:
        """All ranks make it together. `wants_to_stop` is a method, and the vote closes if its object is dropped."""
        super().__init__(f"stop-{name}", ranks)
        self._activity = "agreeing on a step to save"
        self._wants_to_stop = weakref.WeakMethod(wants_to_stop)
        self._chances = 0
        self._ballots: str | None = None  # The store's folder of votes, once this rank has voted.
        self._last: int | None = None  # The chosen chance, once all have voted.
        if any(self.gather(wants_to_stop()).values()):  # Then nobody may pass even the first chance.
            self._vote()
        JOB.watch(self._answer)

    def is_time(self) -> bool:
        """Whether to stop now. Every rank asks once at each point where it could, and all get the same answer."""
        with self.lock:
            self._call_if_wanted()
            ballots = self._ballots
            self._chances += 1
        if ballots is None:
            return False
        if self._last is None:
            self._wait(ballots, rank_timeout())
            self._last = max(post.value for post in self._read(ballots).values())
        return self._chances > self._last

    def start_again(self) -> None:
        """Forget the finished vote. Every rank calls this at the same chance, after `is_time` was true."""
        with self.lock:
            self._ballots = None
            self._last = None

    def close(self) -> None:
        """Stop answering, and leave a last vote so that no other rank waits for this one."""
        JOB.unwatch(self._answer)
        with self.lock:
            if self._ballots is None and cluster.store() is self.store:
                self._vote()

    def _answer(self) -> None:
        """Vote if another rank has called for it. One thread answers all votes, so this must never wait."""
        if self._wants_to_stop() is None:
            self.close()
            return
        is_called = self._is_vote_awaited()  # Outside the lock, so that the request does not hold up `is_time`.
        with self.lock:
            self._call_if_wanted()
            if is_called and self._is_vote_awaited():  # Ask again, since that vote may be over by now.
                self._vote()

    def _is_vote_awaited(self) -> bool:
        return self._ballots is None and bool(cluster.peek(self.store, self.key("called")))

    def _call_if_wanted(self) -> None:
        wants_to_stop = self._wants_to_stop()
        if self._ballots is None and wants_to_stop is not None and wants_to_stop():
            self.store.key_value_set(self.key("called"), "yes", allow_overwrite=True)
            self._vote()

    def _vote(self) -> None:
        self._ballots = self.key("")
        self.post(self._chances)
