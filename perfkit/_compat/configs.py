"""The contents of OmegaConf's and Pydantic's objects, read without running a resolver or a validator.

Neither library is imported here: whoever has such an object has imported it.
"""

import inspect
import re
import sys
from types import FrameType
from typing import Any

PACKAGES = ("omegaconf", "pydantic")
HARMLESS_METHODS = frozenset({"__getattr__", "__instancecheck__", "__subclasscheck__"})
LOOKUP_METHODS = frozenset({"__eq__", "__hash__", "hash_func"})
OUTSIDE_READERS = frozenset({"load", "from_cli", "parse_file"})
# What Pydantic adds to a class, and what says which data it accepts and gives.
_MODEL_MACHINERY = ("__pydantic_", "__private_attributes__", "__class_vars__")
MODEL_SCHEMA = ("__pydantic_fields__", "__pydantic_computed_fields__", "__pydantic_config__", "__private_attributes__")

_REFERENCE = re.compile(r"\$\{\s*(\.*)([\w.\[\]-]+)\s*\}")
_RESOLVER = re.compile(r"\$\{\s*([\w.-]+)\s*:")
_NODE_PARAMETERS = frozenset({"_root_", "_parent_", "_node_"})


def _is_subclass(cls: type, module: str, name: str) -> bool:
    base = getattr(sys.modules.get(module), name, None)
    return base is not None and base in cls.__mro__


def is_node(value: Any) -> bool:
    """Whether it is one of OmegaConf's containers or values."""
    return _is_subclass(type(value), "omegaconf.base", "Node")


def is_model_class(cls: type) -> bool:
    """Whether it is a Pydantic model or dataclass."""
    return "__pydantic_validator__" in vars(cls) or _is_subclass(cls, "pydantic.main", "BaseModel")


def is_model_machinery(name: str) -> bool:
    """Whether Pydantic adds a member of this name to a class."""
    return name.startswith(_MODEL_MACHINERY)


def model_members(attributes: dict[str, Any]) -> dict[str, Any]:
    """`attributes` with the extra and the private ones, which a model keeps in dictionaries of their own."""
    extra = attributes.get("__pydantic_extra__") or {}
    private = attributes.get("__pydantic_private__") or {}
    return {**attributes, **extra, **private}


def entries(value: Any) -> dict[Any, Any] | None:
    """The child nodes of a `DictConfig`, or None for any other value."""
    if not is_node(value):
        return None
    content = _content(value)
    if not isinstance(content, dict):
        return None
    return dict(content)


def node_kind(node: Any) -> tuple[Any, ...]:
    """What decides how a node converts its value, and whether a missing key is an error."""
    metadata = vars(node)["_metadata"]
    names = [getattr(kind, "__qualname__", None) for kind in (type(node), metadata.object_type)]
    return *names, node._get_flag("struct"), vars(node).get("enum_type")


def node_parts(node: Any) -> tuple[Any, ...]:
    """All that reading a node other than a `DictConfig` depends on, but for the environment."""
    content = _content(node)
    if isinstance(content, str) and "${" in content:
        return node_kind(node), content, _interpolated(node, content)
    return node_kind(node), content


def environment_variable(frame: FrameType) -> str | None:
    """The variable that the frame is about to read, if it is a call of the resolver `oc.env`."""
    if frame.f_code.co_name == "env" and frame.f_globals["__name__"] == "omegaconf.resolvers.oc":
        return str(frame.f_locals["key"])
    return None


def _content(node: Any) -> Any:
    members = vars(node)
    if "_content" in members:  # It is a container.
        return members["_content"]
    return members["_val"]


def _interpolated(node: Any, text: str) -> list[Any]:
    """The nodes and resolvers that the interpolations in `text` may read."""
    references = _REFERENCE.findall(text)
    resolvers = _RESOLVER.findall(text)
    parts = [_target(node, len(dots), path) for dots, path in references]
    may_read_anything = text.count("${") > len(references) + len(resolvers)  # A key is itself interpolated.
    root = _root(node)
    for name in resolvers:
        if name != "oc.env":
            resolver = _resolver(name)
            parts += [resolver, dict(vars(root)["_metadata"].resolver_cache.get(name, {}))]
            may_read_anything |= _takes_nodes(resolver)
    if may_read_anything:
        parts.append(_leaves(root))
    return parts


def _resolver(name: str) -> Any:
    wrapper = sys.modules["omegaconf.basecontainer"].BaseContainer._resolvers.get(name)
    if wrapper is None:
        return None
    return inspect.getclosurevars(wrapper).nonlocals["resolver"]


def _takes_nodes(resolver: Any) -> bool:
    try:
        return not _NODE_PARAMETERS.isdisjoint(inspect.signature(resolver).parameters)
    except (TypeError, ValueError):  # It is not registered, or is a builtin. OmegaConf passes no node then.
        return False


def _root(node: Any) -> Any:
    while node._get_parent() is not None:
        node = node._get_parent()
    return node


def _target(node: Any, levels_up: int, path: str) -> Any:
    """The node at `path`. Where the path cannot be followed, all of the last node on it."""
    current = node if levels_up else _root(node)
    for _ in range(levels_up):
        if current._get_parent_container() is not None:
            current = current._get_parent_container()
    for key in re.findall(r"[\w-]+", path):
        content = _content(current)
        if isinstance(content, str) and "${" in content:
            return _leaves(_root(node))
        if not isinstance(content, dict) or key not in content:
            return _leaves(current)
        current = content[key]
    return _leaves(current)


def _leaves(node: Any) -> Any:
    content = _content(node)
    if isinstance(content, dict):
        return {key: _leaves(child) for key, child in content.items()}
    if isinstance(content, list):
        return [_leaves(child) for child in content]
    return node
