"""The `perfkit` item, which holds the executables."""

from collections.abc import Mapping
from typing import Any

import jax
import numpy as np

from perfkit import _report
from perfkit._compat.orbax import ocp
from perfkit.cache import adopt_bundle, check_bundle, check_trust, gather_cargo, pack_bundle


def export_cache() -> dict[str, Any]:
    """Every executable that this process has made, used or restored, as a pytree of `uint8` arrays.

    Save it as one item of an Orbax checkpoint, and hand the restored item to `import_cache`.
    """
    bundle, faults = pack_bundle(gather_cargo())
    for fault in faults:
        _report.fallback(fault)
    return bundle


def import_cache(item: Mapping[str, Any], *, trust: bool = False) -> None:
    """Make the executables from `export_cache` available to this process, and start loading them.

    Args:
        item: What `export_cache` returned, as Orbax restores it without a target.
        trust: Also load executables that were signed with another key. They are native code.
    """
    check_trust(trust)
    if not isinstance(item, Mapping) or "format" not in item:
        found = f"one with the keys {list(item)[:5]}" if isinstance(item, Mapping) else f"a {type(item).__name__}"
        raise TypeError(f"import_cache takes the item that export_cache made, not {found}.")
    for fault in adopt_bundle(item, "the imported item", trust=trust):
        _report.fallback(fault)


def read(item: Any) -> Any:
    """The item in a directory. The sizes that it declares are checked before anything is allocated."""
    handler = ocp.PyTreeCheckpointHandler()
    declared = handler.metadata(item).tree
    check_bundle(declared)
    arguments = jax.tree.map(lambda _: ocp.RestoreArgs(restore_type=np.ndarray), declared)
    return handler.restore(item, args=ocp.args.PyTreeRestore(restore_args=arguments))
