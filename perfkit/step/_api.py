"""`perfkit.compile`."""

import dataclasses
import functools
from collections.abc import Callable, Iterable, Mapping
from typing import Any, Literal, ParamSpec, TypedDict, TypeVar, Unpack, get_args, overload

from jax.sharding import Mesh

from perfkit._checks import check_choice
from perfkit._compat import tracing
from perfkit.distributed import check_mesh
from perfkit.memory import PolicyLike, Selector
from perfkit.planning import MemoryOptions, RewriteOptions, TuningOptions
from perfkit.state import is_traceable, positional_names
from perfkit.step import _step
from perfkit.step._function import CompiledFunction, engine_of
from perfkit.step._shardings import Placement
from perfkit.step._step import Offer, Options
from perfkit.step._tracing import ModuleStep
from perfkit.tuning import field_of, grid_defaults, parse_grid

P = ParamSpec("P")
R = TypeVar("R")
Donate = Literal["auto", "none", "all", "all-except-first"]
Precision = Literal["bfloat16"]
Verify = Literal["audit", "guards", "lowering"]


class _Keywords(TypedDict, total=False):
    donate: Donate
    donate_argnums: int | Iterable[int] | None
    donate_argnames: str | Iterable[str] | None
    static_argnums: int | Iterable[int] | None
    static_argnames: str | Iterable[str] | None
    in_shardings: Any
    out_shardings: Any
    mesh: Mesh | None
    fuse: bool | None
    precision: Precision | None
    roll: bool | None
    remat: PolicyLike | None
    remat_on: Selector
    memory_budget: float | str | None
    tune: bool | float
    hyperparams: Mapping[str, Any] | None
    check: bool
    compiler_options: Mapping[str, Any] | None
    verify: Verify
    cache: bool
    strict: bool


@overload
def compile(fn: Callable[P, R], /, **options: Unpack[_Keywords]) -> CompiledFunction[P, R]: ...
@overload
def compile(fn: None = None, /, **options: Unpack[_Keywords]) -> Callable[[Callable[P, R]], CompiledFunction[P, R]]: ...
def compile(
    fn: Any = None,
    /,
    *,
    donate: Donate = "auto",
    donate_argnums: int | Iterable[int] | None = None,
    donate_argnames: str | Iterable[str] | None = None,
    static_argnums: int | Iterable[int] | None = None,
    static_argnames: str | Iterable[str] | None = None,
    in_shardings: Any = None,
    out_shardings: Any = None,
    mesh: Mesh | None = None,
    fuse: bool | None = None,
    precision: Precision | None = None,
    roll: bool | None = None,
    remat: PolicyLike | None = None,
    remat_on: Selector = None,
    memory_budget: float | str | None = None,
    tune: bool | float = False,
    hyperparams: Mapping[str, Any] | None = None,
    check: bool = True,
    compiler_options: Mapping[str, Any] | None = None,
    verify: Verify = "audit",
    cache: bool = True,
    strict: bool = False,
) -> Any:
    """Compile a training step, or any other function of NNX objects, Equinox modules and pytrees.

    NNX objects are updated in place. Arrays are traced, and so are Python numbers unless the trace
    needs their values. Strings, functions and an Equinox module's other leaves are static. The executable is
    kept on disk and in checkpoints, and a later process runs it without tracing if nothing that the trace
    depends on has changed.

    Args:
        fn: A function, a module, or a module's method. A module becomes argument 0, so its weights stay live.
        donate: `"auto"` reuses the memory of the NNX variables that the step writes, and of the parameters
            and Optax state that a functional training step returns updated, unless you hold them under another
            name too. `"none"` donates nothing. `"all"` and `"all-except-first"` are as in `eqx.filter_jit`.
        donate_argnums: Positions of the arguments to donate, in place of `donate`.
        donate_argnames: Names of the arguments to donate, in place of `donate`.
        static_argnums: Positions of arguments that are compiled in, so that a new value compiles again.
        static_argnames: Names of such arguments.
        in_shardings: As in `jax.jit`, one entry for all arguments or one for each. An entry is a sharding, a
            `PartitionSpec`, a pytree prefix of them, an `nnx.StateSharding`, or None for no demand.
        out_shardings: The same for the result.
        mesh: Trace under this mesh, and give updated state the shardings that it came with, so that the step
            compiles once. Arrays that are not placed yet are replicated, or split by rows if they are a batch.
        fuse: True computes attention scores, logits and the like in parts, so that they never exist whole. None leaves
            that to `memory_budget` and `tune`, and False forbids it.
        precision: `"bfloat16"` gives the model's matmuls and convolutions operands of that type, forward and backward.
            Weights, the optimizer, norms, softmax and losses stay as wide as they are.
        roll: True makes one loop of repeated layers, so that a deep model compiles and loads far sooner. The state
            and the optimizer still have each layer by itself. False also turns off the advice to set it.
        remat: A policy, as in `perfkit.remat`, for each of the model's blocks, which are its repeated layers.
        remat_on: Module classes, or a predicate on modules, that say what the blocks are. Alone it means `"full"`.
        memory_budget: Bytes for each device, or text such as `"12GiB"`. A step that is too large is fused. Then each
            block gets the policy by which it fits and recomputes least, or with `remat` that policy or none. Raises
            `MemoryBudgetError` if nothing fits.
        tune: True, or the seconds to spend. The first call searches the step's tunable calls, its `hyperparams`,
            `fuse`, the unrolling of `roll` and, under a budget, its remat plan, by the time of the whole step. Trials
            run on copies of the state.
        hyperparams: Candidates for static keyword arguments of the step, by name. Without `tune` it gets its defaults.
        check: Whether a setting must give the results of the defaults.
        compiler_options: XLA options for this function, as in `jax.jit`.
        verify: `"audit"` skips the trace when the fingerprint matches, and checks that by a trace later, before
            the first save. `"guards"` never checks. `"lowering"` always traces, and skips only the compile.
        cache: False keeps executables off the disk and out of checkpoints.
        strict: Raise `CacheError` where perfkit would fall back with a `CacheWarning`.

    Returns:
        A `CompiledFunction`. Without `fn`, a decorator that makes one.

    Raises:
        ValueError: An option is not valid, or names an argument that `fn` lacks.
        TypeError: `fn` is not callable, or an option has the wrong type.

    Example:
        >>> import jax.numpy as jnp, optax, perfkit
        >>> from flax import nnx
        >>> model = nnx.Linear(2, 1, rngs=nnx.Rngs(0))
        >>> optimizer = nnx.Optimizer(model, optax.sgd(0.1), wrt=nnx.Param)
        >>> @perfkit.compile
        ... def train_step(model, optimizer, x):
        ...     loss, grads = nnx.value_and_grad(lambda model: jnp.square(model(x)).mean())(model)
        ...     optimizer.update(model, grads)
        ...     return loss
        >>> losses = [float(train_step(model, optimizer, jnp.ones((4, 2)))) for _ in range(2)]
        >>> losses[1] < losses[0], train_step.status().source
        (True, 'compiled')
    """
    check_choice("donate", donate, get_args(Donate))
    check_choice("verify", verify, get_args(Verify))
    check_choice("cache", cache, (True, False))
    check_choice("strict", strict, (True, False))
    check_choice("check", check, (True, False))
    seconds = TuningOptions.seconds_of(tune)
    grid = parse_grid(hyperparams)
    xla_options = _step.check_compiler_options(compiler_options)
    memory = MemoryOptions.parse(remat, remat_on, memory_budget)
    rewrites = RewriteOptions(fuse=fuse, precision=precision, roll=roll)
    placement = Placement(None if mesh is None else check_mesh(mesh), in_shardings, out_shardings)

    def wrap(wrapped: Callable[P, R]) -> CompiledFunction[P, R]:
        function, leading = _unbind(wrapped)
        static = _step.select(function, "static", static_argnums, static_argnames)
        tuning = TuningOptions(
            seconds=seconds, grid=grid, field=field_of(grid, grid_defaults(function, grid)), check=check
        )
        if grid:  # A hyperparameter that the caller passes is static too.
            static = _step.select(function, "static", static.positions, [*static.names, *grid])
        donated = _step.DONATE_MODES[donate]
        if donate_argnums is not None or donate_argnames is not None:
            donated = _step.select(function, "donate", donate_argnums, donate_argnames)
            _step.check_disjoint(static, donated)
        if leading and static.includes(0, 0):
            raise ValueError("Argument 0 is the module itself, which cannot be static. Its own arguments start at 1.")
        options = Options(
            static=static,
            donate=donated,
            compiler_options=xla_options,
            verify=verify,
            cache=cache,
            strict=strict,
            memory=memory,
            rewrites=rewrites,
            tuning=tuning,
        )
        step = ModuleStep(function, name_of(wrapped), positional_names(function), options, len(leading), placement)
        return CompiledFunction(step, wrapped, leading)

    return wrap if fn is None else wrap(fn)


def for_any_signature(fn: Callable[P, R], *, offer: Offer | None = None, **options: Any) -> CompiledFunction[P, R]:
    """`compile` in the place of `jax.jit`: it donates nothing unasked, and recompiles without a warning."""
    engine, leading = engine_of(compile(fn, donate="none", **with_own_options(fn, options)))
    step = engine.step
    if offer is not None:
        step = dataclasses.replace(step, options=dataclasses.replace(step.options, donate=offer))
    function: CompiledFunction[P, R] = CompiledFunction(step, fn, leading)
    engine, _ = engine_of(function)
    engine.history.may_warn = False
    return function


def with_own_options(fn: Any, options: Mapping[str, Any]) -> dict[str, Any]:
    """`options`, with the static and donated arguments of `fn` if that is jitted. An outer jit would lose those."""
    merged = dict(options)
    jitted = fn if tracing.is_jitted(fn) else tracing.jit_inside(fn)
    if jitted is None:
        return merged
    for kind, (positions, names) in zip(("static", "donate"), tracing.selected_arguments(jitted), strict=True):
        given = _step.select(fn, kind, options.get(f"{kind}_argnums"), options.get(f"{kind}_argnames"))
        if positions or names:
            merged[f"{kind}_argnums"] = tuple(sorted({*positions, *given.positions}))
            merged[f"{kind}_argnames"] = tuple(sorted({*names, *given.names}))
    return merged


def _unbind(fn: Any) -> tuple[Callable[..., Any], tuple[Any, ...]]:
    """The function to trace, and the module to pass it as argument 0 if there is one."""
    if not callable(fn):
        raise TypeError(f"perfkit.compile takes a function or a callable module, not a {type(fn).__name__}.")
    owner = getattr(fn, "__self__", None)
    if hasattr(fn, "__func__") and is_traceable(owner):
        return fn.__func__, (owner,)
    if is_traceable(fn) and not hasattr(fn, "__wrapped__"):  # Equinox's transformations are modules too.
        return type(fn).__call__, (fn,)
    return fn, ()


def name_of(fn: Any) -> str:
    """The name under which a function's executables are stored. Several functions can share one."""
    while isinstance(fn, functools.partial):
        fn = fn.func
    named = fn if isinstance(getattr(fn, "__qualname__", None), str) else type(fn)
    return f"{getattr(named, '__module__', None)}.{named.__qualname__}".removeprefix("__main__.")
