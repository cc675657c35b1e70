"""`CompilationProfiler`, which counts the compiles during a function's calls.

JAX reports each compile as a monitoring event, in the thread that caused it. A profiled function collects the events
of each call, and files them under the call's signature. `_recompiles.py` finds the signatures and the causes.
"""

import enum
import functools
import inspect
import threading
import time
from collections import Counter, deque
from collections.abc import Callable, Hashable
from typing import Any, NamedTuple, ParamSpec, TypeVar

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

_FORWARDED_METHODS = ("clear_cache", "eval_shape", "history", "lower", "precompile", "status", "trace")


class _Mode(enum.IntEnum):
    """How a profiled function is run. A later mode suits more arguments, and a function never goes back."""

    UNDECIDED = 0
    BY_JIT = 1
    BY_PERFKIT = 2
    AS_GIVEN = 3


class _CompileEvent(NamedTuple):
    """One compile that JAX reported."""

    seconds: float
    ended_at: float  # By `time.perf_counter`.


class _CauseCount(NamedTuple):
    """How often a cause made a function compile again, and the latest example of it."""

    times: int
    example: str


class _ProfiledThread(threading.local):
    """What each thread is collecting."""

    compiles: list[_CompileEvent] | None = None  # Those of the profiled call that is running, if one is.


_thread = _ProfiledThread()


@functools.cache
def _listen() -> None:
    """Register for JAX's compile events, once in a process."""

    def on_event(event: str, duration_secs: float, **_: Any) -> None:
        if _thread.compiles is not None and event == "/jax/core/compile/backend_compile_duration":
            _thread.compiles.append(_CompileEvent(duration_secs, time.perf_counter()))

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

    Example:
        >>> import jax.numpy as jnp
        >>> from perfkit.benchmarking import CompilationProfiler
        >>> profiler = CompilationProfiler()
        >>> @profiler.profile_function("double")
        ... def double(x):
        ...     return 2 * x
        >>> for size in (4, 4, 8):
        ...     _ = double(jnp.ones(size))
        >>> profiler.cache_hits, profiler.cache_misses
        (1, 2)
        >>> print(profiler.generate_report()["recommendations"][0])
        double compiled again once because the shape of `x` changed (float32[4], then float32[8]). Pad it ...
    """

    def __init__(self) -> None:
        self.compilation_times: dict[str, float] = {}
        self.execution_times: dict[str, list[float]] = {}
        self.cache_status: dict[str, list[bool]] = {}
        self.shape_profiles: dict[str, dict[str, Any]] = {}
        self.cache_hits = 0
        self.cache_misses = 0
        self._compiles = 0
        self._compile_seconds = 0.0
        self._longest: dict[str, float] = {}  # The signatures that took longest to compile.
        self._causes: dict[tuple[str, Cause], _CauseCount] = {}  # By the function's name and the cause.
        self._lock = threading.Lock()

    def profile_function(
        self, func_name: str, enable_detailed_logging: bool = False
    ) -> Callable[[Callable[P, R]], Callable[P, R]]:
        """Make a decorator that profiles a function.

        It compiles a function that is not compiled yet, and makes every call wait for its result.

        Args:
            func_name: What reports call the function.
            enable_detailed_logging: Log each compile with its cause, to the logger `perfkit`.

        Returns:
            The decorator. The function that it returns keeps a compiled one's methods, such as `lower`.

        Raises:
            TypeError: `func_name` is not a string, as when the decorator is used without parentheses.
            ValueError: `enable_detailed_logging` is not a bool.
        """
        if not isinstance(func_name, str):
            raise TypeError('profile_function takes a name first, as in @profiler.profile_function("step").')
        check_choice("enable_detailed_logging", enable_detailed_logging, (True, False))

        def decorate(func: Callable[P, R]) -> Callable[P, R]:
            if not callable(func):
                raise TypeError(f"profile_function decorates a function, not a {type(func).__name__}.")
            _listen()
            runner = _ProfiledFunction(self, func_name, func, enable_detailed_logging)

            @functools.wraps(func, updated=())
            def profiled(*args: P.args, **kwargs: P.kwargs) -> R:
                return runner.call(args, kwargs)

            vars(profiled).update({name: getattr(func, name) for name in _FORWARDED_METHODS if hasattr(func, name)})
            vars(profiled)[_lowering.PROFILED] = profiled
            return profiled

        return decorate

    def generate_report(self) -> dict[str, Any]:
        """Sum up the calls so far.

        Returns:
            A dictionary that prints as tables. `summary` has the totals, `expensive_compilations` the five signatures
            that took longest to compile, `shape_analysis` the commonest shapes, and `recommendations` a sentence for
            each cause of compiling again.
        """
        with self._lock:
            patterns: Counter[tuple[Any, ...]] = Counter()
            for profile in self.shape_profiles.values():
                patterns[tuple(profile["input_shapes"])] += profile["calls"]
            recommendations = []
            for (function, cause), count in sorted(self._causes.items(), key=lambda entry: -entry[1].times):
                recommendations.append(_recompiles.recommendation(function, cause, count.times, count.example))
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
                recommendations=recommendations,
            )

    def __str__(self) -> str:
        return str(self.generate_report())

    def _add_signature(self, key: str, function: str, description: CallDescription) -> None:
        if len(self.shape_profiles) >= MAX_SIGNATURES:
            oldest = next(iter(self.shape_profiles))
            for table in self.shape_profiles, self.execution_times, self.cache_status, self.compilation_times:
                table.pop(oldest, None)
        self.execution_times[key] = []
        self.cache_status[key] = []
        self.shape_profiles[key] = {
            "function": function,
            "input_shapes": list(description.shapes),
            "input_dtypes": list(description.dtypes),
            "calls": 0,
            "compilations": 0,
            "compile_time": 0.0,
        }

    def _add_call(self, key: str, seconds: float, compiles: list[_CompileEvent]) -> None:
        profile = self.shape_profiles[key]
        times = self.execution_times[key]
        statuses = self.cache_status[key]
        is_hit = not compiles
        profile["calls"] += 1
        profile["execution_time"] = seconds
        profile["cache_hit"] = is_hit
        times.append(seconds)
        statuses.append(is_hit)
        if len(times) > MAX_SAMPLES:
            del times[0], statuses[0]
        if is_hit:
            self.cache_hits += 1
            return

        spent = sum(event.seconds for event in compiles)
        self.cache_misses += 1
        self._compiles += len(compiles)
        self._compile_seconds += spent
        profile["compilations"] += len(compiles)
        profile["compile_time"] += spent
        self.compilation_times[key] = profile["compile_time"]
        longest = {**self._longest, key: profile["compile_time"]}
        self._longest = dict(sorted(longest.items(), key=lambda entry: -entry[1])[:_TOP])

    def _add_causes(self, function: str, causes: dict[Cause, str]) -> None:
        for cause, example in causes.items():
            earlier = self._causes.get((function, cause))
            if earlier is not None:
                self._causes[function, cause] = _CauseCount(earlier.times + 1, example)
            elif len(self._causes) < MAX_SIGNATURES:
                self._causes[function, cause] = _CauseCount(1, example)


class _ProfiledFunction:
    """Runs one function, compiled in a way that suits its arguments, and reports each call to the profiler."""

    def __init__(self, profiler: CompilationProfiler, name: str, func: Callable[..., Any], is_logged: bool) -> None:
        self._profiler = profiler
        self._name = name
        self._is_logged = is_logged
        self._given = func
        self._inner = _lowering.peel(func)
        self._use(func)
        self._mode = _Mode.UNDECIDED
        if _lowering.wraps_compiled(self._inner.function):
            self._mode = _Mode.AS_GIVEN
        self._keys: dict[Hashable, str] = {}  # The profiler's key for each of the reader's quick keys.
        self._earlier: deque[CallDescription] = deque(maxlen=_SIGNATURES_COMPARED)

    def call(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """Call the function, wait for its result, and record the call."""
        if not tracing.is_top_level():  # Within a trace nothing runs or compiles.
            self._adapt(args, kwargs)
            return self._function(*args, **kwargs)
        profiler = self._profiler
        description = None
        quick_key = self._reader.quick_key(args, kwargs)
        key = self._keys.get(quick_key)
        if key not in profiler.shape_profiles:  # Describe it before the call, which may change its modules.
            self._adapt(args, kwargs)
            description = self._reader.describe(args, kwargs)
            quick_key = self._reader.quick_key(args, kwargs)  # Describing has shown which arguments are large.

        compiles: list[_CompileEvent] = []
        outer = _thread.compiles
        _thread.compiles = compiles
        began = time.perf_counter()
        try:
            result = self._function(*args, **kwargs)
        finally:
            _thread.compiles = outer
        if type(result) is arrays.ConcreteArray:
            result.block_until_ready()
        elif result is None:
            jax.block_until_ready(self._reader.modules(args, kwargs))
        else:
            jax.block_until_ready(result)
        if compiles:
            began = compiles[-1].ended_at
        seconds = time.perf_counter() - began

        with profiler._lock:
            if description is None and (compiles or key not in profiler.shape_profiles):
                description = self._reader.describe(args, kwargs)
            if description is not None:
                key = self._remember(quick_key, description, compiles)
            profiler._add_call(key, seconds, compiles)  # type: ignore[arg-type]
        return result

    def _use(self, function: Callable[..., Any]) -> None:
        self._function = function
        self._reader = CallReader(_lowering.peel(function))

    def _adapt(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        """Move on to a later mode if these arguments need one."""
        if self._mode is _Mode.AS_GIVEN:
            return
        mode = self._mode_for(args, kwargs)
        if mode <= self._mode:
            return
        self._mode = mode
        inner = self._inner
        if mode is _Mode.BY_JIT:
            self._use(jax.jit(self._given))
        elif mode is _Mode.BY_PERFKIT:
            compiled: Callable[..., Any] = for_any_signature(inner.function, cache=False, verify="lowering")
            if inner.args or inner.kwargs:
                compiled = functools.partial(compiled, *inner.args, **inner.kwargs)
            self._use(compiled)
        else:
            self._use(self._given)

    def _mode_for(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> _Mode:
        """The first mode that is right for these arguments, and for those that the function has bound."""
        inner = self._inner
        owner = inner.function.__self__ if inspect.ismethod(inner.function) else None
        try:
            Call((inner.args, inner.kwargs, args, kwargs, owner), {}, ())
        except TypeError:  # A trace would freeze the state of a plain object.
            return _Mode.AS_GIVEN
        is_simple = _lowering.suit_jit((args, kwargs), Rule.ARGUMENT) and not _lowering.holds_modules(inner)
        if is_simple and not _lowering.is_module(inner.function):
            return _Mode.BY_JIT
        return _Mode.BY_PERFKIT

    def _remember(self, quick_key: Hashable, description: CallDescription, compiles: list[_CompileEvent]) -> str:
        """File a described call's signature, and the causes of its compiles. Returns the signature's key."""
        profiler = self._profiler
        key = f"{self._name}({description.summary})"
        if len(self._keys) >= MAX_SIGNATURES:
            self._keys.clear()
        self._keys[quick_key] = key
        if key not in profiler.shape_profiles:
            profiler._add_signature(key, self._name, description)
        causes: dict[Cause, str] = {}
        if compiles and self._earlier:
            causes = find_causes(self._earlier, description)
        profiler._add_causes(self._name, causes)
        self._earlier.appendleft(description)
        if compiles and self._is_logged:
            why = " ".join(_recompiles.recommendation("It", cause, 1, example) for cause, example in causes.items())
            spent = duration(sum(event.seconds for event in compiles))
            log.warning("%s", printable(f"Compiled {key} in {spent}. {why}".strip()))
        return key
