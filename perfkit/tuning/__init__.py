"""Choosing settings by measurement. `perfkit.autotune`, `compile(tune=True)` and the names here share one engine."""

from perfkit.tuning._configs import ConfigCache, ConfigSelectorChain, autotune_recorded
from perfkit.tuning._measuring import Autotuner, benchmark
from perfkit.tuning._results import AutotuneData, AutotuningResult, Entry, Measurement, TimingResult
from perfkit.tuning._scopes import record
from perfkit.tuning._tunable import FNAutotuner, autotune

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
