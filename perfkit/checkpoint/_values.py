"""The values that both training and an edit of `init` can change: static ones, and Optax's injected hyperparameters."""

import json
from collections.abc import Collection, Mapping
from typing import Any

import numpy as np

from perfkit._compat.treedefs import UndescribableError
from perfkit.checkpoint._outline import Node, Outline
from perfkit.checkpoint._references import References, are_twins
from perfkit.state import Level, Object, Static, is_optax_state

UNKNOWN = ["unknown"]
_MAX_HYPERPARAM_SIZE = 4096
_MODES = (".deterministic", ".use_running_average", ".decode", ".inference")


def is_number(node: Node) -> bool:
    """Whether it is a Python number among a pytree's leaves, which for a static node means in a module."""
    return type(node.part.value) in (int, float, complex) and type(node.parent) is Level


def numbers(outline: Outline) -> dict[str, dict[str, Any]]:
    encode = References(None).encode
    return {address: {"saved": encode(node.part.value)} for address, node in outline.statics if is_number(node)}


def encoded(value: Any, references: References) -> Any:
    try:
        return references.encode(value)
    except UndescribableError:
        return UNKNOWN


def are_equal(first: Any, second: Any) -> bool:
    """Of encoded values. To Python, `True` is 1 and NaN is not itself."""
    return json.dumps(first) == json.dumps(second)


def mutable_statics(outline: Outline, references: References) -> dict[str, Any]:
    """As they are now, since training may change them in place."""
    values = {address: node.part.value for address, node in outline.statics}
    mutable = [address for address, value in values.items() if type(value) in (list, dict, set)]
    return {address: encoded(values[address], references) for address in mutable}


def record(
    before: Outline, initials: Mapping[str, Any], now: Outline, replaced: Collection[str], references: References
) -> tuple[dict[str, dict[str, Any]], list[str]]:
    """Every number, and each other static value that has changed. Also lists the changed ones that it cannot hold."""
    entries = numbers(now)
    lost = []
    for address, node in now.statics:
        old = before.nodes.get(address)
        if old is None or type(old.part) is not Static or address in replaced:
            continue
        if type(node.part.value) is bool and _is_mode(now, address, replaced):
            continue
        if address not in entries and address not in initials and node.part == old.part:
            continue
        saved = encoded(node.part.value, references)
        initial = initials[address] if address in initials else encoded(old.part.value, references)
        if saved == UNKNOWN:
            if node.part != old.part and not are_twins(old.part.value, node.part.value):
                lost.append(address)
        elif address in entries or not are_equal(saved, initial):
            entries[address] = {"saved": saved, "initial": initial}
            if type(node.parent) is Object and _has_grown(before, now, node.parent_address):
                entries[address]["with_growth"] = True  # Such as the length of an `nnx.List`.
    return entries, lost


def _is_mode(now: Outline, address: str, replaced: Collection[str]) -> bool:
    """A script that saves after evaluating or sampling still expects to resume in the mode that `init` sets.

    Any flag may be such a mode, except one like `use_bias`, which has changed along with its module's variables.
    """
    owner = now.nodes[address].parent_address
    return address.endswith(_MODES) or not any(owner + key in replaced for key in now.nodes[owner].keys)


def numbers_turned_arrays(before: Outline, now: Outline) -> dict[str, Any]:
    """By address, the initial values of the numbers that a `jax.jit` has returned as arrays."""
    was_static = [(address, before.nodes.get(address)) for address, _ in now.slots]
    return {
        address: to_json(np.asarray(old.part.value))
        for address, old in was_static
        if old is not None and type(old.part) is Static and is_number(old)
    }


def _has_grown(before: Outline, now: Outline, address: str) -> bool:
    return address in before.nodes and before.nodes[address].keys != now.nodes[address].keys


def hyperparams(outline: Outline) -> list[tuple[str, Node]]:
    """The leaves that `optax.inject_hyperparams` holds."""
    tables = tuple(
        f"{address}.hyperparams["
        for address, node in outline.nodes.items()
        if type(node.part) is Level and is_optax_state(node.part.cls) and ".hyperparams" in node.keys
    )
    return [(address, node) for address, node in outline.slots if address.startswith(tables)]


def to_json(value: np.ndarray) -> Any:
    """Of a hyperparameter. A float of any width is exact as a Python float."""
    if value.size > _MAX_HYPERPARAM_SIZE or value.dtype.kind in "cSU":
        return UNKNOWN
    return value.tolist()
