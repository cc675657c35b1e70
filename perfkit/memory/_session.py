"""Giving each block of a trace its remat policy.

Blocks are first looked for in the equations, by a pass of the compiler, which needs nothing of the model. Modules
that `remat_on` names, and those that the equations do not show as repeats, are found by their calls instead: for the
length of one trace, `RematSession` replaces the methods of their classes with ones that run in a checkpoint.
"""

import contextlib
import threading
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from types import CodeType
from typing import Any

import jax

from perfkit._compat import nnx, tracing
from perfkit.fingerprint import standing_in
from perfkit.memory import _policies, _remat
from perfkit.memory._modules import Blocks, Selector, entry_points
from perfkit.memory._policies import Policy

_LEAK = (
    "A rematerialized block must not store an array in a list, global or plain object that outlives it. Return the "
    "array, keep it in an NNX variable, or leave that block out with remat_on."
)


class NeedsModulesError(Exception):
    """The equations do not show the blocks as well as the modules do."""


@dataclass(frozen=True, eq=False)
class Tagged:
    """A JAX policy that carries its block's name, so that the block's backward pass can be found in the jaxpr."""

    blocks: tuple[str, ...]  # There are several if `roll` has made one loop of them.
    policy: Callable[..., Any]

    def __call__(self, *args: Any, **params: Any) -> Any:
        return self.policy(*args, **params)


@dataclass
class RematSession:
    """The remat policies for one trace of a step, and what became of them.

    Transformations copy modules, so a block is named by its class and the order of its call, as in "Block 0".
    """

    default: Policy
    by_block: Mapping[str, Policy]  # For blocks that do not take the default.
    selector: Selector
    depth: int = 0  # How often each repeated block is replaced by the repeated blocks within it.
    applied: dict[str, Policy] = field(default_factory=dict)  # The policy that each block of the trace got.
    refusals: dict[str, None] = field(default_factory=dict)  # Why blocks were left alone, as an ordered set.
    uses_equations: bool = False  # The compiler's pass adds the blocks, and no class is touched.
    obstacle: str = ""  # Why that pass could not run, if so.

    def __post_init__(self) -> None:
        self._counts: Counter[str] = Counter()
        self._is_inside = False
        self._blocks = Blocks([], None, 0)  # This and the next are of the step's arguments, once `over` has them.
        self._class_names: dict[CodeType, str] = {}

    @contextlib.contextmanager
    def over(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Iterator[None]:
        """Intercept the calls of the blocks in these arguments of a step, unless the equations are to show them.

        Raises:
            NeedsModulesError: With `uses_equations`, the modules are of a kind that the equations will not show.
        """
        self.default.for_jax(tracing.platform())  # It refuses a policy that the platform lacks.
        self._blocks = Blocks([*args, *kwargs.values()], self.selector, self.depth)
        self._counts.clear()
        self.applied.clear()
        if self.uses_equations:
            if self.depth or not self._blocks.are_regular():
                raise NeedsModulesError
            self._class_names = self._blocks.class_names()
            yield
            return
        outer = _current.session
        _current.session = self
        try:
            with contextlib.ExitStack() as stack:
                for cls in self._blocks.classes:
                    for name in entry_points(cls):
                        stack.enter_context(standing_in(cls, name, _intercepting))
                yield
        except jax.errors.UnexpectedTracerError as error:
            if self._rematerializes():
                error.add_note(_LEAK)
            raise
        finally:
            _current.session = outer

    def restart_numbering(self) -> None:
        """For the equations of another function. One that is differentiated twice then has the same blocks."""
        self._counts.clear()

    def class_among(self, callers: Iterable[CodeType]) -> str | None:
        """The name of the outermost class of repeated modules whose method is among this running code."""
        return next((self._class_names[code] for code in callers if code in self._class_names), None)

    def note_outside_blocks(self, callers: Iterable[CodeType]) -> None:
        """For a matmul that is in none of the equations' blocks. Raises `NeedsModulesError` if a module's has it."""
        if self.class_among(callers) is not None and not self._blocks.are_single_layers:
            raise NeedsModulesError

    def check_all_found(self) -> None:
        """Raise `NeedsModulesError` unless the equations have shown one block for each repeated module.

        Any blocks are better than a library's single layers, which leave out the activations between them.
        """
        if self._blocks.are_single_layers and self.applied:
            return
        of_modules = [block for block in self.applied if block.split()[0] in self._class_names.values()]
        if len(of_modules) != len(self._blocks.modules):
            raise NeedsModulesError

    def add_block(self, kind: str, *, has_own_policy: bool) -> Tagged | None:
        """Number the next block of this kind. Returns the policy for its checkpoint, if it is to have one."""
        block = f"{kind} {self._counts[kind]}"
        self._counts[kind] += 1
        policy = self.by_block.get(block, self.default)
        self.applied[block] = Policy("its own") if has_own_policy else policy
        if has_own_policy or policy == _policies.NONE:
            return None
        return Tagged((block,), policy.for_jax(tracing.platform()))

    def _rematerializes(self) -> bool:
        return any(policy != _policies.NONE for policy in self.applied.values())

    def check_inputs(self, jaxpr: Any, count: int) -> None:
        """Raise a ValueError if `jaxpr` has more than `count` inputs.

        JAX may take a tracer that has escaped from a block for one more input of the step.
        """
        if self._rematerializes() and len(jaxpr.in_avals) > count:
            raise ValueError(_LEAK)

    def call(self, method: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """Run an intercepted method, in a checkpoint if its module `args[0]` is a block and is not within another."""
        module = args[0]
        if self._is_inside or not self._blocks.includes(module):
            return method(*args, **kwargs)
        kind = type(module).__name__
        policy = self.add_block(kind, has_own_policy=_remat.is_explicit(type(module)))
        self._is_inside = True
        try:
            if policy is not None:
                try:
                    return _remat.checkpointed(method, policy, args, kwargs)
                except _side_effect_errors() as error:
                    self._refuse(policy.blocks[0], kind, error)
            return method(*args, **kwargs)
        finally:
            self._is_inside = False

    def _refuse(self, block: str, kind: str, error: Exception) -> None:
        if isinstance(error, _remat.ContainerChangedError):
            cause = "a container that it is passed"
        else:
            cause = "an NNX object that it is not passed"
        self.refusals[f"{kind} is not rematerialized, because it changes {cause}"] = None
        self.applied[block] = _policies.NONE


class _CurrentSession(threading.local):
    session: RematSession | None = None


_current = _CurrentSession()


def bookmark() -> Callable[[], None]:
    """A function that rewinds the numbering of blocks to now, so that code which is traced again repeats it."""
    counts: Counter[str] = Counter()
    if _current.session is not None:
        counts = _current.session._counts
    before = counts.copy()

    def rewind() -> None:
        counts.clear()
        counts.update(before)

    return rewind


def _side_effect_errors() -> tuple[type[Exception], ...]:
    return _remat.ContainerChangedError, *nnx.trace_level_errors()


def _intercepting(original: Any) -> Callable[..., Any]:
    """A replacement for a class's attribute `original`, which hands calls to this thread's session, if it has one."""

    def method(module: Any, /, *args: Any, **kwargs: Any) -> Any:
        bound = original
        if hasattr(type(original), "__get__"):
            bound = original.__get__(module, type(module))
        return bound(*args, **kwargs)

    def intercepted(*args: Any, **kwargs: Any) -> Any:
        session = _current.session
        if session is None:
            return method(*args, **kwargs)
        return session.call(method, args, kwargs)

    return intercepted
