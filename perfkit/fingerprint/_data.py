"""The contents of plain data: numbers, text, arrays and JAX's descriptions of them.

Types written in C keep their contents where `vars` does not show them. The tables here say, for each such type
that a fingerprint can check, which simpler values stand for an instance.
"""

import collections
import dataclasses
import datetime
import decimal
import fractions
import functools
import hashlib
import inspect
import operator
import pathlib
import re
import sys
import types
from collections.abc import Callable
from typing import Any

import jax
import numpy as np

from perfkit._compat import arrays
from perfkit.fingerprint import _access

MAX_ARRAY_BYTES = 2**30

SCALARS: dict[type, Callable[[Any], str]] = {
    type(None): str,
    type(...): str,
    type(NotImplemented): str,
    bool: str,
    int: hex,
    float: float.hex,
    complex: lambda value: f"{value.real.hex()} {value.imag.hex()}",
    str: lambda value: ascii(str.__str__(value)),
    bytes: bytes.hex,
    bytearray: bytearray.hex,
}
_TEXTUAL = (pathlib.PurePath, fractions.Fraction, decimal.Decimal, datetime.date, datetime.timedelta, range)
_DESCRIPTORS = (
    types.GetSetDescriptorType,
    types.MemberDescriptorType,
    types.WrapperDescriptorType,
    _access.TUPLE_FIELD,
)


def why_unreadable(array: Any) -> str | None:
    """What the array is, such as "a tracer", if `hash_array` should not be given it. Otherwise None."""
    if isinstance(array, jax.core.Tracer):
        return "a tracer"
    if isinstance(array, jax.Ref):
        return "a jax.Ref"
    if isinstance(array, jax.Array):
        bits = arrays.physical(array)
        if bits.is_deleted() or not (bits.is_fully_addressable or bits.is_fully_replicated):
            return "an array that this process cannot read"
    elif array.dtype.hasobject:
        return "an array of objects"
    if array.nbytes > MAX_ARRAY_BYTES:
        return f"an array of over {MAX_ARRAY_BYTES >> 30} GiB"
    return None


def hash_array(array: Any) -> str:
    """A digest of a NumPy or JAX array's values, shape and type. It copies the array to the host."""
    with jax.transfer_guard_device_to_host("allow"):
        host = np.ascontiguousarray(arrays.physical(array))
    header = (array.shape, str(array.dtype), getattr(array, "weak_type", False), isinstance(array, jax.Array))
    is_fortran = isinstance(array, np.ndarray) and array.flags.fnc
    digest = hashlib.sha256(ascii((header, is_fortran)).encode())
    digest.update(host.reshape(-1).view(np.uint8).data)
    return digest.hexdigest()


def contents(value: Any) -> Any:
    """Simpler values that stand for `value`, or `MISSING` if its type is not one that is known here."""
    cls = type(value)
    if value is sys.stdout or value is sys.stderr:
        return "output"
    if issubclass(cls, _TEXTUAL) and cls.__module__.partition(".")[0] in sys.stdlib_module_names:
        return str(value)
    if issubclass(cls, _DESCRIPTORS):
        return getattr(value, "__name__", "")
    for known, describe in _DESCRIBERS:
        if issubclass(cls, known):
            return describe(value)
    return _access.MISSING


def _type_annotation(value: Any) -> Any:
    return getattr(value, "__origin__", None), value.__args__


def _sharding(value: Any) -> Any:
    if isinstance(value, jax.sharding.NamedSharding):
        return value.mesh, value.spec, value.memory_kind
    if len(value.device_set) == 1:
        return list(value.device_set), value.memory_kind
    return _access.MISSING


def _dict_contents(value: Any) -> Any:
    if isinstance(value, collections.OrderedDict):
        items = list(value.items())  # `dict.items` does not show what `move_to_end` did.
    else:
        items = list(dict.items(value))
    if isinstance(value, collections.defaultdict):
        return items, value.default_factory
    return items, None


_DESCRIBERS: list[tuple[Any, Callable[[Any], Any]]] = [
    (np.dtype, lambda value: (str(value), value.str)),
    (np.finfo | np.iinfo, lambda value: value.dtype),
    (jax.Device, lambda value: (value.platform, value.id)),
    (jax.sharding.Mesh, lambda value: (value.abstract_mesh, list(value.devices.flat))),
    (jax.sharding.AbstractMesh, lambda value: (value.axis_names, value.axis_sizes, value.axis_types)),
    (jax.sharding.PartitionSpec, lambda value: (value.partitions, value.unreduced, value.reduced)),
    (jax.sharding.Sharding, _sharding),
    (jax.ShapeDtypeStruct, lambda value: (value.shape, str(value.dtype), value.weak_type, value.sharding)),
    (jax.tree_util.PyTreeDef, lambda value: (value.node_data(), value.children())),
    (jax.tree_util.DictKey | jax.tree_util.FlattenedIndexKey, operator.attrgetter("key")),
    (jax.tree_util.GetAttrKey | jax.tree_util.SequenceKey, str),
    (slice, operator.attrgetter("start", "stop", "step")),
    (re.Pattern, operator.attrgetter("pattern", "flags")),
    (types.MethodType, operator.attrgetter("__func__", "__self__")),
    (types.MethodWrapperType, operator.attrgetter("__name__", "__self__")),
    (types.MethodDescriptorType | types.ClassMethodDescriptorType, operator.attrgetter("__name__", "__objclass__")),
    (types.MappingProxyType, lambda value: list(value.items())),
    (types.GenericAlias | types.UnionType, _type_annotation),
    (functools.cached_property, operator.attrgetter("func")),
    (operator.itemgetter | operator.attrgetter | operator.methodcaller, lambda value: value.__reduce__()),
    (inspect.Signature, lambda value: [(p.name, int(p.kind), p.default) for p in value.parameters.values()]),
    (
        dataclasses.Field,
        operator.attrgetter("name", "default", "default_factory", "init", "kw_only", "compare", "metadata"),
    ),
]

# What instances of these types, and of their subclasses, hold besides Python attributes.
NATIVE_CONTENTS: dict[type, Callable[[Any], Any]] = {
    object: lambda value: None,
    types.SimpleNamespace: lambda value: None,
    tuple: lambda value: list(tuple.__iter__(value)),
    list: list.copy,
    dict: _dict_contents,
    set: lambda value: set(set.__iter__(value)),
    frozenset: lambda value: set(frozenset.__iter__(value)),
    collections.deque: lambda value: (list(collections.deque.__iter__(value)), value.maxlen),
    functools.partial: operator.attrgetter("func", "args", "keywords"),
    property: operator.attrgetter("fget", "fset", "fdel"),
    staticmethod: operator.attrgetter("__func__"),
    classmethod: operator.attrgetter("__func__"),
    **{cls: SCALARS[cls] for cls in (int, float, complex, str, bytes)},
}
