"""Pytree registries of our own, for the hot path.

One knows only the types that it has adopted. Any other is a leaf, so NNX objects can be leaves without
an `is_leaf` callback. Equinox modules also flatten several times faster than in JAX's registry.
"""

import dataclasses
import sys
import threading
from collections.abc import Callable, Iterator
from typing import Any

import jax
from jax._src import tree_util
from jax._src.lib import pytree

PyTreeDef: Any = jax.tree_util.PyTreeDef
_default: Any = jax.tree_util.default_registry
# Written out for each class, as dataclasses do. A loop over the fields takes twice as long.
_EQUINOX_FUNCTIONS = """
def flatten(module):
    held = read(module, "__dict__")
    if len(held) != {count}:
        return slow_flatten(module)
    try:
        return ({children}), (missing, {data})
    except KeyError:
        return slow_flatten(module)

def unflatten(data, children):
    if data[0] is not missing:  # It has more or fewer attributes than fields.
        return slow_unflatten(data, children)
    module = new(cls)
    write(module, "__dict__", {{{entries}}})
    return module
"""


class Registry:
    """A pytree registry that starts with only the built-in containers. `leaf` is its treedef of one leaf."""

    def __init__(self) -> None:
        self._native: Any = pytree.PyTreeRegistry(
            enable_none=True, enable_tuple=True, enable_namedtuple=True, enable_list=True, enable_dict=True
        )
        self._lock = threading.Lock()
        self._registered = {tuple, list, dict, type(None)}
        self.flatten = self._native.flatten
        self.leaf = self.flatten(0)[1]

    def register(self, cls: type, flatten: Callable[..., Any], unflatten: Callable[..., Any]) -> None:
        """Make `cls` a container. The first registration of a type stands."""
        with self._lock:
            if cls not in self._registered:
                self._native.register_node(cls, flatten, unflatten, None)
                self._registered.add(cls)

    def adopt(self, treedef: Any, leaves: Iterator[Any]) -> Any:
        """`treedef` for this registry, with each leaf replaced by the next treedef from `leaves`."""
        node_data = treedef.node_data()
        if node_data is None:
            return next(leaves)
        cls = node_data[0]
        if cls not in self._registered and cls in tree_util._registry:  # Named tuples need no entry.
            self.register(cls, *_functions(cls))
        children = [self.adopt(child, leaves) for child in treedef.children()]
        return PyTreeDef.from_node_data_and_children(self._native, node_data, children)


def _functions(cls: type) -> tuple[Callable[..., Any], Callable[..., Any]]:
    """How to flatten and unflatten a type that JAX's registry knows."""
    unflatten = tree_util._registry[cls].from_iter
    equinox = sys.modules.get("equinox._module._flatten")
    code = getattr(tree_util._registry[cls].to_iter, "__code__", None)
    if equinox is not None and code is not None and code.co_filename.startswith("<generated_flatten"):
        return _equinox_functions(cls, equinox.MISSING, unflatten)
    return _default.flatten_one_level, unflatten


def _equinox_functions(cls: Any, missing: Any, slow_unflatten: Any) -> tuple[Callable[..., Any], Callable[..., Any]]:
    """The same as Equinox's own, less its `__getattribute__`, for modules that have exactly their fields."""
    fields = dataclasses.fields(cls)
    dynamic = [field.name for field in fields if not field.metadata.get("static", False)]
    static = [field.name for field in fields if field.metadata.get("static", False)]
    entries = [f"{name!r}: children[{n}]" for n, name in enumerate(dynamic)]
    entries += [f"{name!r}: data[{n}]" for n, name in enumerate(static, 1)]
    source = _EQUINOX_FUNCTIONS.format(
        count=len(fields),
        children="".join(f"held[{name!r}], " for name in dynamic),
        data="".join(f"held[{name!r}], " for name in static),
        entries=", ".join(entries),
    )
    names: dict[str, Any] = {
        "__name__": __name__,
        "cls": cls,
        "missing": missing,
        "slow_flatten": _default.flatten_one_level,
        "slow_unflatten": slow_unflatten,
        "new": object.__new__,
        "read": object.__getattribute__,
        "write": object.__setattr__,
    }
    exec(compile(source, f"<pytree of {cls.__name__}>", "exec"), names)
    return names["flatten"], names["unflatten"]
