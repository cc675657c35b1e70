"""Running the function that makes a state, so that its arrays are born in their shards."""

import contextlib
from collections.abc import Callable
from typing import Any

import jax
import jax.extend
import numpy as np
from jax.sharding import Mesh

from perfkit import _report
from perfkit._compat import arrays, jaxprs, nnx, safe_compile
from perfkit.cache import _artifact
from perfkit.distributed import _agreement, _meshes, _placing, _rules
from perfkit.errors import RankError
from perfkit.state import _abstract
from perfkit.state._abstract import NeedsValuesError, Recipe

_SAME_STATE = "Build the state from the same seed and files on every rank."


def trace(make: Callable[[], Any], mesh: Mesh) -> tuple[Recipe, Mesh]:
    """Also gives the mesh that it was traced under. Raises `NeedsValuesError`."""
    failures = []
    # On Explicit axes each weight would first be made whole on every device, unless the code says otherwise.
    for form in dict.fromkeys([_meshes.with_auto_axes(mesh), mesh]):
        try:
            with _meshes.using(form), nnx.without_eager_sharding():  # The rules decide, and name what does not fit.
                return _abstract.of_function(make), form
        except NeedsValuesError as error:
            failures.append(error)
    raise failures[-1]


def run_eagerly(make: Callable[[], Any], mesh: Mesh) -> Any:
    """In the host's memory, if JAX has its CPU backend and the function needs no mesh."""
    host = jax.local_devices(backend="cpu")[0] if "cpu" in jax.extend.backend.backends() else None
    try:
        with (
            _meshes.suspended(),
            jax.default_device(host) if host else contextlib.nullcontext(),
            nnx.without_eager_sharding(),
        ):
            return make()
    except (ValueError, RuntimeError) as error:
        if "mesh" not in str(error):
            raise
    with _meshes.using(mesh), nnx.without_eager_sharding():
        return make()


def build(make: Callable[[], Any], mesh: Mesh, rules: Any) -> Any:
    try:
        recipe, form = trace(make, mesh)
    except NeedsValuesError as error:
        cause = str(error)
    else:
        return _run(recipe, form, mesh, rules)
    state = _placing.shard(run_eagerly(make, mesh), mesh, rules)
    _report.log.warning(
        "%s needs concrete values (%s), so the whole state was built in one place before it was sharded.",
        getattr(make, "__name__", "The function that makes the state"),
        cause,
    )
    return state


def _run(recipe: Recipe, form: Mesh, mesh: Mesh, rules: Any) -> Any:
    graph, leaves = recipe.template.graph, list(recipe.template.leaves)
    with _meshes.using(mesh):
        shardings = _rules.resolve(graph, leaves, mesh, rules)
    computed = {}
    for output, (position, loaded) in enumerate(
        zip(recipe.positions, jaxprs.constant_outputs(recipe.jaxpr), strict=True)
    ):
        if loaded is None or arrays.is_key(leaves[position]) or not np.ndim(loaded):
            computed[position] = output
        else:  # Pretrained weights go from the host to their shards. In a program, every device would get all.
            leaves[position] = np.asarray(loaded).astype(leaves[position].dtype, copy=False)
    leaves = _placing.place(graph, leaves, [None if n in computed else s for n, s in enumerate(shardings)], "state")

    def init() -> list[Any]:
        outputs = jax.extend.core.jaxpr_as_fun(recipe.jaxpr)()
        return [outputs[output] for output in computed.values()]

    with _meshes.using(form):
        lowered = jax.jit(init, out_shardings=[shardings[n].update(mesh=form) for n in computed]).lower()
        _check_same_program(lowered, mesh)
        made = safe_compile.compile_safely(lowered)()
    for position, array in zip(computed, made, strict=True):
        leaves[position] = array if form == mesh else arrays.on_equal_sharding(array, shardings[position])
    return _abstract.instantiate(recipe.template, leaves)


def _check_same_program(lowered: Any, mesh: Mesh) -> None:
    if channel := _agreement.channel("values", _agreement.ranks_of(mesh.devices.flat)):
        with channel.together("making the state"):
            if difference := channel.compare({"the program": _artifact.portable_digest(lowered)}, show_values=False):
                raise RankError(f"The ranks would make different states: {difference}. {_SAME_STATE}")
