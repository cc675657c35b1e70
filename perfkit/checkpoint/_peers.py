"""What the processes that share a checkpoint directory must agree on. In one process this does nothing.

Orbax hangs or loses data if the ranks differ in their options, their step or their state. So they first compare notes
over a channel of `perfkit.distributed`, and a difference or a failure becomes an error on every rank.
"""

import contextlib
import dataclasses
import uuid
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import jax

from perfkit import _report
from perfkit._compat import orbax_manager
from perfkit.distributed import StopVote, name_ranks, open_channel, ranks_of
from perfkit.errors import PerfkitWarning, RankError
from perfkit.fingerprint import hash_array


class Peers:
    """The ranks that save to one directory together.

    Attributes:
        ranks: Their process indices, in order.
        are_several: Whether there are others to agree with. A reader acts alone.
        primary: The rank that commits each step.
        is_primary: Whether this rank does the work that only one may do.
    """

    def __init__(self, options: Any) -> None:
        settings = options.multiprocessing_options
        self.ranks = _ranks_of(options)
        self._channel = None
        if not options.read_only:
            self._channel = open_channel("checkpoints", self.ranks)
        self._vote: StopVote | None = None
        self.are_several = self._channel is not None
        self.primary = settings.primary_host
        if self.primary is None:
            self.primary = self.ranks[0]
        self.is_primary = not self.are_several or self.primary == jax.process_index()
        self._has_warned = False

    def settle(self, options: Any) -> Any:
        """Give the options for Orbax. Raises on every rank if they would make it hang or lose data."""
        settings = options.multiprocessing_options
        _check_options(options, self.ranks)
        agreed = {
            "primary_host": settings.primary_host,
            "create": options.create,
            "enable_async_checkpointing": options.enable_async_checkpointing,
        }
        self.check_same(agreed, "The ranks open a Checkpointer with different options", "Pass the same on all.")
        if jax.process_count() == 1:
            return options
        # Otherwise all of Orbax's managers use the same barriers, and saves that overlap meet at each other's.
        prefix = self._unique_name(settings.barrier_sync_key_prefix or "perfkit")
        settings = dataclasses.replace(settings, barrier_sync_key_prefix=prefix)
        return dataclasses.replace(options, multiprocessing_options=settings)

    def open_vote(self, wants_to_stop: Callable[[], bool]) -> None:
        """Start the vote that `agree_to_stop` reads."""
        if self._channel:
            self._vote = StopVote(self._unique_name("checkpoints"), self.ranks, wants_to_stop)

    def _unique_name(self, stem: str) -> str:
        """Make a new name that is the same on every rank."""
        return self.gather(f"{stem}-{uuid.uuid4().hex}")[0]

    def align_with_orbax(self) -> None:
        """Bring Orbax's count of operations level before a save. Some ranks may have saved without the others."""
        orbax_manager.skip_to_operation(max(self.gather(orbax_manager.operation_count())))

    def check_reach(self, label: str, leaf: Any) -> None:
        """Raises if shards of `leaf` are on ranks that take no part in saves. Orbax would commit without them."""
        if isinstance(leaf, jax.Ref):
            leaf = leaf[...]
        if not isinstance(leaf, jax.Array):
            return
        absent = set(ranks_of(leaf.sharding.device_set)) - set(self.ranks)
        if absent:
            raise ValueError(
                f"{label} has shards on {name_ranks(absent)}, outside active_processes={set(self.ranks)}, "
                "which would not be saved. Add those ranks, or move the array."
            )

    def together(self, activity: str) -> contextlib.AbstractContextManager[None]:
        """A context that all ranks enter, in which a failure on one is raised on all."""
        if not self._channel:
            return contextlib.nullcontext()
        return self._channel.together(activity)

    def gather(self, value: Any) -> list[Any]:
        """Collect every rank's JSON value, in order."""
        if not self._channel:
            return [value]
        return list(self._channel.gather(value).values())

    def check_same(self, table: Mapping[str, Any], problem: str, advice: str) -> None:
        """Raise `RankError` on every rank unless all have the same `table`."""
        if not self._channel:
            return
        difference = self._channel.compare({name: str(value) for name, value in table.items()})
        if difference:
            raise RankError(f"{problem}: {difference}. {advice}")

    @contextlib.contextmanager
    def storing_once(self, values: Mapping[str, Any]) -> Iterator[None]:
        """Warns afterwards if ranks differ in `values`, of which only one rank's are stored."""
        difference = None
        if self._channel and not self._has_warned:
            digests = {}
            for name, value in values.items():
                if hasattr(value, "dtype"):
                    digests[name] = hash_array(value)
                else:
                    digests[name] = ascii(value)
            difference = self._channel.compare(digests, show_values=False)
        yield
        if difference:
            self._has_warned = True
            message = (
                f"{difference}, and only rank {self.primary}'s is saved. Put what each rank needs in a global array."
            )
            _report.warn(PerfkitWarning(message))

    def agree_to_stop(self, wants_to: bool) -> bool:
        """Whether this is the step at which all ranks save because of a signal to one of them."""
        if self._vote:
            return self._vote.is_time()
        return wants_to

    def vote_again(self) -> None:
        """Open the vote anew, for a loop that goes on after a signal."""
        if self._vote:
            self._vote.start_again()

    def close(self) -> None:
        """End the vote."""
        if self._vote:
            self._vote.close()


def _ranks_of(options: Any) -> tuple[int, ...]:
    everyone = range(jax.process_count())
    active = options.multiprocessing_options.active_processes
    if active is None or options.read_only:
        return tuple(everyone)
    if jax.process_index() not in active or not set(active) <= set(everyone):
        raise ValueError(
            f"active_processes={active} must hold this rank, {jax.process_index()}, and only ranks below "
            f"{len(everyone)}. On another rank, open the directory with read_only=True."
        )
    return tuple(sorted(active))


def _check_options(options: Any, ranks: tuple[int, ...]) -> None:
    if options.single_host_load_and_broadcast and jax.process_count() > 1:
        raise ValueError(
            "single_host_load_and_broadcast=True makes every listing of the steps wait for all ranks, but one rank "
            "alone may list or restore them. Leave it False."
        )
    if options.read_only:
        return
    primary = options.multiprocessing_options.primary_host
    if primary is None and len(ranks) > 1:
        raise ValueError(
            "primary_host=None is for a directory on each host's own disk, but a Checkpointer's ranks share one, "
            f"and one of them must commit each step. Name it, as in primary_host={ranks[0]}."
        )
    if primary is not None and primary not in ranks:
        raise ValueError(
            f"primary_host={primary!r} takes no part in saves, so no step would be committed. "
            f"Choose among {name_ranks(ranks)}."
        )
