"""`perfkit.ejit`: `jax.jit` itself does the tracing and lowering, and perfkit finds the executable."""

import contextlib
import functools
import types
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, ParamSpec, TypeVar, overload

import jax

from perfkit._compat import executables, safe_compile, tracing
from perfkit._compat.pytrees import Registry
from perfkit.compiler import BadArrayError, Donation, NeedsJit, Program, Spec, SpecsOf, Trace, exact_specs
from perfkit.fingerprint import Fingerprint, watching
from perfkit.planning import Plan
from perfkit.state import Call, Changes, Rule, Slot, Tree, build_tree, positional_names
from perfkit.step import _shardings, _step
from perfkit.step._api import name_of
from perfkit.step._function import CompiledFunction
from perfkit.step._step import ArgumentSelection, Fallback, Options, Step, unmarked
from perfkit.tuning import Scope, in_scope

P = ParamSpec("P")
R = TypeVar("R")


class _Unspecified:
    """The default of the shardings, since None means something to `jax.jit`."""

    def __repr__(self) -> str:
        return "<unspecified>"


_UNSPECIFIED: Any = _Unspecified()


def _specs_of(arrays: Sequence[Any]) -> tuple[Spec, ...]:
    try:
        return exact_specs(arrays)
    except BadArrayError as error:  # JAX has its own words for it.
        raise NeedsJit from error


@dataclass(frozen=True, kw_only=True, eq=False)
class _JitTrace(Trace):
    traced: jax.stages.Traced  # It knows all the options, so that lowering it gives just what `jax.jit` would.


@dataclass(frozen=True)
class JitStep(Step):
    """`jax.jit`'s rules: arguments are pytrees of arrays, and nothing is updated in place."""

    jitted: Any
    jit_options: Mapping[str, Any]

    registry = Registry()
    warns_of_recompiles = False
    compares_local_arrays = False

    def flatten(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Call:
        return Call(args, kwargs, self.parameters, Rule.JIT)

    def specs_for(self, call: Call, known: Collection[tuple[Spec, ...]] = ()) -> SpecsOf:
        return _specs_of

    def trace(self, call: Call, specs: Sequence[Spec], plan: Plan, fingerprint: Fingerprint | None = None) -> Trace:
        args, kwargs = build_tree(call.graph.root, [spec.abstract() for spec in specs], ())
        scope = Scope(tunes_on_first_use=True, pins=plan.pins, script=plan.script)
        watch = contextlib.nullcontext() if fingerprint is None else watching(fingerprint)
        context = functools.partial(in_scope, scope)
        with tracing.fresh_trace_caches(), context(), watch:
            traced = self.jitted.trace(*args, **kwargs)
        outputs = tuple(Slot(position) for position in range(traced.out_tree.num_leaves))
        changes = Changes(written=(), patches=(), created=(), result=Tree(traced.out_tree, outputs), forwarded=())
        return _JitTrace(
            traced=traced,
            jaxpr=traced.jaxpr,
            changes=changes,
            decisions=scope.decisions,
            script=scope.labels,
            context=context,
        )

    def analyse(self, call: Call, specs: Sequence[Spec], trace: Trace) -> Program:
        assert isinstance(trace, _JitTrace)
        donated = [n for n, info in enumerate(jax.tree.leaves(trace.traced.args_info)) if info.donated]
        return Program(
            name=self.short_name,
            trace=trace,
            jaxpr=trace.jaxpr,
            inputs=tuple(specs),
            paths={position: call.label(path) for path, position in call.slots()},
            donation=Donation(plain=tuple(donated)),
        )

    def lower(self, program: Program) -> jax.stages.Lowered:
        assert isinstance(program.trace, _JitTrace)
        with tracing.fresh_trace_caches(), program.trace.context():
            lowered = program.trace.traced.lower()
        if executables.has_high_level_types(lowered):
            raise NeedsJit
        return executables.flattened(lowered)

    def through_jit(self) -> Fallback:
        def call(args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
            jitted = safe_compile.with_safe_options(self.jitted)
            return jitted(*map(unmarked, args), **{name: unmarked(value) for name, value in kwargs.items()})

        return call

    def devices(self, specs: Sequence[Spec]) -> set[Any]:
        declared = [self.jit_options.get(name) for name in ("in_shardings", "out_shardings")]
        return super().devices(specs) | _shardings.devices_in(declared)

    def platforms(self, specs: Sequence[Spec]) -> set[str]:
        backend = self.jit_options.get("backend")
        platforms = super().platforms(specs)
        if backend:
            platforms.add(jax.devices(backend)[0].platform)
        return platforms

    def roots(self) -> dict[str, Any]:
        return {**super().roots(), **{f"the option {name}": value for name, value in self.jit_options.items()}}

    def describe_options(self) -> dict[str, str]:
        return {**super().describe_options(), "rules": "ejit"}


class JittedFunction(CompiledFunction[P, R]):
    """What `perfkit.ejit` returns."""

    @property
    def _jitted(self) -> Any:
        return self._engine.step.jitted  # type: ignore[attr-defined]

    def lower(self, /, *args: Any, **kwargs: Any) -> jax.stages.Lowered:
        """As in `jax.jit`."""
        return safe_compile.with_safe_options(self._jitted).lower(*args, **kwargs)

    def trace(self, /, *args: Any, **kwargs: Any) -> jax.stages.Traced:
        """As in `jax.jit`."""
        return safe_compile.with_safe_options(self._jitted).trace(*args, **kwargs)

    def eval_shape(self, /, *args: Any, **kwargs: Any) -> Any:
        """As in `jax.jit`."""
        return self._jitted.eval_shape(*args, **kwargs)

    def clear_cache(self) -> None:
        """Make the next call check its captured values again. What is stored stays."""
        self._jitted.clear_cache()
        self._engine.forget()

    def __get__(self, instance: object, owner: type | None = None) -> Any:
        return self if instance is None else types.MethodType(self, instance)


@overload
def ejit(func: Callable[P, R], **options: Any) -> JittedFunction[P, R]: ...
@overload
def ejit(func: None = None, **options: Any) -> Callable[[Callable[P, R]], JittedFunction[P, R]]: ...
def ejit(  # type: ignore[misc]
    func: Any = None,
    *,
    static_argnums: int | Sequence[int] | None = None,
    static_argnames: str | Iterable[str] | None = None,
    donate_argnums: int | Sequence[int] | None = None,
    donate_argnames: str | Iterable[str] | None = None,
    in_shardings: Any = _UNSPECIFIED,
    out_shardings: Any = _UNSPECIFIED,
    keep_unused: bool = False,
    backend: str | None = None,
    inline: bool = False,
    compiler_options: Mapping[str, Any] | None = None,
) -> Any:
    """`jax.jit`, with executables that are kept on disk and in checkpoints, and reused without tracing.

    Every option means what it does in `jax.jit`. If the cache fails, the function is compiled as usual
    and a `CacheWarning` says why.

    Args:
        func: The function. Without it, the result is a decorator.
        static_argnums: Positions of the arguments that are compiled in.
        static_argnames: Names of such arguments.
        donate_argnums: Positions of the arguments whose memory the function may reuse.
        donate_argnames: Names of such arguments.
        in_shardings: The shardings of the arguments.
        out_shardings: The shardings of the result.
        keep_unused: Pass the executable even the arguments that it does not read.
        backend: The platform to run on.
        inline: Inline the function into an enclosing trace.
        compiler_options: XLA options for this function.

    Returns:
        A `CompiledFunction` that also has the `trace`, `eval_shape` and `clear_cache` of a jitted function.

    Example:
        >>> import jax.numpy as jnp, perfkit
        >>> @perfkit.ejit(static_argnames="power")
        ... def raised(x, power):
        ...     return x**power
        >>> raised(jnp.arange(3), power=2)
        Array([0, 1, 4], dtype=int32)
    """
    xla_options = _step.check_compiler_options(compiler_options)
    shardings = {"in_shardings": in_shardings, "out_shardings": out_shardings}
    jit_options = {name: value for name, value in shardings.items() if value is not _UNSPECIFIED}
    jit_options.update(keep_unused=keep_unused, backend=backend, inline=inline)

    def wrap(fn: Callable[P, R]) -> JittedFunction[P, R]:
        jitted = jax.jit(
            fn,
            static_argnums=static_argnums,
            static_argnames=static_argnames,
            donate_argnums=donate_argnums,
            donate_argnames=donate_argnames,
            compiler_options=xla_options or None,
            **jit_options,
        )
        return ejit_around(jitted, fn, jit_options, xla_options)

    return wrap if func is None else wrap(func)


def ejit_around(
    jitted: Any, fn: Callable[P, R], jit_options: Mapping[str, Any], xla_options: Mapping[str, Any]
) -> JittedFunction[P, R]:
    """`jitted` is `jax.jit` of `fn`. The options that it was made with are needed only to store its executables."""
    static, donate = (ArgumentSelection(*selected) for selected in tracing.selected_arguments(jitted))
    options = Options(
        static=static, donate=donate, compiler_options=xla_options, verify="audit", cache=True, strict=False
    )
    return JittedFunction(JitStep(fn, name_of(fn), positional_names(fn), options, jitted, jit_options), fn)
