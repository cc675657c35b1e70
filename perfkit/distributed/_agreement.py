"""Ranks exchanging small JSON values before they act, so that none is left waiting for one that gave up.

What this process owes the other ranks: answers while it lives, and word when it ends.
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
from typing import Any

import jax

from perfkit import _report
from perfkit._compat import cluster, python
from perfkit._text import hash_text
from perfkit.errors import RankError

TIMEOUT_VARIABLE = "PERFKIT_RANK_TIMEOUT"
DEFAULT_TIMEOUT_SECONDS = 3600.0
_REMINDER_SECONDS = 60
_MAX_DETAIL_BYTES = 2**20
_MAX_CAMPS = 16
_MAX_SHOWN = 3

Ranks = tuple[int, ...]


def ranks_of(devices: Iterable[Any]) -> Ranks:
    return tuple(sorted({device.process_index for device in devices}))


def name_ranks(ranks: Iterable[int]) -> str:
    listed = sorted(ranks)
    rest = f" and {len(listed) - 8} more" if len(listed) > 8 else ""
    return f"rank{'s' * (len(listed) > 1)} {', '.join(map(str, listed[:8]))}{rest}"


def rank_timeout() -> float:
    text = os.environ.get(TIMEOUT_VARIABLE, "").strip()
    try:
        seconds = float(text) if text else DEFAULT_TIMEOUT_SECONDS
    except ValueError:
        seconds = math.nan
    if not seconds > 0:
        raise ValueError(f"{TIMEOUT_VARIABLE}={text!r} is not a positive number of seconds.")
    return seconds


class Channel:
    """A sequence of rounds, in each of which every one of some ranks posts a value."""

    def __init__(self, topic: str, ranks: Ranks) -> None:
        self.ranks, self.rank, self.store = ranks, jax.process_index(), cluster.store()
        self.lock = threading.RLock()
        self._root = f"perfkit/{topic}/{hash_text(str(ranks))[:12]}"
        self._round = self._depth = 0
        self._activity = topic
        JOB.join()

    def key(self, name: str) -> str:
        """A key that belongs to the next round."""
        return f"{self._root}/{self._round}/{name}"

    def post(self, value: Any = None, *, failure: str | None = None) -> None:
        """Take part in a round without waiting for its outcome."""
        with self.lock:
            self.store.key_value_set(self.key(f"values/{self.rank}"), json.dumps([value, failure, self._activity]))
            self.store.key_value_increment(self.key("count"), 1)
            self._round += 1

    def gather(self, value: Any = None) -> dict[int, Any]:
        """Every rank's value. Raises `RankError` if one has failed, exited or stayed away too long."""
        with self.lock:
            timeout, folder = rank_timeout(), self.key("")
            self.post(value)
            self._wait(folder, timeout)
            posts = self._read(folder)
            if self.rank == self.ranks[0] and self._round > 1:  # Whoever posted now has read the round before.
                self.store.key_value_delete(f"{self._root}/{self._round - 2}/")
        failures = defaultdict(list)
        for rank, (_, failure, activity) in posts.items():
            if failure is not None or activity != self._activity:
                failures[failure or f"was {activity} instead. All ranks must make such calls in one order."].append(
                    rank
                )
        if failures:
            causes = [f"{name_ranks(ranks)} {failure}" for failure, ranks in failures.items()]
            raise RankError(f"Rank {self.rank} gave up {self._activity}: {'; '.join(causes[:_MAX_SHOWN])}")
        return {rank: posts[rank][0] for rank in self.ranks}

    def _read(self, folder: str) -> dict[int, Any]:
        return {
            int(key.rpartition("/")[2]): json.loads(text)
            for key, text in self.store.key_value_dir_get(f"{folder}values/")
        }

    def _wait(self, folder: str, timeout: float) -> None:
        began, pause, reminder = time.monotonic(), 0.0005, _REMINDER_SECONDS
        while int(cluster.peek(self.store, f"{folder}count") or 0) < len(self.ranks):
            time.sleep(pause := min(1.5 * pause, JOB.poll_seconds() / 2))
            waited = time.monotonic() - began
            gone = JOB.gone() if waited > 0.1 else set()
            if not (gone or waited > min(reminder, timeout)) or not (missing := {*self.ranks} - {*self._read(folder)}):
                continue
            waiting = f"Rank {self.rank} was {self._activity}, but"
            if missing & gone:
                raise RankError(f"{waiting} {name_ranks(missing & gone)} exited instead of joining it.")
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
        """If the block fails on one rank, it raises `RankError` on the others. All leave it at once."""
        with self.lock:
            outer, self._activity = self._activity, activity
            self._depth += 1
            try:
                yield
            except RankError:  # Every rank has that one.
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
        """Empty if every rank has the same table. Otherwise it says which entries differ, and where."""
        text = json.dumps(table, sort_keys=True)
        camps = defaultdict(list)
        for rank, digest in self.gather(hash_text(text)).items():
            camps[digest].append(rank)
        if len(camps) == 1:
            return ""
        # If only shared entries count, two camps can agree while a third does not.
        groups = list(camps.values())[: _MAX_CAMPS if only_shared else 2]
        is_heard = any(self.rank == group[0] for group in groups) and len(text) < _MAX_DETAIL_BYTES
        tables = self.gather(table if is_heard else {})
        for first, second in itertools.combinations(groups, 2):
            ours, theirs = tables[first[0]], tables[second[0]]
            names = [name for name in {**ours, **theirs} if ours.get(name) != theirs.get(name)]
            if only_shared and not (names := [name for name in names if name in ours and name in theirs]):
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


_channels: dict[tuple[Any, ...], Channel] = {}


def is_shared(ranks: Ranks) -> bool:
    return len(ranks) > 1 and cluster.store() is not None and jax.process_index() in ranks


def open_channel(topic: str, ranks: Ranks, kind: type[Channel] = Channel) -> Channel | None:
    """The one channel for this topic and these ranks, or None if this process has nobody to agree with."""
    if not is_shared(ranks):
        return None
    key = topic, ranks, cluster.store()
    return _channels.get(key) or _channels.setdefault(key, kind(topic, ranks))


_GONE = "perfkit/gone/"
_GRACE_SECONDS = 2  # For the other ranks to report their own errors while the coordinator is still up.
_LONGEST_SAVE_SECONDS = 600


class Job:
    def __init__(self) -> None:
        self.is_stuck = False  # Some rank waits in a collective that will never complete.
        self.is_saving: Callable[[], bool] = bool
        self._store: Any = None
        self._rank = self._size = 0
        self._duties: list[Callable[[], None]] = []
        self._ending = threading.Event()
        self._thread: threading.Thread | None = None

    def join(self) -> None:
        if self._store is None:
            atexit.register(self._leave)  # It runs before JAX's own handler, which waits for all ranks.
        self._store, self._rank, self._size = cluster.store(), jax.process_index(), jax.process_count()

    def gone(self) -> set[int]:
        return {int(rank) for _, rank in self._store.key_value_dir_get(_GONE)}

    def abort(self) -> None:
        """End the process from the watching thread. Nothing can interrupt a main thread that waits for a device."""
        self.is_stuck, began = True, time.monotonic()
        time.sleep(_GRACE_SECONDS)
        while self.is_saving() and time.monotonic() - began < _LONGEST_SAVE_SECONDS:
            time.sleep(self.poll_seconds())
        python.abandon(1)

    def poll_seconds(self) -> float:
        return max(0.1, self._size / 500)

    def watch(self, duty: Callable[[], None]) -> None:
        """Call `duty` regularly, from a thread that runs even while the main one waits for a device."""
        self._duties.append(duty)
        if self._thread is None or not self._thread.is_alive():
            self._thread = threading.Thread(target=self._serve, name="perfkit-ranks", daemon=True)
            self._thread.start()

    def unwatch(self, duty: Callable[[], None]) -> None:
        if duty in self._duties:
            self._duties.remove(duty)

    def _serve(self) -> None:
        while not self._ending.wait(self.poll_seconds()) and cluster.store() is self._store:
            for duty in list(self._duties):
                try:
                    duty()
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
            self._store.key_value_set(f"{_GONE}{self._rank}", str(self._rank), allow_overwrite=True)
        except jax.errors.JaxRuntimeError as error:
            _report.log.info("Could not tell the other ranks that this one ends: %s", error)


JOB = Job()
