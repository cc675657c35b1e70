"""The private layout of NNX objects and variables.

`nnx.split` and `nnx.merge` are too slow to run in every call of a step, so perfkit reads and writes the slots of
variables and the dictionaries of objects itself. Nothing here imports Flax before the user has.
"""

import contextlib
import functools
import sys
import threading
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import starmap
from operator import attrgetter
from typing import Any

_STATE = "_pytree__state"
_DATA_FLAGS = "_pytree__nodes"
_USUAL_METADATA = {"eager_sharding": True, "hijax": False, "ref": False}
_patching = threading.RLock()

get_value = attrgetter("_raw_value")
get_metadata = attrgetter("_var_metadata")


def values(variables: Sequence[Any]) -> list[Any]:
    """The variables' values, without running their hooks."""
    return [variable._raw_value for variable in variables]  # Twice as fast as mapping `get_value`.


def metadata(variables: Sequence[Any]) -> list[dict[str, Any]]:
    """Each variable's own dictionary of metadata."""
    return [variable._var_metadata for variable in variables]


def holds_a_ref(metadata: Any) -> bool:
    """Whether the variable with this metadata keeps its value in a `jax.Ref`."""
    return dict(metadata)["ref"]


def unusual_metadata(metadata: Any) -> dict[str, Any]:
    """The metadata, given as a dictionary or its items, without the entries that every variable has."""
    return {name: value for name, value in dict(metadata).items() if _USUAL_METADATA.get(name, ...) is not value}


class Constant:
    """Stands in for a variable, so that `get_value` also reads arrays that no variable holds."""

    __slots__ = ("_raw_value",)

    def __init__(self, value: Any) -> None:
        self._raw_value = value


def _is_subclass(cls: type, module: str, name: str) -> bool:
    base = getattr(sys.modules.get(module), name, None)
    return base is not None and issubclass(cls, base)


def is_object_type(cls: type) -> bool:
    """Whether it is a class of NNX objects: modules, optimizers, `Rngs` and so on."""
    return _is_subclass(cls, "flax.nnx.pytreelib", "Pytree")


def is_module_type(cls: type) -> bool:
    """Whether it is a subclass of `nnx.Module`."""
    return _is_subclass(cls, "flax.nnx.module", "Module")


def class_options(cls: type) -> dict[str, Any]:
    """What a subclass must be declared with to behave as `cls` does."""
    if not is_object_type(cls):
        return {}
    return {"pytree": cls._pytree__is_pytree}  # type: ignore[attr-defined]


def trace_level_errors() -> tuple[type[Exception], ...]:
    """What Flax raises when an object is changed inside a transformation that it was made outside of."""
    errors = sys.modules.get("flax.errors")
    if errors is None:
        return ()
    return (errors.TraceContextError,)


def is_variable_type(cls: type) -> bool:
    """Whether it is a subclass of `nnx.Variable`."""
    return _is_subclass(cls, "flax.nnx.variablelib", "Variable")


def is_statistic_type(cls: type) -> bool:
    """Whether it is a subclass of `nnx.BatchStat`."""
    return _is_subclass(cls, "flax.nnx", "BatchStat")


def is_random_state_type(cls: type) -> bool:
    """Whether `cls` is the variable of a random stream's key or count."""
    return _is_subclass(cls, "flax.nnx", "RngState")


def is_hijax_variable_type(cls: type) -> bool:
    """Whether it is a class of variables that JAX itself treats as mutable values."""
    return _is_subclass(cls, "flax.nnx.variablelib", "HijaxVariable")


def is_hijax_variable(value: Any) -> bool:
    """Whether a leaf that passes for an array is a hijax variable.

    Within a trace it is a tracer, which Flax still takes for a variable.
    """
    return "flax.nnx.variablelib" in sys.modules and isinstance(value, variable_type())


def from_hijax(variable: Any) -> Any:
    """An ordinary variable with the same contents, whose metadata says what it was."""
    plain = sys.modules["flax.nnx.variablelib"]._get_hijax_state(variable)
    set_metadata(plain, {**get_metadata(plain), "hijax": True})
    return plain


def was_hijax(metadata: Any) -> bool:
    """Whether the metadata is that of a variable made by `from_hijax`."""
    return dict(metadata).get("hijax", False)


def to_hijax(variable: Any) -> Any:
    """A hijax variable with the contents of an ordinary one."""
    return sys.modules["flax.nnx.variablelib"]._new_hijax_from_variable(variable)


def variable_type() -> Any:
    """`nnx.Variable`. Flax must be imported already."""
    return sys.modules["flax.nnx.variablelib"].Variable


@functools.cache
def _slot() -> Any:
    return vars(variable_type())["_raw_value"]


def set_values(variables: Iterable[Any], new_values: Iterable[Any]) -> None:
    """Writes the variables' slots directly, 16 times faster than `set_raw_value`. Spare values are ignored."""
    deque(starmap(_slot().__set__, zip(variables, new_values, strict=False)), maxlen=0)  # `zip` reuses one tuple.


def empty(variables: Iterable[Any]) -> None:
    """Take the values out of the variables. Raises `AttributeError` at the first that is empty already."""
    deque(starmap(_slot().__delete__, zip(variables)), maxlen=0)  # noqa: RUF058 - twice as fast as `map`


def fill_if_empty(variable: Any, value: Any) -> None:
    """Give the variable this value, unless it has one."""
    try:
        _slot().__get__(variable)
    except AttributeError:
        _slot().__set__(variable, value)


def waiting_when_empty(
    original: Callable[[Any, str], Any], filled: Callable[[], contextlib.AbstractContextManager[None]]
) -> Callable[[Any, str], Any]:
    """A `Variable.__getattr__` that reads the value of an empty variable within the context `filled`."""

    def read(variable: Any, name: str) -> Any:
        if name in object.__getattribute__(variable, "_var_metadata"):
            return original(variable, name)
        if name != "_raw_value":
            return getattr(variable._raw_value, name)
        with filled():
            return _slot().__get__(variable)

    return read


def take_cached_partial() -> None:
    """Discard the cache that `nnx.cached_partial` leaves for the transformation that it wraps.

    It fails unless that transformation takes the cache.
    """
    graphlib = sys.modules.get("flax.nnx.graphlib")
    if graphlib is not None:
        graphlib.GRAPH_CONTEXT.tmp_static_cache = None


def new_variable(cls: Any) -> Any:
    """A variable of this class with no value or metadata, made without running `__init__`."""
    return cls._new(None, {})


def empty_variable(cls: Any, metadata: dict[str, Any]) -> Any:
    """A variable with this metadata and no value, which is enough for NNX's filters."""
    return cls._new(None, metadata)


@contextlib.contextmanager
def without_eager_sharding() -> Iterator[set[tuple[str, tuple[int, ...]]]]:
    """Annotated variables are made as they are. Flax's own switch would stay in their metadata.

    Yields the `repr` of each annotation that Flax would have applied, with the shape that the layer saw. Those of
    optimizers are left out, since they see a stack of layers whole.
    """
    made: set[tuple[str, tuple[int, ...]]] = set()
    spmd = sys.modules.get("flax.core.spmd")
    if spmd is None:
        yield made
        return
    with _patching:
        original = spmd.shard_value
        thread = threading.get_ident()

        def shard_value(value: Any, out_sharding: Any, *args: Any, **kwargs: Any) -> Any:
            if threading.get_ident() != thread:
                return original(value, out_sharding, *args, **kwargs)
            variable = sys._getframe(1).f_locals.get("self")
            if not _is_subclass(type(variable), "flax.nnx", "OptState"):
                made.add((repr(out_sharding), tuple(getattr(value, "shape", ()))))
            return value

        vars(spmd)["shard_value"] = shard_value
        try:
            yield made
        finally:
            vars(spmd)["shard_value"] = original


def is_state(value: Any) -> bool:
    """Whether it is an `nnx.State` itself, all of which is in `entries_of`."""
    return type(value) is getattr(sys.modules.get("flax.nnx"), "State", None) and type(entries_of(value)) is dict


def entries_of(state: Any) -> dict[Any, Any]:
    """The dictionary inside an `nnx.State`."""
    return vars(state)["_mapping"]


def is_state_sharding(value: Any) -> bool:
    """Whether it is an `nnx.StateSharding`."""
    return _is_subclass(type(value), "flax.nnx", "StateSharding")


def set_metadata(variable: Any, metadata: dict[str, Any]) -> None:
    """Replace all the variable's metadata, without Flax's checks."""
    object.__setattr__(variable, "_var_metadata", metadata)


def check_mutable(live: Any) -> None:
    """Raise Flax's own error if `live` was made outside the transformation that is now running."""
    if is_variable_type(type(live)):
        live._check_can_update()
    else:
        live._check_valid_context(lambda: f"Cannot mutate '{type(live).__name__}' from different trace level")


def marks_data(live: Any) -> bool:
    """Whether the object tells data from static attributes. False for a class with `pytree=False`."""
    return live._pytree__is_pytree


def attributes(live: Any) -> list[tuple[str, Any, bool | None]]:
    """`(name, value, is_data)` in the order that NNX's transformations give them.

    `is_data` is None in a class with `pytree=False`, which marks nothing. Flax's own bookkeeping
    appears as plain tuples, which `set_attribute` converts back.
    """
    held = dict(vars(live))
    flags = live._pytree__nodes._mapping
    state = held[_STATE]
    held[_STATE] = state._initializing, state._is_setup
    held[_DATA_FLAGS] = tuple(sorted(flags.items()))
    marks = marks_data(live)
    order = _index_first if live._pytree__has_int_keys else None
    found: list[tuple[str, Any, bool | None]] = []
    for name in sorted(held, key=order):
        if name in (_STATE, _DATA_FLAGS):
            is_data = False
        elif marks:
            is_data = flags.get(name, False)
        else:
            is_data = None
        found.append((name, held[name], is_data))
    return found


def _index_first(name: str) -> tuple[int, int | str]:
    if name.isdecimal():
        return 0, int(name)
    return 1, name


def is_bookkeeping(name: str) -> bool:
    """Whether Flax adds an attribute of this name to every object."""
    return name in (_STATE, _DATA_FLAGS)


def unusual_bookkeeping(statics: dict[str, Any]) -> list[str]:
    """What Flax's bookkeeping says about an object beyond what its static attributes imply."""
    notes = [f"{name} is data" for name, is_data in statics[_DATA_FLAGS] if is_data and name in statics]
    notes.remove(f"{_STATE} is data")
    if any(statics[_STATE]):
        notes.append(f"state {statics[_STATE]}")
    return notes


def set_attribute(live: Any, name: str, value: Any) -> None:
    """Set an attribute that `attributes` gave, without Flax's checks."""
    if name == _STATE:
        value = sys.modules["flax.nnx.pytreelib"].PytreeState(*value)
    elif name == _DATA_FLAGS:
        value = type(type(live)._pytree__nodes)(dict(value), copy=False)
    vars(live)[name] = value
