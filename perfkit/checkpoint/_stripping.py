"""Copying a checkpoint without its executables, for publishing.

Nothing here restores the source, changes it, or unpickles anything in it.
"""

import os
import shutil
import stat
import tempfile
from pathlib import Path
from typing import Any

from etils import epath

from perfkit._compat import orbax
from perfkit._compat.orbax import ocp
from perfkit.cache import (
    bundle_of_records,
    records_in,
)
from perfkit.checkpoint._survey import bundle_items, find_steps, read_bundle, survey_weights
from perfkit.errors import CheckpointError


def strip_checkpoint(source: Path, destination: Path, step: int | None) -> dict[str, Any]:
    """Copy a run, or one `step` of it, without the executables. Returns a summary as JSON.

    The destination appears whole or not at all. It is a run's directory, or a step's if it is named as that step.
    """
    found = find_steps(source)
    steps = found.complete
    if step is not None:
        step, path = found.pick(step)
        steps = {step: path}
    if destination.exists() and (not destination.is_dir() or any(destination.iterdir())):
        raise CheckpointError(f"{destination} already exists, and is never overwritten. Name a new directory.")
    if destination.resolve().is_relative_to(source.resolve()):
        raise CheckpointError(f"{destination} is inside {source}. Name a directory outside it.")
    for path in steps.values():
        survey_weights(path)  # It raises if a file is missing.

    destination = destination.resolve()
    destination.parent.mkdir(parents=True, exist_ok=True)
    is_one_step = not found.is_numbered or [path.name for path in steps.values()] == [destination.name]
    result: dict[str, Any] = {
        "destination": str(destination),
        "steps": list(steps) if found.is_numbered else [],
        "executables_removed": 0,
        "records_kept": 0,
        "faults": [],
    }
    with tempfile.TemporaryDirectory(prefix=".perfkit-strip-", dir=destination.parent) as scratch:
        run = Path(scratch) / "run"
        for path in steps.values():
            copy = run if is_one_step else run / path.name
            _copy_step(path, copy, result)
        for mark in run.rglob(orbax.COMMIT_MARK):  # Orbax writes the author's paths into them.
            mark.write_text("Checkpoint commit was successful.")
        if destination == Path.cwd().resolve():  # Replacing it would leave the user's shell in a deleted directory.
            for path in run.iterdir():
                os.replace(path, destination / path.name)
        else:
            os.replace(run, destination)
    return result


def _copy_step(source: Path, copy: Path, result: dict[str, Any]) -> None:
    """Copy one step, keeping only the tuning records of its `perfkit` item. The counts go into `result`."""
    items = bundle_items(source)
    _copy(source, copy, set(items))
    dropped = set()
    for item in items:
        try:
            bundle = read_bundle(item)
            result["executables_removed"] += len(bundle.get("manifests", {}))
            records, _ = records_in(bundle)
        except (CheckpointError, ValueError) as error:
            records = {}
            result["faults"].append(f"The tuning records of step {source.name} are left out: {error}")
        if records:
            with ocp.Checkpointer(ocp.PyTreeCheckpointHandler()) as writer:
                writer.save(epath.Path(copy / item.name), args=ocp.args.PyTreeSave(bundle_of_records(records)))
            (copy / item.name / orbax.STEP_METADATA).unlink(missing_ok=True)
            result["records_kept"] += len(records)
        else:
            dropped.add(item.name)
    orbax.forget_items(copy, dropped)


def _copy(source: Path, copy: Path, left_out: set[Path]) -> None:
    """Copy a directory. Links are refused: one could lead to anything here, and the copy is to be published."""
    copy.mkdir(parents=True)
    for path in source.iterdir():
        mode = path.lstat().st_mode
        if path in left_out:
            continue
        if stat.S_ISDIR(mode):
            _copy(path, copy / path.name, left_out)
        elif stat.S_ISREG(mode):
            shutil.copyfile(path, copy / path.name)
        else:
            raise CheckpointError(
                f"{path} is a link or a special file, which is not copied. Replace it by a plain one."
            )
