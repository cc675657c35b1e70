"""Applying a step's record of growth to what `init` gives today."""

import math
from collections.abc import Mapping
from typing import Any

import jax
import numpy as np
from jax.sharding import Mesh, NamedSharding

from perfkit._compat import layouts, nnx, treedefs
from perfkit._compat.treedefs import UndescribableError
from perfkit.checkpoint._growth import Growth
from perfkit.checkpoint._layout import Names, Stored
from perfkit.checkpoint._outline import ROOT, Node, Outline
from perfkit.checkpoint._references import References
from perfkit.distributed import in_memory, placement_of
from perfkit.state import Alias, Cell, Level, Slot, Static, Template, blank_object, template_of_state

_KEY_IMPLEMENTATIONS = {"key<fry>": "threefry2x32", "key<rbg>": "rbg", "key<urbg>": "unsafe_rbg"}


def apply(
    template: Template,
    outline: Outline,
    growth: Growth,
    stored: Mapping[Names, Stored],
    references: References,
    mesh: Mesh | None,
) -> Template:
    """The template of a state that has grown so. Raises `UndescribableError` if `growth` does not fit `template`.

    New arrays that were on a mesh go to `mesh`, or else to the one that the template's arrays are on.
    """
    meshes = (place.mesh for place in map(placement_of, template.leaves) if isinstance(place, NamedSharding))
    builder = _Builder(template, outline, growth, stored, references, mesh or next(meshes, None))
    try:
        state = builder.build(ROOT)
    except (KeyError, RecursionError) as error:
        raise UndescribableError(f"a part that `init` no longer gives ({error})") from None
    return template_of_state(state, is_ours=True)


class _Builder:
    """Makes a state whose leaves are the template's, or stand-ins for the stored ones."""

    def __init__(
        self,
        template: Template,
        outline: Outline,
        growth: Growth,
        stored: Mapping[Names, Stored],
        references: References,
        mesh: Any,
    ) -> None:
        self._mesh = mesh
        self._references = references
        self._template = template
        self._outline = outline
        self._growth = growth
        self._stored = stored
        self._decode = references.decode
        self._built: dict[str, Any] = {}
        # Closures may refer to these, so they are filled anew and not replaced.
        self._own_objects = dict(zip(map(id, template.graph.table), template.objects, strict=False))

    def build(self, address: str) -> Any:
        match self._growth.get(address):
            case None:
                node = self._outline.nodes[address]
                return self._as_before(address, node, node.keys)
            case ["changed", change, keys]:
                return self._as_before(address, self._outline.nodes[address], keys, change)
            case ["attributes", added, removed]:
                node = self._outline.nodes[address]
                keys = [key for key in dict.fromkeys([*node.keys, *added]) if key not in removed]
                return self._as_before(address, node, keys)
            case ["leaf", names, memory, spec]:
                return self._stand_in(address, self._stored[tuple(names)], memory, spec)
            case ["static", data]:
                return self._decode(data)
            case ["alias", target]:
                return self._shared(target)
            case ["variable", cls, metadata, keys]:
                return self._variable(address, nnx.new_variable(self._decode(cls)), self._decode(metadata), keys)
            case ["object", cls, keys]:
                return self._object(address, object.__new__(self._decode(cls)), keys)
            case ["container", cls, data, keys]:
                return self._container(address, self._decode(cls), self._decode(data), keys)
            case entry:
                raise UndescribableError(f"a record that this perfkit does not know ({str(entry)[:40]})")

    def _shared(self, address: str) -> Any:
        return self._built[address] if address in self._built else self.build(address)

    def _as_before(self, address: str, node: Node, keys: list[str], change: Any = None) -> Any:
        part = node.part
        if type(part) is Slot:
            return self._template.leaves[part.position]
        if type(part) is Static:
            return part.value
        if type(part) is Alias:
            return self._shared(self._outline.target_of(part))
        if type(part) is Level:
            return self._container(address, part.cls, self._references.patched(part.data, change), keys)
        live = self._own_objects[id(part)] if self._template.is_ours else blank_object(part)
        if type(part) is Cell:
            return self._variable(address, live, self._references.patched(part.metadata.value, change), keys)
        return self._object(address, live, keys)

    def _container(self, address: str, cls: type, data: Any, keys: list[str]) -> Any:
        return treedefs.assemble(cls, data, [self.build(address + key) for key in keys])

    def _variable(self, address: str, variable: Any, metadata: Any, keys: list[str]) -> Any:
        self._built[address] = variable
        nnx.set_metadata(variable, dict(metadata))
        nnx.set_values([variable], [self.build(address + key) for key in keys])
        return variable

    def _object(self, address: str, live: Any, keys: list[str]) -> Any:
        self._built[address] = live
        vars(live).clear()
        for key in keys:
            nnx.set_attribute(live, key.removeprefix("."), self.build(address + key))
        return live

    def _stand_in(self, address: str, stored: Stored, memory: str | None, spec: Any) -> Any:
        if stored.kind == "literal":
            return stored.literal_value()
        if stored.kind == "python":
            return np.zeros((), stored.dtype).item()
        if stored.kind in ("numpy", "scalar"):
            return np.broadcast_to(np.zeros((), stored.dtype), stored.shape)
        dtype: Any = stored.dtype
        if stored.kind == "key":
            dtype = jax.random.key_dtype(_KEY_IMPLEMENTATIONS[stored.dtype])
        earlier = self._earlier_leaf(address, stored.shape)
        sharding = placement_of(earlier) or self._saved_sharding(spec, stored.shape)
        if sharding is not None or memory is not None:
            sharding = in_memory(sharding, memory)
            sharding = layouts.placement(sharding, layouts.order_of(layouts.of_leaf(earlier)))
        return jax.ShapeDtypeStruct(stored.shape, dtype, sharding=sharding, weak_type=stored.kind == "weak")

    def _earlier_leaf(self, address: str, shape: tuple[int, ...]) -> Any:
        node = self._outline.nodes.get(address)
        if node is None or type(node.part) is not Slot:
            return None
        leaf = self._template.leaves[node.part.position]
        return leaf if getattr(leaf, "shape", None) == shape else None

    def _saved_sharding(self, spec: list[list[str]] | None, shape: tuple[int, ...]) -> Any:
        """As far as today's mesh allows."""
        if spec is None or self._mesh is None:
            return None
        sizes = self._mesh.shape
        entries = []
        for axes, size in zip(spec, shape, strict=False):
            fits = all(axis in sizes for axis in axes) and size % math.prod(sizes[axis] for axis in axes) == 0
            entries.append(tuple(axes) if axes and fits else None)
        return NamedSharding(self._mesh, jax.P(*entries))
