"""A lowered program in brief: enough to tell whether another is the same, and to say how it differs."""

import re
from collections import Counter
from typing import Any, NamedTuple

from perfkit._compat import executables
from perfkit._text import hash_text
from perfkit.cache import _data, _partitioning

_FUNCTION_START = re.compile(r"^(?=  func\.func )", re.MULTILINE)
_SYMBOL = re.compile(r'@("[^"]*"|[\w.$-]+)')
_ADDRESS = re.compile(r"at[ _]0x[0-9a-f]+")
_CONSTANT = re.compile(r"stablehlo\.constant (?:\{[^}]*\} )?dense<([^>]*)>")
_OPERATION = re.compile(r'= "?(?:stablehlo|chlo|sdy)\.(\w+)')
_MAX_SHOWN = 3
_MAX_SCALARS = 256
_MAX_SCALAR_TEXT = 24


class Outline(NamedTuple):
    digest: str  # Of the program and its constants. Only this decides whether two programs are the same.
    operations: dict[str, int]
    scalars: list[str]
    arrays: str  # A digest of the other constants.


def of_lowered(lowered: Any) -> Outline:
    text = _ADDRESS.sub("", _partitioning.exact_text(lowered))
    hoisted = [_data.why_unreadable(array) or _data.hash_array(array) for array in executables.constants(lowered)]
    constants = sorted(set(_CONSTANT.findall(text)))
    scalars = [constant for constant in constants if len(constant) <= _MAX_SCALAR_TEXT]
    inlined = [constant for constant in constants if len(constant) > _MAX_SCALAR_TEXT]
    operations = Counter(_OPERATION.findall(text))
    operations.pop("constant", None)
    return Outline(
        digest=hash_text(str((_digest_of_text(text), hoisted, executables.calling_convention(lowered)))),
        operations=dict(operations),
        scalars=scalars[:_MAX_SCALARS],
        arrays=hash_text(str((hoisted, inlined))),
    )


def _digest_of_text(text: str) -> str:
    """Each inner function counts by its body. Its name, and whether two calls share it, depend on JAX's caches."""
    header, *functions = _FUNCTION_START.split(text.rstrip().removesuffix("}"))
    bodies = {symbol[1]: function for function in functions if (symbol := _SYMBOL.search(function))}
    digests: dict[str, str] = {}

    def digest(name: str) -> str:
        if name not in digests:
            digests[name] = ""  # For its own name, which its first line holds.
            digests[name] = hash_text(_SYMBOL.sub(replace, bodies[name]))
        return digests[name]

    def replace(symbol: re.Match[str]) -> str:
        return digest(symbol[1]) if symbol[1] in bodies else symbol[0]

    return hash_text(_SYMBOL.sub("", header, count=1) + digest("main"))


def difference(stored: Outline, traced: Outline) -> str:
    """Empty if they are the same program."""
    if stored.digest == traced.digest:
        return ""
    parts = []
    before, after = Counter(stored.operations), Counter(traced.operations)
    changed = sorted(name for name in before | after if before[name] != after[name])
    for name in changed[:_MAX_SHOWN]:
        parts.append(f"it has {before[name]} x {name} where a trace now has {after[name]}")
    gone = [scalar for scalar in stored.scalars if scalar not in traced.scalars][:_MAX_SHOWN]
    new = [scalar for scalar in traced.scalars if scalar not in stored.scalars][:_MAX_SHOWN]
    if gone:
        parts.append(f"it has the constant {', '.join(gone)}, which a trace now lacks")
    if new:
        parts.append(f"a trace now has the constant {', '.join(new)}, which it lacks")
    if stored.arrays != traced.arrays:
        parts.append("a constant array has other values")
    return "; ".join(parts) or "its operations are connected or set up otherwise than in a trace now"
