"""`perfkit.load_weights`: filling a new state from a file or a run, one tensor at a time.

`like` is only traced, the source's header is matched with it, and then each tensor goes to its shards before the next
is read. Within a trace, as when a restore evaluates `init`, the tensors are `Deferred`, and so are read only if a
program needs them.
"""

import os
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NoReturn, TypeVar, overload

import jax
import jax.extend
import numpy as np
from jax.sharding import Mesh

from perfkit._checks import check_choice
from perfkit._compat import arrays, tracing
from perfkit._compat.deferred import Deferred, staged
from perfkit._report import log
from perfkit._text import listed, summary
from perfkit.checkpoint import (
    Derivation,
    EvaluatedLike,
    evaluate,
    initial_leaves,
    is_traced_for_restore,
    mesh_for,
    placements,
)
from perfkit.distributed import (
    Rules,
    in_jax_dtype,
    in_layout,
    own_layouts,
    own_shardings,
    place_state,
    put_arrays,
    together,
    using_mesh,
)
from perfkit.errors import CheckpointError, CheckpointMismatchError
from perfkit.state import instantiate
from perfkit.weights import _naming, _sources
from perfkit.weights._leaves import Leaf, leaves_of
from perfkit.weights._matching import Load, Matching, match_tensors
from perfkit.weights._naming import NameRules
from perfkit.weights._tensors import Tensor

T = TypeVar("T")


@dataclass(frozen=True)
class WeightsReport:
    """What `load_weights` did with each array.

    Attributes:
        loaded: The paths of the state that have the source's values, such as `"layers/0/kernel"`.
        initialized: Those that have the values of `like`.
        unused: The source's names that no path took.

    Example:
        >>> import jax.numpy as jnp
        >>> import perfkit
        >>> perfkit.save_weights({"body": jnp.ones(2), "old_head": jnp.ones(3)}, "model.safetensors")
        >>> like = {"body": jnp.zeros(2), "head": jnp.zeros(5)}
        >>> _, report = perfkit.load_weights(like, "model.safetensors", partial=True)
        >>> report
        WeightsReport(loaded=['body'], initialized=['head'], unused=['old_head'])
    """

    loaded: list[str]
    initialized: list[str]
    unused: list[str]


class _UnknownReport(WeightsReport):
    """The report of a source that cannot be read. An empty one would change a state that `init` builds by it."""

    def __init__(self, error: Exception) -> None:
        vars(self)["_error"] = error

    def __getattr__(self, name: str) -> NoReturn:
        if name in WeightsReport.__annotations__:
            raise vars(self)["_error"]
        raise AttributeError(name)

    def __repr__(self) -> str:
        return "WeightsReport(unknown)"


@overload
def load_weights(
    like: Callable[[], T],
    source: str | os.PathLike[str],
    *,
    at: str | int | None = None,
    step: int | None = None,
    names: NameRules | None = None,
    partial: bool = False,
    mesh: Mesh | None = None,
    rules: Rules = None,
) -> tuple[T, WeightsReport]: ...
@overload
def load_weights(
    like: T,
    source: str | os.PathLike[str],
    *,
    at: str | int | None = None,
    step: int | None = None,
    names: NameRules | None = None,
    partial: bool = False,
    mesh: Mesh | None = None,
    rules: Rules = None,
) -> tuple[T, WeightsReport]: ...
def load_weights(
    like: Any,
    source: str | os.PathLike[str],
    *,
    at: str | int | None = None,
    step: int | None = None,
    names: NameRules | None = None,
    partial: bool = False,
    mesh: Mesh | None = None,
    rules: Rules = None,
) -> tuple[Any, WeightsReport]:
    """Make a state with the structure of `like` and the weights of `source`.

    Tensors are read one at a time, and go straight to their shards. Floats are cast to the dtypes of `like`, and
    listed layers load into stacked ones and back. Inside the `init` of `Checkpointer.restore_or_init`, a resumed run
    reads no tensor.

    Args:
        like: A function that makes the state, which is only traced, or a state, real or abstract. It is left as it is.
        source: A safetensors file, a folder with one or with shards and their index, a run, or one step's folder.
        at: The path of the part of `source` to load, such as `"0"` for the model of a saved `(model, optimizer)`.
        step: Which step of a run. By default, the latest.
        names: A list of `(name in the file, path in the state)`, in which `{x}` stands for one part of a name. A
            third item is `"transpose"`, or a function of the NumPy array. Other names must equal their paths.
        partial: Initialise what the source lacks, or has in another shape, as `like` does.
        mesh: Split the arrays over this mesh. By default each is placed as `like` places it.
        rules: How to split them, as in `perfkit.shard`.

    Returns:
        The new state, and a `WeightsReport`.

    Raises:
        ValueError: `like` gives None.
        FileNotFoundError: There is no such source or step.
        CheckpointError: The source is damaged, or is not one of those kinds. A pickle is never read.
        CheckpointMismatchError: The source lacks a leaf of `like` or has it in another shape, a rule matches
            nothing, or two names lead to one path.

    Example:
        >>> import numpy as np
        >>> import safetensors.numpy
        >>> from flax import nnx
        >>> import perfkit
        >>> safetensors.numpy.save_file({"fc.weight": np.ones((3, 2), np.float16)}, "model.safetensors")
        >>> model, report = perfkit.load_weights(
        ...     lambda: nnx.Linear(2, 3, use_bias=False, rngs=nnx.Rngs(0)),
        ...     "model.safetensors",
        ...     names=[("fc.weight", "kernel", "transpose")],
        ... )
        >>> model.kernel.shape, model.kernel.dtype.name, report.loaded
        ((2, 3), 'float32', ['kernel'])
    """
    path = _sources.local_file(source, "source")
    _sources.check_at(at)
    check_choice("partial", partial, (True, False))
    name_rules = _naming.parse_rules(names, is_saving=False)
    mesh = mesh_for(mesh, rules)
    is_traced = not tracing.is_top_level()

    with together(() if is_traced or mesh is None else mesh.devices.flat):
        evaluated = evaluate(like, mesh)
        leaves = leaves_of(evaluated.template)
        if not evaluated.template.leaves and instantiate(evaluated.template, []) is None:
            raise ValueError("`like` gives None. If it is a function, it must return the state.")
        try:
            opened = _sources.subtree(_sources.open_source(path, step), at)
            matching = match_tensors(leaves, opened, name_rules, is_partial=partial)
        except (FileNotFoundError, CheckpointError) as error:
            if not is_traced_for_restore():
                raise
            log.warning("The run resumes without the weights that it began with: %s", summary(error))
            return _without_source(evaluated, error, mesh, rules), _UnknownReport(error)
        _check_initial_values(evaluated, matching.missing, opened.label)
        fill = _fill_traced if is_traced else _fill
        state = fill(evaluated, matching, mesh, rules)

    loaded = {load.leaf.position for load in matching.loads}
    report = WeightsReport(
        loaded=[leaf.name for leaf in leaves if leaf.position in loaded],
        initialized=[leaf.name for leaf in matching.missing],
        unused=matching.unused,
    )
    return state, report


def _check_initial_values(like: EvaluatedLike, missing: Sequence[Leaf], label: str) -> None:
    abstract = [leaf.name for leaf in missing if like.is_abstract(leaf.position)]
    if abstract:
        raise CheckpointMismatchError(
            f"{label} lacks {listed(abstract, 20)}, and an abstract `like` has no initial values. Pass the function "
            "that makes the state."
        )


def _fill(like: EvaluatedLike, matching: Matching, mesh: Mesh | None, rules: Rules) -> Any:
    """Read and place the tensors, and compute what is missing."""
    if like.eager_cause is not None:
        log.warning("`like` had to compute its weights, only for them to be replaced (%s).", like.eager_cause)
    template = like.template
    shardings = placements(template, like.mesh, rules, like.sightings)
    for position, leaf in enumerate(template.leaves):
        if mesh is None and isinstance(leaf, np.ndarray | np.generic):
            shardings[position] = None
    with using_mesh(like.mesh):
        layouts = own_layouts(template.graph, template.leaves)

    leaves = list(template.leaves)
    missing = {leaf.position: shardings[leaf.position] for leaf in matching.missing}
    derivation = _derivation_of(like, matching) if missing else None
    derived = () if derivation is None else derivation.indices
    independent = {position: sharding for position, sharding in missing.items() if position not in derived}
    for position, value in initial_leaves(like, independent).items():
        leaves[position] = value
    for load in matching.loads:
        position = load.leaf.position
        old = template.leaves[position]
        if _is_for_the_host(old, mesh):
            leaves[position] = _on_the_host(load.read(), old)
            continue
        (array,) = put_arrays([in_jax_dtype(load.read(), load.leaf.name)], [shardings[position]])
        leaves[position] = _typed_as(in_layout(array, layouts[position]), old)
    if derivation is not None:
        for position, value in derivation.computed(leaves, missing).items():
            leaves[position] = in_layout(value, layouts[position])
    return instantiate(template, leaves)


def _derivation_of(like: EvaluatedLike, matching: Matching) -> Derivation:
    loaded = {load.leaf.position for load in matching.loads}
    return Derivation(like, loaded, [leaf.position for leaf in matching.missing])


def _fill_traced(like: EvaluatedLike, matching: Matching, mesh: Mesh | None, rules: Rules) -> Any:
    """As `_fill`, but within a trace, where the arrays stand for what would be read."""
    template = like.template
    leaves = list(template.leaves)
    if any(leaf.position in like.recipe.positions for leaf in matching.missing):
        with using_mesh(like.traced_mesh):
            outputs = jax.extend.core.jaxpr_as_fun(like.recipe.jaxpr)()
        for position, output in zip(like.recipe.positions, outputs, strict=True):
            leaves[position] = output
    for load in matching.loads:
        leaf = load.leaf
        old = template.leaves[leaf.position]
        if _can_be_traced(leaf):
            leaves[leaf.position] = _typed_as(staged(Deferred(leaf.shape, leaf.dtype, load.read)), old)
        else:
            leaves[leaf.position] = _on_the_host(load.read(), old)
    if matching.missing:
        with using_mesh(like.traced_mesh):
            for position, value in _derivation_of(like, matching).traced(leaves).items():
                leaves[position] = value

    # Under a mesh that is merely set, whoever runs this trace decides the shardings.
    if mesh is None:
        shardings = own_shardings(template.graph, template.leaves)
    else:
        shardings = placements(template, mesh, rules, like.sightings)
    with using_mesh(mesh):
        layouts = own_layouts(template.graph, template.leaves)
    return instantiate(template, place_state(template.graph, leaves, shardings, "state", wanted_layouts=layouts))


def _without_source(like: EvaluatedLike, error: Exception, mesh: Mesh | None, rules: Rules) -> Any:
    """A traced state whose arrays raise `error` when they are read."""

    def fail() -> NoReturn:
        raise error

    unreadable = Tensor(("",), None, None, fail)
    loads = [Load(leaf, [unreadable]) for leaf in leaves_of(like.template) if _can_be_traced(leaf)]
    return _fill_traced(like, Matching(loads, [], []), mesh, rules)


def _can_be_traced(leaf: Leaf) -> bool:
    """Whether it is an array, and not one of NumPy's whose dtype JAX would narrow."""
    return leaf.dtype is not None and jax.dtypes.canonicalize_dtype(leaf.dtype) == leaf.dtype


def _is_for_the_host(like: Any, mesh: Mesh | None) -> bool:
    if isinstance(like, np.ndarray | np.generic):
        return mesh is None
    return not hasattr(like, "dtype")


def _on_the_host(value: np.ndarray, like: Any) -> Any:
    """`value` as the kind of NumPy or Python value that `like` is."""
    if isinstance(like, np.generic):
        return value[()]
    if hasattr(like, "dtype"):
        return np.array(value, order="C")
    return value.item()


def _typed_as(bits: jax.Array, like: Any) -> jax.Array:
    if arrays.is_key(like):
        return arrays.wrap_keys(bits, like.dtype)
    return bits
