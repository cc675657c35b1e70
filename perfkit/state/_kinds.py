"""What a Python value is to perfkit: the `Kind` of its type, and `Static` for a value that is part of a program.

`KINDS[type(value)]` is one dictionary lookup, since it runs for every leaf. Neither Equinox nor Optax is imported to
recognise their types. `Static` compares a value by its contents, so that a mutated configuration counts as another.
"""

import argparse
import dataclasses
import enum
import sys
import types
from typing import Any

import jax
import jax.numpy as jnp

from perfkit._compat import arrays, nnx

_PLAIN = frozenset({type(None), bool, int, str, bytes, type, types.FunctionType})
_MAX_DEPTH = 32


class Kind(enum.Enum):
    """What a type's values are to a walk of the arguments."""

    ARRAY = enum.auto()
    NUMBER = enum.auto()
    BOOL = enum.auto()
    TEXT = enum.auto()
    OBJECT = enum.auto()  # An NNX module, optimizer or RNG container.
    VARIABLE = enum.auto()
    MODULE = enum.auto()  # An Equinox module.
    OTHER = enum.auto()


def _classify(cls: type) -> Kind:
    equinox = sys.modules.get("equinox")
    if issubclass(cls, enum.Enum):
        return Kind.OTHER
    if issubclass(cls, str | bytes):
        return Kind.TEXT
    if issubclass(cls, arrays.ARRAY_TYPES) or nnx.is_hijax_variable_type(cls):
        return Kind.ARRAY
    if cls is bool:
        return Kind.BOOL
    if issubclass(cls, int | float | complex):
        return Kind.NUMBER
    if nnx.is_object_type(cls):
        return Kind.OBJECT
    if nnx.is_variable_type(cls):
        return Kind.VARIABLE
    if equinox is not None and issubclass(cls, equinox.Module):
        return Kind.MODULE
    return Kind.OTHER


class _Kinds(dict[type, Kind]):
    """The kind of each type, found on first use."""

    def __missing__(self, cls: type) -> Kind:
        kind = self[cls] = _classify(cls)
        return kind


KINDS = _Kinds()
LIVE = (Kind.OBJECT, Kind.VARIABLE)  # NNX's kinds, which have an identity and change in place.
MODULES = (*LIVE, Kind.MODULE)


def is_module_type(cls: type) -> bool:
    """Whether `cls` is an Equinox or NNX module."""
    return KINDS[cls] is Kind.MODULE or nnx.is_module_type(cls)


def is_inexact_array(leaf: Any) -> bool:
    """Whether `leaf` is an array of real or complex floating-point numbers."""
    return KINDS[type(leaf)] is Kind.ARRAY and jax.dtypes.issubdtype(leaf.dtype, jnp.inexact)


def is_optax_state(cls: type | None) -> bool:
    """Whether `cls` is one of Optax's states. Its transformations are named tuples too, but have `update`."""
    fields = getattr(cls, "_fields", None)
    return fields is not None and cls.__module__.startswith("optax.") and "update" not in fields


class Static:
    """A value, compared by type and contents as they were when it was wrapped."""

    __slots__ = ("key", "value")

    def __init__(self, value: Any, containers: list[Any] | None = None) -> None:
        """`containers` collects the mutable containers that the comparison looked into."""
        self.value = value
        self.key = _key(value, [] if containers is None else containers, _MAX_DEPTH)

    def __eq__(self, other: object) -> bool:
        return type(other) is Static and self.key == other.key

    def __hash__(self) -> int:
        return hash(self.key)


class _Identity:
    """A value that is compared by identity, since its contents cannot be."""

    __slots__ = ("value",)

    def __init__(self, value: Any) -> None:
        self.value = value

    def __eq__(self, other: object) -> bool:
        return type(other) is _Identity and self.value is other.value

    def __hash__(self) -> int:
        return id(self.value)


def _key(value: Any, containers: list[Any], depth: int) -> Any:
    """A hashable snapshot of `value`. The mutable containers that it looks into are added to `containers`."""
    cls = type(value)
    if cls in _PLAIN:
        return cls, value
    if cls is float:
        return cls, value.hex()  # Tells -0.0 from 0.0, and matches NaN with itself.
    if depth == 0:
        return _Identity(value)
    if isinstance(value, tuple | list):
        if isinstance(value, list):
            containers.append(value)
        return cls, tuple([_key(item, containers, depth - 1) for item in value])
    if isinstance(value, set):
        containers.append(value)
        return cls, frozenset(value)
    if isinstance(value, dict):
        containers.append(value)
        return cls, tuple([(name, _key(item, containers, depth - 1)) for name, item in value.items()])
    if is_namespace(value):
        containers.append(value)
        parts = getattr(value, "__dict__", None), _slots(value)
        return cls, _key(parts, containers, depth - 1)
    if is_hashable(value):
        return cls, value
    return _Identity(value)


def is_namespace(value: Any) -> bool:
    """Whether `value` is a bundle of attributes that can change, so that its own `==` cannot be relied on later."""
    if isinstance(value, argparse.Namespace | types.SimpleNamespace):
        return True
    if not dataclasses.is_dataclass(type(value)):
        return False
    declared = type(value).__dataclass_params__
    return (declared.eq and not declared.frozen) or not is_hashable(value)


def _slots(value: Any) -> tuple[Any, ...]:
    """The fields of a dataclass that its `__dict__` does not hold."""
    if not dataclasses.is_dataclass(value):
        return ()
    in_dict = getattr(value, "__dict__", ())
    return tuple(getattr(value, field.name, None) for field in dataclasses.fields(value) if field.name not in in_dict)


def is_hashable(value: Any) -> bool:
    """Whether `hash(value)` works. Its type cannot tell: a tuple may hold a list."""
    try:
        hash(value)
    except TypeError:
        return False
    return True
