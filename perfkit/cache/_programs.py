"""Identifying the rules of `custom_partitioning`.

XLA calls them while it compiles, so they shape the executable without showing in the lowered text or running in the
trace. Each is fingerprinted as if all the code that it can reach had run.

A lowered program in brief: enough to tell whether another is the same, and to say how it differs.
"""

import hashlib
import re
import types
import weakref
from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

from perfkit._compat import executables, program_text
from perfkit._compat.program_text import PartitioningRule
from perfkit._text import digest_of, hash_text
from perfkit.fingerprint import Fingerprint, hash_array, why_unreadable


class _RuleIdentity(NamedTuple):
    digest: str
    code: list[types.CodeType]  # The user's code that the rule can reach.
    doubt: str | None


_rule_identities: weakref.WeakKeyDictionary[PartitioningRule, _RuleIdentity] = weakref.WeakKeyDictionary()


def exact_text(lowered: Any) -> str:
    """Equal in two processes if they would compile the same executable for one target."""
    return program_text.comparable_text(lowered, lambda rule: _identify_rule(rule).digest)


def _doubt_about_rules(lowered: Any) -> str | None:
    for rule in program_text.partitioning_rules(lowered):
        if doubt := _identify_rule(rule).doubt:
            return f"in a rule of custom_partitioning, {doubt}"
    return None


def guard_partitioning_rules(fingerprint: Fingerprint, lowered: Any) -> None:
    """Extend a step's guards over the rules in its program."""
    for rule in program_text.partitioning_rules(lowered):
        fingerprint.assume_run(_identify_rule(rule).code)


def _identify_rule(rule: PartitioningRule) -> _RuleIdentity:
    if rule not in _rule_identities:
        fingerprint = Fingerprint(program_text.parts_of_rule(rule), {})
        code = fingerprint.assume_all_run()
        _rule_identities[rule] = _RuleIdentity(digest_of(fingerprint.guards().items), code, fingerprint.doubt)
    return _rule_identities[rule]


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


def outline_of(lowered: Any) -> Outline:
    text = _ADDRESS.sub("", exact_text(lowered))
    hoisted = [why_unreadable(array) or hash_array(array) for array in executables.constants(lowered)]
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


def outline_difference(stored: Outline, traced: Outline) -> str:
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


_CUSTOM_CALL = re.compile(r'(?:custom_call @"?|custom_call_target=")([\w.$-]+)')


@dataclass(frozen=True)
class ProgramId:
    """What a manifest says of the program that its executable was compiled from."""

    digest: str  # Of the program, its constants and its target.
    custom_calls: list[str]
    has_callbacks: bool = False


def why_unidentifiable(lowered: Any) -> str | None:
    for constant in executables.constants(lowered):
        if reason := why_unreadable(constant):
            return f"it closes over {reason}; pass that as an argument"
    return _doubt_about_rules(lowered)


def custom_calls(text: str) -> list[str]:
    """The targets that a lowered or compiled program calls."""
    return sorted(set(_CUSTOM_CALL.findall(text)))


def identify(lowered: Any, *targets: Mapping[str, str]) -> ProgramId:
    text = exact_text(lowered)
    constants = [hash_array(constant) for constant in executables.constants(lowered)]
    text_digest = hashlib.sha256(text.encode()).hexdigest()
    digest = digest_of(text_digest, constants, executables.calling_convention(lowered), *targets)
    return ProgramId(digest, custom_calls(text), executables.has_callbacks(lowered))


def portable_digest(lowered: Any) -> str:
    """Equal on ranks that lowered the same program, whatever their hardware and the addresses of their objects."""
    return _digest_with_constants(program_text.comparable_text(lowered, lambda _: ""), lowered)


def exact_digest(lowered: Any) -> str:
    """As `portable_digest`, but it tells partitioning rules apart, which may read what differs between ranks."""
    return _digest_with_constants(exact_text(lowered), lowered)


def _digest_with_constants(text: str, lowered: Any) -> str:
    constants = [why_unreadable(array) or hash_array(array) for array in executables.constants(lowered)]
    return digest_of(hashlib.sha256(text.encode()).hexdigest(), constants)
