"""Agreement between the processes (ranks) of a job, so that none is left waiting for one that gave up.

Before ranks act together, they exchange small JSON values on a `Channel`. It uses the key-value store of
`jax.distributed`, which works while the devices are busy or stuck. `JOB` runs a thread that answers the other ranks
while the main thread waits for a device, and tells them when this process ends.
"""

import atexit
import contextlib
import itertools
import json
import math
import os
import threading
import time
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any, NamedTuple

import jax

from perfkit import _report
from perfkit._compat import cluster, python
from perfkit._text import hash_text
from perfkit.errors import RankError

TIMEOUT_VARIABLE = "PERFKIT_RANK_TIMEOUT"
DEFAULT_TIMEOUT_SECONDS = 3600.0
_REMINDER_SECONDS = 60
_MAX_DETAIL_BYTES = 2**20
_MAX_GROUPS_COMPARED = 16
_MAX_SHOWN = 3
_MAX_RANKS_NAMED = 8
_EXITED_FOLDER = "perfkit/gone/"
_GRACE_SECONDS = 2  # For the other ranks to report their own errors while the coordinator is still up.
_LONGEST_SAVE_SECONDS = 600
Ranks = tuple[int, ...]
_channels: dict[tuple[Any, ...], "Channel"] = {}


class Post(NamedTuple):
    """What one rank contributes to a round. It is stored as a JSON list."""

    value: Any
    failure: str | None
    activity: str


class Channel:
    """A sequence of rounds, in each of which every one of some ranks posts a value.

    Ranks count the rounds for themselves, so all must make the same calls in the same order.
    """

    def __init__(self, topic: str, ranks: Ranks) -> None:
        self.ranks = ranks
        self.rank = jax.process_index()
        self.store = cluster.store()
        self.lock = threading.RLock()
        self._root = f"perfkit/{topic}/{hash_text(str(ranks))[:12]}"
        self._round = 0
        self._depth = 0  # How many `together` blocks are open.
        self._activity = topic  # What this rank is doing, in words for messages.
        JOB.join()

    def key(self, name: str) -> str:
        """The store's key for `name` in the next round."""
        return f"{self._root}/{self._round}/{name}"

    def post(self, value: Any = None, *, failure: str | None = None) -> None:
        """Take part in a round without waiting for its outcome."""
        with self.lock:
            post = Post(value, failure, self._activity)
            self.store.key_value_set(self.key(f"values/{self.rank}"), json.dumps(post))
            self.store.key_value_increment(self.key("count"), 1)
            self._round += 1

    def gather(self, value: Any = None) -> dict[int, Any]:
        """Post `value` and return every rank's. Raises `RankError` if one has failed, exited or timed out."""
        with self.lock:
            timeout = rank_timeout()
            folder = self.key("")
            self.post(value)
            self._wait(folder, timeout)
            posts = self._read(folder)
            if self.rank == self.ranks[0] and self._round > 1:  # Whoever posted now has read the round before.
                self.store.key_value_delete(f"{self._root}/{self._round - 2}/")
        self._raise_failures(posts)
        return {rank: posts[rank].value for rank in self.ranks}

    def _raise_failures(self, posts: Mapping[int, Post]) -> None:
        failures = defaultdict(list)
        for rank, post in posts.items():
            if post.failure:
                failures[post.failure].append(rank)
            elif post.activity != self._activity:
                failures[f"was {post.activity} instead. All ranks must make such calls in one order."].append(rank)
        if failures:
            causes = [f"{name_ranks(ranks)} {failure}" for failure, ranks in failures.items()]
            raise RankError(f"Rank {self.rank} gave up {self._activity}: {'; '.join(causes[:_MAX_SHOWN])}")

    def _read(self, folder: str) -> dict[int, Post]:
        """The posts that have arrived in a round, by rank."""
        posts = {}
        for key, text in self.store.key_value_dir_get(f"{folder}values/"):
            rank = int(key.rpartition("/")[2])
            posts[rank] = Post(*json.loads(text))
        return posts

    def _wait(self, folder: str, timeout: float) -> None:
        """Poll, with growing pauses, until every rank has posted in a round."""
        began = time.monotonic()
        pause = 0.0005
        reminder = _REMINDER_SECONDS
        while int(cluster.peek(self.store, f"{folder}count") or 0) < len(self.ranks):
            pause = min(1.5 * pause, JOB.poll_seconds() / 2)
            time.sleep(pause)
            waited = time.monotonic() - began
            exited = JOB.exited_ranks() if waited > 0.1 else set()
            if not exited and waited <= min(reminder, timeout):
                continue
            missing = set(self.ranks) - set(self._read(folder))
            if not missing:
                continue
            waiting = f"Rank {self.rank} was {self._activity}, but"
            if missing & exited:
                raise RankError(f"{waiting} {name_ranks(missing & exited)} exited instead of joining it.")
            if waited > timeout:
                JOB.is_stuck = True
                raise RankError(
                    f"{waiting} {name_ranks(missing)} did not join it within {timeout:g} s. Every rank must make this "
                    f"call. If they are only slow, raise {TIMEOUT_VARIABLE}."
                )
            if waited > reminder:
                reminder *= 2
                _report.log.warning("%s has waited %.0f s for %s.", waiting, waited, name_ranks(missing))

    @contextlib.contextmanager
    def together(self, activity: str) -> Iterator[None]:
        """A block that all ranks leave at once. If it fails on one rank, it raises `RankError` on the others."""
        with self.lock:
            outer = self._activity
            self._activity = activity
            self._depth += 1
            try:
                yield
            except RankError:  # Every rank raises this one by itself.
                raise
            except BaseException as error:
                if self._depth == 1:
                    self.post(failure=f"failed with {type(error).__name__}: {str(error).strip()[:500]}")
                raise
            else:
                if self._depth == 1:
                    self.gather()
            finally:
                self._activity = outer
                self._depth -= 1

    def compare(self, table: Mapping[str, str], *, show_values: bool = True, only_shared: bool = False) -> str:
        """Say which entries of `table` differ between ranks. The result is empty if none does.

        Ranks exchange digests first, and the tables themselves only if those differ. With `only_shared`, an entry
        that one side lacks is no difference.
        """
        text = json.dumps(table, sort_keys=True)
        ranks_by_digest = defaultdict(list)
        for rank, digest in self.gather(hash_text(text)).items():
            ranks_by_digest[digest].append(rank)
        if len(ranks_by_digest) == 1:
            return ""

        # If only shared entries count, two groups can agree while a third does not.
        limit = _MAX_GROUPS_COMPARED if only_shared else 2
        groups = list(ranks_by_digest.values())[:limit]
        leads_a_group = any(self.rank == group[0] for group in groups)
        sends_table = leads_a_group and len(text) < _MAX_DETAIL_BYTES
        tables = self.gather(table if sends_table else {})

        for first, second in itertools.combinations(groups, 2):
            ours = tables[first[0]]
            theirs = tables[second[0]]
            names = [name for name in {**ours, **theirs} if ours.get(name) != theirs.get(name)]
            if only_shared:
                names = [name for name in names if name in ours and name in theirs]
                if not names:
                    continue
            if not show_values or not names:
                shown = ", ".join(names[:_MAX_SHOWN]) or "something"
                return f"{shown} on {name_ranks(first)} is not as on {name_ranks(second)}"
            return "; ".join(
                f"{name} is {ours.get(name, 'missing')} on {name_ranks(first)} but {theirs.get(name, 'missing')} on "
                f"{name_ranks(second)}"
                for name in names[:_MAX_SHOWN]
            )
        return ""


def open_channel(topic: str, ranks: Ranks, kind: type[Channel] = Channel) -> Channel | None:
    """The one channel for this topic and these ranks, or None if this process has nobody to agree with."""
    if not is_shared(ranks):
        return None
    key = topic, ranks, cluster.store()
    if key not in _channels:
        _channels.setdefault(key, kind(topic, ranks))  # If two threads race, both get the first one's channel.
    return _channels[key]


def is_shared(ranks: Ranks) -> bool:
    """Whether this process is one of several `ranks` in a running job."""
    return len(ranks) > 1 and cluster.store() is not None and jax.process_index() in ranks


def ranks_of(devices: Iterable[Any]) -> Ranks:
    """The ranks that own these devices, in order."""
    return tuple(sorted({device.process_index for device in devices}))


def name_ranks(ranks: Iterable[int]) -> str:
    """Ranks as text for a message, such as `ranks 0, 2`."""
    listed = sorted(ranks)
    shown = ", ".join(map(str, listed[:_MAX_RANKS_NAMED]))
    if len(listed) > _MAX_RANKS_NAMED:
        return f"ranks {shown} and {len(listed) - _MAX_RANKS_NAMED} more"
    if len(listed) > 1:
        return f"ranks {shown}"
    return f"rank {shown}"


def rank_timeout() -> float:
    """How many seconds a rank waits for the others."""
    text = os.environ.get(TIMEOUT_VARIABLE, "").strip()
    if not text:
        return DEFAULT_TIMEOUT_SECONDS
    try:
        seconds = float(text)
    except ValueError:
        seconds = math.nan
    if not seconds > 0:
        raise ValueError(f"{TIMEOUT_VARIABLE}={text!r} is not a positive number of seconds.")
    return seconds


class Job:
    """This process's part in a job: it answers the other ranks from a thread, and tells them when it exits."""

    def __init__(self) -> None:
        self.is_stuck = False  # Some rank waits in a collective that will never complete.
        self.is_saving: Callable[[], bool] = lambda: False  # The checkpointer replaces it.
        self._store: Any = None
        self._rank = 0
        self._size = 0
        self._callbacks: list[Callable[[], None]] = []
        self._ending = threading.Event()
        self._thread: threading.Thread | None = None

    def join(self) -> None:
        """Attach to the running `jax.distributed` job. It may be called again."""
        if self._store is None:
            atexit.register(self._leave)  # It runs before JAX's own handler, which waits for all ranks.
        self._store = cluster.store()
        self._rank = jax.process_index()
        self._size = jax.process_count()

    def exited_ranks(self) -> set[int]:
        """The ranks that have announced their exit."""
        return {int(rank) for _, rank in self._store.key_value_dir_get(_EXITED_FOLDER)}

    def abort(self) -> None:
        """End the process from the watching thread. Nothing can interrupt a main thread that waits for a device."""
        self.is_stuck = True
        began = time.monotonic()
        time.sleep(_GRACE_SECONDS)
        while self.is_saving() and time.monotonic() - began < _LONGEST_SAVE_SECONDS:
            time.sleep(self.poll_seconds())
        python.abandon(1)

    def poll_seconds(self) -> float:
        """The pause between requests to the store. It grows with the job, to spare the coordinator."""
        return max(0.1, self._size / 500)

    def watch(self, callback: Callable[[], None]) -> None:
        """Call `callback` regularly, from a thread that runs even while the main one waits for a device."""
        self._callbacks.append(callback)
        if self._thread is None or not self._thread.is_alive():
            self._thread = threading.Thread(target=self._serve, name="perfkit-ranks", daemon=True)
            self._thread.start()

    def unwatch(self, callback: Callable[[], None]) -> None:
        """Stop calling `callback`, if it is being called."""
        if callback in self._callbacks:
            self._callbacks.remove(callback)

    def _serve(self) -> None:
        while not self._ending.wait(self.poll_seconds()) and cluster.store() is self._store:
            for callback in list(self._callbacks):
                try:
                    callback()
                except (jax.errors.JaxRuntimeError, RankError) as error:  # JAX reports a job that falls apart.
                    _report.log.info("Could not answer the other ranks: %s", error)

    def _leave(self) -> None:
        self._ending.set()
        if self._thread is not None:
            self._thread.join(5)
        if cluster.store() is not self._store:
            return
        if self.is_stuck:  # JAX would wait minutes for the stuck ranks.
            python.abandon(1)
        try:
            self._store.key_value_set(f"{_EXITED_FOLDER}{self._rank}", str(self._rank), allow_overwrite=True)
        except jax.errors.JaxRuntimeError as error:
            _report.log.info("Could not tell the other ranks that this one ends: %s", error)


JOB = Job()
