"""Orbax checkpoints that carry executables. Internal to perfkit."""

from typing import TYPE_CHECKING

from perfkit._lazy import lazy_exports

if TYPE_CHECKING:
    from perfkit.checkpoint._checkpointer import Checkpointer
    from perfkit.checkpoint._items import export_cache, import_cache
    from perfkit.checkpoint._stripping import strip_checkpoint
    from perfkit.checkpoint._survey import local_path, survey_run

__getattr__, __dir__ = lazy_exports(globals())
