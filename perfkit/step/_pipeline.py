"""A first call: from its arguments to an executable. `prepare` shows the stages in order.

| Stage | Gives | Is in |
|---|---|---|
| Describe | A `Description`: the signature, the options and the target | `step/_lookup.py` |
| Look up | A `Hit`, if a stored executable's guards hold. The other stages are then skipped | `step/_lookup.py` |
| Trace | A `Trace`: the jaxpr, and what the function did to its arguments | `step/_tracing.py` |
| Analyse | A `Program`: the same after the passes, with donation and output shardings | `step/_tracing.py` |
| Lower | JAX's `Lowered` | `compiler/_program.py` |
| Compile | A `Compilation`: the stored executable of the same program, or a new one | `cache/_compiling.py` |
| Store | A `Found`: the executable, filed under the guards of this trace | `cache/_compiling.py` |
"""

import dataclasses
import functools
import time
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, cast

import jax

from perfkit import _report
from perfkit._compat import executables, python, safe_compile, tracing
from perfkit.cache import (
    Found,
    Request,
    Start,
    StartChoices,
    compile_on_trial,
    compile_once,
    find_record,
    memory_bytes_of,
    note_start,
    set_unconfirmed,
    store,
)
from perfkit.compiler import NeedsValues, Spec, Work, are_numbers_passed, static_numbers_of, why_bfloat16_is_no_faster
from perfkit.distributed import Consensus, RowCheck
from perfkit.errors import PerfkitWarning, RematWarning
from perfkit.planning import Choice, Goal, Measure, Measured, Plan, Variant, choose_plan, remat_shortcomings
from perfkit.state import Call
from perfkit.step import _depth, _storing
from perfkit.step._audit import Audit
from perfkit.step._executable import Executable, Source, Status
from perfkit.step._lookup import Description, Earlier, Hit, Lookup, Lookups, describe
from perfkit.step._step import Step
from perfkit.step._storing import Guarding
from perfkit.step._trials import TrialRunner
from perfkit.timing import Deadline, Phases
from perfkit.tuning import candidate_of

_NO_AUTOMATIC_PGLE = (
    "JAX_ENABLE_PGLE does not apply to the steps that perfkit compiles, which get the ordinary build. To guide them by "
    "a profile, name it in XLA_FLAGS with --xla_gpu_pgle_profile_file_or_directory_path."
)


@dataclass(frozen=True)
class Prepared:
    """The outcome of a first call."""

    executable: Executable
    status: Status
    request: Request
    audit: Audit | None = None  # Set if a trace is to check the executable later.


def prepare(step: Step, call: Call, specs: Sequence[Spec], earlier: Earlier, *, is_call: bool) -> Prepared:
    """Find or make the executable for `call`, together with the other ranks that it spans.

    `is_call` is False for `precompile`, which has no fixed place among a job's calls.
    """
    if safe_compile.is_pgle_enabled():
        _report.warn_once(PerfkitWarning(_NO_AUTOMATIC_PGLE))
    phases = Phases()

    def build(plan: Plan) -> Variant:
        clock = Deadline()
        plan = plan.without(call.given_names())
        with python.full_collections_paused():  # They would take a quarter of the time for a deep model.
            with phases("trace"):
                trace = step.trace(call, lookup.description.specs, plan, lookup.fingerprint)  # 3. Trace.
                program = step.analyse(call, lookup.description.specs, trace)  # 4. Analyse.
            with phases("lower"):
                lowered = step.lower(program)  # 5. Lower.
        return Variant(plan, program, lowered, clock.spent())

    with tracing.for_devices(step.devices(specs)):
        description = describe(step, call, specs, earlier, phases)  # 1. Describe.
        with _consensus(description, is_call=is_call) as ranks:
            lookups = Lookups(description)
            hit = lookups.first_hit()  # 2. Look up.
            all_have_hit = ranks.all_found(None if hit is None else hit.calling.program)
            if hit is not None and all_have_hit:
                prepared = _resumed(hit)
            else:
                static: frozenset[int] = frozenset()
                while True:  # Only a trace shows which Python numbers must be static.
                    lookup = lookups.for_tracing(static, ranks)
                    try:
                        choice = choose_plan(_goal(lookup), build, _measure(lookup, ranks), ranks, phases)  # 3 to 5.
                        break
                    except NeedsValues as need:
                        static |= need.positions

                stores = lookup.description.stores
                lowered = choice.variant.lowered
                guarding = _storing.decide_guarding(lookup, choice.variant)
                reasons = _reasons_for_tracing(lookup, choice.variant, guarding)
                agreement = ranks.agree_on_program(lowered, stores, guarding.reads)
                with compile_once(stores, lowered, jointly=agreement.compiles_jointly) as compilation:  # 6. Compile.
                    layers = _depth.layers_to_roll(lookup.description, choice.variant.program)
                    calling = _storing.calling_for(lookup.description, choice, guarding, agreement.digest, layers)
                    found = store(stores, compilation, guarding.guards, calling)  # 7. Store.
                _depth.advise_rolling(lookup.description, layers)
                prepared = _traced(lookup, choice, guarding, found, [*reasons, ranks.reason])
    return _among_ranks(prepared, description, ranks)


def variant_of(step: Step, call: Call, specs: Sequence[Spec], earlier: Earlier) -> Variant:
    """What `prepare` would compile, traced without consulting the executable cache. Only a search compiles anything."""
    static: frozenset[int] = frozenset()
    with tracing.for_devices(step.devices(specs)):
        while True:
            try:
                return _choose_alone(step, call, step.with_static_numbers(call, specs, static), earlier)
            except NeedsValues as need:
                static |= need.positions


def _choose_alone(step: Step, call: Call, specs: Sequence[Spec], earlier: Earlier) -> Variant:
    build = functools.partial(step.build, call, specs)
    if not step.options.needs_search():
        return build(step.options.fixed_plan())
    phases = Phases()
    lookup = Lookup(describe(step, call, specs, earlier, phases))
    with Consensus(step.name, step.devices(specs), phases, compared=_compared(lookup.description)) as ranks:
        try:
            return choose_plan(_goal(lookup), build, _measure(lookup, ranks), ranks, phases).variant
        except NeedsValues as need:  # Every rank has it, so it is no failure to tell them of.
            needed = need
    raise needed


def _consensus(description: Description, *, is_call: bool) -> Consensus:
    agreed = description.earlier.agreed.get(description.request.key, [])
    return Consensus(
        description.step.name,
        description.step.devices(description.specs),
        description.phases,
        compared=_compared(description),
        is_agreed=any(are_numbers_passed(static, description.call.arrays) for static in agreed),
        is_call=is_call,
    )


def _compared(description: Description) -> Call | None:
    """The call, if those of its arrays that are on no mesh must be the same on all ranks."""
    return description.call if description.step.compares_local_arrays else None


def _among_ranks(prepared: Prepared, description: Description, ranks: Consensus) -> Prepared:
    """Remember that all ranks have the executable, and give it what keeps their later calls in step."""
    if ranks.took_part:
        description.earlier.agreed.setdefault(description.request.key, []).append(prepared.executable.static)
    if ranks.lockstep is None:
        return prepared
    row_check = None
    if description.step.compares_local_arrays:
        row_check = RowCheck(description.step.name, description.call, ranks.lockstep)
    executable = dataclasses.replace(prepared.executable, lockstep=ranks.lockstep, row_check=row_check)
    return dataclasses.replace(prepared, executable=executable)


def _goal(lookup: Lookup) -> Goal:
    description = lookup.description
    options = description.step.options
    return Goal(
        request=description.request,
        function=description.step.fn,
        memory=options.memory,
        tuning=options.tuning,
        may_fuse=options.rewrites.fuse is None,
        default=options.fixed_plan(),
        given=description.call.given_names(),
        uses_disk=options.cache,
        may_reuse=description.stores.may_reuse,
    )


def _measure(lookup: Lookup, ranks: Consensus) -> Measure:
    description = lookup.description
    inputs = TrialRunner(description.call, description.specs)

    def measure(variant: Variant) -> Measured:
        agreement = ranks.agree_on_program(variant.lowered, description.stores, {})
        compiled = compile_on_trial(description.stores, variant.lowered, jointly=agreement.compiles_jointly)
        return Measured(memory_bytes_of(compiled), functools.partial(inputs.runnable, variant, compiled))

    return measure


def _resumed(hit: Hit) -> Prepared:
    """An executable that is taken on its guards, without a trace."""
    description = hit.description
    calling = hit.calling
    for key in calling.records:  # Later checkpoints then carry them too.
        find_record(key)
    executable = Executable(
        compiled=hit.found.compiled,
        changes=hit.changes,
        donation=calling.effects.donation,
        captured=hit.captured,
        static=static_numbers_of(description.specs),
        arithmetic=calling.effects.arithmetic,
        flops=calling.work.flops,
        artifact=hit.found.artifact,
    )
    status = _status(
        description,
        hit.found,
        [description.change],
        calling.work,
        traced=False,
        remat=calling.remat,
        rewrites=calling.rewrites,
        hyperparams=calling.hyperparams(),
    )
    _depth.advise_rolling(description, calling.layers_to_roll)
    audit = None
    is_auditable = description.step.options.verify == "audit" and tracing.unattached_device() is None
    if is_auditable and hit.found.artifact is not None:
        audit = Audit.of(description, hit.found.artifact.manifest, calling)
    return Prepared(executable, status, description.request, audit)


def _reasons_for_tracing(lookup: Lookup, variant: Variant, guarding: Guarding) -> list[str]:
    """For `Status.reason`. Ask before storing, which adds the executable that was missing."""
    reasons = [lookup.why_missed(has_guards=guarding.guards is not None), *variant.program.notes()]
    if lookup.description.step.options.verify == "lowering":
        reasons.append('verify="lowering" always traces')
    elif guarding.obstacle is not None:
        reasons.append(f"it is traced in every process, because {guarding.obstacle}")
    return reasons


def _traced(lookup: Lookup, choice: Choice, guarding: Guarding, found: Found, reasons: list[str]) -> Prepared:
    """An executable that took a trace. This also gives the warnings about it."""
    description = lookup.description
    step = description.step
    variant = choice.variant
    program = variant.program
    if description.stores.is_shared:
        set_unconfirmed(description.request, False)
        if guarding.obstacle is not None and found.artifact is not None:  # Without one, it has had another warning.
            _warn_of_tracing(step.name, guarding.obstacle)
    shortcomings = []
    if not step.options.memory.budget:
        shortcomings = remat_shortcomings(program, found.memory_bytes)
    for shortcoming in shortcomings:
        _report.warn(RematWarning(f"In {step.name}, {shortcoming}."))

    status = _status(
        description,
        found,
        [*reasons, *description.stores.faults, *shortcomings],
        program.work,
        traced=True,
        remat=_storing.remat_of(program),
        rewrites=program.rewrites,
        hyperparams=_storing.hyperparams_of(step, variant),
    )
    _report.log.info("Traced %s: %s", step.name, status.reason)
    executable = Executable(
        compiled=found.compiled,
        changes=program.changes,
        donation=program.donation,
        captured=[*variant.captured(), *lookup.captured()],
        static=static_numbers_of(description.specs),
        arithmetic=program.arithmetic,
        flops=program.work.flops,
        artifact=found.artifact,
    )
    return Prepared(executable, status, description.request)


def _warn_of_tracing(name: str, obstacle: str) -> None:
    """Once for each function. Nothing has failed, so `strict` does not apply."""
    _report.fallback(
        f"{name} will be traced again at every start, because {obstacle}. "
        'To accept that without this warning, compile it with verify="lowering".',
        cause=("traced in every process", name),
    )


def _devices_of(description: Description, found: Found) -> list[Any]:
    if isinstance(found.compiled, jax.stages.Compiled):
        return executables.devices_of(found.compiled)
    return list(description.step.devices(description.specs))  # They are not attached, so it is not loaded.


def _status(description: Description, found: Found, reasons: Sequence[str], work: Work, **fields: Any) -> Status:
    """Make the status, and add it to the starts that checkpoints keep for `perfkit report`."""
    options = description.step.options
    if options.rewrites.precision is not None:
        reasons = [*reasons, why_bfloat16_is_no_faster(description.step.devices(description.specs))]
    distinct: list[str] = []
    for reason in reasons:
        if reason and not any(reason in earlier for earlier in distinct):
            distinct.append(reason)
    devices = _devices_of(description, found)
    status = Status(
        source=cast(Source, found.source),
        reason="; ".join(distinct),
        memory_bytes=found.memory_bytes,
        flops=work.flops,
        matmul_dtype=work.dtype,
        device_kind=devices[0].device_kind,
        device_count=len(devices),
        seconds=dict(description.phases.seconds),
        **fields,
    )
    if options.cache:
        labels = {name: candidate_of(config).label for name, config in status.hyperparams.items()}
        start = Start(time.time(), status.source, status.reason, dict(status.seconds))
        choices = StartChoices(options.memory.budget, dict(status.remat or {}), labels)
        note_start(description.request.key, description.step.name, start, choices, found.compiled)
    return status
