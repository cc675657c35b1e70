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
_open_handovers: weakref.WeakSet["Handover"] = weakref.WeakSet()


class WithheldLoader:
    """Stands for a loader that was not moved to a restored step's position. Reading it says what to do."""

    def __init__(self, loader: Any, label: str, step: int) -> None:
        self._loader = loader
        self._explanation = (
            f"{label} was not restored from step {step}, because a running loop may be reading that loader. To go on "
            f"training from there, call rewind({step}) first, and restore after it. To read the data beside the loop, "
            "pass as `like` a function that makes a new loader."
        )

    def get_state(self) -> Any:
        """Where the loader itself is. A loop that has kept it may save the restored state, and must not be refused."""
        return Position(self._loader).get()

    def _refuse(self, *arguments: Any) -> NoReturn:
        raise CheckpointError(self._explanation)

    __iter__ = __next__ = __len__ = __getitem__ = __enter__ = __exit__ = set_state = _refuse

    def __getattr__(self, name: str) -> NoReturn:
        raise AttributeError(vars(self).get("_explanation", name))

    def __bool__(self) -> bool:
        return True

    def __repr__(self) -> str:
        return f"<{self._explanation}>"


class Handover:
    """Decides which of `like`'s loaders and generators the restores of one checkpointer may move."""

    def __init__(self) -> None:
        self._resumed: list[Any] = []  # The loaders and generators that `restore_or_init` gave here first.
        self._has_trained = False
        self._rewound_to: int | None = None  # Until that step is restored, or training goes on.
        self._last_restore: tuple[int, set[int]] | None = None  # Its step, and the identities of the loaders it gave.

    def note_resumed(self, leaves: Iterable[Any]) -> None:
        """Note the leaves of the state that `restore_or_init` gives."""
        sources = [source_of(leaf.holder) for leaf in leaves if isinstance(leaf, Position)]
        self._resumed = [source for source in sources if not self._is_another_runs(source)]
        _open_handovers.add(self)

    def check_may_resume(self, moves: Iterable[Move]) -> None:
        """Raise `CheckpointError` if a resume would move what the loop of another open checkpointer reads."""
        for move in moves:
            if self._is_another_runs(source_of(move.position.holder)):
                raise CheckpointError(
                    f"{move.label} is in the state that another open Checkpointer's restore_or_init gave, and resuming "
                    "here would move its data. Close that one first, or call restore, which leaves the data alone."
                )

    def close(self) -> None:
        """Let other checkpointers resume with the same loaders."""
        self._resumed = []

    def note_training(self) -> None:
        """Note that the loop has reached a step. This runs at every step."""
        self._has_trained = True
        self._rewound_to = None
        self._last_restore = None

    def note_rewind(self, step: int) -> None:
        self._rewound_to = step

    def note_restored(self, step: int, leaves: Iterable[Any]) -> None:
        holders = [leaf.holder for leaf in leaves if isinstance(leaf, Position)]
        self._last_restore = step, set(map(id, holders))
        if step == self._rewound_to:
            self._rewound_to = None

    def hand_over(
        self, position: Position, move: Move | None, step: int, *, is_in_a_state: bool
    ) -> tuple[Position, Move | None]:
        """What a restored state gets for `position`, and the move that is left to make.

        Args:
            position: A loader or a generator of `like`.
            move: What would take it to its place in `step`, if the step has one.
            step: The step that is restored.
            is_in_a_state: Whether `like` is a state, as opposed to a function that has just made the object.
        """
        is_live = _is_in_use(source_of(position.holder))
        if is_in_a_state and self._has_trained:  # The loop may have made a new loader since the last due save.
            is_live = True
        if not is_live or self._goes_back(position, step):
            return position, move
        if position.can_be_copied:
            own = position.apart()
            return own, None if move is None else move._replace(position=own)
        if move is None:
            return position, None
        return Position(WithheldLoader(position.holder, move.label, step)), None

    def _is_another_runs(self, source: Any) -> bool:
        others = [handover for handover in _open_handovers if handover is not self]
        return any(source is resumed for handover in others for resumed in handover._resumed)

    def _goes_back(self, position: Position, step: int) -> bool:
        """Whether the run was rewound to `step`, and this loader has yet to follow."""
        if step != self._rewound_to:
            return False
        if self._last_restore is None:
            return True
        last_step, given = self._last_restore
        return last_step != step or id(position.holder) not in given


def without_stand_in(position: Position) -> Position:
    """The position of the loader itself, if `like` comes from a restore that withheld it."""
    if isinstance(position.holder, WithheldLoader):
        return Position(position.holder._loader)
    return position


def note_in_use(leaves: Iterable[Any]) -> None:
    """Note that a loop may be reading the loaders and generators among a state's leaves."""
    for leaf in leaves:
        if isinstance(leaf, Position):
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
