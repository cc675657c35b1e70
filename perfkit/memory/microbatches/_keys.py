"""Giving each microbatch its own random numbers.

With one key for all, every microbatch would draw the same dropout mask. A key that the caller passes for this step is
therefore folded with the microbatch's index as it enters the loss. Any other key, such as one that a model holds, is
folded only where it draws something for each row, so that a model's fixed random features stay fixed.
"""

import sys
from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from perfkit._compat import arrays, jaxprs
from perfkit.memory import _operations
from perfkit.memory._operations import FlatOperation, Substitute, Value
from perfkit.memory.microbatches._facts import BatchForm
from perfkit.memory.microbatches._traces import Traces
from perfkit.state import KINDS, Cell, Kind, Level, argument_of, leaves_of

_RAW_SHAPES = ((2,), (4,))  # Of a `PRNGKey`, depending on the generator.


def folded(key: Any, index: Any) -> Any:
    """The key, or array of keys, for the microbatch `index`. It has the type of `key`."""
    if not arrays.is_key(key):  # Raw bits do not say which generator they are for.
        return key ^ jax.random.bits(jax.random.fold_in(jax.random.key(0), index), key.shape, key.dtype)
    fold = jax.random.fold_in
    for _ in key.shape:
        fold = jax.vmap(fold, (0, None))
    return fold(key, index)


def without_lone_keys(batch: Mapping[int, Any]) -> dict[int, Any]:
    """The batch without any single raw key. That is not split, just as a typed key, a scalar, is not."""
    rest = {n: array for n, array in batch.items() if array.dtype != np.uint32 or array.shape not in _RAW_SHAPES}
    rows = {array.shape[:1] for array in rest.values()} - {()}
    if not rows:
        return dict(batch)
    return {n: array for n, array in batch.items() if n in rest or array.shape[:1] in rows}


def passed(traces: Traces) -> set[int]:
    """The positions of the keys that the caller passes for this step, as opposed to those that are part of a model."""
    call = traces.loss.call
    modules = [path for path, part in call.parts if isinstance(part, Level) and KINDS[part.cls] is Kind.MODULE]
    values = traces.values(traces.part)
    found = set()
    for path, n in call.slots():
        if argument_of(path) == 0 or n >= call.walker.outer_arrays or n in traces.batch or n in traces.carried:
            continue
        is_key = n in values and _is_key(values[n], traces.jaxpr, list(values).index(n))
        if is_key and not any(path[: len(module)] == module for module in modules):
            found.add(n)
    return found


def draws(traces: Traces) -> list[Substitute]:
    """Substitutes that fold any other key where it draws something for each row. A draw that rows share is left."""
    analysis = traces.analysis
    if analysis is None:
        return []
    values = traces.values(traces.part)
    changing = [values[n] for n in (*traces.batch, *passed(traces))]
    if not traces.is_in_lanes:
        changing += [values[n] for n in (*traces.carried, *_streams(traces))]
    changing_values = _operations.derived_from(traces.part.operations, changing)
    found = []
    for whole, part in analysis.pairing.operations.items():
        is_draw = whole.name.startswith("random_") or bool(jaxprs.inner_jaxprs(whole.eqn))
        # A key that is folded with each row's number already differs between microbatches.
        if not is_draw or whole.name == "random_fold_in" or len(whole.inputs) != len(part.inputs):
            continue
        if all(analysis[output].form is not BatchForm.ROWS for output in whole.outputs):
            continue
        for position, operand in enumerate(part.inputs):
            is_shared = operand not in changing_values and analysis[whole.inputs[position]].form is not BatchForm.ROWS
            if is_shared and _takes_key(part, position):
                found.append(Substitute(part, position, operand, folded))
    return found


def _streams(traces: Traces) -> list[int]:
    """The positions of the keys of NNX's streams, which count their own draws."""
    cls = getattr(sys.modules.get("flax.nnx"), "RngKey", ())
    cells = [entry for entry in traces.loss.call.graph.table if isinstance(entry, Cell) and issubclass(entry.cls, cls)]
    return [leaf.position for cell in cells for leaf in leaves_of(cell.value)]  # type: ignore[union-attr]


def _takes_key(operation: FlatOperation, position: int) -> bool:
    """Whether the operand at `position` is a key, or is used as one in a body of `operation`."""
    operand = operation.inputs[position]
    if hasattr(operand.aval, "dtype") and arrays.is_key(operand.aval):
        return True
    for body, operands in jaxprs.bodies(operation.eqn):
        inner = position - (len(operation.inputs) - len(operands))
        if inner >= 0 and _is_key(operand, body, inner):
            return True
    return False


def _is_key(value: Value, jaxpr: Any, position: int) -> bool:
    """Whether an input of `jaxpr` is a key: by its type, or because its bits are used as one."""
    aval = value.aval
    if not hasattr(aval, "dtype"):
        return False
    if arrays.is_key(aval):
        return True
    if aval.dtype != jnp.uint32 or aval.shape[-1:] not in _RAW_SHAPES:
        return False
    is_wrapped = False

    def passes(eqn: Any, _: list[bool]) -> bool:
        nonlocal is_wrapped
        if eqn.primitive.name == "random_wrap":
            is_wrapped = True
        return all(getattr(output.aval, "dtype", None) == jnp.uint32 for output in eqn.outvars)

    inputs = jaxprs.open_jaxpr(jaxpr).invars
    _operations.reached(jaxpr, [n == position for n in range(len(inputs))], passes)
    return is_wrapped
