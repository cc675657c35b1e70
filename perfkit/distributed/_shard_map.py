"""`perfkit.shard_map`."""

import functools
import re
from collections.abc import Callable
from typing import Any, ParamSpec, TypeVar, overload

import jax
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from perfkit._compat import arrays as compat
from perfkit._compat import nnx, tracing
from perfkit.distributed import _shardings
from perfkit.distributed._meshes import check_mesh
from perfkit.distributed._rules import SPEC_ENTRIES, prefix_entries, spread_over_arguments, spread_prefix
from perfkit.distributed._shardings import fit_spec
from perfkit.state import (
    KINDS,
    Call,
    Changes,
    Graph,
    KeyPath,
    Kind,
    Slot,
    Walker,
    apply_changes,
    check_mutable,
    find_changes,
    parts_of,
    path_text,
    positional_names,
    replacements,
    table_of_outputs,
    unflatten,
)

P = ParamSpec("P")
R = TypeVar("R")


@overload
def shard_map(
    fn: Callable[P, R], *, mesh: Mesh, in_specs: Any, out_specs: Any, check_vma: bool = True
) -> Callable[P, R]: ...
@overload
def shard_map(
    fn: None = None, *, mesh: Mesh, in_specs: Any, out_specs: Any, check_vma: bool = True
) -> Callable[[Callable[P, R]], Callable[P, R]]: ...
def shard_map(fn: Any = None, *, mesh: Mesh, in_specs: Any, out_specs: Any, check_vma: bool = True) -> Any:
    """`jax.shard_map` for functions of NNX objects, Equinox modules and pytrees. It works as a decorator too.

    NNX objects are updated in place, and each variable leaves with the spec that it came with.

    Args:
        fn: Runs on each device's part of the arguments, and may use collectives over the mesh's axes.
        mesh: Its axes may be Auto or Explicit.
        in_specs: A `PartitionSpec` for all arguments, or one entry for each: a spec, a pytree prefix of specs or an
            `nnx.StateSharding`. Under None, arrays are replicated and Python numbers stay concrete.
        out_specs: The same for the result.
        check_vma: Have JAX check that what a spec calls replicated is the same on every device.
    """
    check_mesh(mesh)
    if fn is None:
        return functools.partial(shard_map, mesh=mesh, in_specs=in_specs, out_specs=out_specs, check_vma=check_vma)
    if not callable(fn):
        raise TypeError(f"perfkit.shard_map takes a function, not a {type(fn).__name__}.")
    names = positional_names(fn)

    @functools.wraps(fn, updated=())
    def mapped(*args: Any, **kwargs: Any) -> Any:
        return _run(fn, Call(args, kwargs, names), mesh, in_specs, out_specs, check_vma)

    return mapped


def _run(fn: Callable[..., Any], call: Call, mesh: Mesh, in_specs: Any, out_specs: Any, check_vma: bool) -> Any:
    specs: dict[int, PartitionSpec] = {}
    for path, n, spec in spread_over_arguments(in_specs, call, (), SPEC_ENTRIES, "in_specs"):
        if spec is not None or KINDS[type(call.arrays[n])] is Kind.ARRAY:
            specs[n] = fit_spec(spec or PartitionSpec(), np.shape(call.arrays[n]), mesh, call.label(path)).spec
    # JAX wants the outputs' specs before it is known what the function changes. So outputs are grouped by spec.
    declared = [spec for entry in prefix_entries(out_specs).values() for spec in _specs_in(entry)]
    for spec in declared:
        _shardings.check_axes(spec, mesh, "The result")
    groups = list(dict.fromkeys([PartitionSpec(), *specs.values(), *declared]))
    seen: list[tuple[Changes, list[list[int]]]] = []
    varying: set[int] = set()

    def flat(*shards: Any) -> tuple[list[Any], ...]:
        given = dict(zip(specs, shards, strict=True))
        arrays = [given.get(n, array) for n, array in enumerate(call.arrays)]
        (args, kwargs), objects = unflatten(call.graph, arrays)
        result, walker = fn(*args, **kwargs), Walker(objects, arrays)
        changes, outputs = find_changes(call.graph, walker.graph(result), 0)
        chosen = _output_specs(call, changes, specs, out_specs)
        members = [[n for n in range(len(outputs)) if chosen.get(n, PartitionSpec()) == group] for group in groups]
        varying.update(n for n, slot in enumerate(outputs) if compat.varies(walker.arrays[slot]))
        seen.append((changes, members))
        return tuple([[walker.arrays[outputs[n]] for n in member] for member in members])

    flat.__name__ = flat.__qualname__ = getattr(fn, "__name__", type(fn).__name__)
    inputs = [call.arrays[n] for n in specs]
    if _shardings.as_traced(mesh).explicit_axes:  # There JAX moves nothing unasked.
        move = jax.device_put if tracing.is_top_level() else _shardings.constrain
        inputs = [move(array, NamedSharding(mesh, spec)) for array, spec in zip(inputs, specs.values(), strict=True)]
    mapped = jax.shard_map(
        flat, mesh=_shardings.as_traced(mesh), in_specs=(*specs.values(),), out_specs=(*groups,), check_vma=check_vma
    )
    try:
        results = mapped(*inputs)
    except ValueError as error:
        if seen:
            _name_outputs(error, call, *seen[0], varying)
        raise
    changes, members = seen[0]
    outputs = {
        n: array
        for member, arrays in zip(members, results, strict=True)
        for n, array in zip(member, arrays, strict=True)
    }
    check_mutable(changes, call.objects)
    return apply_changes(changes, [outputs[n] for n in range(len(outputs))], call.objects)


def _specs_in(entry: Any) -> list[PartitionSpec]:
    found = entry.shardings if nnx.is_state_sharding(entry) else [entry]
    return [spec for spec in found if isinstance(spec, PartitionSpec)]


def _result_label(path: KeyPath) -> str:
    return f"result{path_text(path)}"


def _output_specs(
    call: Call, changes: Changes, specs: dict[int, PartitionSpec], out_specs: Any
) -> dict[int, PartitionSpec]:
    parts = parts_of(Graph(changes.result, table_of_outputs(changes, call.graph)))
    declared = spread_prefix(out_specs, parts, SPEC_ENTRIES, "out_specs", _result_label)
    chosen = {output: spec for _, output, spec in declared if spec is not None}
    return chosen | {output: specs[n] for n, output in replacements(changes, call.graph) if n in specs}


def _name_outputs(error: Exception, call: Call, changes: Changes, members: list[list[int]], varying: set[int]) -> None:
    """JAX's message names places in our groups."""
    parts = parts_of(Graph(changes.result, table_of_outputs(changes, call.graph)))
    labels = {part.position: _result_label(path) for path, part in parts if type(part) is Slot}
    labels |= {output: call.label_of(n) for n, output in replacements(changes, call.graph)}

    def rename(match: re.Match[str]) -> str:
        outputs = members[int(match[2])]
        outputs = [outputs[int(match[3])]] if match[3] else outputs
        named = [labels.get(output, "a new attribute") for output in outputs]
        return ("the spec of " if match[1] == "out_specs" else "") + (named[0] if len(named) == 1 else "an output")

    if not error.args or not isinstance(message := error.args[0], str):
        return
    error.args = (re.sub(r"(out_specs|output)\[(\d+)\](?:\[(\d+)\])?", rename, message), *error.args[1:])
    if "replicat" in message:
        suspects = [labels[n] for n in members[0] if n in labels and (n in varying or not varying)]
        error.add_note(
            f"{', '.join(suspects[:8])} must be the same on every device. Average with jax.lax.pmean, or give a layer "
            "such as BatchNorm its axis_name."
        )
