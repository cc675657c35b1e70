"""Reading, running and rebuilding the equations of jaxprs.

JAX does not promise the names of primitives or of their parameters, so code that depends on them is gathered here.
An argument named `closed` is a jaxpr with its constants: a `ClosedJaxpr` on JAX 0.10, and a `Jaxpr` since.
"""

import os
import sys
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax
from jax._src.core import InternalMutableArrayEffect, NamedAxisEffect
from jax.core import Tracer, eval_jaxpr
from jax.extend import core
from jax.extend.core import primitives
from jax.sharding import Sharding

from perfkit._compat.deferred import deferred_p
from perfkit._compat.locations import in_context_of

_MOVES = ("copy", "convert_element_type", "device_put", "reshard", "sharding_constraint")
_BODY_PARAMS = {
    "scan": "jaxpr",
    "while": "body_jaxpr",
    "cond": "branches",
    "jit": "jaxpr",
    "shard_map": "jaxpr",
    primitives.remat_p.name: "jaxpr",
}
RULE_PARAMS = {"custom_jvp_call": "jvp_jaxpr_fun", "custom_vjp_call": "bwd"}
_INTERNAL_EFFECTS = (NamedAxisEffect, InternalMutableArrayEffect)  # Nothing outside the program sees these.
_REPEATABLE_EFFECTS = (*_INTERNAL_EFFECTS, jax.debug.DebugEffect, jax.debug.OrderedDebugEffect)


def bodies(eqn: Any) -> Iterator[tuple[Any, list[Any]]]:
    """The jaxprs whose results become `eqn`'s results, each with the variables that it receives."""
    name = eqn.primitive.name
    params = eqn.params
    if name == "cond":
        for branch in params["branches"]:
            yield branch, eqn.invars[1:]
    elif name == "while":
        yield params["body_jaxpr"], eqn.invars[params["cond_nconsts"] :]
    else:
        body = params.get("jaxpr", params.get("call_jaxpr"))
        if body is None:
            return
        inner = open_jaxpr(body)
        if (len(inner.invars), len(inner.outvars)) == (len(eqn.invars), len(eqn.outvars)):
            yield body, eqn.invars


def open_jaxpr(jaxpr: Any) -> Any:
    """The jaxpr itself. Older JAX wraps it and its constants in a `ClosedJaxpr`."""
    return jaxpr if isinstance(jaxpr, core.Jaxpr) else jaxpr.jaxpr


def is_literal(variable: Any) -> bool:
    """Whether an operand is a constant written into the equation. Such an operand is not hashable."""
    return isinstance(variable, core.Literal)


def with_equations(closed: Any, eqns: list[Any]) -> Any:
    """A copy of the jaxpr with other equations."""
    jaxpr = open_jaxpr(closed).replace(eqns=eqns)
    if isinstance(closed, core.Jaxpr):
        return jaxpr
    return closed.replace(jaxpr=jaxpr)


def has_plain_bodies(eqn: Any) -> bool:
    """Whether `eqn` is a loop, branch or call whose derivative is that of its bodies, so that they may be replaced."""
    return eqn.primitive.name in _BODY_PARAMS


def with_bodies(eqn: Any, replace: Callable[[Any], Any]) -> Any:
    """A copy of `eqn` with `replace(body)` for each body. That must be closed, and have no constants."""
    name = _BODY_PARAMS[eqn.primitive.name]

    def replaced(body: Any) -> Any:
        closed = replace(body)
        if isinstance(body, core.Jaxpr):
            return open_jaxpr(closed)
        return closed

    if name == "branches":
        return eqn.replace(params={**eqn.params, name: tuple(map(replaced, eqn.params[name]))})
    return eqn.replace(params={**eqn.params, name: replaced(eqn.params[name])})


def inputs_read(closed: Any, count: int) -> set[int]:
    """Which of its last `count` inputs an equation takes, or the jaxpr returns."""
    jaxpr = open_jaxpr(closed)
    read = set(map(id, jaxpr.outvars))
    for eqn in jaxpr.eqns:
        read.update(map(id, eqn.invars))
    inputs = jaxpr.invars[len(jaxpr.invars) - count :]
    return {position for position, variable in enumerate(inputs) if id(variable) in read}


def sketch(closed: Any) -> list[Any]:
    """Each equation's primitive, types and scalar literals, and the same for the outputs."""

    def describe(variable: Any) -> Any:
        if is_literal(variable) and variable.aval.shape == ():
            return repr(variable.val)
        return variable.aval

    parts = [(eqn.primitive, *map(describe, (*eqn.invars, *eqn.outvars))) for eqn, _ in equations(closed)]
    return [*parts, *map(describe, open_jaxpr(closed).outvars)]


def calls_back(closed: Any) -> bool:
    """Whether the program runs Python code."""
    return any("callback" in eqn.params or eqn.primitive.name == "debug_print" for eqn, _ in equations(closed))


def inner_jaxprs(eqn: Any) -> list[Any]:
    """The jaxprs in the equation's parameters, such as a loop's body and condition."""
    return list(core.jaxprs_in_params(eqn.params))


def closed_inner_jaxprs(eqn: Any) -> list[Any]:
    """As `inner_jaxprs`, but each with its constants."""
    return [part for parameter in eqn.params.values() for part in _jaxprs_in(parameter)]


def _jaxprs_in(parameter: Any) -> list[Any]:
    parts = parameter if isinstance(parameter, tuple) else (parameter,)
    return [part for part in parts if isinstance(getattr(part, "jaxpr", part), core.Jaxpr)]


def plain_parameters(eqn: Any) -> dict[str, Any]:
    """The equation's parameters but for its jaxprs and derivative rules, which each trace makes anew."""
    if has_rule(eqn):
        return {}
    return {name: parameter for name, parameter in eqn.params.items() if not _jaxprs_in(parameter)}


def calls_code_of(eqn: Any, package: str, *folders: str) -> bool:
    """Whether `eqn` calls a function that is defined in an imported package, or in these folders within it."""
    folder = os.path.join(os.path.dirname(sys.modules[package].__file__ or ""), *folders, "")
    return any((body.debug_info.func_filename or "").startswith(folder) for body in inner_jaxprs(eqn))


def repeats(eqn: Any) -> int:
    """How often the equation runs its body: a scan's length, and otherwise 1."""
    if eqn.primitive.name == "scan":
        return eqn.params["length"]
    return 1


def equations(closed: Any, times: int = 1) -> Iterator[tuple[Any, int]]:
    """Every equation at any depth, and how often scans run it."""
    for eqn in open_jaxpr(closed).eqns:
        yield eqn, times
        for inner in inner_jaxprs(eqn):
            yield from equations(inner, times * repeats(eqn))


def is_backward_remat(eqn: Any) -> bool:
    """Whether `eqn` is the backward pass of a `jax.checkpoint`."""
    return eqn.primitive is primitives.remat_p and eqn.params["differentiated"]


def backward_remat_policy(eqn: Any) -> Any:
    """The policy of the `jax.checkpoint` whose backward pass `eqn` is, or None."""
    if is_backward_remat(eqn):
        return eqn.params["policy"]
    return None


def is_recomputation(eqn: Any) -> bool:
    """Within the backward pass of a `jax.checkpoint`, whether `eqn` repeats the forward pass."""
    return any(getattr(scope, "name", "") == "rematted_computation" for scope in eqn.source_info.name_stack.stack)


def checkpoint_names(closed: Any) -> set[str]:
    """The names that `checkpoint_name` gives to values, at any depth."""
    return {eqn.params["name"] for eqn, _ in equations(closed) if eqn.primitive is primitives.name_p}


def producers_of(jaxpr: Any) -> dict[Any, Any]:
    """The equation that computes each variable of an open jaxpr."""
    return {variable: eqn for eqn in jaxpr.eqns for variable in eqn.outvars}


def constant_outputs(closed: Any) -> list[Any]:
    """For each output, the captured or `Deferred` array that it merely moves or casts once, or None."""
    jaxpr = open_jaxpr(closed)
    producers = producers_of(jaxpr)
    constants = dict(zip(jaxpr.constvars, closed.consts, strict=True))

    def source(variable: Any) -> Any:
        dtypes = {variable.aval.dtype}
        while not is_literal(variable) and (eqn := producers.get(variable)) and eqn.primitive.name in _MOVES:
            variable = eqn.invars[eqn.outvars.index(variable)]
            dtypes.add(variable.aval.dtype)
        if len(dtypes) > 2:
            return None
        if is_literal(variable):
            return variable.val
        if variable in producers and producers[variable].primitive is deferred_p:
            return producers[variable].params["array"]
        return constants.get(variable)

    return [source(variable) for variable in jaxpr.outvars]


def output_shardings(closed: Any) -> list[Any]:
    """For each output, the sharding that the code itself gives it, or None."""
    jaxpr = open_jaxpr(closed)
    producers = producers_of(jaxpr)
    inner: dict[int, list[Any]] = {}  # The result for each inner jit, by the id of its equation.

    def imposed(variable: Any) -> Any:
        if is_literal(variable) or variable not in producers:
            return None
        eqn = producers[variable]
        params = eqn.params
        index = eqn.outvars.index(variable)
        match eqn.primitive.name:
            case "sharding_constraint":
                return params["sharding"]
            case "device_put":
                return params["devices"][index]
            case "shard_map":
                return variable.aval.sharding.update(spec=params["out_specs"][index])
            case "jit" if isinstance(params["out_shardings"][index], Sharding):
                return params["out_shardings"][index]
            case "jit":
                if id(eqn) not in inner:
                    inner[id(eqn)] = output_shardings(params["jaxpr"])
                return inner[id(eqn)][index]
        return None

    found = map(imposed, jaxpr.outvars)
    return [sharding if isinstance(sharding, Sharding) else None for sharding in found]


def outputs_in_host_memory(closed: Any) -> list[bool]:
    """For each output, whether its type puts it in host memory."""
    return [getattr(aval, "memory_space", None) is jax.memory.Space.Host for aval in closed.out_avals]


def bind(eqn: Any, inputs: Sequence[Any]) -> list[Any]:
    """The results of one equation, in the current trace, as `eval_jaxpr` computes them."""
    params = eqn.primitive.get_bind_params(eqn.params)
    with in_context_of(eqn), eqn.ctx.manager:
        results = eqn.primitive.bind(*inputs, **params)
    if eqn.primitive.multiple_results:
        return list(results)
    return [results]


def is_plain_jit(eqn: Any) -> bool:
    """Whether `eqn` is a call that means the same as its body."""
    if eqn.primitive.name != "jit":
        return False
    shardings = (*eqn.params["in_shardings"], *eqn.params["out_shardings"])
    return not any(isinstance(sharding, Sharding) for sharding in shardings)


def is_remat(eqn: Any) -> bool:
    """Whether `eqn` is a `jax.checkpoint`, in either pass."""
    return eqn.primitive is primitives.remat_p


def scan_counts(eqn: Any) -> tuple[int, int]:
    """How many of a scan's inputs are constants, and how many of the next are carried."""
    if "num_consts" in eqn.params:
        return eqn.params["num_consts"], eqn.params["num_carry"]
    constants, carried, _ = eqn.params["ft_in"].unpack()
    return len(constants), len(carried)


def carried_inputs(eqn: Any) -> range:
    """Which inputs of a loop's body come from its previous turn. It is empty for other equations."""
    if eqn.primitive.name == "scan":
        constants, carried = scan_counts(eqn)
        return range(constants, constants + carried)
    if eqn.primitive.name == "while":
        return range(eqn.params["body_nconsts"], eqn.params["body_nconsts"] + len(eqn.outvars))
    return range(0)


def has_effects(eqn: Any) -> bool:
    """Whether `eqn` must run even if nothing uses its results."""
    return any(not isinstance(effect, _INTERNAL_EFFECTS) for effect in eqn.effects)


def is_repeatable(eqn: Any) -> bool:
    """Whether running `eqn` once more changes nothing but what is printed."""
    return all(isinstance(effect, _REPEATABLE_EFFECTS) for effect in eqn.effects)


def trace_of(value: Any) -> Any:
    """The trace that a tracer belongs to, or None for any other value."""
    return value._trace if isinstance(value, Tracer) else None


def maker_of(tracer: Any) -> tuple[Any, list[Any]]:
    """The equation that made a tracer of a running trace, and its operands. None for any other value.

    The equation has only its primitive, parameters and effects.
    """
    eqn = getattr(tracer, "parent", None) if isinstance(tracer, Tracer) else None
    if eqn is None:
        return None, []
    return eqn, list(eqn.in_tracers)


def literal_of(tracer: Any) -> Any:
    """The number that an operand from `maker_of` stands for, or None."""
    return tracer.val.val if is_literal(tracer.val) else None


def has_rule(eqn: Any) -> bool:
    """Whether `eqn` calls a function with a `custom_jvp` or a `custom_vjp`."""
    return eqn.primitive.name in RULE_PARAMS


def evaluate(closed: Any, operands: Sequence[Any]) -> list[Any]:
    """Run a jaxpr on `operands`, which start with the values to use for its constants."""
    count = len(closed.consts)
    return eval_jaxpr(open_jaxpr(closed), operands[:count], *operands[count:])
