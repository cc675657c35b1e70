"""Running ordinary code on a mesh with Explicit axes, where an embedding or a sharded matmul is a type error."""

from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import jax
import jax.extend
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from perfkit._text import summary
from perfkit.distributed import constrain, with_auto_axes

T = TypeVar("T")


def with_auto_axes_fallback(mesh: Mesh | None, attempt: Callable[[bool], T]) -> tuple[T, str]:
    """Call `attempt(as_auto=False)`, and if JAX refuses that on Explicit axes, `attempt(as_auto=True)`.

    Also returns why it fell back, or an empty text. JAX's refusals come as several kinds of exception, so any counts.
    """
    try:
        return attempt(False), ""
    except Exception as error:
        if mesh is None and type(error).__name__ == "ShardingTypeError":
            error.add_note("Given mesh=, perfkit.compile runs such code by taking Explicit axes as Auto.")
        if mesh is None or not mesh.explicit_axes:
            raise
        refusal = error
    try:
        result = attempt(True)
    except Exception as error:  # noqa: BLE001 - the first one is raised, with this one in a note
        if summary(error) != summary(refusal):
            refusal.add_note(f"With the mesh's axes taken as Auto, it fails too: {summary(error)}")
        raise refusal from None
    return result, f"the mesh's Explicit axes are taken as Auto, because JAX refused the step ({summary(refusal)})"


def auto_axes_context(mesh: Mesh) -> Any:
    return jax.sharding.use_abstract_mesh(with_auto_axes(mesh).abstract_mesh)


def to_auto(arrays: Sequence[Any]) -> list[Any]:
    """Within `auto_context`. Only the types change: the compiler still sees how the arrays are split."""
    return [jax.sharding.reshard(array, PartitionSpec()) for array in arrays]


def from_auto(array: Any, sharding: Any, mesh: Mesh) -> Any:
    """An output that nothing gives a sharding is replicated."""
    sharding = getattr(sharding, "sharding", sharding)
    return constrain(array, sharding or NamedSharding(mesh, PartitionSpec()))


def on_explicit_axes(jaxpr: Any, shardings: Sequence[Any], mesh: Mesh) -> Callable[..., list[Any]]:
    """A jaxpr that was traced on Auto axes, as a function of arrays on the Explicit ones."""

    def flat(*arrays: Any) -> list[Any]:
        with auto_axes_context(mesh):
            outputs = jax.extend.core.jaxpr_as_fun(jaxpr)(*to_auto(arrays))
        return [from_auto(output, sharding, mesh) for output, sharding in zip(outputs, shardings, strict=True)]

    return flat
