"""The part of a save that training waits for: describing the state, and handing it to Orbax."""

import contextlib
import json
import weakref
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import jax

from perfkit._compat import arrays, python
from perfkit.cache import Cargo, gather_cargo
from perfkit.checkpoint import _growth, _hidden, _layout
from perfkit.checkpoint._growth import LeafForm, Structure
from perfkit.checkpoint._hidden import StaticHolder
from perfkit.checkpoint._layout import dump_user_json, load_user_json, prepare_weights
from perfkit.checkpoint._origin import Origin, OriginRecord, record_origin
from perfkit.checkpoint._outline import StateOutline
from perfkit.checkpoint._run import Run
from perfkit.errors import PerfkitWarning
from perfkit.state import Graph, Template


class SaveRequest(NamedTuple):
    step: int
    state: Any
    extra: Any
    metrics: Any


class _StateDescription(NamedTuple):
    """What follows from a state's structure alone, and so is mostly the same from one save to the next."""

    graph: Graph
    forms: list[LeafForm]
    origin: Origin | None
    slots: _layout.Slots
    holders: list[StaticHolder]
    record: OriginRecord
    warnings: list[str]

    def fits(self, template: Template) -> bool:
        try:
            return list(map(LeafForm.of, template.leaves)) == self.forms and template.graph == self.graph
        except ValueError:  # A pytree's static data cannot be compared if it holds an array.
            return False


# The open savers whose origin came from `restore_or_init`, the oldest first.
_savers_with_init: weakref.WeakValueDictionary[int, "Saver"] = weakref.WeakValueDictionary()


class Saver:
    def __init__(self, run: Run) -> None:
        self.origin: Origin | None = None
        self._run = run
        self._last: _StateDescription | None = None
        self._latest_arrays: list[weakref.ref[Any]] = []

    def close(self) -> None:
        self.start_from(None)

    def start_from(self, origin: Origin | None, *, is_init: bool = False) -> None:
        self.origin = origin
        self._last = None
        _savers_with_init.pop(id(self), None)
        if is_init:
            _savers_with_init[id(self)] = self

    def note_latest(self, leaves: Sequence[Any]) -> None:
        """These are what the run's latest step holds."""
        self._latest_arrays = [weakref.ref(leaf) for leaf in leaves if type(leaf) is arrays.ConcreteArray]

    def is_latest(self, state: Any) -> bool:
        """Whether it is made of the very arrays of the latest step, and so has not been trained since."""
        held = [id(leaf) for leaf in _layout.template_of(state).leaves if type(leaf) is arrays.ConcreteArray]
        return bool(held) and held == [id(reference()) for reference in self._latest_arrays]

    @contextlib.contextmanager
    def prepared(self, snapshot: SaveRequest, unaudited: Any) -> Iterator[Callable[[], None]]:
        """Yields the function that starts the save, once every rank has accepted the state."""
        run = self._run
        peers = run.peers
        with contextlib.ExitStack() as stack:
            with peers.together("saving"):
                texts = {name: dump_user_json(getattr(snapshot, name), name) for name in ("extra", "metrics")}
                metrics = load_user_json(texts["metrics"])
                unranked = run.retention.review(metrics)
                with python.collector_paused():  # The walk makes many objects, which are gone again after it.
                    leaves, description, record = self._walk(snapshot.state)
                texts["origin"] = json.dumps(record._asdict())
                texts["keep_best"] = json.dumps(run.retention.keep_best)
                if unaudited is not None:
                    texts["unaudited"] = json.dumps(unaudited)
                weights = prepare_weights(leaves, description.slots, texts, has_peers=jax.process_count() > 1)
                if len(peers.ranks) < jax.process_count():
                    for label, position in description.slots.values():
                        peers.check_reach(label, leaves[position])
                agreed = {"the step": snapshot.step, **weights.types}
                peers.check_same(agreed, "The ranks save different states", "Nothing was saved.")
                stack.enter_context(peers.storing_once(weights.local))
                cargo = gather_cargo() if peers.is_primary else Cargo()
                run.prepare(snapshot.step, weights.size)
            yield lambda: run.write(snapshot.step, weights.arguments, cargo, metrics)
        self.note_latest(leaves)
        run.warnings += [PerfkitWarning(text) for text in (unranked, *description.warnings) if text]

    def _walk(self, state: Any) -> tuple[list[Any], _StateDescription, OriginRecord]:
        template = _layout.template_of(state)
        if self._last is None or not self._last.fits(template):
            self._last = self._describe(template)
        return template.leaves, self._last, _checked_record(self._last, template)

    def _describe(self, template: Template) -> _StateDescription:
        outline = StateOutline(template.graph)
        structure = Structure.of(template.leaves, outline)
        slots = _layout.slots_of(outline)
        origin = self._origin_of(outline)
        record, warnings = record_origin(origin, structure)
        holders = _hidden.holders_in(outline)
        return _StateDescription(template.graph, list(structure.forms), origin, slots, holders, record, warnings)

    def _origin_of(self, outline: StateOutline) -> Origin | None:
        """A checkpointer that only saves, such as the best steps, takes that of the one which made the state."""
        if self.origin is not None:
            return self.origin if _growth.is_same_state(self.origin.structure.outline, outline) else None
        for other in reversed(list(_savers_with_init.values())):
            if other.origin is None:
                continue
            before = other.origin.structure.outline
            if _growth.is_same_state(before, outline) and all(address in outline.nodes for address, _ in before.slots):
                return other.origin
        return None


def _checked_record(description: _StateDescription, template: Template) -> OriginRecord:
    """In every save, since a static value can change in place."""
    contents = _hidden.search(description.holders, template.objects)
    constants = _hidden.digests(contents)
    origins = [description.origin, *(saver.origin for saver in list(_savers_with_init.values()))]
    given = {digest for origin in origins if origin is not None for digest in origin.constants.values()}
    _hidden.check(contents, constants, given, knows_init=description.origin is not None)
    return description.record._replace(constants=constants)
