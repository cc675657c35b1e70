"""`jax.checkpoint` for calls that take modules and update them, and `perfkit.remat`."""

import dataclasses
import functools
import inspect
import sys
from collections.abc import Callable, Iterator
from typing import Any, TypeVar, overload

import jax

from perfkit._compat import nnx, tracing
from perfkit.fingerprint import original_of
from perfkit.memory import _callbacks, _policies
from perfkit.memory._containers import OrderedWalker
from perfkit.memory._policies import Policy, PolicyLike, parse_policy
from perfkit.state import (
    KINDS,
    LIVE,
    Kind,
    Rule,
    apply_changes,
    check_mutable,
    find_changes,
    is_module_type,
    is_traceable,
    unflatten,
)

T = TypeVar("T", bound=Callable[..., Any])
_MARK = "_perfkit_remat"
_MAX_DEPTH = 16


class ContainerChangedError(ValueError):
    pass


def checkpointed(fn: Callable[..., Any], policy: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """Call `fn` on copies of its NNX objects, which belong to the inner trace, and then update the originals.

    The arrays are closed over, so whatever was concrete stays concrete and no argument needs marking as static.
    """
    walker = OrderedWalker()
    before = walker.graph((args, kwargs), Rule.ATTRIBUTE)
    arrays = walker.arrays
    seen = []

    def block() -> list[Any]:
        copies, objects = unflatten(before, arrays)
        held = list(_contents(copies, _MAX_DEPTH))
        originals = {**walker.static_values, **_originals(copies, (args, kwargs))}
        result = fn(*copies[0], **copies[1])
        if list(map(id, held)) != list(map(id, _contents(copies, _MAX_DEPTH))):
            raise ContainerChangedError(
                f"{getattr(fn, '__qualname__', 'The function')} changes a container that it is passed, which "
                "cannot be rematerialized. Return the new value, or keep it in an NNX variable."
            )
        inner = OrderedWalker(objects, arrays, opens=_is_computed, originals=originals)
        changes, positions = find_changes(before, inner.graph(result, Rule.ATTRIBUTE), len(arrays))
        # Numbers and NumPy arrays go around the checkpoint, which would make tracers of them.
        outputs = [inner.arrays[position] for position in positions]
        seen.append((changes, [None if _is_computed(output) else output for output in outputs]))
        return [output for output in outputs if _is_computed(output)]

    computed = iter(_callbacks.checkpoint(block, policy))
    changes, concrete = seen[0]
    outputs = [next(computed) if output is None else output for output in concrete]
    check_mutable(changes, walker.objects)
    return apply_changes(changes, [*outputs, *(arrays[n] for n in reversed(changes.forwarded))], walker.objects)


def _originals(copy: Any, original: Any) -> dict[int, Any]:
    """The caller's own lists and dictionaries, by the ids of their copies, for a block that returns one."""
    found = {id(copy): original} if isinstance(copy, list | dict) else {}
    if isinstance(copy, dict) and copy is not original:
        pairs: Any = [(copy[key], original[key]) for key in copy]
    elif isinstance(copy, tuple | list) and copy is not original:
        pairs = zip(copy, original, strict=True)
    else:
        pairs = ()
    for pair in pairs:
        found |= _originals(*pair)
    return found


def _is_computed(value: Any) -> bool:
    return isinstance(value, jax.core.Tracer)


def _contents(value: Any, depth: int) -> Iterator[Any]:
    """What the copied containers hold. Changes to NNX objects are carried over, and an Equinox state is consumed."""
    parts: Any = ()
    if isinstance(value, tuple | list | dict):
        parts = [*value, *value.values()] if isinstance(value, dict) else value
    elif is_traceable(value) and KINDS[type(value)] not in LIVE and type(value) is not equinox_state_type():
        fields = dataclasses.fields(value) if dataclasses.is_dataclass(value) else ()
        parts = [getattr(value, field.name, None) for field in fields] or getattr(value, "__dict__", {}).values()
    for part in parts if depth else ():
        yield part
        yield from _contents(part, depth - 1)


def equinox_state_type() -> type | None:
    return getattr(sys.modules.get("equinox.nn"), "State", None)


def is_explicit(cls: type) -> bool:
    method: Any = inspect.getattr_static(cls, "__call__", None)
    return getattr(method if original_of(method) is method else method.__wrapped__, _MARK, False)


@overload
def remat(target: T, policy: PolicyLike = "full") -> T: ...
@overload
def remat(target: None = None, policy: PolicyLike = "full") -> Callable[[T], T]: ...
def remat(target: Any = None, policy: PolicyLike = "full") -> Any:
    """Recompute `target`'s activations in the backward pass instead of keeping them. It works as a decorator too.

    Arguments that are not arrays stay static, and NNX objects are updated once, in place.

    Args:
        target: A function; a module class, which gives a subclass; or a module, which gives one of that subclass
            that shares its variables. Paths in the state and in checkpoints stay the same.
        policy: What to keep all the same. `"full"` keeps nothing, `"dots"` the results of matmuls and convolutions,
            `"dots_no_batch"` those of matmuls with weights, `"offload"` the latter in host memory, and `"none"`
            everything. A list keeps the values with those `checkpoint_name`s. Any JAX policy works too.
    """
    parsed = parse_policy(policy, "policy")
    if target is None:
        return functools.partial(remat, policy=policy)
    cls = target if isinstance(target, type) else type(target)
    if not callable(target) or (target is cls and not (is_module_type(cls) and "__call__" in dir(cls))):
        hint = " Pass the policy second, or as policy=." if isinstance(target, str) else ""
        raise TypeError(
            f"perfkit.remat takes a function, or a callable NNX or Equinox module or class, not {target!r}.{hint}"
        )
    if parsed == _policies.NONE:
        return target
    if target is cls:
        return _subclass(cls, parsed)
    if is_module_type(cls) and not hasattr(target, "__wrapped__"):
        return _recast(target, _subclass(cls, parsed))
    if is_module_type(type(owner := getattr(target, "__self__", None))):
        return functools.partial(_wrap(target.__func__, parsed), owner)
    return _wrap(target, parsed)


def _wrap(fn: Callable[..., Any], policy: Policy) -> Callable[..., Any]:
    @functools.wraps(fn, updated=())
    def rematerialized(*args: Any, **kwargs: Any) -> Any:
        return checkpointed(fn, policy.for_jax(tracing.platform()), args, kwargs)

    return rematerialized


@functools.cache  # Equal calls must give one class, or equal models would be different pytrees.
def _subclass(cls: type, policy: Policy) -> type:
    if is_explicit(cls) and "__call__" in vars(cls):
        return _subclass(cls.__bases__[0], policy)

    def call(self: Any, /, *args: Any, **kwargs: Any) -> Any:
        return super(subclass, self).__call__(*args, **kwargs)  # type: ignore[arg-type,misc,unused-ignore]

    method = _wrap(functools.update_wrapper(call, cls.__call__, updated=()), policy)
    setattr(method, _MARK, True)
    names = {"__module__": cls.__module__, "__qualname__": cls.__qualname__, "__doc__": cls.__doc__}
    subclass: type = type(cls)(cls.__name__, (cls,), {**names, "__call__": method}, **nnx.class_options(cls))
    return subclass


def _recast(module: Any, cls: type) -> Any:
    copy: Any = object.__new__(cls)
    if KINDS[cls] is Kind.MODULE:
        vars(copy).update(vars(module))
    else:
        for name, value, _ in nnx.attributes(module):
            nnx.set_attribute(copy, name, value)
    return copy
