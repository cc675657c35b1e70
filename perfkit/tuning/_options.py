"""The options of a search, checked when they are made. The docstring of `autotune` describes each."""

import dataclasses
import math
import numbers
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import jax

from perfkit._checks import check_count


@dataclass(frozen=True, kw_only=True)
class EngineOptions:
    """How candidates are compiled and timed, for single calls and whole steps alike."""

    allow_fallback_timing: bool = True
    profiling_samples: int = 5
    must_find_profiler_fraction: float = 0.5
    enable_detailed_logging: bool = False
    find_optimal_layouts_automatically: bool = False
    max_compilation_time_seconds: float = 300.0
    timing_warmup_iterations: int = 2
    timing_rounds: int = 5
    calls_per_round: int = 3
    cache_size_limit: int = 1000
    profiler_prefix_filter: str = "jit_"
    profiler_event_regex: str | None = None
    profiler_min_duration_ns: float = 1000.0
    profiler_max_events: int = 10000
    profiler_verbose: bool = False

    def __post_init__(self) -> None:
        for name in "profiling_samples", "timing_rounds", "calls_per_round", "profiler_max_events":
            check_count(name, getattr(self, name), 1)
        for name in "timing_warmup_iterations", "cache_size_limit":
            check_count(name, getattr(self, name), 0)
        _check_seconds("max_compilation_time_seconds", self.max_compilation_time_seconds)
        _check_range("must_find_profiler_fraction", self.must_find_profiler_fraction, 1)
        _check_range("profiler_min_duration_ns", self.profiler_min_duration_ns, math.inf)
        _check_regex("profiler_event_regex", self.profiler_event_regex)
        if not isinstance(self.profiler_prefix_filter, str):
            raise ValueError(f"profiler_prefix_filter={self.profiler_prefix_filter!r} is not a string.")


@dataclass(frozen=True, kw_only=True)
class CallOptions:
    """Where one function's candidates run, on what inputs, and for how long."""

    max_workers: int = 32
    in_shardings: Any = None
    out_shardings: Any = None
    device: Any = None
    example_args: Any = None
    example_kws: Any = None
    sample_num: int | None = None
    event_filter_regex: str | None = None
    timeout: float | None = None

    def __post_init__(self) -> None:
        check_count("max_workers", self.max_workers, 1)
        if self.sample_num is not None:
            check_count("sample_num", self.sample_num, 0)
        if self.timeout is not None:
            _check_seconds("timeout", self.timeout)
        _check_regex("event_filter_regex", self.event_filter_regex)
        if not isinstance(self.device, jax.Device | str | None):
            raise ValueError(f"device={self.device!r} is neither a device nor the name of a platform.")
        if self.device is not None and (self.in_shardings is not None or self.out_shardings is not None):
            raise ValueError("device cannot be combined with in_shardings or out_shardings, which name devices too.")
        if not isinstance(self.example_args, tuple | list | None):
            raise ValueError(f"example_args must be a tuple of arguments, not a {type(self.example_args).__name__}.")
        if not isinstance(self.example_kws, dict | None):
            raise ValueError(f"example_kws must be a dict of arguments, not a {type(self.example_kws).__name__}.")

    def chosen_device(self) -> Any:
        """The device that the option `device` names, or None."""
        if isinstance(self.device, str):
            return jax.local_devices(backend=self.device)[0]
        return self.device

    def places(self) -> bool:
        """Whether any option says where the arrays go."""
        return not (self.device is None and self.in_shardings is None and self.out_shardings is None)


ENGINE_OPTIONS = tuple(option.name for option in dataclasses.fields(EngineOptions))
CALL_OPTIONS = tuple(option.name for option in dataclasses.fields(CallOptions))


def check_option_names(options: Mapping[str, Any], names: Sequence[str], taker: str) -> None:
    """Raise a `TypeError` that names `taker`, if one of `options` is not among `names`."""
    for name in options:
        if name not in names:
            raise TypeError(f"{taker} has no option {name!r}. It takes {', '.join(names)}.")


def _check_seconds(name: str, value: Any) -> None:
    if isinstance(value, bool) or not isinstance(value, numbers.Real) or not float(value) > 0:
        raise ValueError(f"{name}={value!r} must be a positive number of seconds.")


def _check_range(name: str, value: Any, most: float) -> None:
    if not isinstance(value, numbers.Real) or not 0 <= float(value) <= most:
        raise ValueError(f"{name}={value!r} must be a number from 0 to {most}.")


def _check_regex(name: str, pattern: Any) -> None:
    if pattern is None:
        return
    try:
        re.compile(pattern)
    except (re.error, TypeError) as error:
        raise ValueError(f"{name}={pattern!r} is not a regular expression: {error}.") from None
