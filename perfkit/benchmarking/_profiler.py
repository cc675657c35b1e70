"""`CompilationProfiler`."""

import functools
import inspect
import threading
import time
from collections import Counter, deque
from collections.abc import Callable, Hashable
from typing import Any, ParamSpec, TypeVar

import jax

from perfkit._checks import check_choice
from perfkit._compat import arrays, tracing
from perfkit._report import log
from perfkit._text import duration, printable
from perfkit.benchmarking import _lowering, _recompiles
from perfkit.benchmarking._recompiles import CallDescription, CallReader, Cause, find_causes
from perfkit.benchmarking._reports import Profile
from perfkit.state import Call, Rule
from perfkit.step import for_any_signature

P = ParamSpec("P")
R = TypeVar("R")
MAX_SIGNATURES = 256
MAX_SAMPLES = 1000
_SIGNATURES_COMPARED = 8
_TOP = 5
_BY_JIT, _BY_PERFKIT, _AS_IT_IS = 1, 2, 3
_METHODS = ("clear_cache", "eval_shape", "history", "lower", "precompile", "status", "trace")


class _Thread(threading.local):
    compiles: list[tuple[float, float]] | None = None  # Of the profiled call that is running: how long, and until when.


_thread = _Thread()


@functools.cache
def _listen() -> None:
    def on_event(event: str, duration_secs: float, **_: Any) -> None:
        if _thread.compiles is not None and event == "/jax/core/compile/backend_compile_duration":
            _thread.compiles.append((duration_secs, time.perf_counter()))

    jax.monitoring.register_event_duration_secs_listener(on_event)


class CompilationProfiler:
    """Counts the compiles that JAX reports during a function's calls, and says which argument caused each.

    The tables are keyed by signature, such as `"step(x: float32[8,4])"`. They keep the latest 256 signatures, and the
    latest 1,000 calls of each. The totals cover every call.

    Attributes:
        compilation_times: Seconds in XLA's compiler.
        execution_times: Seconds of each call until its result was ready, without compiling.
        cache_status: Whether each call did without a compile.
        cache_hits: How many calls did.
        cache_misses: How many did not.
        shape_profiles: The `function`, `input_shapes`, `input_dtypes`, `calls`, `compilations` and `compile_time`, and
            the latest call's `execution_time` and `cache_hit`.
    """

    def __init__(self) -> None:
        self.compilation_times: dict[str, float] = {}
        self.execution_times: dict[str, list[float]] = {}
        self.cache_status: dict[str, list[bool]] = {}
        self.shape_profiles: dict[str, dict[str, Any]] = {}
        self.cache_hits = self.cache_misses = 0
        self._compiles, self._compile_seconds = 0, 0.0
        self._longest: dict[str, float] = {}
        self._causes: dict[tuple[str, Cause], tuple[int, str]] = {}
        self._lock = threading.Lock()

    def profile_function(
        self, func_name: str, enable_detailed_logging: bool = False
    ) -> Callable[[Callable[P, R]], Callable[P, R]]:
        """A decorator. It compiles a function that is not compiled yet, and makes every call wait for its result.

        Args:
            func_name: What reports call the function.
            enable_detailed_logging: Log each compile with its cause, to the logger `perfkit`.
        """
        if not isinstance(func_name, str):
            raise TypeError('profile_function takes a name first, as in @profiler.profile_function("step").')
        check_choice("enable_detailed_logging", enable_detailed_logging, (True, False))

        def decorate(func: Callable[P, R]) -> Callable[P, R]:
            if not callable(func):
                raise TypeError(f"profile_function decorates a function, not a {type(func).__name__}.")
            _listen()
            watched = _Watched(self, func_name, func, enable_detailed_logging)

            @functools.wraps(func, updated=())
            def profiled(*args: P.args, **kwargs: P.kwargs) -> R:
                return watched.call(args, kwargs)

            vars(profiled).update({name: getattr(func, name) for name in _METHODS if hasattr(func, name)})
            vars(profiled)[_lowering.PROFILED] = profiled
            return profiled

        return decorate

    def generate_report(self) -> dict[str, Any]:
        """`summary`, `expensive_compilations`, `shape_analysis` and `recommendations`. It prints as tables."""
        with self._lock:
            patterns: Counter[tuple[Any, ...]] = Counter()
            for profile in self.shape_profiles.values():
                patterns[tuple(profile["input_shapes"])] += profile["calls"]
            causes = sorted(self._causes.items(), key=lambda entry: -entry[1][0])
            return Profile(
                summary={
                    "total_compilations": self._compiles,
                    "total_compile_time_s": self._compile_seconds,
                    "average_compile_time_s": self._compile_seconds / max(self._compiles, 1),
                    "cache_hit_rate": self.cache_hits / max(self.cache_hits + self.cache_misses, 1),
                    "cache_hits": self.cache_hits,
                    "cache_misses": self.cache_misses,
                },
                expensive_compilations=list(self._longest.items()),
                shape_analysis={
                    "unique_shape_patterns": len(patterns),
                    "most_common_shapes": patterns.most_common(_TOP),
                },
                recommendations=[_recompiles.recommendation(*who, *how_often) for who, how_often in causes],
            )

    def __str__(self) -> str:
        return str(self.generate_report())

    def _add_signature(self, key: str, function: str, description: CallDescription) -> None:
        if len(self.shape_profiles) >= MAX_SIGNATURES:
            oldest = next(iter(self.shape_profiles))
            for table in self.shape_profiles, self.execution_times, self.cache_status, self.compilation_times:
                table.pop(oldest, None)
        self.execution_times[key], self.cache_status[key] = [], []
        self.shape_profiles[key] = {
            "function": function,
            "input_shapes": list(description.shapes),
            "input_dtypes": list(description.dtypes),
            "calls": 0,
            "compilations": 0,
            "compile_time": 0.0,
        }

    def _add_call(self, key: str, seconds: float, compiles: list[tuple[float, float]]) -> None:
        profile, times, statuses = self.shape_profiles[key], self.execution_times[key], self.cache_status[key]
        profile["calls"] += 1
        profile["execution_time"], profile["cache_hit"] = seconds, not compiles
        times.append(seconds)
        statuses.append(not compiles)
        if len(times) > MAX_SAMPLES:
            del times[0], statuses[0]
        if not compiles:
            self.cache_hits += 1
            return
        spent = sum(length for length, _ in compiles)
        self.cache_misses += 1
        self._compiles += len(compiles)
        self._compile_seconds += spent
        profile["compilations"] += len(compiles)
        profile["compile_time"] = self.compilation_times[key] = profile["compile_time"] + spent
        longest = {**self._longest, key: profile["compile_time"]}
        self._longest = dict(sorted(longest.items(), key=lambda entry: -entry[1])[:_TOP])

    def _add_causes(self, function: str, causes: dict[Cause, str]) -> None:
        for cause, example in causes.items():
            if (function, cause) in self._causes or len(self._causes) < MAX_SIGNATURES:
                self._causes[function, cause] = self._causes.get((function, cause), (0, ""))[0] + 1, example


class _Watched:
    def __init__(self, profiler: CompilationProfiler, name: str, func: Callable[..., Any], is_logged: bool) -> None:
        self._profiler, self._name, self._is_logged, self._given = profiler, name, is_logged, func
        self._inner = _lowering.peel(func)
        self._use(func)
        self._rank = _AS_IT_IS if _lowering.wraps_compiled(self._inner.function) else 0
        self._keys: dict[Hashable, str] = {}  # By what a glance shows.
        self._earlier: deque[CallDescription] = deque(maxlen=_SIGNATURES_COMPARED)

    def _use(self, function: Callable[..., Any]) -> None:
        self._function, self._reader = function, CallReader(_lowering.peel(function))

    def _suit(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        """Move on to the first way of running a plain function that is right for these arguments too."""
        if self._rank == _AS_IT_IS:
            return
        inner = self._inner
        arguments = inner[1:], args, kwargs, inner.function.__self__ if inspect.ismethod(inner.function) else None
        try:
            Call(arguments, {}, ())
        except TypeError:  # A trace would freeze the state of a plain object.
            rank = _AS_IT_IS
        else:
            is_simple = _lowering.suit_jit((args, kwargs), Rule.ARGUMENT) and not _lowering.holds_modules(inner)
            rank = _BY_JIT if is_simple and not _lowering.is_module(inner.function) else _BY_PERFKIT
        if rank <= self._rank:
            return
        self._rank = rank
        if rank == _BY_PERFKIT:
            compiled = for_any_signature(inner.function, cache=False, verify="lowering")
            self._use(functools.partial(compiled, *inner.args, **inner.kwargs) if any(inner[1:]) else compiled)
        else:
            self._use(jax.jit(self._given) if rank == _BY_JIT else self._given)

    def call(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if not tracing.is_top_level():  # Nothing runs or compiles.
            self._suit(args, kwargs)
            return self._function(*args, **kwargs)
        profiler, description = self._profiler, None
        key = self._keys.get(glance := self._reader.glance(args, kwargs))
        if key not in profiler.shape_profiles:  # Before the call, which may change its modules.
            self._suit(args, kwargs)
            description = self._reader.describe(args, kwargs)
            glance = self._reader.glance(args, kwargs)

        compiles: list[tuple[float, float]] = []
        outer, _thread.compiles = _thread.compiles, compiles
        began = time.perf_counter()
        try:
            result = self._function(*args, **kwargs)
        finally:
            _thread.compiles = outer
        if type(result) is arrays.ConcreteArray:
            result.block_until_ready()
        else:
            jax.block_until_ready(self._reader.modules(args, kwargs) if result is None else result)
        seconds = time.perf_counter() - (compiles[-1][1] if compiles else began)

        with profiler._lock:
            if description is None and (compiles or key not in profiler.shape_profiles):
                description = self._reader.describe(args, kwargs)
            if description is not None:
                key = self._remember(glance, description, compiles)
            profiler._add_call(key, seconds, compiles)  # type: ignore[arg-type]
        return result

    def _remember(self, glance: Hashable, description: CallDescription, compiles: list[tuple[float, float]]) -> str:
        profiler, key = self._profiler, f"{self._name}({description.summary})"
        if len(self._keys) >= MAX_SIGNATURES:
            self._keys.clear()
        self._keys[glance] = key
        if key not in profiler.shape_profiles:
            profiler._add_signature(key, self._name, description)
        causes = find_causes(self._earlier, description) if compiles and self._earlier else {}
        profiler._add_causes(self._name, causes)
        self._earlier.appendleft(description)
        if compiles and self._is_logged:
            why = " ".join(_recompiles.recommendation("It", cause, 1, example) for cause, example in causes.items())
            spent = duration(sum(length for length, _ in compiles))
            log.warning("%s", printable(f"Compiled {key} in {spent}. {why}".strip()))
        return key
