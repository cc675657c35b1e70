"""Timing without choosing: `Autotuner` and `benchmark`."""

from __future__ import annotations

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
    CALL_OPTIONS,
    ENGINE_OPTIONS,
    P,
    R,
    TimingResult,
    Tunable,
    check_option_names,
    timing_results_of,
)
from perfkit.tuning._candidates import Candidate, Config, Field, bounded_tuple, candidate_of, stable_text
from perfkit.tuning._options import CallOptions, EngineOptions
from perfkit.tuning._programs import jit_call, make_runner
from perfkit.tuning._sites import Operation, Site, abstract_array
from perfkit.tuning._timing import RaceRules


class Autotuner:
    """Times the functions that a factory makes. It checks no result and stores nothing."""

    def __init__(self, warmup: int = 1, iters: int = 3) -> None:
        check_count("warmup", warmup, 0)
        check_count("iters", iters, 1)
        self.warmup, self.iters = warmup, iters

    def autotune(
        self,
        make_fn: Callable[[Any], Callable[..., Any]],
        args: Sequence[Any],
        kwargs: Mapping[str, Any],
        candidates: Iterable[Any],
    ) -> AutotuneData:
        """Jit and time `make_fn(cfg)` for each candidate, in their order. One that fails measures `inf`."""
        if not callable(make_fn):
            raise TypeError(f"make_fn must be a function of a config, not a {type(make_fn).__name__}.")
        configs = bounded_tuple("candidates", candidates)
        if not configs:
            return AutotuneData([])
        entrants = [Candidate(n, {"position": n}, f"{n}: {stable_text(cfg)}") for n, cfg in enumerate(configs)]
        field, arguments = Field(entrants[0], entrants), (tuple(args), dict(kwargs or {}))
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
        site, values = Site.of_call(operation, arguments, {}), _sites.arrays_in(arguments)
        rules = RaceRules(rounds=self.iters, patience=1, spare_seconds=0, drops_losers=False)
        trials = _trials.search(site, field, values, math.inf, rules=rules).trials
        return AutotuneData(
            [Measurement(cfg, trials[c.label].seconds) for cfg, c in zip(configs, entrants, strict=True)]
        )


def benchmark(fn: Callable[..., Any], /, *args: Any, warmup: int = 1, iters: int = 5, **kwargs: Any) -> float:
    """The mean seconds of a jitted call, without its compile. Arguments that are not arrays are static."""
    if not callable(fn):
        raise TypeError(f"benchmark takes a function, not a {type(fn).__name__}.")
    check_count("warmup", warmup, 0)
    check_count("iters", iters, 1)
    untuned = Field(candidate_of({}), [])
    site = Site.of_call(Operation(name=_candidates.function_name(fn), fn=fn, field_for=lambda _: untuned), args, kwargs)
    values = jax.block_until_ready(jax.device_put(_sites.arrays_in(args, kwargs)))
    compiled = safe_compile.compile_safely(jit_call(site, {}).lower(*values))
    return statistics.fmean([timing.seconds_of(lambda: compiled(*values)) for _ in range(warmup + iters)][warmup:])


def _bind(site: Site, config: Config) -> Any:
    """A jitted function of the call's own arguments. Where those are all arrays, it is a plain `jax.jit`."""
    operation, options = site.operation, site.operation.options
    is_plain = options.device is None and not operation.engine.find_optimal_layouts_automatically
    if is_plain and len(site.positions) == len(site.leaves) and not (options.in_shardings and site.arguments()[1]):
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


class FNAutotuner:
    """Tunes functions with one set of engine options.

    Args:
        allow_fallback_timing: Use the wall clock where the profiler shows too little, instead of raising.
        profiling_samples: Rounds under the profiler.
        must_find_profiler_fraction: The share of candidates that must show up in the profile for it to be used.
        enable_detailed_logging: Print every measurement.
        find_optimal_layouts_automatically: Let the compiler choose each candidate's input layouts.
        max_compilation_time_seconds: A candidate that takes longer to trace and compile fails.
        timing_warmup_iterations: Runs of each candidate before it is timed.
        timing_rounds: Rounds on the wall clock. A close race gets more, and clear losers fewer.
        calls_per_round: Calls in each of those rounds.
        cache_size_limit: For how many signatures a function keeps its compiled winner.
        profiler_prefix_filter: Only modules whose names start with this count.
        profiler_event_regex: Only events whose names, or whose modules' names, match this count.
        profiler_min_duration_ns: Shorter events do not count.
        profiler_max_events: A call with more events than this is taken as not shown.
        profiler_verbose: Print the events that count.
    """

    def __init__(self, **engine_options: Any) -> None:
        self._engine = EngineOptions(**check_option_names(engine_options, ENGINE_OPTIONS, "FNAutotuner"))

    def decorate(
        self,
        fn: Callable[P, R],
        *,
        hyperparams: Mapping[str, Any] | None = None,
        cache_key: str | None = None,
        check: bool = True,
        **call_options: Any,
    ) -> Tunable[P, R]:
        """What `autotune` returns."""
        options = CallOptions(**check_option_names(call_options, CALL_OPTIONS, "FNAutotuner"))
        return Tunable(fn, hyperparams, self._engine, options, cache_key, check)

    def tune(
        self, fn: Callable[..., R], *, args: Sequence[Any] = (), kwargs: Mapping[str, Any] | None = None, **options: Any
    ) -> tuple[Callable[..., R], dict[str, Any], list[tuple[int, TimingResult]]]:
        """Tune now, for real or abstract arguments. It takes the options of `decorate`.

        Returns:
            `fn` jitted with the winner bound, the winner, and `(grid index, TimingResult)` pairs, fastest first.
        """
        args, kwargs, tunable = tuple(args), dict(kwargs or {}), self.decorate(fn, **options)
        site = tunable._perfkit_site(args, kwargs)
        winner = _selection.tune(site, _sites.arrays_in(args, kwargs)).config
        return _bind(site, winner), dict(winner), timing_results_of(site)


@dataclass(frozen=True)
class Measurement:
    """A config's seconds for one call, which are infinite if it failed."""

    cfg: Any
    seconds: float


@dataclass(frozen=True)
class AutotuneData:
    measurements: Sequence[Measurement]

    @property
    def fastest_config(self) -> Any:
        """Raises `ValueError` if none succeeded."""
        finite = [measurement for measurement in self.measurements if math.isfinite(measurement.seconds)]
        if not finite:
            raise ValueError(f"None of the {len(self.measurements)} configs succeeded.")
        return min(finite, key=lambda measurement: measurement.seconds).cfg
