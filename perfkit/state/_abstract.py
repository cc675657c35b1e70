"""The structure of the state that a function would make, without computing it."""

import gc
import types
from collections.abc import Callable
from typing import Any, NamedTuple

import jax

from perfkit._compat import python
from perfkit.state._graph import Graph, Rule, Walker


class Template(NamedTuple):
    graph: Graph
    leaves: list[Any]  # Arrays, `ShapeDtypeStruct`s and Python values.
    objects: list[Any] | None  # NNX objects that nobody else has, and that may be filled in place.


class NeedsValuesError(Exception):
    """The function cannot run on abstract arrays."""


def of_state(state: Any, *, is_ours: bool = False) -> Template:
    walker = Walker()
    graph = walker.graph(state, Rule.CHECKPOINT)
    return Template(graph, walker.arrays, walker.objects if is_ours else None)


def of_function(make: Callable[[], Any]) -> Template:
    """Raises `NeedsValuesError` for any failure, since only a real run can tell whose fault it is."""
    found: list[Template] = []

    def traced() -> list[Any]:
        found.append(of_state(make()))
        return [leaf for leaf in found[0].leaves if isinstance(leaf, jax.core.Tracer)]

    try:
        with python.collector_paused():
            shapes = iter(jax.eval_shape(traced))
    except Exception as error:
        raise NeedsValuesError(f"{type(error).__name__}: {str(error).strip().partition(chr(10))[0]}") from error
    graph, leaves, _ = found.pop()
    if _holds_a_tracer(graph):
        raise NeedsValuesError("a function or another static attribute holds one of its arrays")
    return Template(graph, [next(shapes) if isinstance(leaf, jax.core.Tracer) else leaf for leaf in leaves], None)


_LEAF_TYPES = frozenset({type(None), bool, int, float, str, bytes, types.CodeType, types.BuiltinFunctionType})


def _holds_a_tracer(graph: Graph) -> bool:
    """Searches whatever the static values own, and stops at what they merely share: modules, classes, globals."""
    pending: list[Any] = [graph]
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
        elif cls.__name__ == "PjitFunction":  # It refers to JAX's caches, which are full of tracers.
            pending.append(getattr(value, "__wrapped__", None))
        elif cls is not dict or "__builtins__" not in value:
            pending += gc.get_referents(value)
    return False
