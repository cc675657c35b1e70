"""Finding the label of each instruction of a compiled program, from its text.

An instruction names the scope of the equation that it comes from. A fusion goes by its matmul, if it has one. XLA
drops that name from some convolutions, which are then known by their sizes, and gives none to the copies that it adds,
which go with the instructions that need them.
"""

import math
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from perfkit.watching._labels import COMMUNICATION, SCOPE, Label, Labelling

_COMPUTATION = re.compile(r"(?:ENTRY )?%?([\w.-]+) \(.*\{$")
_INSTRUCTION = re.compile(r"\s+(?:ROOT )?%?([\w.-]+) = (.*?) ([\w-]+)\((.*)")
_OPERAND = re.compile(r"%([\w.-]+)")
_CALLED = re.compile(r"\bcalls=%?([\w.-]+)")
_SHAPE = re.compile(r"\[([\d,]*)\]")
_LABEL = re.compile(rf"{SCOPE}(\d+)")
_MATMULS = ("dot", "convolution")
_COLLECTIVES = ("all-gather", "all-reduce", "all-to-all", "collective-", "ragged-all-to-all", "reduce-scatter")
_CONTAINERS = ("while", "call", "conditional")


class Instruction(NamedTuple):
    """What the profile needs to know of an instruction."""

    labels: Sequence[Label]  # They share its time equally. It has none if nothing around it has one.
    is_container: bool  # Others run within it.


@dataclass
class _Line:
    opcode: str
    size: int
    operands: list[str]
    called: str | None
    labels: Sequence[Label]
    users: list[str] = field(default_factory=list)


def instructions_of(text: str, labelling: Labelling) -> dict[str, Instruction]:
    """The instructions of a compiled program, by name."""
    computations = dict(_computations(text, labelling.labels))
    for lines in computations.values():  # Those that are called come before their callers.
        for line in lines.values():
            if line.opcode in _MATMULS and not line.labels:
                line.labels = _by_sizes(line, lines, labelling)
            if line.called in computations:
                line.labels = _of_fusion(line, list(computations[line.called].values()))
    found: dict[str, Instruction] = {}
    for lines in computations.values():
        _fill_from_neighbours(lines)
        for name, line in lines.items():
            opcodes = [line.opcode, *(inner.opcode for inner in computations.get(line.called or "", {}).values())]
            is_collective = any(opcode.startswith(_COLLECTIVES) for opcode in opcodes)  # One may serve many modules.
            labels = [Label((COMMUNICATION,))] if is_collective else line.labels
            found[name] = Instruction(labels, line.opcode in _CONTAINERS)
    return found


def _computations(text: str, labels: Sequence[Label]) -> Iterator[tuple[str, dict[str, _Line]]]:
    name = ""
    lines: dict[str, _Line] = {}
    for row in text.splitlines():
        header = _COMPUTATION.match(row)
        instruction = _INSTRUCTION.match(row)
        if header is not None:
            name = header[1]
            lines = {}
        elif row == "}":
            yield name, lines
        elif instruction is not None:
            result, shape, opcode, rest = instruction.groups()
            operands = [operand for operand in _OPERAND.findall(rest) if operand in lines]
            for operand in operands:
                lines[operand].users.append(result)
            called = _CALLED.search(rest)
            named = [labels[int(number)] for number in _LABEL.findall(rest)[-1:]]
            lines[result] = _Line(opcode, _size_of(shape), operands, called[1] if called else None, named)


def _size_of(shape: str) -> int:
    dimensions = _SHAPE.search(shape)
    if dimensions is None:
        return 0
    return math.prod(int(size) for size in dimensions[1].split(",") if size)


def _by_sizes(line: _Line, lines: Mapping[str, _Line], labelling: Labelling) -> Sequence[Label]:
    operands = sorted(lines[operand].size for operand in line.operands[:2])
    return labelling.matmuls.get((line.size, *operands), ())


def _of_fusion(fusion: _Line, inside: Sequence[_Line]) -> Sequence[Label]:
    matmuls = [line.labels for line in inside if line.opcode in _MATMULS]
    others = [line.labels for line in reversed(inside)]
    return next(filter(None, [*matmuls, fusion.labels, *others]), ())


def _fill_from_neighbours(lines: Mapping[str, _Line]) -> None:
    """Give what has no label that of its first user, or else of an operand. It is no matmul for that."""
    for neighbours, order in ("users", list(reversed(list(lines.values())))), ("operands", list(lines.values())):
        for line in order:
            if not line.labels:
                near = next(filter(None, (lines[name].labels for name in getattr(line, neighbours))), ())
                line.labels = [label._replace(is_matmul=line.opcode in _MATMULS) for label in near]
