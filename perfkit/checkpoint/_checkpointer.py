"""`perfkit.Checkpointer`: when to save, and which step to restore.

The work is done elsewhere. `Run` owns the directory, `Saver` hands a state to Orbax, `_restoring` reads one back,
`Auditor` keeps the results of a stale executable out, and `SignalListener` hears SIGTERM and Ctrl-C.
"""

import contextlib
import os
import threading
import time
from collections.abc import Callable, Iterator
from typing import Any, Self, TypeVar, overload

from jax.sharding import Mesh

from perfkit import _report, _spending
from perfkit._checks import check_choice
from perfkit._compat import cluster
from perfkit._compat.orbax import ocp
from perfkit.cache import STATE_START, Start, check_trust, note_start
from perfkit.checkpoint import _directory, _integrity, _layout, _retention, _signals, _templates
from perfkit.checkpoint._accounts import Accounts, Ledger
from perfkit.checkpoint._auditor import Auditor
from perfkit.checkpoint._integrity import DamageError
from perfkit.checkpoint._layout import ItemNotes, Unaudited
from perfkit.checkpoint._loaders import Handover
from perfkit.checkpoint._restoring import Restored, RestoreRequest, restore_newest_intact, restore_step
from perfkit.checkpoint._retention import KeepBest, Ranking
from perfkit.checkpoint._run import Run
from perfkit.checkpoint._saving import Saver, SaveRequest
from perfkit.checkpoint._signals import SignalListener, finish_all_saves, note_save_finished
from perfkit.distributed import Rules, build_on_mesh
from perfkit.errors import CheckpointError
from perfkit.timing import Phases

T = TypeVar("T")


class Checkpointer:
    """Saves and restores training state with Orbax, together with this process's executables.

    Args:
        directory: Where the steps go. It is made if it is missing.
        max_to_keep: How many of the latest steps to keep. By default, all. The last one without NaNs stays too.
        keep_best: A metric's name and `"min"` or `"max"`. The step that is best by it is kept beside the latest.
        save_interval_steps: `save` writes the steps that are multiples of this, and the very first one.
        trust: Also load executables that were signed with another key. They are native code.
        handle_signals: On SIGTERM or Ctrl-C, force the next save and then set `preempted`. A signal
            to one process does so on all, at the same step. In a `jax.distributed` job, SIGTERM does so anyway.
        options: Orbax's `CheckpointManagerOptions`, for everything else.

    Raises:
        TypeError: An argument has the wrong type.
        ValueError: An argument is out of range or contradicts `options`, or `handle_signals` is set outside the
            main thread.
        CheckpointError: The directory cannot be used for checkpoints.
        RankError: The processes of a job pass different options.

    Example:
        >>> import jax.numpy as jnp
        >>> import perfkit
        >>> def make_state():
        ...     return {"weights": jnp.zeros(2)}
        >>> with perfkit.Checkpointer("run", max_to_keep=2) as checkpointer:
        ...     state, start = checkpointer.restore_or_init(make_state)
        ...     checkpointer.save(start + 1, {"weights": state["weights"] + 1})
        True

        The next start of the same program goes on from there:

        >>> with perfkit.Checkpointer("run", max_to_keep=2) as checkpointer:
        ...     state, start = checkpointer.restore_or_init(make_state)
        >>> start, state["weights"].tolist()
        (1, [1.0, 1.0])
    """

    def __init__(
        self,
        directory: str | os.PathLike[str],
        *,
        max_to_keep: int | None = None,
        keep_best: KeepBest | None = None,
        save_interval_steps: int = 1,
        trust: bool = False,
        handle_signals: bool = False,
        options: ocp.CheckpointManagerOptions | None = None,
    ) -> None:
        check_trust(trust)
        if type(handle_signals) is not bool:
            raise TypeError(f"handle_signals must be True or False, not {handle_signals!r}.")
        if handle_signals and threading.current_thread() is not threading.main_thread():
            raise ValueError("handle_signals=True works only in the main thread, where Python delivers signals.")
        self._options = _directory.merge_options(options, max_to_keep, save_interval_steps)
        self._run = Run(_directory.resolve(directory), self._options, _retention.check_keep_best(keep_best))
        self._peers = self._run.peers
        self._auditor = Auditor(self._run.directory, self._options, self._peers, self._run.manager.latest_step())
        self._signals = None
        with self._peers.together("opening a Checkpointer"):
            self._peers.check_same({"handle_signals": handle_signals}, "The ranks differ", "Pass the same on all.")
        if handle_signals or (cluster.takes_sigterm() and not self._options.read_only):
            self._signals = SignalListener(handles_signals=handle_signals)
            self._peers.open_vote(self._signals.is_signalled)
        self._trust = trust
        may_write = self._peers.is_primary and not self._options.read_only
        self._accounts = Accounts(self._run.directory, self._run.latest_ledger, may_write=may_write)
        self._saver = Saver(self._run, self._accounts)
        self._position: int | None = None  # The step that was last restored or saved. A fresh state's is -1.
        self._handover = Handover()
        self._is_closed = False
        self._preempted = False
        # Orbax takes 30 microseconds to say that a step is not due. With its default policy, we know.
        self._is_periodic = options is None

    @property
    def preempted(self) -> bool:
        """Whether a signal came and the save after it has started, so the loop should end. See `handle_signals`."""
        return self._preempted

    def restore_or_init(
        self,
        init: Callable[[], T],
        *,
        like: Any = None,
        mesh: Mesh | None = None,
        rules: Rules = None,
        partial: bool = False,
    ) -> tuple[T, int]:
        """Restore the latest step, or make a fresh state if there is none. Every process calls it.

        A damaged step is passed over with a warning. What training changed comes back, new variables included,
        and a number that only an edit of `init` changed follows the edit.

        Args:
            init: Makes a fresh state. On a restore it is evaluated abstractly, so it computes no weights.
            like: Stands in for `init` on a restore, if `init` is costly anyway: a function, or a state.
            mesh: Make or read each array straight into its shards on this mesh, whatever mesh it was saved from.
            rules: How to split the arrays, as in `perfkit.shard`.
            partial: Take what matches, and the rest from `init`. The log lists both. An optimizer's arrays are
                matched by their type and their parameter, so a longer Optax chain keeps its moments.

        Returns:
            The latest state and its step, or `init()` and 0.

        Raises:
            CheckpointMismatchError: `init` no longer gives what it gave when the run began. With `partial`: nothing
                matches, or an optimizer's state could be either of two.
            CheckpointError: No step is intact, or one could not be read for a cause that may pass. Or the state has a
                loader that another open checkpointer's `restore_or_init` gave.
        """
        self._check_open()
        if not _templates.is_function(init):
            raise TypeError(f"init must be a function that makes the state, not a {type(init).__name__}.")
        mesh = _templates.mesh_for(mesh, rules)
        check_choice("partial", partial, (True, False))
        like = init if like is None else like
        request = RestoreRequest(like, init, mesh, rules, self._trust, partial, handover=None)
        phases = Phases()
        with self._peers.together("restoring"), _spending.Spending("restoring"):
            self.wait()
            with phases("restore"):
                restored = restore_newest_intact(self._run, request)
                if restored is not None:
                    self._handover.check_may_resume(restored.moves)
                    restored.move_loaders()
            if restored is None:
                phases = Phases()
                with phases("initialise"):
                    state = init() if mesh is None else build_on_mesh(init, mesh, rules)
        if restored is None:
            note_start(STATE_START, "the state", Start(time.time(), "init", "", phases.seconds))
            leaves = self._saver.start_afresh(state)
            self._handover.note_resumed(leaves)
            self._position = -1
            self._auditor.start_from(None)
            self._accounts.go_on_from(0)
            self._accounts.note_resumed()
            return state, 0
        note_start(STATE_START, "the state", Start(time.time(), "checkpoint", "", phases.seconds))
        self._saver.start_from(restored.origin, is_init=True)
        state = self._go_on_from(restored)
        self._handover.note_resumed(restored.leaves)
        self._accounts.note_resumed()
        return state, restored.step

    @overload
    def restore(
        self,
        like: Callable[[], T],
        step: int | None = None,
        *,
        mesh: Mesh | None = None,
        rules: Rules = None,
        partial: bool = False,
    ) -> T: ...
    @overload
    def restore(
        self, like: T, step: int | None = None, *, mesh: Mesh | None = None, rules: Rules = None, partial: bool = False
    ) -> T: ...
    def restore(
        self,
        like: Any,
        step: int | None = None,
        *,
        mesh: Mesh | None = None,
        rules: Rules = None,
        partial: bool = False,
    ) -> Any:
        """Read `step`, by default the latest, into a new state. Its executables load meanwhile.

        Args:
            like: A function that makes the state, or a state, real or abstract. It gives the structure, the
                shardings and the static attributes, and is left as it is, but for its data loaders and generators. The
                new state takes those very objects, and moves them. One that a loop may be reading is taken only after
                `rewind(step)`. Otherwise the new state has a copy of a generator, and for a loader a stand-in that
                raises an error if it is read.
            step: Which step to read.
            mesh: Read each array straight into its shards on this mesh, whatever mesh it was saved from.
            rules: How to split the arrays, as in `perfkit.shard`.
            partial: Take what matches, and the rest from `like`, as in `restore_or_init`.

        Returns:
            A new state with the structure of `like` and the values of the step.

        Raises:
            FileNotFoundError: There is no such step.
            CheckpointMismatchError: `like` has other paths, shapes or dtypes than the step.
            CheckpointError: The step is damaged, or could not be read.
        """
        step = self._find(step)
        check_choice("partial", partial, (True, False))
        mesh = _templates.mesh_for(mesh, rules)
        request = RestoreRequest(like, None, mesh, rules, self._trust, partial, self._handover)
        try:
            with _spending.Spending("restoring"):
                restored = restore_step(self._run, step, request)
        except DamageError:
            self._run.damaged.add(step)
            raise
        restored.move_loaders()
        if self._saver.origin is None:
            self._saver.start_from(restored.origin)
        return self._go_on_from(restored)

    def save(self, step: int, state: Any, *, extra: Any = None, metrics: Any = None, force: bool = False) -> bool:
        """Start saving `state` if `step` is due. The state may be used at once.

        Args:
            step: The number of steps trained so far.
            state: NNX objects, Equinox modules and pytrees, as they are. Of a data loader or a NumPy `Generator` in
                it, each process's position is saved.
            extra: JSON to keep with the step, such as the run's settings.
            metrics: JSON by which `keep_best` or `options.best_fn` ranks the step.
            force: Save although the step is not due.

        Returns:
            Whether a save was started.

        Raises:
            TypeError: Some part of `state` or `extra` would not come back.
            CheckpointError: The step is behind the latest, another job writes here, or the last save failed.
            StaleExecutableError: The audit, which comes before a due save, found that the state may be wrong.
        """
        self._check_open()
        if type(step) is not int or step < 0:
            step = _directory.whole_number("step", step, 0)
        if force:
            self._check_writable(f"Step {step} cannot be saved")
        self._accounts.reach(step)
        self._handover.note_training()
        stopping = self._listener_to_stop_for()
        if stopping is None and not force and not self._is_due(step):
            return False
        request = SaveRequest(step, state, extra, metrics)
        with self._saving():
            if stopping is not None:
                return self._save_and_stop(request, stopping)
            self._finish_save()
            is_saved = self._save(request, is_stopping=False)
        self._run.issue_warnings()  # Only now: a warning that is turned into an error must not cost the weights.
        return is_saved

    def rewind(self, step: int) -> None:
        """Make `step` the latest, so that the run goes on from it. Every process calls it.

        The later steps are not deleted. They move to `set-aside/rewound-STEP`, which opens as a run of its own.
        If the state has a data loader, call this before `restore`, which then moves the loader back too.

        Args:
            step: A step that is kept, or 0 to start the run anew.

        Raises:
            FileNotFoundError: There is no such step.
            CheckpointError: Another job writes here.
        """
        self._check_open()
        self._check_writable("The run cannot be rewound")
        step = _directory.whole_number("step", step, 0)
        with self._peers.together("rewinding"):
            self.wait()
            self._peers.check_same({"the step": step}, "The ranks rewind to different steps", "Nothing was moved.")
        self._run.claim()
        with self._peers.together("rewinding"):
            if step:
                self._find(step)
            later = [other for other in self.all_steps() if other > step]
        if later:
            self._accounts.inherit()
            place = self._run.set_aside(later, f"rewound-{step}")
            _report.log.warning("The steps after %d are set aside in %s.", step, place)
        self._position = step
        self._handover.note_rewind(step)
        self._auditor.rewind(step)
        self._accounts.note_rewind(step)

    def extra(self, step: int | None = None) -> Any:
        """Read what was saved as `extra`.

        Args:
            step: By default, the latest that no restore has found damaged.

        Returns:
            The value as it was saved, or None if there was none.

        Raises:
            FileNotFoundError: There is no such step.
            CheckpointError: The step cannot be read.
        """
        notes = self._notes(self._find(step, skips_damaged=True))
        if notes is None:
            return None
        return notes.extra

    def metrics(self, step: int | None = None) -> Any:
        """Read what was saved as `metrics`.

        Args:
            step: By default, the latest that no restore has found damaged.

        Returns:
            The value as it was saved, or None if there was none.

        Raises:
            FileNotFoundError: There is no such step.
            CheckpointError: The step cannot be read.
        """
        step = self._find(step, skips_damaged=True)
        notes = self._notes(step)
        if notes is None:  # A step of plain Orbax.
            return self._run.facts([step])[step].metrics
        return notes.metrics

    def ledger(self) -> Ledger:
        """Add up where the run's time has gone.

        Returns:
            The `Ledger` of this start so far, and of the earlier ones.
        """
        return self._accounts.ledger()

    def best_step(self) -> int | None:
        """Find the best of the kept steps.

        They are ranked by `keep_best` or `options.best_fn`, or else by the `keep_best` that they were saved with.

        Returns:
            The best step, or None if none has the metric. Of equals it is the earliest.

        Raises:
            ValueError: Nothing ranks the steps.
        """
        facts = self._run.facts([step for step in self.all_steps() if step not in self._run.damaged])
        ranking = self._run.retention.ranking
        recorded = [each.keep_best for each in facts.values() if each.keep_best]
        if ranking is None and recorded:
            ranking = Ranking.by_name(recorded[-1])
        if ranking is None:
            raise ValueError(f"Nothing ranks the steps in {self._run.directory}. Pass keep_best to the Checkpointer.")
        return ranking.best(facts)

    def latest_step(self) -> int | None:
        """Find the latest step.

        Returns:
            The last step that is saved or being saved, or None if there is none.
        """
        return max(self.all_steps(), default=None)

    def all_steps(self) -> list[int]:
        """List the steps.

        Returns:
            The steps that are kept, in order.
        """
        return self._run.steps()

    def wait(self) -> None:
        """Block until the save in flight is complete.

        Raises:
            CheckpointError: That save failed.
        """
        with _spending.Spending("saving"):
            self._finish_save()
        self._run.issue_warnings()

    def close(self) -> None:
        """Wait, then release the lock, Orbax's threads and the signal handlers.

        A signal that no save acted on is delivered again when the last checkpointer that handles signals closes.
        In a `jax.distributed` job, such a SIGTERM is kept for the next checkpointer instead.

        Raises:
            CheckpointError: The last save failed.
        """
        if self._is_closed:
            return
        with _spending.Spending("saving"):
            self._run.manager.join()  # If Ctrl-C interrupts this, the save goes on, and keeps its lock.
        self._is_closed = True
        with contextlib.ExitStack() as closing:  # In reverse order.
            if self._signals is not None:
                closing.callback(self._signals.close, finish_all_saves)
            closing.callback(self._saver.close)
            closing.callback(self._handover.close)
            closing.callback(self._peers.close)
            closing.callback(self._auditor.close)
            closing.callback(self._run.close)
            closing.callback(lambda: self._accounts.close(self._run.manager.latest_step()))
            self.wait()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    @contextlib.contextmanager
    def _saving(self) -> Iterator[None]:
        try:
            with _spending.Spending("saving"):
                yield
        except (TypeError, ValueError, CheckpointError):
            self._accounts.take_back()
            raise

    def _check_open(self) -> None:
        if self._is_closed:
            raise CheckpointError(f"The checkpointer for {self._run.directory} is closed.")

    def _check_writable(self, what: str) -> None:
        if self._options.read_only:
            raise CheckpointError(f"{what}: {self._run.directory} was opened read-only.")

    def _is_saving(self) -> bool:
        return self._run.manager.is_saving_in_progress()

    def _finish_save(self) -> None:
        try:
            self._run.wait()
        except CheckpointError:
            note_save_finished(self)
            raise
        note_save_finished(self)

    def _listener_to_stop_for(self) -> SignalListener | None:
        """The listener, if the ranks agree that a signal forces this save."""
        if self._signals is not None and self._peers.agree_to_stop(self._signals.is_signalled()):
            return self._signals
        return None

    def _is_due(self, step: int) -> bool:
        manager = self._run.manager
        if self._is_periodic and step % self._options.save_interval_steps and manager.latest_step() is not None:
            return False
        return not self._options.read_only and manager.is_due(step)

    def _save_and_stop(self, request: SaveRequest, signals: SignalListener) -> bool:
        """Save because of a signal. This is the last chance, so an earlier failure is raised only afterwards."""
        failure = None
        try:
            self._finish_save()
        except CheckpointError as error:
            failure = error
        is_saved = False
        if not self._options.read_only:
            is_saved = self._save(request, is_stopping=True)
        self._preempted = True
        signals.note_acted()
        if not signals.is_stopping:  # This loop may well go on, and then the next signal forces another save.
            self._peers.vote_again()
        if failure is not None:
            raise failure
        self._run.issue_warnings()
        return is_saved

    def _save(self, request: SaveRequest, *, is_stopping: bool) -> bool:
        step = request.step
        self._run.claim()
        latest = self._run.manager.latest_step()
        # After a restore of an earlier step, this state may be another one, which must not be dropped in silence.
        if step == latest and (self._position in (None, latest) or self._saver.is_latest(request.state)):
            return False
        if latest is not None and step <= latest:
            rescue = ""
            if is_stopping:
                place = self._write_aside(request, "behind")
                rescue = f" The state is in {place}."
            raise CheckpointError(
                f"Step {step} cannot be saved: {self._run.directory} already has step {latest}, and steps are never "
                f"overwritten. To go on from an earlier step, call rewind with it first.{rescue}"
            )
        review = self._auditor.review(has_time=not is_stopping)
        if review.findings:
            raise self._auditor.refusal(self._write_aside(request, "stale"))
        self._write(request, review.unaudited)
        self._position = step
        self._auditor.note_saved(step, review)
        return True

    def _write(self, request: SaveRequest, unaudited: Unaudited | None) -> None:
        with self._saver.prepared(request, unaudited) as start:
            may_return_early = _signals.finish_at_exit(self)
            start()
            if not may_return_early:
                self._finish_save()

    def _write_aside(self, request: SaveRequest, cause: str) -> str:
        """Write the state as the only step of a run of its own, and return that run's directory."""
        directory = self._run.place_aside(f"{cause}-{request.step}")
        options = ocp.CheckpointManagerOptions(multiprocessing_options=self._options.multiprocessing_options)
        with Checkpointer(directory, options=options) as aside:
            aside._saver.start_from(self._saver.origin)
            aside._run.claim()
            aside._write(request, self._auditor.unaudited_note())
        return str(directory)

    def _go_on_from(self, restored: Restored) -> Any:
        """Note that training continues from a restored step, and return its state."""
        self._position = restored.step
        self._handover.note_restored(restored.step, restored.leaves)
        is_latest = restored.step == self._run.manager.latest_step()
        if is_latest:
            self._saver.note_latest(restored.leaves)
        self._run.damaged.discard(restored.step)
        contents = restored.contents
        self._auditor.start_from(restored.step, contents.unaudited)
        self._accounts.note_restored(restored.step, contents.ledger, contents.profiles, is_latest=is_latest)
        restored.warn()
        return restored.state

    def _notes(self, step: int) -> ItemNotes | None:
        with self._run.reading(step):
            return _layout.read_notes(_integrity.state_item(self._run.manager.path_of(step)))

    def _find(self, step: int | None, *, skips_damaged: bool = False) -> int:
        """Check that `step` exists, or choose the latest."""
        self.wait()
        steps = self.all_steps()
        if step is None:
            if not steps:
                raise FileNotFoundError(f"There is no checkpoint in {self._run.directory}.")
            intact = [kept for kept in steps if kept not in self._run.damaged]
            if skips_damaged and intact:  # A position in the data must go with the weights that were restored.
                return intact[-1]
            return steps[-1]
        step = _directory.whole_number("step", step, 0)
        if step not in steps:
            raise FileNotFoundError(
                f"There is no step {step} in {self._run.directory}. Its latest steps are {steps[-10:]}."
            )
        return step
