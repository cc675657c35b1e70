"""Telling a damaged `state` item from a sound one, and from a failure that may pass.

Each chunk of array data carries a checksum of its own. The seal, a small file that is written last, has those of the
files beside the data, and names the arrays that hold NaNs.
"""

import hashlib
import json
from typing import Any

from perfkit._compat import orbax, orbax_arrays
from perfkit.errors import CheckpointError

SEAL = "_SEAL"
_NAN_REPORT = "_NAN."  # And a rank. The seal replaces these.
_DAMAGE_TYPES = (FileNotFoundError, NotADirectoryError, json.JSONDecodeError, UnicodeDecodeError, KeyError)


class DamageError(CheckpointError):
    """Reading again would not help."""


def report_nans(item: Any, rank: int, names: set[str]) -> None:
    if names:
        (item / f"{_NAN_REPORT}{rank}").write_text(json.dumps(sorted(names)))


def seal(item: Any) -> None:
    """Once every rank has written its part."""
    if not (item / orbax.ARRAY_INDEX).exists():
        raise FileNotFoundError(f"Orbax wrote no arrays to {item}. Try a path with plainer characters.")
    with_nans: set[str] = set()
    for report in [path for path in item.iterdir() if path.name.startswith(_NAN_REPORT)]:
        with_nans.update(json.loads(report.read_text()))
        report.unlink()
    digests = {name: _digest(item / name) for name in orbax.metadata_files(item)}
    (item / SEAL).write_text(json.dumps({"sha256": digests, "nan": sorted(with_nans)}))


def _digest(file: Any) -> str:
    return hashlib.sha256(file.read_bytes()).hexdigest()


def read_seal(item: Any) -> dict[str, Any] | None:
    """None for an item of format 1, or of plain Orbax."""
    return json.loads((item / SEAL).read_text()) if (item / SEAL).exists() else None


def check_metadata(item: Any, *, is_thorough: bool = False) -> None:
    """By default, only the file that says what the arrays are."""
    if (found := read_seal(item)) is None:
        return
    for name in found["sha256"] if is_thorough else [orbax.ITEM_METADATA]:
        if _digest(item / name) != found["sha256"][name]:
            raise DamageError(f"{item.name}/{name} does not match its checksum")


def is_damage(error: BaseException) -> bool:
    return isinstance(error, (DamageError, *_DAMAGE_TYPES)) or orbax_arrays.says_bytes_are_wrong(error)


def find_damage(step: Any) -> str | None:
    """What is wrong with a step's weights, after reading them all. A failure that may pass is raised."""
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
