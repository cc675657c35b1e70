"""Giving each equation of a step its row in the profile, and counting each row's FLOPs and activations."""

import collections
from collections.abc import Sequence
from typing import Any, NamedTuple

from perfkit._compat import jaxprs, locations
from perfkit._flop_marks import GRADIENT
from perfkit.compiler import STACKING, count_flops, is_in_optax, is_or_has_matmul
from perfkit.watching._calls import call_numbers
from perfkit.watching._owners import Path

SCOPE = "perfkit_row_"  # And the label's number.

# The rows for what belongs to no module.
LOSS = ("loss",)
OPTIMIZER = ("optimizer",)
STACKS = ("stacking",)
OTHER = ("other",)
COMMUNICATION = ("communication",)
IDLE = ("idle",)

_UPDATING = "perfkit_updating"
_VIEWS = frozenset({"broadcast_in_dim", "copy", "name", "pvary", "reshape", "squeeze", "stop_gradient"})


class Label(NamedTuple):
    """Where an equation's cost goes. Several owners share it equally."""

    owners: tuple[Path, ...]
    is_backward: bool = False
    is_matmul: bool = False


Sizes = tuple[int, ...]  # The elements of a matmul's result, and of its two operands in order of size.


class Labelling:
    """One walk through a step's jaxpr.

    Attributes:
        jaxpr: A copy in which each equation is in the named scope of its label, and in no other.
        labels: By the numbers in those scopes.
        matmuls: The labels of the matmuls and convolutions, by their sizes.
        flops: By label, and so is `activation_bytes`.
    """

    def __init__(self, jaxpr: Any, owners: Sequence[Sequence[Path]]) -> None:
        self._owners = owners
        self._numbers: dict[Label, int] = {}
        self.matmuls: dict[Sizes, list[Label]] = collections.defaultdict(list)
        self.activation_bytes: collections.Counter[Label] = collections.Counter()
        jaxpr = _with_updates_marked(jaxpr)
        self.flops = count_flops(jaxpr, self._label)
        self.jaxpr = self._relabelled(jaxpr, ())
        self.labels = list(self._numbers)

    def _label(self, eqn: Any, scopes: tuple[str, ...]) -> Label:
        calls = [number for number in call_numbers(scopes) if self._owners[number]]
        if STACKING in scopes:
            owners: Sequence[Path] = [STACKS]
        elif calls:
            owners = self._owners[calls[-1]]
        elif "jvp" in scopes:
            owners = [LOSS]
        else:
            owners = [OPTIMIZER if _UPDATING in scopes else OTHER]
        is_matmul = is_or_has_matmul(eqn) and not jaxprs.inner_jaxprs(eqn)
        return Label(tuple(owners), "transpose" in scopes or GRADIENT in scopes, is_matmul)

    def _relabelled(self, jaxpr: Any, around: tuple[str, ...]) -> Any:
        if "transpose" not in around:
            self._count_activations(jaxprs.open_jaxpr(jaxpr), around)
        eqns = []
        for eqn in jaxprs.open_jaxpr(jaxpr).eqns:
            scopes = around + locations.scopes(eqn)
            label = self._label(eqn, scopes)
            if label.is_matmul:
                operands = sorted(variable.aval.size for variable in eqn.invars[:2])
                self.matmuls[eqn.outvars[0].aval.size, *operands].append(label)
            if jaxprs.has_plain_bodies(eqn):
                eqn = jaxprs.with_bodies(eqn, lambda body, scopes=scopes: self._relabelled(body, scopes))  # type: ignore[misc]
            number = self._numbers.setdefault(label, len(self._numbers))
            eqns.append(locations.in_only_scope(eqn, f"{SCOPE}{number}"))
        return jaxprs.with_equations(jaxpr, eqns)

    def _count_activations(self, jaxpr: Any, around: tuple[str, ...]) -> None:
        """Count the values that this jaxpr's forward equations make, and its backward ones read."""
        backward = [eqn for eqn in jaxpr.eqns if "transpose" in locations.scopes(eqn)]
        producers = jaxprs.producers_of(jaxpr)
        kept = {
            _behind_views(atom, producers) for eqn in backward for atom in eqn.invars if not jaxprs.is_literal(atom)
        }
        for variable in kept & producers.keys():
            if "transpose" not in locations.scopes(producers[variable]) and hasattr(variable.aval, "dtype"):
                label = self._label_of_maker(variable, producers, around)
                if label is not None:
                    self.activation_bytes[label] += variable.aval.size * variable.aval.dtype.itemsize

    def _label_of_maker(self, variable: Any, producers: dict[Any, Any], around: tuple[str, ...]) -> Label | None:
        """None for a call's result that is only a view of its operand, such as of a weight."""
        eqn = producers[variable]
        scopes = around + locations.scopes(eqn)
        for body, _ in jaxprs.bodies(eqn):
            inner = jaxprs.open_jaxpr(body)
            inner_producers = jaxprs.producers_of(inner)
            result = _behind_views(inner.outvars[eqn.outvars.index(variable)], inner_producers)
            if result in inner_producers:
                return self._label_of_maker(result, inner_producers, scopes)
            if eqn.primitive.name != "scan":
                return None
            for reader in inner.eqns:  # Each turn's input, which the loop stacks.
                if any(atom is result for atom in reader.invars):
                    return self._label(reader, scopes + locations.scopes(reader))
        return self._label(eqn, scopes)


def _with_updates_marked(jaxpr: Any) -> Any:
    """The jaxpr, with a scope around each equation that is Optax's or that reads what a gradient has led to."""
    following = set()
    eqns = []
    for eqn in jaxprs.open_jaxpr(jaxpr).eqns:
        reads_gradient = any(atom in following for atom in eqn.invars if not jaxprs.is_literal(atom))
        if reads_gradient or _has_backward_pass(eqn):
            following.update(eqn.outvars)
        if jaxprs.has_plain_bodies(eqn) and "jvp" not in locations.scopes(eqn):
            eqn = jaxprs.with_bodies(eqn, _with_updates_marked)
        if "jvp" not in locations.scopes(eqn) and (reads_gradient or is_in_optax(eqn)):
            eqn = locations.in_one_more_scope(eqn, _UPDATING)
        eqns.append(eqn)
    return jaxprs.with_equations(jaxpr, eqns)


def _has_backward_pass(eqn: Any) -> bool:
    inside = (inner for body in jaxprs.inner_jaxprs(eqn) for inner, _ in jaxprs.equations(body))
    return "transpose" in locations.scopes(eqn) or any("transpose" in locations.scopes(inner) for inner in inside)


def _behind_views(atom: Any, producers: dict[Any, Any]) -> Any:
    """The variable whose memory `atom` is in, or None for a literal."""
    while not jaxprs.is_literal(atom):
        if atom not in producers or producers[atom].primitive.name not in _VIEWS:
            return atom
        atom = producers[atom].invars[0]
    return None
