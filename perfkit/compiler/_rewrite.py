"""What the passes that rewrite a step share: their report, what they know of derivatives, and new operations."""

import dataclasses
import functools
import math
import os
import sys
from collections.abc import Callable, Collection, Iterable, Sequence
from dataclasses import dataclass
from types import ModuleType
from typing import Any, Literal

import jax
import jax.extend
import jax.numpy as jnp

from perfkit._compat import differentiation, locations
from perfkit.memory import FlatOperation, Listing, Value

Kind = Literal["attention", "cross_entropy", "chunk", "precision", "roll"]
FUSED_KINDS = ("attention", "cross_entropy", "chunk")
REWRITTEN = "rewritten"  # The named scope of code that has been through the passes, and of its derivatives.
_LIBRARIES = ("jax", "flax", "equinox", "optax", "perfkit")
_STANDARD_LIBRARY = os.path.dirname(os.__file__)


@dataclass(frozen=True)
class Rewrite:
    """One candidate for a rewrite of a step, as `Status.rewrites` lists it.

    Attributes:
        kind: `"attention"`, `"cross_entropy"` or `"chunk"` for `fuse`, or `"precision"` or `"roll"`.
        where: The file and line of your code.
        applied: Whether it was rewritten.
        reason: Why it was not. Empty if it was.
        form: What a fused region became: `"kernel"`, `"loop"`, which makes a loss's gradient beside its value, or
            `"recomputing loop"`. For a rolled stack, its size, such as `"12 layers"`. Empty for all others.

    Example:
        >>> import jax.numpy as jnp, perfkit
        >>> project = perfkit.compile(lambda x, w: jnp.dot(x, w, precision="highest"), precision="bfloat16")
        >>> (rewrite,) = project.precompile(jnp.ones((8, 8)), jnp.ones((8, 8))).rewrites
        >>> rewrite.kind, rewrite.applied, rewrite.reason
        ('precision', False, 'it has an explicit precision')
    """

    kind: Kind
    where: str
    applied: bool
    reason: str = ""
    form: str = ""


class ObstacleError(Exception):
    """Why some code stays as it was written. Its message becomes a `Rewrite.reason`."""


@dataclass(frozen=True)
class Derivatives:
    """Where a listing is expected to be differentiated.

    A later transformation may take other derivatives, so each form that a pass chooses by this must allow those too.
    """

    varied: Collection[Value]  # The values that have a tangent.
    needed: Collection[Value]  # Those that have a cotangent.
    results: Collection[Value]  # The outputs that have one.
    allows_vjp_rules: bool  # False if a `custom_vjp` might meet forward mode.
    is_one_reverse_pass: bool = False  # No other derivative is taken of it.

    @classmethod
    def of(cls, listing: Listing, inputs: Collection[Value], results: Collection[Value], **kind: bool) -> "Derivatives":
        """For the derivative of `results` by `inputs`. `kind` has the remaining fields."""
        passing = [operation for operation in listing.operations if operation.name != "stop_gradient"]
        varied = set(filter(has_tangent, inputs))
        for operation in passing:
            if not varied.isdisjoint(operation.inputs):
                varied.update(filter(has_tangent, operation.outputs))
        needed = varied.intersection(results)
        for operation in reversed(passing):
            if not needed.isdisjoint(operation.outputs):
                needed.update(varied.intersection(operation.inputs))
        return cls(varied, needed, varied.intersection(results), **kind)


@dataclass(eq=False)
class Replacement(FlatOperation):
    """An operation that a pass has made. `function` returns all its results, and `eqn` only says where it came from."""

    @property
    def name(self) -> str:
        return "replacement"

    def apply(self, operands: list[Any]) -> list[Any]:
        assert self.function is not None
        with locations.in_context_of(self.eqn):
            return list(self.function(*operands))


def replacement(
    origin: FlatOperation, function: Callable[..., Sequence[Any]], inputs: Sequence[Value], outputs: Sequence[Value]
) -> Replacement:
    """An operation that computes `outputs` by `function`, which is traced now.

    Raises:
        ObstacleError: The results would have other types, as when they are sharded otherwise.
    """

    def typed(*operands: Any) -> list[Any]:
        results = function(*operands)
        return [with_weak_type_of(value, result) for value, result in zip(outputs, results, strict=True)]

    with origin.eqn.ctx.manager:
        traced = jax.make_jaxpr(typed)(*[value.aval for value in inputs])
    for value, aval in zip(outputs, traced.out_avals, strict=True):
        if aval != value.aval:
            raise ObstacleError(f"it would give {aval} in place of {value.aval}")
    evaluate = jax.extend.core.jaxpr_as_fun(traced)
    return Replacement(origin.eqn, list(inputs), list(outputs), origin.callers, origin.regions, evaluate)


def with_weak_type_of(value: Value, result: Any) -> Any:
    if jax.typeof(result).weak_type == value.aval.weak_type:
        return result
    return jax.extend.core.primitives.convert_element_type_p.bind(
        result, new_dtype=result.dtype, weak_type=value.aval.weak_type, sharding=None
    )


def with_params(operation: FlatOperation, **params: Any) -> FlatOperation:
    """A copy of the operation, with some of its equation's parameters changed."""
    eqn = operation.eqn.replace(params={**operation.eqn.params, **params})
    return dataclasses.replace(operation, eqn=eqn)


def is_rewritten(operation: FlatOperation) -> bool:
    return differentiation.is_in_scope(operation.eqn, REWRITTEN)


def is_float(value: Value) -> bool:
    return hasattr(value.aval, "dtype") and jax.dtypes.issubdtype(value.aval.dtype, jnp.floating)


def has_tangent(value: Value) -> bool:
    """Whether it is real or complex."""
    return hasattr(value.aval, "dtype") and jax.dtypes.issubdtype(value.aval.dtype, jnp.inexact)


def shape_of(value: Value) -> tuple[int, ...]:
    """Tokens and other values that are not arrays count as scalars."""
    return getattr(value.aval, "shape", ())


def size_of(value: Value) -> int:
    return math.prod(shape_of(value))


def bytes_of(value: Value) -> int:
    """Tokens have none."""
    if not hasattr(value.aval, "dtype"):
        return 0
    return size_of(value) * value.aval.dtype.itemsize


def folder_of(package: str) -> str | None:
    """With a final separator. None if the package has not been imported."""
    file = getattr(sys.modules.get(package), "__file__", None)
    if file is None:
        return None
    return os.path.dirname(file) + os.sep


def user_location(operation: FlatOperation) -> str:
    """The innermost line outside the frameworks that led to the operation."""
    eqns = (operation.eqn, *reversed(operation.callers))
    return first_user_line(line for eqn in eqns for line in locations.source_lines(eqn)) or locations.location(
        operation.eqn
    )


def first_user_line(lines: Iterable[tuple[str, int]]) -> str | None:
    return next((f"{file}:{line}" for file, line in lines if is_users_file(file)), None)


def is_users_file(file: str) -> bool:
    return _is_outside(file, tuple(filter(None, map(sys.modules.get, _LIBRARIES))))


@functools.lru_cache(maxsize=1024)
def _is_outside(file: str, libraries: tuple[ModuleType, ...]) -> bool:
    folders = tuple(filter(None, (folder_of(library.__name__) for library in libraries)))
    return not file.startswith(folders) and os.path.dirname(file) != _STANDARD_LIBRARY
