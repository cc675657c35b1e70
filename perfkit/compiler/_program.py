"""A step as a `Program`, and lowering it.

Tracing gives a `Trace`: a jaxpr of flat arrays, and what the function did to its arguments. Analysing that gives a
`Program`, which adds every choice that `lower` needs. A pass takes a jaxpr and returns one, so it fits between the two.
"""

import functools
from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import jax
import jax.extend
from jax.sharding import Mesh

from perfkit._compat import executables, rebinding, tracing
from perfkit.compiler._explicit_axes import on_explicit_axes
from perfkit.compiler._flops import Work, work_of
from perfkit.compiler._python_ints import Arithmetic
from perfkit.compiler._rewrite import FUSED_KINDS, Rewrite
from perfkit.compiler._specs import Spec
from perfkit.memory import RematSession
from perfkit.state import Changes
from perfkit.tuning import Decision


class Donation(NamedTuple):
    """The inputs that an executable may overwrite. Inputs and outputs go by their positions."""

    variables: tuple[int, ...] = ()  # Replaced in place, so nobody may notice that they are gone.
    plain: tuple[int, ...] = ()  # Gone after the call, as with `jax.jit`.
    successors: tuple[tuple[int, int], ...] = ()  # Inputs among `plain`, each with the output that takes its place.
    is_asked_for: bool = True  # If not, whatever else the caller holds must survive.
    is_withheld: bool = False  # The step updates a state, but can fail halfway, so it donates nothing.

    @classmethod
    def from_json(cls, data: Any) -> "Donation":
        variables, plain, successors, *flags = data
        return cls(tuple(variables), tuple(plain), tuple(map(tuple, successors)), *flags)

    def inputs(self) -> tuple[int, ...]:
        return (*self.variables, *self.plain)


@dataclass(frozen=True, kw_only=True, eq=False)
class Trace:
    """What running a step on tracers has shown."""

    jaxpr: Any  # Closed, from flat arrays to a list.
    changes: Changes  # How its outputs become the function's result and its updates to NNX objects.
    is_training: bool = False  # It takes an Optax state and returns one.
    remat: RematSession | None = None  # Set when per-block remat is enabled.
    rewrites: tuple[Rewrite, ...] = ()
    rolled_layers: int = 0  # In the deepest stack that `roll` has made a loop of.
    why_auto_axes: str = ""  # Set if a mesh's Explicit axes had to be taken as Auto.
    # The config of each tunable call, by the key of its record.
    decisions: Mapping[str, Decision] = field(default_factory=dict)
    script: Mapping[str, list[str]] = field(default_factory=dict)  # What `Plan.script` takes to repeat those.
    # Makes the context that it was traced in. A tunable call that lowering makes there adds to the two above.
    context: Callable[[], AbstractContextManager[Any]] = nullcontext


@dataclass(frozen=True, kw_only=True, eq=False)
class Program:
    """A trace, with all the choices that lowering it takes."""

    name: str  # For profiles and compiler logs.
    trace: Trace
    jaxpr: Any  # The trace's, after the passes.
    inputs: tuple[Spec, ...]
    paths: Mapping[int, str]  # Each input's place in the arguments, such as `model.layers[0].kernel`.
    donation: Donation
    arithmetic: Arithmetic = field(default_factory=Arithmetic)  # Among Python ints. Each call checks it for wrapping.
    out_shardings: tuple[Any, ...] = ()  # For each output, or None where the compiler may choose.
    compiler_options: Mapping[str, Any] = field(default_factory=dict)
    explicit_mesh: Mesh | None = None  # Set if the inputs are on this mesh, but the jaxpr takes its axes as Auto.

    @property
    def changes(self) -> Changes:
        return self.trace.changes

    @property
    def rewrites(self) -> tuple[Rewrite, ...]:
        return self.trace.rewrites

    @functools.cached_property
    def work(self) -> Work:
        return work_of(self.jaxpr)

    def is_fused(self) -> bool:
        """Whether `fuse` has replaced any region."""
        return any(rewrite.applied and rewrite.kind in FUSED_KINDS for rewrite in self.rewrites)

    def block_policies(self) -> dict[str, str]:
        """The name of each block's remat policy."""
        if self.trace.remat is None:
            return {}
        return {block: policy.name for block, policy in self.trace.remat.applied.items()}

    def argument_bytes(self) -> int:
        """On each device."""
        return sum(spec.bytes_per_device() for spec in self.inputs)

    def notes(self) -> list[str]:
        """What the user would not expect of it, for `Status.reason`."""
        notes = []
        if self.trace.why_auto_axes:
            notes.append(self.trace.why_auto_axes)
        if self.donation.is_withheld:
            notes.append("it donates nothing, as a callback that raises would destroy the state")
        return notes


def lower(program: Program) -> jax.stages.Lowered:
    """Lower the program's jaxpr, as a function from flat arrays to a list.

    The step does not run again. A primitive's lowering rule may still run the user's code, in the trace's context.
    """
    function = _as_function(program)
    function.__name__ = program.name
    function.__qualname__ = program.name
    options: dict[str, Any] = {
        "donate_argnums": program.donation.inputs(),
        "compiler_options": executables.keeping_remat(program.compiler_options, program.jaxpr, tracing.platform()),
    }
    if any(program.out_shardings):
        options["out_shardings"] = list(program.out_shardings)
    with tracing.fresh_trace_caches(), program.trace.context():
        traced = jax.jit(function, **options).trace(*[spec.abstract() for spec in program.inputs])
        rebinding.check_same_types(program.jaxpr, traced.jaxpr)
        return traced.lower()


def _as_function(program: Program) -> Callable[..., list[Any]]:
    jaxpr = program.jaxpr
    if program.explicit_mesh is not None:
        return on_explicit_axes(jaxpr, program.out_shardings, program.explicit_mesh)

    def flat(*arrays: Any) -> list[Any]:
        return jax.extend.core.jaxpr_as_fun(jaxpr)(*arrays)

    return flat
