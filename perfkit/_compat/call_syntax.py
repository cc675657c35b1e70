"""How the call that a frame is making is written: its form, and the names and keys in its arguments."""

import dis
import enum
import itertools
import weakref
from types import CodeType, FrameType
from typing import Any, NamedTuple

_CALLS = ("CALL", "CALL_KW", "CALL_FUNCTION_EX")
_WAYS_INSIDE = ("LOAD_ATTR", "BINARY_SUBSCR", "BINARY_OP", *_CALLS)
_ASSIGNING = ("UNPACK_", "STORE_", "LOAD_", "EXTENDED_ARG")
_LOADS = ("LOAD_FAST", "LOAD_DEREF", "LOAD_GLOBAL", "LOAD_NAME")


class Form(enum.Enum):
    PLAIN = "f(a)"
    UNPACKED = "f(*a, b)"
    TUPLE = "f(*a), where the tuple `a` itself is handed on"


class Site(NamedTuple):
    form: Form
    arity: int | None  # None if the code does not show it.
    own_variables: frozenset[str]  # Those that no other function can see.
    shared_variables: frozenset[str]
    keys: frozenset[Any]  # Attribute names and constant subscripts.
    reads_locals: bool
    assigns_attribute: bool  # As in `self.state = step(self.state)`.


_sites: dict[int, dict[int, Site | None]] = {}  # By the id of a code object, and the offset in it.


def site_at(frame: FrameType) -> Site | None:
    code = frame.f_code
    if id(code) not in _sites:
        _sites[id(code)] = {}
        weakref.finalize(code, _sites.pop, id(code), None).atexit = False
    known = _sites[id(code)]
    if frame.f_lasti not in known:
        known[frame.f_lasti] = _read_site(code, frame.f_lasti)
    return known[frame.f_lasti]


def _read_site(code: CodeType, offset: int) -> Site | None:
    instructions = list(dis.get_instructions(code))
    *before, call = [instruction for instruction in instructions if instruction.offset <= offset]
    if call.opname not in _CALLS:
        return None
    parts = [instruction for instruction in before if _is_within(instruction, call)]
    variables: set[str] = set()
    for part in parts:
        if any(load in part.opname for load in _LOADS):  # Python 3.13 joins two instructions into one.
            variables.update(part.argval if isinstance(part.argval, tuple) else [part.argval])
    keys = {part.argval for part in parts if part.opname in ("LOAD_ATTR", "LOAD_CONST", "LOAD_SMALL_INT")}
    keys = {key for key in keys if isinstance(key, str | int)}
    cells = variables.intersection((*code.co_cellvars, *code.co_freevars))
    own = variables.intersection(code.co_varnames) - cells
    form, arity = Form.PLAIN, call.arg
    if call.opname == "CALL_FUNCTION_EX":
        builds_a_tuple = any(part.opname in ("LIST_EXTEND", "BUILD_TUPLE") for part in parts)
        form, arity = Form.UNPACKED if builds_a_tuple else Form.TUPLE, None
    looks_inside = arity is None or any(part.opname in _WAYS_INSIDE for part in parts)
    assignment = itertools.takewhile(lambda later: later.opname.startswith(_ASSIGNING), instructions[len(before) + 1 :])
    return Site(
        form=form,
        arity=arity,
        own_variables=frozenset(own),
        shared_variables=frozenset(variables - own),
        keys=frozenset(keys),
        reads_locals=bool(cells or (own and looks_inside)),
        assigns_attribute=any(later.opname == "STORE_ATTR" for later in assignment),
    )


def _is_within(instruction: dis.Instruction, call: dis.Instruction) -> bool:
    inner, outer = instruction.positions, call.positions
    if inner is None or outer is None or inner.lineno is None or outer.lineno is None:
        return False
    starts_later = (inner.lineno, inner.col_offset or 0) >= (outer.lineno, outer.col_offset or 0)
    ends_sooner = (inner.end_lineno, inner.end_col_offset or 0) <= (outer.end_lineno, outer.end_col_offset or 0)
    return starts_later and ends_sooner
