"""The order of the passes over one listing, and over the bodies within it.

| Pass | Does | Is in |
|---|---|---|
| Blocks | Puts each repeated layer in a checkpoint, for `remat` | `layers/_blocks.py` |
| Roll | Makes a loop of each stack. Its one layer goes through the passes below | `layers/_roll.py` |
| Bodies | Takes the bodies of loops, branches and checkpoints through the passes | Here |
| Precision | Chooses the matmuls to narrow | `_precision.py` |
| Fuse | Replaces the regions with large values | `fuse/` |
| Residuals | Narrows the matmuls that are left, and recomputes what is cheap | `_precision.py`, `_residuals.py` |
"""

import dataclasses
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import jax

from perfkit._compat import differentiation, jaxprs
from perfkit.compiler import _precision, _residuals, fuse, layers
from perfkit.compiler._meanings import Meanings
from perfkit.compiler._primitives import MATMULS
from perfkit.compiler._rewrite import REWRITTEN, Derivatives, Kind, Rewrite, is_rewritten
from perfkit.compiler._staging import traced_like, with_closed_checkpoints, with_users_lines
from perfkit.memory import FlatOperation, Listing, RematSession, Value, listing_of, needed_for, run


@dataclass(frozen=True, kw_only=True)
class Surroundings:
    """What is known of the code around a listing."""

    allows_vjp_rules: bool  # This and the next are as in `Derivatives`.
    is_one_reverse_pass: bool = False
    meanings: Meanings
    remat: RematSession | None = None  # Set if blocks are to be looked for here.
    turns: int = 0  # The length of the scan whose body it is, if any.
    is_layer: bool = False  # It is the body of a loop that `roll` has made.
    is_recomputed: bool = False  # It is within a checkpoint.
    follows_gradient: bool = False  # It takes a gradient as an input.


@dataclass(kw_only=True)
class Passes:
    """The rewrites to apply, and what became of them."""

    fuses: bool
    narrows: bool
    unroll: int | None  # The layers in each turn of a rolled loop. None rolls nothing.
    found: list[Rewrite] = field(default_factory=list)
    rolled_layers: int = 0  # In the deepest stack.

    def kinds(self) -> list[Kind]:
        """One kind of `Rewrite` for each option that is on."""
        options: dict[Kind, bool] = {"chunk": self.fuses, "precision": self.narrows, "roll": self.unroll is not None}
        return [kind for kind, is_on in options.items() if is_on]

    def forget(self) -> None:
        """For a trace that starts again."""
        self.found = []
        self.rolled_layers = 0

    def report_once(self, rewrite: Rewrite) -> None:
        """A line with a matmul is listed once, however many layers run it."""
        if rewrite not in self.found:
            self.found.append(rewrite)

    def opens_remat(self, remat: RematSession | None) -> bool:
        """Whether the listing is to show the insides of checkpoints, in which layers can differ by a constant."""
        return remat is not None or self.unroll is not None

    def apply(
        self, listing: Listing, varied: Collection[Value], results: Collection[Value], around: Surroundings
    ) -> list[FlatOperation]:
        """The listing's operations after the passes, for the derivative of `results` by `varied`."""

        def derivatives_of(listing: Listing) -> Derivatives:
            return Derivatives.of(
                listing,
                varied,
                results,
                allows_vjp_rules=around.allows_vjp_rules,
                is_one_reverse_pass=around.is_one_reverse_pass,
            )

        listing = dataclasses.replace(listing, operations=_alive(listing.operations, listing))
        if self.narrows:
            around.meanings.follow(listing)
        listing, outside_blocks = self._in_layers(listing, derivatives_of(listing), around)
        derivatives = derivatives_of(listing)
        after_gradient = _precision.after_gradient(listing, from_inputs=around.follows_gradient)
        operations = []
        for operation in listing.operations:
            remat = around.remat if operation in outside_blocks else None
            outside = dataclasses.replace(around, remat=remat, follows_gradient=operation in after_gradient)
            operations.append(self._with_rewritten_bodies(operation, derivatives, outside))
        listing = dataclasses.replace(listing, operations=operations)

        narrowed: Collection[FlatOperation] = ()
        if self.narrows:
            narrowed, reports = _precision.choose(listing, around.meanings, after_gradient)
            for report in reports:
                self.report_once(report)
        if self.fuses:
            operations, reports = fuse.fused(listing, derivatives, narrowed)
            operations = _alive(operations, listing)
            self.found += reports
        operations = _precision.narrow(operations, narrowed)
        if not derivatives.needed or around.is_recomputed:
            return operations
        if around.is_layer:
            return _residuals.saving_matmul_results(operations, derivatives)
        if narrowed:
            return _residuals.saving_narrow_values(operations, derivatives)
        return operations

    def _in_layers(
        self, listing: Listing, derivatives: Derivatives, around: Surroundings
    ) -> tuple[Listing, set[FlatOperation]]:
        """The listing with its blocks in checkpoints and its stacks in loops, and the operations outside all blocks."""
        outside_blocks: list[FlatOperation] = []
        operations = listing.operations
        if around.remat is not None:
            operations, outside_blocks = layers.with_checkpointed_blocks(
                operations, derivatives, around.remat, around.turns
            )
        listing = dataclasses.replace(listing, operations=operations)
        if self.unroll is not None and not around.is_layer:
            listing = dataclasses.replace(listing, operations=self._rolled(listing, derivatives, around, self.unroll))
        return dataclasses.replace(listing, operations=with_closed_checkpoints(listing)), set(outside_blocks)

    def _rolled(
        self, listing: Listing, derivatives: Derivatives, around: Surroundings, unroll: int
    ) -> list[FlatOperation]:
        optimizing = _precision.after_gradient(listing, from_inputs=around.follows_gradient)
        excluded = {*optimizing, *filter(is_rewritten, listing.operations)}
        stacks, reports = layers.find_stacks(listing.operations, derivatives, excluded)
        self.found += reports
        self.rolled_layers = max([self.rolled_layers, *(stack.repeat.layers for stack in stacks)])

        def rewrite_layer(layer: Listing, originals: Mapping[Value, Sequence[Value]]) -> list[FlatOperation]:
            varied = [value for value in layer.inputs if any(v in derivatives.varied for v in originals[value])]
            results = [value for value in layer.outputs if any(v in derivatives.needed for v in originals[value])]
            inside = dataclasses.replace(
                around, meanings=around.meanings.of_layer(originals), remat=None, is_layer=True, follows_gradient=False
            )
            located = dataclasses.replace(layer, operations=with_users_lines(layer.operations))
            return self.apply(located, varied, results, inside)

        return layers.rolled(listing, stacks, rewrite_layer, unroll)

    def _with_rewritten_bodies(
        self, operation: FlatOperation, derivatives: Derivatives, around: Surroundings
    ) -> FlatOperation:
        if not jaxprs.has_plain_bodies(operation.eqn) or is_rewritten(operation):
            return operation
        rolls = self.unroll is not None and not around.is_layer
        has_work = self.fuses or self.narrows or rolls or around.remat is not None
        if not has_work or not any(map(has_candidates, jaxprs.inner_jaxprs(operation.eqn))):
            return operation
        is_varied = any(value in derivatives.needed for value in operation.outputs)
        results = [n for n, value in enumerate(operation.outputs) if value in derivatives.needed]
        if operation.name == "scan":  # Whatever it carries may reach a needed result in a later turn.
            _, carried = jaxprs.scan_counts(operation.eqn)
            results += range(carried)

        def rewrite_body(body: Any) -> Any:
            if not has_candidates(body):
                return body
            listing = listing_of(body, opens_remat=self.opens_remat(around.remat))
            for inner in listing.operations:
                inner.callers = (*operation.callers, operation.eqn, *inner.callers)
            varied = listing.inputs if is_varied else []
            inside = dataclasses.replace(
                around,
                meanings=around.meanings.within(operation, listing),
                turns=operation.eqn.params.get("length", 0),
                is_recomputed=around.is_recomputed or jaxprs.is_remat(operation.eqn),
            )

            def rewritten(*operands: Any) -> list[Any]:
                operations = self.apply(listing, varied, [listing.outputs[n] for n in results], inside)
                with jax.named_scope(REWRITTEN):  # A scan's derivative moves some equations out of its body.
                    return run(operations, dict(zip(listing.inputs, operands, strict=True)), listing.outputs)

            return traced_like(body, rewritten)

        return dataclasses.replace(operation, eqn=jaxprs.with_bodies(operation.eqn, rewrite_body))


def has_candidates(jaxpr: Any) -> bool:
    """Whether there is a matmul, at any depth, that has not been through the passes."""
    for eqn in jaxprs.open_jaxpr(jaxpr).eqns:
        is_possible = eqn.primitive.name in MATMULS or any(map(has_candidates, jaxprs.inner_jaxprs(eqn)))
        if is_possible and not differentiation.is_in_scope(eqn, REWRITTEN):
            return True
    return False


def _alive(operations: list[FlatOperation], listing: Listing) -> list[FlatOperation]:
    return needed_for(operations, listing.outputs, with_effects=True)
