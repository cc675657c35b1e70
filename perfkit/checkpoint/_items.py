"""The two Orbax items of a step: `state` holds the weights, and `perfkit` the executables.

`StateHandler` writes and seals the weights. `BundleHandler` then writes the executables, if there is room for them.
Both give Orbax the name of its own handler, so plain Orbax reads the step. `export_cache` and `import_cache` offer
the `perfkit` item to programs that have a `CheckpointManager` of their own.
"""

import dataclasses
import functools
import weakref
from collections.abc import Callable, Mapping
from typing import Any

import jax
import numpy as np

from perfkit import _report
from perfkit._compat import orbax_arrays
from perfkit._compat.orbax import ocp
from perfkit.cache import BundleContents, adopt_bundle, check_bundle, check_trust, gather_contents, pack_bundle
from perfkit.checkpoint import _integrity
from perfkit.checkpoint._integrity import NanScan
from perfkit.checkpoint._layout import widen_for_storage
from perfkit.errors import CacheWarning
from perfkit.fingerprint import standing_in

_RESERVE_BYTES = 2**16  # For the files that commit the step.

_scans: weakref.WeakValueDictionary[str, NanScan] = weakref.WeakValueDictionary()  # By an item's directory.


def export_cache() -> dict[str, Any]:
    """Pack every executable that this process has made, used or restored, for an Orbax checkpoint of your own.

    `Checkpointer` does this by itself. With another manager, save the result as one item, and hand the restored item
    to `import_cache`.

    Returns:
        A pytree of `uint8` arrays. An executable that cannot be packed is left out, with a warning.

    Example:
        >>> import jax
        >>> import perfkit
        >>> item = perfkit.export_cache()
        >>> {leaf.dtype.name for leaf in jax.tree.leaves(item)}
        {'uint8'}
    """
    bundle, faults = pack_bundle(gather_contents())
    for fault in faults:
        _report.fallback(fault)
    return bundle


def import_cache(item: Mapping[str, Any], *, trust: bool = False) -> None:
    """Make the executables from `export_cache` available to this process, and start loading them.

    Args:
        item: What `export_cache` returned, as Orbax restores it without a target.
        trust: Also load executables that were signed with another key. They are native code.

    Raises:
        TypeError: `item` is not from `export_cache`, or `trust` is not a bool.

    Example:
        >>> import os
        >>> import orbax.checkpoint as ocp
        >>> import perfkit
        >>> path = os.path.abspath("executables")
        >>> with ocp.PyTreeCheckpointer() as checkpointer:
        ...     checkpointer.save(path, perfkit.export_cache())
        ...     perfkit.import_cache(checkpointer.restore(path))
    """
    check_trust(trust)
    expected = "import_cache takes the item that export_cache made"
    if not isinstance(item, Mapping):
        raise TypeError(f"{expected}, not a {type(item).__name__}.")
    if "format" not in item:
        raise TypeError(f"{expected}, not one with the keys {list(item)[:5]}.")
    for fault in adopt_bundle(item, "the imported item", trust=trust):
        _report.fallback(fault)


def read_bundle_item(item: Any) -> Any:
    """Read the `perfkit` item in a directory. The sizes it declares are checked before anything is allocated."""
    handler = ocp.PyTreeCheckpointHandler()
    declared = handler.metadata(item).tree
    check_bundle(declared)
    arguments = jax.tree.map(lambda _: ocp.RestoreArgs(restore_type=np.ndarray), declared)
    return handler.restore(item, args=ocp.args.PyTreeRestore(restore_args=arguments))


class StateHandler(orbax_arrays.PyTreeHandler):
    """Writes the `state` item, looks for NaNs on the way, and seals it."""

    async def async_save(self, directory: Any, args: Any) -> list[Any]:
        args = dataclasses.replace(args, item=jax.tree.map(widen_for_storage, args.item))
        scan = NanScan()
        _scans[str(directory)] = scan
        _scan_host_arrays(args.item, "", scan)
        observing = functools.partial(orbax_arrays.showing_host_copies, observers=_scans)
        with standing_in(*orbax_arrays.WRITER_OF_HOST_COPIES, observing):
            futures = await super().async_save(directory, args=args)
        rank = jax.process_index()
        return orbax_arrays.followed_by(futures, lambda: _integrity.report_nans(directory, rank, scan.names))

    def finalize(self, directory: Any) -> None:
        super().finalize(directory)
        _integrity.seal(directory)


def _scan_host_arrays(tree: dict[str, Any], prefix: str, scan: NanScan) -> None:
    for name, value in tree.items():
        if type(value) is dict:
            _scan_host_arrays(value, f"{prefix}{name}.", scan)
        elif isinstance(value, np.ndarray):
            scan(prefix + name, value)


class BundleHandler(orbax_arrays.PyTreeHandler):
    """Writes the `perfkit` item from a `BundleContents`.

    A failure in any item aborts a step, so this one is written late and never fails.
    """

    def __init__(self, multiprocessing_options: Any, note: Callable[[Warning], None]) -> None:
        super().__init__(multiprocessing_options)
        self._note = note
        self._contents = BundleContents()

    async def async_save(self, directory: Any, args: Any) -> list[Any]:
        self._contents = args.item
        return []

    def finalize(self, directory: Any) -> None:
        """Write the executables, or failing that only the records.

        Orbax calls this on one rank, when all weights are written and just before the commit.
        """
        contents = self._contents
        self._contents = BundleContents()
        for attempt in contents, BundleContents(records=contents.records):
            try:
                self._write(directory, attempt)
                return
            except Exception as error:  # noqa: BLE001 - Orbax raises bare Exceptions, and the weights come first
                cause = orbax_arrays.cause_of(error)
                self._note(CacheWarning(f"The weights are saved without the executables, which failed ({cause})."))
                directory.rmtree()
                directory.mkdir()

    def _write(self, directory: Any, contents: BundleContents) -> None:
        bundle, faults = pack_bundle(contents)
        for fault in faults:
            self._note(CacheWarning(fault))
        reserve = directory / "reserve"
        reserve.write_bytes(np.random.default_rng(0).bytes(_RESERVE_BYTES))  # A file system may compress zeros.
        self.save(directory, args=ocp.args.PyTreeSave(bundle))
        super().finalize(directory)
        reserve.unlink()
