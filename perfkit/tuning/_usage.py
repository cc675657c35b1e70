"""What a program does with each of its inputs, read from its jaxpr.

One walk follows every value back to the inputs that it comes from. `_probes.py` uses the result to make inputs that are
valid, such as indices within their arrays, and that cross the program's thresholds.
"""

import functools
import operator
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np

from perfkit._compat import jaxprs

_COMPARISONS = ("eq", "ne", "lt", "le", "gt", "ge", "min", "max", "clamp")
_COPIES = ("convert_element_type", "broadcast_in_dim", "copy", "reshape", "squeeze", "pvary")
_PARTIAL_READS = ("slice", "dynamic_slice", "gather", "split", "dynamic_update_slice")
_MIXING = ("dot_general", "conv_general_dilated", "gather", "reduce_", "arg", "cum")  # Prefixes.
_FOREIGN = ("ffi_call", "pallas_call")


@dataclass
class Usage:
    """What a program does with its inputs. Inputs and outputs are given by their positions."""

    live: set[int] = field(default_factory=set)  # Inputs that reach an output.
    computed: set[int] = field(default_factory=set)  # Outputs that an input reaches.
    blended: set[int] = field(default_factory=set)  # Outputs that several inputs reach.
    sliced: set[int] = field(default_factory=set)  # Inputs that are only ever read in parts.
    mixed: set[int] = field(default_factory=set)  # Inputs that reach a matmul or a reduction.
    foreign: set[int] = field(default_factory=set)  # Integers that reach a kernel, which may not check its bounds.
    loop_bounds: set[int] = field(default_factory=set)  # Integers that reach a while loop.
    index_limits: dict[int, int] = field(default_factory=dict)  # The largest valid index that an integer is used as.
    compared_with: dict[int, set[float]] = field(default_factory=lambda: defaultdict(set))  # Constants.
    may_not_end: bool = False  # Whether it has a loop that no counter bounds.


class _Provenance(NamedTuple):
    """The inputs that one value comes from.

    Sets of inputs are bit masks, since a step has hundreds of inputs and many equations.
    """

    inputs: int = 0
    numbers: int = 0  # The inputs that it is computed from without a change between integers and floats.
    copy_of: int = 0  # The input that it is, but for its shape or dtype.
    constant: float | None = None


def usage_of(closed: Any) -> Usage:
    """Walk a jaxpr, and return what it does with its inputs."""
    walk = _UsageWalk()
    count = len(jaxprs.open_jaxpr(closed).invars)
    outputs = walk.through(closed, [_Provenance(inputs=1 << n, numbers=1 << n, copy_of=1 << n) for n in range(count)])
    return walk.finish(outputs)


class _UsageWalk:
    """A walk through a jaxpr and those nested in it, which collects a `Usage`."""

    def __init__(self) -> None:
        self._usage = Usage()
        self._mixed = 0
        self._sliced = 0
        self._read_whole = 0

    def finish(self, outputs: Sequence[_Provenance]) -> Usage:
        self._usage.live = set(_positions(_merged(outputs).inputs))
        self._usage.computed = {n for n, value in enumerate(outputs) if value.inputs and not value.copy_of}
        self._usage.blended = {n for n, value in enumerate(outputs) if value.inputs.bit_count() > 1}
        self._usage.mixed = set(_positions(self._mixed))
        self._usage.sliced = set(_positions(self._sliced & ~self._read_whole))
        return self._usage

    def through(self, closed: Any, inputs: Sequence[_Provenance]) -> list[_Provenance]:
        """Walk one jaxpr, and return the provenance of its outputs."""
        jaxpr = jaxprs.open_jaxpr(closed)
        known = dict(zip(jaxpr.invars, inputs, strict=True))

        def read(variable: Any) -> _Provenance:
            if jaxprs.is_literal(variable):
                return _Provenance(constant=_number(variable))
            return known.get(variable, _Provenance())

        for equation in jaxpr.eqns:
            operands = [read(variable) for variable in equation.invars]
            self._note(equation, operands)
            by_body = []
            for body, arguments in jaxprs.bodies(equation):
                by_body.append(self.through(body, [read(argument) for argument in arguments]))
            for n, variable in enumerate(equation.outvars):
                if by_body and equation.primitive.name not in ("scan", "while", "cond"):
                    known[variable] = by_body[0][n]
                else:
                    known[variable] = _result(equation, operands, variable)
        return [read(variable) for variable in jaxpr.outvars]

    def _note(self, equation: Any, operands: Sequence[_Provenance]) -> None:
        name = equation.primitive.name
        usage = self._usage
        if name.startswith(_MIXING):
            self._mixed |= _merged(operands).inputs
        if name in _PARTIAL_READS:
            self._sliced |= operands[0].copy_of
        elif name not in _COPIES and not jaxprs.inner_jaxprs(equation):
            for operand in operands:
                self._read_whole |= operand.copy_of
        if name in _FOREIGN:
            usage.foreign.update(_positions(_merged(operands).numbers))
        if name == "while":
            usage.loop_bounds.update(_positions(_merged(operands).numbers))
            usage.may_not_end |= not _has_counter(equation.params["cond_jaxpr"])
        if name in _COMPARISONS:
            constants = {operand.constant for operand in operands if operand.constant is not None}
            if constants:
                for n in _positions(_merged(operands).numbers):
                    usage.compared_with[n] |= constants
        for index, limit in _indices(equation):
            for n in _positions(operands[index].numbers):
                usage.index_limits[n] = max(usage.index_limits.get(n, 0), limit)


def _result(equation: Any, operands: Sequence[_Provenance], variable: Any) -> _Provenance:
    """The provenance of `variable`, which is an output of `equation`."""
    pairs = zip(equation.invars, operands, strict=True)
    alike = [operand for source, operand in pairs if _kind(source) == _kind(variable) != "other"]
    if equation.primitive.name in _COPIES:
        return operands[0]._replace(numbers=_merged(alike).numbers)
    return _Provenance(_merged(operands).inputs, _merged(alike).numbers)


def _indices(equation: Any) -> Iterator[tuple[int, int]]:
    """The position of each operand that is an index, and its largest valid value."""
    if not equation.invars:
        return
    name = equation.primitive.name
    params = equation.params
    shape = getattr(equation.invars[0].aval, "shape", ())
    if name == "gather":
        for axis in params["dimension_numbers"].start_index_map:
            yield 1, shape[axis] - params["slice_sizes"][axis]
    elif name.startswith("scatter"):
        for axis in params["dimension_numbers"].scatter_dims_to_operand_dims:
            yield 1, shape[axis] - 1
    elif name == "dynamic_slice":
        for axis, size in enumerate(params["slice_sizes"]):
            yield 1 + axis, shape[axis] - size
    elif name == "dynamic_update_slice":
        for axis, size in enumerate(equation.invars[1].aval.shape):
            yield 2 + axis, shape[axis] - size


def _has_counter(condition: Any) -> bool:
    """Whether a loop goes on only while one integer is below another, as `fori_loop` and most solvers do."""
    jaxpr = jaxprs.open_jaxpr(condition)
    producers = {variable: equation for equation in jaxpr.eqns for variable in equation.outvars}

    def is_bounded(variable: Any) -> bool:
        if jaxprs.is_literal(variable) or variable not in producers:
            return False
        equation = producers[variable]
        if equation.primitive.name in ("lt", "le"):
            return _kind(equation.invars[0]) == "integer"
        return equation.primitive.name in ("and", "reduce_or", *_COPIES) and any(map(is_bounded, equation.invars))

    return is_bounded(jaxpr.outvars[0])


def _kind(variable: Any) -> str:
    dtype = getattr(variable.aval, "dtype", bool)
    if jnp.issubdtype(dtype, jnp.integer):
        return "integer"
    if jnp.issubdtype(dtype, jnp.floating):
        return "float"
    return "other"


def _number(literal: Any) -> float | None:
    if _kind(literal) == "other" or np.ndim(literal.val):
        return None
    return float(np.asarray(literal.val))


def _merged(values: Sequence[_Provenance]) -> _Provenance:
    inputs = functools.reduce(operator.or_, (value.inputs for value in values), 0)
    numbers = functools.reduce(operator.or_, (value.numbers for value in values), 0)
    return _Provenance(inputs, numbers)


def _positions(mask: int) -> Iterator[int]:
    """The positions of the bits that are set."""
    while mask:
        lowest_bit = mask & -mask
        yield lowest_bit.bit_length() - 1
        mask -= lowest_bit
