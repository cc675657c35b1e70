"""Digests of lowered programs, which tell whether two of them are the same.

All are made from a program's text, and from the constants that JAX keeps out of that text.

    identify          Adds the calling convention and the target. Executables are filed under it.
    exact_digest      Compares programs whatever their target.
    portable_digest   Compares programs between ranks, and so leaves out partitioning rules.
    outline_of        Compares a stored program with a later trace, and can say how they differ.

XLA calls the rules of `custom_partitioning` while it compiles, so they shape the executable without showing in the
text or running in the trace. Each is fingerprinted as if all the code that it can reach had run, and that digest
replaces its address in the text.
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

_CUSTOM_CALL = re.compile(r'(?:custom_call @"?|custom_call_target=")([\w.$-]+)')
_FUNCTION_START = re.compile(r"^(?=  func\.func )", re.MULTILINE)
_SYMBOL = re.compile(r'@("[^"]*"|[\w.$-]+)')
_ADDRESS = re.compile(r"at[ _]0x[0-9a-f]+")
_CONSTANT = re.compile(r"stablehlo\.constant (?:\{[^}]*\} )?dense<([^>]*)>")
_OPERATION = re.compile(r'= "?(?:stablehlo|chlo|sdy)\.(\w+)')
_MAX_SHOWN = 3
_MAX_SCALARS = 256
_MAX_SCALAR_TEXT = 24  # A constant with a longer text counts as an array.


@dataclass(frozen=True)
class ProgramId:
    """What a manifest says of the program that its executable was compiled from."""

    digest: str  # Of the program, its constants and its target.
    custom_calls: list[str]
    has_callbacks: bool = False


class Outline(NamedTuple):
    """A lowered program in brief: enough to tell whether another is the same, and to say how it differs."""

    digest: str  # Of the program and its constants. Only this decides whether two programs are the same.
    operations: dict[str, int]  # How many there are of each.
    scalars: list[str]
    arrays: str  # A digest of the other constants.


class _ProgramContents(NamedTuple):
    text: str
    constants: list[str]  # For each constant outside the text, its digest, or why it cannot be read.

    def text_digest(self) -> str:
        return hashlib.sha256(self.text.encode()).hexdigest()


class _RuleIdentity(NamedTuple):
    digest: str
    code: list[types.CodeType]  # The user's code that the rule can reach.
    why_unidentifiable: str | None


_rule_identities: weakref.WeakKeyDictionary[PartitioningRule, _RuleIdentity] = weakref.WeakKeyDictionary()


# Digests


def identify(lowered: Any, *targets: Mapping[str, str]) -> ProgramId:
    """What to file a program's executable under. Only for a program that `why_unidentifiable` has passed."""
    contents = _contents_of(lowered)
    digest = digest_of(contents.text_digest(), contents.constants, executables.calling_convention(lowered), *targets)
    return ProgramId(digest, custom_calls(contents.text), executables.has_callbacks(lowered))


def why_unidentifiable(lowered: Any) -> str | None:
    """Why a digest would not cover all that shapes this program's executable, or None if it would."""
    for constant in executables.constants(lowered):
        reason = why_unreadable(constant)
        if reason:
            return f"it closes over {reason}; pass that as an argument"
    for rule in program_text.partitioning_rules(lowered):
        reason = _identify_rule(rule).why_unidentifiable
        if reason:
            return f"in a rule of custom_partitioning, {reason}"
    return None


def portable_digest(lowered: Any) -> str:
    """A digest that is equal on ranks that lowered the same program, whatever their hardware and their addresses."""
    contents = _contents_of(lowered, with_rules=False)
    return digest_of(contents.text_digest(), contents.constants)


def exact_digest(lowered: Any) -> str:
    """As `portable_digest`, but it tells partitioning rules apart, which may read what differs between ranks."""
    contents = _contents_of(lowered)
    return digest_of(contents.text_digest(), contents.constants)


def text_of(lowered: Any, *, with_rules: bool = True) -> str:
    """A program's text, which is equal in two processes if they would compile the same executable for one target.

    Without `with_rules`, all partitioning rules look alike in it.
    """

    def name_rule(rule: PartitioningRule) -> str:
        if not with_rules:
            return ""
        return _identify_rule(rule).digest

    return program_text.comparable_text(lowered, name_rule)


def custom_calls(text: str) -> list[str]:
    """The names of the custom calls in the text of a lowered or compiled program."""
    return sorted(set(_CUSTOM_CALL.findall(text)))


def _contents_of(lowered: Any, *, with_rules: bool = True) -> _ProgramContents:
    text = text_of(lowered, with_rules=with_rules)
    constants = []
    for constant in executables.constants(lowered):
        reason = why_unreadable(constant)
        if reason:
            constants.append(reason)
        else:
            constants.append(hash_array(constant))
    return _ProgramContents(text, constants)


# Partitioning rules


def guard_partitioning_rules(fingerprint: Fingerprint, lowered: Any) -> None:
    """Extend a step's guards over the rules in its program."""
    for rule in program_text.partitioning_rules(lowered):
        fingerprint.assume_run(_identify_rule(rule).code)


def _identify_rule(rule: PartitioningRule) -> _RuleIdentity:
    if rule not in _rule_identities:
        fingerprint = Fingerprint(program_text.parts_of_rule(rule), {})
        code = fingerprint.assume_all_run()
        _rule_identities[rule] = _RuleIdentity(
            digest_of(fingerprint.guards().items), code, fingerprint.uncacheable_reason
        )
    return _rule_identities[rule]


# Outlines


def outline_of(lowered: Any) -> Outline:
    """The outline of a lowered program."""
    contents = _contents_of(lowered)
    text = _ADDRESS.sub("", contents.text)
    inline_constants = sorted(set(_CONSTANT.findall(text)))
    scalars = [constant for constant in inline_constants if len(constant) <= _MAX_SCALAR_TEXT]
    inline_arrays = [constant for constant in inline_constants if len(constant) > _MAX_SCALAR_TEXT]
    operations = Counter(_OPERATION.findall(text))
    operations.pop("constant", None)
    identity = (_digest_by_bodies(text), contents.constants, executables.calling_convention(lowered))
    return Outline(
        digest=hash_text(str(identity)),
        operations=dict(operations),
        scalars=scalars[:_MAX_SCALARS],
        arrays=hash_text(str((contents.constants, inline_arrays))),
    )


def outline_difference(stored: Outline, traced: Outline) -> str:
    """How a stored program differs from a fresh trace, in words. Empty if they are the same program."""
    if stored.digest == traced.digest:
        return ""
    parts = []
    before = Counter(stored.operations)
    after = Counter(traced.operations)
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
    if not parts:
        return "its operations are connected or set up otherwise than in a trace now"
    return "; ".join(parts)


def _digest_by_bodies(text: str) -> str:
    """A digest of a program's text in which each inner function counts by its body.

    Such a function's name, and whether two calls share it, depend on the state of JAX's caches.
    """
    header, *functions = _FUNCTION_START.split(text.rstrip().removesuffix("}"))
    bodies = {}
    for function in functions:
        symbol = _SYMBOL.search(function)
        if symbol is not None:
            bodies[symbol[1]] = function
    digests: dict[str, str] = {}

    def digest_function(name: str) -> str:
        if name not in digests:
            digests[name] = ""  # Replaces its own name, which its first line holds.
            digests[name] = hash_text(_SYMBOL.sub(replace_symbol, bodies[name]))
        return digests[name]

    def replace_symbol(symbol: re.Match[str]) -> str:
        if symbol[1] in bodies:
            return digest_function(symbol[1])
        return symbol[0]

    nameless_header = _SYMBOL.sub("", header, count=1)
    return hash_text(nameless_header + digest_function("main"))
