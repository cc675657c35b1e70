"""`SmartCompilation` and `MemoryEfficientCompilation`."""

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
_LARGE = 2**20
_MAX_ENTRIES = 256


class SmartCompilation:
    """Ways to compile that donate nothing. They take modules, and keep their executables in perfkit's cache.

    Attributes:
        compilation_cache: The latest 256 things that this object compiled, by the function's name and signature.
        shape_signatures: Under the same keys, the shape of each array among the arguments.
    """

    def __init__(self) -> None:
        self.compilation_cache: dict[str, Callable[..., Any]] = {}
        self.shape_signatures: dict[str, tuple[tuple[int, ...], ...]] = {}

    def adaptive_jit(self, func: Callable[P, R], static_threshold: int = 1000) -> Callable[P, R]:
        """`func`, run eagerly while its arguments have at most `static_threshold` elements, and compiled beyond."""
        check_count("static_threshold", static_threshold, 0)
        function = for_any_signature(func)

        @functools.wraps(func, updated=())
        def adaptive(*args: P.args, **kwargs: P.kwargs) -> R:
            shapes = _shapes(args, kwargs)
            if sum(map(math.prod, shapes)) <= static_threshold:
                return func(*args, **kwargs)
            before = function.status()
            result = function(*args, **kwargs)
            if function.status() is not before:
                self._note(function, function, engine_of(function)[0].history.requests[0].signature, shapes)
            return result

        return adaptive

    def aot_compile(self, func: Callable[..., Any], /, *args: Any, **kwargs: Any) -> jax.stages.Compiled:
        """Compile `func` now for these real or abstract arguments. The result takes only arguments of their kind."""
        function = func if isinstance(func, CompiledFunction) else for_any_signature(func)
        compiled, signature = compile_ahead(*engine_of(function), args, kwargs)
        self._note(function, compiled, signature, _shapes(args, kwargs))
        return compiled

    def shard_map_jit(self, mesh: Mesh, in_specs: Any, out_specs: Any) -> Callable[[Callable[P, R]], Callable[P, R]]:
        """A decorator that applies `perfkit.shard_map` and compiles the result."""
        mapping = shard_map(mesh=mesh, in_specs=in_specs, out_specs=out_specs)
        return lambda func: for_any_signature(mapping(func))

    def _note(
        self,
        function: CompiledFunction[..., Any],
        compiled: Callable[..., Any],
        signature: Any,
        shapes: tuple[tuple[int, ...], ...],
    ) -> None:
        key = f"{name_of(function)} {_text.digest_of(signature, shapes)[:12]}"
        self.compilation_cache[key], self.shape_signatures[key] = compiled, shapes
        for old in list(self.compilation_cache)[:-_MAX_ENTRIES]:
            self.compilation_cache.pop(old, None)
            self.shape_signatures.pop(old, None)


def _shapes(*values: Any) -> tuple[tuple[int, ...], ...]:
    leaves = jax.tree.leaves(values)
    return tuple(np.shape(leaf) for leaf in leaves if KINDS[type(leaf)] in (Kind.ARRAY, Kind.NUMBER))


class _LargeArguments(Offer):
    """The arguments with over `_LARGE` elements in all."""

    def describe(self) -> str:
        return f"above {_LARGE} elements"

    def inputs(self, call: Call, specs: Sequence[Spec], bound: int) -> set[int]:
        by_argument = defaultdict(list)
        for path, slot in call.slots():
            by_argument[argument_of(path)].append(slot)
        found = set()
        for slots in by_argument.values():
            if sum(math.prod(specs[slot].shape) for slot in slots) > _LARGE:
                found.update(slots)
        return found


class MemoryEfficientCompilation:
    """Donation and rematerialization, one function at a time."""

    @staticmethod
    def donate_wrapper(func: Callable[P, R], donate_args: int | Iterable[int] | None = None) -> Callable[P, R]:
        """`func`, compiled so that it consumes some of its arguments.

        Args:
            func: What to compile.
            donate_args: Their positions. By default: of the arguments with over 2**20 elements in all, those arrays
                whose memory an output can take over.
        """
        if donate_args is None:
            return for_any_signature(func, offer=_LargeArguments())
        return for_any_signature(func, donate_argnums=donate_args)

    @staticmethod
    def parameter_update_pattern(learning_rate: float = 0.01) -> Callable[[Any, Any], Any]:
        """A compiled step of gradient descent from `(params, grads)` to new params, which consumes the old ones.

        Parameters keep their dtypes, and one whose gradient is None keeps its value.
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
        """`perfkit.remat`, which by default keeps nothing."""
        return remat(func, "full" if policy is None else policy)
