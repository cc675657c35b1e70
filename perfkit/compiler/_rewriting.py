"""Running a step so that the passes rewrite it.

A step's own jaxpr is already differentiated, and nothing in it marks a layer or a loss. So a `RewriteSession` steps in
earlier. Whenever JAX is about to differentiate a function, the session traces that function, rewrites its operations,
and hands JAX the result. The step itself then gets the same treatment, for the code outside any gradient.
"""

import contextlib
import contextvars
import functools
import traceback
from collections.abc import Callable, Collection, Iterator
from typing import Any, TypeVar

import jax
import jax.extend

from perfkit import _report
from perfkit._compat import differentiation, tracing
from perfkit._text import summary
from perfkit.compiler import fuse
from perfkit.compiler._meanings import Meanings
from perfkit.compiler._passes import Passes, Surroundings, has_candidates
from perfkit.compiler._rewrite import REWRITTEN, ObstacleError, Rewrite, first_user_line
from perfkit.compiler._staging import listing_and_closure, staged, without_aux
from perfkit.errors import PerfkitWarning
from perfkit.fingerprint import standing_in
from perfkit.kernels import narrowing_kernels
from perfkit.memory import FlatOperation, Listing, NeedsModulesError, RematSession, Value, run

T = TypeVar("T")
_current: contextvars.ContextVar["RewriteSession | None"] = contextvars.ContextVar("rewrite session", default=None)


class RewriteSession:
    """The rewrites for one trace of a step, and what became of them."""

    def __init__(self, passes: Passes, remat: RematSession | None, *, is_asked_for: bool, is_outermost: bool) -> None:
        """Start a session.

        Args:
            passes: The rewrites to apply.
            remat: Set if blocks are to be rematerialized.
            is_asked_for: False if only a search is trying the rewrites, so that a failure deserves no warning.
            is_outermost: False if transformations may yet be applied to the trace.
        """
        self._passes = passes
        self._remat = remat
        self._is_asked_for = is_asked_for
        self._is_outermost = is_outermost
        self._ended_traces: set[Any] = set()
        self._open_derivatives = 0  # How many differentiated functions are being traced.
        self._blocks_for: RematSession | None = None  # Set while blocks are looked for in the equations.

    @property
    def found(self) -> list[Rewrite]:
        return self._passes.found

    @property
    def rolled_layers(self) -> int:
        return self._passes.rolled_layers

    def run(self, step: Callable[[], T], where: str) -> T:
        """Call `step` rewritten, or as it is if that fails. `where` is its own place in the code."""
        if self._remat is not None:
            try:
                with self._finding_blocks(self._remat):
                    return self._attempt(step, where)
            except NeedsModulesError:
                _report.log.debug("The blocks of the step at %s are found by their modules' calls.", where)
            except ObstacleError as obstacle:
                self._remat.obstacle = str(obstacle)
        self._passes.forget()
        if not self._passes.kinds():
            return step()

        try:
            return self._attempt(step, where)
        except ObstacleError as obstacle:
            failure = str(obstacle)
        self._passes.forget()
        result = step()
        if self._is_asked_for:
            _report.warn(PerfkitWarning(f"The step at {where} runs as it was written, because {failure}."))
        self._passes.found = [Rewrite(kind, where, False, failure) for kind in self._passes.kinds()]
        return result

    def _attempt(self, step: Callable[[], T], where: str) -> T:
        """If it raises, it has added nothing to the running trace."""
        self._passes.forget()
        try:
            # With shared caches, an inner jit could skip the hook, or keep its rewritten trace for other callers.
            with self._hooked(), tracing.fresh_trace_caches():
                result = self._run_step(step)
        except (Warning, ObstacleError, NeedsModulesError):
            raise
        except Exception as error:
            # If the step itself is at fault, it raises this again when it runs as it was written.
            raise ObstacleError(f"it cannot be traced with rewrites ({summary(error)})") from error
        if "roll" in self._passes.kinds() and not any(rewrite.kind == "roll" for rewrite in self.found):
            self.found.append(Rewrite("roll", where, False, "no layers with a matmul or a convolution repeat"))
        return result

    @contextlib.contextmanager
    def _finding_blocks(self, remat: RematSession) -> Iterator[None]:
        self._blocks_for = remat
        remat.uses_equations = True
        try:
            yield
        finally:
            self._blocks_for = None
            remat.uses_equations = False

    @contextlib.contextmanager
    def _hooked(self) -> Iterator[None]:
        token = _current.set(self)
        try:
            report = self._report_narrow_kernel if self._passes.narrows else None
            with standing_in(*differentiation.LINEARIZE, _stand_in), narrowing_kernels(report):
                yield
        finally:
            _current.reset(token)
            self._ended_traces.clear()

    def _report_narrow_kernel(self) -> None:
        lines = ((frame.f_code.co_filename, line) for frame, line in traceback.walk_stack(None))
        self._passes.report_once(Rewrite("precision", first_user_line(lines) or "", True))

    def _run_step(self, step: Callable[[], T]) -> T:
        traced, rebuild = staged(step, self._ended_traces)
        evaluate = jax.extend.core.jaxpr_as_fun(traced)
        if has_candidates(traced):  # Most training steps have none, as their matmuls are all under the gradient.
            remat = None if self._is_outermost else self._blocks_for
            listing, closure = listing_and_closure(traced, opens_remat=self._passes.opens_remat(remat))
            varied: list[Value] = []
            if not self._is_outermost and tracing.is_differentiating():
                varied = list(closure)
            around = Surroundings(allows_vjp_rules=False, meanings=self._meanings_of(closure), remat=remat)
            operations = self._rewritten(listing, varied, listing.outputs, around)
            evaluate = functools.partial(run, operations, closure, listing.outputs)
        if self._blocks_for is not None:
            self._blocks_for.check_all_found()
        return rebuild(evaluate())

    def differentiated(self, function: Callable[..., Any], *args: Any, has_aux: bool, is_reverse: bool) -> Any:
        """Call `function` rewritten, on arguments that JAX is differentiating it by."""
        self._open_derivatives += 1
        try:
            traced, rebuild = staged(functools.partial(function, *args), self._ended_traces)
        finally:
            self._open_derivatives -= 1
        listing, closure = listing_and_closure(traced, opens_remat=self._passes.opens_remat(self._blocks_for))
        arguments = set(map(id, jax.tree.leaves(args)))
        varied = [value for value, tracer in closure.items() if id(tracer) in arguments]
        results = listing.outputs
        if has_aux:
            results = without_aux(rebuild, listing.outputs)
        allows_vjp_rules = is_reverse and not differentiation.is_in_forward_mode()
        around = Surroundings(
            allows_vjp_rules=allows_vjp_rules,
            is_one_reverse_pass=allows_vjp_rules and self._is_outermost and not self._open_derivatives,
            meanings=self._meanings_of(closure),
            remat=self._blocks_for,
        )
        operations = self._rewritten(listing, varied, results, around)
        with jax.named_scope(REWRITTEN):
            return rebuild(run(operations, closure, listing.outputs))

    def _rewritten(
        self, listing: Listing, varied: Collection[Value], results: Collection[Value], around: Surroundings
    ) -> list[FlatOperation]:
        if around.remat is not None:
            around.remat.restart_numbering()
        remat = self._blocks_for
        self._blocks_for = None  # The passes trace derivative rules, and those have no blocks.
        try:
            return self._passes.apply(listing, varied, results, around)
        finally:
            self._blocks_for = remat

    def _meanings_of(self, closure: dict[Value, Any]) -> Meanings:
        return Meanings.of_closure(closure) if self._passes.narrows else Meanings()


def _stand_in(original: Callable[..., Any]) -> Callable[..., Any]:
    def wrap(function: Callable[..., Any], **kind: bool) -> Callable[..., Any]:
        session = _current.get()
        if session is None or fuse.is_differentiating_a_chunk():
            return function
        return functools.partial(session.differentiated, function, **kind)

    return differentiation.linearizing(original, wrap)
