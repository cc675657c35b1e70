"""Advising `roll=True` for a step that was slow to start because its layers are written out."""

from perfkit import _report
from perfkit.compiler import Program, deepest_stack
from perfkit.step._lookup import Description

SLOW_SECONDS = {"compile": 10.0, "load": 2.0}
_MANY_LAYERS = 6


def layers_to_roll(description: Description, program: Program) -> int:
    """The layers in the program's deepest stack, once it is compiled. 0 if it can never deserve the advice."""
    seconds = sum(description.phases.seconds.get(phase, 0.0) for phase in SLOW_SECONDS)
    # What compiles quickly loads quickly, and need not be searched.
    if not description.step.may_advise_rolling() or seconds < min(SLOW_SECONDS.values()):
        return 0
    return deepest_stack(program.jaxpr)


def advise_rolling(description: Description, layers: int) -> None:
    """Log one line if the step has many layers, and took long to compile or to load."""
    for phase, limit in SLOW_SECONDS.items():
        seconds = description.phases.seconds.get(phase, 0.0)
        if layers >= _MANY_LAYERS and seconds >= limit:
            _report.log.warning(
                "%s took %.0f s to %s. It repeats a layer %d times, so roll=True would make it start faster. "
                "roll=False turns off this advice.",
                description.step.name,
                seconds,
                phase,
                layers,
            )
            return
