"""Where the values that a piece of code names end up, from its bytecode alone.

No hook tells when a set is iterated or an object is printed, so this follows values along the stack instead. A
value is known by its sources: the variables, attributes and constant keys that it may have come from.
"""

import dis
from collections.abc import Iterable
from types import CodeType
from typing import Any, NamedTuple

# Sources that are not names.
NEW_SET = "<a new set>"
NEW_FUNCTION = "<a new function>"
_VIEW = "<the keys of a dictionary>"
_NUMBERS = "<numbers>"

_SET_BUILDERS = frozenset({"set", "frozenset", "<setcomp>"})
_ORDER_FREE = frozenset("all any bool isinstance issubclass len max min sorted type".split())
_ORDER_FREE_METHODS = frozenset("add clear discard isdisjoint issubset issuperset remove".split())
_SET_ALGEBRA = frozenset("copy difference intersection symmetric_difference union".split())
_SET_UPDATES = frozenset("difference_update intersection_update symmetric_difference_update update".split())
_TO_TEXT = frozenset("__repr__ __str__ ascii format pformat repr str".split())
_APPLIERS = frozenset({"map", "max", "min", "sorted"})  # As in `sorted(items, key=repr)`.
_OUTPUT = frozenset("critical debug error exception info named_scope print warn warning".split())

_FORMATS = frozenset({"FORMAT_VALUE", "FORMAT_SIMPLE", "FORMAT_WITH_SPEC", "CONVERT_VALUE", "BUILD_STRING"})
_TESTS = frozenset({"COMPARE_OP", "CONTAINS_OP", "IS_OP", "TO_BOOL", "UNARY_NOT"})
_CONTAINERS = frozenset({"BUILD_TUPLE", "BUILD_LIST", "BUILD_MAP", "BUILD_CONST_KEY_MAP"})
_NAME_LOADS = frozenset({"LOAD_GLOBAL", "LOAD_NAME", "LOAD_DEREF", "LOAD_CLASSDEREF"})
_NOTHING = frozenset("COPY_FREE_VARS EXTENDED_ARG MAKE_CELL NOP NOT_TAKEN PRECALL RESUME".split())
_DISCARDS = ("POP_", "JUMP", "DELETE_", "END_", "RETURN_CONST", "RERAISE", "SET_ADD")
_CONSUMES = ("STORE_", "LIST_", "MAP_ADD", "DICT_", "RETURN_VALUE", "RAISE_")
_ENDS = ("RETURN_VALUE", "RETURN_CONST", "RAISE_VARARGS", "RERAISE", "JUMP_FORWARD", "JUMP_BACKWARD")


class Flow(NamedTuple):
    """What one piece of code does with the values that it names."""

    code: CodeType
    ordered: set[str]  # The sources that are iterated, or that go where they cannot be followed.
    printed: set[str]  # The sources whose text is used for more than a message.
    stores: set[tuple[str, str]]  # A source, and the attribute, global or cell that it is assigned to.
    passed: set[tuple[str, str]]  # A source, and the name of a function that it is passed to.


class _StackValue(NamedTuple):
    """What is known of one value on the stack."""

    sources: frozenset[str] = frozenset()
    name: str = ""  # What it was last reached by, in case it is called or used as a key.
    owner: frozenset[str] = frozenset()  # The sources of the object that it is an attribute of.
    printed: frozenset[str] = frozenset()  # For a text, the sources of what it shows.

    def merged(self, other: "_StackValue") -> "_StackValue":
        name = self.name if self.name == other.name else ""
        return _StackValue(self.sources | other.sources, name, self.owner | other.owner, self.printed | other.printed)


_PLAIN = _StackValue()


def parameter(name: str) -> str:
    """The source that stands for a parameter."""
    return f"<parameter {name}>"


def result_of(name: str) -> str:
    """The source that stands for the result of calling `name`."""
    return f"{name}()"


def has_fixed_hash(value: Any) -> bool:
    """Whether the value hashes alike in every process, as numbers do and strings do not."""
    if type(value) in (tuple, frozenset):
        return all(map(has_fixed_hash, value))
    return type(value) in (int, bool) or (type(value) is float and value == value)  # A NaN's hash is its address.


def _from(*sources: str) -> _StackValue:
    return _StackValue(frozenset(sources))


def _union(values: Iterable[_StackValue]) -> _StackValue:
    result = _PLAIN
    for value in values:
        result = result.merged(value)
    return result


def analyse(code: CodeType) -> Flow:
    """Follow the values that `code` names to where it iterates, prints, stores or passes them."""
    interpreter = _FlowInterpreter(code)
    instructions = list(dis.get_instructions(code))
    has_loop = any("BACKWARD" in instruction.opname for instruction in instructions)
    passes = 3 if has_loop else 1  # What a loop assigns reaches its start on the next pass.
    for _ in range(passes):
        interpreter.run(instructions)
    return Flow(code, interpreter.ordered, interpreter.printed, interpreter.stores, interpreter.passed)


class _FlowInterpreter:
    """Runs bytecode on sources in place of values. An instruction that it does not know uses its operands."""

    def __init__(self, code: CodeType) -> None:
        self.ordered: set[str] = set()
        self.printed: set[str] = set()
        self.stores: set[tuple[str, str]] = set()
        self.passed: set[tuple[str, str]] = set()
        self._code = code
        self._stack: list[_StackValue] = []
        self._locals: dict[str, _StackValue] = {}
        self._ever_assigned: dict[str, _StackValue] = {}
        self._arrivals: dict[int, tuple[list[_StackValue], dict[str, _StackValue]]] = {}
        self._uses: list[_StackValue] = []  # Since the last jump. They are forgotten if the code goes on to raise.
        self._calls: list[tuple[str, str]] = []  # Likewise.
        self._keywords: tuple[str, ...] = ()
        self._last_constant: Any = None

    def run(self, instructions: list[dis.Instruction]) -> None:
        self._stack = []
        self._locals = {}
        for name in self._code.co_varnames:
            self._assign(name, _from(parameter(name)))
        falls_through = True
        for instruction in instructions:
            if instruction.offset in self._arrivals:
                self._keep_uses()
                if falls_through:
                    self._arrive(instruction.offset, self._stack)
                stack, variables = self._arrivals[instruction.offset]
                self._stack = list(stack)
                self._locals = dict(variables)
            elif not falls_through:  # An exception handler, which can be entered from anywhere.
                self._stack = []
                self._locals = dict(self._ever_assigned)
            self._execute(instruction)
            falls_through = not instruction.opname.startswith(_ENDS)
            if instruction.opname == "RAISE_VARARGS":
                self._uses.clear()
                self._calls.clear()
            elif not falls_through:
                self._keep_uses()
        self._keep_uses()

    def _keep_uses(self) -> None:
        """Add the uses since the last jump to the result, now that they are known not to lead to a `raise`."""
        for value in self._uses:
            self.ordered |= value.sources | value.printed
            self.printed |= value.printed
        self.passed.update(self._calls)
        self._uses.clear()
        self._calls.clear()

    def _arrive(self, offset: int, stack: list[_StackValue]) -> None:
        """Merge the current state into that of the other paths that lead to `offset`."""
        other_stack, other_locals = self._arrivals.get(offset, (stack, self._locals))
        pairs_from_top = zip(reversed(stack), reversed(other_stack), strict=False)
        from_top = [one.merged(other) for one, other in pairs_from_top]
        variables = {name: value.merged(other_locals.get(name, value)) for name, value in self._locals.items()}
        self._arrivals[offset] = from_top[::-1], variables

    def _assign(self, name: str, value: _StackValue) -> None:
        self._locals[name] = value
        self._ever_assigned[name] = value.merged(self._ever_assigned.get(name, value))

    def _pop(self, count: int) -> list[_StackValue]:
        """The top `count` values, lowest first. Plain values make up for any that the stack lacks."""
        values = []
        for _ in range(count):
            values.append(self._stack.pop() if self._stack else _PLAIN)
        values.reverse()
        return values

    def _execute(self, instruction: dis.Instruction) -> None:
        name = instruction.opname
        if name in _NOTHING:
            return
        if instruction.opcode in dis.hasjrel:
            self._jump(instruction)
        elif "_FAST" in name and not name.startswith("DELETE"):
            self._move_locals(name, instruction.argval)
        elif name == "KW_NAMES":
            self._keywords = self._code.co_consts[instruction.arg or 0]
        elif name in ("CALL", "CALL_KW"):
            if name == "CALL_KW":
                self._pop(1)
                self._keywords = self._last_constant
            first, second, *arguments = self._pop(instruction.argval + 2)
            callee = first if first.name else second  # The other slot holds NULL or `self`.
            self._stack.append(self._call(callee, [first, second], arguments))
            self._keywords = ()
        elif name == "COPY":
            values = self._pop(instruction.argval)
            self._stack += [*values, values[0]]
        elif name == "SWAP":
            lowest, *between, top = self._pop(instruction.argval)
            self._stack += [top, *between, lowest]
        else:
            self._compute(instruction, dis.stack_effect(instruction.opcode, instruction.arg))

    def _jump(self, instruction: dis.Instruction) -> None:
        self._keep_uses()
        self._arrive(instruction.argval, self._stack_after(instruction, jumps=True))
        self._stack = self._stack_after(instruction, jumps=False)

    def _stack_after(self, instruction: dis.Instruction, *, jumps: bool) -> list[_StackValue]:
        effect = dis.stack_effect(instruction.opcode, instruction.arg, jump=jumps)
        if effect > 0:
            return self._stack + [_PLAIN] * effect
        return self._stack[: max(len(self._stack) + effect, 0)]

    def _move_locals(self, name: str, variables: Any) -> None:
        """Load or store local variables. Python 3.13 joins two such actions in one instruction."""
        actions = [word for word in name.split("_") if word in ("LOAD", "STORE")]
        if len(actions) <= 1:
            variables = [variables]
        for action, variable in zip(actions, variables, strict=True):
            if action == "LOAD":
                self._stack.append(self._locals.get(variable, _PLAIN))
            else:
                self._assign(variable, self._pop(1)[0])

    def _compute(self, instruction: dis.Instruction, effect: int) -> None:
        """Run an instruction that is no jump or call. `effect` is the change in the stack's height."""
        name = instruction.opname
        argument = instruction.argval
        if name == "LOAD_CONST":
            self._last_constant = argument
            self._stack.append(_constant(argument))
        elif name in _NAME_LOADS:
            source = NEW_SET if argument in _SET_BUILDERS else argument
            self._stack += [_PLAIN] * (effect - 1) + [_StackValue(frozenset({source}), argument)]
        elif name in ("LOAD_ATTR", "LOAD_METHOD"):
            owner = self._pop(1)[0]
            self._uses.append(_StackValue(printed=owner.printed))
            self._stack += [_PLAIN] * effect + [_StackValue(frozenset({argument}), argument, owner.sources)]
        elif name in ("STORE_ATTR", "STORE_GLOBAL", "STORE_DEREF"):
            value = self._pop(-effect)[0]
            self.stores.update((source, argument) for source in value.sources)
            self._uses.append(_StackValue(printed=value.printed))
        elif name == "SET_UPDATE":  # A literal of three or more constants starts as an empty set.
            built, added = self._pop(2)
            self._stack.append(added if added.sources == {_NUMBERS} else built)
        elif name.startswith(_DISCARDS) or (name == "RETURN_VALUE" and self._code.co_name == "<setcomp>"):
            self._pop(-effect)
        elif name.startswith(_CONSUMES):
            self._uses += self._pop(-effect)
        elif name.startswith(("LOAD_", "PUSH_")) and effect > 0:
            self._stack += [_PLAIN] * effect
        else:
            count = 1 - effect
            if not name.startswith("BUILD_"):  # Only these can make a value from no operands.
                count = max(count, 1)
            operands = self._pop(count)
            self._stack += [self._result(instruction, operands)] * (len(operands) + effect)

    def _result(self, instruction: dis.Instruction, operands: list[_StackValue]) -> _StackValue:
        """The result of an operator, or of building a container or a text."""
        name = instruction.opname
        symbol = instruction.argrepr.rstrip("=")
        everything = _union(operands)
        if name in _FORMATS or (name == "BINARY_OP" and symbol == "%" and operands[0].name):
            return _StackValue(printed=everything.sources | everything.printed)
        if name in _CONTAINERS:
            return _StackValue(everything.sources - {_NUMBERS}, printed=everything.printed)
        self._uses.append(_StackValue(printed=everything.printed))
        if name in _TESTS:
            return _PLAIN
        if name in ("MAKE_FUNCTION", "SET_FUNCTION_ATTRIBUTE"):
            return _StackValue(frozenset({NEW_FUNCTION}), operands[-1].name)
        if name == "BUILD_SET":
            if operands and all(operand.sources == {_NUMBERS} for operand in operands):
                return _from(_NUMBERS)
            return _from(NEW_SET)
        if name == "BINARY_SUBSCR" or (name == "BINARY_OP" and symbol == "[]"):
            return _item(*operands)
        if name == "BINARY_OP" and symbol in ("&", "|", "-", "^"):
            if symbol in "&-" and operands[0].sources == {_NUMBERS}:
                return operands[0]
            if _VIEW in everything.sources:  # As in `a.keys() & b`, which is a set.
                return _StackValue(everything.sources | {NEW_SET})
            return _StackValue(everything.sources)
        self._uses += operands
        return _PLAIN

    def _call(self, callee: _StackValue, slots: list[_StackValue], arguments: list[_StackValue]) -> _StackValue:
        """The result of a call, judged by the name of the function."""
        name = callee.name
        given = _union(arguments)
        if name in _OUTPUT:
            return _PLAIN
        if name in _TO_TEXT:
            printed = given.sources | given.printed
            if name != "format":  # The owner of `format` is the template.
                printed |= callee.owner
            return _StackValue(printed=printed)
        self._uses.append(_StackValue(printed=given.printed))
        if name in _APPLIERS and not _TO_TEXT.isdisjoint(given.sources):
            self._uses.append(_StackValue(printed=given.sources))
        if name == "getattr" and len(arguments) > 1:
            return _item(arguments[0], arguments[1]).merged(_union(arguments[2:]))
        if name in _SET_BUILDERS:
            if given.sources == {_NUMBERS}:
                return _from(_NUMBERS)
            return _from(NEW_SET)
        if (name in _ORDER_FREE and "key" not in self._keywords) or name in _ORDER_FREE_METHODS:
            return _PLAIN
        if name in _SET_ALGEBRA:
            return _StackValue(callee.owner | given.sources)
        if name in _SET_UPDATES and NEW_SET in callee.owner:
            return _PLAIN
        if name == "get" and arguments:
            return _item(_StackValue(callee.owner), arguments[0]).merged(_union(arguments[1:]))
        self._calls += [(source, name) for source in given.sources]
        if name == "range":
            return _from(_NUMBERS)
        if name == "keys":
            return _from(_VIEW)
        if name in ("items", "values"):
            return _StackValue(callee.owner | {_VIEW})
        self._uses += [*slots, _StackValue(callee.owner)]
        return _from(result_of(name))


def _item(container: _StackValue, key: _StackValue) -> _StackValue:
    if key.name and not key.sources:  # A constant key.
        return _from(key.name)
    return _StackValue(container.sources)


def _constant(value: Any) -> _StackValue:
    if isinstance(value, CodeType):
        return _StackValue(name=value.co_name)
    if type(value) is str:
        return _StackValue(name=value)
    if has_fixed_hash(value):
        return _from(_NUMBERS)
    if type(value) is frozenset and len(value) > 1:
        return _from(NEW_SET)
    return _PLAIN
