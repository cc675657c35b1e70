"""Reading one step into a new state.

`restore_step` shows the stages: start loading the executables, evaluate `like`, apply what training changed, match the
leaves, read them, initialise those that a partial restore lacks, and place them. The arrays come out as a fresh run's
do: placed alike, typed alike, and free to donate.
"""

import contextlib
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np
from jax.sharding import Mesh

from perfkit import _report
from perfkit._compat import arrays, layouts, orbax_arrays, python
from perfkit._compat.orbax import ocp
from perfkit._text import first_line
from perfkit.cache import PROCESS_STORE, adopt_bundle, is_cache_enabled
from perfkit.checkpoint import _integrity, _items, _layout, _loaders, _templates
from perfkit.checkpoint._initialising import Initialiser
from perfkit.checkpoint._layout import ItemContents, StoredLeaf, narrow_as_saved
from perfkit.checkpoint._matching import Match, describe_match, explaining_mismatch, match_partly, match_whole
from perfkit.checkpoint._origin import Origin
from perfkit.checkpoint._outline import Names, StateOutline
from perfkit.checkpoint._places import Move
from perfkit.checkpoint._resuming import Resumption
from perfkit.checkpoint._run import Run
from perfkit.distributed import Rules, default_device, in_layout, is_on_cpu, own_layouts, place_state, put_arrays
from perfkit.errors import CheckpointError, PerfkitWarning
from perfkit.state import Position, Template, instantiate

_MAX_LISTED = 3

# Orbax takes twice as long over a small array when it places it itself. Large ones it streams to the device.
_SMALL_BYTES = 2**20
_DEVICE_KINDS = ("jax", "weak", "key")


class RestoreRequest(NamedTuple):
    """The arguments of a restore."""

    like: Any
    init: Callable[[], Any] | None  # The function that a fresh run would call, which may be `like`.
    mesh: Mesh | None
    rules: Rules
    trust: bool
    is_partial: bool
    handover: _loaders.Handover | None  # None if the run goes on from the step, which may else be only looked at.


class Restored(NamedTuple):
    """A restored state, and what the checkpointer needs to go on from it."""

    step: int
    state: Any
    leaves: list[Any]
    moves: list[Move]  # Its loaders stay where they are until every rank has accepted the step.
    origin: Origin
    contents: ItemContents
    omissions: str | None  # What a partial restore has left out.
    warnings: list[str]
    cache_faults: dict[str, Any]  # Each with its cause, for which one warning is enough.

    def move_loaders(self) -> None:
        """Move the state's loaders and generators to this rank's saved positions."""
        for move in self.moves:
            move.apply()
        _loaders.note_in_use(self.leaves)

    def warn(self) -> None:
        """Issue the warnings that the restore has held back."""
        if self.omissions is not None:
            _report.log.warning("Step %d is restored in part.%s", self.step, self.omissions)
        for warning in self.warnings:
            _report.warn(PerfkitWarning(warning))
        for fault, cause in self.cache_faults.items():
            _report.fallback(fault, cause=cause)


def restore_newest_intact(run: Run, request: RestoreRequest) -> Restored | None:
    """Restore the latest step that is not damaged. None if the run has no step.

    Every rank calls it, and all pass over a step that any finds damaged.
    """
    passed_over: dict[int, str] = {}
    while True:
        # Listed anew each time, since a job that writes here may have replaced the step that failed.
        step = max((step for step in run.steps() if step not in passed_over), default=None)
        advice = "They need one shared directory."
        run.peers.check_same({"the latest step": step}, "The ranks see different checkpoints", advice)
        if step is None and passed_over:
            run.damaged.update(passed_over)
            causes = " ".join(list(passed_over.values())[:_MAX_LISTED])
            raise CheckpointError(f"{causes} No step is intact. To start anew, call rewind(0).")
        if step is None:
            run.warn_of_unmarked_steps()
            return None
        restored = None
        own_damage = None
        try:
            restored = restore_step(run, step, request)
        except _integrity.DamageError as error:
            own_damage = str(error)
        damages = [damage for damage in run.peers.gather(own_damage) if damage]
        if restored is not None and not damages:
            restored.warnings.extend(f"{cause} Step {step} is restored instead." for cause in passed_over.values())
            run.damaged.update(passed_over)
            return restored
        passed_over[step] = damages[0]


@python.collector_paused()  # Each stage makes objects for every array, and a full collection would follow each.
def restore_step(run: Run, step: int, request: RestoreRequest) -> Restored:
    """Read one step. Raises `DamageError` if its weights are damaged, and `CheckpointError` for other failures."""
    with _diagnosing(run, step):
        directory = run.manager.path_of(step)
        item = _integrity.state_item(directory)
        faults = _adopt_executables(directory / "perfkit", request.trust)
        contents = _layout.read_contents(item)

    like = _templates.evaluate_for_restore(request.like, request.mesh)
    if like.eager_cause is not None:
        _report.log.warning(
            "%s had to compute its weights, only for them to be replaced (%s). To resume faster, pass like= a "
            "function that needs no concrete values.",
            getattr(request.like, "__name__", "The function that makes the state"),
            like.eager_cause,
        )
    ranks = len(run.peers.ranks)
    with explaining_mismatch(f"step {step} in {run.directory}"):
        is_init = request.like is request.init
        resumption = Resumption(like.template, like.value_of, contents, like.mesh, is_init=is_init)
        template = resumption.template
        outline = resumption.outline
        if request.is_partial:
            match = match_partly(template, outline, contents, ranks)
        else:
            match = match_whole(template, outline, contents, ranks, resumption.obstacle)
        placements = _templates.placements(template, like.mesh, request.rules, like.sightings)
        initialiser = None
        if match.missing:
            maker = (
                like if request.init is None or is_init else _templates.evaluate_for_restore(request.init, request.mesh)
            )
            initialiser = Initialiser(maker, outline, match, placements)
    initial = {} if initialiser is None else initialiser.independent_leaves()

    # Reading and placing fail for different reasons, and only a failed read is checked for damage.
    with _diagnosing(run, step):
        values = _read_weights(item, contents, template, match, placements)
    resumption.amend_hyperparams(values, match.pairs, initial)
    with run.reading(step):
        leaves = _assemble_leaves(values, contents, template, match, placements)
    if initialiser is not None:
        initial |= initialiser.derived_leaves(leaves)
    for position, leaf in initial.items():
        leaves[position] = leaf
    places = _places_of(run, contents, template, match)
    moves = _hand_over_loaders(leaves, outline, places, step, request)
    with run.reading(step):
        leaves = _arrange(leaves, template, placements, places_numpy=request.mesh is not None)
        state = instantiate(template, leaves)

    omissions = describe_match(match, outline, contents) if request.is_partial else None
    causes = {fault: (run.directory, fault.replace(str(directory), "")) for fault in faults}
    warnings = resumption.warnings
    return Restored(step, state, leaves, moves, resumption.origin, contents, omissions, warnings, causes)


def _places_of(run: Run, contents: ItemContents, template: Template, match: Match) -> dict[int, str]:
    """This rank's saved place for each loader and generator that has one, by its index among the leaves."""
    rank = run.peers.ranks.index(jax.process_index())
    return {
        index: contents.leaves[names].literal[rank]
        for index, names in match.pairs.items()
        if isinstance(template.leaves[index], Position)
    }


def _hand_over_loaders(
    leaves: list[Any], outline: StateOutline, places: Mapping[int, str], step: int, request: RestoreRequest
) -> list[Move]:
    """Put into `leaves` the loaders and generators that the new state gets. Returns the moves that they need."""
    is_state = not _templates.is_function(request.like)
    moves = []
    for address, node in outline.slots:
        index = node.part.position
        if not isinstance(leaves[index], Position):
            continue
        position = _loaders.without_stand_in(leaves[index])
        move = Move(address, position, places[index]) if index in places else None
        if request.handover is not None:
            position, move = request.handover.hand_over(position, move, step, is_in_a_state=is_state)
        leaves[index] = position
        if move is not None:
            moves.append(move)
    return moves


@contextlib.contextmanager
def _diagnosing(run: Run, step: int) -> Iterator[None]:
    """Find out whether a failure to read a step means that it is damaged.

    Orbax's errors do not say whose fault they are, so a failed read is followed by a plain one of every array.
    """
    try:
        with run.reading(step):
            yield
    except CheckpointError as error:
        if error.__cause__ is None:  # One of our own, such as that the format is too new.
            raise
        with run.reading(step):
            damage = _integrity.find_damage(run.manager.new_path_of(step))
        if damage is None:
            raise
        message = f"Step {step} in {run.directory} cannot be read, as it is damaged: {damage}."
        raise _integrity.DamageError(message) from error.__cause__


def _adopt_executables(item: Any, trust: bool) -> list[str]:
    """Start loading a step's executables. Returns what went wrong, since that must not stop the restore."""
    if not is_cache_enabled():
        return []
    try:
        if not item.exists():
            return []
        bundle = _items.read_bundle_item(item)
    except Exception as error:  # noqa: BLE001 - Orbax raises bare Exceptions, and the weights come first
        fault = f"The executables in {item.parent} are skipped: they cannot be read ({first_line(error)})."
        PROCESS_STORE.notes[fault] = None
        return [fault]
    return adopt_bundle(bundle, str(item.parent), trust=trust)


def _read_weights(
    item: Any, contents: ItemContents, template: Template, match: Match, placements: Sequence[Any]
) -> dict[int, Any]:
    """Read the stored arrays that the template's leaves take, by their positions. Small ones stay on the host."""
    positions = {names: position for position, names in match.pairs.items()}
    arguments = {}
    for path in jax.tree.leaves(contents.tree):
        stored = contents.leaves[path.parts]
        position = positions.get(path.parts)
        if position is not None:
            kind = _kind(stored, template.leaves[position])
            arguments[path.parts] = _restore_arguments(stored, kind, placements[position])
        elif contents.is_plain_orbax:  # Its tree is read whole.
            arguments[path.parts] = _restore_arguments(stored, "python", None)
    if contents.is_plain_orbax:
        read = _read_by_orbax(item, contents.tree, arguments)
    else:
        hosted = [names for names, argument in arguments.items() if argument.restore_type is np.ndarray]
        read = dict(zip(hosted, orbax_arrays.read_onto_host(item, list(map(".".join, hosted))), strict=True))
        placed = _layout.tree_of(names for names in arguments if names not in read)
        if placed:
            read |= _read_by_orbax(item, placed, arguments, item=placed, partial_restore=True)
    values = {}
    for position, names in match.pairs.items():
        if names in read:
            values[position] = narrow_as_saved(read[names], contents.leaves[names].dtype)
    del read  # So that each array is freed when it has been cast.
    for position in match.casts:
        if position in values:
            values[position] = _layout.cast(values[position], template.leaves[position].dtype)
    return values


def _read_by_orbax(directory: Any, paths: Any, arguments: Mapping[Names, Any], **options: Any) -> dict[Names, Any]:
    """Read the arrays in a tree of `StoredPath`s."""
    restore_args = jax.tree.map(lambda path: arguments[path.parts], paths)
    request = ocp.args.PyTreeRestore(restore_args=restore_args, **options)
    tree = ocp.PyTreeCheckpointHandler().restore(directory, args=request)
    return {path.parts: value for path, value in zip(jax.tree.leaves(paths), jax.tree.leaves(tree), strict=True)}


def _assemble_leaves(
    values: dict[int, Any],
    contents: ItemContents,
    template: Template,
    match: Match,
    placements: Sequence[Any],
) -> list[Any]:
    """Make the state's leaves. It takes the host copies out of `values`, to free each once it is placed."""
    pairs = match.pairs
    missing = set(match.missing)
    kinds = {position: _kind(contents.leaves[names], template.leaves[position]) for position, names in pairs.items()}
    on_devices = [position for position, kind in kinds.items() if kind in _DEVICE_KINDS and position in values]
    placed = put_arrays([values.pop(n) for n in on_devices], [placements[n] for n in on_devices])
    values.update(zip(on_devices, placed, strict=True))
    del placed

    leaves = list(template.leaves)
    for position, like in enumerate(template.leaves):
        if position in pairs and not isinstance(like, Position):
            stored = contents.leaves[pairs[position]]
            leaves[position] = _finish(values.pop(position, None), stored, kinds[position], like, placements[position])
        elif isinstance(like, jax.ShapeDtypeStruct) and position not in missing:  # An empty array.
            leaves[position] = put_arrays([np.zeros(like.shape, like.dtype)], [placements[position]])[0]
    return leaves


def _arrange(leaves: list[Any], template: Template, placements: Sequence[Any], *, places_numpy: bool) -> list[Any]:
    """Give the arrays the template's layouts. With `places_numpy`, NumPy's go to their shards too."""
    wanted = own_layouts(template.graph, template.leaves)
    for position, like in enumerate(template.leaves):
        if wanted[position] is not None and isinstance(leaves[position], jax.Array):
            if leaves[position].dtype != getattr(like, "dtype", None):
                wanted[position] = layouts.order_of(wanted[position])
            leaves[position] = in_layout(leaves[position], wanted[position])
    if places_numpy:
        hosted = [
            placement if isinstance(leaf, np.ndarray | np.generic) else None
            for leaf, placement in zip(leaves, placements, strict=True)
        ]
        leaves = place_state(template.graph, leaves, hosted, "state", is_same_everywhere=True, wanted_layouts=wanted)
    return leaves


def _kind(stored: StoredLeaf, like: Any) -> str:
    """The kind of leaf to make, which is the kind that was saved. Plain Orbax does not say, so then `like` decides."""
    if stored.kind != "unknown":
        return stored.kind
    if isinstance(like, np.ndarray):
        return "numpy"
    if isinstance(like, np.generic):
        return "scalar"
    if not hasattr(like, "dtype"):
        return "python"
    if arrays.is_key(like):
        return "key"
    if like.weak_type and stored.dtype == str(like.dtype):
        return "weak"
    return "jax"


def _restore_arguments(stored: StoredLeaf, kind: str, sharding: Any) -> ocp.RestoreArgs:
    if stored.dtype == "str":
        return ocp.RestoreArgs()
    if kind in ("jax", "weak") and math.prod(stored.shape) * np.dtype(stored.dtype).itemsize > _SMALL_BYTES:
        if sharding is None:
            sharding = jax.sharding.make_single_device_sharding(default_device())
        if len(sharding.device_set) > 1 or not is_on_cpu(sharding):
            return ocp.ArrayRestoreArgs(restore_type=jax.Array, sharding=sharding, global_shape=stored.shape)
    return ocp.RestoreArgs(restore_type=np.ndarray)


def _finish(value: Any, stored: StoredLeaf, kind: str, like: Any, sharding: Any) -> Any:
    """Turn an array that was read into a leaf of its kind."""
    if kind == "literal":
        return stored.literal_value()
    if value is None:  # An empty array.
        dtype = "uint32" if kind == "key" else stored.dtype
        value = np.zeros(arrays.physical_shape(like), dtype)
        if kind in _DEVICE_KINDS:
            value = put_arrays([value], [sharding])[0]
    if kind == "numpy":
        return value
    if kind == "scalar":
        return value[()]
    if kind == "python":
        return value if isinstance(value, str) else value.item()
    value = arrays.relabel(value, weak_type=kind == "weak", committed=sharding is not None)
    if kind == "key":
        return arrays.wrap_keys(value, like.dtype)
    return value
