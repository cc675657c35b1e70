"""Reading into objects without running any of their code.

`getattr` could run a property or a `__getattr__`, so these functions read dictionaries and slots directly.
`follow` goes down a path such as `CONFIG.model["rate"]` in that way.

perfkit also replaces some members of libraries with stand-ins, mostly for the length of a trace. `standing_in`
installs one, and `original_of` lets a fingerprint see what was there before.
"""

import collections
import contextlib
import functools
import inspect
import threading
import types
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple, Protocol

from perfkit._compat import insides
from perfkit.fingerprint import _origins
from perfkit.fingerprint._bytecode import PathStep, Read
from perfkit.fingerprint._origins import CodeOrigin

MISSING = object()

HEAP_TYPE = 1 << 9  # Bits of `type.__flags__`.
IMMUTABLE_TYPE = 1 << 8
TUPLE_FIELD = type(collections.namedtuple("Pair", "first").first)  # type: ignore[attr-defined]
_PLAIN_CONTAINERS = (dict, list, tuple, collections.OrderedDict)

_stand_in_lock = threading.Lock()
_stand_in_users: collections.Counter[tuple[type | types.ModuleType, str, str]] = collections.Counter()
_replaced: dict[int, Any] = {}  # By a stand-in's id: what its class had under that name, or MISSING if inherited.


def type_name(cls: type) -> str:
    """The class's name with its module, such as `flax.nnx.module.Module`."""
    return f"{cls.__module__}.{cls.__qualname__}"


def class_member(cls: type, name: str) -> Any:
    """The member of a class or of its bases, unbound, or `MISSING`."""
    for base in cls.__mro__:
        if name in vars(base):
            return vars(base)[name]
    return MISSING


def own_dict(value: Any) -> dict[str, Any]:
    """The object's real `__dict__`, or an empty dictionary if it has none or overrides it."""
    descriptor = class_member(type(value), "__dict__")
    if isinstance(descriptor, types.GetSetDescriptorType | types.MemberDescriptorType):
        return descriptor.__get__(value)
    return {}


def attributes_of(value: Any) -> dict[str, Any]:
    """What an instance holds, in its dictionary and its slots."""
    found = dict(own_dict(value))
    for base in type(value).__mro__:
        if "__slots__" in vars(base):
            for name, member in vars(base).items():
                if type(member) is types.MemberDescriptorType:
                    held = _slot(member, value)
                    if held is not MISSING:
                        found[name] = held
    return found


def _slot(member: Any, value: Any) -> Any:
    try:
        return member.__get__(value)
    except AttributeError:  # The slot is empty.
        return MISSING


def cell_contents(cell: types.CellType) -> Any:
    """The value of a closure variable, or `MISSING` if it has none yet."""
    try:
        return cell.cell_contents
    except ValueError:  # The variable is not bound yet.
        return MISSING


def native_base(cls: type) -> type:
    """The nearest base that keeps data outside Python attributes, or `object`."""
    return next(base for base in cls.__mro__ if isinstance(vars(base).get("__new__"), types.BuiltinFunctionType))


class PathEnd(NamedTuple):
    """How far `follow` got along a path."""

    value: Any
    taken: str  # The path to the value, as source code.
    rest: tuple[PathStep, ...]  # The steps that could not be followed.
    owners: tuple[Any, ...]  # The objects that the path led through.


class StateBeforeTrace(Protocol):
    """What is known of objects from before a trace could change them."""

    def holds(self, value: Any) -> bool: ...
    def variables(self, namespace: dict[str, Any]) -> dict[str, Any]: ...


def follow(value: Any, read: Read, before: StateBeforeTrace) -> PathEnd:
    """Go down `read`'s path as far as it is plain data access, through objects that the trace has not changed."""
    taken = ""
    owners: tuple[Any, ...] = ()
    for position, step in enumerate(read.steps):
        rest = read.steps[position:]
        if before.holds(value):
            return PathEnd(value, taken, rest, owners)
        if step.is_attribute:
            found = _attribute(value, step.key, before)
        else:
            found = _item(value, step.key)
        if found is not MISSING:
            owners += (value,)
            taken += str(step)
            value = found
        elif type(value) is dict and rest == (PathStep(True, "get"),) and _has_constant_key(read):
            assert read.arguments is not None
            key = read.arguments[0]
            entry = (value[key],) if key in value else ()  # In a tuple, so that an absent key differs from None.
            return PathEnd(entry, f"{taken}.get({key!r})", (), (*owners, value))
        else:
            return PathEnd(value, taken, rest, owners)
    return PathEnd(value, taken, (), owners)


def _has_constant_key(read: Read) -> bool:
    return read.arguments is not None and len(read.arguments) > 0 and type(read.arguments[0]) in (str, int)


def _item(container: Any, key: Any) -> Any:
    """`container[key]`, or `MISSING` if reading that could run code or fail."""
    if type(key) is str and not insides.is_flags(container):
        entry = insides.option(container, key)
        if entry is not None:
            return entry[0]
    if type(container) not in _PLAIN_CONTAINERS or type(key) not in (str, int):
        return MISSING
    if isinstance(container, dict):
        return container.get(key, MISSING)
    if type(key) is int and -len(container) <= key < len(container):
        return container[key]
    return MISSING


def _attribute(value: Any, name: str, before: StateBeforeTrace) -> Any:
    """`value.name`, or `MISSING` if reading that could run the user's code or fail."""
    cls = type(value)
    if name in _origins.REFLECTIVE_ATTRIBUTES or name in _origins.UNCHECKABLE_ATTRIBUTES:
        return MISSING
    if issubclass(cls, types.ModuleType) and _origins.origin_of_module(value.__name__) is CodeOrigin.LIBRARY:
        return getattr(value, name, MISSING)  # Libraries load some names on first use.
    if cls is types.ModuleType and _origins.origin_of_module(value.__name__) is CodeOrigin.USER:
        return before.variables(vars(value)).get(name, MISSING)
    option = insides.option(value, name)
    if option is not None:
        return option[0]
    if cls is type:
        member = class_member(value, name)
        if hasattr(type(member), "__get__") or class_member(type, name) is not MISSING:
            return MISSING
        return member
    if issubclass(cls, type) or not isinstance(class_member(cls, "__getattribute__"), types.WrapperDescriptorType):
        return MISSING
    member = class_member(cls, name)
    if type(member) is TUPLE_FIELD or (type(member) is types.MemberDescriptorType and hasattr(cls, "__slots__")):
        return _slot(member, value)
    if hasattr(type(member), "__set__") or cls is types.MethodType:
        return MISSING
    return own_dict(value).get(name, MISSING)


def original_of(member: Any) -> Any:
    """What a stand-in replaced, or `MISSING` if that was inherited. Any other member is returned as it is."""
    while id(member) in _replaced:
        member = _replaced[id(member)]
    return member


def added_by_stand_ins(cls: type) -> set[str]:
    """The names that the class has only because of a stand-in."""
    return {
        name for owner, name, _ in list(_stand_in_users) if owner is cls and original_of(vars(cls).get(name)) is MISSING
    }


@contextlib.contextmanager
def standing_in(
    owner: type | types.ModuleType, name: str, wrap: Callable[[Any], Any], purpose: str = ""
) -> Iterator[None]:
    """Replace `owner.name` with `wrap(original)` within this context.

    Contexts that overlap share one stand-in, if they have one `purpose`.
    Every thread sees the stand-in, so it must act as the original wherever it is not wanted.
    """
    plain: Any = type if isinstance(owner, type) else types.ModuleType  # A metaclass may forbid assignment.
    with _stand_in_lock:
        if not _stand_in_users[owner, name, purpose]:
            member = inspect.getattr_static(owner, name)
            stand_in = wrap(member)
            if callable(stand_in):
                functools.update_wrapper(stand_in, member, updated=())
            _replaced[id(stand_in)] = vars(owner).get(name, MISSING)
            plain.__setattr__(owner, name, stand_in)
        _stand_in_users[owner, name, purpose] += 1
    try:
        yield
    finally:
        with _stand_in_lock:
            _stand_in_users[owner, name, purpose] -= 1
            if not _stand_in_users[owner, name, purpose]:
                del _stand_in_users[owner, name, purpose]
                own = _replaced.pop(id(vars(owner)[name]))
                if own is MISSING:
                    plain.__delattr__(owner, name)
                else:
                    plain.__setattr__(owner, name, own)
