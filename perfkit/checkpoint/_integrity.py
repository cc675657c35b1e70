"""Checking a `state` item: its checksums, its NaNs, and whether a failure to read it means damage.

Each chunk of array data carries a checksum of its own. The seal, a small file that is written last, has those of the
files beside the data, and names the arrays that hold NaNs. These are found in the host copies that a save makes
anyway, in the thread that writes them.
"""

import contextlib
import hashlib
import json
from collections.abc import Iterator
from typing import Any, TypedDict

import jax.numpy as jnp
import numpy as np
from etils import epath

from perfkit._compat import orbax, orbax_arrays
from perfkit.distributed import without_mesh
from perfkit.errors import CheckpointError, PerfkitError

SEAL = "_SEAL"
_NAN_REPORT = "_NAN."  # And a rank. The seal replaces these.
_DAMAGE_TYPES = (FileNotFoundError, NotADirectoryError, json.JSONDecodeError, UnicodeDecodeError, KeyError)


class DamageError(CheckpointError):
    """A step's stored bytes are wrong or missing, so reading again would not help."""


class Seal(TypedDict):
    """The contents of the seal file."""

    sha256: dict[str, str]  # The digest of each metadata file, by its name.
    nan: list[str]  # The arrays that hold NaNs.


def seal(item: Any) -> None:
    """Write the item's seal. Call it once every rank has written its part."""
    if not (item / orbax.ARRAY_INDEX).exists():
        raise FileNotFoundError(f"Orbax wrote no arrays to {item}. Try a path with plainer characters.")
    with_nans: set[str] = set()
    for report in [path for path in item.iterdir() if path.name.startswith(_NAN_REPORT)]:
        with_nans.update(json.loads(report.read_text()))
        report.unlink()
    digests = {name: _digest(item / name) for name in orbax.metadata_files(item)}
    contents: Seal = {"sha256": digests, "nan": sorted(with_nans)}
    (item / SEAL).write_text(json.dumps(contents))


def read_seal(item: Any) -> Seal | None:
    """Read the item's seal. None for an item of format 1, or of plain Orbax."""
    file = item / SEAL
    if not file.exists():
        return None
    return json.loads(file.read_text())


def check_metadata(item: Any, *, is_thorough: bool = False) -> None:
    """Raise `DamageError` unless the metadata matches the seal. By default, only the file that describes the arrays."""
    found = read_seal(item)
    if found is None:
        return
    names = found["sha256"] if is_thorough else [orbax.ITEM_METADATA]
    for name in names:
        if _digest(item / name) != found["sha256"][name]:
            raise DamageError(f"{item.name}/{name} does not match its checksum")


def find_damage(step: Any) -> str | None:
    """Read all of a step's weights, and say what is wrong with them, if anything. A passing failure is raised."""
    part = "its metadata"
    try:
        item = orbax.state_item(step)
        if item is None:
            return "it has no item named 'state'"
        check_metadata(item, is_thorough=True)
        for name in orbax_arrays.read_all(item):
            part = f"the array {name}"
    except Exception as error:
        if not is_damage(error):
            raise
        return f"{part} cannot be read ({orbax_arrays.cause_of(error)})"
    return None


def is_damage(error: BaseException) -> bool:
    """Whether an error means wrong or missing bytes, as opposed to a failure that may pass, such as a timeout."""
    return isinstance(error, (DamageError, *_DAMAGE_TYPES)) or orbax_arrays.says_bytes_are_wrong(error)


@contextlib.contextmanager
def failing_as(what: str) -> Iterator[None]:
    """Run Orbax outside any mesh, and turn its errors into a `CheckpointError` that starts with `what`."""
    try:
        with without_mesh():  # Orbax works on single devices and on meshes of its own.
            yield
    except Exception as error:
        if isinstance(error, PerfkitError) and not isinstance(error, DamageError):
            raise
        raise CheckpointError(f"{what}: {orbax_arrays.cause_of(error)}") from error


def state_item(step: epath.Path) -> epath.Path:
    """Find the item that holds a step's weights. Raises if there is none."""
    item = orbax.state_item(step)
    if item is not None:
        return item
    found = sorted(path.name for path in step.iterdir() if path.is_dir())
    if found in ([], ["perfkit"]) or "state" in orbax.item_names(step):
        raise FileNotFoundError(f"{step} has no item named 'state' any more.")
    raise CheckpointError(f"{step} has no item named 'state'. Its items are: {', '.join(found)}.")


class NanScan:
    """Collects the names of the arrays that hold NaNs. Call it with each piece of each array."""

    def __init__(self) -> None:
        self.names: set[str] = set()

    def __call__(self, name: str, piece: np.ndarray) -> None:
        if name not in self.names and has_nan(piece):
            self.names.add(name)


def has_nan(array: np.ndarray) -> bool:
    """Whether it holds a NaN. The common types take a reduction, which allocates nothing and is as fast as memory."""
    if not array.size or not jnp.issubdtype(array.dtype, jnp.inexact):
        return False
    if array.dtype in (np.float32, np.float64):
        return bool(np.isnan(array.max()))
    if array.dtype in (np.float16, jnp.bfloat16):
        # NumPy has no fast arithmetic for these. As an integer, a NaN lies beyond the infinity of its sign.
        positive, negative = np.array([np.inf, -np.inf], array.dtype)
        is_beyond_positive = array.view(np.int16).max() > positive.view(np.int16)
        return bool(is_beyond_positive or array.view(np.uint16).max() > negative.view(np.uint16))
    return bool(np.isnan(array).any())


def report_nans(item: Any, rank: int, names: set[str]) -> None:
    """Leave the names of this rank's arrays with NaNs in the item, for `seal` to collect."""
    if names:
        (item / f"{_NAN_REPORT}{rank}").write_text(json.dumps(sorted(names)))


def _digest(file: Any) -> str:
    return hashlib.sha256(file.read_bytes()).hexdigest()
