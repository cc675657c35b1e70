"""`autotune` and `FNAutotuner`."""

from __future__ import annotations

import dataclasses
import functools
import threading
import types
from collections import OrderedDict
from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Generic, ParamSpec, Self, TypeVar, overload

import jax

from perfkit._checks import check_choice
from perfkit._compat import nnx, tracing, treedefs
from perfkit.fingerprint import unwatched
from perfkit.state import positional_names
from perfkit.tuning import _candidates, _selection, _sites
from perfkit.tuning._candidates import Candidate, Field, Grid, candidate_of, field_of, grid_defaults, parse_grid
from perfkit.tuning._options import CallOptions, EngineOptions
from perfkit.tuning._programs import make_runner
from perfkit.tuning._sites import Operation, Site, abstract_array

P = ParamSpec("P")
R = TypeVar("R")
ENGINE_OPTIONS = tuple(option.name for option in dataclasses.fields(EngineOptions))
CALL_OPTIONS = tuple(option.name for option in dataclasses.fields(CallOptions))


class Tunable(Generic[P, R]):
    """A function whose hyperparameters are chosen by measurement, for each signature.

    Attributes:
        optimal_hyperparams: The winner for the latest call, or `{}` if it had none.
        timing_results: That call's `(grid index, TimingResult)` pairs, fastest first.
    """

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
        self._grid, self._parameters = parse_grid(hyperparams), positional_names(fn)
        self._defaults = grid_defaults(fn, self._grid)
        self._fields: dict[frozenset[str], Field] = {}
        self._field(self._grid, options.sample_num)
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
        self._latest: list[Site] = []
        self._lock = threading.Lock()
        self._compiled: OrderedDict[Hashable, tuple[Site, dict[str, Any]]] = OrderedDict()

    @property
    def optimal_hyperparams(self) -> dict[str, Any]:
        for site in self._latest:
            winner = _selection.outcome_of(site).winner
            for candidate in *site.field.entrants, site.field.default:
                if candidate.label == winner:
                    return dict(candidate.config)
        return {}

    @property
    def timing_results(self) -> list[tuple[int, TimingResult]]:
        return timing_results_of(self._latest[0]) if self._latest else []

    def _open(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Grid:
        """The part of the grid that the caller has not fixed."""
        given = {*self._parameters[: len(args)], *kwargs}
        return {name: values for name, values in self._grid.items() if name not in given}

    def _field_for(self, site: Site) -> Field:
        return self._field(self._open(*site.arguments()), site.operation.options.sample_num)

    def _field(self, grid: Grid, sample: int | None) -> Field:
        if (names := frozenset(grid)) not in self._fields:
            self._fields[names] = field_of(grid, self._defaults, sample)
        return self._fields[names]

    def __call__(self, /, *args: P.args, **kwargs: P.kwargs) -> R:
        operation = self._operation
        if not self._open(args, kwargs) and not operation.options.places():
            return operation.fn(*args, **kwargs)
        with unwatched():
            leaves, tree = jax.tree.flatten((args, kwargs))
            values = list(filter(_sites.is_array, leaves))
            site, runners = self._site(tree, leaves)
            chosen = _selection.decide(site, values) if site.field.default.config else site.field.default
            self._latest[:] = [site]
        if not (operation.options.places() or runners is not None) or _has_live_objects(args, kwargs):
            return operation.fn(*args, **kwargs, **chosen.config)
        runners = {} if runners is None else runners
        if chosen.label not in runners:
            runners[chosen.label] = make_runner(site, chosen.config)
        return runners[chosen.label](values)

    def _site(self, tree: Any, leaves: Sequence[Any]) -> tuple[Site, dict[str, Any] | None]:
        """Outside any transformation also its compiled configs, which are kept."""
        described = [abstract_array(leaf) if _sites.is_array(leaf) else (type(leaf), leaf) for leaf in leaves]
        if not tracing.is_top_level() or not all(
            isinstance(leaf, Hashable) or _sites.is_array(leaf) for leaf in leaves
        ):
            return Site.of(self._operation, tree, leaves), None
        key: Any = tree, tuple(described), tracing.context_key()
        with self._lock:
            self._compiled[key] = entry = self._compiled.pop(key, None) or (Site.of(self._operation, tree, leaves), {})
            while len(self._compiled) > self._operation.engine.cache_size_limit:
                self._compiled.popitem(last=False)
        return entry

    def _perfkit_site(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Site:
        return Site.of_call(self._operation, args, kwargs)

    def _perfkit_fingerprint(self) -> Any:
        """What a step that calls it depends on, besides its records."""
        operation, options = self._operation, self._operation.options
        placement = options.in_shardings, options.out_shardings, str(options.device)
        grid = {name: values if isinstance(values, tuple) else str(values) for name, values in self._grid.items()}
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
        return self if instance is None else types.MethodType(self, instance)

    def __deepcopy__(self, memo: dict[int, Any]) -> Self:
        return self

    def __reduce__(self) -> Any:
        name, operation = getattr(self, "__qualname__", ""), self._operation
        if treedefs.look_up(self.__module__, name) is self:
            return name
        parts = self._grid, operation.engine, operation.options, operation.cache_key, operation.check
        return type(self), (operation.fn, *parts)

    def __repr__(self) -> str:
        return f"<perfkit.autotune {self._operation.name}>"


def _has_live_objects(*trees: Any) -> bool:
    """`jax.jit` would drop what the function writes to them."""

    def is_live(node: Any) -> bool:
        return nnx.is_object_type(type(node)) or nnx.is_variable_type(type(node))

    return any(map(is_live, jax.tree.leaves(trees, is_leaf=is_live)))


def timing_results_of(site: Site) -> list[tuple[int, TimingResult]]:
    outcome = _selection.outcome_of(site)
    entrants: list[Candidate] = list(filter(None, map(site.field.find, outcome.ranking())))
    entrants.sort(key=lambda entrant: (outcome.trials[entrant.label].seconds, entrant.label != outcome.winner))
    return [(c.position, TimingResult(dict(c.config), *outcome.trials[c.label][:2])) for c in entrants]


def check_option_names(options: dict[str, Any], names: Sequence[str], taker: str) -> dict[str, Any]:
    for name in options.keys() - set(names):
        raise TypeError(f"{taker} has no option {name!r}. It takes {', '.join(names)}.")
    return options


@overload
def autotune(fn: Callable[P, R], /, **options: Any) -> Tunable[P, R]: ...
@overload
def autotune(fn: None = None, /, **options: Any) -> Callable[[Callable[P, R]], Tunable[P, R]]: ...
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
        fn: The function. Arguments that are not arrays are static.
        hyperparams: Candidates by keyword. A list, tuple or range holds several, and anything else is one.
        cache_key: Keeps this function's records apart from those of an equal one.
        check: Whether a candidate must match the results of the function's defaults.
        **options: Those of `FNAutotuner`, and:
            `max_workers`, how many candidates compile at once, up to the number of cores;
            `in_shardings`, `out_shardings` and `device`, where trials and calls run;
            `example_args` and `example_kws`, typical arrays, which trials take in place of made-up ones;
            `sample_num`, the size of a seeded sample of the grid;
            `event_filter_regex`, in place of `profiler_event_regex`;
            `timeout`, the seconds that one search may take.

    Raises:
        TuningError: At a call, if the default and every candidate fail.
    """
    check_option_names(options, (*ENGINE_OPTIONS, *CALL_OPTIONS), "autotune")
    engine = EngineOptions(**{name: value for name, value in options.items() if name in ENGINE_OPTIONS})
    call = CallOptions(**{name: value for name, value in options.items() if name in CALL_OPTIONS})
    grid = None if hyperparams is None else parse_grid(hyperparams)

    def wrap(wrapped: Callable[P, R]) -> Tunable[P, R]:
        return Tunable(wrapped, grid, engine, call, cache_key, check)

    return wrap if fn is None else wrap(fn)


@dataclass(frozen=True)
class TimingResult:
    """A candidate's seconds for one call, without outliers."""

    hyperparams: dict[str, Any]
    t_mean: float
    t_std: float
