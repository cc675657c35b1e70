"""A tunable operation, one call of it without the data, and what surrounds that call in this thread.

A `Site` describes a call by its shapes, shardings and JAX's context, and gives the key of its record. The thread adds
three things: the `Scope` of the step that is being traced, overlays that impose configs, and whether calls are being
recorded. `_selection.py` turns all of them into a choice.
"""

import contextlib
import dataclasses
import functools
import os
import textwrap
import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import jax
from jax.sharding import NamedSharding

from perfkit import _text
from perfkit._compat import arrays, backends, tracing
from perfkit._text import hash_text, parse_switch
from perfkit.distributed import canonical_sharding, default_device, describe_axes, has_devices, placement_of
from perfkit.timing import Deadline
from perfkit.tuning._candidates import Candidate, Config, Field, candidate_of, function_identity, stable_text
from perfkit.tuning._options import CallOptions, EngineOptions

RECORD_VARIABLE = "PERFKIT_OPS_RECORD"
_MAX_RECORDED = 10_000
_MAX_KEY_LENGTH = 400

recorded_sites: dict[str, "Site"] = {}  # By their keys. `record` fills it.
_epochs: dict[frozenset[tuple[str, str]], int] = {}  # By an overlay's content, as pairs of a key and a label.


@dataclass(frozen=True, kw_only=True, eq=False)
class Operation:
    """A function with hyperparameters to tune: a shipped kernel, or one that `autotune` wraps."""

    name: str
    fn: Callable[..., Any]  # Takes a config as keyword arguments.
    field_for: Callable[["Site"], Field]
    engine: EngineOptions = dataclasses.field(default_factory=EngineOptions)
    options: CallOptions = dataclasses.field(default_factory=CallOptions)
    check: bool = True
    cache_key: str | None = None
    checked_against: str = ""  # Its defaults, and the number of its example arrays.
    # The rest is for the shipped kernels, which tune only when asked.
    version: str | None = None  # In place of a digest of the code.
    reference: Config | None = None  # For when every candidate fails.
    batched: tuple[int, ...] = ()  # The positions of the arguments that have a leading batch axis.

    @property
    def is_kernel(self) -> bool:
        """Whether it is a shipped kernel, and not a user's function."""
        return self.reference is not None

    @functools.cached_property
    def id(self) -> str:
        """The name and a digest of the code, as records hold them.

        It is not made before the first call, as the functions that `fn` names may be defined after it.
        """
        version = self.version
        if not version:
            version = hash_text(function_identity(self.fn) + self.checked_against)[:16]
        text = f"{self.name}@{version}"
        if self.cache_key is not None:
            text += f"/{self.cache_key}"
        if not self.check:
            text += "?"
        return text


@dataclass(frozen=True, kw_only=True, eq=False)
class Site:
    """One call of an operation without its data: all that it takes to trace that call again elsewhere."""

    operation: Operation
    tree: Any  # Of `(args, kwargs)`.
    leaves: tuple[Any, ...]  # A `ShapeDtypeStruct` for each array. The others are static.
    device: str  # Its kind.
    platform: str
    is_attached: bool  # False when compiling ahead for a device that this machine lacks.
    location: Any  # One of its devices.
    backward: bool  # Whether it is differentiated.
    axes: Mapping[Any, int]  # The sizes of the axes that `vmap` or `shard_map` has named.
    varying: tuple[bool, ...]  # For each array, whether it differs between the devices of a `shard_map`.
    mesh: Any  # With devices if it is set, or else abstract.
    settings: Mapping[str, Any]  # JAX's settings that the calling thread has overridden.

    @staticmethod
    def of(operation: Operation, tree: Any, leaves: Sequence[Any]) -> "Site":
        """The site of a call, in the current JAX context, whose `(args, kwargs)` flatten to `tree` and `leaves`."""
        described = tuple(abstract_array(leaf) if is_array(leaf) else leaf for leaf in leaves)
        concrete = tracing.concrete_mesh()
        device = operation.options.chosen_device()
        if device is None:
            device = _device_of(described, concrete)
        axes = tracing.named_axes()
        mesh: Any = concrete
        if concrete is None or axes:
            mesh = jax.sharding.get_abstract_mesh()
        return Site(
            operation=operation,
            tree=tree,
            leaves=described,
            device=device.device_kind,
            platform=device.platform,
            is_attached=backends.is_attached(device),
            location=device,
            backward=tracing.is_differentiating(),
            axes=axes,
            varying=tuple(arrays.varies(leaf) for leaf in leaves if is_array(leaf)),
            mesh=mesh,
            settings=tracing.thread_settings(),
        )

    @staticmethod
    def of_call(operation: Operation, args: tuple[Any, ...], kwargs: dict[str, Any]) -> "Site":
        """The site of a call with these arguments, in the current JAX context."""
        leaves, tree = jax.tree.flatten((args, kwargs))
        return Site.of(operation, tree, leaves)

    @functools.cached_property
    def field(self) -> Field:
        """The candidates for this call."""
        return self.operation.field_for(self)

    @functools.cached_property
    def positions(self) -> list[int]:
        """The positions of the arrays among the leaves."""
        return [n for n, leaf in enumerate(self.leaves) if isinstance(leaf, jax.ShapeDtypeStruct)]

    def arguments(self, values: Sequence[Any] | None = None) -> tuple[tuple[Any, ...], dict[str, Any]]:
        """The call's `(args, kwargs)`, with `values` for its arrays, or else with abstract ones."""
        leaves = list(self.leaves)
        if values:
            for position, value in zip(self.positions, values, strict=True):
                leaves[position] = value
        return self.tree.unflatten(leaves)

    @property
    def summary(self) -> str:
        """The arrays' types, short enough for a progress bar."""
        return textwrap.shorten(", ".join(_leaf_text(self.leaves[n]) for n in self.positions), 80, placeholder=" ...")

    @functools.cached_property
    def call_key(self) -> str:
        """The signature as text: a readable part, and a digest of all of it.

        A Python float counts only by its type, so that a changing rate or scale causes no new search. Zero stands
        apart, as it hides from the check whatever it multiplies.
        """
        options = self.operation.options
        parts = [", ".join(map(_leaf_text, self.leaves))]
        if not self.mesh.empty:
            parts.append(f"on {describe_axes(self.mesh)}")
        precision = self.settings.get("jax_default_matmul_precision") or jax.config.jax_default_matmul_precision
        if precision:
            parts.append(f"at precision {precision}")
        paths = [jax.tree_util.keystr(path) for path, _ in jax.tree.leaves_with_path(self.tree.unflatten(self.leaves))]
        placed = [str(getattr(s, "spec", "")) for s in jax.tree.leaves((options.in_shardings, options.out_shardings))]
        digest = hash_text(ascii([parts, paths, _node_texts(self.tree), placed]))[:12]
        return f"{' '.join(parts)[:_MAX_KEY_LENGTH]} #{digest}"

    @functools.cached_property
    def key(self) -> str:
        """The key of this call's record."""
        return record_key(self.device, self.operation.id, self.call_key)


def record_key(device: str, op_id: str, call_key: str) -> str:
    """The key of the record for one kind of device, one operation and one signature."""
    return _text.digest_of("tuning", device, op_id, call_key)


def is_array(leaf: Any) -> bool:
    """Whether a leaf is traced, and not static."""
    return isinstance(leaf, arrays.ARRAY_TYPES) and not isinstance(leaf, jax.Ref)


def arrays_in(*trees: Any) -> list[Any]:
    """The leaves of `trees` that are arrays."""
    return list(filter(is_array, jax.tree.leaves(trees)))


def abstract_array(leaf: Any) -> jax.ShapeDtypeStruct:
    """The shape, dtype and sharding of an array or a tracer."""
    aval = arrays.abstract_value(leaf)
    sharding = placement_of(leaf)
    if sharding is None and any(aval.sharding.spec.partitions):  # A tracer on Explicit axes.
        sharding = canonical_sharding(aval.sharding)
    return jax.ShapeDtypeStruct(aval.shape, aval.dtype, weak_type=aval.weak_type, sharding=sharding)


def _device_of(leaves: Sequence[Any], mesh: Any) -> Any:
    for leaf in leaves:
        if isinstance(leaf, jax.ShapeDtypeStruct) and leaf.sharding and has_devices(leaf.sharding):
            return next(iter(leaf.sharding.device_set))
    if mesh is not None:
        return mesh.devices.flat[0]
    return tracing.unattached_device() or default_device()


def _leaf_text(leaf: Any) -> str:
    if isinstance(leaf, float) and leaf != 0:
        return "float"
    if not isinstance(leaf, jax.ShapeDtypeStruct):
        return stable_text(leaf)
    text = f"{leaf.dtype}[{','.join(map(str, leaf.shape))}]"
    if isinstance(leaf.sharding, NamedSharding):
        partitions = leaf.sharding.spec.partitions
        if any(partitions):
            return f"{text} split {partitions} over {describe_axes(leaf.sharding.mesh)}"
    return text


def _node_texts(tree: Any) -> list[str]:
    """The type of each node in a pytree, with its static data unless it is a plain container."""
    node = tree.node_data()
    if node is None:
        return []
    node_type, static_data = node
    own = node_type.__name__
    if node_type not in (tuple, list, dict):
        own += stable_text(static_data)
    texts = [own]
    for child in tree.children():
        texts += _node_texts(child)
    return texts


class Decision(NamedTuple):
    """The candidate that a call got in a trace."""

    site: Site
    candidate: Candidate


@dataclass(kw_only=True)
class Scope:
    """One trace's rules for tunable calls, and what was decided for each, by its record's key."""

    tunes_on_first_use: bool = False
    deadline: Deadline | None = None  # Set if every call is to be tuned.
    pins: Mapping[str, str] = field(
        default_factory=dict
    )  # The labels that calls must take, whatever their records say.
    shards: Mapping[int, int] = field(default_factory=dict)  # Into how many parts a batch of so many rows is split.
    script: Mapping[str, list[str]] = field(default_factory=dict)  # An earlier trace's `labels`, to repeat them.
    is_trial: bool = False  # Set within a search, where a nested tunable call starts none of its own.
    labels: dict[str, list[str]] = field(default_factory=dict)  # What each of the calls with one key got, in order.
    decisions: dict[str, Decision] = field(default_factory=dict)


class _Overlay(NamedTuple):
    """Configs that are imposed on calls."""

    configs: Mapping[str, Config]  # By the keys of their records, with those of the enclosing overlays.
    epoch: contextlib.ExitStack  # Closing it returns to the earlier trace caches.


class _ThreadScopes(threading.local):
    """What surrounds the tunable calls of one thread."""

    def __init__(self) -> None:
        self.scope: Scope | None = None
        self.overlays: list[_Overlay] = []
        self.recordings = 0


_thread = _ThreadScopes()


def current_scope() -> Scope | None:
    """The scope of the trace that this thread is in, or None."""
    return _thread.scope


@contextlib.contextmanager
def in_scope(scope: Scope) -> Iterator[None]:
    """Apply `scope` to the tunable calls that this thread makes within the block."""
    outer = _thread.scope
    _thread.scope = scope
    try:
        yield
    finally:
        _thread.scope = outer


@contextlib.contextmanager
def untuned() -> Iterator[None]:
    """Start no search within the block, unless an enclosing scope asks for one.

    It is for a step that is traced as part of something else.
    """
    scope = _thread.scope
    with in_scope(Scope() if scope is None else scope):
        yield


def has_own_epoch() -> bool:
    """Whether an overlay or a recording is active, which makes compiled functions trace again."""
    return bool(_thread.overlays or _thread.recordings)


def overlay_config(key: str) -> Config | None:
    """The config that an overlay imposes on the call with this record key, or None."""
    if not _thread.overlays:
        return None
    return _thread.overlays[-1].configs.get(key)


def push_overlay(configs: Mapping[str, Config]) -> None:
    """Impose `configs`, by record key, on this thread's calls until `pop_overlay`.

    Functions that are compiled already compile again under it, once for each distinct content.
    """
    merged = dict(configs)
    if _thread.overlays:
        merged = {**_thread.overlays[-1].configs, **configs}
    stack = contextlib.ExitStack()
    if merged:
        content = frozenset((key, candidate_of(config).label) for key, config in merged.items())
        epoch = tracing.new_epoch()
        # A recording or a scope must see every call, so it cannot reuse the traces of an equal overlay.
        if not _thread.recordings and _thread.scope is None:
            epoch = _epochs.setdefault(content, epoch)
        stack.enter_context(tracing.in_epoch(epoch))
    _thread.overlays.append(_Overlay(merged, stack))


def pop_overlay() -> None:
    """Undo the latest `push_overlay`."""
    _thread.overlays.pop().epoch.close()


@contextlib.contextmanager
def record() -> Iterator[None]:
    """Record each tunable call that this thread makes within the block, for `autotune_recorded`.

    Shapes are kept, never arrays. Jitted functions are traced again within the block, so that their calls are seen.
    `PERFKIT_OPS_RECORD=1` records everywhere.

    Returns:
        A context manager.

    Raises:
        ValueError: At a call, if 10,000 distinct calls are recorded already.

    Example:
        >>> import jax.numpy as jnp
        >>> import perfkit
        >>> from perfkit import tuning
        >>> @perfkit.autotune(hyperparams={"by_sum": [False]})
        ... def double(x, by_sum=False):
        ...     return x + x if by_sum else 2 * x
        >>> with tuning.record():
        ...     _ = double(jnp.arange(4.0))
        >>> result = tuning.autotune_recorded(tuning.ConfigSelectorChain(tuning.ConfigCache()))
        >>> result.entries[-1].cfg
        {'by_sum': False}
    """
    _thread.recordings += 1
    try:
        with tracing.fresh_trace_caches():
            yield
    finally:
        _thread.recordings -= 1


def is_recording() -> bool:
    """Whether this thread's tunable calls are to be recorded."""
    return bool(_thread.recordings or parse_switch(os.environ.get(RECORD_VARIABLE, "")))


def record_site(site: Site) -> None:
    """Keep a call for `autotune_recorded`. A differentiated call replaces an equal one that is not."""
    if site.key not in recorded_sites and len(recorded_sites) >= _MAX_RECORDED:
        raise ValueError(f"{_MAX_RECORDED:,} distinct calls are recorded, which is the limit. Run autotune_recorded.")
    if site.key not in recorded_sites or site.backward:
        recorded_sites[site.key] = site
