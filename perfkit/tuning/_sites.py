"""A tunable operation, and one call of it without the data.

What surrounds a tunable call in this thread: the step that is being traced, overlays, and recording.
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

_MAX_KEY_LENGTH = 400


@dataclass(frozen=True, kw_only=True, eq=False)
class Operation:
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

    @functools.cached_property
    def id(self) -> str:
        """Not made before the first call, as the functions that `fn` names may be defined after it."""
        version = self.version or hash_text(function_identity(self.fn) + self.checked_against)[:16]
        return f"{self.name}@{version}{'' if self.cache_key is None else f'/{self.cache_key}'}{'?' * (not self.check)}"


@dataclass(frozen=True, kw_only=True, eq=False)
class Site:
    operation: Operation
    tree: Any  # Of `(args, kwargs)`.
    leaves: tuple[Any, ...]  # A `ShapeDtypeStruct` for each array. The others are static.
    device: str  # Its kind.
    platform: str
    is_attached: bool
    location: Any  # One of its devices.
    backward: bool  # Whether it is differentiated.
    axes: Mapping[Any, int]
    varying: tuple[bool, ...]  # For each array, whether it differs between the devices of a `shard_map`.
    mesh: Any  # With devices if it is set, or else abstract.
    settings: Mapping[str, Any]

    @staticmethod
    def of(operation: Operation, tree: Any, leaves: Sequence[Any]) -> "Site":
        described = tuple(abstract_array(leaf) if is_array(leaf) else leaf for leaf in leaves)
        concrete = tracing.concrete_mesh()
        device = operation.options.chosen_device() or _device_of(described, concrete)
        return Site(
            operation=operation,
            tree=tree,
            leaves=described,
            device=device.device_kind,
            platform=device.platform,
            is_attached=backends.is_attached(device),
            location=device,
            backward=tracing.is_differentiating(),
            axes=tracing.named_axes(),
            varying=tuple(arrays.varies(leaf) for leaf in leaves if is_array(leaf)),
            mesh=jax.sharding.get_abstract_mesh() if concrete is None or tracing.named_axes() else concrete,
            settings=tracing.thread_settings(),
        )

    @staticmethod
    def of_call(operation: Operation, args: tuple[Any, ...], kwargs: dict[str, Any]) -> "Site":
        leaves, tree = jax.tree.flatten((args, kwargs))
        return Site.of(operation, tree, leaves)

    @functools.cached_property
    def field(self) -> Field:
        return self.operation.field_for(self)

    @functools.cached_property
    def positions(self) -> list[int]:
        """Of the arrays among the leaves."""
        return [n for n, leaf in enumerate(self.leaves) if isinstance(leaf, jax.ShapeDtypeStruct)]

    def arguments(self, values: Sequence[Any] | None = None) -> tuple[tuple[Any, ...], dict[str, Any]]:
        """With `values` for its arrays, or else abstract."""
        leaves = list(self.leaves)
        for position, value in zip(self.positions, values or (), strict=bool(values)):
            leaves[position] = value
        return self.tree.unflatten(leaves)

    @property
    def summary(self) -> str:
        return textwrap.shorten(", ".join(_leaf_text(self.leaves[n]) for n in self.positions), 80, placeholder=" ...")

    @functools.cached_property
    def call_key(self) -> str:
        """A Python float counts only by its type, so that a changing rate or scale causes no new search.

        Zero stands apart, as it hides from the check whatever it multiplies.
        """
        options = self.operation.options
        parts = [", ".join(map(_leaf_text, self.leaves))]
        if not self.mesh.empty:
            parts.append(f"on {describe_axes(self.mesh)}")
        if precision := self.settings.get("jax_default_matmul_precision") or jax.config.jax_default_matmul_precision:
            parts.append(f"at precision {precision}")
        paths = [jax.tree_util.keystr(path) for path, _ in jax.tree.leaves_with_path(self.tree.unflatten(self.leaves))]
        placed = [str(getattr(s, "spec", "")) for s in jax.tree.leaves((options.in_shardings, options.out_shardings))]
        hidden = hash_text(ascii([parts, paths, _node_texts(self.tree), placed]))[:12]
        return f"{' '.join(parts)[:_MAX_KEY_LENGTH]} #{hidden}"

    @functools.cached_property
    def key(self) -> str:
        return record_key(self.device, self.operation.id, self.call_key)


def record_key(device: str, op_id: str, call_key: str) -> str:
    return _text.digest_of("tuning", device, op_id, call_key)


def is_array(leaf: Any) -> bool:
    return isinstance(leaf, arrays.ARRAY_TYPES) and not isinstance(leaf, jax.Ref)


def arrays_in(*trees: Any) -> list[Any]:
    return list(filter(is_array, jax.tree.leaves(trees)))


def abstract_array(leaf: Any) -> jax.ShapeDtypeStruct:
    aval, sharding = arrays.abstract_value(leaf), placement_of(leaf)
    if sharding is None and any(aval.sharding.spec.partitions):  # A tracer on Explicit axes.
        sharding = canonical_sharding(aval.sharding)
    return jax.ShapeDtypeStruct(aval.shape, aval.dtype, weak_type=aval.weak_type, sharding=sharding)


def _device_of(leaves: Sequence[Any], mesh: Any) -> Any:
    for leaf in leaves:
        if isinstance(leaf, jax.ShapeDtypeStruct) and leaf.sharding and has_devices(leaf.sharding):
            return next(iter(leaf.sharding.device_set))
    return (tracing.unattached_device() or default_device()) if mesh is None else mesh.devices.flat[0]


def _leaf_text(leaf: Any) -> str:
    if not isinstance(leaf, jax.ShapeDtypeStruct):
        return "float" if isinstance(leaf, float) and leaf != 0 else stable_text(leaf)
    text = f"{leaf.dtype}[{','.join(map(str, leaf.shape))}]"
    if isinstance(leaf.sharding, NamedSharding) and any(parts := leaf.sharding.spec.partitions):
        return f"{text} split {parts} over {describe_axes(leaf.sharding.mesh)}"
    return text


def _node_texts(tree: Any) -> list[str]:
    """The types in a pytree, and what those that are no plain containers hold statically."""
    if (node := tree.node_data()) is None:
        return []
    own = node[0].__name__ + ("" if node[0] in (tuple, list, dict) else stable_text(node[1]))
    return [own, *(text for child in tree.children() for text in _node_texts(child))]


RECORD_VARIABLE = "PERFKIT_OPS_RECORD"
_MAX_RECORDED = 10_000


class Decision(NamedTuple):
    site: Site
    candidate: Candidate


@dataclass(kw_only=True)
class Scope:
    """One trace's rules for tunable calls, and what was decided for each, by its record's key."""

    tunes_on_first_use: bool = False
    deadline: Deadline | None = None  # Set if every call is to be tuned.
    pins: Mapping[str, str] = field(default_factory=dict)  # Labels, which go before records.
    shards: Mapping[int, int] = field(default_factory=dict)  # Into how many parts a batch of so many rows is split.
    script: Mapping[str, list[str]] = field(default_factory=dict)  # An earlier trace's `labels`, to repeat them.
    is_trial: bool = False
    labels: dict[str, list[str]] = field(default_factory=dict)  # What each of the calls with one key got, in order.
    decisions: dict[str, Decision] = field(default_factory=dict)


class _ThreadScopes(threading.local):
    def __init__(self) -> None:
        self.scope: Scope | None = None
        self.overlays: list[tuple[Mapping[str, Config], contextlib.ExitStack]] = []
        self.recordings = 0


_thread = _ThreadScopes()
_epochs: dict[frozenset[tuple[str, str]], int] = {}
recorded_sites: dict[str, Site] = {}


def current_scope() -> Scope | None:
    return _thread.scope


@contextlib.contextmanager
def in_scope(scope: Scope) -> Iterator[None]:
    outer, _thread.scope = _thread.scope, scope
    try:
        yield
    finally:
        _thread.scope = outer


@contextlib.contextmanager
def untuned() -> Iterator[None]:
    """For a step that is traced as part of something else, whose rules hold if it has any."""
    scope = _thread.scope
    with in_scope(Scope() if scope is None else scope):
        yield


def has_own_epoch() -> bool:
    """Whether an overlay or a recording is why compiled functions are prepared again."""
    return bool(_thread.overlays or _thread.recordings)


def overlay_config(key: str) -> Config | None:
    return _thread.overlays[-1][0].get(key) if _thread.overlays else None


def push_overlay(configs: Mapping[str, Config]) -> None:
    """Functions that are compiled already compile again under it, once for each distinct content."""
    merged = {**(_thread.overlays[-1][0] if _thread.overlays else {}), **configs}
    stack = contextlib.ExitStack()
    content = frozenset((key, candidate_of(config).label) for key, config in merged.items())
    if merged:
        is_fresh = _thread.recordings or _thread.scope is not None
        stack.enter_context(
            tracing.in_epoch(tracing.new_epoch() if is_fresh else _epochs.setdefault(content, tracing.new_epoch()))
        )
    _thread.overlays.append((merged, stack))


def pop_overlay() -> None:
    _thread.overlays.pop()[1].close()


@contextlib.contextmanager
def record() -> Iterator[None]:
    """Note each tunable call that this thread makes, for `autotune_recorded`.

    Shapes are kept, never arrays. Jitted functions are traced again within the block, so that their calls are seen.
    `PERFKIT_OPS_RECORD=1` records everywhere.
    """
    _thread.recordings += 1
    try:
        with tracing.fresh_trace_caches():
            yield
    finally:
        _thread.recordings -= 1


def is_recording() -> bool:
    return bool(_thread.recordings or parse_switch(os.environ.get(RECORD_VARIABLE, "")))


def record_site(site: Site) -> None:
    if site.key not in recorded_sites and len(recorded_sites) >= _MAX_RECORDED:
        raise ValueError(f"{_MAX_RECORDED:,} distinct calls are recorded, which is the limit. Run autotune_recorded.")
    if site.key not in recorded_sites or site.backward:
        recorded_sites[site.key] = site
