"""The loss as a function of flat arrays, traced for one microbatch and for the whole batch.

`Loss` flattens the call, and finds which arrays are differentiated and where the model's framework puts their
gradients. `trace` makes both jaxprs, finds the state that passes from one microbatch to the next, and starts the
analysis that compares them. `differentiate` is the plain gradient, for a batch that is not split.
"""

import contextlib
import functools
import sys
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from fractions import Fraction
from typing import Any

import jax
import jax.numpy as jnp

from perfkit._compat import arrays as compat
from perfkit._compat import jaxprs, rules
from perfkit.memory import _operations, _session
from perfkit.memory._containers import OrderedWalker
from perfkit.memory._operations import Listing, Value
from perfkit.memory._remat import equinox_state_type
from perfkit.memory.microbatches import _facts
from perfkit.memory.microbatches._facts import BatchForm, Fact, RowLayout, is_float, pair_traces
from perfkit.memory.microbatches._rows import Analysis
from perfkit.state import (
    KINDS,
    Call,
    Changes,
    Graph,
    KeyPath,
    Kind,
    Level,
    Part,
    Rule,
    Slot,
    Walker,
    argument_of,
    find_changes,
    is_inexact_array,
    parts_of,
    replacements,
    table_of_outputs,
    unflatten,
)
from perfkit.tuning import Scope, in_scope


class _ChangedShapeError(ValueError):
    """The loss changes the shape of state that must pass from one microbatch to the next."""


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
        self._rewind_blocks = _session.bookmark()
        # The loss must see its dictionaries as it would without microbatches: NNX sorts all, and JAX the model's.
        sorts = _has_nnx_objects((args, kwargs))
        if not sorts:
            args = (jax.tree.map(lambda leaf: leaf, args[0]), *args[1:])
        self._walker = functools.partial(OrderedWalker, opens=_is_array, sorts=sorts)
        self.call = Call(args, kwargs, names, Rule.ATTRIBUTE, self._walker())
        self.gradient_structure, self.differentiated = _gradient_layout(wrt, self.call)

    def __call__(self, given: dict[int, Any]) -> tuple[list[Any], Changes]:
        """Run the loss with `given` in place of those arrays. Returns its flat outputs, and how to rebuild them."""
        self._rewind_blocks()
        arrays = [given.get(position, array) for position, array in enumerate(self.call.arrays)]
        (args, kwargs), objects = unflatten(self.call.graph, arrays)
        loss, aux = _split_result(self._function(*args, **kwargs), self._has_aux)
        if isinstance(loss, float):
            loss = jnp.asarray(loss)
        if not _is_array(loss) or loss.shape or not jnp.issubdtype(loss.dtype, jnp.floating):
            found = f"a {type(loss).__name__}"
            if _is_array(loss):
                found = f"{loss.dtype}{list(loss.shape)}"
            raise TypeError(f"The loss must be a floating-point scalar, not {found}. For a pair, pass has_aux=True.")
        walker = self._walker(objects, arrays)
        changes, outputs = find_changes(self.call.graph, walker.graph((loss, aux), Rule.ATTRIBUTE), 0)
        return [walker.arrays[position] for position in outputs], changes


@dataclass
class Traces:
    """The loss traced for one part of the batch and, if that works, for the whole batch."""

    loss: Loss
    count: int  # Of parts.
    inputs: dict[int, Any]  # The arrays that the traces take, for the first microbatch.
    batch: set[int]  # Those of them that are split.
    jaxpr: Any  # For one part.
    part: Listing  # Of that jaxpr.
    changes: Changes  # How its outputs make the result, and update the NNX objects.
    carried: dict[int, int]  # From an input to the output that replaces it.
    value: int  # The output that is the loss.
    aux: list[int]  # The outputs that are auxiliary.
    whole_jaxpr: Any = None
    whole_changes: Changes | None = None
    analysis: Analysis | None = None
    obstacle: str = ""  # Why there is no analysis.
    is_in_lanes: bool = False  # Parts then run side by side, and each has the same carried state.

    def stacked_outputs(self) -> list[int]:
        """The outputs that a loop collects from every part."""
        others = [n for n in range(len(self.part.outputs)) if n != self.value]
        return [n for n in others if n in self.aux or n not in self.carried.values()]

    def values(self, listing: Listing) -> dict[int, Value]:
        """The inputs of either trace, by position."""
        return dict(zip(self.inputs, listing.inputs, strict=True))

    def analyse(self, whole: Any, part: Listing, opens: Sequence[Any] = (), *, is_nested: bool = False) -> Analysis:
        """Compare a jaxpr for the whole batch with a listing for one part. Both take the loss's inputs."""
        pairing = pair_traces(_operations.listing_of(whole, opens_remat=True, opens=opens), part, self.count)
        facts = [self._input_fact(position, value) for position, value in self.values(part).items()]
        rows = len(self.loss.call.arrays[min(self.batch)])
        return Analysis(pairing, facts, rows, is_nested=is_nested)

    def _input_fact(self, position: int, value: Value) -> Fact:
        is_weight = position in self.loss.differentiated
        is_continuous = is_float(value) and (is_weight or bool(value.aval.shape))
        fact = Fact(BatchForm.FIXED, has_weights=is_weight, is_continuous=is_continuous)
        if position in self.batch:
            return replace(fact, form=BatchForm.ROWS, has_data=True, order=(), layout=RowLayout(Fraction(1)))
        return fact


def trace(loss: Loss, parts: dict[int, Any], count: int) -> Traces:
    """Trace and analyse the loss. `parts` are the arrays of one of the batch's `count` parts."""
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
            copies = 3 if count == 2 else 2  # Neither one row nor the whole batch.
            with _only_to_compare():
                _staged(loss, inputs | {n: jnp.concatenate([inputs[n]] * copies) for n in parts})
        traces = _trace_part(loss, inputs, set(parts), count)

    if whole_jaxpr is not None and len(whole_jaxpr.out_avals) != len(traces.part.outputs):
        obstacle = "the structure of its results depends on the size of the batch"
    traces.obstacle = obstacle
    if not obstacle:
        if traces.inputs is not inputs:  # The carried state got other types.
            with _only_to_compare():
                whole_jaxpr, whole_changes = _staged(loss, traces.inputs | whole)
        traces.whole_jaxpr = whole_jaxpr
        traces.whole_changes = whole_changes
        _add_analysis(traces)
    return traces


def retrace(traces: Traces, parts: dict[int, Any], count: int) -> Traces:
    """The same loss for one of `count` parts, only to compare with. It shares the whole batch's trace."""
    inputs = traces.inputs | parts
    with _only_to_compare():
        jaxpr, changes = _staged(traces.loss, inputs)
    listing = _operations.listing_of(jaxpr, opens_remat=True)
    other = replace(traces, count=count, inputs=inputs, jaxpr=jaxpr, part=listing, changes=changes)
    _add_analysis(other)
    return other


def _add_analysis(traces: Traces) -> None:
    """Analyse the traces, and once more if JAX's own derivative rules hide a reduction over the rows."""
    traces.analysis = traces.analyse(traces.whole_jaxpr, traces.part)
    opens = _rules_across_rows(traces.analysis)
    if opens:
        traces.part = _operations.listing_of(traces.jaxpr, opens_remat=True, opens=opens)
        traces.analysis = traces.analyse(traces.whole_jaxpr, traces.part, opens)


def _rules_across_rows(analysis: Analysis) -> list[Any]:
    """The bodies of calls like `logsumexp` over the rows. Other rules stay closed, since they save memory."""
    found = []
    for whole, bodies in analysis.pairing.bodies.items():
        if rules.is_jax_rule(whole.eqn) and any(map(_loses_rows, bodies)):
            found += [operation.eqn.params["call_jaxpr"] for operation in (whole, analysis.pairing.operations[whole])]
    return found


def _loses_rows(body: _facts.Pairing) -> bool:
    return any(
        any(map(body.row_axes, operation.inputs)) and body.row_axes(operation.outputs[0]) == ()
        for operation in body.whole.operations
    )


def _trace_part(loss: Loss, inputs: dict[int, Any], batch: set[int], count: int) -> Traces:
    """Trace the loss for one part, with the carried state in the types that it has after one call."""
    call = loss.call
    for is_last in False, True:  # State can start weakly typed, or the same on all devices, and not stay so.
        jaxpr, changes = _staged(loss, inputs)
        parts = list(parts_of(Graph(changes.result, table_of_outputs(changes, call.graph))))
        carried = {**dict(replacements(changes, call.graph)), **_equinox_state(call, parts)}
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
    # The result is the pair `(loss, aux)`.
    slots = [(path, part.position) for path, part in parts if type(part) is Slot]
    _, value = slots[0]
    aux = [output for path, output in slots if path[0].idx == 1 and output >= len(changes.written)]
    listing = _operations.listing_of(jaxpr, opens_remat=True)
    return Traces(loss, count, inputs, batch, jaxpr, listing, changes, carried, value, aux)


def _staged(loss: Loss, inputs: dict[int, Any]) -> tuple[Any, Changes]:
    """The jaxpr of the loss for these inputs, and how its outputs make the result."""
    jaxpr: Any = None
    changes: Changes

    def flat(*given: Any) -> list[Any]:
        nonlocal changes
        loss.staged_in.append(jaxprs.trace_of(given[0]))
        outputs, changes = loss(dict(zip(inputs, given, strict=True)))
        return outputs

    def stage() -> None:
        nonlocal jaxpr
        jaxpr = jax.make_jaxpr(flat)(*inputs.values())

    # Tunable operations choose their configuration by whether they are called under a derivative.
    jax.jvp(stage, (), ())
    return jaxpr, changes


@contextlib.contextmanager
def _only_to_compare() -> Iterator[None]:
    """The context for a trace that never runs, so that nothing is tuned or recorded for its shapes."""
    with in_scope(Scope(is_trial=True)):
        yield


@contextlib.contextmanager
def _blaming_unsplit(call: Call, batch: dict[int, Any], *, is_sound: bool) -> Iterator[None]:
    """Explain the error of a loss that works for the whole batch (`is_sound`) but fails for a part.

    Such a loss holds on to something of the whole batch's size.
    """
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


def _equinox_state(call: Call, result: Sequence[tuple[KeyPath, Part]]) -> dict[int, int]:
    """From input to output positions, if the loss takes one `eqx.nn.State` and returns one. That is carried too."""
    taken = _equinox_state_slots(call.parts)
    returned = _equinox_state_slots(result)
    if len(taken) != len(returned):
        return {}
    return dict(zip(taken, returned, strict=True))


def _equinox_state_slots(parts: Sequence[tuple[KeyPath, Part]]) -> list[int]:
    cls = equinox_state_type()
    roots = [path for path, part in parts if isinstance(part, Level) and part.cls is cls]
    if len(roots) != 1:
        return []
    root = roots[0]
    return [part.position for path, part in parts if path[: len(root)] == root and type(part) is Slot]


def differentiate(
    loss_fn: Callable[..., Any], wrt: Any, has_aux: bool, args: tuple[Any, ...], kwargs: dict[str, Any]
) -> Any:
    """The loss, its gradient by argument 0 as the model's framework gives it, and the auxiliary output or None."""
    if not args:
        raise TypeError("The model, which is what gets differentiated, must be passed by position.")

    def loss_and_aux(model: Any, rest: Any) -> tuple[Any, Any]:
        other_args, other_kwargs = rest
        return _split_result(loss_fn(model, *other_args, **other_kwargs), has_aux)

    model = args[0]
    rest = (args[1:], kwargs)
    nnx = sys.modules.get("flax.nnx")
    if nnx is not None and _has_nnx_objects(model):
        by = nnx.DiffState(0, nnx.Param if wrt is None else wrt)
        (loss, aux), gradients = nnx.value_and_grad(loss_and_aux, argnums=by, has_aux=True)(model, rest)
        if not jax.tree.leaves(gradients):
            raise ValueError(f"Argument 0 has no variable to differentiate that wrt={by.filter!r} selects.")
        return loss, gradients, aux

    leaves, treedef = jax.tree.flatten(model)
    mask = _differentiated_mask(model, wrt)

    def of_chosen(chosen: list[Any], rest: Any) -> tuple[Any, Any]:
        merged = [new if is_chosen else old for new, old, is_chosen in zip(chosen, leaves, mask, strict=True)]
        return loss_and_aux(jax.tree.unflatten(treedef, merged), rest)

    transform = jax.value_and_grad
    if nnx is not None and _has_nnx_objects(rest):
        transform = nnx.value_and_grad
    chosen = [leaf if is_chosen else None for leaf, is_chosen in zip(leaves, mask, strict=True)]
    (loss, aux), gradients = transform(of_chosen, has_aux=True)(chosen, rest)
    return loss, jax.tree.unflatten(treedef, gradients), aux


def _gradient_layout(wrt: Any, call: Call) -> tuple[Any, list[int]]:
    """The gradient's pytree structure, and for each of its leaves the position of the array that it belongs to."""

    @jax.custom_vjp
    def echo(arrays: list[Any]) -> jax.Array:
        """Its gradient by each array is that array, which shows where the framework puts it."""
        return jnp.zeros(())

    echo.defvjp(lambda arrays: (jnp.zeros(()), arrays), lambda arrays, _: (arrays,))
    positions = [position for position, array in enumerate(call.arrays) if is_inexact_array(array)]

    def loss(model: Any) -> jax.Array:
        walker = Walker()
        walker.graph(model, Rule.ATTRIBUTE)
        return echo(list(filter(is_inexact_array, walker.arrays)))

    def gradient(*given: Any) -> Any:
        by_position = dict(zip(positions, given, strict=True))
        arrays = [by_position.get(position, array) for position, array in enumerate(call.arrays)]
        (args, _), _ = unflatten(call.graph, arrays)
        _, gradients, _ = differentiate(loss, wrt, False, args[:1], {})
        return gradients

    traced, shapes = jax.make_jaxpr(gradient, return_shape=True)(*[call.arrays[position] for position in positions])
    listing = _operations.listing_of(traced, opens_remat=False)
    origins = dict(zip(listing.inputs, positions, strict=True))
    for operation in listing.operations:
        if operation.inputs and operation.inputs[0] in origins:
            origins[operation.outputs[0]] = origins[operation.inputs[0]]
    return jax.tree.structure(shapes), [origins[output] for output in listing.outputs]


def _split_result(result: Any, has_aux: bool) -> tuple[Any, Any]:
    """The loss, and the auxiliary output or None."""
    if not has_aux:
        return result, None
    if not (isinstance(result, tuple | list) and len(result) == 2):
        raise TypeError(f"With has_aux=True the loss function must return (loss, aux), not a {type(result).__name__}.")
    return result[0], result[1]


def _has_nnx_objects(value: Any) -> bool:
    walker = Walker()
    walker.graph(value, Rule.ATTRIBUTE)
    return bool(walker.objects)


def _differentiated_mask(model: Any, wrt: Any) -> list[bool]:
    """For each leaf of a model that is not NNX, whether `wrt` selects it."""

    def is_selected(spec: Any, leaf: Any) -> bool:
        if not is_inexact_array(leaf):
            return False
        if callable(spec):
            return bool(spec(leaf))
        return spec

    def choose(spec: Any, part: Any) -> Any:
        if not (isinstance(spec, bool) or (callable(spec) and not isinstance(spec, type))):
            raise TypeError(f"For a model that is not NNX, wrt must be made of bools and predicates, not {spec!r}.")
        return jax.tree.map(functools.partial(is_selected, spec), part)

    mask = jax.tree.leaves(jax.tree.map(choose, True if wrt is None else wrt, model))
    if any(mask):
        return mask
    if wrt is None:
        raise ValueError("Argument 0 has no floating-point array to differentiate.")
    raise ValueError("Argument 0 has no floating-point array to differentiate that wrt selects.")
