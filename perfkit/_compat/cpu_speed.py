"""What XLA's CPU compiler needs in order to run a rewritten step at full speed."""

import os
from collections.abc import Collection, Mapping
from typing import Any

import jax
import jax.numpy as jnp
from jax.extend import core
from jax.extend.core import primitives

from perfkit._compat import jaxprs

_VECTOR_WIDTH = "xla_cpu_prefer_vector_width"
# For a matmul whose result is bfloat16, JAX 0.10 multiplies in float32, and 0.11 takes a far slower way still.
_NEEDS_WIDE_RESULTS = jax.__version_info__ < (0, 12, 1)


def with_widest_vectors(options: Mapping[str, Any], features: Collection[str]) -> dict[str, Any]:
    """Compiler options that let elementwise loops use AVX-512, as XLA's matmuls do, unless the user has set a width."""
    if "avx512f" not in features or _VECTOR_WIDTH in os.environ.get("XLA_FLAGS", ""):
        return dict(options)
    return {_VECTOR_WIDTH: 512, **options}


def with_fast_narrow_matmuls(closed: Any) -> Any:
    """The jaxpr, in which each bfloat16 matmul gives float32 and is then rounded, where only that form is fast."""
    if not _NEEDS_WIDE_RESULTS:
        return closed
    eqns = []
    for eqn in jaxprs.open_jaxpr(closed).eqns:
        if jaxprs.has_plain_bodies(eqn):
            eqns.append(jaxprs.with_bodies(eqn, with_fast_narrow_matmuls))
        elif _is_narrow_matmul(eqn):
            eqns += _rounded_afterwards(eqn)
        else:
            eqns.append(eqn)
    return jaxprs.with_equations(closed, eqns)


def _is_narrow_matmul(eqn: Any) -> bool:
    if eqn.primitive is not primitives.dot_general_p or eqn.params["precision"] is not None:
        return False
    return all(variable.aval.dtype == jnp.bfloat16 for variable in (*eqn.invars, *eqn.outvars))


def _rounded_afterwards(eqn: Any) -> list[Any]:
    (narrow,) = eqn.outvars
    dtype = jnp.dtype(jnp.float32)
    wide = core.Var(narrow.aval.update(dtype=dtype))
    matmul = eqn.replace(outvars=[wide], params={**eqn.params, "preferred_element_type": dtype})
    rounding = {"new_dtype": narrow.aval.dtype, "weak_type": False, "sharding": None}
    return [matmul, eqn.replace(primitive=primitives.convert_element_type_p, invars=[wide], params=rounding)]
