"""Choosing settings by measurement. `perfkit.autotune`, `compile(tune=True)` and the names here share one engine.

A tunable call is described as a site (`_sites.py`), and `_selection.py` chooses its config. Where that takes a search,
`_trials.py` compiles the candidates, and `_contest.py` checks them (`_verification.py`) and races them (`_timing.py`).
The two `_ported_*` files hold the interfaces that come from other libraries.
"""

from typing import TYPE_CHECKING

from perfkit._lazy import lazy_exports

if TYPE_CHECKING:
    from perfkit.tuning._autotune import TimingResult, autotune
    from perfkit.tuning._candidates import (
        Config,
        Field,
        Grid,
        candidate_of,
        code_digest,
        config_from_json,
        config_to_json,
        field_of,
        function_identity,
        function_name,
        grid_defaults,
        parse_grid,
    )
    from perfkit.tuning._comparison import (
        Nudge,
        Runnable,
        Subject,
        comparable_digest,
        is_inexact,
        mantissa_bits,
        nudged,
    )
    from perfkit.tuning._contest import Contest
    from perfkit.tuning._options import EngineOptions
    from perfkit.tuning._outcomes import CHECK_VERSION, Outcome, Trial
    from perfkit.tuning._ported_configs import (
        AutotuningResult,
        ConfigCache,
        ConfigSelectorChain,
        Entry,
        autotune_recorded,
    )
    from perfkit.tuning._ported_tuners import AutotuneData, Autotuner, FNAutotuner, Measurement, benchmark
    from perfkit.tuning._programs import made_up_array
    from perfkit.tuning._selection import decide, decision_basis, overlaid, record_winner, shortlist
    from perfkit.tuning._sites import (
        Decision,
        Operation,
        Scope,
        Site,
        has_own_epoch,
        in_scope,
        is_recording,
        record,
        untuned,
    )
    from perfkit.tuning._timing import RaceRules, reading_events, recorded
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
