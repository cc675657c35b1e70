"""Configs that are kept and applied by hand, with the interfaces of `ejkernel.ops`.

`autotune_recorded` tunes the calls that `record` has seen. Its result can be applied as an overlay, and a
`ConfigSelectorChain` looks a call's config up in the user's own stores. No other file depends on these.
"""

import contextlib
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Self

from perfkit import progress
from perfkit._checks import check_count
from perfkit.distributed import default_device
from perfkit.tuning import _selection, _sites
from perfkit.tuning._candidates import Candidate
from perfkit.tuning._sites import Site, recorded_sites
from perfkit.tuning._timing import RaceRules


@dataclass(frozen=True)
class Entry:
    """The config of one call, in an `AutotuningResult`.

    Args:
        op_id_v: Names the function and the version of its code.
        call_key: Describes the call's arguments.
        cfg: The keyword arguments to add to the call.

    Example:
        >>> from perfkit.tuning import Entry
        >>> Entry("double@1", "float32[4]", {"by_sum": True}).cfg
        {'by_sum': True}
    """

    op_id_v: str
    call_key: str
    cfg: Any


@dataclass(frozen=True)
class AutotuningResult:
    """Configs for one kind of device, as `autotune_recorded` returns them.

    As a context manager it applies them in this thread, also to functions that are compiled already. Inner ones win.

    Args:
        device: The kind of device, such as `"cpu"`.
        entries: The config of each call.

    Raises:
        ValueError: On entering it, if a config is not a mapping.

    Example:
        >>> from perfkit.tuning import AutotuningResult, Entry
        >>> result = AutotuningResult("cpu", [Entry("double@1", "float32[4]", {"by_sum": True})])
        >>> with result:  # Calls that match an entry take its config here.
        ...     result.as_overlay()
        {('cpu', 'double@1', 'float32[4]'): {'by_sum': True}}
    """

    device: str
    entries: Sequence[Entry]

    def as_overlay(self) -> dict[tuple[str, str, str], Any]:
        """The entries as a dictionary.

        Returns:
            Each config by `(device, op_id, call_key)`.
        """
        return {(self.device, entry.op_id_v, entry.call_key): entry.cfg for entry in self.entries}

    def __enter__(self) -> Self:
        overlay = self.as_overlay()
        for (_, op_id, _), config in overlay.items():
            if not isinstance(config, Mapping):
                raise ValueError(f"The config for {op_id} must map keywords to values, not be {config!r}.")
        _sites.push_overlay({_sites.record_key(*key): dict(config) for key, config in overlay.items()})
        return self

    def __exit__(self, *exception: object) -> None:
        _sites.pop_overlay()


class ConfigCache:
    """Configs in memory, by the kind of device, the operation and the call.

    Example:
        >>> from perfkit.tuning import ConfigCache
        >>> cache = ConfigCache()
        >>> cache.put("cpu", "double@1", "float32[4]", {"by_sum": True})
        >>> cache.get("cpu", "double@1", "float32[4]"), cache.size()
        ({'by_sum': True}, 1)
    """

    def __init__(self) -> None:
        self._configs: dict[tuple[str, str, str], Any] = {}

    def get(self, device: str, op_id: str, call_key: str) -> Any:
        """Look a config up.

        Args:
            device: The kind of device.
            op_id: Names the function and the version of its code.
            call_key: Describes the call's arguments.

        Returns:
            The config, or None.
        """
        return self._configs.get((device, op_id, call_key))

    def put(self, device: str, op_id: str, call_key: str, cfg: Any) -> None:
        """Keep a config, in place of any with the same keys.

        Args:
            device: The kind of device.
            op_id: Names the function and the version of its code.
            call_key: Describes the call's arguments.
            cfg: The config.
        """
        self._configs[device, op_id, call_key] = cfg

    def clear(self) -> None:
        """Forget every config."""
        self._configs.clear()

    def size(self) -> int:
        """Count the configs.

        Returns:
            How many it holds.
        """
        return len(self._configs)

    def keys(self) -> list[tuple[str, str, str]]:
        """List the keys.

        Returns:
            The `(device, op_id, call_key)` of each config.
        """
        return list(self._configs)


class ConfigSelectorChain:
    """Finds a call's config, also in stores of your own.

    It tries the call's arguments, an overlay, `cache`, `persistent`, perfkit's records, a search, and the default.

    Args:
        cache: Receives every config that was stored or measured.
        persistent: Any store with the `get` and `put` of `ConfigCache`. It receives only measured winners.

    Raises:
        TypeError: A store lacks `get` or `put`.

    Example:
        >>> import jax.numpy as jnp
        >>> import perfkit
        >>> from perfkit.tuning import ConfigCache, ConfigSelectorChain
        >>> @perfkit.autotune(hyperparams={"by_sum": [False]})
        ... def double(x, by_sum=False):
        ...     return x + x if by_sum else 2 * x
        >>> chain = ConfigSelectorChain(ConfigCache())
        >>> chain.choose(double, jnp.arange(4.0)), chain.cache.size()
        ({'by_sum': False}, 1)
    """

    def __init__(self, cache: ConfigCache, persistent: Any = None) -> None:
        _check_store("cache", cache)
        if persistent is not None:
            _check_store("persistent", persistent)
        self.cache = cache
        self.persistent = persistent

    def choose(self, fn: Callable[..., Any], /, *args: Any, **kwargs: Any) -> dict[str, Any]:
        """Find the config for one call.

        Args:
            fn: A shipped kernel, or a result of `perfkit.autotune`.
            *args: The call's positional arguments. Arrays may be abstract.
            **kwargs: Its keyword arguments.

        Returns:
            The keyword arguments to add to the call.

        Raises:
            TypeError: `fn` is not tunable.
            TuningError: The default and every candidate fail.
        """
        if not hasattr(fn, "_perfkit_site"):
            raise TypeError(f"{fn!r} is neither a shipped kernel nor a result of perfkit.autotune.")
        site: Site | None = fn._perfkit_site(args, kwargs)
        if site is None or not site.field.default.config:
            return {}
        overlaid = _selection.overlaid(site)
        if overlaid is not None:
            return dict(overlaid.config)
        for store in self._stores():
            config = store.get(*_store_key(site))
            if config is not None:
                self.cache.put(*_store_key(site), config)
                return dict(config)
        # A shipped kernel is tuned on operands that it derives from its arguments.
        values = None if site.operation.is_kernel else _sites.arrays_in(args, kwargs)
        return self._keep(site, _selection.tune(site, values))

    def _stores(self) -> list[Any]:
        return [store for store in (self.cache, self.persistent) if store is not None]

    def _keep(self, site: Site, chosen: Candidate) -> dict[str, Any]:
        """Return the config of `chosen`, and put it in the stores if it is a measured winner."""
        if _selection.outcome_of(site).winner == chosen.label:
            for store in self._stores():
                store.put(*_store_key(site), dict(chosen.config))
        return dict(chosen.config)


def autotune_recorded(
    hyperparameter_selector: ConfigSelectorChain, *, show_progress: bool = False, repetition_count: int = 1
) -> AutotuningResult:
    """Time every distinct call that `record` has seen since the last such tuning.

    Args:
        hyperparameter_selector: Its stores receive the winners, as perfkit's records do.
        show_progress: Show each search and its table.
        repetition_count: Multiplies the rounds of timing.

    Returns:
        The winners for the first call's kind of device. Calls on other kinds wait for the next tuning.

    Raises:
        TypeError: `hyperparameter_selector` is not a `ConfigSelectorChain`.
        ValueError: `repetition_count` is not positive.
        TuningError: The default and every candidate of a call fail.

    Example:
        >>> import jax
        >>> import jax.numpy as jnp
        >>> import perfkit
        >>> from perfkit import tuning
        >>> @perfkit.autotune(hyperparams={"by_sum": [False]})
        ... def double(x, by_sum=False):
        ...     return x + x if by_sum else 2 * x
        >>> with tuning.record():
        ...     _ = jax.eval_shape(double, jnp.ones(4))
        >>> result = tuning.autotune_recorded(tuning.ConfigSelectorChain(tuning.ConfigCache()))
        >>> with result:
        ...     double(jnp.ones(4)).tolist()
        [2.0, 2.0, 2.0, 2.0]
    """
    if not isinstance(hyperparameter_selector, ConfigSelectorChain):
        raise TypeError(f"autotune_recorded takes a ConfigSelectorChain, not {hyperparameter_selector!r}.")
    check_count("repetition_count", repetition_count, 1)
    sites = list(recorded_sites.values())
    device = sites[0].device if sites else default_device().device_kind
    entries = []
    with contextlib.nullcontext() if show_progress else progress.silenced():
        for site in sites:
            if site.device != device:
                continue
            del recorded_sites[site.key]
            rules = RaceRules(rounds=repetition_count * site.operation.engine.timing_rounds)
            config = hyperparameter_selector._keep(site, _selection.tune(site, None, rules=rules))
            entries.append(Entry(site.operation.id, site.call_key, config))
    return AutotuningResult(device, tuple(entries))


def _store_key(site: Site) -> tuple[str, str, str]:
    return site.device, site.operation.id, site.call_key


def _check_store(name: str, store: Any) -> None:
    if not (hasattr(store, "get") and hasattr(store, "put")):
        raise TypeError(f"{name} must have the get and put of a ConfigCache, which {store!r} has not.")
