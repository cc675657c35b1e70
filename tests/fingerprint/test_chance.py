"""A trace that can differ between processes by chance gets no guards, and one that cannot keeps them."""

import argparse
import collections
import dataclasses
import textwrap

import equinox as eqx
import jax
import pytest
from flax import nnx

import perfkit
from perfkit.fingerprint import _fingerprint, _watch


class Plain:
    def __init__(self):
        self.frozen = {"a", "b"}
        self.rate = 2

    def names(self):
        return self.frozen


@dataclasses.dataclass
class Shown:
    rate: int = 2


def listed(names):
    return list(names)


def has_a(names):
    return "a" in names


VALUES = {
    "listed": listed,
    "has_a": has_a,
    "NAMES": {"a", "b"},
    "AXES": {0, 1},
    "OBJECTS": frozenset({Plain, Shown}),
    "TABLE": {"a": 1, "b": 2},
    "GROUPS": {"groups": [{"a", "b"}], "sizes": [1, 2]},
    "ARGS": argparse.Namespace(frozen={"a", "b"}, sizes=[1, 2]),
    "PLAIN": Plain(),
    "SHOWN": Shown(),
    "Plain": Plain,
    "collections": collections,
    "jax": jax,
}

BY_ORDER = [
    "for name in NAMES: x += len(name)",
    "return [name for name in NAMES]",
    "return list(OBJECTS)",
    "return [*NAMES]",
    "first, second = NAMES",
    "return ''.join(NAMES)",
    "return NAMES.copy().pop()",
    "return sorted(NAMES, key=len)",
    "return dict.fromkeys(NAMES)",
    "return f'{NAMES}'",
    "for name in {'a', 'b'}: pass",
    "for name in {'a', 'b', 'c'}: pass",
    "names = {'a', 'b', 'c'}\nreturn tuple(names)",
    "return list(set(TABLE) - set('a'))",
    "for name in TABLE.keys() & TABLE.keys(): pass",
    "return list(TABLE.keys() - ['c'])",
    "return list({name for name in TABLE})",
    "return list(set().union(TABLE))",
    "return list(map(set, [TABLE]))",
    "names = set()\nnames.update(TABLE)\nreturn list(names)",
    "names = NAMES if x else []\nreturn list(names)",
    "names = NAMES\nif not x: names = sorted(names)\nreturn list(names)",
    "names = []\nfor _ in range(2):\n    list(names)\n    names = NAMES",
    "names = NAMES\ntry: 1 / 0\nexcept ZeroDivisionError: return list(names)",
    "names = set(TABLE)\nreturn (lambda: list(names))()",
    "return list(ARGS.frozen)",
    "return (lambda args: list(args.frozen))(ARGS)",
    "return list(PLAIN.names())",
    "return list(getattr(ARGS, 'frozen'))",
    "return list(GROUPS['groups'][0])",
    "return [list(group) for group in GROUPS.get('groups')]",
    "return listed(NAMES)",
    "return listed([]), listed(set(TABLE))",
    "box = Plain()\nreturn list(box.frozen)",
]
BY_ADDRESS = [
    "return repr(PLAIN)",
    "return len(str(PLAIN))",
    "return f'{PLAIN}'[-2]",
    "return 'the %s' % PLAIN",
    "return '{}'.format(PLAIN)",
    "return (lambda thing: repr(thing))(PLAIN)",
    "return sorted([PLAIN, PLAIN], key=repr)",
    "return repr([PLAIN])",
    "return repr(object())",
    "return repr(lambda: 0)",
]
REPEATABLE = [
    "return 'a' in NAMES, len(NAMES), bool(NAMES), NAMES == {'a'}",
    "return [name for name in TABLE if name in NAMES]",
    "return x in {'a', 'b', 'c'}",
    "return [name for name in sorted(NAMES)], sorted(NAMES, reverse=True), min(NAMES)",
    "return sorted(set(TABLE) - NAMES), sorted(TABLE.keys() & NAMES)",
    "return sorted({name for name in TABLE})",
    "names = set(TABLE)\nnames = sorted(names)\nreturn list(names)",
    "seen = set()\nfor name in TABLE:\n    if name not in seen: seen.add(name)",
    "if extra := set(TABLE) - NAMES: raise ValueError(f'unknown: {extra} in {PLAIN}')",
    "assert NAMES.issubset(TABLE), NAMES",
    "return list(AXES), list({0, 1, 2}), list(set(range(3)) - AXES)",
    "return list(ARGS.sizes), 'a' in ARGS.frozen, list(GROUPS['sizes'])",
    "return (lambda args: (list(args.sizes), len(args.frozen)))(ARGS)",
    "return has_a(NAMES), has_a(set(TABLE)), listed(AXES)",
    "return isinstance(x, (set, frozenset))",
    "print(NAMES, PLAIN, f'{PLAIN}')",
    "with jax.named_scope(f'{PLAIN}'): pass",
    "return repr(SHOWN), f'layer_{PLAIN.rate}', str(x), x % 2, [x - 1 for _ in TABLE.items()]",
]


def uncacheable_reason_of(body):
    namespace = {"__name__": "steps", **VALUES}
    exec("def step(x):\n" + textwrap.indent(body, "    "), namespace)
    step = namespace["step"]
    fingerprint = _fingerprint.Fingerprint({"the function": step}, {})
    with _watch.watching(fingerprint):
        step(1)
    return fingerprint.uncacheable_reason


@pytest.mark.parametrize("body", BY_ORDER)
def test_using_the_order_of_a_set_costs_the_guards(body):
    assert "the order of a set" in str(uncacheable_reason_of(body))


@pytest.mark.parametrize("body", BY_ADDRESS)
def test_using_an_address_costs_the_guards(body):
    assert "its address" in str(uncacheable_reason_of(body))


@pytest.mark.parametrize("body", REPEATABLE)
def test_other_uses_keep_them(body):
    assert uncacheable_reason_of(body) is None


class Gates(nnx.Module):
    def __init__(self):
        self.names = frozenset("ab")


class StaticGates(eqx.Module):
    names: frozenset = eqx.field(static=True, default=frozenset("ab"))


@pytest.mark.parametrize("model", [Gates(), StaticGates()])
def test_a_set_on_a_model_counts_only_if_it_is_iterated(model):
    iterating = perfkit.compile(lambda model, x: x * len(list(model.names)))
    testing = perfkit.compile(lambda model, x: x * ("a" in model.names))
    assert (iterating(model, 1.0), testing(model, 1.0)) == (2, 1)
    assert "pass it through sorted()" in iterating.status().reason
    assert "every process" not in testing.status().reason


def test_looking_at_arguments_leaks_no_tracer():
    names = {"a", "b"}
    step = perfkit.compile(lambda x: jax.lax.scan(lambda y, _: (y * ("a" in names), None), x, None, 1)[0])
    with jax.checking_leaks():
        assert step(1.0) == 1
