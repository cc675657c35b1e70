"""Taking stacks apart so that XLA's CPU compiler has little to do for each layer.

XLA fuses a layer's slice of the stacked gradient into that layer's update. With the layer's number as a constant in
it, every update is another kernel to compile. So the numbers become operands, which a barrier keeps from being folded.

A reduction of each layer, as for the norm that clipping takes, costs several kernels, and XLA's loader searches the
whole program for each large one. So it is taken of the whole stack at once.
"""

import collections
from collections.abc import Hashable, Sequence
from typing import Any

import jax
import numpy as np
from jax import lax

from perfkit._compat import differentiation, jaxprs
from perfkit.compiler._primitives import COPIES, ELEMENTWISE, REDUCTIONS
from perfkit.compiler.layers._likeness import Likeness, of_constant
from perfkit.memory import trace_beside

STACKING = "stacking"  # The named scope in which stacks are made along their first axis, and taken apart.
_BATCHABLE = (ELEMENTWISE - COPIES) | {*REDUCTIONS, "broadcast_in_dim", "reshape", "jit"}


def with_shared_kernels(closed: Any) -> Any:
    """The jaxpr, in which the stacks of rolled loops are reduced whole, and taken apart by dynamic slices."""
    original = jaxprs.open_jaxpr(closed).eqns
    flow = _Flow(original)
    eqns = []
    made_early: set[Any] = set()
    for eqn in original:
        if not made_early.isdisjoint(eqn.outvars):
            continue
        if jaxprs.has_plain_bodies(eqn):
            eqns.append(jaxprs.with_bodies(eqn, with_shared_kernels))
        elif eqn.primitive.name == "unstack" and differentiation.is_in_scope(eqn, STACKING):
            eqns.append(_taking_apart(eqn, flow))
            made_early.update(eqns[-1].outvars)
        else:
            eqns.append(eqn)
    return jaxprs.with_equations(closed, eqns)


class _Flow:
    """The data flow among those of a jaxpr's equations that can run on a whole stack."""

    def __init__(self, eqns: Sequence[Any]) -> None:
        self._likeness = Likeness(orders=0)
        self._makers: dict[Any, Any] = {}
        self._fixed: set[Any] = set()  # The variables that come from literals alone.
        self._readers = collections.defaultdict(list)
        for eqn in filter(_is_batchable, eqns):
            self._makers[eqn.outvars[0]] = eqn
            if not self._operands(eqn):
                self._fixed.add(eqn.outvars[0])
            for variable in self._operands(eqn):
                self._readers[variable].append(eqn)

    def common_results(self, layers: Sequence[Any]) -> dict[Any, Sequence[Any]]:
        """What all these variables become, each by itself, as far as scalars. The keys are the first one's."""
        by_layer = {layers[0]: layers}
        taken: set[Any] = set()  # A norm that is taken twice has two equations in each layer.
        pending = [layers[0]]
        while pending:
            for step in self._readers[pending.pop()]:
                (result,) = step.outvars
                if result in taken or not all(variable in by_layer for variable in self._operands(step)):
                    continue
                columns = [by_layer[variable] for variable in self._operands(step)]
                twins = [self._twin(step, operands, taken) for operands in zip(*columns, strict=True)]
                if twins[0] is not result or None in twins:
                    continue
                by_layer[result] = twins
                taken.update(twins)
                if result.aval.shape:
                    pending.append(result)
        return by_layer

    def evaluate(self, atom: Any, values: dict[Any, Any]) -> Any:
        """Compute a variable from those in `values`, which gains all that it takes."""
        if jaxprs.is_literal(atom):
            return atom.val
        if atom not in values:
            eqn = self._makers[atom]
            (values[atom],) = jaxprs.bind(eqn, [self.evaluate(operand, values) for operand in eqn.invars])
        return values[atom]

    def _twin(self, step: Any, operands: Sequence[Any], taken: set[Any]) -> Any:
        """The result of an equation that does to these operands what `step` does to its own, or None."""
        for eqn in self._readers[operands[0]]:
            is_free = eqn.primitive is step.primitive and eqn.outvars[0] not in taken
            if is_free and self._operands(eqn) == list(operands) and self._key(eqn) == self._key(step):
                return eqn.outvars[0]
        return None

    def _key(self, eqn: Any) -> Hashable:
        """What the equation computes, with its literals and fixed operands."""
        parts: list[Hashable] = [self._likeness.of_equation(eqn)]
        for atom in eqn.invars:
            if jaxprs.is_literal(atom):
                parts.append(of_constant(atom.val))
            elif atom in self._fixed:
                parts.append(self._key(self._makers[atom]))
            else:
                parts.append(None)
        return tuple(parts)

    def _operands(self, eqn: Any) -> list[Any]:
        return [atom for atom in eqn.invars if not jaxprs.is_literal(atom) and atom not in self._fixed]


def _taking_apart(unstack: Any, flow: _Flow) -> Any:
    """One equation that gives the layers of a stack, and the scalars that all of them are reduced to."""
    first = unstack.outvars[0]
    by_layer = flow.common_results(unstack.outvars)
    wanted = [variable for variable in by_layer if variable is first or not variable.aval.shape]

    def of_layer(layer: jax.Array) -> list[jax.Array]:
        values = {first: layer}
        return [flow.evaluate(variable, values) for variable in wanted]

    @jax.jit
    def take_apart(stack: jax.Array) -> list[list[jax.Array]]:
        return [_layers_of(column) for column in jax.vmap(of_layer)(stack)]

    (call,) = trace_beside(unstack, take_apart, unstack.invars[0].aval).eqns
    results = [variable for column in wanted for variable in by_layer[column]]
    return call.replace(invars=unstack.invars, outvars=results, source_info=unstack.source_info)


@jax.jit
def _layers_of(stack: jax.Array) -> list[jax.Array]:
    numbers = lax.optimization_barrier([np.uint32(number) for number in range(len(stack))])
    return [lax.dynamic_index_in_dim(stack, number, keepdims=False) for number in numbers]


def _is_batchable(eqn: Any) -> bool:
    if len(eqn.outvars) != 1 or eqn.primitive.name not in _BATCHABLE:
        return False
    if eqn.primitive.name != "jit":
        return True
    return jaxprs.is_plain_jit(eqn) and all(map(_is_batchable, jaxprs.open_jaxpr(eqn.params["jaxpr"]).eqns))
