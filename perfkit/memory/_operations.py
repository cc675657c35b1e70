"""A jaxpr as one flat list of operations, of which any part can be run.

`listing_of` inlines nested calls and gives every variable a `Value` of its own, also where JAX shares one jaxpr between
several calls. `needed_for`, `sources_of` and `derived_from` follow the data flow in that list, and `run` evaluates a
selection of it. An operation remembers the checkpoints that it was in, and `run` puts it back into them.
"""

import collections
import itertools
from collections.abc import Callable, Collection, Iterable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import jax

from perfkit._compat import arrays, jaxprs, locations, rebinding


@dataclass(eq=False)
class Value:
    """A variable or a constant of a listing. Values are compared by identity."""

    aval: Any
    constant: Any = None  # A literal, or an array that the function closes over.


@dataclass(eq=False)
class Region:
    """One call of `jax.checkpoint`."""

    policy: Any
    prevent_cse: bool = True


@dataclass(eq=False)
class FlatOperation:
    """One equation of a listing, with `Value`s for its operands and results."""

    eqn: Any
    inputs: list[Value]
    outputs: list[Value]
    callers: tuple[Any, ...] = ()  # The equations that it was taken out of, outermost first.
    regions: tuple[Region, ...] = ()  # The checkpoints that it is in, outermost first.
    function: Callable[..., Any] | None = None  # What an operation without `eqn` runs. It has one result.

    @property
    def name(self) -> str:
        return self.eqn.primitive.name

    @property
    def has_effects(self) -> bool:
        return self.function is None and jaxprs.has_effects(self.eqn)

    def apply(self, operands: list[Any]) -> list[Any]:
        """Run the operation, and return its results."""
        if self.function is not None:
            return [self.function(*operands)]
        return jaxprs.bind(self.eqn, operands)

    def describe(self) -> str:
        """Its name and its place in the user's code, for errors."""
        name = self.name.removesuffix("_call")
        places = (locations.location(eqn) for eqn in (self.eqn, *reversed(self.callers)))
        place = next(filter(None, places), "an unknown line")
        return f"{name} at {place}"


@dataclass(eq=False)
class Listing:
    """A jaxpr with its nested calls inlined."""

    inputs: list[Value]
    operations: list[FlatOperation] = field(default_factory=list)
    outputs: list[Value] = field(default_factory=list)


Values = dict[Value, Any]


def is_on_host(constant: Any) -> bool:
    """Whether `constant` is a Python number or a NumPy array, which can be read while tracing."""
    return isinstance(constant, (int, float, *arrays.HOST_ARRAY_TYPES))


def listing_of(jaxpr: Any, *, opens_remat: bool, opens: Collection[Any] = ()) -> Listing:
    """Flatten `jaxpr` into a `Listing`.

    Calls of `jit` are always inlined, those of `checkpoint` with `opens_remat`, and those of `custom_jvp` if
    their body is in `opens`.
    """
    listing = Listing([Value(variable.aval) for variable in jaxprs.open_jaxpr(jaxpr).invars])

    def add(body: Any, inputs: list[Value], callers: tuple[Any, ...], regions: tuple[Region, ...]) -> list[Value]:
        opened = jaxprs.open_jaxpr(body)
        values = dict(zip(opened.invars, inputs, strict=True))
        for variable, constant in zip(opened.constvars, getattr(body, "consts", ()), strict=True):
            values[variable] = Value(variable.aval, constant)

        def read(atom: Any) -> Value:
            if jaxprs.is_literal(atom):
                return Value(atom.aval, atom.val)
            return values[atom]

        for eqn in opened.eqns:
            operands = [read(atom) for atom in eqn.invars]
            if callers:
                eqn = locations.within(eqn, callers[-1])
            if jaxprs.is_plain_jit(eqn):
                results = add(eqn.params["jaxpr"], operands, (*callers, eqn), regions)
            elif any(eqn.params.get("call_jaxpr") is chosen for chosen in opens):
                results = add(eqn.params["call_jaxpr"], operands, (*callers, eqn), regions)
            elif opens_remat and jaxprs.is_remat(eqn) and not eqn.params["differentiated"]:
                region = Region(eqn.params["policy"], eqn.params["prevent_cse"] is not False)
                results = add(eqn.params["jaxpr"], operands, (*callers, eqn), (*regions, region))
            else:
                results = [Value(variable.aval) for variable in eqn.outvars]
                listing.operations.append(FlatOperation(eqn, operands, results, callers, regions))
            values.update(zip(eqn.outvars, results, strict=True))
        return [read(atom) for atom in opened.outvars]

    listing.outputs = add(jaxpr, listing.inputs, (), ())
    return listing


@dataclass(frozen=True)
class Substitute:
    """A replacement for one operand of an operation: `value`, or `function(value, index)` for a microbatch."""

    operation: FlatOperation
    position: int
    value: Value
    function: Callable[[Any, Any], Any] | None = None


def substituted(
    operations: Sequence[FlatOperation], substitutes: Iterable[Substitute], index: Value
) -> list[FlatOperation]:
    """A copy of `operations` with the substitutes as operands. `index` stands for the microbatch's number."""
    by_operation = collections.defaultdict(list)
    for substitute in substitutes:
        by_operation[substitute.operation].append(substitute)
    result = []
    for operation in operations:
        inputs = list(operation.inputs)
        for substitute in by_operation.get(operation, ()):
            operand = substitute.value
            if substitute.function is not None:
                operand = Value(inputs[substitute.position].aval)
                sources = [substitute.value, index]
                result.append(FlatOperation(None, sources, [operand], (), operation.regions, substitute.function))
            inputs[substitute.position] = operand
        result.append(replace(operation, inputs=inputs))
    return result


def needed_for(
    operations: Sequence[FlatOperation],
    wanted: Iterable[Value],
    given: Collection[Value] = (),
    *,
    with_effects: bool = False,
) -> list[FlatOperation]:
    """The operations that compute `wanted`, if the values in `given` are at hand."""
    missing = {value for value in wanted if value not in given}
    needed = []
    for operation in reversed(operations):
        if not missing.isdisjoint(operation.outputs) or (with_effects and operation.has_effects):
            needed.append(operation)
            missing.update(value for value in operation.inputs if value not in given)
    return needed[::-1]


def sources_of(
    operations: Sequence[FlatOperation], wanted: Collection[Value], given: Collection[Value] = ()
) -> set[Value]:
    """`wanted` and every value that it is computed from, as far back as `given`."""
    return {*wanted, *(value for operation in needed_for(operations, wanted, given) for value in operation.inputs)}


def derived_from(operations: Sequence[FlatOperation], sources: Iterable[Value]) -> set[Value]:
    """`sources` and every value that is computed from one."""
    found = set(sources)
    for operation in operations:
        if not found.isdisjoint(operation.inputs):
            found.update(operation.outputs)
    return found


def run(operations: Sequence[FlatOperation], given: Values, wanted: Sequence[Value], depth: int = 0) -> list[Any]:
    """Evaluate `operations`, each under its checkpoints again. A value in `given` is never overwritten."""
    values = dict(given)
    last_reads = {value: n for n, operation in enumerate(operations) for value in operation.inputs}
    last_reads.update(dict.fromkeys(wanted, len(operations)))

    def read(value: Value) -> Any:
        if value.constant is None or value in values:
            return values[value]
        return value.constant

    def write(outputs: Sequence[Value], results: Sequence[Any]) -> None:
        for output, result in zip(outputs, results, strict=True):
            values.setdefault(output, result)

    end = 0
    for regions, group in itertools.groupby(operations, lambda operation: operation.regions[depth : depth + 1]):
        members = list(group)
        end += len(members)
        if regions:
            kept = [value for member in members for value in member.outputs if last_reads.get(value, -1) >= end]
            write(kept, _run_region(regions[0], members, values, kept, depth))
            continue
        for member in members:
            results = member.apply([read(value) for value in member.inputs])
            _check_dtypes(member, results)
            write(member.outputs, results)
    return [read(value) for value in wanted]


def _check_dtypes(operation: FlatOperation, results: Sequence[Any]) -> None:
    if operation.function is not None:
        return
    for value, result in zip(operation.outputs, results, strict=True):
        traced = getattr(value.aval, "dtype", None)
        found = getattr(result, "dtype", traced)
        if found != traced:
            raise rebinding.changed_type_error(operation.eqn, [traced], [found])


def _run_region(
    region: Region, members: list[FlatOperation], values: Values, kept: list[Value], depth: int
) -> list[Any]:
    """Run `members` in one `jax.checkpoint`, and return the values in `kept`."""
    used = {value: values[value] for member in members for value in member.inputs + member.outputs if value in values}
    body = jax.checkpoint(
        lambda: run(members, used, kept, depth + 1), policy=region.policy, prevent_cse=region.prevent_cse
    )
    return body()


def trace_beside(eqn: Any, function: Callable[..., Any], *avals: Any) -> Any:
    """The jaxpr of `function` for arguments of these types, with the mesh and the named axes that `eqn` has."""
    traced = None

    def trace() -> None:
        nonlocal traced
        with eqn.ctx.manager:
            traced = jax.make_jaxpr(function)(*avals)

    outer = jax.sharding.get_abstract_mesh()
    with eqn.ctx.manager:
        inner = jax.sharding.get_abstract_mesh()
    entered = set(inner.manual_axes) - set(outer.manual_axes)
    if not entered:
        trace()
        return traced

    # Only a `shard_map` names the axes and turns on the check of what varies along them.
    mesh = outer
    if outer.empty:
        mesh = inner.update_axis_types(dict.fromkeys(entered, jax.sharding.AxisType.Auto))
    varies = any(arrays.varies(aval) for aval in jax.tree.leaves(avals))
    jax.eval_shape(jax.shard_map(trace, mesh=mesh, in_specs=(), out_specs=None, axis_names=entered, check_vma=varies))
    return traced


def reached(jaxpr: Any, marks: Sequence[bool], passes: Callable[[Any, list[bool]], bool]) -> list[bool]:
    """Which outputs the marked inputs flow into, at any depth, through the equations that `passes` accepts.

    `passes` is also told which of an equation's operands are marked.
    """
    opened = jaxprs.open_jaxpr(jaxpr)
    marked = {variable for variable, mark in zip(opened.invars, marks, strict=True) if mark}

    def marks_of(atoms: Sequence[Any]) -> list[bool]:
        return [not jaxprs.is_literal(atom) and atom in marked for atom in atoms]

    for eqn in opened.eqns:
        if not any(marks_of(eqn.invars)):
            continue
        bodies = list(jaxprs.bodies(eqn))
        if not bodies and passes(eqn, marks_of(eqn.invars)):
            marked.update(eqn.outvars)
        for body, operands in bodies:
            results = _reached_in_loop(eqn, body, marks_of(operands), passes)
            marked.update(itertools.compress(eqn.outvars, results))
    return marks_of(opened.outvars)


def _reached_in_loop(eqn: Any, body: Any, marks: list[bool], passes: Callable[[Any, list[bool]], bool]) -> list[bool]:
    """`reached` for a body of `eqn`, repeated until a loop's carried values gain no more marks."""
    start = 0
    carried = 0
    if eqn.primitive.name == "scan":
        start, carried = jaxprs.scan_counts(eqn)
    elif eqn.primitive.name == "while":
        start = eqn.params["body_nconsts"]
        carried = len(eqn.outvars)
    while True:
        results = reached(body, marks, passes)
        fresh = [start + n for n in range(carried) if results[n] and not marks[start + n]]
        if not fresh:
            return results
        marks = [mark or n in fresh for n, mark in enumerate(marks)]
