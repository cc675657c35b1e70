"""Where a step's time goes, and what a loop waits for. Internal to perfkit.

| File | Job |
|---|---|
| `_profiling.py` | `profile`: its stages, in order |
| `_calls.py` | Marks each call of a module while the step is traced |
| `_owners.py` | Finds each call's path, by the weights that it reads |
| `_labels.py` | Gives each equation its row, and counts the row's FLOPs and activations |
| `_instructions.py` | Finds the row of each instruction of the compiled program |
| `_timeline.py` | Divides the profiler's events among the instructions |
| `_advice.py`, `_results.py` | What to do about the figures, and the `Profile` that holds them |
| `_monitor.py`, `_bar.py`, `_peaks.py` | `Monitor`, its progress bar, and the devices' peak rates |
"""

from typing import TYPE_CHECKING

from perfkit._lazy import lazy_exports

if TYPE_CHECKING:
    from perfkit.watching._monitor import Monitor
    from perfkit.watching._profiling import profile
    from perfkit.watching._results import ModuleProfile, Profile

__getattr__, __dir__ = lazy_exports(globals())
