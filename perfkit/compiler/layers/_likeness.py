"""Keys for equations, which are equal only if the equations compute the same function with the same derivatives.

Each trace makes new objects for an equation's bodies and derivative rules. So bodies are compared equation by
equation, and a rule by the jaxpr that it traces to.
"""

import hashlib
import types
from collections.abc import Hashable
from typing import Any

import numpy as np

from perfkit._compat import jaxprs, rules
from perfkit.memory import Tagged, differentiable_operands, is_on_host, traced_derivative

DERIVATIVE_ORDERS = 2  # Rules call their own functions again, so they are followed only this far.


class Likeness:
    """Gives equations numbers, for as long as they are alive."""

    def __init__(self, orders: int = DERIVATIVE_ORDERS) -> None:
        """Beyond `orders` derivatives, rules are compared by their place in the code."""
        self._orders = orders
        self._numbers: dict[Hashable, int] = {}
        self._known: dict[tuple[int, int], tuple[Any, int]] = {}  # By id and order. Each entry keeps its id taken.

    def _number(self, key: Hashable) -> int:
        return self._numbers.setdefault(key, len(self._numbers))

    def of_equation(self, eqn: Any, order: int = 0) -> int:
        """Its operands count only by their types. `order` is the number of rules that it lies within."""
        return self._number((types_of(eqn), eqn.ctx, self._of_parameters(eqn, order)))

    def _of_parameters(self, eqn: Any, order: int) -> int:
        # The calls of a jitted function share its equations, and so their rules.
        if (id(eqn.params), order) not in self._known:
            bodies = [self._of_jaxpr(body, order) for body in jaxprs.closed_inner_jaxprs(eqn)]
            plain = {name: _of_parameter(name, value) for name, value in jaxprs.plain_parameters(eqn).items()}
            key = (*bodies, frozenset(plain.items()), self._of_rule(eqn, order))
            self._known[id(eqn.params), order] = eqn.params, self._number(key)
        return self._known[id(eqn.params), order][1]

    def _of_rule(self, eqn: Any, order: int) -> Hashable:
        if not jaxprs.has_rule(eqn):
            return None
        if order == self._orders:
            return rules.rule_source(eqn)
        positions = differentiable_operands(eqn)
        choices = [positions]
        if eqn.params["symbolic_zeros"] and len(positions) > 1:  # Such a rule sees which operands have a tangent.
            choices += [[position] for position in positions]
        derivatives = [traced_derivative(eqn, chosen) for chosen in choices]
        if not any(derivatives):
            return _Identity(eqn)
        return tuple(derivative and self._of_jaxpr(derivative, order + 1) for derivative in derivatives)

    def _of_jaxpr(self, closed: Any, order: int) -> int:
        if (id(closed), order) in self._known:
            return self._known[id(closed), order][1]
        jaxpr = jaxprs.open_jaxpr(closed)
        inputs = (*jaxpr.constvars, *jaxpr.invars)
        places = {variable: n for n, variable in enumerate(inputs)}

        def of_operand(atom: Any) -> Hashable:
            if jaxprs.is_literal(atom):
                return atom.aval, of_constant(atom.val)
            return places[atom]

        parts: list[Hashable] = [variable.aval for variable in inputs]
        parts += map(of_constant, getattr(closed, "consts", ()))
        for eqn in jaxpr.eqns:
            parts.append((self.of_equation(eqn, order), *map(of_operand, eqn.invars)))
            for variable in eqn.outvars:
                places[variable] = len(places)
        parts.append(tuple(map(of_operand, jaxpr.outvars)))
        self._known[id(closed), order] = closed, self._number(tuple(parts))
        return self._known[id(closed), order][1]


def types_of(eqn: Any) -> Hashable:
    """The primitive, with the types of its operands and results."""
    return eqn.primitive, tuple(atom.aval for atom in eqn.invars), tuple(variable.aval for variable in eqn.outvars)


def of_constant(constant: Any) -> Hashable:
    """A number or a NumPy array counts by its bits, and an array on a device by its identity."""
    if not is_on_host(constant):
        return _Identity(constant)
    array = np.asarray(constant)
    return array.dtype, array.shape, hashlib.sha256(array.tobytes()).digest()


def of_policy(policy: Any) -> Hashable:
    """JAX makes a new closure for each `save_only_these_names`, so those count by their code and contents."""
    if isinstance(policy, Tagged):
        policy = policy.policy
    if isinstance(policy, types.FunctionType) and policy.__module__.startswith("jax."):
        return policy.__code__, _of_value([cell.cell_contents for cell in policy.__closure__ or ()])
    return _of_value(policy)


def _of_parameter(name: str, value: Any) -> Hashable:
    if name == "policy":
        return of_policy(value)
    return _of_value(value)


def _of_value(value: Any) -> Hashable:
    if isinstance(value, tuple | list):
        return type(value), tuple(map(_of_value, value))
    if isinstance(value, set):
        return frozenset(value)
    if isinstance(value, float | np.ndarray | np.generic):  # Zero equals minus zero, and NaN equals nothing.
        return of_constant(value)
    try:
        hash(value)
    except TypeError:
        return _Identity(value)
    return id(type(value)), value  # True equals 1.


class _Identity:
    """A key for one object, which it keeps alive."""

    def __init__(self, value: Any) -> None:
        self.value = value

    def __hash__(self) -> int:
        return id(self.value)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _Identity) and other.value is self.value
