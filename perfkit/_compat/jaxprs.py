"""The insides of jaxprs."""

from collections.abc import Iterator
from types import CodeType
from typing import Any

from jax._src import ad_checkpoint, core
from jax.sharding import Sharding

_MOVES = ("copy", "convert_element_type", "device_put", "reshard", "sharding_constraint")


def bodies(eqn: Any) -> Iterator[tuple[Any, list[Any]]]:
    """The jaxprs whose results become `eqn`'s results, each with the variables that it receives."""
    name, params = eqn.primitive.name, eqn.params
    if name == "cond":
        for branch in params["branches"]:
            yield branch, eqn.invars[1:]
    elif name == "while":
        yield params["body_jaxpr"], eqn.invars[params["cond_nconsts"] :]
    elif (body := params.get("jaxpr", params.get("call_jaxpr"))) is not None:
        inner = open_jaxpr(body)
        if (len(inner.invars), len(inner.outvars)) == (len(eqn.invars), len(eqn.outvars)):
            yield body, eqn.invars


def open_jaxpr(jaxpr: Any) -> Any:
    """Older JAX wraps a jaxpr and its constants in a `ClosedJaxpr`."""
    return jaxpr if isinstance(jaxpr, core.Jaxpr) else jaxpr.jaxpr


def is_literal(variable: Any) -> bool:
    return isinstance(variable, core.Literal)


def with_equations(closed: Any, eqns: list[Any]) -> Any:
    jaxpr = open_jaxpr(closed).replace(eqns=eqns)
    return jaxpr if isinstance(closed, core.Jaxpr) else closed.replace(jaxpr=jaxpr)


def inputs_read(closed: Any, count: int) -> set[int]:
    """Which of its last `count` inputs an equation takes, or the jaxpr returns."""
    jaxpr = open_jaxpr(closed)
    read = {*map(id, jaxpr.outvars), *(id(variable) for eqn in jaxpr.eqns for variable in eqn.invars)}
    inputs = jaxpr.invars[len(jaxpr.invars) - count :]
    return {position for position, variable in enumerate(inputs) if id(variable) in read}


def sketch(closed: Any) -> list[Any]:
    """Each equation's primitive, types and scalar literals, and the same for the outputs."""

    def describe(variable: Any) -> Any:
        is_scalar = is_literal(variable) and variable.aval.shape == ()
        return repr(variable.val) if is_scalar else variable.aval

    parts = [(eqn.primitive, *map(describe, (*eqn.invars, *eqn.outvars))) for eqn, _ in equations(closed)]
    return [*parts, *map(describe, open_jaxpr(closed).outvars)]


def calls_back(closed: Any) -> bool:
    """Whether the program runs Python code."""
    return any("callback" in eqn.params or eqn.primitive.name == "debug_print" for eqn, _ in equations(closed))


def call_stack(eqn: Any) -> list[CodeType]:
    """The code that was running when `eqn` was staged, innermost first."""
    traceback = eqn.source_info.traceback
    return [] if traceback is None else traceback.raw_frames()[0]


def inner_jaxprs(eqn: Any) -> list[Any]:
    return list(core.jaxprs_in_params(eqn.params))


def repeats(eqn: Any) -> int:
    return eqn.params["length"] if eqn.primitive.name == "scan" else 1


def equations(closed: Any, times: int = 1) -> Iterator[tuple[Any, int]]:
    """Every equation at any depth, and how often scans run it."""
    for eqn in open_jaxpr(closed).eqns:
        yield eqn, times
        for inner in inner_jaxprs(eqn):
            yield from equations(inner, times * repeats(eqn))


def is_backward_remat(eqn: Any) -> bool:
    """Whether `eqn` is the backward pass of a `jax.checkpoint`."""
    return eqn.primitive is ad_checkpoint.remat_p and eqn.params["differentiated"]


def backward_remat_policy(eqn: Any) -> Any:
    return eqn.params["policy"] if is_backward_remat(eqn) else None


def is_recomputation(eqn: Any) -> bool:
    """Within such a backward pass, whether `eqn` repeats the forward pass."""
    return any(getattr(scope, "name", "") == "rematted_computation" for scope in eqn.source_info.name_stack.stack)


def checkpoint_names(closed: Any) -> set[str]:
    return {eqn.params["name"] for eqn, _ in equations(closed) if eqn.primitive is ad_checkpoint.name_p}


def _producers(jaxpr: Any) -> dict[Any, Any]:
    return {variable: eqn for eqn in jaxpr.eqns for variable in eqn.outvars}


def constant_outputs(closed: Any) -> list[Any]:
    """For each output, the captured array that it merely moves or casts once, or None."""
    jaxpr = open_jaxpr(closed)
    producers, constants = _producers(jaxpr), dict(zip(jaxpr.constvars, closed.consts, strict=True))

    def source(variable: Any) -> Any:
        dtypes = {variable.aval.dtype}
        while not is_literal(variable) and (eqn := producers.get(variable)) and eqn.primitive.name in _MOVES:
            variable = eqn.invars[eqn.outvars.index(variable)]
            dtypes.add(variable.aval.dtype)
        found = variable.val if is_literal(variable) else constants.get(variable)
        return found if len(dtypes) <= 2 else None

    return [source(variable) for variable in jaxpr.outvars]


def output_shardings(closed: Any) -> list[Any]:
    """For each output, the sharding that the code itself gives it, or None."""
    jaxpr = open_jaxpr(closed)
    producers = _producers(jaxpr)
    inner: dict[int, list[Any]] = {}

    def imposed(variable: Any) -> Any:
        if is_literal(variable) or (eqn := producers.get(variable)) is None:
            return None
        name, params, index = eqn.primitive.name, eqn.params, eqn.outvars.index(variable)
        if name == "sharding_constraint":
            return params["sharding"]
        if name == "device_put":
            return params["devices"][index]
        if name == "shard_map":
            return variable.aval.sharding.update(spec=params["out_specs"][index])
        if name == "jit" and not isinstance(params["out_shardings"][index], Sharding):
            if id(eqn) not in inner:
                inner[id(eqn)] = output_shardings(params["jaxpr"])
            return inner[id(eqn)][index]
        return params["out_shardings"][index] if name == "jit" else None

    return [found if isinstance(found := imposed(variable), Sharding) else None for variable in jaxpr.outvars]
