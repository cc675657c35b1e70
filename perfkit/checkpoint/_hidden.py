"""Arrays inside callables and other static values. A checkpoint cannot reach them, so a restore takes them from `init`.

That is right for a constant, such as a mask in a `partial`, and loses weights. So a save accepts such arrays only while
they are the ones that `init` gave, and records their digest for the restore to compare.
"""

import collections
import functools
import sys
import types
import weakref
from collections.abc import Collection, Iterable, Iterator, Mapping
from typing import Any, NamedTuple

import jax
import numpy as np

from perfkit._compat import arrays
from perfkit._text import hash_text
from perfkit.checkpoint._outline import StateOutline
from perfkit.fingerprint import hash_array, why_unreadable
from perfkit.state import KINDS, MODULES, Cell, Kind, Level, Object, Static, is_namespace

_MAX_SEARCHED = 100_000  # Objects, for each value.
_MAX_HASHED_BYTES = 2**24  # Of one array. A larger one goes by its shape and dtype.
_PLAIN = (type, types.ModuleType, types.BuiltinFunctionType, types.NoneType, int, float, complex, str, bytes, np.dtype)
_CONTAINERS = (list, tuple, set, frozenset, collections.deque)
_FRAMEWORKS = ("jax", "jaxlib", "flax", "equinox", "perfkit")

_descriptions: dict[int, str] = {}  # The descriptions of live JAX arrays, by id.


class StaticHolder(NamedTuple):
    """A static value that could hold arrays."""

    address: str
    value: Any
    is_loose: bool  # It lies in a plain container, where a user expects it to be saved.
    is_code: bool  # A static field or a module's own function, whose arrays are constants under jit too.


class HiddenArrays(NamedTuple):
    """What was found inside one static value."""

    holder: StaticHolder
    found: list[Any]  # Arrays, and variables and references that are not saved.


def holders_in(outline: StateOutline) -> list[StaticHolder]:
    """List the static values in a state that could hold arrays."""
    holders = []
    for address, node in outline.nodes.items():
        part = node.part
        if type(part) is Static and not isinstance(part.value, _PLAIN):
            is_own_function = type(node.parent) is Object and type(part.value) is types.FunctionType
            is_loose = not _is_in_a_module(outline, address)
            holders += [StaticHolder(address, piece, is_loose, is_own_function) for piece in _pieces(part.value)]
        elif type(part) is Level:
            is_field = not issubclass(part.cls, functools.partial)
            holders += [StaticHolder(address, piece, is_loose=False, is_code=is_field) for piece in _pieces(part.data)]
        elif type(part) is Cell:
            pieces = _pieces(part.metadata.value)
            holders += [StaticHolder(address, piece, is_loose=False, is_code=False) for piece in pieces]
    return holders


def search(holders: Iterable[StaticHolder], saved_objects: Iterable[Any]) -> list[HiddenArrays]:
    """Look for arrays in `holders`, and list those that have some.

    `saved_objects` are the state's NNX objects. A callable may refer to these, as they are saved anyway.
    """
    saved = set(map(id, saved_objects))
    by_value: dict[int, list[Any]] = {}
    results = []
    for holder in holders:
        if id(holder.value) not in by_value:
            by_value[id(holder.value)] = _find(holder.value, saved)
        if by_value[id(holder.value)]:
            results.append(HiddenArrays(holder, by_value[id(holder.value)]))
    return results


def digests(contents: Iterable[HiddenArrays]) -> dict[str, str]:
    """By address, a digest of the constant arrays that were found there."""
    texts: dict[str, list[str]] = collections.defaultdict(list)
    for holder, found in contents:
        texts[holder.address] += [_describe(value) for value in found if not _is_mutable(value)]
    return {address: hash_text(str(sorted(parts))) for address, parts in texts.items()}


def check(
    contents: Iterable[HiddenArrays], now: Mapping[str, str], given: Collection[str], *, knows_init: bool
) -> None:
    """Raise `TypeError` for hidden arrays that a restore would not get back from `init`.

    `now` are the `digests` of `contents`, and `given` those of all that an `init` of this process gave.
    """
    for holder, found in contents:
        mutable = [value for value in found if _is_mutable(value)]
        is_constant = now[holder.address] in given or (holder.is_code and not knows_init)
        if is_constant and not holder.is_loose and not mutable:
            continue
        if mutable:
            what = f"a {type(mutable[0]).__name__}"
        else:
            what = f"{found[0].dtype}{list(found[0].shape)}"
        raise TypeError(
            f"{holder.address} has a {type(holder.value).__name__} that holds {what}, which a checkpoint cannot reach. "
            "Put the model or the arrays in the state itself, and wrap them afterwards. A constant can stay inside a "
            "module if the state comes from restore_or_init."
        )


def _pieces(value: Any) -> Iterator[Any]:
    if type(value) is tuple:
        for item in value:
            yield from _pieces(item)
    elif not isinstance(value, _PLAIN):
        yield value


def _is_in_a_module(outline: StateOutline, address: str) -> bool:
    owners = (outline.nodes[owner].part for owner in outline.ancestors(address))
    return any(KINDS[owner.cls] in MODULES for owner in owners)


def _describe(array: Any) -> str:
    if id(array) in _descriptions:
        return _descriptions[id(array)]
    bits = arrays.physical(array)
    if bits.nbytes <= _MAX_HASHED_BYTES and why_unreadable(bits) is None:
        text = hash_array(bits)
    else:
        text = f"{array.dtype}{array.shape}"
    if type(array) is arrays.ConcreteArray:  # It cannot change, and a frozen model may be large.
        _descriptions[id(array)] = text
        weakref.finalize(array, _descriptions.pop, id(array), None).atexit = False
    return text


def _is_mutable(value: Any) -> bool:
    return KINDS[type(value)] is Kind.VARIABLE or isinstance(value, jax.Ref)


def _find(root: Any, saved: Collection[int]) -> list[Any]:
    """Collect the arrays, variables and references that `root` leads to. `saved` are the ids to pass over."""
    found = []
    pending = [root]
    seen: dict[int, Any] = {}
    while pending and len(seen) < _MAX_SEARCHED:
        value = pending.pop()
        if id(value) in seen or id(value) in saved or isinstance(value, _PLAIN):
            continue
        seen[id(value)] = value
        if _is_mutable(value) or (isinstance(value, jax.Array | np.ndarray) and value.dtype != object):
            found.append(value)
        elif KINDS[type(value)] is not Kind.ARRAY:
            pending += _parts(value)
    return found


def _parts(value: Any) -> Iterable[Any]:
    """The objects that `value` owns. A function does not own its globals."""
    if isinstance(value, dict | collections.UserDict | types.MappingProxyType):
        return value.values()
    if isinstance(value, _CONTAINERS):
        return value
    if isinstance(value, functools.partial):
        return value.func, value.args, value.keywords
    if isinstance(value, types.MethodType):
        return value.__func__, value.__self__
    is_function = isinstance(value, types.FunctionType)
    if is_function:
        module = value.__globals__.get("__name__")
        parts = [value.__defaults__, value.__kwdefaults__]
        parts += [_cell_contents(cell) for cell in value.__closure__ or ()]
    else:
        module = type(value).__module__
        parts = []
        for cls in type(value).__mro__:
            for member in vars(cls).values():
                if type(member) is types.MemberDescriptorType:  # One of its `__slots__`.
                    parts.append(getattr(value, member.__name__, None))
    parts += getattr(value, "__dict__", {}).values()
    package = str(module).partition(".")[0]
    if package == "optax":  # Settings, such as a mask or a schedule's boundaries.
        return ()
    if is_function or KINDS[type(value)] in MODULES or is_namespace(value):
        return parts
    if package in _FRAMEWORKS or package in sys.stdlib_module_names:  # A wrapper's other parts are caches.
        return [part for part in parts if callable(part)]
    return parts


def _cell_contents(cell: types.CellType) -> Any:
    try:
        return cell.cell_contents
    except ValueError:  # Its variable is not assigned.
        return None
