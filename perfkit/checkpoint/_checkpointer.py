"""`perfkit.Checkpointer`."""

import contextlib
import json
import os
import threading
import time
from collections.abc import Callable, Iterator
from typing import Any, Self, TypeVar, overload

import jax
from jax.sharding import Mesh

from perfkit import _report
from perfkit._compat import orbax, python
from perfkit._compat.orbax import ocp
from perfkit._text import first_line
from perfkit.cache import _bundle, _memory, _settings, _signing, _starts
from perfkit.checkpoint import _directory, _item, _layout, _lifetime, _matching, _templates, _weights
from perfkit.checkpoint._auditor import Auditor
from perfkit.checkpoint._peers import Peers
from perfkit.distributed import _building, _meshes
from perfkit.distributed._rules import Rules
from perfkit.errors import CheckpointError, PerfkitError
from perfkit.timing import Phases

T = TypeVar("T")


class Checkpointer:
    """Saves and restores training state with Orbax, together with this process's executables.

    Args:
        directory: Where the steps go. It is made if it is missing.
        max_to_keep: How many of the latest steps to keep. By default, all.
        save_interval_steps: `save` writes the steps that are multiples of this, and the very first one.
        trust: Also load executables that were signed with another key. They are native code.
        handle_signals: On SIGTERM or Ctrl-C, force the next save and then set `preempted`. A signal
            to one process does so on all, at the same step.
        options: Orbax's `CheckpointManagerOptions`, for everything else.
    """

    def __init__(
        self,
        directory: str | os.PathLike[str],
        *,
        max_to_keep: int | None = None,
        save_interval_steps: int = 1,
        trust: bool = False,
        handle_signals: bool = False,
        options: ocp.CheckpointManagerOptions | None = None,
    ) -> None:
        _signing.check_trust(trust)
        if type(handle_signals) is not bool:
            raise TypeError(f"handle_signals must be True or False, not {handle_signals!r}.")
        if handle_signals and threading.current_thread() is not threading.main_thread():
            raise ValueError("handle_signals=True works only in the main thread, where Python delivers signals.")
        self._options = _directory.merge_options(options, max_to_keep, save_interval_steps)
        self._directory = _directory.resolve(directory)
        with _meshes.suspended():
            self._manager = _directory.open_manager(self._directory, self._options)
        self._peers = Peers(self._options, handles_signals=handle_signals)
        self._signals = _lifetime.StopSignals() if handle_signals else None
        self._auditor = Auditor(self._directory, self._options, self._peers, self._manager.latest_step())
        self._trust = trust
        self._opened_at = time.time()
        self._has_saved = self._is_closed = self._preempted = False
        # Orbax takes 30 microseconds to say that a step is not due. With its default policy, we know.
        self._is_periodic = options is None and not jax.distributed.is_initialized()

    @property
    def preempted(self) -> bool:
        """With `handle_signals=True`: a signal came, the save after it has started, and the loop should end."""
        return self._preempted

    def restore_or_init(
        self, init: Callable[[], T], *, like: Any = None, mesh: Mesh | None = None, rules: Rules = None
    ) -> tuple[T, int]:
        """The latest state and its step, or `init()` and 0 if there is no checkpoint. Every process calls it.

        Args:
            init: Makes a fresh state. On a restore it is evaluated abstractly, so it computes no weights.
            like: Stands in for `init` on a restore, if `init` is costly anyway: a function, or a state.
            mesh: Make or read each array straight into its shards on this mesh, whatever mesh it was saved from.
            rules: How to split the arrays, as in `perfkit.shard`.
        """
        self._check_open()
        if not _templates.is_function(init):
            raise TypeError(f"init must be a function that makes the state, not a {type(init).__name__}.")
        mesh = _templates.mesh_for(mesh, rules)
        with self._peers.together("restoring"):
            self.wait()
            step = self.latest_step()
            self._peers.check_same(
                {"the latest step": step}, "The ranks see different checkpoints", "They need one shared directory."
            )
            with (phases := Phases())("initialise" if step is None else "restore"):
                if step is None:
                    state = init() if mesh is None else _building.build(init, mesh, rules)
                    self._auditor.start_from(None)
                else:
                    state = self._restore(init if like is None else like, step, mesh, rules)
            start = _starts.Start(time.time(), "init" if step is None else "checkpoint", "", phases.seconds)
            _starts.note(_starts.STATE, "the state", start)
            return state, step or 0

    @overload
    def restore(
        self, like: Callable[[], T], step: int | None = None, *, mesh: Mesh | None = None, rules: Rules = None
    ) -> T: ...
    @overload
    def restore(self, like: T, step: int | None = None, *, mesh: Mesh | None = None, rules: Rules = None) -> T: ...
    def restore(self, like: Any, step: int | None = None, *, mesh: Mesh | None = None, rules: Rules = None) -> Any:
        """A new state with the values of `step`, by default the latest. Its executables load meanwhile.

        Args:
            like: A function that makes the state, or a state, real or abstract. It gives the structure, the
                shardings and the static attributes, and is left as it is.
            step: Which step to read.
            mesh: Read each array straight into its shards on this mesh, whatever mesh it was saved from.
            rules: How to split the arrays, as in `perfkit.shard`.
        """
        return self._restore(like, self._find(step), _templates.mesh_for(mesh, rules), rules)

    def _restore(self, like: Any, step: int, mesh: Mesh | None, rules: Rules) -> Any:
        directory = orbax.step_directory(self._manager, step)
        with _meshes.suspended(), python.collector_paused():  # A full collection would hold up the start of the load.
            faults = self._adopt_executables(directory / "perfkit")
        with self._reading(step):
            item = _directory.state_item(directory)
            contents = _layout.read_contents(item)
        template, placements = _templates.resolve(like, mesh, rules)
        pairs = _matching.match(template, contents, f"step {step} in {self._directory}")
        with self._reading(step), python.collector_paused():  # A full collection costs as much as a small read.
            state = _weights.restore(item, contents, template, pairs, placements, places_numpy=mesh is not None)
        self._auditor.start_from(step, contents.unaudited)
        for fault in faults:
            _report.fallback(fault, cause=(self._directory, fault.replace(str(directory), "")))
        return state

    def save(self, step: int, state: Any, *, extra: Any = None, metrics: Any = None, force: bool = False) -> bool:
        """Start saving `state` if `step` is due, and return whether it was. The state may be used at once.

        Args:
            step: The number of steps trained so far.
            state: NNX objects, Equinox modules and pytrees, as they are.
            extra: JSON to keep with the step, such as a position in the data.
            metrics: JSON for `options.best_fn`, which decides by it what to keep.
            force: Save although the step is not due.

        Raises:
            StaleExecutableError: The audit, which comes before a due save, found that the state may be wrong.
        """
        self._check_open()
        if type(step) is not int or step < 0:
            step = _directory.whole_number("step", step, 0)
        is_stopping = self._signals is not None and self._must_stop(step, self._signals.received)
        is_due = self._can_force(step) if force else self._is_due(step)
        is_rescue = is_stopping and not is_due and self._can_rescue(step)
        if is_due or is_rescue:
            review = self._auditor.review(has_time=not is_stopping)
            if review.findings:
                raise self._auditor.refusal(self._set_aside(step, state, extra, metrics))
            # Unranked, or `best_fn` could delete the step that the run is meant to go on from.
            self._write(step, state, extra, metrics, is_ranked=not is_stopping, unaudited=review.unaudited)
            self._auditor.note_saved(step, review)
        if is_stopping:
            self._preempted = True
        return is_due or is_rescue

    def extra(self, step: int | None = None) -> Any:
        """What was saved as `extra` with `step`, by default the latest."""
        step = self._find(step)
        with self._reading(step):
            return _layout.read_contents(_directory.state_item(orbax.step_directory(self._manager, step))).extra

    def latest_step(self) -> int | None:
        """The last step saved or being saved, or None."""
        return max(self.all_steps(), default=None)

    def all_steps(self) -> list[int]:
        """The steps that are kept, in order."""
        if not self._has_saved:  # Then it may be reading beside a job that writes.
            _directory.refresh(self._manager)
        return sorted(self._manager.all_steps())

    def wait(self) -> None:
        """Block until the save in flight is complete. Raises `CheckpointError` if it failed."""
        try:
            with self._writing():
                self._manager.wait_until_finished()
        except CheckpointError:
            _lifetime.finished(self)
            raise
        _lifetime.finished(self)

    def close(self) -> None:
        """Wait, then release Orbax's threads and the signal handlers."""
        if self._is_closed:
            return
        try:
            self.wait()
            self._manager.close()
        finally:
            self._is_closed = True
            self._auditor.close()
            self._peers.close()
            if self._signals is not None:
                self._signals.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def _check_open(self) -> None:
        if self._is_closed:
            raise CheckpointError(f"The checkpointer for {self._directory} is closed.")

    def _is_saving(self) -> bool:
        return self._manager.is_saving_in_progress()

    def _must_stop(self, step: int, is_signalled: bool) -> bool:
        if not self._peers.are_several:
            return is_signalled
        # A cloud's notice of preemption reaches JAX without a signal, and all ranks at one step.
        return self._peers.agree_to_stop(is_signalled) or self._preempted or self._manager.reached_preemption(step)

    def _is_due(self, step: int) -> bool:
        if self._is_periodic and step % self._options.save_interval_steps and self._manager.latest_step() is not None:
            return False
        return self._manager.should_save(step)

    def _can_force(self, step: int) -> bool:
        if self._options.read_only:
            raise CheckpointError(f"Step {step} cannot be saved: {self._directory} was opened read-only.")
        self.wait()  # If the save in flight fails, its step is free again.
        latest = self._manager.latest_step()
        if latest is not None and step < latest:  # Orbax would take it for the newest, and delete the others first.
            raise CheckpointError(
                f"Step {step} cannot be saved: {self._directory} already has step {latest}, and steps are never "
                "overwritten. To go back, train in another directory."
            )
        return step != latest

    def _can_rescue(self, step: int) -> bool:
        self.wait()
        latest = self._manager.latest_step()
        return not self._options.read_only and (latest is None or step > latest)

    def _set_aside(self, step: int, state: Any, extra: Any, metrics: Any) -> str:
        """Write the state as the only step of a run of its own, and return that run's directory."""
        directory = self._auditor.place_aside(step)
        options = ocp.CheckpointManagerOptions(multiprocessing_options=self._options.multiprocessing_options)
        with Checkpointer(directory, options=options) as aside:
            aside._write(step, state, extra, metrics, is_ranked=False, unaudited=self._auditor.doubt())
        return directory

    def _write(self, step: int, state: Any, extra: Any, metrics: Any, *, is_ranked: bool, unaudited: Any) -> None:
        with contextlib.ExitStack() as afterwards:
            with self._peers.together("saving"):
                texts = _layout.to_json(extra, "extra"), _layout.to_json(metrics, "metrics")
                with python.collector_paused():  # A full collection would block training as long as the save does.
                    weights = _layout.prepare(state, *texts, has_peers=self._peers.are_several, unaudited=unaudited)
                self._peers.check_same(
                    {"the step": step, **weights.outline}, "The ranks save different states", "Nothing was saved."
                )
                afterwards.enter_context(self._peers.storing_once(weights.local))
                bundle, faults = _bundle.export(is_stored=self._peers.is_primary)
                self.wait()
                with self._writing():
                    self._make_room(step)
            items = ocp.args.Composite(state=weights.arguments, perfkit=ocp.args.PyTreeSave(bundle))
            may_return_early = _lifetime.finish_at_exit(self)
            with self._writing(), python.collector_paused():
                self._manager.save(step, args=items, metrics=json.loads(texts[1]) if is_ranked else None, force=True)
            self._has_saved = True
            if not may_return_early:
                self.wait()
        for fault in faults:  # Only now: a warning that is turned into an error must not cost the weights.
            _report.fallback(fault)

    def _make_room(self, step: int) -> None:
        if (path := orbax.new_step_directory(self._manager, step)).exists():  # Orbax would delete it.
            raise FileExistsError(f"{path} is in the way. Is another run writing here?")
        if not self._has_saved:
            _directory.remove_unfinished_steps(self._directory, self._opened_at)

    def _find(self, step: int | None) -> int:
        self.wait()
        steps = self.all_steps()
        if step is None and not steps:
            raise FileNotFoundError(f"There is no checkpoint in {self._directory}.")
        step = steps[-1] if step is None else _directory.whole_number("step", step, 0)
        if step not in steps:
            raise FileNotFoundError(
                f"There is no step {step} in {self._directory}. Its latest steps are {steps[-10:]}."
            )
        return step

    def _adopt_executables(self, item: Any) -> list[str]:
        if not _settings.is_enabled():
            return []
        try:
            if not item.exists():
                return []
            bundle = _item.read(item)
        except Exception as error:  # noqa: BLE001 - Orbax raises bare Exceptions, and the weights come first
            fault = f"The executables in {item.parent} are skipped: they cannot be read ({first_line(error)})."
            _memory.PROCESS.notes[fault] = None
            return [fault]
        return _bundle.adopt(bundle, str(item.parent), trust=self._trust)

    def _reading(self, step: int) -> contextlib.AbstractContextManager[None]:
        return _failing_as(f"Step {step} in {self._directory} cannot be read")

    def _writing(self) -> contextlib.AbstractContextManager[None]:
        return _failing_as(f"A save to {self._directory} failed, and earlier steps are intact")


@contextlib.contextmanager
def _failing_as(what: str) -> Iterator[None]:
    try:
        with _meshes.suspended():  # Orbax works on single devices and on meshes of its own.
            yield
    except PerfkitError:
        raise
    except Exception as error:
        raise CheckpointError(f"{what}: {first_line(error)}") from error
