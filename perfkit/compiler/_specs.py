"""The part of a signature that the arrays give: shapes, dtypes, weak types and placement."""

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
from jax.experimental.layout import Format

from perfkit._compat import arrays, tracing
from perfkit.distributed import default_device, describe_sharding, has_devices, placement_of
from perfkit.state import Static

STATIC_PREFIX = "static "


class Spec(NamedTuple):
    """One input of a program, without its data."""

    shape: tuple[int, ...]
    dtype: Any
    weak_type: bool
    sharding: Any  # None if the array goes wherever the program runs.
    layout: Any
    static: Static | None = None  # Set for a Python number whose value the trace needs.

    def placement(self) -> Any:
        return self.sharding if self.layout is None else Format(self.layout, self.sharding)

    def abstract(self) -> jax.ShapeDtypeStruct:
        return jax.ShapeDtypeStruct(self.shape, self.dtype, weak_type=self.weak_type, sharding=self.placement())

    def bytes_per_device(self) -> int:
        shape = self.shape
        if self.sharding is not None:
            shape = self.sharding.shard_shape(shape)
        return math.prod(shape) * self.dtype.itemsize

    def __str__(self) -> str:
        if self.static is not None:
            return f"{STATIC_PREFIX}{self.static.value!r}"
        text = f"{self.dtype}[{','.join(map(str, self.shape))}]"
        if self.weak_type:
            text = f"weak {text}"
        if self.sharding is not None:
            text += f" {describe_sharding(self.sharding)}"
        if self.layout is not None:
            text += f" with {self.layout}"
        return text


SpecsOf = Callable[[Sequence[Any]], tuple[Spec, ...]]  # For the arrays of arguments of one structure.


class NeedsJit(Exception):
    """An argument, such as a `jax.Ref`, that only `jax.jit` itself can dispatch."""


class BadArrayError(TypeError):
    """JAX cannot take the input at `position`."""

    def __init__(self, position: int, cause: Exception | str) -> None:
        super().__init__(str(cause))
        self.position = position


class MisplacedError(BadArrayError):
    """An input is placed where the step cannot take it. The message reads on from the argument's name."""


def exact_specs(leaves: Sequence[Any]) -> tuple[Spec, ...]:
    """The specs as `jax.jit` sees them. Raises `BadArrayError` or `NeedsJit`."""
    return tuple([_spec(position, leaf) for position, leaf in enumerate(leaves)])


def relaxed_specs(leaves: Sequence[Any]) -> tuple[Spec, ...]:
    """`exact_specs`, but arrays that are all on the default device count as not placed."""
    specs = exact_specs(leaves)
    placements = {(spec.sharding, spec.layout) for spec in specs} - {(None, None)}
    if (
        len(placements) == 1
        and tracing.concrete_mesh() is None
        and placements == {(jax.sharding.make_single_device_sharding(default_device()), None)}
    ):
        # One executable then serves fresh, restored and placed state, and commits no output.
        return tuple([spec._replace(sharding=None) for spec in specs])
    return specs


def _spec(position: int, leaf: Any) -> Spec:
    try:
        aval = arrays.abstract_value(leaf)
    except OverflowError as error:
        raise BadArrayError(position, f"{error}. Pass it as a float, or name it in static_argnames.") from error
    except TypeError as error:
        raise BadArrayError(position, error) from error
    if not arrays.is_plain(aval):
        raise NeedsJit
    sharding = placement_of(leaf)
    layout = None if sharding is None else arrays.custom_layout(leaf)
    return Spec(aval.shape, aval.dtype, aval.weak_type, sharding, layout)


def devices_of_specs(specs: Sequence[Spec]) -> set[Any]:
    shardings = {spec.sharding for spec in specs} - {None}
    return {device for sharding in shardings if has_devices(sharding) for device in sharding.device_set}
