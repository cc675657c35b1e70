"""A run's directory: the steps in it, the right to add one, and what becomes of the old ones.

`Run` wraps Orbax's `CheckpointManager`, and adds the writer's lock, retention and setting steps aside. A save calls
`claim`, `prepare` and `write` in that order. After the commit, Orbax's thread calls back to delete old steps.
"""

import contextlib
import json
import shutil
from collections.abc import Collection, Iterable, Iterator
from pathlib import Path
from typing import Any

from etils import epath

from perfkit import _report
from perfkit._compat import orbax, orbax_manager
from perfkit._compat.orbax import ocp
from perfkit._compat.orbax_manager import Manager
from perfkit._report import log
from perfkit._text import first_line
from perfkit.cache import BundleContents
from perfkit.checkpoint import _directory, _integrity, _layout, _writers
from perfkit.checkpoint._accounts import Ledger, parse_ledger
from perfkit.checkpoint._integrity import failing_as
from perfkit.checkpoint._items import BundleHandler, StateHandler
from perfkit.checkpoint._peers import Peers
from perfkit.checkpoint._retention import KeepBest, Retention, StepFacts
from perfkit.checkpoint._writers import UnfinishedSteps, WriterLock, remove_unfinished, step_number
from perfkit.distributed import without_mesh
from perfkit.errors import CheckpointError, PerfkitWarning

SET_ASIDE = "set-aside"
_MARGIN_BYTES = 2**20


class Run:
    """One checkpointer's view of a run's directory.

    Attributes:
        damaged: The steps that a restore found damaged. The next save sets them aside.
        warnings: Held back until a save is under way, and then issued in the caller's thread.
        peers: The other ranks that write here.
        manager: Orbax's `CheckpointManager`.
        retention: Chooses the steps to delete.
    """

    def __init__(self, directory: epath.Path, options: Any, keep_best: KeepBest | None) -> None:
        self.directory = directory
        self.damaged: set[int] = set()
        self.warnings: list[Warning] = []
        self.peers = Peers(options)
        with self.peers.together("opening a Checkpointer"):
            options = self.peers.settle(options)
            with _directory.opening(directory):
                orbax.stop_caching_listings(directory)
                _directory.check(directory)
        handlers = {
            "state": StateHandler(options.multiprocessing_options),
            "perfkit": BundleHandler(options.multiprocessing_options, self.warnings.append),
        }
        for handler in handlers.values():
            orbax_manager.set_primary_host(handler, self.peers.primary)
        orbax_manager.end_writes_before_failing(handlers["perfkit"], self.peers.primary)
        with without_mesh(), _directory.opening(directory):
            self.manager = Manager(directory, options, handlers, self._after_commit)
            self._unfinished = UnfinishedSteps(self.manager)
        self.retention = Retention(options, self.manager.preservation_policy(), keep_best)
        self._lock = WriterLock(str(directory), self._hand_over)
        self._has_claimed = False
        self._facts: dict[int, StepFacts] = {}

    def steps(self) -> list[int]:
        """List the steps that are kept, in order, assuming that a save in flight succeeds and holds no NaN."""
        if not self._is_ours():  # Then another job may be writing.
            self._reload()
        infos = self.manager.infos()
        steps = [info.step for info in infos]
        if self._is_ours() and self.manager.is_saving_in_progress():
            leaving = self.retention.surplus(infos, self._facts)
            steps = [step for step in steps if step not in leaving]
        return sorted(steps)

    def facts(self, steps: Collection[int]) -> dict[int, StepFacts]:
        """Give the metrics and NaNs of `steps`. Each step is read only once."""
        for step in steps:
            if step not in self._facts:
                with self.reading(step):
                    self._facts[step] = self._read_facts(step)
        return {step: self._facts[step] for step in steps}

    def latest_ledger(self) -> Ledger | None:
        """The ledger of the latest step that can be read. It is empty if that has none, and None without steps."""
        steps = sorted(self.manager.all_steps(), reverse=True)
        for step in steps:
            try:
                with self.reading(step):
                    notes = _layout.read_notes(_integrity.state_item(self.manager.path_of(step)))
                    return parse_ledger(notes and notes.get("ledger")) or Ledger()
            except CheckpointError as error:
                log.info("The ledger goes on without step %d. %s", step, error)
        return Ledger() if steps else None

    def claim(self) -> None:
        """Become the only writer, and clear away what is damaged or unfinished. Every rank calls it."""
        is_new = not self._is_ours()
        with self.peers.together("saving"), self.writing():
            if is_new:
                self._lock.acquire(locks_storage=self.peers.is_primary)
            if is_new and self.peers.is_primary:
                self._clear_unfinished()
            damaged: set[int] = set()
            for found_by_rank in self.peers.gather(sorted(self.damaged)):
                damaged.update(found_by_rank)
        self._has_claimed = True
        if is_new:
            self._reload()
        for step in sorted(damaged):
            if step in self.manager.all_steps():
                place = self.set_aside([step], f"damaged-{step}")
                log.warning("The damaged step %d is set aside in %s.", step, place)
        self.damaged.clear()

    def warn_of_unmarked_steps(self) -> None:
        """Before a run starts anew, name the steps that lack only their commit marker."""
        unmarked = [path.name for path in self._unfinished.find() if _writers.lacks_only_its_marker(path)]
        if unmarked:
            log.warning(
                "The run starts anew, because the steps %s in %s have no %s. If they were copied whole, add that file.",
                unmarked,
                self.directory,
                orbax.COMMIT_MARK,
            )

    def place_aside(self, name: str) -> epath.Path:
        """Choose a new directory, the same on every rank, that no resume looks into."""
        with self.peers.together("setting a step aside"):
            return epath.Path(self.peers.gather(str(self._free_place(name)))[0])

    def set_aside(self, steps: Collection[int], name: str) -> epath.Path:
        """Move steps into a run of their own, and return its directory."""
        self._finish_deleting()  # The other ranks list the steps as soon as these have moved.
        place = self.place_aside(name)
        try:
            with self.peers.together("setting a step aside"), failing_as(f"Steps cannot be moved to {place}"):
                if self.peers.is_primary:
                    for step in sorted(steps, reverse=True):
                        _move(self.manager.path_of(step), place, step)
        finally:
            self._reload()
        return place

    def prepare(self, step: int, size: int) -> None:
        """Reserve the step's name, and make room for `size` bytes of weights. It comes before `write`."""
        self.peers.align_with_orbax()
        if not self.retention.keeps_all:
            self._preload_facts(self.manager.all_steps())  # Now, since another rank may be deleting them later.
        if self.peers.is_primary:
            with self.writing():
                self._unfinished.begin(step, is_alone=self._lock.excludes_other_jobs())
                paths = (self.manager.path_of(earlier) for earlier in self.manager.all_steps())
                _make_room(self.directory, size, paths)

    def write(self, step: int, weights: ocp.args.PyTreeSave, contents: BundleContents, metrics: Any) -> None:
        """Start Orbax's save of the weights and the executables."""
        self._facts[step] = StepFacts(metrics, frozenset(), self.retention.keep_best)
        items = ocp.args.Composite(state=weights, perfkit=ocp.args.PyTreeSave(contents))
        with self.writing():
            plain_metrics = json.loads(json.dumps(metrics, skipkeys=True))
            self.manager.save(step, args=items, metrics=plain_metrics, force=True)

    def wait(self) -> None:
        """Wait for the save in flight. Raises `CheckpointError` if it failed."""
        self._end_save()
        with self.writing():
            self.manager.wait_until_finished()

    def issue_warnings(self) -> None:
        """Issue the warnings that were held back, each only once."""
        while self.warnings:
            _report.warn_once(self.warnings.pop(0))

    def close(self) -> None:
        """Release the lock and Orbax's threads. Call `wait` first."""
        self._finish_deleting()
        self._lock.release()
        self.manager.close()
        self.issue_warnings()

    def reading(self, step: int) -> contextlib.AbstractContextManager[None]:
        """A context in which a failure becomes a `CheckpointError` about reading `step`."""
        return failing_as(f"Step {step} in {self.directory} cannot be read")

    def writing(self) -> contextlib.AbstractContextManager[None]:
        """A context in which a failure becomes a `CheckpointError` about saving."""
        return failing_as(f"A save to {self.directory} failed, and earlier steps are intact")

    def _hand_over(self) -> None:
        """Finish all writing, since a newer checkpointer of this process is taking the lock."""
        self._end_save()
        self._finish_deleting()

    def _end_save(self) -> None:
        """Wait for the saving thread, and remove what a failed save wrote."""
        self.manager.join()
        if self._lock.is_held():  # Otherwise this is a forked child, or what is in flight is a successor's.
            self._unfinished.end()

    def _is_ours(self) -> bool:
        return self._has_claimed and self._lock.is_held()

    def _finish_deleting(self) -> None:
        with self._deleting():
            self.manager.finish_deleting()

    @contextlib.contextmanager
    def _deleting(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:  # noqa: BLE001 - a policy is the user's code, and the new step is saved already
            message = f"Old steps in {self.directory} could not be deleted: {first_line(error)}"
            self.warnings.append(PerfkitWarning(message))

    def _reload(self) -> None:
        self._finish_deleting()
        self.manager.reload()
        self._facts = {}

    def _free_place(self, name: str) -> epath.Path:
        path = self.directory / SET_ASIDE / name
        count = 1
        while path.exists():
            count += 1
            path = self.directory / SET_ASIDE / f"{name}-{count}"
        return path

    def _clear_unfinished(self) -> None:
        for path in self._unfinished.debris(is_alone=self._lock.excludes_other_jobs()):
            if _writers.lacks_only_its_marker(path):
                step = step_number(path)
                place = self._free_place(f"unfinished-{step}")
                _move(path, place, step)
                (place / str(step) / orbax.COMMIT_MARK).touch()
                log.warning("Step %d has no commit marker, and is set aside in %s.", step, place)
            else:
                remove_unfinished(path)

    def _read_facts(self, step: int) -> StepFacts:
        try:
            item = _integrity.state_item(self.manager.path_of(step))
            notes = _layout.read_notes(item)
            seal = _integrity.read_seal(item)
            if notes is None:
                return StepFacts(self.manager.metrics(step))
            if seal is None and notes.format > 1:  # An interrupted deletion leaves a step like this.
                return StepFacts(nan_arrays=None)
            nan_arrays = seal["nan"] if seal else []
            return StepFacts(notes.metrics, frozenset(nan_arrays), notes.keep_best)
        except Exception as error:
            if not _integrity.is_damage(error):
                raise
            return StepFacts(nan_arrays=None)

    def _preload_facts(self, steps: Collection[int]) -> None:
        for step in steps:
            try:
                self.facts([step])
            except CheckpointError as error:
                log.warning("%s. It is kept for now.", error)

    def _after_commit(self, step: int) -> None:
        """Delete the steps that are no longer kept. It runs in the saving thread, on every rank."""
        self._unfinished.end(is_committed=True)
        if self.retention.keeps_all:
            return
        with self._deleting():
            seal = _integrity.read_seal(self.manager.path_of(step) / "state")
            nan_arrays = frozenset(seal["nan"]) if seal else None
            self._facts[step] = self._facts[step]._replace(nan_arrays=nan_arrays)
            self.manager.discard(self.retention.surplus(self.manager.infos(), self._facts))


def _move(path: epath.Path, place: epath.Path, step: int) -> None:
    """Move a step into `place` under its plain number, so that `place` opens without the run's options."""
    place.mkdir(parents=True, exist_ok=True)
    if not place.exists():  # An object store has no empty folders, and epath moves nothing into a missing one.
        (place / ".keep").touch()
    path.rename(place / str(step))


def _make_room(directory: Any, size: int, steps: Iterable[Any]) -> None:
    """Delete the executables of earlier steps until `size` bytes are free. `steps` are paths, oldest first."""
    if "://" in str(directory):
        return
    for step in steps:
        usage = shutil.disk_usage(directory)
        if usage.free >= size + _MARGIN_BYTES or not usage.total:  # Some mounts report no size at all.
            return
        if (step / "perfkit").is_dir():
            (step / "perfkit").rmtree()
            orbax.forget_items(Path(step), {"perfkit"})
            log.warning("The disk is nearly full, so the executables of %s were deleted. Its weights stay.", step)
