"""Reconciling what `init` gives today with a step's record of what it gave then, and of what training changed.

The structure grows as it did in training, provided that `init` still gives the same arrays. A static value or an
injected hyperparameter has three versions: initial, saved and today's. If only an edit of `init` changed it, it
follows the edit. If training changed it, the checkpoint wins.
"""

import re
from collections.abc import Mapping
from typing import Any

import jax
import numpy as np
from jax.sharding import Mesh

from perfkit._compat import nnx
from perfkit._compat.treedefs import UndescribableError
from perfkit._report import log
from perfkit.checkpoint import _layout, _origin
from perfkit.checkpoint._growth import Growth, apply_growth
from perfkit.checkpoint._layout import ItemContents
from perfkit.checkpoint._matching import Mismatch
from perfkit.checkpoint._origin import (
    UNKNOWN,
    Origin,
    OriginRecord,
    ValueOf,
    are_equal,
    encode_or_unknown,
    hyperparam_to_json,
    injected_hyperparams,
)
from perfkit.checkpoint._outline import Names, StateOutline
from perfkit.state import Slot, Static, Template


class Resumption:
    """A template, adjusted to what a step recorded.

    Edits count only if the template is from `init`. A `like` gives the structure, and its values mean nothing.

    Attributes:
        template: What to restore into, and `outline` is its outline.
        origin: For the steps that follow. It is complete once `amend_hyperparams` has run.
        obstacle: Why the template could not be grown as the state had, if so.
        warnings: To issue once the restore has succeeded.
    """

    def __init__(
        self, template: Template, value_of: ValueOf, contents: ItemContents, mesh: Mesh | None, *, is_init: bool
    ) -> None:
        self.template = template
        self.outline = StateOutline(template.graph)
        self.origin = Origin(template, self.outline)
        self.obstacle: str | None = None
        self.warnings: list[str] = []
        self._record = OriginRecord(**contents.origin)
        self._value_of = value_of
        self._is_init = is_init
        self._compare_constants()
        self._grow(contents, mesh)

    def _compare_constants(self) -> None:
        for address, digest in self._record.constants.items():
            if self.origin.constants.get(address, digest) != digest:
                self.warnings.append(
                    f"{address} holds other arrays than when the step was saved. They are constants to a checkpoint, "
                    "and so come from `init`. If they are drawn at random, fix their seed or make them variables."
                )

    def _grow(self, contents: ItemContents, mesh: Mesh | None) -> None:
        record = self._record
        is_same_init = record.digest == self.origin.digest
        growth = self._static_changes(is_growing=is_same_init)
        if is_same_init:
            growth.update(record.growth)
        elif record.growth:
            self.obstacle = "training changed its structure, which comes back only while `init` gives what it gave then"
            if not self._is_init:
                self.origin.inherited = record
        if not growth:
            return
        try:
            references = self.origin.references
            self.template = apply_growth(self.template, self.outline, growth, contents.leaves, references, mesh)
        except UndescribableError as error:
            raise Mismatch([f"what training changed cannot be rebuilt without {error}"]) from None
        self.outline = StateOutline(self.template.graph)

    def _static_changes(self, *, is_growing: bool) -> Growth:
        """The entries that put back the saved static values, except those that follow an edit."""
        changes: Growth = {}
        for address, entry in self._record.statics.items():
            node = self.outline.nodes.get(address)
            if node is None or type(node.part) is not Static:
                continue
            saved = entry["saved"]
            initial = entry.get("initial", UNKNOWN)
            here = encode_or_unknown(node.part.value, self.origin.references)
            if not self._is_init:
                self.origin.statics[address] = initial
            if are_equal(here, saved) or (entry.get("with_growth") and not is_growing):
                continue
            is_flaxs_own = nnx.is_bookkeeping(address.rpartition(".")[2])
            if is_flaxs_own or not self._follows_edit(address, initial, saved, here):
                changes[address] = ["static", saved]
        return changes

    def _follows_edit(self, address: str, initial: Any, saved: Any, here: Any) -> bool:
        """Decide whether today's value `here` wins over the saved one, and say so. All three are encoded."""
        if not self._is_init or are_equal(here, initial):
            return False
        was = _shown(saved)
        now = _shown(here)
        if are_equal(saved, initial):
            log.warning("%s follows the edited `init`: it was %s, and is now %s.", address, was, now)
            return True
        if initial == UNKNOWN:
            log.warning("%s is %s as it was saved, and not %s as `init` gives it.", address, was, now)
        else:
            self.warnings.append(
                f"{address} was edited in `init`, from {_shown(initial)} to {now}, but training had changed it too. "
                f"It stays {was}, as it was saved. To overrule that, set it after restoring."
            )
        return False

    def amend_hyperparams(self, values: dict[int, Any], pairs: Mapping[int, Names], fresh: Mapping[int, Any]) -> None:
        """Let the hyperparameters among the `values` that were read follow an edit of `init`.

        All three go by a leaf's position. `pairs` has the stored paths, and `fresh` the leaves that were initialised.
        """
        before = self.origin.structure.outline
        injected = dict(injected_hyperparams(before))
        recorded = {_words(address)[1:]: value for address, value in self._record.hyperparams.items()}
        for address in {*injected, *_origin.numbers_turned_arrays(before, self.outline)}:
            node = self.outline.nodes.get(address)
            if node is None or type(node.part) is not Slot:
                continue
            position = node.part.position
            if position in fresh:
                self.origin.hyperparams[address] = hyperparam_to_json(np.asarray(fresh[position]))
            elif isinstance(values.get(position), np.ndarray):
                # In a longer chain it has moved, and is recorded under the address that it had.
                initial = self._record.hyperparams.get(address, UNKNOWN)
                if pairs[position] != _layout.names_of(node.path):
                    initial = recorded.get(_words("/".join(pairs[position])), initial)
                given = before.nodes[address].part
                values[position] = self._amend_hyperparam(address, given, initial, values[position])

    def _amend_hyperparam(self, address: str, given: Slot | Static, initial: Any, stored: np.ndarray) -> np.ndarray:
        """Choose between the `stored` value of a hyperparameter and the one that `init` has `given` today."""
        self.origin.hyperparams[address] = initial
        saved = hyperparam_to_json(stored)
        if not self._is_init or saved == UNKNOWN:
            return stored
        # The first update casts it to the type of the gradients.
        is_unchanged = initial != UNKNOWN and np.array_equal(np.asarray(initial).astype(stored.dtype), stored)
        value: np.ndarray | None
        if isinstance(given, Static):
            value = np.asarray(given.value)
        else:  # One that training has changed, such as a schedule's, is not worth computing.
            value = self._value_of(given.position, is_unchanged)
        if value is None:
            return stored

        here = hyperparam_to_json(value)
        self.origin.hyperparams[address] = here
        dtype = stored.dtype
        if value.dtype.kind == "f" and dtype.kind in "iu":  # As when a rate of 0 becomes 0.1.
            dtype = jax.dtypes.canonicalize_dtype(float)
        edited = value.astype(dtype)
        if edited.shape != stored.shape or np.array_equal(edited, stored):
            return stored
        if is_unchanged:
            saved = initial
        if self._follows_edit(address, initial, saved, here):
            return edited
        return stored


def _words(text: str) -> tuple[str, ...]:
    """The names in an address or a path, without the punctuation between them."""
    return tuple(re.findall(r"\w+", text))


def _shown(data: Any) -> str:
    """An encoded value as short text, for a message."""
    match data:
        case ["float", text]:
            return f"{float.fromhex(text):g}"
        case float():
            return f"{data:g}"
    return f"{data!r:.60}"
