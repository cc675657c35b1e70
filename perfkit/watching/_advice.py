"""Advice drawn from a profile's figures. What an option would save in memory is the compiler's own figure for it."""

import dataclasses
from collections.abc import Callable, Iterator, Mapping
from typing import NamedTuple

from perfkit._text import duration, size
from perfkit.compiler import deepest_stack, may_have_regions, why_bfloat16_is_no_faster
from perfkit.memory import FULL
from perfkit.planning import Plan, RewriteOptions, Variant
from perfkit.watching._results import ModuleProfile

_WORTH_SAYING = 0.1  # Of the step's memory.
_LARGE_SHARE = 0.3  # Of its time.
_MANY_LAYERS = 12


class Figures(NamedTuple):
    """What has been measured of a step."""

    variant: Variant
    options: RewriteOptions | None  # None for a function that takes none, as `ejit`'s.
    devices: list[object]
    seconds: float
    matmul_seconds: float
    memory_bytes: int | None
    modules: Mapping[str, ModuleProfile]


# Traces and compiles the step with another plan. Gives its memory, or None if the plan makes no difference.
MemoryWith = Callable[[Plan], int | None]


def advise(figures: Figures, memory_with: MemoryWith) -> tuple[str, ...]:
    """The sentences for a profile."""
    found = list(_about_overheads(figures))
    if figures.options is not None:
        found += _about_memory(figures, figures.options, memory_with)
        found += _about_speed(figures, figures.options)
    share = figures.matmul_seconds / figures.seconds
    return tuple(found) or (f"No option stands out. Matmuls and convolutions take {share:.0%} of the step.",)


def _about_memory(figures: Figures, options: RewriteOptions, memory_with: MemoryWith) -> Iterator[str]:
    memory = figures.memory_bytes
    if not memory:
        return
    plan = figures.variant.plan

    def saving(other: Plan) -> str | None:
        smaller = memory_with(other)
        if smaller is None or smaller > (1 - _WORTH_SAYING) * memory:
            return None
        return f"would save {size(memory - smaller)} of the step's {size(memory)}"

    if not plan.fuse and options.fuse is None and may_have_regions(figures.variant.program.jaxpr):
        saved = saving(dataclasses.replace(plan, fuse=True))
        if saved:
            yield f"fuse=True {saved}, since its largest values would never exist whole."

    rows = [row for path, row in figures.modules.items() if "." not in path]
    if plan.policy is None and sum(row.activation_bytes for row in rows) > _WORTH_SAYING * memory:
        saved = saving(dataclasses.replace(plan, policy=FULL))
        forward = sum(row.seconds - row.backward_seconds for row in rows if row.backward_seconds)
        if saved:
            yield (
                f'remat="full" {saved}. It would repeat up to {duration(forward)} of the forward pass, and a '
                "memory_budget only as much as it must."
            )


def _about_speed(figures: Figures, options: RewriteOptions) -> Iterator[str]:
    jaxpr = figures.variant.program.jaxpr
    share = figures.matmul_seconds / figures.seconds
    gains = not why_bfloat16_is_no_faster(figures.devices)
    if options.precision is None and gains and share > _LARGE_SHARE and figures.variant.program.work.dtype == "float32":
        yield (
            f"Matmuls and convolutions in float32 take {duration(figures.matmul_seconds)}, or {share:.0%} of the step. "
            'precision="bfloat16" would run them in a type that this device has faster instructions for.'
        )
    layers = deepest_stack(jaxpr) if options.roll is None else 0
    if layers >= _MANY_LAYERS:
        yield f"The step repeats a layer {layers} times. roll=True would make it start sooner, though not run faster."


def _about_overheads(figures: Figures) -> Iterator[str]:
    remarks = {
        "optimizer": "The optimizer takes {} of the step, whatever the batch. A larger batch would spread that cost.",
        "communication": "The devices exchange arrays for {} of the step. Try other sharding rules, or a larger batch.",
        "idle": "No operation runs for {} of the step, so it is too small for the device. Try a larger batch.",
        "stacking": "Stacking the layers takes {} of the step. roll=False would save that, and start later.",
    }
    for name, remark in remarks.items():
        share = _own_seconds(name, figures.modules) / figures.seconds
        if share > _LARGE_SHARE:
            yield remark.format(f"{share:.0%}")


def _own_seconds(name: str, modules: Mapping[str, ModuleProfile]) -> float:
    """A row's time without its modules. An argument that is called `optimizer` may hold the model."""
    if name not in modules:
        return 0.0
    inside = [row.seconds for path, row in modules.items() if path.rpartition(".")[0] == name]
    return modules[name].seconds - sum(inside)
