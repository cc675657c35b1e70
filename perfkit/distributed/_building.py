"""Running the function that makes a state, so that its arrays are created in their shards.

The function is traced into a `Recipe`, the rules give each output a sharding, and one program computes them all. No
device ever holds the whole state. A function that needs concrete values runs eagerly instead, and is sharded after.
"""

import contextlib
from collections.abc import Callable, Mapping
from typing import Any

import jax
import jax.extend
import numpy as np
from jax.sharding import Mesh

from perfkit import _report
from perfkit._compat import arrays, jaxprs, layouts, nnx, rebinding, safe_compile
from perfkit._compat.deferred import Deferred
from perfkit.cache import portable_digest
from perfkit.distributed import _agreement, _meshes, _placing, _rules, _shardings, _transfer
from perfkit.distributed._agreement import open_channel
from perfkit.distributed._annotations import Sightings
from perfkit.distributed._meshes import using_mesh, without_mesh
from perfkit.distributed._placing import place_state
from perfkit.distributed._rules import resolve_rules
from perfkit.distributed._shardings import canonical_sharding
from perfkit.errors import RankError
from perfkit.state import NeedsValuesError, Recipe, instantiate, template_of_function

_SAME_STATE = "Build the state from the same seed and files on every rank."


def build_on_mesh(make: Callable[[], Any], mesh: Mesh, rules: Any) -> Any:
    """The state that `make` returns, split over `mesh` by `rules`."""
    try:
        recipe, traced_mesh, sightings = trace_recipe(make, mesh)
    except NeedsValuesError as error:
        cause = str(error)
    else:
        template = recipe.template
        with using_mesh(mesh):
            shardings = resolve_rules(template.graph, template.leaves, mesh, rules, sightings)
        return instantiate(template, make_leaves(recipe, dict(enumerate(shardings)), traced_mesh))
    state = _placing.shard(run_recipe_eagerly(make, mesh), mesh, rules)
    _report.log.warning(
        "%s needs concrete values (%s), so the whole state was built in one place before it was sharded.",
        getattr(make, "__name__", "The function that makes the state"),
        cause,
    )
    return state


def recipe_of(make: Callable[[], Any]) -> Recipe:
    """Trace `make`, keeping the layouts that it gives its arrays. Raises `NeedsValuesError`."""
    recipe = template_of_function(make)
    leaves = recipe.template.leaves
    for position, (sharding, layout) in zip(recipe.positions, layouts.of_outputs(recipe.jaxpr), strict=True):
        leaf = leaves[position]
        if layout is None or arrays.is_key(leaf):
            continue
        sharding = canonical_sharding(sharding)
        if sharding is None:
            sharding = _shardings.placement_of(leaf)
        if sharding is None or not _shardings.has_devices(sharding):  # JAX takes no layout without devices.
            sharding = jax.sharding.make_single_device_sharding(_shardings.default_device())
        leaves[position] = leaf.update(sharding=layouts.placement(sharding, layout))
    return recipe


def trace_recipe(make: Callable[[], Any], mesh: Mesh) -> tuple[Recipe, Mesh, Sightings]:
    """`recipe_of` under `mesh`, with Auto axes if `make` allows them. Raises `NeedsValuesError`.

    Also returns the mesh that it was traced under, and the annotations that it applied.
    """
    failures = []
    # On Explicit axes each weight would first be made whole on every device, unless the code says otherwise.
    for traced_mesh in dict.fromkeys([_meshes.with_auto_axes(mesh), mesh]):
        try:
            # Flax must not shard eagerly: the rules decide, and their errors name the array that does not fit.
            with using_mesh(traced_mesh), nnx.without_eager_sharding() as sightings:
                return recipe_of(make), traced_mesh, sightings
        except NeedsValuesError as error:
            failures.append(error)
    raise failures[-1]


def run_recipe_eagerly(make: Callable[[], Any], mesh: Mesh) -> Any:
    """Call `make`, in the host's memory if JAX has its CPU backend and the function needs no mesh."""
    on_host: contextlib.AbstractContextManager[Any] = contextlib.nullcontext()
    if "cpu" in jax.extend.backend.backends():
        on_host = jax.default_device(jax.local_devices(backend="cpu")[0])
    try:
        with without_mesh(), on_host, nnx.without_eager_sharding():
            return make()
    except (ValueError, RuntimeError) as error:
        if "mesh" not in str(error):
            raise
    with using_mesh(mesh), nnx.without_eager_sharding():
        return make()


def make_leaves(recipe: Recipe, shardings: Mapping[int, Any], traced_mesh: Mesh | None) -> list[Any]:
    """The recipe's leaves, with new values at the positions in `shardings`. Nothing else is computed.

    A sharding of None is the default device for an array of JAX's, and leaves any other value where it is.
    `traced_mesh` is the shardings' mesh, with the axis types that the recipe was traced under.
    """
    graph = recipe.template.graph
    leaves = list(recipe.template.leaves)
    with using_mesh(traced_mesh):
        wanted = _rules.own_layouts(graph, leaves)

    computed = {}  # For each leaf that a program computes, the number of its output.
    copied = {}  # For each that is only put in place, its value.
    constants = jaxprs.constant_outputs(recipe.jaxpr) if recipe.positions else []
    for output, (position, loaded) in enumerate(zip(recipe.positions, constants, strict=True)):
        if position not in shardings:
            continue
        if loaded is None or arrays.is_key(leaves[position]) or not np.ndim(loaded):
            computed[position] = output
        elif isinstance(loaded, Deferred) or shardings[position] is None:
            copied[position] = loaded
        else:  # Pretrained weights go from the host to their shards. In a program, every device would get all.
            leaves[position] = np.asarray(loaded).astype(leaves[position].dtype, copy=False)

    given: list[Any] = [None] * len(leaves)
    for position, sharding in shardings.items():
        if position in computed or position in copied:
            continue
        given[position] = sharding
        if sharding is None and isinstance(leaves[position], jax.Array):
            (leaves[position],) = _transfer.put_arrays([leaves[position][...]], [None])
        elif sharding is None and isinstance(leaves[position], np.ndarray):
            leaves[position] = leaves[position].copy()
    leaves = place_state(graph, leaves, given, "state", wanted_layouts=wanted)

    # One at a time, since each may have to be read first.
    for position in sorted(copied, key=lambda position: getattr(copied[position], "serial", 0)):
        host = [np.asarray(copied[position]).astype(leaves[position].dtype, copy=False)]
        (array,) = _transfer.put_arrays(host, [shardings[position]])
        leaves[position] = _transfer.in_layout(array, wanted[position])

    made = _compute(recipe, list(computed.values()), [shardings[position] for position in computed], traced_mesh)
    for position in reversed(computed):
        # JAX 0.10 fails on some programs that are asked for the layouts of several outputs.
        array = _transfer.in_layout(made.pop(), wanted[position])
        if traced_mesh is not None and traced_mesh != shardings[position].mesh:
            array = arrays.on_equal_sharding(array, shardings[position])
        leaves[position] = array
    return leaves


def _compute(recipe: Recipe, outputs: list[int], shardings: list[Any], mesh: Mesh | None) -> list[Any]:
    """Compute these outputs of the recipe in one program, under the `mesh` that it was traced under."""
    if not outputs:
        return []

    def init() -> list[Any]:
        results = jax.extend.core.jaxpr_as_fun(recipe.jaxpr)()
        return [results[output] for output in outputs]

    if mesh is None:
        made = _compile(jax.jit(init), recipe, None)()
        for number, sharding in enumerate(shardings):
            if sharding is not None:
                (made[number],) = _transfer.put_arrays([made[number]], [sharding])
        return made
    with using_mesh(mesh):
        jitted = jax.jit(init, out_shardings=[sharding.update(mesh=mesh) for sharding in shardings])
        return _compile(jitted, recipe, mesh)()


def _compile(jitted: Any, recipe: Recipe, mesh: Mesh | None) -> Any:
    traced = jitted.trace()
    rebinding.check_same_types(recipe.jaxpr, traced.jaxpr)
    lowered = traced.lower()
    if mesh is not None:
        _check_same_program(lowered, mesh)
    return safe_compile.compile_safely(lowered)


def _check_same_program(lowered: Any, mesh: Mesh) -> None:
    channel = open_channel("values", _agreement.ranks_of(mesh.devices.flat))
    if channel is None:
        return
    with channel.together("making the state"):
        difference = channel.compare({"the program": portable_digest(lowered)}, show_values=False)
        if difference:
            raise RankError(f"The ranks would make different states: {difference}. {_SAME_STATE}")
