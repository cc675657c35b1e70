"""Orbax checkpoints that carry executables. Internal to perfkit."""

from typing import TYPE_CHECKING

from perfkit._lazy import lazy_exports

if TYPE_CHECKING:
    from perfkit.checkpoint._accounts import Ledger
    from perfkit.checkpoint._checkpointer import Checkpointer
    from perfkit.checkpoint._deriving import Derivation
    from perfkit.checkpoint._items import export_cache, import_cache
    from perfkit.checkpoint._layout import names_of, other_paths, template_of
    from perfkit.checkpoint._outline import StateOutline
    from perfkit.checkpoint._reading import StepReader
    from perfkit.checkpoint._stripping import strip_checkpoint
    from perfkit.checkpoint._survey import has_steps, local_path, survey_run
    from perfkit.checkpoint._templates import (
        EvaluatedLike,
        evaluate,
        initial_leaves,
        is_traced_for_restore,
        mesh_for,
        placements,
    )

__getattr__, __dir__ = lazy_exports(globals())
