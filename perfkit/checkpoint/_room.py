"""Giving up the executables of earlier steps when the disk could not take the next weights otherwise."""

import shutil
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from perfkit._compat import orbax
from perfkit._report import log

_MARGIN_BYTES = 2**20


def make(directory: Any, size: int, steps: Iterable[Any]) -> None:
    """`steps` are the directories of the run's steps, oldest first."""
    if "://" in str(directory):
        return
    for step in steps:
        usage = shutil.disk_usage(directory)
        if usage.free >= size + _MARGIN_BYTES or not usage.total:  # Some mounts report no size at all.
            return
        if (step / "perfkit").is_dir():
            (step / "perfkit").rmtree()
            orbax.forget_items(Path(step), {"perfkit"})
            log.warning("The disk is nearly full, so the executables of %s were deleted. Its weights stay.", step)
