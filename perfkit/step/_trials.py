"""Running variants of a step, for timing and checking, without touching the user's state."""

import functools
from collections.abc import Sequence
from typing import Any

import jax
import numpy as np

from perfkit._compat import arrays, tracing
from perfkit.cache import memory_bytes_of
from perfkit.compiler import Program, Spec
from perfkit.distributed import placement_of, put_arrays
from perfkit.planning import Variant
from perfkit.state import Call
from perfkit.step._shardings import updated_state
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


class TrialRunner:
    """A call's arrays, of which each trial gets copies wherever it would consume them."""

    def __init__(self, call: Call, specs: Sequence[Spec]) -> None:
        self._call = call
        self._specs = specs

    def inputs(self, variant: Variant) -> list[Any]:
        """For one run of `variant`."""
        return _for_one_run(variant.program, self._values, None)

    def runnable(self, variant: Variant, compiled: jax.stages.Compiled) -> Runnable:
        """The variant as a candidate that tuning can time and check."""
        program = variant.program
        updated = updated_state(self._call, self._specs, program.changes, program.jaxpr)
        outputs = variant.lowered.out_info
        names = ["its result"] * len(outputs)
        for output, position in updated.items():
            names[output] = f"the new {program.paths[position]}"
        digest = comparable_digest(variant.lowered)
        bits = mantissa_bits(program.jaxpr, tracing.platform())
        memory_bytes = memory_bytes_of(compiled)

        def on(values: Sequence[Any]) -> Runnable:
            def starts(nudge: Nudge | None) -> dict[int, Any]:
                state = [values[position] for position in updated.values()]
                return dict(zip(updated, nudged(state, nudge), strict=True))

            inputs = functools.partial(_for_one_run, program, values)
            return Runnable(compiled, inputs, bits, memory_bytes, digest, names, program.changes.result, starts)

        # A step may hold parameters that get no gradient, and report flags and counts that seldom change.
        quiet = {n for n, output in enumerate(outputs) if n in updated or not is_inexact(output)}
        subject = Subject(
            values=self._values,
            on=on,
            usage=usage_of(program.jaxpr),
            may_be_constant=quiet,
            may_be_zero=quiet,
            made_up={n for n, value in enumerate(self._call.arrays) if isinstance(value, jax.ShapeDtypeStruct)},
            examples={},
            updated=updated,
            is_whole_step=True,
        )
        return on(self._values)._replace(subject=subject)

    @functools.cached_property
    def _values(self) -> list[Any]:
        """The real arguments, placed as the executables take them, and made-up ones for those that are abstract."""
        values = []
        unplaced: dict[int, Any] = {}
        for position, (value, spec) in enumerate(zip(self._call.arrays, self._specs, strict=True)):
            if isinstance(value, jax.ShapeDtypeStruct):
                value = made_up_array(spec.abstract(), position, is_state=True)
            if not isinstance(value, jax.Array):
                unplaced[position] = np.asarray(value, spec.dtype)
            elif spec.sharding not in (None, placement_of(value)):
                unplaced[position] = value
            values.append(value)
        shardings = [self._specs[position].sharding for position in unplaced]
        for position, placed in zip(unplaced, put_arrays(list(unplaced.values()), shardings), strict=True):
            values[position] = placed
        return values


def _for_one_run(program: Program, values: Sequence[Any], nudge: Nudge | None) -> list[Any]:
    """`values`, with copies of those that the program consumes."""
    donated = program.donation.inputs()
    inputs = list(nudged(values, nudge))
    copies = arrays.copies([arrays.physical(inputs[position]) for position in donated])
    for position, copy in zip(donated, copies, strict=True):
        if arrays.is_key(inputs[position]):
            copy = arrays.wrap_keys(copy, inputs[position].dtype)
        inputs[position] = copy
    return inputs
