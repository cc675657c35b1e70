"""Telling a profiled function's calls apart: at a glance on every call, and in full when one compiles.

Which argument made a function compile again, and what to do about it.
"""

from collections.abc import Hashable, Iterable
from typing import Any, NamedTuple

import jax
import numpy as np

from perfkit._compat import arrays, tracing
from perfkit._report import log
from perfkit._text import hash_text
from perfkit.benchmarking._lowering import Peeled, leaves_or_modules
from perfkit.cache import changed_names
from perfkit.compiler import NeedsJit, Spec, exact_specs
from perfkit.state import KINDS, LIVE, MODULES, Call, Kind, Rule, Static, argument_of, positional_names
from perfkit.step import ArgumentSelection, CompiledFunction, JittedFunction, describe_signature, engine_of

_LEAVES_AT_A_GLANCE = 16
_LONGEST_ARGUMENT = 80
_flatten = jax.tree_util.default_registry.flatten


class CallDescription(NamedTuple):
    """It holds none of the arguments."""

    summary: str  # For people, and different whenever the rest is.
    parts: dict[str, str]  # By path.
    specs: dict[str, Spec]  # Of the arrays among them.
    shapes: tuple[tuple[int, ...] | None, ...]  # Of the small arguments' arrays, with None for a large argument.
    dtypes: tuple[str | None, ...]
    keywords: tuple[str, ...] = ()


class CallReader:
    def __init__(self, peeled: Peeled) -> None:
        function, self._leading, self._keywords = peeled
        self._static, self._rule, self._names = ArgumentSelection(), Rule.ARGUMENT, positional_names(function)
        if isinstance(function, CompiledFunction):
            engine, bound = engine_of(function)
            self._leading = bound + self._leading
            self._static, self._names = engine.step.options.static, list(engine.step.parameters)
            self._rule = Rule.JIT if isinstance(function, JittedFunction) else Rule.ARGUMENT
        elif tracing.is_jitted(function):
            self._static, self._rule = ArgumentSelection(*tracing.selected_arguments(function)[0]), Rule.JIT
        elif (inner := tracing.jit_inside(function)) is not None:
            self._static = ArgumentSelection(*tracing.selected_arguments(inner)[0])
        elif tracing.is_filter_jitted(function):
            self._rule = Rule.ATTRIBUTE
        self._has_static, self._traced = any(self._static), self._rule.kinds
        self._large: set[int | str] = set()  # Arguments that take too long to look into on every call.

    def _arguments(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> list[tuple[int | str, Any]]:
        args = self._leading + args
        found: list[tuple[int | str, Any]] = [*enumerate(args), *{**self._keywords, **kwargs}.items()]
        if not self._has_static:
            return found
        return [(key, Static(value) if self._static.includes(key, len(args)) else value) for key, value in found]

    def glance(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Hashable:
        """After a real step the processor's caches are cold, so this touches as little code as it can."""
        seen: list[Any] = []
        is_simple = not (kwargs or self._leading or self._keywords or self._has_static)
        for key, value in enumerate(args) if is_simple else self._arguments(args, kwargs):
            if type(value) is arrays.ConcreteArray:
                aval = value.aval
                seen += key, aval.shape, aval.dtype, aval.weak_type
            elif key in self._large:
                seen += key, type(value)
            else:
                leaves, treedef = _flatten(value)
                seen += key, treedef, *map(self._leaf, leaves)
        return tuple(seen)

    def _leaf(self, leaf: Any) -> Any:
        if type(leaf) is arrays.ConcreteArray:
            leaf = leaf.aval
        elif (kind := KINDS[type(leaf)]) is not Kind.ARRAY:
            return leaf if type(leaf) is Static else type(leaf) if kind in self._traced else Static(leaf)
        return leaf.shape, leaf.dtype, getattr(leaf, "weak_type", False)

    def describe(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> CallDescription:
        try:
            return self._describe(self._arguments(args, kwargs))
        except TypeError as error:  # If the function cannot take them either, it has better words for that.
            log.debug("A profiled call cannot be described: %s", error)
            return CallDescription("arguments of unknown types", {}, {}, (), ())

    def _describe(self, arguments: list[tuple[int | str, Any]]) -> CallDescription:
        self._note_large(arguments)
        arguments = [(key, value if self._can_walk(value) else Static(value)) for key, value in arguments]
        by_position = tuple(value for key, value in arguments if isinstance(key, int))
        by_keyword = {key: value for key, value in arguments if isinstance(key, str)}
        call = Call(by_position, by_keyword, self._names, self._rule)
        specs = [_spec(array) for array in call.arrays]
        parts, others = describe_signature(call, specs)
        for label, values in others.items():  # Text shows no more of these than their names.
            if not all(isinstance(value, type) for value in values):
                parts[label] += f" #{hash(Static(values)) & 0xFFFFFF:06x}"
        parts.pop("the arguments", None)
        slots = list(call.slots())
        shown: list[Spec | None] = []
        for key, _ in arguments:
            shown += [None] if key in self._large else [specs[n] for path, n in slots if argument_of(path) == key]
        shapes, dtypes = (spec and spec.shape for spec in shown), (spec and str(spec.dtype) for spec in shown)
        by_label = {call.label(path): specs[n] for path, n in slots}
        return CallDescription(_summary(parts), parts, by_label, (*shapes,), (*dtypes,), (*by_keyword,))

    def _can_walk(self, value: Any) -> bool:
        try:
            Call((value,), {}, (), self._rule)
        except TypeError:  # It holds a plain object.
            return False
        return True

    def modules(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> list[Any]:
        """The NNX objects, which hold the outcome of a function that returns nothing."""
        leaves = leaves_or_modules((self._leading, self._keywords, args, kwargs))
        return [leaf for leaf in leaves if KINDS[type(leaf)] in LIVE]

    def _note_large(self, arguments: list[tuple[int | str, Any]]) -> None:
        sizes = {}
        for key, value in arguments:
            leaves = leaves_or_modules(value)
            sizes[key] = np.inf if any(KINDS[type(leaf)] in MODULES for leaf in leaves) else len(leaves)
        room: float = _LEAVES_AT_A_GLANCE
        for key in sorted(sizes, key=sizes.__getitem__):
            if (room := room - sizes[key]) < 0:
                self._large.add(key)


def _spec(array: Any) -> Spec:
    """Also of a `jax.Ref`."""
    try:
        return exact_specs([array])[0]
    except NeedsJit:
        return Spec(tuple(array.shape), array.dtype, False, None, None)


def _summary(parts: dict[str, str]) -> str:
    by_argument: dict[str, list[str]] = {}
    for label, text in parts.items():
        name = next((known for known in by_argument if label.startswith((f"{known}.", f"{known}["))), label)
        by_argument.setdefault(name, []).append(text if name == label else f"{label[len(name) :]}: {text}")
    texts = []
    for name, (first, *rest) in by_argument.items():
        text = f"{first} ({', '.join(rest)})" if rest else first
        is_short = len(text) <= _LONGEST_ARGUMENT
        texts.append(f"{name}: {text if is_short else f'{first[: _LONGEST_ARGUMENT // 2]} #{hash_text(text)[:6]}'}")
    return ", ".join(texts)


_MAX_CAUSES = 4  # For one compile.
_ADVICE = {
    "shape": "Pad it to one shape, or to a few.",
    "dtype": "Convert it to one dtype before the call.",
    "weak type": "A Python number is weakly typed and an array with a dtype is not, so always pass the same kind.",
    "placement": "Place it the same way before every call.",
    "static value": (
        "A few fixed modes cost one compile each. Pass a number that keeps changing as an array, and make functions "
        "and configs once."
    ),
    "way of passing": "Keep to one of them.",
    "structure": "Keep its keys, lengths and Nones the same.",
}


class Cause(NamedTuple):
    argument: str  # Empty if none changed.
    change: str


def find_causes(earlier: Iterable[CallDescription], now: CallDescription) -> dict[Cause, str]:
    """Against the most similar of the earlier calls, each with an example."""
    before = min(earlier, key=lambda other: len(changed_names(other.parts, now.parts)))
    found: dict[Cause, str] = {}
    for label in changed_names(before.parts, now.parts):
        if not any(label.startswith((f"{cause.argument}.", f"{cause.argument}[")) for cause in found):
            example = f"{before.parts.get(label, 'absent')}, then {now.parts.get(label, 'absent')}"
            found.update({Cause(label, change): example for change in _changes(label, before, now)})
        if len(found) >= _MAX_CAUSES:
            break
    if not found and (moved := sorted({*before.keywords} ^ {*now.keywords})):
        found[Cause(moved[0], "way of passing")] = "by position and by keyword"
    return found or {Cause("", ""): ""}


def _changes(label: str, before: CallDescription, now: CallDescription) -> list[str]:
    old, new = before.specs.get(label), now.specs.get(label)
    if old is None or new is None:
        is_container = any(other.startswith(f"{label}[") for other in (*before.parts, *now.parts))
        is_static = old is new and label in before.parts and label in now.parts and not is_container
        return ["static value" if is_static else "structure"]
    fields = {"shape": "shape", "dtype": "dtype", "weak type": "weak_type"}
    return [name for name, field in fields.items() if getattr(old, field) != getattr(new, field)] or ["placement"]


def recommendation(function: str, cause: Cause, count: int, example: str) -> str:
    start = f"{function} compiled again {'once' if count == 1 else f'{count} times'}"
    if not cause.argument:
        return (
            f"{start} with the same arguments. A JAX setting, mesh or default device changed, the caches were cleared, "
            "or it makes a new jitted function on every call."
        )
    return f"{start} because the {cause.change} of `{cause.argument}` changed ({example}). {_ADVICE[cause.change]}"
