"""What the processes that share a checkpoint directory must agree on. In one process this does nothing."""

import contextlib
from collections.abc import Iterator, Mapping
from typing import Any

import jax

from perfkit import _report
from perfkit.cache import _data
from perfkit.distributed import _agreement
from perfkit.distributed._stopping import StopVote
from perfkit.errors import PerfkitWarning, RankError


class Peers:
    def __init__(self, options: Any) -> None:
        settings = options.multiprocessing_options
        ranks = (
            tuple(sorted(settings.active_processes or range(jax.process_count())))
            if jax.distributed.is_initialized()
            else ()
        )
        self._channel = None if options.read_only else _agreement.channel("checkpoints", ranks)
        self._vote: StopVote | None = None
        self.are_several = self._channel is not None
        self.is_primary = not self.are_several or settings.primary_host in (None, jax.process_index())
        # With no primary host, every rank is primary. One of them still has to act for the job.
        self.is_leader = self.is_primary
        if self.are_several and settings.primary_host is None:
            self.is_leader = jax.process_index() == ranks[0]
        self._has_warned = False

    def open_vote(self) -> None:
        """Before `agree_to_stop`."""
        if self._channel:
            self._vote = StopVote(self._channel.ranks)

    def together(self, activity: str) -> contextlib.AbstractContextManager[None]:
        return self._channel.together(activity) if self._channel else contextlib.nullcontext()

    def gather(self, value: Any) -> list[Any]:
        """Every rank's JSON value, in order."""
        return list(self._channel.gather(value).values()) if self._channel else [value]

    def check_same(self, table: Mapping[str, Any], problem: str, advice: str) -> None:
        if self._channel and (difference := self._channel.compare({name: str(value) for name, value in table.items()})):
            raise RankError(f"{problem}: {difference}. {advice}")

    @contextlib.contextmanager
    def storing_once(self, values: Mapping[str, Any]) -> Iterator[None]:
        """Warns afterwards if ranks differ in `values`, of which only one rank's are stored."""
        difference = None
        if self._channel and not self._has_warned:
            digests = {name: _data.hash_array(v) if hasattr(v, "dtype") else ascii(v) for name, v in values.items()}
            difference = self._channel.compare(digests, show_values=False)
        yield
        if difference:
            self._has_warned = True
            message = f"{difference}, and only the first rank's is saved. Put what each rank needs in a global array."
            _report.warn(PerfkitWarning(message))

    def agree_to_stop(self, wants_to: bool) -> bool:
        return self._vote.is_time(wants_to) if self._vote else wants_to

    def close(self) -> None:
        if self._vote:
            self._vote.close()
