"""A run's ledger: what its time has gone to, over all its starts.

Each step stores the ledger so far. Between saves, a small file in the run says how far training has got. A start that
resumes behind that point books the steps up to it as lost, while it runs them again.
"""

import dataclasses
import json
import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from etils import epath

from perfkit import _spending
from perfkit._report import log_once
from perfkit._text import summary

PROGRESS_FILE = ".perfkit-progress"
WRITING_SECONDS = 10.0  # The least time between two writes of that file.
_WRITING_SHARE = 0.001  # The most of a run's time that they take, on slow storage.
_MAX_FILE_BYTES = 2**12
_ROW_FIELDS = ("flops", "seconds", "backward_seconds", "activation_bytes")


@dataclass(frozen=True)
class Ledger:
    """Where a run's time has gone, in seconds, over all its starts. The six parts do not overlap.

    Attributes:
        training: All the time between opening a `Checkpointer` and closing it that is in no other part.
        compiling: Finding, tracing, tuning, compiling, auditing and profiling executables.
        saving: In `save` and `wait`, but not in the background.
        restoring: Making or restoring the state.
        data_wait: Waiting for a batch in `Monitor.track` or `prefetch`.
        lost: Running steps again that an earlier start had run, and not saved or rewound.
        lost_steps: How many such steps there were.
        furthest_step: The highest step that any start has reached.

    Example:
        >>> import jax.numpy as jnp, perfkit
        >>> for _ in range(2):  # The first start ends at step 7, and has saved step 5.
        ...     with perfkit.Checkpointer("run", save_interval_steps=5) as checkpointer:
        ...         state, start = checkpointer.restore_or_init(lambda: jnp.zeros(2))
        ...         saved = [checkpointer.save(index + 1, state) for index in range(start, 7)]
        >>> checkpointer.ledger().lost_steps
        2
    """

    training: float = 0.0
    compiling: float = 0.0
    saving: float = 0.0
    restoring: float = 0.0
    data_wait: float = 0.0
    lost: float = 0.0
    lost_steps: int = 0
    furthest_step: int = 0


def parse_ledger(stored: Any) -> Ledger | None:
    """The ledger in stored JSON. It decides nothing, so one that makes no sense is none."""
    if not isinstance(stored, dict):
        return None
    values = {field.name: stored.get(field.name, 0) for field in dataclasses.fields(Ledger)}
    if not all(map(_is_figure, values.values())):
        return None
    return Ledger(**values)


def parse_profiles(stored: Any) -> dict[str, Any]:
    """The latest profiles in stored JSON, by function, without any that makes no sense."""
    if not isinstance(stored, dict):
        return {}
    latest = list(stored.items())[-_spending.MAX_PROFILES :]
    return {function: profile for function, profile in latest if _is_profile(profile)}


def _is_profile(stored: Any) -> bool:
    match stored:
        case {"device": str(), "seconds": seconds, "modules": dict(rows), "advice": list()}:
            figures = [
                row.get(name) if isinstance(row, dict) else None for row in rows.values() for name in _ROW_FIELDS
            ]
            return all(map(_is_figure, [seconds, *figures])) and seconds > 0
    return False


def _is_figure(value: Any) -> bool:
    return type(value) in (int, float) and 0 <= value < 2**80


def _total_seconds(ledger: Ledger) -> float:
    return ledger.training + ledger.compiling + ledger.saving + ledger.restoring + ledger.data_wait + ledger.lost


class Accounts:
    """Keeps the ledger of one checkpointer, and the profiles that its steps carry."""

    def __init__(self, directory: epath.Path, latest_ledger: Callable[[], Ledger | None], *, may_write: bool) -> None:
        """`latest_ledger` reads that of the run's latest step, or gives None if the run has no step."""
        self._file = directory / PROGRESS_FILE
        self._latest_ledger = latest_ledger
        self._may_write = may_write
        self._earlier: Ledger | None = None  # Of the starts before this one, once it has been read.
        self._clock = _spending.own_clock()
        self._opened = time.perf_counter()
        self._spent_before = self._clock.totals()
        self._final: Ledger | None = None
        self._is_idle = False
        self._is_refused = False
        self._has_trained = False
        self._has_resumed = False
        self._has_rewound = False
        self._has_stored = False
        self._start = 0  # The step that training goes on from.
        self._profiles: dict[str, Any] = {}  # From the step that was restored.
        self._furthest = 0
        self._furthest_before = 0  # Before the latest call of `reach`.
        self._lost = 0.0
        self._lost_steps = 0
        self._repeating: tuple[int, float] | None = None  # The last step and its training time, while steps are rerun.
        self._stored_at = self._opened  # When a step last took the ledger.
        self._write_due = self._opened + WRITING_SECONDS

    def inherit(self, latest: Ledger | None = None) -> Ledger:
        """The ledger of the earlier starts, which is read once. Pass the `latest` step's if it is at hand."""
        if self._earlier is None:
            stored = latest or self._latest_ledger()
            self._earlier = Ledger()
            if stored is not None:  # Without steps, a progress file is that of a run that was deleted.
                self._earlier = max(stored, self._read_progress() or stored, key=_total_seconds)
            self._furthest = self._earlier.furthest_step
        return self._earlier

    def note_restored(self, step: int, ledger: Any, profiles: Any, *, is_latest: bool) -> None:
        """Take over a step's stored `ledger` and `profiles`, unless the run is under way or at a later step."""
        if self._has_trained or self._has_resumed or step < self._start:
            return
        self.inherit(parse_ledger(ledger) if is_latest else None)
        self.go_on_from(step)
        self._profiles = parse_profiles(profiles)

    def note_resumed(self) -> None:
        """Note that `restore_or_init` has given the state that is trained."""
        self._has_resumed = True

    def note_rewind(self, step: int) -> None:
        """Note that the steps after `step` will be run again, perhaps by another start."""
        self._has_rewound = True
        self.go_on_from(step)

    def go_on_from(self, step: int) -> None:
        """Note that training continues from `step`."""
        self.inherit()
        self._start = step
        self._repeating = (step, self._own_seconds()["training"]) if step < self._furthest else None

    def reach(self, step: int) -> None:
        """Note that training has got to `step`. This runs at every step."""
        if not self._has_trained:
            self.inherit()
            self._has_trained = True
        if self._repeating is not None:
            self._book_as_lost(step, *self._repeating)
        self._furthest_before = self._furthest
        if step > self._furthest:
            self._furthest = step
        if time.perf_counter() >= self._write_due:
            self._write_progress()

    def take_back(self) -> None:
        """Forget the latest step that was reached, as its save was refused.

        Its number may be the fault. Until a save begins, the run may be another job's, whose progress file stays.
        """
        self._is_refused = not self._has_stored
        self._furthest = self._furthest_before

    def ledger(self) -> Ledger:
        """The ledger up to now."""
        if self._final is not None:
            return self._final
        earlier = self.inherit()
        if self._is_idle:
            return earlier
        own = self._own_seconds()
        own["training"] = max(own["training"] - self._lost, 0.0)
        own |= {"lost": self._lost, "lost_steps": self._lost_steps}
        totals: dict[str, Any] = {name: getattr(earlier, name) + value for name, value in own.items()}
        return Ledger(**totals, furthest_step=self._furthest)

    def ledger_to_store(self) -> Ledger:
        """The same, for a step that is being saved."""
        self._stored_at = time.perf_counter()
        self._has_stored = True
        self._is_refused = False
        return self.ledger()

    def profiles_to_store(self) -> dict[str, Any]:
        """The profiles of this process, and for other functions those of the step that was restored."""
        return self._profiles | _spending.profiles

    def close(self, latest_step: int | None) -> None:
        """Stop the clock. The progress file stays only if it knows more than the run's `latest_step` does."""
        if self._earlier is None:  # Nothing was restored or trained.
            self._is_idle = True
            return
        self._final = self.ledger()
        if self._has_trained or self._has_rewound:
            is_later = time.perf_counter() > self._stored_at + WRITING_SECONDS
            self._write_progress(is_needed=is_later or self._furthest > (latest_step or 0))

    def _own_seconds(self) -> dict[str, float]:
        spent = {name: seconds - self._spent_before[name] for name, seconds in self._clock.totals().items()}
        return {**spent, "training": time.perf_counter() - self._opened - sum(spent.values())}

    def _book_as_lost(self, step: int, last_step: int, last_seconds: float) -> None:
        if step <= last_step:
            return
        seconds = self._own_seconds()["training"]
        repeated = min(step, self._furthest) - last_step
        self._lost += max(seconds - last_seconds, 0.0) * repeated / (step - last_step)
        self._lost_steps += repeated
        self._repeating = (step, seconds) if step < self._furthest else None

    def _read_progress(self) -> Ledger | None:
        try:
            if not self._file.exists() or self._file.stat().length > _MAX_FILE_BYTES:
                return None
            return parse_ledger(json.loads(self._file.read_bytes()))
        except (OSError, ValueError, RecursionError) as error:
            log_once(f"{self._file} cannot be read, so the ledger misses what the last start lost ({summary(error)}).")
            return None

    def _write_progress(self, *, is_needed: bool = True) -> None:
        if self._is_refused or not self._may_write:
            self._write_due = time.perf_counter() + WRITING_SECONDS
            return
        began = time.perf_counter()
        try:
            if is_needed:
                draft = self._file.with_name(f"{PROGRESS_FILE}.new")
                draft.write_text(json.dumps(vars(self.ledger())))
                draft.replace(self._file)
            else:
                self._file.unlink(missing_ok=True)
        except OSError as error:
            log_once(f"{self._file} cannot be written, so the ledger may miss lost steps ({summary(error)}).")
        ended = time.perf_counter()
        self._write_due = ended + max(WRITING_SECONDS, (ended - began) / _WRITING_SHARE)
