"""Running a step so that the passes rewrite it.

A step's own jaxpr is already differentiated, and nothing in it marks a layer or a loss. So a `RewriteSession` steps in
earlier. Whenever JAX is about to differentiate a function, the session traces that function, rewrites its operations,
and hands JAX the result. The step itself then gets the same treatment, for the code outside any gradient.
"""

import contextlib
import contextvars
import dataclasses
import functools
import traceback
from collections.abc import Callable, Collection, Iterator
from dataclasses import dataclass
from typing import Any, TypeVar

import jax
import jax.extend

from perfkit import _report
from perfkit._compat import differentiation, jaxprs, tracing
from perfkit._text import summary
from perfkit.compiler import _precision, _residuals, fuse
from perfkit.compiler._meanings import Meanings
from perfkit.compiler._primitives import MATMULS
from perfkit.compiler._rewrite import (
    REWRITTEN,
    Derivatives,
    Kind,
    ObstacleError,
    Rewrite,
    first_user_line,
    is_rewritten,
)
from perfkit.compiler._staging import listing_and_closure, staged, traced_like, without_aux
from perfkit.errors import PerfkitWarning
from perfkit.fingerprint import standing_in
from perfkit.kernels import narrowing_kernels
from perfkit.memory import FlatOperation, Listing, Value, listing_of, needed_for, run

T = TypeVar("T")
_current: contextvars.ContextVar["RewriteSession | None"] = contextvars.ContextVar("rewrite session", default=None)


@dataclass(frozen=True, kw_only=True)
class _Surroundings:
    """What is known of the code around a listing."""

    allows_vjp_rules: bool  # As in `Derivatives`.
    meanings: Meanings
    is_recomputed: bool = False  # It is within a checkpoint.
    follows_gradient: bool = False  # It takes a gradient as an input.


class RewriteSession:
    """The rewrites for one trace of a step, and what became of them."""

    def __init__(self, *, fuses: bool, narrows: bool, is_asked_for: bool, is_outermost: bool) -> None:
        """Start a session.

        Args:
            fuses: Whether to apply `fuse`.
            narrows: Whether to apply `precision`.
            is_asked_for: False if only a search is trying it, so that a failure deserves no warning.
            is_outermost: False if transformations may yet be applied to the trace.
        """
        self.found: list[Rewrite] = []
        self._ended_traces: set[Any] = set()
        self._fuses = fuses
        self._narrows = narrows
        self._is_asked_for = is_asked_for
        self._is_outermost = is_outermost

    def run(self, step: Callable[[], T], where: str) -> T:
        """Call `step` rewritten, or as it is if that fails. `where` is its own place in the code."""
        self.found = []
        try:
            # With shared caches, an inner jit could skip the hook, or keep its rewritten trace for other callers.
            with self._hooked(), tracing.fresh_trace_caches():
                return self._run_step(step)
        except Warning:
            raise
        except ObstacleError as obstacle:
            failure = str(obstacle)
        except Exception as error:  # noqa: BLE001 - if the step itself is at fault, it raises this again below
            failure = f"it cannot be traced with rewrites ({summary(error)})"
        result = step()
        if self._is_asked_for:
            _report.warn(PerfkitWarning(f"The step at {where} runs as it was written, because {failure}."))
        kinds: dict[Kind, bool] = {"chunk": self._fuses, "precision": self._narrows}
        self.found = [Rewrite(kind, where, False, failure) for kind, is_wanted in kinds.items() if is_wanted]
        return result

    @contextlib.contextmanager
    def _hooked(self) -> Iterator[None]:
        token = _current.set(self)
        try:
            report = self._report_narrow_kernel if self._narrows else None
            with standing_in(*differentiation.LINEARIZE, _stand_in), narrowing_kernels(report):
                yield
        finally:
            _current.reset(token)
            self._ended_traces.clear()

    def _report_narrow_kernel(self) -> None:
        lines = ((frame.f_code.co_filename, line) for frame, line in traceback.walk_stack(None))
        self._report_once(Rewrite("precision", first_user_line(lines) or "", True))

    def _report_once(self, rewrite: Rewrite) -> None:
        """A line with a matmul is listed once, however many layers run it."""
        if rewrite not in self.found:
            self.found.append(rewrite)

    def _run_step(self, step: Callable[[], T]) -> T:
        traced, rebuild = staged(step, self._ended_traces)
        if not _has_candidates(traced):  # As in most training steps, whose matmuls are all under the gradient.
            return rebuild(jax.extend.core.jaxpr_as_fun(traced)())
        listing, closure = listing_and_closure(traced)
        varied: list[Value] = []
        if not self._is_outermost and tracing.is_differentiating():
            varied = list(closure)
        around = _Surroundings(allows_vjp_rules=False, meanings=self._meanings_of(closure))
        operations = self._rewritten(listing, varied, listing.outputs, around)
        return rebuild(run(operations, closure, listing.outputs))

    def differentiated(self, function: Callable[..., Any], *args: Any, has_aux: bool, is_reverse: bool) -> Any:
        """Call `function` rewritten, on arguments that JAX is differentiating it by."""
        traced, rebuild = staged(functools.partial(function, *args), self._ended_traces)
        listing, closure = listing_and_closure(traced)
        arguments = set(map(id, jax.tree.leaves(args)))
        varied = [value for value, tracer in closure.items() if id(tracer) in arguments]
        results = listing.outputs
        if has_aux:
            results = without_aux(rebuild, listing.outputs)
        allows_vjp_rules = is_reverse and not differentiation.is_in_forward_mode()
        around = _Surroundings(allows_vjp_rules=allows_vjp_rules, meanings=self._meanings_of(closure))
        operations = self._rewritten(listing, varied, results, around)
        with jax.named_scope(REWRITTEN):
            return rebuild(run(operations, closure, listing.outputs))

    def _meanings_of(self, closure: dict[Value, Any]) -> Meanings:
        return Meanings.of_closure(closure) if self._narrows else Meanings()

    def _rewritten(
        self, listing: Listing, varied: Collection[Value], results: Collection[Value], around: _Surroundings
    ) -> list[FlatOperation]:
        """The listing's operations after the passes, for the derivative of `results` by `varied`."""
        listing = dataclasses.replace(listing, operations=_alive(listing.operations, listing))
        derivatives = Derivatives.of(listing, varied, results, allows_vjp_rules=around.allows_vjp_rules)
        if self._narrows:
            around.meanings.follow(listing)
        after_gradient = _precision.after_gradient(listing, from_inputs=around.follows_gradient)
        operations = [
            self._with_rewritten_bodies(operation, derivatives, around, operation in after_gradient)
            for operation in listing.operations
        ]
        listing = dataclasses.replace(listing, operations=operations)

        narrowed: Collection[FlatOperation] = ()
        if self._narrows:
            narrowed, reports = _precision.choose(listing, around.meanings, after_gradient)
            for report in reports:
                self._report_once(report)
        if self._fuses:
            operations, reports = fuse.fused(listing, derivatives, narrowed)
            operations = _alive(operations, listing)
            self.found += reports
        if narrowed:
            operations = _precision.narrow(operations, narrowed)
            if derivatives.needed and not around.is_recomputed:
                operations = _residuals.saving_narrow_values(operations, derivatives)
        return operations

    def _with_rewritten_bodies(
        self, operation: FlatOperation, derivatives: Derivatives, around: _Surroundings, follows_gradient: bool
    ) -> FlatOperation:
        if not jaxprs.has_plain_bodies(operation.eqn) or is_rewritten(operation):
            return operation
        if not any(map(_has_candidates, jaxprs.inner_jaxprs(operation.eqn))):
            return operation
        is_varied = any(value in derivatives.needed for value in operation.outputs)
        results = [n for n, value in enumerate(operation.outputs) if value in derivatives.needed]
        if operation.name == "scan":  # Whatever it carries may reach a needed result in a later turn.
            _, carried = jaxprs.scan_counts(operation.eqn)
            results += range(carried)

        def rewrite_body(body: Any) -> Any:
            if not _has_candidates(body):
                return body
            listing = listing_of(body, opens_remat=False)
            for inner in listing.operations:
                inner.callers = (*operation.callers, operation.eqn, *inner.callers)
            varied = listing.inputs if is_varied else []
            inside = dataclasses.replace(
                around,
                meanings=around.meanings.within(operation, listing),
                is_recomputed=around.is_recomputed or jaxprs.is_remat(operation.eqn),
                follows_gradient=follows_gradient,
            )

            def rewritten(*operands: Any) -> list[Any]:
                operations = self._rewritten(listing, varied, [listing.outputs[n] for n in results], inside)
                with jax.named_scope(REWRITTEN):  # A scan's derivative moves some equations out of its body.
                    return run(operations, dict(zip(listing.inputs, operands, strict=True)), listing.outputs)

            return traced_like(body, rewritten)

        return dataclasses.replace(operation, eqn=jaxprs.with_bodies(operation.eqn, rewrite_body))


def _stand_in(original: Callable[..., Any]) -> Callable[..., Any]:
    def wrap(function: Callable[..., Any], **kind: bool) -> Callable[..., Any]:
        session = _current.get()
        if session is None or fuse.is_differentiating_a_chunk():
            return function
        return functools.partial(session.differentiated, function, **kind)

    return differentiation.linearizing(original, wrap)


def _has_candidates(jaxpr: Any) -> bool:
    """Whether there is a matmul, at any depth, that has not been through the passes."""
    for eqn in jaxprs.open_jaxpr(jaxpr).eqns:
        is_possible = eqn.primitive.name in MATMULS or any(map(_has_candidates, jaxprs.inner_jaxprs(eqn)))
        if is_possible and not differentiation.is_in_scope(eqn, REWRITTEN):
            return True
    return False


def _alive(operations: list[FlatOperation], listing: Listing) -> list[FlatOperation]:
    return needed_for(operations, listing.outputs, with_effects=True)
