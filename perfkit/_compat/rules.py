"""The derivative rules of `custom_jvp` and `custom_vjp` equations: whose they are, and whether they call Python."""

from typing import Any

import jax

from perfkit._compat.jaxprs import RULE_PARAMS, equations, has_rule, inner_jaxprs, open_jaxpr
from perfkit._compat.locations import JAX_FOLDER

_CALLBACKS = ("debug_callback", "debug_print", "io_callback", "pure_callback")


def rule_source(eqn: Any) -> str:
    """The name, file and line of the derivative rule of such an equation."""
    return eqn.params[RULE_PARAMS[eqn.primitive.name]].debug_info.func_src_info


def is_jax_rule(eqn: Any) -> bool:
    """Whether `eqn` calls one of JAX's own functions with its own `custom_jvp`, whose body has the same derivative.

    A user can give one of JAX's functions another rule, as for a straight-through estimator.
    """
    if eqn.primitive.name != "custom_jvp_call":
        return False
    body = open_jaxpr(eqn.params["call_jaxpr"])
    rule_file = eqn.params["jvp_jaxpr_fun"].debug_info.func_filename or ""
    if not (body.debug_info.func_filename or "").startswith(JAX_FOLDER) or not rule_file.startswith(JAX_FOLDER):
        return False
    if rule_file != jax.custom_jvp.defjvps.__code__.co_filename:
        return True
    # `defjvps` hides whose rules it was given. A user's own on top of `relu` has JAX's inside it.
    return body.debug_info.func_name in ("relu", "relu6") and not any(has_rule(inner) for inner, _ in equations(body))


def is_logsumexp(eqn: Any) -> bool:
    """Whether `eqn` calls JAX's own `logsumexp`, in a version where that has a `custom_jvp`."""
    return is_jax_rule(eqn) and open_jaxpr(eqn.params["call_jaxpr"]).debug_info.func_name == "_logsumexp_impl"


def has_callback(eqn: Any, *, in_rules: bool = False) -> bool:
    """Whether `eqn` calls Python on the host, at any depth. `in_rules` also looks into `custom_vjp`'s forward rules."""
    if eqn.primitive.name in _CALLBACKS:
        return True
    if in_rules and any(map(has_callback, _forward_rule(eqn))):
        return True
    for body in inner_jaxprs(eqn):
        if any(has_callback(inner, in_rules=in_rules) for inner in open_jaxpr(body).eqns):
            return True
    return False


def _forward_rule(eqn: Any) -> list[Any]:
    # With symbolic zeros a rule depends on what is differentiated, which is not known yet.
    if eqn.primitive.name != "custom_vjp_call" or eqn.params["symbolic_zeros"]:
        return []
    operands = eqn.invars[eqn.params["num_consts"] :]
    has_tangents = [jax.dtypes.issubdtype(operand.aval.dtype, jax.numpy.inexact) for operand in operands]
    try:
        return eqn.params["fwd_jaxpr_thunk"].call_wrapped(*has_tangents)[0].eqns
    except Exception:  # noqa: BLE001  The user's rule raises this again if it is ever needed.
        return []
