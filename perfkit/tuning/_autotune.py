"""`perfkit.autotune`, and the function that it returns.

Each call of a `Tunable` is described as a `Site`, and `_selection.decide` chooses its config. Under a transformation
the user's function is then called with that config. Outside any, the call runs jitted, as it was timed.
"""

import functools
import threading
import types
from collections import OrderedDict
from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Generic, NamedTuple, ParamSpec, Self, TypeVar, overload

import jax

from perfkit._checks import check_choice
from perfkit._compat import nnx, tracing, treedefs
from perfkit.fingerprint import unwatched
from perfkit.state import positional_names
from perfkit.tuning import _candidates, _selection, _sites
from perfkit.tuning._candidates import Field, Grid, candidate_of, field_of, grid_defaults, parse_grid
from perfkit.tuning._options import CALL_OPTIONS, ENGINE_OPTIONS, CallOptions, EngineOptions, check_option_names
from perfkit.tuning._programs import make_runner
from perfkit.tuning._sites import Operation, Site, abstract_array

P = ParamSpec("P")
R = TypeVar("R")


@overload
def autotune(fn: Callable[P, R], /, **options: Any) -> "Tunable[P, R]": ...
@overload
def autotune(fn: None = None, /, **options: Any) -> Callable[[Callable[P, R]], "Tunable[P, R]"]: ...
def autotune(
    fn: Any = None,
    /,
    *,
    hyperparams: Mapping[str, Any] | None = None,
    cache_key: str | None = None,
    check: bool = True,
    **options: Any,
) -> Any:
    """Choose a function's keyword arguments by timing them, once for each signature.

    It tunes on first use, also under JAX's transformations. Within `perfkit.compile` it takes the recorded winner or
    the default, unless the step has `tune=True`. A hyperparameter that the caller passes is not tuned.

    Args:
        fn: The function. Arguments that are not arrays are static. Without it, the result is a decorator.
        hyperparams: Candidates by keyword. A list, tuple or range holds several, and anything else is one.
        cache_key: Keeps this function's records apart from those of an equal one.
        check: Whether a candidate must match the results of the function's defaults.
        **options: Any of the following.

    Keyword Args:
        example_args: Typical positional arguments, which trials take in place of made-up arrays.
        example_kws: The same for keyword arguments.
        in_shardings: Where trials and calls take their arguments, as in `jax.jit`.
        out_shardings: Where they put their results.
        device: The device, or the name of the platform, where they run.
        sample_num: The size of a seeded sample of the grid.
        timeout: The seconds that one search may take.
        max_workers: How many candidates compile at once, up to the number of cores.
        max_compilation_time_seconds: A candidate that takes longer to trace and compile fails.
        find_optimal_layouts_automatically: Let the compiler choose each candidate's input layouts.
        cache_size_limit: For how many signatures the function keeps its compiled winner.
        timing_warmup_iterations: Runs of each candidate before it is timed.
        timing_rounds: Rounds on the wall clock. A close race gets more, and clear losers fewer.
        calls_per_round: Calls in each of those rounds.
        enable_detailed_logging: Print every measurement.
        profiling_samples: Rounds under the profiler.
        allow_fallback_timing: Use the wall clock where the profiler shows too little, instead of raising.
        must_find_profiler_fraction: The share of candidates that must show up in the profile for it to be used.
        profiler_prefix_filter: Only modules whose names start with this count.
        profiler_event_regex: Only events whose names, or whose modules' names, match this count.
        event_filter_regex: Takes the place of `profiler_event_regex`.
        profiler_min_duration_ns: Shorter events do not count.
        profiler_max_events: A call with more events than this is taken as not shown.
        profiler_verbose: Print the events that count.

    Returns:
        A function that is called like `fn`. Its `optimal_hyperparams` is the winner for its latest call, and its
        `timing_results` are that call's `(grid index, TimingResult)` pairs, fastest first.

    Raises:
        TypeError: `fn` is not callable, or an option is unknown.
        ValueError: An option has an invalid value, or `hyperparams` has a name that `fn` does not take.
        TuningError: At a call, if the default and every candidate fail.

    Example:
        >>> import jax.numpy as jnp
        >>> import perfkit
        >>> @perfkit.autotune(hyperparams={"by_sum": [False, True]})
        ... def double(x, by_sum=False):
        ...     return x + x if by_sum else 2 * x
        >>> double(jnp.arange(4.0)).tolist()
        [0.0, 2.0, 4.0, 6.0]
        >>> list(double.optimal_hyperparams)
        ['by_sum']
    """
    check_option_names(options, (*ENGINE_OPTIONS, *CALL_OPTIONS), "autotune")
    engine = EngineOptions(**{name: value for name, value in options.items() if name in ENGINE_OPTIONS})
    call = CallOptions(**{name: value for name, value in options.items() if name in CALL_OPTIONS})
    grid = parse_grid(hyperparams)

    def wrap(wrapped: Callable[P, R]) -> Tunable[P, R]:
        return Tunable(wrapped, grid, engine, call, cache_key, check)

    if fn is None:
        return wrap
    return wrap(fn)


@dataclass(frozen=True)
class TimingResult:
    """A candidate's time for one call, without outliers. A tuned function's `timing_results` holds these.

    Args:
        hyperparams: The candidate's keyword arguments.
        t_mean: The mean, in seconds.
        t_std: The standard deviation, in seconds.

    Example:
        >>> from perfkit.tuning import TimingResult
        >>> results = [TimingResult({"rows": 8}, 0.002, 1e-5), TimingResult({"rows": 64}, 0.001, 1e-5)]
        >>> min(results, key=lambda result: result.t_mean).hyperparams
        {'rows': 64}
    """

    hyperparams: dict[str, Any]
    t_mean: float
    t_std: float


class _TunedCall(NamedTuple):
    """What a `Tunable` keeps for one signature of its calls outside any transformation."""

    site: Site
    runners: dict[str, Any]  # By the label of their config.


class Tunable(Generic[P, R]):
    """A function whose hyperparameters are chosen by measurement, for each signature. `autotune` makes one."""

    def __init__(
        self,
        fn: Callable[P, R],
        hyperparams: Any,
        engine: EngineOptions,
        options: CallOptions,
        cache_key: str | None,
        check: bool,
    ) -> None:
        if not callable(fn):
            raise TypeError(f"Only a function can be tuned, not a {type(fn).__name__}.")
        if not isinstance(cache_key, str | None):
            raise ValueError(f"cache_key={cache_key!r} is not a string.")
        check_choice("check", check, (True, False))
        functools.update_wrapper(self, fn, updated=())
        self._grid = parse_grid(hyperparams)
        self._parameters = positional_names(fn)
        self._defaults = grid_defaults(fn, self._grid)
        self._fields: dict[frozenset[str], Field] = {}
        self._field(self._grid, options.sample_num)  # This refuses a grid that is too large now, and not at a call.
        examples = len(jax.tree.leaves((options.example_args, options.example_kws)))
        self._operation = Operation(
            name=_candidates.function_name(fn),
            fn=fn,
            field_for=self._field_for,
            engine=engine,
            options=options,
            check=check,
            cache_key=cache_key,
            checked_against=f"{candidate_of(self._defaults).label} {examples}",
        )
        self._latest: Site | None = None
        self._lock = threading.Lock()
        self._compiled: OrderedDict[Hashable, _TunedCall] = OrderedDict()  # The least recently used comes first.

    @property
    def optimal_hyperparams(self) -> dict[str, Any]:
        """The winner for the latest call, or `{}` if it had none."""
        site = self._latest
        if site is None:
            return {}
        winner = _selection.outcome_of(site).winner
        for candidate in (*site.field.entrants, site.field.default):
            if candidate.label == winner:
                return dict(candidate.config)
        return {}

    @property
    def timing_results(self) -> list[tuple[int, TimingResult]]:
        """The latest call's `(grid index, TimingResult)` pairs, fastest first."""
        if self._latest is None:
            return []
        return timing_results_of(self._latest)

    def _open_grid(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Grid:
        """The part of the grid that the caller has not fixed."""
        given = {*self._parameters[: len(args)], *kwargs}
        return {name: values for name, values in self._grid.items() if name not in given}

    def _field_for(self, site: Site) -> Field:
        return self._field(self._open_grid(*site.arguments()), site.operation.options.sample_num)

    def _field(self, grid: Grid, sample: int | None) -> Field:
        names = frozenset(grid)
        if names not in self._fields:
            self._fields[names] = field_of(grid, self._defaults, sample)
        return self._fields[names]

    def __call__(self, /, *args: P.args, **kwargs: P.kwargs) -> R:
        operation = self._operation
        if not self._open_grid(args, kwargs) and not operation.options.places():
            return operation.fn(*args, **kwargs)
        with unwatched():
            leaves, tree = jax.tree.flatten((args, kwargs))
            values = list(filter(_sites.is_array, leaves))
            site, runners = self._site(tree, leaves)
            chosen = site.field.default
            if chosen.config:
                chosen = _selection.decide(site, values)
            self._latest = site
        needs_jit = operation.options.places() or runners is not None
        if not needs_jit or _has_live_objects(args, kwargs):
            return operation.fn(*args, **kwargs, **chosen.config)
        if runners is None:
            runners = {}
        if chosen.label not in runners:
            runners[chosen.label] = make_runner(site, chosen.config)
        return runners[chosen.label](values)

    def _site(self, tree: Any, leaves: Sequence[Any]) -> tuple[Site, dict[str, Any] | None]:
        """The call's site and its kept runners. It has none under a transformation, or with an unhashable argument."""
        described = [abstract_array(leaf) if _sites.is_array(leaf) else (type(leaf), leaf) for leaf in leaves]
        if not tracing.is_top_level() or not all(
            isinstance(leaf, Hashable) or _sites.is_array(leaf) for leaf in leaves
        ):
            return Site.of(self._operation, tree, leaves), None
        key: Any = tree, tuple(described), tracing.context_key()
        with self._lock:
            entry = self._compiled.pop(key, None)
            if entry is None:
                entry = _TunedCall(Site.of(self._operation, tree, leaves), {})
            self._compiled[key] = entry
            while len(self._compiled) > self._operation.engine.cache_size_limit:
                self._compiled.popitem(last=False)
        return entry

    def _perfkit_site(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Site:
        """The site of a call with these arguments. The shipped kernels have this method too."""
        return Site.of_call(self._operation, args, kwargs)

    def _perfkit_fingerprint(self) -> Any:
        """What a step that calls it depends on, besides its records."""
        operation = self._operation
        options = operation.options
        placement = options.in_shardings, options.out_shardings, str(options.device)
        grid = {name: str(values) if isinstance(values, range) else values for name, values in self._grid.items()}
        return (
            operation.fn,
            grid,
            self._defaults,
            options.sample_num,
            placement,
            operation.cache_key,
            operation.check,
            operation.checked_against,
        )

    def __get__(self, instance: object, owner: type | None = None) -> Any:
        if instance is None:
            return self
        return types.MethodType(self, instance)

    def __deepcopy__(self, memo: dict[int, Any]) -> Self:
        return self

    def __reduce__(self) -> Any:
        name = getattr(self, "__qualname__", "")
        operation = self._operation
        if treedefs.look_up(self.__module__, name) is self:
            return name
        parts = self._grid, operation.engine, operation.options, operation.cache_key, operation.check
        return type(self), (operation.fn, *parts)

    def __repr__(self) -> str:
        return f"<perfkit.autotune {self._operation.name}>"


def _has_live_objects(*trees: Any) -> bool:
    """Whether the arguments hold NNX objects or variables. `jax.jit` would drop what the function writes to them."""

    def is_live(node: Any) -> bool:
        return nnx.is_object_type(type(node)) or nnx.is_variable_type(type(node))

    return any(map(is_live, jax.tree.leaves(trees, is_leaf=is_live)))


def timing_results_of(site: Site) -> list[tuple[int, TimingResult]]:
    """The `(grid index, TimingResult)` pairs in a call's record, fastest first. In a tie the winner leads."""
    outcome = _selection.outcome_of(site)
    ranking = sorted(outcome.ranking(), key=lambda label: (outcome.trials[label].seconds, label != outcome.winner))
    results = []
    for label in ranking:
        entrant = site.field.find(label)
        if entrant is not None:
            trial = outcome.trials[label]
            results.append((entrant.position, TimingResult(dict(entrant.config), trial.seconds, trial.std)))
    return results
