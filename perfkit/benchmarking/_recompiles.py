"""Why a profiled function compiled again.

A `CallReader` tells the function's calls apart. Every call gets a `quick_key`, which costs microseconds. A call that is
new or that compiles gets a full `CallDescription`. `find_causes` compares that with earlier ones to name the argument
that changed, and `recommendation` says what to do about it.
"""

import math
from collections.abc import Hashable, Iterable
from typing import Any, NamedTuple

import jax

from perfkit._compat import arrays, tracing
from perfkit._report import log
from perfkit._text import hash_text
from perfkit.benchmarking._lowering import Peeled, leaves_or_modules
from perfkit.cache import changed_names
from perfkit.compiler import NeedsJit, Spec, exact_specs
from perfkit.state import KINDS, LIVE, MODULES, Call, Kind, Rule, Static, argument_of, positional_names
from perfkit.step import ArgumentSelection, CompiledFunction, JittedFunction, describe_signature, engine_of

_MAX_LEAVES_IN_KEY = 16
_LONGEST_ARGUMENT = 80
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
_flatten = jax.tree_util.default_registry.flatten


class CallDescription(NamedTuple):
    """The signature of one call, as text and specs. It holds none of the arguments."""

    summary: str  # For people, and different whenever the rest is.
    parts: dict[str, str]  # The text of each part of the arguments, by its label.
    specs: dict[str, Spec]  # Of the arrays among them.
    shapes: tuple[tuple[int, ...] | None, ...]  # Of the small arguments' arrays, with None for a large argument.
    dtypes: tuple[str | None, ...]
    keywords: tuple[str, ...] = ()


class Cause(NamedTuple):
    """A reason to compile again: an argument, and what changed about it, as a key of `_ADVICE`."""

    argument: str  # Empty if none changed.
    change: str


class CallReader:
    """Reads the arguments of one function's calls, by the rules of whatever compiles that function."""

    def __init__(self, peeled: Peeled) -> None:
        function = peeled.function
        self._leading = peeled.args
        self._keywords = peeled.kwargs
        self._static = ArgumentSelection()
        self._rule = Rule.ARGUMENT
        self._names = positional_names(function)
        if isinstance(function, CompiledFunction):
            engine, bound = engine_of(function)
            self._leading = bound + self._leading
            self._static = engine.step.options.static
            self._names = list(engine.step.parameters)
            if isinstance(function, JittedFunction):
                self._rule = Rule.JIT
        elif tracing.is_jitted(function):
            self._static = _static_arguments(function)
            self._rule = Rule.JIT
        elif tracing.jit_inside(function) is not None:
            self._static = _static_arguments(tracing.jit_inside(function))
        elif tracing.is_filter_jitted(function):
            self._rule = Rule.ATTRIBUTE
        self._has_static = any(self._static)
        self._traced_kinds = self._rule.kinds
        self._large: set[int | str] = set()  # Arguments that take too long to look into on every call.

    def _arguments(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> list[tuple[int | str, Any]]:
        """Each argument with its position or keyword, the bound ones too. Static ones are wrapped in `Static`."""
        args = self._leading + args
        found: list[tuple[int | str, Any]] = [*enumerate(args), *{**self._keywords, **kwargs}.items()]
        if self._has_static:
            for index, (key, value) in enumerate(found):
                if self._static.includes(key, len(args)):
                    found[index] = (key, Static(value))
        return found

    def quick_key(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Hashable:
        """A key that tells most signatures apart. Of a large argument it has only the type.

        After a real step the processor's caches are cold, so this touches as little code as it can.
        """
        seen: list[Any] = []
        is_simple = not (kwargs or self._leading or self._keywords or self._has_static)
        arguments = enumerate(args) if is_simple else self._arguments(args, kwargs)
        for key, value in arguments:
            if type(value) is arrays.ConcreteArray:
                aval = value.aval
                seen += key, aval.shape, aval.dtype, aval.weak_type
            elif key in self._large:
                seen += key, type(value)
            else:
                leaves, treedef = _flatten(value)
                seen += key, treedef, *map(self._leaf_key, leaves)
        return tuple(seen)

    def _leaf_key(self, leaf: Any) -> Any:
        if type(leaf) is arrays.ConcreteArray:
            aval = leaf.aval
            return aval.shape, aval.dtype, aval.weak_type
        kind = KINDS[type(leaf)]
        if kind is Kind.ARRAY:
            return leaf.shape, leaf.dtype, getattr(leaf, "weak_type", False)
        if type(leaf) is Static:
            return leaf
        if kind in self._traced_kinds:
            return type(leaf)
        return Static(leaf)

    def describe(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> CallDescription:
        """The full description of a call. It walks all the arguments."""
        try:
            return self._describe(self._arguments(args, kwargs))
        except TypeError as error:  # If the function cannot take them either, it has better words for that.
            log.debug("A profiled call cannot be described: %s", error)
            return CallDescription("arguments of unknown types", {}, {}, (), ())

    def _describe(self, arguments: list[tuple[int | str, Any]]) -> CallDescription:
        self._note_large(arguments)
        by_position = tuple(self._walkable(value) for key, value in arguments if isinstance(key, int))
        by_keyword = {key: self._walkable(value) for key, value in arguments if isinstance(key, str)}
        call = Call(by_position, by_keyword, self._names, self._rule)
        specs = [_spec(array) for array in call.arrays]
        parts, others = describe_signature(call, specs)
        for label, values in others.items():  # The text only names these values, so a hash tells them apart.
            if not all(isinstance(value, type) for value in values):
                parts[label] += f" #{hash(Static(values)) & 0xFFFFFF:06x}"
        parts.pop("the arguments", None)

        slots = list(call.slots())
        shapes: list[tuple[int, ...] | None] = []
        dtypes: list[str | None] = []
        for key, _ in arguments:
            if key in self._large:
                shapes.append(None)
                dtypes.append(None)
                continue
            for path, position in slots:
                if argument_of(path) == key:
                    shapes.append(specs[position].shape)
                    dtypes.append(str(specs[position].dtype))
        by_label = {call.label(path): specs[position] for path, position in slots}
        return CallDescription(_summary(parts), parts, by_label, tuple(shapes), tuple(dtypes), tuple(by_keyword))

    def _walkable(self, value: Any) -> Any:
        """`value`, or one static value in its place if it holds a plain object, which a walk refuses."""
        try:
            Call((value,), {}, (), self._rule)
        except TypeError:
            return Static(value)
        return value

    def modules(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> list[Any]:
        """The NNX objects, which hold the outcome of a function that returns nothing."""
        leaves = leaves_or_modules((self._leading, self._keywords, args, kwargs))
        return [leaf for leaf in leaves if KINDS[type(leaf)] in LIVE]

    def _note_large(self, arguments: list[tuple[int | str, Any]]) -> None:
        """Leave out of later quick keys the arguments with modules, and the largest ones if there are many leaves."""
        sizes: dict[int | str, float] = {}
        for key, value in arguments:
            leaves = leaves_or_modules(value)
            has_modules = any(KINDS[type(leaf)] in MODULES for leaf in leaves)
            sizes[key] = math.inf if has_modules else len(leaves)
        total = 0.0
        for key in sorted(sizes, key=sizes.__getitem__):
            total += sizes[key]
            if total > _MAX_LEAVES_IN_KEY:
                self._large.add(key)


def find_causes(earlier: Iterable[CallDescription], now: CallDescription) -> dict[Cause, str]:
    """How a call differs from the most similar of the earlier ones. Each cause comes with an example."""
    before = min(earlier, key=lambda other: len(changed_names(other.parts, now.parts)))
    found: dict[Cause, str] = {}
    for label in changed_names(before.parts, now.parts):
        if not any(_is_within(label, cause.argument) for cause in found):
            example = f"{before.parts.get(label, 'absent')}, then {now.parts.get(label, 'absent')}"
            found.update({Cause(label, change): example for change in _changes(label, before, now)})
        if len(found) >= _MAX_CAUSES:
            break
    if found:
        return found
    moved = set(before.keywords) ^ set(now.keywords)
    if moved:
        return {Cause(min(moved), "way of passing"): "by position and by keyword"}
    return {Cause("", ""): ""}


def recommendation(function: str, cause: Cause, count: int, example: str) -> str:
    """Say that `function` compiled again `count` times for this cause, and how to avoid that."""
    times = "once" if count == 1 else f"{count} times"
    start = f"{function} compiled again {times}"
    if not cause.argument:
        return (
            f"{start} with the same arguments. A JAX setting, mesh or default device changed, the caches were cleared, "
            "or it makes a new jitted function on every call."
        )
    return f"{start} because the {cause.change} of `{cause.argument}` changed ({example}). {_ADVICE[cause.change]}"


def _spec(array: Any) -> Spec:
    """The spec of an array, or of a `jax.Ref`."""
    try:
        return exact_specs([array])[0]
    except NeedsJit:
        return Spec(tuple(array.shape), array.dtype, False, None, None)


def _static_arguments(jitted: Any) -> ArgumentSelection:
    static = tracing.selected_arguments(jitted)[0]
    return ArgumentSelection(*static)


def _summary(parts: dict[str, str]) -> str:
    """One line for all arguments. The text of a long one is cut, and ends in a hash of the whole."""
    by_argument: dict[str, list[str]] = {}
    for label, text in parts.items():
        name = next((known for known in by_argument if _is_within(label, known)), None)
        if name is None:
            by_argument[label] = [text]
        else:
            by_argument[name].append(f"{label.removeprefix(name)}: {text}")
    texts = []
    for name, (first, *rest) in by_argument.items():
        text = first
        if rest:
            text += f" ({', '.join(rest)})"
        if len(text) > _LONGEST_ARGUMENT:
            text = f"{first[: _LONGEST_ARGUMENT // 2]} #{hash_text(text)[:6]}"
        texts.append(f"{name}: {text}")
    return ", ".join(texts)


def _is_within(label: str, outer: str) -> bool:
    return label.startswith((f"{outer}.", f"{outer}["))


def _changes(label: str, before: CallDescription, now: CallDescription) -> list[str]:
    """What differs about the part that `label` names."""
    old = before.specs.get(label)
    new = now.specs.get(label)
    if old is None or new is None:
        is_container = any(other.startswith(f"{label}[") for other in (*before.parts, *now.parts))
        is_in_both = label in before.parts and label in now.parts
        if old is None and new is None and is_in_both and not is_container:
            return ["static value"]
        return ["structure"]
    changes = []
    if old.shape != new.shape:
        changes.append("shape")
    if old.dtype != new.dtype:
        changes.append("dtype")
    if old.weak_type != new.weak_type:
        changes.append("weak type")
    return changes or ["placement"]
