"""The executables that this process has made, used or restored."""

import threading
import weakref
from collections import Counter
from typing import Protocol

from perfkit._compat import tracing
from perfkit.cache._artifact import Artifact

MAX_ARTIFACTS = 64
MAX_BYTES = 2 * 2**30


class MemoryStore:
    """Keeps the most recent artifacts up to a cap, and any other for as long as a function holds it."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._recent: dict[str, Artifact] = {}
        self._held: weakref.WeakValueDictionary[str, Artifact] = weakref.WeakValueDictionary()
        self._all: tuple[weakref.ref[Artifact], ...] = ()  # Replaced whole, so that readers need no lock.
        self._replaced: weakref.WeakSet[Artifact] = weakref.WeakSet()
        self.notes: dict[str, None] = {}  # Why restored executables are missing.

    def artifacts(self) -> list[Artifact]:
        """Used ones before those that were only restored, and otherwise the most recent first."""
        alive = [artifact for reference in self._all if (artifact := reference()) is not None]
        return sorted(alive, key=lambda artifact: artifact.source != "memory")

    def worth_carrying(self) -> list[Artifact]:
        """`artifacts`, without the restored ones that seem to be from before an edit.

        Partials and closures of one function share a request, so one that is yet to be called may still want them.
        """
        awaited = {user.name_if_uncalled() for user in list(users)}
        return [
            artifact
            for artifact in self.artifacts()
            if artifact.source == "memory"
            or artifact not in self._replaced
            or artifact.manifest.request.function in awaited
        ]

    def add(self, artifact: Artifact) -> Artifact:
        """Returns the artifact that the store keeps, which for a restored one may be an earlier equal."""
        name = artifact.manifest.name
        with self._lock:
            if artifact.source != "memory":
                artifact = self._held.get(name, artifact)
            elif name not in self._held:
                # A restored one that is used says nothing against the others of its request, but a new one does.
                key = artifact.manifest.request.key
                self._replaced.update(other for other in self._held.values() if other.manifest.request.key == key)
            self._recent.pop(name, None)
            self._held.pop(name, None)
            self._recent[name] = self._held[name] = artifact
            while len(self._recent) > 1 and (len(self._recent) > MAX_ARTIFACTS or self._bytes() > MAX_BYTES):
                del self._recent[next(iter(self._recent))]
            self._publish()
        return artifact

    def remove(self, artifact: Artifact) -> None:
        with self._lock:
            self._remove(artifact)
            self._publish()

    def clear(self) -> None:
        with self._lock:
            self._recent.clear()
            self._held.clear()
            self.notes.clear()
            self._publish()

    def _remove(self, artifact: Artifact) -> None:
        if self._held.get(artifact.manifest.name) is artifact:
            del self._held[artifact.manifest.name]
            self._recent.pop(artifact.manifest.name, None)

    def _bytes(self) -> int:
        return sum({each.manifest.binary.sha256: each.manifest.binary.size for each in self._recent.values()}.values())

    def _publish(self) -> None:
        self._all = tuple(map(weakref.ref, reversed(list(self._held.values()))))


class User(Protocol):
    """A compiled function, which holds executables of its own."""

    def name_if_uncalled(self) -> str | None: ...
    def forget(self) -> None: ...
    def forget_fast_path(self) -> None: ...
    def fast_path_counts(self) -> tuple[int, int, int]:
        """The calling thread's entries, hits and misses."""


def forget_all() -> None:
    """Make every function look for its executables again, and so check its captured values again."""
    for user in list(users):
        user.forget()


PROCESS = MemoryStore()
users: weakref.WeakSet[User] = weakref.WeakSet()
tracing.on_clear_caches(forget_all)
LEVELS = ("memory", "checkpoint", "disk")
outcomes: Counter[str] = Counter()  # Searches so far, by the level that served them, or "compiled".
