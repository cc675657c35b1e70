"""The settings that surround a call, kept so that a later trace can be made under them."""

import contextlib
import sys
from collections.abc import Iterator
from typing import Any, NamedTuple

from jax._src import config, mesh


class Ambience(NamedTuple):
    jax_settings: list[tuple[Any, Any]]  # Each of JAX's holders, the mesh's among them, with its value.
    axis_rules: Any  # Flax's, or None if it is not imported.


def _holders() -> list[Any]:
    """Without that of `with mesh:`, which is only a cache key for state that JAX keeps elsewhere."""
    members = [*config.config._value_holders.values(), *vars(config).values(), *vars(mesh).values()]
    found = {id(member): member for member in members if isinstance(member, config.config_ext.Config)}
    return [holder for holder in found.values() if holder is not config.mesh_context_manager]


def capture() -> Ambience:
    spmd = sys.modules.get("flax.core.spmd")
    return Ambience([(holder, holder.value) for holder in _holders()], spmd and spmd.get_logical_axis_rules())


@contextlib.contextmanager
def restored(ambience: Ambience) -> Iterator[None]:
    """For this thread only."""
    with contextlib.ExitStack() as stack:
        for holder, value in ambience.jax_settings:
            if holder.value is not value:
                stack.callback(holder.set_local, holder.swap_local(value))
        if ambience.axis_rules is not None:
            stack.enter_context(sys.modules["flax.core.spmd"].logical_axis_rules(ambience.axis_rules))
        yield
