"""Where a step's arguments and outputs go, under `mesh=`, `in_shardings=` and `out_shardings=`.

`PlacedSpecs` gives the arguments their shardings. `output_shardings` gives updated state the shardings that it came
with: left to the compiler, it drifts, and the second call compiles again.
"""

from collections import defaultdict
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import jax
import numpy as np
from jax.experimental.layout import Format
from jax.sharding import Mesh, NamedSharding, PartitionSpec, Sharding

from perfkit._compat import jaxprs, nnx, tracing
from perfkit.compiler import MisplacedError, Spec, exact_specs, output_lineages
from perfkit.distributed import (
    SHARDING_ENTRIES,
    batch_spec,
    describe_mesh,
    describe_sharding,
    fit_spec,
    has_devices,
    placement_of,
    prefix_entries,
    spread_over_arguments,
    spread_prefix,
)
from perfkit.state import (
    KINDS,
    Call,
    Cell,
    Changes,
    Graph,
    KeyPath,
    Kind,
    Level,
    Object,
    Slot,
    argument_of,
    is_optax_state,
    parts_of,
    path_text,
    replacements,
    table_of_outputs,
)
from perfkit.step._donation import Subtree, slots_of_variables, subtree
from perfkit.step._step import ArgumentSelection


@dataclass(frozen=True)
class Placement:
    """The options `mesh`, `in_shardings` and `out_shardings`."""

    mesh: Mesh | None = None
    inputs: Any = None
    outputs: Any = None

    @property
    def pins_state(self) -> bool:
        return self.mesh is not None or self.inputs is not None

    def describe(self) -> dict[str, str]:
        """`inputs` shows in the signature, and `outputs` in the fingerprint."""
        described = {}
        if self.mesh is not None:
            described["mesh"] = describe_mesh(self.mesh)
        if self.inputs is not None:
            described["in_shardings"] = "given"
        return described

    def declared_inputs(self, call: Call, static: ArgumentSelection) -> dict[int, tuple[Any, str]]:
        """What `in_shardings` says of each input that it names, and the input's label."""
        if self.inputs is None:
            return {}
        skipped = [key for key in call.positional_keys() if static.includes(key, call.count)]
        found = spread_over_arguments(self.inputs, call, skipped, SHARDING_ENTRIES, "in_shardings")
        return {position: (entry, call.label(path)) for path, position, entry in found if entry is not None}


def devices_in(prefix: Any) -> set[Any]:
    """The devices that a value of `in_shardings` or `out_shardings` names."""
    entries: list[Any] = []
    for entry in prefix_entries(prefix).values():
        entries += entry.shardings if nnx.is_state_sharding(entry) else [entry]
    devices = set()
    for entry in entries:
        sharding = entry.sharding if isinstance(entry, Format) else entry
        if isinstance(sharding, Sharding) and has_devices(sharding):
            devices.update(sharding.device_set)
    return devices


def resolve(entry: Any, shape: Sequence[int], label: str, mesh: Any = None) -> tuple[Any, Any]:
    """The sharding and the layout that an entry of `in_shardings` or `out_shardings` stands for."""
    layout = None
    if isinstance(entry, Format):
        layout = entry.layout
        entry = entry.sharding
    if isinstance(entry, PartitionSpec):
        mesh = mesh or tracing.concrete_mesh()
        if mesh is None:
            raise ValueError(f"{label} is to be split as {entry}, but over no mesh. Pass mesh= or a NamedSharding.")
        return fit_spec(entry, shape, mesh, label), layout
    if isinstance(entry, NamedSharding):
        return fit_spec(entry.spec, shape, entry.mesh, label).update(memory_kind=entry.memory_kind), layout
    return entry, layout


class PlacedSpecs:
    """The specs of arguments of one structure. It holds none of their arrays."""

    def __init__(
        self, placement: Placement, call: Call, static: ArgumentSelection, known: Collection[tuple[Spec, ...]]
    ) -> None:
        self._mesh = placement.mesh
        self._known = known
        self._declared = placement.declared_inputs(call, static)
        self._batches = batch_slots(call) if placement.mesh is not None else set()

    def __call__(self, arrays: Sequence[Any]) -> tuple[Spec, ...]:
        specs = list(exact_specs(arrays))
        for position, (entry, label) in self._declared.items():
            specs[position] = self._as_declared(position, specs[position], entry, label)
        mesh = self._mesh
        if mesh is None:
            return tuple(specs)
        # Under `jax.set_mesh`, `jnp.asarray` makes a batch replicated without anyone meaning it to be.
        free = {n for n in self._batches - self._declared.keys() if _is_whole(specs[n].sharding)}
        specs = [self._on_mesh(position, spec, mesh) for position, spec in enumerate(specs)]
        if free and tuple(specs) not in self._known:  # A batch that is not split goes where an executable wants it.
            for other in self._known:
                if _differ_only_in_placement(specs, other, free):
                    return other
        return tuple(specs)

    def _as_declared(self, position: int, spec: Spec, entry: Any, label: str) -> Spec:
        try:
            sharding, layout = resolve(entry, spec.shape, f"The argument {label}")
        except ValueError as error:
            raise MisplacedError(position, str(error).removeprefix(f"The argument {label} ")) from None
        held = spec.sharding
        if held is not None and has_devices(held) and not held.is_equivalent_to(sharding, len(spec.shape)):
            raise MisplacedError(
                position,
                f"is placed {describe_sharding(held)}, but in_shardings wants it {describe_sharding(sharding)}. "
                "Place it that way first, with perfkit.shard or jax.device_put.",
            )
        return spec._replace(sharding=sharding, layout=layout or spec.layout)

    def _on_mesh(self, position: int, spec: Spec, mesh: Mesh) -> Spec:
        held = spec.sharding
        if held is None:
            is_split = position in self._batches and _has_rows_for(spec, mesh)
            return spec._replace(sharding=NamedSharding(mesh, batch_spec(mesh) if is_split else PartitionSpec()))
        if getattr(held, "mesh", None) == mesh:
            return spec
        if held.is_fully_replicated and has_devices(held) and held.device_set == set(mesh.devices.flat):
            return spec._replace(sharding=NamedSharding(mesh, PartitionSpec(), memory_kind=held.memory_kind))
        raise MisplacedError(
            position,
            f"is placed {describe_sharding(held)}, but the step's mesh is {describe_mesh(mesh)}. Move it "
            "with perfkit.shard or perfkit.shard_batch, or restore it with mesh=.",
        )


def _differ_only_in_placement(specs: Sequence[Spec], others: Sequence[Spec], free: Collection[int]) -> bool:
    """Whether they are equal, but for where the inputs at the positions `free` are."""
    for position, (spec, other) in enumerate(zip(specs, others, strict=True)):
        has_same_type = (spec.shape, spec.dtype, spec.weak_type) == (other.shape, other.dtype, other.weak_type)
        if spec != other and not (position in free and has_same_type):
            return False
    return True


def _has_rows_for(spec: Spec, mesh: Mesh) -> bool:
    """Whether the mesh's first axis divides its rows. Keys, typed or raw, have none."""
    is_raw_key = spec.shape == (2,) and spec.dtype == np.uint32
    if not spec.shape or is_raw_key or jax.dtypes.issubdtype(spec.dtype, jax.dtypes.extended):
        return False
    return spec.shape[0] > 0 and spec.shape[0] % mesh.axis_sizes[0] == 0


def _is_whole(sharding: Any) -> bool:
    return sharding is None or sharding.is_fully_replicated


def split_as(arrays: Sequence[Any], specs: Sequence[Spec]) -> Sequence[Any]:
    """`arrays` itself, unless `PlacedSpecs` has given a replicated one the spec of a split one."""
    moved = {}
    for position, spec in enumerate(specs):
        if _is_whole(spec.sharding):
            continue
        held = placement_of(arrays[position])
        if held is not None and held.is_fully_replicated:
            moved[position] = jax.device_put(arrays[position], spec.sharding)
    if not moved:
        return arrays
    return [moved.get(position, array) for position, array in enumerate(arrays)]


def batch_slots(call: Call) -> set[int]:
    """The arrays of arguments that hold no module and no Optax state, and are not a leading tree of parameters."""
    stateful = set()
    has_modules = False
    for path, part in call.parts:
        if isinstance(part, Object | Cell) or (isinstance(part, Level) and KINDS[part.cls] is Kind.MODULE):
            stateful.add(argument_of(path))
            has_modules = True
        elif isinstance(part, Level) and is_optax_state(part.cls):
            stateful.add(argument_of(path))
    later = [n for path, n in call.slots() if argument_of(path) != 0 and np.ndim(call.arrays[n])]
    is_first_state = bool(later) and not has_modules
    return {
        part.position
        for path, part in call.parts
        if type(part) is Slot
        and argument_of(path) not in stateful
        and not (is_first_state and argument_of(path) == 0 and (len(path) > 2 or stateful))
    }


def declared_output_shardings(
    placement: Placement, graph: Graph, changes: Changes, avals: Sequence[Any]
) -> dict[int, Any]:
    """What `out_shardings` says of each output that it names."""
    if placement.outputs is None:
        return {}

    def label(path: KeyPath) -> str:
        return f"result{path_text(path)}"

    parts = parts_of(Graph(changes.result, table_of_outputs(changes, graph)))
    found = {}
    for path, output, entry in spread_prefix(placement.outputs, parts, SHARDING_ENTRIES, "out_shardings", label):
        if entry is not None:
            sharding, layout = resolve(entry, avals[output].shape, label(path), placement.mesh)
            found[output] = sharding if layout is None else Format(layout, sharding)
    return found


def output_shardings(
    placement: Placement, call: Call, specs: Sequence[Spec], changes: Changes, jaxpr: Any
) -> list[Any]:
    """A sharding for each output, or None where the compiler may choose."""
    shardings: list[Any] = [None] * len(jaxpr.out_avals)
    if placement.pins_state:
        for output, slot in updated_state(call, specs, changes, jaxpr).items():
            shardings[output] = specs[slot].placement()
    for output, sharding in declared_output_shardings(placement, call.graph, changes, jaxpr.out_avals).items():
        shardings[output] = sharding
    return shardings


def updated_state(call: Call, specs: Sequence[Spec], changes: Changes, jaxpr: Any) -> dict[int, int]:
    """The input that each output takes the place of."""
    pairs = [*_continued(call, specs, changes, jaxpr), *replacements(changes, call.graph)]
    return {output: slot for slot, output in pairs if specs[slot].shape == jaxpr.out_avals[output].shape}


def _continued(call: Call, specs: Sequence[Spec], changes: Changes, jaxpr: Any) -> Iterator[tuple[int, int]]:
    """Pairs of an input and an output, wherever a part of the result is built like a part of the arguments."""
    arguments = subtree(call.graph.root, slots_of_variables(call.graph.table))
    result = subtree(changes.result, slots_of_variables(changes.created, len(call.graph.table)))
    lineages = output_lineages(jaxpr)
    imposed = jaxprs.output_shardings(jaxpr)
    avals = jaxpr.out_avals
    by_form = defaultdict(list)
    for group in arguments.children:
        for argument in group.children:
            for part in argument.descendants():
                by_form[part.form].append(part)
    continued: set[int] = set()

    def pair(argument: Subtree, returned: Subtree) -> list[tuple[int, int]]:
        pairs = [pair for pair in zip(argument.slots, returned.slots, strict=True) if min(pair) >= 0]
        return pairs if all(specs[slot].shape == avals[output].shape for slot, output in pairs) else []

    def rank(pairs: list[tuple[int, int]]) -> tuple[bool, bool]:
        """Prefer the argument that the outputs come from, as a student to its teacher, and then an unmatched one."""
        sources = [(lineages[output], slot) for slot, output in pairs]
        flows = any(lineage is not None and lineage.position == slot for lineage, slot in sources)
        first_slot, _ = pairs[0]
        return not flows, first_slot in continued

    def match(returned: Subtree) -> Iterator[tuple[int, int]]:
        if returned.form == "slot" and returned.slots[0] >= 0:
            output = returned.slots[0]
            # A lone array may be no state at all, so what the code or its type says of it stands.
            is_typed = bool(avals[output].sharding.mesh.explicit_axes)
            if not lineages[output] and (imposed[output] is not None or is_typed):
                return
        pairings = [pair(argument, returned) for argument in by_form[returned.form]]
        candidates = [pairs for pairs in pairings if pairs]
        if candidates:
            best = min(candidates, key=rank)
            continued.update(slot for slot, _ in best)
            yield from best
        else:
            for child in returned.children:
                yield from match(child)

    return match(result)
