"""`compile`: signatures, donation and dispatch. Internal to perfkit."""

from typing import TYPE_CHECKING

from perfkit._lazy import lazy_exports

if TYPE_CHECKING:
    from perfkit.step._api import compile, for_any_signature, name_of, with_own_options
    from perfkit.step._audit import (
        Audits,
        Finding,
        audited_runs,
        audits_are_unsettled,
        retire_stale,
        run_audits,
        stale_error,
    )
    from perfkit.step._ejit import JittedFunction, ejit, ejit_around
    from perfkit.step._executable import Status
    from perfkit.step._function import CompiledFunction, compile_ahead, engine_of, program_of
    from perfkit.step._signature import describe_signature
    from perfkit.step._step import ArgumentSelection, Offer, Step
    from perfkit.step._trials import TrialRunner

__getattr__, __dir__ = lazy_exports(globals())
