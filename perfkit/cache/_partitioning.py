"""Identifying the rules of `custom_partitioning`.

XLA calls them while it compiles, so they shape the executable without showing in the lowered text or running in the
trace. Each is fingerprinted as if all the code that it can reach had run.
"""

import types
import weakref
from typing import Any, NamedTuple

from perfkit._compat import program_text
from perfkit._compat.program_text import PartitioningRule
from perfkit.cache._fingerprint import Fingerprint
from perfkit.cache._manifest import digest_of


class _Identity(NamedTuple):
    digest: str
    code: list[types.CodeType]  # The user's code that the rule can reach.
    doubt: str | None


_identities: weakref.WeakKeyDictionary[PartitioningRule, _Identity] = weakref.WeakKeyDictionary()


def exact_text(lowered: Any) -> str:
    """Equal in two processes if they would compile the same executable for one target."""
    return program_text.comparable_text(lowered, lambda rule: _identify(rule).digest)


def why_unidentifiable(lowered: Any) -> str | None:
    for rule in program_text.partitioning_rules(lowered):
        if doubt := _identify(rule).doubt:
            return f"in a rule of custom_partitioning, {doubt}"
    return None


def add_to(fingerprint: Fingerprint, lowered: Any) -> None:
    """Extend a step's guards over the rules in its program."""
    for rule in program_text.partitioning_rules(lowered):
        fingerprint.assume_run(_identify(rule).code)


def _identify(rule: PartitioningRule) -> _Identity:
    if rule not in _identities:
        fingerprint = Fingerprint(program_text.parts_of_rule(rule), {})
        code = fingerprint.assume_all_run()
        _identities[rule] = _Identity(digest_of(fingerprint.guards().items), code, fingerprint.doubt)
    return _identities[rule]
