"""Running a program under the device profiler, and dividing the time of each run among its instructions.

Instructions overlap, on several threads or streams, and a loop's event spans those of its body. So each moment is
shared equally by the innermost instructions that are running then, and the shares add up to the whole run.
"""

import collections
from collections.abc import Callable, Iterable, Mapping
from typing import Any, NamedTuple

import jax

from perfkit.tuning import reading_events, recorded
from perfkit.watching._instructions import Instruction

_RUN = "perfkit profiled run"


class Span(NamedTuple):
    """An event, in nanoseconds."""

    start: float
    end: float
    name: str


def shares_of_time(
    prepare: Callable[[], Callable[[], Any]], runs: int, module: str, instructions: Mapping[str, Instruction]
) -> dict[str | None, float]:
    """The share of each instruction in the time of so many runs. None has the rest, in which none was running.

    `prepare` gives a function that runs the program named `module` once. Raises `RuntimeError` if no event shows.
    """

    def run_all() -> None:
        for _ in range(runs):
            run = prepare()
            with jax.profiler.TraceAnnotation(_RUN):
                result = jax.block_until_ready(run())
            del run, result

    profile = recorded(run_all)
    with reading_events():
        whole, spans = _spans_in(profile, module, instructions)
    if not spans:
        raise RuntimeError("JAX's profiler recorded no operation of the step. On a GPU, it needs NVIDIA's CUPTI.")
    containers = {name for name, instruction in instructions.items() if instruction.is_container}
    busy = divide(spans, containers)
    whole = max(whole, sum(busy.values()))
    shares: dict[str | None, float] = {name: time / whole for name, time in busy.items()}
    shares[None] = max(1 - sum(shares.values()), 0.0)
    return shares


def _spans_in(profile: Any, module: str, instructions: Mapping[str, Instruction]) -> tuple[float, list[Span]]:
    """The time of all runs, and the events of the program's instructions."""
    whole = 0.0
    begun = []
    ends = {}  # On the CPU, an instruction that hands its work to other threads ends in an event of its own.
    for plane in profile.planes:
        is_device = plane.name.startswith("/device:")
        for line in plane.lines:
            for event in line.events:
                stats = dict(event.stats)
                end = event.start_ns + event.duration_ns
                name = str(stats.get("hlo_op", event.name if is_device else "")).lstrip("%").partition(" ")[0]
                if event.name == _RUN:
                    whole += event.duration_ns
                elif event.name.startswith("end: "):
                    ends[stats.get("_c")] = end
                elif name in instructions and stats.get("hlo_module", module) == module:
                    begun.append((Span(event.start_ns, end, name), stats.get("_p", event)))
    return whole, [span._replace(end=max(span.end, ends.get(link, 0))) for span, link in begun]


def divide(spans: Iterable[Span], containers: set[str]) -> dict[str, float]:
    """Share the time that `spans` cover among their names. A container gets only what nothing else does."""
    changes = sorted(change for start, end, name in spans for change in ((start, 1, name), (end, -1, name)))
    running: dict[bool, collections.Counter[str]] = {False: collections.Counter(), True: collections.Counter()}
    times: dict[str, float] = collections.defaultdict(float)
    previous = 0.0
    for moment, change, name in changes:
        sharing = running[False] or running[True]
        for other, count in sharing.items():
            if moment > previous:
                times[other] += (moment - previous) * count / sharing.total()
        previous = moment
        own = running[name in containers]
        own[name] += change
        if not own[name]:
            del own[name]
    return times
