"""Reading a step's arrays one at a time, with no state to restore them into."""

import collections
from pathlib import Path
from typing import Any

import jax.numpy as jnp
import numpy as np
from etils import epath

from perfkit._compat import orbax_arrays
from perfkit.checkpoint import _integrity, _layout
from perfkit.checkpoint._integrity import failing_as
from perfkit.checkpoint._layout import StoredLeaf
from perfkit.checkpoint._outline import Names
from perfkit.checkpoint._survey import find_steps
from perfkit.errors import CheckpointError

_USUAL_KEY_WORDS = 2


class StepReader:
    """The arrays and numbers of one step, in a run's directory or in its own.

    Attributes:
        directory: The step's.
        types: The shape and dtype of each, by its path in the state. Random keys go by their bits.
        aliases: For the other paths of what is shared, the one in `types`.
    """

    def __init__(self, directory: Path, step: int | None) -> None:
        steps = find_steps(directory)
        try:
            _, self.directory = steps.pick(step)
        except CheckpointError as error:
            raise FileNotFoundError(f"{directory}: {error}") from None
        with failing_as(f"{self.directory} cannot be read"):
            item = _integrity.state_item(epath.Path(self.directory))
            contents = _layout.read_contents(item)
            self._read = orbax_arrays.host_reader(item)
        self._leaves = contents.leaves
        self._stored: dict[Names, Names] = {}
        self.types: dict[Names, tuple[tuple[int, ...], Any]] = {}
        siblings = collections.Counter(names[:-1] for names in contents.leaves)
        for names, stored in contents.leaves.items():
            if stored.kind == "literal" or stored.dtype == "str":
                continue
            path = names
            if contents.is_plain_orbax and len(names) > 1 and names[-1] == "value" and siblings[names[:-1]] == 1:
                path = names[:-1]  # A variable of `nnx.state`.
            self._stored[path] = names
            self.types[path] = self._type_of(path, stored)
        self.aliases = {other: path for other, path in contents.aliases.items() if path in self.types}

    def read(self, path: Names) -> np.ndarray:
        """Read one array onto the host. Its checksums are checked."""
        names = self._stored[path]
        stored = self._leaves[names]
        if not stored.is_in_orbax:
            return np.zeros(*self.types[path])
        with failing_as(f"{'/'.join(path)} in {self.directory} cannot be read"):
            (array,) = self._read([".".join(names)])
        return _layout.narrow_as_saved(array, stored.dtype)

    def _type_of(self, path: Names, stored: StoredLeaf) -> tuple[tuple[int, ...], Any]:
        if stored.kind != "key":
            return stored.shape, jnp.dtype(stored.dtype)
        if not stored.is_in_orbax:
            return (*stored.shape, _USUAL_KEY_WORDS), np.dtype(np.uint32)
        bits = self.read(path)  # How many a key has depends on its generator.
        return bits.shape, bits.dtype
