"""The pass that gives `remat` its blocks: each repeated layer, or the body of a `scan`, goes into a checkpoint.

A checkpoint is right wherever it starts and ends. So these layers need only look alike, unlike those of a loop.
"""

import itertools
from collections.abc import Callable, Hashable, Sequence
from types import CodeType

from perfkit._compat import jaxprs, locations
from perfkit.compiler._primitives import is_or_has_matmul
from perfkit.compiler._rewrite import Derivatives, is_rewritten, is_users_file, shape_of
from perfkit.compiler.layers._likeness import Likeness
from perfkit.compiler.layers._repeats import Repeat, common_regions, find_repeats
from perfkit.compiler.layers._stacks import Wiring
from perfkit.memory import FlatOperation, RematSession, in_checkpoint

# The second is for a model whose layers all have other widths.
_OUTLINES: tuple[Callable[[FlatOperation], Hashable], ...] = (
    lambda operation: (operation.name, *map(shape_of, operation.outputs)),
    lambda operation: operation.name,
)


def with_checkpointed_blocks(
    operations: list[FlatOperation], derivatives: Derivatives, remat: RematSession
) -> tuple[list[FlatOperation], list[FlatOperation]]:
    """The operations with their repeated layers in checkpoints, and those that belong to no block."""
    blocks = _find_blocks(operations, derivatives)
    depth = 0
    if blocks:
        depth = len(common_regions(operations[blocks[0].start : blocks[-1].stop]))
    result: list[FlatOperation] = []
    outside: list[FlatOperation] = []
    for block in blocks:
        outside += operations[len(result) : block.start]
        result += operations[len(result) : block.start]
        result += as_one_block(operations[block.start : block.stop], remat, depth)
    outside += operations[len(result) :]
    result += operations[len(result) :]
    for operation in _matmuls(outside):
        if not jaxprs.has_plain_bodies(operation.eqn):
            remat.note_outside_blocks(_callers(operation))
    return result, outside


def as_one_block(operations: list[FlatOperation], remat: RematSession, depth: int = 0) -> list[FlatOperation]:
    """The operations in a checkpoint with the block's policy. They are all within `depth` others."""
    matmuls = _matmuls(operations)
    if not matmuls:
        return operations
    has_own = all(len(operation.regions) > depth for operation in matmuls)
    kind = remat.class_among(_callers(matmuls[0])) or _function_around([operations[0], *matmuls])
    policy = remat.add_block(kind, has_own_policy=has_own)
    if policy is None:
        return operations
    return in_checkpoint(operations, policy, depth)


def _find_blocks(operations: list[FlatOperation], derivatives: Derivatives) -> list[range]:
    """Each repeated layer, and what lies between two stacks, as the first layer of a stage of a ResNet does."""
    wiring = Wiring(operations, derivatives)
    repeats: list[Repeat] = []
    for outline in _OUTLINES:
        likeness = Likeness()
        keys = [likeness.number(op if is_rewritten(op) else outline(op)) for op in operations]
        repeats = find_repeats(operations, keys, wiring.chained_layers)
        if repeats:
            break
    cuts = sorted({cut for repeat in repeats for cut in range(repeat.start, repeat.end + 1, repeat.period)})
    blocks = [range(start, stop) for start, stop in itertools.pairwise(cuts)]
    return [block for block in blocks if not any(map(is_rewritten, operations[block.start : block.stop]))]


def _matmuls(operations: Sequence[FlatOperation]) -> list[FlatOperation]:
    return [operation for operation in operations if is_or_has_matmul(operation.eqn) and not is_rewritten(operation)]


def _callers(operation: FlatOperation) -> list[CodeType]:
    """The code that was running when it was staged, outermost first."""
    return [code for eqn in (*operation.callers, operation.eqn) for code in reversed(locations.call_stack(eqn))]


def _function_around(operations: Sequence[FlatOperation]) -> str:
    """The name of the innermost function of the user's that staged them all. A method goes by its class."""
    levels = zip(*map(_callers, operations), strict=False)
    shared = [codes[0] for codes in itertools.takewhile(lambda codes: len(set(codes)) == 1, levels)]
    names = [code.co_qualname for code in shared if is_users_file(code.co_filename)]
    if not names:
        return "Block"
    return names[-1].rpartition("<locals>.")[2].partition(".")[0]
