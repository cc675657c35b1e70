"""`perfkit.shard_map`: `jax.shard_map` for functions that take and change NNX objects.

The arguments are flattened into arrays and rebuilt on each shard, and what the function changed is written back
afterwards. JAX wants the outputs' specs before it is known what the function changes. So the flat function returns one
list of arrays, a group, for each spec that an output could have.
"""

import functools
import re
from collections.abc import Callable
from typing import Any, NamedTuple, ParamSpec, TypeVar, overload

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


class _Outputs(NamedTuple):
    """What tracing the mapped function showed."""

    changes: Changes
    groups: list[list[int]]  # The numbers of the outputs in each group. The first group is the replicated one.
    varying: set[int]  # The outputs that JAX knows to differ between devices.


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

    Returns:
        A function that takes and returns global arrays. Without `fn`, a decorator that makes one.

    Raises:
        TypeError: `mesh` is not a mesh, or `fn` is not callable.
        ValueError: In a call, a spec does not fit its array, or a replicated output differs between devices.

    Example:
        >>> import jax
        >>> import jax.numpy as jnp
        >>> from jax.sharding import PartitionSpec as P
        >>> import perfkit
        >>> mesh = perfkit.DistributedUtils.create_mesh((4,), ("data",))
        >>> @perfkit.shard_map(mesh=mesh, in_specs=P("data"), out_specs=P())
        ... def total(rows):
        ...     return jax.lax.psum(rows.sum(), "data")
        >>> float(total(jnp.arange(8.0)))
        28.0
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
    specs = _input_specs(call, mesh, in_specs)
    group_specs = list(dict.fromkeys([PartitionSpec(), *specs.values(), *_declared_specs(out_specs, mesh)]))
    traced: _Outputs | None = None

    def flat(*shards: Any) -> tuple[list[Any], ...]:
        nonlocal traced
        given = dict(zip(specs, shards, strict=True))
        arrays = [given.get(n, array) for n, array in enumerate(call.arrays)]
        (args, kwargs), objects = unflatten(call.graph, arrays)
        result = fn(*args, **kwargs)
        walker = Walker(objects, arrays)
        changes, slots = find_changes(call.graph, walker.graph(result), 0)
        outputs = [walker.arrays[slot] for slot in slots]
        chosen = _output_specs(call, changes, specs, out_specs)

        groups = []
        grouped_outputs = []
        for spec in group_specs:
            group = [n for n in range(len(outputs)) if chosen.get(n, PartitionSpec()) == spec]
            groups.append(group)
            grouped_outputs.append([outputs[n] for n in group])
        if traced is None:
            traced = _Outputs(changes, groups, set())
        traced.varying.update(n for n, output in enumerate(outputs) if compat.varies(output))
        return tuple(grouped_outputs)

    flat.__name__ = getattr(fn, "__name__", type(fn).__name__)
    flat.__qualname__ = flat.__name__
    inputs = _inputs(call, mesh, specs)
    mapped = jax.shard_map(
        flat,
        mesh=_shardings.as_traced(mesh),
        in_specs=tuple(specs.values()),
        out_specs=tuple(group_specs),
        check_vma=check_vma,
    )
    try:
        results = mapped(*inputs)
    except ValueError as error:
        if traced is not None:
            _name_outputs(error, call, traced)
        raise

    assert traced is not None  # `flat` is a new function, so JAX has had to trace it.
    by_number: dict[int, Any] = {}
    for group, arrays in zip(traced.groups, results, strict=True):
        by_number.update(zip(group, arrays, strict=True))
    check_mutable(traced.changes, call.objects)
    return apply_changes(traced.changes, [by_number[n] for n in range(len(by_number))], call.objects)


def _input_specs(call: Call, mesh: Mesh, in_specs: Any) -> dict[int, PartitionSpec]:
    """The spec of each input, by position. A Python number without a spec is no input, and stays concrete."""
    specs = {}
    for path, position, spec in spread_over_arguments(in_specs, call, (), SPEC_ENTRIES, "in_specs"):
        array = call.arrays[position]
        if spec is not None or KINDS[type(array)] is Kind.ARRAY:
            specs[position] = fit_spec(spec or PartitionSpec(), np.shape(array), mesh, call.label(path)).spec
    return specs


def _declared_specs(out_specs: Any, mesh: Mesh) -> list[PartitionSpec]:
    """Every spec that `out_specs` holds, checked against the mesh."""
    entries = []
    for entry in prefix_entries(out_specs).values():
        if nnx.is_state_sharding(entry):
            entries.extend(entry.shardings)
        else:
            entries.append(entry)
    specs = [entry for entry in entries if isinstance(entry, PartitionSpec)]
    for spec in specs:
        _shardings.check_axes(spec, mesh, "The result")
    return specs


def _inputs(call: Call, mesh: Mesh, specs: dict[int, PartitionSpec]) -> list[Any]:
    """The arrays that have specs. On Explicit axes JAX moves nothing unasked, so there they are moved first."""
    if not _shardings.as_traced(mesh).explicit_axes:
        return [call.arrays[n] for n in specs]
    move = jax.device_put if tracing.is_top_level() else _shardings.constrain
    return [move(call.arrays[n], NamedSharding(mesh, spec)) for n, spec in specs.items()]


def _result_label(path: KeyPath) -> str:
    return f"result{path_text(path)}"


def _output_specs(
    call: Call, changes: Changes, specs: dict[int, PartitionSpec], out_specs: Any
) -> dict[int, PartitionSpec]:
    """The spec of each output, by number: from `out_specs`, or for a variable, the one that it came with."""
    parts = parts_of(Graph(changes.result, table_of_outputs(changes, call.graph)))
    declared = spread_prefix(out_specs, parts, SPEC_ENTRIES, "out_specs", _result_label)
    chosen = {output: spec for _, output, spec in declared if spec is not None}
    return chosen | {output: specs[n] for n, output in replacements(changes, call.graph) if n in specs}


def _name_outputs(error: Exception, call: Call, traced: _Outputs) -> None:
    """Rewrite JAX's message, which names places in the groups, to name the user's variables and results."""
    if not error.args or not isinstance(error.args[0], str):
        return
    message = error.args[0]
    changes = traced.changes
    parts = parts_of(Graph(changes.result, table_of_outputs(changes, call.graph)))
    labels = {part.position: _result_label(path) for path, part in parts if type(part) is Slot}
    labels |= {output: call.label_of(n) for n, output in replacements(changes, call.graph)}

    def rename(match: re.Match[str]) -> str:
        word, group, index = match.groups()
        outputs = traced.groups[int(group)]
        if index:
            outputs = [outputs[int(index)]]
        name = "an output"
        if len(outputs) == 1:
            name = labels.get(outputs[0], "a new attribute")
        if word == "out_specs":
            return f"the spec of {name}"
        return name

    error.args = (re.sub(r"(out_specs|output)\[(\d+)\](?:\[(\d+)\])?", rename, message), *error.args[1:])
    if "replicat" in message:
        replicated = [n for n in traced.groups[0] if n in labels]
        suspects = [labels[n] for n in replicated if n in traced.varying or not traced.varying]
        error.add_note(
            f"{', '.join(suspects[:8])} must be the same on every device. Average with jax.lax.pmean, or give a layer "
            "such as BatchNorm its axis_name."
        )
