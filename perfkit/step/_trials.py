"""Running variants of a step without touching the user's state."""

import functools
from collections.abc import Sequence
from typing import Any

import jax
import numpy as np

from perfkit._compat import arrays, tracing
from perfkit.cache import memory_bytes_of
from perfkit.compiler import Program, Spec
from perfkit.distributed import placement_of, put_arrays
from perfkit.state import Call
from perfkit.step import _shardings
from perfkit.tuning import (
    Nudge,
    Runnable,
    Subject,
    comparable_digest,
    is_inexact,
    made_up_array,
    mantissa_bits,
    nudged,
    usage_of,
)


class TrialInputs:
    def __init__(self, call: Call, specs: Sequence[Spec]) -> None:
        self._call, self._specs = call, specs

    @functools.cached_property
    def _values(self) -> list[Any]:
        """The real arguments, placed as the executables take them, and made-up ones for those that are abstract."""
        specs = self._specs
        values = [
            made_up_array(spec.abstract(), n, is_state=True) if isinstance(value, jax.ShapeDtypeStruct) else value
            for n, (value, spec) in enumerate(zip(self._call.arrays, specs, strict=True))
        ]
        moved = [n for n, value in enumerate(values) if not _is_placed(value, specs[n])]
        local = [
            values[n] if isinstance(values[n], jax.Array) else np.asarray(values[n], specs[n].dtype) for n in moved
        ]
        placed = put_arrays(local, [specs[n].sharding for n in moved])
        for n, value in zip(moved, placed, strict=True):
            values[n] = value
        return values

    def inputs(self, trace: Program) -> list[Any]:
        return _for_one_run(trace, self._values, None)

    def program(self, trace: Program, compiled: Any) -> Runnable:
        updated = _shardings.updated_state(self._call, self._specs, trace.changes, trace.jaxpr)
        labels = {position: self._call.label(path) for path, position in self._call.slots()}
        outputs = range(len(trace.lowered.out_info))
        names = [f"the new {labels[updated[n]]}" if n in updated else "its result" for n in outputs]
        digest = comparable_digest(trace.lowered)
        bits = mantissa_bits(trace.jaxpr, tracing.platform())
        memory_bytes = memory_bytes_of(compiled)

        def on(values: Sequence[Any]) -> Runnable:
            def starts(nudge: Nudge | None) -> dict[int, Any]:
                state = [values[n] for n in updated.values()]
                return dict(zip(updated, nudged(state, nudge), strict=True))

            inputs = functools.partial(_for_one_run, trace, values)
            return Runnable(compiled, inputs, bits, memory_bytes, digest, names, trace.changes.result, starts)

        # A step may hold parameters that get no gradient, and report flags and counts that seldom change.
        quiet = {n for n in outputs if n in updated or not is_inexact(trace.lowered.out_info[n])}
        subject = Subject(
            values=self._values,
            on=on,
            usage=usage_of(trace.jaxpr),
            may_be_constant=quiet,
            may_be_zero=quiet,
            made_up={n for n, value in enumerate(self._call.arrays) if isinstance(value, jax.ShapeDtypeStruct)},
            examples={},
            updated=updated,
            is_whole_step=True,
        )
        return on(self._values)._replace(subject=subject)


def _for_one_run(trace: Program, values: Sequence[Any], nudge: Nudge | None) -> list[Any]:
    """With copies of what it consumes."""
    donated = [*trace.donation.variables, *trace.donation.plain]
    inputs = list(nudged(values, nudge))
    for n, copy in zip(donated, arrays.copies([arrays.physical(inputs[n]) for n in donated]), strict=True):
        inputs[n] = arrays.wrap_keys(copy, inputs[n].dtype) if arrays.is_key(inputs[n]) else copy
    return inputs


def _is_placed(value: Any, spec: Spec) -> bool:
    return isinstance(value, jax.Array) and spec.sharding in (None, placement_of(value))
