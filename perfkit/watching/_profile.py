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
            `"loss"`, `"optimizer"`, `"stacking"`, `"other"` and `"idle"`, for what belongs to no module.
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
        for path in shown_paths(self):
            row = self.modules[path]
            name = 2 * filler * path.count(".") + path.rpartition(".")[2]
            times = [_text.duration(row.seconds), f"{row.seconds / self.seconds:.0%}"]
            backward = _text.duration(row.backward_seconds) if row.backward_seconds else ""
            work = _text.flops(row.flops) if row.flops else ""
            rate = f"{_text.flops(row.flops / row.seconds)}/s" if row.flops and row.seconds else ""
            kept = _text.size(row.activation_bytes) if row.activation_bytes else ""
            rows.append([name, *times, backward, work, rate, kept])
        title = f"{self.function}: {_text.duration(self.seconds)} and {_text.size(self.memory_bytes)} on {self.device}"
        return Table(title, ("", "time", "share", "backward", "work", "rate", "activations"), rows)


def shown_paths(profile: Profile) -> Iterator[str]:
    """The paths that the tree shows, depth first, the slowest first."""
    children = collections.defaultdict(list)
    for path in profile.modules:
        children[path.rpartition(".")[0]].append(path)

    def below(parent: str) -> Iterator[str]:
        for path in sorted(children[parent], key=lambda path: -profile.modules[path].seconds):
            if not parent or _is_notable(profile, path, children[parent]):
                yield path
                yield from below(path)

    return below("")


def _is_notable(profile: Profile, path: str, siblings: list[str]) -> bool:
    """Of a deep model's layers, none may take much time. The slowest then stands for them."""
    times = [profile.modules[sibling].seconds for sibling in siblings]
    own = profile.modules[path].seconds
    least = _LEAST_SHOWN * profile.seconds
    return own >= least or (own == max(times) and sum(times) >= least)


def as_json(profile: Profile) -> dict[str, Any]:
    """What a checkpoint keeps of a profile, for `perfkit report`."""
    paths = list(shown_paths(profile))[:_MAX_STORED_ROWS]
    return {
        "device": profile.device,
        "seconds": profile.seconds,
        "modules": {path: vars(profile.modules[path]) for path in paths},
        "advice": list(profile.advice),
    }
