"""How long the device works on a call, by JAX's profiler."""

import bisect
import re
import tempfile
import warnings
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import Any

import jax

from perfkit.tuning._options import EngineOptions

_MARK = "perfkit call "

Span = tuple[float, float]


class UnavailableError(Exception):
    """The profiler cannot run, as when the user's own profile is being taken."""


def device_seconds(
    calls: Sequence[Callable[[], Any]], engine: EngineOptions, pattern: str | None
) -> tuple[list[float | None], Counter[str]]:
    """Each call's time, or None if it does not show up, and the nanoseconds of the events that counted, by name."""
    options = jax.profiler.ProfileOptions()
    options.python_tracer_level = 0
    with tempfile.TemporaryDirectory(prefix="perfkit-profile-") as directory:
        try:
            jax.profiler.start_trace(directory, profiler_options=options)
        except RuntimeError as error:
            raise UnavailableError(str(error)) from error
        try:
            for n, call in enumerate(calls):
                with jax.profiler.TraceAnnotation(f"{_MARK}{n}"):
                    call()
        finally:
            jax.profiler.stop_trace()
        if (path := next(Path(directory).rglob("*.xplane.pb"), None)) is None:
            raise UnavailableError("it wrote no profile")
        profile = jax.profiler.ProfileData.from_serialized_xspace(path.read_bytes())
    with warnings.catch_warnings():
        warnings.filterwarnings(
            "ignore", "builtin type .* has no __module__", DeprecationWarning
        )  # jaxlib's iterators.
        return _attribute(profile, len(calls), engine, re.compile(pattern or ""))


def _attribute(
    profile: Any, count: int, engine: EngineOptions, pattern: re.Pattern[str]
) -> tuple[list[float | None], Counter[str]]:
    """Calls run one at a time and to their end, so an event belongs to the last call that began before it."""
    marks, work, names = [], [], Counter[str]()
    for plane in profile.planes:
        for event in (event for line in plane.lines for event in line.events):
            if event.name.startswith(_MARK):
                marks.append((event.start_ns, int(event.name.removeprefix(_MARK))))
            elif event.duration_ns >= engine.profiler_min_duration_ns and _counts(event, plane, engine, pattern):
                work.append((plane.name, event.start_ns, event.start_ns + event.duration_ns))
                names[event.name] += event.duration_ns
    marks.sort()
    spans: list[dict[str, list[Span]]] = [defaultdict(list) for _ in range(count)]
    for plane_name, start, end in work:
        if index := bisect.bisect_left(marks, (end, 0)):
            spans[marks[index - 1][1]][plane_name].append((start, end))
    return [
        max(map(_covered, by_plane.values())) / 1e9
        if 0 < sum(map(len, by_plane.values())) <= engine.profiler_max_events
        else None
        for by_plane in spans
    ], names


def _counts(event: Any, plane: Any, engine: EngineOptions, pattern: re.Pattern[str]) -> bool:
    """CPUs and GPUs tag each operation with its module. A TPU has an event for the module itself."""
    module = next((value for name, value in event.stats if name == "hlo_module"), None)
    if module is None and plane.name.startswith("/device:"):
        module = event.name
    if module is None or not str(module).startswith(engine.profiler_prefix_filter):
        return False
    return bool(pattern.search(event.name) or pattern.search(str(module)))


def _covered(spans: Iterable[Span]) -> float:
    """Events nest and overlap, so this is the length of their union."""
    total = reached = 0.0
    for start, end in sorted(spans):
        total += max(end - max(start, reached), 0)
        reached = max(reached, end)
    return total
