"""The pass that gives `remat` its blocks: each repeated layer, or the body of a `scan`, goes into a checkpoint.

A checkpoint is right wherever it starts and ends. So these layers need only look alike, unlike those of a loop.
"""

import itertools
import math
from collections.abc import Callable, Hashable, Sequence
from types import CodeType

from perfkit._compat import jaxprs, locations
from perfkit.compiler._primitives import LINEAR, is_or_has_matmul
from perfkit.compiler._rewrite import Derivatives, bytes_of, is_float, is_rewritten, is_users_file, shape_of
from perfkit.compiler._staging import operands_of
from perfkit.compiler.layers._repeats import Repeat, common_regions, find_repeats
from perfkit.compiler.layers._stacks import Wiring
from perfkit.memory import FlatOperation, RematSession, in_checkpoint

# The second is for a model whose layers all have other widths.
_OUTLINES: tuple[Callable[[FlatOperation], Hashable], ...] = (
    lambda operation: (operation.name, *map(shape_of, operation.outputs)),
    lambda operation: operation.name,
)
_THIN = 2  # A layer is thin if its matmuls make at most this many times the bytes that it passes on.


def with_checkpointed_blocks(
    operations: list[FlatOperation], derivatives: Derivatives, remat: RematSession, turns: int
) -> tuple[list[FlatOperation], list[FlatOperation]]:
    """The operations with their blocks in checkpoints, and those that belong to no block.

    `turns` is the length of the scan whose body they are, or 0.
    """
    blocks = _find_blocks(operations, derivatives)
    depth = 0
    if turns > len(blocks):  # Each turn would keep the inputs of all those blocks.
        blocks = [range(len(operations))]
    elif blocks:
        depth = len(common_regions(operations[blocks[0].start : blocks[-1].stop]))
    result: list[FlatOperation] = []
    outside: list[FlatOperation] = []
    position = 0
    for block in blocks:
        outside += operations[position : block.start]
        result += operations[position : block.start]
        result += _as_block(operations[block.start : block.stop], remat, depth)
        position = block.stop
    outside += operations[position:]
    result += operations[position:]
    for operation in _matmuls(outside):
        if not jaxprs.has_plain_bodies(operation.eqn):
            remat.note_outside_blocks(_callers(operation))
    return result, outside


def _as_block(operations: list[FlatOperation], remat: RematSession, depth: int) -> list[FlatOperation]:
    """The operations in a checkpoint with the block's policy. They are all within `depth` others."""
    matmuls = _matmuls(operations)
    if not matmuls:
        return operations
    bare = [operation for operation in operations if len(operation.regions) == depth]
    has_own = all(operation.name in LINEAR or not any(map(is_float, operation.outputs)) for operation in bare)
    kind = remat.class_among(_callers(matmuls[0])) or _name_of(_function_around(operations))
    policy = remat.add_block(kind, has_own_policy=has_own)
    if policy is None:
        return operations
    return in_checkpoint(operations, policy, depth)


def _find_blocks(operations: list[FlatOperation], derivatives: Derivatives) -> list[range]:
    """Each repeated layer, what lies between two stacks, and the like layers before the first."""
    wiring = Wiring(operations, derivatives)
    repeats: list[Repeat] = []
    for outline in _OUTLINES:
        keys = [None if is_rewritten(operation) else outline(operation) for operation in operations]
        repeats = find_repeats(operations, keys, wiring.chained_layers)
        if repeats:
            break
    if not repeats:
        return []
    cuts = {_start_of_first_call(operations, repeats[0])}
    for repeat in repeats:
        cuts.update(range(repeat.start, repeat.end, repeat.period * _layers_per_block(operations, repeat)))
        cuts.add(repeat.end)
    blocks = [range(start, stop) for start, stop in itertools.pairwise(sorted(cuts))]
    return [block for block in blocks if not any(map(is_rewritten, operations[block.start : block.stop]))]


def _layers_per_block(operations: list[FlatOperation], repeat: Repeat) -> int:
    """A checkpoint around one thin layer keeps as much as it saves, so those are joined.

    The backward pass holds the input of every block, and all the values of one. The sum is least at a square root.
    """
    first, second, *_ = repeat.of(operations)
    made = {value for operation in first for value in operation.outputs}
    passed_on = sum(bytes_of(value) for value in operands_of(second) if value in made)
    computed = sum(bytes_of(value) for operation in _matmuls(first) for value in operation.outputs)
    if not 0 < computed <= _THIN * passed_on or any(operation.regions for operation in first):
        return 1
    return math.isqrt(repeat.layers)


def _start_of_first_call(operations: list[FlatOperation], repeat: Repeat) -> int:
    """Where the layers' function first runs. Its first call often differs, as when it has no dropout."""
    function = _function_around(operations[repeat.start : repeat.start + repeat.period])
    earlier = (n for n, operation in enumerate(operations[: repeat.start]) if function in _callers(operation))
    return next(earlier, repeat.start)


def _matmuls(operations: Sequence[FlatOperation]) -> list[FlatOperation]:
    return [operation for operation in operations if is_or_has_matmul(operation.eqn) and not is_rewritten(operation)]


def _callers(operation: FlatOperation) -> list[CodeType]:
    """The code that was running when it was staged, outermost first."""
    return [code for eqn in (*operation.callers, operation.eqn) for code in reversed(locations.call_stack(eqn))]


def _function_around(layer: Sequence[FlatOperation]) -> CodeType | None:
    """The innermost function of the user's that staged the layer's first operation and all its matmuls."""
    levels = zip(*map(_callers, [layer[0], *_matmuls(layer)]), strict=False)
    shared = [codes[0] for codes in itertools.takewhile(lambda codes: len(set(codes)) == 1, levels)]
    return next((code for code in reversed(shared) if is_users_file(code.co_filename)), None)


def _name_of(function: CodeType | None) -> str:
    """A method goes by its class."""
    if function is None or function.co_name == "<lambda>":
        return "Block"
    return function.co_qualname.rpartition("<locals>.")[2].partition(".")[0]
