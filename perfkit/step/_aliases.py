"""Protecting second array objects on a state's buffers, as `device_put` makes, when the state is new to a step."""

import weakref
from typing import Any

from perfkit.state._call import Call, argument_of
from perfkit.state._graph import Ref
from perfkit.step import _buffers
from perfkit.step._dispatch import Dispatcher

# A search goes through every array of the process. Past these first ones, a new state that is small is copied instead.
_FREE_SEARCHES = 4


class Newcomers:
    """Remembers which NNX objects a step has been passed, without keeping them alive."""

    def __init__(self) -> None:
        self._seen: weakref.WeakValueDictionary[int, Any] = weakref.WeakValueDictionary()
        self._searches = 0

    def protect(self, call: Call, dispatcher: Dispatcher, *, is_slow_anyway: bool) -> None:
        """For a call with new objects or a new executable. A loop may pass a fresh `nnx.Rngs` every time."""
        fresh = self._fresh_slots(call).intersection(dispatcher.protected())
        if self._searches >= _FREE_SEARCHES and _buffers.are_small(call.arrays, fresh) and not is_slow_anyway:
            _buffers.copy(call.arrays, fresh)
        else:
            self._searches += 1
            dispatcher.copy_aliased(call.arrays)

    def _fresh_slots(self, call: Call) -> set[int]:
        """The inputs in each argument but those that consist of objects that were passed before."""
        is_known: dict[int | str, bool] = {}
        for path, leaf in zip(call.graph.root.paths, call.graph.root.leaves, strict=True):  # type: ignore[union-attr]
            live = call.objects[leaf.position] if type(leaf) is Ref else None
            was_passed = live is not None and self._seen.get(id(live)) is live
            is_known[argument_of(path)] = was_passed and is_known.get(argument_of(path), True)
            if hasattr(type(live), "__weakref__"):
                self._seen[id(live)] = live
        return {slot for path, slot in call.slots() if not is_known[argument_of(path)]}
