"""The loss as a function of flat arrays, traced for one microbatch and, only to compare, for the whole batch."""

import contextlib
import functools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from fractions import Fraction
from typing import Any

import jax
import jax.numpy as jnp

from perfkit._compat import arrays as compat
from perfkit._compat import jaxprs
from perfkit.memory import _gradients, _interception, _operations, _pairing
from perfkit.memory._containers import OrderedWalker
from perfkit.memory._facts import Fact, Form, Layout, is_float
from perfkit.memory._operations import Listing, Value
from perfkit.memory._remat import equinox_state_type
from perfkit.memory._rows import Analysis
from perfkit.state import _changes, _paths
from perfkit.state._call import Call, argument_of
from perfkit.state._changes import Changes
from perfkit.state._graph import Graph, Rule, Slot, unflatten
from perfkit.state._kinds import KINDS, Kind
from perfkit.tuning import _scopes


class _ChangedShapeError(ValueError):
    pass


class Loss:
    """A loss function with its arguments. Arrays go by their positions in `call.arrays`."""

    def __init__(
        self,
        function: Callable[..., Any],
        has_aux: bool,
        wrt: Any,
        args: tuple[Any, ...],
        kwargs: dict[str, Any],
        names: Sequence[str],
    ) -> None:
        self._function = function
        self._has_aux = has_aux
        self.staged_in: list[Any] = []  # The traces that it has been staged in, all of which have ended.
        self._rewind_blocks = _interception.bookmark()
        # The loss must see its dictionaries as it would without microbatches: NNX sorts all, and JAX the model's.
        sorts = _gradients.has_nnx_objects((args, kwargs))
        if not sorts:
            args = (jax.tree.map(lambda leaf: leaf, args[0]), *args[1:])
        self._walker = functools.partial(OrderedWalker, opens=_is_array, sorts=sorts)
        self.call = Call(args, kwargs, names, Rule.ATTRIBUTE, self._walker())
        self.gradient_structure, self.differentiated = _gradients.layout(wrt, self.call)

    def __call__(self, given: dict[int, Any]) -> tuple[list[Any], Changes]:
        self._rewind_blocks()
        arrays = [given.get(position, array) for position, array in enumerate(self.call.arrays)]
        (args, kwargs), objects = unflatten(self.call.graph, arrays)
        loss, aux = _gradients.split_result(self._function(*args, **kwargs), self._has_aux)
        if isinstance(loss, float):
            loss = jnp.asarray(loss)
        if not _is_array(loss) or loss.shape or not jnp.issubdtype(loss.dtype, jnp.floating):
            found = f"{loss.dtype}{list(loss.shape)}" if _is_array(loss) else f"a {type(loss).__name__}"
            raise TypeError(f"The loss must be a floating-point scalar, not {found}. For a pair, pass has_aux=True.")
        walker = self._walker(objects, arrays)
        changes, outputs = _changes.compare(self.call.graph, walker.graph((loss, aux), Rule.ATTRIBUTE), 0)
        return [walker.arrays[position] for position in outputs], changes


@dataclass
class Traces:
    loss: Loss
    count: int
    inputs: dict[int, Any]  # The arrays that the traces take, for the first microbatch.
    batch: set[int]  # Those of them that are split.
    jaxpr: Any
    part: Listing
    changes: Changes
    carried: dict[int, int]  # From an input to the output that replaces it.
    value: int  # The output that is the loss.
    aux: list[int]
    whole_jaxpr: Any = None
    whole_changes: Changes | None = None
    analysis: Analysis | None = None
    obstacle: str = ""  # Why there is no analysis.
    is_in_lanes: bool = False  # Parts then run side by side, and each has the same carried state.

    def stacked_outputs(self) -> list[int]:
        """Those that a loop collects from every part."""
        others = [n for n in range(len(self.part.outputs)) if n != self.value]
        return [n for n in others if n in self.aux or n not in self.carried.values()]

    def values(self, listing: Listing) -> dict[int, Value]:
        """The inputs of either trace, by position."""
        return dict(zip(self.inputs, listing.inputs, strict=True))

    def analyse(self, whole: Any, part: Listing, opens: Sequence[Any] = (), *, is_nested: bool = False) -> Analysis:
        """For a pair of traces that take the loss's inputs."""
        pairing = _pairing.pair(_operations.listing_of(whole, opens_remat=True, opens=opens), part, self.count)
        facts = [
            Fact(
                Form.ROWS if position in self.batch else Form.FIXED,
                has_data=position in self.batch,
                has_weights=position in self.loss.differentiated,
                is_continuous=is_float(value) and (position in self.loss.differentiated or bool(value.aval.shape)),
                order=() if position in self.batch else None,
                layout=Layout(Fraction(1)) if position in self.batch else Layout(),
            )
            for position, value in self.values(part).items()
        ]
        return Analysis(pairing, facts, len(self.loss.call.arrays[min(self.batch)]), is_nested=is_nested)


def trace(loss: Loss, parts: dict[int, Any], count: int) -> Traces:
    """`parts` are the arrays of one of the batch's `count` parts."""
    call = loss.call
    whole = {position: call.arrays[position] for position in parts}
    # NumPy arrays outside the batch and outside NNX objects stay concrete, as they are for the whole batch.
    inputs = {
        n: parts.get(n, array)
        for n, array in enumerate(call.arrays)
        if n in parts or n in loss.differentiated or n >= call.walker.outer_arrays or isinstance(array, jax.Array)
    }
    obstacle = ""
    whole_jaxpr = None
    whole_changes = None
    size = len(inputs[min(parts)])
    try:
        with _only_to_compare():
            whole_jaxpr, whole_changes = _staged(loss, inputs | whole)
    except Exception as error:  # noqa: BLE001  A loss may be written for the size of a microbatch. Reported later.
        obstacle = f"it raises {type(error).__name__} for the whole batch"

    with _blaming_unsplit(call, whole, is_sound=whole_jaxpr is not None):
        if size == 1 and whole_jaxpr is not None:  # One row broadcasts against anything, without an error.
            copies = 3 if count == 2 else 2
            with _only_to_compare():
                _staged(loss, inputs | {n: jnp.concatenate([inputs[n]] * copies) for n in parts})
        traces = _trace_part(loss, inputs, set(parts), count)

    if whole_jaxpr is not None and len(whole_jaxpr.out_avals) != len(traces.part.outputs):
        obstacle = "the structure of its results depends on the size of the batch"
    traces.obstacle = obstacle
    if not obstacle:
        if traces.inputs is not inputs:
            with _only_to_compare():
                whole_jaxpr, whole_changes = _staged(loss, traces.inputs | whole)
        traces.whole_jaxpr = whole_jaxpr
        traces.whole_changes = whole_changes
        traces.analysis = traces.analyse(whole_jaxpr, traces.part)
        opens = _rules_across_rows(traces.analysis)
        if opens:
            traces.part = _operations.listing_of(traces.jaxpr, opens_remat=True, opens=opens)
            traces.analysis = traces.analyse(whole_jaxpr, traces.part, opens)
    return traces


def _rules_across_rows(analysis: Analysis) -> list[Any]:
    """The bodies of calls like `logsumexp` over the rows. Other rules stay closed, since they save memory."""
    found = []
    for whole, bodies in analysis.pairing.bodies.items():
        if jaxprs.is_jax_rule(whole.eqn) and any(map(_loses_rows, bodies)):
            found += [operation.eqn.params["call_jaxpr"] for operation in (whole, analysis.pairing.operations[whole])]
    return found


def _loses_rows(body: _pairing.Pairing) -> bool:
    return any(
        any(map(body.row_axes, operation.inputs)) and body.row_axes(operation.outputs[0]) == ()
        for operation in body.whole.operations
    )


def _trace_part(loss: Loss, inputs: dict[int, Any], batch: set[int], count: int) -> Traces:
    call = loss.call
    for is_last in False, True:  # State can start weakly typed, or the same on all devices, and not stay so.
        jaxpr, changes = _staged(loss, inputs)
        parts = list(_paths.parts(Graph(changes.result, _changes.table_of_outputs(changes, call.graph))))
        carried = {**dict(_changes.replacements(changes, call.graph)), **_equinox_state(call, parts)}
        avals = {n: jaxpr.out_avals[output] for n, output in carried.items()}
        for n, aval in avals.items():
            if aval.shape != jnp.shape(inputs[n]):
                raise _ChangedShapeError(
                    f"{call.label_of(n)} changes its shape in the loss, so microbatches cannot share it."
                )
        changed = {n: compat.as_type(inputs[n], aval) for n, aval in avals.items() if jax.typeof(inputs[n]) != aval}
        if not changed or is_last:
            break
        inputs = inputs | changed
    outputs = [(path[0].idx, part.position) for path, part in parts if type(part) is Slot]
    aux = [output for index, output in outputs if index == 1 and output >= len(changes.written)]
    listing = _operations.listing_of(jaxpr, opens_remat=True)
    return Traces(loss, count, inputs, batch, jaxpr, listing, changes, carried, outputs[0][1], aux)


def _staged(loss: Loss, inputs: dict[int, Any]) -> tuple[Any, Changes]:
    seen: dict[str, Any] = {}

    def flat(*given: Any) -> list[Any]:
        loss.staged_in.append(jaxprs.trace_of(given[0]))
        outputs, seen["changes"] = loss(dict(zip(inputs, given, strict=True)))
        return outputs

    def stage() -> None:
        seen["jaxpr"] = jax.make_jaxpr(flat)(*inputs.values())

    # Tunable operations choose their configuration by whether they are called under a derivative.
    jax.jvp(stage, (), ())
    return seen["jaxpr"], seen["changes"]


@contextlib.contextmanager
def _only_to_compare() -> Iterator[None]:
    """For a trace that never runs, so nothing is tuned or recorded for its shapes."""
    with _scopes.entered(_scopes.Scope(is_trial=True)):
        yield


@contextlib.contextmanager
def _blaming_unsplit(call: Call, batch: dict[int, Any], *, is_sound: bool) -> Iterator[None]:
    """A loss that `is_sound` for the whole batch, but fails for a part, holds on to something of the whole's size."""
    try:
        yield
    except (TypeError, ValueError) as error:
        if not is_sound or isinstance(error, _ChangedShapeError):
            raise
        rows = len(next(iter(batch.values())))
        suspects = [
            call.label(path)
            for path, n in call.slots()
            if n not in batch and argument_of(path) != 0 and rows in jnp.shape(call.arrays[n])
        ]
        cause = f"An array that it closes over, or a size in its code, may be tied to the batch's {rows} rows."
        if suspects:
            cause = f"{' and '.join(suspects[:4])} has as many rows as the batch, but is not split."
        raise ValueError(
            f"The loss takes the whole batch, but not a microbatch. {cause} Pass every array of the batch by position, "
            f"with its rows first, and name those arguments in batch_argnums. For a microbatch: {error}"
        ) from error


def _is_array(value: Any) -> bool:
    return KINDS[type(value)] is Kind.ARRAY


def _equinox_state(call: Call, result: Sequence[tuple[_paths.Path, _paths.Part]]) -> dict[int, int]:
    """If the loss takes one `eqx.nn.State` and returns one, each microbatch gets the last one's."""
    cls = equinox_state_type()

    def slots(parts: Sequence[tuple[_paths.Path, _paths.Part]]) -> list[int]:
        roots = [path for path, part in parts if isinstance(part, _paths.Level) and part.cls is cls]
        within = [part for path, part in parts if len(roots) == 1 and path[: len(roots[0])] == roots[0]]
        return [part.position for part in within if type(part) is Slot]

    taken = slots(call.parts)
    returned = slots(result)
    return dict(zip(taken, returned, strict=True)) if len(taken) == len(returned) else {}
