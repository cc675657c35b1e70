"""Picking among the executables that were traced with the same static numbers, by JAX's C++ dispatcher."""

from collections.abc import Hashable, Sequence
from typing import Any

from perfkit._compat import dispatch, tracing
from perfkit.cache._crashes import Marker
from perfkit.step import _numbers, _placement, _specs
from perfkit.step._arithmetic import Arithmetic
from perfkit.step._executable import Executable
from perfkit.step._numbers import StaticNumbers
from perfkit.step._specs import Spec, SpecsOf
from perfkit.step._step import Step


def key_of(specs: Sequence[Spec]) -> Hashable:
    return specs, tracing.context_key()


class Variant:
    """`call(arrays)` gives `{tag: outputs}`, None if no executable fits, or an exception to raise."""

    def __init__(self, step: Step, specs_of: SpecsOf, static: StaticNumbers) -> None:
        self._static = static
        self._arithmetic: list[Arithmetic] = []
        self._chooser = _Chooser(step, specs_of)
        self.markers = self._chooser.markers  # Of loaded executables whose first run has begun.
        self.call = dispatch.dispatcher(step.name, self._chooser)

    def add(self, key: Hashable, tag: int, executable: Executable) -> None:
        if executable.arithmetic.operations and executable.arithmetic not in self._arithmetic:
            self._arithmetic.append(executable.arithmetic)
        self._chooser.known[key] = tag, executable

    def admits(self, arrays: Sequence[Any]) -> bool:
        """Whether the Python numbers among `arrays` suit whichever executable `call` would pick."""
        if self._static and not _numbers.are_passed(self._static, arrays):
            return False
        for arithmetic in self._arithmetic:
            if arithmetic.wrapping_inputs(arrays):  # That may be the arithmetic of other shapes.
                found = self._chooser.find(arrays)
                return found is not None and not found[1].arithmetic.wrapping_inputs(arrays)
        return True

    def tag_for(self, key: Hashable, arrays: Sequence[Any]) -> int | None:
        if key not in self._chooser.known or not _numbers.are_passed(self._static, arrays):
            return None
        tag, executable = self._chooser.known[key]
        return None if executable.arithmetic.wrapping_inputs(arrays) else tag


class _Chooser:
    """Apart from the variant, so that the two form no cycle through JAX's C++ object."""

    def __init__(self, step: Step, specs_of: SpecsOf) -> None:
        self._step = step
        self._specs_of = specs_of
        self.known: dict[Hashable, tuple[int, Executable]] = {}
        self.markers: list[Marker] = []

    def find(self, arrays: Sequence[Any]) -> tuple[int, Executable, tuple[Spec, ...]] | None:
        try:
            with self._step.context():
                specs = self._specs_of(arrays)
                found = self.known.get(key_of(specs))
        except (_specs.BadArrayError, _specs.NeedsJit):  # A variable now holds something else.
            return None
        return None if found is None else (*found, specs)

    def __call__(self, arrays: Sequence[Any]) -> dispatch.Choice | None:
        found = self.find(arrays)
        if found is None:
            return None
        tag, executable, specs = found
        placed = _placement.split_as(arrays, specs)
        if executable.row_check is not None and executable.row_check.compare(arrays):
            placed = list(placed)  # Another list, so that the dispatcher asks again in the next call.
        if executable.artifact is not None and executable.artifact.blob.awaits_first_run:
            self.markers.append(executable.artifact.blob.begin_first_run())
        return tag, executable.compiled, placed
