"""Tuners with the interfaces of `ejkernel.ops`: `FNAutotuner`, `Autotuner` and `benchmark`.

They are thin layers over the search that `perfkit.autotune` uses, and no other file depends on them.
"""

import functools
import math
import statistics
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import jax

from perfkit import timing
from perfkit._checks import check_count
from perfkit._compat import safe_compile
from perfkit.tuning import _candidates, _selection, _sites, _trials
from perfkit.tuning._autotune import (
    P,
    R,
    TimingResult,
    Tunable,
    timing_results_of,
)
from perfkit.tuning._candidates import Candidate, Config, Field, bounded_tuple, candidate_of, stable_text
from perfkit.tuning._options import CALL_OPTIONS, ENGINE_OPTIONS, CallOptions, EngineOptions, check_option_names
from perfkit.tuning._programs import jit_call, make_runner
from perfkit.tuning._sites import Operation, Site, abstract_array
from perfkit.tuning._timing import RaceRules


class FNAutotuner:
    """Tunes several functions with one set of options for compiling and timing.

    Args:
        **engine_options: Those options of `perfkit.autotune` that concern no single function:
            `max_compilation_time_seconds`, `find_optimal_layouts_automatically`, `cache_size_limit`,
            `timing_warmup_iterations`, `timing_rounds`, `calls_per_round`, `enable_detailed_logging`,
            `profiling_samples`, `allow_fallback_timing`, `must_find_profiler_fraction`, `profiler_prefix_filter`,
            `profiler_event_regex`, `profiler_min_duration_ns`, `profiler_max_events` and `profiler_verbose`.

    Raises:
        TypeError: An option is unknown.
        ValueError: An option has an invalid value.

    Example:
        >>> import jax.numpy as jnp
        >>> from perfkit.tuning import FNAutotuner
        >>> def double(x, by_sum=False):
        ...     return x + x if by_sum else 2 * x
        >>> x = jnp.arange(4.0)
        >>> tuner = FNAutotuner(timing_rounds=2)
        >>> fastest, config, timings = tuner.tune(double, args=(x,), hyperparams={"by_sum": [False, True]})
        >>> fastest(x).tolist(), list(config), len(timings)
        ([0.0, 2.0, 4.0, 6.0], ['by_sum'], 2)
    """

    def __init__(self, **engine_options: Any) -> None:
        check_option_names(engine_options, ENGINE_OPTIONS, "FNAutotuner")
        self._engine = EngineOptions(**engine_options)

    def decorate(
        self,
        fn: Callable[P, R],
        *,
        hyperparams: Mapping[str, Any] | None = None,
        cache_key: str | None = None,
        check: bool = True,
        **call_options: Any,
    ) -> Tunable[P, R]:
        """Wrap a function as `perfkit.autotune` does, with this tuner's options.

        Args:
            fn: The function. Arguments that are not arrays are static.
            hyperparams: Candidates by keyword.
            cache_key: Keeps this function's records apart from those of an equal one.
            check: Whether a candidate must match the results of the function's defaults.
            **call_options: `example_args`, `example_kws`, `in_shardings`, `out_shardings`, `device`, `sample_num`,
                `timeout`, `max_workers` and `event_filter_regex`, as in `perfkit.autotune`.

        Returns:
            A function that tunes on first use.

        Raises:
            TypeError: `fn` is not callable, or an option is unknown.
            ValueError: An option has an invalid value, or `hyperparams` has a name that `fn` does not take.
        """
        check_option_names(call_options, CALL_OPTIONS, "FNAutotuner")
        options = CallOptions(**call_options)
        return Tunable(fn, hyperparams, self._engine, options, cache_key, check)

    def tune(
        self, fn: Callable[..., R], *, args: Sequence[Any] = (), kwargs: Mapping[str, Any] | None = None, **options: Any
    ) -> tuple[Callable[..., R], dict[str, Any], list[tuple[int, TimingResult]]]:
        """Tune a function now.

        Args:
            fn: The function.
            args: Its positional arguments. Arrays may be abstract.
            kwargs: Its keyword arguments.
            **options: Those of `decorate`.

        Returns:
            `fn` jitted with the winner bound, the winner, and `(grid index, TimingResult)` pairs, fastest first.

        Raises:
            TuningError: The default and every candidate fail.
        """
        args = tuple(args)
        kwargs = dict(kwargs or {})
        site = self.decorate(fn, **options)._perfkit_site(args, kwargs)
        winner = _selection.tune(site, _sites.arrays_in(args, kwargs)).config
        return _bind(site, winner), dict(winner), timing_results_of(site)


@dataclass(frozen=True)
class Measurement:
    """One config's time, as `Autotuner.autotune` measured it.

    Args:
        cfg: The config.
        seconds: The time of one call, which is infinite if it failed.

    Example:
        >>> from perfkit.tuning import Measurement
        >>> Measurement({"rows": 8}, float("inf"))
        Measurement(cfg={'rows': 8}, seconds=inf)
    """

    cfg: Any
    seconds: float


@dataclass(frozen=True)
class AutotuneData:
    """What `Autotuner.autotune` returns.

    Args:
        measurements: One for each candidate, in their order.

    Example:
        >>> from perfkit.tuning import AutotuneData, Measurement
        >>> AutotuneData([Measurement("small", 0.002), Measurement("large", 0.001)]).fastest_config
        'large'
    """

    measurements: Sequence[Measurement]

    @property
    def fastest_config(self) -> Any:
        """The config with the shortest time.

        Raises:
            ValueError: No config succeeded.
        """
        finite = [measurement for measurement in self.measurements if math.isfinite(measurement.seconds)]
        if not finite:
            raise ValueError(f"None of the {len(self.measurements)} configs succeeded.")
        return min(finite, key=lambda measurement: measurement.seconds).cfg


class Autotuner:
    """Times the functions that a factory makes. It checks no result and stores nothing.

    Args:
        warmup: Runs of each function before it is timed.
        iters: Timed runs of each.

    Raises:
        ValueError: `warmup` is negative, or `iters` is not positive.

    Example:
        >>> import jax.numpy as jnp
        >>> from perfkit.tuning import Autotuner
        >>> def make_fn(power):
        ...     return lambda x: x**power
        >>> data = Autotuner(iters=1).autotune(make_fn, (jnp.ones(4),), {}, [2, 3])
        >>> [measurement.cfg for measurement in data.measurements]
        [2, 3]
    """

    def __init__(self, warmup: int = 1, iters: int = 3) -> None:
        check_count("warmup", warmup, 0)
        check_count("iters", iters, 1)
        self.warmup = warmup
        self.iters = iters

    def autotune(
        self,
        make_fn: Callable[[Any], Callable[..., Any]],
        args: Sequence[Any],
        kwargs: Mapping[str, Any],
        candidates: Iterable[Any],
    ) -> AutotuneData:
        """Jit and time `make_fn(cfg)` for each candidate.

        Args:
            make_fn: Takes a config, and returns the function to time.
            args: That function's positional arguments.
            kwargs: Its keyword arguments.
            candidates: The configs, of any type.

        Returns:
            A measurement for each candidate, in their order. One that fails measures `inf`.

        Raises:
            TypeError: `make_fn` is not callable.
            ValueError: There are more than 2,048 candidates.
        """
        if not callable(make_fn):
            raise TypeError(f"make_fn must be a function of a config, not a {type(make_fn).__name__}.")
        configs = bounded_tuple("candidates", candidates)
        if not configs:
            return AutotuneData([])
        entrants = [Candidate(n, {"position": n}, f"{n}: {stable_text(cfg)}") for n, cfg in enumerate(configs)]
        field = Field(entrants[0], entrants)
        arguments = (tuple(args), dict(kwargs or {}))
        operation = Operation(
            name=_candidates.function_name(make_fn),
            fn=lambda args, kwargs, position: make_fn(configs[position])(*args, **kwargs),
            field_for=lambda _: field,
            engine=EngineOptions(
                timing_warmup_iterations=self.warmup,
                timing_rounds=self.iters,
                profiling_samples=self.iters,
                calls_per_round=1,
            ),
            check=False,
        )
        site = Site.of_call(operation, arguments, {})
        values = _sites.arrays_in(arguments)
        rules = RaceRules(rounds=self.iters, patience=1, spare_seconds=0, drops_losers=False)
        trials = _trials.search(site, field, values, math.inf, rules=rules).trials
        return AutotuneData(
            [Measurement(cfg, trials[c.label].seconds) for cfg, c in zip(configs, entrants, strict=True)]
        )


def benchmark(fn: Callable[..., Any], /, *args: Any, warmup: int = 1, iters: int = 5, **kwargs: Any) -> float:
    """Time a jitted call, without its compile.

    Args:
        fn: The function.
        *args: Its positional arguments. Those that are not arrays are static.
        warmup: Runs before the timed ones.
        iters: Timed runs.
        **kwargs: Its keyword arguments.

    Returns:
        The mean seconds of a run.

    Raises:
        TypeError: `fn` is not callable.
        ValueError: `warmup` is negative, or `iters` is not positive.

    Example:
        >>> import jax.numpy as jnp
        >>> from perfkit.tuning import benchmark
        >>> benchmark(jnp.tanh, jnp.ones(4), iters=2) > 0
        True
    """
    if not callable(fn):
        raise TypeError(f"benchmark takes a function, not a {type(fn).__name__}.")
    check_count("warmup", warmup, 0)
    check_count("iters", iters, 1)
    untuned = Field(candidate_of({}), [])
    site = Site.of_call(Operation(name=_candidates.function_name(fn), fn=fn, field_for=lambda _: untuned), args, kwargs)
    values = jax.block_until_ready(jax.device_put(_sites.arrays_in(args, kwargs)))
    compiled = safe_compile.compile_safely(jit_call(site, {}).lower(*values))
    seconds = [timing.seconds_of(lambda: compiled(*values)) for _ in range(warmup + iters)]
    return statistics.fmean(seconds[warmup:])


def _bind(site: Site, config: Config) -> Any:
    """A jitted function of the call's own arguments. Where those are all arrays, it is a plain `jax.jit`."""
    operation = site.operation
    options = operation.options
    _, keywords = site.arguments()
    is_plain = options.device is None and not operation.engine.find_optimal_layouts_automatically
    has_only_arrays = len(site.positions) == len(site.leaves)
    # `jax.jit` takes no keyword arguments together with `in_shardings`.
    if is_plain and has_only_arrays and not (options.in_shardings and keywords):
        given = {"in_shardings": options.in_shardings, "out_shardings": options.out_shardings}
        placement = {name: value for name, value in given.items() if value is not None}
        return safe_compile.safe_jit(functools.partial(operation.fn, **config), **placement)

    @functools.lru_cache(maxsize=operation.engine.cache_size_limit, typed=True)
    def runner_for(tree: Any, *leaves: Any) -> Callable[[Sequence[Any]], Any]:
        return make_runner(Site.of(operation, tree, leaves), config)

    @functools.wraps(operation.fn)
    def bound(*args: Any, **kwargs: Any) -> Any:
        leaves, tree = jax.tree.flatten((args, kwargs))
        described = [abstract_array(leaf) if _sites.is_array(leaf) else leaf for leaf in leaves]
        return runner_for(tree, *described)(list(filter(_sites.is_array, leaves)))

    return bound
