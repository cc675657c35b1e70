"""What a code object is, and what it reads, from its bytecode alone.

`bytecode_digest` identifies the code. `summarize_bytecode` lists the variables, attributes and modules that it
names, which are the only ways for it to reach a value that it was not passed.
"""

import dis
import hashlib
import inspect
import re
import weakref
from collections.abc import Iterator
from types import CodeType
from typing import Any, NamedTuple

_GLOBAL_LOADS = frozenset({"LOAD_GLOBAL", "LOAD_NAME", "LOAD_FROM_DICT_OR_GLOBALS"})
_CELL_LOADS = frozenset({"LOAD_DEREF", "LOAD_CLASSDEREF", "LOAD_FROM_DICT_OR_DEREF"})
_REBINDINGS = frozenset({"STORE_GLOBAL", "STORE_DEREF"})
_ATTRIBUTE_LOADS = frozenset({"LOAD_ATTR", "LOAD_METHOD"})
_CONSTANT_LOADS = frozenset({"LOAD_CONST", "LOAD_SMALL_INT"})
_PADDING = frozenset({"EXTENDED_ARG", "NOP", "NOT_TAKEN", "PRECALL", "PUSH_NULL"})
_FIELD_ATTRIBUTE = re.compile(r"\.(\w+)")

NOT_CONSTANT = object()


class PathStep(NamedTuple):
    """One step of a path into a value: `.key` or `[key]`."""

    is_attribute: bool
    key: Any

    def __str__(self) -> str:
        if self.is_attribute:
            return f".{self.key}"
        return f"[{self.key!r}]"


class Read(NamedTuple):
    """A global or closure variable, and the constant path that the code follows into it at once."""

    is_global: bool
    name: str
    steps: tuple[PathStep, ...]
    arguments: tuple[Any, ...] | None  # Given if the end of the path is called with simple arguments.


class Import(NamedTuple):
    """An import statement within a function."""

    module: str
    level: int
    members: tuple[str, ...]


class Summary(NamedTuple):
    """All that a code object names, apart from the code nested in it."""

    digest: str
    reads: tuple[Read, ...]
    imports: tuple[Import, ...]
    names: frozenset[str]  # Attributes that it may read on objects other than `reads`.
    matches_by_position: bool  # Such a class pattern reads attributes that it does not name.
    rebinds: frozenset[str]  # The global and closure variables that it assigns.


class _Instruction(NamedTuple):
    name: str
    value: Any
    is_jump_target: bool


_summaries: dict[int, Summary] = {}


def summarize_bytecode(code: CodeType) -> Summary:
    """The code's `Summary`, which is kept for as long as the code is alive."""
    summary = _summaries.get(id(code))  # By identity: code objects that are equal can differ.
    if summary is None:
        summary = _summarize(code)
        _summaries[id(code)] = summary
        weakref.finalize(code, _summaries.pop, id(code), None).atexit = False
    return summary


def bytecode_digest(code: CodeType) -> str:
    """A digest of the code without its file, line numbers and names of locals, which cannot change a program."""
    flags = code.co_flags
    arguments = code.co_argcount + code.co_kwonlyargcount
    arguments += bool(flags & inspect.CO_VARARGS) + bool(flags & inspect.CO_VARKEYWORDS)
    visible_names = code.co_varnames
    if {"locals", "vars", "dir"}.isdisjoint(code.co_names):
        visible_names = code.co_varnames[:arguments]
    parts = (
        code.co_code,
        code.co_exceptiontable,
        code.co_names,
        visible_names,
        code.co_freevars,
        code.co_cellvars,
        code.co_name,
        (code.co_argcount, code.co_posonlyargcount, code.co_kwonlyargcount, flags),
        [_constant(constant) for constant in code.co_consts],
    )
    return hashlib.blake2b(ascii(parts).encode(), digest_size=16).hexdigest()


def _constant(value: Any) -> Any:
    if isinstance(value, CodeType):
        return "code", bytecode_digest(value)
    if isinstance(value, frozenset):
        return "set", sorted(ascii(_constant(item)) for item in value)
    if isinstance(value, tuple):
        return "tuple", [_constant(item) for item in value]
    if type(value) is int:
        return "int", hex(value)
    return value


def _instructions(code: CodeType) -> Iterator[_Instruction]:
    """The instructions without padding, and with one name for a subscript in every version of Python."""
    is_target = False
    for instruction in dis.get_instructions(code):
        is_target = is_target or instruction.is_jump_target
        name = instruction.opname
        if name in _PADDING:
            continue
        if name == "BINARY_OP" and instruction.argrepr == "[]":
            name = "BINARY_SUBSCR"
        yield _Instruction(name, instruction.argval, is_target)
        is_target = False


def _summarize(code: CodeType) -> Summary:
    end = _Instruction("END", None, is_jump_target=True)
    instructions = [*_instructions(code), end, end]  # `_steps` looks two instructions ahead.
    reads = []
    imports = []
    patterns = [instruction.value for instruction in instructions if instruction.name == "MATCH_CLASS"]
    names: set[str] = set()
    for constant in code.co_consts:
        names.update(_names_in(constant, bool(patterns)))
    position = 0
    while position < len(instructions):
        name, value, _ = instructions[position]
        position += 1
        if name in _GLOBAL_LOADS or (name in _CELL_LOADS and value in code.co_freevars):
            steps, position = _steps(instructions, position)
            reads.append(Read(name in _GLOBAL_LOADS, value, steps, _arguments(instructions, position)))
        elif name in _ATTRIBUTE_LOADS or name in ("LOAD_SUPER_ATTR", "IMPORT_FROM"):
            names.add(value)
        elif name == "IMPORT_NAME":
            level = instructions[position - 3].value
            members = instructions[position - 2].value or ()
            imports.append(Import(value, level, members))
    rebinds = frozenset(instruction.value for instruction in instructions if instruction.name in _REBINDINGS)
    return Summary(bytecode_digest(code), tuple(reads), tuple(imports), frozenset(names), any(patterns), rebinds)


def _names_in(constant: Any, has_class_patterns: bool) -> Iterator[str]:
    """A format field can name attributes, and so can the tuple of keywords in a class pattern."""
    if isinstance(constant, tuple) and has_class_patterns:
        yield from (item for item in constant if isinstance(item, str))
    elif isinstance(constant, str) and "{" in constant:
        yield from _FIELD_ATTRIBUTE.findall(constant)


def _steps(instructions: list[_Instruction], position: int) -> tuple[tuple[PathStep, ...], int]:
    """The attributes and constant subscripts that follow `position`, and the position after them."""
    steps = []
    while not instructions[position].is_jump_target:  # Another value may arrive by the jump.
        instruction = instructions[position]
        following = instructions[position + 1]
        if instruction.name in _ATTRIBUTE_LOADS:
            steps.append(PathStep(True, instruction.value))
            position += 1
        elif instruction.name in _CONSTANT_LOADS and following.name == "BINARY_SUBSCR" and not following.is_jump_target:
            steps.append(PathStep(False, instruction.value))
            position += 2
        else:
            break
    return tuple(steps), position


def _arguments(instructions: list[_Instruction], position: int) -> tuple[Any, ...] | None:
    """The arguments of the call that follows `position`, if nothing but loads and literals come before it."""
    stack: list[Any] = []
    for index in range(position, len(instructions)):
        name, value, is_jump_target = instructions[index]
        if is_jump_target:
            return None
        if name == "CALL" and value == len(stack):
            return tuple(stack)
        if name in _CONSTANT_LOADS:
            stack.append(value)
        elif name == "LOAD_GLOBAL":
            stack.append(Read(True, value, (), None))
        elif name in ("LOAD_FAST", "LOAD_FAST_BORROW", "LOAD_DEREF") or (name, value) == ("BUILD_MAP", 0):
            stack.append(NOT_CONSTANT)
        elif name == "LOAD_ATTR" and stack:
            owner = stack[-1]
            if type(owner) is Read:
                stack[-1] = owner._replace(steps=(*owner.steps, PathStep(True, value)))
            else:
                stack[-1] = NOT_CONSTANT
        elif name == "BINARY_SUBSCR" and len(stack) >= 2:
            stack[-2:] = [NOT_CONSTANT]
        elif name in ("BUILD_LIST", "BUILD_TUPLE") and len(stack) >= value:
            stack[len(stack) - value :] = [NOT_CONSTANT]
        else:
            return None
    return None
