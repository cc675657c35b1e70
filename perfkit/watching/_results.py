"""`Profile`: a step's cost by module, and its tree as text."""

import collections
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

from perfkit import _text
from perfkit._tables import Table, as_html, as_text, escaped

_LEAST_SHOWN = 0.01  # A smaller share of the step has no row of its own in the tree, unless it is at the top.
_MAX_STORED_ROWS = 200


@dataclass(frozen=True)
class ModuleProfile:
    """What a module costs in one step, with the modules inside it.

    Attributes:
        flops: Of its matmuls and convolutions, as in `Status.flops`.
        seconds: Its measured time, forward and backward.
        backward_seconds: The part of that in the backward pass, recomputation included.
        activation_bytes: The size of the values that it makes and that are kept for the backward pass.

    Example:
        >>> import jax.numpy as jnp, perfkit
        >>> from flax import nnx
        >>> layer = nnx.Linear(8, 4, rngs=nnx.Rngs(0))
        >>> perfkit.profile(lambda layer, x: layer(x), layer, jnp.ones((2, 8))).modules["layer"].flops
        128
    """

    flops: int
    seconds: float
    backward_seconds: float
    activation_bytes: int


@dataclass(frozen=True, repr=False)
class Profile:
    """Where the time of one step goes. It prints as a tree, in a terminal and in a notebook.

    Attributes:
        function: The step's name.
        device: The kind of device that it ran on.
        seconds: The time of one step, without the profiler.
        memory_bytes: As in `Status`.
        modules: By path, such as `"model.blocks.0"`. The rows without a dot add up to the step. Among them are
            `"loss"`, `"optimizer"`, `"stacking"`, `"communication"`, `"other"` and `"idle"`,
            for what belongs to no module.
        advice: What would make the step faster or smaller, as sentences.

    Example:
        >>> import jax.numpy as jnp, perfkit
        >>> result = perfkit.profile(lambda x: x @ x, jnp.ones((64, 64)))
        >>> result.modules["other"].flops
        524288
    """

    function: str
    device: str
    seconds: float
    memory_bytes: int | None
    modules: Mapping[str, ModuleProfile]
    advice: tuple[str, ...]

    def __repr__(self) -> str:
        return "\n".join([as_text([self._table(" ")]), "", *map(_text.printable, self.advice)])

    def _repr_html_(self) -> str:
        advice = "".join(f'<p class="tex2jax_ignore mathjax_ignore">{escaped(text)}</p>' for text in self.advice)
        return as_html([self._table("\N{MIDDLE DOT}")]) + advice

    def _table(self, filler: str) -> Table:
        rows = []
        for path, row in shown_rows(self):
            name = 2 * filler * path.count(".") + path.rpartition(".")[2]
            times = [_text.duration(row.seconds), f"{row.seconds / self.seconds:.0%}"]
            backward = _text.duration(row.backward_seconds) if row.backward_seconds else ""
            work = _text.flops(row.flops) if row.flops else ""
            rate = f"{_text.flops(row.flops / row.seconds)}/s" if row.flops and row.seconds else ""
            kept = _text.size(row.activation_bytes) if row.activation_bytes else ""
            rows.append([name, *times, backward, work, rate, kept])
        title = f"{self.function}: {_text.duration(self.seconds)} and {_text.size(self.memory_bytes)} on {self.device}"
        return Table(title, ("", "time", "share", "backward", "work", "rate", "activations"), rows)


def shown_rows(profile: Profile) -> Iterator[tuple[str, ModuleProfile]]:
    """The rows of the tree, depth first, the slowest first. What is left of a module beside them has a row too."""
    children = collections.defaultdict(list)
    for path, row in profile.modules.items():
        children[path.rpartition(".")[0]].append((path, row))
    least = _LEAST_SHOWN * profile.seconds

    def below(parent: str) -> Iterator[tuple[str, ModuleProfile]]:
        rows = sorted(children[parent], key=lambda entry: -entry[1].seconds)
        shown = [(path, row) for path, row in rows if row.seconds >= least or (row.seconds and not parent)]
        if not shown and sum(row.seconds for _, row in rows) >= least:  # As with the many layers of a deep model.
            shown = rows[:1]
        for path, row in shown:
            yield path, row
            yield from below(path)
        if parent and shown:
            rest = _without(profile.modules[parent], [row for _, row in shown])
            if rest.seconds >= least:
                yield f"{parent}.(the rest)", rest

    return below("")


def _without(whole: ModuleProfile, parts: list[ModuleProfile]) -> ModuleProfile:
    rest = {name: max(value - sum(getattr(part, name) for part in parts), 0) for name, value in vars(whole).items()}
    return ModuleProfile(**rest)


def as_json(profile: Profile) -> dict[str, Any]:
    """What a checkpoint keeps of a profile, for `perfkit report`."""
    rows = list(shown_rows(profile))[:_MAX_STORED_ROWS]
    return {
        "device": profile.device,
        "seconds": profile.seconds,
        "modules": {path: vars(row) for path, row in rows},
        "advice": list(profile.advice),
    }
