"""Choosing settings by measurement. `perfkit.autotune`, `compile(tune=True)` and the names here share one engine."""

from typing import TYPE_CHECKING

from perfkit._lazy import lazy_exports

if TYPE_CHECKING:
    from perfkit.tuning._comparison import (
        Nudge,
        Runnable,
        Subject,
        comparable_digest,
        is_inexact,
        mantissa_bits,
        nudged,
    )
    from perfkit.tuning._configs import ConfigCache, ConfigSelectorChain, autotune_recorded
    from perfkit.tuning._contest import Contest
    from perfkit.tuning._grid import (
        Config,
        Field,
        Grid,
        candidate_of,
        config_from_json,
        config_to_json,
        field_of,
        grid_defaults,
        parse_grid,
    )
    from perfkit.tuning._inputs import made_up_array
    from perfkit.tuning._measuring import Autotuner, benchmark
    from perfkit.tuning._names import code_digest, function_identity, function_name
    from perfkit.tuning._options import EngineOptions
    from perfkit.tuning._outcomes import CHECK_VERSION, Outcome, Trial
    from perfkit.tuning._race import RaceRules
    from perfkit.tuning._results import AutotuneData, AutotuningResult, Entry, Measurement, TimingResult
    from perfkit.tuning._scopes import Decision, Scope, has_own_epoch, in_scope, is_recording, record, untuned
    from perfkit.tuning._selection import decide, decision_basis, overlaid, record_winner, shortlist
    from perfkit.tuning._sites import Operation, Site
    from perfkit.tuning._tunable import FNAutotuner, autotune
    from perfkit.tuning._usage import usage_of
    from perfkit.tuning._workers import UNCOMPILED, OutOfTime

__all__ = [
    "AutotuneData",
    "Autotuner",
    "AutotuningResult",
    "ConfigCache",
    "ConfigSelectorChain",
    "Entry",
    "FNAutotuner",
    "Measurement",
    "TimingResult",
    "autotune",
    "autotune_recorded",
    "benchmark",
    "record",
]

__getattr__, __dir__ = lazy_exports(globals())
