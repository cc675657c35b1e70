"""Which argument made a function compile again, and what to do about it."""

from collections.abc import Iterable
from typing import NamedTuple

from perfkit.benchmarking._calls import Description
from perfkit.cache import changed_names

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


def causes(earlier: Iterable[Description], now: Description) -> dict[Cause, str]:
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


def _changes(label: str, before: Description, now: Description) -> list[str]:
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
