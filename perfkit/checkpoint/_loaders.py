"""Keeping a restore from moving the loaders that a running loop reads.

A loader cannot be copied, so a restored state gets the very one that `like` has. In the middle of a run, such a restore
may be a look at an earlier step or a return to it, and only `rewind` tells the two apart. Until it does, the loader
stays where it is, and the restored state has a `WithheldLoader` in its place.
"""

import weakref
from collections import deque
from collections.abc import Iterable
from typing import Any, NoReturn

from perfkit.checkpoint._places import Move
from perfkit.distributed import source_of
from perfkit.errors import CheckpointError
from perfkit.state import Position

_MAX_HELD = 256

# Those of every state that a checkpointer has made, restored or saved. A loop may outlive its checkpointer.
_in_use: weakref.WeakValueDictionary[int, Any] = weakref.WeakValueDictionary()
_held: deque[Any] = deque(maxlen=_MAX_HELD)  # The latest of those that cannot be referred to weakly.


class WithheldLoader:
    """Stands for a loader that was not moved to a restored step's position. Any use of it says what to do."""

    def __init__(self, loader: Any, label: str, step: int) -> None:
        self._loader = loader
        self._explanation = (
            f"{label} was not restored from step {step}, because the state passed as `like` is using that loader. "
            f"To go on training from there, call rewind({step}) and then restore. To read the data beside the running "
            "loop, pass as `like` a function that makes a new loader."
        )

    def _refuse(self, *arguments: Any) -> NoReturn:
        raise CheckpointError(self._explanation)

    __iter__ = __next__ = __getitem__ = __enter__ = __exit__ = get_state = set_state = _refuse

    def __getattr__(self, name: str) -> NoReturn:
        raise AttributeError(vars(self).get("_explanation", name))

    def __repr__(self) -> str:
        return f"<{self._explanation}>"


def note_in_use(leaves: Iterable[Any]) -> None:
    """Note that a loop may be reading the loaders and generators among a state's leaves."""
    for leaf in leaves:
        if isinstance(leaf, Position):
            _note(leaf.holder)
            _note(source_of(leaf.holder))


def _note(holder: Any) -> None:
    if _is_in_use(holder):
        return
    try:
        _in_use[id(holder)] = holder
    except TypeError:
        _held.append(holder)


def _is_in_use(holder: Any) -> bool:
    return id(holder) in _in_use or any(holder is other for other in _held)


def plan_move(move: Move, step: int, *, is_going_on: bool) -> tuple[Position, Move | None]:
    """What a restored state gets for a loader or generator of `like`, and the move that is left to make.

    Args:
        move: That of `like`'s own object to its position in `step`.
        step: The step that is restored.
        is_going_on: Whether the run is known to go on from that step.
    """
    position = move.position
    if isinstance(position.holder, WithheldLoader):
        position = Position(position.holder._loader)
    if is_going_on or not _is_in_use(source_of(position.holder)):
        return position, move._replace(position=position)
    if position.can_be_copied:
        position = position.apart()
        return position, move._replace(position=position)
    if _is_in_use(position.holder) and move._replace(position=position).is_made():
        return position, None
    return Position(WithheldLoader(position.holder, move.label, step)), None
