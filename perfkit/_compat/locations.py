"""Where in the code an equation was staged, and under which named scopes."""

import os
from collections.abc import Hashable, Iterator
from types import CodeType
from typing import Any

import jax
from jax.extend import source_info_util

JAX_FOLDER = os.path.dirname(jax.__file__) + os.sep


def call_stack(eqn: Any) -> list[CodeType]:
    """The code that was running when `eqn` was staged, innermost first."""
    traceback = eqn.source_info.traceback
    if traceback is None:
        return []
    codes, _ = traceback.raw_frames()
    return codes


def source_lines(eqn: Any) -> Iterator[tuple[str, int]]:
    """The file and line of each call that was running when `eqn` was staged, innermost first."""
    traceback = eqn.source_info.traceback
    if traceback is None:
        return
    for code, instruction in zip(*traceback.raw_frames(), strict=True):
        yield code.co_filename, traceback.code_addr2line(code, instruction)


def call_site(eqn: Any) -> Hashable:
    """The calls outside JAX that staged `eqn`, within the function that was being traced."""
    traceback = eqn.source_info.traceback
    if not traceback:
        return ()
    site = []
    for code, instruction in zip(*traceback.raw_frames(), strict=True):
        if not code.co_filename.startswith(JAX_FOLDER):
            site.append((id(code), instruction))
        elif code.co_name.startswith("trace_to_jaxpr"):
            break
    return tuple(site)


def location(eqn: Any) -> str:
    """The file and line of the code that staged `eqn`."""
    return source_info_util.summarize(eqn.source_info)


def scopes(eqn: Any) -> tuple[str, ...]:
    """The named scopes and transformations, such as "jvp" and "transpose", that `eqn` was staged in."""
    names = []
    for entry in eqn.source_info.name_stack.stack:
        is_lookalike = entry.name in ("jvp", "transpose") and type(entry).__name__ == "Scope"  # A module's name.
        names.append(f"{entry.name}/" if is_lookalike else entry.name)
    return tuple(names)


def in_one_more_scope(eqn: Any, name: str) -> Any:
    """`eqn` within a further named scope."""
    return eqn.replace(source_info=eqn.source_info.replace(name_stack=eqn.source_info.name_stack.extend(name)))


def in_only_scope(eqn: Any, name: str) -> Any:
    """`eqn` with one named scope in the place of its own."""
    return eqn.replace(source_info=eqn.source_info.replace(name_stack=source_info_util.new_name_stack(name)))


def within(eqn: Any, caller: Any) -> Any:
    """`eqn` with the named scopes of the equation whose body it is taken out of."""
    if not caller.source_info.name_stack.stack:
        return eqn
    names = caller.source_info.name_stack + eqn.source_info.name_stack
    return eqn.replace(source_info=eqn.source_info.replace(name_stack=names))


def placed_like(eqn: Any, other: Any) -> Any:
    """`eqn` with the place in the code that `other` has."""
    return eqn.replace(source_info=eqn.source_info.replace(traceback=other.source_info.traceback))


def in_context_of(eqn: Any) -> Any:
    """A context in which new equations get the place in the code and the named scopes of `eqn`."""
    names = source_info_util.current_name_stack() + eqn.source_info.name_stack
    return source_info_util.user_context(eqn.source_info.traceback, name_stack=names)
