"""`SmartCompilation` and `MemoryEfficientCompilation`: thin layers over `perfkit.compile`.

They use its cache and its rules for arguments, but donate nothing unasked, and recompile without a warning.
"""

import functools
import math
import numbers
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from typing import Any, ParamSpec, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh

from perfkit import _text
from perfkit._checks import check_count
from perfkit.compiler import Spec
from perfkit.distributed import shard_map
from perfkit.memory import PolicyLike, remat
from perfkit.state import KINDS, Call, Kind, argument_of
from perfkit.step import CompiledFunction, Offer, compile_ahead, engine_of, for_any_signature, name_of

P = ParamSpec("P")
R = TypeVar("R")
Shapes = tuple[tuple[int, ...], ...]

_LARGE_ELEMENTS = 2**20
_MAX_ENTRIES = 256


class SmartCompilation:
    """Ways to compile that donate nothing. They take modules, and keep their executables in perfkit's cache.

    Attributes:
        compilation_cache: The latest 256 things that this object compiled, by the function's name and signature.
        shape_signatures: Under the same keys, the shape of each array among the arguments.

    Example:
        >>> import jax.numpy as jnp
        >>> from perfkit.xla import SmartCompilation
        >>> smart = SmartCompilation()
        >>> total = smart.adaptive_jit(lambda x: x.sum(), static_threshold=4)
        >>> float(total(jnp.ones(3)))  # Runs eagerly.
        3.0
        >>> float(total(jnp.ones(8)))  # Is compiled.
        8.0
        >>> list(smart.shape_signatures.values())
        [((8,),)]
    """

    def __init__(self) -> None:
        self.compilation_cache: dict[str, Callable[..., Any]] = {}
        self.shape_signatures: dict[str, Shapes] = {}

    def adaptive_jit(self, func: Callable[P, R], static_threshold: int = 1000) -> Callable[P, R]:
        """Wrap a function so that it runs eagerly on small arguments, and is compiled for large ones.

        Args:
            func: What to wrap.
            static_threshold: The most elements, in all the arguments together, for which it runs eagerly.

        Returns:
            A function that is called like `func`.

        Raises:
            ValueError: `static_threshold` is negative.
        """
        check_count("static_threshold", static_threshold, 0)
        function = for_any_signature(func)

        @functools.wraps(func, updated=())
        def adaptive(*args: P.args, **kwargs: P.kwargs) -> R:
            shapes = _shapes_in(args, kwargs)
            if sum(map(math.prod, shapes)) <= static_threshold:
                return func(*args, **kwargs)
            status_before = function.status()
            result = function(*args, **kwargs)
            if function.status() is not status_before:  # The call needed a new executable.
                engine, _ = engine_of(function)
                self._remember(function, function, engine.history.requests[0].signature, shapes)
            return result

        return adaptive

    def aot_compile(self, func: Callable[..., Any], /, *args: Any, **kwargs: Any) -> jax.stages.Compiled:
        """Compile a function now, without running it.

        Args:
            func: What to compile.
            *args: Its arguments, as arrays or as `jax.ShapeDtypeStruct`s.
            **kwargs: Its keyword arguments, likewise.

        Returns:
            An executable that takes only arguments with this signature.
        """
        function = func if isinstance(func, CompiledFunction) else for_any_signature(func)
        engine, bound_arguments = engine_of(function)
        compiled, signature = compile_ahead(engine, bound_arguments, args, kwargs)
        self._remember(function, compiled, signature, _shapes_in(args, kwargs))
        return compiled

    def shard_map_jit(self, mesh: Mesh, in_specs: Any, out_specs: Any) -> Callable[[Callable[P, R]], Callable[P, R]]:
        """A decorator that applies `perfkit.shard_map` and compiles the result.

        Args:
            mesh: The devices to map over.
            in_specs: How the arguments are split, as in `perfkit.shard_map`.
            out_specs: How the results are put together, likewise.

        Returns:
            The decorator.
        """
        map_over_shards = shard_map(mesh=mesh, in_specs=in_specs, out_specs=out_specs)

        def decorate(func: Callable[P, R]) -> Callable[P, R]:
            return for_any_signature(map_over_shards(func))

        return decorate

    def _remember(
        self, function: CompiledFunction[..., Any], compiled: Callable[..., Any], signature: Any, shapes: Shapes
    ) -> None:
        key = f"{name_of(function)} {_text.digest_of(signature, shapes)[:12]}"
        self.compilation_cache[key] = compiled
        self.shape_signatures[key] = shapes
        for old in list(self.compilation_cache)[:-_MAX_ENTRIES]:
            self.compilation_cache.pop(old, None)
            self.shape_signatures.pop(old, None)


class MemoryEfficientCompilation:
    """Donation and rematerialization, one function at a time.

    Example:
        >>> import jax.numpy as jnp
        >>> from perfkit.xla import MemoryEfficientCompilation
        >>> update = MemoryEfficientCompilation.parameter_update_pattern(learning_rate=0.5)
        >>> params = {"w": jnp.ones(3)}
        >>> update(params, {"w": jnp.ones(3)})["w"].tolist()
        [0.5, 0.5, 0.5]
        >>> params["w"].is_deleted()
        True
    """

    @staticmethod
    def donate_wrapper(func: Callable[P, R], donate_args: int | Iterable[int] | None = None) -> Callable[P, R]:
        """Compile a function so that it consumes some of its arguments.

        Args:
            func: What to compile.
            donate_args: Their positions. By default: of the arguments with over 2**20 elements in all, those arrays
                whose memory an output can take over.

        Returns:
            A function that is called like `func`.
        """
        if donate_args is None:
            return for_any_signature(func, offer=_LargeArguments())
        return for_any_signature(func, donate_argnums=donate_args)

    @staticmethod
    def parameter_update_pattern(learning_rate: float = 0.01) -> Callable[[Any, Any], Any]:
        """A compiled step of gradient descent, which consumes the old parameters.

        Parameters keep their dtypes, and one whose gradient is None keeps its value.

        Args:
            learning_rate: What the gradients are multiplied by.

        Returns:
            A function from `(params, grads)` to the new params.

        Raises:
            TypeError: `learning_rate` is not a number.
        """
        if isinstance(learning_rate, bool) or not isinstance(learning_rate, numbers.Real | jax.Array):
            raise TypeError(f"learning_rate must be a number, not {learning_rate!r}.")

        def descend(gradient: Any, parameter: Any) -> Any:
            if gradient is None:
                return parameter
            return jnp.asarray(parameter - learning_rate * gradient).astype(jnp.result_type(parameter))

        def update_parameters(params: Any, grads: Any) -> Any:
            return jax.tree.map(descend, grads, params, is_leaf=lambda gradient: gradient is None)

        return for_any_signature(update_parameters, donate_argnums=0)

    @staticmethod
    def with_rematerialization(func: Callable[P, R], policy: PolicyLike | None = None) -> Callable[P, R]:
        """Apply `perfkit.remat`, so that the backward pass recomputes a function's activations.

        Args:
            func: What to wrap.
            policy: Which activations to keep, as in `perfkit.remat`. By default none are.

        Returns:
            A function that is called like `func`.
        """
        if policy is None:
            policy = "full"
        return remat(func, policy)


class _LargeArguments(Offer):
    """Offers for donation the arguments that have over `_LARGE_ELEMENTS` elements in all."""

    def describe(self) -> str:
        return f"above {_LARGE_ELEMENTS} elements"

    def inputs(self, call: Call, specs: Sequence[Spec], bound: int) -> set[int]:
        slots_by_argument = defaultdict(list)
        for path, slot in call.slots():
            slots_by_argument[argument_of(path)].append(slot)
        offered = set()
        for slots in slots_by_argument.values():
            if sum(math.prod(specs[slot].shape) for slot in slots) > _LARGE_ELEMENTS:
                offered.update(slots)
        return offered


def _shapes_in(*values: Any) -> Shapes:
    """The shape of each array and number."""
    leaves = jax.tree.leaves(values)
    return tuple(np.shape(leaf) for leaf in leaves if KINDS[type(leaf)] in (Kind.ARRAY, Kind.NUMBER))
