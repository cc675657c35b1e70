"""Checking that equations give the same dtypes when they are bound again."""

from collections.abc import Hashable, Sequence
from typing import Any

from perfkit._compat.jaxprs import equations, inner_jaxprs
from perfkit._compat.locations import location


def check_same_types(original: Any, rebound: Any) -> None:
    """Raise a TypeError if binding the equations of `original` again gave one of them other dtypes in `rebound`.

    An equation does not remember all the settings that it was traced under, and `jax_enable_x64` is among those that
    it forgets. `rebound` may have more or fewer equations, so they are matched by the traceback, which binding keeps.
    """
    after = _result_dtypes(rebound)
    for key, before in _result_dtypes(original).items():
        lost = [dtypes for dtypes in before if dtypes not in after.get(key, ())]
        gained = [dtypes for dtypes in after.get(key, ()) if dtypes not in before]
        if lost and gained:
            raise changed_type_error(before[lost[0]], lost[0], gained[0])


def changed_type_error(eqn: Any, traced: Sequence[Any], found: Sequence[Any]) -> TypeError:
    """For an equation whose results had the dtypes `traced`, and have `found` when it is bound again."""
    return TypeError(
        f"{eqn.primitive.name} at {location(eqn)} was traced with a result of {', '.join(map(str, traced))}, "
        f"but gives {', '.join(map(str, found))} outside the JAX settings that surrounded it, such as "
        "`with jax.enable_x64(...)`. Make that setting around the call of the function, not within it."
    )


def _result_dtypes(closed: Any) -> dict[Hashable, dict[tuple[Any, ...], Any]]:
    """The equations at any depth: by their primitive, traceback and operands' dtypes, and then by their results'."""

    def dtypes(variables: Sequence[Any]) -> tuple[Any, ...]:
        return tuple(getattr(variable.aval, "dtype", None) for variable in variables)

    found: dict[Hashable, dict[tuple[Any, ...], Any]] = {}
    for eqn, _ in equations(closed):
        if not inner_jaxprs(eqn):  # A call's types follow from its body's, and a derivative adds to its results.
            key = eqn.primitive, id(eqn.source_info.traceback), dtypes(eqn.invars)
            found.setdefault(key, {})[dtypes(eqn.outvars)] = eqn
    return found
