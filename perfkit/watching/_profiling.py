"""`perfkit.profile`: a step's FLOPs, time and activations by module.

The step is traced with each call of a module marked, and each equation gets the label of its row. That program is
compiled apart from the step's own, and run on copies of the state: timed as it is, and then under the device profiler.
"""

import collections
import dataclasses
import functools
import statistics
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax

from perfkit import _spending
from perfkit._compat import executables, safe_compile, tracing
from perfkit.cache import memory_bytes_of
from perfkit.compiler import lower
from perfkit.planning import Plan, Variant
from perfkit.state import Call
from perfkit.step import CompiledFunction, JittedFunction, Step, TrialRunner, compile, engine_of, program_of
from perfkit.timing import seconds_of
from perfkit.watching import _advice, _labels
from perfkit.watching._calls import all_nnx_classes, marking_calls
from perfkit.watching._instructions import Instruction, instructions_of
from perfkit.watching._labels import Label, Labelling
from perfkit.watching._owners import Arguments, find_owners
from perfkit.watching._results import ModuleProfile, Profile, as_json
from perfkit.watching._timeline import shares_of_time

_TIMED_SECONDS = 1.0  # For the runs with the profiler, and as much for those before and for those after them.
_FEWEST_RUNS = 3
_MOST_RUNS = 30


def profile(step: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Profile:
    """Measure where the time of one step goes, by module, forward and backward.

    The step is traced and compiled again with all its options, and runs a few times on copies of its arguments. So the
    state is left alone. The next checkpoint keeps the result for `perfkit report`. Every process of a job calls it.

    Args:
        step: A function from `perfkit.compile` or `perfkit.ejit`. Any other is compiled without options.
        *args: Its arguments. The modules of NNX and Equinox among them get rows, and so do those of Linen.
        **kwargs: The same, by keyword.

    Returns:
        A `Profile`. Print it.

    Raises:
        TypeError: `step` is no function, or uses a `jax.Ref`.
        RuntimeError: JAX's profiler is in use, or records nothing on this device.

    Example:
        >>> import jax.numpy as jnp, perfkit
        >>> from flax import nnx
        >>> model = nnx.Sequential(nnx.Linear(8, 64, rngs=nnx.Rngs(0)), nnx.Linear(64, 2, rngs=nnx.Rngs(1)))
        >>> step = perfkit.compile(lambda model, x: model(x).sum())
        >>> modules = perfkit.profile(step, model, jnp.ones((4, 8))).modules
        >>> modules["model.layers.0"].flops, modules["model"].flops
        (4096, 5120)
    """
    if not callable(step):
        raise TypeError(f"profile takes the step and then its arguments, not {step!r:.100} first.")
    if isinstance(step, jax.stages.Compiled):
        raise TypeError("profile traces the step again, so it takes the function, and not its executable.")
    function = step if isinstance(step, CompiledFunction) else compile(step)
    engine, leading = engine_of(function)
    call = engine.flatten((*leading, *args), kwargs)
    with _spending.Spending("compiling"):
        variant, specs = program_of(engine, call)
        if executables.uses_refs(variant.lowered):
            raise TypeError(f"{engine.step.short_name} cannot be profiled, as each run would change its jax.Ref.")
        with engine.step.context(), tracing.for_devices(engine.step.devices(specs)):
            labelling, compiled = _labelled(engine.step, call, variant)
            text = compiled.as_text()
            instructions = instructions_of(text, labelling)
            inputs = TrialRunner(call, specs)
            module = text.split(maxsplit=2)[1].rstrip(",")
            seconds, shares = _measure(
                lambda: functools.partial(compiled, *inputs.inputs(variant)), module, instructions
            )

            times = _by_label(shares, instructions, seconds)
            devices = executables.devices_of(compiled)
            figures = _advice.Figures(
                variant=variant,
                options=None if isinstance(function, JittedFunction) else engine.step.options.rewrites,
                devices=devices,
                seconds=seconds,
                matmul_seconds=sum(time for label, time in times.items() if label.is_matmul),
                memory_bytes=memory_bytes_of(compiled),
                modules=_rows(labelling, times),
            )
            advice = _advice.advise(figures, functools.partial(_memory_with, engine.step, call, variant))
    result = Profile(
        engine.step.short_name, devices[0].device_kind, seconds, figures.memory_bytes, figures.modules, advice
    )
    _spending.note_profile(engine.step.name, as_json(result))
    return result


def _labelled(step: Step, call: Call, variant: Variant) -> tuple[Labelling, Any]:
    """Trace the variant again, with its modules marked. Returns its labels, and the program that has them, compiled."""
    arguments = Arguments(call)
    specs = variant.program.inputs
    plan = dataclasses.replace(variant.plan, script=variant.program.trace.script, deadline=None)
    classes = set(arguments.modules.values())
    if arguments.loose:
        classes |= all_nnx_classes()
    with marking_calls(classes) as calls:
        program = step.analyse(call, specs, step.trace(call, specs, plan))
    labelling = Labelling(program.jaxpr, find_owners(program.jaxpr, calls, arguments))
    options = dict(program.compiler_options)
    if tracing.platform() == "gpu":  # The kernels of a CUDA graph do not say which instructions they are.
        options["xla_gpu_enable_command_buffer"] = ""
    # To JAX's own cache, programs that differ only in their scopes are the same.
    compiled, _ = executables.compile_afresh(
        lower(dataclasses.replace(program, jaxpr=labelling.jaxpr, compiler_options=options))
    )
    return labelling, compiled


def _measure(
    prepare: Callable[[], Callable[[], Any]], module: str, instructions: Mapping[str, Instruction]
) -> tuple[float, dict[str | None, float]]:
    """The median time of a run, and each instruction's share. The profiler slows small operations down."""
    seconds_of(prepare())  # The first run is slower.
    runs = min(max(round(_TIMED_SECONDS / seconds_of(prepare())), _FEWEST_RUNS), _MOST_RUNS)
    if tracing.has_other_ranks():  # All must run it equally often.
        runs = _FEWEST_RUNS
    # On both sides of the recording, so that a passing slow spell of the machine does not decide the time.
    before = [seconds_of(prepare()) for _ in range(runs)]
    shares = shares_of_time(prepare, runs, module, instructions)
    after = [seconds_of(prepare()) for _ in range(runs)]
    return statistics.median(before + after), shares


def _by_label(
    shares: Mapping[str | None, float], instructions: Mapping[str, Instruction], seconds: float
) -> dict[Label, float]:
    times: dict[Label, float] = collections.defaultdict(float)
    for name, share in shares.items():
        labels: Sequence[Label] = [Label((_labels.IDLE,))]
        if name is not None:
            labels = instructions[name].labels or [Label((_labels.OTHER,))]
        for label in labels:
            times[label] += seconds * share / len(labels)
    return times


def _rows(labelling: Labelling, times: Mapping[Label, float]) -> dict[str, ModuleProfile]:
    """Add each label's figures to its owners, and to all that hold them."""
    sums: dict[str, collections.Counter[str]] = collections.defaultdict(collections.Counter)
    for label in dict.fromkeys([*labelling.labels, *labelling.flops, *times]):
        seconds = times.get(label, 0.0)
        own = {
            "flops": labelling.flops[label],
            "seconds": seconds,
            "backward": seconds if label.is_backward else 0.0,
            "bytes": labelling.activation_bytes[label],
        }
        for owner in label.owners:
            parts = ".".join(owner).split(".")
            for length in range(1, len(parts) + 1):
                sums[".".join(parts[:length])].update({name: value / len(label.owners) for name, value in own.items()})
    return {
        path: ModuleProfile(round(row["flops"]), row["seconds"], row["backward"], round(row["bytes"]))
        for path, row in sums.items()
    }


def _memory_with(step: Step, call: Call, variant: Variant, plan: Plan) -> int | None:
    plan = dataclasses.replace(plan, pins=variant.config_labels(), script={}, deadline=None)
    other = step.build(call, variant.program.inputs, plan)
    program = variant.program
    if (other.program.is_fused(), other.program.block_policies()) == (program.is_fused(), program.block_policies()):
        return None
    return memory_bytes_of(safe_compile.compile_safely(other.lowered))
