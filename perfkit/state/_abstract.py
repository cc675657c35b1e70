"""The structure of a training state, from a real one or from the function that would make it.

A `Template` is a state's graph and leaves. `template_of_function` finds it by tracing, and so computes nothing.
`instantiate` builds a state from a template and new leaves, such as those of a checkpoint.
"""

import gc
import types
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax

from perfkit._compat import arrays, jaxprs, nnx, python, tracing
from perfkit._text import summary
from perfkit.state._graph import Cell, Graph, Node, Rule, Slot, Walker, blank_object, build_tree, fill, is_traceable
from perfkit.state._kinds import Kind
from perfkit.state._positions import Position, has_position

_LEAF_TYPES = frozenset({type(None), bool, int, float, str, bytes, types.CodeType, types.BuiltinFunctionType})


class Template(NamedTuple):
    """The structure of a state, and its real or abstract leaves."""

    graph: Graph
    leaves: list[Any]  # Arrays, `ShapeDtypeStruct`s, Python values and `Position`s.
    objects: Sequence[Any] = ()  # The NNX objects that it was made from. An abstract one has none.
    is_ours: bool = False  # Nobody else has those objects, so they may be filled in place.


class Recipe(NamedTuple):
    """A function that makes a state, traced."""

    template: Template
    jaxpr: Any  # None if it has no outputs to compute.
    positions: list[int]  # The leaf that each of the jaxpr's outputs is.


class NeedsValuesError(Exception):
    """The function cannot run on abstract arrays."""


class _StateWalker(Walker):
    """A walker that takes a hijax variable as an ordinary one, and a loader as a leaf. To a step both are opaque."""

    def __init__(self) -> None:
        super().__init__()
        self._plain: dict[int, Any] = {}

    def _tree(self, value: Any, rule: Rule) -> Node:
        return self._position(value, is_in_a_module=rule is not Rule.CHECKPOINT) or super()._tree(value, rule)

    def _attribute(self, value: Any, is_data: bool | None) -> Node:
        return self._position(value, is_in_a_module=True) or super()._attribute(value, is_data)

    def _position(self, value: Any, *, is_in_a_module: bool) -> Slot | None:
        if type(value) is Position:
            return super()._slot(value)
        if not has_position(value) or is_traceable(value):
            return None
        if is_in_a_module and callable(value):  # Such as a layer of PyTorch's, which has `state_dict` too.
            return None
        return super()._slot(Position(value, is_in_a_module=is_in_a_module))

    def _slot(self, array: Any) -> Any:
        if type(array) is arrays.ConcreteArray or not nnx.is_hijax_variable(array):
            return super()._slot(array)
        if id(array) not in self._plain:
            self._plain[id(array)] = nnx.from_hijax(array)
        return self._ref(self._plain[id(array)], Kind.VARIABLE)


def template_of_state(state: Any, *, is_ours: bool = False) -> Template:
    """The template of a real or abstract state. With `is_ours`, `instantiate` reuses its NNX objects."""
    walker = _StateWalker()
    graph = walker.graph(state, Rule.CHECKPOINT)
    return Template(graph, walker.arrays, walker.objects, is_ours)


def instantiate(template: Template, leaves: Sequence[Any]) -> Any:
    """Build the state that has the template's structure and these leaves."""
    table = template.graph.table
    leaves = [leaf.holder if type(leaf) is Position else leaf for leaf in _with_references(template, leaves)]
    objects = list(template.objects) if template.is_ours else list(map(blank_object, table))
    for position, entry in enumerate(table):  # Variables first, since a hijax one replaces its ordinary twin.
        if isinstance(entry, Cell):
            fill(objects[position], entry, leaves, objects)
            if nnx.was_hijax(entry.metadata.value):
                objects[position] = nnx.to_hijax(objects[position])
    for live, entry in zip(objects, table, strict=True):
        if not isinstance(entry, Cell):
            fill(live, entry, leaves, objects)
    return build_tree(template.graph.root, leaves, objects)


def template_of_function(make: Callable[[], Any]) -> Recipe:
    """Trace the function that makes a state.

    Raises `NeedsValuesError` for any failure, since only a real run can tell whose fault it is.
    """
    template: Template | None = None

    def traced() -> list[Any]:
        nonlocal template
        template = template_of_state(make())
        return [_value(leaf) for leaf in template.leaves if isinstance(leaf, jax.core.Tracer | jax.Ref)]

    try:
        with python.collector_paused(), tracing.brief_sharding_errors():
            jaxpr, shapes = jax.make_jaxpr(traced, return_shape=True)()
    except Exception as error:
        raise NeedsValuesError(summary(error)) from error
    assert template is not None
    graph = template.graph
    leaves = template.leaves
    template = None  # Its objects hold tracers, and JAX's caches may keep `traced` alive.
    if _holds_a_tracer(graph):
        raise NeedsValuesError("a function or another static attribute holds one of its arrays")
    if _holds_a_tracer([leaf for leaf in leaves if type(leaf) is Position]):
        raise NeedsValuesError("a loader holds one of its arrays")

    positions = [n for n, leaf in enumerate(leaves) if isinstance(leaf, jax.core.Tracer | jax.Ref)]
    shardings = jaxprs.output_shardings(jaxpr)
    offloaded = jaxprs.outputs_in_host_memory(jaxpr)
    for position, shape, sharding, is_offloaded in zip(positions, shapes, shardings, offloaded, strict=True):
        if is_offloaded:
            sharding = arrays.offloaded(sharding or shape.sharding)
        if sharding is not None:
            shape = shape.update(sharding=sharding)
        leaves[position] = shape
    return Recipe(Template(graph, leaves), jaxpr, positions)


def _value(leaf: Any) -> Any:
    if isinstance(leaf, jax.Ref):
        return leaf[...]
    return leaf


def _with_references(template: Template, leaves: Sequence[Any]) -> list[Any]:
    """`leaves`, with a `jax.Ref` wherever the template has one."""
    positions = {position for position, like in enumerate(template.leaves) if isinstance(like, jax.Ref)}
    for entry in template.graph.table:
        if isinstance(entry, Cell) and nnx.holds_a_ref(entry.metadata.value) and type(entry.value) is Slot:
            positions.add(entry.value.position)
    result = list(leaves)
    for position in sorted(positions):
        result[position] = jax.new_ref(_value(result[position]))
    return result


def _holds_a_tracer(root: Any) -> bool:
    """Whether a tracer has leaked into `root`.

    This searches whatever it owns, and stops at what it merely shares: modules, classes and globals.
    """
    pending: list[Any] = [root]
    seen: dict[int, Any] = {}
    while pending:
        value = pending.pop()
        cls = type(value)
        if cls in _LEAF_TYPES or id(value) in seen or issubclass(cls, type | types.ModuleType):
            continue
        seen[id(value)] = value
        if issubclass(cls, jax.core.Tracer):
            return True
        if cls is types.FunctionType:
            pending += value.__closure__, value.__defaults__, value.__kwdefaults__, vars(value)
        elif cls is jax.tree_util.PyTreeDef:
            pending += value.node_data(), *value.children()
        elif tracing.is_jitted(value):  # It refers to JAX's caches, which are full of tracers.
            pending.append(getattr(value, "__wrapped__", None))
        elif cls is not dict or "__builtins__" not in value:
            pending += gc.get_referents(value)
    return False
