"""Finding the repeated layers of a model in its equations, whatever framework made them.

| File | Does |
|---|---|
| `_likeness.py` | Says which operations compute the same |
| `_repeats.py` | Finds runs of like operations, and where to cut them into layers |
| `_stacks.py` | Says where each operand of a run's layers comes from |
| `_finding.py` | Finds the stacks with those three, and reports the near misses |
| `_roll.py` | The pass behind `roll`: one loop for each stack |
| `_unstacking.py` | Makes the layers' norms and updates cheap to compile for a CPU |
| `_blocks.py` | The pass behind `remat`: one checkpoint for each layer |
"""

from typing import TYPE_CHECKING

from perfkit._lazy import lazy_exports

if TYPE_CHECKING:
    from perfkit.compiler.layers._blocks import with_checkpointed_blocks
    from perfkit.compiler.layers._finding import deepest_stack, find_stacks
    from perfkit.compiler.layers._roll import rolled
    from perfkit.compiler.layers._stacks import Stack
    from perfkit.compiler.layers._unstacking import STACKING, with_shared_kernels

__getattr__, __dir__ = lazy_exports(globals())
