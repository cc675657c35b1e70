"""Who else holds the arguments of a running call, and by which names they were passed.

An argument may be donated only if the caller keeps no second reference to it. `Caller` counts the references, and
`site_at` reads from the caller's bytecode which variables and containers the arguments came out of.

A reference count means nothing until the references that the call itself makes are taken off. Those depend on the
interpreter and on how the call is written, so they are measured on calls of each form. A local variable here that
refers to an argument or to its container would be counted too.
"""

import dis
import enum
import functools
import inspect
import itertools
import sys
import weakref
from collections.abc import Collection, Iterable
from types import CodeType, FrameType
from typing import Any, NamedTuple

import jax

from perfkit._compat.memory import SOLE_OWNER

_CALLS = ("CALL", "CALL_KW", "CALL_FUNCTION_EX")
_WAYS_INSIDE = ("LOAD_ATTR", "BINARY_SUBSCR", "BINARY_OP", *_CALLS)
_ASSIGNING = ("UNPACK_", "STORE_", "LOAD_", "EXTENDED_ARG")
_LOADS = ("LOAD_FAST", "LOAD_DEREF", "LOAD_GLOBAL", "LOAD_NAME")
_MAX_DEPTH = 4
_MAX_UNPACKED = 64  # A longer container is a data set, and not what a state is unpacked from.


class CallForm(enum.Enum):
    """How a call passes its positional arguments, which decides how many references it adds."""

    PLAIN = "f(a)"
    UNPACKED = "f(*a, b)"
    TUPLE = "f(*a), where the tuple `a` itself is handed on"


class CallSite(NamedTuple):
    """What the bytecode of one call says about its arguments."""

    form: CallForm
    arity: int | None  # None if the code does not show it.
    own_variables: frozenset[str]  # Those that no other function can see.
    shared_variables: frozenset[str]
    keys: frozenset[Any]  # Attribute names and constant subscripts.
    reads_locals: bool
    assigns_attribute: bool  # As in `self.state = step(self.state)`.


_sites: dict[int, dict[int, CallSite | None]] = {}  # By the id of a code object, and the offset in it.


def site_at(frame: FrameType) -> CallSite | None:
    """The call that the frame is making, or None if it is at another kind of instruction."""
    code = frame.f_code
    if id(code) not in _sites:
        _sites[id(code)] = {}
        weakref.finalize(code, _sites.pop, id(code), None).atexit = False
    known = _sites[id(code)]
    if frame.f_lasti not in known:
        known[frame.f_lasti] = _read_site(code, frame.f_lasti)
    return known[frame.f_lasti]


def _read_site(code: CodeType, offset: int) -> CallSite | None:
    instructions = list(dis.get_instructions(code))
    *before, call = [instruction for instruction in instructions if instruction.offset <= offset]
    if call.opname not in _CALLS:
        return None
    parts = [instruction for instruction in before if _is_within(instruction, call)]
    variables: set[str] = set()
    for part in parts:
        if not any(load in part.opname for load in _LOADS):
            continue
        if isinstance(part.argval, tuple):  # Python 3.13 joins two instructions into one.
            variables.update(part.argval)
        else:
            variables.add(part.argval)
    keys = {part.argval for part in parts if part.opname in ("LOAD_ATTR", "LOAD_CONST", "LOAD_SMALL_INT")}
    keys = {key for key in keys if isinstance(key, str | int)}
    cells = variables.intersection((*code.co_cellvars, *code.co_freevars))
    own = variables.intersection(code.co_varnames) - cells
    arity = None
    if call.opname != "CALL_FUNCTION_EX":
        form = CallForm.PLAIN
        arity = call.arg
    elif any(part.opname in ("LIST_EXTEND", "BUILD_TUPLE") for part in parts):
        form = CallForm.UNPACKED
    else:
        form = CallForm.TUPLE
    looks_inside = arity is None or any(part.opname in _WAYS_INSIDE for part in parts)
    assignment = itertools.takewhile(lambda later: later.opname.startswith(_ASSIGNING), instructions[len(before) + 1 :])
    return CallSite(
        form=form,
        arity=arity,
        own_variables=frozenset(own),
        shared_variables=frozenset(variables - own),
        keys=frozenset(keys),
        reads_locals=bool(cells or (own and looks_inside)),
        assigns_attribute=any(later.opname == "STORE_ATTR" for later in assignment),
    )


def _is_within(instruction: dis.Instruction, call: dis.Instruction) -> bool:
    """Whether the instruction's source text lies inside that of the call."""
    inner = instruction.positions
    outer = call.positions
    if inner is None or outer is None or inner.lineno is None or outer.lineno is None:
        return False
    starts_later = (inner.lineno, inner.col_offset or 0) >= (outer.lineno, outer.col_offset or 0)
    ends_sooner = (inner.end_lineno, inner.end_col_offset or 0) <= (outer.end_lineno, outer.end_col_offset or 0)
    return starts_later and ends_sooner


class Holders(NamedTuple):
    """How the caller reached some of its arguments."""

    surplus: dict[int, int]  # By an argument's id, its references besides one owner's. A temporary has -1.
    aliased: set[int]  # The ids of the arguments that came out of a container with a second owner, or an unknown one.
    names: set[Any]  # By which another thread could reach them.


class Caller:
    """The frame that is calling a step, and the reference counts of the arguments.

    Make it first thing in `__call__(self, *args, **kwargs)`, before anything else refers to an argument.
    """

    __slots__ = ("_args", "_counts", "_kwargs", "frame")

    def __init__(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        self._counts = [*map(sys.getrefcount, args), *map(sys.getrefcount, kwargs.values())]
        self._args = args
        self._kwargs = kwargs
        self.frame = sys._getframe(1).f_back

    def holders(self, wanted: Collection[int]) -> Holders | None:
        """Who holds the arguments with these ids.

        None if Python code did not make the call itself, as under `map`.
        """
        if self.frame is None:
            return None
        site = site_at(self.frame)
        if site is None or site.arity not in (None, len(self._counts)):
            return None
        containers, contents, names, unreached = _search(self.frame, site, wanted)
        form = site.form
        if form is CallForm.TUPLE and any(type(container) is not tuple for container in containers[:1]):
            form = CallForm.UNPACKED
        allowed = [SOLE_OWNER] * len(containers)
        if form is CallForm.TUPLE and containers:
            allowed[0] += 1
        counts = list(map(sys.getrefcount, containers))
        aliased: set[int] = set()
        for position, held in enumerate(contents):
            if counts[position] > allowed[position]:
                aliased |= held
        by_position, by_keyword = _counts_for_one_owner(form, bool(self._kwargs))
        expected = [by_position] * len(self._args) + [by_keyword] * len(self._kwargs)
        ids = map(id, (*self._args, *self._kwargs.values()))
        surplus = {key: count - usual for key, count, usual in zip(ids, self._counts, expected, strict=True)}
        if site.reads_locals or not site.own_variables:  # Otherwise they are the caller's own variables.
            aliased.update(key for key in unreached if surplus.get(key) == 0)
        return Holders(surplus, aliased, names)


class _Probe:
    def __call__(self, /, *args: Any, **kwargs: Any) -> list[int]:
        return Caller(args, kwargs)._counts


@functools.cache
def _counts_for_one_owner(form: CallForm, has_keywords: bool) -> tuple[int, int]:
    """The reference counts of an argument with one owner, if passed by position and if by keyword."""
    probe = _Probe()
    first = object()
    last = object()
    bundle = (object(),)
    match form, has_keywords:
        case CallForm.PLAIN, False:
            counts = probe(first)
        case CallForm.PLAIN, True:
            counts = probe(first, last=last)
        case CallForm.UNPACKED, False:
            counts = probe(*bundle, None)
        case CallForm.UNPACKED, True:
            counts = probe(*bundle, None, last=last)
        case CallForm.TUPLE, False:
            counts = probe(*bundle)
        case CallForm.TUPLE, True:
            counts = probe(*bundle, last=last)
    return counts[0], counts[-1]


def _variables(frame: FrameType, site: CallSite) -> dict[str, Any]:
    """The values of the variables that the call names."""
    code = frame.f_code
    names = site.own_variables | site.shared_variables
    found = {name: frame.f_globals[name] for name in site.shared_variables if name in frame.f_globals}
    is_function = code.co_flags & inspect.CO_OPTIMIZED
    if is_function and not site.reads_locals:
        return found
    local = [frame.f_locals]  # In a list, because `SOLE_OWNER` is measured on an item of a list.
    found.update({name: local[0][name] for name in names if name in local[0]})
    # Before Python 3.13 this is a snapshot that the frame keeps, so it would be a second owner of every variable.
    if is_function and type(local[0]) is dict and max(map(sys.getrefcount, local)) <= SOLE_OWNER:
        for name in (*code.co_varnames, *code.co_cellvars, *code.co_freevars):
            local[0].pop(name, None)
    return found


class _Paths(NamedTuple):
    """The paths from a call's variables to some of its arguments."""

    containers: list[Any]  # Each after those that it holds.
    contents: list[set[int]]  # The ids of the arguments that each leads to.
    names: set[Any]
    unreached: set[int]


def _search(frame: FrameType, site: CallSite, wanted: Collection[int]) -> _Paths:
    found: dict[int, tuple[Any, set[int]]] = {}
    names: set[Any] = set()
    unreached = set(wanted)
    for name, value in _variables(frame, site).items():
        reached = _reach(value, site, wanted, found, names, _MAX_DEPTH)
        unreached -= reached
        if reached and name in site.shared_variables:
            names.add(name)
    containers = [container for container, _ in found.values()]
    return _Paths(containers, [held for _, held in found.values()], names, unreached)


def _reach(
    value: Any, site: CallSite, wanted: Collection[int], found: dict[int, Any], names: set[Any], depth: int
) -> set[int]:
    """The ids of the wanted arguments that `value` leads to. Adds the containers on the way to `found`."""
    if id(value) in wanted:
        return {id(value)}
    members, items = _parts(value)
    reached = {key for key in map(id, items) if key in wanted}
    for key in site.keys:
        if depth == 0 or key not in members:
            continue
        inner = _reach(members[key], site, wanted, found, names, depth - 1)
        if inner:
            reached |= inner
            names.add(key)
    # A second name for an object that is updated in place, such as a trainer, is no snapshot.
    is_updated_in_place = site.assigns_attribute and not jax.tree_util.default_registry.is_node(type(value))
    if reached and not is_updated_in_place:
        found[id(value)] = value, reached
    return reached


def _parts(value: Any) -> tuple[Any, Iterable[Any]]:
    """Its members by name or index, and the items that unpacking it would give. None of its own code runs."""
    if isinstance(value, dict):
        if len(value) > _MAX_UNPACKED:
            return {}, ()
        members = dict(dict.items(value))
        return members, members.values()
    if isinstance(value, tuple | list):
        if len(value) > _MAX_UNPACKED:
            return {}, ()
        members = dict(enumerate(value))
        members.update(zip(getattr(value, "_fields", ()), value, strict=False))
        return members, value
    try:
        return object.__getattribute__(value, "__dict__"), ()
    except AttributeError:
        return {}, ()
