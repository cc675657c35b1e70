"""The part of a save that training waits for: describing the state, and handing it to Orbax.

`Saver.prepared` makes every check that can refuse a state before anything is written. What follows from the state's
structure alone is kept from one save to the next.
"""

import contextlib
import json
import weakref
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import jax

from perfkit import _spending
from perfkit._compat import arrays, python
from perfkit.cache import BundleContents, gather_contents
from perfkit.checkpoint import _growth, _hidden, _layout, _loaders, _optimizers
from perfkit.checkpoint._accounts import Accounts
from perfkit.checkpoint._growth import LeafForm, Structure
from perfkit.checkpoint._hidden import StaticHolder
from perfkit.checkpoint._layout import Unaudited, prepare_weights
from perfkit.checkpoint._origin import Origin, OriginRecord, record_origin
from perfkit.checkpoint._outline import StateOutline
from perfkit.checkpoint._places import gather_places
from perfkit.checkpoint._run import Run
from perfkit.checkpoint._tagged import dump_user_json, load_user_json
from perfkit.errors import PerfkitWarning
from perfkit.state import Graph, Template, UnsupportedLeafError, template_of_state


class SaveRequest(NamedTuple):
    """The arguments of `Checkpointer.save`."""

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
    optimizers: list[_optimizers.OptaxState]
    aliases: str  # As JSON.
    holders: list[StaticHolder]
    record: OriginRecord
    warnings: list[str]

    def fits(self, template: Template) -> bool:
        """Whether it also describes `template`."""
        try:
            return list(map(LeafForm.of, template.leaves)) == self.forms and template.graph == self.graph
        except ValueError:  # A pytree's static data cannot be compared if it holds an array.
            return False


# The open savers whose origin came from `restore_or_init`, the oldest first.
_savers_with_init: weakref.WeakValueDictionary[int, "Saver"] = weakref.WeakValueDictionary()


class Saver:
    """Turns a checkpointer's states into steps.

    Attributes:
        origin: What `init` gave, if that is known. Each step records how the state differs from it.
    """

    def __init__(self, run: Run, accounts: Accounts) -> None:
        self.origin: Origin | None = None
        self._accounts = accounts
        self._run = run
        self._last: _StateDescription | None = None
        self._latest_arrays: list[weakref.ref[Any]] = []

    def close(self) -> None:
        """Forget the origin, so that no other saver takes it."""
        self.start_from(None)

    def start_from(self, origin: Origin | None, *, is_init: bool = False) -> None:
        """Compare later saves with `origin`. If it `is_init`'s, savers without one may take it too."""
        self.origin = origin
        self._last = None
        _savers_with_init.pop(id(self), None)
        if is_init:
            _savers_with_init[id(self)] = self

    def start_afresh(self, state: Any) -> list[Any]:
        """Compare later saves with the `state` that `init` has just made. Returns its leaves, if it can be saved."""
        try:
            template = template_of_state(state)
        except UnsupportedLeafError:  # The script may save only a part, and otherwise `save` explains.
            self.start_from(None, is_init=True)
            return []
        _loaders.note_in_use(template.leaves)
        self.start_from(Origin.of_fresh_state(template), is_init=True)
        return template.leaves

    def note_latest(self, leaves: Sequence[Any]) -> None:
        """Remember, without keeping them alive, the arrays that the run's latest step holds."""
        self._latest_arrays = [weakref.ref(leaf) for leaf in leaves if type(leaf) is arrays.ConcreteArray]

    def is_latest(self, state: Any) -> bool:
        """Whether it is made of the very arrays of the latest step, and so has not been trained since."""
        held = [id(leaf) for leaf in _layout.template_of(state).leaves if type(leaf) is arrays.ConcreteArray]
        return bool(held) and held == [id(reference()) for reference in self._latest_arrays]

    @contextlib.contextmanager
    def prepared(self, request: SaveRequest, unaudited: Unaudited | None) -> Iterator[Callable[[], None]]:
        """Yield the function that starts the save, once every rank has accepted the state."""
        run = self._run
        peers = run.peers
        with contextlib.ExitStack() as stack:
            with peers.together("saving"):
                texts = {
                    "extra": dump_user_json(request.extra, "extra"),
                    "metrics": dump_user_json(request.metrics, "metrics"),
                }
                metrics = load_user_json(texts["metrics"])
                ranking_warning = run.retention.review(metrics)
                with python.collector_paused():  # The walk makes many objects, which are gone again after it.
                    leaves, description, record = self._walk(request.state)
                with _spending.Spending("training"):  # The device may still be working on the steps before.
                    jax.block_until_ready([leaf for leaf in leaves if _is_live_array(leaf)])
                texts["ledger"] = json.dumps(vars(self._accounts.ledger_to_store()))
                texts["profiles"] = json.dumps(self._accounts.profiles_to_store())
                texts["origin"] = json.dumps(record._asdict())
                texts["optimizers"] = json.dumps(description.optimizers)
                texts["aliases"] = description.aliases
                texts["keep_best"] = json.dumps(run.retention.keep_best)
                if unaudited is not None:
                    texts["unaudited"] = json.dumps(unaudited)
                places = gather_places(leaves, description.slots, peers)
                weights = prepare_weights(leaves, description.slots, places, texts, has_peers=jax.process_count() > 1)

                if len(peers.ranks) < jax.process_count():
                    for label, position in description.slots.values():
                        peers.check_reach(label, leaves[position])
                agreed = {"the step": request.step, **weights.types}
                peers.check_same(agreed, "The ranks save different states", "Nothing was saved.")
                stack.enter_context(peers.storing_once(weights.local))

                contents = gather_contents() if peers.is_primary else BundleContents()
                run.prepare(request.step, weights.size)
            yield lambda: run.write(request.step, weights.arguments, contents, metrics)
        self.note_latest(leaves)
        _loaders.note_in_use(leaves)
        if ranking_warning:
            run.warnings.append(PerfkitWarning(ranking_warning))
        run.warnings += [PerfkitWarning(text) for text in description.warnings]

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
        optimizers = _optimizers.optax_states(outline)
        aliases = json.dumps(list(_layout.other_paths(outline).items()))
        forms = list(structure.forms)
        return _StateDescription(template.graph, forms, origin, slots, optimizers, aliases, holders, record, warnings)

    def _origin_of(self, outline: StateOutline) -> Origin | None:
        """Find the origin to compare a state with.

        A checkpointer that only saves, such as one for the best steps, takes that of the one which made the state.
        """
        if self.origin is not None:
            if _growth.is_same_state(self.origin.structure.outline, outline):
                return self.origin
            return None
        for other in reversed(list(_savers_with_init.values())):
            if other.origin is None:
                continue
            before = other.origin.structure.outline
            if _growth.is_same_state(before, outline) and all(address in outline.nodes for address, _ in before.slots):
                return other.origin
        return None


def _is_live_array(leaf: Any) -> bool:
    return type(leaf) is arrays.ConcreteArray and not leaf.is_deleted()


def _checked_record(description: _StateDescription, template: Template) -> OriginRecord:
    """Check the arrays in static values, and add their digests. Every save does, as these can change in place."""
    contents = _hidden.search(description.holders, template.objects)
    constants = _hidden.digests(contents)
    origins = [description.origin, *(saver.origin for saver in list(_savers_with_init.values()))]
    given: set[str] = set()
    for origin in origins:
        if origin is not None:
            given.update(origin.constants.values())
    _hidden.check(contents, constants, given, knows_init=description.origin is not None)
    return description.record._replace(constants=constants)
