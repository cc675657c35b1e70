"""Timing without choosing: `Autotuner` and `benchmark`."""

import math
import statistics
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import jax

from perfkit import timing
from perfkit._checks import check_count
from perfkit._compat import safe_compile
from perfkit.tuning import _grid, _names, _programs, _sites, _trials
from perfkit.tuning._grid import Candidate, Field, candidate_of
from perfkit.tuning._options import EngineOptions
from perfkit.tuning._race import RaceRules
from perfkit.tuning._results import AutotuneData, Measurement
from perfkit.tuning._sites import Operation, Site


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
        configs = _grid.listed("candidates", candidates)
        if not configs:
            return AutotuneData([])
        entrants = [Candidate(n, {"position": n}, f"{n}: {_names.text(cfg)}") for n, cfg in enumerate(configs)]
        field, arguments = Field(entrants[0], entrants), (tuple(args), dict(kwargs or {}))
        operation = Operation(
            name=_names.function_name(make_fn),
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
    site = Site.of_call(Operation(name=_names.function_name(fn), fn=fn, field_for=lambda _: untuned), args, kwargs)
    values = jax.block_until_ready(jax.device_put(_sites.arrays_in(args, kwargs)))
    compiled = safe_compile.compile_safely(_programs.jitted(site, {}).lower(*values))
    return statistics.fmean([timing.seconds_of(lambda: compiled(*values)) for _ in range(warmup + iters)][warmup:])
