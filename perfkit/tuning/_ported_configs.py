"""The values that the tuning interfaces return.

Keeping and choosing configs by hand, and tuning recorded calls.
"""

import contextlib
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Self

from perfkit import progress
from perfkit._checks import check_count
from perfkit.distributed import default_device
from perfkit.tuning import _selection, _sites
from perfkit.tuning._sites import Site, recorded_sites
from perfkit.tuning._timing import RaceRules


@dataclass(frozen=True)
class Entry:
    """The config of one call. `op_id_v` names the function and its code, and `call_key` its arguments."""

    op_id_v: str
    call_key: str
    cfg: Any


@dataclass(frozen=True)
class AutotuningResult:
    """Configs for one kind of device.

    As a context manager it applies them in this thread, also to functions that are compiled already. Inner ones win.
    """

    device: str
    entries: Sequence[Entry]

    def as_overlay(self) -> dict[tuple[str, str, str], Any]:
        """Each config by `(device, op_id, call_key)`."""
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
    """Configs in memory, by the kind of device, the operation and the call."""

    def __init__(self) -> None:
        self._configs: dict[tuple[str, str, str], Any] = {}

    def get(self, device: str, op_id: str, call_key: str) -> Any:
        """The config, or None."""
        return self._configs.get((device, op_id, call_key))

    def put(self, device: str, op_id: str, call_key: str, cfg: Any) -> None:
        """Keep `cfg` under these three keys."""
        self._configs[device, op_id, call_key] = cfg

    def clear(self) -> None:
        """Forget every config."""
        self._configs.clear()

    def size(self) -> int:
        """How many configs it holds."""
        return len(self._configs)

    def keys(self) -> list[tuple[str, str, str]]:
        """The `(device, op_id, call_key)` of each."""
        return list(self._configs)


class ConfigSelectorChain:
    """Finds a call's config: its arguments, an overlay, `cache`, `persistent`, the records, tuning, the default.

    Args:
        cache: Receives every config that was stored or measured.
        persistent: Any store with the `get` and `put` of `ConfigCache`. It receives only measured winners.
    """

    def __init__(self, cache: ConfigCache, persistent: Any = None) -> None:
        for name, store in ("cache", cache), ("persistent", ConfigCache() if persistent is None else persistent):
            if not (hasattr(store, "get") and hasattr(store, "put")):
                raise TypeError(f"{name} must have the get and put of a ConfigCache, which {store!r} has not.")
        self.cache, self.persistent = cache, persistent

    def choose(self, fn: Callable[..., Any], /, *args: Any, **kwargs: Any) -> dict[str, Any]:
        """The keywords to add to this call of a shipped kernel or an `autotune` function. Arrays may be abstract."""
        if not hasattr(fn, "_perfkit_site"):
            raise TypeError(f"{fn!r} is neither a shipped kernel nor a result of perfkit.autotune.")
        site: Site | None = fn._perfkit_site(args, kwargs)
        if site is None or not site.field.default.config:
            return {}
        if overlaid := _selection.overlaid(site):
            return dict(overlaid.config)
        for store in filter(lambda store: store is not None, (self.cache, self.persistent)):
            if (config := store.get(*_address(site))) is not None:
                self.cache.put(*_address(site), config)
                return dict(config)
        # A shipped kernel is tuned on operands that it derives from its arguments.
        values = _sites.arrays_in(args, kwargs) if site.operation.reference is None else None
        return self._keep(site, _selection.tune(site, values))

    def _keep(self, site: Site, chosen: Any) -> dict[str, Any]:
        if _selection.outcome_of(site).winner == chosen.label:
            for store in filter(lambda store: store is not None, (self.cache, self.persistent)):
                store.put(*_address(site), dict(chosen.config))
        return dict(chosen.config)


def _address(site: Site) -> tuple[str, str, str]:
    return site.device, site.operation.id, site.call_key


def autotune_recorded(
    hyperparameter_selector: ConfigSelectorChain, *, show_progress: bool = False, repetition_count: int = 1
) -> AutotuningResult:
    """Time every distinct call that has been recorded since the last such tuning.

    Args:
        hyperparameter_selector: Its stores receive the winners, as perfkit's records do.
        show_progress: Show each search and its table.
        repetition_count: Multiplies the rounds of timing.
    """
    if not isinstance(hyperparameter_selector, ConfigSelectorChain):
        raise TypeError(f"autotune_recorded takes a ConfigSelectorChain, not {hyperparameter_selector!r}.")
    check_count("repetition_count", repetition_count, 1)
    sites = list(recorded_sites.values())
    device = sites[0].device if sites else default_device().device_kind
    entries = []
    with contextlib.nullcontext() if show_progress else progress.silenced():
        for site in (site for site in sites if site.device == device):  # Other kinds wait for the next tuning.
            del recorded_sites[site.key]
            rules = RaceRules(rounds=repetition_count * site.operation.engine.timing_rounds)
            config = hyperparameter_selector._keep(site, _selection.tune(site, None, rules=rules))
            entries.append(Entry(site.operation.id, site.call_key, config))
    return AutotuningResult(device, tuple(entries))
