"""`perfkit.remat`: `jax.checkpoint` for calls that take modules, update them, or call back into Python.

`jax.checkpoint` takes a pure function of pytrees. `checkpointed` therefore runs the call on copies of its NNX objects
and applies their changes to the originals afterwards. A block that has callbacks or other effects is traced, and then
run with those outside the checkpoint.
"""

import dataclasses
import functools
import inspect
import sys
from collections.abc import Callable, Iterable, Iterator
from typing import Any, TypeVar, overload

import jax
import jax.extend

from perfkit._compat import jaxprs, nnx, tracing
from perfkit.fingerprint import original_of
from perfkit.memory import _operations, _policies
from perfkit.memory._containers import OrderedWalker
from perfkit.memory._effects import in_checkpoint, must_run_once
from perfkit.memory._policies import Policy, PolicyLike, parse_policy
from perfkit.state import (
    KINDS,
    LIVE,
    Changes,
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
_MARK = "_perfkit_remat"  # An attribute of the `__call__` methods that `remat` makes.
_MAX_DEPTH = 16  # How deep into containers changes are looked for.


class ContainerChangedError(ValueError):
    """A rematerialized call changed a container among its arguments, of which it only had a copy."""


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

    Returns:
        A function, class or module that computes what `target` does. Without a `target`, a decorator.

    Raises:
        TypeError: If `target` is not a function or a callable module or module class, or `policy` is no policy.
        ValueError: If `policy` is an unknown name. A call of the result raises it if it changes a list or dictionary
            that it is passed, or uses `"offload"` on the CPU.

    Example:
        >>> import jax, jax.numpy as jnp, perfkit
        >>> @perfkit.remat(policy="dots")
        ... def block(w, x):
        ...     return jnp.square(x @ w).sum()
        >>> jax.grad(block)(jnp.ones(2), jnp.array([[1.0, 2.0]])).tolist()
        [6.0, 12.0]
    """
    parsed = parse_policy(policy, "policy")
    if target is None:
        return functools.partial(remat, policy=policy)
    _check_target(target)
    if parsed == _policies.NONE:
        return target
    if isinstance(target, type):
        return _subclass(target, parsed)
    cls: type = type(target)
    if is_module_type(cls) and not hasattr(target, "__wrapped__"):
        return _recast(target, _subclass(cls, parsed))
    owner = getattr(target, "__self__", None)
    if is_module_type(type(owner)):  # A method's module must be an argument, so that its updates are carried over.
        return functools.partial(_wrap(target.__func__, parsed), owner)
    return _wrap(target, parsed)


def _check_target(target: Any) -> None:
    if isinstance(target, type):
        if is_module_type(target) and "__call__" in dir(target):
            return
    elif callable(target):
        return
    message = f"perfkit.remat takes a function, or a callable NNX or Equinox module or class, not {target!r}."
    if isinstance(target, str):
        message += " Pass the policy second, or as policy=."
    raise TypeError(message)


def _wrap(fn: Callable[..., Any], policy: Policy) -> Callable[..., Any]:
    @functools.wraps(fn, updated=())
    def rematerialized(*args: Any, **kwargs: Any) -> Any:
        return checkpointed(fn, policy.for_jax(tracing.platform()), args, kwargs)

    return rematerialized


@functools.cache  # Equal calls must give one class, or equal models would be different pytrees.
def _subclass(cls: type, policy: Policy) -> type:
    """A subclass with the same name, whose `__call__` is rematerialized. It replaces any earlier policy."""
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
    """A module of class `cls` that shares the attributes of `module`."""
    copy: Any = object.__new__(cls)
    if KINDS[cls] is Kind.MODULE:
        vars(copy).update(vars(module))
    else:
        for name, value, _ in nnx.attributes(module):
            nnx.set_attribute(copy, name, value)
    return copy


def checkpointed(fn: Callable[..., Any], policy: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """Call `fn` in a checkpoint, on copies of its NNX objects, and then update the originals.

    The copies belong to the inner trace, which NNX requires. The arrays are closed over, so whatever was concrete stays
    concrete and no argument needs marking as static.
    """
    walker = OrderedWalker()
    before = walker.graph((args, kwargs), Rule.ATTRIBUTE)
    arrays = walker.arrays
    changes: Changes
    concrete: list[Any]  # The outputs, with None for each tracer.

    def block() -> list[Any]:
        nonlocal changes, concrete
        copies, objects = unflatten(before, arrays)
        copied_args, copied_kwargs = copies
        held = list(_contents(copies, _MAX_DEPTH))
        originals = {**walker.static_values, **_originals(copies, (args, kwargs))}
        result = fn(*copied_args, **copied_kwargs)
        if list(map(id, held)) != list(map(id, _contents(copies, _MAX_DEPTH))):
            raise ContainerChangedError(
                f"{getattr(fn, '__qualname__', 'The function')} changes a container that it is passed, which "
                "cannot be rematerialized. Return the new value, or keep it in an NNX variable."
            )
        inner = OrderedWalker(objects, arrays, opens=_is_tracer, originals=originals)
        changes, positions = find_changes(before, inner.graph(result, Rule.ATTRIBUTE), len(arrays))
        # Numbers and NumPy arrays go around the checkpoint, which would make tracers of them.
        outputs = [inner.arrays[position] for position in positions]
        concrete = [None if _is_tracer(output) else output for output in outputs]
        return [output for output in outputs if _is_tracer(output)]

    computed = iter(_checkpoint_without_effects(block, policy))
    outputs = [next(computed) if output is None else output for output in concrete]
    outputs += [arrays[n] for n in reversed(changes.forwarded)]
    check_mutable(changes, walker.objects)
    return apply_changes(changes, outputs, walker.objects)


def _originals(copy: Any, original: Any) -> dict[int, Any]:
    """The caller's own lists and dictionaries, by the ids of their copies, for a block that returns one."""
    found = {}
    if isinstance(copy, list | dict):
        found[id(copy)] = original
    if copy is original:
        return found
    if isinstance(copy, dict):
        for key in copy:
            found |= _originals(copy[key], original[key])
    elif isinstance(copy, tuple | list):
        for copied_item, item in zip(copy, original, strict=True):
            found |= _originals(copied_item, item)
    return found


def _is_tracer(value: Any) -> bool:
    return isinstance(value, jax.core.Tracer)


def _contents(value: Any, depth: int) -> Iterator[Any]:
    """Everything that a container holds, down to `depth`, to notice whether a call changes it."""
    if depth == 0:
        return
    for part in _direct_contents(value):
        yield part
        yield from _contents(part, depth - 1)


def _direct_contents(value: Any) -> Iterable[Any]:
    if isinstance(value, dict):
        return [*value, *value.values()]
    if isinstance(value, tuple | list):
        return value
    # Changes to NNX objects are carried over, and an Equinox state is meant to be consumed.
    if not is_traceable(value) or KINDS[type(value)] in LIVE or type(value) is equinox_state_type():
        return ()
    if dataclasses.is_dataclass(value) and dataclasses.fields(value):
        return [getattr(value, field.name, None) for field in dataclasses.fields(value)]
    return getattr(value, "__dict__", {}).values()


def equinox_state_type() -> type | None:
    """`eqx.nn.State`, or None if Equinox has not been imported."""
    return getattr(sys.modules.get("equinox.nn"), "State", None)


def is_explicit(cls: type) -> bool:
    """Whether `perfkit.remat` made this class's `__call__`."""
    method: Any = inspect.getattr_static(cls, "__call__", None)
    if original_of(method) is not method:  # A `RematSession` has replaced it for this trace.
        method = method.__wrapped__
    return getattr(method, _MARK, False)


def _checkpoint_without_effects(block: Callable[[], list[Any]], policy: Any) -> list[Any]:
    """Call `block` so that all but its effects is recomputed in the backward pass."""
    traced = jax.make_jaxpr(jax.checkpoint(block, policy=policy))()
    if not any(must_run_once(eqn) for eqn in traced.jaxpr.eqns):
        return jax.extend.core.jaxpr_as_fun(traced)()

    outer = _operations.listing_of(traced, opens_remat=False)
    (call,) = [operation for operation in outer.operations if jaxprs.is_remat(operation.eqn)]
    body = _operations.listing_of(call.eqn.params["jaxpr"], opens_remat=False)
    operands = _operations.run(_operations.needed_for(outer.operations, call.inputs), {}, call.inputs)
    operations = in_checkpoint(body.operations, policy)
    results = _operations.run(operations, dict(zip(body.inputs, operands, strict=True)), body.outputs)
    return _operations.run([], dict(zip(call.outputs, results, strict=True)), outer.outputs)
