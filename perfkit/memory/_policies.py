"""Remat policies and the `memory_budget` option.

A policy says which activations a rematerialized block keeps for the backward pass. The user gives a name, a list of
checkpoint names or a JAX policy. `parse_policy` turns each into a `Policy`, which has a name for reports and records.
"""

import math
import numbers
from collections.abc import Callable, Collection
from dataclasses import dataclass
from typing import Any, Literal

import jax

from perfkit import _text

_JAX_POLICIES = jax.checkpoint_policies
# Functions that return a policy, and are easily mistaken for one.
_FACTORIES = [value for name, value in vars(_JAX_POLICIES).items() if name.startswith(("save_", "offload_"))]
NAMES = ("none", "full", "dots", "dots_no_batch", "offload")
PolicyLike = Literal["none", "full", "dots", "dots_no_batch", "offload"] | Collection[str] | Callable[..., Any]


@dataclass(frozen=True)
class Policy:
    """What a rematerialized block keeps for the backward pass."""

    name: str  # As reports and records show it.
    saved_names: tuple[str, ...] = ()  # The `checkpoint_name`s to keep.
    function: Callable[..., Any] | None = None  # The user's own JAX policy.

    def for_jax(self, platform: str) -> Callable[..., Any]:
        """The `policy` argument of `jax.checkpoint`. Raises a ValueError for "offload" on the CPU."""
        if self.function is not None:
            return self.function
        if self.name == "offload":
            _check_offload(platform)
            return _JAX_POLICIES.offload_dot_with_no_batch_dims("device", "pinned_host")
        if self.name == "dots":
            return _JAX_POLICIES.dots_saveable
        if self.name == "dots_no_batch":
            return _JAX_POLICIES.dots_with_no_batch_dims_saveable
        return _JAX_POLICIES.save_only_these_names(*self.saved_names)


NONE = Policy("none")
FULL = Policy("full")
DOTS = Policy("dots")
DOTS_NO_BATCH = Policy("dots_no_batch")


def _check_offload(platform: str) -> None:
    if platform == "cpu":
        raise ValueError(
            "The remat policy 'offload' moves activations from an accelerator to the host, but this runs on the CPU, "
            "which has no other memory. Use 'dots_no_batch', which keeps the same values, or 'full'."
        )


def parse_policy(policy: Any, option: str) -> Policy:
    """The `Policy` for what the user passed. `option` is the argument's name, for errors."""
    if isinstance(policy, str) and policy in NAMES:
        return Policy(policy)
    if isinstance(policy, list | tuple | set | frozenset) and all(isinstance(name, str) for name in policy):
        names = tuple(sorted(set(policy)))
        return Policy(f"names({', '.join(names)})", names)
    if callable(policy) and not isinstance(policy, type):
        if policy in _FACTORIES:
            raise TypeError(f"{option}={policy.__name__} makes a policy, so call it with its arguments first.")
        qualified_name = getattr(policy, "__qualname__", type(policy).__name__)
        name = qualified_name.partition(".<")[0]  # A closure goes by the function that made it.
        return Policy(f"policy({name})", function=policy)
    message = (
        f"{option}={policy!r} is not a remat policy. Use {', '.join(map(repr, NAMES))}, a list of checkpoint names, "
        "or a policy from jax.checkpoint_policies."
    )
    if isinstance(policy, str):
        raise ValueError(message)
    raise TypeError(message)


def parse_budget(budget: Any) -> int:
    """The bytes for each device that `memory_budget` allows."""
    if isinstance(budget, str):
        size = _text.parse_size(budget)
    elif isinstance(budget, numbers.Real) and not isinstance(budget, bool):
        size = float(budget)
    else:
        raise TypeError(f"memory_budget must be a number of bytes or text such as '12GiB', not {budget!r}.")
    if not 1 <= size < math.inf:
        raise ValueError(
            f"memory_budget={budget!r} is not a size. Give the bytes for each device: 12e9, '12 GB' or '12GiB'."
        )
    return int(size)


def budget_text(size: float) -> str:
    """A number of bytes for a message. Infinity stands for a program that does not fit the device."""
    if size == math.inf:
        return "more than the device has"
    return _text.size(size)
